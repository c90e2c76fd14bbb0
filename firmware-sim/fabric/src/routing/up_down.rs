//! Up*/down* routing on arbitrary wiring.
//!
//! Switches are ranked in breadth-first order from a root. A route takes zero or more links towards lower ranks, and
//! then only links towards higher ranks, so the link dependency graph is acyclic. A link without flow control never
//! blocks another link, so a route may go up again after one.

use std::collections::VecDeque;
use std::sync::OnceLock;

use super::source_route::{NoRoute, Turn, compute_turn};
use crate::wiring::{CableEnd, LinkId, Wiring};

const UNREACHABLE: u16 = u16::MAX;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Up,
    Down,
}

/// The hop count to one destination switch, from each switch in each [`Phase`].
type Distances = Vec<[u16; 2]>;

#[derive(Debug)]
pub(super) struct UpDownRouter {
    ranks: Vec<usize>,
    /// Indexed by destination switch, and computed on first use.
    distances: Vec<OnceLock<Distances>>,
}

impl UpDownRouter {
    pub(super) fn new(wiring: &Wiring) -> UpDownRouter {
        let positions = wiring.search_breadth_first(|cable| cable.has_flow_control);
        UpDownRouter {
            ranks: positions.iter().map(|position| position.rank).collect(),
            distances: vec![OnceLock::new(); wiring.switch_count()],
        }
    }

    /// Returns the phase after `link` from switch `from` to switch `to`, or `None` if `phase` does not permit it.
    fn next_phase(
        &self,
        wiring: &Wiring,
        link: LinkId,
        (from, to): (usize, usize),
        phase: Phase,
    ) -> Option<Phase> {
        if !wiring.cable(link).has_flow_control {
            Some(Phase::Up)
        } else if self.ranks[to] < self.ranks[from] {
            (phase == Phase::Up).then_some(phase)
        } else {
            Some(Phase::Down)
        }
    }

    fn compute_distances(&self, wiring: &Wiring, destination: usize) -> Distances {
        let mut distances = vec![[UNREACHABLE; 2]; wiring.switch_count()];
        distances[destination] = [0; 2];
        let mut frontier = VecDeque::from([(destination, Phase::Up), (destination, Phase::Down)]);
        while let Some((switch, arrival_phase)) = frontier.pop_front() {
            let distance = distances[switch][arrival_phase as usize] + 1;
            for (link, previous) in wiring.trunks(switch) {
                for phase in [Phase::Up, Phase::Down] {
                    let entry = &mut distances[previous][phase as usize];
                    if *entry == UNREACHABLE
                        && self.next_phase(wiring, link, (previous, switch), phase) == Some(arrival_phase)
                    {
                        *entry = distance;
                        frontier.push_back((previous, phase));
                    }
                }
            }
        }
        distances
    }

    /// Appends a shortest route from node `from` to node `to` to `route`.
    ///
    /// Each choice among equivalent links consumes one digit of `to`. On a Clos network, this gives every destination
    /// a separate downward path.
    pub(super) fn append_route(
        &self,
        wiring: &Wiring,
        from: usize,
        to: usize,
        route: &mut Vec<Turn>,
    ) -> Result<(), NoRoute> {
        let error = NoRoute { from, to };
        let Some(CableEnd::SwitchPort(last_switch, last_port)) = wiring.peer(CableEnd::Node(to)) else {
            return Err(error);
        };
        let distances =
            self.distances[last_switch].get_or_init(|| self.compute_distances(wiring, last_switch));
        let mut location = wiring.peer(CableEnd::Node(from)).ok_or(error)?;
        let (mut phase, mut digits) = (Phase::Up, to);
        while let CableEnd::SwitchPort(switch, input_port) = location {
            if switch == last_switch {
                route.push(compute_turn(input_port, last_port));
                return Ok(());
            }
            let next_distance = distances[switch][phase as usize] - 1;
            let mut candidates = wiring.trunks(switch).filter_map(|(link, next)| {
                let next_phase = self.next_phase(wiring, link, (switch, next), phase)?;
                (distances[next][next_phase as usize] == next_distance).then_some((link, next_phase))
            });
            let candidate_count = candidates.clone().count();
            let selected = digits.checked_rem(candidate_count).and_then(|index| candidates.nth(index));
            let (link, next_phase) = selected.ok_or(error)?;
            let hop = wiring.hop(link);
            let CableEnd::SwitchPort(_, output_port) = hop.from else { break };
            route.push(compute_turn(input_port, output_port));
            location = hop.to;
            phase = next_phase;
            digits /= candidate_count;
        }
        Err(error)
    }
}
