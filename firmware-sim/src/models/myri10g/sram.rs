//! The SRAM layout of the modelled firmware, and access to its control words.

use std::fmt;
use std::mem::offset_of;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use lanai_hal::MappedRegion;
use lanai_protocol::myri10g::TOKEN;
use lanai_protocol::myri10g::extension::StatusArea;
use zerocopy::big_endian::U32;

pub(super) const MAX_SLICES: usize = 16;
pub(super) const RSS_TABLE_LEN: usize = 128;
pub(super) const RSS_KEY_LEN: usize = 16;

// Offsets of the control structures. They are all in the first page, and no two share a cache line.
pub(super) const HEADER: usize = 0x100;
pub(super) const CLAIMS: usize = 0x400;
pub(super) const DEASSERT: usize = 0x480;
pub(super) const COALESCING: usize = 0x4c0;
pub(super) const RSS_TABLE: usize = 0x500;
pub(super) const RSS_KEY: usize = 0x580;
pub(super) const DCA_TAGS: usize = 0x5c0;
pub(super) const STATUS: usize = 0x800;

// Each ring has space for its largest size, and then an unused page in which strict mode detects writes.
pub(super) const fn send_ring_offset(slice: usize) -> usize {
    0x1_0000 + slice * 0xf000
}

pub(super) const fn small_ring_offset(slice: usize) -> usize {
    send_ring_offset(slice) + 0x9000
}

pub(super) const fn big_ring_offset(slice: usize) -> usize {
    small_ring_offset(slice) + 0x3000
}

#[inline]
pub(super) fn word(sram: &MappedRegion, offset: usize) -> &AtomicU32 {
    sram.span().atomic(offset)
}

/// Zeroes everything from the claim words to the end of the status area.
pub(super) fn clear_control_words(sram: &MappedRegion) {
    sram.span().at(CLAIMS, STATUS + size_of::<StatusArea>() - CLAIMS).fill(0);
}

/// One of a slice's two interrupt tokens. The firmware consumes a token to raise an interrupt, and the driver
/// returns it by writing the token's *claim word* in SRAM. The firmware holds the token while that word is nonzero.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Token {
    /// Permits an interrupt for received frames.
    Receive = 0,
    /// Permits a write of the interrupt block.
    Block = 4,
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Token::Receive { "the receive token" } else { "the interrupt token" })
    }
}

#[inline]
pub(super) fn claim_offset(slice: usize, token: Token) -> usize {
    CLAIMS + 8 * slice + token as usize
}

pub(super) fn initialize_tokens(sram: &MappedRegion, slice: usize) {
    sram.span().write(claim_offset(slice, Token::Receive), &[U32::new(TOKEN); 2]);
}

#[inline]
pub(super) fn holds_token(sram: &MappedRegion, slice: usize, token: Token) -> bool {
    word(sram, claim_offset(slice, token)).load(Acquire) != 0
}

pub(super) fn consume_token(sram: &MappedRegion, slice: usize, token: Token) {
    word(sram, claim_offset(slice, token)).store(0, Relaxed);
}

/// Sets the deassert word to all ones, so that the driver's write to it is detectable.
pub(super) fn arm_deassert_word(sram: &MappedRegion) {
    word(sram, DEASSERT).store(u32::MAX, Relaxed);
}

pub(super) fn is_deassert_requested(sram: &MappedRegion) -> bool {
    word(sram, DEASSERT).load(Acquire) != u32::MAX
}

pub(super) fn coalescing_delay(sram: &MappedRegion) -> Duration {
    Duration::from_micros(u32::from_be(word(sram, COALESCING).load(Relaxed)).into())
}

#[inline]
pub(super) fn need_wakeup(sram: &MappedRegion) -> &AtomicU32 {
    word(sram, STATUS + offset_of!(StatusArea, need_wakeup))
}

/// Writes `reason` and the failure flag to the extension's status area.
pub(super) fn publish_failure(sram: &MappedRegion, reason: &str) {
    let field = sram.span().at(STATUS, size_of::<StatusArea>()).slice_from(offset_of!(StatusArea, reason));
    field.fill(0);
    field.write_bytes(0, &reason.as_bytes()[..reason.len().min(field.len() - 1)]);
    word(sram, STATUS + offset_of!(StatusArea, failed)).store(1, Release);
}
