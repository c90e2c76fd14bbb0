//! The [`Group`] type, with its accessors and point-to-point methods.

use std::sync::Arc;
use std::time::Duration;

use lanai_hal::{Lock, LockGuard, Runtime};
use lanai_transport::collective::Call;
use zerocopy::IntoBytes;

use super::context::GroupContext;
use super::element::{Array, Element};
use super::executor::Executor;
use super::options::GroupOptions;
use super::point_to_point::{MessageSender, Received, flush_messages, receive_message};
use super::worker::{Handle, Worker};
use crate::{Adapter, PortAddr, Result};

/// The state that a group shares with its worker thread.
struct SharedGroup {
    context: Arc<GroupContext>,
    executor: Lock<Executor>,
    sender: MessageSender,
}

/// One member's handle to a group. Any thread may use it, and calls on different groups run concurrently.
///
/// Dropping it waits for the nonblocking calls that were started, and up to [`GroupOptions::timeout`] for the
/// delivery of the messages that it sent.
pub struct Group {
    shared: Arc<SharedGroup>,
    /// `None` in the handle that the worker thread itself uses.
    worker: Option<Worker<Group>>,
}

impl Group {
    pub(super) fn from_context(context: GroupContext, options: GroupOptions) -> Group {
        let context = Arc::new(context);
        let executor = Lock::new(context.runtime(), Executor::new(context.clone(), options));
        let shared = Arc::new(SharedGroup { context, executor, sender: MessageSender::default() });
        Group { shared, worker: Some(Worker::new()) }
    }

    pub(super) fn context(&self) -> &GroupContext {
        &self.shared.context
    }

    /// Waits for all nonblocking calls that were started, then locks the executor.
    pub(super) fn lock_executor(&self) -> LockGuard<'_, Executor> {
        if let Some(worker) = &self.worker {
            worker.wait_until_idle(self.runtime());
        }
        self.shared.executor.lock()
    }

    /// Returns this member's rank.
    pub fn rank(&self) -> usize {
        self.context().rank()
    }

    /// Returns the number of members.
    pub fn size(&self) -> usize {
        self.context().members().size()
    }

    /// Returns the members' port addresses in rank order.
    pub fn members(&self) -> &[PortAddr] {
        self.context().members().addresses()
    }

    /// Returns the cluster of `rank`, as an index into [`clusters`](Self::clusters).
    ///
    /// # Panics
    /// If `rank` is not below [`size`](Self::size).
    pub fn cluster_of(&self, rank: usize) -> usize {
        self.context().topology().layout.cluster_of(rank)
    }

    /// Returns the ranks of each cluster. Clusters are connected by WAN links, and ordered by their lowest ranks.
    pub fn clusters(&self) -> &[Vec<usize>] {
        self.context().topology().layout.clusters()
    }

    /// Returns this member's adapter.
    pub fn adapter(&self) -> &Adapter {
        self.context().port().adapter()
    }

    /// Returns the adapter's runtime, which provides its clock and threads.
    pub fn runtime(&self) -> &Runtime {
        self.context().runtime()
    }

    /// Waits for all nonblocking calls, and returns the options.
    pub fn options(&self) -> GroupOptions {
        self.lock_executor().options()
    }

    /// Waits for all nonblocking calls, and sets the options for later calls.
    pub fn set_options(&self, options: GroupOptions) {
        self.lock_executor().set_options(options);
    }

    /// Waits for all nonblocking calls, and returns the last collective with its selected algorithm and site.
    pub fn last_call(&self) -> Option<Call> {
        self.lock_executor().last_call()
    }

    /// Allocates `len` zeroed elements in DMA-mapped memory.
    ///
    /// # Errors
    /// If the size overflows, or as for [`Adapter::buffer`].
    pub fn array<T: Element>(&self, len: usize) -> Result<Array<T>> {
        Array::allocate(self.adapter(), len)
    }

    /// Runs `calls` on the group's worker thread. Nonblocking and blocking calls execute in the order of submission.
    pub fn start<T: Send + 'static>(
        &self,
        calls: impl FnOnce(&Group) -> Result<T> + Send + 'static,
    ) -> Handle<T> {
        let create_context = || Group { shared: self.shared.clone(), worker: None };
        let start_result = self
            .worker
            .as_ref()
            .map_or(Ok(()), |worker| worker.ensure_started(self.runtime(), create_context));
        let running_worker = self.worker.as_ref().filter(|_| start_result.is_ok());
        let (handle, job) =
            Handle::with_job(self.runtime(), |group| start_result.and_then(|()| calls(group)));
        match running_worker {
            Some(worker) => worker.submit_job(job),
            // This is the worker thread, or the job only reports that the thread could not start.
            None => job(self),
        }
        handle
    }

    /// Sends a copy of `data` to rank `to`, without waiting for the receiver. Messages to one rank arrive in order,
    /// and no message follows one that may have been lost.
    ///
    /// # Errors
    /// [`Error::Fault`](crate::Error::Fault) if an earlier message to `to` may have been lost,
    /// [`Error::Full`](crate::Error::Full) if the queue to `to` stays full for 60 s,
    /// [`Error::Invalid`](crate::Error::Invalid) if `to` is out of range, or the error that closed the group. No part
    /// of `data` is sent then.
    pub fn send<T: Element>(&self, to: usize, tag: u32, data: &[T]) -> Result<()> {
        self.shared.sender.send_message(self.context(), to, tag, data.as_bytes())
    }

    /// Waits for the oldest message with source rank `from` and `tag`, where `None` is a wildcard. A zero `timeout`
    /// polls once.
    ///
    /// # Errors
    /// [`Error::Timeout`](crate::Error::Timeout), which consumes no message. [`Error::Fault`](crate::Error::Fault) if
    /// the message was lost, if rank `from` is unreachable, or if a message to that rank may have been lost.
    /// [`Error::Invalid`](crate::Error::Invalid) if `from` is out of range or the length is not a multiple of the size
    /// of `T`. The error that closed the group.
    pub fn receive<T: Element>(
        &self,
        from: Option<usize>,
        tag: Option<u32>,
        timeout: Duration,
    ) -> Result<Received<T>> {
        receive_message(self.context(), from, tag, timeout)
    }

    /// Waits until every message from [`send`](Self::send) has arrived. A rendezvous message arrives when it is
    /// received.
    ///
    /// # Errors
    /// [`Error::Fault`](crate::Error::Fault) if any message may have been lost,
    /// [`Error::Timeout`](crate::Error::Timeout), or the error that closed the group.
    pub fn flush(&self, timeout: Duration) -> Result<()> {
        let result = flush_messages(self.context(), timeout);
        self.context().check_open()?;
        result
    }
}
