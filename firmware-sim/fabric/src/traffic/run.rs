//! Drives the simulator with a workload, and counts the results.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, VecDeque};
use std::time::Duration;

use lanai_protocol::Time;

use super::delivery_stats::DeliveryStats;
use super::error::{MAX_IN_FLIGHT_PACKETS, MAX_SIMULATED_TIME, TrafficError};
use super::stream::PacketGenerator;
use super::workload::Workload;
use crate::engine::{Delivery, DropReason, LinkStats, NetworkEvent, NetworkSimulator, Packet};
use crate::faults::{CableTransition, FaultEffects};
use crate::network::Network;
use crate::routing::Turn;

/// The number of completed packets between progress reports.
const PROGRESS_INTERVAL: u64 = 8192;
/// The maximum number of packets of one class in a NIC's queue. With two, the class still takes part in arbitration
/// immediately after one has left.
const NIC_QUEUE_DEPTH: usize = 2;

/// The payload of a synthetic packet.
#[derive(Clone, Copy)]
pub(super) struct PacketTag {
    generator_index: usize,
    creation_time: Time,
}

/// The results since [`TrafficRun::reset_counters`].
#[derive(Default)]
pub(super) struct Counters {
    pub(super) groups: Vec<DeliveryStats>,
    /// The number of delivered or dropped packets.
    pub(super) completed_count: u64,
    pub(super) lost_count: u64,
    pub(super) duplicate_count: u64,
    /// Whether a full packet memory has dropped a packet.
    pub(super) has_overflowed: bool,
}

impl Counters {
    fn new(group_count: usize) -> Counters {
        Counters { groups: vec![DeliveryStats::default(); group_count], ..Counters::default() }
    }
}

pub(super) struct TrafficRun<'a> {
    workload: &'a Workload,
    simulator: NetworkSimulator<PacketTag>,
    generators: Vec<PacketGenerator<'a>>,
    /// The latency of each generator's last delivered packet.
    last_latencies_nanos: Vec<Option<u64>>,
    /// The generators whose next packet has a creation time in the future.
    idle_generators: BinaryHeap<Reverse<(Time, usize)>>,
    /// For each node, the generators whose next packet waits for space in the NIC's queue.
    ready_generators: Vec<Vec<usize>>,
    route_buffer: Vec<Turn>,
    now: Time,
    /// The remaining cable transitions, each with its absolute time.
    transitions: VecDeque<(Time, CableTransition)>,
    fault_rng: fastrand::Rng,
    counters: Counters,
    on_progress: Option<&'a mut dyn FnMut(u64)>,
}

impl<'a> TrafficRun<'a> {
    pub(super) fn new(workload: &'a Workload, network: &Network) -> TrafficRun<'a> {
        let mut rng = fastrand::Rng::with_seed(workload.seed);
        let active_streams = workload.streams.iter().filter(|stream| stream.load > 0.0);
        let generators = Vec::from_iter(active_streams.map(|stream| {
            let nanos_per_byte = 1e9 / network.node_link_params(stream.node).rate.bytes_per_second();
            PacketGenerator::new(stream, nanos_per_byte, rng.fork())
        }));
        let group_count = workload.streams.iter().map(|stream| stream.group + 1).max().unwrap_or(0);
        let creation_times = generators.iter().map(PacketGenerator::creation_time);
        TrafficRun {
            workload,
            simulator: NetworkSimulator::new(network.clone(), rng.u64(..)),
            last_latencies_nanos: vec![None; generators.len()],
            idle_generators: creation_times.zip(0..).map(Reverse).collect(),
            generators,
            ready_generators: vec![Vec::new(); network.node_count()],
            route_buffer: Vec::new(),
            now: Time::ZERO,
            transitions: VecDeque::new(),
            fault_rng: rng,
            counters: Counters::new(group_count),
            on_progress: None,
        }
    }

    /// Sets the function that is called periodically with the number of newly completed packets.
    pub(super) fn set_progress_callback(&mut self, on_progress: Option<&'a mut dyn FnMut(u64)>) {
        self.on_progress = on_progress;
    }

    pub(super) fn now(&self) -> Time {
        self.now
    }

    pub(super) fn simulator(&self) -> &NetworkSimulator<PacketTag> {
        &self.simulator
    }

    pub(super) fn counters(&self) -> &Counters {
        &self.counters
    }

    pub(super) fn reset_counters(&mut self) {
        self.counters = Counters::new(self.counters.groups.len());
    }

    pub(super) fn end_batch(&mut self) {
        self.counters.groups.iter_mut().for_each(DeliveryStats::end_batch);
    }

    pub(super) fn link_stats(&self) -> Vec<LinkStats> {
        self.simulator.network().wiring().links().map(|link| self.simulator.link_stats(link)).collect()
    }

    pub(super) fn offered_packets_per_second(&self) -> f64 {
        self.generators.iter().map(PacketGenerator::packets_per_second).sum()
    }

    /// Returns, for each group, the expected number of packets that were created but not yet submitted to a NIC.
    pub(super) fn estimate_sender_backlogs(&self) -> Vec<f64> {
        let mut backlogs = vec![0.0; self.counters.groups.len()];
        for generator in &self.generators {
            let lag = self.now - generator.creation_time();
            backlogs[generator.stream().group] += generator.packets_per_second() * lag.as_secs_f64();
        }
        backlogs
    }

    /// Restarts the workload's outages with their time 0 at the current time. Transitions after `horizon` are ignored.
    pub(super) fn start_outages(&mut self, horizon: Duration) {
        let mut transitions =
            CableTransition::from_outages(&self.workload.outages, self.simulator.network().wiring());
        transitions.retain(|transition| transition.time <= horizon.min(MAX_SIMULATED_TIME));
        // Each cable starts in the opposite state of its first transition after time 0.
        let mut initialized_cables = BTreeSet::new();
        for transition in transitions.iter().filter(|transition| !transition.time.is_zero()) {
            if initialized_cables.insert(transition.cable) {
                self.simulator.set_cable_up(self.now, transition.cable, !transition.is_up);
            }
        }
        self.transitions =
            transitions.into_iter().map(|transition| (self.now + transition.time, transition)).collect();
    }

    /// Runs until `packet_count` more packets have been delivered or dropped.
    pub(super) fn run_packets(&mut self, packet_count: u64) -> Result<(), TrafficError> {
        let end_count = self.counters.completed_count + packet_count;
        self.run_with_outages(end_count, Time::ZERO + MAX_SIMULATED_TIME)?;
        if self.counters.completed_count < end_count { Err(TrafficError::SimulatedTimeLimit) } else { Ok(()) }
    }

    pub(super) fn run_until(&mut self, deadline: Time) -> Result<(), TrafficError> {
        if deadline > Time::ZERO + MAX_SIMULATED_TIME {
            return Err(TrafficError::SimulatedTimeLimit);
        }
        self.run_with_outages(u64::MAX, deadline)
    }

    fn run_with_outages(&mut self, end_count: u64, deadline: Time) -> Result<(), TrafficError> {
        while let Some(&(time, transition)) = self.transitions.front().filter(|(time, _)| *time <= deadline) {
            self.process_events(end_count, time)?;
            if self.now < time {
                return Ok(());
            }
            self.simulator.set_cable_up(time, transition.cable, transition.is_up);
            self.transitions.pop_front();
        }
        self.process_events(end_count, deadline)
    }

    /// Runs until the count of completed packets reaches `end_count`, or until `deadline`.
    fn process_events(&mut self, end_count: u64, deadline: Time) -> Result<(), TrafficError> {
        while self.counters.completed_count < end_count {
            let next_creation =
                self.idle_generators.peek().map(|next| next.0).filter(|&(time, _)| time <= deadline);
            match (self.simulator.poll(next_creation.map_or(deadline, |(time, _)| time)), next_creation) {
                (Some(NetworkEvent::Sent { time, node, .. }), _) => {
                    self.now = time;
                    // `time` is rounded up to a nanosecond, in which a fast link could become idle. A time in the
                    // past selects the simulator's exact time.
                    self.fill_nic_queue(node, Time::ZERO)?;
                    continue;
                }
                (Some(NetworkEvent::Delivered(delivery)), _) => {
                    self.now = delivery.time;
                    self.record_delivery(&delivery);
                }
                (Some(NetworkEvent::Dropped { time, reason, .. }), _) => {
                    self.check_deadlock()?;
                    self.now = time;
                    self.counters.lost_count += 1;
                    self.counters.has_overflowed |= reason == DropReason::PacketMemoryFull;
                }
                (None, Some((creation_time, generator_index))) => {
                    self.idle_generators.pop();
                    self.now = self.now.max(creation_time);
                    let node = self.generators[generator_index].stream().node;
                    self.ready_generators[node].push(generator_index);
                    self.fill_nic_queue(node, self.now)?;
                    continue;
                }
                (None, None) => {
                    self.now = deadline;
                    self.simulator.advance_to(deadline);
                    break;
                }
            }
            self.counters.completed_count += 1;
            if self.counters.completed_count.is_multiple_of(PROGRESS_INTERVAL)
                && let Some(on_progress) = &mut self.on_progress
            {
                on_progress(PROGRESS_INTERVAL);
            }
        }
        self.check_deadlock()
    }

    fn check_deadlock(&mut self) -> Result<(), TrafficError> {
        self.simulator.take_deadlock().map_or(Ok(()), |deadlock| Err(deadlock.into()))
    }

    fn record_delivery(&mut self, delivery: &Delivery<PacketTag>) {
        let rules = &self.workload.link_faults;
        let effects =
            FaultEffects::sample(rules, Some(delivery.source), delivery.destination, &mut self.fault_rng);
        let Some(effects) = effects.filter(|effects| delivery.is_intact && !effects.is_corrupted) else {
            self.counters.lost_count += 1;
            return;
        };
        self.counters.duplicate_count += effects.duplicate_count as u64;
        let PacketTag { generator_index, creation_time } = delivery.payload;
        let latency_nanos = (delivery.time - creation_time + effects.delay).as_nanos() as u64;
        let previous_latency_nanos = self.last_latencies_nanos[generator_index].replace(latency_nanos);
        let group = &mut self.counters.groups[self.generators[generator_index].stream().group];
        group.record_packet(delivery.size_bytes, latency_nanos, previous_latency_nanos);
    }

    /// Submits the ready packets of `node` at `time`, oldest first, while the NIC's queue for their class has space.
    fn fill_nic_queue(&mut self, node: usize, time: Time) -> Result<(), TrafficError> {
        loop {
            let get_class = |index: usize| self.generators[index].stream().class;
            let has_space = |class| self.simulator.waiting_packet_count(node, class) < NIC_QUEUE_DEPTH;
            let ready = self.ready_generators[node].iter().copied().enumerate();
            let eligible = ready.filter(|&(_, index)| has_space(get_class(index)));
            let oldest = eligible.min_by_key(|&(_, index)| self.generators[index].creation_time());
            let Some((ready_index, generator_index)) = oldest else { return Ok(()) };
            if self.simulator.in_flight_packet_count() >= MAX_IN_FLIGHT_PACKETS {
                return Err(TrafficError::InFlightLimit);
            }
            let generator = &mut self.generators[generator_index];
            let routes = self.simulator.network().routes();
            routes.write_route(node, generator.destination(), &mut self.route_buffer)?;
            let tag = PacketTag { generator_index, creation_time: generator.creation_time() };
            let packet = Packet::new(generator.size_bytes(), tag).with_class(generator.stream().class);
            self.simulator.send(time, node, &self.route_buffer, packet);
            generator.generate_next();
            if generator.creation_time() > self.now {
                self.idle_generators.push(Reverse((generator.creation_time(), generator_index)));
                self.ready_generators[node].swap_remove(ready_index);
            }
        }
    }
}
