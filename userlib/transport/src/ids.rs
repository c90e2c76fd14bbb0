//! Identifiers and access rights. The library allocates all identifiers.

use std::fmt;

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The library's identifier of a send flow. Identifiers are dense, and are reused after a flow is closed.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, FromBytes, IntoBytes, Immutable,
)]
#[repr(transparent)]
pub struct FlowId(pub u32);

impl FlowId {
    /// Returns the identifier of the flow table entry at `index`.
    #[inline]
    pub const fn from_index(index: usize) -> FlowId {
        FlowId(index as u32)
    }

    /// Returns the index of the flow in a flow table.
    #[inline]
    pub const fn index(self) -> usize {
        self.0 as usize
    }
}

impl fmt::Display for FlowId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// The key of a registered region or a sink buffer: a table index in the low bits, and a generation above them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct MemoryKey(pub u32);

impl MemoryKey {
    /// Number of low bits that hold the table index.
    pub const INDEX_BITS: u32 = 18;

    /// Returns the index of the key in a region table.
    #[inline]
    pub const fn index(self) -> usize {
        (self.0 & ((1 << Self::INDEX_BITS) - 1)) as usize
    }
}

impl fmt::Display for MemoryKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:#x}", self.0)
    }
}

/// A protection domain. A peer can access a region only through an endpoint that has the region's tag.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct ProtectionTag(pub u32);

bitflags::bitflags! {
    /// The remote accesses that a region or an endpoint permits.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct AccessFlags: u8 {
        /// RDMA read.
        const READ = 1;
        /// RDMA write.
        const WRITE = 2;
    }
}

impl AccessFlags {
    /// Returns the flags with [`READ`](Self::READ) set to `can_read` and [`WRITE`](Self::WRITE) to `can_write`.
    #[inline]
    pub fn new(can_read: bool, can_write: bool) -> AccessFlags {
        let mut flags = AccessFlags::empty();
        flags.set(AccessFlags::READ, can_read);
        flags.set(AccessFlags::WRITE, can_write);
        flags
    }
}

/// The index of a VI in a VI table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub struct ViIndex(pub u16);

impl ViIndex {
    /// Returns the index as a `usize`.
    #[inline]
    pub const fn index(self) -> usize {
        self.0 as usize
    }
}

/// A port, or one connection of a VI, on one PCI function.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Endpoint(pub u32);

impl Endpoint {
    /// The port of the library's connection manager, which is also the target of all replies.
    pub const MANAGER: Endpoint = Endpoint(0x1_0000);
    /// The port of the engine's offload handler.
    pub const OFFLOAD: Endpoint = Endpoint(0x1_0001);
    const VI_BIT: u32 = 1 << 31;

    /// Returns the endpoint of the application port `number`.
    #[inline]
    pub const fn port(number: u16) -> Endpoint {
        Endpoint(number as u32)
    }

    /// Returns the endpoint of one connection of the VI at `index`. Each connection has a new `generation`, so that
    /// the packets of earlier connections do not match. Only the low 15 bits of `generation` are kept.
    #[inline]
    pub const fn vi(index: ViIndex, generation: u16) -> Endpoint {
        Endpoint(Self::VI_BIT | (generation as u32) << 16 | index.0 as u32)
    }

    /// Returns whether the endpoint is a VI.
    #[inline]
    pub const fn is_vi(self) -> bool {
        self.0 & Self::VI_BIT != 0
    }

    /// Returns the index of the VI, or `None` for a port.
    #[inline]
    pub const fn vi_index(self) -> Option<ViIndex> {
        if self.is_vi() { Some(ViIndex(self.0 as u16)) } else { None }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:#x}", self.0)
    }
}
