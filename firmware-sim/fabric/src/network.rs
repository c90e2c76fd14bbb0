//! A validated network.

use std::sync::Arc;

use crate::link::LinkParams;
use crate::routing::Routes;
use crate::switching::SwitchParams;
use crate::wiring::{CableEnd, Wiring};

/// The wiring, routes and switch parameters that a [`NetworkConfig`](crate::NetworkConfig) builds. Every node is
/// connected. Clones share the wiring and the routes.
#[derive(Clone, Debug)]
pub struct Network {
    routes: Arc<Routes>,
    /// The site index of each switch.
    switch_sites: Arc<[usize]>,
    default_link_params: LinkParams,
    switch_params: SwitchParams,
    reservable_fraction: f64,
}

impl Network {
    pub(crate) fn new(
        routes: Routes,
        default_link_params: LinkParams,
        switch_params: SwitchParams,
        reservable_fraction: f64,
    ) -> Network {
        let positions = routes.wiring().search_breadth_first(|cable| !cable.is_inter_site);
        Network {
            switch_sites: positions.iter().map(|position| position.component).collect(),
            routes: Arc::new(routes),
            default_link_params,
            switch_params,
            reservable_fraction,
        }
    }

    /// Returns the number of nodes.
    pub fn node_count(&self) -> usize {
        self.wiring().node_count()
    }

    /// Returns the nodes, switches and cables.
    #[inline]
    pub fn wiring(&self) -> &Wiring {
        self.routes.wiring()
    }

    /// Returns the initial routes, which assume that every link is up.
    #[inline]
    pub fn routes(&self) -> &Routes {
        &self.routes
    }

    /// Returns the parameters of the cables that do not override them.
    pub fn default_link_params(&self) -> LinkParams {
        self.default_link_params
    }

    /// Returns the parameters of the cable at `node`, or the default ones if `node` does not exist.
    pub fn node_link_params(&self, node: usize) -> LinkParams {
        let link = self.wiring().link_from(CableEnd::Node(node));
        link.map_or(self.default_link_params, |link| self.wiring().cable(link).params)
    }

    /// Returns the parameters that all switches share.
    pub fn switch_params(&self) -> &SwitchParams {
        &self.switch_params
    }

    /// Returns the index of the site of `node`. Sites are the parts of the network that only WAN links connect.
    pub fn site_of(&self, node: usize) -> usize {
        self.wiring().node_switch(node).map_or(0, |switch| self.switch_sites[switch])
    }

    pub(crate) fn reservable_fraction(&self) -> f64 {
        self.reservable_fraction
    }
}
