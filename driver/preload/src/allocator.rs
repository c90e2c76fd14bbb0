//! The library's heap, which is glibc's even if the program replaces `malloc`.
//!
//! An allocator such as jemalloc calls `munmap` while it holds its own lock, and the hook then takes the state's lock.
//! Calling that allocator under the state's lock would invert the order.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout};

unsafe extern "C" {
    fn __libc_memalign(alignment: usize, size: usize) -> *mut u8;
    fn __libc_free(block: *mut u8);
}

struct GlibcAllocator;

#[global_allocator]
static ALLOCATOR: GlibcAllocator = GlibcAllocator;

// SAFETY: `memalign` returns null or an unused block of the requested size and alignment.
unsafe impl GlobalAlloc for GlibcAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the alignment is a power of two.
        unsafe { __libc_memalign(layout.align(), layout.size()) }
    }

    unsafe fn dealloc(&self, block: *mut u8, _: Layout) {
        // SAFETY: `block` comes from `alloc`.
        unsafe { __libc_free(block) }
    }
}
