//! The sending end of a link.

use std::ops::Range;
use std::time::Duration;

use lanai_protocol::Class;

use super::arbiter::{Arbiter, Origin};
use super::event_queue::{Event, EventQueue};
use super::ids::PacketId;
use super::packet_table::{PacketState, PacketTable};
use super::time::{ByteTime, NEVER, Picoseconds, to_picoseconds};
use crate::link::Framing;
use crate::switching::{ChannelPolicy, SwitchParams};
use crate::wiring::{Hop, LinkId, Wiring};

/// The counters of one link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LinkStats {
    /// The number of packets whose transmission has started.
    pub packet_count: u64,
    /// The time spent transmitting.
    pub busy_time: Duration,
    /// The number of STOP symbols that the sender received.
    pub stop_count: u64,
    /// The number of packets sent while one of a higher class waited for the same virtual channel.
    pub order_error_count: u64,
    /// The credit that the receiver has not returned yet, over all virtual channels.
    pub outstanding_credit_bytes: u64,
    /// The maximum of `outstanding_credit_bytes`, which is the buffer memory that the receiving port needed.
    pub peak_outstanding_credit_bytes: u64,
}

impl LinkStats {
    /// Returns the counters for the interval since `earlier`. The credit fields keep their current values.
    pub(crate) fn since(self, earlier: &LinkStats) -> LinkStats {
        LinkStats {
            packet_count: self.packet_count - earlier.packet_count,
            busy_time: self.busy_time.saturating_sub(earlier.busy_time),
            stop_count: self.stop_count - earlier.stop_count,
            order_error_count: self.order_error_count - earlier.order_error_count,
            ..self
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum FlowControl {
    /// STOP and GO symbols, which can stall a packet during its transmission.
    StopGo,
    /// Credits for complete packets, with cut-through switching.
    Credits,
    /// Credits on a link of another rate. A packet is completely buffered before and after the link.
    StoreAndForward,
    /// No flow control: packets move from one switch's packet memory to the next.
    None,
}

/// The packet that the port transmitted last.
#[derive(Clone, Copy)]
struct Transmission {
    packet: PacketId,
    origin: Origin,
    /// The end of the inter-packet gap.
    data_start: Picoseconds,
    /// Whether the packet enters a slack buffer, so that STOP stalls it.
    is_stoppable: bool,
}

pub(super) struct OutputPort {
    link: LinkId,
    hop: Hop,
    byte_time: ByteTime,
    framing: Framing,
    cable_delay: Picoseconds,
    /// `cable_delay` plus the delay of the receiving switch.
    latency: Picoseconds,
    flow_control: FlowControl,
    arbiter: Arbiter,
    is_down: bool,
    is_stopped: bool,
    /// The end of the current transmission; [`NEVER`] while it is stalled.
    idle_time: Picoseconds,
    /// The remaining duration of the stalled transmission.
    unsent_duration: Picoseconds,
    /// The time of the one [`Event::Arbitrate`] that is not stale.
    arbitration_time: Picoseconds,
    transmission: Option<Transmission>,
    /// The class of a NIC's packet whose `Sent` event has not been reported yet.
    unreported_class: Option<Class>,
    /// The duration of all started transmissions, including the part that lies in the future.
    busy_time: Picoseconds,
    stats: LinkStats,
}

impl OutputPort {
    pub(super) fn new(wiring: &Wiring, link: LinkId, params: &SwitchParams) -> OutputPort {
        let (cable, hop) = (wiring.cable(link), wiring.hop(link));
        let cable_delay = to_picoseconds(cable.params.delay);
        OutputPort {
            link,
            hop,
            byte_time: ByteTime::new(cable.params.rate),
            framing: cable.params.framing,
            cable_delay,
            latency: cable_delay + hop.to.switch().map_or(0, |_| to_picoseconds(params.delay)),
            flow_control: match params.channel_policy {
                _ if !cable.has_flow_control => FlowControl::None,
                _ if cable.is_store_and_forward => FlowControl::StoreAndForward,
                ChannelPolicy::StopGo => FlowControl::StopGo,
                _ => FlowControl::Credits,
            },
            arbiter: Arbiter::new(params.channel_policy, hop.from.switch().is_none()),
            is_down: false,
            is_stopped: false,
            idle_time: 0,
            unsent_duration: 0,
            arbitration_time: NEVER,
            transmission: None,
            unreported_class: None,
            busy_time: 0,
            stats: LinkStats::default(),
        }
    }

    #[inline]
    pub(super) fn link(&self) -> LinkId {
        self.link
    }

    #[inline]
    pub(super) fn hop(&self) -> Hop {
        self.hop
    }

    pub(super) fn byte_time(&self) -> ByteTime {
        self.byte_time
    }

    pub(super) fn cable_delay(&self) -> Picoseconds {
        self.cable_delay
    }

    #[inline]
    pub(super) fn flow_control(&self) -> FlowControl {
        self.flow_control
    }

    #[inline]
    pub(super) fn is_down(&self) -> bool {
        self.is_down
    }

    #[inline]
    pub(super) fn arbiter(&self) -> &Arbiter {
        &self.arbiter
    }

    #[inline]
    pub(super) fn arbiter_mut(&mut self) -> &mut Arbiter {
        &mut self.arbiter
    }

    /// Returns the bytes that the link carries between the receiver sending a signal and the sender's data arriving.
    pub(super) fn round_trip_bytes(&self) -> u64 {
        self.byte_time.bytes_in(self.latency + self.cable_delay)
    }

    pub(super) fn stats(&self, now: Picoseconds) -> LinkStats {
        let future_time =
            if self.idle_time == NEVER { self.unsent_duration } else { (self.idle_time - now).max(0) };
        LinkStats {
            busy_time: Duration::from_nanos((self.busy_time - future_time) as u64 / 1000),
            order_error_count: self.arbiter.order_error_count(),
            ..self.stats
        }
    }

    /// Returns whether nothing is being transmitted and no packet is queued.
    #[inline]
    pub(super) fn is_idle(&self, now: Picoseconds) -> bool {
        self.arbiter.is_empty() && self.idle_time <= now
    }

    /// Returns whether flow control lets a packet start. `has_credit` is called only under credit flow control.
    #[inline]
    pub(super) fn can_transmit(&self, has_credit: impl FnOnce() -> bool) -> bool {
        match self.flow_control {
            _ if self.is_down => true,
            FlowControl::StopGo => !self.is_stopped,
            FlowControl::Credits | FlowControl::StoreAndForward => has_credit(),
            FlowControl::None => true,
        }
    }

    /// Returns the length of `packet` on this link, including framing but not the inter-packet gap.
    #[inline]
    pub(super) fn wire_bytes(&self, packet: &PacketState) -> u64 {
        self.framing.wire_bytes(packet.size_bytes.into(), packet.header_bytes())
    }

    /// Schedules arbitration for the end of the current transmission, if a packet or a `Sent` event waits for that.
    #[inline]
    pub(super) fn schedule_arbitration(&mut self, events: &mut EventQueue) {
        let time = self.idle_time.max(events.now());
        let is_needed = !self.arbiter.is_empty() || self.unreported_class.is_some();
        if is_needed && std::mem::replace(&mut self.arbitration_time, time) != time && time != NEVER {
            events.schedule(time, Event::Arbitrate(self.link));
        }
    }

    /// Consumes an [`Event::Arbitrate`]. Returns false if the event is stale or the port is still transmitting.
    #[inline]
    pub(super) fn begin_arbitration(&mut self, events: &mut EventQueue) -> bool {
        if self.arbitration_time != events.now() {
            return false;
        }
        self.arbitration_time = NEVER;
        let is_busy = self.idle_time > events.now();
        if is_busy {
            self.schedule_arbitration(events);
        }
        !is_busy
    }

    /// Returns, once, the class of the packet that the NIC has finished transmitting.
    #[inline]
    pub(super) fn take_unreported_class(&mut self) -> Option<Class> {
        self.unreported_class.take()
    }

    /// Starts to transmit packet `id`, records its timing on this link in `packets`, and returns the end time.
    ///
    /// The inter-packet gap lasts as long as the route byte that the switch removes. Gap and packet are rounded
    /// together, so that the transmission lasts exactly as long as the packet's outflow from its input buffer.
    #[inline]
    pub(super) fn start_transmission(
        &mut self,
        now: Picoseconds,
        packets: &mut PacketTable,
        origin: Origin,
        id: PacketId,
    ) -> Picoseconds {
        let packet = &mut packets[id];
        let wire_bytes = self.wire_bytes(packet);
        self.idle_time = now + self.byte_time.duration_of(self.framing.gap_bytes() + wire_bytes);
        packet.link = self.link;
        packet.wire_bytes = wire_bytes as u32;
        packet.tail_delay = self.byte_time.duration_of(wire_bytes);
        let data_start = self.idle_time - packet.tail_delay;
        packet.arrival_time = data_start + self.latency;

        if origin == Origin::Nic {
            self.unreported_class = Some(packet.class);
        }
        self.busy_time += self.idle_time - now;
        self.stats.packet_count += 1;
        let is_stoppable = !self.is_down && self.flow_control == FlowControl::StopGo;
        self.transmission = Some(Transmission { packet: id, origin, data_start, is_stoppable });
        self.idle_time
    }

    #[inline]
    pub(super) fn record_credit_use(&mut self, byte_count: u32) {
        let stats = &mut self.stats;
        stats.outstanding_credit_bytes += u64::from(byte_count);
        stats.peak_outstanding_credit_bytes =
            stats.peak_outstanding_credit_bytes.max(stats.outstanding_credit_bytes);
    }

    #[inline]
    pub(super) fn record_credit_return(&mut self, byte_count: u32) {
        self.stats.outstanding_credit_bytes -= u64::from(byte_count);
    }

    /// Handles STOP. If that stalls a transmission, returns its origin and its remaining duration.
    #[inline]
    pub(super) fn handle_stop(&mut self, now: Picoseconds) -> Option<(Origin, Picoseconds)> {
        self.is_stopped = true;
        self.stats.stop_count += 1;
        let transmission =
            self.active_transmission(now).filter(|active| active.is_stoppable && !self.is_down)?;
        self.unsent_duration = self.idle_time - transmission.data_start.max(now);
        self.idle_time = NEVER;
        Some((transmission.origin, self.unsent_duration))
    }

    #[inline]
    pub(super) fn handle_go(&mut self) {
        self.is_stopped = false;
    }

    /// Returns the origin of the stalled transmission, if there is one.
    #[inline]
    pub(super) fn stalled_origin(&self) -> Option<Origin> {
        self.transmission.filter(|_| self.idle_time == NEVER).map(|transmission| transmission.origin)
    }

    /// Resumes a stalled transmission. Returns its origin, and the interval in which its remainder arrives.
    #[inline]
    pub(super) fn resume_transmission(&mut self, now: Picoseconds) -> Option<(Origin, Range<Picoseconds>)> {
        let origin = self.stalled_origin()?;
        self.idle_time = now + self.unsent_duration;
        Some((origin, now + self.latency..self.idle_time + self.latency))
    }

    /// Sets the link state. If the link goes down during a transmission, returns the packet that is corrupted.
    pub(super) fn set_up(&mut self, now: Picoseconds, is_up: bool) -> Option<PacketId> {
        self.is_down = !is_up;
        self.active_transmission(now).filter(|_| !is_up).map(|transmission| transmission.packet)
    }

    #[inline]
    fn active_transmission(&self, now: Picoseconds) -> Option<Transmission> {
        self.transmission.filter(|_| now < self.idle_time)
    }
}
