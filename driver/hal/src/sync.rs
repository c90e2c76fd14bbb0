//! The standard library's synchronization types, under a path that the loom checks can replace.

use std::sync::PoisonError;
pub(crate) use std::sync::{Mutex, MutexGuard, atomic};

/// Locks `mutex`, ignoring poisoning. The guard must not be held across a wait; use a [`Lock`](crate::Lock) for that.
#[inline(always)]
pub fn lock_mutex<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
