//! The execution of one chunk's schedule in one member's firmware.

use std::ops::Range;

use zerocopy::IntoBytes;

use super::member::LocalMember;
use super::message::{
    MAX_CHUNK_LEN, OffloadHeader, OffloadMessage, OffloadOpcode, host_receives_result, starts_without_host,
};
use crate::OffloadSender;
use crate::collective::call::Call;
use crate::collective::reduce::Merge;
use crate::collective::schedule::{Schedule, ScheduleStep};
use crate::collective::tag::{MessageTag, MessageType, SequenceCounters};

/// The source rank, message type and sequence number of a step's message.
type StepKey = (usize, MessageType, u16);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// Waiting for [`OffloadOpcode::Start`].
    AwaitingHost,
    Running,
    /// The result has been sent to the host.
    Completed,
}

/// The state that makes a multicast reliable.
///
/// The members form a binary tree from the root, laid out as a heap. A member that has the data notifies its two
/// children over reliable flows, and keeps the data until both acknowledge it. A child that lacks the data answers
/// with a NAK. This needs no timer, sends no duplicates on a lossless network, and limits the root to two
/// acknowledgements.
struct MulticastRepair {
    data: Option<Vec<u8>>,
    is_notified_by_parent: bool,
    has_notified_children: bool,
    ack_count: usize,
    root: usize,
    group_size: usize,
    /// The local member's index in the heap. The root has index 0.
    heap_index: usize,
}

impl MulticastRepair {
    fn new(member: &LocalMember, root: usize) -> MulticastRepair {
        let group_size = member.layout().size();
        MulticastRepair {
            data: None,
            is_notified_by_parent: member.rank() == root,
            has_notified_children: false,
            ack_count: 0,
            root,
            group_size,
            heap_index: (member.rank() + group_size - root) % group_size,
        }
    }

    fn rank_at(&self, heap_index: usize) -> usize {
        (heap_index + self.root) % self.group_size
    }

    fn parent_rank(&self) -> Option<usize> {
        Some(self.rank_at(self.heap_index.checked_sub(1)? / 2))
    }

    fn child_indexes(&self) -> Range<usize> {
        let first_child = 2 * self.heap_index + 1;
        first_child..self.group_size.min(first_child + 2)
    }

    /// Handles a multicast opcode. Replies use `header`.
    fn handle_message(
        &mut self,
        member: &LocalMember,
        sender: &mut dyn OffloadSender,
        header: OffloadHeader,
        message: &OffloadMessage<'_>,
    ) {
        let source_rank = message.header.source_rank.get().into();
        match (message.opcode, &self.data) {
            (OffloadOpcode::MulticastData, None) => self.data = Some(message.payload.into()),
            (OffloadOpcode::MulticastNotify, data) => {
                self.is_notified_by_parent = true;
                if data.is_none() {
                    member.send_to_peer(sender, source_rank, OffloadOpcode::MulticastNak, header, &[]);
                }
            }
            (OffloadOpcode::MulticastAck, _) => self.ack_count += 1,
            (OffloadOpcode::MulticastNak, Some(data)) => {
                member.send_to_peer(sender, source_rank, OffloadOpcode::MulticastData, header, data);
            }
            _ => {}
        }
    }

    /// Notifies the children and acknowledges to the parent, once, when the data is present.
    fn announce_data(&mut self, member: &LocalMember, sender: &mut dyn OffloadSender, header: OffloadHeader) {
        if self.data.is_none() || self.has_notified_children {
            return;
        }
        self.has_notified_children = true;
        for child_rank in self.child_indexes().map(|index| self.rank_at(index)) {
            member.send_to_peer(sender, child_rank, OffloadOpcode::MulticastNotify, header, &[]);
        }
        if let Some(parent_rank) = self.parent_rank() {
            member.send_to_peer(sender, parent_rank, OffloadOpcode::MulticastAck, header, &[]);
        }
    }

    fn is_finished(&self) -> bool {
        self.is_notified_by_parent && self.ack_count >= self.child_indexes().len()
    }
}

pub(super) struct Chunk {
    /// The header and the tag of the chunk's first message, which all later messages must match.
    header: OffloadHeader,
    tag: MessageTag,
    /// The call in `tag`, with the chunk's length and confirmation flag.
    call: Call,
    phase: Phase,
    steps: Vec<ScheduleStep>,
    next_step: usize,
    workspace: Vec<u8>,
    /// The messages that no receive step has consumed yet.
    unmatched: Vec<(StepKey, Vec<u8>)>,
    send_sequences: SequenceCounters,
    receive_sequences: SequenceCounters,
    repair: MulticastRepair,
}

impl Chunk {
    /// Creates the chunk that `message` belongs to. Returns `None` if the firmware does not support its call, or if
    /// the root or the length is out of range.
    pub(super) fn new(member: &LocalMember, message: &OffloadMessage<'_>) -> Option<Chunk> {
        let call = message.header.chunk_call(message.tag.call);
        let is_supported = call.is_offloadable() && call == call.to_supported();
        if !is_supported || call.root >= member.layout().size() || call.len > MAX_CHUNK_LEN {
            return None;
        }
        let Schedule { steps, scratch_len } = Schedule::new(&call, member.layout(), member.rank());
        Some(Chunk {
            header: message.header,
            tag: MessageTag { message_type: MessageType::Data, sequence: 0, ..message.tag },
            call,
            phase: if starts_without_host(&call, member.rank()) {
                Phase::Running
            } else {
                Phase::AwaitingHost
            },
            steps,
            next_step: 0,
            workspace: vec![0; call.len + scratch_len],
            unmatched: Vec::new(),
            send_sequences: SequenceCounters::default(),
            receive_sequences: SequenceCounters::default(),
            repair: MulticastRepair::new(member, call.root),
        })
    }

    /// Records `message`, then executes all steps that have their input.
    pub(super) fn handle_message(
        &mut self,
        member: &LocalMember,
        sender: &mut dyn OffloadSender,
        message: &OffloadMessage<'_>,
    ) {
        let OffloadMessage { opcode, tag, header, payload } = *message;
        let is_same_call = tag.call_index == self.tag.call_index && tag.call == self.tag.call;
        if !is_same_call || header.chunk_call(tag.call) != self.call {
            // Sends both tags to the host. At least one differs from the host's call, so it detects the mismatch.
            for (tag, rank) in [(tag, header.source_rank), (self.tag, self.header.source_rank)] {
                let probe = MessageTag { message_type: MessageType::LivenessProbe, ..tag };
                member.host().send(sender, probe, &[rank.as_bytes()]);
            }
            return;
        }
        match opcode {
            OffloadOpcode::Start if self.phase == Phase::AwaitingHost && payload.len() <= self.call.len => {
                self.workspace[..payload.len()].copy_from_slice(payload);
                self.phase = Phase::Running;
            }
            OffloadOpcode::Step if self.unmatched.len() < self.steps.len() => {
                let key = (header.source_rank.get().into(), tag.message_type, tag.sequence);
                self.unmatched.push((key, payload.into()));
            }
            _ => self.repair.handle_message(member, sender, self.header, message),
        }
        if self.phase == Phase::Running {
            self.execute_steps(member, sender);
        }
        self.repair.announce_data(member, sender, self.header);
    }

    /// Executes steps until one must wait. After the last step, sends the result to the host.
    fn execute_steps(&mut self, member: &LocalMember, sender: &mut dyn OffloadSender) {
        while let Some(step) = self.steps.get(self.next_step).cloned() {
            if !self.try_step(member, sender, step) {
                return;
            }
            self.next_step += 1;
        }
        self.phase = Phase::Completed;
        let result_len = if host_receives_result(&self.call, member.rank()) { self.call.len } else { 0 };
        let tag = MessageTag { message_type: MessageType::Result, ..self.tag };
        member.host().send(sender, tag, &[self.header.chunk_index.as_bytes(), &self.workspace[..result_len]]);
    }

    /// Executes `step`. Returns false if its input has not arrived or has the wrong length.
    fn try_step(&mut self, member: &LocalMember, sender: &mut dyn OffloadSender, step: ScheduleStep) -> bool {
        let (source, target, merge) = match step {
            ScheduleStep::Send { to, lane: message_type, bytes } => {
                let sequence = self.send_sequences.advance(to, message_type);
                let tag = MessageTag { message_type, sequence, ..self.tag };
                let header = OffloadHeader { tag: tag.to_words().map(Into::into), ..self.header };
                member.send_to_peer(sender, to, OffloadOpcode::Step, header, &self.workspace[bytes]);
                return true;
            }
            ScheduleStep::Multicast { bytes } if member.rank() == self.call.root => {
                let data = &self.workspace[bytes];
                member.send_multicast(sender, self.header, data);
                self.repair.data = Some(data.into());
                return true;
            }
            ScheduleStep::Multicast { bytes } => (self.repair.data.clone(), bytes, Merge::Replace),
            ScheduleStep::Receive { from, lane, bytes, merge } => {
                (self.take_message(from, lane), bytes, merge)
            }
            ScheduleStep::Copy { from, bytes, merge } => {
                (Some(self.workspace[from..][..bytes.len()].into()), bytes, merge)
            }
        };
        let target = &mut self.workspace[target];
        let Some(source) = source.filter(|source| source.len() == target.len()) else { return false };
        match self.call.reduction.builtin {
            Some(builtin) => builtin.merge(merge, target, &source),
            None => target.copy_from_slice(&source),
        }
        true
    }

    /// Removes the next message in sequence from `source_rank`, if it has arrived.
    fn take_message(&mut self, source_rank: usize, message_type: MessageType) -> Option<Vec<u8>> {
        let expected = (source_rank, message_type, self.receive_sequences.peek(source_rank, message_type));
        let index = self.unmatched.iter().position(|(key, _)| *key == expected)?;
        self.receive_sequences.advance(source_rank, message_type);
        Some(self.unmatched.remove(index).1)
    }

    /// Returns the rank whose message the next step needs.
    pub(super) fn awaited_rank(&self) -> Option<usize> {
        match self.steps.get(self.next_step)? {
            ScheduleStep::Receive { from, .. } => Some(*from),
            _ => self.repair.parent_rank(),
        }
    }

    /// Returns whether the host has the result and no other member can need this chunk's state.
    pub(super) fn is_finished(&self) -> bool {
        let is_multicast = |step| matches!(step, &ScheduleStep::Multicast { .. });
        self.phase == Phase::Completed && (self.repair.is_finished() || !self.steps.iter().any(is_multicast))
    }
}
