//! The contents of a completion queue: run-length encoded notifications that a VI's queue has a completion.

use std::collections::VecDeque;

use lanai_transport::ViIndex;

/// One of the two work queues of a VI.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    /// The queue for sends, RDMA writes and RDMA reads.
    Send,
    /// The queue for receives.
    Receive,
}

/// A notification that a work queue has one more completion to take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CompletionEntry {
    /// The VI's [`context`](super::ViAttributes::context).
    pub vi_context: u64,
    /// The work queue that has the completion.
    pub queue: Queue,
}

/// Index of a [`NotificationQueue`] in the VI table.
#[derive(Clone, Copy)]
pub(super) struct CompletionQueueIndex(pub(super) usize);

/// Consecutive notifications for one work queue.
struct Run {
    vi: ViIndex,
    queue: Queue,
    count: usize,
}

#[derive(Default)]
pub(super) struct NotificationQueue {
    runs: VecDeque<Run>,
}

impl NotificationQueue {
    /// Appends `count` notifications for `queue` of `vi`.
    #[inline]
    pub(super) fn push(&mut self, vi: ViIndex, queue: Queue, count: usize) {
        match self.runs.back_mut() {
            _ if count == 0 => {}
            Some(last) if last.vi == vi && last.queue == queue => last.count += count,
            _ => self.runs.push_back(Run { vi, queue, count }),
        }
    }

    /// Removes the oldest notification.
    #[inline]
    pub(super) fn pop(&mut self) -> Option<(ViIndex, Queue)> {
        let run = self.runs.front_mut()?;
        let notification = (run.vi, run.queue);
        run.count -= 1;
        if run.count == 0 {
            self.runs.pop_front();
        }
        Some(notification)
    }

    /// Removes all notifications for `vi`.
    pub(super) fn remove_vi(&mut self, vi: ViIndex) {
        self.runs.retain(|run| run.vi != vi);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pop_returns_each_notification_in_order_except_those_of_removed_vi() {
        let mut notifications = NotificationQueue::default();
        notifications.push(ViIndex(0), Queue::Send, 2);
        notifications.push(ViIndex(0), Queue::Send, 1);
        notifications.push(ViIndex(1), Queue::Send, 5);
        notifications.push(ViIndex(2), Queue::Send, 0);
        notifications.push(ViIndex(0), Queue::Receive, 1);
        assert_eq!(notifications.runs.len(), 3);
        notifications.remove_vi(ViIndex(1));
        let expected =
            [Queue::Send, Queue::Send, Queue::Send, Queue::Receive].map(|queue| (ViIndex(0), queue));
        assert!(std::iter::from_fn(|| notifications.pop()).eq(expected));
    }
}
