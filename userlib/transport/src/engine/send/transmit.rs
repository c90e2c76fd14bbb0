//! Transmission: selects the next flow, and builds its packet.

use lanai_protocol::{BusAddr, Class, MacAddr, Time};

use super::SendFlows;
use super::flow::Route;
use super::operation::{Operation, RegionSource, Source};
use crate::cause::Cause;
use crate::engine::host_queues::HostQueues;
use crate::limits::MAX_CHUNK;
use crate::memory::{AddressSpace, PREFETCH_DISTANCE, Payload, SharedSlice, prefetch_offsets};
use crate::qos::scheduler::{ArbitrationRequest, SendFlowId};
use crate::queue::event::Sent;
use crate::wire::header::Header;
use crate::wire::packet::FRAME_OVERHEAD;

/// A packet to transmit. Unlike a `Packet`, it does not borrow the engine.
pub(in crate::engine) struct OutgoingPacket<S> {
    pub(in crate::engine) destination_mac: MacAddr,
    pub(in crate::engine) header: Header,
    payload: PayloadLocation<S>,
}

enum PayloadLocation<S> {
    Empty,
    Shared(S),
    Inline { flow: SendFlowId, operation_index: usize, offset: usize },
}

impl<S> OutgoingPacket<S> {
    #[inline]
    pub(in crate::engine) fn without_payload(destination_mac: MacAddr, header: Header) -> OutgoingPacket<S> {
        OutgoingPacket { destination_mac, header, payload: PayloadLocation::Empty }
    }
}

impl SendFlows {
    #[inline]
    pub(in crate::engine) fn next_transmit_time(&self) -> Time {
        if self.control_packets.is_empty() && self.pending_unreliable_flow.is_none() {
            self.scheduler.next_transmit_time()
        } else {
            Time::ZERO
        }
    }

    pub(in crate::engine) fn arbitration_request(&mut self, now: Time) -> Option<ArbitrationRequest> {
        if self.control_packets.is_empty() {
            self.scheduler.arbitration_request(now)
        } else {
            Some(Class::Control.into())
        }
    }

    /// Completes the previous packet if its flow is unreliable.
    #[inline]
    pub(in crate::engine) fn complete_unreliable_packet(&mut self, now: Time) -> Option<Sent> {
        let id = self.pending_unreliable_flow.take()?;
        self.complete_until(now, id, self.table[id].queue().next_sequence())
    }

    #[inline]
    pub(in crate::engine) fn pop_control_packet(&mut self) -> Option<(MacAddr, Header)> {
        self.control_packets.pop_front()
    }

    /// Returns the next packet of the flow that the scheduler selects.
    ///
    /// `max_payload_len` returns the payload limit for a peer. `resolve_region` returns the bus address of a range that
    /// a peer reads, or `None` if its access has been revoked.
    #[inline]
    pub(in crate::engine) fn poll_data_packet<M: AddressSpace>(
        &mut self,
        now: Time,
        host: &mut HostQueues,
        memory: M,
        max_payload_len: impl FnOnce(MacAddr) -> usize,
        resolve_region: impl FnOnce(MacAddr, RegionSource, usize) -> Option<BusAddr>,
    ) -> Option<OutgoingPacket<M::Slice>> {
        let id = loop {
            let id = self.scheduler.pop_flow(now)?;
            if self.table.refresh_scheduled(id) {
                break id;
            }
        };
        let flow = &mut self.table[id];
        let Route { peer, class, .. } = *flow.route();
        self.stats.retransmit_count += u64::from(flow.queue().is_retransmitting());
        self.pending_unreliable_flow = (!flow.is_reliable()).then_some(id);
        let max_len = max_payload_len(peer).clamp(1, MAX_CHUNK) as u32;
        let (mut header, fragment) = flow.take_packet(now, id, max_len, self.peer_timeout);
        let (operation_index, offset, len) =
            (fragment.operation_index, fragment.offset as usize, fragment.len as usize);
        self.stats.packet_count += 1;
        self.stats.bytes_by_class[class.index()] += len as u64;
        let has_more = self.table.refresh_scheduled(id);
        self.table.update_timer(id);
        self.scheduler.charge_flow(now, id, FRAME_OVERHEAD + len, has_more);

        let operations = self.table[id].queue().operations();
        if offset == 0
            && let Some(later_operation) = operations.get(operation_index + PREFETCH_DISTANCE)
        {
            prefetch_payload(memory, later_operation);
        }
        let address = match operations[operation_index].source {
            _ if len == 0 => None,
            Source::Empty => None,
            Source::Inline(_) => {
                let payload = PayloadLocation::Inline { flow: id, operation_index, offset };
                return Some(OutgoingPacket { destination_mac: peer, header, payload });
            }
            Source::Host(address) => Some(address + offset),
            Source::Region(source) => {
                let fragment_source = RegionSource { offset: source.offset + offset as u64, ..source };
                let address = resolve_region(peer, fragment_source, len);
                if address.is_none() {
                    // `sequence_len` is unchanged, so the receiver skips the fragment.
                    header = header.with_operation(fragment.header.with_error(Cause::RemoteProtection));
                    header.payload_len = 0.into();
                }
                address
            }
        };
        let Some(address) = address else { return Some(OutgoingPacket::without_payload(peer, header)) };
        let payload =
            PayloadLocation::Shared(host.check_mapping(memory.readable_slice(address, len), address, len)?);
        Some(OutgoingPacket { destination_mac: peer, header, payload })
    }

    /// Returns the payload of the packet that was last polled.
    #[inline]
    pub(in crate::engine) fn payload<S: SharedSlice>(&self, packet: &OutgoingPacket<S>) -> Payload<'_, S> {
        match packet.payload {
            PayloadLocation::Empty => Payload::EMPTY,
            PayloadLocation::Shared(slice) => Payload::Shared(slice),
            PayloadLocation::Inline { flow, operation_index, offset } => {
                let bytes = self.table[flow].queue().operations()[operation_index].inline_payload();
                Payload::Bytes(&bytes[offset..][..packet.header.payload_len.get() as usize])
            }
        }
    }
}

#[inline]
fn prefetch_payload(memory: impl AddressSpace, operation: &Operation) {
    if let Source::Host(address) = operation.source
        && let Some(payload) = memory.readable_slice(address, operation.len as usize)
    {
        prefetch_offsets(payload.size()).for_each(|offset| payload.prefetch_read(offset));
    }
}
