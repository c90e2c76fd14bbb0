//! [`Region`]: registered memory.

use std::mem::ManuallyDrop;
use std::ops::Range;

use lanai_hal::Span;
use lanai_transport::{Cause, MAX_MESSAGE};

use super::attributes::{MemoryAttributes, MemoryHandle, RemoteAddr, Segment};
use crate::adapter::handle::Adapter;
use crate::adapter::shared::REENTRY_MESSAGE;
use crate::buffer::extent::Extent;
use crate::buffer::owned::Buffer;
use crate::error::{Error, Result};

/// Memory that descriptors can refer to and peers can access. Its contents can change at any time, so the only local
/// access is by copy. Dropping a region deregisters it.
pub struct Region {
    adapter: Adapter,
    handle: MemoryHandle,
    attributes: MemoryAttributes,
    extent: Extent,
    /// `None` after deregistration.
    buffer: Option<Buffer>,
}

impl Adapter {
    /// Registers the whole capacity of `buffer`. Peers can access it even while the application makes no calls.
    ///
    /// # Errors
    /// [`Error::TooMany`] if the adapter already has [`MAX_REGIONS`](crate::MAX_REGIONS) regions, and
    /// [`Error::DeviceLost`].
    pub fn register(&self, buffer: impl Into<Buffer>, attributes: MemoryAttributes) -> Result<Region> {
        let buffer = buffer.into();
        let mut state = self.lock();
        let tx = &mut state.tx;
        // SAFETY: the region owns the buffer and never dereferences it. `take_buffer` returns it only after the engine
        // has revoked the key, and the region is not used afterwards.
        #[allow(unsafe_code)]
        let extent = unsafe { buffer.extent(tx.memory.address_space()) };
        let handle = tx.memory.register_region(&mut tx.channel, extent, attributes)?;
        drop(state);
        let region = Region { adapter: self.clone(), handle, attributes, extent, buffer: Some(buffer) };
        self.wait_until_drained();
        self.check_device()?;
        Ok(region)
    }

    /// Registers the borrowed `bytes`, which may be on the stack, for the duration of `body`.
    ///
    /// # Errors
    /// As for [`register`](Self::register).
    pub fn with_region<T>(
        &self,
        bytes: &mut [u8],
        attributes: MemoryAttributes,
        body: impl FnOnce(&Region) -> T,
    ) -> Result<T> {
        // SAFETY: `body` only borrows the region, so the region and its buffer are dropped before the borrow of `bytes`
        // ends, also in a panic. If the region cannot be deregistered, `ScopedRegion` aborts.
        #[allow(unsafe_code)]
        let buffer = unsafe { Buffer::from_raw(bytes.as_mut_ptr(), bytes.len()) };
        let region = ScopedRegion(self.register(buffer, attributes)?);
        Ok(body(&region.0))
    }
}

/// A region over borrowed memory, which must not stay registered if its deregistration is impossible.
struct ScopedRegion(Region);

impl Drop for ScopedRegion {
    fn drop(&mut self) {
        if self.0.adapter.is_locked_by_current_thread() {
            eprintln!("with_region cannot deregister borrowed memory: {REENTRY_MESSAGE}");
            std::process::abort();
        }
    }
}

impl Region {
    /// Returns the handle that identifies the region.
    pub fn handle(&self) -> MemoryHandle {
        self.handle
    }

    /// Returns the length in bytes.
    pub fn size(&self) -> usize {
        self.extent.len()
    }

    /// Returns the region's attributes.
    pub fn attributes(&self) -> MemoryAttributes {
        self.attributes
    }

    /// Changes the region's attributes. After the call returns, no access is allowed on the basis of the old ones.
    ///
    /// # Errors
    /// As for [`Adapter::query_counters`].
    pub fn set_attributes(&mut self, attributes: MemoryAttributes) -> Result<()> {
        let mut state = self.adapter.lock();
        let tx = &mut state.tx;
        tx.memory.set_region_attributes(&mut tx.channel, self.handle, attributes);
        drop(state);
        self.attributes = attributes;
        self.adapter.synchronize_engine()
    }

    /// Returns the address with which a peer accesses the region's first byte.
    pub fn remote(&self) -> RemoteAddr {
        RemoteAddr { address: self.attributes.base, handle: self.handle }
    }

    /// Returns the segment for the byte offsets in `range`.
    pub fn segment(&self, range: Range<usize>) -> Segment {
        let RemoteAddr { address, handle } = self.remote().offset(range.start);
        // An excessive length must stay invalid when it is narrowed to 32 bits.
        Segment { address, handle, len: range.len().min(MAX_MESSAGE + 1) as u32 }
    }

    /// Fills `bytes` from the region, starting at `offset`.
    ///
    /// # Errors
    /// [`Error::Invalid`] if the range is not within the region.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.access_range(offset, bytes.len(), |span| span.read_bytes(0, bytes))
    }

    /// Copies `bytes` to the region, starting at `offset`.
    ///
    /// # Errors
    /// [`Error::Invalid`] if the range is not within the region.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.access_range(offset, bytes.len(), |span| span.write_bytes(0, bytes))
    }

    fn access_range(&self, offset: usize, len: usize, copy: impl FnOnce(Span<'_>)) -> Result<()> {
        let mut state = self.adapter.lock();
        // Remote writes to unmapped memory may still be in the event ring. This does not count as a poll: the progress
        // thread would pause, and peers would wait for an application that accesses the region only occasionally.
        state.make_progress();
        let Some(extent) = self.extent.get(offset, len) else {
            let expected = format!("a range within the region's {} bytes", self.size());
            return Err(Error::invalid("range", format!("{len} bytes at offset {offset}"), expected));
        };
        copy(extent.span());
        Ok(())
    }

    /// Ends all access to the region and returns its memory. A VI with a pending descriptor in the region breaks.
    pub fn deregister(mut self) -> Buffer {
        self.take_buffer().unwrap_or_default()
    }

    fn take_buffer(&mut self) -> Option<Buffer> {
        if self.adapter.is_inherited() {
            return self.buffer.take();
        }
        // If taking the lock panics, peers can still access the memory, so it must not be freed.
        let buffer = ManuallyDrop::new(self.buffer.take()?);
        let key = self.handle.key();
        {
            let state = &mut *self.adapter.lock();
            state.vis.handle_deregistration(&mut state.tx, self.handle);
            state.tx.memory.revoke_key(&mut state.tx.channel, key, Cause::Cancelled);
        }
        // The engine processes work in order, so by then it has also released the descriptors of the broken VIs.
        self.adapter.wait_for_engine(|state| !state.tx.memory.contains_key(key));
        Some(ManuallyDrop::into_inner(buffer))
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.take_buffer();
    }
}
