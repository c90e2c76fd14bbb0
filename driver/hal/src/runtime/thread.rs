//! Threads, which are coroutines in virtual time.

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use lanai_protocol::Deadline;

use crate::{Error, Result, Runtime, Signal, lock_mutex};

impl Runtime {
    /// Starts a thread called `name` that runs `body`. In virtual time the thread is a coroutine.
    ///
    /// # Errors
    /// [`Error::System`] if the thread cannot be created.
    pub fn spawn<T: Send + 'static>(
        &self,
        name: &str,
        body: impl FnOnce() -> T + Send + 'static,
    ) -> Result<JoinHandle<T>> {
        let result = Arc::new(ThreadResult { value: Mutex::new(None), finished: Signal::default() });
        let handle = JoinHandle { result: result.clone(), runtime: self.clone() };
        let run = move || {
            let value = panic::catch_unwind(AssertUnwindSafe(body));
            *lock_mutex(&result.value) = Some(value);
            result.finished.notify();
        };
        match self.executor() {
            Some(executor) => executor.spawn(Box::new(run))?,
            None => drop(
                thread::Builder::new()
                    .name(name.into())
                    .spawn(run)
                    .map_err(Error::system("start a thread"))?,
            ),
        }
        Ok(handle)
    }
}

struct ThreadResult<T> {
    value: Mutex<Option<thread::Result<T>>>,
    finished: Signal,
}

/// The handle of a thread. Dropping it detaches the thread.
pub struct JoinHandle<T> {
    result: Arc<ThreadResult<T>>,
    runtime: Runtime,
}

impl<T> JoinHandle<T> {
    /// Waits for the thread to finish, and returns its result.
    ///
    /// # Errors
    /// [`Error::Timeout`] if the thread is still running after `timeout`.
    ///
    /// # Panics
    /// If the thread panicked.
    pub fn join(self, timeout: Duration) -> Result<T> {
        let mut deadline = Deadline::new(self.runtime.now(), timeout);
        if self.runtime.is_virtual() {
            // Virtual time does not advance while the process is suspended, so periodic checks are not needed. They
            // would be slow for a thread that runs for days of virtual time.
            deadline = deadline.with_check_interval(timeout);
        }
        let take_value = || lock_mutex(&self.result.value).take();
        loop {
            if let Some(value) =
                self.result.finished.wait_for(&self.runtime, deadline.next_check(), take_value)
            {
                return Ok(value.unwrap_or_else(|panic| panic::resume_unwind(panic)));
            }
            if deadline.has_expired(self.runtime.now()) {
                return Err(Error::Timeout { operation: "a thread to finish".into(), timeout });
            }
        }
    }
}
