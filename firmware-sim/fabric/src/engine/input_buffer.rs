//! The receiving end of one virtual channel of a link.
//!
//! An `amount` of data is expressed as its duration on the link, as in [`SlackBuffer`].

use std::ops::Range;

use super::event_queue::{Event, EventQueue};
use super::ids::{BufferId, PacketId};
use super::output_port::{FlowControl, OutputPort};
use super::packet_table::{PacketQueue, PacketTable};
use super::slack_buffer::SlackBuffer;
use super::time::{NEVER, Picoseconds};
use crate::switching::SwitchParams;
use crate::wiring::LinkId;

pub(super) struct InputBuffer {
    id: BufferId,
    link: LinkId,
    flow_control: FlowControl,
    /// The time that a STOP symbol, a GO symbol or a credit takes to reach the sender.
    signal_delay: Picoseconds,
    /// The packets whose heads are on the link or have not been routed yet.
    queue: PacketQueue,
    /// Whether packets leave one at a time. Under credits, a switch has virtual output queues instead.
    is_serial: bool,
    /// Whether a routed packet waits for its output port, or is stalled in it.
    is_blocked: bool,
    /// Whether the NIC has stopped accepting packets.
    is_paused: bool,
    /// The time of the one [`Event::RouteHead`] that is not stale.
    routing_time: Picoseconds,
    /// The time of the one [`Event::Watermark`] that is not stale.
    watermark_time: Picoseconds,
    /// Under credits, only the end of the outflow is used.
    slack: SlackBuffer,
    capacity_bytes: u64,
    /// The sender's remaining credit. It is negative after a packet that exceeds the capacity.
    credit_bytes: i64,
    /// The length of the packet that last consumed credit.
    last_wire_bytes: u32,
    /// The number of symbols or credits that have not reached the sender yet.
    pending_signal_count: u32,
}

impl InputBuffer {
    pub(super) fn new(id: BufferId, sender: &OutputPort, params: &SwitchParams) -> InputBuffer {
        let (flow_control, round_trip_bytes) = (sender.flow_control(), sender.round_trip_bytes());
        let [stop_watermark, go_watermark, round_trip] =
            [params.stop_watermark_bytes, params.go_watermark_bytes, round_trip_bytes]
                .map(|byte_count| sender.byte_time().duration_of(byte_count));
        let headroom_bytes = if flow_control == FlowControl::StoreAndForward { round_trip_bytes } else { 0 };
        InputBuffer {
            id,
            link: sender.link(),
            flow_control,
            signal_delay: sender.cable_delay(),
            queue: PacketQueue::default(),
            is_serial: flow_control == FlowControl::StopGo || sender.hop().to.switch().is_none(),
            is_blocked: false,
            is_paused: false,
            routing_time: NEVER,
            watermark_time: NEVER,
            slack: SlackBuffer::new(stop_watermark, go_watermark, round_trip),
            capacity_bytes: params.vc_buffer_bytes,
            credit_bytes: (params.vc_buffer_bytes + headroom_bytes) as i64,
            last_wire_bytes: 0,
            pending_signal_count: 0,
        }
    }

    #[inline]
    pub(super) fn link(&self) -> LinkId {
        self.link
    }

    #[inline]
    pub(super) fn has_slack_buffer(&self) -> bool {
        self.flow_control == FlowControl::StopGo
    }

    /// Returns the packets that have not been routed yet.
    pub(super) fn queue(&self) -> PacketQueue {
        self.queue
    }

    /// Returns whether a scheduled event can still change the state of this buffer or of its sender.
    pub(super) fn has_pending_event(&self) -> bool {
        self.pending_signal_count > 0 || self.routing_time != NEVER || self.watermark_time != NEVER
    }

    /// Returns whether the sender has credit for `wire_bytes`. A packet larger than the buffer needs it empty.
    #[inline]
    pub(super) fn has_credit(&self, wire_bytes: u64) -> bool {
        if self.flow_control == FlowControl::StoreAndForward {
            // The packet that is still arriving is not counted, so that packets of any size keep the link busy.
            self.credit_bytes + i64::from(self.last_wire_bytes) > 0
        } else {
            self.credit_bytes >= wire_bytes.min(self.capacity_bytes) as i64
        }
    }

    /// Enqueues packet `id`, whose transmission has just started.
    #[inline]
    pub(super) fn enqueue(&mut self, events: &mut EventQueue, packets: &mut PacketTable, id: PacketId) {
        let packet = &packets[id];
        if self.has_slack_buffer() {
            self.add_inflow(events, packet.arrival_time..packet.arrival_time + packet.tail_delay);
        } else {
            self.credit_bytes -= i64::from(packet.wire_bytes);
            self.last_wire_bytes = packet.wire_bytes;
        }
        self.queue.push(packets, id);
        self.schedule_routing(events, packets);
    }

    /// Consumes an [`Event::RouteHead`], and returns the packet to route unless the event is stale.
    #[inline]
    pub(super) fn dequeue(&mut self, events: &mut EventQueue, packets: &PacketTable) -> Option<PacketId> {
        if self.routing_time != events.now() {
            return None;
        }
        let packet = self.queue.pop(packets)?;
        self.routing_time = NEVER;
        self.is_blocked = self.is_serial;
        if !self.is_serial {
            self.schedule_routing(events, packets);
        }
        Some(packet)
    }

    /// Starts the outflow of the routed packet `id`. Under credits, returns its credit once the tail has left.
    #[inline]
    pub(super) fn release_packet(&mut self, events: &mut EventQueue, packets: &PacketTable, id: PacketId) {
        let packet = &packets[id];
        if self.has_slack_buffer() {
            return self.start_outflow(events, packets, packet.tail_delay);
        }
        self.is_blocked = false;
        self.slack.set_outflow_end(events.now() + packet.tail_delay);
        let credit = Event::Credit { buffer: self.id, byte_count: packet.wire_bytes };
        self.send_signal(events, packet.tail_delay, credit);
        self.schedule_routing(events, packets);
    }

    /// Drains `amount` from the slack buffer without unblocking it, while a packet is buffered for a
    /// store-and-forward link. An input therefore holds one such packet, and backpressure reaches its sender.
    pub(super) fn start_buffering(&mut self, events: &mut EventQueue, amount: Picoseconds) {
        if self.has_slack_buffer() {
            self.slack.start_outflow(events.now(), amount);
            self.schedule_watermark(events);
        }
    }

    pub(super) fn set_paused(&mut self, events: &mut EventQueue, packets: &PacketTable, is_paused: bool) {
        self.is_paused = is_paused;
        self.schedule_routing(events, packets);
    }

    #[inline]
    pub(super) fn add_inflow(&mut self, events: &mut EventQueue, interval: Range<Picoseconds>) {
        self.slack.add_inflow(events.now(), interval);
        self.schedule_watermark(events);
    }

    /// Cancels the last `amount` of the inflow, because the sender has stalled.
    #[inline]
    pub(super) fn stall_inflow(&mut self, events: &mut EventQueue, amount: Picoseconds) {
        self.slack.truncate_inflow(amount);
        self.schedule_watermark(events);
    }

    #[inline]
    pub(super) fn start_outflow(
        &mut self,
        events: &mut EventQueue,
        packets: &PacketTable,
        amount: Picoseconds,
    ) {
        self.slack.start_outflow(events.now(), amount);
        self.is_blocked = false;
        self.schedule_watermark(events);
        self.schedule_routing(events, packets);
    }

    /// Cancels the last `amount` of the outflow, because the output port has stalled.
    #[inline]
    pub(super) fn stall_outflow(&mut self, events: &mut EventQueue, amount: Picoseconds) {
        self.slack.truncate_outflow(amount);
        self.is_blocked = true;
        self.routing_time = NEVER;
        self.schedule_watermark(events);
    }

    /// Consumes an [`Event::Watermark`], and sends STOP or GO unless the event is stale.
    #[inline]
    pub(super) fn handle_watermark(&mut self, events: &mut EventQueue) {
        if self.watermark_time == events.now() {
            let symbol = if self.slack.toggle_symbol() { Event::Stop(self.id) } else { Event::Go(self.id) };
            self.send_signal(events, 0, symbol);
            self.schedule_watermark(events);
        }
    }

    /// Records that a signal has reached the sender. `credit_bytes` is 0 for STOP and GO.
    #[inline]
    pub(super) fn complete_signal(&mut self, credit_bytes: u32) {
        self.pending_signal_count -= 1;
        self.credit_bytes += i64::from(credit_bytes);
    }

    #[inline]
    fn send_signal(&mut self, events: &mut EventQueue, start_delay: Picoseconds, signal: Event) {
        self.pending_signal_count += 1;
        events.schedule(events.now() + start_delay + self.signal_delay, signal);
    }

    #[inline]
    fn schedule_routing(&mut self, events: &mut EventQueue, packets: &PacketTable) {
        let Some(head) = self.queue.head().filter(|_| !self.is_blocked && !self.is_paused) else {
            self.routing_time = NEVER;
            return;
        };
        let earliest = if self.is_serial { self.slack.outflow_end().max(events.now()) } else { events.now() };
        let time = packets[head].arrival_time.max(earliest);
        if std::mem::replace(&mut self.routing_time, time) != time {
            events.schedule(time, Event::RouteHead(self.id));
        }
    }

    #[inline]
    fn schedule_watermark(&mut self, events: &mut EventQueue) {
        let time = self.slack.next_watermark_time(events.now()).unwrap_or(NEVER);
        if std::mem::replace(&mut self.watermark_time, time) != time && time != NEVER {
            events.schedule(time, Event::Watermark(self.id));
        }
    }
}
