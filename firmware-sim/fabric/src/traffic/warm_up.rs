//! The warm-up that precedes a measurement.

use std::time::Duration;

use lanai_protocol::Time;

use super::error::{MAX_WARM_UP_PACKETS, TrafficError};
use super::run::TrafficRun;
use super::stream::Stream;
use super::workload::{RunLength, Workload};
use crate::network::Network;

/// The approximate number of sampled routes. Each stream contributes at least one.
const ROUTE_SAMPLE_COUNT: usize = 4096;
const WARM_UP_PACKETS_PER_NODE: u64 = 20;

/// Runs the warm-up that [`RunLength`] specifies.
pub(super) fn warm_up(run: &mut TrafficRun, workload: &Workload) -> Result<(), TrafficError> {
    let network = run.simulator().network();
    let min_packet_count = WARM_UP_PACKETS_PER_NODE * network.node_count() as u64;
    let round_trip = estimate_round_trip(&workload.streams, network);
    if run.offered_packets_per_second() * round_trip.as_secs_f64() > MAX_WARM_UP_PACKETS as f64 {
        return Err(TrafficError::WarmUpTooLong { round_trip });
    }
    run.start_outages(Duration::ZERO);
    run.run_until(Time::ZERO + round_trip)?;
    match workload.length {
        RunLength::Packets(count) => run.run_packets(count / 10 + min_packet_count),
        RunLength::Time(duration) => run.run_until(Time::ZERO + round_trip.max(duration / 4)),
    }
}

/// Estimates the round trip of the slowest route of `streams`, on an idle store-and-forward network. Within that time
/// the first packets arrive, and their flow-control signals return.
fn estimate_round_trip(streams: &[Stream], network: &Network) -> Duration {
    let (mut rng, mut max_delay) = (fastrand::Rng::with_seed(0), Duration::ZERO);
    for stream in streams {
        let max_packet_bytes = u64::from(*stream.packet_bytes.end());
        for _ in 0..ROUTE_SAMPLE_COUNT.div_ceil(streams.len()) {
            let links = network.routes().find_links(stream.node, stream.destinations.sample(&mut rng));
            let hop_delays = links.into_iter().flatten().map(|link| {
                let params = network.wiring().cable(link).params;
                params.delay + params.transmission_time(max_packet_bytes, 0) + network.switch_params().delay
            });
            max_delay = max_delay.max(hop_delays.sum());
        }
    }
    2 * max_delay
}
