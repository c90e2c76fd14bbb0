//! Validation of a [`NetworkConfig`], and construction of its [`Network`].

use std::time::Duration;

use super::error::{ConfigError, ConfigErrorKind as Kind};
use super::tables::{CableConfig, NetworkConfig, RouteConfig, WideAreaConfig};
use crate::link::{LinkParams, LinkProfile};
use crate::network::Network;
use crate::routing::Routes;
use crate::switching::{ChannelPolicy, SwitchParams};
use crate::topology::Topology;
use crate::units::{Length, Rate, Size, TimeSpan};
use crate::wiring::{Cable, CableEnd, MAX_NODES, MAX_PORTS, Wiring, WiringError};

const MIN_RATE: Rate = Rate::from_bits_per_second(1000);
const MAX_RATE: Rate = Rate::from_bits_per_second(1_000_000_000_000);
const MAX_DELAY: Duration = Duration::from_secs(60);
const MAX_WATERMARK: Size = Size(1 << 20);
const MAX_BUFFER_SIZE: Size = Size(1 << 30);
const MAX_SITES: usize = MAX_PORTS - 1;
/// The deadlock check for custom routes is quadratic in the number of nodes.
const MAX_NODES_WITH_CUSTOM_ROUTES: usize = 1024;

impl NetworkConfig {
    /// Validates the configuration and builds the network. `default_node_count` applies only if
    /// [`NetworkConfig::node_count`] is `None`.
    ///
    /// # Errors
    ///
    /// Fails if a value is out of range, a node is unreachable, or a custom route is invalid or can deadlock.
    pub fn build(&self, default_node_count: usize) -> Result<Network, ConfigError> {
        match self.build_network(default_node_count, false) {
            // Retry without flow control on cables of another rate, which can break a cycle in the custom routes.
            Err(error) if !self.routes.is_empty() => {
                self.build_network(default_node_count, true).map_err(|_| error)
            }
            result => result,
        }
    }

    /// If `prefers_wan_links` is true, cables of another rate or framing have no flow control by default.
    fn build_network(
        &self,
        default_node_count: usize,
        prefers_wan_links: bool,
    ) -> Result<Network, ConfigError> {
        let NetworkConfig { profile, rate, length, delay, .. } = *self;
        let default_params = LinkKeys { profile, rate, length, delay }.resolve(LinkParams::default(), "")?;
        let switch_params = self.resolve_switch_params()?;
        let topology = self.resolve_topology(default_node_count)?;
        let mut wiring =
            topology.as_ref().map_or_else(Wiring::default, |topology| topology.to_wiring(default_params));
        // Dimension-order routing applies only while the connections are exactly those of a grid.
        let mut grid = topology.as_ref().and_then(Topology::grid).cloned();
        if let Some(wide_area) = &self.wide_area {
            wiring = wide_area.build_wiring(&wiring, default_params)?;
            grid = None;
        }
        for (index, config) in self.cables.iter().enumerate() {
            let key_prefix = format!("cable.{index}.");
            let cable = config.to_cable(&key_prefix, default_params, &wiring, prefers_wan_links)?;
            let is_new = wiring.connect_or_replace(cable).map_err(Kind::Wiring);
            if is_new.map_err(|kind| kind.at_key(key_prefix + "ends"))? {
                grid = None;
            }
        }
        let mut routes = match grid {
            Some(grid) => Routes::with_dimension_order(wiring, grid),
            None => Routes::new(wiring),
        };
        check_connectivity(&routes).map_err(|kind| kind.at_key("cable"))?;
        self.add_custom_routes(&mut routes)?;
        Ok(Network::new(routes, default_params, switch_params, self.reservable.0))
    }

    /// Returns the topology of one site, or `None` if explicit cables form the network.
    fn resolve_topology(&self, node_count: usize) -> Result<Option<Topology>, ConfigError> {
        let site_count = self.site_count();
        if !(1..=MAX_SITES).contains(&site_count) {
            return Err(Kind::SiteCountOutOfRange { site_count, max: MAX_SITES }.at_key("wide-area.clusters"));
        }
        match (&self.topology, self.cables.is_empty()) {
            (Some(topology), _) => Ok(Some(topology.clone())),
            (None, false) if self.wide_area.is_some() => {
                Err(Kind::WideAreaWithoutTopology.at_key("wide-area"))
            }
            (None, false) => Ok(None),
            (None, true) if !node_count.is_multiple_of(site_count) => {
                Err(Kind::UnequalSites { node_count, site_count }.at_key("wide-area.clusters"))
            }
            (None, true) => Topology::for_node_count(node_count / site_count)
                .map(Some)
                .map_err(|error| Kind::Topology(error).at_key("topology")),
        }
    }

    fn resolve_switch_params(&self) -> Result<SwitchParams, ConfigError> {
        let profile = self.profile.unwrap_or_default();
        let delay = self.switch_delay.map_or(profile.switch_delay(), Duration::from);
        check_delay("switch-delay", delay)?;
        check_size("stop-mark", self.stop_mark, Size(0), MAX_WATERMARK)?;
        if self.go_mark >= self.stop_mark {
            return Err(Kind::WatermarkOrder { go: self.go_mark, stop: self.stop_mark }.at_key("go-mark"));
        }
        check_size("buffer", self.buffer, Size(1), MAX_BUFFER_SIZE)?;
        check_size("store", self.store, Size(1), MAX_BUFFER_SIZE)?;
        let default_policy =
            if profile == LinkProfile::Atm { ChannelPolicy::One } else { ChannelPolicy::StopGo };
        Ok(SwitchParams {
            channel_policy: self.channels.unwrap_or(default_policy),
            delay,
            stop_watermark_bytes: self.stop_mark.0,
            go_watermark_bytes: self.go_mark.0,
            vc_buffer_bytes: self.buffer.0,
            packet_memory_bytes: self.store.0,
            corruption_probability: self.corruption.0,
        })
    }

    fn add_custom_routes(&self, routes: &mut Routes) -> Result<(), ConfigError> {
        if self.routes.is_empty() {
            return Ok(());
        }
        let (node_count, max) = (routes.wiring().node_count(), MAX_NODES_WITH_CUSTOM_ROUTES);
        if node_count > max {
            return Err(Kind::TooManyNodesForCustomRoutes { node_count, max }.at_key("route.0"));
        }
        for (index, route) in self.routes.iter().enumerate() {
            add_custom_route(routes, route).map_err(|kind| kind.at_key(format!("route.{index}.ports")))?;
        }
        if !self.allow_deadlock
            && let Some(cycle) = routes.find_dependency_cycle()
        {
            return Err(Kind::DependencyCycle { cycle }.at_key("route.0"));
        }
        Ok(())
    }
}

fn add_custom_route(routes: &mut Routes, config: &RouteConfig) -> Result<(), Kind> {
    let (wiring, from, to) = (routes.wiring(), config.from, config.to);
    let to_kind = |error| Kind::InvalidRoute { from, to, error };
    let route = wiring.route_from_ports(from, &config.ports).map_err(to_kind)?;
    let links = wiring.trace_route(from, &route).map_err(to_kind)?;
    let actual = wiring.hop(links[route.len()]).to;
    if actual != CableEnd::Node(to) {
        return Err(Kind::WrongDestination { actual, expected: to });
    }
    match routes.set_custom_route(from, to, route) {
        Some(_) => Err(Kind::DuplicateRoute { from, to }),
        None => Ok(()),
    }
}

fn check_connectivity(routes: &Routes) -> Result<(), Kind> {
    let wiring = routes.wiring();
    if wiring.node_count() == 0 {
        return Err(Kind::NoNodes);
    }
    let mut route = Vec::new();
    for node in 0..wiring.node_count() {
        if wiring.link_from(CableEnd::Node(node)).is_none() {
            return Err(Kind::NodeNotConnected { node });
        }
        if node > 0 && routes.write_route(node, 0, &mut route).is_err() {
            return Err(Kind::Partitioned { node });
        }
    }
    Ok(())
}

fn check_delay(key: &str, delay: Duration) -> Result<(), ConfigError> {
    if delay > MAX_DELAY {
        return Err(Kind::DelayTooLong { delay: TimeSpan(delay), max: TimeSpan(MAX_DELAY) }.at_key(key));
    }
    Ok(())
}

fn check_size(key: &str, size: Size, min: Size, max: Size) -> Result<(), ConfigError> {
    if !(min..=max).contains(&size) {
        return Err(Kind::SizeOutOfRange { size, min, max }.at_key(key));
    }
    Ok(())
}

/// The link keys that `[network]`, each cable and `[network.wide-area]` have in common.
struct LinkKeys {
    profile: Option<LinkProfile>,
    rate: Option<Rate>,
    length: Option<Length>,
    delay: Option<TimeSpan>,
}

impl LinkKeys {
    /// Returns `defaults` with these keys applied. Errors report the keys with `key_prefix`.
    fn resolve(self, defaults: LinkParams, key_prefix: &str) -> Result<LinkParams, ConfigError> {
        let profile_params = self.profile.map_or(defaults, LinkProfile::link_params);
        let rate = self.rate.unwrap_or(profile_params.rate);
        if !(MIN_RATE..=MAX_RATE).contains(&rate) {
            let kind = Kind::RateOutOfRange { rate, min: MIN_RATE, max: MAX_RATE };
            return Err(kind.at_key(format!("{key_prefix}rate")));
        }
        let (key, delay) = match (self.length, self.delay) {
            (Some(_), Some(_)) => return Err(Kind::LengthAndDelay.at_key(format!("{key_prefix}length"))),
            (Some(length), None) => ("length", LinkParams::propagation_delay(length)),
            (None, delay) => ("delay", delay.map_or(defaults.delay, Duration::from)),
        };
        check_delay(&format!("{key_prefix}{key}"), delay)?;
        Ok(LinkParams { rate, delay, framing: profile_params.framing })
    }
}

impl CableConfig {
    /// Returns the cable to add to `wiring`, in which it may replace an existing one.
    fn to_cable(
        &self,
        key_prefix: &str,
        defaults: LinkParams,
        wiring: &Wiring,
        prefers_wan_links: bool,
    ) -> Result<Cable, ConfigError> {
        let CableConfig { ends: [first, second], profile, rate, length, delay, flow_control } = *self;
        let params = LinkKeys { profile, rate, length, delay }.resolve(defaults, key_prefix)?;
        let is_store_and_forward = (params.rate, params.framing) != (defaults.rate, defaults.framing);
        let replaces_wan_link =
            wiring.link_from(first).is_some_and(|link| !wiring.cable(link).has_flow_control);
        let defaults_to_wan_link = is_store_and_forward && (replaces_wan_link || prefers_wan_links);
        if !flow_control.unwrap_or(!defaults_to_wan_link) {
            return Ok(Cable::between_gateways(first, second, params));
        }
        let is_inter_site = is_store_and_forward && params.rate <= defaults.rate;
        Ok(Cable { is_store_and_forward, is_inter_site, ..Cable::new(first, second, params) })
    }
}

impl WideAreaConfig {
    /// Returns the wiring of all sites, each a copy of `site`.
    fn build_wiring(&self, site: &Wiring, local_params: LinkParams) -> Result<Wiring, ConfigError> {
        let WideAreaConfig { clusters: site_count, profile, rate, length, delay } = *self;
        let wan_params = LinkKeys { profile, rate, length, delay }.resolve(local_params, "wide-area.")?;
        let node_count = site.node_count() * site_count;
        if node_count > MAX_NODES {
            return Err(Kind::TooManyNodes { node_count }.at_key("wide-area.clusters"));
        }
        connect_sites(site, site_count, local_params, wan_params)
            .map_err(|error| Kind::Wiring(error).at_key("wide-area"))
    }
}

/// Replicates `site`, and attaches a gateway to the first switch of each copy. The gateways have the highest switch
/// indices. Port `n` of a gateway leads to site `n`.
fn connect_sites(
    site: &Wiring,
    site_count: usize,
    local_params: LinkParams,
    wan_params: LinkParams,
) -> Result<Wiring, WiringError> {
    let gateway_port =
        |index: usize, port| CableEnd::SwitchPort(site_count * site.switch_count() + index, port);
    let mut wiring = Wiring::default();
    for index in 0..site_count {
        let relocate = |end| match end {
            CableEnd::Node(node) => CableEnd::Node(index * site.node_count() + node),
            CableEnd::SwitchPort(switch, port) => {
                CableEnd::SwitchPort(index * site.switch_count() + switch, port)
            }
        };
        for cable in site.cables() {
            wiring.connect(Cable { ends: cable.ends.map(relocate), ..*cable })?;
        }
        let uplink = relocate(CableEnd::SwitchPort(0, site.ports(0).len()));
        wiring.connect(Cable::new(uplink, gateway_port(index, index), local_params))?;
        for other in 0..index {
            let (first, second) = (gateway_port(other, index), gateway_port(index, other));
            wiring.connect(Cable::between_gateways(first, second, wan_params))?;
        }
    }
    Ok(wiring)
}
