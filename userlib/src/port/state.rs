//! The matcher and the sender of one port, and the routing of the port's events.

use lanai_transport::Cause;
use lanai_transport::record::{Channel, ControlKind, ControlRecord};
use rustc_hash::FxHashSet;

use super::address::{PeerSet, PortAddr};
use super::completion::Operation;
use super::context::PortContext;
use super::flows::{UnackedRecord, find_route_peers, is_record_route};
use super::matcher::Matcher;
use super::message::Priority;
use super::monitor::SenderMonitor;
use super::rendezvous;
use super::request_result::{abort_request, finish_if_done, release_reference};
use super::sender::Sender;
use super::wire::RequestId;
use crate::fault::Fault;
use crate::flow::operation::CompletionAction;
use crate::flow::state::{ClosedFlow, FailedFlow};
use crate::ids::{RequestSlot, TrackingSlot};

/// The components of one port that use a [`PortContext`].
#[derive(Default)]
pub(crate) struct PortState {
    pub(super) sender: Sender,
    pub(super) matcher: Matcher,
    pub(super) monitor: SenderMonitor,
    /// Whether a posted receive from one specific port fails when that port is lost.
    monitors_posted_receives: bool,
}

impl PortState {
    pub(super) fn new(monitors_posted_receives: bool) -> PortState {
        PortState { monitors_posted_receives, ..PortState::default() }
    }

    pub(super) fn handle_control(cx: &mut PortContext<'_>, peer: PortAddr, record: &ControlRecord) {
        let (id, flag) = (RequestId(record.target_request.get()), record.flag != 0);
        let request = cx.io.requests.get(id).filter(|request| request.peer() == peer);
        match (ControlKind::from_repr(record.kind), request) {
            (Some(ControlKind::ClearToSend), _) => rendezvous::handle_clear_to_send(cx, peer, record),
            (Some(ControlKind::Delivered), Some(request))
                if request.completion.operation == Operation::Send =>
            {
                request.needs_confirmation = false;
                finish_if_done(cx, id.slot());
            }
            (Some(ControlKind::Abort), Some(request)) => {
                request.peer_request = None;
                abort_request(cx, id, if flag { Cause::Closed } else { Cause::Unreachable });
            }
            (Some(ControlKind::SetThrottle), _) => cx.borrow_control().set_throttled_by(peer, flag),
            (Some(ControlKind::Keepalive), _) => cx.borrow_control().handle_keepalive(peer, flag),
            _ => {}
        }
    }

    /// Handles the end of an operation on the flow with `slot`. The operation has failed if there is a `cause`.
    #[inline]
    pub(crate) fn handle_operation_end(
        cx: &mut PortContext<'_>,
        slot: TrackingSlot,
        action: CompletionAction,
        cause: Option<Cause>,
    ) {
        match action {
            CompletionAction::None | CompletionAction::ReportLoss => {}
            CompletionAction::Count(count) => finish_records(cx, slot, count, cause),
            CompletionAction::Request(request) => release_reference(cx, request, cause),
        }
    }

    /// Handles the release of a sink buffer of the request in `slot`, which has failed if there is a `cause`.
    pub(crate) fn handle_sink_released(cx: &mut PortContext<'_>, slot: RequestSlot, cause: Option<Cause>) {
        release_reference(cx, slot, cause);
    }

    /// Handles the eviction of an idle flow.
    pub(crate) fn handle_flow_evicted(cx: &mut PortContext<'_>) {
        cx.io.flows.clear_cached();
    }

    /// Fails all operations that wait for the peer of the failed `flow`, since they would otherwise never complete.
    pub(crate) fn handle_flow_failed(&mut self, cx: &mut PortContext<'_>, flow: &FailedFlow, cause: Cause) {
        let peers = find_route_peers(&flow.route);
        cx.io.flows.clear_cached();
        if let PeerSet::Port(peer) = peers
            && is_record_route(&flow.route)
        {
            // A peer that is still running repeats its throttle request.
            cx.borrow_control().set_throttled_by(peer, false);
            cx.io.flows.remove_unconfirmed_peer(peer);
            if flow.had_outstanding_data {
                cx.io.injections.record_unflushed_loss(Fault { peer: peer.node, cause });
            }
        }
        cx.io.injections.handle_peer_failure(peers, cause);
        if self.monitors_posted_receives {
            self.matcher.fail_receives_from(cx, peers, cause);
        }
        self.monitor.record_failure(peers, cause);
        let ids = cx.io.requests.find_by_peer(peers);
        self.abort_requests(cx, ids, cause);
    }

    /// Aborts `ids`, which include all active requests to each of their peers.
    fn abort_requests(&mut self, cx: &mut PortContext<'_>, ids: Vec<RequestId>, cause: Cause) {
        for id in ids {
            if let Some(request) = cx.io.requests.get(id) {
                self.sender.remove_deferred(request.peer());
            }
            abort_request(cx, id, cause);
        }
    }

    /// Fails the operations of the closed `flow`, whose tracking state is in `slot`.
    pub(crate) fn handle_flow_closed(cx: &mut PortContext<'_>, slot: TrackingSlot, flow: &ClosedFlow) {
        for action in &flow.actions {
            PortState::handle_operation_end(cx, slot, *action, Some(flow.cause));
        }
        if flow.actions.contains(&CompletionAction::ReportLoss) {
            cx.io.injections.report_loss(&mut cx.io.completions, cx.io.flows.find_peer(slot), flow.cause);
        }
        cx.io.flows.remove_tracking(slot);
    }

    /// Runs once in each keepalive interval: probes the peers that an operation waits for, and releases idle memory.
    pub(super) fn run_keepalive(&mut self, cx: &mut PortContext<'_>) {
        self.matcher.discard_abandoned_claims(cx);
        cx.io.requests.release_idle_memory();
        self.sender.release_idle_memory();
        self.matcher.release_idle_memory();
        cx.io.completions.release_idle_memory();
        cx.io.flows.release_idle_memory();
        let posted_senders = self.matcher.iter_awaited_senders().filter(|_| self.monitors_posted_receives);
        let senders = posted_senders.chain(self.monitor.start_interval());
        // An unknown sender may not have started yet.
        let mut awaited_peers =
            FxHashSet::from_iter(senders.filter(|sender| cx.io.flows.is_known_peer(*sender)));
        // The peers that may have deferred a control record for this port.
        let mut control_peers = FxHashSet::from_iter(cx.io.control.start_interval());
        for request in cx.io.requests.iter_active() {
            match request.remote {
                None => control_peers.insert(request.peer()),
                Some(_) => awaited_peers.insert(request.peer()),
            };
        }
        awaited_peers.extend(&control_peers);
        for peer in awaited_peers {
            let flow = cx.io.flows.find_or_open_record_flow(cx.tx, peer, Priority::Low);
            cx.tx.probe_if_idle(flow.id);
        }
        for peer in control_peers {
            cx.borrow_control().send_keepalive(peer);
        }
    }

    /// Closes the port, and fails all its operations with `cause`. The engine releases their memory later.
    pub(super) fn shut_down(&mut self, cx: &mut PortContext<'_>, cause: Cause) {
        if cx.io.flows.is_closed() {
            return;
        }
        cx.io.flows.mark_closed();
        self.matcher.release_idle_memory();
        cx.io.completions.release_idle_memory();
        self.matcher.shut_down(cx, cause);
        for request in cx.io.requests.iter_active() {
            if let (Operation::Receive, Some(peer_request)) =
                (request.completion.operation, request.peer_request)
            {
                cx.io.control.deferred_records().push_closed_abort(request.peer(), peer_request);
            }
        }
        cx.borrow_control().resume_paused_senders();
        cx.tx.memory.unbind_endpoint(&mut cx.tx.channel, cx.io.flows.endpoint());
        let ids = cx.io.requests.iter_active().map(|request| request.id).collect();
        self.abort_requests(cx, ids, cause);
        cx.io.flows.close_all(cx.tx, cause);
        cx.tx.wait.mark_changed();
    }
}

/// Finishes the `count` oldest tracked records of the flow with `slot`.
#[inline]
fn finish_records(cx: &mut PortContext<'_>, slot: TrackingSlot, count: u32, cause: Option<Cause>) {
    for _ in 0..count {
        match cx.io.flows.pop_unacked(slot) {
            Some(UnackedRecord::Send(mut completion)) => {
                if let Some(cause) = cause {
                    completion.set_failure(cause);
                }
                cx.io.completions.push(completion);
            }
            Some(UnackedRecord::Request(request)) => release_reference(cx, request, cause),
            Some(UnackedRecord::GroupMessage) => {
                let peer = cx.io.flows.find_peer(slot);
                cx.io.injections.finish_pending(&mut cx.io.completions, peer, Channel::GroupMessage, cause);
            }
            Some(UnackedRecord::Control(record)) => {
                let peer = cx.io.flows.find_peer(slot);
                cx.borrow_control().finish_record(peer, record, cause);
            }
            None => break,
        }
    }
    cx.io.flows.reclaim_if_drained(slot);
}
