//! The send side of the engine. This module opens and closes flows and queues operations on them, `transmit` turns the
//! operations into packets, and `recovery` handles acknowledgements and timeouts. Methods return their events, and the
//! caller must post them.

mod congestion;
mod flow;
mod flow_table;
mod operation;
mod queue;
mod recovery;
mod reservations;
mod retransmit_timer;
mod rtt;
pub(super) mod transmit;

use std::collections::VecDeque;
use std::time::Duration;

use lanai_protocol::{Class, MacAddr, Time};

pub(super) use self::flow::Route;
use self::flow::{Owner, SendFlow};
use self::flow_table::FlowTable;
pub(super) use self::operation::RegionSource;
use self::operation::{Account, Operation, SendBuffer, Source};
use self::reservations::Reservations;
use super::config::EngineConfig;
use super::error::WorkQueueError;
use super::host_queues::HostQueues;
use crate::cause::Cause;
use crate::ids::{Endpoint, FlowId, MemoryKey};
use crate::limits::{DEFAULT_PEER_TIMEOUT, MAX_INLINE, MAX_MESSAGE, MAX_REPLIES, PEER_TIMEOUT_RANGE};
use crate::memory::SharedSlice;
use crate::qos::admission::AdmissionError;
use crate::qos::scheduler::{Scheduler, SendFlowId};
use crate::qos::service::Service;
use crate::queue::coalesce::CoalesceKey;
use crate::queue::event::{FlowFailed, ReservationDenied, Sent};
use crate::queue::work;
use crate::stats::{ClassStats, Counters};
use crate::wire::header::{Header, ResetReason};
use crate::wire::operation::{Opcode, OperationHeader};

/// A flow that the engine opened is closed after it has been idle for this long.
const ENGINE_FLOW_IDLE_TIMEOUT: Duration = Duration::from_secs(5);
/// A reset for an unknown flow is dropped if this many control packets are already queued.
const MAX_QUEUED_RESETS: usize = 1024;

/// The contents of a reply that the engine sends without involving the library.
pub(super) enum Reply {
    Data { source: RegionSource, len: u32 },
    Empty,
    Error(Cause),
}

pub(super) struct SendFlows {
    table: FlowTable,
    buffer: SendBuffer,
    scheduler: Box<dyn Scheduler>,
    reservations: Reservations,
    /// Probes, closes, and resets for flows that have no receive state.
    control_packets: VecDeque<(MacAddr, Header)>,
    /// The unreliable flow of the last packet. That packet completes after the backend has copied its payload.
    pending_unreliable_flow: Option<SendFlowId>,
    peer_timeout: Duration,
    initial_window: u32,
    coalesce_batches: bool,
    stats: SendStats,
}

#[derive(Default)]
struct SendStats {
    packet_count: u64,
    retransmit_count: u64,
    probe_count: u64,
    bytes_by_class: [u64; Class::COUNT],
}

/// Work requests from the library.
impl SendFlows {
    pub(super) fn new(config: EngineConfig) -> SendFlows {
        SendFlows {
            table: FlowTable::default(),
            buffer: SendBuffer::default(),
            scheduler: config.scheduler,
            reservations: Reservations::new(config.admission_control),
            control_packets: VecDeque::new(),
            pending_unreliable_flow: None,
            peer_timeout: DEFAULT_PEER_TIMEOUT,
            initial_window: config.initial_window,
            coalesce_batches: config.coalesce_batches,
            stats: SendStats::default(),
        }
    }

    /// Returns whether work requests must stay in the ring, because the send buffer is exhausted or `host` is stalled.
    #[inline]
    pub(super) fn is_work_stalled(&self, host: &HostQueues) -> bool {
        self.buffer.is_exhausted(Account::Library) || host.is_stalled()
    }

    #[cold]
    pub(super) fn configure(&mut self, request: work::Configure) -> Result<(), WorkQueueError> {
        let peer_timeout = Duration::from_nanos(request.peer_timeout_ns);
        if !PEER_TIMEOUT_RANGE.contains(&peer_timeout) {
            return Err(WorkQueueError::PeerTimeout(peer_timeout));
        }
        self.peer_timeout = peer_timeout;
        Ok(())
    }

    /// Opens a flow for the library. Returns an event if the flow fails immediately.
    #[cold]
    pub(super) fn open_flow(
        &mut self,
        now: Time,
        request: work::OpenFlow,
    ) -> Result<Option<FlowFailed>, WorkQueueError> {
        let work::OpenFlow { flow, source, target, service, peer, is_reliable } = request;
        match self.table.find_library_flow(flow) {
            Ok(Some(_)) => Err(WorkQueueError::FlowInUse(flow)),
            Ok(None) => Ok(Some(FlowFailed { flow, cause: Cause::TooManyFlows, delivered_count: 0 })),
            Err(_) => {
                let route = Route { peer, source, target, class: service.class() };
                let id = self.insert_flow(now, Owner::Library(flow), route, is_reliable, service);
                Ok(if peer.is_multicast() { self.fail_flow(id, Cause::Unreachable.into()) } else { None })
            }
        }
    }

    #[cold]
    pub(super) fn close_flow(&mut self, now: Time, flow: FlowId) -> Result<(), WorkQueueError> {
        if let Some(id) = self.table.find_library_flow(flow)? {
            self.close(now, id, Owner::Library(flow));
        }
        Ok(())
    }

    #[cold]
    pub(super) fn set_qos(&mut self, request: work::SetQos) -> Result<(), WorkQueueError> {
        if let Some(id) = self.table.find_library_flow(request.flow)? {
            self.table[id].set_class(request.service.class());
            self.scheduler.configure_flow(id, self.table[id].route().source, request.service);
        }
        Ok(())
    }

    #[cold]
    pub(super) fn reserve_rate(
        &mut self,
        request: work::ReserveRate,
    ) -> Result<Option<ReservationDenied>, WorkQueueError> {
        let result = match self.table.find_library_flow(request.flow)? {
            Some(id) if self.table[id].owner().is_some() => self.set_reservation(id, request.rate),
            _ => Err(AdmissionError::FlowFailed),
        };
        Ok(result.err().map(|error| ReservationDenied { flow: request.flow, error }))
    }

    #[inline(always)]
    pub(super) fn queue_batch(
        &mut self,
        now: Time,
        request: work::SendInline,
        batch: impl SharedSlice,
    ) -> Result<(), WorkQueueError> {
        let work::SendInline { flow, key } = request;
        let Some(id) = self.table.find_library_flow(flow)? else { return Ok(()) };
        if !self.table[id].try_coalesce(&mut self.buffer, key, batch) {
            let (len, source) = (batch.size() as u32, self.copy_inline_payload(batch)?);
            let operation = Operation::new(OperationHeader::message(key.opcode(), len), len, source);
            self.enqueue(now, id, operation, self.coalesce_batches.then_some(key));
        }
        Ok(())
    }

    #[inline]
    pub(super) fn queue_transfer(
        &mut self,
        now: Time,
        request: work::Transfer,
        payload: impl SharedSlice,
    ) -> Result<(), WorkQueueError> {
        let work::Transfer { source, flow, len, operation } = request;
        let source = match (source, payload.size()) {
            (_, 0) if len == 0 => Source::Empty,
            (Some(address), 0) if len as usize <= MAX_MESSAGE => Source::Host(address),
            (None, inline_len) if inline_len == len as usize => self.copy_inline_payload(payload)?,
            (_, inline_len) => return Err(WorkQueueError::TransferLength { len, inline_len }),
        };
        if let Some(id) = self.table.find_library_flow(flow)? {
            self.enqueue(now, id, Operation::new(operation, len, source), None);
        }
        Ok(())
    }

    #[inline(always)]
    fn copy_inline_payload(&mut self, payload: impl SharedSlice) -> Result<Source, WorkQueueError> {
        if payload.size() > MAX_INLINE {
            return Err(WorkQueueError::InlineTooLong(payload.size()));
        }
        Ok(self.buffer.copy_payload(payload))
    }
}

/// Operations that the engine originates.
impl SendFlows {
    /// Queues `reply` for the sink buffer `sink_key` of `peer`. Returns `false` if too many replies to that peer in
    /// `class` are unacknowledged.
    pub(super) fn try_queue_reply(
        &mut self,
        now: Time,
        peer: MacAddr,
        class: Class,
        sink_key: MemoryKey,
        reply: Reply,
    ) -> bool {
        let id = self.open_reply_flow(now, peer, class);
        let max_reply_count = if self.buffer.is_exhausted(Account::Engine) { 1 } else { MAX_REPLIES };
        let has_capacity = self.table[id].queue().operations().len() < max_reply_count;
        if has_capacity {
            self.enqueue(now, id, build_reply(sink_key, reply), None);
        }
        has_capacity
    }

    /// Fails the sink buffer `sink_key` of `peer` with `cause`, unless the engine's own budget is exhausted.
    #[cold]
    pub(super) fn abort_reply(&mut self, now: Time, peer: MacAddr, sink_key: MemoryKey, cause: Cause) {
        if !self.buffer.is_exhausted(Account::Engine) {
            let id = self.open_reply_flow(now, peer, Class::default());
            self.enqueue(now, id, build_reply(sink_key, Reply::Error(cause)), None);
        }
    }

    /// Queues a datagram on the engine's flow for `route`.
    pub(super) fn queue_datagram(&mut self, now: Time, route: Route, bytes: &[u8]) {
        let (id, len) = (self.open_engine_flow(now, route), bytes.len() as u32);
        let header = OperationHeader::message(Opcode::Datagram, len);
        self.enqueue(now, id, Operation::new(header, len, Source::Inline(bytes.into())), None);
    }

    /// Queues a reset for a flow that has no receive state.
    pub(super) fn queue_reset(&mut self, peer: MacAddr, reset: Header) {
        if self.control_packets.len() < MAX_QUEUED_RESETS {
            self.control_packets.push_back((peer, reset));
        }
    }

    /// Returns whether the engine's flows to `target` have no unacknowledged operations.
    pub(super) fn are_engine_flows_drained(&self, target: Endpoint) -> bool {
        let mut flows = self.table.engine_flows().filter(|flow| flow.route().target == target);
        flows.all(|flow| flow.queue().operations().is_empty())
    }

    fn open_reply_flow(&mut self, now: Time, peer: MacAddr, class: Class) -> SendFlowId {
        let route = Route { peer, source: Endpoint::MANAGER, target: Endpoint::MANAGER, class };
        self.open_engine_flow(now, route)
    }

    /// Returns the engine's flow for `route`, and opens it if necessary.
    fn open_engine_flow(&mut self, now: Time, route: Route) -> SendFlowId {
        match self.table.find_engine_flow(&route) {
            Some(id) => id,
            None => self.insert_flow(now, Owner::Engine, route, true, route.class.into()),
        }
    }
}

/// Maintenance and statistics.
impl SendFlows {
    /// Shrinks idle queues and closes the engine's idle flows. Returns whether a later call may free more.
    pub(super) fn reclaim(&mut self, now: Time) -> bool {
        for id in self.table.ids() {
            let idle_time = self.table[id].shrink_if_idle(now);
            if self.table[id].owner() == Some(Owner::Engine) && idle_time >= Some(ENGINE_FLOW_IDLE_TIMEOUT) {
                self.close(now, id, Owner::Engine);
            }
        }
        self.table.engine_flows().next().is_some()
    }

    /// Returns `counters` with the send counters filled in.
    pub(super) fn fill_counters(&self, counters: Counters) -> Counters {
        Counters {
            sent: self.stats.packet_count,
            sent_bytes: self.stats.bytes_by_class.iter().sum(),
            retransmitted: self.stats.retransmit_count,
            probes: self.stats.probe_count,
            ..counters
        }
    }

    /// Returns the statistics of the classes that have sent data or have a reservation, highest priority first.
    pub(super) fn class_stats(&self) -> Vec<ClassStats> {
        let mut all_stats: Vec<_> = (Class::ALL.iter().zip(self.stats.bytes_by_class))
            .map(|(class, sent_bytes)| ClassStats {
                priority: class.priority(),
                sent_bytes,
                ..ClassStats::default()
            })
            .collect();
        for id in self.table.ids().filter(|id| self.table[*id].owner().is_some()) {
            let stats = &mut all_stats[self.table[id].route().class.index()];
            stats.flows += 1;
            stats.reserved += self.reservations.rate(id);
            stats.round_trip = stats.round_trip.max(self.table[id].smoothed_rtt_us().unwrap_or(0));
        }
        all_stats.into_iter().rev().filter(|stats| stats.sent_bytes > 0 || stats.reserved > 0).collect()
    }

    #[cfg(test)]
    pub(super) fn queue_capacity(&self, id: SendFlowId) -> usize {
        self.table[id].queue().operations().capacity()
    }
}

/// State transitions, which `transmit` and `recovery` also use.
impl SendFlows {
    fn insert_flow(
        &mut self,
        now: Time,
        owner: Owner,
        route: Route,
        is_reliable: bool,
        service: Service,
    ) -> SendFlowId {
        let session = self.table.next_session(now);
        let id =
            self.table.insert(SendFlow::new(now, owner, route, is_reliable, session, self.initial_window));
        self.scheduler.configure_flow(id, route.source, service);
        id
    }

    /// Queues `operation`. On a failed flow it is dropped, since the library may not have read `FlowFailed` yet.
    #[inline(always)]
    fn enqueue(&mut self, now: Time, id: SendFlowId, operation: Operation, key: Option<CoalesceKey>) {
        let flow = &mut self.table[id];
        if flow.owner().is_some() {
            flow.push(&mut self.buffer, operation, key);
            self.schedule(now, id);
        }
    }

    #[inline]
    fn schedule(&mut self, now: Time, id: SendFlowId) {
        if self.table.mark_scheduled(id) {
            self.scheduler.activate_flow(now, id);
        }
    }

    /// Marks the data of the flow `id` before `sequence` as delivered.
    #[inline]
    fn complete_until(&mut self, now: Time, id: SendFlowId, sequence: u32) -> Option<Sent> {
        let completed_count = self.table[id].complete_until(&mut self.buffer, sequence);
        self.report_progress(now, id, completed_count)
    }

    /// Schedules the flow `id` if its window has opened, and returns the event for `count` completed work requests.
    #[inline]
    fn report_progress(&mut self, now: Time, id: SendFlowId, count: u32) -> Option<Sent> {
        self.schedule(now, id);
        match self.table[id].owner() {
            Some(Owner::Library(flow)) if count != 0 => Some(Sent { flow, count }),
            _ => None,
        }
    }

    /// Terminates the flow `id`. A library flow has an event, and keeps its slot until the library closes it.
    #[cold]
    fn fail_flow(&mut self, id: SendFlowId, reason: ResetReason) -> Option<FlowFailed> {
        let ResetReason { cause, delivered_count } = reason;
        let owner = self.table[id].owner();
        self.terminate(id);
        match owner? {
            Owner::Library(flow) => Some(FlowFailed { flow, cause, delivered_count }),
            Owner::Engine => {
                self.table.remove(id, Owner::Engine);
                None
            }
        }
    }

    /// Frees the slot `id`, and notifies the receiver so that it can free its state too.
    fn close(&mut self, now: Time, id: SendFlowId, owner: Owner) {
        let flow = &self.table[id];
        let is_known_to_peer = flow.owner().is_some() && (flow.is_established() || !flow.is_reliable());
        if is_known_to_peer && self.control_packets.len() < 2 * self.table.slot_count() {
            self.control_packets.push_back((flow.route().peer, flow.build_header(now, id, Opcode::Close)));
        }
        self.terminate(id);
        self.table.remove(id, owner);
    }

    fn terminate(&mut self, id: SendFlowId) {
        self.table[id].terminate(&mut self.buffer);
        self.pending_unreliable_flow.take_if(|pending_id| *pending_id == id);
        // Releasing a reservation cannot fail.
        _ = self.set_reservation(id, 0);
    }

    fn set_reservation(&mut self, id: SendFlowId, rate: u64) -> Result<(), AdmissionError> {
        self.reservations.set_rate(self.scheduler.as_mut(), id, self.table[id].route().peer, rate)
    }
}

fn build_reply(sink_key: MemoryKey, reply: Reply) -> Operation {
    let empty = OperationHeader::reply(sink_key, 0);
    match reply {
        Reply::Data { source, len } => {
            Operation::new(OperationHeader::reply(sink_key, len), len, Source::Region(source))
        }
        Reply::Empty => Operation::new(empty, 0, Source::Empty),
        Reply::Error(cause) => Operation::new(empty.with_error(cause), 0, Source::Empty),
    }
}
