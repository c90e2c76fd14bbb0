//! A simulated thread: a stackful coroutine that runs only on one OS thread.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::thread::{self, ThreadId};
use std::{io, ptr};

use corosensei::stack::DefaultStack;
use corosensei::{CoroutineResult, Yielder};

/// Only the pages that are used cost memory.
const STACK_SIZE: usize = 2 << 20;

thread_local! {
    /// The yielder of the coroutine that is running on this thread.
    static CURRENT_YIELDER: Cell<*const Yielder<(), ()>> = const { Cell::new(ptr::null()) };
}

pub(super) struct Coroutine {
    inner: ManuallyDrop<corosensei::Coroutine<(), (), ()>>,
    owner_thread: ThreadId,
}

// SAFETY: it is resumed only on its owner thread, and a stack that is in use is never unwound by a drop. Before
// it starts it holds only a `Send` closure.
unsafe impl Send for Coroutine {}

impl Coroutine {
    pub(super) fn new(owner_thread: ThreadId, body: Box<dyn FnOnce() + Send>) -> io::Result<Coroutine> {
        let inner = corosensei::Coroutine::with_stack(DefaultStack::new(STACK_SIZE)?, |yielder, ()| {
            CURRENT_YIELDER.set(yielder);
            body();
        });
        Ok(Coroutine { inner: ManuallyDrop::new(inner), owner_thread })
    }

    /// Runs the coroutine until it suspends. Returns `false` if it has finished.
    pub(super) fn resume(&mut self) -> bool {
        /// Restores `CURRENT_YIELDER` on drop, so that it does not point into the stack of a coroutine that panicked.
        struct YielderGuard(*const Yielder<(), ()>);
        impl Drop for YielderGuard {
            fn drop(&mut self) {
                CURRENT_YIELDER.set(self.0);
            }
        }
        assert_eq!(
            thread::current().id(),
            self.owner_thread,
            "a coroutine must be resumed on its owner thread"
        );
        let _outer = YielderGuard(CURRENT_YIELDER.get());
        self.inner.resume(()) == CoroutineResult::Yield(())
    }
}

impl Drop for Coroutine {
    fn drop(&mut self) {
        if self.inner.done() || !self.inner.started() {
            // SAFETY: `inner` is not used again.
            unsafe { ManuallyDrop::drop(&mut self.inner) }
        }
    }
}

/// Returns from the [`Coroutine::resume`] that is running the caller, if there is one.
pub(super) fn suspend() {
    // SAFETY: `CURRENT_YIELDER` is null, or the yielder of the coroutine whose stack this call is on.
    if let Some(yielder) = unsafe { CURRENT_YIELDER.get().as_ref() } {
        yielder.suspend(());
        CURRENT_YIELDER.set(yielder);
    }
}
