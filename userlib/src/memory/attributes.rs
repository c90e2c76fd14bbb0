//! The handles, attributes and addresses of registered memory.

use lanai_transport::MemoryKey;

/// Identifies a protection domain. A VI or port can use, and gives its peers access to, only regions with its own tag.
/// The default tag has no special rights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ProtectionTag(pub(crate) lanai_transport::ProtectionTag);

/// Identifies a region, locally and to peers. The handle becomes invalid when the region is deregistered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MemoryHandle(pub u32);

impl MemoryHandle {
    #[inline(always)]
    pub(crate) fn key(self) -> MemoryKey {
        MemoryKey(self.0)
    }
}

/// The attributes of a region. The default allows no remote access.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemoryAttributes {
    /// Protection tag. Only VIs and ports with the same tag can access the region.
    pub tag: ProtectionTag,
    /// Whether peers may write to the region.
    pub rdma_write: bool,
    /// Whether peers may read from the region.
    pub rdma_read: bool,
    /// Address of the region's first byte in a [`Segment`] or a [`RemoteAddr`].
    pub base: u64,
}

impl MemoryAttributes {
    /// Allows peers to read and write, through VIs and ports with the default tag.
    pub const SHARED: MemoryAttributes = MemoryAttributes {
        tag: ProtectionTag(lanai_transport::ProtectionTag(0)),
        rdma_write: true,
        rdma_read: true,
        base: 0,
    };
}

/// A range of a local region, for use in a descriptor. It is validated when the descriptor is processed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    /// The region's base address plus the offset of the range.
    pub address: u64,
    /// Handle of the region.
    pub handle: MemoryHandle,
    /// Length in bytes.
    pub len: u32,
}

/// The address of a byte in a peer's region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteAddr {
    /// The region's base address plus the offset of the byte.
    pub address: u64,
    /// Handle of the region.
    pub handle: MemoryHandle,
}

impl RemoteAddr {
    /// Returns the address `byte_count` bytes after this one.
    #[inline]
    pub fn offset(self, byte_count: usize) -> RemoteAddr {
        RemoteAddr { address: self.address.wrapping_add(byte_count as u64), ..self }
    }

    /// Serializes the address and then the handle, both in little-endian byte order.
    pub fn to_bytes(self) -> [u8; 12] {
        let mut bytes = [0; 12];
        bytes[..8].copy_from_slice(&self.address.to_le_bytes());
        bytes[8..].copy_from_slice(&self.handle.0.to_le_bytes());
        bytes
    }

    /// Deserializes the result of [`to_bytes`](Self::to_bytes).
    pub fn from_bytes(bytes: [u8; 12]) -> RemoteAddr {
        let [address @ .., _, _, _, _] = bytes;
        let [_, _, _, _, _, _, _, _, handle @ ..] = bytes;
        RemoteAddr { address: u64::from_le_bytes(address), handle: MemoryHandle(u32::from_le_bytes(handle)) }
    }
}
