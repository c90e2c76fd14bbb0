//! A table whose indexes the library chooses.

/// A vector of optional entries that grows on insertion. The caller must bound the index.
pub(super) struct SparseTable<T>(Vec<Option<T>>);

impl<T> Default for SparseTable<T> {
    fn default() -> SparseTable<T> {
        SparseTable(Vec::new())
    }
}

impl<T> SparseTable<T> {
    #[inline]
    pub(super) fn get(&self, index: usize) -> Option<&T> {
        self.0.get(index)?.as_ref()
    }

    #[inline]
    pub(super) fn get_mut(&mut self, index: usize) -> Option<&mut T> {
        self.0.get_mut(index)?.as_mut()
    }

    /// Sets the entry at `index`, and drops any previous one.
    #[inline]
    pub(super) fn insert(&mut self, index: usize, value: T) {
        if index >= self.0.len() {
            self.0.resize_with(index + 1, || None);
        }
        self.0[index] = Some(value);
    }

    /// Removes the entry at `index` if it satisfies `predicate`.
    #[inline]
    pub(super) fn remove_if(&mut self, index: usize, predicate: impl FnOnce(&T) -> bool) -> Option<T> {
        self.0.get_mut(index)?.take_if(|value| predicate(value))
    }
}
