//! The simulator's time base. It counts picoseconds, because a byte at 10 Gb/s lasts less than a nanosecond.

use std::time::Duration;

use lanai_protocol::Time;

use crate::units::Rate;

pub(super) type Picoseconds = i64;

/// The time of an event that is not scheduled.
pub(super) const NEVER: Picoseconds = Picoseconds::MAX;

/// The precision of [`ByteTime`]. The byte time at 1 kb/s, the minimum rate, must fit in 64 bits.
const FRACTION_BITS: u32 = 30;

/// Converts `duration`, saturating at half of the range so that adding a delay cannot overflow.
#[inline]
pub(super) fn to_picoseconds(duration: Duration) -> Picoseconds {
    duration.as_nanos().saturating_mul(1000).min(Picoseconds::MAX as u128 / 2) as Picoseconds
}

/// Converts a simulator time to the caller's time, rounding up to a nanosecond.
#[inline]
pub(super) fn to_time(picoseconds: Picoseconds) -> Time {
    Time::from_nanos((picoseconds as u64).div_ceil(1000))
}

/// The duration of one byte on a link, in fixed-point picoseconds with [`FRACTION_BITS`] fraction bits.
#[derive(Clone, Copy)]
pub(super) struct ByteTime(u64);

impl ByteTime {
    pub(super) fn new(rate: Rate) -> ByteTime {
        ByteTime(((8_000_000_000_000 << FRACTION_BITS) / u128::from(rate.bits_per_second())) as u64)
    }

    /// Returns the duration of `byte_count` bytes, rounded once for all of them.
    #[inline]
    pub(super) fn duration_of(self, byte_count: u64) -> Picoseconds {
        let fixed_point = u128::from(byte_count) * u128::from(self.0);
        ((fixed_point + (1 << (FRACTION_BITS - 1))) >> FRACTION_BITS) as Picoseconds
    }

    /// Returns the smallest number of bytes that lasts at least `duration`.
    pub(super) fn bytes_in(self, duration: Picoseconds) -> u64 {
        ((duration as u128) << FRACTION_BITS).div_ceil(self.0.into()) as u64
    }
}
