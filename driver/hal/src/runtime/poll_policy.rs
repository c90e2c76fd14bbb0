//! The polling policy that the driver, the messaging library and the firmware's event loop share.

use std::time::Duration;

use lanai_protocol::Time;

use crate::Runtime;

/// Empty polls between two yields: about the round-trip time to another core.
const SPIN_COUNT: u32 = 128;
/// Time for which a waiter yields before it sleeps: several times the wake-up latency of an idle core.
const YIELD_PERIOD: Duration = Duration::from_micros(200);
/// Time for which a waiter spins before it sleeps, while yielding is disabled.
const SPIN_PERIOD: Duration = Duration::from_micros(20);
/// A yield that takes longer has run another thread. In a virtual machine, an uncontended one can take 1 µs.
const UNCONTENDED_YIELD_MAX: Duration = Duration::from_micros(2);
/// Consecutive uncontended yields after which spinning resumes. The scheduler may skip a runnable thread once.
const UNCONTENDED_YIELD_COUNT: u8 = 4;
/// A yield that takes this long has run a compute-bound thread. Sleeping then has the lower latency, because a
/// thread that is woken preempts the running one.
const SLOW_YIELD_MIN: Duration = Duration::from_micros(500);
/// Initial period for which yielding is disabled after a yield takes at least `SLOW_YIELD_MIN`.
const MIN_YIELD_BACKOFF: Duration = Duration::from_millis(1);
/// Upper limit of that period, which doubles after each consecutive slow yield.
const MAX_YIELD_BACKOFF: Duration = Duration::from_millis(128);

/// The way in which a thread waits for work. In virtual time a waiter always sleeps, whatever its policy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PollPolicy {
    /// Spins, and never yields or sleeps. This has the lowest latency, and needs a dedicated core.
    BusyPoll,
    /// Spins briefly, yields for 200 µs, and then sleeps. Suits dedicated and shared cores.
    #[default]
    Adaptive,
    /// Sleeps as soon as a poll finds nothing. This uses the least processor time.
    Interrupt,
}

impl PollPolicy {
    /// Returns whether a waiter on `runtime` may block after [`Backoff::pause_until`] has returned `false`.
    #[inline]
    pub fn allows_sleep(self, runtime: &Runtime) -> bool {
        self != PollPolicy::BusyPoll || runtime.is_virtual()
    }
}

/// One thread's state for a [`PollPolicy`].
///
/// Keep the value across waits: it records whether other threads compete for the core.
#[derive(Clone, Debug, Default)]
pub struct Backoff {
    policy: PollPolicy,
    /// Spins since the last yield or clock read.
    spin_count: u32,
    /// The end of the current wait's yield period, set at its first yield.
    sleep_time: Option<Time>,
    /// Nonzero if a recent yield ran another thread. That may be the awaited thread, which spinning would delay.
    contention_count: u8,
    /// Yielding is disabled until this time.
    next_yield_time: Time,
    /// The last period for which yielding was disabled.
    yield_backoff: Duration,
}

impl Backoff {
    /// Creates the state for `policy`.
    pub fn new(policy: PollPolicy) -> Backoff {
        Backoff { policy, ..Backoff::default() }
    }

    /// Returns the policy.
    #[inline]
    pub fn policy(&self) -> PollPolicy {
        self.policy
    }

    /// Changes the policy, and keeps the contention estimate.
    #[inline]
    pub fn set_policy(&mut self, policy: PollPolicy) {
        self.policy = policy;
    }

    /// Starts a new wait.
    #[inline]
    pub fn reset(&mut self) {
        self.spin_count = 0;
        self.sleep_time = None;
    }

    /// Spins or yields after an empty poll, and returns whether to poll again.
    ///
    /// Returns `false` when the policy's polling period is over, and soon after `deadline`. The caller then checks
    /// its timeout, and sleeps if [`PollPolicy::allows_sleep`].
    #[inline]
    pub fn pause_until(&mut self, runtime: &Runtime, deadline: Time) -> bool {
        !runtime.is_virtual() && (self.try_spin() || self.finish_spin_phase(runtime, deadline))
    }

    /// Spins or yields after an empty poll of a caller that cannot sleep, and so yields even to a compute-bound
    /// thread.
    #[inline]
    pub fn pause_without_sleep(&mut self, runtime: &Runtime) {
        if runtime.is_virtual() || self.try_spin() {
            return;
        }
        self.spin_count = 0;
        if self.policy != PollPolicy::BusyPoll {
            self.yield_core(runtime, runtime.now());
        }
    }

    /// Executes one spin-loop hint if the policy still allows spinning, and returns whether it did.
    #[inline]
    pub fn try_spin(&mut self) -> bool {
        let may_spin = self.spin_count < SPIN_COUNT
            && self.contention_count == 0
            && self.policy != PollPolicy::Interrupt;
        if may_spin {
            self.spin_count += 1;
            std::hint::spin_loop();
        }
        may_spin
    }

    /// Yields, updates the contention estimate, and returns the time since `start`.
    fn yield_core(&mut self, runtime: &Runtime, start: Time) -> Duration {
        std::thread::yield_now();
        let elapsed = runtime.now() - start;
        self.contention_count = if elapsed >= UNCONTENDED_YIELD_MAX {
            UNCONTENDED_YIELD_COUNT
        } else {
            self.contention_count.saturating_sub(1)
        };
        elapsed
    }

    /// Resets `spin_count`, and yields if the policy allows it. Returns `false` instead if the caller should stop
    /// polling.
    fn finish_spin_phase(&mut self, runtime: &Runtime, deadline: Time) -> bool {
        let now = runtime.now();
        let may_yield = self.policy == PollPolicy::Adaptive && now >= self.next_yield_time;
        let period = if may_yield { YIELD_PERIOD } else { SPIN_PERIOD };
        let sleep_time = match self.policy {
            PollPolicy::BusyPoll => Time::NEVER,
            PollPolicy::Adaptive => *self.sleep_time.get_or_insert(now + period),
            PollPolicy::Interrupt => now,
        };
        if now >= deadline.min(sleep_time) {
            return false;
        }
        self.spin_count = 0;
        if may_yield {
            let elapsed = self.yield_core(runtime, now);
            if elapsed >= SLOW_YIELD_MIN {
                self.disable_yielding(now, elapsed);
            }
        }
        true
    }

    /// Disables yielding after a slow yield, which began at `start` and took `elapsed`.
    fn disable_yielding(&mut self, start: Time, elapsed: Duration) {
        let is_consecutive = start - self.next_yield_time < self.yield_backoff;
        self.yield_backoff =
            if is_consecutive { (2 * self.yield_backoff).min(MAX_YIELD_BACKOFF) } else { MIN_YIELD_BACKOFF };
        self.next_yield_time = start + elapsed + self.yield_backoff;
        self.contention_count = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RUNTIME: Runtime = Runtime::system();

    /// Returns the number of pauses after which `policy` stops polling, and the time at which it stops.
    fn poll_until_stopped(policy: PollPolicy, deadline: Time) -> (usize, Time) {
        let mut backoff = Backoff::new(policy);
        let pause_count = (0..).take_while(|_| backoff.pause_until(&RUNTIME, deadline)).count();
        (pause_count, RUNTIME.now())
    }

    #[test]
    fn interrupt_policy_sleeps_after_first_empty_poll() {
        assert_eq!(poll_until_stopped(PollPolicy::Interrupt, Time::NEVER).0, 0);
        assert!(PollPolicy::Interrupt.allows_sleep(&RUNTIME));
    }

    #[test]
    fn adaptive_policy_spins_and_then_sleeps_without_deadline() {
        assert!(poll_until_stopped(PollPolicy::Adaptive, Time::NEVER).0 > SPIN_COUNT as usize);
        assert!(PollPolicy::Adaptive.allows_sleep(&RUNTIME));
    }

    #[test]
    fn busy_poll_policy_polls_until_deadline() {
        let deadline = RUNTIME.now() + 10 * YIELD_PERIOD;
        assert!(poll_until_stopped(PollPolicy::BusyPoll, deadline).1 >= deadline);
        assert!(!PollPolicy::BusyPoll.allows_sleep(&RUNTIME));
    }

    #[test]
    fn yield_backoff_doubles_up_to_limit_when_slow_yields_are_consecutive() {
        let mut backoff = Backoff::default();
        let periods_ms = [(); 9].map(|()| {
            backoff.disable_yielding(backoff.next_yield_time, SLOW_YIELD_MIN);
            backoff.yield_backoff.as_millis()
        });
        assert_eq!(periods_ms, [1, 2, 4, 8, 16, 32, 64, 128, 128]);
        backoff.disable_yielding(backoff.next_yield_time + MAX_YIELD_BACKOFF, SLOW_YIELD_MIN);
        assert_eq!(backoff.yield_backoff, MIN_YIELD_BACKOFF);
    }
}
