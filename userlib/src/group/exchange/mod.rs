//! The messages of collective calls: tagging and sending them, matching and validating them, and waiting with
//! timeouts and liveness probes.

mod inbox;
mod transfers;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use inbox::Inbox;
pub(super) use inbox::PendingMessage;
use lanai_protocol::Deadline;
use lanai_transport::collective::offload::{OffloadHeader, OffloadOpcode};
use lanai_transport::collective::{Call, MessageTag, MessageType, SequenceCounters};
use transfers::Transfers;

use super::context::GroupContext;
use super::error::{GroupError, GroupResult};
use super::firmware::{FirmwareClient, parse_response};
use crate::port::{
    Channel, Claim, CollectiveBuffer, CollectiveCompletion, CollectiveEvent, MAX_EAGER, RequestId,
};
use crate::{Buffer, Envelope, Error, Fault};

/// The interval between probes to an awaited rank. A probe tests that the rank is alive and has made the same call.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// The maximum time for which a failing member flushes its abort messages before it closes its port.
const ABORT_FLUSH_TIMEOUT: Duration = Duration::from_secs(1);
/// The delay before a send is retried after [`Error::Full`].
pub(super) const FULL_QUEUE_RETRY_DELAY: Duration = Duration::from_micros(200);

/// The event that a wait depends on.
#[derive(Clone, Copy)]
enum Dependency {
    /// A schedule step of the peer with this rank. The peer may be blocked on a rendezvous send to this member, so
    /// the wait starts receiving all announced messages.
    PeerStep(usize),
    /// The data of an accepted rendezvous message from the peer with this rank.
    PeerData(usize),
    /// The firmware's result for this chunk. The firmware is asked which rank it waits for.
    Chunk(OffloadHeader),
}

pub(super) struct MessageExchange {
    context: Arc<GroupContext>,
    /// The number of calls that have completed or been skipped, and so the index of the current call.
    call_index: u32,
    current_call: Option<Call>,
    timeout: Duration,
    send_sequences: SequenceCounters,
    receive_sequences: SequenceCounters,
    inbox: Inbox,
    transfers: Transfers,
    /// The rank that the firmware last reported waiting for.
    firmware_awaited_rank: usize,
    /// The liveness probe that has not completed yet.
    pending_probe: Option<RequestId>,
    /// The destination and the error of the last probe, if it failed.
    failed_probe: Option<(usize, Fault)>,
}

impl MessageExchange {
    pub(super) fn new(context: Arc<GroupContext>) -> MessageExchange {
        MessageExchange {
            call_index: 0,
            current_call: None,
            timeout: Duration::ZERO,
            send_sequences: SequenceCounters::default(),
            receive_sequences: SequenceCounters::default(),
            inbox: Inbox::default(),
            transfers: Transfers::default(),
            firmware_awaited_rank: context.rank(),
            pending_probe: None,
            failed_probe: None,
            context,
        }
    }

    /// Fails if the group is closed, or if a panic interrupted the previous call.
    pub(super) fn check_ready(&self) -> GroupResult {
        self.context.check_open()?;
        self.current_call.map_or(Ok(()), |call| Err(GroupError::Interrupted { call }))
    }

    pub(super) fn advance_call_index(&mut self) {
        self.call_index = self.call_index.wrapping_add(1);
    }

    pub(super) fn begin_call(&mut self, call: Call, timeout: Duration) -> GroupResult {
        self.current_call = Some(call);
        self.timeout = timeout;
        // A rank that was unreachable during an earlier call's outage may be reachable again.
        self.failed_probe = None;
        self.send_sequences.clear();
        self.receive_sequences.clear();
        if let Some((rank, fault)) = self.context.find_message_loss() {
            return Err(GroupError::Undelivered { rank, fault });
        }
        self.inbox.take_deferred(self.call_index).into_iter().try_for_each(|claim| self.handle_message(claim))
    }

    pub(super) fn end_call(&mut self) -> GroupResult {
        if !self.inbox.is_empty() {
            return Err(GroupError::UnexpectedMessage { call: self.call() });
        }
        self.current_call = None;
        self.advance_call_index();
        Ok(())
    }

    /// Closes the group and its port. Sends `error` to the other members, unless one of them reported it.
    #[cold]
    pub(super) fn abort_group(&mut self, error: &GroupError) {
        let context = &*self.context;
        if !context.record_failure(error) {
            return;
        }
        FirmwareClient::new(context).abort_group();
        if !matches!(error, GroupError::Reported { .. }) {
            let reason = error.to_string();
            let unreachable_rank = if let GroupError::Gone { rank, .. } = error { Some(*rank) } else { None };
            for rank in 0..context.members().size() {
                if rank != context.rank() && Some(rank) != unreachable_rank {
                    // A member that misses this message detects the closed port instead.
                    let envelope = self.build_envelope(rank, MessageType::Abort);
                    _ = context.port().inject_on_channel(Channel::Collective, envelope, reason.as_bytes());
                }
            }
        }
        _ = context.port().flush(ABORT_FLUSH_TIMEOUT);
        context.port().shut_down();
    }

    fn call(&self) -> Call {
        self.current_call.expect("messages are exchanged only during a call")
    }

    pub(super) fn build_tag(&self, message_type: MessageType) -> MessageTag {
        MessageTag { call_index: self.call_index, message_type, sequence: 0, call: self.call() }
    }

    /// Returns the envelope of the next message of `message_type` to `rank`.
    pub(super) fn build_envelope(&self, rank: usize, message_type: MessageType) -> Envelope {
        let sequence = self.send_sequences.peek(rank, message_type);
        let [tag, data] = MessageTag { sequence, ..self.build_tag(message_type) }.to_words();
        Envelope {
            data: Some(data),
            ..self.context.build_envelope(self.context.members().addresses()[rank], tag)
        }
    }

    /// Sends a copy of `payload`, which has at most [`MAX_EAGER`] bytes.
    pub(super) fn send_eager(
        &mut self,
        rank: usize,
        message_type: MessageType,
        payload: &[u8],
    ) -> GroupResult {
        debug_assert!(payload.len() <= MAX_EAGER);
        let mut deadline = None;
        loop {
            let envelope = self.build_envelope(rank, message_type);
            match self.context.port().inject_on_channel(Channel::Collective, envelope, payload) {
                Ok(()) => break,
                Err(Error::Full(_)) => self.process_event(FULL_QUEUE_RETRY_DELAY)?,
                Err(error) => return Err(error.into()),
            }
            let now = self.context.runtime().now();
            if deadline.get_or_insert_with(|| Deadline::new(now, self.timeout)).has_expired(now) {
                return Err(self.build_timeout_error(rank));
            }
        }
        self.send_sequences.advance(rank, message_type);
        Ok(())
    }

    /// Records a rendezvous send that was posted with the result of [`build_envelope`](Self::build_envelope).
    /// `source_range` is the workspace range that it reads in place.
    pub(super) fn track_send(
        &mut self,
        rank: usize,
        message_type: MessageType,
        request: RequestId,
        source_range: Option<Range<usize>>,
    ) {
        self.send_sequences.advance(rank, message_type);
        self.transfers.track_send(request, rank, source_range);
    }

    pub(super) fn transfers_mut(&mut self) -> &mut Transfers {
        &mut self.transfers
    }

    /// Waits until `find_send`, which returns the destination rank of a pending send, returns `None`.
    pub(super) fn wait_for_sends(&mut self, find_send: impl Fn(&Transfers) -> Option<usize>) -> GroupResult {
        while let Some(rank) = find_send(&self.transfers) {
            self.wait_until(Dependency::PeerStep(rank), |exchange| {
                (find_send(&exchange.transfers) != Some(rank)).then_some(())
            })?;
        }
        Ok(())
    }

    /// Waits for the next message of `message_type` from `rank`.
    pub(super) fn wait_for_message(
        &mut self,
        rank: usize,
        message_type: MessageType,
    ) -> GroupResult<PendingMessage> {
        self.wait_until(Dependency::PeerStep(rank), |exchange| exchange.inbox.pop(rank, message_type))
    }

    /// Waits for the firmware's next result. `oldest_chunk` is the header of the oldest chunk without one.
    pub(super) fn wait_for_result(&mut self, oldest_chunk: OffloadHeader) -> GroupResult<PendingMessage> {
        let rank = self.context.rank();
        self.wait_until(Dependency::Chunk(oldest_chunk), |exchange| {
            exchange.inbox.pop(rank, MessageType::Result)
        })
    }

    /// Waits for a receive from `rank`. Returns its buffer, or `None` if it wrote to the workspace.
    pub(super) fn wait_for_receive(
        &mut self,
        rank: usize,
        request: RequestId,
    ) -> GroupResult<Option<Buffer>> {
        self.wait_until(Dependency::PeerData(rank), |exchange| {
            exchange.transfers.take_completed_receive(request)
        })
    }

    /// Processes events until `poll` returns a value.
    fn wait_until<T>(
        &mut self,
        dependency: Dependency,
        mut poll: impl FnMut(&mut MessageExchange) -> Option<T>,
    ) -> GroupResult<T> {
        let mut timers = None;
        loop {
            if let Some(value) = poll(self) {
                return Ok(value);
            }
            if !matches!(dependency, Dependency::PeerData(_)) {
                let port = self.context.port();
                self.inbox.accept_announcements(|claim| self.transfers.receive_into_buffer(port, claim))?;
            }
            let now = self.context.runtime().now();
            let probe_interval = PROBE_INTERVAL.min(self.timeout / 2);
            let (deadline, next_probe_time) =
                timers.get_or_insert_with(|| (Deadline::new(now, self.timeout), now + probe_interval));
            if deadline.has_expired(now) && !self.has_unprocessed_message() {
                return Err(self.build_timeout_error(match dependency {
                    Dependency::PeerStep(rank) | Dependency::PeerData(rank) => rank,
                    Dependency::Chunk(_) => self.firmware_awaited_rank,
                }));
            }
            if now >= *next_probe_time && !self.has_unprocessed_message() {
                *next_probe_time = now + probe_interval;
                match dependency {
                    Dependency::PeerStep(rank) | Dependency::PeerData(rank) => self.probe_rank(rank)?,
                    Dependency::Chunk(header) => FirmwareClient::new(&self.context).send_request(
                        OffloadOpcode::QueryAwaitedRank,
                        header,
                        &[],
                    )?,
                }
            }
            self.process_event((*next_probe_time).min(deadline.next_check()) - now)?;
        }
    }

    /// Returns whether the port holds a message for this group. A timer that expired while this process was
    /// descheduled must not cause an error for a peer whose message has arrived.
    fn has_unprocessed_message(&self) -> bool {
        self.context.port().has_collective_message(self.context.build_wildcard_filter())
    }

    fn build_timeout_error(&self, rank: usize) -> GroupError {
        GroupError::Timeout { rank, call: self.call(), timeout: self.timeout }
    }

    /// Sends a liveness probe to `rank`, or fails if the previous probe to it failed. A rank may exit after its last
    /// step, so a failed probe is an error only if the rank is still awaited one interval later.
    #[cold]
    fn probe_rank(&mut self, rank: usize) -> GroupResult {
        if let Some((_, fault)) = self.failed_probe.filter(|(failed_rank, _)| *failed_rank == rank) {
            return Err(GroupError::Gone { rank, fault });
        }
        if self.pending_probe.is_none() {
            let payload = CollectiveBuffer::Owned((self.context.rank() as u16).to_le_bytes().to_vec().into());
            let envelope = self.build_envelope(rank, MessageType::LivenessProbe);
            self.pending_probe = Some(self.context.port().send_collective(envelope, payload)?);
        }
        Ok(())
    }

    /// Waits up to `timeout` for one message or completion, and handles it.
    fn process_event(&mut self, timeout: Duration) -> GroupResult {
        match self.context.port().wait_collective_event(self.context.build_wildcard_filter(), timeout) {
            Ok(CollectiveEvent::Message(claim)) => self.handle_message(claim),
            Ok(CollectiveEvent::Completion(completion)) => self.handle_completion(completion),
            Err(Error::Timeout { .. }) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    fn handle_completion(&mut self, completion: CollectiveCompletion) -> GroupResult {
        let Some(rank) = self.context.members().rank_of(completion.peer) else { return Ok(()) };
        if self.pending_probe.take_if(|probe| *probe == completion.id).is_some() {
            self.failed_probe = completion.result.err().map(|fault| (rank, fault));
            return Ok(());
        }
        self.transfers.handle_completion(completion).map_err(|fault| GroupError::Gone { rank, fault })
    }

    /// Discards a message that is malformed or not from a member, and defers one that belongs to a later call.
    fn handle_message(&mut self, claim: Claim) -> GroupResult {
        let (message, context) = (*claim.message(), &*self.context);
        let is_from_firmware = message.peer == FirmwareClient::new(context).address();
        let rank =
            if is_from_firmware { Some(context.rank()) } else { context.members().rank_of(message.peer) };
        let tag = message.data.and_then(|data| MessageTag::from_words([message.tag, data]));
        let (Some(rank), Some(tag)) = (rank, tag) else {
            context.port().discard(claim);
            return Ok(());
        };
        let is_for_later_call = tag.call_index.wrapping_sub(self.call_index) as i32 > 0;
        if is_for_later_call && tag.message_type != MessageType::Abort {
            self.inbox.defer(tag.call_index, claim);
            return Ok(());
        }
        let message = claim.into_bytes().map_or_else(PendingMessage::Announced, PendingMessage::Eager);
        self.dispatch_message(rank, tag, message)
    }

    /// Validates a message against the current call, then acts on it or queues it.
    fn dispatch_message(&mut self, rank: usize, tag: MessageTag, message: PendingMessage) -> GroupResult {
        let payload = message.eager_payload();
        let (remote_call, local_call) = (tag.call, self.call());
        let is_for_earlier_call = tag.call_index != self.call_index;
        // The firmware forwards probes and results for calls that other ranks made.
        let calling_rank = match tag.message_type {
            MessageType::LivenessProbe => {
                payload.first_chunk().map_or(rank, |bytes| u16::from_le_bytes(*bytes).into())
            }
            MessageType::Result => remote_call.root,
            _ => rank,
        };
        match tag.message_type {
            MessageType::Abort => {
                Err(GroupError::Reported { rank, reason: String::from_utf8_lossy(payload).into() })
            }
            MessageType::LivenessProbe | MessageType::Response if is_for_earlier_call => Ok(()),
            _ if is_for_earlier_call => Err(GroupError::Stray { rank: calling_rank, remote_call }),
            _ if remote_call != local_call => {
                let local_rank = self.context.rank();
                Err(GroupError::Disagreement { rank: calling_rank, remote_call, local_rank, local_call })
            }
            MessageType::LivenessProbe => Ok(()),
            MessageType::Response => match parse_response(payload).map(|rank| rank as usize) {
                Some(awaited_rank) if awaited_rank < self.context.members().size() => {
                    self.firmware_awaited_rank = awaited_rank;
                    self.probe_rank(awaited_rank)
                }
                _ => Ok(()),
            },
            MessageType::Data | MessageType::Confirm | MessageType::Result => {
                let is_sequenced = tag.message_type != MessageType::Result;
                if is_sequenced && self.receive_sequences.advance(rank, tag.message_type) != tag.sequence {
                    return Err(GroupError::Lost { rank });
                }
                self.inbox.push(rank, tag.message_type, message);
                Ok(())
            }
        }
    }
}
