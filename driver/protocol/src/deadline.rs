//! Timeouts that exclude the time in which the waiting process was suspended.

use std::time::Duration;

use crate::Time;

/// A waiter that wakes later than this was suspended, for example by SIGSTOP or a debugger.
const MAX_WAKEUP_LATENCY: Duration = Duration::from_millis(250);
/// The default for the longest sleep between two checks.
const DEFAULT_CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// Returns the duration of a suspension, if a waiter that was to wake at `due` is late enough at `now` to have had one.
pub fn measure_suspension(due: Time, now: Time) -> Option<Duration> {
    Some(now - due).filter(|latency| *latency > MAX_WAKEUP_LATENCY)
}

/// A timeout that counts only running time.
///
/// The waiter calls [`has_expired`](Self::has_expired) whenever it wakes, and sleeps until
/// [`next_check`](Self::next_check) at most. A much longer gap between two checks is a suspension. It is not counted,
/// because the awaited process may have been suspended too.
#[derive(Clone, Copy, Debug)]
pub struct Deadline {
    remaining: Duration,
    check_interval: Duration,
    last_check: Time,
    was_suspended: bool,
}

impl Deadline {
    /// Creates a deadline that expires `timeout` after `now`.
    #[inline]
    pub fn new(now: Time, timeout: Duration) -> Deadline {
        Deadline {
            remaining: timeout,
            check_interval: DEFAULT_CHECK_INTERVAL,
            last_check: now,
            was_suspended: false,
        }
    }

    /// Sets the longest time between two checks.
    #[must_use]
    pub fn with_check_interval(self, check_interval: Duration) -> Deadline {
        Deadline { check_interval, ..self }
    }

    /// Counts the time from the last check to `now`, and returns whether the timeout has expired.
    #[inline]
    pub fn has_expired(&mut self, now: Time) -> bool {
        let is_suspended = measure_suspension(self.last_check + self.check_interval, now).is_some();
        let elapsed = match (is_suspended, self.was_suspended) {
            (false, _) => now - self.last_check,
            (true, false) => Duration::ZERO,
            // A waiter that is late every time must still time out.
            (true, true) => self.check_interval,
        };
        (self.last_check, self.was_suspended) = (now, is_suspended);
        self.remaining = self.remaining.saturating_sub(elapsed);
        self.remaining.is_zero()
    }

    /// Returns the latest time for the next call of [`has_expired`](Self::has_expired).
    #[inline]
    pub fn next_check(&self) -> Time {
        self.last_check + self.remaining.min(self.check_interval)
    }

    /// Returns the part of the timeout that remained at the last check.
    pub fn remaining(&self) -> Duration {
        self.remaining
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// Returns the time at which `deadline` expires for a waiter that always wakes `latency` late.
    fn find_expiry(mut deadline: Deadline, latency: Duration) -> Duration {
        let mut wakeups = std::iter::repeat_with(|| {
            let now = deadline.next_check() + latency;
            deadline.has_expired(now).then_some(now - Time::ZERO)
        });
        wakeups.by_ref().take(1000).flatten().next().expect("the deadline expires")
    }

    #[test]
    fn deadline_expires_after_timeout_when_waiter_runs() {
        for timeout in [Duration::ZERO, SECOND / 1000, 7 * SECOND / 3] {
            assert_eq!(find_expiry(Deadline::new(Time::ZERO, timeout), Duration::ZERO), timeout);
        }
    }

    #[test]
    fn deadline_skips_time_when_waiter_was_suspended() {
        let mut deadline = Deadline::new(Time::ZERO, 2 * SECOND);
        assert!(!deadline.has_expired(Time::ZERO + SECOND / 2));
        assert!(!deadline.has_expired(Time::ZERO + 100 * SECOND));
        assert_eq!(find_expiry(deadline, Duration::ZERO), 100 * SECOND + 3 * SECOND / 2);
    }

    #[test]
    fn deadline_expires_when_waiter_is_always_late() {
        assert!(find_expiry(Deadline::new(Time::ZERO, 2 * SECOND), 10 * SECOND) < 60 * SECOND);
    }
}
