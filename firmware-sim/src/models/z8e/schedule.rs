//! The relation between the emulator's time and the chip's clock.

use std::time::Duration;

use lanai_protocol::Time;
use lanai_z8e::{Chip, cycles_to_duration};

use super::root_complex::POLL_BUDGET;

/// Timers are exact for this long after an input or output. That covers the vendor's detection of a link change.
const EXACT_PERIOD: Duration = Duration::from_millis(32);
/// After that, they can be late by the further time without activity, divided by this.
const SLACK_DIVISOR: u32 = 16;
// The minimum keeps very short timers from holding up virtual time.
const MIN_TIMER_SLACK: Duration = Duration::from_micros(1);
const MAX_TIMER_SLACK: Duration = Duration::from_millis(32);

/// Decides when a chip's timers are serviced and, in virtual time, how fast it runs.
///
/// The vendor's firmware does its housekeeping every millisecond, which would be most of the cost of an idle card.
#[derive(Default)]
pub(super) struct Schedule {
    last_activity_time: Time,
    /// The time up to which the chip has been told of idle time.
    skipped_time: Time,
    /// In virtual time, when the chip's clock rate permits the next poll.
    resume_time: Time,
}

impl Schedule {
    pub(super) fn new(now: Time) -> Schedule {
        Schedule { last_activity_time: now, skipped_time: now, resume_time: now }
    }

    #[inline]
    pub(super) fn record_activity(&mut self, now: Time) {
        self.last_activity_time = now;
    }

    #[inline]
    fn next_skip_time(&self) -> Time {
        let slack = (self.skipped_time - (self.last_activity_time + EXACT_PERIOD)) / SLACK_DIVISOR;
        self.skipped_time + slack.clamp(MIN_TIMER_SLACK, MAX_TIMER_SLACK)
    }

    /// Advances the clock of `chip` to `now`, if it is idle and the timer slack has passed.
    #[inline]
    pub(super) fn skip_idle_time(&mut self, chip: &mut Chip, now: Time) {
        if now >= self.next_skip_time() {
            // The clock stands still during a read, so that a slow client does not cause the firmware's read timeout.
            if !chip.has_pending_reads() {
                chip.skip_time(now - self.skipped_time);
            }
            self.skipped_time = now;
        }
    }

    /// Returns the time at which the idle `chip` must be polled for a timer.
    pub(super) fn next_timer(&self, chip: &Chip) -> Time {
        chip.time_until_timer()
            .filter(|_| !chip.has_pending_reads())
            .map_or(Time::NEVER, |delay| (self.skipped_time + delay).max(self.next_skip_time()))
    }

    #[inline]
    pub(super) fn resume_time(&self) -> Time {
        self.resume_time
    }

    /// Accounts for a poll of `instruction_count` instructions in virtual time, which passes only while every function
    /// is idle. The chip can get ahead of its clock rate by at most one budget.
    pub(super) fn charge_instructions(&mut self, now: Time, instruction_count: u64) {
        let credit = (now - self.resume_time).min(cycles_to_duration(POLL_BUDGET));
        let start_nanos = now.as_nanos() - credit.as_nanos() as u64;
        self.resume_time = Time::from_nanos(start_nanos) + cycles_to_duration(instruction_count);
    }
}
