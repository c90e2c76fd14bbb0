//! The discrete-event timing model: a pipeline for each NIC, connected by the fabric simulator.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use lanai_fabric::mapper::{MapperAction, MapperPacket, RouteTables};
use lanai_fabric::{
    CableEnd, CableTransition, Delivery, DropReason, MulticastId, Network, NetworkEvent, NetworkSimulator,
    Turn,
};
use lanai_protocol::{Class, MacAddr, Time};

use super::in_flight::{Destination, InFlightFrame};
use super::pipeline::Pipeline;
use crate::cluster::{CardTiming, Cluster};
use crate::frame::{FrameCost, LocalDirection, Processing};
use crate::id::FunctionId;
use crate::stats::Counter;

/// A NIC asserts STOP on its link when it holds this many received packets.
const RECEIVE_BUFFER_COUNT: usize = 3;
/// A NIC stops sending a class when this many control packets of that class wait for the link.
const CONTROL_BUFFER_COUNT: usize = 8;

/// An output of the timing model.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Event {
    /// `nic` may be able to send again.
    Ready { nic: usize },
    /// A frame has reached the host of `nic`.
    Arrived { nic: usize, source: FunctionId, bytes: Arc<[u8]> },
    /// A frame has reached `nic` with an invalid CRC.
    Corrupted { nic: usize, destination: MacAddr },
    /// A frame was dropped, for the reason in `counter`.
    Dropped { source: FunctionId, counter: Counter },
}

/// The completion of a pipeline stage, or a change of a cable's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    /// The send cycles have elapsed.
    Prepared,
    /// The DMA from the host has completed.
    Fetched,
    /// The retire cycles have elapsed.
    Retired,
    /// The receive cycles have elapsed.
    Parsed,
    /// The DMA to the host has completed.
    Stored,
    /// The host overhead has elapsed.
    Delivered,
    CableChanged {
        end: CableEnd,
        is_up: bool,
    },
}

/// The timing of all NICs and of the fabric between them. Time starts at zero and must not decrease.
pub(super) struct TimingModel {
    timing: CardTiming,
    fabric: NetworkSimulator<InFlightFrame>,
    route_tables: RouteTables,
    pipelines: Vec<Pipeline>,
    /// Completion time, sequence number, NIC and stage.
    scheduled_stages: BinaryHeap<Reverse<(Time, u64, usize, Stage)>>,
    next_sequence: u64,
    events: VecDeque<(Time, Event)>,
    first_node: usize,
    route_buffer: Vec<Turn>,
}

impl TimingModel {
    /// Creates the idle model of `cluster`, whose network is `topology`.
    pub(super) fn new(cluster: &Cluster, topology: Network) -> TimingModel {
        let mut model = TimingModel {
            timing: cluster.card_timing(),
            route_tables: RouteTables::new(topology.clone()),
            pipelines: std::iter::repeat_with(Pipeline::default).take(topology.node_count()).collect(),
            fabric: NetworkSimulator::new(topology, cluster.seed),
            scheduled_stages: BinaryHeap::new(),
            next_sequence: 0,
            events: VecDeque::new(),
            first_node: cluster.first_node,
            route_buffer: Vec::new(),
        };
        for transition in CableTransition::from_outages(&cluster.outages, model.topology().wiring()) {
            let stage = Stage::CableChanged { end: transition.cable, is_up: transition.is_up };
            model.schedule(Time::ZERO + transition.time, 0, stage);
        }
        model
    }

    pub(super) fn timing(&self) -> &CardTiming {
        &self.timing
    }

    pub(super) fn topology(&self) -> &Network {
        self.fabric.network()
    }

    pub(super) fn open_multicast(&mut self, source_nic: usize, member_nics: &[usize]) -> MulticastId {
        self.fabric.open_multicast(source_nic, member_nics)
    }

    pub(super) fn close_multicast(&mut self, tree: MulticastId) {
        self.fabric.close_multicast(tree);
    }

    /// Returns whether `nic` can start to send a packet of `class` immediately. If not, [`Event::Ready`] follows.
    ///
    /// A NIC has two send buffers, so that the send engine fills one while the link drains the other. Control packets
    /// have separate buffers; otherwise an acknowledgement would delay the next fetch until the link was idle.
    #[inline]
    pub(super) fn can_send(&self, nic: usize, class: Class) -> bool {
        let pipeline = &self.pipelines[nic];
        // Packets of one class leave in order. If only the trailing control packets wait, no data packet does.
        let max_waiting = pipeline.controls_since_data[class.index()].min(CONTROL_BUFFER_COUNT - 1);
        pipeline.send_queue.is_empty() && self.fabric.waiting_packet_count(nic, class) <= max_waiting
    }

    /// Submits `frame` to the NIC of its source, which queues it if the send engine is busy.
    pub(super) fn send(&mut self, now: Time, frame: InFlightFrame) {
        match frame.cost.local_direction {
            Some(LocalDirection::ToHost) => self.enqueue_receive(now, frame.source.nic, frame),
            _ => self.enqueue_send(now, frame),
        }
    }

    /// Returns the time at which [`TimingModel::poll`] next has work, which need not produce an event.
    pub(super) fn next_event_time(&self) -> Option<Time> {
        let queued_event_time = self.events.front().map(|(time, _)| *time);
        [queued_event_time, self.next_stage_time(), self.fabric.next_event_time()].into_iter().flatten().min()
    }

    /// Runs the model until its next event, or else until `limit`. The caller can send at the event's time.
    pub(super) fn poll(&mut self, limit: Time) -> Option<(Time, Event)> {
        loop {
            if let Some(event) = self.events.pop_front() {
                return Some(event);
            }
            let stage_time = self.next_stage_time().filter(|&time| time <= limit);
            if let Some(event) = self.fabric.poll(stage_time.unwrap_or(limit)) {
                self.handle_fabric_event(event);
            } else {
                let Reverse((time, _, nic, stage)) = stage_time.and_then(|_| self.scheduled_stages.pop())?;
                self.complete_stage(time, nic, stage);
            }
        }
    }

    fn next_stage_time(&self) -> Option<Time> {
        self.scheduled_stages.peek().map(|Reverse((time, ..))| *time)
    }

    fn schedule(&mut self, time: Time, nic: usize, stage: Stage) {
        self.scheduled_stages.push(Reverse((time, self.next_sequence, nic, stage)));
        self.next_sequence += 1;
    }

    /// Schedules `stage` for when the processor of `nic` has executed `cycles`.
    fn schedule_after_cycles(&mut self, now: Time, nic: usize, cycles: u32, stage: Stage) {
        let completion_time = self.pipelines[nic].resources.reserve_processor(&self.timing, now, cycles);
        self.schedule(completion_time, nic, stage);
    }

    /// Schedules `stage` for when the DMA that `cost` requires has completed.
    fn schedule_after_dma(&mut self, now: Time, nic: usize, cost: FrameCost, stage: Stage) {
        let completion_time = self.pipelines[nic].resources.reserve_bus(&self.timing, now, cost.processing);
        self.schedule(completion_time, nic, stage);
    }

    fn handle_fabric_event(&mut self, event: NetworkEvent<InFlightFrame>) {
        match event {
            NetworkEvent::Sent { time, node: nic, .. } => {
                if self.pipelines[nic].send_queue.is_empty() {
                    self.events.push_back((time, Event::Ready { nic }));
                }
            }
            NetworkEvent::Delivered(delivery) => self.handle_arrival(delivery),
            NetworkEvent::Dropped { time, reason, payload: frame, .. } => {
                if let Some(deadlock) = self.fabric.take_deadlock() {
                    log::warn!("{deadlock}; its packets were flushed");
                }
                let counter = match reason {
                    DropReason::InvalidRoute => Counter::NoRoute,
                    DropReason::LinkDown => Counter::LinkDown,
                    DropReason::PacketMemoryFull => Counter::LinkOverflow,
                    DropReason::Deadlock => Counter::Lost,
                };
                // The mapper probes routes that do not exist, so its drops are not counted.
                if frame.destination != Destination::SourceRoute {
                    self.events.push_back((time, Event::Dropped { source: frame.source, counter }));
                }
            }
        }
    }

    fn complete_stage(&mut self, now: Time, nic: usize, stage: Stage) {
        let pipeline = &mut self.pipelines[nic];
        match stage {
            Stage::Prepared => {
                let cost = pipeline.send_queue[0].cost;
                self.schedule_after_dma(now, nic, cost, Stage::Fetched);
            }
            Stage::Fetched => self.transmit(now, nic),
            Stage::Retired => {
                pipeline.send_queue.pop_front();
                self.start_send(now, nic);
            }
            Stage::Parsed => {
                let cost = pipeline.receive_queue[0].cost;
                self.schedule_after_dma(now, nic, cost, Stage::Stored);
            }
            Stage::Stored => self.finish_receive(now, nic),
            Stage::Delivered => {
                if let Some(InFlightFrame { source, bytes, .. }) = pipeline.delivery_queue.pop_front() {
                    self.events.push_back((now, Event::Arrived { nic, source, bytes }));
                }
            }
            Stage::CableChanged { end, is_up } => {
                log::info!("the link at {end} is {}", if is_up { "up" } else { "down" });
                self.fabric.set_cable_up(now, end, is_up);
            }
        }
    }

    fn enqueue_send(&mut self, now: Time, frame: InFlightFrame) {
        let nic = frame.source.nic;
        self.pipelines[nic].send_queue.push_back(frame);
        if self.pipelines[nic].send_queue.len() == 1 {
            self.start_send(now, nic);
        }
    }

    /// Starts the send engine on the front of the send queue, or reports that the queue is empty.
    fn start_send(&mut self, now: Time, nic: usize) {
        let cycles = match self.pipelines[nic].send_queue.front().map(|frame| frame.cost.processing) {
            None => return self.events.push_back((now, Event::Ready { nic })),
            Some(Processing::Control) => self.timing.control_cycles,
            Some(_) => self.timing.send_cycles,
        };
        self.pipelines[nic].next_broadcast_nic = 0;
        self.schedule_after_cycles(now, nic, cycles, Stage::Prepared);
    }

    /// Passes the fetched frame, or its next broadcast copy, to the link.
    fn transmit(&mut self, now: Time, nic: usize) {
        let frame = self.pipelines[nic].send_queue[0].clone();
        let FrameCost { class, processing, .. } = frame.cost;
        if frame.destination != Destination::Node(nic) {
            let control_count = &mut self.pipelines[nic].controls_since_data[class.index()];
            *control_count = if processing == Processing::Control { *control_count + 1 } else { 0 };
        }
        match frame.destination {
            Destination::Node(receiver_nic) => self.send_by_route_table(now, receiver_nic, frame),
            Destination::Multicast(tree) => self.fabric.send_multicast(now, tree, frame.into_packet()),
            Destination::SourceRoute => self.send_by_source_route(now, frame),
            Destination::Broadcast => {
                let remaining_nics = self.pipelines[nic].next_broadcast_nic..self.pipelines.len();
                let mut receiver_nics = remaining_nics.filter(|&other| other != nic);
                if let Some(receiver_nic) = receiver_nics.next() {
                    self.send_by_route_table(now, receiver_nic, frame);
                }
                if let Some(next_nic) = receiver_nics.next() {
                    self.pipelines[nic].next_broadcast_nic = next_nic;
                    return self.schedule_after_cycles(now, nic, self.timing.control_cycles, Stage::Fetched);
                }
            }
        }
        let is_host_data = matches!(processing, Processing::HostData { .. });
        let retire_cycles = if is_host_data { self.timing.retire_cycles } else { 0 };
        self.schedule_after_cycles(now, nic, retire_cycles, Stage::Retired);
    }

    fn send_by_route_table(&mut self, now: Time, receiver_nic: usize, frame: InFlightFrame) {
        let nic = frame.source.nic;
        if receiver_nic == nic && frame.cost.local_direction.is_some() {
            self.schedule_delivery(now, nic, frame);
        } else if receiver_nic == nic {
            // A frame between two functions of one NIC does not use the link.
            self.enqueue_receive(now, nic, frame);
        } else if self.route_tables.write_route(nic, receiver_nic, &mut self.route_buffer).is_ok() {
            self.fabric.send(now, nic, &self.route_buffer, frame.into_packet());
        } else {
            self.events.push_back((now, Event::Dropped { source: frame.source, counter: Counter::NoRoute }));
        }
    }

    fn send_by_source_route(&mut self, now: Time, mut frame: InFlightFrame) {
        let nic = frame.source.nic;
        let Some((mapper_mac, mut packet)) = MapperPacket::from_frame(&frame.bytes) else {
            return self
                .events
                .push_back((now, Event::Dropped { source: frame.source, counter: Counter::NoRoute }));
        };
        // The firmware's replies are control packets. Any other packet is a request from this NIC's host.
        if frame.cost.processing != Processing::Control {
            packet.origin = nic as u16;
            frame.bytes = packet.to_frame(mapper_mac).into();
        }
        self.fabric.send(now, nic, &packet.route, frame.into_packet());
    }

    fn handle_arrival(&mut self, delivery: Delivery<InFlightFrame>) {
        let Delivery { time, destination: nic, is_intact, reflected_at, payload: frame, .. } = delivery;
        if is_intact {
            self.enqueue_receive(time, nic, InFlightFrame { reflected_at, ..frame });
        } else {
            let destination = MacAddr(frame.bytes.first_chunk().copied().unwrap_or_default());
            self.events.push_back((time, Event::Corrupted { nic, destination }));
        }
    }

    fn enqueue_receive(&mut self, now: Time, nic: usize, frame: InFlightFrame) {
        self.pipelines[nic].receive_queue.push_back(frame);
        match self.pipelines[nic].receive_queue.len() {
            1 => self.start_receive(now, nic),
            RECEIVE_BUFFER_COUNT => self.fabric.set_receiving(now, nic, false),
            _ => {}
        }
    }

    /// Starts the receive engine on the front of the receive queue, if there is one.
    fn start_receive(&mut self, now: Time, nic: usize) {
        let cycles = match self.pipelines[nic].receive_queue.front().map(|frame| frame.cost.processing) {
            None => return,
            Some(Processing::Control) => self.timing.control_cycles,
            Some(_) => self.timing.receive_cycles,
        };
        self.schedule_after_cycles(now, nic, cycles, Stage::Parsed);
    }

    fn finish_receive(&mut self, now: Time, nic: usize) {
        let Some(frame) = self.pipelines[nic].receive_queue.pop_front() else { return };
        if self.pipelines[nic].receive_queue.len() == RECEIVE_BUFFER_COUNT - 1 {
            self.fabric.set_receiving(now, nic, true);
        }
        self.start_receive(now, nic);
        if frame.destination == Destination::SourceRoute {
            return self.handle_mapper_packet(now, nic, frame);
        }
        let is_host_data = matches!(frame.cost.processing, Processing::HostData { .. });
        let overhead = if is_host_data { self.timing.host_overhead.0 } else { Duration::ZERO };
        self.schedule_delivery(now + overhead, nic, frame);
    }

    fn handle_mapper_packet(&mut self, now: Time, nic: usize, mut frame: InFlightFrame) {
        let Some((mapper_mac, packet)) = MapperPacket::from_frame(&frame.bytes) else { return };
        let nic_mac = MacAddr::emulated(self.first_node + nic, 0);
        match self.route_tables.handle_packet(nic, nic_mac, packet, frame.reflected_at) {
            MapperAction::DeliverToHost(report) => {
                frame.bytes = report.to_frame(mapper_mac).into();
                self.schedule_delivery(now, nic, frame);
            }
            MapperAction::SendReply(reply) => {
                frame.bytes = reply.to_frame(mapper_mac).into();
                frame.cost.processing = Processing::Control;
                frame.source = FunctionId { nic, function: 0 };
                self.enqueue_send(now, frame);
            }
        }
    }

    /// Schedules the delivery of `frame` at `time`, or after earlier frames. Otherwise a transport probe packet,
    /// which has no host overhead, could overtake the data packets whose acknowledgement it requests.
    fn schedule_delivery(&mut self, time: Time, nic: usize, frame: InFlightFrame) {
        let pipeline = &mut self.pipelines[nic];
        let delivery_time = pipeline.last_delivery_time.max(time);
        pipeline.last_delivery_time = delivery_time;
        pipeline.delivery_queue.push_back(frame);
        self.schedule(delivery_time, nic, Stage::Delivered);
    }
}
