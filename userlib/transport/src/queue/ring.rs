//! The single-producer, single-consumer rings between the library and the engine.
//!
//! Positions count cache lines, and wrap at 2^32. An entry starts on a cache line with a *stamp*, a function of its
//! position, which the producer writes last. The consumer polls the stamp, so a small entry costs one cache line
//! transfer between cores. An entry is always contiguous: one that starts near the end of the ring extends into a
//! slack area after it.

use zerocopy::IntoBytes;

use std::marker::PhantomData;

use super::entry::{Entry, RawEntry};
use crate::limits::{MAX_CHUNK, MAX_INLINE};
use crate::memory::{CACHE_LINE_BYTES, Payload, SharedSlice};

/// Offset in an entry of the word that has the type code in its high byte and the length in its low 24 bits.
const TYPE_WORD_OFFSET: usize = 4;
const KIND_SHIFT: u32 = 24;
/// Length of the stamp and the type word.
const PREFIX_LEN: usize = 8;
/// Size of the block that holds the consumer's position. It is two cache lines, since processors prefetch lines in
/// pairs.
const POSITION_BLOCK_BYTES: usize = 2 * CACHE_LINE_BYTES;
/// Number of lines that the consumer prefetches after its position. The producer does not prefetch them.
const CONSUMER_PREFETCH_LINES: u32 = 2;
/// Minimum number of further lines that the producer prefetches for writing.
const MIN_PRODUCER_PREFETCH_LINES: u32 = 6;
/// Maximum number of further lines that the producer prefetches for writing.
const MAX_PRODUCER_PREFETCH_LINES: u32 = 96;

/// The work ring, from the library to the engine.
pub const WORK: RingLayout = RingLayout::new(0, 2048, MAX_INLINE + 2 * CACHE_LINE_BYTES);
/// The event ring, from the engine to the library.
pub const EVENTS: RingLayout = RingLayout::new(WORK.end(), 8192, MAX_CHUNK + 2 * CACHE_LINE_BYTES);
/// Size of the memory that holds both rings.
pub const SHARED_BYTES: usize = EVENTS.end().next_multiple_of(4096);

/// A ring whose layout is a constant, so that its offsets and masks compile to immediate operands.
pub trait StaticLayout {
    /// The ring's location and size.
    const LAYOUT: RingLayout;
}

/// The ring with the layout [`WORK`].
#[derive(Clone, Copy, Default)]
pub struct WorkRing;

impl StaticLayout for WorkRing {
    const LAYOUT: RingLayout = WORK;
}

/// The ring with the layout [`EVENTS`].
#[derive(Clone, Copy, Default)]
pub struct EventRing;

impl StaticLayout for EventRing {
    const LAYOUT: RingLayout = EVENTS;
}

/// The location and the size of a ring in the shared memory.
#[derive(Clone, Copy)]
pub struct RingLayout {
    /// Offset of the consumer's position, which precedes the entries.
    start: usize,
    line_count: u32,
    max_entry_len: usize,
}

impl RingLayout {
    /// Returns a ring at the byte offset `start`, with `line_count` cache lines, for entries of up to `max_entry_len`
    /// bytes.
    ///
    /// # Panics
    ///
    /// Panics if `line_count` is not a power of two.
    pub const fn new(start: usize, line_count: u32, max_entry_len: usize) -> RingLayout {
        assert!(line_count.is_power_of_two());
        RingLayout { start, line_count, max_entry_len }
    }

    /// Returns the offset of the first byte after the ring and its slack area.
    pub const fn end(self) -> usize {
        self.start + POSITION_BLOCK_BYTES + self.capacity() + self.max_entry_len
    }

    /// Returns the size of the ring in bytes, without the slack area.
    pub const fn capacity(self) -> usize {
        self.line_count as usize * CACHE_LINE_BYTES
    }

    #[inline]
    fn offset_of(self, position: u32) -> usize {
        self.start + POSITION_BLOCK_BYTES + (position & (self.line_count - 1)) as usize * CACHE_LINE_BYTES
    }

    /// Returns the position after an entry of `len` bytes at `position`.
    #[inline]
    fn position_after(self, position: u32, len: usize) -> u32 {
        let lines_to_end = self.line_count - (position & (self.line_count - 1));
        position.wrapping_add(lines_to_end.min((PREFIX_LEN + len).div_ceil(CACHE_LINE_BYTES) as u32))
    }
}

/// Returns the stamp of an entry at `position`. Zeroed memory has no valid stamp in the first pass over the ring.
#[inline]
fn compute_stamp(position: u32) -> u32 {
    !position
}

/// The writing end of a ring.
#[derive(Default)]
pub struct Producer<R> {
    ring: PhantomData<R>,
    position: u32,
    /// The consumer's position when it was last read.
    consumer_position: u32,
    /// The end of the lines that have been prefetched.
    prefetch_position: u32,
}

impl<R: StaticLayout> Producer<R> {
    /// Returns the position of the next entry.
    #[inline]
    pub fn position(&self) -> u32 {
        self.position
    }

    /// Returns whether an entry of `len` bytes fits.
    #[inline(always)]
    pub(super) fn has_capacity(&mut self, rings: impl SharedSlice, len: usize) -> bool {
        self.has_capacity_until(rings, R::LAYOUT.position_after(self.position, len))
    }

    #[inline(always)]
    fn has_capacity_until(&mut self, rings: impl SharedSlice, end_position: u32) -> bool {
        if end_position.wrapping_sub(self.consumer_position) >= R::LAYOUT.line_count {
            self.consumer_position = rings.load_acquire(R::LAYOUT.start);
        }
        end_position.wrapping_sub(self.consumer_position) < R::LAYOUT.line_count
    }

    /// Publishes `entry`, followed by `payload`. Returns `false` if the ring is full.
    #[inline(always)]
    pub fn push<S: SharedSlice, E: Entry>(&mut self, rings: S, entry: &E, payload: Payload<'_, S>) -> bool {
        self.push_bytes(rings, E::KIND, entry.encode().as_bytes(), payload)
    }

    /// Publishes an entry that is already encoded as `fixed_part`. Returns `false` if the ring is full.
    #[inline(always)]
    pub fn push_bytes<S: SharedSlice>(
        &mut self,
        rings: S,
        kind: u8,
        fixed_part: &[u8],
        payload: Payload<'_, S>,
    ) -> bool {
        let len = fixed_part.len() + payload.size();
        debug_assert!(PREFIX_LEN + len <= R::LAYOUT.max_entry_len);
        if PREFIX_LEN + len > CACHE_LINE_BYTES {
            return self.push_multiline(rings, kind, fixed_part, payload);
        }
        let end_position = self.position.wrapping_add(1);
        if !self.has_capacity_until(rings, end_position) {
            return false;
        }
        self.publish(rings, kind, fixed_part, payload, len, end_position);
        // The nearer line is prefetched again, since the consumer's hardware prefetcher may have moved it to the
        // consumer's cache.
        for distance in [CONSUMER_PREFETCH_LINES, CONSUMER_PREFETCH_LINES + MIN_PRODUCER_PREFETCH_LINES - 1] {
            rings.prefetch_write(R::LAYOUT.offset_of(end_position.wrapping_add(distance)));
        }
        true
    }

    #[inline(never)]
    fn push_multiline<S: SharedSlice>(
        &mut self,
        rings: S,
        kind: u8,
        fixed_part: &[u8],
        payload: Payload<'_, S>,
    ) -> bool {
        let (position, len) = (self.position, fixed_part.len() + payload.size());
        let end_position = R::LAYOUT.position_after(position, len);
        if !self.has_capacity_until(rings, end_position) {
            return false;
        }
        // The line that the consumer polls is written last, so that it moves between the cores only once.
        let head_len = CACHE_LINE_BYTES.saturating_sub(PREFIX_LEN + fixed_part.len());
        let tail_len = payload.size() - head_len;
        let tail_offset = R::LAYOUT.offset_of(position) + PREFIX_LEN + fixed_part.len() + head_len;
        payload.subslice(head_len, tail_len).copy_to(rings.subslice(tail_offset, tail_len));
        self.publish(rings, kind, fixed_part, payload.subslice(0, head_len), len, end_position);
        self.prefetch_next_entries(rings, end_position.wrapping_sub(position));
        true
    }

    /// Writes the first cache line of an entry of `len` bytes, and then its stamp.
    #[inline(always)]
    fn publish<S: SharedSlice>(
        &mut self,
        rings: S,
        kind: u8,
        fixed_part: &[u8],
        payload_head: Payload<'_, S>,
        len: usize,
        end_position: u32,
    ) {
        // Stale payload, which a peer may control, must not look like the stamp of the next entry.
        let next_offset = R::LAYOUT.offset_of(end_position);
        if rings.load_acquire(next_offset) == compute_stamp(end_position) {
            rings.store_release(next_offset, !compute_stamp(end_position));
        }
        let payload_offset = PREFIX_LEN + fixed_part.len();
        let head = rings.subslice(R::LAYOUT.offset_of(self.position), CACHE_LINE_BYTES.max(payload_offset));
        payload_head.copy_to(head.subslice(payload_offset, payload_head.size()));
        head.copy_in(PREFIX_LEN, fixed_part);
        head.copy_in(TYPE_WORD_OFFSET, (u32::from(kind) << KIND_SHIFT | len as u32).as_bytes());
        head.store_release(0, compute_stamp(self.position));
        self.position = end_position;
    }

    /// Prefetches the lines for two more entries of `entry_line_count` lines.
    #[inline]
    fn prefetch_next_entries(&mut self, rings: impl SharedSlice, entry_line_count: u32) {
        let prefetched_count = Some(self.prefetch_position.wrapping_sub(self.position))
            .filter(|count| *count <= CONSUMER_PREFETCH_LINES + MAX_PRODUCER_PREFETCH_LINES)
            .unwrap_or(0);
        let line_count =
            (2 * entry_line_count).clamp(MIN_PRODUCER_PREFETCH_LINES, MAX_PRODUCER_PREFETCH_LINES);
        let end_distance = (CONSUMER_PREFETCH_LINES + line_count).max(prefetched_count);
        for distance in prefetched_count.max(CONSUMER_PREFETCH_LINES)..end_distance {
            rings.prefetch_write(R::LAYOUT.offset_of(self.position.wrapping_add(distance)));
        }
        self.prefetch_position = self.position.wrapping_add(end_distance);
    }
}

/// The reading end of a ring. A clone can poll for the next entry without consuming it.
#[derive(Clone, Default)]
pub struct Consumer<R> {
    ring: PhantomData<R>,
    position: u32,
    /// The position that was last stored for the producer.
    released_position: u32,
}

impl<R: StaticLayout> Consumer<R> {
    /// Returns the position of the next entry.
    #[inline]
    pub fn position(&self) -> u32 {
        self.position
    }

    /// Returns whether the next entry has been published.
    #[inline(always)]
    pub fn is_ready(&self, rings: impl SharedSlice) -> bool {
        rings.load_acquire(R::LAYOUT.offset_of(self.position)) == compute_stamp(self.position)
    }

    /// Returns the next entry, which stays valid until [`release_entries`](Self::release_entries). An entry whose
    /// length exceeds the ring's maximum is returned with no bytes, so that it fails to decode.
    #[inline(always)]
    pub fn pop<S: SharedSlice>(&mut self, rings: S) -> Option<RawEntry<S>> {
        if !self.is_ready(rings) {
            return None;
        }
        let offset = R::LAYOUT.offset_of(self.position);
        let type_word: u32 = rings.read_value(offset + TYPE_WORD_OFFSET);
        let claimed_len = (type_word & ((1 << KIND_SHIFT) - 1)) as usize;
        let len = if PREFIX_LEN + claimed_len <= R::LAYOUT.max_entry_len { claimed_len } else { 0 };
        self.position = R::LAYOUT.position_after(self.position, len);
        for distance in 0..CONSUMER_PREFETCH_LINES {
            rings.prefetch_read(R::LAYOUT.offset_of(self.position.wrapping_add(distance)));
        }
        Some(RawEntry {
            kind: (type_word >> KIND_SHIFT) as u8,
            bytes: rings.subslice(offset + PREFIX_LEN, len),
        })
    }

    /// Releases the popped entries to the producer if they fill an eighth of the ring, and returns whether it did.
    #[inline]
    pub fn release_entries(&mut self, rings: impl SharedSlice) -> bool {
        let is_due = self.position.wrapping_sub(self.released_position) >= R::LAYOUT.line_count / 8;
        if is_due {
            self.released_position = self.position;
            rings.store_release(R::LAYOUT.start, self.position);
        }
        is_due
    }
}
