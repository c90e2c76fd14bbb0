//! [`Batch`]: posts and polls on one port under one lock acquisition and one doorbell.

use lanai_transport::record::Channel;

use super::address::PortAddr;
use super::completion::{Completion, Operation};
use super::context::PortContext;
use super::match_queue::queries::PostedReceive;
use super::message::{Envelope, Filter, Message, Priority};
use super::request::Owner;
use crate::adapter::handle::Adapter;
use crate::adapter::shared::AdapterGuard;
use crate::buffer::owned::Buffer;
use crate::error::{Error, PostError, PostResult, Result};
use crate::ids::PortIndex;
use crate::memory::attributes::RemoteAddr;

/// A sequence of calls on one port that takes the adapter's lock once and rings the doorbell once. Small messages to
/// one peer are coalesced into shared packets.
///
/// Until the batch is dropped, calls on the adapter from other threads block, and those from this thread panic.
pub struct Batch<'a> {
    state: AdapterGuard<'a>,
    index: PortIndex,
}

/// Validates a send, put or get, acquires its token, and builds its completion.
#[inline(always)]
fn begin_operation(
    cx: &mut PortContext<'_>,
    operation: Operation,
    envelope: Envelope,
    buffer: Buffer,
    context: u64,
) -> std::result::Result<Completion, Box<PostError>> {
    let message = Message::from_envelope(envelope, buffer.len());
    match cx.check_send(message.peer, message.len).and_then(|()| cx.io.completions.acquire_send_token()) {
        Ok(()) => Ok(Completion::new(operation, message, buffer, context)),
        Err(error) => Err(PostError::new(error, buffer)),
    }
}

impl<'a> Batch<'a> {
    #[inline(always)]
    pub(super) fn new(adapter: &'a Adapter, index: PortIndex) -> Batch<'a> {
        Batch { state: adapter.lock(), index }
    }

    /// Posts a send.
    ///
    /// # Errors
    /// As for [`Port::send`](super::Port::send).
    #[inline]
    pub fn send(&mut self, envelope: Envelope, buffer: Buffer, context: u64) -> PostResult {
        let (port, mut cx) = self.state.borrow_port(self.index);
        let completion = begin_operation(&mut cx, Operation::Send, envelope, buffer, context)?;
        port.sender.send(&mut cx, completion);
        Ok(())
    }

    /// Posts a delivery-complete send, as [`Port::send_confirmed`](super::Port::send_confirmed) does.
    ///
    /// # Errors
    /// As for [`Port::send`](super::Port::send).
    pub fn send_confirmed(&mut self, envelope: Envelope, buffer: Buffer, context: u64) -> PostResult {
        self.post_request(Operation::Send, envelope, buffer, None, context)
    }

    /// Sends a copy of `bytes` with no completion.
    ///
    /// # Errors
    /// As for [`Port::inject`](super::Port::inject).
    #[inline(always)]
    pub fn inject(&mut self, envelope: Envelope, bytes: &[u8]) -> Result<()> {
        self.inject_on_channel(Channel::Application, envelope, bytes)
    }

    #[inline(always)]
    pub(super) fn inject_on_channel(
        &mut self,
        channel: Channel,
        envelope: Envelope,
        bytes: &[u8],
    ) -> Result<()> {
        let (port, mut cx) = self.state.borrow_port(self.index);
        let result = port.sender.inject(&mut cx, channel, envelope, bytes);
        result.map_err(|error| self.poll_if_full(error))
    }

    pub(super) fn send_group_message(
        &mut self,
        unsegmented: (Envelope, &[u8]),
        segments: &[(Envelope, &[u8])],
    ) -> Result<()> {
        let (port, mut cx) = self.state.borrow_port(self.index);
        let result = port.sender.send_group_message(&mut cx, unsegmented, segments);
        result.map_err(|error| self.poll_if_full(error))
    }

    /// Polls after [`Error::Full`], so that a caller that only retries still makes progress. Returns `error`.
    #[cold]
    fn poll_if_full(&mut self, error: Error) -> Error {
        if matches!(error, Error::Full(_)) {
            self.state.poll_with_backoff();
        }
        error
    }

    /// Posts a receive.
    ///
    /// # Errors
    /// As for [`Port::receive`](super::Port::receive).
    #[inline(always)]
    pub fn receive(&mut self, filter: Filter, buffer: Buffer, context: u64) -> PostResult {
        let (port, mut cx) = self.state.borrow_port(self.index);
        if let Err(error) = cx.check_open().and_then(|()| cx.io.completions.acquire_receive_token()) {
            return Err(PostError::new(error, buffer));
        }
        port.matcher.post_receive(&mut cx, PostedReceive { filter, context, buffer });
        Ok(())
    }

    /// Cancels an unmatched receive, as [`Port::cancel`](super::Port::cancel) does.
    pub fn cancel(&mut self, context: u64) -> bool {
        let (port, mut cx) = self.state.borrow_port(self.index);
        port.matcher.cancel_receive(&mut cx, context)
    }

    /// Posts a put, as [`Port::put`](super::Port::put) does.
    ///
    /// # Errors
    /// As for [`Port::send`](super::Port::send).
    pub fn put(
        &mut self,
        to: PortAddr,
        priority: Priority,
        buffer: Buffer,
        remote: RemoteAddr,
        context: u64,
    ) -> PostResult {
        let envelope = Envelope { to, priority, ..Envelope::default() };
        self.post_request(Operation::Put, envelope, buffer, Some(remote), context)
    }

    /// Posts a put with remote data, as [`Port::put_with_data`](super::Port::put_with_data) does.
    ///
    /// # Errors
    /// As for [`Port::send`](super::Port::send).
    pub fn put_with_data(
        &mut self,
        to: PortAddr,
        priority: Priority,
        buffer: Buffer,
        remote: RemoteAddr,
        data: u64,
        context: u64,
    ) -> PostResult {
        let envelope = Envelope { to, priority, data: Some(data), ..Envelope::default() };
        self.post_request(Operation::Put, envelope, buffer, Some(remote), context)
    }

    /// Posts a get, as [`Port::get`](super::Port::get) does.
    ///
    /// # Errors
    /// As for [`Port::send`](super::Port::send).
    pub fn get(
        &mut self,
        to: PortAddr,
        priority: Priority,
        buffer: Buffer,
        remote: RemoteAddr,
        context: u64,
    ) -> PostResult {
        let envelope = Envelope { to, priority, ..Envelope::default() };
        self.post_request(Operation::Get, envelope, buffer, Some(remote), context)
    }

    /// Posts a put or get of `remote`, or with `None` a confirmed send.
    fn post_request(
        &mut self,
        operation: Operation,
        envelope: Envelope,
        buffer: Buffer,
        remote: Option<RemoteAddr>,
        context: u64,
    ) -> PostResult {
        let (port, mut cx) = self.state.borrow_port(self.index);
        let completion = begin_operation(&mut cx, operation, envelope, buffer, context)?;
        let request = cx.insert_request(completion, Owner::Application);
        request.remote = remote;
        request.needs_confirmation = remote.is_none();
        let id = request.id;
        port.sender.submit_or_defer(&mut cx, id);
        Ok(())
    }

    /// Removes the oldest completion. If there is none, first rings the doorbell and processes new events.
    #[inline]
    pub fn poll(&mut self) -> Option<Completion> {
        if self.state.borrow_port(self.index).1.io.completions.is_empty() {
            self.state.poll_with_backoff();
        }
        self.take_completion()
    }

    /// Removes the oldest completion, without processing new events.
    #[inline(always)]
    pub fn take_completion(&mut self) -> Option<Completion> {
        self.state.borrow_port(self.index).1.take_completion(0)
    }

    #[inline]
    pub(crate) fn cancel_backoff(&mut self) {
        self.state.tx.wait.set_poll_was_empty(false);
    }
}
