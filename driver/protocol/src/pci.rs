//! The PCI definitions that drivers and device models share.

/// The size of PCI Express configuration space in bytes.
pub const CONFIG_SIZE: usize = 4096;
/// Offset of the vendor id; the device id follows it.
pub const VENDOR_ID: usize = 0x00;
/// Offset of the command register.
pub const COMMAND: usize = 0x04;
/// Offset of the status register.
pub const STATUS: usize = 0x06;
/// Offset of the first base address register.
pub const BAR0: usize = 0x10;
/// Offset of the pointer to the first capability.
pub const CAPABILITIES: usize = 0x34;

/// Command register: the function responds to I/O accesses.
pub const IO_SPACE: u16 = 1 << 0;
/// Command register: the function responds to memory accesses.
pub const MEMORY_SPACE: u16 = 1 << 1;
/// Command register: the function may start DMA.
pub const BUS_MASTER: u16 = 1 << 2;
/// Command register: the function must not drive its interrupt pin.
pub const INTX_DISABLE: u16 = 1 << 10;

/// The MSI capability. Offsets are relative to its start.
pub mod msi {
    /// The capability id.
    pub const ID: u8 = 0x05;
    /// Offset of the 16-bit message control register.
    pub const CONTROL: usize = 2;
    /// Control register: MSI is enabled.
    pub const ENABLE: u16 = 1 << 0;
    /// Control register: the base-2 logarithm of the number of enabled vectors.
    pub const MULTIPLE_ENABLE: u16 = 7 << 4;
    const ADDRESS_64: u16 = 1 << 7;
    const PER_VECTOR_MASKING: u16 = 1 << 8;

    /// Returns the offset of the 32 mask bits, if the control register value `control` has per-vector masking.
    pub fn mask_offset(control: u16) -> Option<usize> {
        (control & PER_VECTOR_MASKING != 0).then_some(if control & ADDRESS_64 == 0 { 0x0c } else { 0x10 })
    }
}

/// The MSI-X capability and table. Capability offsets are relative to its start.
pub mod msix {
    /// The capability id.
    pub const ID: u8 = 0x11;
    /// Offset of the 16-bit message control register.
    pub const CONTROL: usize = 2;
    /// Offset of the table's [`Location`].
    pub const TABLE: usize = 4;
    /// Offset of the pending bit array's [`Location`].
    pub const PENDING_BITS: usize = 8;
    /// Control register: MSI-X is enabled.
    pub const ENABLE: u16 = 1 << 15;
    /// Control register: every vector is masked.
    pub const FUNCTION_MASK: u16 = 1 << 14;
    /// The size of a table entry in bytes.
    pub const ENTRY_SIZE: usize = 16;
    /// The mask bit in the first byte of an entry's vector control word.
    pub const VECTOR_MASKED: u8 = 1;

    /// Returns the number of table entries in the control register value `control`.
    pub fn vector_count(control: u16) -> usize {
        usize::from(control & 0x7ff) + 1
    }

    /// Returns the offset in the table of the vector control word of `vector`.
    pub fn vector_control_offset(vector: usize) -> usize {
        vector * ENTRY_SIZE + 12
    }

    /// The location of the table or of the pending bit array.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Location {
        /// The BAR's index.
        pub bar: u8,
        /// The offset in that BAR.
        pub offset: usize,
    }

    impl Location {
        /// Returns `offset` relative to this location, if `offset` in `bar` is within the `len` bytes that start here.
        pub fn index_of(self, bar: u8, offset: usize, len: usize) -> Option<usize> {
            offset.checked_sub(self.offset).filter(|index| bar == self.bar && *index < len)
        }
    }

    impl From<u32> for Location {
        fn from(register: u32) -> Location {
            Location { bar: (register & 7) as u8, offset: (register & !7) as usize }
        }
    }
}

/// The vendor and device ids of a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PciId {
    /// The vendor id.
    pub vendor: u16,
    /// The device id.
    pub device: u16,
}

impl std::fmt::Display for PciId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:04x}:{:04x}", self.vendor, self.device)
    }
}

/// An address space of a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
pub enum Region {
    /// The BAR with this index, from 0 to 5.
    #[strum(to_string = "BAR{0}")]
    Bar(u8),
    /// Configuration space.
    #[strum(to_string = "configuration space")]
    Config,
}

/// An interrupt mechanism. A function has at most one enabled. The values are the type indices of VFIO and vfio-user.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::FromRepr)]
#[repr(u32)]
pub enum InterruptKind {
    /// The shared, level-triggered pin.
    Intx = 0,
    /// Message-signalled interrupts.
    Msi = 1,
    /// Message-signalled interrupts with a table of vectors.
    MsiX = 2,
}

bitflags::bitflags! {
    /// The permissions of a DMA mapping. The bits are those of VFIO and vfio-user.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Access: u32 {
        /// The device may read.
        const READ = 1;
        /// The device may write.
        const WRITE = 2;
        /// The device may read and write.
        const READ_WRITE = 3;
    }
}
