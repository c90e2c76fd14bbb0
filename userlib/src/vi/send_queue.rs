//! A VI's send queue: it validates descriptors, submits them to the VI's flow, and completes them in order.
//!
//! A method that can find a fault that breaks the connection returns the cause, and its caller breaks the connection.

use std::collections::VecDeque;

use lanai_hal::Span;
use lanai_transport::record::{self, MAX_RECORD_PAYLOAD};
use lanai_transport::{Cause, FlowId, MemoryKey, Opcode, OperationHeader};

use super::attributes::{Reliability, State};
use super::connection::Connection;
use super::context::ViContext;
use super::descriptor::{Completion, Data, Descriptor, Kind, Operation};
use super::notifications::{CompletionQueueIndex, Queue};
use super::work_queue::WorkQueue;
use crate::buffer::extent::{Extent, copy_small};
use crate::context::TxContext;
use crate::fault::Fault;
use crate::flow::operation::{CompletionAction, Tracking, Transfer};
use crate::memory::attributes::{ProtectionTag, RemoteAddr};
use crate::memory::registry::{MemoryRegistry, SinkOwner};
use crate::queue::release_queue;

/// A sink buffer that waits for the response to a descriptor.
struct PendingSink {
    sequence: u64,
    key: MemoryKey,
}

pub(super) struct SendQueue {
    /// The descriptors that have been submitted or have failed.
    work: WorkQueue,
    /// The descriptors that wait behind a fence or an invalid descriptor.
    blocked: VecDeque<Descriptor>,
    /// Sequence number of the oldest descriptor that the flow has not acknowledged.
    unacked_sequence: u64,
    /// In posting order.
    sinks: VecDeque<PendingSink>,
}

impl SendQueue {
    pub(super) fn new(completion_queue: Option<CompletionQueueIndex>) -> SendQueue {
        let work = WorkQueue::new(Queue::Send, completion_queue);
        SendQueue { work, blocked: VecDeque::new(), unacked_sequence: 0, sinks: VecDeque::new() }
    }

    #[inline(always)]
    pub(super) fn work_mut(&mut self) -> &mut WorkQueue {
        &mut self.work
    }

    /// Returns the number of descriptors whose completions have not been taken.
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.work.len() + self.blocked.len()
    }

    pub(super) fn has_blocked_descriptors(&self) -> bool {
        !self.blocked.is_empty()
    }

    /// Returns whether the engine has released the memory of the connection's last teardown.
    pub(super) fn is_released(&self, connection: &Connection) -> bool {
        !connection.has_pending_releases() && (connection.is_bound() || self.sinks.is_empty())
    }

    /// Returns the connection's flow if a new descriptor can be submitted to it immediately.
    #[inline(always)]
    pub(super) fn fast_path_flow(&self, connection: &Connection) -> Option<FlowId> {
        connection.flow().filter(|_| self.blocked.is_empty())
    }

    /// Submits `descriptor`, or queues it behind a fence. Returns the cause if the connection must break.
    #[inline(always)]
    #[must_use]
    pub(super) fn post(
        &mut self,
        connection: &Connection,
        cx: &mut ViContext<'_>,
        descriptor: Descriptor,
    ) -> Option<Cause> {
        if let Descriptor { operation: Operation::Send, fence: false, immediate, .. } = descriptor
            && let Some(flow) = self.fast_path_flow(connection)
            && let Some(extent) =
                resolve_contiguous(&cx.tx.memory, &descriptor.data, connection.attributes().tag)
            && extent.len() <= connection.max_record_len()
        {
            if let Data::Segment(segment) = descriptor.data {
                self.work.index_region(&mut cx.shared.region_index, connection.index(), segment.handle);
            }
            let payload = append_record(cx.tx, flow, extent.len(), immediate, Tracking::Counted);
            extent.span().read_bytes(0, payload);
            self.work.push(descriptor.into_completion(extent.len()));
            None
        } else {
            std::hint::cold_path();
            self.post_slow_path(connection, cx, descriptor)
        }
    }

    #[inline(never)]
    fn post_slow_path(
        &mut self,
        connection: &Connection,
        cx: &mut ViContext<'_>,
        descriptor: Descriptor,
    ) -> Option<Cause> {
        match (self.fast_path_flow(connection), validate_descriptor(connection, &cx.tx.memory, &descriptor)) {
            (Some(flow), Ok(len)) if !descriptor.fence => {
                self.submit(connection, cx, flow, descriptor, len);
                None
            }
            _ => {
                cx.tx.memory.reserve_sinks(descriptor.max_sink_count());
                self.blocked.push_back(descriptor);
                self.submit_blocked(connection, cx)
            }
        }
    }

    /// Sends a copy of `bytes`, at most [`Connection::max_record_len`], with a completion that holds no memory.
    #[inline(always)]
    pub(super) fn post_copy(
        &mut self,
        tx: &mut TxContext,
        flow: FlowId,
        bytes: &[u8],
        immediate: Option<u32>,
        context: u64,
    ) {
        copy_small(append_record(tx, flow, bytes.len(), immediate, Tracking::Counted), bytes);
        self.work.push(Completion::new(Kind::Send, Data::None, bytes.len() as u32, context));
    }

    /// Submits a validated descriptor of `len` bytes.
    #[inline]
    fn submit(
        &mut self,
        connection: &Connection,
        cx: &mut ViContext<'_>,
        flow: FlowId,
        descriptor: Descriptor,
        len: usize,
    ) {
        for segment in descriptor.data.segments() {
            self.work.index_region(&mut cx.shared.region_index, connection.index(), segment.handle);
        }
        if descriptor.operation == Operation::Send && len <= MAX_RECORD_PAYLOAD {
            let mut gathered = [0; MAX_RECORD_PAYLOAD];
            let mut offset = 0;
            for index in 0..descriptor.data.extent_count() {
                let extent =
                    resolve_extent(&cx.tx.memory, &descriptor.data, connection.attributes().tag, index);
                Span::from(&mut gathered[offset..]).copy_from(extent.span());
                offset += extent.len();
            }
            let payload = append_record(cx.tx, flow, len, descriptor.immediate, Tracking::Counted);
            copy_small(payload, &gathered[..len]);
        } else {
            self.submit_transfers(connection, cx.tx, flow, &descriptor, len);
        }
        self.work.push(descriptor.into_completion(len));
    }

    /// Submits one transfer for each extent of `descriptor`.
    fn submit_transfers(
        &mut self,
        connection: &Connection,
        tx: &mut TxContext,
        flow: FlowId,
        descriptor: &Descriptor,
        len: usize,
    ) {
        let (len, immediate) = (len as u32, descriptor.immediate);
        let extent_count = descriptor.data.extent_count();
        let mut offset = 0;
        for index in 0..extent_count {
            let extent = resolve_extent(&tx.memory, &descriptor.data, connection.attributes().tag, index);
            let is_last = index + 1 == extent_count;
            let to_fragment = |message: OperationHeader| {
                let rest = if index == 0 { message } else { message.advance(offset as u32) };
                Transfer::new(if is_last { rest } else { rest.with_more_fragments() }, extent)
            };
            let mut transfer = match descriptor.operation {
                Operation::Send => to_fragment(OperationHeader::send(len, immediate)),
                Operation::Write(RemoteAddr { address, handle }) => {
                    to_fragment(OperationHeader::write(handle.key(), address, len, immediate))
                }
                Operation::Read(source) => {
                    let RemoteAddr { address, handle } = source.offset(offset);
                    let sink_key = self.register_sink(connection, tx, extent);
                    let header = OperationHeader::read(handle.key(), address, extent.len() as u32, sink_key);
                    Transfer::without_payload(header)
                }
            };
            if is_last {
                transfer.action = CompletionAction::Count(1);
            }
            tx.submit(flow, transfer);
            offset += extent.len();
        }
        if matches!(descriptor.operation, Operation::Write(_))
            && connection.attributes().reliability == Reliability::Reception
        {
            let sink_key = self.register_sink(connection, tx, Extent::EMPTY);
            tx.submit(flow, Transfer::without_payload(OperationHeader::confirm(sink_key, None)));
        }
    }

    /// Registers `extent` as a sink buffer of the descriptor that is being submitted.
    fn register_sink(&mut self, connection: &Connection, tx: &mut TxContext, extent: Extent) -> MemoryKey {
        let sequence = self.work.next_sequence();
        let owner = SinkOwner::Descriptor { vi: connection.endpoint(), sequence };
        let key = tx.memory.register_sink(&mut tx.channel, extent, connection.peer(), owner);
        self.sinks.push_back(PendingSink { sequence, key });
        key
    }

    /// Submits the blocked descriptors that no longer have to wait. Returns the cause if the connection must break.
    #[cold]
    fn submit_blocked(&mut self, connection: &Connection, cx: &mut ViContext<'_>) -> Option<Cause> {
        let Some(flow) = connection.flow() else {
            if self.is_released(connection) {
                let fault = match connection.state() {
                    State::Error(fault) => fault,
                    _ => connection.build_fault(Cause::Disconnected),
                };
                self.flush(connection, cx, fault, false);
            }
            return None;
        };
        loop {
            let next = self.blocked.front()?;
            let validation = validate_descriptor(connection, &cx.tx.memory, next);
            let is_fenced = next.fence && !self.sinks.is_empty();
            // An invalid descriptor waits too, so that breaking the connection does not flush earlier descriptors.
            if is_fenced || (validation.is_err() && self.work.pending_count() != 0) {
                return None;
            }
            let descriptor = self.blocked.pop_front()?;
            cx.tx.memory.release_sink_reservation(descriptor.max_sink_count());
            match validation {
                Ok(len) => self.submit(connection, cx, flow, descriptor, len),
                Err(cause) => {
                    let mut completion = descriptor.into_completion(0);
                    completion.set_fault(connection.build_fault(cause), false);
                    self.work.push(completion);
                    self.unacked_sequence += 1;
                    self.work.complete(connection, cx, 1);
                    if connection.is_reliable() {
                        return Some(cause);
                    }
                }
            }
        }
    }

    /// Records that the flow has acknowledged `count` more descriptors.
    #[inline]
    pub(super) fn acknowledge(&mut self, count: u32) {
        self.unacked_sequence += u64::from(count);
    }

    /// Removes the sink `key` of descriptor `sequence`. The descriptor fails if there is a `cause`.
    pub(super) fn release_sink(
        &mut self,
        connection: &Connection,
        sequence: u64,
        key: MemoryKey,
        cause: Option<Cause>,
    ) {
        if let Some(position) =
            self.sinks.iter().position(|sink| sink.sequence == sequence && sink.key == key)
        {
            self.sinks.remove(position);
        }
        let Some(cause) = cause else { return };
        let is_flushed =
            cause == Cause::Disconnected || (!connection.is_bound() && sequence > self.unacked_sequence);
        let position = sequence.checked_sub(self.work.first_pending_sequence());
        if let Some(entry) = position.and_then(|position| self.work.pending_mut(position as usize)) {
            entry.set_fault(connection.build_fault(cause), is_flushed);
        }
    }

    /// Completes the descriptors that are acknowledged and have no pending sink, and submits those that they blocked.
    /// Returns the cause if the connection must break.
    #[inline]
    #[must_use]
    pub(super) fn complete_finished(
        &mut self,
        connection: &Connection,
        cx: &mut ViContext<'_>,
    ) -> Option<Cause> {
        let end_sequence = match self.sinks.front() {
            Some(sink) => sink.sequence.min(self.unacked_sequence),
            None => self.unacked_sequence,
        };
        let count = (end_sequence - self.work.first_pending_sequence()) as usize;
        self.work.complete(connection, cx, count);
        if self.blocked.is_empty() || connection.flow().is_none() {
            return None;
        }
        self.submit_blocked(connection, cx)
    }

    /// Asks the engine to release all sink buffers. Their descriptors then fail with `cause`.
    pub(super) fn revoke_sinks(&self, tx: &mut TxContext, cause: Cause) {
        for sink in &self.sinks {
            tx.memory.revoke_key(&mut tx.channel, sink.key, cause);
        }
    }

    /// Fails all unacknowledged descriptors with `fault`. If `is_teardown`, the oldest submitted one may have caused
    /// the fault, so it is not marked as flushed.
    pub(super) fn flush(
        &mut self,
        connection: &Connection,
        cx: &mut ViContext<'_>,
        fault: Fault,
        is_teardown: bool,
    ) {
        let acked_count = (self.unacked_sequence - self.work.first_pending_sequence()) as usize;
        if is_teardown
            && fault.cause != Cause::Disconnected
            && let Some(oldest_unacked) = self.work.pending_mut(acked_count)
        {
            oldest_unacked.set_fault(fault, false);
        }
        for descriptor in self.blocked.drain(..) {
            cx.tx.memory.release_sink_reservation(descriptor.max_sink_count());
            self.work.push(descriptor.into_completion(0));
        }
        for entry in self.work.iter_pending().skip(acked_count) {
            entry.set_fault(fault, true);
        }
        self.unacked_sequence = self.work.next_sequence();
        self.work.complete(connection, cx, self.work.pending_count());
    }

    pub(super) fn release_idle_memory(&mut self) {
        self.work.release_idle_memory();
        release_queue(&mut self.blocked);
        release_queue(&mut self.sinks);
    }
}

/// Appends a record with a payload of `len` bytes to `flow`, and returns the payload for the caller to fill.
#[inline(always)]
pub(super) fn append_record(
    tx: &mut TxContext,
    flow: FlowId,
    len: usize,
    immediate: Option<u32>,
    tracking: Tracking,
) -> &mut [u8] {
    let record_bytes = tx.append_record(flow, Opcode::PackedSend, record::HEADER_LEN + len, tracking);
    write_record_header(record_bytes, immediate)
}

/// Writes the header of a record that fills `record_bytes`, and returns the payload for the caller to fill.
#[inline(always)]
pub(super) fn write_record_header(record_bytes: &mut [u8], immediate: Option<u32>) -> &mut [u8] {
    let (header, payload) = record_bytes.split_at_mut(record::HEADER_LEN);
    header.copy_from_slice(&record::encode_header(payload.len(), immediate));
    payload
}

/// Returns the length of a valid `descriptor`, or the status with which it fails.
#[inline]
fn validate_descriptor(
    connection: &Connection,
    memory: &MemoryRegistry,
    descriptor: &Descriptor,
) -> Result<usize, Cause> {
    let is_read = matches!(descriptor.operation, Operation::Read(_));
    if is_read && (!connection.is_reliable() || descriptor.immediate.is_some()) {
        return Err(Cause::Format);
    }
    let len = match &descriptor.data {
        Data::Buffer(buffer) => buffer.len(),
        data => memory.validate_segments(data.segments(), connection.attributes().tag)?,
    };
    if len <= connection.attributes().max_message_len { Ok(len) } else { Err(Cause::Length) }
}

/// Returns the memory of `data` if it is a buffer, or one segment that a VI with `tag` may access.
#[inline(always)]
fn resolve_contiguous(memory: &MemoryRegistry, data: &Data, tag: ProtectionTag) -> Option<Extent> {
    match data {
        // SAFETY: the send queue owns the descriptor until its flow and its sinks have released it.
        #[allow(unsafe_code)]
        Data::Buffer(buffer) => unsafe { buffer.extent(memory.address_space()) }.get(0, buffer.len()),
        Data::Segment(segment) => memory.resolve_segment(segment, tag),
        Data::None | Data::Segments(_) => None,
    }
}

/// Returns extent number `index` of validated `data`.
#[inline]
fn resolve_extent(memory: &MemoryRegistry, data: &Data, tag: ProtectionTag, index: usize) -> Extent {
    let resolve_segment = || memory.resolve_segment(data.segments().get(index)?, tag);
    resolve_contiguous(memory, data, tag).or_else(resolve_segment).unwrap_or(Extent::EMPTY)
}
