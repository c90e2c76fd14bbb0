//! Access to memory that another process may modify at any time.

use std::sync::atomic::{Ordering, fence};

use lanai_protocol::BusAddr;
use zerocopy::{FromBytes, IntoBytes};

/// A range of shared memory, which is accessed only by copying. An access outside the range may panic.
pub trait SharedSlice: Copy {
    /// Returns the length in bytes.
    fn size(self) -> usize;
    /// Returns the `len` bytes at `offset`.
    fn subslice(self, offset: usize, len: usize) -> Self;
    /// Copies the bytes at `offset` into `destination`.
    fn copy_out(self, offset: usize, destination: &mut [u8]);
    /// Copies `bytes` to `offset`.
    fn copy_in(self, offset: usize, bytes: &[u8]);
    /// Copies `source`, which must have the same length, into this slice.
    fn copy_from_shared(self, source: Self);
    /// Loads the aligned word at `offset` with acquire ordering.
    fn load_acquire(self, offset: usize) -> u32;
    /// Stores the aligned word at `offset` with release ordering.
    fn store_release(self, offset: usize, word: u32);

    /// Stores `bytes` at `offset` in ascending order, each exactly once and with release ordering.
    fn store_ascending(self, offset: usize, bytes: &[u8]) {
        for (index, byte) in bytes.iter().enumerate() {
            fence(Ordering::Release);
            self.copy_in(offset + index, &[*byte]);
        }
    }

    /// Prefetches the cache line at `offset` for reading. The offset may be outside the slice.
    fn prefetch_read(self, _offset: usize) {}
    /// Prefetches the cache line at `offset` for writing. The offset may be outside the slice.
    fn prefetch_write(self, _offset: usize) {}

    /// Appends the contents to `destination`.
    #[inline]
    fn append_to(self, destination: &mut Vec<u8>) {
        let start = destination.len();
        destination.resize(start + self.size(), 0);
        self.copy_out(0, &mut destination[start..]);
    }

    /// Returns a copy of the value at `offset`.
    #[inline]
    fn read_value<T: FromBytes + IntoBytes>(self, offset: usize) -> T {
        let mut value = T::new_zeroed();
        self.copy_out(offset, value.as_mut_bytes());
        value
    }
}

/// The DMA address space of one PCI function.
pub trait AddressSpace: Copy {
    /// The type through which memory is accessed.
    type Slice: SharedSlice;

    /// Returns the `len` bytes at `address`, if they are mapped for reading.
    fn readable_slice(self, address: BusAddr, len: usize) -> Option<Self::Slice>;
    /// Returns the `len` bytes at `address`, if they are mapped for reading and writing.
    fn writable_slice(self, address: BusAddr, len: usize) -> Option<Self::Slice>;
}

pub(crate) const CACHE_LINE_BYTES: usize = 64;
/// While one message of a stream is copied, the buffers of the message this many positions later are prefetched.
pub(crate) const PREFETCH_DISTANCE: usize = 3;
/// Only the start of a buffer is prefetched, since the hardware prefetcher follows a long copy.
const MAX_PREFETCH_LEN: usize = 1024;

/// Returns the offsets to prefetch in a buffer of `len` bytes: its first cache lines and its last byte.
#[inline]
pub(crate) fn prefetch_offsets(len: usize) -> impl Iterator<Item = usize> {
    (0..len.min(MAX_PREFETCH_LEN)).step_by(CACHE_LINE_BYTES).chain(len.checked_sub(1))
}

/// The payload of a packet or a ring entry.
#[derive(Clone, Copy)]
pub enum Payload<'a, S> {
    /// Bytes in private memory.
    Bytes(&'a [u8]),
    /// Bytes that are still in the sender's buffer.
    Shared(S),
}

impl<S: SharedSlice> Payload<'_, S> {
    /// A payload of zero bytes.
    pub const EMPTY: Self = Payload::Bytes(&[]);

    /// Returns the length in bytes.
    #[inline]
    pub fn size(self) -> usize {
        match self {
            Payload::Bytes(bytes) => bytes.len(),
            Payload::Shared(slice) => slice.size(),
        }
    }

    /// Returns the `len` bytes at `offset`.
    ///
    /// # Panics
    ///
    /// Panics if the range exceeds the payload.
    #[inline]
    pub fn subslice(self, offset: usize, len: usize) -> Self {
        match self {
            Payload::Bytes(bytes) => Payload::Bytes(&bytes[offset..offset + len]),
            Payload::Shared(slice) => Payload::Shared(slice.subslice(offset, len)),
        }
    }

    /// Copies the payload to `destination`, which must have the same length.
    #[inline(always)]
    pub fn copy_to(self, destination: S) {
        match self {
            Payload::Bytes([]) => {}
            Payload::Bytes(bytes) => destination.copy_in(0, bytes),
            Payload::Shared(slice) => destination.copy_from_shared(slice),
        }
    }

    /// Copies the payload to `destination`, which must have the same length, so that the last 8 bytes become visible
    /// after the others.
    ///
    /// A program may poll the last word of an RDMA write, and a bulk copy stores in any order. Every packet of a write
    /// is copied this way, since the last word can start in the second-to-last packet.
    #[inline]
    pub fn copy_to_ordered(self, destination: S) {
        let mut last_word = [0; size_of::<u64>()];
        let body_len = self.size().saturating_sub(last_word.len());
        let last_word = &mut last_word[..self.size() - body_len];
        self.subslice(body_len, last_word.len()).copy_out(last_word);
        self.subslice(0, body_len).copy_to(destination.subslice(0, body_len));
        destination.store_ascending(body_len, last_word);
    }

    /// Copies the payload to `destination`, which must have the same length.
    #[inline]
    pub(crate) fn copy_out(self, destination: &mut [u8]) {
        match self {
            Payload::Bytes(bytes) => destination.copy_from_slice(bytes),
            Payload::Shared(slice) => slice.copy_out(0, destination),
        }
    }

    /// Appends the payload to `destination`.
    #[inline(always)]
    pub fn append_to(self, destination: &mut Vec<u8>) {
        match self {
            Payload::Bytes(bytes) => destination.extend_from_slice(bytes),
            Payload::Shared(slice) => slice.append_to(destination),
        }
    }
}
