//! A ring producer with an overflow queue, which both the library and the engine use.

use std::collections::VecDeque;

use zerocopy::IntoBytes;

use super::entry::Entry;
use super::ring::{Producer, StaticLayout};
use crate::memory::{Payload, SharedSlice};

/// Upper bound of the memory that an entry occupies in addition to its payload.
const ENTRY_OVERHEAD_BYTES: usize = 128;

/// A [`Producer`] that queues entries in private memory while its ring is full, and preserves their order. The caller
/// must bound the queue.
#[derive(Default)]
pub struct OverflowProducer<R> {
    producer: Producer<R>,
    /// The type code and the bytes of each queued entry.
    overflow: VecDeque<(u8, Vec<u8>)>,
    overflow_bytes: usize,
    /// Number of entries that have ever moved from `overflow` to the ring.
    flushed_count: u64,
}

/// Identifies the entries that were posted before a call of [`OverflowProducer::mark`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct OverflowMark(u64);

impl<R: StaticLayout> OverflowProducer<R> {
    /// Returns the ring position of the next entry.
    #[inline]
    pub fn position(&self) -> u32 {
        self.producer.position()
    }

    /// Writes `entry` and `payload` to the ring, or queues a copy if the ring is full or earlier entries are queued.
    #[inline(always)]
    pub fn post<S: SharedSlice, E: Entry>(&mut self, rings: S, entry: E, payload: Payload<'_, S>) {
        if !self.overflow.is_empty() || !self.producer.push(rings, &entry, payload) {
            self.push_overflow(E::KIND, entry.encode().as_bytes(), payload);
        }
    }

    #[cold]
    fn push_overflow(&mut self, kind: u8, fixed_part: &[u8], payload: Payload<'_, impl SharedSlice>) {
        let mut bytes = fixed_part.to_vec();
        payload.append_to(&mut bytes);
        self.overflow_bytes += ENTRY_OVERHEAD_BYTES + bytes.len();
        self.overflow.push_back((kind, bytes));
    }

    /// Moves queued entries to the ring until it is full, and returns whether any entry was moved.
    #[inline]
    pub fn flush(&mut self, rings: impl SharedSlice) -> bool {
        !self.overflow.is_empty() && self.flush_overflow(rings)
    }

    #[cold]
    fn flush_overflow(&mut self, rings: impl SharedSlice) -> bool {
        let initial_count = self.flushed_count;
        while let Some((_, bytes)) = self
            .overflow
            .pop_front_if(|(kind, bytes)| self.producer.push_bytes(rings, *kind, bytes, Payload::EMPTY))
        {
            self.overflow_bytes -= ENTRY_OVERHEAD_BYTES + bytes.len();
            self.flushed_count += 1;
        }
        self.flushed_count != initial_count
    }

    /// Returns whether all posted entries have been written to the ring.
    #[inline]
    pub fn is_flushed(&self) -> bool {
        self.overflow.is_empty()
    }

    /// Returns a mark for [`is_flushed_to`](Self::is_flushed_to) that covers all entries posted so far.
    pub fn mark(&self) -> OverflowMark {
        OverflowMark(self.flushed_count + self.overflow.len() as u64)
    }

    /// Returns whether all entries posted before `mark` have been written to the ring.
    pub fn is_flushed_to(&self, mark: OverflowMark) -> bool {
        self.flushed_count >= mark.0
    }

    /// Returns whether an entry with `payload_len` bytes of payload would be written directly to the ring.
    #[inline]
    pub(crate) fn has_ring_capacity(&mut self, rings: impl SharedSlice, payload_len: usize) -> bool {
        self.overflow.is_empty() && self.producer.has_capacity(rings, ENTRY_OVERHEAD_BYTES + payload_len)
    }

    /// Returns the memory that the queued entries occupy.
    #[inline]
    pub(crate) fn overflow_bytes(&self) -> usize {
        self.overflow_bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::queue::ring::{Consumer, RingLayout};
    use crate::queue::work;
    use crate::test_memory::allocate_memory;

    #[derive(Default)]
    struct SmallRing;

    impl StaticLayout for SmallRing {
        const LAYOUT: RingLayout = RingLayout::new(0, 8, 128);
    }

    #[test]
    fn entries_keep_their_order_when_ring_overflows() {
        let layout = SmallRing::LAYOUT;
        let memory = allocate_memory(layout.end());
        let (mut producer, mut consumer) =
            (OverflowProducer::<SmallRing>::default(), Consumer::<SmallRing>::default());
        for serial in 0..20 {
            producer.post(&memory[..], work::Sync { serial }, Payload::EMPTY);
        }
        let mark = producer.mark();
        assert!(!producer.flush(&memory[..]) && !producer.is_flushed_to(mark));

        // Each iteration frees one ring slot and posts one more entry, so the overflow queue never empties.
        for expected in 0..30 {
            let (entry, _) = consumer.pop(&memory[..]).unwrap().parse::<work::Sync>().unwrap();
            assert_eq!(entry.serial, expected);
            consumer.release_entries(&memory[..]);
            producer.post(&memory[..], work::Sync { serial: 20 + expected }, Payload::EMPTY);
            assert!(producer.flush(&memory[..]));
        }
        assert!(producer.is_flushed_to(mark) && !producer.is_flushed());
    }
}
