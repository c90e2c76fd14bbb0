//! Packet sources and their arrival processes.

use std::ops::RangeInclusive;

use fastrand::Rng;
use lanai_protocol::{Class, Time};

use super::pattern::Destinations;

/// The process that determines the creation times of packets.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Arrivals {
    /// Exponentially distributed intervals.
    Poisson,
    /// A constant data rate.
    Periodic,
    /// Bursts of this mean number of packets, each to one destination at the link rate, with exponentially
    /// distributed pauses between them.
    Bursty(f64),
}

/// The packets of one traffic class from one node.
#[derive(Clone, Debug)]
pub struct Stream {
    /// The sending node.
    pub node: usize,
    /// The distribution of the destinations.
    pub destinations: Destinations,
    /// The traffic class.
    pub class: Class,
    /// The offered load, as a fraction of the rate of the node's link. It excludes the route, CRC and gap.
    pub load: f64,
    /// The packet sizes, which are uniformly distributed.
    pub packet_bytes: RangeInclusive<u32>,
    /// The arrival process.
    pub arrivals: Arrivals,
    /// The index in [`RunStats::groups`](super::RunStats::groups) under which the packets are counted.
    pub group: usize,
}

/// The generator of one stream. It holds only the next packet, so the sender's backlog uses no memory. Each generator
/// has its own RNG, so the offered traffic does not depend on the network.
pub(super) struct PacketGenerator<'a> {
    stream: &'a Stream,
    destination: usize,
    size_bytes: u32,
    creation_nanos: f64,
    nanos_per_byte: f64,
    rng: Rng,
}

impl<'a> PacketGenerator<'a> {
    pub(super) fn new(stream: &'a Stream, nanos_per_byte: f64, mut rng: Rng) -> PacketGenerator<'a> {
        let destination = stream.destinations.sample(&mut rng);
        let size_bytes = rng.u32(stream.packet_bytes.clone());
        let mut generator =
            PacketGenerator { stream, destination, size_bytes, creation_nanos: 0.0, nanos_per_byte, rng };
        generator.creation_nanos = match stream.arrivals {
            Arrivals::Poisson => generator.sample_exponential(generator.mean_packet_nanos() / stream.load),
            Arrivals::Periodic => generator.rng.f64() * generator.mean_packet_nanos() / stream.load,
            Arrivals::Bursty(burst_length) => generator.sample_pause(burst_length),
        };
        generator
    }

    pub(super) fn stream(&self) -> &'a Stream {
        self.stream
    }

    pub(super) fn destination(&self) -> usize {
        self.destination
    }

    pub(super) fn size_bytes(&self) -> u32 {
        self.size_bytes
    }

    pub(super) fn creation_time(&self) -> Time {
        Time::from_nanos(self.creation_nanos as u64)
    }

    /// Returns the mean rate at which packets are created.
    pub(super) fn packets_per_second(&self) -> f64 {
        1e9 * self.stream.load / self.mean_packet_nanos()
    }

    /// Replaces the current packet by the next one.
    pub(super) fn generate_next(&mut self) {
        let (load, packet_nanos) = (self.stream.load, f64::from(self.size_bytes) * self.nanos_per_byte);
        let (interval_nanos, continues_burst) = match self.stream.arrivals {
            Arrivals::Poisson => (self.sample_exponential(self.mean_packet_nanos() / load), false),
            Arrivals::Periodic => (packet_nanos / load, false),
            Arrivals::Bursty(burst_length) => {
                let continues_burst = self.rng.f64() * burst_length > 1.0;
                let pause_nanos = if continues_burst { 0.0 } else { self.sample_pause(burst_length) };
                (packet_nanos / load.max(1.0) + pause_nanos, continues_burst)
            }
        };
        self.creation_nanos += interval_nanos;
        self.size_bytes = self.rng.u32(self.stream.packet_bytes.clone());
        if !continues_burst {
            self.destination = self.stream.destinations.sample(&mut self.rng);
        }
    }

    fn sample_pause(&mut self, burst_length: f64) -> f64 {
        let idle_ratio = (1.0 / self.stream.load - 1.0).max(0.0);
        self.sample_exponential(burst_length * self.mean_packet_nanos() * idle_ratio)
    }

    fn sample_exponential(&mut self, mean: f64) -> f64 {
        -mean * (1.0 - self.rng.f64()).ln()
    }

    fn mean_packet_nanos(&self) -> f64 {
        let sizes = &self.stream.packet_bytes;
        f64::from(*sizes.start()).midpoint(f64::from(*sizes.end())) * self.nanos_per_byte
    }
}
