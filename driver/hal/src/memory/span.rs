//! Bounds-checked access to memory that a device or another process may change.
//!
//! A [`Span`] never makes a plain load or store, so the compiler never assumes that its memory is unchanged.
//! Values move by volatile accesses, flags are atomics, and bulk copies are opaque calls into the C library.
//! A concurrent write, by a device, another process or another handle on the same
//! [`MappedRegion`](crate::MappedRegion), can therefore tear a value but cannot cause undefined behaviour. This relies
//! on one assumption, which every userspace driver makes: a volatile integer access to mapped memory has the
//! processor's semantics.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::marker::PhantomData;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering};

use volatile::VolatilePtr;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::arch::copy::{move_bytes, move_words};
use crate::arch::prefetch::prefetch;
use crate::memory::store_observer::report_store;

const CACHE_LINE_SIZE: usize = 64;

/// The atomic integer types that can be placed in shared memory.
pub trait Atomic: sealed::Sealed {}

mod sealed {
    pub trait Sealed {}
}

macro_rules! impl_atomic {
    ($($name:ty),*) => { $(impl sealed::Sealed for $name {} impl Atomic for $name {})* };
}
impl_atomic!(AtomicU8, AtomicU16, AtomicU32, AtomicU64);

/// A borrowed range of shared memory, accessed only with volatile and atomic operations.
///
/// Like a slice, it panics on an offset outside its range. An offset or length from a device or a peer must
/// therefore be checked with [`Span::get`] first.
///
/// It is neither `Send` nor `Sync`, because it can wrap a `&mut [u8]`, which must stay on one thread:
///
/// ```compile_fail,E0277
/// let mut bytes = [0; 8];
/// let span = lanai_hal::Span::from(&mut bytes[..]);
/// std::thread::scope(|scope| drop(scope.spawn(move || span.fill(1))));
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    start: NonNull<u8>,
    len: usize,
    memory: PhantomData<&'a [AtomicU8]>,
}

impl<'a> From<&'a mut [u8]> for Span<'a> {
    #[inline]
    fn from(bytes: &'a mut [u8]) -> Span<'a> {
        Span { len: bytes.len(), start: NonNull::from(bytes).cast(), memory: PhantomData }
    }
}

impl<'a> Span<'a> {
    /// Creates a span of the `len` bytes at `start`.
    ///
    /// # Safety
    /// The bytes stay mapped for `'a`, and no Rust reference to them is used during that time.
    #[inline]
    pub unsafe fn from_raw(start: NonNull<u8>, len: usize) -> Span<'a> {
        Span { start, len, memory: PhantomData }
    }

    /// Returns the length in bytes.
    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// Returns whether the length is 0.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Returns the virtual address of the first byte.
    #[inline]
    pub fn as_ptr(self) -> NonNull<u8> {
        self.start
    }

    /// Returns the `len` bytes at `offset`, or `None` if that range is outside the span.
    #[inline]
    pub fn get(self, offset: usize, len: usize) -> Option<Span<'a>> {
        (offset <= self.len && len <= self.len - offset).then(|| Span {
            // SAFETY: the offset is within the range.
            start: unsafe { self.start.add(offset) },
            len,
            memory: PhantomData,
        })
    }

    /// Returns the `len` bytes at `offset`.
    ///
    /// # Panics
    /// If the range is outside the span.
    #[inline]
    #[track_caller]
    pub fn at(self, offset: usize, len: usize) -> Span<'a> {
        self.get(offset, len).expect("the range is outside the span")
    }

    /// Returns the bytes from `offset` to the end.
    ///
    /// # Panics
    /// If `offset` exceeds the length.
    #[inline]
    #[track_caller]
    pub fn slice_from(self, offset: usize) -> Span<'a> {
        self.at(offset, self.len.wrapping_sub(offset))
    }

    /// Returns the address of the `len` bytes at `offset`, to which the caller is about to store.
    #[inline(always)]
    #[track_caller]
    fn store_target(self, offset: usize, len: usize) -> NonNull<u8> {
        let start = self.at(offset, len).start;
        report_store(start.addr().get());
        start
    }

    #[inline]
    #[track_caller]
    fn aligned_pointer<T>(self, offset: usize) -> NonNull<T> {
        let pointer = self.store_target(offset, size_of::<T>()).cast::<T>();
        assert!(pointer.is_aligned(), "the offset is not aligned for the type");
        pointer
    }

    /// Returns the atomic integer at `offset`.
    ///
    /// # Panics
    /// If it is unaligned or outside the span.
    #[inline]
    #[track_caller]
    pub fn atomic<A: Atomic>(self, offset: usize) -> &'a A {
        // SAFETY: the pointer is in range and aligned. Every bit pattern is a valid atomic, which may change
        // concurrently.
        unsafe { self.aligned_pointer(offset).as_ref() }
    }

    /// Returns the span as a slice of atomic integers, or `None` if it is not aligned for them.
    #[inline]
    pub fn atomics<A: Atomic>(self) -> Option<&'a [A]> {
        let start = self.store_target(0, 0).cast::<A>();
        // SAFETY: as for `atomic`, and the length is rounded down.
        start
            .is_aligned()
            .then(|| unsafe { std::slice::from_raw_parts(start.as_ptr(), self.len / size_of::<A>()) })
    }

    /// Returns a volatile pointer to the device register at `offset`.
    ///
    /// # Panics
    /// If the register is unaligned or outside the span.
    #[inline]
    #[track_caller]
    pub fn register<T: FromBytes + IntoBytes + Copy>(self, offset: usize) -> VolatilePtr<'a, T> {
        // SAFETY: the pointer is in range and aligned, and every bit pattern is a valid `T`.
        unsafe { VolatilePtr::new(self.aligned_pointer(offset)) }
    }

    /// Copies a small `T` from `offset`, reading each byte once.
    ///
    /// # Panics
    /// If the range is outside the span.
    #[inline]
    #[track_caller]
    pub fn read<T: FromBytes + IntoBytes>(self, offset: usize) -> T {
        let mut value = T::new_zeroed();
        let (from, to) = (self.at(offset, size_of::<T>()).start.as_ptr(), value.as_mut_bytes().as_mut_ptr());
        // SAFETY: both ranges hold a `T`.
        unsafe { move_words::<T, true>(from, to) };
        value
    }

    /// Copies the small `value` to `offset`, in ascending address order.
    ///
    /// # Panics
    /// If the range is outside the span.
    #[inline]
    #[track_caller]
    pub fn write<T: IntoBytes + Immutable>(self, offset: usize, value: &T) {
        let to = self.store_target(offset, size_of::<T>()).as_ptr();
        // SAFETY: both ranges hold a `T`.
        unsafe { move_words::<T, false>(value.as_bytes().as_ptr(), to) };
    }

    /// Copies from `offset` into `bytes`.
    ///
    /// # Panics
    /// If the range is outside the span.
    #[inline(always)]
    #[track_caller]
    pub fn read_bytes(self, offset: usize, bytes: &mut [u8]) {
        // SAFETY: the source was checked to hold `bytes`.
        unsafe { move_bytes(self.at(offset, bytes.len()).start.as_ptr(), bytes.as_mut_ptr(), bytes.len()) }
    }

    /// Copies `bytes` to `offset`.
    ///
    /// # Panics
    /// If the range is outside the span.
    #[inline(always)]
    #[track_caller]
    pub fn write_bytes(self, offset: usize, bytes: &[u8]) {
        // SAFETY: the target was checked to hold `bytes`.
        unsafe { move_bytes(bytes.as_ptr(), self.store_target(offset, bytes.len()).as_ptr(), bytes.len()) }
    }

    /// Writes `bytes` at `offset` in ascending address order, each byte once, with aligned release stores. A reader
    /// that sees the last byte therefore sees every earlier write.
    ///
    /// # Panics
    /// If the range is outside the span.
    #[inline]
    #[track_caller]
    pub fn store_ascending(self, mut offset: usize, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let alignment = (self.start.addr().get() + offset).trailing_zeros();
            macro_rules! store {
                ($atomic:ty, $word:ty) => {
                    if let Some((word, rest)) = bytes.split_first_chunk()
                        && alignment >= size_of::<$word>().ilog2()
                    {
                        self.atomic::<$atomic>(offset)
                            .store(<$word>::from_ne_bytes(*word), Ordering::Release);
                        (offset, bytes) = (offset + word.len(), rest);
                        continue;
                    }
                };
            }
            store!(AtomicU64, u64);
            store!(AtomicU32, u32);
            store!(AtomicU16, u16);
            store!(AtomicU8, u8);
        }
    }

    /// Appends the span's contents to `bytes`.
    #[inline(always)]
    pub fn append_to(self, bytes: &mut Vec<u8>) {
        bytes.reserve(self.len);
        // SAFETY: the capacity has been reserved, and the copy initializes the new bytes.
        unsafe {
            move_bytes(self.start.as_ptr(), bytes.as_mut_ptr().add(bytes.len()), self.len);
            bytes.set_len(bytes.len() + self.len);
        }
    }

    /// Returns a copy of the span's contents.
    pub fn to_vec(self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.append_to(&mut bytes);
        bytes
    }

    /// Sets every byte to `byte`.
    #[inline]
    pub fn fill(self, byte: u8) {
        static MEMSET: unsafe extern "C" fn(*mut c_void, c_int, usize) -> *mut c_void = libc::memset;
        // SAFETY: only this range is written. The volatile pointer hides the call from the compiler, as for `memmove`.
        unsafe {
            ptr::read_volatile(&MEMSET)(self.store_target(0, 0).as_ptr().cast(), byte.into(), self.len)
        };
    }

    /// Copies `source` to the start of this span. The two may overlap.
    ///
    /// # Panics
    /// If `source` is longer than this span.
    #[inline(always)]
    #[track_caller]
    pub fn copy_from(self, source: Span<'_>) {
        // SAFETY: the target was checked to hold `source`.
        unsafe { move_bytes(source.start.as_ptr(), self.store_target(0, source.len).as_ptr(), source.len) }
    }

    /// Prefetches the cache line at `offset` for reading. `offset` may be outside the span.
    #[inline]
    pub fn prefetch(self, offset: usize) {
        prefetch(self.start.as_ptr().wrapping_add(offset), false);
    }

    /// Prefetches the cache line at `offset` for writing. `offset` may be outside the span.
    #[inline]
    pub fn prefetch_for_write(self, offset: usize) {
        prefetch(self.start.as_ptr().wrapping_add(offset), true);
    }

    /// Returns the offsets of the span at intervals of one cache line, for prefetching.
    #[inline]
    pub fn cache_line_offsets(self) -> impl Iterator<Item = usize> {
        (0..self.len.div_ceil(CACHE_LINE_SIZE)).map(|line| line * CACHE_LINE_SIZE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::PAGE_SIZE;

    #[test]
    fn store_ascending_writes_exact_range_at_any_alignment() {
        for (offset, len) in (0..16).flat_map(|offset| (0..=16).map(move |len| (offset, len))) {
            let (mut actual, mut expected, bytes) = ([0; 32], [0; 32], Vec::from_iter(1..=len as u8));
            Span::from(&mut actual[..]).store_ascending(offset, &bytes);
            expected[offset..][..len].copy_from_slice(&bytes);
            assert_eq!(actual, expected);
        }
    }

    #[test]
    fn copy_from_writes_exact_range_at_any_distance() {
        let start: Vec<u8> = (0..40_000u32).map(|offset| (offset % 251) as u8).collect();
        for len in (0..40).chain([2048, 2049, 9001]) {
            for to in [0, 99, 100, 101, 116, 100 + PAGE_SIZE + 16, 100 + 4 * PAGE_SIZE + 16, 30_000] {
                let (mut bytes, mut expected) = (start.clone(), start.clone());
                let span = Span::from(&mut bytes[..]);
                span.slice_from(to).copy_from(span.at(100, len));
                expected.copy_within(100..100 + len, to);
                assert!(bytes == expected, "{len} bytes to {to}");
            }
        }
    }
}
