//! The offloaded transport: a transport engine that runs in the firmware.
//!
//! Where the direct path is available, a packet is passed to the peer's engine as a header and a reference to the
//! sender's memory, so that its payload is copied once. Otherwise it is sent as an Ethernet frame.

use lanai_hal::Span;
use lanai_protocol::ethernet::HEADER_LEN;
use lanai_protocol::myri10g::{MAX_FRAME_LEN, Status};
use lanai_protocol::{BusAddr, MacAddr, Time};
use lanai_transport::collective::offload::CollectiveOffload;
use lanai_transport::{
    ClassStats, ETHERTYPE, Engine, EngineConfig, FRAME_OVERHEAD, MAX_CHUNK, Multicast, Packet, WorkQueueError,
};

use super::rules;
use crate::device::{DeviceContext, PacketSink, PeerPath, PollResult, TxPort};
use crate::frame::{Frame, FrameCost};
use crate::stats::Counter;
use crate::violation::Rule;

/// The maximum payload of a framed packet for another offloaded engine, which accepts jumbo frames.
const MAX_JUMBO_PAYLOAD: usize = 8192;
/// The maximum payload of a packet for any other peer, whose MTU may be 1500.
const MAX_STANDARD_PAYLOAD: usize = 1500 + HEADER_LEN - FRAME_OVERHEAD;
// The transmit budget of one poll, which bounds the delay of new work and of other functions.
const MAX_PACKETS_PER_POLL: usize = 64;
const MAX_BYTES_PER_POLL: usize = MAX_CHUNK;

pub(super) struct Transport {
    mac: MacAddr,
    engine: Option<Box<Engine>>,
    /// Detached engines whose shutdown packets have not been sent.
    stopped_engines: Vec<Engine>,
    frame_buffer: Vec<u8>,
}

impl Transport {
    pub(super) fn new(mac: MacAddr) -> Transport {
        Transport { mac, engine: None, stopped_engines: Vec::new(), frame_buffer: Vec::new() }
    }

    /// Starts an engine on the work and event rings at `rings_address`.
    pub(super) fn attach(&mut self, context: &DeviceContext, rings_address: BusAddr) -> Result<(), Status> {
        if self.is_attached() {
            return Err(Status::BUSY);
        }
        // The engine polls its rings, which requires direct access.
        if context.dma().is_remote(rings_address) {
            return Err(Status::OUT_OF_RANGE);
        }
        let timing = context.link().timing();
        let offload = CollectiveOffload::new(self.mac, timing.map(|timing| timing.site as u16));
        let config = EngineConfig {
            coalesce_batches: timing.is_none(),
            emit_offload_packets: timing.is_some(),
            admission_control: Some(context.link().create_admission_control()),
            offload_handler: Some(Box::new(offload)),
            ..EngineConfig::default()
        };
        self.engine = Some(Box::new(Engine::new(self.mac, rings_address, config)));
        Ok(())
    }

    pub(super) fn detach(&mut self) {
        self.stopped_engines.extend(self.engine.take().map(|engine| *engine));
    }

    /// Returns whether an engine is running. It then receives all frames, and the Ethernet interface is down.
    #[inline]
    pub(super) fn is_attached(&self) -> bool {
        self.engine.is_some()
    }

    #[inline]
    pub(super) fn packet_sink(&mut self) -> Option<&mut dyn PacketSink> {
        Some(self.engine.as_deref_mut()?)
    }

    pub(super) fn class_stats(&self) -> Vec<ClassStats> {
        self.engine.as_ref().map_or_else(Vec::new, |engine| engine.class_stats())
    }

    #[inline]
    pub(super) fn poll(&mut self, context: &DeviceContext, now: Time, tx: &mut dyn TxPort) -> PollResult {
        if !self.stopped_engines.is_empty() {
            self.send_shutdown_packets(tx);
        }
        let Some(engine) = &mut self.engine else { return PollResult::IDLE };
        let has_processed_work = engine.process_work(now, context.dma());
        let is_transmit_due = engine.next_transmit_time() <= now;
        let can_transmit = is_transmit_due && acquire_link(engine, context, now, tx);
        if can_transmit {
            transmit_burst(engine, context, now, tx, &mut self.frame_buffer);
        }
        if engine.take_interrupt() {
            context.raise_interrupt(0);
        }
        if let Some(error) = engine.error() {
            let rule = match error {
                WorkQueueError::Unmapped { .. } => context.dma().block_reason().unwrap_or(Rule::UnmappedDma),
                _ => rules::BAD_WORK_ENTRY,
            };
            context.fail(rule, error);
        }
        if has_processed_work || can_transmit {
            PollResult::Busy
        } else if is_transmit_due {
            // The network polls this function when the link is available.
            PollResult::IDLE
        } else {
            PollResult::Idle { until: engine.next_transmit_time().min(engine.next_timeout()) }
        }
    }

    #[cold]
    pub(super) fn send_shutdown_packets(&mut self, tx: &mut dyn TxPort) {
        let mut route = CachedRoute::BROADCAST;
        for packet in self.stopped_engines.drain(..).flat_map(Engine::into_shutdown_packets) {
            route.send(tx, &packet, &mut self.frame_buffer);
        }
    }

    pub(super) fn receive_frame(&mut self, context: &DeviceContext, now: Time, frame: &Frame<'_>) {
        let header = frame.header();
        let is_for_engine = header.ether_type.get() == ETHERTYPE
            && (header.destination == self.mac || header.destination.is_multicast());
        let Some(engine) = self.engine.as_mut().filter(|_| is_for_engine) else {
            return context.stats().add(Counter::NotUp, 1);
        };
        if frame.size() > MAX_FRAME_LEN {
            return context.stats().add(Counter::TooLong, 1);
        }
        count_received(context, frame.size());
        self.frame_buffer.resize(MAX_FRAME_LEN, 0);
        engine.handle_frame(now, context.dma(), frame.copy_prefix(&mut self.frame_buffer));
    }
}

impl PacketSink for Engine {
    fn receive_packet(
        &mut self,
        context: &DeviceContext,
        now: Time,
        packet: &Packet<'_, Span<'_>>,
        is_first_request: bool,
    ) {
        // The request can depend on work that the receiver's library has posted, such as a receive buffer.
        if is_first_request {
            self.drain_work(now, context.dma());
        }
        self.handle_packet(now, context.dma(), packet);
        count_received(context, packet.frame_len());
    }
}

#[inline]
fn count_received(context: &DeviceContext, frame_len: usize) {
    context.stats().add(Counter::ReceivedFrames, 1);
    context.stats().add(Counter::ReceivedBytes, frame_len);
}

/// Returns whether `engine` may transmit now.
#[inline]
fn acquire_link(engine: &mut Engine, context: &DeviceContext, now: Time, tx: &mut dyn TxPort) -> bool {
    // Without a request the engine has only internal state to update, which does not need the link.
    !context.link().is_contended()
        || engine.arbitration_request(now).is_none_or(|request| tx.request_link(request) > 0)
}

/// The path to the most recent destination. It is valid for one poll.
struct CachedRoute {
    destination: MacAddr,
    path: PeerPath,
    has_sent_request: bool,
}

impl CachedRoute {
    const BROADCAST: CachedRoute =
        CachedRoute { destination: MacAddr::BROADCAST, path: PeerPath::Ethernet, has_sent_request: false };

    #[inline(always)]
    fn resolve(&mut self, tx: &mut dyn TxPort, destination: MacAddr) -> PeerPath {
        if self.destination != destination {
            *self = CachedRoute { destination, path: tx.find_peer(destination), has_sent_request: false };
        }
        self.path
    }

    #[inline(always)]
    fn send(&mut self, tx: &mut dyn TxPort, packet: &Packet<'_, Span<'_>>, frame_buffer: &mut Vec<u8>) {
        let PeerPath::Direct(peer) = self.resolve(tx, packet.destination_mac) else {
            return send_framed(tx, packet, frame_buffer);
        };
        let is_first_request = !packet.header.is_ack_or_reset() && !self.has_sent_request;
        self.has_sent_request |= is_first_request;
        tx.send_direct(peer, packet, is_first_request);
    }
}

#[inline(never)]
fn send_framed(tx: &mut dyn TxPort, packet: &Packet<'_, Span<'_>>, frame_buffer: &mut Vec<u8>) {
    let len = packet.frame_len();
    frame_buffer.resize(len.max(MAX_FRAME_LEN), 0);
    packet.emit(&mut frame_buffer[..len]);
    if let Some(frame) = Frame::new(&mut frame_buffer[..len]) {
        let is_local = packet.destination_mac == packet.source_mac;
        tx.send_with_cost(&frame, FrameCost::from_packet(&packet.header, len, is_local));
    }
}

#[cold]
fn send_multicast(tx: &mut dyn TxPort, multicast: &Multicast) {
    tx.send_multicast(&multicast.members, &|channel_address| {
        let packet = multicast.to_packet::<Span<'_>>(channel_address);
        let mut bytes = vec![0; packet.frame_len()];
        packet.emit(&mut bytes);
        (bytes, FrameCost::from_packet(&packet.header, packet.frame_len(), false))
    });
}

/// Transmits one multicast, or else packets up to the budget of one poll.
#[inline(never)]
fn transmit_burst(
    engine: &mut Engine,
    context: &DeviceContext,
    now: Time,
    tx: &mut dyn TxPort,
    frame_buffer: &mut Vec<u8>,
) {
    if let Some(multicast) = engine.poll_multicast() {
        return send_multicast(tx, &multicast);
    }
    let link_limit = context.link().timing().map_or(MAX_CHUNK, |timing| timing.max_payload_len);
    let (mut route, mut sent_bytes) = (CachedRoute::BROADCAST, 0);
    for _ in 0..MAX_PACKETS_PER_POLL {
        let max_payload_len = |destination| match route.resolve(tx, destination) {
            PeerPath::Direct(_) => MAX_CHUNK,
            PeerPath::Framed => MAX_JUMBO_PAYLOAD.min(link_limit),
            PeerPath::Ethernet => MAX_STANDARD_PAYLOAD.min(link_limit),
        };
        let Some(packet) = engine.poll_transmit(now, context.dma(), max_payload_len) else { return };
        route.send(tx, &packet, frame_buffer);
        sent_bytes += packet.payload.size();
        // Request the link even if the budget is exhausted, so that arbitration includes this function's next packet.
        if !acquire_link(engine, context, now, tx) || sent_bytes >= MAX_BYTES_PER_POLL {
            return;
        }
    }
}
