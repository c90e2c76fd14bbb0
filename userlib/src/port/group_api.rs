//! The calls that groups make on a port. They use separate channels, a separate completion queue and no tokens, so they
//! never interfere with the application's messages, receives or completions.

use std::time::Duration;

use lanai_transport::Cause;
use lanai_transport::record::Channel;

use super::address::PortAddr;
use super::api::Port;
use super::claim::Claim;
use super::completion::{CollectiveCompletion, Completion, Operation};
use super::matcher::{Payload, discard_message};
use super::message::{Envelope, Filter, Message};
use super::rendezvous::start_receive;
use super::request::Owner;
use super::wire::RequestId;
use crate::buffer::owned::Buffer;
use crate::error::Result;
use crate::fault::Fault;

/// The result of [`Port::wait_collective_event`].
pub(crate) enum CollectiveEvent {
    Completion(CollectiveCompletion),
    Message(Claim),
}

/// The memory of a collective's send or receive.
pub(crate) enum CollectiveBuffer {
    /// A buffer that is returned in the completion.
    Owned(Buffer),
    /// A buffer that is dropped when the request ends, which [`Port::is_pending`] reports.
    Borrowed(Buffer),
}

impl CollectiveBuffer {
    fn into_parts(self) -> (Buffer, Owner) {
        match self {
            CollectiveBuffer::Owned(buffer) => (buffer, Owner::Collective { is_borrowed: false }),
            CollectiveBuffer::Borrowed(buffer) => (buffer, Owner::Collective { is_borrowed: true }),
        }
    }
}

impl Port {
    /// Works as [`inject`](Self::inject) does, on `channel`.
    pub(crate) fn inject_on_channel(&self, channel: Channel, envelope: Envelope, bytes: &[u8]) -> Result<()> {
        self.batch().inject_on_channel(channel, envelope, bytes)
    }

    /// Works as [`receive_vec`](Self::receive_vec) does, on `channel`, but does not fail when the sender is lost.
    pub(crate) fn receive_vec_on_channel(
        &self,
        channel: Channel,
        filter: Filter,
        timeout: Duration,
    ) -> Result<(Message, Vec<u8>)> {
        self.wait_for_message(None, timeout, |port, cx| {
            port.matcher.take_complete_message(cx, channel, &filter)
        })
    }

    /// Processes new events, and then discards all messages on `channel` that `filter` matches.
    pub(crate) fn discard_all(&self, channel: Channel, filter: Filter) {
        self.adapter().lock().poll();
        self.with_state(|port, cx| {
            while let Some(entry) = port.matcher.take_unexpected(cx, channel, &filter) {
                discard_message(cx, entry);
            }
        });
    }

    pub(crate) fn send_collective(&self, envelope: Envelope, buffer: CollectiveBuffer) -> Result<RequestId> {
        let (buffer, owner) = buffer.into_parts();
        self.with_state(|port, cx| {
            cx.check_send(envelope.to, buffer.len())?;
            let message = Message::from_envelope(envelope, buffer.len());
            let completion = Completion::new(Operation::Send, message, buffer, 0);
            Ok(port.sender.post_send(cx, completion, owner))
        })
    }

    /// Starts to receive a rendezvous message from [`wait_collective_event`](Self::wait_collective_event).
    pub(crate) fn receive_collective(&self, mut claim: Claim, buffer: CollectiveBuffer) -> Result<RequestId> {
        let ((buffer, owner), message) = (buffer.into_parts(), *claim.message());
        self.with_state(|port, cx| {
            cx.check_open()?;
            let payload = claim.take_message(&mut port.matcher).map(|entry| entry.payload);
            let Some(Payload::AtSender(ready_to_send)) = payload else {
                return Err(Fault { peer: message.peer.node, cause: Cause::Protocol }.into());
            };
            let completion = Completion::new(Operation::Receive, message, buffer, 0);
            Ok(start_receive(cx, ready_to_send, completion, owner))
        })
    }

    /// Returns whether the NIC or the library may still access the buffer of request `id`.
    pub(crate) fn is_pending(&self, id: RequestId) -> bool {
        self.with_state(|_, cx| cx.io.requests.get(id).is_some())
    }

    /// Waits for a collective's completion, or for a collective's message that `filter` matches.
    pub(crate) fn wait_collective_event(&self, filter: Filter, timeout: Duration) -> Result<CollectiveEvent> {
        self.wait_for_message(None, timeout, |port, cx| {
            if let Some(completion) = cx.io.completions.take_collective() {
                return Some(Ok(CollectiveEvent::Completion(completion)));
            }
            let entry = port.matcher.take_unexpected(cx, Channel::Collective, &filter)?;
            Some(Ok(CollectiveEvent::Message(Claim::from_owned(entry))))
        })
    }

    /// Returns whether a collective's message that `filter` matches has arrived.
    pub(crate) fn has_collective_message(&self, filter: Filter) -> bool {
        self.poll_for(|port, _| port.matcher.peek(Channel::Collective, &filter)).is_some()
    }

    /// Sends a group message: as the eager `segments` if there are any and the peer allows them, and otherwise as the
    /// single message `unsegmented`. The call sends all of the message or none of it.
    ///
    /// # Errors
    /// `Error::Fault` if an earlier message to that peer may have been lost, or as for [`inject`](Self::inject).
    pub(crate) fn send_group_message(
        &self,
        unsegmented: (Envelope, &[u8]),
        segments: &[(Envelope, &[u8])],
    ) -> Result<()> {
        self.batch().send_group_message(unsegmented, segments)
    }

    /// Waits for a group message. The sender in `filter` is known to have opened its port.
    ///
    /// # Errors
    /// As for [`receive_vec`](Self::receive_vec). Also `Error::Fault` if nothing has arrived from that sender and a
    /// message to it may have been lost, since the awaited message may be the response.
    pub(crate) fn receive_group_message(
        &self,
        filter: Filter,
        timeout: Duration,
    ) -> Result<(Message, Vec<u8>)> {
        const CHANNEL: Channel = Channel::GroupMessage;
        self.wait_for_message(filter.from, timeout, |port, cx| {
            if let Some(result) = port.matcher.take_complete_message(cx, CHANNEL, &filter) {
                return Some(result);
            }
            let sender = filter.from?;
            cx.io.flows.confirm_peer(sender);
            let fault = cx.io.injections.find_group_message_loss(sender)?;
            let is_arriving = port.matcher.peek(CHANNEL, &filter).is_some();
            (!is_arriving).then(|| Err(fault.into()))
        })
    }

    /// Returns one peer to which a group message may have been lost, with the cause.
    pub(crate) fn find_group_message_loss(&self) -> Option<(PortAddr, Cause)> {
        self.with_state(|_, cx| cx.io.injections.first_group_message_loss())
    }
}
