//! The execution of a call's schedule on the host.

use std::any::Any;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};

use lanai_hal::Span;
use lanai_transport::collective::{Algorithm, Call, Merge, MessageType, Operation, Schedule, ScheduleStep};

use super::context::GroupContext;
use super::error::{GroupError, GroupResult};
use super::exchange::{MessageExchange, PendingMessage};
use super::workspace::Workspace;
use crate::allocation::allocate_zeroed;
use crate::port::MAX_EAGER;

/// The number of messages into which a large step is split, so that one is merged while the next is transferred.
const PIPELINE_DEPTH: usize = 4;
/// The limits in bytes on the length of those messages.
const MIN_CHUNK_LEN: usize = 128 << 10;
const MAX_CHUNK_LEN: usize = 64 << 20;

/// A type-erased [`Operator::merge`](super::Operator::merge). The arguments are the mode, the target and the source.
pub(super) type MergeFunction<'a> = &'a dyn Fn(Merge, &mut [u8], &[u8]);

#[derive(Default)]
pub(super) struct HostExecutor {
    /// The last call and its schedule. Applications often repeat a call.
    cached_schedule: Option<(Call, Schedule)>,
}

impl HostExecutor {
    pub(super) fn execute_call(
        &mut self,
        context: &GroupContext,
        exchange: &mut MessageExchange,
        call: Call,
        data: &mut [u8],
        merge_function: MergeFunction<'_>,
    ) -> GroupResult {
        self.cached_schedule.take_if(|(cached_call, _)| *cached_call != call);
        let (_, schedule) = self
            .cached_schedule
            .get_or_insert_with(|| (call, Schedule::new(&call, &context.topology().layout, context.rank())));
        let mut scratch = allocate_zeroed::<u8>(schedule.scratch_len)?;
        Workspace::scope(context.port(), data, &mut scratch, |workspace| {
            let mut interpreter =
                Interpreter { context, exchange, workspace, call, merge_function, operator_panic: None };
            let result = interpreter.execute_steps(&schedule.steps);
            if let Err(error) = &result {
                // The abort messages must be sent before dropping the workspace closes the port.
                interpreter.exchange.abort_group(error);
            }
            if let Some(payload) = interpreter.operator_panic {
                panic::resume_unwind(payload);
            }
            result
        })
    }
}

/// The state of one execution of a schedule.
struct Interpreter<'a, 'memory> {
    context: &'a GroupContext,
    exchange: &'a mut MessageExchange,
    workspace: &'a mut Workspace<'memory>,
    call: Call,
    merge_function: MergeFunction<'a>,
    /// The payload of the operator's panic, which is resumed after the other members have been notified.
    operator_panic: Option<Box<dyn Any + Send>>,
}

/// The operand that a merge combines into the workspace.
enum MergeSource<'a> {
    Message(&'a [u8]),
    Workspace { offset: usize },
}

impl Interpreter<'_, '_> {
    fn execute_steps(&mut self, steps: &[ScheduleStep]) -> GroupResult {
        for step in steps {
            match *step {
                ScheduleStep::Send { to, lane, ref bytes } => self.send_range(to, lane, bytes)?,
                ScheduleStep::Receive { from, lane, ref bytes, merge } => {
                    self.receive_range(from, lane, bytes, merge)?
                }
                ScheduleStep::Copy { from: offset, ref bytes, merge } => {
                    self.merge_into(bytes.clone(), merge, MergeSource::Workspace { offset })?
                }
                ScheduleStep::Multicast { .. } => unreachable!("only offloaded calls have a multicast step"),
            }
        }
        self.exchange.wait_for_sends(|transfers| transfers.send_destinations().next())
    }

    /// Returns whether large sends to different ranks are serialized. That is faster if the receivers forward the
    /// data, because sends that share the link would all complete late.
    fn serializes_sends(&self) -> bool {
        match self.call.algorithm {
            Algorithm::Tree | Algorithm::TwoLayer => self.call.operation != Operation::AllToAll,
            Algorithm::Doubling => self.call.operation == Operation::Broadcast,
            _ => false,
        }
    }

    /// Splits `bytes` at operand boundaries into one or more messages for `peer_rank`. Messages on a WAN link are
    /// eager, since a rendezvous would cost three one-way latencies.
    fn split_into_chunks(
        &self,
        peer_rank: usize,
        bytes: &Range<usize>,
    ) -> impl Iterator<Item = Range<usize>> + use<> {
        let max_len = if self.context.is_in_remote_cluster(peer_rank) {
            MAX_EAGER
        } else {
            (bytes.len() / PIPELINE_DEPTH).clamp(MIN_CHUNK_LEN, MAX_CHUNK_LEN)
        };
        let chunk_len = max_len - max_len % self.call.reduction.width;
        let end = bytes.end;
        // An empty range is one empty message.
        let starts = (bytes.start..end.max(bytes.start + 1)).step_by(chunk_len);
        starts.map(move |start| start..end.min(start + chunk_len))
    }

    fn send_range(&mut self, rank: usize, lane: MessageType, bytes: &Range<usize>) -> GroupResult {
        if self.serializes_sends() && bytes.len() > MAX_EAGER {
            self.exchange
                .wait_for_sends(|transfers| transfers.send_destinations().find(|other| *other != rank))?;
        }
        for chunk in self.split_into_chunks(rank, bytes) {
            if chunk.len() <= MAX_EAGER {
                self.exchange.send_eager(rank, lane, self.workspace.borrow_range(chunk))?;
            } else {
                let envelope = self.exchange.build_envelope(rank, lane);
                let (request, source_range) = self.workspace.send(envelope, chunk)?;
                self.exchange.track_send(rank, lane, request, source_range);
            }
        }
        Ok(())
    }

    /// Starts the receives of all chunks, then waits for each. On success no receive is pending.
    fn receive_range(
        &mut self,
        rank: usize,
        lane: MessageType,
        bytes: &Range<usize>,
        merge: Merge,
    ) -> GroupResult {
        let mut pending_receives = Vec::new();
        for chunk in self.split_into_chunks(rank, bytes) {
            match self.exchange.wait_for_message(rank, lane)? {
                PendingMessage::Eager(payload) => {
                    self.merge_into(chunk, merge, MergeSource::Message(&payload))?
                }
                PendingMessage::Receiving(request) => pending_receives.push((request, chunk)),
                PendingMessage::Announced(claim) => {
                    let transfers = self.exchange.transfers_mut();
                    let can_receive_in_place = merge == Merge::Replace
                        && claim.message().len == chunk.len()
                        && transfers.find_send_reading(&chunk).is_none();
                    let request = if can_receive_in_place {
                        let (request, _) = self.workspace.receive(claim, chunk.clone())?;
                        transfers.track_receive(request);
                        request
                    } else {
                        transfers.receive_into_buffer(self.context.port(), claim)?
                    };
                    pending_receives.push((request, chunk));
                }
            }
        }
        for (request, chunk) in pending_receives {
            if let Some(buffer) = self.exchange.wait_for_receive(rank, request)? {
                self.merge_into(chunk, merge, MergeSource::Message(&buffer))?;
            }
        }
        Ok(())
    }

    /// Waits until no send reads the workspace range `bytes`, then merges `source` into it.
    fn merge_into(&mut self, bytes: Range<usize>, merge: Merge, source: MergeSource<'_>) -> GroupResult {
        self.exchange.wait_for_sends(|transfers| transfers.find_send_reading(&bytes))?;
        let (target, source) = match source {
            MergeSource::Message(payload) => (self.workspace.borrow_range_mut(bytes), payload),
            MergeSource::Workspace { offset } => {
                self.workspace.borrow_disjoint(bytes.clone(), offset..offset + bytes.len())
            }
        };
        if source.len() != target.len() {
            return Err(GroupError::LengthMismatch {
                call: self.call,
                len: source.len(),
                expected_len: target.len(),
            });
        }
        if merge == Merge::Replace {
            Span::from(target).write_bytes(0, source);
            return Ok(());
        }
        let result = panic::catch_unwind(AssertUnwindSafe(|| (self.merge_function)(merge, target, source)));
        result.map_err(|payload| {
            self.operator_panic = Some(payload);
            GroupError::OperatorPanicked { call: self.call }
        })
    }
}
