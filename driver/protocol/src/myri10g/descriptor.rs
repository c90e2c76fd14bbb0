//! The entries of the send, receive and completion rings, and the interrupt block.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::BusAddr;

bitflags::bitflags! {
    /// The flags of a send descriptor. Bits `0x08` and `0x10` have a second meaning in a TSO payload.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct SendFlags: u8 {
        /// The frame, or the MSS, is at most [`SendFlags::MAX_SMALL_LEN`] bytes. Always set in a TSO header.
        const SMALL = 0x01;
        /// The buffer starts a frame or a segment.
        const FIRST = 0x02;
        /// The buffer starts at an odd offset in its frame or segment.
        const ODD = 0x04;
        /// The NIC inserts a checksum.
        const CHECKSUM = 0x08;
        /// The request does not use TSO.
        const PLAIN = 0x10;
        /// The buffer is part of a TSO payload.
        const TSO_PAYLOAD = 0x20;
        /// In a TSO payload: the buffer holds part of the last segment.
        const TSO_LAST = 0x08;
        /// In a TSO payload: a segment ends before the last byte of the buffer.
        const TSO_CHOP = 0x10;
    }
}

impl SendFlags {
    /// The longest frame or MSS for which [`SendFlags::SMALL`] is set.
    pub const MAX_SMALL_LEN: usize = 1520;
}

/// The descriptor of one buffer of a frame to send. Writing nonzero flags passes it to the NIC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct SendDescriptor {
    /// The bus address of the buffer.
    pub address: U64,
    /// The offset at which to store the checksum; for TSO, the MSS.
    pub field_or_mss: U16,
    /// The length of the buffer in bytes.
    pub len: U16,
    /// Must be 0.
    pub reserved: u8,
    /// In a frame's first descriptor, the number of descriptors in the frame.
    pub count: u8,
    /// The frame offset at which the checksum starts, minus the bytes in earlier buffers.
    pub checksum_start: u8,
    /// The bits of [`SendFlags`].
    pub flags: u8,
}

impl SendDescriptor {
    /// The offset of the word that holds the flags, which the host writes last.
    pub const COMMIT_WORD_OFFSET: usize = 12;
    /// The offset of the flags.
    pub const FLAGS_OFFSET: usize = 15;

    /// Returns the bus address of the buffer.
    #[inline]
    pub fn address(&self) -> BusAddr {
        BusAddr(self.address.get())
    }

    /// Returns the flags.
    #[inline]
    pub fn flags(&self) -> SendFlags {
        SendFlags::from_bits_retain(self.flags)
    }
}

impl std::fmt::Display for SendDescriptor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let SendDescriptor { len, count, checksum_start, field_or_mss, flags, .. } = self;
        write!(f, "address {}, length {len}, count {count}, flags {flags:#04x}", self.address())?;
        let has_flag = |flag| self.flags().contains(flag);
        let (is_tso_payload, has_plain_flag) = (has_flag(SendFlags::TSO_PAYLOAD), has_flag(SendFlags::PLAIN));
        let names = [
            (is_tso_payload, "tso-payload"),
            (!is_tso_payload && !has_plain_flag && *flags != 0, "tso-header"),
            (!is_tso_payload && has_plain_flag, "plain"),
            (has_flag(SendFlags::FIRST), "first"),
            (has_flag(SendFlags::SMALL), "small"),
            (has_flag(SendFlags::ODD), "odd"),
            (has_flag(SendFlags::CHECKSUM), if is_tso_payload { "last" } else { "checksum" }),
            (is_tso_payload && has_plain_flag, "chop"),
        ];
        names.iter().filter(|(is_set, _)| *is_set).try_for_each(|(_, name)| write!(f, " {name}"))?;
        if *flags != 0 && (is_tso_payload || !has_plain_flag) {
            write!(f, ", MSS {field_or_mss}")
        } else if has_flag(SendFlags::CHECKSUM) {
            write!(f, ", checksum from {checksum_start} into {field_or_mss}")
        } else {
            Ok(())
        }
    }
}

/// An entry of a receive ring: a buffer's bus address, which is valid if bit 0 is clear.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct ReceiveEntry(pub U64);

impl ReceiveEntry {
    /// An invalid entry.
    pub const EMPTY: ReceiveEntry = ReceiveEntry(U64::MAX_VALUE);
    /// The offset of the low word, which makes the entry valid and which the host writes last.
    pub const COMMIT_WORD_OFFSET: usize = 4;

    /// Creates a valid entry for the buffer at `address`.
    #[inline]
    pub fn new(address: BusAddr) -> ReceiveEntry {
        ReceiveEntry(address.0.into())
    }

    /// Returns the entry with an invalid low word, so that the NIC does not consume it yet.
    #[inline]
    pub fn to_unpublished(self) -> ReceiveEntry {
        ReceiveEntry((self.0.get() | u64::from(u32::MAX)).into())
    }

    /// Returns the buffer's address if the entry is valid. The NIC ignores the low two bits of the address.
    #[inline]
    pub fn buffer_address(self) -> Option<BusAddr> {
        (self.0.get() & 1 == 0).then_some(BusAddr(self.0.get() & !3))
    }
}

/// The completion of one received frame. The host zeroes `len` to free the slot.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Completion {
    /// The one's complement sum of the bytes after the Ethernet header.
    pub sum: U16,
    /// The frame's length.
    pub len: U16,
}

/// The status that the NIC writes to host memory before it interrupts. The counters are running totals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct InterruptBlock {
    /// Always 0.
    pub reserved: U32,
    /// Pause frames received.
    pub pause_frames: U32,
    /// Frames dropped because they were for another unicast address.
    pub unicast_filtered: U32,
    /// Frames dropped for a bad CRC.
    pub bad_crc: U32,
    /// Frames dropped for a PHY error.
    pub phy_errors: U32,
    /// Frames dropped because their multicast group was not joined.
    pub multicast_filtered: U32,
    /// Send requests completed since the reset.
    pub send_count: U32,
    /// [`InterruptBlock::LINK_UP`], or 0 for down.
    pub link: U32,
    /// Frames dropped because the NIC's receive FIFO overflowed.
    pub link_overflows: U32,
    /// The sum of `unicast_filtered`, `bad_crc`, `phy_errors` and the frames dropped for other link errors.
    pub link_errors: U32,
    /// Frames dropped as too short.
    pub runts: U32,
    /// Frames dropped as longer than the MTU.
    pub too_long: U32,
    /// Frames dropped because the small ring was empty.
    pub no_small_buffer: U32,
    /// Frames dropped because the big ring was empty.
    pub no_big_buffer: U32,
    /// The number of free read-DMA tags, which is [`InterruptBlock::READ_TAG_COUNT`] on a working NIC.
    pub read_tags: U32,
    /// Nonzero if the send queue is stopped.
    pub send_stopped: u8,
    /// 1 in the interrupt that confirms the Down command.
    pub down_events: u8,
    /// Nonzero if `link`, `read_tags` and `down_events` are valid.
    pub statistics_updated: u8,
    /// Nonzero if this NIC has interrupted. It is written last.
    pub valid: u8,
}

impl InterruptBlock {
    /// In [`InterruptBlock::valid`]: frames have been received.
    pub const RECEIVED: u8 = 1;
    /// In [`InterruptBlock::valid`]: sends have completed, or the status has changed.
    pub const SENT: u8 = 2;
    /// See [`InterruptBlock::link`].
    pub const LINK_UP: u32 = 1;
    /// See [`InterruptBlock::read_tags`].
    pub const READ_TAG_COUNT: u32 = 15;
}

const _: () = assert!(size_of::<SendDescriptor>() == 16 && size_of::<InterruptBlock>() == 64);
