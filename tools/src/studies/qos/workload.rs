//! The network and the traffic of the QoS study.

use std::ops::RangeInclusive;
use std::time::Duration;

use lanai_fabric::traffic::{Arrivals, Destinations, Pattern, RunLength, Stream, Workload};
use lanai_fabric::units::{Probability, Rate, Size};
use lanai_fabric::{AdmissionControl, ChannelPolicy, Network, NetworkConfig};
use lanai_protocol::Class;

use crate::error::{CommandError, Result};

pub(super) const TOPOLOGY: &str = "clos:64";
pub(super) const LINK_RATE: Rate = Rate::from_bits_per_second(8_000_000_000);
/// The buffer memory of each port, which is divided among its virtual channels.
pub(super) const PORT_MEMORY: Size = Size(64 << 10);
/// Leaves capacity for control traffic, which makes no reservation.
const RESERVABLE_FRACTION: Probability = Probability(0.75);
const CONNECTIONS_PER_CLASS: usize = 4;
/// The number of destinations that a connection tries before it is omitted.
const MAX_ADMISSION_ATTEMPTS: usize = 20;

pub(super) fn build_network(policy: ChannelPolicy) -> Result<Network> {
    let config = NetworkConfig {
        rate: Some(LINK_RATE),
        channels: Some(policy),
        buffer: Size(PORT_MEMORY.0 / policy.vc_count() as u64),
        reservable: RESERVABLE_FRACTION,
        ..NetworkConfig::with_topology(TOPOLOGY.parse().map_err(CommandError::failed)?)
    };
    config.build(0).map_err(CommandError::failed)
}

/// Returns the packet sizes and the arrival process of `class`.
fn get_source_model(class: Class) -> (RangeInclusive<u32>, Arrivals) {
    match class {
        Class::Control => (64..=512, Arrivals::Poisson),
        Class::Audio => (128..=128, Arrivals::Periodic),
        Class::Video => (1024..=2048, Arrivals::Bursty(4.0)),
        Class::ControlledLoad => (2048..=2048, Arrivals::Periodic),
        _ => (64..=2048, Arrivals::Bursty(8.0)),
    }
}

/// Builds traffic in which each class offers an eighth of `total_load`. Audio, video and controlled load consist of
/// connections that pass admission control.
pub(super) fn build_workload(network: &Network, total_load: f64, seed: u64, duration: Duration) -> Workload {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut admission = AdmissionControl::new(network.clone());
    let load = total_load / Class::COUNT as f64;
    let connection_load = load / CONNECTIONS_PER_CLASS as f64;
    let connection_rate =
        Rate::from_bytes_per_second((connection_load * LINK_RATE.bytes_per_second()) as u64);
    let mut streams = Vec::new();
    for &class in Class::ALL {
        let all_destinations =
            Pattern::PerSenderZipf(1.0).assign_destinations(network.node_count(), &mut rng);
        for (node, destinations) in all_destinations.into_iter().enumerate() {
            let (packet_bytes, arrivals) = get_source_model(class);
            let stream =
                Stream { node, destinations, class, load, packet_bytes, arrivals, group: class.index() };
            if !class.is_regulated() || class == Class::Control {
                streams.push(stream);
                continue;
            }
            for _ in 0..CONNECTIONS_PER_CLASS {
                let mut candidates =
                    (0..MAX_ADMISSION_ATTEMPTS).map(|_| stream.destinations.sample(&mut rng));
                let admitted_destination = candidates.find(|&destination| {
                    let links = network.routes().find_links(node, destination);
                    links.is_some_and(|links| admission.reserve(links, connection_rate).is_ok())
                });
                if let Some(destination) = admitted_destination {
                    let destinations = Destinations::fixed(destination);
                    streams.push(Stream { destinations, load: connection_load, ..stream.clone() });
                }
            }
        }
    }
    Workload::new(streams, RunLength::Time(duration), rng.u64(..))
}
