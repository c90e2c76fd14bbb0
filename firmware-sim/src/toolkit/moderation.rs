//! Interrupt moderation.

use std::time::Duration;

use lanai_protocol::Time;

/// Enforces a minimum interval between the interrupts of one vector. The first interrupt is not delayed.
#[derive(Clone, Copy, Debug, Default)]
pub struct InterruptModerator {
    last_interrupt_time: Option<Time>,
}

impl InterruptModerator {
    /// Records an interrupt at `now`, which the caller then raises, if `interval` has elapsed since the last one.
    ///
    /// # Errors
    ///
    /// Otherwise returns the time at which to try again, for [`PollResult::Idle`](crate::device::PollResult::Idle).
    #[inline]
    pub fn try_interrupt(&mut self, now: Time, interval: Duration) -> Result<(), Time> {
        match self.last_interrupt_time.map(|time| time + interval) {
            Some(until) if now < until => Err(until),
            _ => {
                self.last_interrupt_time = Some(now);
                Ok(())
            }
        }
    }
}
