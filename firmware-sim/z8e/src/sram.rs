//! The SRAM, which the host can write while the processor runs.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32};

use lanai_hal::{Atomic, Span};

use crate::fault::FaultCause;
use crate::instruction::Width;

/// The size of the SRAM in bytes.
pub const SRAM_SIZE: usize = lanai_protocol::myri10g::bar0::SRAM_SIZE;
pub(crate) const WORD_COUNT: usize = SRAM_SIZE / 4;

/// A view of the SRAM. Values are big-endian, and the address bits above the SRAM's size are ignored.
#[derive(Clone, Copy)]
pub(crate) struct Sram<'a> {
    span: Span<'a>,
    words: &'a [AtomicU32; WORD_COUNT],
    halves: &'a [AtomicU16; SRAM_SIZE / 2],
    bytes: &'a [AtomicU8; SRAM_SIZE],
}

#[inline(always)]
fn as_array<A: Atomic, const LEN: usize>(span: Span<'_>) -> &[A; LEN] {
    span.atomics().and_then(<[A]>::first_chunk).expect("the SRAM is aligned, and has SRAM_SIZE bytes")
}

impl<'a> Sram<'a> {
    /// Creates a view of `memory`. Where this is inlined, the compiler needs only one pointer for all fields.
    #[inline(always)]
    pub(crate) fn new(memory: Span<'a>) -> Sram<'a> {
        let span = memory.at(0, SRAM_SIZE);
        Sram { span, words: as_array(span), halves: as_array(span), bytes: as_array(span) }
    }

    #[inline(always)]
    pub(crate) fn span(self) -> Span<'a> {
        self.span
    }

    /// Returns the `len` bytes at `address`, for an engine or a port.
    #[inline]
    pub(crate) fn range(self, address: u32, len: u32) -> Result<Span<'a>, FaultCause> {
        self.span.get(address as usize, len as usize).ok_or(FaultCause::WildTransfer { address, len })
    }

    /// Returns word `index` in memory byte order, which suffices to detect a change.
    #[inline(always)]
    pub(crate) fn raw_word(self, index: usize) -> u32 {
        self.words[index].load(Relaxed)
    }

    /// Returns the zero-extended value at `address`, which is rounded down to a multiple of `width`.
    #[inline(always)]
    pub(crate) fn load(self, address: u32, width: Width) -> u32 {
        let offset = address as usize % SRAM_SIZE;
        match width {
            Width::Byte => self.bytes[offset].load(Acquire).into(),
            Width::Half => u16::from_be(self.halves[offset / 2].load(Acquire)).into(),
            Width::Word => u32::from_be(self.words[offset / 4].load(Acquire)),
        }
    }

    /// Stores the low bytes of `value` at `address`, which is rounded down to a multiple of `width`.
    #[inline(always)]
    pub(crate) fn store(self, address: u32, width: Width, value: u32) {
        let offset = address as usize % SRAM_SIZE;
        match width {
            Width::Byte => self.bytes[offset].store(value as u8, Release),
            Width::Half => self.halves[offset / 2].store((value as u16).to_be(), Release),
            Width::Word => self.words[offset / 4].store(value.to_be(), Release),
        }
    }
}

/// Copies `source` to `offset` in `ring`, and continues at the ring's start. `source` must not be longer than `ring`.
#[inline]
pub(crate) fn write_wrapping(ring: Span<'_>, offset: usize, source: Span<'_>) {
    let first_len = source.len().min(ring.len() - offset);
    ring.slice_from(offset).copy_from(source.at(0, first_len));
    if first_len < source.len() {
        ring.copy_from(source.slice_from(first_len));
    }
}
