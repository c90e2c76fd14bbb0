//! Copies that the compiler cannot treat as plain memory accesses, for memory that can change concurrently.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr;

/// Allows a volatile access to be one instruction at any alignment.
#[derive(Clone, Copy)]
#[repr(C, packed)]
pub(super) struct Unaligned<T>(pub(super) T);

/// Copies `len` bytes between ranges that may overlap.
///
/// From 8 to 32 bytes are copied inline as words. That avoids a call, and a wider load would stall on the word-sized
/// stores that have just written a small message.
///
/// # Safety
/// Both pointers are valid for `len` bytes.
#[inline(always)]
pub(crate) unsafe fn move_bytes(source: *const u8, target: *mut u8, len: usize) {
    // SAFETY: each word is within `len`. All words are read before any is written, so the ranges may overlap.
    unsafe {
        let load = |offset: usize| source.add(offset).cast::<Unaligned<u64>>().read_volatile();
        let store = |offset: usize, word: Unaligned<u64>| store_word(target.add(offset), word.0);
        if (8..=16).contains(&len) {
            let (first, last) = (load(0), load(len - 8));
            store(0, first);
            store(len - 8, last);
        } else if (17..=32).contains(&len) {
            let (first, second, third, last) = (load(0), load(8), load(len - 16), load(len - 8));
            store(0, first);
            store(8, second);
            store(len - 16, third);
            store(len - 8, last);
        } else if len == size_of::<u32>() {
            target.cast::<Unaligned<u32>>().write_volatile(source.cast::<Unaligned<u32>>().read_volatile());
        } else if len > MAX_VECTOR_COPY_LEN && needs_zen_workaround(source, target) {
            move_in_blocks(source, target, len);
        } else {
            memmove(source, target, len);
        }
    }
}

/// Stores `word` with an unaligned volatile access. The compiler would copy a packed value through the stack.
///
/// # Safety
/// `target` is valid for 8 bytes.
#[inline(always)]
unsafe fn store_word(target: *mut u8, word: u64) {
    // SAFETY: the caller guarantees the range.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov [{}], {}", in(reg) target, in(reg) word, options(nostack, preserves_flags));
        #[cfg(not(target_arch = "x86_64"))]
        target.cast::<Unaligned<u64>>().write_volatile(Unaligned(word));
    }
}

/// Calls the C library's `memmove` through a volatile function pointer. The compiler would treat a direct call as plain
/// accesses, which must not race.
///
/// # Safety
/// Both pointers are valid for `len` bytes.
#[inline(always)]
unsafe fn memmove(source: *const u8, target: *mut u8, len: usize) {
    static MEMMOVE: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void = libc::memmove;
    // SAFETY: the caller guarantees both ranges.
    unsafe { ptr::read_volatile(&MEMMOVE)(target.cast(), source.cast(), len) };
}

/// The C library copies up to this many bytes with vector instructions, and more with `rep movsb`.
const MAX_VECTOR_COPY_LEN: usize = 2048;

/// Returns whether `rep movsb` may be slow for these addresses. On AMD Zen 3 and 4 it is ten times slower if the
/// target's page offset is 1 to 31 bytes above the source's, as for a large `malloc` block and a DMA buffer.
#[inline(always)]
fn needs_zen_workaround(source: *const u8, target: *mut u8) -> bool {
    const PAGE_SIZE: usize = 4096;
    (1..32).contains(&(target.addr().wrapping_sub(source.addr()) % PAGE_SIZE)) && is_amd_processor()
}

#[cfg(target_arch = "x86_64")]
fn is_amd_processor() -> bool {
    // CPUID traps in a virtual machine, so the result is cached.
    static IS_AMD: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
        let vendor = std::arch::x86_64::__cpuid(0);
        [vendor.ebx, vendor.edx, vendor.ecx].map(u32::to_le_bytes).as_flattened() == b"AuthenticAMD"
    });
    *IS_AMD
}

#[cfg(not(target_arch = "x86_64"))]
fn is_amd_processor() -> bool {
    false
}

/// Copies in blocks that are too short for the C library to use `rep movsb`.
///
/// # Safety
/// As for [`move_bytes`].
#[inline(never)]
unsafe fn move_in_blocks(source: *const u8, target: *mut u8, len: usize) {
    let is_overlapping = target.addr().abs_diff(source.addr()) < len;
    let block_len = if is_overlapping { len } else { MAX_VECTOR_COPY_LEN };
    for offset in (0..len).step_by(block_len) {
        // SAFETY: the block is within `len`, and overlapping ranges are copied as one block.
        unsafe { memmove(source.add(offset), target.add(offset), block_len.min(len - offset)) }
    }
}

/// Copies a `T` in ascending order, in the widest words that fit. The reads are volatile if `IS_SOURCE_SHARED`, and
/// otherwise the writes are. The size is a constant, so the loops unroll.
///
/// # Safety
/// Both pointers are valid for `size_of::<T>()` bytes.
#[inline(always)]
pub(crate) unsafe fn move_words<T, const IS_SOURCE_SHARED: bool>(source: *const u8, target: *mut u8) {
    let mut offset = 0;
    macro_rules! copy_words {
        ($($word:ty),*) => { $(
            while size_of::<T>() - offset >= size_of::<$word>() {
                // SAFETY: the loop condition keeps the word inside both ranges.
                unsafe {
                    let source = source.add(offset).cast::<Unaligned<$word>>();
                    let target = target.add(offset).cast();
                    if IS_SOURCE_SHARED {
                        ptr::write(target, source.read_volatile());
                    } else {
                        target.write_volatile(*source);
                    }
                }
                offset += size_of::<$word>();
            }
        )* };
    }
    copy_words!(u64, u32, u16, u8);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn move_in_blocks_matches_copy_within_with_and_without_overlap() {
        const LEN: usize = 2 * MAX_VECTOR_COPY_LEN + 1;
        for target_offset in [16, LEN - 1, LEN + 16] {
            let mut actual: Vec<u8> = (0..3 * LEN).map(|index| (index % 251) as u8).collect();
            let mut expected = actual.clone();
            expected.copy_within(..LEN, target_offset);
            let start = actual.as_mut_ptr();
            // SAFETY: both ranges are inside `actual`.
            unsafe { move_in_blocks(start, start.add(target_offset), LEN) };
            assert!(actual == expected, "target offset {target_offset}");
        }
    }
}
