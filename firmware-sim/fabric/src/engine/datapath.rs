//! The link layer: moves packets from output ports to input buffers under flow control. The caller does the routing.

use lanai_protocol::Class;

use super::arbiter::Origin;
use super::event_queue::{Event, EventQueue};
use super::ids::{BufferId, PacketId};
use super::input_buffer::InputBuffer;
use super::output_port::{FlowControl, OutputPort};
use super::packet::DropReason;
use super::packet_table::PacketTable;
use super::time::Picoseconds;
use crate::switching::SwitchParams;
use crate::wiring::{LinkId, Wiring};

/// The interval between deadlock checks while flow control is active: 1 ms.
const DEADLOCK_CHECK_PERIOD: Picoseconds = 1_000_000_000;

pub(super) struct Datapath {
    params: SwitchParams,
    events: EventQueue,
    packets: PacketTable,
    outputs: Vec<OutputPort>,
    inputs: Vec<InputBuffer>,
    /// The used packet memory of each switch.
    used_memory_bytes: Vec<u64>,
    is_deadlock_check_scheduled: bool,
    corruption_rng: fastrand::Rng,
}

impl Datapath {
    pub(super) fn new(wiring: &Wiring, params: SwitchParams, seed: u64) -> Datapath {
        let outputs = Vec::from_iter(wiring.links().map(|link| OutputPort::new(wiring, link, &params)));
        let vc_count = params.channel_policy.vc_count();
        let inputs = (0..outputs.len() * vc_count)
            .map(|index| InputBuffer::new(BufferId(index as u32), &outputs[index / vc_count], &params))
            .collect();
        Datapath {
            params,
            events: EventQueue::default(),
            packets: PacketTable::default(),
            outputs,
            inputs,
            used_memory_bytes: vec![0; wiring.switch_count()],
            is_deadlock_check_scheduled: false,
            corruption_rng: fastrand::Rng::with_seed(seed),
        }
    }

    #[inline]
    pub(super) fn events(&self) -> &EventQueue {
        &self.events
    }

    #[inline]
    pub(super) fn events_mut(&mut self) -> &mut EventQueue {
        &mut self.events
    }

    #[inline]
    pub(super) fn packets(&self) -> &PacketTable {
        &self.packets
    }

    #[inline]
    pub(super) fn packets_mut(&mut self) -> &mut PacketTable {
        &mut self.packets
    }

    #[inline]
    pub(super) fn output(&self, link: LinkId) -> &OutputPort {
        &self.outputs[link.index()]
    }

    pub(super) fn outputs(&self) -> &[OutputPort] {
        &self.outputs
    }

    pub(super) fn inputs(&self) -> &[InputBuffer] {
        &self.inputs
    }

    /// Returns the input buffer at the end of `link` for the virtual channel of `class`.
    #[inline]
    pub(super) fn find_buffer(&self, link: LinkId, class: Class) -> BufferId {
        let policy = self.params.channel_policy;
        BufferId((link.index() * policy.vc_count() + policy.vc_index(class)) as u32)
    }

    /// Returns whether flow control lets packet `id` start on `link`.
    #[inline]
    pub(super) fn can_transmit(&self, link: LinkId, id: PacketId) -> bool {
        let output = self.output(link);
        output.can_transmit(|| {
            let packet = &self.packets[id];
            self.inputs[self.find_buffer(link, packet.class).index()].has_credit(output.wire_bytes(packet))
        })
    }

    /// Returns the input buffer of `origin` if it is a slack buffer, which stalls together with its output port.
    #[inline]
    pub(super) fn upstream_slack_buffer(&self, origin: Origin) -> Option<BufferId> {
        origin.input_buffer().filter(|buffer| self.inputs[buffer.index()].has_slack_buffer())
    }

    /// Transmits `packet` on `link` immediately if possible, and otherwise queues it.
    #[inline]
    pub(super) fn request_output(&mut self, link: LinkId, origin: Origin, packet: PacketId) {
        if self.output(link).is_idle(self.events.now()) && self.can_transmit(link, packet) {
            return self.transmit(link, origin, packet);
        }
        let output = &mut self.outputs[link.index()];
        output.arbiter_mut().enqueue(&mut self.packets, origin, packet);
        output.schedule_arbitration(&mut self.events);
    }

    /// Handles [`Event::Arbitrate`]. If a NIC has finished transmitting a packet, returns that packet's class.
    pub(super) fn arbitrate(&mut self, link: LinkId) -> Option<Class> {
        let output = &mut self.outputs[link.index()];
        if !output.begin_arbitration(&mut self.events) {
            return None;
        }
        let sent_class = output.take_unreported_class();
        if let Some(grant) = self.output(link).arbiter().select(|packet| self.can_transmit(link, packet))
            && let Some((origin, packet)) =
                self.outputs[link.index()].arbiter_mut().dequeue(&self.packets, grant)
        {
            self.transmit(link, origin, packet);
        }
        sent_class
    }

    fn transmit(&mut self, link: LinkId, origin: Origin, id: PacketId) {
        self.release_packet(id, origin.input_buffer());
        let output = &mut self.outputs[link.index()];
        let end_time = output.start_transmission(self.events.now(), &mut self.packets, origin, id);
        output.schedule_arbitration(&mut self.events);

        let packet = &mut self.packets[id];
        if origin == Origin::PacketMemory
            && let Some(switch) = output.hop().from.switch()
        {
            self.used_memory_bytes[switch] -= packet.memory_bytes();
        }
        let probability = self.params.corruption_probability;
        packet.is_corrupted |= probability > 0.0 && self.corruption_rng.f64() < probability;

        let flow_control = output.flow_control();
        if output.is_down() {
            packet.drop_reason = Some(DropReason::LinkDown);
            return self.events.schedule(end_time, Event::Complete(id));
        }
        if flow_control == FlowControl::None {
            return self.events.schedule(packet.arrival_time + packet.tail_delay, Event::Received(id));
        }
        let class = packet.class;
        if flow_control != FlowControl::StopGo {
            // A switch routes a store-and-forward packet only when its tail has arrived.
            if flow_control == FlowControl::StoreAndForward && output.hop().to.switch().is_some() {
                packet.arrival_time += std::mem::take(&mut packet.tail_delay);
            }
            output.record_credit_use(packet.wire_bytes);
            self.schedule_deadlock_check();
        }
        let buffer = self.find_buffer(link, class);
        self.inputs[buffer.index()].enqueue(&mut self.events, &mut self.packets, id);
    }

    /// Handles [`Event::RouteHead`], and returns the packet to route unless the event is stale.
    #[inline]
    pub(super) fn dequeue_head(&mut self, buffer: BufferId) -> Option<PacketId> {
        self.inputs[buffer.index()].dequeue(&mut self.events, &self.packets)
    }

    /// Forwards a routed packet to `link`. `buffer` is `None` if it arrived over a link without flow control.
    #[inline]
    pub(super) fn forward_packet(&mut self, id: PacketId, buffer: Option<BufferId>, link: LinkId) {
        match (buffer, self.output(link).flow_control()) {
            (Some(buffer), FlowControl::StopGo | FlowControl::Credits) => {
                self.request_output(link, Origin::InputBuffer(buffer), id);
            }
            (Some(buffer), FlowControl::StoreAndForward) => self.buffer_packet(id, buffer, link),
            _ => {
                let tail_time = self.release_packet(id, buffer);
                self.store_packet(id, link, tail_time);
            }
        }
    }

    /// Lets the tail of packet `id` arrive in `buffer` before the packet requests `link`.
    fn buffer_packet(&mut self, id: PacketId, buffer: BufferId, link: LinkId) {
        let tail_delay = std::mem::take(&mut self.packets[id].tail_delay);
        self.packets[id].link = link;
        self.inputs[buffer.index()].start_buffering(&mut self.events, tail_delay);
        self.events.schedule(self.events.now() + tail_delay, Event::Buffered { packet: id, buffer });
    }

    /// Allocates packet memory for packet `id`, whose tail arrives at `tail_time`, and schedules its request for
    /// `link`. If the memory is full the packet is dropped, so packet memory never blocks an input.
    pub(super) fn store_packet(&mut self, id: PacketId, link: LinkId, tail_time: Picoseconds) {
        let (packet, output) = (&mut self.packets[id], &self.outputs[link.index()]);
        let Some(switch) = output.hop().from.switch() else { return };
        packet.link = link;
        if self.used_memory_bytes[switch] + packet.memory_bytes() > self.params.packet_memory_bytes {
            packet.drop_reason = Some(DropReason::PacketMemoryFull);
            return self.events.schedule(tail_time, Event::Complete(id));
        }
        self.used_memory_bytes[switch] += packet.memory_bytes();
        let can_cut_through = matches!(output.flow_control(), FlowControl::StopGo | FlowControl::Credits);
        self.events.schedule(if can_cut_through { self.events.now() } else { tail_time }, Event::Stored(id));
    }

    /// Drains `packet` from `buffer` without forwarding it, and returns the time at which it completes.
    #[inline]
    pub(super) fn consume_packet(&mut self, packet: PacketId, buffer: Option<BufferId>) -> Picoseconds {
        let tail_time = self.release_packet(packet, buffer);
        self.events.schedule(tail_time, Event::Complete(packet));
        tail_time
    }

    /// Starts the outflow of `packet` from `buffer`, and returns the time at which its tail leaves.
    #[inline]
    fn release_packet(&mut self, packet: PacketId, buffer: Option<BufferId>) -> Picoseconds {
        let Some(buffer) = buffer else { return self.events.now() };
        self.inputs[buffer.index()].release_packet(&mut self.events, &self.packets, packet);
        self.events.now() + self.packets[packet].tail_delay
    }

    pub(super) fn handle_watermark(&mut self, buffer: BufferId) {
        self.inputs[buffer.index()].handle_watermark(&mut self.events);
    }

    pub(super) fn handle_credit(&mut self, buffer: BufferId, byte_count: u32) {
        let input = &mut self.inputs[buffer.index()];
        input.complete_signal(byte_count);
        let output = &mut self.outputs[input.link().index()];
        output.record_credit_return(byte_count);
        output.schedule_arbitration(&mut self.events);
    }

    /// Stalls the sender of `buffer`, and the slack buffer that feeds it. This propagates backpressure upstream.
    pub(super) fn handle_stop(&mut self, buffer: BufferId) {
        self.schedule_deadlock_check();
        let input = &mut self.inputs[buffer.index()];
        input.complete_signal(0);
        let Some((origin, unsent_duration)) =
            self.outputs[input.link().index()].handle_stop(self.events.now())
        else {
            return;
        };
        input.stall_inflow(&mut self.events, unsent_duration);
        if let Some(upstream) = self.upstream_slack_buffer(origin) {
            self.inputs[upstream.index()].stall_outflow(&mut self.events, unsent_duration);
        }
    }

    pub(super) fn handle_go(&mut self, buffer: BufferId) {
        let input = &mut self.inputs[buffer.index()];
        input.complete_signal(0);
        let link = input.link();
        self.outputs[link.index()].handle_go();
        self.restart_output(link);
    }

    /// Resumes the stalled transmission on `link`, if there is one, and schedules arbitration.
    fn restart_output(&mut self, link: LinkId) {
        if let Some((origin, arrival)) = self.outputs[link.index()].resume_transmission(self.events.now()) {
            let unsent_duration = arrival.end - arrival.start;
            // Only STOP stalls a transmission, and under STOP and GO all classes share one buffer.
            let buffer = self.find_buffer(link, Class::default());
            self.inputs[buffer.index()].add_inflow(&mut self.events, arrival);
            if let Some(upstream) = self.upstream_slack_buffer(origin) {
                self.inputs[upstream.index()].start_outflow(&mut self.events, &self.packets, unsent_duration);
            }
        }
        self.outputs[link.index()].schedule_arbitration(&mut self.events);
    }

    pub(super) fn set_link_up(&mut self, link: LinkId, is_up: bool) {
        let output = &mut self.outputs[link.index()];
        match output.set_up(self.events.now(), is_up) {
            Some(packet) => {
                self.packets[packet].is_corrupted = true;
                self.restart_output(link);
            }
            None => output.schedule_arbitration(&mut self.events),
        }
    }

    /// Pauses or resumes all input buffers at the end of `link`.
    pub(super) fn set_receiver_paused(&mut self, link: LinkId, is_paused: bool) {
        let vc_count = self.params.channel_policy.vc_count();
        for input in &mut self.inputs[link.index() * vc_count..][..vc_count] {
            input.set_paused(&mut self.events, &self.packets, is_paused);
        }
    }

    /// Drops every packet whose head is in `buffer`, and resumes the transmission into it.
    pub(super) fn flush_buffer(&mut self, wiring: &Wiring, buffer: BufferId) {
        let input = &self.inputs[buffer.index()];
        let link = input.link();
        let unrouted = Vec::from_iter(input.queue().iter(&self.packets));
        let switch = wiring.hop(link).to.switch().unwrap_or_default();
        let mut routed = Vec::new();
        for output_link in wiring.ports(switch).iter().flatten() {
            let arbiter = self.outputs[output_link.index()].arbiter_mut();
            routed.extend(arbiter.remove_requests_from(&self.packets, buffer));
        }
        for &packet in unrouted.iter().chain(&routed) {
            self.packets[packet].drop_reason = Some(DropReason::Deadlock);
        }
        for packet in routed {
            self.consume_packet(packet, Some(buffer));
        }
        self.restart_output(link);
    }

    #[inline]
    fn schedule_deadlock_check(&mut self) {
        if !std::mem::replace(&mut self.is_deadlock_check_scheduled, true) {
            self.events.schedule(self.events.now() + DEADLOCK_CHECK_PERIOD, Event::DeadlockCheck);
        }
    }

    /// Consumes an [`Event::DeadlockCheck`], and schedules another if packets can still move. With no pending event,
    /// the remaining packets can be blocked only by a paused NIC.
    pub(super) fn reschedule_deadlock_check(&mut self) {
        let next_time = self.events.next_time().filter(|_| self.packets.packet_count() > 0);
        self.is_deadlock_check_scheduled = next_time.is_some();
        if let Some(time) = next_time {
            self.events.schedule(time + DEADLOCK_CHECK_PERIOD, Event::DeadlockCheck);
        }
    }
}
