//! The vector operations of the checksum copy, for AVX2 and for any processor.
//!
//! There is no AVX-512 version, because it measured 15 to 20% slower than AVX2.

#![allow(unsafe_code)]

use super::copy::Unaligned;

/// The length of one vector in bytes.
pub(crate) const BLOCK_LEN: usize = 32;

/// Operations on one block, as eight 32-bit lanes. A value of the implementing type proves that the processor has the
/// instructions.
pub(crate) trait BlockOps: Copy {
    /// A type of `BLOCK_LEN` bytes for which every bit pattern is valid.
    type Lanes: Copy;

    /// Adds both 16-bit halves of each lane of `block & mask` to the same lane of `totals`.
    fn accumulate(self, totals: Self::Lanes, block: Self::Lanes, mask: Self::Lanes) -> Self::Lanes;

    /// Copies the block at `offset` with volatile accesses, and returns it.
    ///
    /// # Safety
    /// Both pointers are valid for `offset + BLOCK_LEN` bytes.
    unsafe fn copy_block(self, source: *const u8, target: *mut u8, offset: usize) -> Self::Lanes;
}

/// The implementation for any processor.
#[derive(Clone, Copy)]
pub(crate) struct Portable;

impl BlockOps for Portable {
    type Lanes = [u32; BLOCK_LEN / 4];

    #[inline(always)]
    fn accumulate(self, totals: Self::Lanes, block: Self::Lanes, mask: Self::Lanes) -> Self::Lanes {
        let add_halves = |word: u32| (word & 0xffff) + (word >> 16);
        std::array::from_fn(|lane| totals[lane] + add_halves(block[lane] & mask[lane]))
    }

    #[inline(always)]
    unsafe fn copy_block(self, source: *const u8, target: *mut u8, offset: usize) -> Self::Lanes {
        // SAFETY: the caller guarantees both ranges.
        unsafe {
            let block = source.add(offset).cast::<Unaligned<Self::Lanes>>().read_volatile();
            target.add(offset).cast::<Unaligned<Self::Lanes>>().write_volatile(block);
            block.0
        }
    }
}

#[cfg(target_arch = "x86_64")]
pub(crate) mod x86 {
    use std::arch::asm;
    use std::arch::x86_64::*;

    use super::BlockOps;

    /// The implementation for AVX2.
    #[derive(Clone, Copy)]
    pub(crate) struct Avx2(());

    impl Avx2 {
        /// Returns `None` if the processor lacks AVX2.
        #[inline]
        pub(crate) fn detect() -> Option<Avx2> {
            is_x86_feature_detected!("avx2").then_some(Avx2(()))
        }
    }

    impl BlockOps for Avx2 {
        type Lanes = __m256i;

        #[inline(always)]
        fn accumulate(self, totals: __m256i, block: __m256i, mask: __m256i) -> __m256i {
            // SAFETY: `self` proves that the processor has AVX2.
            unsafe {
                let words = _mm256_and_si256(block, mask);
                let low = _mm256_and_si256(words, _mm256_set1_epi32(0xffff));
                _mm256_add_epi32(totals, _mm256_add_epi32(low, _mm256_srli_epi32(words, 16)))
            }
        }

        #[inline(always)]
        unsafe fn copy_block(self, source: *const u8, target: *mut u8, offset: usize) -> __m256i {
            // SAFETY: `self` proves that the processor has AVX2, and the caller guarantees both ranges.
            unsafe { copy_block_avx2(source, target, offset) }
        }
    }

    /// Uses assembly, because the compiler implements an unaligned volatile store with a copy through the stack.
    ///
    /// # Safety
    /// As for [`BlockOps::copy_block`].
    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn copy_block_avx2(source: *const u8, target: *mut u8, offset: usize) -> __m256i {
        let block;
        // SAFETY: the caller guarantees both ranges.
        unsafe {
            asm!(
                "vmovdqu {block}, [{source} + {offset}]",
                "vmovdqu [{target} + {offset}], {block}",
                block = out(ymm_reg) block,
                source = in(reg) source,
                target = in(reg) target,
                offset = in(reg) offset,
                options(nostack, preserves_flags),
            );
        }
        block
    }
}
