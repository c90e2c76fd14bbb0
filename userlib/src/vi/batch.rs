//! [`Batch`]: posts and polls on one VI under one lock acquisition and one doorbell.

use lanai_transport::{ViIndex, record};

use super::descriptor::{Completion, Data, Descriptor};
use super::notifications::Queue;
use super::send_queue::write_record_header;
use crate::adapter::handle::Adapter;
use crate::adapter::shared::AdapterGuard;
use crate::buffer::extent::copy_small;
use crate::error::{Error, PostResult, Result};
use crate::memory::attributes::MemoryHandle;

/// A sequence of calls on one VI that takes the adapter's lock once and rings the doorbell once. Small messages are
/// coalesced into shared packets.
///
/// Until the batch is dropped, calls on the adapter from other threads block, and those from this thread panic.
pub struct Batch<'a> {
    state: AdapterGuard<'a>,
    adapter: &'a Adapter,
    index: ViIndex,
    /// After an inject, a message shorter than this can be appended to the open coalescing buffer without further
    /// checks. Every event that could make those checks fail flushes the buffer first.
    inject_len_limit: usize,
    /// Declared after `state`, so that it blocks with the lock released.
    receive_barrier: ReceiveBarrier<'a>,
}

/// If set, waits on drop until the posted receives are in the work ring. The caller may then tell the peer to send.
struct ReceiveBarrier<'a>(Option<&'a Adapter>);

impl Drop for Batch<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.receive_barrier.0.is_some() {
            self.state.flush();
            if self.state.tx.channel.is_drained() {
                self.receive_barrier.0 = None;
            }
        }
    }
}

impl Drop for ReceiveBarrier<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(adapter) = self.0 {
            std::hint::cold_path();
            adapter.wait_until_drained();
        }
    }
}

impl<'a> Batch<'a> {
    #[inline(always)]
    pub(super) fn new(adapter: &'a Adapter, index: ViIndex) -> Batch<'a> {
        Batch {
            state: adapter.lock(),
            adapter,
            index,
            inject_len_limit: 0,
            receive_barrier: ReceiveBarrier(None),
        }
    }

    /// Returns the number of descriptors that can be posted on `queue` now.
    #[inline(always)]
    pub fn free_slot_count(&mut self, queue: Queue) -> usize {
        let vi = self.state.vis.get(self.index);
        vi.connection().attributes().depth.saturating_sub(vi.queued_count(queue))
    }

    #[inline(always)]
    pub(crate) fn find_region_len_from(&self, region: MemoryHandle, address: u64) -> Option<usize> {
        self.state.tx.memory.region_len_from(region, address)
    }

    /// Posts a send, an RDMA write or an RDMA read.
    ///
    /// # Errors
    /// As for [`Vi::post_send`](crate::Vi::post_send).
    #[inline(always)]
    pub fn post_send(&mut self, descriptor: Descriptor) -> PostResult {
        self.inject_len_limit = 0;
        let (vi, mut cx) = self.state.borrow_vi(self.index);
        vi.post_send(&mut cx, descriptor)
    }

    /// Posts a send of a copy of `bytes`.
    ///
    /// # Errors
    /// As for [`Vi::send_copy`](crate::Vi::send_copy).
    #[inline(always)]
    pub fn send_copy(&mut self, bytes: &[u8], immediate: Option<u32>, context: u64) -> Result<()> {
        self.inject_len_limit = 0;
        let (vi, mut cx) = self.state.borrow_vi(self.index);
        vi.send_copy(&mut cx, bytes, immediate, context)
    }

    /// Sends a copy of `bytes` with no descriptor and no completion.
    ///
    /// # Errors
    /// As for [`Vi::inject`](crate::Vi::inject).
    #[inline(always)]
    pub fn inject(&mut self, bytes: &[u8], immediate: Option<u32>) -> Result<()> {
        if bytes.len() < self.inject_len_limit
            && let Some(record) = self.state.tx.flows.try_extend_batch(record::HEADER_LEN + bytes.len())
        {
            copy_small(write_record_header(record, immediate), bytes);
            return Ok(());
        }
        let (vi, cx) = self.state.borrow_vi(self.index);
        match vi.try_inject(cx.tx, bytes, immediate) {
            Some(max_len) => {
                self.inject_len_limit = max_len + 1;
                Ok(())
            }
            None => Err(self.handle_failed_inject(bytes.len())),
        }
    }

    /// Polls, so that a caller that retries makes progress, and returns the error.
    #[cold]
    fn handle_failed_inject(&mut self, len: usize) -> Error {
        self.state.poll_with_backoff();
        self.state.vis.get(self.index).build_inject_error(len)
    }

    /// Posts a receive.
    ///
    /// # Errors
    /// As for [`Vi::post_receive`](crate::Vi::post_receive).
    #[inline(always)]
    pub fn post_receive(&mut self, data: impl Into<Data>, context: u64) -> PostResult {
        let data = data.into();
        let (vi, mut cx) = self.state.borrow_vi(self.index);
        vi.post_receive(&mut cx, data, context)?;
        self.receive_barrier.0 = Some(self.adapter);
        Ok(())
    }

    /// Removes the oldest descriptor of `queue` if it is complete. If none is complete, first rings the doorbell and
    /// processes new events.
    #[inline(always)]
    pub fn poll(&mut self, queue: Queue) -> Option<Completion> {
        self.poll_if_empty(queue);
        self.take_completion(queue)
    }

    #[inline(always)]
    fn poll_if_empty(&mut self, queue: Queue) {
        if self.state.borrow_vi(self.index).0.work_queue(queue).completed_count() == 0 {
            self.state.poll_with_backoff();
        }
    }

    /// Removes the oldest descriptor of `queue` if it is complete, without processing new events.
    #[inline(always)]
    pub fn take_completion(&mut self, queue: Queue) -> Option<Completion> {
        let (vi, mut cx) = self.state.borrow_vi(self.index);
        vi.take_completion(&mut cx, queue)
    }

    /// Calls `visit` with the payload and the immediate data of up to `max_count` received messages, posts their
    /// buffers again, and returns their number. This is faster than one [`poll`](Self::poll) and one post for each
    /// message.
    ///
    /// The call stops at a receive that has failed, or that is not a message in a [`Buffer`](crate::Buffer).
    ///
    /// # Errors
    /// [`Error::Fault`] or [`Error::Invalid`] if the oldest completed receive is such a receive. `poll` removes it.
    #[inline]
    pub fn recycle(&mut self, max_count: usize, visit: impl FnMut(&[u8], Option<u32>)) -> Result<usize> {
        self.poll_if_empty(Queue::Receive);
        let (vi, mut cx) = self.state.borrow_vi(self.index);
        let count = vi.recycle_receives(&mut cx, max_count, visit)?;
        if count != 0 {
            self.receive_barrier.0 = Some(self.adapter);
        }
        Ok(count)
    }
}
