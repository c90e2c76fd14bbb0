//! Dispatch of incoming packets to the engine's components.

use lanai_protocol::{MacAddr, Time};

use super::Engine;
use super::receive::{OpenError, Placement, ReceiveFlowId, Rejection, Sequencing};
use crate::cause::Cause;
use crate::ids::Endpoint;
use crate::limits::MAX_CHUNK;
use crate::memory::{AddressSpace, SharedSlice};
use crate::queue::event;
use crate::wire::header::{Header, ResetReason, to_timestamp_us};
use crate::wire::operation::{Flags, Opcode};
use crate::wire::packet::Packet;

impl Engine {
    #[cold]
    pub(super) fn handle_multicast(&mut self, now: Time, packet: &Packet<'_, impl SharedSlice>) {
        let (peer, mut bytes) = (packet.source_mac, Vec::new());
        packet.payload.append_to(&mut bytes);
        self.offload.deliver_datagram(now, &mut self.send_flows, peer, Endpoint::OFFLOAD, &bytes);
    }

    #[inline]
    pub(super) fn dispatch_packet<M: AddressSpace>(
        &mut self,
        now: Time,
        memory: M,
        packet: &Packet<'_, M::Slice>,
        is_from_frame: bool,
    ) {
        let Some(rings) = self.host.map_rings(memory) else { return };
        let (peer, header) = (packet.source_mac, &packet.header);
        let is_valid = packet.payload.size() <= MAX_CHUNK && !peer.is_multicast();
        match header.opcode().filter(|_| is_valid) {
            Some(Opcode::Ack) => self.handle_ack(now, rings, peer, header),
            Some(Opcode::Reset) => self.handle_reset(now, rings, peer, header),
            Some(Opcode::Close) => {
                if self.receive_flows.close(now, peer, header) {
                    self.schedule_reclaim(now);
                }
            }
            Some(Opcode::Shutdown) => {
                self.peers.record_exit(peer, header.incarnation.get());
                self.schedule_reclaim(now);
            }
            Some(opcode) => self.handle_data_or_probe(now, memory, rings, opcode, packet, is_from_frame),
            None => self.counters.corrupt += 1,
        }
    }

    #[inline]
    fn handle_ack(&mut self, now: Time, rings: impl SharedSlice, peer: MacAddr, ack: &Header) {
        let Some(id) = self.send_flows.find_flow(peer, ack) else { return };
        if !self.send_flows.is_established(id) {
            self.update_incarnation(now, rings, peer, ack);
            self.peers.record_rtt(peer, to_timestamp_us(now).wrapping_sub(ack.timestamp_us.get()));
        }
        self.host.post_events(rings, self.send_flows.handle_ack(now, id, ack));
    }

    #[cold]
    fn handle_reset(&mut self, now: Time, rings: impl SharedSlice, peer: MacAddr, reset: &Header) {
        let Some(id) = self.send_flows.find_flow(peer, reset) else { return };
        if reset.has_flag(Flags::OPENING) && self.peers.get(peer).is_some_and(|peer| peer.has_exited) {
            // The peer has restarted, but has not bound the target port yet.
            self.update_incarnation(now, rings, peer, reset);
        }
        let (sent, failure) = self.send_flows.handle_reset(now, id, reset);
        self.host.post_events(rings, sent);
        self.host.post_events(rings, failure);
    }

    /// Records the incarnation of `peer` when a flow to or from it opens. If the peer has restarted, the flows to its
    /// previous engine fail now, before an operation for the new engine is queued on them.
    #[cold]
    fn update_incarnation(&mut self, now: Time, rings: impl SharedSlice, peer: MacAddr, header: &Header) {
        if self.peers.update_incarnation(peer, header.incarnation.get()) {
            self.schedule_reclaim(now);
            self.host.post_events(rings, self.send_flows.handle_peer_restart(peer));
        }
    }

    fn handle_data_or_probe<M: AddressSpace>(
        &mut self,
        now: Time,
        memory: M,
        rings: M::Slice,
        opcode: Opcode,
        packet: &Packet<'_, M::Slice>,
        is_from_frame: bool,
    ) {
        let (peer, header) = (packet.source_mac, &packet.header);
        let Some(id) = self
            .receive_flows
            .find(peer, header)
            .or_else(|| self.open_receive_flow(now, rings, peer, header))
        else {
            return;
        };
        let flow = self.receive_flows.flow_mut(id);
        let target = flow.target();
        let is_reliable = self.endpoints.is_reliable(target);
        match flow.check_sequence(now, header, is_reliable) {
            Sequencing::Probe => {
                if let Some(lower_bound_us) = flow.estimate_rtt_lower_bound_us(header) {
                    self.peers.record_rtt_lower_bound(peer, lower_bound_us);
                }
            }
            Sequencing::OutOfOrder => self.counters.out_of_order += 1,
            Sequencing::InOrder => {
                let mut placement = Placement {
                    now,
                    memory,
                    rings,
                    peer,
                    target,
                    header,
                    payload: packet.payload,
                    is_from_frame,
                    reassembly: flow.reassembly_mut(),
                    host: &mut self.host,
                    endpoints: &mut self.endpoints,
                    regions: &mut self.regions,
                    pauses: &self.pauses,
                    send_flows: &mut self.send_flows,
                    offload: &mut self.offload,
                    counters: &mut self.counters,
                };
                match placement.place_packet(opcode) {
                    Ok(()) => {
                        self.counters.received += 1;
                        self.counters.received_bytes += packet.payload.size() as u64;
                        flow.accept_packet(header);
                    }
                    Err(_) if !is_reliable => {
                        self.counters.refused += 1;
                        flow.drop_message(header);
                    }
                    Err(Rejection::Backpressure) => {
                        self.counters.deferred += 1;
                        self.receive_flows.defer(id, header);
                    }
                    Err(Rejection::Fatal(reason)) => self.reset_receive_flow(rings, id, reason),
                }
            }
        }
        if is_reliable {
            self.receive_flows.schedule_ack(id);
        }
    }

    #[cold]
    fn open_receive_flow(
        &mut self,
        now: Time,
        rings: impl SharedSlice,
        peer: MacAddr,
        header: &Header,
    ) -> Option<ReceiveFlowId> {
        let is_target_bound = self.endpoints.find_attributes(header.target_endpoint(), peer).is_some();
        let result = self.receive_flows.open(now, peer, header, is_target_bound);
        match result {
            Ok(_) => self.update_incarnation(now, rings, peer, header),
            Err(OpenError::Stale) => self.counters.out_of_order += 1,
            Err(OpenError::Rejected(reset)) => {
                self.counters.refused += 1;
                self.send_flows.queue_reset(peer, reset);
            }
        }
        result.ok()
    }

    #[cold]
    fn reset_receive_flow(&mut self, rings: impl SharedSlice, id: ReceiveFlowId, reason: ResetReason) {
        self.counters.refused += 1;
        let flow = self.receive_flows.flow_mut(id);
        flow.reset(reason);
        if flow.target().is_vi() && reason.cause != Cause::Closed {
            self.host.post_event(rings, event::ViFailed { vi: flow.target(), cause: reason.cause });
        }
    }
}
