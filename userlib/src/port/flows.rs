//! A port's flows, and its state for each of them.
//!
//! For each peer and priority a port has up to three flows: one for message records and RDMA, one for rendezvous
//! payloads, and one for control records. A long payload or a paused sender therefore delays neither of the other two.

use std::collections::VecDeque;

use lanai_protocol::MacAddr;
use lanai_transport::record::{Channel, ControlRecord};
use lanai_transport::{Cause, Endpoint, FlowId, Opcode, Service, work};
use rustc_hash::FxHashMap;
use slab::Slab;

use super::address::{PeerSet, PortAddr};
use super::completion::Completion;
use super::message::{Message, Priority};
use super::options::PortOptions;
use super::wire::{self, Body};
use crate::context::TxContext;
use crate::flow::operation::Tracking;
use crate::flow::route::{FlowOwner, Route};
use crate::flow::state::Flow;
use crate::ids::{PortIndex, RequestSlot, TrackingSlot};
use crate::queue::{LARGE_QUEUE_CAPACITY, RetainedQueues, release_queue, shrink_queue};

/// Bits of [`Route::lane`]. The lowest bit is the priority.
const PRIORITY_LANE_MASK: u8 = 1;
const PAYLOAD_LANE: u8 = 2;
const CONTROL_LANE: u8 = 4;

/// Returns whether `route` is that of message records and RDMA.
pub(super) fn is_record_route(route: &Route) -> bool {
    route.lane & (PAYLOAD_LANE | CONTROL_LANE) == 0
}

/// Returns the ports that `route` leads to.
pub(super) fn find_route_peers(route: &Route) -> PeerSet {
    match route.lane & PAYLOAD_LANE {
        0 => PeerSet::Port(PortAddr::from_endpoint(route.peer, route.target)),
        _ => PeerSet::Node(route.peer),
    }
}

/// A flow of a port.
#[derive(Clone, Copy)]
pub(super) struct PortFlow {
    pub(super) id: FlowId,
    slot: TrackingSlot,
}

/// A record with [`Tracking::Counted`] that the peer's transport has not acknowledged.
pub(super) enum UnackedRecord {
    /// An eager send of the application, which needed no request.
    Send(Completion),
    /// The eager record of a request.
    Request(RequestSlot),
    GroupMessage,
    Control(ControlRecord),
}

struct FlowTracking {
    peer: PortAddr,
    /// In sending order.
    unacked_records: VecDeque<UnackedRecord>,
    /// Whether the queue may keep a large capacity while it is empty.
    retains_queue: bool,
}

pub(super) struct PortFlows {
    index: PortIndex,
    endpoint: Endpoint,
    /// Indexed by [`Priority`].
    services: [Service; 2],
    /// A closed port starts no operation and opens no flow.
    is_closed: bool,
    /// The record flow of the last eager send, while further eager sends need no checks other than their length.
    cached_flow: Option<(PortAddr, Priority, PortFlow)>,
    tracking: Slab<FlowTracking>,
    retained_queues: RetainedQueues<TrackingSlot>,
    /// The ports that this port has exchanged records with, and whether each is confirmed to have been open.
    known_peers: FxHashMap<PortAddr, bool>,
    /// Avoids an update of `known_peers` for consecutive datagrams from one sender.
    last_sender: Option<PortAddr>,
}

impl PortFlows {
    pub(super) fn new(index: PortIndex, endpoint: Endpoint, options: &PortOptions) -> PortFlows {
        PortFlows {
            index,
            endpoint,
            services: [options.low, options.high],
            is_closed: false,
            cached_flow: None,
            tracking: Slab::new(),
            retained_queues: RetainedQueues::default(),
            known_peers: FxHashMap::default(),
            last_sender: None,
        }
    }

    pub(super) fn index(&self) -> PortIndex {
        self.index
    }

    pub(super) fn endpoint(&self) -> Endpoint {
        self.endpoint
    }

    #[inline(always)]
    pub(super) fn is_closed(&self) -> bool {
        self.is_closed
    }

    pub(super) fn record_route(&self, peer: PortAddr, priority: Priority) -> Route {
        Route { source: self.endpoint, peer: peer.node, target: peer.endpoint(), lane: priority as u8 }
    }

    /// Returns the route of rendezvous payloads, which all ports of `node` share.
    pub(super) fn payload_route(&self, node: MacAddr, priority: Priority) -> Route {
        let lane = PAYLOAD_LANE | priority as u8;
        Route { source: self.endpoint, peer: node, target: Endpoint::MANAGER, lane }
    }

    pub(super) fn control_route(&self, peer: PortAddr, priority: Priority) -> Route {
        Route { lane: CONTROL_LANE | priority as u8, ..self.record_route(peer, priority) }
    }

    fn find(tx: &TxContext, route: &Route) -> Option<PortFlow> {
        let id = tx.flows.find(route)?;
        let FlowOwner::Port(_, slot) = tx.flows.get(id).owner() else { return None };
        Some(PortFlow { id, slot })
    }

    /// Returns the flow for `route`, and opens it if necessary.
    pub(super) fn find_or_open(&mut self, tx: &mut TxContext, route: Route) -> PortFlow {
        if let Some(flow) = PortFlows::find(tx, &route) {
            return flow;
        }
        let peer = PortAddr::from_endpoint(route.peer, route.target);
        if is_record_route(&route) {
            self.known_peers.entry(peer).or_default();
        }
        let tracking = FlowTracking { peer, unacked_records: VecDeque::new(), retains_queue: false };
        let slot = TrackingSlot(self.tracking.insert(tracking) as u32);
        let owner = FlowOwner::Port(self.index, slot);
        PortFlow { id: tx.flows.open(&mut tx.channel, route, owner, self.select_service(&route), true), slot }
    }

    pub(super) fn find_or_open_record_flow(
        &mut self,
        tx: &mut TxContext,
        peer: PortAddr,
        priority: Priority,
    ) -> PortFlow {
        self.find_or_open(tx, self.record_route(peer, priority))
    }

    fn select_service(&self, route: &Route) -> Service {
        self.services[usize::from(route.lane & PRIORITY_LANE_MASK)]
    }

    /// Sets the QoS parameters of the current and future flows with `priority`.
    pub(super) fn set_service(&mut self, tx: &mut TxContext, priority: Priority, service: Service) {
        self.services[priority as usize] = service;
        for flow in tx.flows.iter_from(self.endpoint).filter(|flow| flow.is_open()) {
            tx.channel.post(work::SetQos { flow: flow.id(), service: self.select_service(&flow.route()) });
        }
    }

    #[inline(always)]
    pub(super) fn find_cached(&self, peer: PortAddr, priority: Priority) -> Option<PortFlow> {
        let (cached_peer, cached_priority, flow) = self.cached_flow?;
        (cached_peer == peer && cached_priority == priority).then_some(flow)
    }

    pub(super) fn set_cached(&mut self, peer: PortAddr, priority: Priority, flow: PortFlow) {
        self.cached_flow = Some((peer, priority, flow));
    }

    /// Must be called when a flow starts to close, a peer starts to throttle this port, or a request is deferred.
    pub(super) fn clear_cached(&mut self) {
        self.cached_flow = None;
    }

    /// Queues `record` until its acknowledgement. The caller has just sent it with [`Tracking::Counted`].
    #[inline(always)]
    pub(super) fn track_record(&mut self, flow: PortFlow, record: UnackedRecord) {
        self.tracking[flow.slot.0 as usize].unacked_records.push_back(record);
    }

    #[inline(always)]
    pub(super) fn pop_unacked(&mut self, slot: TrackingSlot) -> Option<UnackedRecord> {
        self.tracking[slot.0 as usize].unacked_records.pop_front()
    }

    /// Returns the destination of the flow with `slot`, which is not a payload flow.
    pub(super) fn find_peer(&self, slot: TrackingSlot) -> PortAddr {
        self.tracking[slot.0 as usize].peer
    }

    pub(super) fn has_unacked_records(&self, tx: &TxContext, route: &Route) -> bool {
        PortFlows::find(tx, route)
            .is_some_and(|flow| !self.tracking[flow.slot.0 as usize].unacked_records.is_empty())
    }

    /// Limits the number of drained queues that keep a large capacity. Called after each acknowledgement.
    #[inline(always)]
    pub(super) fn reclaim_if_drained(&mut self, slot: TrackingSlot) {
        let FlowTracking { unacked_records, retains_queue, .. } = &self.tracking[slot.0 as usize];
        if !retains_queue && unacked_records.capacity() > LARGE_QUEUE_CAPACITY && unacked_records.is_empty() {
            self.retain_queue(slot);
        }
    }

    #[cold]
    fn retain_queue(&mut self, slot: TrackingSlot) {
        let tracking = &mut self.tracking[slot.0 as usize];
        tracking.retains_queue = true;
        for evicted_slot in self.retained_queues.insert(slot, tracking.unacked_records.capacity()) {
            if let Some(evicted) = self.tracking.get_mut(evicted_slot.0 as usize) {
                evicted.retains_queue = false;
                shrink_queue(&mut evicted.unacked_records);
            }
        }
    }

    /// Frees the state of a flow that the engine has closed.
    pub(super) fn remove_tracking(&mut self, slot: TrackingSlot) {
        self.tracking.remove(slot.0 as usize);
    }

    /// Records that a datagram has arrived from `sender`.
    #[inline]
    pub(super) fn record_sender(&mut self, sender: PortAddr) {
        if self.last_sender.replace(sender) != Some(sender) {
            self.confirm_peer(sender);
        }
    }

    /// Records that `peer` has been open.
    pub(super) fn confirm_peer(&mut self, peer: PortAddr) {
        self.known_peers.insert(peer, true);
    }

    /// Removes `peer` from the known peers, unless it is confirmed to have been open.
    pub(super) fn remove_unconfirmed_peer(&mut self, peer: PortAddr) {
        if self.known_peers.get(&peer) == Some(&false) {
            self.known_peers.remove(&peer);
        }
    }

    pub(super) fn is_known_peer(&self, peer: PortAddr) -> bool {
        self.known_peers.contains_key(&peer)
    }

    pub(super) fn mark_closed(&mut self) {
        self.is_closed = true;
        self.clear_cached();
    }

    /// Asks the engine to close all flows. Their operations then fail with `cause`.
    pub(super) fn close_all(&self, tx: &mut TxContext, cause: Cause) {
        for id in Vec::from_iter(tx.flows.iter_from(self.endpoint).map(Flow::id)) {
            tx.close_flow(id, cause);
        }
    }

    pub(super) fn has_flows(&self) -> bool {
        !self.tracking.is_empty()
    }

    pub(super) fn release_idle_memory(&mut self) {
        for (_, tracking) in &mut self.tracking {
            release_queue(&mut tracking.unacked_records);
        }
        if self.tracking.capacity() > 4 * self.tracking.len() {
            self.tracking.shrink_to_fit();
        }
    }
}

/// Appends the record for `message` to `flow`. With [`Tracking::Counted`], the caller must also call
/// [`PortFlows::track_record`].
#[inline(always)]
pub(super) fn send_record(
    tx: &mut TxContext,
    flow: PortFlow,
    channel: Channel,
    message: &Message,
    body: Body<&[u8]>,
    tracking: Tracking,
) {
    let record = tx.append_record(flow.id, Opcode::Datagram, wire::record_len(message, body), tracking);
    wire::emit_record(record, channel, message, body);
}
