//! The asynchronous error handler of one NIC handle, and the errors that are queued for it.

use std::collections::VecDeque;
use std::sync::Mutex;

use lanai_hal::lock_mutex;

use crate::abi::{AsyncError, Context, ErrorDescriptor, Handle};
use crate::call::Result;

pub(crate) type ErrorHandler = extern "C" fn(Context, &mut ErrorDescriptor);

#[derive(Default)]
pub(crate) struct ErrorQueue(Mutex<QueueState>);

#[derive(Default)]
struct QueueState {
    handler: Option<(ErrorHandler, Context)>,
    has_thread: bool,
    vi_errors: VecDeque<(Handle, AsyncError)>,
}

impl ErrorQueue {
    /// Replaces the handler. The first successful call runs `spawn_thread`, which starts the thread that calls it.
    pub(crate) fn set_handler(
        &self,
        handler: Option<(ErrorHandler, Context)>,
        spawn_thread: impl FnOnce() -> Result,
    ) -> Result {
        let mut state = lock_mutex(&self.0);
        if !state.has_thread {
            spawn_thread()?;
            state.has_thread = true;
        }
        state.handler = handler;
        Ok(())
    }

    pub(crate) fn handler(&self) -> Option<(ErrorHandler, Context)> {
        lock_mutex(&self.0).handler
    }

    /// Queues an error of the VI `vi`, unless there is no handler.
    pub(crate) fn push_error(&self, vi: Handle, error: AsyncError) {
        let mut state = lock_mutex(&self.0);
        if state.handler.is_some() {
            state.vi_errors.push_back((vi, error));
        }
    }

    pub(crate) fn pop_error(&self) -> Option<(Handle, AsyncError)> {
        lock_mutex(&self.0).vi_errors.pop_front()
    }
}
