//! A hash index over slots that are only appended or emptied.

use std::collections::hash_map::Entry;
use std::hash::Hash;

use rustc_hash::FxHashMap;

use super::step_counter::count_step;

/// Links the slots that have equal keys into lists, oldest first.
pub(super) struct HashIndex<K> {
    lists: FxHashMap<K, List>,
    /// For each slot indexed so far, the next position in its list. The value for a tail is unused.
    successors: Vec<usize>,
}

struct List {
    head: usize,
    tail: usize,
}

impl<K> Default for HashIndex<K> {
    fn default() -> Self {
        HashIndex { lists: FxHashMap::default(), successors: Vec::new() }
    }
}

impl<K: Hash + Eq> HashIndex<K> {
    /// Returns the number of slots that have been indexed.
    pub(super) fn slot_count(&self) -> usize {
        self.successors.len()
    }

    /// Indexes the `slots` that were appended since the last call.
    pub(super) fn update<T>(&mut self, slots: &[Option<T>], mut compute_key: impl FnMut(&T) -> K) {
        for (position, slot) in slots.iter().enumerate().skip(self.successors.len()) {
            count_step();
            self.successors.push(position);
            let Some(entry) = slot else { continue };
            match self.lists.entry(compute_key(entry)) {
                Entry::Occupied(list) => {
                    let tail = std::mem::replace(&mut list.into_mut().tail, position);
                    self.successors[tail] = position;
                }
                Entry::Vacant(list) => _ = list.insert(List { head: position, tail: position }),
            }
        }
    }

    /// Returns the first occupied position with `key`. Unlinks the empty slots before that position.
    pub(super) fn find_first<T>(&mut self, key: &K, slots: &[Option<T>]) -> Option<usize> {
        count_step();
        let list = self.lists.get_mut(key)?;
        while slots[list.head].is_none() {
            count_step();
            if list.head == list.tail {
                self.lists.remove(key);
                return None;
            }
            list.head = self.successors[list.head];
        }
        Some(list.head)
    }
}
