//! A multi-producer job queue that wakes its consumer and can be closed.

use std::task::Waker;

use lanai_protocol::Time;

use super::sync::OnceLock;
use super::sync::atomic::{AtomicBool, Ordering, fence};
use super::{Runtime, SegQueue};

/// The jobs for one consumer thread. Each job is either taken or, after the inbox is closed, dropped.
pub(crate) struct Inbox<T> {
    jobs: SegQueue<T>,
    consumer: OnceLock<Waker>,
    is_closed: AtomicBool,
}

impl<T> Default for Inbox<T> {
    fn default() -> Inbox<T> {
        Inbox { jobs: SegQueue::new(), consumer: OnceLock::new(), is_closed: AtomicBool::new(false) }
    }
}

impl<T> Inbox<T> {
    pub(crate) fn submit(&self, job: T) {
        self.jobs.push(job);
        self.wake();
    }

    pub(crate) fn close(&self) {
        self.is_closed.store(true, Ordering::Release);
        self.wake();
    }

    #[inline]
    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::Acquire)
    }

    fn wake(&self) {
        // Of any two concurrent calls of `submit`, `close` and `register_consumer`, one sees the other's store.
        fence(Ordering::SeqCst);
        if self.is_closed() {
            while self.jobs.pop().is_some() {}
        }
        if let Some(consumer) = self.consumer.get() {
            consumer.wake_by_ref();
        }
    }

    /// Makes the calling thread the consumer.
    pub(crate) fn register_consumer(&self, runtime: &Runtime) {
        self.consumer.get_or_init(|| runtime.waker());
        fence(Ordering::SeqCst);
    }

    #[inline]
    pub(crate) fn take(&self) -> Option<T> {
        self.jobs.pop()
    }

    /// Sleeps until there is a job, the inbox closes or `deadline` passes.
    pub(crate) fn sleep(&self, runtime: &Runtime, deadline: Time) {
        // Another wait on this thread may have consumed the wake-up.
        if self.jobs.is_empty() && !self.is_closed() {
            runtime.park_until(deadline);
        }
    }
}
