//! A descriptor ring and its tail register.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use lanai_hal::{Barrier, DmaMemory, Doorbell, Ring};
use lanai_protocol::intel::descriptor::{DONE, Descriptor};
use lanai_protocol::intel::*;

use super::chip::QueueBlocks;
use super::registers::Registers;
use crate::{Error, Result};

/// A descriptor as its two little-endian halves.
pub(super) type Slot = [AtomicU64; 2];

pub(super) struct HardwareQueue {
    pub(super) ring: Ring<Descriptor>,
    pub(super) barrier: Barrier,
    tail: Doorbell<u32>,
}

impl HardwareQueue {
    /// Allocates a ring of `descriptor_count` descriptors, adds its memory to `memory`, and enables queue `index` of
    /// `blocks`.
    pub(super) fn create(
        registers: &Registers,
        blocks: QueueBlocks,
        index: usize,
        descriptor_count: usize,
        memory: &mut Vec<DmaMemory>,
    ) -> Result<HardwareQueue> {
        let (block, bytes) =
            (blocks.first_offset + index * QUEUE_STRIDE, descriptor_count * size_of::<Descriptor>());
        let dma = DmaMemory::new(registers.device(), bytes)?;
        let size_error =
            || Error::invalid_argument("the descriptor count", descriptor_count, "a power of two");
        let (ring, address) =
            (Ring::new(dma.mapped_region(), 0, descriptor_count).ok_or_else(size_error)?, dma.address());
        memory.push(dma);
        if let Some(relaxed_ordering) = blocks.relaxed_ordering {
            registers.modify(block + relaxed_ordering.offset, relaxed_ordering.bits, 0)?;
        }
        for (register, value) in [
            (QUEUE_CONTROL, 0),
            (QUEUE_BASE_LOW, address.low()),
            (QUEUE_BASE_HIGH, address.high()),
            (QUEUE_BYTES, bytes as u32),
            (QUEUE_HEAD, 0),
            (QUEUE_TAIL, 0),
            (QUEUE_CONTROL, QUEUE_ENABLE | blocks.thresholds),
        ] {
            registers.write(block + register, value)?;
        }
        registers.wait_for_bits("the start of a queue", block + QUEUE_CONTROL, QUEUE_ENABLE, QUEUE_ENABLE)?;
        Ok(HardwareQueue {
            ring,
            barrier: registers.device().barrier(),
            tail: registers.doorbell(block + QUEUE_TAIL)?,
        })
    }

    /// Passes the descriptors before `counter` to the NIC.
    #[inline]
    pub(super) fn publish(&self, counter: u32) -> Result<()> {
        self.barrier.order_stores();
        self.tail.ring((self.ring.index(counter) as u32).to_le())
    }

    /// Prefetches the 32 descriptors of a typical burst from `counter` for writing, without wrapping.
    #[inline]
    pub(super) fn prefetch_burst(&self, counter: u32) {
        let first = self.ring.slot(counter).as_ptr().as_ptr();
        for offset in (0..32 * size_of::<Descriptor>()).step_by(64) {
            lanai_hal::prefetch(first.wrapping_add(offset), true);
        }
    }

    #[inline]
    pub(super) fn descriptor_word(&self, counter: u32, offset: usize) -> &AtomicU32 {
        self.ring.slot(counter).atomic(offset)
    }

    /// Returns whether the status word at `offset` in the descriptor for `counter` has been written back.
    #[inline]
    pub(super) fn is_done(&self, counter: u32, offset: usize) -> bool {
        let status = u32::from_le(self.descriptor_word(counter, offset).load(Ordering::Relaxed));
        self.barrier.order_loads();
        status & DONE != 0
    }
}

#[inline(always)]
pub(super) fn write_slot(slot: &Slot, low: u64, high: u64) {
    slot[0].store(low.to_le(), Ordering::Relaxed);
    slot[1].store(high.to_le(), Ordering::Relaxed);
}
