//! One VI: its connection and its two queues, and the operations that involve more than one of them.
//!
//! Teardown has two steps. The library first asks the engine to release the endpoint, the flow and the sink buffers.
//! Only after the engine has confirmed each release are the queues flushed, which returns their memory.

use lanai_hal::Span;
use lanai_protocol::{MacAddr, Time};
use lanai_transport::{Cause, Endpoint, MAX_RECEIVES, MemoryKey, ViIndex, event};

use super::attributes::{State, ViAttributes};
use super::connection::{ConnectAttempt, Connection};
use super::context::ViContext;
use super::descriptor::{Completion, Data, Descriptor, Operation};
use super::notifications::{CompletionQueueIndex, Queue};
use super::recv_queue::RecvQueue;
use super::send_queue::{SendQueue, append_record};
use super::work_queue::WorkQueue;
use crate::buffer::extent::copy_small;
use crate::context::TxContext;
use crate::error::{Error, PostError, PostResult, Resource, Result};
use crate::fault::{EventResult, Fault};
use crate::flow::operation::{Tracking, Transfer};
use crate::memory::attributes::MemoryHandle;

pub(crate) struct ViState {
    connection: Connection,
    sends: SendQueue,
    receives: RecvQueue,
    /// The cause with which the queues are flushed when teardown finishes. With `None` they keep their descriptors.
    flush_cause: Option<Cause>,
    /// The fault of a connection that ended with unacknowledged messages, until `Vi::flush` returns it.
    unreported_loss: Option<Fault>,
}

/// Accessors.
impl ViState {
    pub(super) fn new(
        index: ViIndex,
        attributes: ViAttributes,
        [send_notifications, receive_notifications]: [Option<CompletionQueueIndex>; 2],
    ) -> ViState {
        ViState {
            connection: Connection::new(index, attributes),
            sends: SendQueue::new(send_notifications),
            receives: RecvQueue::new(receive_notifications),
            flush_cause: None,
            unreported_loss: None,
        }
    }

    #[inline(always)]
    pub(super) fn connection(&self) -> &Connection {
        &self.connection
    }

    pub(super) fn connection_mut(&mut self) -> &mut Connection {
        &mut self.connection
    }

    #[inline(always)]
    pub(super) fn work_queue(&mut self, queue: Queue) -> &mut WorkQueue {
        match queue {
            Queue::Send => self.sends.work_mut(),
            Queue::Receive => self.receives.work_mut(),
        }
    }

    /// Returns the number of descriptors in `queue` whose completions have not been taken.
    #[inline(always)]
    pub(super) fn queued_count(&self, queue: Queue) -> usize {
        match queue {
            Queue::Send => self.sends.len(),
            Queue::Receive => self.receives.work().len(),
        }
    }

    #[inline(always)]
    fn is_full(&self, queue: Queue) -> bool {
        self.queued_count(queue) >= self.connection.attributes().depth
    }

    /// Returns whether no teardown is waiting for the engine.
    pub(super) fn is_released(&self) -> bool {
        self.sends.is_released(&self.connection)
    }

    /// Returns whether the VI has messages that its peer has not acknowledged.
    pub(super) fn has_outstanding_data(&self, tx: &TxContext) -> bool {
        let Some(flow) = self.connection.flow() else { return false };
        tx.flows.get(flow).has_outstanding_data() || self.sends.has_blocked_descriptors()
    }
}

/// The data path.
impl ViState {
    #[inline(always)]
    pub(super) fn post_send(&mut self, cx: &mut ViContext<'_>, descriptor: Descriptor) -> PostResult {
        let has_sink_keys = descriptor.operation == Operation::Send
            || cx.tx.memory.has_sink_capacity(descriptor.max_sink_count());
        if self.is_full(Queue::Send) || !has_sink_keys {
            return Err(PostError::new(Error::Full(Resource::ViSendQueue), descriptor.data.into_buffer()));
        }
        if let Some(cause) = self.sends.post(&self.connection, cx, descriptor) {
            self.break_connection(cx, cause);
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn send_copy(
        &mut self,
        cx: &mut ViContext<'_>,
        bytes: &[u8],
        immediate: Option<u32>,
        context: u64,
    ) -> Result<()> {
        match self.sends.fast_path_flow(&self.connection) {
            Some(flow) if bytes.len() <= self.connection.max_record_len() && !self.is_full(Queue::Send) => {
                self.sends.post_copy(cx.tx, flow, bytes, immediate, context);
                Ok(())
            }
            _ => self.send_copy_in_buffer(cx, bytes, immediate, context),
        }
    }

    #[inline(never)]
    fn send_copy_in_buffer(
        &mut self,
        cx: &mut ViContext<'_>,
        bytes: &[u8],
        immediate: Option<u32>,
        context: u64,
    ) -> Result<()> {
        let buffer = cx.tx.memory.allocator().allocate_copy(bytes)?;
        Ok(self.post_send(cx, Descriptor { immediate, context, ..Descriptor::send(buffer) })?)
    }

    /// Sends `bytes` with no descriptor, if possible. On success, returns the maximum length for further injects.
    #[inline(always)]
    pub(super) fn try_inject(
        &self,
        tx: &mut TxContext,
        bytes: &[u8],
        immediate: Option<u32>,
    ) -> Option<usize> {
        let max_len = self.connection.max_record_len();
        let flow = self.sends.fast_path_flow(&self.connection)?;
        if bytes.len() > max_len || tx.flows.get(flow).is_backlogged() {
            return None;
        }
        copy_small(append_record(tx, flow, bytes.len(), immediate, Tracking::None), bytes);
        Some(max_len)
    }

    /// Returns the reason that [`try_inject`](Self::try_inject) failed for `len` bytes.
    pub(super) fn build_inject_error(&self, len: usize) -> Error {
        let max_len = self.connection.max_record_len();
        match self.connection.state() {
            _ if len > max_len => Error::out_of_range("injected message length", len, 0..=max_len),
            State::Connected => Error::Full(Resource::ViSendQueue),
            State::Error(fault) => fault.into(),
            state => Error::State(state),
        }
    }

    #[inline(always)]
    pub(super) fn post_receive(&mut self, cx: &mut ViContext<'_>, data: Data, context: u64) -> PostResult {
        let segment_count = cx.shared.receive_segment_count + data.extent_count();
        if segment_count > MAX_RECEIVES {
            return Err(PostError::new(Error::Full(Resource::ReceiveSegmentTable), data.into_buffer()));
        }
        if self.is_full(Queue::Receive) {
            return Err(PostError::new(Error::Full(Resource::ViReceiveQueue), data.into_buffer()));
        }
        cx.shared.receive_segment_count = segment_count;
        if let Err(data) = self.receives.try_post_contiguous(&self.connection, cx, data, context) {
            std::hint::cold_path();
            self.post_receive_slow_path(cx, data, context);
        }
        Ok(())
    }

    #[inline(never)]
    fn post_receive_slow_path(&mut self, cx: &mut ViContext<'_>, data: Data, context: u64) {
        self.receives.post(&self.connection, cx, data, context);
        self.flush_receives_if_broken(cx);
    }

    /// Visits up to `max_count` received messages, posts their buffers again, and returns their number.
    #[inline(always)]
    pub(super) fn recycle_receives(
        &mut self,
        cx: &mut ViContext<'_>,
        max_count: usize,
        visit: impl FnMut(&[u8], Option<u32>),
    ) -> Result<usize> {
        let count = self.receives.visit_messages(max_count, visit)?;
        if count != 0 {
            self.receives.repost_buffers(&self.connection, cx, count);
            self.flush_receives_if_broken(cx);
        }
        Ok(count)
    }

    #[inline]
    fn flush_receives_if_broken(&mut self, cx: &mut ViContext<'_>) {
        if let State::Error(fault) = self.connection.state()
            && self.is_released()
        {
            self.receives.flush(&self.connection, cx, fault);
        }
    }

    /// Removes the oldest descriptor of `queue` if it is complete.
    #[inline(always)]
    pub(super) fn take_completion(&mut self, cx: &mut ViContext<'_>, queue: Queue) -> Option<Completion> {
        let work = self.work_queue(queue);
        if queue == Queue::Receive {
            cx.shared.receive_segment_count -= work.peek_completion()?.data.extent_count();
        }
        work.take_completion()
    }

    /// Returns the fault that broke the connection, if `queue` has no descriptor left to report it.
    #[inline]
    pub(super) fn find_fault_if_empty(&self, queue: Queue) -> Option<Fault> {
        let State::Error(fault) = self.connection.state() else { return None };
        // A device failure is reported as `Error::DeviceLost` instead.
        (self.queued_count(queue) == 0 && fault.cause != Cause::DeviceLost).then_some(fault)
    }

    /// Returns the result of `Vi::flush`, or `None` while messages are unacknowledged.
    pub(super) fn poll_flush(&mut self, tx: &TxContext) -> Option<std::result::Result<(), Fault>> {
        match (self.unreported_loss.take(), self.connection.state()) {
            (Some(fault), _) | (None, State::Error(fault)) => Some(Err(fault)),
            _ => (!self.has_outstanding_data(tx)).then_some(Ok(())),
        }
    }
}

/// Event handlers.
impl ViState {
    /// Handles the acknowledgement of `count` descriptors.
    #[inline]
    pub(crate) fn handle_acknowledged(&mut self, cx: &mut ViContext<'_>, count: u32) {
        self.sends.acknowledge(count);
        self.complete_sends(cx);
    }

    /// Handles the release of the sink buffer `key` of descriptor `sequence`, which has failed if there is a `cause`.
    pub(crate) fn handle_sink_released(
        &mut self,
        cx: &mut ViContext<'_>,
        sequence: u64,
        key: MemoryKey,
        cause: Option<Cause>,
    ) {
        self.sends.release_sink(&self.connection, sequence, key, cause);
        if let Some(cause) = cause {
            self.break_connection(cx, cause);
        }
        self.complete_sends(cx);
        self.finish_teardown(cx);
    }

    #[inline]
    fn complete_sends(&mut self, cx: &mut ViContext<'_>) {
        if let Some(cause) = self.sends.complete_finished(&self.connection, cx) {
            self.break_connection(cx, cause);
        }
    }

    #[inline]
    pub(crate) fn handle_records(&mut self, cx: &mut ViContext<'_>, records: Span<'_>) -> EventResult {
        let cause = self.receives.handle_records(&self.connection, cx, records)?;
        self.break_if_receive_failed(cx, cause);
        Ok(())
    }

    #[inline]
    pub(crate) fn handle_data(&mut self, cx: &ViContext<'_>, offset: usize, bytes: Span<'_>) -> EventResult {
        self.receives.handle_data(&self.connection, &cx.tx.memory, offset, bytes)
    }

    #[inline]
    pub(crate) fn handle_message(
        &mut self,
        cx: &mut ViContext<'_>,
        message: event::ReceiveComplete,
    ) -> EventResult {
        let cause = self.receives.handle_message(&self.connection, cx, message)?;
        self.break_if_receive_failed(cx, cause);
        Ok(())
    }

    #[inline]
    fn break_if_receive_failed(&mut self, cx: &mut ViContext<'_>, cause: Option<Cause>) {
        if let Some(cause) = cause.filter(|_| self.connection.is_reliable()) {
            self.break_connection(cx, cause);
        }
    }

    /// Handles the engine's confirmation that it has closed the flow or unbound the endpoint.
    pub(crate) fn handle_released(&mut self, cx: &mut ViContext<'_>) {
        self.connection.confirm_release();
        self.finish_teardown(cx);
    }

    /// Fails the pending descriptors that use `region`, which is being deregistered, and then breaks the connection.
    pub(super) fn handle_deregistration(&mut self, cx: &mut ViContext<'_>, region: MemoryHandle) {
        let fault = self.connection.build_fault(Cause::Protection);
        let is_send_affected = self.sends.work_mut().invalidate_region(region, fault);
        let is_receive_affected = self.receives.work_mut().invalidate_region(region, fault);
        if is_send_affected || is_receive_affected {
            self.break_connection(cx, Cause::Protection);
        }
    }

    /// Handles a disconnect message from the endpoint `sender`.
    pub(super) fn handle_disconnect(&mut self, cx: &mut ViContext<'_>, sender: Endpoint, cause: Cause) {
        let Some(flow) = self.connection.handle_disconnect(sender) else { return };
        if self.connection.is_reliable() && !cx.tx.flows.get(flow).is_idle() {
            // The peer resets the flow in response, and the reset reports exactly how many sends arrived.
            cx.tx.submit(flow, Transfer::keepalive());
        } else {
            self.break_connection(cx, cause);
        }
    }

    /// Handles the failure of the connection manager's flow to this VI's peer.
    pub(super) fn handle_manager_failure(&mut self, cx: &mut ViContext<'_>, cause: Cause) {
        // A reliable connection detects an unresponsive peer through its own flow.
        let is_fatal = cause == Cause::PeerGone || !self.connection.is_reliable();
        if matches!(self.connection.attempt(), ConnectAttempt::Client) {
            self.abort_attempt(cx, self.connection.build_fault(cause).into());
        } else if self.connection.state() == State::Connected && is_fatal {
            self.break_connection(cx, cause);
        }
    }

    /// Runs once in each keepalive interval: releases idle memory, expires the attempt, and probes the peer.
    pub(crate) fn run_keepalive(&mut self, cx: &mut ViContext<'_>, now: Time) {
        self.sends.release_idle_memory();
        self.receives.work_mut().release_idle_memory();
        self.expire_attempt(cx, now);
        self.connection.probe_peer(cx.tx);
    }
}

/// Connection setup and teardown.
impl ViState {
    /// Binds a new endpoint that accepts packets from `peer`, and passes the pending receives to the engine.
    pub(super) fn bind(&mut self, cx: &mut ViContext<'_>, peer: MacAddr) {
        self.connection.bind(cx.tx, cx.shared.allocate_endpoint(self.connection.index()), peer);
        self.unreported_loss = None;
        self.receives.stage_pending(&self.connection, cx);
    }

    /// Ends the connection attempt with `error`. The VI becomes idle and keeps its receives.
    pub(super) fn abort_attempt(&mut self, cx: &mut ViContext<'_>, error: Error) {
        self.connection.end_attempt(Some(error));
        cx.tx.wait.mark_changed();
        self.start_teardown(cx, State::Idle, None);
    }

    /// Aborts a peer-to-peer attempt whose deadline has passed.
    pub(super) fn expire_attempt(&mut self, cx: &mut ViContext<'_>, now: Time) {
        if let Err(error) = self.connection.check_attempt_deadline(now) {
            self.abort_attempt(cx, error);
        }
    }

    /// Ends the connection or the attempt at the application's request.
    pub(super) fn disconnect(&mut self, cx: &mut ViContext<'_>) {
        self.connection.send_disconnect(cx.tx, Cause::Disconnected, false);
        self.connection.end_attempt(None);
        self.start_teardown(cx, State::Idle, Some(Cause::Disconnected));
        cx.tx.wait.mark_changed();
    }

    /// Ends a bound connection because of a fault, and notifies the peer.
    #[cold]
    pub(crate) fn break_connection(&mut self, cx: &mut ViContext<'_>, cause: Cause) {
        if !self.connection.is_bound() {
            return;
        }
        let is_receive_fault = self.sends.work_mut().pending_count() == 0 && self.receives.work().len() != 0;
        self.connection.send_disconnect(cx.tx, cause, is_receive_fault);
        let fault = self.connection.build_fault(cause);
        if self.connection.state() == State::Pending {
            self.connection.end_attempt(Some(fault.into()));
        }
        cx.shared.push_broken_report(self.connection.attributes().context, fault);
        self.start_teardown(cx, State::Error(fault), Some(cause));
    }

    /// Enters `state`, and asks the engine to release the connection. With a `flush_cause` the queues are flushed.
    fn start_teardown(&mut self, cx: &mut ViContext<'_>, state: State, flush_cause: Option<Cause>) {
        cx.tx.flush_staged();
        let cause = flush_cause.unwrap_or(Cause::Disconnected);
        if self.has_outstanding_data(cx.tx) {
            self.unreported_loss.get_or_insert(self.connection.build_fault(cause));
        }
        self.flush_cause = self.flush_cause.or(flush_cause);
        self.connection.request_release(cx.tx, state, cause);
        self.sends.revoke_sinks(cx.tx, cause);
        self.finish_teardown(cx);
    }

    /// Flushes the queues if a teardown requires it and the engine has released their memory.
    fn finish_teardown(&mut self, cx: &mut ViContext<'_>) {
        if !self.connection.is_bound()
            && self.is_released()
            && let Some(cause) = self.flush_cause.take()
        {
            let fault = self.connection.build_fault(cause);
            self.sends.flush(&self.connection, cx, fault, true);
            self.receives.flush(&self.connection, cx, fault);
        }
    }

    /// Starts the teardown after a device failure. The peer cannot be notified.
    pub(crate) fn handle_device_failure(&mut self, cx: &mut ViContext<'_>) {
        self.break_connection(cx, Cause::DeviceLost);
        let fault = self.connection.build_fault(Cause::DeviceLost);
        self.start_teardown(cx, State::Error(fault), Some(fault.cause));
    }

    /// Finishes the teardown without the confirmations of the engine, which has been stopped.
    pub(crate) fn force_release(&mut self, cx: &mut ViContext<'_>) {
        while self.connection.has_pending_releases() {
            self.connection.confirm_release();
        }
        self.finish_teardown(cx);
    }
}
