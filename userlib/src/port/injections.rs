//! The accounting for messages that have no completion: injected messages and group messages. There is no I/O here.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use lanai_transport::Cause;
use lanai_transport::record::Channel;

use super::address::{PeerSet, PortAddr};
use super::completion::{Completion, CompletionQueues, Operation};
use super::message::Message;
use crate::buffer::owned::Buffer;
use crate::fault::Fault;

#[derive(Default)]
pub(super) struct InjectionTracker {
    /// For each peer and channel, the number of unfinished injected requests and group messages. A peer whose counts
    /// are all zero has no entry.
    pending_counts: BTreeMap<PortAddr, [usize; Channel::ALL.len()]>,
    /// The first loss that no flush has returned.
    unflushed_loss: Option<Fault>,
    /// The context of the completions that report lost injections, if the application has asked for them.
    loss_context: Option<u64>,
    /// The peers to which a group message may have been lost. Further sends to them fail, so the sequence that they
    /// receive has no gap.
    group_message_losses: BTreeMap<PortAddr, Cause>,
}

impl InjectionTracker {
    pub(super) fn is_idle(&self) -> bool {
        self.pending_counts.is_empty()
    }

    pub(super) fn pending_count(&self, peer: PortAddr, channel: Channel) -> usize {
        self.pending_counts.get(&peer).map_or(0, |counts| counts[channel as usize])
    }

    /// Records that `count` messages to `peer` have been submitted.
    pub(super) fn add_pending(&mut self, peer: PortAddr, channel: Channel, count: usize) {
        self.pending_counts.entry(peer).or_default()[channel as usize] += count;
    }

    /// Records the end of one pending message to `peer`, which has failed if there is a `cause`.
    pub(super) fn finish_pending(
        &mut self,
        completions: &mut CompletionQueues,
        peer: PortAddr,
        channel: Channel,
        cause: Option<Cause>,
    ) {
        if let Some(cause) = cause {
            self.record_unflushed_loss(Fault { peer: peer.node, cause });
            match channel {
                Channel::Application => self.report_loss(completions, peer, cause),
                Channel::GroupMessage => _ = self.group_message_losses.entry(peer).or_insert(cause),
                Channel::Bootstrap | Channel::Collective => {}
            }
        }
        if let Entry::Occupied(mut counts) = self.pending_counts.entry(peer) {
            counts.get_mut()[channel as usize] -= 1;
            if counts.get().iter().all(|count| *count == 0) {
                counts.remove();
            }
        }
    }

    pub(super) fn set_loss_context(&mut self, context: u64) {
        self.loss_context = Some(context);
    }

    /// Adds a failed [`Operation::Inject`] completion, if the application has asked for those.
    pub(super) fn report_loss(&self, completions: &mut CompletionQueues, peer: PortAddr, cause: Cause) {
        let Some(context) = self.loss_context.filter(|_| cause != Cause::Cancelled) else { return };
        let message = Message { peer, ..Message::default() };
        let mut completion = Completion::new(Operation::Inject, message, Buffer::default(), context);
        completion.set_failure(cause);
        completions.push(completion);
    }

    pub(super) fn record_unflushed_loss(&mut self, fault: Fault) {
        self.unflushed_loss.get_or_insert(fault);
    }

    pub(super) fn take_unflushed_loss(&mut self) -> Option<Fault> {
        self.unflushed_loss.take()
    }

    /// Marks the pending group messages to `peers` as lost. They fail only when the engine has closed their flow, and
    /// no later message may overtake them before that.
    pub(super) fn handle_peer_failure(&mut self, peers: PeerSet, cause: Cause) {
        for (peer, counts) in self.pending_counts.range(peers.to_range()) {
            if counts[Channel::GroupMessage as usize] != 0 {
                self.group_message_losses.entry(*peer).or_insert(cause);
            }
        }
    }

    /// Returns the fault with which a group message to `peer` may have been lost.
    pub(super) fn find_group_message_loss(&self, peer: PortAddr) -> Option<Fault> {
        self.group_message_losses.get(&peer).map(|cause| Fault { peer: peer.node, cause: *cause })
    }

    /// Returns one peer to which a group message may have been lost, with the cause.
    pub(super) fn first_group_message_loss(&self) -> Option<(PortAddr, Cause)> {
        self.group_message_losses.first_key_value().map(|(peer, cause)| (*peer, *cause))
    }
}
