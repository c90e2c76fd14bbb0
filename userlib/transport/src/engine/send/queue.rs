//! The unacknowledged operations of one flow, and their mapping to sequence numbers.
//!
//! An operation consumes one sequence number per payload byte and one more at its end. A retransmission can therefore
//! use different packet boundaries, and an empty operation can be acknowledged.

use std::collections::VecDeque;

use super::operation::{Operation, Source};
use crate::memory::SharedSlice;
use crate::queue::coalesce::CoalesceKey;
use crate::wire::header::sequence_precedes;
use crate::wire::operation::OperationHeader;

/// The part of an operation that one packet carries.
pub(super) struct Fragment {
    pub(super) header: OperationHeader,
    /// Index of the operation in its queue.
    pub(super) operation_index: usize,
    /// Offset of the fragment in the operation's payload.
    pub(super) offset: u32,
    pub(super) len: u32,
    pub(super) sequence_len: u32,
}

/// The sequence numbers are ordered: `first_sequence <= acked_sequence <= next_sequence <= max_sequence`.
pub(super) struct SendQueue {
    operations: VecDeque<Operation>,
    /// The key of the last operation, if it is a batch of which nothing has been sent.
    coalesce_key: Option<CoalesceKey>,
    /// Start of the oldest operation.
    first_sequence: u32,
    /// The first unacknowledged sequence number.
    acked_sequence: u32,
    /// The next sequence number to send, which is at `next_offset` in the operation `next_index`.
    next_sequence: u32,
    next_index: usize,
    next_offset: u32,
    /// The first sequence number that has never been sent.
    max_sequence: u32,
}

impl SendQueue {
    pub(super) fn new(initial_sequence: u32) -> SendQueue {
        SendQueue {
            operations: VecDeque::with_capacity(1),
            coalesce_key: None,
            first_sequence: initial_sequence,
            acked_sequence: initial_sequence,
            next_sequence: initial_sequence,
            next_index: 0,
            next_offset: 0,
            max_sequence: initial_sequence,
        }
    }

    /// Returns the unacknowledged operations, oldest first.
    #[inline]
    pub(super) fn operations(&self) -> &VecDeque<Operation> {
        &self.operations
    }

    #[inline]
    pub(super) fn acked_sequence(&self) -> u32 {
        self.acked_sequence
    }

    #[inline]
    pub(super) fn next_sequence(&self) -> u32 {
        self.next_sequence
    }

    /// Returns the number of unacknowledged sequence numbers before the send position.
    #[inline]
    pub(super) fn in_flight_len(&self) -> u32 {
        self.next_sequence.wrapping_sub(self.acked_sequence)
    }

    #[inline]
    pub(super) fn has_data_to_send(&self) -> bool {
        self.next_index < self.operations.len()
    }

    /// Returns whether data has been sent at least once and is not acknowledged.
    #[inline]
    pub(super) fn is_awaiting_ack(&self) -> bool {
        self.acked_sequence != self.max_sequence
    }

    #[inline]
    pub(super) fn is_retransmitting(&self) -> bool {
        self.next_sequence != self.max_sequence
    }

    /// Returns whether an acknowledgement of `sequence` is neither outdated nor for data that was never sent.
    #[inline]
    pub(super) fn is_valid_ack(&self, sequence: u32) -> bool {
        sequence.wrapping_sub(self.acked_sequence) <= self.max_sequence.wrapping_sub(self.acked_sequence)
    }

    /// Appends `operation`. With a `coalesce_key`, later batches may be appended to it until it is first sent.
    #[inline(always)]
    pub(super) fn push(&mut self, operation: Operation, coalesce_key: Option<CoalesceKey>) {
        self.operations.push_back(operation);
        self.coalesce_key = coalesce_key;
    }

    /// Appends `batch` to the last operation if `key` permits it, and returns whether it did.
    #[inline]
    pub(super) fn try_coalesce(
        &mut self,
        key: CoalesceKey,
        batch: impl SharedSlice,
        is_reliable: bool,
    ) -> bool {
        let Some(last_key) = self.coalesce_key else { return false };
        let Some(last) = self.operations.back_mut() else { return false };
        let Source::Inline(bytes) = &mut last.source else { return false };
        let total_len = bytes.len() + batch.size();
        if batch.size() == 0 || !last_key.can_coalesce(key, total_len, is_reliable) {
            return false;
        }
        batch.append_to(bytes);
        last.len = total_len as u32;
        last.header = OperationHeader::message(key.opcode(), last.len);
        last.coalesced_count += 1;
        true
    }

    /// Returns the next fragment, of at most `max_len` bytes, and advances the send position. The caller must have
    /// checked [`has_data_to_send`](Self::has_data_to_send).
    #[inline]
    pub(super) fn take_fragment(&mut self, max_len: u32) -> Fragment {
        let (operation_index, offset) = (self.next_index, self.next_offset);
        let operation = &self.operations[operation_index];
        let len = max_len.min(operation.len - offset);
        let ends_operation = offset + len == operation.len;
        let mut header = operation.header;
        if offset != 0 {
            header = header.advance(offset);
        }
        if ends_operation {
            (self.next_index, self.next_offset) = (operation_index + 1, 0);
        } else {
            header = header.with_more_fragments();
            self.next_offset += len;
        }
        if operation_index + 1 == self.operations.len() {
            self.coalesce_key = None;
        }
        let sequence_len = len + u32::from(ends_operation);
        self.next_sequence = self.next_sequence.wrapping_add(sequence_len);
        if sequence_precedes(self.max_sequence, self.next_sequence) {
            self.max_sequence = self.next_sequence;
        }
        Fragment { header, operation_index, offset, len, sequence_len }
    }

    /// Marks all data before `sequence` as delivered, and passes each completed operation to `complete`. `sequence`
    /// must satisfy [`is_valid_ack`](Self::is_valid_ack).
    #[inline]
    pub(super) fn acknowledge(&mut self, sequence: u32, mut complete: impl FnMut(Operation)) {
        self.acked_sequence = sequence;
        while let Some(operation) =
            self.operations.pop_front_if(|oldest| sequence.wrapping_sub(self.first_sequence) > oldest.len)
        {
            self.first_sequence = self.first_sequence.wrapping_add(operation.len + 1);
            self.next_index = self.next_index.saturating_sub(1);
            complete(operation);
        }
        if sequence_precedes(self.next_sequence, sequence) {
            self.rewind();
        }
    }

    /// Moves the send position to the first unacknowledged sequence number.
    #[inline]
    pub(super) fn rewind(&mut self) {
        self.next_sequence = self.acked_sequence;
        self.next_index = 0;
        self.next_offset = self.acked_sequence.wrapping_sub(self.first_sequence);
    }

    /// Removes all operations. The queue must not be used for further operations.
    pub(super) fn take_operations(&mut self) -> VecDeque<Operation> {
        std::mem::take(&mut self.operations)
    }

    /// Frees the capacity that an earlier burst allocated. An empty queue keeps no allocation: a remainder would leave
    /// a free block that is just too small for the next flow's queue, so each flow would grow the heap.
    pub(super) fn shrink(&mut self) {
        self.operations.shrink_to_fit();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const INITIAL_SEQUENCE: u32 = u32::MAX - 50;

    fn build_queue(lens: &[u32]) -> SendQueue {
        let mut queue = SendQueue::new(INITIAL_SEQUENCE);
        for &len in lens {
            queue.push(Operation::new(OperationHeader::send(len, None), len, Source::Empty), None);
        }
        queue
    }

    /// Returns the operation index, the offset and the length of each remaining fragment.
    fn take_fragments(queue: &mut SendQueue, max_len: u32) -> Vec<(usize, u32, u32)> {
        let fragments = std::iter::from_fn(|| queue.has_data_to_send().then(|| queue.take_fragment(max_len)));
        fragments.map(|fragment| (fragment.operation_index, fragment.offset, fragment.len)).collect()
    }

    #[test]
    fn rewind_resumes_at_acked_byte_with_new_packet_size() {
        let mut queue = build_queue(&[100, 0]);
        assert_eq!(take_fragments(&mut queue, 60), [(0, 0, 60), (0, 60, 40), (1, 0, 0)]);
        queue.acknowledge(INITIAL_SEQUENCE.wrapping_add(60), |_| panic!("no operation is complete"));
        queue.rewind();
        assert!(queue.is_retransmitting());
        assert_eq!(take_fragments(&mut queue, 25), [(0, 60, 25), (0, 85, 15), (1, 0, 0)]);
    }

    #[test]
    fn shrink_frees_allocation_of_drained_queue() {
        let mut queue = build_queue(&[0; 100]);
        take_fragments(&mut queue, 1000);
        queue.acknowledge(queue.next_sequence(), |_| {});
        queue.shrink();
        assert_eq!(queue.operations().capacity(), 0);
    }

    #[test]
    fn operation_completes_only_when_its_end_is_acknowledged() {
        let mut queue = build_queue(&[100, 0]);
        take_fragments(&mut queue, 1000);
        let mut completed_lens = Vec::new();
        for (acked_len, expected) in [(100, &[][..]), (101, &[100]), (102, &[100, 0])] {
            queue.acknowledge(INITIAL_SEQUENCE.wrapping_add(acked_len), |operation| {
                completed_lens.push(operation.len)
            });
            assert_eq!(completed_lens, expected);
        }
        assert!(!queue.is_awaiting_ack());
        assert!([101, 103].iter().all(|len| !queue.is_valid_ack(INITIAL_SEQUENCE.wrapping_add(*len))));
    }
}
