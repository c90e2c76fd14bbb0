//! Copies bytes and computes their Internet checksum in one pass.

#![allow(unsafe_code)]

use lanai_protocol::checksum::Sum;

use crate::Span;
use crate::arch::simd::{BLOCK_LEN, BlockOps, Portable};

/// The longest copy for which the total of the 16-bit words fits 32 bits.
const MAX_LEN: usize = 128 << 10;

/// An implementation of [`Span::copy_with_checksum`] for one instruction set.
pub trait ChecksumCopier: Copy {
    /// Copies `source` to the start of `target`, and returns its sum. `next` is the target and the source of the
    /// following copy, which are prefetched meanwhile.
    ///
    /// # Panics
    /// If `source` is longer than `target` or than 128 KiB.
    fn copy(self, target: Span<'_>, source: Span<'_>, next: Option<(Span<'_>, Span<'_>)>) -> Sum;
}

/// A loop of checksum copies, which is compiled once for each instruction set with the copy inlined.
pub trait ChecksumCopyJob {
    /// The result of the loop.
    type Output;

    /// Runs the loop. It must be `#[inline(always)]` to be compiled with the copier's target features.
    fn run(self, copier: impl ChecksumCopier) -> Self::Output;
}

/// Runs `job` with the fastest copier that the processor supports.
#[inline]
pub fn with_checksum_copier<J: ChecksumCopyJob>(job: J) -> J::Output {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = crate::arch::simd::x86::Avx2::detect() {
        // SAFETY: `avx2` proves that the processor has AVX2.
        return unsafe { run_with_avx2(job, avx2) };
    }
    job.run(Portable)
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn run_with_avx2<J: ChecksumCopyJob>(job: J, copier: impl ChecksumCopier) -> J::Output {
    job.run(copier)
}

struct SingleCopy<'a> {
    target: Span<'a>,
    source: Span<'a>,
}

impl ChecksumCopyJob for SingleCopy<'_> {
    type Output = Sum;

    #[inline(always)]
    fn run(self, copier: impl ChecksumCopier) -> Sum {
        copier.copy(self.target, self.source, None)
    }
}

impl Span<'_> {
    /// Copies `source` to the start of this span, and returns its sum.
    ///
    /// # Panics
    /// If `source` is longer than this span or than 128 KiB.
    #[inline]
    #[track_caller]
    pub fn copy_with_checksum(self, source: Span<'_>) -> Sum {
        with_checksum_copier(SingleCopy { target: self, source })
    }
}

/// Copies blocks that are aligned in the target. The first and the last block overlap their neighbours, and a mask
/// keeps the overlapping bytes from being summed twice.
impl<B: BlockOps> ChecksumCopier for B {
    #[inline(always)]
    fn copy(self, target: Span<'_>, source: Span<'_>, next: Option<(Span<'_>, Span<'_>)>) -> Sum {
        const { assert!(size_of::<B::Lanes>() == BLOCK_LEN) };
        /// Each `BLOCK_LEN`-byte slice of this table is a mask that selects a prefix, nothing or a suffix of a block.
        const MASKS: [u8; 3 * BLOCK_LEN] =
            zerocopy::transmute!([[0xffu8; BLOCK_LEN], [0; BLOCK_LEN], [0xff; BLOCK_LEN]]);

        let len = source.len();
        assert!(len <= MAX_LEN.min(target.len()), "the source is longer than the target or than 128 KiB");
        if len < BLOCK_LEN {
            let bytes = &mut [0; BLOCK_LEN][..len];
            source.read_bytes(0, bytes);
            target.write_bytes(0, bytes);
            return Sum::of(bytes);
        }

        // SAFETY: the slice is one block long, and every bit pattern is a valid `Lanes`.
        let mask_at = |start: usize| unsafe {
            MASKS[start..][..BLOCK_LEN].as_ptr().cast::<B::Lanes>().read_unaligned()
        };
        let (full_mask, mut totals) = (mask_at(0), mask_at(BLOCK_LEN));
        let (source_start, target_start) = (source.as_ptr().as_ptr(), target.as_ptr().as_ptr());
        let mut copy_block = |offset: usize, mask| {
            // SAFETY: both spans have `len` bytes, and each call below has `offset + BLOCK_LEN <= len`.
            let block = unsafe { self.copy_block(source_start, target_start, offset) };
            totals = self.accumulate(totals, block, mask);
        };
        // Every block starts at an even offset, so that all of them pair the bytes into the same words.
        let even_len = len & !1;
        let mut offset = BLOCK_LEN - ((target_start.addr() % BLOCK_LEN) & !1);
        copy_block(0, mask_at(BLOCK_LEN - offset));
        if let Some((next_target, next_source)) = next {
            // Prefetch one line of `next_target` and `next_source` per line copied. Issuing all prefetches at once
            // would exceed the processor's limit on outstanding cache misses.
            while offset + 2 * BLOCK_LEN < even_len {
                next_target.prefetch_for_write(offset + 2 * BLOCK_LEN);
                next_source.prefetch(offset + 2 * BLOCK_LEN);
                copy_block(offset, full_mask);
                copy_block(offset + BLOCK_LEN, full_mask);
                offset += 2 * BLOCK_LEN;
            }
        }
        while offset + BLOCK_LEN < even_len {
            copy_block(offset, full_mask);
            offset += BLOCK_LEN;
        }
        copy_block(even_len - BLOCK_LEN, mask_at(BLOCK_LEN + even_len - offset));

        let mut last_word = [0; 2];
        if even_len < len {
            last_word[0] = source.read(even_len);
            target.write(even_len, &last_word[0]);
        }
        // SAFETY: both types have `BLOCK_LEN` bytes, and every bit pattern is valid for them.
        let totals: [u32; BLOCK_LEN / 4] = unsafe { std::mem::transmute_copy(&totals) };
        Sum::fold_native((totals.iter().sum::<u32>() + u32::from(u16::from_ne_bytes(last_word))).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A copy that prefetches for half of the target addresses.
    struct PrefetchingCopy<'a>(SingleCopy<'a>);

    impl ChecksumCopyJob for PrefetchingCopy<'_> {
        type Output = Sum;

        fn run(self, copier: impl ChecksumCopier) -> Sum {
            let SingleCopy { target, source } = self.0;
            copier.copy(target, source, (target.as_ptr().addr().get() & 4 == 0).then_some((target, source)))
        }
    }

    #[test]
    fn checksum_copy_writes_exact_range_and_returns_sum_with_every_instruction_set() {
        let mut random = fastrand::Rng::with_seed(1);
        let random_bytes: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(MAX_LEN + 64).collect();
        for data in [random_bytes, vec![0xff; MAX_LEN + 64]] {
            for len in (0..200).chain([1499, 1500, 9001, MAX_LEN]) {
                let (source_offset, target_offset) = (random.usize(..64), random.usize(..64));
                let bytes = &data[source_offset..][..len];
                let words =
                    bytes.chunks(2).map(|pair| u16::from_be_bytes([pair[0], *pair.get(1).unwrap_or(&0)]));
                let expected = words.map(Sum).fold(Sum(0), |total, word| total + word);
                for is_portable in [false, true] {
                    let (mut target, mut source) = (vec![7; len + 128], data[..source_offset + len].to_vec());
                    let job = PrefetchingCopy(SingleCopy {
                        target: Span::from(&mut target[target_offset..]),
                        source: Span::from(&mut source[source_offset..]),
                    });
                    let sum = if is_portable { job.run(Portable) } else { with_checksum_copier(job) };
                    assert_eq!((sum, Sum::of(bytes)), (expected, expected), "{len} bytes");
                    assert_eq!(
                        target,
                        [&vec![7; target_offset], bytes, &vec![7; 128 - target_offset]].concat()
                    );
                }
            }
        }
    }
}
