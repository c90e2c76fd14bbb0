//! Generators for the regular topologies, and their text form.

use std::fmt;
use std::num::IntErrorKind;
use std::str::FromStr;

use serde::Deserialize;

use crate::link::LinkParams;
use crate::wiring::{Cable, CableEnd, MAX_NODES, MAX_PORTS, MAX_SWITCHES, Wiring};

const DEFAULT_CLOS_PORT_COUNT: usize = 16;
const MAX_DIMENSIONS: usize = 12;

/// A regular network, such as `crossbar:16`, `chain:3x4`, `mesh:8x8`, `torus:4x4x4` or `clos:1024`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Topology(Layout);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Layout {
    Grid(Grid),
    Clos { node_count: usize, port_count: usize },
}

/// A crossbar, chain, mesh or torus. The first ports of each switch connect its nodes. Each dimension then has one
/// port towards lower coordinates, and one towards higher coordinates.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Grid {
    /// The number of switches along each dimension.
    pub(crate) sizes: Vec<usize>,
    pub(crate) is_torus: bool,
    pub(crate) nodes_per_switch: usize,
}

/// An invalid topology string.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a topology: {kind}")]
pub struct TopologyError {
    text: String,
    kind: ErrorKind,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
enum ErrorKind {
    #[error(
        "expected crossbar:NODES, chain:SWITCHES[xNODES_EACH], mesh:8x8, torus:8x8 or clos:NODES[/PORTS]"
    )]
    Syntax,
    #[error("a size cannot be 0")]
    ZeroSize,
    #[error("the limit is {MAX_DIMENSIONS} dimensions")]
    TooManyDimensions,
    #[error("the limit is {MAX_NODES} nodes")]
    TooManyNodes,
    #[error("the limit is {MAX_SWITCHES} switches")]
    TooManySwitches,
    #[error("a switch has at most {MAX_PORTS} ports; try clos:{node_count}")]
    TooManyPorts { node_count: usize },
    #[error("the port count of a Clos switch must be even, and from 4 to {MAX_PORTS}")]
    InvalidClosPortCount,
}

/// Returns the cables of nodes that fill the first `nodes_per_switch` ports of consecutive switches.
fn generate_node_cables(node_count: usize, nodes_per_switch: usize) -> Vec<[CableEnd; 2]> {
    let to_cable =
        |node| [CableEnd::Node(node), CableEnd::SwitchPort(node / nodes_per_switch, node % nodes_per_switch)];
    (0..node_count).map(to_cable).collect()
}

impl Grid {
    /// Returns the port that leads along `dimension`.
    pub(crate) fn port(&self, dimension: usize, is_ascending: bool) -> usize {
        self.nodes_per_switch + 2 * dimension + usize::from(is_ascending)
    }

    fn switch_count(&self) -> usize {
        self.sizes.iter().fold(1, |count, &size| count.saturating_mul(size))
    }

    fn generate_cables(&self) -> Vec<[CableEnd; 2]> {
        let mut cables =
            generate_node_cables(self.switch_count() * self.nodes_per_switch, self.nodes_per_switch);
        let mut stride = 1;
        for (dimension, &size) in self.sizes.iter().enumerate() {
            for switch in 0..self.switch_count() {
                let neighbour = match switch / stride % size {
                    coordinate if coordinate + 1 < size => switch + stride,
                    coordinate if self.is_torus && size > 2 => switch - coordinate * stride,
                    _ => continue,
                };
                cables.push([
                    CableEnd::SwitchPort(switch, self.port(dimension, true)),
                    CableEnd::SwitchPort(neighbour, self.port(dimension, false)),
                ]);
            }
            stride *= size;
        }
        cables
    }
}

/// Returns the cables of a folded Clos network with full bisection bandwidth. Below the top level, half of the ports
/// of each switch are uplinks.
fn generate_clos_cables(node_count: usize, port_count: usize) -> Vec<[CableEnd; 2]> {
    let uplink_count = port_count / 2;
    let count_downlinks =
        |child_count: usize| if child_count <= port_count { port_count } else { uplink_count };
    let mut cables = generate_node_cables(node_count, count_downlinks(node_count));
    // A level consists of groups of switches. All switches of a group lead down to the same nodes.
    let mut level_start = 0;
    let mut group_count = node_count.div_ceil(count_downlinks(node_count));
    let mut group_size = 1;
    while group_count > 1 {
        let next_level_start = level_start + group_count * group_size;
        let downlink_count = count_downlinks(group_count);
        for switch in 0..group_count * group_size {
            let (group, offset) = (switch / group_size, switch % group_size);
            let first_parent =
                next_level_start + (group / downlink_count * group_size + offset) * uplink_count;
            for uplink in 0..uplink_count {
                cables.push([
                    CableEnd::SwitchPort(level_start + switch, uplink_count + uplink),
                    CableEnd::SwitchPort(first_parent + uplink, group % downlink_count),
                ]);
            }
        }
        level_start = next_level_start;
        group_count = group_count.div_ceil(downlink_count);
        group_size *= uplink_count;
    }
    cables
}

impl Topology {
    /// Returns a crossbar if `node_count` nodes fit on one switch, and otherwise a Clos network.
    pub(crate) fn for_node_count(node_count: usize) -> Result<Topology, TopologyError> {
        format!("{}:{node_count}", if node_count <= MAX_PORTS { "crossbar" } else { "clos" }).parse()
    }

    /// Returns the number of nodes.
    pub fn node_count(&self) -> usize {
        match &self.0 {
            Layout::Grid(grid) => grid.switch_count().saturating_mul(grid.nodes_per_switch),
            Layout::Clos { node_count, .. } => *node_count,
        }
    }

    /// Builds the wiring, with `params` on every cable.
    pub(crate) fn to_wiring(&self, params: LinkParams) -> Wiring {
        let mut wiring = Wiring::default();
        for [first, second] in self.generate_cables() {
            wiring.connect(Cable::new(first, second, params)).expect("parsing checked the limits");
        }
        wiring
    }

    pub(crate) fn grid(&self) -> Option<&Grid> {
        match &self.0 {
            Layout::Grid(grid) => Some(grid),
            Layout::Clos { .. } => None,
        }
    }

    fn generate_cables(&self) -> Vec<[CableEnd; 2]> {
        match &self.0 {
            Layout::Grid(grid) => grid.generate_cables(),
            Layout::Clos { node_count, port_count } => generate_clos_cables(*node_count, *port_count),
        }
    }

    fn check_limits(self) -> Result<Topology, ErrorKind> {
        let node_count = self.node_count();
        if node_count > MAX_NODES {
            return Err(ErrorKind::TooManyNodes);
        }
        for end in self.generate_cables().into_iter().flatten() {
            match end {
                CableEnd::SwitchPort(MAX_SWITCHES.., _) => return Err(ErrorKind::TooManySwitches),
                CableEnd::SwitchPort(_, MAX_PORTS..) => return Err(ErrorKind::TooManyPorts { node_count }),
                _ => {}
            }
        }
        Ok(self)
    }
}

/// Parses a positive size. Overflow saturates, so that the limit check reports it.
fn parse_size(digits: &str) -> Result<usize, ErrorKind> {
    match digits.trim().parse::<usize>() {
        Ok(0) => Err(ErrorKind::ZeroSize),
        Ok(size) => Ok(size),
        Err(error) if *error.kind() == IntErrorKind::PosOverflow => Ok(usize::MAX),
        Err(_) => Err(ErrorKind::Syntax),
    }
}

fn parse_topology(text: &str) -> Result<Topology, ErrorKind> {
    let text = text.to_lowercase();
    let (name, arguments) = text.split_once(':').ok_or(ErrorKind::Syntax)?;
    let (sizes, port_count) =
        arguments.split_once('/').map_or((arguments, None), |(sizes, ports)| (sizes, Some(ports)));
    let sizes = sizes.split(['x', '×']).map(parse_size).collect::<Result<Vec<usize>, _>>()?;
    let new_grid = |sizes: &[usize], is_torus, nodes_per_switch| {
        Layout::Grid(Grid { sizes: sizes.into(), is_torus, nodes_per_switch })
    };
    let layout = match (name.trim(), sizes.as_slice(), port_count) {
        ("crossbar", &[node_count], None) => new_grid(&[], false, node_count),
        ("chain", &[switch_count], None) => new_grid(&[switch_count], false, 1),
        ("chain", &[switch_count, nodes_per_switch], None) => {
            new_grid(&[switch_count], false, nodes_per_switch)
        }
        ("mesh" | "torus", sizes, None) if sizes.len() > MAX_DIMENSIONS => {
            return Err(ErrorKind::TooManyDimensions);
        }
        ("mesh", sizes, None) => new_grid(sizes, false, 1),
        ("torus", sizes, None) => new_grid(sizes, true, 1),
        ("clos", &[node_count], _) => match port_count.map_or(Ok(DEFAULT_CLOS_PORT_COUNT), parse_size)? {
            port_count @ 4..=MAX_PORTS if port_count % 2 == 0 => Layout::Clos { node_count, port_count },
            _ => return Err(ErrorKind::InvalidClosPortCount),
        },
        _ => return Err(ErrorKind::Syntax),
    };
    Topology(layout).check_limits()
}

impl FromStr for Topology {
    type Err = TopologyError;

    fn from_str(text: &str) -> Result<Topology, TopologyError> {
        parse_topology(text).map_err(|kind| TopologyError { text: text.into(), kind })
    }
}

impl TryFrom<String> for Topology {
    type Error = TopologyError;

    fn try_from(text: String) -> Result<Topology, TopologyError> {
        text.parse()
    }
}

impl fmt::Display for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Layout::Clos { node_count, port_count: DEFAULT_CLOS_PORT_COUNT } => {
                write!(f, "clos:{node_count}")
            }
            Layout::Clos { node_count, port_count } => write!(f, "clos:{node_count}/{port_count}"),
            Layout::Grid(Grid { sizes, is_torus, nodes_per_switch }) => {
                match (&sizes[..], is_torus, nodes_per_switch) {
                    ([], ..) => write!(f, "crossbar:{nodes_per_switch}"),
                    ([switch_count], false, 1) => write!(f, "chain:{switch_count}"),
                    ([switch_count], false, _) => write!(f, "chain:{switch_count}x{nodes_per_switch}"),
                    _ => {
                        let sizes = Vec::from_iter(sizes.iter().map(usize::to_string)).join("x");
                        write!(f, "{}:{sizes}", if *is_torus { "torus" } else { "mesh" })
                    }
                }
            }
        }
    }
}
