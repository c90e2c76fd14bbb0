//! The layouts of split rings (2.7) and packed rings (2.8).

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Descriptor flag: the chain continues.
pub const NEXT: u16 = 1;
/// Descriptor flag: the device writes the buffer.
pub const WRITE: u16 = 2;
/// Descriptor flag: the buffer is a table of descriptors.
pub const INDIRECT: u16 = 4;
/// Packed descriptor flag: the wrap counter of the side that wrote the descriptor.
pub const AVAIL: u16 = 1 << 7;
/// Packed descriptor flag: differs from [`AVAIL`] in an available descriptor, and equals it in a used one.
pub const USED: u16 = 1 << 15;

/// The offset of the flags in a split queue's available and used rings.
pub const FLAGS_OFFSET: usize = 0;
/// The offset of the free-running index in those rings.
pub const INDEX_OFFSET: usize = 2;
/// The offset of their entries, which are followed by the event index for the other ring.
pub const ENTRIES_OFFSET: usize = 4;

/// The value of a ring's flags, or of a packed queue's event flags, that suppresses notifications.
pub const SUPPRESS: u16 = 1;
/// The value of a packed queue's event flags that requests a notification for one descriptor.
pub const EVENT_AT_DESCRIPTOR: u16 = 2;

/// A descriptor of a split ring.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct SplitDescriptor {
    /// The bus address of the buffer.
    pub address: U64,
    /// The length of the buffer in bytes.
    pub len: U32,
    /// [`NEXT`], [`WRITE`] and [`INDIRECT`].
    pub flags: U16,
    /// The index of the next descriptor, if `flags` has [`NEXT`].
    pub next: U16,
}

/// A descriptor of a packed ring.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct PackedDescriptor {
    /// The bus address of the buffer.
    pub address: U64,
    /// The length of the buffer, or the number of bytes that the device has written.
    pub len: U32,
    /// The driver's identifier, which is valid in the last descriptor of a chain.
    pub id: U16,
    /// The descriptor flags.
    pub flags: U16,
}

/// An entry of a split queue's used ring.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct UsedEntry {
    /// The index of the chain's first descriptor.
    pub head: U32,
    /// The number of bytes that the device has written.
    pub written_len: U32,
}

/// Returns the offset of the event index in the available ring of a queue with `size` entries.
pub const fn used_event_offset(size: usize) -> usize {
    ENTRIES_OFFSET + size_of::<u16>() * size
}

/// Returns the offset of the event index in the used ring of a queue with `size` entries.
pub const fn available_event_offset(size: usize) -> usize {
    ENTRIES_OFFSET + size_of::<UsedEntry>() * size
}
