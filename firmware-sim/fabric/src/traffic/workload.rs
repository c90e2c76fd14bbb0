//! The description of a traffic run.

use std::time::Duration;

use lanai_protocol::Class;

use super::pattern::Pattern;
use super::stream::{Arrivals, Stream};
use crate::faults::{LinkFaults, Outage};

/// The length of a measurement. A warm-up of at least the round trip of the slowest route precedes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunLength {
    /// This number of delivered or dropped packets. The warm-up adds a tenth of it, plus 20 packets per node. The
    /// run is extended until the steady-state test has a result.
    Packets(u64),
    /// This duration. The warm-up lasts at least a quarter of it.
    Time(Duration),
}

/// The traffic, faults and length of a run.
#[derive(Clone, Debug)]
pub struct Workload {
    /// The packet sources.
    pub streams: Vec<Stream>,
    /// The length of the measurement.
    pub length: RunLength,
    /// The seed of all random choices.
    pub seed: u64,
    /// Faults on the nodes' links, which are applied when a packet arrives.
    pub link_faults: Vec<LinkFaults>,
    /// Cable outages, relative to the start of the measurement. An outage from time 0 also covers the warm-up.
    pub outages: Vec<Outage>,
}

impl Workload {
    /// Creates a workload without faults.
    pub fn new(streams: Vec<Stream>, length: RunLength, seed: u64) -> Workload {
        Workload { streams, length, seed, link_faults: Vec::new(), outages: Vec::new() }
    }

    /// Creates a workload in which each node offers `load` as a Poisson process of best-effort packets.
    pub fn symmetric(
        node_count: usize,
        pattern: Pattern,
        load: f64,
        packet_bytes: u32,
        length: RunLength,
    ) -> Workload {
        let to_stream = |(node, destinations)| Stream {
            node,
            destinations,
            class: Class::default(),
            load,
            packet_bytes: packet_bytes..=packet_bytes,
            arrivals: Arrivals::Poisson,
            group: 0,
        };
        let destinations = pattern.assign_destinations(node_count, &mut fastrand::Rng::with_seed(0));
        Workload::new(destinations.into_iter().enumerate().map(to_stream).collect(), length, 0)
    }
}
