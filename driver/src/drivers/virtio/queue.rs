//! A split virtqueue (virtio 1.2, 2.7). Descriptors are used in ring order, so the available ring never changes.

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering, fence};

use lanai_hal::{Barrier, Device, DmaMemory, Doorbell, MappedRegion, Ring, Span};
use lanai_protocol::BusAddr;
use lanai_protocol::virtio::ring::{
    ENTRIES_OFFSET, FLAGS_OFFSET, INDEX_OFFSET, SUPPRESS, SplitDescriptor, UsedEntry, available_event_offset,
    used_event_offset,
};

use crate::{Error, Result};

/// The offset of each ring in its cache line, which aligns the entries to 8 bytes.
const RING_START_OFFSET: usize = 4;
const CACHE_LINE_SIZE: usize = 64;

/// Returns a descriptor whose chain, if `flags` has `NEXT`, continues at descriptor 1.
#[inline]
pub(super) fn create_descriptor(address: BusAddr, len: usize, flags: u16) -> SplitDescriptor {
    SplitDescriptor {
        address: address.0.into(),
        len: (len as u32).into(),
        flags: flags.into(),
        next: 1.into(),
    }
}

pub(super) struct Virtqueue {
    index: u16,
    memory: MappedRegion,
    address: BusAddr,
    descriptors: Ring<SplitDescriptor>,
    used: Ring<UsedEntry>,
    available_offset: usize,
    used_offset: usize,
    extra_offset: usize,
    doorbell: Doorbell<u16>,
    barrier: Barrier,
    /// Whether notifications in both directions are suppressed by event indices (2.7.7, 2.7.10).
    has_event_index: bool,
    next_available: u16,
    next_used: u16,
}

impl Virtqueue {
    /// Allocates a queue of `size` entries that is followed by `extra_bytes`, and returns it with its DMA memory.
    pub(super) fn allocate(
        device: &Arc<dyn Device>,
        index: u16,
        size: usize,
        extra_bytes: usize,
        doorbell: Doorbell<u16>,
        has_event_index: bool,
    ) -> Result<(Virtqueue, DmaMemory)> {
        let end_of_ring =
            |event_offset: usize| (event_offset + size_of::<u16>()).next_multiple_of(CACHE_LINE_SIZE);
        let available_offset = size * size_of::<SplitDescriptor>() + RING_START_OFFSET;
        let used_offset = end_of_ring(available_offset + used_event_offset(size)) + RING_START_OFFSET;
        let extra_offset = end_of_ring(used_offset + available_event_offset(size));
        let dma = DmaMemory::new(device, extra_offset + extra_bytes)?;
        let memory = dma.mapped_region().clone();
        let size_error = || {
            Error::invalid_argument("the virtqueue size", size, "a power of two that fits the queue's memory")
        };
        let queue = Virtqueue {
            index,
            descriptors: Ring::new(&memory, 0, size).ok_or_else(size_error)?,
            used: Ring::new(&memory, used_offset + ENTRIES_OFFSET, size).ok_or_else(size_error)?,
            memory,
            address: dma.address(),
            available_offset,
            used_offset,
            extra_offset,
            doorbell,
            barrier: device.barrier(),
            has_event_index,
            next_available: 0,
            next_used: 0,
        };
        Ok((queue, dma))
    }

    #[inline]
    pub(super) fn size(&self) -> usize {
        self.descriptors.slot_count()
    }

    /// Returns the bus addresses of the descriptor table, the available ring and the used ring.
    pub(super) fn area_addresses(&self) -> [BusAddr; 3] {
        [0, self.available_offset, self.used_offset].map(|offset| self.address + offset)
    }

    /// Returns the memory after the rings, which the caller may use, and its bus address.
    #[inline]
    pub(super) fn extra_memory(&self) -> (Span<'_>, BusAddr) {
        (self.memory.span().slice_from(self.extra_offset), self.address + self.extra_offset)
    }

    #[inline]
    fn load(&self, offset: usize) -> u16 {
        u16::from_le(self.memory.span().atomic::<AtomicU16>(offset).load(Ordering::Relaxed))
    }

    #[inline]
    fn store(&self, offset: usize, value: u16) {
        self.memory.span().atomic::<AtomicU16>(offset).store(value.to_le(), Ordering::Relaxed);
    }

    /// Makes entry `n` of the available ring refer to descriptor `n`. Initially every entry refers to descriptor 0.
    pub(super) fn fill_available_ring(&self) {
        for id in 0..self.size() {
            self.store(self.available_offset + ENTRIES_OFFSET + id * size_of::<u16>(), id as u16);
        }
    }

    #[inline]
    pub(super) fn descriptors(&self) -> &Ring<SplitDescriptor> {
        &self.descriptors
    }

    /// Returns the counter of the next entry of the available ring.
    #[inline]
    pub(super) fn next_available(&self) -> u32 {
        self.next_available.into()
    }

    /// Publishes `count` further entries of the available ring, and rings the doorbell if the device has requested it.
    #[inline]
    pub(super) fn publish(&mut self, count: usize) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        let (old, new) = (self.next_available, self.next_available.wrapping_add(count as u16));
        self.next_available = new;
        self.barrier.order_stores();
        self.store(self.available_offset + INDEX_OFFSET, new);
        // The fence ensures that the device sees the new index, or the driver sees its request for a notification.
        self.barrier.order_stores();
        fence(Ordering::SeqCst);
        let needs_notification = if self.has_event_index {
            let available_event = self.load(self.used_offset + available_event_offset(self.size()));
            available_event.wrapping_sub(old) < new.wrapping_sub(old)
        } else {
            self.load(self.used_offset + FLAGS_OFFSET) & SUPPRESS == 0
        };
        if needs_notification { self.doorbell.ring(self.index.to_le()) } else { Ok(()) }
    }

    /// Returns the number of entries in the used ring that have not been removed.
    #[inline]
    pub(super) fn used_count(&self) -> usize {
        let count = self.load(self.used_offset + INDEX_OFFSET).wrapping_sub(self.next_used);
        self.barrier.order_loads();
        count.into()
    }

    /// Returns the head descriptor and the written length of the next `count` used entries. Neither is validated.
    #[inline]
    pub(super) fn read_used(&self, count: usize) -> impl Iterator<Item = (usize, usize)> {
        let (ring, first) = (self.used.view(), u32::from(self.next_used));
        (first..first + count as u32).map(move |counter| {
            let entry: UsedEntry = ring.slot(counter).read(0);
            (entry.head.get() as usize, entry.written_len.get() as usize)
        })
    }

    /// Removes `count` entries from the used ring.
    #[inline]
    pub(super) fn remove_used(&mut self, count: usize) {
        self.next_used = self.next_used.wrapping_add(count as u16);
    }

    /// Requests an interrupt for the next used entry. Returns `false` if an entry was added meanwhile, and may have
    /// raised none. Without event indices the device always interrupts.
    pub(super) fn arm_interrupt(&self) -> bool {
        let used_index = self.load(self.used_offset + INDEX_OFFSET);
        self.store(self.available_offset + used_event_offset(self.size()), used_index);
        self.barrier.order_stores();
        fence(Ordering::SeqCst);
        self.load(self.used_offset + INDEX_OFFSET) == used_index
    }

    /// Returns the error for a used entry whose `head` is not in flight, or whose length `written` is invalid.
    #[cold]
    pub(super) fn invalid_used_entry_error(&self, head: usize, written: usize) -> Error {
        Error::device_protocol(
            "a used ring entry",
            format_args!("descriptor {head} with {written} bytes in queue {}", self.index),
            "a descriptor that is in flight, and a length that fits its buffer",
        )
    }
}
