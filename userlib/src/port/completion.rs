//! A port's completions, and the tokens that limit them. There is no I/O here.

use std::collections::VecDeque;

use lanai_hal::Span;
use lanai_transport::Cause;

use super::address::PortAddr;
use super::message::Message;
use super::options::PortOptions;
use super::wire::RequestId;
use crate::buffer::owned::Buffer;
use crate::error::{Error, Resource, Result};
use crate::fault::Fault;
use crate::queue::release_queue;

/// See [`PortExt::set_delivery_hook`](crate::provider::PortExt::set_delivery_hook).
pub(super) type DeliveryHook = Box<dyn Fn(u64, &[u8]) + Send>;

/// The operation that a [`Completion`] reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operation {
    /// A send, which is complete when the receiving node has the message.
    Send,
    /// A receive, which is complete when the message is in the buffer.
    Receive,
    /// A put, which is complete when the data is in the peer's memory.
    Put,
    /// A get, which is complete when the data is in the buffer.
    Get,
    /// A peer's [`put_with_data`](super::Port::put_with_data) to a local region. The completion has no context, buffer
    /// or token, and only `peer`, `data` and `len` of its message are set.
    RemoteWrite,
    /// A possible loss of injected messages. See [`Port::report_lost_injections`](super::Port::report_lost_injections).
    Inject,
}

/// The result of an operation on a port. Taking it releases the operation's token.
#[derive(Debug)]
pub struct Completion {
    /// User value from the post.
    pub context: u64,
    /// Operation that completed.
    pub operation: Operation,
    /// Metadata of the message.
    pub message: Message,
    /// The posted buffer. After a receive, its length is the number of bytes received.
    pub buffer: Buffer,
    /// Completion status. A message that is longer than its receive fills the buffer, and fails with [`Cause::Length`].
    pub result: std::result::Result<(), Fault>,
}

impl Completion {
    /// Creates a successful completion.
    #[inline(always)]
    pub(super) fn new(operation: Operation, message: Message, buffer: Buffer, context: u64) -> Completion {
        Completion { context, operation, message, buffer, result: Ok(()) }
    }

    /// Sets the buffer's length to as much of the message as its capacity holds, and the result to match.
    #[inline]
    pub(super) fn fit_buffer_to_message(&mut self) {
        self.buffer.set_len(self.message.len.min(self.buffer.capacity()));
        if self.buffer.len() != self.message.len {
            self.set_failure(Cause::Length);
        }
    }

    #[inline]
    pub(super) fn set_failure(&mut self, cause: Cause) {
        self.result = Err(Fault { peer: self.message.peer.node, cause });
    }
}

/// The result of a request that belongs to a collective.
pub(crate) struct CollectiveCompletion {
    pub(crate) id: RequestId,
    pub(crate) peer: PortAddr,
    /// `None` if the buffer was borrowed.
    pub(crate) buffer: Option<Buffer>,
    pub(crate) result: std::result::Result<(), Fault>,
}

/// The tokens of one direction.
struct TokenPool {
    used_count: usize,
    limit: usize,
}

impl TokenPool {
    #[inline(always)]
    fn acquire(&mut self, resource: Resource) -> Result<()> {
        if self.used_count >= self.limit {
            return Err(Error::Full(resource));
        }
        self.used_count += 1;
        Ok(())
    }
}

pub(super) struct CompletionQueues {
    application: VecDeque<Completion>,
    collective: VecDeque<CollectiveCompletion>,
    send_tokens: TokenPool,
    receive_tokens: TokenPool,
    delivery_hook: Option<DeliveryHook>,
}

impl CompletionQueues {
    pub(super) fn new(options: &PortOptions) -> CompletionQueues {
        CompletionQueues {
            application: VecDeque::new(),
            collective: VecDeque::new(),
            send_tokens: TokenPool { used_count: 0, limit: options.send_tokens },
            receive_tokens: TokenPool { used_count: 0, limit: options.receive_tokens },
            delivery_hook: None,
        }
    }

    pub(super) fn send_token_limit(&self) -> usize {
        self.send_tokens.limit
    }

    #[inline(always)]
    pub(super) fn acquire_send_token(&mut self) -> Result<()> {
        self.send_tokens.acquire(Resource::PortSendQueue)
    }

    #[inline(always)]
    pub(super) fn acquire_receive_token(&mut self) -> Result<()> {
        self.receive_tokens.acquire(Resource::PortReceiveQueue)
    }

    /// Acquires a receive token, even beyond the limit.
    pub(super) fn force_receive_token(&mut self) {
        self.receive_tokens.used_count += 1;
    }

    #[inline(always)]
    pub(super) fn push(&mut self, completion: Completion) {
        self.application.push_back(completion);
    }

    /// Completes a receive with as many of `bytes` as fit in `buffer`.
    #[inline(always)]
    pub(super) fn push_received(&mut self, message: Message, bytes: Span<'_>, buffer: Buffer, context: u64) {
        let completion =
            self.application.push_back_mut(Completion::new(Operation::Receive, message, buffer, context));
        completion.fit_buffer_to_message();
        bytes.read_bytes(0, &mut completion.buffer);
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.application.is_empty()
    }

    /// Returns the position of the oldest completion for which `predicate` is true.
    pub(super) fn find_position(&self, predicate: impl FnMut(&Completion) -> bool) -> Option<usize> {
        self.application.iter().position(predicate)
    }

    /// Returns the operation of the completion at `position`.
    #[inline(always)]
    pub(super) fn peek_operation(&self, position: usize) -> Option<Operation> {
        Some(self.application.get(position)?.operation)
    }

    /// Removes the completion at `position`, and releases its token.
    #[inline(always)]
    pub(super) fn take(&mut self, position: usize) -> Option<Completion> {
        // Reading the operation while it is in the queue lets the completion move out in one copy.
        match self.peek_operation(position)? {
            Operation::Receive => self.receive_tokens.used_count -= 1,
            Operation::Send | Operation::Put | Operation::Get => self.send_tokens.used_count -= 1,
            Operation::RemoteWrite | Operation::Inject => {}
        }
        if position == 0 { self.application.pop_front() } else { self.application.remove(position) }
    }

    pub(super) fn push_collective(&mut self, completion: CollectiveCompletion) {
        self.collective.push_back(completion);
    }

    pub(super) fn take_collective(&mut self) -> Option<CollectiveCompletion> {
        self.collective.pop_front()
    }

    pub(super) fn set_delivery_hook(&mut self, hook: DeliveryHook) {
        self.delivery_hook = Some(hook);
    }

    /// Calls the delivery hook, if there is one, for the receive `completion`.
    pub(super) fn run_delivery_hook(&self, completion: &Completion) {
        if let Some(hook) = &self.delivery_hook {
            hook(completion.context, &completion.buffer);
        }
    }

    /// Calls the delivery hook for the completion that was pushed last.
    pub(super) fn run_delivery_hook_for_newest(&self) {
        if let Some(completion) = self.application.back() {
            self.run_delivery_hook(completion);
        }
    }

    pub(super) fn release_idle_memory(&mut self) {
        release_queue(&mut self.application);
    }
}
