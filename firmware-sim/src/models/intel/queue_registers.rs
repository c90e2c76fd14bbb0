//! The register block of one queue. It is in a plain page, so the model sees values and not writes.

use std::sync::atomic::Ordering::{AcqRel, Acquire};

use lanai_protocol::BusAddr;
use lanai_protocol::intel::{
    QUEUE_BASE_HIGH, QUEUE_BASE_LOW, QUEUE_BYTES, QUEUE_CONTROL, QUEUE_ENABLE, QUEUE_HEAD, QUEUE_TAIL,
};

use crate::toolkit::RegisterFile;

/// The registers that describe a ring.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct RingRegisters {
    pub(super) base: BusAddr,
    pub(super) byte_count: u32,
    pub(super) head: u32,
    pub(super) tail: u32,
}

/// The offset of a queue's register block in BAR0.
#[derive(Clone, Copy)]
pub(super) struct QueueBlock(pub(super) usize);

impl QueueBlock {
    #[inline]
    pub(super) fn get(self, registers: &RegisterFile, offset: usize) -> u32 {
        registers.get(self.0 + offset)
    }

    #[inline]
    pub(super) fn is_enabled(self, registers: &RegisterFile) -> bool {
        self.get(registers, QUEUE_CONTROL) & QUEUE_ENABLE != 0
    }

    /// Returns the ring's registers, and whether the queue was enabled both before and after they were read.
    #[inline]
    pub(super) fn read_ring(self, registers: &RegisterFile) -> (RingRegisters, bool) {
        let was_enabled = self.is_enabled(registers);
        let ring = RingRegisters {
            base: BusAddr::from_halves(
                self.get(registers, QUEUE_BASE_HIGH),
                self.get(registers, QUEUE_BASE_LOW),
            ),
            byte_count: self.get(registers, QUEUE_BYTES),
            head: self.get(registers, QUEUE_HEAD),
            tail: self.get(registers, QUEUE_TAIL),
        };
        (ring, was_enabled & self.is_enabled(registers))
    }

    /// Returns whether the enabled queue's registers still equal `ring`. One read can mix old and new values, because
    /// a driver in another process can disable, rewrite and enable the queue during it.
    pub(super) fn is_stable(self, registers: &RegisterFile, ring: RingRegisters) -> bool {
        self.read_ring(registers) == (ring, true)
    }

    /// Changes the register at `offset` from `old` to `new`, unless the driver has written another value.
    #[inline]
    pub(super) fn replace(self, registers: &RegisterFile, offset: usize, old: u32, new: u32) {
        _ = registers.word(self.0 + offset).compare_exchange(old.to_le(), new.to_le(), AcqRel, Acquire);
    }
}
