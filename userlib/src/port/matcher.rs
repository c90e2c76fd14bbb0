//! The receiving side of a port: it matches messages with receives, whichever come first.

use std::sync::{Arc, Weak};

use lanai_hal::Span;
use lanai_transport::Cause;
use lanai_transport::record::Channel;
use slab::Slab;

use super::address::{PeerSet, PortAddr};
use super::budget::ENTRY_OVERHEAD_BYTES;
use super::completion::{Completion, Operation};
use super::context::PortContext;
use super::match_queue::queries::{Context, PostedReceive, UnexpectedMessage};
use super::match_queue::queue::MatchQueue;
use super::message::{Filter, Message};
use super::rendezvous::start_receive;
use super::request::Owner;
use super::request_result::reassign_prefetch;
use super::wire::{self, Body, ReadyToSend, RequestId, is_subject_to_throttle};
use crate::allocation::allocate_zeroed;
use crate::buffer::owned::Buffer;
use crate::error::Result;

const MAX_FREE_PAYLOADS: usize = 1024;
const MAX_FREE_PAYLOAD_BYTES: usize = 256;

/// The location of an unexpected message's payload.
#[derive(Debug)]
pub(super) enum Payload {
    Buffered(Vec<u8>),
    AtSender(ReadyToSend),
    /// This request of [`Owner::Prefetch`] receives, or has received, the payload.
    Prefetched(RequestId),
}

impl Payload {
    /// Returns the number of bytes that the message counts for in its sender's budget.
    #[inline]
    fn charged_bytes(&self) -> usize {
        ENTRY_OVERHEAD_BYTES + if let Payload::Buffered(bytes) = self { bytes.len() } else { 0 }
    }
}

/// A message that has arrived and has no receive.
pub(super) type UnmatchedMessage = UnexpectedMessage<Payload>;

/// Identifies a message in a matcher's table of claimed messages. Dropping the key abandons the message.
pub(super) struct ClaimKey {
    slot: usize,
    /// Its address is unique among all ports, and its reference count shows whether the key still exists.
    token: Arc<()>,
}

struct ClaimedMessage {
    token: Weak<()>,
    message: UnmatchedMessage,
}

#[derive(Default)]
pub(super) struct Matcher {
    posted: MatchQueue<PostedReceive<Buffer>>,
    /// Indexed by [`Channel`].
    unexpected: [MatchQueue<UnmatchedMessage>; Channel::ALL.len()],
    /// The rendezvous messages that the application has claimed. Their senders are still waiting.
    claimed: Slab<ClaimedMessage>,
    /// Empty vectors from the payloads of small unexpected messages, for reuse.
    free_payloads: Vec<Vec<u8>>,
}

impl Matcher {
    /// Matches the application's `receive` with the oldest unexpected message, or queues it.
    #[inline(always)]
    pub(super) fn post_receive(&mut self, cx: &mut PortContext<'_>, receive: PostedReceive<Buffer>) {
        if self.unexpected[Channel::Application as usize].is_empty() {
            self.posted.push(receive);
        } else {
            self.match_or_queue_receive(cx, receive.filter, receive.buffer, receive.context);
        }
    }

    #[inline(never)]
    fn match_or_queue_receive(
        &mut self,
        cx: &mut PortContext<'_>,
        filter: Filter,
        buffer: Buffer,
        context: u64,
    ) {
        match self.take_unexpected(cx, Channel::Application, &filter) {
            Some(entry) => self.receive_message(cx, entry, buffer, context),
            None => self.posted.push(PostedReceive { filter, context, buffer }),
        }
    }

    /// Matches each record in a datagram from `peer` with the oldest posted receive, or queues it as unexpected.
    #[inline]
    pub(super) fn handle_datagram(
        &mut self,
        cx: &mut PortContext<'_>,
        peer: PortAddr,
        mut records: Span<'_>,
    ) {
        cx.io.flows.record_sender(peer);
        while let Some((channel, message, body)) = wire::take_record(&mut records, peer) {
            match (body, self.take_posted(channel, &message)) {
                (Body::Eager(bytes), Some((buffer, context))) => {
                    cx.io.completions.push_received(message, bytes, buffer, context);
                }
                (Body::Eager(bytes), None) => self.buffer_message(cx, channel, message, bytes),
                (Body::ConfirmedEager(request, bytes), receive) => {
                    self.handle_confirmed_eager(cx, channel, message, bytes, receive);
                    cx.borrow_control().confirm_delivery(&message, request);
                }
                (Body::ReadyToSend(ready_to_send), Some((buffer, context))) => {
                    let completion = Completion::new(Operation::Receive, message, buffer, context);
                    start_receive(cx, ready_to_send, completion, Owner::Application);
                }
                (Body::ReadyToSend(ready_to_send), None) => {
                    self.queue_unexpected(cx, channel, message, Payload::AtSender(ready_to_send));
                }
            }
        }
    }

    /// Removes the oldest receive that matches `message`, and returns its buffer and context.
    #[inline(always)]
    fn take_posted(&mut self, channel: Channel, message: &Message) -> Option<(Buffer, u64)> {
        if channel != Channel::Application {
            return None;
        }
        self.posted.take_map(message, |receive| (receive.buffer, receive.context))
    }

    #[inline(never)]
    fn handle_confirmed_eager(
        &mut self,
        cx: &mut PortContext<'_>,
        channel: Channel,
        message: Message,
        bytes: Span<'_>,
        receive: Option<(Buffer, u64)>,
    ) {
        let Some((buffer, context)) = receive else {
            return self.buffer_message(cx, channel, message, bytes);
        };
        cx.io.completions.push_received(message, bytes, buffer, context);
        cx.io.completions.run_delivery_hook_for_newest();
    }

    /// Queues an unexpected eager message with a copy of its payload.
    #[inline]
    fn buffer_message(
        &mut self,
        cx: &mut PortContext<'_>,
        channel: Channel,
        message: Message,
        bytes: Span<'_>,
    ) {
        let mut payload = self.free_payloads.pop().unwrap_or_default();
        bytes.append_to(&mut payload);
        if is_subject_to_throttle(channel, message.len) {
            cx.borrow_control().repeat_throttle(message.peer);
        }
        self.queue_unexpected(cx, channel, message, Payload::Buffered(payload));
    }

    #[inline]
    fn queue_unexpected(
        &mut self,
        cx: &mut PortContext<'_>,
        channel: Channel,
        message: Message,
        payload: Payload,
    ) {
        cx.borrow_control().charge_sender(message.peer, payload.charged_bytes());
        self.unexpected[channel as usize].push(UnexpectedMessage { message, payload });
    }

    /// Returns the metadata of the oldest unexpected message that `filter` matches.
    pub(super) fn peek(&mut self, channel: Channel, filter: &Filter) -> Option<Message> {
        self.unexpected[channel as usize].find(filter).map(|entry| entry.message)
    }

    /// Removes the oldest unexpected message that `filter` matches.
    #[inline]
    pub(super) fn take_unexpected(
        &mut self,
        cx: &mut PortContext<'_>,
        channel: Channel,
        filter: &Filter,
    ) -> Option<UnmatchedMessage> {
        let entry = self.unexpected[channel as usize].take(filter)?;
        cx.borrow_control().credit_sender(entry.message.peer, entry.payload.charged_bytes());
        Some(entry)
    }

    /// Starts the application's receive of `entry` into `buffer`. The port is open.
    #[inline]
    pub(super) fn receive_message(
        &mut self,
        cx: &mut PortContext<'_>,
        entry: UnmatchedMessage,
        buffer: Buffer,
        context: u64,
    ) {
        cx.tx.wait.mark_changed();
        match entry.payload {
            Payload::Buffered(mut bytes) => {
                cx.io.completions.push_received(entry.message, Span::from(&mut bytes[..]), buffer, context);
                if self.free_payloads.len() < MAX_FREE_PAYLOADS && bytes.capacity() <= MAX_FREE_PAYLOAD_BYTES
                {
                    bytes.clear();
                    self.free_payloads.push(bytes);
                }
            }
            Payload::AtSender(ready_to_send) => {
                let completion = Completion::new(Operation::Receive, entry.message, buffer, context);
                start_receive(cx, ready_to_send, completion, Owner::Application);
            }
            Payload::Prefetched(id) => reassign_prefetch(cx, id, Owner::MatchedPrefetch { buffer, context }),
        }
    }

    /// Removes the oldest message that `filter` matches, once its whole payload has arrived. Until then the message
    /// keeps its position in the unexpected queue, while a prefetch receives the payload.
    pub(super) fn take_complete_message(
        &mut self,
        cx: &mut PortContext<'_>,
        channel: Channel,
        filter: &Filter,
    ) -> Option<Result<(Message, Vec<u8>)>> {
        let entry = self.unexpected[channel as usize].find(filter)?;
        let message = entry.message;
        let prefetch = match entry.payload {
            Payload::Buffered(_) => None,
            Payload::Prefetched(id) => Some(cx.io.requests.take_finished(id)?),
            Payload::AtSender(ready_to_send) => {
                let result = start_prefetch(cx, message, ready_to_send);
                return result.map(|id| entry.payload = Payload::Prefetched(id)).err().map(Err);
            }
        };
        match (self.take_unexpected(cx, channel, filter)?.payload, prefetch) {
            (_, Some(Completion { result: Err(fault), .. })) => Some(Err(fault.into())),
            (_, Some(completion)) => Some(Ok((message, completion.buffer.into_vec()))),
            (Payload::Buffered(bytes), None) => Some(Ok((message, bytes))),
            (_, None) => None,
        }
    }

    /// Stores a claimed rendezvous message until [`take_claimed`](Self::take_claimed).
    pub(super) fn insert_claimed(&mut self, message: UnmatchedMessage) -> ClaimKey {
        let token = Arc::new(());
        ClaimKey {
            slot: self.claimed.insert(ClaimedMessage { token: Arc::downgrade(&token), message }),
            token,
        }
    }

    /// Removes the claimed message of `key`. Returns `None` if the key is from another port.
    pub(super) fn take_claimed(&mut self, key: &ClaimKey) -> Option<UnmatchedMessage> {
        self.claimed.get(key.slot).filter(|claimed| claimed.token.as_ptr() == Arc::as_ptr(&key.token))?;
        Some(self.claimed.remove(key.slot).message)
    }

    /// Discards the claimed messages whose keys have been dropped.
    pub(super) fn discard_abandoned_claims(&mut self, cx: &mut PortContext<'_>) {
        let abandoned = self.claimed.iter().filter(|(_, claimed)| claimed.token.strong_count() == 0);
        for slot in Vec::from_iter(abandoned.map(|(slot, _)| slot)) {
            discard_message(cx, self.claimed.remove(slot).message);
        }
    }

    /// Fails the oldest posted receive with `context`. Returns whether there was one.
    pub(super) fn cancel_receive(&mut self, cx: &mut PortContext<'_>, context: u64) -> bool {
        let Some(receive) = self.posted.take(&Context(context)) else { return false };
        fail_receive(cx, receive, Cause::Cancelled);
        cx.tx.wait.mark_changed();
        true
    }

    /// Fails the posted receives whose filters specify a sender in `peers`.
    pub(super) fn fail_receives_from(&mut self, cx: &mut PortContext<'_>, peers: PeerSet, cause: Cause) {
        while let Some(receive) = self.posted.take(&peers) {
            fail_receive(cx, receive, cause);
        }
    }

    /// Fails all posted receives, and defers an abort for each sender that waits for a match on this closing port.
    pub(super) fn shut_down(&mut self, cx: &mut PortContext<'_>, cause: Cause) {
        for receive in self.posted.take_all() {
            fail_receive(cx, receive, cause);
        }
        let claimed = self.claimed.iter().map(|(_, claimed)| &claimed.message);
        for entry in self.unexpected.iter().flat_map(MatchQueue::iter).chain(claimed) {
            if let Payload::AtSender(ready_to_send) = entry.payload {
                cx.io.control.deferred_records().push_closed_abort(entry.message.peer, ready_to_send.request);
            }
        }
    }

    /// Returns the senders that the filters of posted receives specify, with repetitions.
    pub(super) fn iter_awaited_senders(&self) -> impl Iterator<Item = PortAddr> {
        self.posted.iter().filter_map(|receive| receive.filter.from)
    }

    pub(super) fn release_idle_memory(&mut self) {
        self.posted.shrink_if_empty();
        self.unexpected.iter_mut().for_each(MatchQueue::shrink_if_empty);
        self.claimed.shrink_to_fit();
    }
}

/// Fails a `receive` that has matched no message.
pub(super) fn fail_receive(cx: &mut PortContext<'_>, receive: PostedReceive<Buffer>, cause: Cause) {
    let PostedReceive { filter: Filter { from, tag, context_id, .. }, mut buffer, context } = receive;
    let message = Message { peer: from.unwrap_or_default(), tag, context_id, ..Message::default() };
    buffer.set_len(0);
    let mut completion = Completion::new(Operation::Receive, message, buffer, context);
    completion.set_failure(cause);
    cx.io.completions.push(completion);
}

/// Drops the payload of `entry` in such a way that its send completes.
pub(super) fn discard_message(cx: &mut PortContext<'_>, entry: UnmatchedMessage) {
    match entry.payload {
        Payload::AtSender(ready_to_send) if cx.check_open().is_ok() => {
            let completion = Completion::new(Operation::Receive, entry.message, Buffer::default(), 0);
            start_receive(cx, ready_to_send, completion, Owner::Discard);
        }
        Payload::AtSender(ready_to_send) => {
            cx.io.control.deferred_records().push_closed_abort(entry.message.peer, ready_to_send.request);
        }
        Payload::Prefetched(id) => reassign_prefetch(cx, id, Owner::Discard),
        Payload::Buffered(_) => {}
    }
}

/// Starts to receive the payload of the unexpected `message` into a new vector.
fn start_prefetch(
    cx: &mut PortContext<'_>,
    message: Message,
    ready_to_send: ReadyToSend,
) -> Result<RequestId> {
    cx.check_open()?;
    let buffer = allocate_zeroed::<u8>(message.len)?.into();
    let completion = Completion::new(Operation::Receive, message, buffer, 0);
    Ok(start_receive(cx, ready_to_send, completion, Owner::Prefetch))
}
