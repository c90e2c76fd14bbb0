//! Handle tables. A handle has a process-wide serial number in its high bits and a table index in its low bits, so a
//! lookup needs no hashing, and a stale handle or one of another type is detected.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use slab::Slab;

use crate::abi::{Handle, ReturnCode};
use crate::call::{Result, log_failure, require};

/// The number of low bits of a handle that hold its table index.
const INDEX_BITS: u32 = 24;

static NEXT_SERIAL: AtomicUsize = AtomicUsize::new(1);

#[inline(always)]
fn to_index(handle: Handle) -> usize {
    handle.0 & ((1 << INDEX_BITS) - 1)
}

struct TableEntry<T> {
    handle: Handle,
    /// `None` while the object is being created.
    object: Option<Arc<T>>,
}

/// The open objects of one type. No object is created or dropped under the lock, since both may wait for the NIC.
pub(crate) struct HandleTable<T>(RwLock<Slab<TableEntry<T>>>);

impl<T> HandleTable<T> {
    pub(crate) const fn new() -> HandleTable<T> {
        HandleTable(RwLock::new(Slab::new()))
    }

    /// Locks the table for reading, which is cheaper than [`get`](Self::get). The caller must not block or lock the
    /// table again while it holds the guard.
    #[inline(always)]
    pub(crate) fn read(&self) -> TableGuard<'_, T> {
        TableGuard(self.0.read().unwrap_or_else(PoisonError::into_inner))
    }

    fn write(&self) -> RwLockWriteGuard<'_, Slab<TableEntry<T>>> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// Passes a new handle to `create_object`, and stores the result under it.
    pub(crate) fn insert_with(&self, create_object: impl FnOnce(Handle) -> Result<T>) -> Result<Handle> {
        let handle = self.reserve_handle()?;
        let object = create_object(handle).inspect_err(|_| drop(self.write().remove(to_index(handle))))?;
        self.write()[to_index(handle)].object = Some(Arc::new(object));
        Ok(handle)
    }

    fn reserve_handle(&self) -> Result<Handle> {
        let mut entries = self.write();
        let index = entries.vacant_key();
        if index >> INDEX_BITS != 0 {
            let reason = format_args!("the handle table is full: {index} handles of this type are open");
            return Err(log_failure(ReturnCode::Resource, reason));
        }
        let handle = Handle(NEXT_SERIAL.fetch_add(1, Ordering::Relaxed) << INDEX_BITS | index);
        entries.insert(TableEntry { handle, object: None });
        Ok(handle)
    }

    pub(crate) fn get(&self, handle: Handle) -> Result<Arc<T>> {
        self.read().find(handle).cloned()
    }

    /// Calls `function` with the object, under the restrictions of [`read`](Self::read).
    #[inline]
    pub(crate) fn with<R>(&self, handle: Handle, function: impl FnOnce(&T) -> Result<R>) -> Result<R> {
        function(self.read().find(handle)?)
    }

    /// Returns the first value that `select` returns for any object, under the restrictions of [`read`](Self::read).
    pub(crate) fn find_map<R>(&self, mut select: impl FnMut(&T) -> Option<R>) -> Option<R> {
        self.read().0.iter().find_map(|(_, entry)| select(entry.object.as_deref()?))
    }

    pub(crate) fn remove(&self, handle: Handle) -> Result<Arc<T>> {
        let mut entries = self.write();
        let entry = entries.get_mut(to_index(handle)).filter(|entry| entry.handle == handle);
        let object = require(entry.and_then(|entry| entry.object.take()))?;
        entries.remove(to_index(handle));
        Ok(object)
    }

    pub(crate) fn remove_matching(&self, predicate: impl Fn(&T) -> bool) -> Vec<Arc<T>> {
        let mut removed = Vec::new();
        self.write().retain(|_, entry| {
            let object = entry.object.take_if(|object| predicate(object));
            let is_kept = object.is_none();
            removed.extend(object);
            is_kept
        });
        removed
    }
}

/// A read lock on a [`HandleTable`], which keeps its objects open.
pub(crate) struct TableGuard<'a, T>(RwLockReadGuard<'a, Slab<TableEntry<T>>>);

impl<T> TableGuard<'_, T> {
    #[inline(always)]
    pub(crate) fn find(&self, handle: Handle) -> Result<&Arc<T>> {
        let entry = self.0.get(to_index(handle)).filter(|entry| entry.handle == handle);
        require(entry.and_then(|entry| entry.object.as_ref()))
    }
}

/// Counts the objects that depend on its owner. Each holds a clone.
#[derive(Clone, Default)]
pub(crate) struct DependentCount(Arc<()>);

impl DependentCount {
    pub(crate) fn require_none(&self) -> Result {
        if Arc::strong_count(&self.0) == 1 { Ok(()) } else { Err(ReturnCode::Resource) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stale_or_foreign_handle_is_rejected_when_index_matches() {
        let (table, other_table) = (HandleTable::new(), HandleTable::new());
        let stale = table.insert_with(|_| Ok(1)).unwrap();
        table.remove(stale).unwrap();
        assert_eq!(table.insert_with(|_| Err(ReturnCode::InvalidMtu)).err(), Some(ReturnCode::InvalidMtu));
        let (current, foreign) =
            (table.insert_with(|_| Ok(2)).unwrap(), other_table.insert_with(|_| Ok(3)).unwrap());
        for handle in [stale, foreign, Handle::NULL] {
            assert_eq!(to_index(handle), to_index(current));
            assert!(table.get(handle).is_err() && table.remove(handle).is_err());
        }
        assert_eq!(table.remove_matching(|value| *value == 2), [Arc::new(2)]);
        assert!(table.get(current).is_err());
    }
}
