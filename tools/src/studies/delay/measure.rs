//! Measures one-way delays between ports on two switches, in virtual time.

use std::time::Duration;

use lanai_fabric::LinkParams;
use lanai_firmware::Simulation;
use lanai_firmware::cluster::Cluster;
use lanai_protocol::Time;
use lanai_userlib::{Adapter, Envelope, Filter, Port, PortAddr};
use serde::Serialize;

use crate::error::{CommandError, Result};
use crate::studies::point_to_point::TIMEOUT;

/// Stream `n` goes from node `n` on the first switch to node `NODES_PER_SWITCH + n` on the second.
pub(super) const NODES_PER_SWITCH: usize = 7;
/// Every round ends within this interval.
const ROUND_INTERVAL: Duration = Duration::from_millis(10);
/// The spread of the start times in [`StartMode::Together`].
pub(super) const START_JITTER: Duration = Duration::from_nanos(300);

/// The start times of the senders in one round.
#[derive(Clone, Copy, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub(super) enum StartMode {
    /// Nearly simultaneous, as after a barrier.
    Together,
    /// Uniformly distributed over the link time of all the messages.
    Scattered,
    /// For each sender, as soon as its previous message is acknowledged.
    BackToBack,
}

impl StartMode {
    /// Returns the interval within which the senders of one round start.
    pub(super) fn spread(self, link: LinkParams, stream_count: usize, size_bytes: u64) -> Duration {
        if self == StartMode::Scattered {
            link.transmission_time(size_bytes, 1) * stream_count as u32
        } else {
            START_JITTER
        }
    }
}

/// Returns the delays, in microseconds, of `round_count` messages on each of `stream_count` streams.
pub(super) fn measure_delays(
    cluster: &Cluster,
    stream_count: usize,
    size_bytes: u64,
    round_count: u32,
    start_mode: StartMode,
) -> Result<Vec<f64>> {
    let simulation = Simulation::new(cluster).map_err(CommandError::invalid_input)?;
    let open_port = |node| -> Result<Port> { Ok(Adapter::new(simulation.device(node)?)?.port(1)?) };
    let mut port_pairs = Vec::new();
    for node in 0..stream_count {
        port_pairs.push((open_port(node)?, open_port(NODES_PER_SWITCH + node)?));
    }
    let runtime = simulation.runtime();
    // Each run has its own start times, so that pooled runs are independent samples.
    let mut rng = fastrand::Rng::with_seed(cluster.seed ^ (size_bytes << 32) ^ ((stream_count as u64) << 24));
    let link = cluster.build_network().map_err(CommandError::invalid_input)?.default_link_params();
    let spread = start_mode.spread(link, stream_count, size_bytes);
    let last_timed_round = if start_mode == StartMode::BackToBack { 2 } else { u32::MAX };
    // An additional first round opens the flows, and is not counted.
    let message_count = round_count + 1;
    let mut threads = Vec::new();
    for (sender, receiver) in port_pairs {
        let start_times: Vec<Time> = (1..=message_count)
            .map(|round| {
                runtime.now() + ROUND_INTERVAL * round.min(last_timed_round) + spread.mul_f64(rng.f64())
            })
            .collect();
        let destination = receiver.address();
        let send_all = move || -> Result<Vec<Time>> {
            start_times.into_iter().map(|time| send_message(&sender, destination, size_bytes, time)).collect()
        };
        let receive_all = move || -> Result<Vec<Time>> {
            (0..message_count).map(|_| receive_message(&receiver, size_bytes)).collect()
        };
        threads.push((runtime.spawn("sender", send_all)?, runtime.spawn("receiver", receive_all)?));
    }
    let mut delays_us = Vec::new();
    for (sender, receiver) in threads {
        let times = sender.join(TIMEOUT)??.into_iter().zip(receiver.join(TIMEOUT)??);
        delays_us.extend(
            times.skip(1).map(|(send_time, arrival_time)| (arrival_time - send_time).as_secs_f64() * 1e6),
        );
    }
    Ok(delays_us)
}

/// Sends one message no earlier than `start_time`, waits for its completion, and returns the time of the send call.
fn send_message(port: &Port, destination: PortAddr, size_bytes: u64, start_time: Time) -> Result<Time> {
    let runtime = port.adapter().runtime();
    runtime.sleep(start_time - runtime.now());
    let send_time = runtime.now();
    let buffer = port.adapter().buffer(size_bytes as usize)?;
    port.send(Envelope::new(destination, 0), buffer, 0).map_err(CommandError::failed)?;
    port.wait(TIMEOUT)?.result.map_err(CommandError::failed)?;
    Ok(send_time)
}

/// Receives one message, and returns its arrival time.
fn receive_message(port: &Port, size_bytes: u64) -> Result<Time> {
    let buffer = port.adapter().buffer(size_bytes as usize)?;
    port.receive(Filter::ANY, buffer, 0).map_err(CommandError::failed)?;
    port.wait(TIMEOUT)?.result.map_err(CommandError::failed)?;
    Ok(port.adapter().runtime().now())
}
