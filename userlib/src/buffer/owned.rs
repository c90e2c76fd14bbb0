//! [`Buffer`]: memory that belongs to the application, or to the library while it is posted.

#![allow(unsafe_code)]

use std::any::Any;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use lanai_protocol::BusAddr;

use super::arena::{Arena, Block, DmaMapping};
use super::extent::{DmaAddressSpace, Extent};

/// Memory for one send or receive. It dereferences to a slice of [`len`](slice::len) bytes. A send transmits that
/// slice; a receive may fill the whole [`capacity`](Buffer::capacity), and sets the length.
///
/// The NIC accesses a buffer from [`Adapter::buffer`](crate::Adapter::buffer) by DMA. With the offloaded transport,
/// all other memory is copied through bounce buffers.
pub struct Buffer(Box<BufferFields>);

/// Boxed, so that a buffer moves through queues and results in one register.
struct BufferFields {
    start: NonNull<u8>,
    len: usize,
    capacity: usize,
    mapping: DmaMapping,
    /// `None` if the caller of [`Buffer::from_raw`] keeps the memory valid.
    backing: Option<Backing>,
}

/// The owner of a buffer's memory.
enum Backing {
    Arena(Arc<Arena>),
    /// A box from [`Buffer::from_owner`]. Moving a `Box` would invalidate the pointers into it, so this is a raw
    /// pointer.
    Foreign(NonNull<dyn Any + Send>),
}

// SAFETY: a buffer has exclusive access to its bytes, as a `Box<[u8]>` has, and a foreign owner is `Send`.
unsafe impl Send for Buffer {}
// SAFETY: a shared reference gives read access to the bytes, and no access to a foreign owner.
unsafe impl Sync for Buffer {}

impl BufferFields {
    #[inline]
    fn new(start: NonNull<u8>, len: usize, mapping: DmaMapping, backing: Option<Backing>) -> BufferFields {
        BufferFields { start, len, capacity: len, mapping, backing }
    }

    #[inline]
    fn from_raw(start: *mut u8, len: usize) -> BufferFields {
        BufferFields::new(NonNull::new(start).unwrap_or(NonNull::dangling()), len, DmaMapping::NONE, None)
    }

    #[inline(never)]
    fn release_backing(&mut self) {
        match self.backing.take() {
            Some(Backing::Arena(arena)) => arena.free_block(self.start, self.capacity),
            // SAFETY: the pointer came from a box, and the only buffer that points into the box is being dropped.
            Some(Backing::Foreign(owner)) => drop(unsafe { Box::from_raw(owner.as_ptr()) }),
            None => {}
        }
    }
}

impl Drop for BufferFields {
    #[inline]
    fn drop(&mut self) {
        if self.backing.is_some() {
            self.release_backing();
        }
    }
}

impl Buffer {
    /// Creates a buffer from a value that owns bytes, such as a mapped file. `owner` is dropped with the buffer.
    pub fn from_owner<T: AsMut<[u8]> + Send + 'static>(owner: T) -> Buffer {
        let mut owner = NonNull::from(Box::leak(Box::new(owner)));
        // SAFETY: the pointer is the only one to the box, and the value is not accessed again while `bytes` is in use.
        let bytes = NonNull::from(unsafe { owner.as_mut() }.as_mut());
        let backing = Some(Backing::Foreign(owner));
        Buffer(Box::new(BufferFields::new(bytes.cast(), bytes.len(), DmaMapping::NONE, backing)))
    }

    /// Creates a buffer that borrows the `len` bytes at `start`, without registering or copying them.
    ///
    /// # Safety
    /// The bytes stay valid until the buffer is dropped. They are writable, unless the buffer is used only as the
    /// source of sends. No other code accesses them while the buffer is posted or a slice of it is in use. While the
    /// buffer is registered, the caller synchronizes its own accesses with those of peers. `start` may be null if
    /// `len` is zero.
    #[inline]
    pub unsafe fn from_raw(start: *mut u8, len: usize) -> Buffer {
        Buffer(Box::new(BufferFields::from_raw(start, len)))
    }

    /// Replaces the buffer with [`from_raw`](Self::from_raw)`(start, len)`, without a heap allocation.
    ///
    /// # Safety
    /// As for `from_raw`.
    #[inline]
    pub(crate) unsafe fn rebind_raw(&mut self, start: *mut u8, len: usize) {
        *self.0 = BufferFields::from_raw(start, len);
    }

    /// # Safety
    /// As for [`from_raw`](Self::from_raw), and `mapping` is the DMA mapping of `bytes`.
    pub(super) unsafe fn from_raw_mapped(bytes: NonNull<[u8]>, mapping: DmaMapping) -> Buffer {
        Buffer(Box::new(BufferFields::new(bytes.cast(), bytes.len(), mapping, None)))
    }

    pub(super) fn from_block(Block { arena, offset }: Block, len: usize) -> Buffer {
        let (start, mapping) = (arena.span().at(offset, len).as_ptr(), arena.mapping(offset));
        Buffer(Box::new(BufferFields::new(start, len, mapping, Some(Backing::Arena(arena)))))
    }

    /// Returns the length in bytes of the longest message that the buffer can receive.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.capacity
    }

    /// Sets the length of the slice to `len` bytes. The contents do not change.
    ///
    /// # Panics
    /// If `len` exceeds the capacity.
    #[inline]
    pub fn set_len(&mut self, len: usize) {
        assert!(len <= self.0.capacity, "len is {len}, but the buffer's capacity is {}", self.0.capacity);
        self.0.len = len;
    }

    /// Converts the buffer to a vector. The bytes are copied unless the buffer was created from a vector.
    pub fn into_vec(self) -> Vec<u8> {
        let Some(Backing::Foreign(mut owner)) = self.0.backing else { return self.to_vec() };
        // SAFETY: only this buffer points into the owner, and it creates no slice after the vector has been taken.
        let Some(bytes) = unsafe { owner.as_mut() }.downcast_mut::<Vec<u8>>() else {
            return self.to_vec();
        };
        bytes.truncate(self.0.len);
        std::mem::take(bytes)
    }

    /// Returns the whole capacity, with its bus address in `address_space`.
    ///
    /// # Safety
    /// The buffer is not dropped, dereferenced or returned to the application while the extent, a part of it or its
    /// bus address may still be used: by the caller, a flow, a memory key or the engine.
    #[inline]
    pub(crate) unsafe fn extent(&self, address_space: DmaAddressSpace) -> Extent {
        let BufferFields { start, capacity, mapping, .. } = *self.0;
        let bus_address = match address_space {
            DmaAddressSpace::Process => Some(BusAddr(start.as_ptr().expose_provenance() as u64)),
            DmaAddressSpace::Arenas(allocator) => {
                (allocator == mapping.allocator).then_some(mapping.bus_address)
            }
        };
        // SAFETY: the buffer owns the range, and the caller keeps it valid and unreferenced.
        unsafe { Extent::new(start, capacity, bus_address) }
    }

    /// Returns the whole capacity as a slice.
    #[inline]
    pub(crate) fn capacity_slice_mut(&mut self) -> &mut [u8] {
        // SAFETY: the whole capacity is valid and initialized, and the buffer has exclusive access to it.
        unsafe { std::slice::from_raw_parts_mut(self.0.start.as_ptr(), self.0.capacity) }
    }
}

impl Default for Buffer {
    /// Creates a buffer with a capacity of zero.
    fn default() -> Buffer {
        Buffer(Box::new(BufferFields::from_raw(std::ptr::null_mut(), 0)))
    }
}

impl From<Vec<u8>> for Buffer {
    /// Creates a buffer whose capacity is the length of `bytes`.
    fn from(bytes: Vec<u8>) -> Buffer {
        Buffer::from_owner(bytes)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are valid and initialized. The library creates no slice while the NIC may write to them,
        // and returns the buffer to the application only after the NIC has released it.
        unsafe { std::slice::from_raw_parts(self.0.start.as_ptr(), self.0.len) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.0.start.as_ptr(), self.0.len) }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Buffer({} of {} bytes)", self.0.len, self.0.capacity)
    }
}
