//! The PCI transport (4.1): the vendor capabilities, and the registers that they locate.

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::pci::PciId;

/// The ID of a device that has only the interface of version 1.0 and later.
pub const ID: PciId = PciId { vendor: 0x1af4, device: 0x1041 };
/// The ID of a device that has the legacy interface, and may have the later one too.
pub const TRANSITIONAL_ID: PciId = PciId { vendor: 0x1af4, device: 0x1000 };

/// The value of a vector register that disables the interrupt.
pub const NO_VECTOR: u16 = 0xffff;
/// The ISR bit for used buffers.
pub const ISR_QUEUE: u8 = 1;
/// The ISR bit for a change of the configuration.
pub const ISR_CONFIG: u8 = 2;

/// The register blocks that vendor capabilities locate (4.1.4).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Structure {
    /// The registers in [`common`].
    Common = 1,
    /// The doorbells.
    Notification = 2,
    /// The interrupt status byte.
    Isr = 3,
    /// The registers in [`config`].
    Device = 4,
}

/// The part of a vendor capability after its length byte.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Capability {
    /// The [`Structure`].
    pub structure: u8,
    /// The index of the BAR.
    pub bar: u8,
    /// Zeros.
    pub padding: [u8; 3],
    /// The offset of the structure in the BAR.
    pub offset: U32,
    /// The length of the structure in bytes.
    pub len: U32,
    /// The distance between doorbells in bytes. Only [`Structure::Notification`] has this field.
    pub notify_stride: U32,
}

/// Offsets in the common configuration structure (4.1.4.3), with the specification's names.
#[expect(missing_docs, reason = "the specification describes each register")]
pub mod common {
    pub const DEVICE_FEATURE_SELECT: usize = 0;
    pub const DEVICE_FEATURE: usize = 4;
    pub const DRIVER_FEATURE_SELECT: usize = 8;
    pub const DRIVER_FEATURE: usize = 12;
    pub const CONFIG_MSIX_VECTOR: usize = 16;
    pub const NUM_QUEUES: usize = 18;
    pub const DEVICE_STATUS: usize = 20;
    pub const CONFIG_GENERATION: usize = 21;
    pub const QUEUE_SELECT: usize = 22;
    pub const QUEUE_SIZE: usize = 24;
    pub const QUEUE_MSIX_VECTOR: usize = 26;
    pub const QUEUE_ENABLE: usize = 28;
    pub const QUEUE_NOTIFY_OFF: usize = 30;
    pub const QUEUE_DESC: usize = 32;
    pub const QUEUE_DRIVER: usize = 40;
    pub const QUEUE_DEVICE: usize = 48;
    pub const QUEUE_NOTIFY_DATA: usize = 56;
    pub const QUEUE_RESET: usize = 58;
    pub const LEN: usize = 60;
}

/// Offsets in the network device's configuration (5.1.4), with the specification's names.
#[expect(missing_docs, reason = "the specification describes each register")]
pub mod config {
    pub const MAC: usize = 0;
    pub const STATUS: usize = 6;
    pub const MAX_VIRTQUEUE_PAIRS: usize = 8;
    pub const MTU: usize = 10;
    pub const SPEED: usize = 12;
    pub const DUPLEX: usize = 16;
    pub const RSS_MAX_KEY_SIZE: usize = 17;
    pub const RSS_MAX_INDIRECTION_TABLE_LENGTH: usize = 18;
    pub const SUPPORTED_HASH_TYPES: usize = 20;
    pub const LEN: usize = 24;

    /// The bit of [`STATUS`] that shows that the link is up.
    pub const LINK_UP: u16 = 1;
}
