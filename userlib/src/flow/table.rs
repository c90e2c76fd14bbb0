//! The flows of an adapter. Event handlers return their results, and the dispatcher routes those to the flow's owner.

use lanai_protocol::{Class, MacAddr};
use lanai_transport::{
    AdmissionError, Cause, Endpoint, FlowId, MAX_FLOWS, Opcode, OperationHeader, Service, event,
    max_batch_len, work,
};
use rustc_hash::FxHashMap;

use super::coalescer::Coalescer;
use super::id_table::IdTable;
use super::operation::{CompletionAction, Source, Tracking, Transfer};
use super::poster::{Poster, SendResources};
use super::route::{FlowOwner, Route};
use super::state::{ClosedFlow, FailedFlow, Flow};
use crate::channel::CommandChannel;
use crate::fault::{EventError, EventResult};
use crate::memory::registry::MemoryRegistry;
use crate::queue::RetainedQueues;

/// With more flows than this, a port's flow is closed as soon as it is idle.
const EVICTION_THRESHOLD: usize = MAX_FLOWS / 2;

/// The operations that a `Sent` event acknowledges and that are still in their flow.
pub(crate) struct Acknowledgement {
    flow: FlowId,
    remaining_count: u32,
    pub(crate) owner: FlowOwner,
}

#[derive(Default)]
pub(crate) struct FlowTable {
    /// The open and the closing flows.
    flows: IdTable<Flow>,
    /// The open flows.
    ids_by_route: FxHashMap<Route, FlowId>,
    /// The open and the closing flows. No list is empty.
    ids_by_source: FxHashMap<Endpoint, Vec<FlowId>>,
    retained_queues: RetainedQueues<FlowId>,
    coalescer: Coalescer,
    resources: SendResources,
}

/// Lookup and creation.
impl FlowTable {
    #[inline(always)]
    pub(crate) fn get(&self, id: FlowId) -> &Flow {
        &self.flows[id.index()]
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, id: FlowId) -> &mut Flow {
        &mut self.flows[id.index()]
    }

    /// Returns the flow that an event refers to.
    fn get_checked(&mut self, id: FlowId) -> EventResult<&mut Flow> {
        self.flows.get_mut(id.index()).ok_or(EventError::UnknownFlow { flow: id })
    }

    /// Returns the open flow for `route`.
    #[inline]
    pub(crate) fn find(&self, route: &Route) -> Option<FlowId> {
        self.ids_by_route.get(route).copied()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Flow> {
        self.flows.iter()
    }

    /// Returns the open and the closing flows from `source`.
    pub(crate) fn iter_from(&self, source: Endpoint) -> impl Iterator<Item = &Flow> {
        self.ids_by_source.get(&source).into_iter().flatten().map(|id| self.get(*id))
    }

    /// Opens a flow. If the engine has too many, it reports [`Cause::TooManyFlows`] like any other flow failure.
    pub(crate) fn open(
        &mut self,
        channel: &mut CommandChannel,
        route: Route,
        owner: FlowOwner,
        service: Service,
        is_reliable: bool,
    ) -> FlowId {
        let source_ids = self.ids_by_source.entry(route.source).or_default();
        let source_position = source_ids.len() as u32;
        let build_flow =
            |index| Flow::new(FlowId::from_index(index), route, owner, is_reliable, source_position);
        let id = FlowId::from_index(self.flows.insert_with(build_flow));
        source_ids.push(id);
        self.ids_by_route.insert(route, id);
        let Route { source, peer, target, .. } = route;
        channel.post(work::OpenFlow { flow: id, source, target, service, peer, is_reliable });
        id
    }

    /// Returns the reliable flow for `route`, and opens it if necessary.
    #[inline]
    pub(crate) fn find_or_open(
        &mut self,
        channel: &mut CommandChannel,
        route: Route,
        owner: FlowOwner,
        service: Service,
    ) -> FlowId {
        self.find(&route).unwrap_or_else(|| self.open(channel, route, owner, service, true))
    }

    fn remove(&mut self, id: FlowId) {
        let Some(flow) = self.flows.remove(id.index()) else { return };
        let Some(source_ids) = self.ids_by_source.get_mut(&flow.route().source) else { return };
        source_ids.swap_remove(flow.source_position as usize);
        if let Some(moved_id) = source_ids.get(flow.source_position as usize) {
            self.flows[moved_id.index()].source_position = flow.source_position;
        } else if source_ids.is_empty() {
            self.ids_by_source.remove(&flow.route().source);
        }
    }
}

/// Submission.
impl FlowTable {
    /// Appends a record of `len` bytes to the next batch of flow `id`, and returns it for the caller to fill.
    #[inline(always)]
    pub(crate) fn append_record(
        &mut self,
        channel: &mut CommandChannel,
        memory: &MemoryRegistry,
        id: FlowId,
        opcode: Opcode,
        len: usize,
        tracking: Tracking,
    ) -> &mut [u8] {
        if !self.coalescer.accepts(id, tracking, len) {
            if !self.coalescer.is_empty() {
                self.submit_open_batch(channel, memory);
            }
            self.coalescer.open_batch(id, opcode, tracking, max_batch_len(self.get(id).is_reliable()));
            channel.mark_staged();
        }
        self.coalescer.append_record(len, tracking)
    }

    /// Appends an uncounted record of `len` bytes to the open batch, whichever flow that is for, if it fits.
    #[inline(always)]
    pub(crate) fn try_extend_batch(&mut self, len: usize) -> Option<&mut [u8]> {
        self.coalescer.try_extend(len)
    }

    /// Posts the staged receives and then the open batch.
    #[inline(always)]
    pub(crate) fn flush_staged(&mut self, channel: &mut CommandChannel, memory: &MemoryRegistry) {
        if self.coalescer.is_empty() {
            channel.post_staged_receives();
        } else {
            self.submit_open_batch(channel, memory);
        }
    }

    #[inline(never)]
    fn submit_open_batch(&mut self, channel: &mut CommandChannel, memory: &MemoryRegistry) {
        // The peer's response to the batch may need these receives.
        channel.post_staged_receives();
        let batch = self.coalescer.take_batch();
        self.flows[batch.flow.index()]
            .submit_batch(Poster { channel, memory, resources: &mut self.resources }, batch);
    }

    /// Submits `transfer` to flow `id`, after all staged work.
    pub(crate) fn submit(
        &mut self,
        channel: &mut CommandChannel,
        memory: &MemoryRegistry,
        id: FlowId,
        transfer: Transfer,
    ) {
        self.flush_staged(channel, memory);
        let mut poster = Poster { channel, memory, resources: &mut self.resources };
        self.flows[id.index()].submit_transfer(&mut poster, transfer);
    }

    /// As [`submit`](Self::submit), with backpressure, since the peer can request any number of replies.
    pub(crate) fn submit_reply(
        &mut self,
        channel: &mut CommandChannel,
        memory: &MemoryRegistry,
        id: FlowId,
        reply: Transfer,
    ) {
        self.submit(channel, memory, id, reply);
        self.get_mut(id).limit_replies(channel);
    }

    /// Submits the reply to a read of a region that is not DMA-mapped.
    pub(crate) fn handle_read_request(
        &mut self,
        channel: &mut CommandChannel,
        memory: &MemoryRegistry,
        request: event::ReadRequest,
    ) {
        let event::ReadRequest { offset, key, len, sink_key, endpoint, peer, class } = request;
        let mut reply = Transfer::without_payload(OperationHeader::reply(sink_key, len));
        if len != 0 {
            reply.source = Source::Region { key, endpoint, offset: offset as usize, len: len as usize };
        }
        let id = self.open_reply_flow(channel, peer, class);
        self.submit_reply(channel, memory, id, reply);
    }

    /// Submits the empty reply that confirms the placement of all earlier `WriteData` events.
    pub(crate) fn handle_confirm_request(
        &mut self,
        channel: &mut CommandChannel,
        memory: &MemoryRegistry,
        request: event::ConfirmRequest,
    ) {
        let id = self.open_reply_flow(channel, request.peer, request.class);
        let reply = Transfer::without_payload(OperationHeader::reply(request.sink_key, 0));
        self.submit_reply(channel, memory, id, reply);
    }

    fn open_reply_flow(&mut self, channel: &mut CommandChannel, peer: MacAddr, class: Class) -> FlowId {
        self.find_or_open(channel, Route::read_reply(peer, class), FlowOwner::ConnectionManager, class.into())
    }

    /// Submits a keepalive, unless an unacknowledged operation already tests whether the peer responds.
    pub(crate) fn probe_if_idle(
        &mut self,
        channel: &mut CommandChannel,
        memory: &MemoryRegistry,
        id: FlowId,
    ) {
        if self.get(id).is_idle() {
            self.submit(channel, memory, id, Transfer::keepalive());
        }
    }
}

/// Acknowledgement, failure and closing.
impl FlowTable {
    /// Validates a `Sent` event. The caller then calls [`pop_acknowledged`](Self::pop_acknowledged) until it returns
    /// `None`, and finally [`finish_acknowledgement`](Self::finish_acknowledgement).
    #[inline(always)]
    pub(crate) fn begin_acknowledgement(&self, id: FlowId, count: u32) -> EventResult<Acknowledgement> {
        let flow = self.flows.get(id.index()).ok_or(EventError::UnknownFlow { flow: id })?;
        let in_flight_count = flow.in_flight_count();
        if count as usize > in_flight_count {
            return Err(EventError::TooManyAcknowledged { flow: id, in_flight_count, count });
        }
        Ok(Acknowledgement { flow: id, remaining_count: count, owner: flow.owner() })
    }

    /// Removes the next run of acknowledged operations whose actions can be merged, and returns the merged action.
    #[inline(always)]
    pub(crate) fn pop_acknowledged(
        &mut self,
        acknowledgement: &mut Acknowledgement,
    ) -> Option<CompletionAction> {
        if acknowledgement.remaining_count == 0 {
            return None;
        }
        let flow = &mut self.flows[acknowledgement.flow.index()];
        Some(flow.pop_acknowledged(&mut self.resources.budget, &mut acknowledgement.remaining_count))
    }

    /// Refills the window, or reclaims the memory of a drained flow. Returns whether the flow was evicted (closed).
    #[inline(always)]
    pub(crate) fn finish_acknowledgement(
        &mut self,
        channel: &mut CommandChannel,
        memory: &MemoryRegistry,
        acknowledgement: Acknowledgement,
    ) -> bool {
        let exceeds_eviction_threshold = self.flows.len() > EVICTION_THRESHOLD;
        let flow = &mut self.flows[acknowledgement.flow.index()];
        if flow.has_backlog_work() {
            flow.post_backlog(&mut Poster { channel, memory, resources: &mut self.resources });
        }
        let needs_reclaim = exceeds_eviction_threshold || (!flow.retains_queues && flow.has_large_queues());
        needs_reclaim && flow.is_idle() && self.reclaim_drained_flow(channel, memory, acknowledgement.flow)
    }

    #[cold]
    fn reclaim_drained_flow(
        &mut self,
        channel: &mut CommandChannel,
        memory: &MemoryRegistry,
        id: FlowId,
    ) -> bool {
        let flow = &mut self.flows[id.index()];
        let belongs_to_port = matches!(flow.owner(), FlowOwner::Port(..));
        if flow.has_large_queues() && !std::mem::replace(&mut flow.retains_queues, true) {
            for evicted_id in self.retained_queues.insert(id, flow.queue_capacity()) {
                if let Some(evicted) = self.flows.get_mut(evicted_id.index()) {
                    evicted.retains_queues = false;
                    evicted.shrink_queues();
                }
            }
        }
        belongs_to_port && self.flows.len() > EVICTION_THRESHOLD && self.try_evict(channel, memory, id)
    }

    /// Runs once in each keepalive interval: shrinks all queues, and closes the flows that have stayed idle. Returns
    /// the owners of those flows.
    pub(crate) fn evict_idle_flows(
        &mut self,
        channel: &mut CommandChannel,
        memory: &MemoryRegistry,
    ) -> Vec<FlowOwner> {
        let mut owners = Vec::new();
        for id in Vec::from_iter(self.iter().map(Flow::id)) {
            let flow = self.get_mut(id);
            flow.release_idle_memory();
            if flow.count_idle_scan() && self.try_evict(channel, memory, id) {
                owners.push(self.get(id).owner());
            }
        }
        self.flows.shrink();
        self.ids_by_route.shrink_to(4 * self.ids_by_route.len());
        self.resources.has_allocation_failed = false;
        owners
    }

    /// Closes flow `id` if it is idle. The next send on its route opens a new flow.
    fn try_evict(&mut self, channel: &mut CommandChannel, memory: &MemoryRegistry, id: FlowId) -> bool {
        // The open batch may belong to this flow.
        self.flush_staged(channel, memory);
        let is_evictable = self.get(id).is_evictable();
        if is_evictable {
            self.close(channel, memory, id, Cause::Cancelled);
        }
        is_evictable
    }

    /// Asks the engine to close flow `id`. When it has, the flow's operations fail with `cause`.
    pub(crate) fn close(
        &mut self,
        channel: &mut CommandChannel,
        memory: &MemoryRegistry,
        id: FlowId,
        cause: Cause,
    ) {
        self.flush_staged(channel, memory);
        let flow = &mut self.flows[id.index()];
        if flow.is_open() {
            self.ids_by_route.remove(&flow.route());
            flow.request_close(channel, cause);
        }
    }

    /// Starts to close the flow that `failure` reports. Returns `None` if it is already closing.
    pub(crate) fn handle_failed(
        &mut self,
        channel: &mut CommandChannel,
        memory: &MemoryRegistry,
        failure: event::FlowFailed,
    ) -> EventResult<Option<FailedFlow>> {
        let flow = self.get_checked(failure.flow)?;
        if !flow.is_open() {
            return Ok(None);
        }
        let failed_flow = flow.record_failure(failure.delivered_count);
        self.close(channel, memory, failure.flow, failure.cause);
        Ok(Some(failed_flow))
    }

    /// Removes flow `id`, which the engine has closed.
    pub(crate) fn handle_closed(
        &mut self,
        channel: &mut CommandChannel,
        memory: &MemoryRegistry,
        id: FlowId,
    ) -> EventResult<ClosedFlow> {
        self.flush_staged(channel, memory);
        let flow = self.flows.get_mut(id.index()).ok_or(EventError::UnknownFlow { flow: id })?;
        let closed_flow = flow.finish_close(channel, &mut self.resources.budget);
        let closed_flow = closed_flow.ok_or(EventError::UnrequestedClose { flow: id })?;
        self.remove(id);
        Ok(closed_flow)
    }

    pub(crate) fn handle_reservation_denied(&mut self, id: FlowId, error: AdmissionError) -> EventResult {
        self.get_checked(id)?.deny_reservation(error);
        Ok(())
    }
}
