//! Reference model for ports. Records sends, deliveries and reported losses, and checks the delivery guarantee.

use std::collections::BTreeMap;

use lanai_userlib::port::Message;
use lanai_userlib::{Envelope, Filter, MacAddr, PortAddr};

use crate::scenario::make_payload;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum SendState {
    /// A send whose completion has not been reaped, or an injection that no flush has covered.
    Pending,
    Succeeded,
    LossReported,
}

#[derive(Debug)]
struct SentMessage {
    source: PortAddr,
    envelope: Envelope,
    len: usize,
    is_injected: bool,
    state: SendState,
    /// The receive that matched this message.
    receive: Option<PostedReceive>,
    has_failed_receive: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct PostedReceive {
    /// Position of this receive in posting order.
    pub(crate) sequence: u64,
    pub(crate) filter: Filter,
}

impl PostedReceive {
    fn matches(&self, message: &SentMessage) -> bool {
        let (filter, envelope) = (self.filter, message.envelope);
        (filter.tag ^ envelope.tag) & !filter.ignore == 0
            && filter.context_id == envelope.context_id
            && filter.from.is_none_or(|source| source == message.source)
    }
}

/// Messages are identified by their remote data, which increases with each send.
#[derive(Default)]
pub(crate) struct PortModel {
    messages: BTreeMap<u64, SentMessage>,
    /// Receiving port and source node of each fault from a blocking receive. Such a fault identifies no message.
    receive_faults: Vec<(PortAddr, MacAddr)>,
}

impl PortModel {
    pub(crate) fn record_send(
        &mut self,
        source: PortAddr,
        envelope: Envelope,
        len: usize,
        is_injected: bool,
    ) {
        let (state, receive) = (SendState::Pending, None);
        let message =
            SentMessage { source, envelope, len, is_injected, state, receive, has_failed_receive: false };
        self.messages.insert(envelope.data.unwrap(), message);
    }

    pub(crate) fn record_send_completion(&mut self, id: u64, has_succeeded: bool) {
        let message = self.messages.get_mut(&id).unwrap();
        assert!(!message.is_injected && message.state == SendState::Pending, "extra completion: {message:?}");
        message.state = if has_succeeded { SendState::Succeeded } else { SendState::LossReported };
    }

    /// Records the result of a flush, which applies to every earlier injection from `source`.
    pub(crate) fn record_flush(&mut self, source: PortAddr, has_succeeded: bool) {
        for message in self.messages.values_mut() {
            if message.source == source && message.is_injected && message.state == SendState::Pending {
                message.state = if has_succeeded { SendState::Succeeded } else { SendState::LossReported };
            }
        }
    }

    pub(crate) fn record_delivery(
        &mut self,
        target: PortAddr,
        receive: PostedReceive,
        actual: Message,
        bytes: &[u8],
    ) {
        let id = actual.data.unwrap();
        let message = self.messages.get_mut(&id).expect("the message was sent");
        assert!(message.receive.is_none(), "delivered twice: {message:?}");
        assert!(receive.matches(message), "{receive:?} does not match {message:?}");
        assert_eq!(
            (target, actual.peer, actual.tag, actual.priority),
            (message.envelope.to, message.source, message.envelope.tag, message.envelope.priority)
        );
        assert!(bytes == make_payload(id, message.len), "corrupted: {message:?}");
        message.receive = Some(receive);
    }

    /// Records that a receive matched message `id` and then failed, which counts as a loss report.
    pub(crate) fn record_failed_receive(&mut self, id: u64) {
        self.messages.get_mut(&id).expect("the message was sent").has_failed_receive = true;
    }

    pub(crate) fn record_receive_fault(&mut self, target: PortAddr, source: MacAddr) {
        self.receive_faults.push((target, source));
    }

    pub(crate) fn has_pending_sends(&self) -> bool {
        self.messages.values().any(|message| message.state == SendState::Pending)
    }

    /// Checks the final state, and returns the numbers of delivered and lost messages.
    pub(crate) fn verify_final_state(&self) -> (usize, usize) {
        let (delivered, lost): (Vec<_>, Vec<_>) =
            self.messages.values().partition(|sent| sent.receive.is_some());
        let mut receive_faults = self.receive_faults.clone();
        for message in
            lost.iter().filter(|sent| sent.state != SendState::LossReported && !sent.has_failed_receive)
        {
            let report =
                receive_faults.iter().position(|fault| *fault == (message.envelope.to, message.source.node));
            receive_faults
                .swap_remove(report.unwrap_or_else(|| panic!("lost without a report: {message:?}")));
        }
        let flow_of = |sent: &SentMessage| (sent.source, sent.envelope.to, sent.envelope.priority);
        for (index, earlier) in delivered.iter().enumerate() {
            for later in delivered[index + 1..].iter().filter(|later| flow_of(later) == flow_of(earlier)) {
                let (receive, other_receive) = (later.receive.unwrap(), earlier.receive.unwrap());
                let has_overtaken = receive.sequence < other_receive.sequence && receive.matches(earlier);
                assert!(!has_overtaken, "{later:?} overtook {earlier:?}");
            }
        }
        (delivered.len(), lost.len())
    }
}
