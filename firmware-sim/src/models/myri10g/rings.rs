//! The firmware's side of the send and receive rings in SRAM. Each ring displays as its name in violation reports.

use std::fmt;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};

use lanai_hal::{MappedRegion, Ring, Span};
use lanai_protocol::BusAddr;
use lanai_protocol::myri10g::{ReceiveEntry, SendDescriptor};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use super::sram;
use crate::stats::{QueueDirection, QueueStatus};

/// Copies the descriptor out of `slot`, flags first. The flags are 0 if it is not published.
#[inline]
pub(super) fn read_descriptor(slot: Span<'_>) -> SendDescriptor {
    let half_with_flags = slot.atomic::<AtomicU64>(8).load(Ordering::Acquire);
    transmute!([slot.atomic::<AtomicU64>(0).load(Ordering::Relaxed), half_with_flags])
}

/// Returns whether the buffer of `descriptor` crosses no multiple of `boundary`, which is a power of two.
#[inline]
pub(super) fn is_within_boundary(descriptor: &SendDescriptor, boundary: usize) -> bool {
    (descriptor.address().0 as usize & (boundary - 1)) + usize::from(descriptor.len.get()) <= boundary
}

/// A ring in SRAM, and the firmware's position in it. `offset` parameters count slots from the head.
pub(super) struct SramRing<T> {
    slots: Ring<T>,
    /// The memory of the slot after the last one, which stays zero.
    guard: MappedRegion,
    /// The free-running index of the next slot to read.
    head: u32,
    /// `send`, `small` or `big`.
    kind: &'static str,
    slice: usize,
}

pub(super) type SendRing = SramRing<SendDescriptor>;
pub(super) type ReceiveRing = SramRing<ReceiveEntry>;

impl<T: FromBytes + IntoBytes + Immutable> SramRing<T> {
    /// Creates the ring at `sram_offset`, and sets every byte of it to `fill`.
    fn create(
        memory: &MappedRegion,
        sram_offset: usize,
        slot_count: usize,
        fill: u8,
        kind: &'static str,
        slice: usize,
    ) -> Self {
        let slots = Ring::new(memory, sram_offset, slot_count).expect("the ring is within the SRAM");
        let guard =
            memory.get(sram_offset + slots.span().len(), size_of::<T>()).expect("a page follows the ring");
        slots.span().fill(fill);
        guard.span().fill(0);
        SramRing { slots, guard, head: 0, kind, slice }
    }

    #[inline]
    pub(super) fn slot_count(&self) -> usize {
        self.slots.slot_count()
    }

    /// Returns whether the driver has written an entry directly after the last slot.
    pub(super) fn is_written_past_end(&self) -> bool {
        self.guard.span().read::<T>(0).as_bytes().iter().any(|byte| *byte != 0)
    }

    #[inline]
    pub(super) fn slots(&self) -> &Ring<T> {
        &self.slots
    }

    #[inline]
    pub(super) fn head(&self) -> u32 {
        self.head
    }

    pub(super) fn slot_index(&self, offset: usize) -> usize {
        self.slots.index(self.head.wrapping_add(offset as u32))
    }

    /// Returns the snapshot for the slot indices and descriptions in `posted`.
    fn create_status(
        &self,
        direction: QueueDirection,
        posted: impl Iterator<Item = (usize, impl fmt::Display)>,
        max_entries: usize,
    ) -> QueueStatus {
        let mut posted = posted.fuse();
        let entries: Vec<_> =
            posted.by_ref().take(max_entries).map(|(slot, entry)| (slot, entry.to_string())).collect();
        QueueStatus {
            name: format!("{} {}", self.kind, self.slice),
            direction,
            slots: self.slot_count(),
            next: self.slot_index(0),
            depth: entries.len() + posted.count(),
            entries,
        }
    }
}

impl SendRing {
    pub(super) fn new(memory: &MappedRegion, slice: usize, slot_count: usize) -> SendRing {
        SramRing::create(memory, sram::send_ring_offset(slice), slot_count, 0, "send", slice)
    }

    #[inline]
    pub(super) fn peek(&self, offset: usize) -> SendDescriptor {
        read_descriptor(self.slots.slot(self.head.wrapping_add(offset as u32)))
    }

    /// Advances the head by `count` descriptors, and clears their flags so that they are not read again.
    #[inline]
    pub(super) fn consume(&mut self, count: usize) {
        let (slots, head) = (self.slots.view(), self.head);
        for offset in 0..count as u32 {
            let slot = slots.slot(head.wrapping_add(offset));
            slot.atomic::<AtomicU8>(SendDescriptor::FLAGS_OFFSET).store(0, Ordering::Relaxed);
        }
        self.head = head.wrapping_add(count as u32);
    }

    /// Returns the slot index and content of each published descriptor.
    pub(super) fn published(&self) -> impl Iterator<Item = (usize, SendDescriptor)> {
        let slots = (0..self.slot_count()).map(|offset| (self.slot_index(offset), self.peek(offset)));
        slots.take_while(|(_, descriptor)| descriptor.flags != 0)
    }

    pub(super) fn status(&self, max_entries: usize) -> QueueStatus {
        self.create_status(QueueDirection::Send, self.published(), max_entries)
    }
}

impl fmt::Display for SendRing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "send queue {}", self.slice)
    }
}

/// Returns the address of the buffer that is posted in `entry`.
#[inline]
pub(super) fn read_entry(entry: &AtomicU64) -> Option<BusAddr> {
    let entry: ReceiveEntry = transmute!(entry.load(Ordering::Acquire));
    entry.buffer_address()
}

#[inline]
pub(super) fn clear_entry(entry: &AtomicU64) {
    entry.store(transmute!(ReceiveEntry::EMPTY), Ordering::Relaxed);
}

impl ReceiveRing {
    /// Creates the small and the big ring of `slice`.
    pub(super) fn new_pair(memory: &MappedRegion, slice: usize, slot_count: usize) -> [ReceiveRing; 2] {
        [("small", sram::small_ring_offset(slice)), ("big", sram::big_ring_offset(slice))]
            .map(|(kind, offset)| SramRing::create(memory, offset, slot_count, 0xff, kind, slice))
    }

    /// Moves the head to `head`, past entries that the caller has cleared, and returns their number.
    #[inline]
    pub(super) fn advance_to(&mut self, head: u32) -> u32 {
        head.wrapping_sub(std::mem::replace(&mut self.head, head))
    }

    #[inline]
    pub(super) fn peek(&self, offset: usize) -> Option<BusAddr> {
        read_entry(self.slots.slot(self.head.wrapping_add(offset as u32)).atomic(0))
    }

    pub(super) fn consume(&mut self, count: usize) {
        for _ in 0..count {
            clear_entry(self.slots.slot(self.head).atomic(0));
            self.head = self.head.wrapping_add(1);
        }
    }

    /// Returns the slot index and address of each posted buffer.
    pub(super) fn posted(&self) -> impl Iterator<Item = (usize, BusAddr)> {
        (0..self.slot_count()).map_while(|offset| Some((self.slot_index(offset), self.peek(offset)?)))
    }

    pub(super) fn status(&self, max_entries: usize) -> QueueStatus {
        let describe = |(slot, address)| (slot, fmt::from_fn(move |f| write!(f, "buffer at {address}")));
        self.create_status(QueueDirection::Receive, self.posted().map(describe), max_entries)
    }
}

impl fmt::Display for ReceiveRing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} receive ring {}", self.kind, self.slice)
    }
}
