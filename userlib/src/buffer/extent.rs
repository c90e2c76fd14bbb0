//! Unowned ranges of posted buffers, and the address spaces in which a transport engine accesses them.

#![allow(unsafe_code)]

use std::ptr::NonNull;

use lanai_hal::Span;
use lanai_protocol::BusAddr;
use lanai_transport::AddressSpace;

use super::arena::AllocatorId;

/// The memory that a transport engine can access directly.
#[derive(Clone, Copy)]
pub(crate) enum DmaAddressSpace {
    /// All memory of this process. The engine runs in the process, and a bus address is a virtual address.
    Process,
    /// The arenas of one allocator.
    Arenas(AllocatorId),
}

/// A range of a posted buffer. The type has no lifetime: the caller of `Buffer::extent` keeps the memory valid.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    start: NonNull<u8>,
    len: usize,
    bus_address: Option<BusAddr>,
}

// SAFETY: the bytes are accessed only through a `Span`, under the adapter's lock.
unsafe impl Send for Extent {}
// SAFETY: as for `Send`.
unsafe impl Sync for Extent {}

impl Extent {
    pub(crate) const EMPTY: Extent = Extent { start: NonNull::dangling(), len: 0, bus_address: None };

    /// # Safety
    /// The `len` bytes at `start` stay valid, and no reference to them exists, while the extent or a part of it is in
    /// use. `bus_address` is their address for the engine, if the engine can access them.
    #[inline(always)]
    pub(super) unsafe fn new(start: NonNull<u8>, len: usize, bus_address: Option<BusAddr>) -> Extent {
        Extent { start, len, bus_address }
    }

    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        self.len
    }

    /// Returns the address at which the engine accesses the range, or `None` if it is not DMA-mapped.
    #[inline(always)]
    pub(crate) fn bus_address(self) -> Option<BusAddr> {
        self.bus_address
    }

    #[inline]
    pub(crate) fn span(&self) -> Span<'_> {
        // SAFETY: by the contract of `new`, the range is valid while the extent is in use.
        unsafe { Span::from_raw(self.start, self.len) }
    }

    /// Returns the `len` bytes at `offset`, or `None` if they are out of bounds.
    #[inline]
    pub(crate) fn get(self, offset: usize, len: usize) -> Option<Extent> {
        let start = self.span().get(offset, len)?.as_ptr();
        let bus_address = self.bus_address.map(|address| address + offset);
        Some(Extent { start, len, bus_address })
    }
}

/// The address space of an engine that runs in this process.
#[derive(Clone, Copy)]
pub(crate) struct ProcessMemory(());

impl ProcessMemory {
    /// # Safety
    /// The value is passed only to an engine whose rings stay mapped, and whose work entries take their addresses
    /// from [`Extent`]s.
    pub(crate) unsafe fn new() -> ProcessMemory {
        ProcessMemory(())
    }
}

impl AddressSpace for ProcessMemory {
    type Slice = Span<'static>;

    #[inline]
    fn readable_slice(self, address: BusAddr, len: usize) -> Option<Span<'static>> {
        let start = NonNull::new(std::ptr::with_exposed_provenance_mut(address.0 as usize))?;
        // SAFETY: by the contract of `new`, the address is in an extent. The engine bounds-checks remote accesses
        // against that extent, and keeps no slice between calls.
        Some(unsafe { Span::from_raw(start, len) })
    }

    #[inline]
    fn writable_slice(self, address: BusAddr, len: usize) -> Option<Span<'static>> {
        self.readable_slice(address, len)
    }
}

/// Copies `source` to `destination` with [`Span`]'s copy routine, which avoids a `memcpy` call for a few words.
///
/// # Panics
/// If the lengths differ.
#[inline(always)]
pub(crate) fn copy_small(destination: &mut [u8], source: &[u8]) {
    assert_eq!(destination.len(), source.len());
    Span::from(destination).write_bytes(0, source);
}
