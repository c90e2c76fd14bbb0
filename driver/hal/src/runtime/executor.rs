//! The clock and the thread parking of the operating system or of a simulation.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use lanai_protocol::{Deadline, Time};
use rustix::time::{ClockId, clock_gettime};

use crate::{Error, Result};

/// A scheduler with a virtual clock.
pub trait Executor: Send + Sync {
    /// Returns the virtual time.
    fn now(&self) -> Time;
    /// Blocks the calling thread until its waker is called or `deadline` passes. It may return spuriously.
    fn park_until(&self, deadline: Time);
    /// Returns the calling thread's waker. All wakers of a thread must be clones of one, which identifies the thread.
    fn waker(&self) -> Waker;
    /// Returns a nonzero id that no other running thread has.
    fn current_thread_id(&self) -> usize {
        self.waker().data().addr()
    }
    /// Starts a thread that runs `body`.
    ///
    /// # Errors
    /// If the thread's stack cannot be allocated.
    fn spawn(&self, body: Box<dyn FnOnce() + Send>) -> Result<()>;
    /// Advances the calling thread's time by the cost of an empty poll, and runs the other threads.
    fn empty_poll(&self);
    /// Returns the delay between an interrupt and the resumption of a thread that waits for it.
    fn interrupt_latency(&self) -> Duration {
        Duration::ZERO
    }
}

/// The source of time, waiting and threads: the operating system, which is the default, or an [`Executor`].
#[derive(Clone, Default)]
pub struct Runtime(Option<Arc<dyn Executor>>);

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Runtime {
    /// Returns the runtime of the operating system: its threads, and its monotonic clock, which all processes share.
    #[inline]
    pub const fn system() -> Runtime {
        Runtime(None)
    }

    /// Creates a runtime on the virtual clock of `executor`.
    pub fn simulated(executor: Arc<dyn Executor>) -> Runtime {
        Runtime(Some(executor))
    }

    pub(super) fn executor(&self) -> Option<&dyn Executor> {
        self.0.as_deref()
    }

    /// Returns whether time is virtual.
    #[inline]
    pub fn is_virtual(&self) -> bool {
        self.0.is_some()
    }

    /// Returns the current time.
    #[inline]
    pub fn now(&self) -> Time {
        match &self.0 {
            Some(executor) => executor.now(),
            None => {
                let now = clock_gettime(ClockId::Monotonic);
                Time::from_nanos(now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64)
            }
        }
    }

    /// Blocks the calling thread until its [`Runtime::waker`] is called or `deadline` passes. It may return spuriously.
    pub fn park_until(&self, deadline: Time) {
        match &self.0 {
            Some(executor) => executor.park_until(deadline),
            None => thread::park_timeout(deadline - self.now()),
        }
    }

    /// Returns a waker that ends the calling thread's current or next [`Runtime::park_until`].
    pub fn waker(&self) -> Waker {
        self.0
            .as_ref()
            .map_or_else(|| Arc::new(Unpark(thread::current())).into(), |executor| executor.waker())
    }

    /// Returns a nonzero id that no other running thread or coroutine has.
    #[inline]
    pub(super) fn current_thread_id(&self) -> usize {
        thread_local!(static MARKER: u8 = const { 0 });
        match &self.0 {
            Some(executor) => executor.current_thread_id(),
            None => MARKER.with(|marker| std::ptr::from_ref(marker).addr()),
        }
    }

    /// Blocks the calling thread for `duration`.
    pub fn sleep(&self, duration: Duration) {
        let deadline = self.now() + duration;
        while self.now() < deadline {
            self.park_until(deadline);
        }
    }

    /// Advances virtual time by `duration`, to simulate computation. In real time it does nothing.
    #[inline]
    pub fn spend(&self, duration: Duration) {
        if self.is_virtual() {
            self.sleep(duration);
        }
    }

    /// Advances virtual time by the executor's interrupt latency.
    pub(crate) fn simulate_interrupt_latency(&self) {
        if let Some(executor) = &self.0 {
            self.sleep(executor.interrupt_latency());
        }
    }

    /// Reports that a poll found nothing. A polling loop must call this, because in virtual time neither the clock nor
    /// the device would otherwise advance.
    #[inline]
    pub fn empty_poll(&self) {
        if let Some(executor) = &self.0 {
            executor.empty_poll();
        }
    }

    /// Calls `ready` at growing intervals until it returns a value, for a condition that raises no interrupt.
    ///
    /// # Errors
    /// [`Error::Timeout`] with the name `operation` after `timeout`, or the error from `ready`.
    pub fn poll_for<T>(
        &self,
        operation: impl std::fmt::Display,
        timeout: Duration,
        mut ready: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        let start = self.now();
        let mut deadline = Deadline::new(start, timeout);
        loop {
            // The clock is read first, so that being descheduled cannot cause a timeout.
            let now = self.now();
            let (elapsed, has_expired) = (now - start, deadline.has_expired(now));
            if let Some(value) = ready()? {
                return Ok(value);
            }
            if has_expired {
                return Err(Error::Timeout { operation: operation.to_string(), timeout });
            }
            self.sleep((elapsed / 4).clamp(Duration::from_micros(1), Duration::from_millis(5)));
        }
    }
}
