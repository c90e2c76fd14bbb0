//! The transport engine. [`Engine`] dispatches work requests and packets to its components, each of which uses only
//! those listed before it:
//!
//! 1. `HostQueues`, `PeerTable`, `PauseTable`, `EndpointTable` and `RegionTable` hold independent state.
//! 2. `SendFlows` implements retransmission, congestion control and scheduling.
//! 3. `OffloadPort` connects the offload handler to `SendFlows`.
//! 4. `ReceiveFlows` orders and acknowledges packets, and `Placement` executes them.

pub(crate) mod config;
mod endpoint_table;
pub(crate) mod error;
mod host_queues;
pub(crate) mod offload_port;
mod packet_dispatch;
mod pause_table;
mod peer_table;
mod receive;
mod region_table;
mod send;
mod sparse_table;
#[cfg(test)]
mod tests;
mod work_dispatch;

use std::time::Duration;

use lanai_protocol::{BusAddr, Class, MacAddr, Time};

use self::config::EngineConfig;
use self::endpoint_table::EndpointTable;
use self::error::WorkQueueError;
use self::host_queues::HostQueues;
use self::offload_port::{Multicast, OffloadPort};
use self::pause_table::PauseTable;
use self::peer_table::PeerTable;
use self::receive::ReceiveFlows;
use self::region_table::{Position, RegionTable};
use self::send::transmit::OutgoingPacket;
use self::send::{RegionSource, SendFlows};
use crate::ids::{AccessFlags, Endpoint};
use crate::limits::MAX_CHUNK;
use crate::memory::{AddressSpace, CACHE_LINE_BYTES, Payload, SharedSlice};
use crate::qos::scheduler::ArbitrationRequest;
use crate::queue::ring::{self, Consumer};
use crate::stats::{ClassStats, Counters};
use crate::wire::header::Header;
use crate::wire::operation::Opcode;
use crate::wire::packet::{FrameError, Packet};

/// Maximum number of work requests that one call of [`Engine::process_work`] processes.
const WORK_BURST: usize = 64;
/// Interval between scans for flow state that can be freed.
const RECLAIM_INTERVAL: Duration = Duration::from_secs(1);

/// The transport of one PCI function, or of one NIC that has no transport in its firmware.
///
/// The backend that owns the engine supplies the time and the memory, and runs this loop:
///
/// 1. Call [`process_work`](Self::process_work).
/// 2. Pass each received frame to [`handle_frame`](Self::handle_frame).
/// 3. Call [`poll_transmit`](Self::poll_transmit) while the link has capacity.
/// 4. Check [`take_interrupt`](Self::take_interrupt) and [`error`](Self::error).
/// 5. Wait for a doorbell, a frame, [`next_transmit_time`](Self::next_transmit_time) or
///    [`next_timeout`](Self::next_timeout).
pub struct Engine {
    mac: MacAddr,
    /// The value of [`Header::incarnation`], taken from the clock when the first packet is sent.
    incarnation: Option<u32>,
    emit_offload_packets: bool,
    /// The receive counters. `send_flows` has the others.
    counters: Counters,
    next_reclaim_time: Time,
    work_ring: Consumer<ring::WorkRing>,
    host: HostQueues,
    peers: PeerTable,
    pauses: PauseTable,
    endpoints: EndpointTable,
    regions: RegionTable,
    send_flows: SendFlows,
    offload: OffloadPort,
    receive_flows: ReceiveFlows,
}

impl Engine {
    /// Returns an engine for the function `mac`, whose library has placed both rings at `rings_address`.
    pub fn new(mac: MacAddr, rings_address: BusAddr, mut config: EngineConfig) -> Engine {
        let mut endpoints = EndpointTable::default();
        if config.offload_handler.is_some() {
            endpoints.bind_offload_port();
        }
        Engine {
            mac,
            incarnation: None,
            emit_offload_packets: config.emit_offload_packets,
            counters: Counters::default(),
            next_reclaim_time: Time::NEVER,
            work_ring: Consumer::default(),
            host: HostQueues::new(rings_address),
            peers: PeerTable::default(),
            pauses: PauseTable::default(),
            endpoints,
            regions: RegionTable::default(),
            offload: OffloadPort::new(mac, config.offload_handler.take()),
            send_flows: SendFlows::new(config),
            receive_flows: ReceiveFlows::default(),
        }
    }

    /// Returns the MAC address of the function.
    #[inline]
    pub fn mac(&self) -> MacAddr {
        self.mac
    }

    /// Returns the error that has stopped the engine, if any.
    #[inline]
    pub fn error(&self) -> Option<WorkQueueError> {
        self.host.error()
    }

    /// Returns the statistics of the classes that have sent data or have a reservation, highest priority first.
    pub fn class_stats(&self) -> Vec<ClassStats> {
        self.send_flows.class_stats()
    }

    /// Returns whether the backend must interrupt the library, and clears the condition.
    #[inline]
    pub fn take_interrupt(&mut self) -> bool {
        self.host.take_interrupt()
    }

    /// Returns the earliest time at which [`poll_transmit`](Self::poll_transmit) or
    /// [`poll_multicast`](Self::poll_multicast) can make progress. [`Time::ZERO`] means immediately.
    #[inline]
    pub fn next_transmit_time(&self) -> Time {
        if self.host.has_failed() {
            Time::NEVER
        } else if self.offload.has_multicast() || self.receive_flows.has_pending_ack() {
            Time::ZERO
        } else {
            self.send_flows.next_transmit_time()
        }
    }

    /// Returns when [`process_work`](Self::process_work) must be called even without a doorbell.
    #[inline]
    pub fn next_timeout(&self) -> Time {
        if self.host.has_failed() {
            Time::NEVER
        } else {
            self.send_flows.next_timeout().min(self.next_reclaim_time)
        }
    }

    /// Describes the next packet to an [`Arbiter`](crate::Arbiter). Acknowledgements and probes have the highest class.
    pub fn arbitration_request(&mut self, now: Time) -> Option<ArbitrationRequest> {
        if self.host.has_failed() {
            None
        } else if self.offload.has_multicast() {
            Some(Class::default().into())
        } else if self.receive_flows.has_pending_ack() {
            Some(Class::Control.into())
        } else {
            self.send_flows.arbitration_request(now)
        }
    }

    /// Flushes overflowed events, handles expired timers, and processes a burst of work requests.
    /// Returns whether it processed a request.
    #[inline]
    pub fn process_work<M: AddressSpace>(&mut self, now: Time, memory: M) -> bool {
        let Some(rings) = self.host.map_rings(memory) else { return false };
        if self.host.flush_events(rings) {
            self.receive_flows.resume_deferred(|_| true);
        }
        if self.next_timeout() <= now {
            self.handle_timeouts(now, rings);
        }
        self.work_ring.is_ready(rings) && self.process_requests(now, rings, WORK_BURST)
    }

    /// Processes all posted work requests, since a packet may depend on a receive or a key that was posted before the
    /// packet was sent. A backend calls this before it passes a burst to [`handle_packet`](Self::handle_packet).
    #[inline]
    pub fn drain_work<M: AddressSpace>(&mut self, now: Time, memory: M) {
        if let Some(rings) = self.host.map_rings(memory)
            && self.work_ring.is_ready(rings)
        {
            self.process_requests(now, rings, ring::WORK.capacity() / CACHE_LINE_BYTES);
        }
    }

    /// Processes a received frame that has the transport's EtherType.
    #[inline]
    pub fn handle_frame<M: AddressSpace>(&mut self, now: Time, memory: M, frame: &[u8]) {
        match Packet::parse(frame) {
            Ok(packet) if packet.destination_mac == self.mac => {
                if !packet.header.is_ack_or_reset() {
                    self.drain_work(now, memory);
                }
                self.dispatch_packet(now, memory, &packet, true);
            }
            Ok(packet) if packet.destination_mac.is_multicast() => self.handle_multicast(now, &packet),
            Ok(_) => {}
            Err(FrameError::VersionMismatch { .. }) => self.counters.version_mismatches += 1,
            Err(_) => self.counters.corrupt += 1,
        }
    }

    /// Processes a packet that another engine passes directly, without framing. Unless the packet is an acknowledgement
    /// or a reset, the backend must first call [`drain_work`](Self::drain_work).
    #[inline]
    pub fn handle_packet<M: AddressSpace>(&mut self, now: Time, memory: M, packet: &Packet<'_, M::Slice>) {
        self.dispatch_packet(now, memory, packet, false);
    }

    /// Returns the next packet for the link. `max_payload_len` returns the payload limit of the path to a peer. The
    /// backend must copy the payload before it calls the engine again.
    #[inline]
    pub fn poll_transmit<M: AddressSpace>(
        &mut self,
        now: Time,
        memory: M,
        mut max_payload_len: impl FnMut(MacAddr) -> usize,
    ) -> Option<Packet<'_, M::Slice>> {
        let mac = self.mac;
        let mut payload_limit = |peer| if peer == mac { MAX_CHUNK } else { max_payload_len(peer) };
        loop {
            let mut packet = self.poll_outgoing(now, memory, &mut payload_limit)?;
            packet.header.incarnation = (*self.incarnation.get_or_insert(now.as_nanos() as u32)).into();
            let OutgoingPacket { destination_mac, header, .. } = packet;
            let endpoints = [header.source_endpoint(), header.target_endpoint()];
            if destination_mac != mac || (self.emit_offload_packets && endpoints.contains(&Endpoint::OFFLOAD))
            {
                let payload = self.send_flows.payload(&packet);
                return Some(Packet { source_mac: mac, destination_mac, header, payload });
            }
            self.loop_back(now, memory, packet);
        }
    }

    /// Returns the offload handler's next multicast, which the backend sends before the packets of flows.
    #[inline]
    pub fn poll_multicast(&mut self) -> Option<Multicast> {
        self.offload.pop_multicast()
    }

    /// Stops the engine, and returns a reset for each open receive flow and a shutdown notification for each peer.
    pub fn into_shutdown_packets<S: SharedSlice>(self) -> impl Iterator<Item = Packet<'static, S>> {
        let source_mac = self.mac;
        let incarnation = self.incarnation.unwrap_or(0).into();
        let shutdown = Header { opcode: Opcode::Shutdown as u8, incarnation, ..Header::default() };
        self.receive_flows
            .into_resets()
            .chain(self.peers.into_running().map(move |peer| (peer, shutdown)))
            .filter(move |(peer, _)| *peer != source_mac)
            .map(move |(destination_mac, header)| Packet {
                source_mac,
                destination_mac,
                header,
                payload: Payload::EMPTY,
            })
    }

    fn counters(&self) -> Counters {
        self.send_flows.fill_counters(self.counters)
    }

    #[inline(never)]
    fn handle_timeouts(&mut self, now: Time, rings: impl SharedSlice) {
        if self.next_reclaim_time <= now {
            self.next_reclaim_time = Time::NEVER;
            let has_engine_flows = self.send_flows.reclaim(now);
            let has_closed_flows = self.receive_flows.reclaim(now, &self.peers);
            if has_engine_flows || has_closed_flows {
                self.schedule_reclaim(now);
            }
        }
        if self.send_flows.next_timeout() <= now {
            // A timer heap entry expires after every reliable send, so the data path need not call `schedule_reclaim`.
            self.schedule_reclaim(now);
            self.host.post_events(rings, self.send_flows.handle_timeouts(now, &self.peers));
        }
    }

    fn schedule_reclaim(&mut self, now: Time) {
        self.next_reclaim_time = self.next_reclaim_time.min(now + RECLAIM_INTERVAL);
    }

    /// Returns an acknowledgement, a control packet or a data packet, in that order of priority.
    #[inline]
    fn poll_outgoing<M: AddressSpace>(
        &mut self,
        now: Time,
        memory: M,
        max_payload_len: impl FnOnce(MacAddr) -> usize,
    ) -> Option<OutgoingPacket<M::Slice>> {
        if let Some(sent) = self.send_flows.complete_unreliable_packet(now) {
            let rings = self.host.map_rings(memory)?;
            self.host.post_event(rings, sent);
        }
        if self.host.has_failed() {
            return None;
        }
        if let Some((peer, header)) =
            self.receive_flows.pop_ack().or_else(|| self.send_flows.pop_control_packet())
        {
            return Some(OutgoingPacket::without_payload(peer, header));
        }
        let resolve_region = |peer, source: RegionSource, len| {
            let attributes = self.endpoints.find_attributes(source.endpoint, peer)?;
            let position = Position::Offset(source.offset);
            let location =
                self.regions.check_access(source.key, attributes, AccessFlags::READ, position, len);
            location.ok()?.bus_address
        };
        self.send_flows.poll_data_packet(now, &mut self.host, memory, max_payload_len, resolve_region)
    }

    /// Delivers a packet to this engine. No `drain_work` is needed, since one work ring orders sender and receiver.
    fn loop_back<M: AddressSpace>(&mut self, now: Time, memory: M, packet: OutgoingPacket<M::Slice>) {
        let inline_copy;
        let payload = match self.send_flows.payload(&packet) {
            Payload::Shared(slice) => Payload::Shared(slice),
            Payload::Bytes(bytes) => {
                inline_copy = bytes.to_vec();
                Payload::Bytes(&inline_copy)
            }
        };
        let packet =
            Packet { source_mac: self.mac, destination_mac: self.mac, header: packet.header, payload };
        self.handle_packet(now, memory, &packet);
    }
}
