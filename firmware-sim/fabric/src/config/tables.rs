//! The TOML tables. Each field is named after its key.

use serde::Deserialize;

use crate::link::LinkProfile;
use crate::switching::ChannelPolicy;
use crate::topology::Topology;
use crate::units::{Length, Probability, Rate, Size, TimeSpan, deserialize_some_ignoring_case};
use crate::wiring::CableEnd;

/// The description of a network. Optional parameters default to those of the profile.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct NetworkConfig {
    /// The topology of the network, or of each site if `wide_area` is set.
    pub topology: Option<Topology>,
    /// The link technology; `myrinet-2000` if `None`.
    #[serde(default, deserialize_with = "deserialize_some_ignoring_case")]
    pub profile: Option<LinkProfile>,
    /// The default link rate.
    pub rate: Option<Rate>,
    /// The default cable length.
    pub length: Option<Length>,
    /// The default propagation delay, as an alternative to `length`.
    pub delay: Option<TimeSpan>,
    /// The time from the arrival of a packet's first bit at a switch to the selection of its output port.
    pub switch_delay: Option<TimeSpan>,
    /// The virtual channels, flow control and arbitration of the switches.
    #[serde(default, deserialize_with = "deserialize_some_ignoring_case")]
    pub channels: Option<ChannelPolicy>,
    /// The watermark at which a slack buffer sends STOP.
    pub stop_mark: Size,
    /// The watermark at which a slack buffer sends GO.
    pub go_mark: Size,
    /// The buffer size of each virtual channel at each input, under credit flow control.
    pub buffer: Size,
    /// The size of a switch's packet memory, which multicast and links without flow control use.
    pub store: Size,
    /// The probability that one link corrupts a packet.
    pub corruption: Probability,
    /// The fraction of each link that can be reserved. The remainder is for headers and unreserved traffic.
    pub reservable: Probability,
    /// Cables that form the network, extend the topology, or replace cables of the topology.
    #[serde(rename = "cable")]
    pub cables: Vec<CableConfig>,
    /// Custom routes, which replace the computed ones.
    #[serde(rename = "route")]
    pub routes: Vec<RouteConfig>,
    /// Whether custom routes that can deadlock are accepted.
    pub allow_deadlock: bool,
    /// Replicates the topology at several sites, and connects them with WAN links.
    pub wide_area: Option<WideAreaConfig>,
}

impl Default for NetworkConfig {
    fn default() -> NetworkConfig {
        NetworkConfig {
            topology: None,
            profile: None,
            rate: None,
            length: None,
            delay: None,
            switch_delay: None,
            channels: None,
            stop_mark: Size(56),
            go_mark: Size(40),
            buffer: Size(16 << 10),
            store: Size(64 << 20),
            corruption: Probability(0.0),
            reservable: Probability(0.9),
            cables: Vec::new(),
            routes: Vec::new(),
            allow_deadlock: false,
            wide_area: None,
        }
    }
}

impl NetworkConfig {
    /// Creates the default configuration with `topology`.
    pub fn with_topology(topology: Topology) -> NetworkConfig {
        NetworkConfig { topology: Some(topology), ..NetworkConfig::default() }
    }

    /// Returns the number of nodes that the topology and the cables define, or `None` if they define none.
    pub fn node_count(&self) -> Option<usize> {
        let cable_counts = self.cables.iter().flat_map(|cable| cable.ends).filter_map(|end| match end {
            CableEnd::Node(node) => Some(node.saturating_add(1)),
            CableEnd::SwitchPort(..) => None,
        });
        let nodes_per_site = self.topology.as_ref().map(Topology::node_count);
        cable_counts.chain(nodes_per_site.map(|count| count.saturating_mul(self.site_count()))).max()
    }

    pub(super) fn site_count(&self) -> usize {
        self.wide_area.as_ref().map_or(1, |wide_area| wide_area.clusters)
    }
}

/// One explicit cable. Optional parameters default to those of the network.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct CableConfig {
    /// The two connected ports.
    pub ends: [CableEnd; 2],
    /// The link technology.
    #[serde(default, deserialize_with = "deserialize_some_ignoring_case")]
    pub profile: Option<LinkProfile>,
    /// The link rate.
    pub rate: Option<Rate>,
    /// The cable length.
    pub length: Option<Length>,
    /// The propagation delay, as an alternative to `length`.
    pub delay: Option<TimeSpan>,
    /// Whether the receiver can stop the sender. The default is true, except for a cable of another rate or framing
    /// that replaces a WAN link, or that is in a network whose custom routes could otherwise deadlock.
    pub flow_control: Option<bool>,
}

/// One custom route.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RouteConfig {
    /// The source node.
    pub from: usize,
    /// The destination node.
    pub to: usize,
    /// The output port at each switch.
    pub ports: Vec<usize>,
}

/// Several sites, each with a gateway switch, and a WAN link between every two gateways.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct WideAreaConfig {
    /// The number of sites. The nodes of each site have consecutive indices.
    pub clusters: usize,
    /// The technology of the WAN links.
    #[serde(default, deserialize_with = "deserialize_some_ignoring_case")]
    pub profile: Option<LinkProfile>,
    /// The rate of the WAN links.
    pub rate: Option<Rate>,
    /// The length of the WAN links.
    pub length: Option<Length>,
    /// The one-way delay of the WAN links, as an alternative to `length`.
    pub delay: Option<TimeSpan>,
}
