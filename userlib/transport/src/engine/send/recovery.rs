//! Loss recovery: acknowledgements, resets, timeouts and peer restarts.

use lanai_protocol::{MacAddr, Time};

use super::SendFlows;
use super::flow::TimeoutAction;
use crate::cause::Cause;
use crate::engine::peer_table::PeerTable;
use crate::qos::scheduler::SendFlowId;
use crate::queue::event::{FlowFailed, Sent};
use crate::wire::header::Header;
use crate::wire::operation::{Flags, Opcode};

impl SendFlows {
    /// Returns the open flow to which an acknowledgement or a reset from `peer` refers.
    #[inline]
    pub(in crate::engine) fn find_flow(&self, peer: MacAddr, response: &Header) -> Option<SendFlowId> {
        let id = SendFlowId(response.flow.get());
        let flow = self.table.get(id)?;
        let is_match = flow.session() == response.session.get() && flow.route().peer == peer;
        (is_match && flow.owner().is_some()).then_some(id)
    }

    #[inline]
    pub(in crate::engine) fn is_established(&self, id: SendFlowId) -> bool {
        self.table[id].is_established()
    }

    #[inline]
    pub(in crate::engine) fn handle_ack(&mut self, now: Time, id: SendFlowId, ack: &Header) -> Option<Sent> {
        let completed_count = self.table[id].handle_ack(now, &mut self.buffer, ack, self.peer_timeout);
        self.table.update_timer(id);
        self.report_progress(now, id, completed_count)
    }

    /// Completes the operations that `reset` acknowledges, and then fails the flow.
    #[cold]
    pub(in crate::engine) fn handle_reset(
        &mut self,
        now: Time,
        id: SendFlowId,
        reset: &Header,
    ) -> (Option<Sent>, Option<FlowFailed>) {
        if reset.has_flag(Flags::OPENING) {
            // The peer may bind the target port later, so the flow keeps probing.
            self.table[id].record_open_error(reset.reset_reason().cause);
            return (None, None);
        }
        let sent = self.complete_until(now, id, reset.sequence.get());
        (sent, self.fail_flow(id, reset.reset_reason()))
    }

    /// Fails the established flows to `peer`, whose engine has been replaced by a new one.
    pub(in crate::engine) fn handle_peer_restart(&mut self, peer: MacAddr) -> Vec<FlowFailed> {
        let mut failures = Vec::new();
        for id in self.table.ids() {
            if self.table[id].route().peer == peer && self.table[id].is_established() {
                failures.extend(self.fail_flow(id, Cause::PeerGone.into()));
            }
        }
        failures
    }

    #[inline]
    pub(in crate::engine) fn next_timeout(&self) -> Time {
        self.table.next_timeout()
    }

    /// Sends a probe on each flow whose retransmission timer has expired, or fails the flow.
    pub(in crate::engine) fn handle_timeouts(&mut self, now: Time, peers: &PeerTable) -> Vec<FlowFailed> {
        let mut failures = Vec::new();
        while let Some(id) = self.table.pop_expired(now) {
            let peer = self.table[id].route().peer;
            match self.table[id].handle_timeout(now, peers.get(peer), self.peer_timeout) {
                TimeoutAction::SendProbe if self.control_packets.len() >= self.table.slot_count() => {}
                TimeoutAction::SendProbe => {
                    self.stats.probe_count += 1;
                    self.control_packets
                        .push_back((peer, self.table[id].build_header(now, id, Opcode::Probe)));
                }
                TimeoutAction::Fail(cause) => {
                    // Short packets still cross a black-holed path, so the requester can be notified of lost replies.
                    let flow = &self.table[id];
                    let can_notify =
                        flow.is_reply_flow() && flow.is_black_holed() && cause != Cause::PeerGone;
                    let lost_replies = flow.queue().operations().iter().filter(|_| can_notify);
                    let sink_keys: Vec<_> =
                        lost_replies.filter_map(|reply| reply.header.completed_sink()).collect();
                    failures.extend(self.fail_flow(id, cause.into()));
                    for sink_key in sink_keys {
                        self.abort_reply(now, peer, sink_key, cause);
                    }
                }
            }
            self.table.update_timer(id);
        }
        failures
    }
}
