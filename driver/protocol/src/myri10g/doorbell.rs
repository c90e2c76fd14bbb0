//! Both sides of the extension's wake-up protocol, on the `need_wakeup` word of the status area.
//!
//! Firmware that goes idle sets `need_wakeup` and then polls its rings. A driver publishes work and then reads
//! `need_wakeup`, and rings the doorbell if it is set. The driver has no fence between its store and its load,
//! because it would cost single sends 5% of their rate. Both sides can therefore read stale values: the driver rings no doorbell,
//! and the firmware's poll finds no work.
//!
//! # Correctness
//!
//! The doorbell is only a latency optimization. Idle firmware never stops polling: it polls again after 100 µs, and
//! doubles the interval each time, without limit. The memory model makes every atomic store visible to other threads
//! in finite time, so some poll finds the work. No bound on that time is assumed. If stores take at most `d` to become
//! visible, a doorbell can be missed only during the first `d` of an idle period, and the work is found by
//! `4 * d` + 100 µs. An idle period costs a logarithmic number of polls: 13 in its first second, and 25 in an hour.

use std::sync::atomic::compiler_fence;
use std::time::Duration;

use super::sync::atomic::{AtomicU32, Ordering, fence};
use crate::Time;

/// The delay between setting `need_wakeup` and the first timed poll.
const INITIAL_POLL_INTERVAL: Duration = Duration::from_micros(100);

/// Clears `need_wakeup`, and returns whether it was set. A driver calls this after it publishes work, and rings the
/// doorbell if the result is `true`.
#[inline]
pub fn take_wakeup_request(need_wakeup: &AtomicU32) -> bool {
    // Keeps the load after the publishing store in program order, so that missed doorbells are rare.
    compiler_fence(Ordering::SeqCst);
    need_wakeup.load(Ordering::Relaxed) != 0 && need_wakeup.swap(0, Ordering::Relaxed) != 0
}

/// Clears `need_wakeup` when the firmware resumes polling. A word that is already clear is only read, so that its
/// cache line stays valid in the driver's core.
#[inline]
pub fn cancel_wakeup_request(need_wakeup: &AtomicU32) {
    if need_wakeup.load(Ordering::Relaxed) != 0 {
        need_wakeup.store(0, Ordering::Relaxed);
    }
}

/// The firmware's poll schedule for one idle function.
pub struct IdleState {
    is_in_process: bool,
    poll_interval: Duration,
    next_poll_time: Time,
}

impl IdleState {
    /// Creates the state of a function that is being polled. If `is_in_process`, the driver runs on the firmware's
    /// thread, so neither side can read a stale value and no timed polls are scheduled.
    pub fn new(is_in_process: bool) -> IdleState {
        IdleState { is_in_process, poll_interval: INITIAL_POLL_INTERVAL, next_poll_time: Time::NEVER }
    }

    /// Sets `need_wakeup`, and returns the time of the next timed poll. The firmware must poll its rings after each
    /// call, and call this again at the returned time if it is still idle.
    pub fn request_wakeup(&mut self, need_wakeup: &AtomicU32, now: Time) -> Time {
        if need_wakeup.swap(1, Ordering::Relaxed) == 0 && !self.is_in_process {
            self.poll_interval = INITIAL_POLL_INTERVAL;
            self.next_poll_time = now + self.poll_interval;
        } else if now >= self.next_poll_time {
            self.poll_interval = self.poll_interval.saturating_mul(2);
            self.next_poll_time = now + self.poll_interval;
        }
        // Orders the store before the caller's poll. It also pairs with the fence of a driver that has returned its
        // interrupt tokens, for which no doorbell is rung.
        fence(Ordering::SeqCst);
        self.next_poll_time
    }
}
