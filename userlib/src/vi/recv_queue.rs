//! A VI's receive queue: it passes posted receives to the engine, and fills and completes them from events.
//!
//! The event handlers return the cause of a failed receive, which breaks a reliable connection.

use lanai_hal::Span;
use lanai_transport::work::ReceiveSegment;
use lanai_transport::{Cause, MAX_MESSAGE, Payload, event, record};

use super::connection::Connection;
use super::context::ViContext;
use super::descriptor::{Completion, Data, Kind};
use super::notifications::{CompletionQueueIndex, Queue};
use super::work_queue::WorkQueue;
use crate::buffer::extent::{DmaAddressSpace, copy_small};
use crate::buffer::owned::Buffer;
use crate::error::{Error, Result};
use crate::fault::{EventError, EventResult, Fault};
use crate::memory::attributes::{ProtectionTag, Segment};
use crate::memory::registry::MemoryRegistry;

const MAX_MESSAGE_LEN: u32 = MAX_MESSAGE as u32;

pub(super) struct RecvQueue {
    work: WorkQueue,
}

impl RecvQueue {
    pub(super) fn new(completion_queue: Option<CompletionQueueIndex>) -> RecvQueue {
        RecvQueue { work: WorkQueue::new(Queue::Receive, completion_queue) }
    }

    #[inline(always)]
    pub(super) fn work(&self) -> &WorkQueue {
        &self.work
    }

    #[inline(always)]
    pub(super) fn work_mut(&mut self) -> &mut WorkQueue {
        &mut self.work
    }

    /// Posts a receive on a bound connection if `data` is a buffer or one valid segment. Otherwise returns `data`.
    #[inline(always)]
    pub(super) fn try_post_contiguous(
        &mut self,
        connection: &Connection,
        cx: &mut ViContext<'_>,
        data: Data,
        context: u64,
    ) -> std::result::Result<(), Data> {
        let entry = match &data {
            _ if !connection.is_bound() => return Err(data),
            Data::Buffer(buffer) => describe_buffer(buffer, cx.tx.memory.address_space()),
            Data::Segment(segment @ Segment { len: 1..=MAX_MESSAGE_LEN, .. }) => {
                let Some(extent) = cx.tx.memory.resolve_segment(segment, connection.attributes().tag) else {
                    return Err(data);
                };
                self.work.index_region(&mut cx.shared.region_index, connection.index(), segment.handle);
                ReceiveSegment::new(extent.bus_address(), segment.len, 0)
            }
            _ => return Err(data),
        };
        cx.tx.channel.stage_receive(connection.endpoint()).push(entry);
        self.work.push(Completion::new(Kind::Receive, data, 0, context));
        Ok(())
    }

    /// Posts any receive. The engine gets it now if the connection is bound, and otherwise when it is bound.
    pub(super) fn post(&mut self, connection: &Connection, cx: &mut ViContext<'_>, data: Data, context: u64) {
        // An invalid handle could have any table index, to which the region index would grow.
        for segment in data.segments() {
            if cx.tx.memory.contains_key(segment.handle.key()) {
                self.work.index_region(&mut cx.shared.region_index, connection.index(), segment.handle);
            }
        }
        let mut entry = Completion::new(Kind::Receive, data, 0, context);
        if connection.is_bound() {
            stage_entry(connection, cx, &mut entry);
        }
        self.work.push(entry);
    }

    /// Passes all pending receives to the engine, for a connection that has just been bound.
    pub(super) fn stage_pending(&mut self, connection: &Connection, cx: &mut ViContext<'_>) {
        for entry in self.work.iter_pending() {
            // The handle may have become valid only after the post.
            for segment in entry.data.segments() {
                if cx.tx.memory.contains_key(segment.handle.key()) {
                    cx.shared.region_index.add_user(segment.handle, connection.index());
                }
            }
            stage_entry(connection, cx, entry);
        }
    }

    /// Calls `visit` for up to `max_count` of the oldest completions, while they are messages in buffers and have not
    /// failed. Returns their number, or an error if the first completion does not qualify.
    #[inline(always)]
    pub(super) fn visit_messages(
        &self,
        max_count: usize,
        mut visit: impl FnMut(&[u8], Option<u32>),
    ) -> Result<usize> {
        let count = max_count.min(self.work.completed_count());
        let (older, newer) = self.work.as_slices();
        let mut visited_count = 0;
        for entries in [older, newer] {
            for entry in &entries[..entries.len().min(count - visited_count)] {
                match entry {
                    Completion {
                        data: Data::Buffer(buffer), kind: Kind::Receive, result: Ok(()), ..
                    } => visit(buffer, entry.immediate),
                    _ if visited_count == 0 => return Err(build_recycle_error(entry)),
                    _ => return Ok(visited_count),
                }
                visited_count += 1;
            }
        }
        Ok(visited_count)
    }

    /// Posts again the `count` buffers that [`visit_messages`](Self::visit_messages) has visited.
    pub(super) fn repost_buffers(&mut self, connection: &Connection, cx: &mut ViContext<'_>, count: usize) {
        let (address_space, is_bound) = (cx.tx.memory.address_space(), connection.is_bound());
        let mut entries = self.work.requeue_completed(count);
        while entries.len() != 0 {
            let (segments, free_count) = cx.tx.channel.stage_receives(connection.endpoint());
            // Internal iteration loops over the queue's two slices, without a wrap-around check for each entry.
            entries.by_ref().take(free_count).for_each(|entry| {
                entry.immediate = None;
                if let (Data::Buffer(buffer), true) = (&entry.data, is_bound) {
                    segments.push(describe_buffer(buffer, address_space));
                }
            });
        }
    }

    /// Completes one receive for each record in `records`.
    pub(super) fn handle_records(
        &mut self,
        connection: &Connection,
        cx: &mut ViContext<'_>,
        records: Span<'_>,
    ) -> EventResult<Option<Cause>> {
        cx.shared.event_copy.clear();
        records.append_to(&mut cx.shared.event_copy);
        let mut records = &cx.shared.event_copy[..];
        let (memory, tag) = (&cx.tx.memory, connection.attributes().tag);
        let mut entries = self.work.iter_pending();
        let mut count = 0;
        let mut first_fault = None;
        while let Some(record) = record::take_record(&mut records) {
            let entry =
                entries.next().ok_or(EventError::NoPendingReceive { endpoint: connection.endpoint() })?;
            let len = record.payload.len();
            entry.len = len as u32;
            entry.immediate = record.immediate;
            let is_placed = match &mut entry.data {
                Data::Buffer(buffer) if len <= buffer.capacity() => {
                    buffer.set_len(len);
                    copy_small(buffer, record.payload);
                    true
                }
                _ if entry.result.is_err() => false,
                Data::Segment(segment) if len != 0 => {
                    let target = memory.resolve_segment(segment, tag).and_then(|extent| extent.get(0, len));
                    target.map(|target| target.span().write_bytes(0, record.payload)).is_some()
                }
                data => scatter_payload(memory, tag, data.segments(), 0, Payload::Bytes(record.payload)),
            };
            if !is_placed {
                entry.len = 0;
                entry.set_fault(connection.build_fault(Cause::Length), false);
                first_fault = first_fault.or(entry.result.err());
            }
            count += 1;
        }
        self.work.complete(connection, cx, count);
        Ok(first_fault.map(|fault| fault.cause))
    }

    /// Copies `bytes` to `offset` in the oldest pending receive, whose memory is not DMA-mapped.
    #[inline]
    pub(super) fn handle_data(
        &mut self,
        connection: &Connection,
        memory: &MemoryRegistry,
        offset: usize,
        bytes: Span<'_>,
    ) -> EventResult {
        let tag = connection.attributes().tag;
        let entry = self.oldest_pending(connection)?;
        let is_placed = match &mut entry.data {
            _ if entry.result.is_err() => true,
            Data::Buffer(buffer) => {
                let target = Span::from(buffer.capacity_slice_mut()).get(offset, bytes.len());
                target.map(|target| target.copy_from(bytes)).is_some()
            }
            data => scatter_payload(memory, tag, data.segments(), offset, Payload::Shared(bytes)),
        };
        if !is_placed {
            // The region's protection tag has changed since the post.
            entry.set_fault(connection.build_fault(Cause::Protection), false);
        }
        Ok(())
    }

    /// Completes the oldest pending receive with `message`.
    #[inline]
    pub(super) fn handle_message(
        &mut self,
        connection: &Connection,
        cx: &mut ViContext<'_>,
        message: event::ReceiveComplete,
    ) -> EventResult<Option<Cause>> {
        let entry = self.oldest_pending(connection)?;
        if let Some(cause) = message.error {
            entry.set_fault(connection.build_fault(cause), false);
        }
        if entry.result.is_ok() {
            entry.len = message.len;
            entry.immediate = message.immediate;
            if message.is_remote_write {
                entry.kind = Kind::RemoteWrite;
            } else if let Data::Buffer(buffer) = &mut entry.data {
                if message.len as usize > buffer.capacity() {
                    return Err(EventError::ReceiveTooLong { len: message.len, capacity: buffer.capacity() });
                }
                buffer.set_len(message.len as usize);
            }
        }
        let cause = entry.result.err().map(|fault| fault.cause);
        self.work.complete(connection, cx, 1);
        Ok(cause)
    }

    #[inline]
    fn oldest_pending(&mut self, connection: &Connection) -> EventResult<&mut Completion> {
        self.work.pending_mut(0).ok_or(EventError::NoPendingReceive { endpoint: connection.endpoint() })
    }

    /// Fails all pending receives with `fault`.
    pub(super) fn flush(&mut self, connection: &Connection, cx: &mut ViContext<'_>, fault: Fault) {
        for entry in self.work.iter_pending() {
            entry.set_fault(fault, true);
        }
        self.work.complete(connection, cx, self.work.pending_count());
    }
}

#[cold]
fn build_recycle_error(entry: &Completion) -> Error {
    match entry.result {
        Err(fault) => fault.into(),
        Ok(()) => {
            Error::invalid("the oldest receive", "not a message in a buffer", "a call of `poll` to take it")
        }
    }
}

#[inline]
fn describe_buffer(buffer: &Buffer, address_space: DmaAddressSpace) -> ReceiveSegment {
    // SAFETY: the receive queue owns the buffer until the engine has completed the receive or unbound the VI.
    #[allow(unsafe_code)]
    let extent = unsafe { buffer.extent(address_space) };
    let len = extent.len().min(MAX_MESSAGE) as u32;
    ReceiveSegment::new(extent.bus_address(), len, 0)
}

/// Stages the segments of the receive `entry` for the engine. If its segments are invalid, sets its fault.
fn stage_entry(connection: &Connection, cx: &mut ViContext<'_>, entry: &mut Completion) {
    let (memory, tag) = (&cx.tx.memory, connection.attributes().tag);
    let staged = cx.tx.channel.stage_receive(connection.endpoint());
    if let Data::Buffer(buffer) = &entry.data {
        return staged.push(describe_buffer(buffer, memory.address_space()));
    }
    let describe_unmapped = |len| ReceiveSegment::new(None, len, 0);
    let total_len = match memory.validate_segments(entry.data.segments(), tag) {
        Ok(len @ ..=MAX_MESSAGE) => len as u32,
        invalid => {
            // The VI Architecture reports the fault when a message arrives for the descriptor.
            entry.set_fault(connection.build_fault(invalid.err().unwrap_or(Cause::Length)), false);
            return staged.push(describe_unmapped(MAX_MESSAGE_LEN));
        }
    };
    let first_position = staged.len();
    let mut remaining_len = total_len;
    let extents = entry.data.segments().iter().filter_map(|segment| memory.resolve_segment(segment, tag));
    for extent in extents.filter(|extent| extent.len() != 0) {
        let len = extent.len() as u32;
        remaining_len -= len;
        staged.push(ReceiveSegment::new(extent.bus_address(), len, remaining_len));
    }
    if total_len == 0 || staged[first_position..].iter().any(|segment| segment.bus_address().is_none()) {
        staged.truncate(first_position);
        staged.push(describe_unmapped(total_len));
    }
}

/// Copies `payload` to `offset` in `segments`. Returns false if it does not fit or a segment is invalid.
fn scatter_payload(
    memory: &MemoryRegistry,
    tag: ProtectionTag,
    segments: &[Segment],
    mut offset: usize,
    payload: Payload<'_, Span<'_>>,
) -> bool {
    if offset + payload.size() > segments.iter().map(|segment| segment.len as usize).sum() {
        return false;
    }
    let mut copied_len = 0;
    for segment in segments {
        let len = (segment.len as usize).saturating_sub(offset).min(payload.size() - copied_len);
        if len != 0 {
            let Some(extent) = memory.resolve_segment(segment, tag) else { return false };
            payload.subslice(copied_len, len).copy_to(extent.span().at(offset, len));
        }
        offset = offset.saturating_sub(segment.len as usize);
        copied_len += len;
    }
    true
}
