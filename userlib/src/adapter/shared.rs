//! The adapter's lock, and blocking on its events.
//!
//! A thread that polls processes the events of all endpoints. Of the threads that sleep, the leader blocks on the
//! device's interrupt, and the followers block until another thread reports a change.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use lanai_hal::{
    Backoff, Interrupt, Lock, LockGuard, MappedRegion, PollPolicy, ProcessGeneration, Runtime, Signal,
};
use lanai_protocol::{Deadline, Time};
use lanai_transport::work;

use super::state::AdapterState;
use crate::buffer::extent::DmaAddressSpace;
use crate::error::{Error, Result};
use crate::wait_state::{SleepRole, Wakeup};

/// Maximum duration of a sleep, since a failed device may raise no interrupt.
const MAX_SLEEP: Duration = Duration::from_millis(500);
/// Maximum duration of a sleep while the work ring has overflowed, since free space in that ring raises no interrupt.
const MAX_OVERFLOW_SLEEP: Duration = Duration::from_micros(50);
/// Number of times that a spinning thread checks the event ring before it takes the lock to check everything else.
const POLLS_PER_LOCK: usize = 16;

pub(crate) const REENTRY_MESSAGE: &str = "this thread already holds the adapter's lock, in a Batch or a callback: \
    drop the Batch before any other call on the adapter, including the drop of a Region, Port or Vi";

thread_local! {
    /// Never borrowed across a coroutine switch, since [`Backoff`] does not pause in virtual time.
    static BACKOFF: RefCell<Backoff> = RefCell::default();
}

/// The part of an adapter that its handles and its progress thread share.
pub(super) struct SharedAdapter {
    state: Lock<AdapterState>,
    /// For polling the event ring without the lock.
    rings: MappedRegion,
    generation: ProcessGeneration,
    runtime: Runtime,
    poll_policy: PollPolicy,
    interrupt: Interrupt,
    /// Wakes the followers.
    state_changed: Signal,
    /// Set by the application's polls, and cleared by the progress thread.
    was_polled: AtomicBool,
    /// The descriptor of an event loop. It is raised at the first event after `is_readiness_armed` is set.
    readiness: Interrupt,
    /// Written only under the lock.
    is_readiness_armed: AtomicBool,
}

/// Holds the adapter's lock. Its drop rings the doorbell, so all posts under one guard form one burst.
pub(crate) struct AdapterGuard<'a> {
    state: LockGuard<'a, AdapterState>,
    shared: &'a SharedAdapter,
    /// Declared after `state`, so that it runs with the lock released.
    backoff: DeferredBackoff<'a>,
}

/// If set, spins or yields once when it is dropped.
struct DeferredBackoff<'a>(Option<&'a SharedAdapter>);

impl Drop for AdapterGuard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.state.flush();
        if self.state.tx.wait.has_unlock_actions() && self.shared.run_unlock_actions(&mut self.state) {
            self.backoff.0 = Some(self.shared);
        }
    }
}

impl Drop for DeferredBackoff<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(shared) = self.0 {
            shared.pause_after_empty_poll();
        }
    }
}

impl Deref for AdapterGuard<'_> {
    type Target = AdapterState;

    #[inline]
    fn deref(&self) -> &AdapterState {
        &self.state
    }
}

impl DerefMut for AdapterGuard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut AdapterState {
        &mut self.state
    }
}

impl SharedAdapter {
    pub(super) fn new(
        state: AdapterState,
        rings: MappedRegion,
        runtime: Runtime,
        interrupt: Interrupt,
        poll_policy: PollPolicy,
    ) -> Result<SharedAdapter> {
        Ok(SharedAdapter {
            readiness: Interrupt::new(&runtime)?,
            is_readiness_armed: AtomicBool::new(false),
            state: Lock::new(&runtime, state).with_reentry_message(REENTRY_MESSAGE),
            rings,
            generation: ProcessGeneration::current(),
            runtime,
            poll_policy,
            interrupt,
            state_changed: Signal::default(),
            was_polled: AtomicBool::new(false),
        })
    }

    #[inline]
    pub(super) fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    #[inline(always)]
    pub(super) fn lock(&self) -> AdapterGuard<'_> {
        if self.is_inherited() {
            self.fail_inherited();
        }
        AdapterGuard { state: self.state.lock(), shared: self, backoff: DeferredBackoff(None) }
    }

    /// Returns whether this is a forked child's copy, whose threads and device belong to the parent.
    #[inline(always)]
    pub(super) fn is_inherited(&self) -> bool {
        self.generation.is_inherited()
    }

    /// Fails the child's copy, so that each call returns an error. A lock that was held at the fork is never released,
    /// and the state that it guards may be inconsistent, so that case panics.
    #[cold]
    fn fail_inherited(&self) {
        let mut state = self.state.try_lock().expect("a forked child cannot use its parent's adapter");
        let device = state.tx.memory.allocator().device_name().into();
        state.tx.channel.fail(lanai_driver::Error::Inherited { device });
    }

    pub(super) fn is_locked_by_current_thread(&self) -> bool {
        self.state.is_held_by_current_thread()
    }

    /// Returns whether the application has polled since the last call.
    pub(super) fn take_polled_flag(&self) -> bool {
        self.was_polled.swap(false, Relaxed)
    }

    pub(super) fn readiness_descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.readiness.eventfd()
    }

    pub(super) fn is_readiness_armed(&self) -> bool {
        self.is_readiness_armed.load(Relaxed)
    }

    /// Arms the readiness descriptor, and returns whether it was still armed.
    pub(super) fn arm_readiness(&self) -> bool {
        let _state = self.lock();
        let was_armed = self.is_readiness_armed.swap(true, Relaxed);
        if !was_armed {
            self.readiness.take_pending();
        }
        was_armed
    }

    /// Publishes the polled flag, and wakes sleeping threads if the state has changed. Returns whether the calling
    /// thread must back off.
    #[inline(never)]
    fn run_unlock_actions(&self, state: &mut AdapterState) -> bool {
        let actions = state.tx.wait.take_unlock_actions();
        if actions.has_polled {
            self.was_polled.store(true, Relaxed);
        }
        if actions.has_changed {
            BACKOFF.with_borrow_mut(Backoff::reset);
            self.wake_sleepers(actions.wakeup);
        }
        if actions.has_event && self.is_readiness_armed() {
            self.is_readiness_armed.store(false, Relaxed);
            self.readiness.raise();
        }
        actions.needs_backoff
    }

    #[inline(always)]
    fn wake_sleepers(&self, wakeup: Wakeup) {
        if wakeup != Wakeup::None {
            self.state_changed.notify();
        }
        if wakeup == Wakeup::LeaderAndFollowers {
            self.interrupt.raise();
        }
    }

    #[inline]
    fn with_backoff<T>(&self, body: impl FnOnce(&mut Backoff) -> T) -> T {
        BACKOFF.with_borrow_mut(|backoff| {
            backoff.set_policy(self.poll_policy);
            body(backoff)
        })
    }

    /// Lets virtual time advance, and lets other threads use the core, for a caller that polls in a loop.
    #[inline(never)]
    fn pause_after_empty_poll(&self) {
        self.runtime.empty_poll();
        self.with_backoff(|backoff| backoff.pause_without_sleep(&self.runtime));
    }

    /// Polls and sleeps, according to the poll policy, until `try_get` returns a value. Time during which this process
    /// is suspended does not count towards `timeout`.
    #[inline]
    pub(super) fn wait<T>(
        &self,
        operation: &'static str,
        timeout: Duration,
        mut try_get: impl FnMut(&mut AdapterState) -> Option<T>,
    ) -> Result<T> {
        let mut state = self.lock();
        match try_get(&mut state) {
            Some(value) => Ok(value),
            None => self.poll_until_ready(state, operation, timeout, try_get),
        }
    }

    /// Continues [`wait`](Self::wait) after its first attempt has failed.
    #[inline(never)]
    fn poll_until_ready<'a, T>(
        &'a self,
        mut state: AdapterGuard<'a>,
        operation: &'static str,
        timeout: Duration,
        mut try_get: impl FnMut(&mut AdapterState) -> Option<T>,
    ) -> Result<T> {
        let mut deadline: Option<Deadline> = None;
        let mut is_spinning = true;
        let mut has_expired = false;
        loop {
            let has_progressed = state.poll();
            if let Some(value) = try_get(&mut state) {
                return Ok(value);
            }
            state.tx.channel.check_device()?;
            if has_expired || timeout.is_zero() {
                state.tx.wait.set_poll_was_empty(!has_progressed);
                return Err(Error::Timeout { operation, timeout });
            }
            let check_time =
                deadline.get_or_insert_with(|| Deadline::new(self.runtime.now(), timeout)).next_check();
            if has_progressed {
                is_spinning = self.runtime.now() < check_time;
                drop(state);
            } else if is_spinning || !self.poll_policy.allows_sleep(&self.runtime) {
                is_spinning = self.spin(state, check_time);
            } else {
                self.sleep(state, check_time);
            }
            // The clock is read before the last poll, so that being descheduled cannot cause a timeout.
            has_expired = !is_spinning
                && deadline.as_mut().is_some_and(|deadline| deadline.has_expired(self.runtime.now()));
            state = self.lock();
            if let Some(value) = try_get(&mut state) {
                return Ok(value);
            }
        }
    }

    /// Spins or yields without the lock until an event may have arrived. Returns false if the caller must stop
    /// spinning.
    #[inline]
    fn spin(&self, state: AdapterGuard<'_>, deadline: Time) -> bool {
        let (consumer, rings) = (state.events().clone(), self.rings.span());
        // The software engine runs, and the overflow queue drains, only during a poll under the lock.
        let is_offloaded = matches!(state.tx.memory.address_space(), DmaAddressSpace::Arenas(_));
        let poll_count = if is_offloaded && state.tx.channel.is_drained() { POLLS_PER_LOCK } else { 1 };
        drop(state);
        self.with_backoff(|backoff| {
            for _ in 0..poll_count {
                if !backoff.pause_until(&self.runtime, deadline) {
                    return false;
                }
                if consumer.is_ready(rings) {
                    break;
                }
            }
            true
        })
    }

    /// Sleeps until the state may have changed, or until `deadline`. The caller's last poll under `state` was empty.
    pub(super) fn sleep(&self, mut state: AdapterGuard<'_>, mut deadline: Time) {
        self.wake_sleepers(state.tx.wait.take_wakeup());
        let role = state.tx.wait.begin_sleep();
        if role == SleepRole::Leader {
            let position = state.events().position();
            state.tx.channel.post(work::ArmInterrupt { position });
            state.flush();
            let max_sleep = if state.tx.channel.is_drained() { MAX_SLEEP } else { MAX_OVERFLOW_SLEEP };
            deadline = deadline.min(state.tx.channel.prepare_to_sleep()).min(self.runtime.now() + max_sleep);
        }
        let wait_key = self.state_changed.wait_key();
        drop(state);
        match role {
            SleepRole::Leader => _ = self.interrupt.wait(deadline),
            SleepRole::Follower => _ = self.state_changed.wait(wait_key, &self.runtime, deadline),
        }
        self.lock().tx.wait.end_sleep(role);
    }
}
