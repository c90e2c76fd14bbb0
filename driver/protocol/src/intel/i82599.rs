//! The registers that only the 82599 has, or has at its own offset.

use super::VENDOR_ID;
use super::descriptor::rx::ErrorBits;
use crate::pci::PciId;

/// The PCI ids of the adapters with SFP+ cages: the X520 series, its single-port chip and its embedded variants.
pub const IDS: [PciId; 4] = [
    PciId { vendor: VENDOR_ID, device: 0x10fb },
    PciId { vendor: VENDOR_ID, device: 0x1507 },
    PciId { vendor: VENDOR_ID, device: 0x154d },
    PciId { vendor: VENDOR_ID, device: 0x1557 },
];
pub const RX_ERRORS: ErrorBits = ErrorBits { checksum: 1 << 30, ip_checksum: 1 << 31, frame: 1 << 29 };

pub const CTRL_LINK_RESET: u32 = 1 << 3;
pub const CTRL_EXT_NO_SNOOP_DISABLE: u32 = 1 << 16;
pub const ESDP: usize = 0x0020;
/// SDP2, an input.
pub const ESDP_MODULE_PRESENT: u32 = 1 << 2;
/// SDP3, an output.
pub const ESDP_LASER_OFF: u32 = 1 << 3;
/// SDP5, an output that selects the module's 10 Gb/s rate.
pub const ESDP_RATE_SELECT: u32 = 1 << 5;
pub const ESDP_RATE_SELECT_IS_OUTPUT: u32 = 1 << 13;
pub const I2CCTL: usize = 0x0028;
pub const I2CCTL_CLOCK_IN: u32 = 1;
pub const I2CCTL_CLOCK_OUT: u32 = 1 << 1;
pub const I2CCTL_DATA_IN: u32 = 1 << 2;
pub const I2CCTL_DATA_OUT: u32 = 1 << 3;
pub const EEC: usize = 0x10010;
pub const EEC_PRESENT: u32 = 1 << 8;
pub const EEC_AUTO_READ_DONE: u32 = 1 << 9;
pub const EERD: usize = 0x10014;
pub const SWSM: usize = 0x10140;
pub const FWSM: usize = 0x10148;
pub const SW_FW_SYNC: usize = 0x10160;
pub const GCR: usize = 0x11000;
pub const GCR_EXT: usize = 0x11050;
pub const GCR_EXT_CLEAR_BUFFERS: u32 = 1 << 30;
pub const CORECTL: usize = 0x14f00;

pub const HLREG0: usize = 0x4240;
pub const HLREG0_INSERT_CRC: u32 = 1;
pub const HLREG0_STRIP_CRC: u32 = 1 << 1;
pub const HLREG0_JUMBO: u32 = 1 << 2;
pub const HLREG0_PAD: u32 = 1 << 10;
pub const HLREG0_LOOPBACK: u32 = 1 << 15;
/// The longest frame, with its FCS and without a VLAN tag, in the high half.
pub const MAXFRS: usize = 0x4268;
pub const MFLCN: usize = 0x4294;
pub const MFLCN_DISCARD_PAUSE: u32 = 1 << 1;
pub const AUTOC: usize = 0x42a0;
/// The 1 Gb/s interface is KX or BX instead of SFI.
pub const AUTOC_1G_BACKPLANE: u32 = 1 << 9;
pub const AUTOC_RESTART: u32 = 1 << 12;
pub const AUTOC_LINK_MODE: u32 = 7 << 13;
pub const AUTOC_LINK_MODE_1G_AUTONEGOTIATED: u32 = 2 << 13;
pub const AUTOC_LINK_MODE_10G_SERIAL: u32 = 3 << 13;
pub const LINKS: usize = 0x42a4;
pub const LINKS_UP: u32 = 1 << 30;
pub const AUTOC2: usize = 0x42a8;
pub const AUTOC2_SERIAL_MODE: u32 = 3 << 16;
pub const AUTOC2_SERIAL_MODE_SFI: u32 = 2 << 16;
pub const AUTOC2_LINK_DISABLE: u32 = 7 << 28;
pub const ANLP1: usize = 0x42b0;
pub const ANLP1_STATE: u32 = 0xf << 16;
pub const MMNGC: usize = 0x42d0;
/// The management firmware forbids any change that would interrupt the link.
pub const MMNGC_VETO: u32 = 1;

pub const RDRXCTL: usize = 0x2f00;
pub const RDRXCTL_STRIP_CRC: u32 = 1 << 1;
pub const RDRXCTL_DMA_INIT_DONE: u32 = 1 << 3;
/// RSCFRSTSIZE, which software must clear.
pub const RDRXCTL_RSC_FIRST_SIZE: u32 = 0x1f << 17;
/// RSCACKC and FCOE_WRFIX, which software must set.
pub const RDRXCTL_REQUIRED: u32 = 3 << 25;
pub const RXCTRL: usize = 0x3000;
pub const RXCTRL_ENABLE: u32 = 1;
/// The sizes of the eight receive packet buffers in bytes.
pub const RXPBSIZE: usize = 0x3c00;
pub const TXPBSIZE: usize = 0xcc00;
/// RAH of entry 0 in the full table of receive addresses, whose entries are 8 bytes apart.
pub const RAH_TABLE: usize = 0xa204;
pub const RECEIVE_ADDRESS_COUNT: usize = 128;
pub const FCTRL: usize = 0x5080;
pub const FCTRL_ALL_MULTICAST: u32 = 1 << 8;
pub const FCTRL_ALL_UNICAST: u32 = 1 << 9;
pub const FCTRL_BROADCAST: u32 = 1 << 10;
pub const MCSTCTRL: usize = 0x5090;
pub const MCSTCTRL_ENABLE: u32 = 1 << 2;
pub const MRQC_RSS: u32 = 1;
pub const SECRXCTRL: usize = 0x8d00;
pub const SECRXCTRL_STOP: u32 = 1 << 1;
pub const SECRXSTAT: usize = 0x8d04;
pub const SECRXSTAT_READY: u32 = 1;
pub const DMATXCTL: usize = 0x4a80;
pub const DMATXCTL_ENABLE: u32 = 1;
/// The most bytes of outstanding send requests, in units of 256.
pub const DTXMXSZRQ: usize = 0x8100;

pub const EICR: usize = 0x0800;
pub const EIAC: usize = 0x0810;
/// For each of the first 24 vectors, the minimum interval between interrupts, in units of 2 µs in bits 11 to 3.
pub const EITR: usize = 0x0820;
pub const EIMS: usize = 0x0880;
pub const EIMC: usize = 0x0888;
pub const EIAM: usize = 0x0890;
pub const GPIE: usize = 0x0898;
/// A read of EICR clears only the causes that are not queues.
pub const GPIE_OTHER_CLEAR_DISABLE: u32 = 1 << 5;
/// Register n has the vectors of receive and send queue 2n in bytes 0 and 1, and of queue 2n + 1 in bytes 2 and 3.
pub const IVAR: usize = 0x0900;

/// The register block of receive queue 0.
pub const RECEIVE_QUEUES: usize = 0x1000;
/// The register block of send queue 0.
pub const SEND_QUEUES: usize = 0x6000;
pub use super::QUEUE_STRIDE;
/// DCA_RXCTRL or DCA_TXCTRL, in a queue's block.
pub const QUEUE_DCA_CONTROL: usize = 0x0c;
/// A reserved bit of DCA_RXCTRL that software must clear, and relaxed ordering of data and header writes.
pub const DCA_RXCTRL_RELAXED_WRITES: u32 = 1 << 12 | 1 << 13 | 1 << 15;
/// Relaxed ordering of descriptor write-backs.
pub const DCA_TXCTRL_RELAXED_WRITES: u32 = 1 << 11;
/// SRRCTL, in a receive queue's block.
pub const QUEUE_SRRCTL: usize = 0x14;
/// A queue without descriptors drops its frames, instead of blocking the other queues.
pub const SRRCTL_DROP: u32 = 1 << 28;

// Counters. A read clears them.
/// The frames dropped because of `SRRCTL_DROP`. A reset assigns all queues to this first counter.
pub const QPRDC: usize = 0x1430;
pub const MPC: usize = 0x3fa0;
pub const CRCERRS: usize = 0x4000;
pub const ILLERRC: usize = 0x4004;
pub const RUC: usize = 0x40a4;
pub const ROC: usize = 0x40ac;
