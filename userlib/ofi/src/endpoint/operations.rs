//! The table of an endpoint's outstanding operations.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use slab::Slab;

use crate::buffers::ScatterList;
use crate::ffi::Context;
use crate::limits::MAX_IDLE_CAPACITY;
use crate::sys::FI_RECV;

/// The context of an operation on the port: a serial number in the high 32 bits, so that IDs are not reused soon,
/// and the table index in the low 32 bits.
pub(super) type OperationId = u64;

#[derive(Default)]
pub(super) struct PendingOperation {
    pub(super) context: Context,
    /// The flags of the completion entry, such as `FI_TAGGED | FI_RECV`.
    pub(super) flags: u64,
    /// Whether a success generates an entry. A failure always does.
    pub(super) reports_success: bool,
    /// Whether the operation counts against `tx_attr->size`.
    pub(super) is_limited: bool,
    /// Whether the posted buffer refers to the application's memory, instead of being a bounce buffer.
    pub(super) is_in_place: bool,
    pub(super) scatter_list: Option<Box<ScatterList>>,
}

#[derive(Default)]
pub(super) struct OperationTable {
    pending: Slab<(OperationId, PendingOperation)>,
    last_serial: u32,
    limited_count: usize,
    cancel_index: Option<CancelIndex>,
}

/// The receives of each context, possibly including completed ones. It is built on the first cancellation, so
/// programs that never cancel do not maintain it.
struct CancelIndex {
    receives: FxHashMap<Context, VecDeque<OperationId>>,
    /// The number of receives after which the index is dropped. They amortize the cost of rebuilding it.
    remaining_insertions: usize,
}

#[inline(always)]
fn to_index(id: OperationId) -> usize {
    id as u32 as usize
}

impl OperationTable {
    #[inline(always)]
    pub(super) fn insert(&mut self, operation: PendingOperation) -> OperationId {
        self.last_serial = self.last_serial.wrapping_add(1);
        let id = u64::from(self.last_serial) << 32 | self.pending.vacant_key() as u64;
        self.limited_count += usize::from(operation.is_limited);
        if self.cancel_index.is_some() && operation.flags & FI_RECV != 0 {
            self.index_receive(operation.context, id);
        }
        self.pending.insert((id, operation));
        id
    }

    #[cold]
    fn index_receive(&mut self, context: Context, id: OperationId) {
        self.cancel_index.take_if(|index| index.remaining_insertions == 0);
        if let Some(index) = &mut self.cancel_index {
            index.remaining_insertions -= 1;
            index.receives.entry(context).or_default().push_back(id);
        }
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, id: OperationId) -> PendingOperation {
        let (_, operation) = self.pending.remove(to_index(id));
        self.limited_count -= usize::from(operation.is_limited);
        operation
    }

    pub(super) fn take_scatter_list(&mut self, id: OperationId) -> Option<Box<ScatterList>> {
        let (_, operation) = self.pending.get_mut(to_index(id)).filter(|(stored_id, _)| *stored_id == id)?;
        operation.scatter_list.take()
    }

    #[inline(always)]
    pub(super) fn limited_count(&self) -> usize {
        self.limited_count
    }

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.pending.len()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &PendingOperation> {
        self.pending.iter().map(|(_, (_, operation))| operation)
    }

    /// Frees the memory of a large burst after all of its operations have completed.
    #[inline]
    pub(super) fn shrink_if_idle(&mut self) {
        if self.pending.capacity() > MAX_IDLE_CAPACITY && self.pending.is_empty() {
            self.pending = Slab::new();
            self.cancel_index = None;
        }
    }

    /// Returns the next receive with `context` to try to cancel. It is not returned again while the index exists.
    pub(super) fn next_cancel_candidate(&mut self, context: Context) -> Option<OperationId> {
        let index = self.cancel_index.get_or_insert_with(|| {
            let mut receives = FxHashMap::<_, VecDeque<_>>::default();
            for (_, (id, operation)) in &self.pending {
                if operation.flags & FI_RECV != 0 {
                    receives.entry(operation.context).or_default().push_back(*id);
                }
            }
            CancelIndex { receives, remaining_insertions: self.pending.capacity() }
        });
        index.receives.get_mut(&context)?.pop_front()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::FI_SEND;

    fn insert_operation(table: &mut OperationTable, flags: u64, context: Context) -> OperationId {
        table.insert(PendingOperation { context, flags, ..PendingOperation::default() })
    }

    #[test]
    fn cancel_candidates_are_receives_in_order_and_appear_once() {
        let mut table = OperationTable::default();
        let ids = [FI_SEND, FI_RECV, FI_RECV, FI_RECV].map(|flags| insert_operation(&mut table, flags, 7));
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| table.next_cancel_candidate(7))), ids[1..]);
    }

    #[test]
    fn cancel_finds_receives_posted_after_index_is_built_or_dropped() {
        let mut table = OperationTable::default();
        let mut build_count = 0;
        for context in 0..1000 {
            insert_operation(&mut table, FI_RECV, usize::MAX);
            let id = insert_operation(&mut table, FI_RECV, context);
            build_count += usize::from(table.cancel_index.is_none());
            assert_eq!(table.next_cancel_candidate(context), Some(id));
            table.remove(id);
        }
        assert!((2..20).contains(&build_count), "the index was built {build_count} times");
    }

    #[test]
    fn table_is_freed_only_after_large_burst_completes() {
        let mut table = OperationTable::default();
        let ids: Vec<_> = (0..=MAX_IDLE_CAPACITY).map(|_| insert_operation(&mut table, FI_SEND, 0)).collect();
        for id in ids {
            assert!(table.pending.capacity() > MAX_IDLE_CAPACITY);
            table.remove(id);
            table.shrink_if_idle();
        }
        assert_eq!(table.pending.capacity(), 0);
    }
}
