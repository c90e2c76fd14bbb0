//! Errors in a network configuration.

use crate::routing::RouteError;
use crate::topology::TopologyError;
use crate::units::{Rate, Size, TimeSpan};
use crate::wiring::{CableEnd, Hop, MAX_NODES, WiringError, format_hops};

/// A configuration value that is out of range or inconsistent with another.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{key}: {reason}")]
pub struct ConfigError {
    /// The path of the value inside `[network]`, such as `cable.2.ends`.
    pub key: String,
    /// The violated constraint.
    pub reason: ConfigErrorKind,
}

/// The constraint that a configuration value violates.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages describe the variants")]
#[non_exhaustive]
pub enum ConfigErrorKind {
    #[error("{rate} is not from {min} to {max}")]
    RateOutOfRange { rate: Rate, min: Rate, max: Rate },
    #[error("{size} is not from {min} to {max}")]
    SizeOutOfRange { size: Size, min: Size, max: Size },
    #[error("a delay of {delay} exceeds the limit of {max}")]
    DelayTooLong { delay: TimeSpan, max: TimeSpan },
    #[error("specify a length or a delay, not both")]
    LengthAndDelay,
    #[error("the GO watermark, {go}, must be below the STOP watermark, {stop}")]
    WatermarkOrder { go: Size, stop: Size },
    #[error("{site_count} is not from 1 to {max}")]
    SiteCountOutOfRange { site_count: usize, max: usize },
    #[error("{node_count} nodes cannot be divided into {site_count} equal sites")]
    UnequalSites { node_count: usize, site_count: usize },
    #[error("{node_count} nodes exceed the limit of {MAX_NODES} nodes")]
    TooManyNodes { node_count: usize },
    #[error(
        "this table requires a topology; with explicit cables, give each WAN link a rate and flow-control = false"
    )]
    WideAreaWithoutTopology,
    #[error(transparent)]
    Topology(TopologyError),
    #[error(transparent)]
    Wiring(WiringError),
    #[error("no cable is connected to a node")]
    NoNodes,
    #[error("nic{node} has no cable")]
    NodeNotConnected { node: usize },
    #[error("there is no path from nic{node} to nic0")]
    Partitioned { node: usize },
    #[error("custom routes require a network of at most {max} nodes, but it has {node_count}")]
    TooManyNodesForCustomRoutes { node_count: usize, max: usize },
    #[error("the route from nic{from} to nic{to} is invalid: {error}")]
    InvalidRoute { from: usize, to: usize, error: RouteError },
    #[error("the route leads to {actual}, not to nic{expected}")]
    WrongDestination { actual: CableEnd, expected: usize },
    #[error("there is already a route from nic{from} to nic{to}")]
    DuplicateRoute { from: usize, to: usize },
    #[error(
        "the routes can deadlock on the cycle {}; change one, or set allow-deadlock = true",
        format_hops(cycle)
    )]
    DependencyCycle { cycle: Vec<Hop> },
}

impl ConfigErrorKind {
    pub(super) fn at_key(self, key: impl Into<String>) -> ConfigError {
        ConfigError { key: key.into(), reason: self }
    }
}
