//! The Internet checksum: a 16-bit one's complement sum.

use std::ops::{Add, Sub};

/// A one's complement sum of big-endian 16-bit words, not inverted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sum(pub u16);

impl Sum {
    /// Returns the sum of `bytes`. An odd last byte is padded with zero.
    pub fn of(bytes: &[u8]) -> Sum {
        let (words, remainder) = bytes.as_chunks::<4>();
        let mut last = [0; 4];
        last[..remainder.len()].copy_from_slice(remainder);
        Sum::fold_native(words.iter().chain([&last]).map(|word| u64::from(u32::from_ne_bytes(*word))).sum())
    }

    /// Folds `total`, the arithmetic sum of words that were read in native byte order, to 16 bits.
    #[inline]
    pub fn fold_native(total: u64) -> Sum {
        let half = (total.wrapping_add(total.rotate_left(32)) >> 32) as u32;
        Sum(u16::from_be((half.wrapping_add(half.rotate_left(16)) >> 16) as u16))
    }

    /// Returns the contribution of the same bytes when they start at `offset` in the summed range. An odd offset swaps
    /// the bytes.
    #[inline]
    pub fn at_offset(self, offset: usize) -> Sum {
        Sum(self.0.rotate_left(8 * (offset as u32 & 1)))
    }

    /// Returns the value for a TCP or UDP checksum field. It is never 0, which in UDP means that there is no checksum.
    #[inline]
    pub fn to_checksum_field(self) -> u16 {
        if self.is_valid() { 0xffff } else { !self.0 }
    }

    /// Returns whether this sum, over a range that includes its checksum field, shows a correct checksum.
    #[inline]
    pub fn is_valid(self) -> bool {
        self.0 == 0xffff
    }
}

impl Add for Sum {
    type Output = Sum;

    #[inline]
    fn add(self, other: Sum) -> Sum {
        let (sum, carry) = self.0.overflowing_add(other.0);
        Sum(sum.wrapping_add(carry.into()))
    }
}

impl Sub for Sum {
    type Output = Sum;

    #[inline]
    fn sub(self, other: Sum) -> Sum {
        Sum::add(self, Sum(!other.0))
    }
}
