//! The queue, which is generic over its entries and queries.

use std::collections::VecDeque;

use super::step_counter::count_step;
use crate::queue::release_queue;

/// Number of unindexed entries that a query compares before it indexes them.
const MAX_LINEAR_SCAN: usize = 8;

/// An element of a [`MatchQueue`].
pub(in crate::port) trait QueueEntry: Sized {
    /// The hash indexes that queries build over these entries.
    type Index: Default;
}

/// Selects entries of type `T`.
pub(in crate::port) trait Query<T: QueueEntry> {
    fn matches(&self, entry: &T) -> bool;

    /// Returns the position of the first entry in `slots` that [`matches`](Self::matches). Since `index` was created,
    /// slots have only been appended or emptied.
    fn search(&self, index: &mut T::Index, slots: &[Option<T>]) -> Option<usize>;
}

pub(in crate::port) struct MatchQueue<T: QueueEntry> {
    /// The older entries. At least half of the slots are occupied.
    indexed: Vec<Option<T>>,
    indexed_count: usize,
    index: T::Index,
    /// The newer entries.
    unindexed: VecDeque<T>,
}

#[derive(Clone, Copy)]
enum Position {
    Indexed(usize),
    Unindexed(usize),
}

impl<T: QueueEntry> Default for MatchQueue<T> {
    fn default() -> Self {
        let (indexed, unindexed) = (Vec::new(), VecDeque::new());
        MatchQueue { indexed, indexed_count: 0, index: T::Index::default(), unindexed }
    }
}

impl<T: QueueEntry> MatchQueue<T> {
    #[inline(always)]
    pub(in crate::port) fn is_empty(&self) -> bool {
        self.indexed_count == 0 && self.unindexed.is_empty()
    }

    #[inline(always)]
    pub(in crate::port) fn push(&mut self, entry: T) {
        self.unindexed.push_back(entry);
    }

    /// Removes the oldest entry that `query` matches, and returns `project` of that entry.
    #[inline(always)]
    pub(in crate::port) fn take_map<U>(
        &mut self,
        query: &impl Query<T>,
        project: impl FnOnce(T) -> U,
    ) -> Option<U> {
        count_step();
        if self.indexed_count == 0 && query.matches(self.unindexed.front()?) {
            return self.unindexed.pop_front().map(project);
        }
        self.search_and_remove(query).map(project)
    }

    /// Removes the oldest entry that `query` matches.
    #[inline(always)]
    pub(in crate::port) fn take(&mut self, query: &impl Query<T>) -> Option<T> {
        self.take_map(query, |entry| entry)
    }

    /// Returns the oldest entry that `query` matches. The caller must not change the fields that queries read.
    pub(in crate::port) fn find(&mut self, query: &impl Query<T>) -> Option<&mut T> {
        match self.search(query)? {
            Position::Indexed(position) => self.indexed[position].as_mut(),
            Position::Unindexed(position) => self.unindexed.get_mut(position),
        }
    }

    /// Returns all entries, oldest first.
    pub(in crate::port) fn iter(&self) -> impl Iterator<Item = &T> {
        self.indexed.iter().flatten().chain(&self.unindexed)
    }

    /// Removes all entries, and returns them oldest first.
    pub(in crate::port) fn take_all(&mut self) -> impl Iterator<Item = T> {
        let MatchQueue { indexed, unindexed, .. } = std::mem::take(self);
        indexed.into_iter().flatten().chain(unindexed)
    }

    #[cfg(test)]
    pub(super) fn indexed_slot_count(&self) -> usize {
        self.indexed.len()
    }

    /// Frees the capacity of an empty queue.
    pub(in crate::port) fn shrink_if_empty(&mut self) {
        if self.is_empty() {
            release_queue(&mut self.unindexed);
        }
    }

    #[inline(never)]
    fn search_and_remove(&mut self, query: &impl Query<T>) -> Option<T> {
        match self.search(query)? {
            Position::Unindexed(position) => self.unindexed.remove(position),
            Position::Indexed(position) => {
                let entry = self.indexed[position].take();
                self.indexed_count -= 1;
                if 2 * self.indexed_count < self.indexed.len() {
                    self.compact();
                }
                entry
            }
        }
    }

    fn search(&mut self, query: &impl Query<T>) -> Option<Position> {
        if self.indexed_count != 0
            && let Some(position) = query.search(&mut self.index, &self.indexed)
        {
            return Some(Position::Indexed(position));
        }
        let mut head = self.unindexed.iter().take(MAX_LINEAR_SCAN).inspect(|_| count_step());
        let position = head.position(|entry| query.matches(entry));
        if position.is_some() || self.unindexed.len() <= MAX_LINEAR_SCAN {
            return position.map(Position::Unindexed);
        }
        self.indexed_count += self.unindexed.len();
        self.indexed.extend(self.unindexed.drain(..).inspect(|_| count_step()).map(Some));
        query.search(&mut self.index, &self.indexed).map(Position::Indexed)
    }

    /// Removes the empty slots. The cost of rebuilding the index is amortized over the removals that emptied them.
    fn compact(&mut self) {
        self.indexed.retain(|slot| {
            count_step();
            slot.is_some()
        });
        self.indexed.shrink_to_fit();
        self.index = T::Index::default();
    }
}
