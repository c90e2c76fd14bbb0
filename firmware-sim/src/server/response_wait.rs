//! The data thread's spin for the response in request-response traffic.
//!
//! If the data thread shares a core with one application, yielding just after it has forwarded that application's
//! request costs two context switches, because the application can do nothing until the response arrives. The thread
//! therefore spins for up to `RESPONSE_TIMEOUT` first. Once the response has been forwarded, it yields immediately.

use std::time::Duration;

use lanai_protocol::Time;

use crate::id::FunctionId;

/// The time in which an application on another core can respond to a message.
const RESPONSE_TIMEOUT: Duration = Duration::from_micros(2);

#[derive(Default)]
pub(super) struct ResponseWait {
    last_sender: Option<FunctionId>,
    /// The number of times that `last_sender` has changed since the last pause.
    sender_change_count: u32,
    /// The thread has spun since the last pause.
    has_spun: bool,
    deadline: Time,
}

impl ResponseWait {
    #[inline]
    pub(super) fn record_sender(&mut self, sender: FunctionId) {
        if self.last_sender.replace(sender) != Some(sender) {
            self.sender_change_count = self.sender_change_count.saturating_add(1);
        }
    }

    /// Records a step that did work. Two changes of sender are a request and its response.
    #[inline]
    pub(super) fn record_busy_step(&mut self, now: Time) {
        let has_response = self.has_spun || self.sender_change_count >= 2;
        self.deadline = if has_response { now } else { now + RESPONSE_TIMEOUT };
    }

    /// Returns whether the thread must poll again without a pause, after a step that found no work.
    #[inline]
    pub(super) fn try_spin(&mut self, now: Time) -> bool {
        let is_waiting = now < self.deadline;
        self.has_spun |= is_waiting;
        is_waiting
    }

    /// Records that the thread has paused, which may have run another thread on its core.
    #[inline]
    pub(super) fn record_pause(&mut self) {
        self.has_spun = false;
        self.sender_change_count = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn forward_from(wait: &mut ResponseWait, nic: usize) {
        wait.record_sender(FunctionId { nic, function: 0 });
        wait.record_busy_step(Time::ZERO);
    }

    #[test]
    fn spin_lasts_from_request_until_timeout() {
        let mut wait = ResponseWait::default();
        forward_from(&mut wait, 0);
        assert!(wait.try_spin(Time::ZERO));
        assert!(!wait.try_spin(Time::ZERO + RESPONSE_TIMEOUT));
    }

    #[test]
    fn spin_is_skipped_after_response_until_next_pause() {
        let mut wait = ResponseWait::default();
        forward_from(&mut wait, 0);
        forward_from(&mut wait, 1);
        assert!(!wait.try_spin(Time::ZERO));
        wait.record_pause();
        forward_from(&mut wait, 0);
        assert!(wait.try_spin(Time::ZERO));
    }
}
