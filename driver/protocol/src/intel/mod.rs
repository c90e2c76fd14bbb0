//! The interface of Intel's 82576 and 82599 Ethernet controllers.
//!
//! Registers are in BAR0, 32 bits wide and little-endian. A `usize` constant is the offset of a register, under its
//! name in the datasheet. A `u32` constant with that name as its prefix is one of its bits or fields. This module has
//! those that both chips share.

pub mod descriptor;
#[allow(missing_docs, reason = "the names are those of the datasheet")]
pub mod i82576;
#[allow(missing_docs, reason = "the names are those of the datasheet")]
pub mod i82599;

pub use common::*;

#[allow(missing_docs, reason = "the names are those of the datasheets")]
mod common {
    pub const VENDOR_ID: u16 = 0x8086;
    /// The limits on a frame's length include its FCS.
    pub const FCS_LEN: usize = 4;
    /// An entry of the RSS redirection table has 4 bits.
    pub const MAX_RSS_QUEUES: usize = 16;

    pub const CTRL: usize = 0x0000;
    pub const CTRL_MASTER_DISABLE: u32 = 1 << 2;
    pub const CTRL_RESET: u32 = 1 << 26;
    pub const STATUS: usize = 0x0008;
    pub const STATUS_SECOND_PORT: u32 = 1 << 2;
    pub const STATUS_MASTER_ACTIVE: u32 = 1 << 19;
    pub const CTRL_EXT: usize = 0x0018;
    pub const CTRL_EXT_DRIVER_LOADED: u32 = 1 << 28;

    pub const RXCSUM: usize = 0x5000;
    /// The write-back holds the RSS hash instead of the fragment checksum.
    pub const RXCSUM_REPORT_HASH: u32 = 1 << 13;
    pub const RFCTL: usize = 0x5008;
    /// The multicast hash table.
    pub const MTA: usize = 0x5200;
    pub const MTA_WORDS: usize = 128;
    /// The first receive address, which a reset loads from the EEPROM.
    pub const RAL: usize = 0x5400;
    pub const RAH: usize = 0x5404;
    pub const RAH_VALID: u32 = 1 << 31;

    pub const MRQC: usize = 0x5818;
    pub const MRQC_TCP_IPV4: u32 = 1 << 16;
    pub const MRQC_IPV4: u32 = 1 << 17;
    pub const MRQC_IPV6: u32 = 1 << 20;
    pub const MRQC_TCP_IPV6: u32 = 1 << 21;
    pub const MRQC_UDP_IPV4: u32 = 1 << 22;
    pub const MRQC_UDP_IPV6: u32 = 1 << 23;
    /// The RSS redirection table, with one byte for each entry.
    pub const RETA: usize = 0x5c00;
    pub const RETA_ENTRY_COUNT: usize = 128;
    /// The RSS key, with its first byte lowest.
    pub const RSSRK: usize = 0x5c80;

    // The fields of registers whose offsets differ between the chips.
    pub const EERD_START: u32 = 1;
    pub const EERD_DONE: u32 = 1 << 1;
    pub const EERD_ADDRESS_SHIFT: u32 = 2;
    pub const EERD_DATA_SHIFT: u32 = 16;
    /// The semaphore between the drivers of the two ports. A read that finds it clear sets it.
    pub const SWSM_DRIVERS: u32 = 1;
    /// The semaphore between software and firmware. A write sets it only if the firmware does not hold it.
    pub const SWSM_FIRMWARE: u32 = 1 << 1;
    pub const GCR_COMPLETION_TIMEOUT: u32 = 0xf << 12;
    /// A completion timeout of 10 to 200 ms.
    pub const GCR_COMPLETION_TIMEOUT_10_MS: u32 = 1 << 12;
    pub const GCR_RESEND_ON_TIMEOUT: u32 = 1 << 16;
    /// The PCI Express capability has version 2, so Device Control 2 holds the completion timeout.
    pub const GCR_CAPABILITY_VERSION_2: u32 = 1 << 18;
    pub const GPIE_MSIX: u32 = 1 << 4;
    /// A vector in EIAM masks itself when it fires.
    pub const GPIE_AUTO_MASK: u32 = 1 << 30;
    pub const GPIE_PBA_SUPPORT: u32 = 1 << 31;
    /// In each byte of an IVAR register, above the vector.
    pub const IVAR_VALID: u32 = 0x80;
    /// The buffer size in KiB is in the lowest bits of SRRCTL.
    pub const SRRCTL_ADVANCED_ONE_BUFFER: u32 = 1 << 25;

    /// The distance between the register blocks of two queues.
    pub const QUEUE_STRIDE: usize = 0x40;
    // Offsets in the register block of a receive or send queue.
    pub const QUEUE_BASE_LOW: usize = 0x00;
    pub const QUEUE_BASE_HIGH: usize = 0x04;
    pub const QUEUE_BYTES: usize = 0x08;
    pub const QUEUE_HEAD: usize = 0x10;
    pub const QUEUE_TAIL: usize = 0x18;
    /// RXDCTL or TXDCTL.
    pub const QUEUE_CONTROL: usize = 0x28;
    pub const QUEUE_ENABLE: u32 = 1 << 25;
}
