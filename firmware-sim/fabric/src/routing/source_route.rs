//! Myrinet source routes, and their conversion to links.

use crate::wiring::{CableEnd, LinkId, Wiring};

/// One byte of a source route: the output port minus the input port at one switch. The return route is the forward
/// route, reversed and negated.
pub type Turn = i8;

pub(super) fn compute_turn(input_port: usize, output_port: usize) -> Turn {
    output_port as Turn - input_port as Turn
}

/// A pair of nodes that no route connects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("there is no route from nic{from} to nic{to}")]
pub struct NoRoute {
    /// The source node.
    pub from: usize,
    /// The destination node.
    pub to: usize,
}

/// The reason for which a source route does not end at a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum RouteError {
    #[error("nic{0} has no cable")]
    NodeNotConnected(usize),
    #[error("switch{switch} has no cable on port {port}")]
    NoCable { switch: usize, port: isize },
    #[error("it ends inside switch{0}")]
    TooShort(usize),
    #[error("it reaches nic{0} before its end")]
    TooLong(usize),
}

impl Wiring {
    /// Returns the output link for a packet that entered `switch` at `input_port` with the route byte `turn`.
    ///
    /// # Errors
    ///
    /// Fails if the output port has no cable.
    #[inline]
    pub fn apply_turn(&self, switch: usize, input_port: usize, turn: Turn) -> Result<LinkId, RouteError> {
        let port = input_port as isize + isize::from(turn);
        self.link_from(CableEnd::SwitchPort(switch, port as usize))
            .ok_or(RouteError::NoCable { switch, port })
    }

    /// Returns the links that `route` traverses from node `source`.
    ///
    /// # Errors
    ///
    /// Fails if the route selects a port without a cable, or does not end exactly at a node.
    pub fn trace_route(&self, source: usize, route: &[Turn]) -> Result<Vec<LinkId>, RouteError> {
        let mut link = self.link_from(CableEnd::Node(source)).ok_or(RouteError::NodeNotConnected(source))?;
        let mut links = vec![link];
        for &turn in route {
            link = match self.hop(link).to {
                CableEnd::Node(node) => return Err(RouteError::TooLong(node)),
                CableEnd::SwitchPort(switch, port) => self.apply_turn(switch, port, turn)?,
            };
            links.push(link);
        }
        self.hop(link).to.switch().map_or(Ok(links), |switch| Err(RouteError::TooShort(switch)))
    }

    /// Returns the route from node `source` that leaves successive switches through `output_ports`.
    ///
    /// # Errors
    ///
    /// Fails if a port has no cable, or if the route reaches a node before the last port.
    pub fn route_from_ports(&self, source: usize, output_ports: &[usize]) -> Result<Vec<Turn>, RouteError> {
        let mut location = self.peer(CableEnd::Node(source)).ok_or(RouteError::NodeNotConnected(source))?;
        let to_turn = |&output_port: &usize| match location {
            CableEnd::Node(node) => Err(RouteError::TooLong(node)),
            CableEnd::SwitchPort(switch, input_port) => {
                let error = RouteError::NoCable { switch, port: output_port as isize };
                location = self.peer(CableEnd::SwitchPort(switch, output_port)).ok_or(error)?;
                Ok(compute_turn(input_port, output_port))
            }
        };
        output_ports.iter().map(to_turn).collect()
    }
}
