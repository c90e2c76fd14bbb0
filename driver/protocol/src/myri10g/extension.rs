//! The additions of lanai's firmware to the Myri-10G interface.
//!
//! The NIC announces them with an EEPROM string. [`Command::EXTEND`](super::Command::EXTEND) enables them, and a reset
//! disables them. While they are enabled:
//!
//! - The firmware updates the interrupt block's send count, link state and counters without waiting for a token.
//! - The firmware may stop polling. It then sets [`StatusArea::need_wakeup`], and a driver that has published work
//!   clears that word and writes to [`WAKEUP_DOORBELL`]. [`doorbell`](super::doorbell) implements both sides.
//! - If the firmware stops a function, it reports the reason in the [`StatusArea`].

use std::ops::Range;

use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The key of the EEPROM string.
pub const EEPROM_KEY: &str = "LANAI";
/// The result of [`Command::EXTEND`](super::Command::EXTEND): "VI" in ASCII, and the version.
pub const MAGIC: u32 = 0x5649_0001;
/// The part of BAR0 that is mapped memory for the extension's rings.
pub const AREA: Range<usize> = 0x40_0000..0xf7_0000;
/// The offset in BAR0 of the doorbell that wakes the firmware. It is not mapped, so a write reaches the firmware as a
/// message.
pub const WAKEUP_DOORBELL: usize = 0xf7_0000;

bitflags::bitflags! {
    /// The optional features of the extension.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Features: u32 {
        /// Received frames start at offset 0 of their buffer, so that a 64-byte frame occupies one cache line.
        const UNPADDED = 1;
    }
}

/// The firmware's status, in SRAM. Busy firmware does not write it, so reads hit the driver's cache.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct StatusArea {
    /// Nonzero if the firmware is not polling this function.
    pub need_wakeup: U32,
    /// Nonzero if the firmware has stopped this function. It is written after `reason`.
    pub failed: U32,
    /// The report of the violation that stopped the function, as NUL-terminated text.
    pub reason: [u8; 504],
}
