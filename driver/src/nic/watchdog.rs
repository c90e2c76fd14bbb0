//! Detection of a send queue that has stopped making progress.

use std::time::Duration;

use lanai_protocol::Time;

/// The time between two checks.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// Consecutive checks without a send completion after which the queue is stalled. Checks are counted instead of time,
/// so that a process that was descheduled does not report a stall.
const WATCHDOG_FAILURE_LIMIT: u32 = 3;
/// Polls between two reads of the clock.
const POLLS_PER_CLOCK_READ: u8 = 64;

/// A queue's frame counts at one check.
#[derive(Clone, Copy, Default)]
pub(super) struct Progress {
    pub(super) in_flight_count: usize,
    pub(super) completed_count: u64,
    pub(super) received_count: u64,
}

/// The result of one check.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct WatchdogReport {
    /// No frame has been sent or received since the previous check.
    pub(super) is_idle: bool,
    /// The time for which sends have made no progress, once that exceeds the stall timeout.
    pub(super) stall_duration: Option<Duration>,
}

/// The schedule and the history of one queue's checks.
#[derive(Default)]
pub(super) struct Watchdog {
    poll_count: u8,
    next_check_time: Time,
    last_progress: Progress,
    failure_count: u32,
    stall_timeout: Duration,
}

impl Watchdog {
    /// Sets the minimum duration of a stall. [`WATCHDOG_FAILURE_LIMIT`] applies in addition.
    pub(super) fn set_stall_timeout(&mut self, timeout: Duration) {
        self.stall_timeout = timeout;
    }

    /// Clears the history, and keeps the stall timeout.
    pub(super) fn restart(&mut self) {
        *self = Watchdog { stall_timeout: self.stall_timeout, ..Watchdog::default() };
    }

    /// Counts a poll, and returns whether the caller should read the clock and call [`is_due`](Self::is_due).
    #[inline]
    pub(super) fn count_poll(&mut self) -> bool {
        self.poll_count = self.poll_count.wrapping_add(1);
        self.poll_count.is_multiple_of(POLLS_PER_CLOCK_READ)
    }

    /// Makes the next [`count_poll`](Self::count_poll) return `true`, for a caller that polls rarely.
    pub(super) fn force_next_check(&mut self) {
        self.poll_count = u8::MAX;
    }

    pub(super) fn is_due(&self, now: Time) -> bool {
        now >= self.next_check_time
    }

    /// Returns whether sends are in flight and none has completed since the last check.
    pub(super) fn has_blocked_sends(&self, progress: Progress) -> bool {
        progress.in_flight_count > 0 && progress.completed_count == self.last_progress.completed_count
    }

    /// Records a check at `now`. Blocked sends count as a failure only if `is_link_up`, because a NIC without a link
    /// may hold them.
    pub(super) fn record_check(&mut self, now: Time, progress: Progress, is_link_up: bool) -> WatchdogReport {
        let is_idle = progress.completed_count == self.last_progress.completed_count
            && progress.received_count == self.last_progress.received_count;
        let has_failed = is_link_up && self.has_blocked_sends(progress);
        self.failure_count = if has_failed { self.failure_count + 1 } else { 0 };
        self.poll_count = 0;
        self.next_check_time = now + CHECK_INTERVAL;
        self.last_progress = progress;

        let duration = CHECK_INTERVAL * self.failure_count.saturating_sub(1);
        let is_stalled = self.failure_count >= WATCHDOG_FAILURE_LIMIT && duration >= self.stall_timeout;
        WatchdogReport { is_idle, stall_duration: is_stalled.then_some(duration) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BLOCKED: Progress = Progress { in_flight_count: 5, completed_count: 0, received_count: 0 };

    /// Runs up to 20 checks an hour apart, and returns the number and the duration of the first stall report.
    fn find_stall(
        mut watchdog: Watchdog,
        is_link_up: bool,
        progress: impl Fn(u64) -> Progress,
    ) -> Option<(u64, u64)> {
        (1..=20).find_map(|number| {
            let now = Time::ZERO + Duration::from_secs(3600 * number);
            let report = watchdog.record_check(now, progress(number), is_link_up);
            Some((number, report.stall_duration?.as_secs()))
        })
    }

    #[test]
    fn stall_is_reported_at_third_check_without_completion() {
        assert_eq!(find_stall(Watchdog::default(), true, |_| BLOCKED), Some((3, 2)));
    }

    #[test]
    fn stall_timeout_delays_report_and_survives_restart() {
        let mut watchdog = Watchdog::default();
        watchdog.set_stall_timeout(Duration::from_secs(10));
        watchdog.restart();
        assert_eq!(find_stall(watchdog, true, |_| BLOCKED), Some((11, 10)));
    }

    #[test]
    fn stall_is_not_reported_when_link_is_down_or_sends_complete() {
        assert_eq!(find_stall(Watchdog::default(), false, |_| BLOCKED), None);
        let slow_progress = |number| Progress { completed_count: number / 3, ..BLOCKED };
        assert_eq!(find_stall(Watchdog::default(), true, slow_progress), None);
    }

    #[test]
    fn queue_is_idle_only_without_sends_and_receives() {
        let mut watchdog = Watchdog::default();
        let is_idle = [(0, 0), (1, 0), (1, 1), (1, 1)].map(|(completed_count, received_count)| {
            let progress = Progress { in_flight_count: 0, completed_count, received_count };
            watchdog.record_check(Time::ZERO, progress, true).is_idle
        });
        assert_eq!(is_idle, [true, false, false, true]);
    }
}
