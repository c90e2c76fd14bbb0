//! Data placement: executes the operation of one in-order packet, and copies its payload to host memory.

use lanai_protocol::{BusAddr, MacAddr, Time};

use super::flow::Reassembly;
use crate::cause::Cause;
use crate::engine::endpoint_table::{BatchMatch, EndpointAttributes, EndpointTable};
use crate::engine::host_queues::HostQueues;
use crate::engine::offload_port::OffloadPort;
use crate::engine::pause_table::PauseTable;
use crate::engine::region_table::{AccessError, Location, Position, RegionTable};
use crate::engine::send::{RegionSource, Reply, SendFlows};
use crate::ids::{AccessFlags, Endpoint};
use crate::limits::MAX_INLINE;
use crate::memory::{AddressSpace, PREFETCH_DISTANCE, Payload, SharedSlice, prefetch_offsets};
use crate::queue::entry::Entry;
use crate::queue::event;
use crate::stats::Counters;
use crate::wire::header::{Header, ResetReason};
use crate::wire::operation::{Flags, Opcode, WriteNotification};

/// The reason why a packet was not placed.
#[derive(Clone, Copy)]
pub(in crate::engine) enum Rejection {
    /// A resource is temporarily exhausted. The packet had no effect, and can be retransmitted.
    Backpressure,
    /// An error that resets a reliable flow.
    Fatal(ResetReason),
}

impl From<Cause> for Rejection {
    fn from(cause: Cause) -> Rejection {
        Rejection::Fatal(cause.into())
    }
}

/// One in-order packet, and the components that placing it may use.
pub(in crate::engine) struct Placement<'a, M: AddressSpace> {
    pub(in crate::engine) now: Time,
    pub(in crate::engine) memory: M,
    pub(in crate::engine) rings: M::Slice,
    pub(in crate::engine) peer: MacAddr,
    pub(in crate::engine) target: Endpoint,
    pub(in crate::engine) header: &'a Header,
    pub(in crate::engine) payload: Payload<'a, M::Slice>,
    /// Whether the packet arrived as a frame. Retransmitting a frame is expensive, so its events may use the overflow
    /// queue.
    pub(in crate::engine) is_from_frame: bool,
    pub(in crate::engine) reassembly: &'a mut Reassembly,
    pub(in crate::engine) host: &'a mut HostQueues,
    pub(in crate::engine) endpoints: &'a mut EndpointTable,
    pub(in crate::engine) regions: &'a mut RegionTable,
    pub(in crate::engine) pauses: &'a PauseTable,
    pub(in crate::engine) send_flows: &'a mut SendFlows,
    pub(in crate::engine) offload: &'a mut OffloadPort,
    pub(in crate::engine) counters: &'a mut Counters,
}

impl<M: AddressSpace> Placement<'_, M> {
    /// Executes the packet, whose opcode is `opcode`.
    #[inline]
    pub(in crate::engine) fn place_packet(&mut self, opcode: Opcode) -> Result<(), Rejection> {
        let attributes = self.endpoints.find_attributes(self.target, self.peer).ok_or(Cause::Closed)?;
        if self.header.has_flag(Flags::FIRST) {
            self.reassembly.is_active = true;
            self.reassembly.placed_len = 0;
            self.reassembly.bytes.clear();
        } else if !self.reassembly.is_active {
            return Ok(());
        }
        let is_vi = self.target.is_vi();
        match opcode {
            Opcode::Datagram if self.is_sender_paused() => return Err(Rejection::Backpressure),
            Opcode::PortControl if !is_vi && self.pauses.is_peer_paused(self.peer) => {
                return Err(Rejection::Backpressure);
            }
            Opcode::Datagram | Opcode::PortControl if !is_vi => self.reassemble()?,
            Opcode::PackedSend if is_vi => self.reassemble()?,
            Opcode::Send if is_vi => self.place_send(attributes)?,
            Opcode::Write => self.place_write(attributes)?,
            Opcode::Reply => self.place_reply()?,
            Opcode::Read if attributes.is_reliable => self.handle_read(attributes)?,
            Opcode::Confirm => self.handle_confirm()?,
            Opcode::Keepalive => {}
            _ => return Err(Cause::Protocol.into()),
        }
        self.reassembly.placed_len = self.message_len();
        self.reassembly.is_active &= !self.header.has_flag(Flags::LAST);
        Ok(())
    }

    /// Collects the fragments of a datagram or a batch, and delivers it after the last one.
    #[inline]
    fn reassemble(&mut self) -> Result<(), Rejection> {
        let buffered_len = self.reassembly.bytes.len();
        let total_len = buffered_len + self.payload.size();
        if total_len > MAX_INLINE {
            return Err(Cause::Protocol.into());
        }
        if !self.header.has_flag(Flags::LAST) {
            self.payload.append_to(&mut self.reassembly.bytes);
            return Ok(());
        }
        self.admit_event(total_len)?;
        if let (Payload::Bytes(bytes), 0) = (self.payload, buffered_len) {
            return self.deliver_message(bytes);
        }
        let mut bytes = std::mem::take(&mut self.reassembly.bytes);
        self.payload.append_to(&mut bytes);
        let result = self.deliver_message(&bytes);
        if result.is_err() {
            bytes.truncate(buffered_len);
            self.reassembly.bytes = bytes;
        }
        result
    }

    #[inline]
    fn deliver_message(&mut self, bytes: &[u8]) -> Result<(), Rejection> {
        let (target, source, peer) = (self.target, self.header.source_endpoint(), self.peer);
        if target.is_vi() {
            return self.deliver_records(bytes);
        }
        if self.header.opcode == Opcode::PortControl as u8 {
            self.post_event(event::PortControl { target, source, peer }, Payload::Bytes(bytes));
        } else if target == Endpoint::OFFLOAD {
            self.offload.deliver_datagram(self.now, self.send_flows, peer, source, bytes);
        } else {
            let class = self.header.class();
            self.post_event(event::Datagram { target, source, peer, class }, Payload::Bytes(bytes));
        }
        Ok(())
    }

    /// Consumes one receive for each record in `batch`. The library copies the records, and detects a short receive.
    #[inline]
    fn deliver_records(&mut self, batch: &[u8]) -> Result<(), Rejection> {
        if self.is_stalled() && !self.endpoints.has_receives_for(self.target, batch) {
            return Err(Rejection::Backpressure);
        }
        let BatchMatch { consumed_len, delivered_count, error } =
            self.endpoints.match_batch(self.target, batch).ok_or(Cause::Closed)?;
        self.post_event(event::PackedSend { vi: self.target }, Payload::Bytes(&batch[..consumed_len]));
        error.map_or(Ok(()), |cause| Err(Rejection::Fatal(ResetReason { cause, delivered_count })))
    }

    /// Scatters the payload over the segments of the VI's oldest receive.
    #[inline]
    fn place_send(&mut self, attributes: EndpointAttributes) -> Result<(), Rejection> {
        let (offset, payload_len) = (self.reassembly.placed_len, self.payload.size());
        if offset as usize + self.remaining_len() > self.receive_capacity()? {
            self.complete_receive(0, Some(Cause::Length));
            self.reassembly.is_active = false;
            return if attributes.is_reliable { Err(Cause::RemoteLength.into()) } else { Ok(()) };
        }
        let (mut skip_len, mut copied_len, mut segment_index) = (offset as usize, 0, 0);
        while copied_len < payload_len {
            let segment =
                self.endpoints.receive_segment(self.target, segment_index).ok_or(Cause::RemoteLength)?;
            let Some(address) = segment.bus_address() else {
                self.admit_event(payload_len)?;
                self.post_event(event::ReceiveData { vi: self.target, offset }, self.payload);
                break;
            };
            let len = (segment.len as usize).saturating_sub(skip_len).min(payload_len - copied_len);
            if len != 0 {
                self.payload.subslice(copied_len, len).copy_to(self.map_writable(address + skip_len, len)?);
            }
            skip_len = skip_len.saturating_sub(segment.len as usize);
            copied_len += len;
            segment_index += 1;
        }
        if self.header.has_flag(Flags::LAST) {
            self.complete_receive(self.message_len(), None);
            self.prefetch_later_receive(self.message_len() as usize);
        }
        Ok(())
    }

    /// Prefetches the buffer of a later receive, whose message probably has `expected_len` bytes too.
    #[inline]
    fn prefetch_later_receive(&self, expected_len: usize) {
        if let Some(segment) = self.endpoints.receive_segment(self.target, PREFETCH_DISTANCE)
            && let Some(address) = segment.bus_address()
            && let Some(buffer) = self.memory.writable_slice(address, expected_len.min(segment.len as usize))
        {
            prefetch_offsets(buffer.size()).for_each(|offset| buffer.prefetch_write(offset));
        }
    }

    #[inline]
    fn receive_capacity(&self) -> Result<usize, Rejection> {
        match self.endpoints.receive_capacity(self.target) {
            Some(capacity) => Ok(capacity),
            None => self.defer_if_stalled().and(Err(Cause::NoReceive.into())),
        }
    }

    #[inline]
    fn complete_receive(&mut self, len: u32, error: Option<Cause>) {
        self.endpoints.consume_receive(self.target);
        let (vi, immediate) = (self.target, self.header.immediate_data());
        let is_remote_write = self.header.opcode == Opcode::Write as u8;
        self.post_event(
            event::ReceiveComplete { vi, len, immediate, error, is_remote_write },
            Payload::EMPTY,
        );
    }

    #[inline]
    fn place_write(&mut self, attributes: EndpointAttributes) -> Result<(), Rejection> {
        if self.reassembly.has_rejected_write {
            // An earlier chunk of the same put was rejected.
            self.reassembly.is_active = false;
            return Ok(());
        }
        let Ok(location) = self.check_access(attributes, AccessFlags::WRITE) else {
            self.reject_access()?;
            self.reassembly.is_active = false;
            self.reassembly.has_rejected_write = true;
            return Ok(());
        };
        let consumes_receive = self.header.has_flag(Flags::IMMEDIATE);
        if consumes_receive {
            self.receive_capacity()?;
        }
        self.write_payload(location)?;
        self.reassembly.has_bounced_write |= location.bus_address.is_none();
        if consumes_receive && self.header.has_flag(Flags::LAST) {
            self.complete_receive(self.message_len(), None);
        }
        Ok(())
    }

    #[inline]
    fn place_reply(&mut self) -> Result<(), Rejection> {
        let key = self.header.reply_sink_key();
        let Some(space) = self.regions.find_sink_space(key, self.peer) else {
            // The requester has revoked the sink buffer, which is not an error of the flow.
            return self.defer_if_stalled();
        };
        let (len, is_last) = (self.payload.size() as u64, self.header.has_flag(Flags::LAST));
        let has_valid_len = if is_last { len == space.len } else { len <= space.len };
        let is_valid = has_valid_len && self.header.reply_offset() == space.start.offset;
        let error = self.header.reply_error().or((!is_valid).then_some(Cause::Protocol));
        if error.is_none() {
            self.write_payload(space.start)?;
        }
        if error.is_some() || is_last {
            self.regions.revoke(key);
            self.post_event(event::ReadComplete { key, error }, Payload::EMPTY);
        } else {
            self.regions.advance_sink(key, len);
        }
        Ok(())
    }

    /// Copies the payload to a validated `location`, or passes it to the library if the location has no bus address.
    #[inline]
    fn write_payload(&mut self, location: Location) -> Result<(), Rejection> {
        let (Location { key, offset, bus_address }, len) = (location, self.payload.size());
        match bus_address {
            Some(_) if len == 0 => {}
            Some(address) => self.payload.copy_to_ordered(self.map_writable(address, len)?),
            None => {
                self.admit_event(len)?;
                self.post_event(event::WriteData { offset, key }, self.payload);
            }
        }
        Ok(())
    }

    #[inline]
    fn handle_read(&mut self, attributes: EndpointAttributes) -> Result<(), Rejection> {
        let (endpoint, len) = (self.target, self.header.remaining_len());
        match self.check_access(attributes, AccessFlags::READ) {
            Ok(Location { key, offset, bus_address: Some(_) }) => {
                self.queue_reply(Reply::Data { source: RegionSource { key, endpoint, offset }, len })
            }
            Ok(Location { key, offset, bus_address: None }) => {
                let (sink_key, peer, class) =
                    (self.header.requester_sink_key(), self.peer, self.header.class());
                self.forward_request(event::ReadRequest { offset, key, len, sink_key, endpoint, peer, class })
            }
            Err(_) => {
                self.reject_access()?;
                self.queue_reply(Reply::Error(Cause::RemoteProtection))
            }
        }
    }

    #[inline]
    fn handle_confirm(&mut self) -> Result<(), Rejection> {
        let Reassembly { has_rejected_write, has_bounced_write, .. } = *self.reassembly;
        let (target, peer, class) = (self.target, self.peer, self.header.class());
        let notification =
            self.header.write_notification().filter(|_| !has_rejected_write && !target.is_vi());
        if notification.is_some() {
            if self.is_sender_paused() {
                return Err(Rejection::Backpressure);
            }
            self.admit_event(0)?;
        }
        if has_rejected_write {
            self.queue_reply(Reply::Error(Cause::RemoteProtection))?;
        } else if has_bounced_write {
            // The writes are placed only when the library has read their events, so the library replies.
            let sink_key = self.header.requester_sink_key();
            self.forward_request(event::ConfirmRequest { sink_key, peer, class })?;
        } else {
            self.queue_reply(Reply::Empty)?;
        }
        if let Some(WriteNotification { data, len }) = notification {
            let source = self.header.source_endpoint();
            self.post_event(event::RemoteWrite { data, len, target, source, peer, class }, Payload::EMPTY);
        }
        self.reassembly.has_rejected_write = false;
        self.reassembly.has_bounced_write = false;
        Ok(())
    }

    /// Checks the entire remaining range, so that a write that exceeds its region modifies nothing.
    #[inline]
    fn check_access(
        &self,
        attributes: EndpointAttributes,
        access: AccessFlags,
    ) -> Result<Location, AccessError> {
        let (key, position) = (self.header.region_key(), Position::Address(self.header.region_address()));
        self.regions.check_access(key, attributes, access, position, self.remaining_len())
    }

    /// Handles a protection error. It resets the flow of a VI. For a port, the caller reports it in a reply.
    #[inline]
    fn reject_access(&mut self) -> Result<(), Rejection> {
        std::hint::cold_path();
        self.defer_if_stalled()?;
        if self.target.is_vi() {
            return Err(Cause::RemoteProtection.into());
        }
        self.counters.refused += 1;
        Ok(())
    }

    /// Passes a request to the library, which sends the reply.
    #[inline]
    fn forward_request(&mut self, request: impl Entry) -> Result<(), Rejection> {
        if self.pauses.is_peer_paused(self.peer) {
            return Err(Rejection::Backpressure);
        }
        self.admit_event(0)?;
        self.post_event(request, Payload::EMPTY);
        Ok(())
    }

    #[inline]
    fn queue_reply(&mut self, reply: Reply) -> Result<(), Rejection> {
        let (class, sink_key) = (self.header.class(), self.header.requester_sink_key());
        let is_queued = self.send_flows.try_queue_reply(self.now, self.peer, class, sink_key, reply);
        if is_queued { Ok(()) } else { Err(Rejection::Backpressure) }
    }

    /// Returns the length of the message up to the end of this packet.
    #[inline]
    fn message_len(&self) -> u32 {
        self.reassembly.placed_len.wrapping_add(self.payload.size() as u32)
    }

    /// Returns the length of the message from the start of this packet, which is at least the payload length.
    #[inline]
    fn remaining_len(&self) -> usize {
        self.payload.size().max(self.header.remaining_len() as usize)
    }

    #[inline]
    fn is_sender_paused(&self) -> bool {
        self.pauses.is_sender_paused(self.target, self.peer, self.header.source_endpoint())
    }

    #[inline]
    fn is_stalled(&self) -> bool {
        self.send_flows.is_work_stalled(self.host)
    }

    /// Defers a packet whose receive or key is missing while the work ring is stalled, since the request that posts it
    /// may still be in the ring.
    #[inline]
    fn defer_if_stalled(&self) -> Result<(), Rejection> {
        if self.is_stalled() { Err(Rejection::Backpressure) } else { Ok(()) }
    }

    #[inline]
    fn admit_event(&mut self, payload_len: usize) -> Result<(), Rejection> {
        let is_admitted = self.host.admit_event(self.rings, payload_len, self.is_from_frame);
        if is_admitted { Ok(()) } else { Err(Rejection::Backpressure) }
    }

    #[inline(always)]
    fn post_event(&mut self, event: impl Entry, payload: Payload<'_, M::Slice>) {
        self.host.post_event_with_payload(self.rings, event, payload);
    }

    /// An unmapped buffer stops the engine, which the peer sees as [`Cause::PeerGone`].
    #[inline]
    fn map_writable(&mut self, address: BusAddr, len: usize) -> Result<M::Slice, Cause> {
        self.host.check_mapping(self.memory.writable_slice(address, len), address, len).ok_or(Cause::PeerGone)
    }
}
