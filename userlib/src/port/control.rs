//! The control records that a port sends, and flow control in both directions.

use lanai_transport::record::{Channel, ControlKind, ControlRecord};
use lanai_transport::{Cause, Opcode, work};
use rustc_hash::FxHashSet;
use zerocopy::IntoBytes;

use super::address::PortAddr;
use super::budget::{ENTRY_OVERHEAD_BYTES, ModeChange, SenderMode, UnexpectedBudget};
use super::deferred_records::DeferredRecords;
use super::flows::{PortFlows, UnackedRecord};
use super::message::{MAX_EAGER, Message, Priority};
use super::wire::{RequestId, build_control_record, is_subject_to_throttle};
use crate::context::TxContext;
use crate::flow::operation::Tracking;

pub(super) struct ControlState {
    /// The memory that this port holds for its senders.
    budget: UnexpectedBudget,
    /// The peers that have asked this port to use rendezvous for small messages.
    throttling_peers: FxHashSet<PortAddr>,
    deferred: DeferredRecords,
    unacked_confirmation_count: usize,
}

impl ControlState {
    pub(super) fn new(eager_budget_bytes: usize, deferred: DeferredRecords) -> ControlState {
        ControlState {
            budget: UnexpectedBudget::new(eager_budget_bytes),
            throttling_peers: FxHashSet::default(),
            deferred,
            unacked_confirmation_count: 0,
        }
    }

    pub(super) fn deferred_records(&mut self) -> &mut DeferredRecords {
        &mut self.deferred
    }

    pub(super) fn has_unacked_confirmations(&self) -> bool {
        self.unacked_confirmation_count != 0
    }

    #[inline]
    pub(super) fn is_throttled_by(&self, peer: PortAddr) -> bool {
        self.throttling_peers.contains(&peer)
    }

    /// Returns whether a message of `len` bytes to `peer` must use the rendezvous protocol.
    pub(super) fn needs_rendezvous(&self, channel: Channel, peer: PortAddr, len: usize) -> bool {
        len > MAX_EAGER || (is_subject_to_throttle(channel, len) && self.is_throttled_by(peer))
    }

    /// Starts a keepalive interval: drops expired records, releases idle memory, and returns the throttling peers.
    pub(super) fn start_interval(&mut self) -> impl Iterator<Item = PortAddr> {
        self.deferred.count_interval();
        self.budget.shrink_to_fit();
        self.throttling_peers.shrink_to_fit();
        self.throttling_peers.iter().copied()
    }
}

/// A port's control state, with the borrows that it needs in order to send records.
pub(super) struct ControlChannel<'a> {
    state: &'a mut ControlState,
    flows: &'a mut PortFlows,
    tx: &'a mut TxContext,
}

impl<'a> ControlChannel<'a> {
    #[inline]
    pub(super) fn new(state: &'a mut ControlState, flows: &'a mut PortFlows, tx: &'a mut TxContext) -> Self {
        ControlChannel { state, flows, tx }
    }

    /// Sets whether this port must use rendezvous for small messages to `peer`.
    pub(super) fn set_throttled_by(&mut self, peer: PortAddr, is_throttled: bool) {
        if is_throttled {
            self.state.throttling_peers.insert(peer);
            self.flows.clear_cached();
        } else {
            self.state.throttling_peers.remove(&peer);
        }
    }

    pub(super) fn send_record(&mut self, peer: PortAddr, priority: Priority, record: ControlRecord) {
        if self.flows.is_closed() {
            return;
        }
        let flow = self.flows.find_or_open(self.tx, self.flows.control_route(peer, priority));
        let len = size_of::<ControlRecord>();
        let bytes = self.tx.append_record(flow.id, Opcode::PortControl, len, Tracking::Counted);
        bytes.copy_from_slice(record.as_bytes());
        self.flows.track_record(flow, UnackedRecord::Control(record));
        if record.kind == ControlKind::Delivered as u8 {
            self.state.unacked_confirmation_count += 1;
            // The charge bounds the records for a peer that requests confirmations and acknowledges none.
            self.charge_sender(peer, ENTRY_OVERHEAD_BYTES);
        }
    }

    /// Tells the sender of `message` that its `request` is delivery-complete.
    pub(super) fn confirm_delivery(&mut self, message: &Message, request: RequestId) {
        let record = build_control_record(ControlKind::Delivered, false, request);
        self.send_record(message.peer, message.priority, record);
    }

    /// Sends a repeatable `record`, unless the high-priority control flow to `peer` has an unacknowledged one.
    fn send_repeated(&mut self, peer: PortAddr, record: ControlRecord) {
        if !self.flows.has_unacked_records(self.tx, &self.flows.control_route(peer, Priority::High)) {
            self.send_record(peer, Priority::High, record);
        }
    }

    /// Handles the acknowledgement of `record`, or the failure of its flow with `cause`.
    pub(super) fn finish_record(&mut self, peer: PortAddr, record: ControlRecord, cause: Option<Cause>) {
        let kind = ControlKind::from_repr(record.kind);
        if matches!(cause, Some(Cause::Unreachable | Cause::TooManyFlows | Cause::Cancelled))
            && matches!(kind, Some(ControlKind::Delivered | ControlKind::Abort))
        {
            self.state.deferred.push(peer, record);
        }
        if kind == Some(ControlKind::Delivered) {
            self.state.unacked_confirmation_count -= 1;
            self.credit_sender(peer, ENTRY_OVERHEAD_BYTES);
        }
    }

    pub(super) fn send_keepalive(&mut self, peer: PortAddr) {
        let keepalive = ControlRecord::new(ControlKind::Keepalive, self.state.is_throttled_by(peer));
        self.send_repeated(peer, keepalive);
    }

    /// Sends `peer` its deferred records, and ends its throttling if it has missed the record that did so.
    pub(super) fn handle_keepalive(&mut self, peer: PortAddr, is_peer_throttled: bool) {
        if is_peer_throttled && self.state.budget.mode(peer) == SenderMode::Eager {
            self.send_repeated(peer, ControlRecord::new(ControlKind::SetThrottle, false));
        }
        for record in self.state.deferred.take(peer) {
            self.send_record(peer, Priority::High, record);
        }
    }

    /// Repeats the request to use rendezvous, if `sender` is restricted. The sender may have lost the first one.
    #[inline]
    pub(super) fn repeat_throttle(&mut self, sender: PortAddr) {
        if self.state.budget.mode(sender) != SenderMode::Eager {
            self.send_repeated(sender, ControlRecord::new(ControlKind::SetThrottle, true));
        }
    }

    /// Accounts for `byte_count` bytes that the port holds for `sender`.
    #[inline]
    pub(super) fn charge_sender(&mut self, sender: PortAddr, byte_count: usize) {
        if let Some(change) = self.state.budget.charge(sender, byte_count) {
            self.apply_mode_change(change);
        }
    }

    /// Reverses [`charge_sender`](Self::charge_sender).
    #[inline]
    pub(super) fn credit_sender(&mut self, sender: PortAddr, byte_count: usize) {
        for change in self.state.budget.release(sender, byte_count) {
            self.apply_mode_change(change);
        }
    }

    #[cold]
    fn apply_mode_change(&mut self, change: ModeChange) {
        let ModeChange { sender, old, new } = change;
        if self.flows.is_closed() {
            return;
        }
        if old == SenderMode::Paused || new == SenderMode::Paused {
            self.set_sender_paused(sender, new == SenderMode::Paused);
        }
        // The NIC's offload handler reads no control records.
        if (old == SenderMode::Eager || new == SenderMode::Eager) && sender.port != PortAddr::OFFLOAD_PORT {
            let record = ControlRecord::new(ControlKind::SetThrottle, new != SenderMode::Eager);
            self.send_record(sender, Priority::High, record);
        }
    }

    /// Makes the engine accept packets from all paused senders again, for a port that is closing.
    pub(super) fn resume_paused_senders(&mut self) {
        for sender in Vec::from_iter(self.state.budget.paused_senders()) {
            self.set_sender_paused(sender, false);
        }
    }

    fn set_sender_paused(&mut self, sender: PortAddr, is_paused: bool) {
        let (target, source) = (self.flows.endpoint(), sender.endpoint());
        self.tx.channel.post(work::PauseSender { target, source, peer: sender.node, is_paused });
    }
}
