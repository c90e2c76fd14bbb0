//! One flow: its window of operations in flight, and the backlog of operations that wait for that window.

use std::collections::VecDeque;

use lanai_hal::Span;
use lanai_transport::{
    AdmissionError, Cause, CoalesceKey, FlowId, MAX_REPLIES, MemoryKey, OperationHeader, Payload,
    SendBufferBudget, work,
};

use super::coalescer::RecordBatch;
use super::operation::{CompletionAction, InFlight, Transfer};
use super::poster::Poster;
use super::route::{FlowOwner, Route};
use crate::channel::CommandChannel;
use crate::queue::{LARGE_QUEUE_CAPACITY, release_queue, shrink_queue};

/// Maximum number of copied payload bytes in flight on one flow. DMA-mapped payloads do not count.
const MAX_COPIED_BYTES_IN_FLIGHT: usize = 1 << 20;
/// Backlog length at which a flow rejects injected messages, which no queue depth or token limits.
const MAX_INJECT_BACKLOG: usize = 1024;
/// A flow is closed when more than this number of consecutive periodic scans have found no acknowledgement.
const MAX_IDLE_SCANS: u8 = 5;

/// A batch of records that waits for the window.
struct QueuedBatch {
    key: CoalesceKey,
    records: Vec<u8>,
    action: CompletionAction,
    /// Number of bytes of `records` that have been posted, if the batch had to be split.
    posted_len: usize,
}

enum QueuedOperation {
    Batch(QueuedBatch),
    Transfer(Transfer),
}

/// The event that the engine has failed an open flow. Its operations fail later, with [`ClosedFlow`].
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct FailedFlow {
    pub(crate) owner: FlowOwner,
    pub(crate) route: Route,
    pub(crate) had_outstanding_data: bool,
}

/// The event that the engine has closed a flow, and released the memory of its operations.
#[derive(Debug)]
pub(crate) struct ClosedFlow {
    pub(crate) owner: FlowOwner,
    pub(crate) cause: Cause,
    /// Number of the oldest unacknowledged counted records that the peer received before it reset the flow.
    pub(crate) delivered_count: u32,
    /// The actions of all unacknowledged operations, oldest first.
    pub(crate) actions: Vec<CompletionAction>,
}

pub(crate) struct Flow {
    id: FlowId,
    route: Route,
    owner: FlowOwner,
    is_reliable: bool,
    in_flight: VecDeque<InFlight>,
    copied_bytes_in_flight: usize,
    backlog: VecDeque<QueuedOperation>,
    /// Whether the engine defers the peer's read requests, because this flow has too many replies in its backlog.
    is_peer_paused: bool,
    /// Set when the engine has been asked to close the flow.
    close_cause: Option<Cause>,
    /// From the peer's reset, or zero.
    delivered_count: u32,
    /// Whether a bandwidth reservation may exist, which keeps the flow open while it is idle.
    has_reservation: bool,
    /// The engine's reply to the last reservation request, until the caller has taken it.
    reservation_denial: Option<Box<AdmissionError>>,
    /// Number of periodic scans since the last acknowledgement.
    idle_scan_count: u8,
    /// Whether the flow table lets this flow keep large queues while it is idle.
    pub(super) retains_queues: bool,
    /// Position in the flow table's list for `route.source`.
    pub(super) source_position: u32,
}

impl Flow {
    pub(super) fn new(
        id: FlowId,
        route: Route,
        owner: FlowOwner,
        is_reliable: bool,
        source_position: u32,
    ) -> Flow {
        Flow {
            id,
            route,
            owner,
            is_reliable,
            in_flight: VecDeque::with_capacity(1),
            copied_bytes_in_flight: 0,
            backlog: VecDeque::new(),
            is_peer_paused: false,
            close_cause: None,
            delivered_count: 0,
            has_reservation: false,
            reservation_denial: None,
            idle_scan_count: 0,
            retains_queues: false,
            source_position,
        }
    }

    pub(crate) fn id(&self) -> FlowId {
        self.id
    }

    #[inline]
    pub(crate) fn route(&self) -> Route {
        self.route
    }

    #[inline]
    pub(crate) fn owner(&self) -> FlowOwner {
        self.owner
    }

    #[inline(always)]
    pub(super) fn is_reliable(&self) -> bool {
        self.is_reliable
    }

    #[inline]
    pub(super) fn in_flight_count(&self) -> usize {
        self.in_flight.len()
    }

    /// Returns whether injected messages must be rejected.
    #[inline]
    pub(crate) fn is_backlogged(&self) -> bool {
        self.backlog.len() >= MAX_INJECT_BACKLOG
    }

    /// Returns whether the engine still accepts work entries for the flow.
    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        self.close_cause.is_none()
    }

    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        self.in_flight.is_empty() && self.backlog.is_empty()
    }

    /// Returns whether there is a backlog, or an operation in flight that has a copied payload, has a completion
    /// action or ends a reply. An empty keepalive in flight does not count.
    pub(crate) fn has_outstanding_data(&self) -> bool {
        let has_data = |operation: &InFlight| {
            operation.copied_len != 0
                || operation.action != CompletionAction::None
                || operation.completed_sink.is_some()
        };
        !self.backlog.is_empty() || self.in_flight.iter().any(has_data)
    }

    /// Returns whether any operation with [`CompletionAction::ReportLoss`] is unacknowledged.
    pub(crate) fn has_outstanding_loss_reports(&self) -> bool {
        self.iter_actions().any(|action| action == CompletionAction::ReportLoss)
    }

    fn iter_actions(&self) -> impl Iterator<Item = CompletionAction> {
        let queued_actions = self.backlog.iter().map(|operation| match operation {
            QueuedOperation::Batch(batch) => batch.action,
            QueuedOperation::Transfer(transfer) => transfer.action,
        });
        self.in_flight.iter().map(|operation| operation.action).chain(queued_actions)
    }

    #[inline]
    fn is_window_open(&self, budget: &SendBufferBudget) -> bool {
        self.in_flight.len() < budget.max_operations_per_flow()
            && self.copied_bytes_in_flight < MAX_COPIED_BYTES_IN_FLIGHT
            && self.is_open()
    }

    #[inline(always)]
    fn push_in_flight(&mut self, budget: &mut SendBufferBudget, operation: InFlight) {
        let copied_len = operation.copied_len as usize;
        self.in_flight.push_back(operation);
        self.copied_bytes_in_flight += copied_len;
        budget.charge(1, copied_len);
    }

    /// Posts `batch`, or appends it to the backlog.
    #[inline(always)]
    pub(super) fn submit_batch(&mut self, mut poster: Poster<'_>, batch: RecordBatch<'_>) {
        let is_tracked = matches!(batch.action, CompletionAction::Count(_));
        let key = CoalesceKey::new(self.route.source, batch.opcode, is_tracked);
        let budget = &mut poster.resources.budget;
        if self.backlog.is_empty() && !budget.is_congested() && self.is_window_open(budget) {
            let entry = work::SendInline { flow: self.id, key };
            poster.channel.post_with_payload(entry, Payload::Bytes(batch.records));
            self.push_in_flight(budget, InFlight::for_batch(batch.records.len(), batch.action));
        } else {
            self.queue_batch(key, batch.records, batch.action);
            self.post_backlog(&mut poster);
        }
    }

    /// Appends a batch to the backlog, and coalesces it with the last one if the engine would.
    #[inline(never)]
    fn queue_batch(&mut self, key: CoalesceKey, records: &[u8], action: CompletionAction) {
        if let Some(QueuedOperation::Batch(last)) = self.backlog.back_mut()
            && last.key.can_coalesce(key, last.records.len() + records.len(), self.is_reliable)
            && let Some(merged_action) = last.action.merge(action)
        {
            last.records.extend_from_slice(records);
            last.action = merged_action;
        } else {
            let batch = QueuedBatch { key, records: records.to_vec(), action, posted_len: 0 };
            self.backlog.push_back(QueuedOperation::Batch(batch));
        }
    }

    /// Posts as much of `transfer` as the window allows, and appends the rest to the backlog.
    #[inline]
    pub(super) fn submit_transfer(&mut self, poster: &mut Poster<'_>, transfer: Transfer) {
        let can_post = self.backlog.is_empty() && self.is_window_open(&poster.resources.budget);
        let rest = if can_post { self.post_transfer(poster, transfer) } else { Some(transfer) };
        if let Some(rest) = rest {
            self.backlog.push_back(QueuedOperation::Transfer(rest));
            self.post_backlog(poster);
        }
    }

    /// Applies backpressure to the peer's read requests if the backlog has reached [`MAX_REPLIES`].
    pub(super) fn limit_replies(&mut self, channel: &mut CommandChannel) {
        if self.backlog.len() >= MAX_REPLIES {
            self.set_peer_paused(channel, true);
        }
    }

    fn set_peer_paused(&mut self, channel: &mut CommandChannel, is_paused: bool) {
        if std::mem::replace(&mut self.is_peer_paused, is_paused) != is_paused {
            channel.post(work::PausePeer { peer: self.route.peer, is_paused });
        }
    }

    /// Returns whether [`post_backlog`](Self::post_backlog) may have an effect.
    #[inline]
    pub(super) fn has_backlog_work(&self) -> bool {
        !self.backlog.is_empty() || self.is_peer_paused
    }

    /// Posts operations from the backlog while the window is open.
    #[inline(never)]
    pub(super) fn post_backlog(&mut self, poster: &mut Poster<'_>) {
        while self.is_window_open(&poster.resources.budget) {
            let rest = match self.backlog.pop_front() {
                None => return self.set_peer_paused(poster.channel, false),
                Some(QueuedOperation::Batch(batch)) => {
                    self.post_queued_batch(poster, batch).map(QueuedOperation::Batch)
                }
                Some(QueuedOperation::Transfer(transfer)) => {
                    self.post_transfer(poster, transfer).map(QueuedOperation::Transfer)
                }
            };
            if let Some(rest) = rest {
                self.backlog.push_front(rest);
            }
        }
    }

    /// Posts one operation for `transfer`, and returns the part that did not fit.
    #[inline]
    fn post_transfer(&mut self, poster: &mut Poster<'_>, transfer: Transfer) -> Option<Transfer> {
        let (operation, rest) = poster.post_transfer(self.id, transfer);
        self.push_in_flight(&mut poster.resources.budget, operation);
        rest
    }

    /// Posts one operation for `batch`, and returns the part that did not fit.
    fn post_queued_batch(&mut self, poster: &mut Poster<'_>, mut batch: QueuedBatch) -> Option<QueuedBatch> {
        let operation = if batch.posted_len == 0 && !poster.resources.budget.is_congested() {
            let entry = work::SendInline { flow: self.id, key: batch.key };
            poster.channel.post_with_payload(entry, Payload::Bytes(&batch.records));
            InFlight::for_batch(batch.records.len(), batch.action)
        } else {
            let mut header = OperationHeader::message(batch.key.opcode(), batch.records.len() as u32);
            if batch.posted_len != 0 {
                header = header.advance(batch.posted_len as u32);
            }
            let transfer = Transfer::without_payload(header).with_action(batch.action);
            poster.post_copy(self.id, transfer, Span::from(&mut batch.records[batch.posted_len..]))
        };
        batch.posted_len += operation.copied_len as usize;
        self.push_in_flight(&mut poster.resources.budget, operation);
        (batch.posted_len < batch.records.len()).then_some(batch)
    }

    /// Removes the oldest operations, up to `remaining_count`, while their actions can be merged. Subtracts their
    /// number from `remaining_count`, and returns the merged action.
    #[inline(always)]
    pub(super) fn pop_acknowledged(
        &mut self,
        budget: &mut SendBufferBudget,
        remaining_count: &mut u32,
    ) -> CompletionAction {
        self.idle_scan_count = 0;
        let mut action = self.pop_in_flight(budget);
        *remaining_count -= 1;
        while *remaining_count != 0
            && let Some(merged_action) = self.in_flight.front().and_then(|next| action.merge(next.action))
        {
            self.pop_in_flight(budget);
            action = merged_action;
            *remaining_count -= 1;
        }
        action
    }

    #[inline(always)]
    fn pop_in_flight(&mut self, budget: &mut SendBufferBudget) -> CompletionAction {
        let Some(operation) = self.in_flight.pop_front() else { return CompletionAction::None };
        self.copied_bytes_in_flight -= operation.copied_len as usize;
        budget.release(1, operation.copied_len as usize);
        operation.action
    }

    /// Records that the engine has failed the open flow, after the peer received `delivered_count` counted records.
    pub(super) fn record_failure(&mut self, delivered_count: u32) -> FailedFlow {
        self.delivered_count = delivered_count;
        FailedFlow { owner: self.owner, route: self.route, had_outstanding_data: self.has_outstanding_data() }
    }

    /// Asks the engine to close an open flow.
    pub(super) fn request_close(&mut self, channel: &mut CommandChannel, cause: Cause) {
        self.close_cause = Some(cause);
        channel.post(work::CloseFlow { flow: self.id });
    }

    /// Releases the budget of a flow that the engine has closed, and aborts its unfinished replies. Returns `None` if
    /// no close was requested.
    pub(super) fn finish_close(
        &mut self,
        channel: &mut CommandChannel,
        budget: &mut SendBufferBudget,
    ) -> Option<ClosedFlow> {
        let cause = self.close_cause?;
        budget.release(self.in_flight.len(), self.copied_bytes_in_flight);
        self.set_peer_paused(channel, false);
        self.abort_replies(channel, cause);
        let counted_records = self.in_flight.iter().map_while(|operation| match operation.action {
            CompletionAction::Count(count) => Some(count),
            _ => None,
        });
        let delivered_count = self.delivered_count.min(counted_records.sum());
        let actions = self.iter_actions().collect();
        Some(ClosedFlow { owner: self.owner, cause, delivered_count, actions })
    }

    /// Tells the peer that the unacknowledged replies are lost. The peer's own flows may still work, so it would not
    /// detect the loss.
    fn abort_replies(&self, channel: &mut CommandChannel, cause: Cause) {
        let remote_cause = match cause {
            Cause::PeerGone | Cause::DeviceLost => return,
            Cause::Cancelled => Cause::Closed,
            other => other,
        };
        let posted_sinks =
            self.in_flight.iter().filter_map(|operation| Some(MemoryKey(operation.completed_sink?.get())));
        let queued_sinks = self.backlog.iter().filter_map(|operation| match operation {
            QueuedOperation::Batch(_) => None,
            QueuedOperation::Transfer(transfer) => transfer.header.completed_sink(),
        });
        for key in posted_sinks.chain(queued_sinks) {
            channel.post(work::AbortReply { key, cause: remote_cause, peer: self.route.peer });
        }
    }

    /// Requests a reservation of `bytes_per_second`. Returns the argument for
    /// [`finish_reservation`](Self::finish_reservation).
    pub(crate) fn request_reservation(
        &mut self,
        channel: &mut CommandChannel,
        bytes_per_second: u64,
    ) -> bool {
        channel.post(work::ReserveRate { rate: bytes_per_second, flow: self.id });
        std::mem::replace(&mut self.has_reservation, true)
    }

    pub(super) fn deny_reservation(&mut self, error: AdmissionError) {
        self.reservation_denial = Some(Box::new(error));
    }

    /// Returns the result of the request for `bytes_per_second`, which the engine has processed.
    pub(crate) fn finish_reservation(
        &mut self,
        bytes_per_second: u64,
        was_active: bool,
    ) -> Result<(), Box<AdmissionError>> {
        let denial = self.reservation_denial.take();
        self.has_reservation = if denial.is_some() { was_active } else { bytes_per_second != 0 };
        denial.map_or(Ok(()), Err)
    }

    /// Returns whether the flow can be closed without any effect on its owner. A VI's flow is its connection.
    pub(super) fn is_evictable(&self) -> bool {
        self.is_idle() && self.is_open() && !self.has_reservation && !self.route.source.is_vi()
    }

    /// Counts one periodic scan, and returns whether the flow has been unused for long enough to be closed.
    pub(super) fn count_idle_scan(&mut self) -> bool {
        self.idle_scan_count = self.idle_scan_count.saturating_add(1);
        self.idle_scan_count > MAX_IDLE_SCANS
    }

    #[inline]
    pub(super) fn queue_capacity(&self) -> usize {
        self.in_flight.capacity() + self.backlog.capacity()
    }

    #[inline]
    pub(super) fn has_large_queues(&self) -> bool {
        self.queue_capacity() > LARGE_QUEUE_CAPACITY
    }

    pub(super) fn shrink_queues(&mut self) {
        shrink_queue(&mut self.in_flight);
        shrink_queue(&mut self.backlog);
    }

    pub(super) fn release_idle_memory(&mut self) {
        release_queue(&mut self.in_flight);
        release_queue(&mut self.backlog);
    }
}
