//! A worker thread that runs jobs in submission order, and the handles to their results.

use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use lanai_hal::{JoinHandle, ProcessGeneration, Runtime, Signal, lock_mutex};
use lanai_protocol::Time;

use crate::Result;

/// A function that the worker thread calls with its context `C`.
type Job<C> = Box<dyn FnOnce(&C) + Send>;

struct QueueState<C> {
    jobs: VecDeque<Job<C>>,
    /// The number of jobs that are queued or running.
    unfinished_count: usize,
    is_closing: bool,
}

struct JobQueue<C> {
    state: Mutex<QueueState<C>>,
    state_changed: Signal,
}

impl<C> JobQueue<C> {
    /// Waits until `poll` returns a value. There is no deadline, because each wait inside a job has one.
    fn wait_until<T>(
        &self,
        runtime: &Runtime,
        mut poll: impl FnMut(&mut QueueState<C>) -> Option<T>,
    ) -> Option<T> {
        self.state_changed.wait_for(runtime, Time::NEVER, || poll(&mut lock_mutex(&self.state)))
    }

    fn update_state(&self, update: impl FnOnce(&mut QueueState<C>)) {
        update(&mut lock_mutex(&self.state));
        self.state_changed.notify();
    }

    /// Waits for a job. Returns `None` when the queue is empty and closing.
    fn wait_for_job(&self, runtime: &Runtime) -> Option<Job<C>> {
        self.wait_until(runtime, |state| {
            (state.is_closing || !state.jobs.is_empty()).then(|| state.jobs.pop_front())
        })?
    }

    fn run_jobs(&self, runtime: &Runtime, context: C) {
        while let Some(job) = self.wait_for_job(runtime) {
            job(&context);
            self.update_state(|state| state.unfinished_count -= 1);
        }
    }
}

/// Dropping the worker waits for all submitted jobs.
pub(super) struct Worker<C> {
    queue: Arc<JobQueue<C>>,
    thread: Mutex<Option<JoinHandle<()>>>,
    generation: ProcessGeneration,
}

impl<C: Send + 'static> Worker<C> {
    pub(super) fn new() -> Worker<C> {
        let state = Mutex::new(QueueState { jobs: VecDeque::new(), unfinished_count: 0, is_closing: false });
        Worker {
            queue: Arc::new(JobQueue { state, state_changed: Signal::default() }),
            thread: Mutex::new(None),
            generation: ProcessGeneration::default(),
        }
    }

    /// Starts the thread with the result of `create_context`, unless it is running.
    pub(super) fn ensure_started(&self, runtime: &Runtime, create_context: impl FnOnce() -> C) -> Result<()> {
        let mut thread = lock_mutex(&self.thread);
        if thread.is_none() {
            let (queue, thread_runtime, context) = (self.queue.clone(), runtime.clone(), create_context());
            *thread = Some(runtime.spawn("lanai-group", move || queue.run_jobs(&thread_runtime, context))?);
        }
        Ok(())
    }

    /// Queues `job`. The thread must have been started.
    pub(super) fn submit_job(&self, job: Job<C>) {
        self.queue.update_state(|state| {
            state.jobs.push_back(job);
            state.unfinished_count += 1;
        });
    }

    pub(super) fn wait_until_idle(&self, runtime: &Runtime) {
        self.queue.wait_until(runtime, |state| (state.unfinished_count == 0).then_some(()));
    }
}

impl<C> Drop for Worker<C> {
    fn drop(&mut self) {
        // A forked child has no copy of the thread.
        if self.generation.is_inherited() {
            return;
        }
        self.queue.update_state(|state| state.is_closing = true);
        let thread = lock_mutex(&self.thread).take();
        if let Some(Err(error)) = thread.map(|thread| thread.join(Duration::MAX)) {
            log::warn!("cannot join the group's worker thread: {error}");
        }
    }
}

struct ResultSlot<T> {
    /// The job's return value, or the payload of its panic.
    result: Mutex<Option<std::thread::Result<Result<T>>>>,
    completed: Signal,
}

/// The pending result of a nonblocking call. Dropping the handle does not cancel the call.
#[must_use = "the call's result and its error are available only from `wait`"]
pub struct Handle<T> {
    slot: Arc<ResultSlot<T>>,
    runtime: Runtime,
}

impl<T: Send + 'static> Handle<T> {
    /// Returns a handle, and a job that runs `function` and stores its result or its panic in the handle.
    pub(super) fn with_job<C>(
        runtime: &Runtime,
        function: impl FnOnce(&C) -> Result<T> + Send + 'static,
    ) -> (Handle<T>, Job<C>) {
        let slot = Arc::new(ResultSlot { result: Mutex::new(None), completed: Signal::default() });
        let handle = Handle { slot: slot.clone(), runtime: runtime.clone() };
        let job = move |context: &C| {
            let result = panic::catch_unwind(AssertUnwindSafe(|| function(context)));
            *lock_mutex(&slot.result) = Some(result);
            slot.completed.notify();
        };
        (handle, Box::new(job))
    }
}

impl<T> Handle<T> {
    /// Returns whether the call has completed, so that [`wait`](Self::wait) would not block.
    pub fn is_done(&self) -> bool {
        let is_done = lock_mutex(&self.slot.result).is_some();
        if !is_done {
            self.runtime.empty_poll();
        }
        is_done
    }

    /// Waits for the call's result. The group's timeout bounds each wait inside the call.
    ///
    /// # Errors
    /// The call's error.
    ///
    /// # Panics
    /// If the call panicked.
    pub fn wait(self) -> Result<T> {
        let take_result = || lock_mutex(&self.slot.result).take();
        loop {
            if let Some(result) = self.slot.completed.wait_for(&self.runtime, Time::NEVER, take_result) {
                return result.unwrap_or_else(|payload| panic::resume_unwind(payload));
            }
        }
    }
}
