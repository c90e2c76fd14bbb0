//! A mock of the HAL's `Runtime` whose clock does not advance.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::{Wake, Waker};

use loom::sync::Notify;
use loom::sync::atomic::AtomicBool;

/// The runtime of one model thread, with times of type `T`. A wait for a later deadline ends only by a wake-up.
#[derive(Default)]
pub struct FrozenRuntime<T> {
    now: T,
    parker: Arc<Parker>,
}

#[derive(Default)]
struct Parker {
    is_woken: AtomicBool,
    changed: Notify,
}

impl Wake for Parker {
    fn wake(self: Arc<Self>) {
        self.is_woken.swap(true, Release);
        self.changed.notify();
    }
}

impl<T: Copy + Ord> FrozenRuntime<T> {
    /// Returns the default value of `T`.
    pub fn now(&self) -> T {
        self.now
    }

    /// Consumes a pending wake-up. If there is none and `deadline` is in the future, blocks until there is one.
    pub fn park_until(&self, deadline: T) {
        while !self.parker.is_woken.swap(false, Acquire) && deadline > self.now {
            self.parker.changed.wait();
        }
    }

    /// Returns the waker that ends [`park_until`](Self::park_until).
    pub fn waker(&self) -> Waker {
        self.parker.clone().into()
    }
}
