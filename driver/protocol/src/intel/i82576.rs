//! The registers that only the 82576 has, or has at its own offset.

use super::VENDOR_ID;
use super::descriptor::rx::ErrorBits;
use crate::pci::PciId;

/// The PCI ids of the dual-port and the two quad-port copper adapters.
pub const IDS: [PciId; 3] = [
    PciId { vendor: VENDOR_ID, device: 0x10c9 },
    PciId { vendor: VENDOR_ID, device: 0x10e8 },
    PciId { vendor: VENDOR_ID, device: 0x1526 },
];
pub const RX_ERRORS: ErrorBits = ErrorBits { checksum: 1 << 29, ip_checksum: 1 << 30, frame: 1 << 31 };

pub const CTRL_SET_LINK_UP: u32 = 1 << 6;
pub const CTRL_FORCE_SPEED_AND_DUPLEX: u32 = 3 << 11;
pub const CTRL_FLOW_CONTROL: u32 = 3 << 27;
pub const STATUS_LINK_UP: u32 = 1 << 1;
pub const EERD: usize = 0x0014;
pub const MDIC: usize = 0x0020;
pub const MDIC_REGISTER_SHIFT: u32 = 16;
pub const MDIC_PHY_SHIFT: u32 = 21;
pub const MDIC_WRITE: u32 = 1 << 26;
pub const MDIC_READ: u32 = 2 << 26;
pub const MDIC_READY: u32 = 1 << 28;
pub const MDIC_ERROR: u32 = 1 << 30;
pub const GCR: usize = 0x5b00;
pub const SWSM: usize = 0x5b50;
pub const SW_FW_SYNC: usize = 0x5b5c;

pub const RCTL: usize = 0x0100;
pub const RCTL_ENABLE: u32 = 1 << 1;
pub const RCTL_ALL_UNICAST: u32 = 1 << 3;
pub const RCTL_ALL_MULTICAST: u32 = 1 << 4;
pub const RCTL_LONG_PACKETS: u32 = 1 << 5;
pub const RCTL_BROADCAST: u32 = 1 << 15;
pub const RCTL_STRIP_CRC: u32 = 1 << 26;
pub const TCTL: usize = 0x0400;
pub const TCTL_ENABLE: u32 = 1 << 1;
pub const TCTL_PAD: u32 = 1 << 3;
pub const RXCSUM_TCP_AND_UDP: u32 = 1 << 9;
/// The longest frame, with its FCS, when `RCTL_LONG_PACKETS` is set.
pub const RLPML: usize = 0x5004;
pub const RFCTL_IPV6_EXTENSION_DISABLE: u32 = 1 << 16;
pub const MRQC_RSS: u32 = 2;
/// TCP over IPv6, with or without extension headers.
pub const MRQC_TCP_IPV6_EXTENDED: u32 = 1 << 18;

pub const IMC: usize = 0x150c;
pub const GPIE: usize = 0x1514;
/// A read of the cause register clears every cause.
pub const GPIE_NON_SELECTIVE_CLEAR: u32 = 1;
pub const EIMS: usize = 0x1524;
pub const EIMC: usize = 0x1528;
pub const EIAC: usize = 0x152c;
pub const EIAM: usize = 0x1530;
/// For each vector, the minimum interval between interrupts, in microseconds in bits 14 to 2.
pub const EITR: usize = 0x1680;
/// Register n has the vectors of receive and send queue n in bytes 0 and 1, and of queue n + 8 in bytes 2 and 3.
pub const IVAR: usize = 0x1700;

/// The register block of receive queue 0.
pub const RECEIVE_QUEUES: usize = 0xc000;
/// The register block of send queue 0.
pub const SEND_QUEUES: usize = 0xe000;
pub use super::QUEUE_STRIDE;
/// SRRCTL, in a receive queue's block.
pub const QUEUE_SRRCTL: usize = 0x0c;
/// RQDPC, in a receive queue's block: the frames dropped because of `SRRCTL_DROP`.
pub const QUEUE_DROP_COUNT: usize = 0x30;
/// A queue without descriptors drops its frames, instead of blocking the other queues.
pub const SRRCTL_DROP: u32 = 1 << 31;

// Counters. A read clears them.
pub const CRCERRS: usize = 0x4000;
pub const RXERRC: usize = 0x400c;
pub const MPC: usize = 0x4010;
pub const RUC: usize = 0x40a4;
pub const ROC: usize = 0x40ac;
