//! The [`SharedSlice`] that both backends use. `Span` and `sync` come from the parent module, so that the loom tests
//! can substitute mocks.

use zerocopy::{FromBytes, IntoBytes};

use super::Span;
use super::sync::atomic::{AtomicU32, Ordering};
use crate::memory::SharedSlice;

impl SharedSlice for Span<'_> {
    #[inline]
    fn size(self) -> usize {
        self.len()
    }

    #[inline]
    fn subslice(self, offset: usize, len: usize) -> Self {
        self.at(offset, len)
    }

    #[inline]
    fn copy_out(self, offset: usize, destination: &mut [u8]) {
        self.read_bytes(offset, destination);
    }

    #[inline(always)]
    fn append_to(self, destination: &mut Vec<u8>) {
        Span::append_to(self, destination);
    }

    #[inline(always)]
    fn copy_in(self, offset: usize, bytes: &[u8]) {
        self.write_bytes(offset, bytes);
    }

    #[inline]
    fn copy_from_shared(self, source: Self) {
        self.copy_from(source);
    }

    #[inline(always)]
    fn load_acquire(self, offset: usize) -> u32 {
        self.atomic::<AtomicU32>(offset).load(Ordering::Acquire)
    }

    #[inline(always)]
    fn store_release(self, offset: usize, word: u32) {
        self.atomic::<AtomicU32>(offset).store(word, Ordering::Release);
    }

    #[inline]
    fn store_ascending(self, offset: usize, bytes: &[u8]) {
        Span::store_ascending(self, offset, bytes);
    }

    #[inline]
    fn prefetch_read(self, offset: usize) {
        self.prefetch(offset);
    }

    #[inline]
    fn prefetch_write(self, offset: usize) {
        self.prefetch_for_write(offset);
    }

    #[inline]
    fn read_value<T: FromBytes + IntoBytes>(self, offset: usize) -> T {
        self.read(offset)
    }
}
