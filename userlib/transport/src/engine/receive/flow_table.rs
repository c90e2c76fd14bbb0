//! Storage and lookup of receive flows, and the queue of pending acknowledgements.

use std::collections::VecDeque;

use lanai_protocol::{MacAddr, Time};
use rustc_hash::FxHashMap;

use super::flow::ReceiveFlow;
use crate::cause::Cause;
use crate::engine::peer_table::PeerTable;
use crate::limits::MAX_FLOWS;
use crate::wire::header::Header;
use crate::wire::operation::Flags;

/// The index of a slot in [`ReceiveFlows`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::engine) struct ReceiveFlowId(u32);

impl ReceiveFlowId {
    #[inline]
    fn index(self) -> usize {
        self.0 as usize
    }
}

/// The reason why a packet does not open a flow.
#[derive(Debug)]
pub(in crate::engine) enum OpenError {
    /// The packet belongs to an earlier session.
    Stale,
    /// The sender must be sent this reset.
    Rejected(Header),
}

/// The two flags mirror queue membership, so they are kept when a new session replaces the flow.
struct Slot {
    flow: ReceiveFlow,
    is_ack_pending: bool,
    is_deferred: bool,
}

#[derive(Default)]
pub(in crate::engine) struct ReceiveFlows {
    slots: Vec<Slot>,
    free_ids: Vec<ReceiveFlowId>,
    /// Keyed by the sender's address and its identifier of the flow.
    ids: FxHashMap<(MacAddr, u32), ReceiveFlowId>,
    pending_acks: VecDeque<ReceiveFlowId>,
    /// The flows whose senders have been paused.
    deferred_ids: Vec<ReceiveFlowId>,
}

impl ReceiveFlows {
    /// Returns the flow to which `header` from `peer` belongs.
    #[inline]
    pub(in crate::engine) fn find(&self, peer: MacAddr, header: &Header) -> Option<ReceiveFlowId> {
        let id = *self.ids.get(&(peer, header.flow.get()))?;
        (self.slots[id.index()].flow.session() == header.session.get()).then_some(id)
    }

    #[inline]
    pub(in crate::engine) fn flow_mut(&mut self, id: ReceiveFlowId) -> &mut ReceiveFlow {
        &mut self.slots[id.index()].flow
    }

    /// Opens a flow for a packet that [`find`](Self::find) does not match, replacing any earlier session.
    pub(in crate::engine) fn open(
        &mut self,
        now: Time,
        peer: MacAddr,
        header: &Header,
        is_target_bound: bool,
    ) -> Result<ReceiveFlowId, OpenError> {
        let key = (peer, header.flow.get());
        let existing_id = self.ids.get(&key).copied();
        if existing_id.is_some_and(|id| self.slots[id.index()].flow.supersedes(now, header)) {
            return Err(OpenError::Stale);
        }
        let flow = ReceiveFlow::new(peer, header);
        if !header.has_flag(Flags::OPENING) {
            // An earlier engine at this address acknowledged the flow.
            return Err(OpenError::Rejected(flow.into_reset(Cause::PeerGone)));
        }
        let is_full = existing_id.is_none() && self.ids.len() >= MAX_FLOWS;
        if is_full || !is_target_bound {
            // `OPENING` lets the sender retry, since a port may be bound later.
            let flags = if flow.target().is_vi() { Flags::empty() } else { Flags::OPENING };
            let reset = flow.into_reset(if is_full { Cause::TooManyFlows } else { Cause::Closed });
            return Err(OpenError::Rejected(Header { flags: flags.bits(), ..reset }));
        }
        let id =
            existing_id.or_else(|| self.free_ids.pop()).unwrap_or(ReceiveFlowId(self.slots.len() as u32));
        self.ids.insert(key, id);
        match self.slots.get_mut(id.index()) {
            Some(slot) => slot.flow = flow,
            None => self.slots.push(Slot { flow, is_ack_pending: false, is_deferred: false }),
        }
        Ok(id)
    }

    /// Closes the flow to which `header` belongs, and returns whether there is one.
    pub(in crate::engine) fn close(&mut self, now: Time, peer: MacAddr, header: &Header) -> bool {
        self.find(peer, header).map(|id| self.flow_mut(id).close(now)).is_some()
    }

    /// Queues an acknowledgement for the flow `id`, unless one is already queued.
    #[inline]
    pub(in crate::engine) fn schedule_ack(&mut self, id: ReceiveFlowId) {
        if !std::mem::replace(&mut self.slots[id.index()].is_ack_pending, true) {
            self.pending_acks.push_back(id);
        }
    }

    #[inline]
    pub(in crate::engine) fn has_pending_ack(&self) -> bool {
        !self.pending_acks.is_empty()
    }

    /// Returns the destination and the header of the next acknowledgement.
    #[inline]
    pub(in crate::engine) fn pop_ack(&mut self) -> Option<(MacAddr, Header)> {
        let slot = &mut self.slots[self.pending_acks.pop_front()?.index()];
        slot.is_ack_pending = false;
        Some((slot.flow.peer(), slot.flow.take_ack()))
    }

    /// Pauses the sender of the flow `id` at the packet `header`, until it probes or is resumed.
    pub(in crate::engine) fn defer(&mut self, id: ReceiveFlowId, header: &Header) {
        let slot = &mut self.slots[id.index()];
        slot.flow.pause_sender(header);
        if !std::mem::replace(&mut slot.is_deferred, true) {
            self.deferred_ids.push(id);
        }
    }

    /// Resumes the senders of the deferred flows that satisfy `predicate`, the most recently deferred first.
    #[cold]
    pub(in crate::engine) fn resume_deferred(&mut self, predicate: impl Fn(&ReceiveFlow) -> bool) {
        let resumed_ids: Vec<_> =
            self.deferred_ids.extract_if(.., |id| predicate(&self.slots[id.index()].flow)).collect();
        for id in resumed_ids.into_iter().rev() {
            let slot = &mut self.slots[id.index()];
            slot.is_deferred = false;
            slot.flow.resume_sender();
            self.schedule_ack(id);
        }
    }

    /// Closes the flows of engines that have exited, and frees expired flows. Returns whether a later call may free
    /// more.
    pub(in crate::engine) fn reclaim(&mut self, now: Time, peers: &PeerTable) -> bool {
        self.deferred_ids.retain(|id| {
            let slot = &mut self.slots[id.index()];
            slot.is_deferred = !slot.flow.is_closed();
            slot.is_deferred
        });
        let mut has_closed_flows = false;
        self.ids.retain(|_, id| {
            let Slot { flow, is_ack_pending, .. } = &mut self.slots[id.index()];
            if !flow.is_closed() && !peers.is_running(flow.peer(), flow.incarnation()) {
                flow.close(now);
            }
            if flow.has_expired(now) && !*is_ack_pending {
                *flow.reassembly_mut() = Default::default();
                self.free_ids.push(*id);
                return false;
            }
            has_closed_flows |= flow.is_closed();
            true
        });
        has_closed_flows
    }

    /// Returns the destination and the header of a reset for each open flow.
    pub(in crate::engine) fn into_resets(self) -> impl Iterator<Item = (MacAddr, Header)> {
        let open_flows = self.slots.into_iter().map(|slot| slot.flow).filter(|flow| !flow.is_closed());
        open_flows.map(|flow| (flow.peer(), flow.into_reset(Cause::PeerGone)))
    }

    #[cfg(test)]
    pub(in crate::engine) fn is_empty(&self) -> bool {
        self.ids.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PEER: MacAddr = MacAddr([2; 6]);

    fn build_opening_packet(session: u64) -> Header {
        Header { flags: Flags::OPENING.bits(), session: session.into(), ..Header::default() }
    }

    #[test]
    fn later_session_replaces_flow_and_earlier_session_is_stale() {
        let mut flows = ReceiveFlows::default();
        let [earlier, later] = [10, 20].map(build_opening_packet);
        flows.open(Time::ZERO, PEER, &earlier, true).unwrap();
        let id = flows.open(Time::ZERO, PEER, &later, true).unwrap();
        assert_eq!((flows.find(PEER, &earlier), flows.find(PEER, &later)), (None, Some(id)));
        assert!(matches!(flows.open(Time::ZERO, PEER, &earlier, true), Err(OpenError::Stale)));
    }

    #[test]
    fn open_returns_reset_when_port_is_unbound_or_flow_is_unknown() {
        for (packet, is_target_bound, expected) in [
            (build_opening_packet(1), false, (Cause::Closed, true)),
            (Header::default(), true, (Cause::PeerGone, false)),
        ] {
            let result = ReceiveFlows::default().open(Time::ZERO, PEER, &packet, is_target_bound);
            let Err(OpenError::Rejected(reset)) = result else { panic!("expected a reset, got {result:?}") };
            assert_eq!((reset.reset_reason().cause, reset.has_flag(Flags::OPENING)), expected);
        }
    }
}
