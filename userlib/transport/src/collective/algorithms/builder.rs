//! Appending steps to a schedule, and allocating its scratch memory.

use std::ops::Range;

use crate::collective::call::Call;
use crate::collective::reduce::Merge;
use crate::collective::schedule::{Schedule, ScheduleStep};
use crate::collective::tag::MessageType;

pub(super) struct ScheduleBuilder {
    call: Call,
    /// The lane of the sends and receives that are appended next.
    lane: MessageType,
    steps: Vec<ScheduleStep>,
    data_len: usize,
    scratch_len: usize,
}

impl ScheduleBuilder {
    pub(super) fn new(call: Call, data_len: usize) -> ScheduleBuilder {
        ScheduleBuilder { call, lane: MessageType::Data, steps: Vec::new(), data_len, scratch_len: 0 }
    }

    pub(super) fn into_schedule(self) -> Schedule {
        Schedule { steps: self.steps, scratch_len: self.scratch_len }
    }

    pub(super) fn call(&self) -> Call {
        self.call
    }

    pub(super) fn send(&mut self, to: usize, bytes: Range<usize>) {
        self.steps.push(ScheduleStep::Send { to, lane: self.lane, bytes });
    }

    pub(super) fn receive(&mut self, from: usize, bytes: Range<usize>, merge: Merge) {
        self.steps.push(ScheduleStep::Receive { from, lane: self.lane, bytes, merge });
    }

    pub(super) fn copy(&mut self, from: usize, bytes: Range<usize>, merge: Merge) {
        self.steps.push(ScheduleStep::Copy { from, bytes, merge });
    }

    pub(super) fn multicast(&mut self, bytes: Range<usize>) {
        self.steps.push(ScheduleStep::Multicast { bytes });
    }

    pub(super) fn allocate_scratch(&mut self, len: usize) -> Range<usize> {
        let start = self.data_len + self.scratch_len;
        self.scratch_len += len;
        start..start + len
    }

    /// Copies `bytes` to new scratch memory, and returns the offset of the copy.
    pub(super) fn copy_to_scratch(&mut self, bytes: Range<usize>) -> usize {
        let copy = self.allocate_scratch(bytes.len());
        self.copy(bytes.start, copy.clone(), Merge::Replace);
        copy.start
    }

    /// Returns the range of block `index` in the array of blocks at offset `start`.
    pub(super) fn block_range(&self, start: usize, index: usize) -> Range<usize> {
        start + index * self.call.len..start + (index + 1) * self.call.len
    }

    /// Copies the data's blocks with the indexes `blocks` to contiguous scratch memory, and returns its range.
    pub(super) fn pack(&mut self, blocks: &[usize]) -> Range<usize> {
        let packed = self.allocate_scratch(blocks.len() * self.call.len);
        for (index, &block) in blocks.iter().enumerate() {
            let source = self.block_range(0, block).start;
            self.copy(source, self.block_range(packed.start, index), Merge::Replace);
        }
        packed
    }

    /// Copies the contiguous blocks at offset `start` to the data's blocks with the indexes `blocks`.
    pub(super) fn unpack(&mut self, start: usize, blocks: &[usize]) {
        for (index, &block) in blocks.iter().enumerate() {
            self.copy(self.block_range(start, index).start, self.block_range(0, block), Merge::Replace);
        }
    }

    /// Runs `add_steps` in [`MessageType::Confirm`] if the call needs confirmation messages.
    pub(super) fn add_confirmation(&mut self, add_steps: impl FnOnce(&mut ScheduleBuilder)) {
        if self.call.confirm && self.call.operation.is_non_synchronizing() {
            self.lane = MessageType::Confirm;
            add_steps(self);
            self.lane = MessageType::Data;
        }
    }
}
