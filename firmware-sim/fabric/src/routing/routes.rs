//! The routes between all pairs of nodes.

use std::collections::BTreeMap;

use super::dimension_order;
use super::source_route::{NoRoute, Turn};
use super::up_down::UpDownRouter;
use crate::graph::find_cycle;
use crate::topology::Grid;
use crate::wiring::{CableEnd, Hop, LinkId, Wiring};

/// The source routes between the nodes of a [`Wiring`], computed on demand.
#[derive(Debug)]
pub struct Routes {
    wiring: Wiring,
    algorithm: Algorithm,
    custom_routes: BTreeMap<(usize, usize), Vec<Turn>>,
}

#[derive(Debug)]
enum Algorithm {
    DimensionOrder(Grid),
    UpDown(UpDownRouter),
}

impl Routes {
    /// Creates the shortest up*/down* routes, distributed over equivalent paths by destination.
    pub fn new(wiring: Wiring) -> Routes {
        let algorithm = Algorithm::UpDown(UpDownRouter::new(&wiring));
        Routes { algorithm, wiring, custom_routes: BTreeMap::new() }
    }

    /// Creates dimension-order routes. `wiring` must have exactly the connections of `grid`.
    pub(crate) fn with_dimension_order(wiring: Wiring, grid: Grid) -> Routes {
        Routes { algorithm: Algorithm::DimensionOrder(grid), wiring, custom_routes: BTreeMap::new() }
    }

    /// Overrides the route from `from` to `to`, and returns the previous override.
    pub(crate) fn set_custom_route(&mut self, from: usize, to: usize, route: Vec<Turn>) -> Option<Vec<Turn>> {
        self.custom_routes.insert((from, to), route)
    }

    /// Returns the nodes, switches and cables.
    #[inline]
    pub fn wiring(&self) -> &Wiring {
        &self.wiring
    }

    /// Returns the route from node `from` to node `to`, or `None` if they are not connected. A node reaches itself
    /// through its switch.
    pub fn find_route(&self, from: usize, to: usize) -> Option<Vec<Turn>> {
        let mut route = Vec::new();
        self.write_route(from, to, &mut route).ok()?;
        Some(route)
    }

    /// Replaces the contents of `route` by the route from node `from` to node `to`.
    ///
    /// # Errors
    ///
    /// Fails if the nodes are not connected.
    pub fn write_route(&self, from: usize, to: usize, route: &mut Vec<Turn>) -> Result<(), NoRoute> {
        route.clear();
        if let Some(custom_route) = self.custom_routes.get(&(from, to)) {
            route.extend(custom_route);
            return Ok(());
        }
        match (self.wiring.peer(CableEnd::Node(from)), &self.algorithm) {
            (Some(CableEnd::Node(peer)), _) if peer == to => Ok(()),
            (Some(CableEnd::SwitchPort(..)), Algorithm::UpDown(router)) => {
                router.append_route(&self.wiring, from, to, route)
            }
            (Some(CableEnd::SwitchPort(..)), Algorithm::DimensionOrder(grid))
                if to < self.wiring.node_count() =>
            {
                dimension_order::append_route(grid, from, to, route);
                Ok(())
            }
            _ => Err(NoRoute { from, to }),
        }
    }

    /// Returns the links from node `from` to node `to`, including those at the two NICs.
    pub fn find_links(&self, from: usize, to: usize) -> Option<Vec<LinkId>> {
        self.wiring.trace_route(from, &self.find_route(from, to)?).ok()
    }

    /// Returns a cycle in the link dependency graph. The routes are deadlock-free if there is none (Dally and Seitz).
    pub fn find_dependency_cycle(&self) -> Option<Vec<Hop>> {
        let wiring = &self.wiring;
        let mut dependencies: Vec<Vec<usize>> = vec![Vec::new(); wiring.links().len()];
        let has_flow_control = |link: &LinkId| wiring.cable(*link).has_flow_control;
        // The computed routes from one switch to one node differ only in their first link, which is in no cycle.
        let mut last_destinations = vec![None; wiring.switch_count()];
        for to in 0..wiring.node_count() {
            for from in 0..wiring.node_count() {
                let Some(switch) = wiring.node_switch(from) else { continue };
                let is_computed = !self.custom_routes.contains_key(&(from, to));
                if is_computed && last_destinations[switch].replace(to) == Some(to) {
                    continue;
                }
                for pair in self.find_links(from, to).unwrap_or_default().windows(2) {
                    let successors = &mut dependencies[pair[0].index()];
                    if pair.iter().all(has_flow_control) && !successors.contains(&pair[1].index()) {
                        successors.push(pair[1].index());
                    }
                }
            }
        }
        Some(find_cycle(&dependencies)?.into_iter().map(|index| wiring.hop(LinkId(index as u32))).collect())
    }
}
