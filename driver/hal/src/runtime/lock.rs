//! A mutex that works in real and in virtual time.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, TryLockError};

use lanai_protocol::Time;

use crate::{Runtime, Signal, lock_mutex};

/// A mutex that may be held across a wait. In virtual time all threads share one OS thread, which a standard mutex
/// would block.
pub struct Lock<T> {
    value: Mutex<T>,
    /// The holder's thread id, or 0. A thread only compares it with its own id, so accesses need no ordering.
    owner: AtomicUsize,
    reentry_message: &'static str,
    released: Signal,
    runtime: Runtime,
}

/// Releases a [`Lock`] on drop.
pub struct LockGuard<'a, T> {
    value: MutexGuard<'a, T>,
    lock: &'a Lock<T>,
}

impl<T> Lock<T> {
    /// Creates a lock around `value` for the threads of `runtime`.
    pub fn new(runtime: &Runtime, value: T) -> Lock<T> {
        Lock {
            value: Mutex::new(value),
            owner: AtomicUsize::new(0),
            reentry_message: "a thread tried to take a lock that it already holds",
            released: Signal::default(),
            runtime: runtime.clone(),
        }
    }

    /// Sets the panic message for a thread that takes this lock twice.
    #[must_use]
    pub fn with_reentry_message(self, reentry_message: &'static str) -> Lock<T> {
        Lock { reentry_message, ..self }
    }

    /// Returns whether the calling thread holds the lock, in which case [`Lock::lock`] would panic.
    pub fn is_held_by_current_thread(&self) -> bool {
        self.owner.load(Relaxed) == self.runtime.current_thread_id()
    }

    #[inline(always)]
    fn make_guard<'a>(&'a self, value: MutexGuard<'a, T>) -> LockGuard<'a, T> {
        self.owner.store(self.runtime.current_thread_id(), Relaxed);
        LockGuard { value, lock: self }
    }

    #[inline(always)]
    fn try_lock_value(&self) -> Option<MutexGuard<'_, T>> {
        match self.value.try_lock() {
            Ok(value) => Some(value),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// Acquires the lock if it is free.
    #[inline]
    pub fn try_lock(&self) -> Option<LockGuard<'_, T>> {
        self.try_lock_value().map(|value| self.make_guard(value))
    }

    /// Acquires the lock. It has no timeout, because every wait of the holder has one.
    ///
    /// # Panics
    /// If the calling thread already holds the lock, which would be a deadlock.
    #[inline(always)]
    pub fn lock(&self) -> LockGuard<'_, T> {
        let value = self.try_lock_value().unwrap_or_else(|| self.lock_contended());
        self.make_guard(value)
    }

    /// Wakes the coroutines that wait for the lock. It is out of line to keep an unlock in real time short.
    #[cold]
    #[inline(never)]
    fn notify_released(&self) {
        self.released.notify();
    }

    /// Rejects re-entry, and otherwise waits for the holder.
    #[cold]
    #[inline(never)]
    fn lock_contended(&self) -> MutexGuard<'_, T> {
        assert!(!self.is_held_by_current_thread(), "{}", self.reentry_message);
        if !self.runtime.is_virtual() {
            return lock_mutex(&self.value);
        }
        loop {
            if let Some(value) = self.released.wait_for(&self.runtime, Time::NEVER, || self.try_lock_value())
            {
                return value;
            }
        }
    }
}

impl<T> Drop for LockGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.lock.owner.store(0, Relaxed);
        // No coroutine runs between this and the release of `value`.
        if self.lock.runtime.is_virtual() {
            self.lock.notify_released();
        }
    }
}

impl<T> Deref for LockGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for LockGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}
