//! The graph of nodes, switches and cables.

use std::collections::VecDeque;
use std::fmt;
use std::str::FromStr;

use serde::Deserialize;

use crate::link::LinkParams;

/// The maximum number of nodes in a network.
pub const MAX_NODES: usize = 8192;
/// The maximum number of switches in a network.
pub const MAX_SWITCHES: usize = 4096;
/// The maximum number of ports on a switch. The difference between any two must fit in a signed route byte.
pub const MAX_PORTS: usize = 128;

/// A port to which a cable can connect. Its text form is `nic3` or `switch0.5`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(try_from = "String")]
pub enum CableEnd {
    /// The NIC of the node with this index.
    Node(usize),
    /// A switch index, and a port index on that switch.
    SwitchPort(usize, usize),
}

impl CableEnd {
    /// Returns the switch index, or `None` for a node.
    #[inline]
    pub fn switch(self) -> Option<usize> {
        match self {
            CableEnd::Node(_) => None,
            CableEnd::SwitchPort(switch, _) => Some(switch),
        }
    }
}

impl fmt::Display for CableEnd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            CableEnd::Node(node) => write!(f, "nic{node}"),
            CableEnd::SwitchPort(switch, port) => write!(f, "switch{switch}.{port}"),
        }
    }
}

impl FromStr for CableEnd {
    type Err = WiringError;

    fn from_str(text: &str) -> Result<CableEnd, WiringError> {
        let lowercase = text.trim().to_ascii_lowercase();
        let (prefix, indices) = lowercase.split_at(lowercase.find(|c: char| c.is_ascii_digit()).unwrap_or(0));
        let end = match (prefix.trim_end(), indices.split_once(['.', ':'])) {
            ("nic" | "node" | "n", None) => indices.parse().ok().map(CableEnd::Node),
            ("switch" | "sw" | "s", Some((switch, port))) => match (switch.parse(), port.parse()) {
                (Ok(switch), Ok(port)) => Some(CableEnd::SwitchPort(switch, port)),
                _ => None,
            },
            _ => None,
        };
        end.ok_or_else(|| WiringError::InvalidEnd(text.into()))
    }
}

impl TryFrom<String> for CableEnd {
    type Error = WiringError;

    fn try_from(text: String) -> Result<CableEnd, WiringError> {
        text.parse()
    }
}

/// The reason for which a cable cannot be connected.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum WiringError {
    #[error(
        "invalid cable end {0:?}: expected a NIC such as \"nic3\" or a switch port such as \"switch0.5\""
    )]
    InvalidEnd(String),
    #[error("{0} already has a cable")]
    AlreadyConnected(CableEnd),
    #[error("both ends of the cable are {0}")]
    SameEnds(CableEnd),
    #[error("{0} exceeds the limits of {MAX_NODES} nodes, {MAX_SWITCHES} switches and {MAX_PORTS} ports")]
    OutOfRange(CableEnd),
}

/// A full-duplex connection, which consists of one link in each direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cable {
    /// The two connected ports.
    pub ends: [CableEnd; 2],
    /// The rate, delay and framing of both links.
    pub params: LinkParams,
    /// Whether packets are completely buffered before and after the cable, as a change of rate requires.
    pub is_store_and_forward: bool,
    /// Whether the receiver can stop the sender. If false, the cable must be store-and-forward, and packets are
    /// dropped when the switch's packet memory is full.
    pub has_flow_control: bool,
    /// Whether the cable is a WAN link, which connects two sites.
    pub is_inter_site: bool,
}

impl Cable {
    /// Creates a cut-through cable with flow control.
    pub fn new(first: CableEnd, second: CableEnd, params: LinkParams) -> Cable {
        let ends = [first, second];
        Cable { ends, params, is_store_and_forward: false, has_flow_control: true, is_inter_site: false }
    }

    /// Creates a WAN link: store-and-forward, without flow control.
    pub fn between_gateways(first: CableEnd, second: CableEnd, params: LinkParams) -> Cable {
        let ends = [first, second];
        Cable { ends, params, is_store_and_forward: true, has_flow_control: false, is_inter_site: true }
    }
}

/// The identifier of a link, which is one direction of a cable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkId(pub(crate) u32);

impl LinkId {
    /// Returns the link's index in [`Wiring::links`].
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }

    /// Returns the opposite link of the same cable.
    #[inline]
    pub fn reverse(self) -> LinkId {
        LinkId(self.0 ^ 1)
    }
}

/// The two ends of a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hop {
    /// The sending port.
    pub from: CableEnd,
    /// The receiving port.
    pub to: CableEnd,
}

impl fmt::Display for Hop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} -> {}", self.from, self.to)
    }
}

/// Formats `hops` as a comma-separated list.
pub(crate) fn format_hops(hops: &[Hop]) -> String {
    Vec::from_iter(hops.iter().map(Hop::to_string)).join(", ")
}

/// The position of a switch in a breadth-first search.
#[derive(Clone, Copy)]
pub(crate) struct SearchPosition {
    /// The number of switches that were discovered before it.
    pub(crate) rank: usize,
    /// The index of its connected component.
    pub(crate) component: usize,
}

/// The cables of a network. A node, switch or port exists once a cable connects to it or to one with a higher index.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Wiring {
    cables: Vec<Cable>,
    /// The outgoing link of each node.
    nodes: Vec<Option<LinkId>>,
    /// The outgoing link of each port of each switch.
    switches: Vec<Vec<Option<LinkId>>>,
}

impl Wiring {
    /// Adds `cable`.
    ///
    /// # Errors
    ///
    /// Fails if the ends are equal, or if an end already has a cable or exceeds a limit.
    pub fn connect(&mut self, cable: Cable) -> Result<(), WiringError> {
        if cable.ends[0] == cable.ends[1] {
            return Err(WiringError::SameEnds(cable.ends[0]));
        }
        for end in cable.ends {
            if self.link_entry(end)?.is_some() {
                return Err(WiringError::AlreadyConnected(end));
            }
        }
        let forward = LinkId(2 * self.cables.len() as u32);
        *self.link_entry(cable.ends[0])? = Some(forward);
        *self.link_entry(cable.ends[1])? = Some(forward.reverse());
        self.cables.push(cable);
        Ok(())
    }

    /// Adds `cable`, or replaces the cable between the same two ends. Returns true if the connection is new.
    pub(crate) fn connect_or_replace(&mut self, cable: Cable) -> Result<bool, WiringError> {
        match self.link_from(cable.ends[0]) {
            Some(link) if self.hop(link).to == cable.ends[1] => {
                let existing = &mut self.cables[link.index() / 2];
                *existing = Cable { ends: existing.ends, ..cable };
                Ok(false)
            }
            _ => self.connect(cable).map(|()| true),
        }
    }

    /// Returns the entry for the outgoing link of `end`, extending the tables as needed.
    fn link_entry(&mut self, end: CableEnd) -> Result<&mut Option<LinkId>, WiringError> {
        fn get_or_extend<T: Default>(entries: &mut Vec<T>, index: usize) -> &mut T {
            entries.resize_with(entries.len().max(index + 1), T::default);
            &mut entries[index]
        }
        match end {
            CableEnd::Node(node) if node < MAX_NODES => Ok(get_or_extend(&mut self.nodes, node)),
            CableEnd::SwitchPort(switch, port) if switch < MAX_SWITCHES && port < MAX_PORTS => {
                Ok(get_or_extend(get_or_extend(&mut self.switches, switch), port))
            }
            _ => Err(WiringError::OutOfRange(end)),
        }
    }

    /// Returns the number of nodes.
    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    /// Returns the number of switches.
    pub fn switch_count(&self) -> usize {
        self.switches.len()
    }

    /// Returns the cables in the order in which they were connected.
    pub fn cables(&self) -> &[Cable] {
        &self.cables
    }

    /// Returns both links of every cable.
    pub fn links(&self) -> impl ExactSizeIterator<Item = LinkId> + use<> {
        (0..2 * self.cables.len() as u32).map(LinkId)
    }

    /// Returns the outgoing link of each port of `switch`, up to its highest connected port.
    #[inline]
    pub fn ports(&self, switch: usize) -> &[Option<LinkId>] {
        self.switches.get(switch).map_or(&[], Vec::as_slice)
    }

    /// Returns the outgoing link of `end`, or `None` if it has no cable.
    #[inline]
    pub fn link_from(&self, end: CableEnd) -> Option<LinkId> {
        match end {
            CableEnd::Node(node) => *self.nodes.get(node)?,
            CableEnd::SwitchPort(switch, port) => *self.ports(switch).get(port)?,
        }
    }

    /// Returns the outgoing link of `node`, which must be connected.
    #[inline]
    pub(crate) fn node_link(&self, node: usize) -> LinkId {
        self.link_from(CableEnd::Node(node)).expect("the node must exist and have a cable")
    }

    /// Returns the switch to which `node` is connected.
    pub(crate) fn node_switch(&self, node: usize) -> Option<usize> {
        self.peer(CableEnd::Node(node))?.switch()
    }

    /// Returns the cable that contains `link`.
    #[inline]
    pub fn cable(&self, link: LinkId) -> &Cable {
        &self.cables[link.index() / 2]
    }

    /// Returns the ends of `link`.
    #[inline]
    pub fn hop(&self, link: LinkId) -> Hop {
        let (ends, sender_index) = (self.cable(link).ends, link.index() % 2);
        Hop { from: ends[sender_index], to: ends[1 - sender_index] }
    }

    /// Returns the other end of the cable at `end`, or `None` if it has no cable.
    #[inline]
    pub fn peer(&self, end: CableEnd) -> Option<CableEnd> {
        self.link_from(end).map(|link| self.hop(link).to)
    }

    /// Returns each link from `switch` to a switch, with the index of the receiving switch.
    pub(crate) fn trunks(&self, switch: usize) -> impl Iterator<Item = (LinkId, usize)> + Clone {
        self.ports(switch).iter().flatten().filter_map(|&link| Some((link, self.hop(link).to.switch()?)))
    }

    /// Searches the switches over the cables that `is_traversable` accepts, and returns the position of each. The
    /// root of each component is the switch of its lowest node.
    pub(crate) fn search_breadth_first(&self, is_traversable: fn(&Cable) -> bool) -> Vec<SearchPosition> {
        let mut positions = vec![None; self.switch_count()];
        let (mut rank, mut component) = (0, 0);
        let switches_with_nodes = (0..self.node_count()).filter_map(|node| self.node_switch(node));
        for root in switches_with_nodes.chain(0..self.switch_count()) {
            if positions[root].is_some() {
                continue;
            }
            let mut frontier = VecDeque::from([root]);
            while let Some(switch) = frontier.pop_front() {
                if positions[switch].is_none() {
                    positions[switch] = Some(SearchPosition { rank, component });
                    rank += 1;
                    let trunks = self.trunks(switch).filter(|&(link, _)| is_traversable(self.cable(link)));
                    frontier.extend(trunks.map(|(_, neighbour)| neighbour));
                }
            }
            component += 1;
        }
        positions.into_iter().flatten().collect()
    }
}
