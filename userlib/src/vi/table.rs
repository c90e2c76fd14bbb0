//! The VIs and completion queues of an adapter.

use lanai_transport::{Endpoint, ViIndex};
use slab::Slab;

use super::attributes::{MAX_VIS, ViAttributes};
use super::connection::Connection;
use super::context::{SharedViState, ViContext};
use super::notifications::{CompletionEntry, CompletionQueueIndex, NotificationQueue, Queue};
use super::state::ViState;
use crate::context::TxContext;
use crate::error::{Error, Resource, Result};
use crate::fault::Fault;
use crate::memory::attributes::MemoryHandle;

pub(crate) struct ViTable {
    vis: Slab<ViState>,
    shared: SharedViState,
}

impl ViTable {
    /// Creates an empty table. The high bits of `id_seed` select the first endpoint generation.
    pub(crate) fn new(id_seed: u32) -> ViTable {
        ViTable { vis: Slab::new(), shared: SharedViState::new((id_seed >> 17) as u16) }
    }

    /// Adds an idle VI, whose send and receive queues notify `completion_queues`.
    pub(super) fn insert(
        &mut self,
        attributes: ViAttributes,
        completion_queues: [Option<CompletionQueueIndex>; 2],
    ) -> Result<ViIndex> {
        if self.vis.len() >= MAX_VIS {
            return Err(Error::TooMany(Resource::ViTable));
        }
        let index = ViIndex(self.vis.vacant_key() as u16);
        self.vis.insert(ViState::new(index, attributes, completion_queues));
        Ok(index)
    }

    /// Removes a disconnected VI and its notifications.
    pub(super) fn remove(&mut self, index: ViIndex) -> ViState {
        let mut vi = self.vis.remove(index.index());
        let (older, newer) = vi.work_queue(Queue::Receive).as_slices();
        for receive in older.iter().chain(newer) {
            self.shared.receive_segment_count -= receive.data.extent_count();
        }
        for queue in [Queue::Send, Queue::Receive] {
            if let Some(completion_queue) = vi.work_queue(queue).completion_queue() {
                self.shared.completion_queues[completion_queue.0].remove_vi(index);
            }
        }
        vi
    }

    #[inline(always)]
    pub(super) fn get(&self, index: ViIndex) -> &ViState {
        &self.vis[index.index()]
    }

    pub(super) fn iter_connections(&self) -> impl Iterator<Item = &Connection> {
        self.vis.iter().map(|(_, vi)| vi.connection())
    }

    /// Returns the VI at `index` with the context for its operations.
    #[inline(always)]
    pub(crate) fn borrow<'a>(
        &'a mut self,
        tx: &'a mut TxContext,
        index: ViIndex,
    ) -> (&'a mut ViState, ViContext<'a>) {
        (&mut self.vis[index.index()], ViContext { tx, shared: &mut self.shared })
    }

    /// Returns the VI whose current or last connection is `endpoint`, with the context for its operations.
    #[inline]
    pub(crate) fn find<'a>(
        &'a mut self,
        tx: &'a mut TxContext,
        endpoint: Endpoint,
    ) -> Option<(&'a mut ViState, ViContext<'a>)> {
        let vi = self.vis.get_mut(endpoint.vi_index()?.index())?;
        (vi.connection().endpoint() == endpoint).then_some((vi, ViContext { tx, shared: &mut self.shared }))
    }

    /// Calls `visit` for each VI.
    pub(crate) fn for_each(
        &mut self,
        tx: &mut TxContext,
        mut visit: impl FnMut(&mut ViState, &mut ViContext<'_>),
    ) {
        let mut cx = ViContext { tx, shared: &mut self.shared };
        for (_, vi) in &mut self.vis {
            visit(vi, &mut cx);
        }
    }

    pub(super) fn insert_completion_queue(&mut self) -> CompletionQueueIndex {
        CompletionQueueIndex(self.shared.completion_queues.insert(NotificationQueue::default()))
    }

    pub(super) fn remove_completion_queue(&mut self, index: CompletionQueueIndex) {
        self.shared.completion_queues.remove(index.0);
    }

    /// Removes the oldest entry of the completion queue at `index`.
    #[inline]
    pub(super) fn take_completion_entry(&mut self, index: CompletionQueueIndex) -> Option<CompletionEntry> {
        let (vi_index, queue) = self.shared.completion_queues[index.0].pop()?;
        let vi = &mut self.vis[vi_index.index()];
        vi.work_queue(queue).release_notification();
        Some(CompletionEntry { vi_context: vi.connection().attributes().context, queue })
    }

    /// Removes the oldest report of a broken connection, and returns the VI's context and the fault.
    pub(super) fn take_broken_report(&mut self) -> Option<(u64, Fault)> {
        self.shared.pop_broken_report()
    }

    /// Breaks the VIs that have a pending descriptor in `region`, which is being deregistered.
    pub(crate) fn handle_deregistration(&mut self, tx: &mut TxContext, region: MemoryHandle) {
        let mut cx = ViContext { tx, shared: &mut self.shared };
        for index in cx.shared.region_index.take_users(region) {
            if let Some(vi) = self.vis.get_mut(index.index()) {
                vi.handle_deregistration(&mut cx, region);
            }
        }
    }
}
