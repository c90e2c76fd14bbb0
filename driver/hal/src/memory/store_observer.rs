//! Lets an in-process emulator see shared memory between any two stores of a driver.
//!
//! Only builds with debug assertions report stores, so that a release build has no instruction for it.

use std::cell::Cell;
use std::sync::Weak;

/// Receives the stores that one thread makes through [`Span`](crate::Span).
pub trait StoreObserver {
    /// Runs before an access that can store to the virtual `address`. Accesses that it makes itself are not reported.
    fn observe_store(&self, address: usize);
}

thread_local! {
    static IS_ENABLED: Cell<bool> = const { Cell::new(false) };
    static OBSERVERS: Cell<Vec<Weak<dyn StoreObserver>>> = const { Cell::new(Vec::new()) };
}

/// Reports this thread's stores to `observer`, for as long as it exists.
pub fn add_store_observer(observer: Weak<dyn StoreObserver>) {
    let mut observers = OBSERVERS.take();
    observers.push(observer);
    OBSERVERS.set(observers);
    IS_ENABLED.set(true);
}

/// Suspends the reports of this thread's stores until it is dropped, so that the emulator's own stores are cheap.
pub struct StoreObserverPause {
    was_enabled: bool,
}

impl StoreObserverPause {
    /// Starts the pause.
    pub fn start() -> StoreObserverPause {
        StoreObserverPause { was_enabled: IS_ENABLED.replace(false) }
    }
}

impl Drop for StoreObserverPause {
    fn drop(&mut self) {
        if self.was_enabled {
            IS_ENABLED.set(true);
        }
    }
}

#[inline(always)]
pub(crate) fn report_store(address: usize) {
    if cfg!(debug_assertions) && IS_ENABLED.get() {
        call_observers(address);
    }
}

#[cold]
fn call_observers(address: usize) {
    IS_ENABLED.set(false);
    // The list no longer exists in the destructor of another thread-local value.
    _ = OBSERVERS.try_with(|cell| {
        let mut observers = cell.take();
        observers.retain(|observer| observer.upgrade().inspect(|live| live.observe_store(address)).is_some());
        IS_ENABLED.set(!observers.is_empty());
        cell.set(observers);
    });
}
