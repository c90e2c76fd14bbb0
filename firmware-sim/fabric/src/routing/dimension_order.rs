//! Dimension-order routing on chains, meshes and tori.

use super::source_route::{Turn, compute_turn};
use crate::topology::Grid;

/// Appends the route from node `from` to node `to` to `route`.
pub(super) fn append_route(grid: &Grid, from: usize, to: usize, route: &mut Vec<Turn>) {
    let mut input_port = from % grid.nodes_per_switch;
    // Each dimension consumes the lowest remaining digit of the two switch indices.
    let (mut source_digits, mut destination_digits) =
        (from / grid.nodes_per_switch, to / grid.nodes_per_switch);
    for (dimension, &size) in grid.sizes.iter().enumerate() {
        let (is_ascending, hop_count) =
            select_direction(source_digits % size, destination_digits % size, size, grid.is_torus);
        for _ in 0..hop_count {
            route.push(compute_turn(input_port, grid.port(dimension, is_ascending)));
            input_port = grid.port(dimension, !is_ascending);
        }
        source_digits /= size;
        destination_digits /= size;
    }
    route.push(compute_turn(input_port, to % grid.nodes_per_switch));
}

/// Returns whether to ascend, and the hop count, between two coordinates of a dimension of `size` switches.
///
/// Without virtual channels, a ring is deadlock-free only if its dependency cycle is cut. A route may therefore start
/// or end at coordinate 0, but not pass through it.
fn select_direction(from: usize, to: usize, size: usize, is_torus: bool) -> (bool, usize) {
    let distance = from.abs_diff(to);
    if is_torus && (from == 0 || to == 0) && size - distance < distance {
        (to < from, size - distance)
    } else {
        (to > from, distance)
    }
}
