//! An event count: a condition variable that needs no mutex, in real and in virtual time.

use std::task::Waker;

use lanai_protocol::Time;

use super::Runtime;
use super::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use super::sync::{Mutex, lock_mutex};

/// The notification count of a [`Signal`] at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WaitKey(u64);

/// An event count, which notifies any number of waiting threads that a condition may have changed.
#[derive(Default)]
pub struct Signal {
    notification_count: AtomicU64,
    has_waiters: AtomicBool,
    waiters: Mutex<Vec<Waker>>,
}

impl Signal {
    /// Wakes all waiters. Without waiters it costs one atomic addition.
    #[inline]
    pub fn notify(&self) {
        self.notification_count.fetch_add(1, SeqCst);
        if self.has_waiters.load(SeqCst) {
            let mut waiters = lock_mutex(&self.waiters);
            self.has_waiters.store(false, SeqCst);
            waiters.drain(..).for_each(Waker::wake);
        }
    }

    /// Returns the key for [`Signal::wait`]. Call it before testing the condition, so that no notification is missed.
    #[inline]
    pub fn wait_key(&self) -> WaitKey {
        WaitKey(self.notification_count.load(SeqCst))
    }

    /// Waits for a notification that is later than `key`. Returns `false` if there is none by `deadline`.
    pub fn wait(&self, key: WaitKey, runtime: &Runtime, deadline: Time) -> bool {
        let waker = runtime.waker();
        {
            let mut waiters = lock_mutex(&self.waiters);
            waiters.push(waker.clone());
            self.has_waiters.store(true, SeqCst);
        }
        while self.wait_key() == key && runtime.now() < deadline {
            runtime.park_until(deadline);
            // A notification that incremented the count before `key` was read may have removed the waker.
            let mut waiters = lock_mutex(&self.waiters);
            if self.wait_key() == key && !waiters.iter().any(|other| other.will_wake(&waker)) {
                waiters.push(waker.clone());
                self.has_waiters.store(true, SeqCst);
            }
        }
        lock_mutex(&self.waiters).retain(|other| !other.will_wake(&waker));
        self.wait_key() != key
    }

    /// Calls `ready` now and after each notification, until it returns a value or `deadline` passes.
    pub fn wait_for<T>(
        &self,
        runtime: &Runtime,
        deadline: Time,
        mut ready: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        loop {
            let key = self.wait_key();
            if let Some(value) = ready() {
                return Some(value);
            }
            if runtime.now() >= deadline || !self.wait(key, runtime, deadline) {
                return ready();
            }
        }
    }
}
