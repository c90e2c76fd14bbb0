//! A table that allocates the lowest free index.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::{Index, IndexMut};

/// Unlike a slab, the table uses an index only while all lower ones are occupied, so a limit on indexes is a limit on
/// entries.
pub(super) struct IdTable<T> {
    entries: Vec<Option<T>>,
    free_indexes: BinaryHeap<Reverse<usize>>,
}

impl<T> Default for IdTable<T> {
    fn default() -> IdTable<T> {
        IdTable { entries: Vec::new(), free_indexes: BinaryHeap::new() }
    }
}

impl<T> IdTable<T> {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.entries.len() - self.free_indexes.len()
    }

    /// Inserts the value that `build_value` returns for the lowest free index, and returns that index.
    pub(super) fn insert_with(&mut self, build_value: impl FnOnce(usize) -> T) -> usize {
        let index = self.free_indexes.pop().map_or(self.entries.len(), |lowest| lowest.0);
        let value = build_value(index);
        match self.entries.get_mut(index) {
            Some(entry) => *entry = Some(value),
            None => self.entries.push(Some(value)),
        }
        index
    }

    pub(super) fn remove(&mut self, index: usize) -> Option<T> {
        self.entries.get_mut(index)?.take().inspect(|_| self.free_indexes.push(Reverse(index)))
    }

    #[inline]
    pub(super) fn get(&self, index: usize) -> Option<&T> {
        self.entries.get(index)?.as_ref()
    }

    #[inline]
    pub(super) fn get_mut(&mut self, index: usize) -> Option<&mut T> {
        self.entries.get_mut(index)?.as_mut()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        self.entries.iter().flatten()
    }

    /// Frees the memory after the last entry, if that is most of the table.
    pub(super) fn shrink(&mut self) {
        let end = self.entries.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        if end < self.entries.len() / 2 {
            self.entries.truncate(end);
            self.entries.shrink_to_fit();
            self.free_indexes.retain(|index| index.0 < end);
            self.free_indexes.shrink_to_fit();
        }
    }
}

impl<T> Index<usize> for IdTable<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, index: usize) -> &T {
        self.get(index).expect("the index is occupied")
    }
}

impl<T> IndexMut<usize> for IdTable<T> {
    #[inline(always)]
    fn index_mut(&mut self, index: usize) -> &mut T {
        self.get_mut(index).expect("the index is occupied")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn insert_reuses_lowest_free_index_before_and_after_shrink() {
        let mut table = IdTable::default();
        (0..10).for_each(|value| assert_eq!(table.insert_with(|index| index), value));
        [1, 3, 4, 5, 6, 7, 8, 9].into_iter().for_each(|index| assert_eq!(table.remove(index), Some(index)));
        assert_eq!((table.insert_with(|_| 1), table.remove(1), table.remove(1)), (1, Some(1), None));
        table.shrink();
        assert_eq!((table.len(), table.entries.capacity()), (2, 3));
        assert_eq!([table.insert_with(|_| 0), table.insert_with(|_| 0)], [1, 3]);
    }
}
