//! The clock and the four countdown timers.
//!
//! Time is measured in cycles. Each instruction takes one, and the cycles of an idle loop can be skipped.

use std::time::Duration;

/// This gives 300 million instructions a second, which is near the clock rate of the real chip.
const CYCLES_PER_TICK: u64 = 150;
const NANOS_PER_TICK: u64 = 500;
const NEVER: u64 = u64::MAX;
/// The index of the timer whose expiry stops the processor.
pub(crate) const WATCHDOG: usize = 3;

/// Returns the time that the chip takes for `cycle_count` instructions, rounded up.
pub fn cycles_to_duration(cycle_count: u64) -> Duration {
    Duration::from_nanos(cycle_count.saturating_mul(NANOS_PER_TICK).div_ceil(CYCLES_PER_TICK))
}

pub(crate) fn duration_to_cycles(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX).saturating_mul(CYCLES_PER_TICK) / NANOS_PER_TICK
}

/// Returns the value of the clock register at `cycle`.
pub(crate) fn read_clock(cycle: u64) -> u32 {
    (cycle / CYCLES_PER_TICK) as u32
}

/// A set of timers, with one bit for each.
pub(crate) type TimerSet = u8;

pub(crate) struct Timers {
    /// The cycle at which each timer expires, or [`NEVER`] before its first start and once it is in `expired`.
    deadlines: [u64; 4],
    /// A lower bound of `deadlines`.
    next_check: u64,
    expired: TimerSet,
}

impl Timers {
    pub(crate) fn new() -> Timers {
        Timers { deadlines: [NEVER; 4], next_check: NEVER, expired: 0 }
    }

    #[inline]
    pub(crate) fn start(&mut self, index: usize, cycle: u64, tick_count: u32) {
        self.deadlines[index] = cycle + u64::from(tick_count) * CYCLES_PER_TICK;
        self.next_check = self.next_check.min(self.deadlines[index]);
        self.expired &= !(1 << index);
    }

    pub(crate) fn remaining_ticks(&self, index: usize, cycle: u64) -> u32 {
        match self.deadlines[index] {
            NEVER => 0,
            deadline => deadline.saturating_sub(cycle).div_ceil(CYCLES_PER_TICK) as u32,
        }
    }

    /// Returns the timers that have expired at `cycle`.
    #[inline]
    pub(crate) fn expired_at(&self, cycle: u64) -> TimerSet {
        if cycle < self.next_check {
            return self.expired;
        }
        std::hint::cold_path();
        (0..4)
            .fold(self.expired, |expired, index| expired | u8::from(self.deadlines[index] <= cycle) << index)
    }

    /// Records the expiries up to `cycle`, so that [`Timers::expired_at`] is fast and [`Timers::next_deadline`] is
    /// in the future.
    #[inline]
    pub(crate) fn collect_expired(&mut self, cycle: u64) {
        if cycle >= self.next_check {
            std::hint::cold_path();
            self.expired = self.expired_at(cycle);
            self.deadlines = self.deadlines.map(|deadline| if deadline <= cycle { NEVER } else { deadline });
            self.next_check = self.next_deadline(0).unwrap_or(NEVER);
        }
    }

    /// Returns the cycle of the next expiry of a timer that is not in `excluded`.
    pub(crate) fn next_deadline(&self, excluded: TimerSet) -> Option<u64> {
        let included = (0..4).filter(|index| excluded >> index & 1 == 0);
        included.map(|index| self.deadlines[index]).min().filter(|deadline| *deadline != NEVER)
    }

    /// Delays the expiry of `timers` by `cycle_count`.
    pub(crate) fn postpone(&mut self, timers: TimerSet, cycle_count: u64) {
        for index in (0..4).filter(|index| timers >> index & 1 != 0) {
            self.deadlines[index] = self.deadlines[index].saturating_add(cycle_count);
        }
    }
}
