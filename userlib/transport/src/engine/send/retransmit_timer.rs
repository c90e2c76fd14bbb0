//! The timer that triggers probes, with exponential backoff, and detects an unresponsive peer.

use std::time::Duration;

use lanai_protocol::{Time, measure_suspension};

use crate::limits::DEFAULT_PEER_TIMEOUT;

/// The backoff is limited so that about this many probes are sent in a peer timeout, or in the default peer timeout if
/// that is shorter.
const PROBES_PER_TIMEOUT: u32 = 32;
/// Minimum number of expirations without progress before a flow can time out.
const MIN_EXPIRATION_COUNT: u8 = 8;
const MAX_BACKOFF_EXPONENT: u8 = 16;

pub(super) struct RetransmitTimer {
    deadline: Time,
    /// Start of the peer timeout. It advances by the duration of each suspension of this process, such as by SIGSTOP.
    wait_start: Time,
    /// Number of expirations since the backoff was last reset.
    expiration_count: u8,
}

impl RetransmitTimer {
    pub(super) fn new(now: Time) -> RetransmitTimer {
        RetransmitTimer { deadline: Time::NEVER, wait_start: now, expiration_count: 0 }
    }

    /// Returns the next expiration time, which is [`Time::NEVER`] while the timer is stopped.
    #[inline]
    pub(super) fn deadline(&self) -> Time {
        self.deadline
    }

    /// Returns the time since the last call of [`restart_wait`](Self::restart_wait), excluding suspensions.
    pub(super) fn wait_time(&self, now: Time) -> Duration {
        now - self.wait_start
    }

    /// Restarts the peer timeout.
    #[inline]
    pub(super) fn restart_wait(&mut self, now: Time) {
        self.wait_start = now;
    }

    #[inline]
    pub(super) fn reset_backoff(&mut self) {
        self.expiration_count = 0;
    }

    /// Sets the deadline to `retransmission_timeout` from `now`, doubled for each expiration without progress.
    #[inline]
    pub(super) fn start(&mut self, now: Time, retransmission_timeout: Duration, peer_timeout: Duration) {
        let interval = if self.expiration_count == 0 {
            retransmission_timeout
        } else {
            let max_interval = peer_timeout.min(DEFAULT_PEER_TIMEOUT) / PROBES_PER_TIMEOUT;
            let backoff_factor = 1 << self.expiration_count.min(MAX_BACKOFF_EXPONENT);
            (retransmission_timeout * backoff_factor).min(max_interval).max(retransmission_timeout)
        };
        self.deadline = now + interval;
    }

    #[inline]
    pub(super) fn stop(&mut self) {
        self.deadline = Time::NEVER;
    }

    /// Records that the deadline has passed, and returns whether the peer has been unresponsive for `timeout`.
    pub(super) fn handle_expiration(&mut self, now: Time, timeout: Duration) -> bool {
        self.wait_start += measure_suspension(self.deadline, now).unwrap_or_default();
        self.expiration_count = self.expiration_count.saturating_add(1);
        self.wait_time(now) >= timeout && self.expiration_count >= MIN_EXPIRATION_COUNT
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RETRANSMISSION_TIMEOUT: Duration = Duration::from_millis(5);

    /// Returns the intervals between the expirations of a timer, until it reports `timeout`.
    fn collect_intervals(timeout: Duration) -> Vec<Duration> {
        let (mut timer, mut now, mut intervals) = (RetransmitTimer::new(Time::ZERO), Time::ZERO, Vec::new());
        loop {
            timer.start(now, RETRANSMISSION_TIMEOUT, timeout);
            intervals.push(timer.deadline() - now);
            now = timer.deadline();
            if timer.handle_expiration(now, timeout) {
                return intervals;
            }
        }
    }

    #[test]
    fn interval_doubles_up_to_fraction_of_peer_timeout() {
        let timeout = Duration::from_millis(1600);
        let intervals = collect_intervals(timeout);
        assert_eq!(intervals[..6], [5, 10, 20, 40, 50, 50].map(Duration::from_millis));
        assert!((timeout..timeout + Duration::from_millis(50)).contains(&intervals.iter().sum()));
    }

    #[test]
    fn short_timeout_still_waits_for_minimum_expiration_count() {
        assert_eq!(collect_intervals(Duration::from_millis(1)), [RETRANSMISSION_TIMEOUT; 8]);
    }
}
