//! The release of a queue's capacity after a burst.

use std::collections::VecDeque;

/// A queue whose capacity exceeds this number of entries is shrunk without waiting for the periodic scan.
pub(crate) const LARGE_QUEUE_CAPACITY: usize = 64;
/// Number of drained queues that keep a large capacity, so that a stream does not reallocate for each burst.
const MAX_RETAINED_QUEUES: usize = 16;
/// Total capacity of those queues in entries. It bounds the heap's peak size when long bursts go to many peers in turn.
const MAX_RETAINED_ENTRIES: usize = 16384;

/// Reduces the capacity of `queue` if less than a quarter of it is in use. An empty queue keeps no allocation,
/// since a small one that outlives a burst would split the heap memory that the burst has freed.
pub(crate) fn shrink_queue<T>(queue: &mut VecDeque<T>) {
    if queue.capacity() > 4 * queue.len() + 1 {
        // Shrinking in place would fragment the heap: the freed tail is just too small for the next large queue.
        let mut smaller_queue = VecDeque::with_capacity(2 * queue.len());
        smaller_queue.append(queue);
        *queue = smaller_queue;
    }
}

/// Calls [`shrink_queue`] for a queue that may now stay idle, and returns the pages of an empty one to the kernel.
pub(crate) fn release_queue<T>(queue: &mut VecDeque<T>) {
    if queue.is_empty() {
        lanai_hal::discard_pages(Vec::from(std::mem::take(queue)).spare_capacity_mut());
    } else {
        shrink_queue(queue);
    }
}

/// The identifiers and capacities of the drained queues that keep a large capacity, newest first.
pub(crate) struct RetainedQueues<Id>(VecDeque<(Id, usize)>);

impl<Id> Default for RetainedQueues<Id> {
    fn default() -> Self {
        RetainedQueues(VecDeque::new())
    }
}

impl<Id> RetainedQueues<Id> {
    /// Adds queue `id`, which is retained whatever its `capacity`. Returns the older queues that now exceed
    /// [`MAX_RETAINED_QUEUES`] or [`MAX_RETAINED_ENTRIES`], which the caller shrinks.
    pub(crate) fn insert(&mut self, id: Id, capacity: usize) -> impl Iterator<Item = Id> {
        self.0.push_front((id, capacity));
        let mut total_capacity = 0;
        let newest_queues = self.0.iter().take_while(|(_, capacity)| {
            total_capacity += capacity;
            total_capacity <= MAX_RETAINED_ENTRIES
        });
        let retained_count = newest_queues.count().clamp(1, MAX_RETAINED_QUEUES);
        self.0.drain(retained_count..).map(|(id, _)| id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shrink_keeps_entries_and_frees_allocation_of_empty_queue() {
        let mut queue = VecDeque::from_iter(0..1000);
        queue.truncate(3);
        shrink_queue(&mut queue);
        assert!(queue == [0, 1, 2] && queue.capacity() < 16);
        queue.clear();
        shrink_queue(&mut queue);
        assert_eq!(queue.capacity(), 0);
    }

    #[test]
    fn insert_evicts_oldest_queues_beyond_count_or_total_capacity() {
        let mut retained = RetainedQueues::default();
        (0..MAX_RETAINED_QUEUES).for_each(|id| assert_eq!(retained.insert(id, 128).count(), 0));
        assert!(retained.insert(16, 128).eq([0]));
        assert!(retained.insert(17, MAX_RETAINED_ENTRIES - 128).eq((1..16).rev()));
        assert!(retained.insert(18, 2 * MAX_RETAINED_ENTRIES).eq([17, 16]));
        assert!(retained.insert(19, 128).eq([18]));
    }
}
