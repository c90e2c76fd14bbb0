//! Three flows of RDMA writes that share one link.

use std::time::Duration;

use lanai_fabric::NetworkConfig;
use lanai_firmware::Simulation;
use lanai_firmware::cluster::Cluster;
use lanai_userlib::{Adapter, Descriptor, MemoryAttributes, Queue, Region, Service, Vi, ViAttributes};
use serde::Serialize;

use crate::error::{CommandError, Result};

/// The senders are on the first switch and the receivers on the second.
pub(super) const TOPOLOGY: &str = "chain:2x3";
pub(super) const FLOW_COUNT: usize = 3;
/// The reserved rate for each unit of weight. Seven units are 84% of the link.
pub(super) const BYTES_PER_SECOND_PER_WEIGHT: u64 = 30_000_000;
const MESSAGE_BYTES: usize = 16 << 10;
const MAX_IN_FLIGHT_WRITES: usize = 16;
const REFILL_INTERVAL: Duration = Duration::from_micros(250);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// The placement of the three senders.
#[derive(Clone, Copy, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub(super) enum Senders {
    OneProcess,
    ThreeProcesses,
    ThreeNics,
}

#[derive(Clone, Copy, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub(super) enum RateControl {
    Off,
    Weights,
    Reservations,
    CappedReservations,
}

/// A VI that writes to its peer's memory at the maximum permitted rate.
struct Flow {
    sender: Vi,
    _receiver: Vi,
    source: Region,
    target: Region,
    in_flight_count: usize,
    is_paused: bool,
}

impl Flow {
    fn new(local: &Adapter, remote: &Adapter) -> Result<Flow> {
        let (sender, receiver) = (local.vi(ViAttributes::default())?, remote.vi(ViAttributes::default())?);
        sender.connect_local(&receiver, CONNECT_TIMEOUT)?;
        let register_region =
            |adapter: &Adapter| adapter.register(adapter.buffer(MESSAGE_BYTES)?, MemoryAttributes::SHARED);
        let (source, target) = (register_region(local)?, register_region(remote)?);
        Ok(Flow { sender, _receiver: receiver, source, target, in_flight_count: 0, is_paused: false })
    }

    fn set_rate_control(&self, control: RateControl, weight: u32) -> Result<()> {
        let rate = u64::from(weight) * BYTES_PER_SECOND_PER_WEIGHT;
        let (service, reserved_rate) = match control {
            RateControl::Off => (Service::default(), 0),
            RateControl::Weights => (Service::default().weighted(weight), 0),
            RateControl::Reservations => (Service::default(), rate),
            RateControl::CappedReservations => (Service::default().capped(rate), rate),
        };
        self.sender.set_attributes(ViAttributes { service, ..self.sender.attributes() })?;
        Ok(self.sender.reserve(reserved_rate)?)
    }

    /// Reaps the completed writes and posts new ones. Returns the number of bytes that completed.
    fn refill_queue(&mut self) -> Result<usize> {
        let (mut batch, mut completed_bytes) = (self.sender.batch(), 0);
        while let Some(completion) = batch.poll(Queue::Send) {
            completion.result.map_err(CommandError::failed)?;
            self.in_flight_count -= 1;
            completed_bytes += MESSAGE_BYTES;
        }
        while self.in_flight_count < MAX_IN_FLIGHT_WRITES && !self.is_paused {
            let descriptor = Descriptor::write(self.source.segment(0..MESSAGE_BYTES), self.target.remote());
            batch.post_send(descriptor).map_err(CommandError::failed)?;
            self.in_flight_count += 1;
        }
        Ok(completed_bytes)
    }
}

pub(super) struct Experiment {
    flows: Vec<Flow>,
    simulation: Simulation,
}

impl Experiment {
    pub(super) fn new(senders: Senders, seed: u64) -> Result<Experiment> {
        let network = NetworkConfig::with_topology(TOPOLOGY.parse().map_err(CommandError::failed)?);
        let simulation = Simulation::new(&Cluster { seed, ..Cluster::from_network(network) })
            .map_err(CommandError::failed)?;
        let open_adapter = |node| -> Result<Adapter> { Ok(Adapter::new(simulation.device(node)?)?) };
        let first_adapter = open_adapter(0)?;
        let mut flows = Vec::new();
        for index in 0..FLOW_COUNT {
            let local = match senders {
                Senders::ThreeProcesses if index > 0 => open_adapter(0)?,
                Senders::ThreeNics if index > 0 => open_adapter(index)?,
                _ => first_adapter.clone(),
            };
            flows.push(Flow::new(&local, &open_adapter(FLOW_COUNT + index)?)?);
        }
        Ok(Experiment { flows, simulation })
    }

    pub(super) fn set_rate_control(&self, control: RateControl, weights: [u32; FLOW_COUNT]) -> Result<()> {
        self.flows.iter().zip(weights).try_for_each(|(flow, weight)| flow.set_rate_control(control, weight))
    }

    pub(super) fn set_paused(&mut self, flow_index: usize, is_paused: bool) {
        self.flows[flow_index].is_paused = is_paused;
    }

    /// Runs for `duration`, and returns the rate of each flow in MB/s.
    pub(super) fn measure_rates(&mut self, duration: Duration) -> Result<[f64; FLOW_COUNT]> {
        let runtime = self.simulation.runtime();
        let (start, mut byte_counts) = (runtime.now(), [0; FLOW_COUNT]);
        while runtime.now() < start + duration {
            runtime.sleep(REFILL_INTERVAL);
            for (flow, byte_count) in self.flows.iter_mut().zip(&mut byte_counts) {
                *byte_count += flow.refill_queue()?;
            }
        }
        Ok(byte_counts.map(|byte_count| byte_count as f64 / 1e6 / (runtime.now() - start).as_secs_f64()))
    }
}
