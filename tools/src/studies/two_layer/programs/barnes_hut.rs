//! Barnes-Hut: an N-body simulation in supersteps. Each rank builds a tree of its region, and sends each other rank the
//! part of it that the receiver's bodies can open (the locally essential tree).

use std::time::Duration;

use lanai_userlib::Result;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::exchange::ExchangePlan;
use super::particles::{Vector, add_scaled, advance_particles, compute_displacement, to_partial_result};
use super::program::{PartialResult, Program, RankContext, partition_range};

pub(super) const PROGRAM: Program = Program {
    name: "barnes-hut",
    optimization: Some("one tree goes to each other site, and no barrier ends a superstep"),
    unit_cost: Duration::from_micros(10),
    work_unit: "interaction",
    run_sequential,
    run_parallel,
};

const BODY_COUNT: usize = 2048;
const STEP_COUNT: usize = 2;
const TIME_STEP: f64 = 0.01;
/// A cell is opened (replaced by its children) if its diagonal exceeds this multiple of its distance.
const OPENING_RATIO: f64 = 1.0;
const SOFTENING: f64 = 1e-3;

/// The lowest and the highest corner of a box.
type Bounds = [Vector; 2];

/// A node of a tree, which is stored as a list of cells in depth-first order.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Cell {
    centre_of_mass: Vector,
    squared_opening_distance: f64,
    body_count: u32,
    /// The number of following cells that are descendants of this one.
    descendant_count: u32,
}

fn compute_bounds(bodies: &[Vector]) -> Bounds {
    let find_corner = |select: fn(f64, f64) -> f64| {
        std::array::from_fn(|axis| bodies.iter().map(|body| body[axis]).reduce(select).unwrap_or(0.0))
    };
    [find_corner(f64::min), find_corner(f64::max)]
}

/// Reorders `bodies` by recursive bisection along the longest axis, and appends the cells to `tree`.
fn append_subtree(bodies: &mut [Vector], tree: &mut Vec<Cell>) {
    let ([low, high], index) = (compute_bounds(bodies), tree.len());
    let (extents, squared_diagonal) = compute_displacement(low, high);
    let mut centre_of_mass = [0.0; 3];
    bodies.iter().for_each(|body| add_scaled(&mut centre_of_mass, 1.0 / bodies.len() as f64, *body));
    tree.push(Cell {
        centre_of_mass,
        squared_opening_distance: squared_diagonal / (OPENING_RATIO * OPENING_RATIO),
        body_count: bodies.len() as u32,
        descendant_count: 0,
    });
    if bodies.len() > 1 {
        let axis = (0..3).max_by(|&a, &b| extents[a].total_cmp(&extents[b])).unwrap_or(0);
        bodies.sort_by(|a, b| a[axis].total_cmp(&b[axis]));
        let (left, right) = bodies.split_at_mut(bodies.len() / 2);
        append_subtree(left, tree);
        append_subtree(right, tree);
        tree[index].descendant_count = (tree.len() - index - 1) as u32;
    }
}

fn build_tree(bodies: &[Vector]) -> Vec<Cell> {
    let mut tree = Vec::new();
    append_subtree(&mut bodies.to_vec(), &mut tree);
    tree
}

/// Appends the root of `tree` to `pruned`, with the descendants that a body in one of `regions` can need.
fn prune_tree(tree: &[Cell], regions: &[Bounds], pruned: &mut Vec<Cell>) {
    let (cell, index) = (tree[0], pruned.len());
    let can_open = |[low, high]: &Bounds| {
        let nearest = std::array::from_fn(|axis| cell.centre_of_mass[axis].clamp(low[axis], high[axis]));
        compute_displacement(nearest, cell.centre_of_mass).1 < cell.squared_opening_distance
    };
    pruned.push(cell);
    if cell.descendant_count != 0 && regions.iter().any(can_open) {
        prune_tree(&tree[1..], regions, pruned);
        prune_tree(&tree[2 + tree[1].descendant_count as usize..], regions, pruned);
    }
    pruned[index].descendant_count = (pruned.len() - index - 1) as u32;
}

/// Returns the acceleration of each body due to `forest`, and the number of interactions.
fn compute_accelerations(bodies: &[Vector], forest: &[Cell]) -> (Vec<Vector>, usize) {
    let mut interaction_count = 0;
    let compute_acceleration = |body: &Vector| {
        let (mut acceleration, mut cell_index) = ([0.0; 3], 0);
        while let Some(cell) = forest.get(cell_index) {
            let (displacement, squared_distance) = compute_displacement(*body, cell.centre_of_mass);
            cell_index += 1;
            if squared_distance >= cell.squared_opening_distance {
                let softened = squared_distance + SOFTENING;
                let scale = f64::from(cell.body_count) / (BODY_COUNT as f64 * softened * softened.sqrt());
                add_scaled(&mut acceleration, scale, displacement);
                cell_index += cell.descendant_count as usize;
                interaction_count += 1;
            }
        }
        acceleration
    };
    let accelerations = bodies.iter().map(compute_acceleration).collect();
    (accelerations, interaction_count)
}

/// Returns uniformly distributed bodies, ordered so that each rank's range is spatially compact.
fn generate_bodies(seed: u64) -> Vec<Vector> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut bodies = Vec::from_iter((0..BODY_COUNT).map(|_| [(); 3].map(|()| rng.f64())));
    append_subtree(&mut bodies, &mut Vec::new());
    bodies
}

/// Uses the same regions as the parallel version, since the approximation depends on them, but unpruned trees.
fn run_sequential(seed: u64, rank_count: usize) -> Vec<f64> {
    let (mut positions, mut velocities) = (generate_bodies(seed), vec![[0.0; 3]; BODY_COUNT]);
    for _ in 0..STEP_COUNT {
        let forest = Vec::from_iter(
            (0..rank_count)
                .flat_map(|rank| build_tree(&positions[partition_range(BODY_COUNT, rank, rank_count)])),
        );
        let (accelerations, _) = compute_accelerations(&positions, &forest);
        advance_particles(&mut positions, &mut velocities, &accelerations, TIME_STEP);
    }
    velocities.into_flattened()
}

fn run_parallel(context: &RankContext<'_>) -> Result<PartialResult> {
    let local_range = context.local_range(BODY_COUNT);
    let (mut positions, mut velocities) =
        (generate_bodies(context.seed)[local_range.clone()].to_vec(), vec![[0.0; 3]; local_range.len()]);
    let plan = ExchangePlan::new(context, &|reader, owner| reader != owner);
    let end_superstep = || if context.is_topology_aware { Ok(()) } else { context.group.barrier() };
    for _ in 0..STEP_COUNT {
        let (regions, tree) =
            (context.group.all_gather(&[compute_bounds(&positions)])?, build_tree(&positions));
        context.simulate_work(tree.len());
        let received = plan.exchange_data(context, |relay_set| {
            let mut pruned = Vec::new();
            prune_tree(&tree, &Vec::from_iter(relay_set.iter().map(|reader| regions[*reader])), &mut pruned);
            pruned
        })?;
        end_superstep()?;
        let (accelerations, interaction_count) =
            compute_accelerations(&positions, &[tree, received.concat()].concat());
        context.simulate_work(interaction_count);
        advance_particles(&mut positions, &mut velocities, &accelerations, TIME_STEP);
        end_superstep()?;
    }
    Ok(to_partial_result(local_range.start, &velocities))
}
