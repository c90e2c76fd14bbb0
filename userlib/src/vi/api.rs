//! [`Vi`], and its public calls other than connection setup.

use std::time::Duration;

use lanai_protocol::MacAddr;
use lanai_transport::{MAX_MESSAGE, ViIndex};

use super::attributes::{MAX_DEPTH, State, ViAttributes};
use super::batch::Batch;
use super::completion_queue::CompletionQueue;
use super::descriptor::{Completion, Data, Descriptor};
use super::notifications::Queue;
use crate::adapter::handle::Adapter;
use crate::error::{Error, PostResult, Result, check_range};
use crate::fault::Fault;

/// A virtual interface. Dropping it waits until its sends are acknowledged, for up to the peer timeout and at least
/// 10 s, and then disconnects it.
///
/// Every call takes the adapter's lock and rings the doorbell. A [`Batch`] does that once for many calls.
pub struct Vi {
    adapter: Adapter,
    index: ViIndex,
    /// Keeps the completion queues open while the VI can notify them.
    _completion_queues: [Option<CompletionQueue>; 2],
}

fn validate_attributes(attributes: &ViAttributes) -> Result<()> {
    check_range("max_message_len", attributes.max_message_len, 0..=MAX_MESSAGE)?;
    check_range("depth", attributes.depth, 1..=MAX_DEPTH)
}

impl Adapter {
    /// Creates an idle VI.
    ///
    /// # Errors
    /// [`Error::Invalid`] if an attribute is out of range, [`Error::TooMany`] if the adapter already has
    /// [`MAX_VIS`](super::MAX_VIS) VIs, and [`Error::DeviceLost`].
    pub fn vi(&self, attributes: ViAttributes) -> Result<Vi> {
        self.create_vi_with_queues(attributes, None, None)
    }

    /// Creates an idle VI whose send and receive queues report their completions to the given completion queues.
    ///
    /// # Errors
    /// As for [`vi`](Self::vi), and [`Error::Invalid`] if a completion queue belongs to another adapter.
    pub fn create_vi_with_queues(
        &self,
        attributes: ViAttributes,
        send_completions: Option<&CompletionQueue>,
        receive_completions: Option<&CompletionQueue>,
    ) -> Result<Vi> {
        validate_attributes(&attributes)?;
        let find_index =
            |queue: Option<&CompletionQueue>| queue.map(|queue| queue.index_on(self)).transpose();
        let queue_indexes = [find_index(send_completions)?, find_index(receive_completions)?];
        let mut state = self.lock();
        state.tx.channel.check_device()?;
        let index = state.vis.insert(attributes, queue_indexes)?;
        let _completion_queues = [send_completions.cloned(), receive_completions.cloned()];
        Ok(Vi { adapter: self.clone(), index, _completion_queues })
    }

    /// Waits until a connection breaks, and returns its VI's [`context`](ViAttributes::context) and the fault.
    ///
    /// # Errors
    /// [`Error::Timeout`] or [`Error::DeviceLost`].
    pub fn wait_broken_connection(&self, timeout: Duration) -> Result<(u64, Fault)> {
        self.wait("wait for a broken connection", timeout, |state| state.vis.take_broken_report())
    }
}

impl Vi {
    /// Returns the adapter that the VI was created on.
    #[inline]
    pub fn adapter(&self) -> &Adapter {
        &self.adapter
    }

    pub(super) fn index(&self) -> ViIndex {
        self.index
    }

    /// Starts a batch of calls.
    ///
    /// # Panics
    /// If the calling thread already holds a batch on this adapter.
    #[inline(always)]
    pub fn batch(&self) -> Batch<'_> {
        Batch::new(&self.adapter, self.index)
    }

    /// Posts a send, an RDMA write or an RDMA read.
    ///
    /// # Errors
    /// [`Error::Full`] if the send queue is full. Every other failure, including a VI that is not connected, is
    /// reported in the descriptor's completion.
    #[inline]
    pub fn post_send(&self, descriptor: Descriptor) -> PostResult {
        self.batch().post_send(descriptor)
    }

    /// Posts a send of a copy of `bytes`.
    ///
    /// # Errors
    /// As for [`post_send`](Self::post_send), and [`Error::Device`] if no buffer can be allocated for the copy.
    #[inline]
    pub fn send_copy(&self, bytes: &[u8], immediate: Option<u32>, context: u64) -> Result<()> {
        self.batch().send_copy(bytes, immediate, context)
    }

    /// Sends a copy of up to [`MAX_INJECT`](super::MAX_INJECT) bytes, in order with the posted sends, but with no
    /// descriptor and no completion. A later failure shows in the VI's [`state`](Self::state).
    ///
    /// # Errors
    /// [`Error::Invalid`] if `bytes` is too long, [`Error::Full`] if the VI's flow is backlogged or a fence blocks
    /// sends, [`Error::Fault`] if the connection is broken, and [`Error::State`] if the VI is not connected.
    #[inline]
    pub fn inject(&self, bytes: &[u8], immediate: Option<u32>) -> Result<()> {
        self.batch().inject(bytes, immediate)
    }

    /// Waits until the peer has acknowledged all sends.
    ///
    /// # Errors
    /// [`Error::Fault`] if the connection is broken, or if it has ended with unacknowledged messages since the last
    /// call. After [`Error::Timeout`] the messages are still in flight.
    pub fn flush(&self, timeout: Duration) -> Result<()> {
        let result = self.adapter.wait("flush", timeout, |state| {
            let (vi, cx) = state.borrow_vi(self.index);
            vi.poll_flush(cx.tx)
        })?;
        Ok(result?)
    }

    /// Posts a receive. Messages consume receives in posting order. The VI need not be connected yet.
    ///
    /// # Errors
    /// [`Error::Full`] if the receive queue, or the adapter's table of receive segments, is full.
    #[inline]
    pub fn post_receive(&self, data: impl Into<Data>, context: u64) -> PostResult {
        self.batch().post_receive(data, context)
    }

    /// Removes the oldest descriptor of `queue` if it is complete.
    #[inline(always)]
    pub fn poll(&self, queue: Queue) -> Option<Completion> {
        self.batch().poll(queue)
    }

    /// Waits until the oldest descriptor of `queue` is complete, and removes it.
    ///
    /// # Errors
    /// [`Error::Fault`] if the connection is broken and `queue` is empty, and [`Error::DeviceLost`]. After
    /// [`Error::Timeout`] the descriptor is still posted.
    #[inline]
    pub fn wait(&self, queue: Queue, timeout: Duration) -> Result<Completion> {
        self.adapter.wait("wait for a completion", timeout, |state| {
            let (vi, mut cx) = state.borrow_vi(self.index);
            match vi.take_completion(&mut cx, queue) {
                Some(completion) => Some(Ok(completion)),
                None => vi.find_fault_if_empty(queue).map(|fault| Err(fault.into())),
            }
        })?
    }

    /// Returns the number of descriptors in `queue`, complete or pending.
    pub fn queued_count(&self, queue: Queue) -> usize {
        self.adapter.lock().vis.get(self.index).queued_count(queue)
    }

    /// Processes new events, and returns the connection state.
    pub fn state(&self) -> State {
        let mut state = self.adapter.lock();
        state.poll_with_backoff();
        state.vis.get(self.index).connection().state()
    }

    /// Returns the remote node of the current or last connection.
    pub fn peer(&self) -> MacAddr {
        self.adapter.lock().vis.get(self.index).connection().peer()
    }

    /// Returns the VI's attributes.
    pub fn attributes(&self) -> ViAttributes {
        *self.adapter.lock().vis.get(self.index).connection().attributes()
    }

    /// Changes the VI's attributes, and waits until the engine has applied them.
    ///
    /// # Errors
    /// [`Error::Invalid`] if an attribute is out of range, [`Error::State`] if the reliability or the maximum message
    /// length changes while the VI is not idle, and the errors of [`Adapter::query_counters`].
    pub fn set_attributes(&self, attributes: ViAttributes) -> Result<()> {
        validate_attributes(&attributes)?;
        let mut state = self.adapter.lock();
        let (vi, cx) = state.borrow_vi(self.index);
        vi.connection_mut().set_attributes(cx.tx, attributes)?;
        drop(state);
        self.adapter.synchronize_engine()
    }

    /// Reserves `bytes_per_second`, headers included, for this VI's outgoing traffic, replacing any earlier
    /// reservation. A rate of zero releases the reservation, as does the end of the connection or of the process.
    ///
    /// The NIC schedules the VI at this rate ahead of the weighted flows of its class. Unless the VI has a
    /// [rate limit](crate::Service::capped), it may send faster while the link is otherwise idle.
    ///
    /// # Errors
    /// [`Error::NotAdmitted`] unless every link on the route has the capacity; the earlier reservation then remains.
    /// [`Error::State`] if the VI is not connected.
    pub fn reserve(&self, bytes_per_second: u64) -> Result<()> {
        self.adapter.reserve_rate(bytes_per_second, |state| {
            let connection = state.vis.get(self.index).connection();
            connection.flow().ok_or(Error::State(connection.state()))
        })
    }

    /// Ends the connection or the connection attempt. On return the VI is idle and all descriptors are complete.
    pub fn disconnect(&self) {
        let mut state = self.adapter.lock();
        let (vi, mut cx) = state.borrow_vi(self.index);
        vi.disconnect(&mut cx);
        drop(state);
        self.wait_until_released();
    }

    /// Waits until the engine has confirmed the VI's last teardown.
    pub(super) fn wait_until_released(&self) {
        self.adapter.wait_for_engine(|state| state.vis.get(self.index).is_released());
    }
}

impl Drop for Vi {
    fn drop(&mut self) {
        if self.adapter.is_inherited() {
            return;
        }
        let state = self.adapter.lock();
        let has_outstanding_data = state.vis.get(self.index).has_outstanding_data(&state.tx);
        drop(state);
        if has_outstanding_data && let Err(error) = self.flush(self.adapter.options().linger_timeout()) {
            log::warn!("dropping a VI to {} with unacknowledged messages: {error}", self.peer());
        }
        self.disconnect();
        // The VI's buffers are dropped after the lock is released, since a buffer's owner may use the adapter.
        let _removed_vi = self.adapter.lock().vis.remove(self.index);
    }
}
