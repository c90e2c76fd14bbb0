//! Ownership of one packet buffer in DMA memory.

#![allow(unsafe_code)]

use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, Ordering};

use lanai_hal::DmaMemory;
use lanai_protocol::BusAddr;

use super::size_class::{HEADROOM, SizeClass};

/// The part of the headroom that a frame cannot grow into, so that a driver can put a header there.
const DRIVER_HEADROOM: usize = 32;
/// The flag of a buffer that is not in use.
pub(super) const FREE: u8 = u8::MAX;

/// Keeps a buffer allocated until it is dropped, without giving access to its bytes.
#[repr(transparent)]
pub(crate) struct Lease(NonZeroUsize);

impl Lease {
    #[inline]
    fn flag(&self) -> &AtomicU8 {
        // SAFETY: `Storage` has exposed its flags, and is not freed while one is set (see `ORPHANS`).
        unsafe { NonNull::with_exposed_provenance(self.0).as_ref() }
    }

    #[inline]
    fn size_class(&self) -> SizeClass {
        SizeClass::ALL[usize::from(self.flag().load(Ordering::Relaxed))]
    }
}

impl Drop for Lease {
    #[inline]
    fn drop(&mut self) {
        self.flag().store(FREE, Ordering::Release);
    }
}

/// A [`Buffer`] as it was allocated, which is the first 16 bytes of one.
#[repr(C)]
pub(crate) struct NewBuffer {
    start: NonZeroUsize,
    lease: Lease,
}

impl From<NewBuffer> for Buffer {
    #[inline]
    fn from(NewBuffer { start, lease }: NewBuffer) -> Buffer {
        let capacity = lease.size_class().capacity() as u32;
        Buffer { start, lease, capacity, len: capacity }
    }
}

/// Exclusive ownership of one buffer. A driver keeps it, or its lease, while the NIC may access the buffer.
///
/// Addresses are integers with exposed provenance, so that vector instructions can build and move buffers.
#[repr(C)]
pub(crate) struct Buffer {
    start: NonZeroUsize,
    lease: Lease,
    capacity: u32,
    /// The number of bytes in use, which is at most `capacity`.
    len: u32,
}

impl Buffer {
    #[inline]
    fn start(&self) -> NonNull<u8> {
        NonNull::with_exposed_provenance(self.start)
    }

    /// Returns the number of bytes from the start to the end of the buffer.
    #[inline]
    pub(crate) fn capacity(&self) -> usize {
        self.capacity as usize
    }

    /// Returns the number of bytes by which [`Buffer::extend_front`] can move the start.
    #[inline]
    pub(crate) fn headroom(&self) -> usize {
        HEADROOM - DRIVER_HEADROOM + self.lease.size_class().capacity() - self.capacity()
    }

    /// Adds `bytes` bytes of the headroom to the start. Panics if the headroom is smaller.
    #[inline]
    pub(crate) fn extend_front(&mut self, bytes: usize) {
        assert!(bytes <= self.headroom());
        // SAFETY: the headroom is part of the buffer.
        self.start = unsafe { self.start().sub(bytes) }.addr();
        self.capacity += bytes as u32;
        self.len += bytes as u32;
    }

    /// Moves up to `bytes` of the bytes in use from the start to the headroom.
    #[inline]
    pub(crate) fn trim_front(&mut self, bytes: usize) {
        let bytes = bytes.min(self.len as usize);
        // SAFETY: `bytes` is at most the capacity, so the result is inside the buffer.
        self.start = unsafe { self.start().add(bytes) }.addr();
        self.capacity -= bytes as u32;
        self.len -= bytes as u32;
    }

    /// Returns the `LEN` bytes before the start, for a header that a NIC reads or writes together with the frame.
    #[inline]
    pub(crate) fn driver_header<const LEN: usize>(&mut self) -> &mut [u8; LEN] {
        const { assert!(LEN <= DRIVER_HEADROOM) };
        // SAFETY: as for `bytes_mut`. The start is always at least `DRIVER_HEADROOM` bytes into the buffer.
        unsafe { self.start().sub(LEN).cast().as_mut() }
    }

    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: the lease keeps the bytes mapped and unshared, and a driver calls this only while the NIC does not
        // write them.
        unsafe { std::slice::from_raw_parts(self.start().as_ptr(), self.len as usize) }
    }

    #[inline]
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `bytes`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start().as_ptr(), self.len as usize) }
    }

    /// Removes `bytes` bytes from the start of the buffer, such as a pad or header that the NIC wrote before the frame.
    #[inline]
    pub(crate) fn skip(mut self, bytes: usize) -> Buffer {
        let bytes = bytes.min(self.capacity());
        // SAFETY: `bytes` is at most the capacity, so the result is inside the buffer.
        self.start = unsafe { self.start().add(bytes) }.addr();
        self.capacity -= bytes as u32;
        self.len = self.capacity;
        self
    }

    #[inline]
    pub(crate) fn set_len(&mut self, len: usize) {
        self.len = len.min(self.capacity()) as u32;
    }

    /// Prefetches the first cache line in exclusive state. Loading it as shared would add a second transfer when the
    /// buffer is next written.
    #[inline]
    pub(crate) fn prefetch_for_write(&self) {
        lanai_hal::prefetch(self.start().as_ptr(), true);
    }

    /// Prefetches the first cache line in shared state.
    #[inline]
    pub(crate) fn prefetch_for_read(&self) {
        lanai_hal::prefetch(self.start().as_ptr(), false);
    }

    #[inline]
    pub(crate) fn into_lease(self) -> Lease {
        self.lease
    }
}

/// The virtual address range of a pool's memory, and its bus address.
#[derive(Clone, Copy)]
pub(crate) struct DmaRange {
    start: usize,
    len: usize,
    bus_address: BusAddr,
}

impl DmaRange {
    pub(super) fn new(dma: &DmaMemory) -> DmaRange {
        DmaRange {
            start: dma.span().as_ptr().addr().get(),
            len: dma.span().len(),
            bus_address: dma.address(),
        }
    }

    /// Returns whether `buffer` is in this range, and so is mapped for the pool's NIC.
    #[inline]
    pub(crate) fn contains(self, buffer: &Buffer) -> bool {
        buffer.start.get().wrapping_sub(self.start) < self.len
    }

    /// Returns the bus address of `buffer`, which must be in this range.
    #[inline]
    pub(crate) fn bus_address_of(self, buffer: &Buffer) -> BusAddr {
        BusAddr((buffer.start.get() as u64).wrapping_add(self.bus_offset()))
    }

    /// Returns the wrapping difference between a bus address and its virtual address.
    #[inline]
    pub(crate) fn bus_offset(self) -> u64 {
        self.bus_address.0.wrapping_sub(self.start as u64)
    }

    #[cfg(target_arch = "x86_64")]
    pub(crate) fn virtual_addresses(self) -> std::ops::RangeInclusive<usize> {
        self.start..=self.start + self.len - 1
    }
}

/// Free buffers with consecutive flags. Each is allocated when an iterator reaches it.
pub(crate) struct FreeRun<'a> {
    size_class: SizeClass,
    flags: &'a [AtomicU8],
    /// The offset of each buffer from `base`.
    offsets: &'a [u32],
    base: NonNull<u8>,
}

impl<'a> FreeRun<'a> {
    /// # Safety
    /// The caller's pool owns `flags`, which are free. For each of them, `base` plus its entry in `offsets` is the start
    /// of a buffer of `size_class` that overlaps no other, and stays mapped while the flag is set.
    #[inline]
    pub(super) unsafe fn new(
        size_class: SizeClass,
        flags: &'a [AtomicU8],
        offsets: &'a [u32],
        base: NonNull<u8>,
    ) -> FreeRun<'a> {
        FreeRun { size_class, flags, offsets: &offsets[..flags.len()], base }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.flags.len()
    }

    #[inline]
    pub(crate) fn into_buffers(self) -> impl ExactSizeIterator<Item = Buffer> {
        let FreeRun { size_class, flags, offsets, base } = self;
        let capacity = size_class.capacity() as u32;
        flags.iter().zip(offsets).map(move |(flag, offset)| {
            flag.store(size_class as u8, Ordering::Relaxed);
            // SAFETY: the caller of `new` guarantees the buffer.
            let start = unsafe { base.add(*offset as usize) }.addr();
            Buffer { start, lease: Lease(NonNull::from(flag).addr()), capacity, len: capacity }
        })
    }

    /// Returns each buffer with its bus address in `dma_range`.
    #[inline]
    pub(crate) fn into_new_buffers(self, dma_range: DmaRange) -> impl Iterator<Item = (NewBuffer, BusAddr)> {
        self.into_buffers().map(move |buffer| {
            let address = dma_range.bus_address_of(&buffer);
            (NewBuffer { start: buffer.start, lease: buffer.lease }, address)
        })
    }
}

/// The interface for a vector loop, which builds each [`NewBuffer`] itself.
#[cfg(target_arch = "x86_64")]
impl<'a> FreeRun<'a> {
    /// Removes the first `count` buffers, and returns them.
    #[inline]
    pub(crate) fn split_off_front(&mut self, count: usize) -> FreeRun<'a> {
        let front = FreeRun { flags: &self.flags[..count], offsets: &self.offsets[..count], ..*self };
        (self.flags, self.offsets) = (&self.flags[count..], &self.offsets[count..]);
        front
    }

    /// Returns the first buffer's lease as an integer. That of each next buffer is greater by 1.
    #[inline]
    pub(crate) fn first_lease(&self) -> usize {
        self.flags.as_ptr().addr()
    }

    #[inline]
    pub(crate) fn base_address(&self) -> usize {
        self.base.addr().get()
    }

    /// Allocates `LEN` buffers for each item, which is their offsets from [`FreeRun::base_address`].
    #[inline]
    pub(crate) fn claim_groups<const LEN: usize>(self) -> impl Iterator<Item = &'a [u32; LEN]> {
        let (groups, size_class) =
            (self.flags.as_chunks::<LEN>().0.iter().zip(self.offsets.as_chunks().0), self.size_class);
        groups.map(move |(flags, offsets)| {
            flags.iter().for_each(|flag| flag.store(size_class as u8, Ordering::Relaxed));
            offsets
        })
    }
}
