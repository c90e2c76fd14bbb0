//! The part that a VI's send and receive queues have in common: descriptors that complete in posting order.

use std::collections::VecDeque;
use std::collections::vec_deque::IterMut;

use lanai_transport::ViIndex;

use super::connection::Connection;
use super::context::ViContext;
use super::descriptor::Completion;
use super::notifications::{CompletionQueueIndex, Queue};
use super::region_index::RegionIndex;
use crate::fault::Fault;
use crate::memory::attributes::MemoryHandle;
use crate::queue::release_queue;

/// Posted descriptors, each stored as its future completion. The first `completed_count` are complete, and the rest
/// are pending. A descriptor's sequence number is the number of descriptors that were pushed before it.
pub(super) struct WorkQueue {
    kind: Queue,
    entries: VecDeque<Completion>,
    completed_count: usize,
    /// Sequence number of the first entry.
    first_sequence: u64,
    completion_queue: Option<CompletionQueueIndex>,
    /// Number of this queue's notifications in `completion_queue`.
    notification_count: usize,
    /// A region for which the [`RegionIndex`] is known to list this VI.
    indexed_region: Option<MemoryHandle>,
}

impl WorkQueue {
    pub(super) fn new(kind: Queue, completion_queue: Option<CompletionQueueIndex>) -> WorkQueue {
        WorkQueue {
            kind,
            entries: VecDeque::new(),
            completed_count: 0,
            first_sequence: 0,
            completion_queue,
            notification_count: 0,
            indexed_region: None,
        }
    }

    /// Returns the number of descriptors, complete or pending.
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline(always)]
    pub(super) fn completed_count(&self) -> usize {
        self.completed_count
    }

    #[inline]
    pub(super) fn pending_count(&self) -> usize {
        self.entries.len() - self.completed_count
    }

    /// Returns the sequence number of the oldest pending descriptor.
    #[inline]
    pub(super) fn first_pending_sequence(&self) -> u64 {
        self.first_sequence + self.completed_count as u64
    }

    /// Returns the sequence number that the next pushed descriptor gets.
    #[inline]
    pub(super) fn next_sequence(&self) -> u64 {
        self.first_sequence + self.entries.len() as u64
    }

    pub(super) fn completion_queue(&self) -> Option<CompletionQueueIndex> {
        self.completion_queue
    }

    /// Returns all descriptors, oldest first, as two slices.
    #[inline(always)]
    pub(super) fn as_slices(&self) -> (&[Completion], &[Completion]) {
        self.entries.as_slices()
    }

    /// Appends a pending descriptor.
    #[inline(always)]
    pub(super) fn push(&mut self, entry: Completion) {
        self.entries.push_back(entry);
    }

    /// Returns the pending descriptors, oldest first.
    #[inline]
    pub(super) fn iter_pending(&mut self) -> IterMut<'_, Completion> {
        self.entries.range_mut(self.completed_count..)
    }

    /// Returns the pending descriptor at `position`, where 0 is the oldest.
    #[inline]
    pub(super) fn pending_mut(&mut self, position: usize) -> Option<&mut Completion> {
        self.entries.get_mut(self.completed_count + position)
    }

    /// Marks the `count` oldest pending descriptors complete, and notifies the completion queue.
    #[inline]
    pub(super) fn complete(&mut self, connection: &Connection, cx: &mut ViContext<'_>, count: usize) {
        self.completed_count += count;
        cx.tx.wait.mark_changed();
        if let Some(index) = self.completion_queue {
            // With more than `depth` notifications, the excess would be for completions that were already taken.
            let count = count.min(connection.attributes().depth.saturating_sub(self.notification_count));
            self.notification_count += count;
            cx.shared.completion_queues[index.0].push(connection.index(), self.kind, count);
        }
    }

    /// Records that the application has taken one of this queue's notifications.
    #[inline]
    pub(super) fn release_notification(&mut self) {
        self.notification_count -= 1;
    }

    /// Returns the oldest descriptor if it is complete.
    #[inline(always)]
    pub(super) fn peek_completion(&self) -> Option<&Completion> {
        if self.completed_count == 0 { None } else { self.entries.front() }
    }

    /// Removes the oldest descriptor if it is complete.
    #[inline(always)]
    pub(super) fn take_completion(&mut self) -> Option<Completion> {
        self.completed_count = self.completed_count.checked_sub(1)?;
        self.first_sequence += 1;
        self.entries.pop_front()
    }

    /// Moves the `count` oldest completed descriptors to the tail as pending ones, and returns them.
    #[inline]
    pub(super) fn requeue_completed(&mut self, count: usize) -> IterMut<'_, Completion> {
        self.entries.rotate_left(count);
        self.completed_count -= count;
        self.first_sequence += count as u64;
        self.entries.range_mut(self.entries.len() - count..)
    }

    /// Lists `vi` in `index` as a user of `region`. Must precede every use of the region by a descriptor of this queue.
    #[inline(always)]
    pub(super) fn index_region(&mut self, index: &mut RegionIndex, vi: ViIndex, region: MemoryHandle) {
        if self.indexed_region != Some(region) {
            self.indexed_region = Some(region);
            index.add_user(region, vi);
        }
    }

    /// Sets `fault` in the pending descriptors with a segment in `region`, whose entry has been removed from the
    /// [`RegionIndex`]. Returns whether there was such a descriptor.
    pub(super) fn invalidate_region(&mut self, region: MemoryHandle, fault: Fault) -> bool {
        self.indexed_region = None;
        let mut is_in_use = false;
        for entry in self.iter_pending() {
            if entry.data.segments().iter().any(|segment| segment.handle == region) {
                entry.set_fault(fault, false);
                is_in_use = true;
            }
        }
        is_in_use
    }

    pub(super) fn release_idle_memory(&mut self) {
        release_queue(&mut self.entries);
    }
}
