//! The received messages that no step has consumed yet.

use std::collections::VecDeque;

use lanai_transport::collective::MessageType;
use rustc_hash::FxHashMap;

use crate::port::{Claim, RequestId};

/// A message of the current call.
pub(crate) enum PendingMessage {
    /// An eager message's payload.
    Eager(Vec<u8>),
    /// A rendezvous message whose data is still at the sender.
    Announced(Claim),
    /// A rendezvous message that this request is receiving.
    Receiving(RequestId),
}

impl PendingMessage {
    /// Returns the payload of an eager message, and no bytes for a rendezvous message.
    pub(crate) fn eager_payload(&self) -> &[u8] {
        match self {
            PendingMessage::Eager(payload) => payload,
            _ => &[],
        }
    }
}

#[derive(Default)]
pub(super) struct Inbox {
    /// The current call's messages, by source rank and type. The firmware's results use the local rank.
    queues: FxHashMap<(usize, MessageType), VecDeque<PendingMessage>>,
    message_count: usize,
    may_have_announcements: bool,
    /// The messages of calls that this member has not started, by call index.
    deferred: FxHashMap<u32, Vec<Claim>>,
}

impl Inbox {
    pub(super) fn is_empty(&self) -> bool {
        self.message_count == 0
    }

    pub(super) fn push(&mut self, rank: usize, message_type: MessageType, message: PendingMessage) {
        self.may_have_announcements |= matches!(message, PendingMessage::Announced(_));
        self.message_count += 1;
        self.queues.entry((rank, message_type)).or_default().push_back(message);
    }

    pub(super) fn pop(&mut self, rank: usize, message_type: MessageType) -> Option<PendingMessage> {
        let message = self.queues.get_mut(&(rank, message_type))?.pop_front()?;
        self.message_count -= 1;
        Some(message)
    }

    pub(super) fn defer(&mut self, call_index: u32, claim: Claim) {
        self.deferred.entry(call_index).or_default().push(claim);
    }

    pub(super) fn take_deferred(&mut self, call_index: u32) -> Vec<Claim> {
        self.deferred.remove(&call_index).unwrap_or_default()
    }

    /// Passes each announced message to `start_receive`, and replaces it with the returned request.
    pub(super) fn accept_announcements<E>(
        &mut self,
        mut start_receive: impl FnMut(Claim) -> Result<RequestId, E>,
    ) -> Result<(), E> {
        if !std::mem::take(&mut self.may_have_announcements) {
            return Ok(());
        }
        for message in self.queues.values_mut().flatten() {
            *message = match std::mem::replace(message, PendingMessage::Eager(Vec::new())) {
                PendingMessage::Announced(claim) => PendingMessage::Receiving(start_receive(claim)?),
                other => other,
            };
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pop_is_fifo_for_each_rank_and_type() {
        let mut inbox = Inbox::default();
        let keys = [
            (1, MessageType::Data),
            (2, MessageType::Data),
            (1, MessageType::Confirm),
            (1, MessageType::Data),
        ];
        for (byte, (rank, message_type)) in (0..).zip(keys) {
            inbox.push(rank, message_type, PendingMessage::Eager(vec![byte]));
        }
        for index in [2, 0, 3, 1] {
            assert!(!inbox.is_empty());
            let (rank, message_type) = keys[index];
            assert_eq!(inbox.pop(rank, message_type).unwrap().eager_payload(), [index as u8]);
        }
        assert!(inbox.is_empty() && inbox.pop(1, MessageType::Data).is_none());
    }
}
