//! Storage and lookup of send flows, with their entries in the scheduler and the timer heap.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::{Index, IndexMut};

use lanai_protocol::Time;
use rustc_hash::FxHashMap;

use super::flow::{Owner, Route, SendFlow};
use crate::engine::error::WorkQueueError;
use crate::engine::sparse_table::SparseTable;
use crate::ids::FlowId;
use crate::limits::MAX_FLOWS;
use crate::qos::scheduler::SendFlowId;

/// The scheduler and the timer heap drop their entries lazily, so this state is kept when a slot is reused.
struct Slot {
    flow: SendFlow,
    /// Whether the scheduler has an entry for the slot.
    is_scheduled: bool,
    /// The time of the slot's earliest entry in the timer heap.
    queued_deadline: Time,
}

#[derive(Default)]
pub(super) struct FlowTable {
    slots: Vec<Slot>,
    free_ids: Vec<SendFlowId>,
    library_flows: SparseTable<SendFlowId>,
    engine_flows: FxHashMap<Route, SendFlowId>,
    timers: BinaryHeap<Reverse<(Time, SendFlowId)>>,
}

impl FlowTable {
    /// Returns the number of slots, including free ones.
    pub(super) fn slot_count(&self) -> usize {
        self.slots.len()
    }

    /// Returns the identifiers of all slots, including free ones.
    pub(super) fn ids(&self) -> impl Iterator<Item = SendFlowId> + use<> {
        (0..self.slots.len() as u32).map(SendFlowId)
    }

    #[inline]
    pub(super) fn get(&self, id: SendFlowId) -> Option<&SendFlow> {
        self.slots.get(id.index()).map(|slot| &slot.flow)
    }

    /// Returns the slot of the library's `flow`. Returns `None` for an identifier of [`MAX_FLOWS`] or more: such a
    /// flow failed when it was opened, and has no slot.
    #[inline]
    pub(super) fn find_library_flow(&self, flow: FlowId) -> Result<Option<SendFlowId>, WorkQueueError> {
        match self.library_flows.get(flow.index()) {
            Some(&id) => Ok(Some(id)),
            None if flow.index() >= MAX_FLOWS => Ok(None),
            None => Err(WorkQueueError::UnknownFlow(flow)),
        }
    }

    #[inline]
    pub(super) fn find_engine_flow(&self, route: &Route) -> Option<SendFlowId> {
        self.engine_flows.get(route).copied()
    }

    pub(super) fn engine_flows(&self) -> impl Iterator<Item = &SendFlow> {
        self.engine_flows.values().map(|id| &self[*id])
    }

    /// Returns the session for the next inserted flow: the current time, and more than the slot's previous session.
    pub(super) fn next_session(&self, now: Time) -> u64 {
        let previous_session = self.free_ids.last().map_or(0, |id| self[*id].session());
        now.as_nanos().max(previous_session + 1)
    }

    pub(super) fn insert(&mut self, flow: SendFlow) -> SendFlowId {
        let id = self.free_ids.pop().unwrap_or(SendFlowId(self.slots.len() as u32));
        match flow.owner() {
            Some(Owner::Library(library_id)) => self.library_flows.insert(library_id.index(), id),
            _ => _ = self.engine_flows.insert(*flow.route(), id),
        }
        match self.slots.get_mut(id.index()) {
            Some(slot) => slot.flow = flow,
            None => self.slots.push(Slot { flow, is_scheduled: false, queued_deadline: Time::NEVER }),
        }
        id
    }

    /// Frees the slot `id`, which was inserted for `owner`.
    pub(super) fn remove(&mut self, id: SendFlowId, owner: Owner) {
        match owner {
            Owner::Library(library_id) => self.library_flows.remove_if(library_id.index(), |_| true),
            Owner::Engine => self.engine_flows.remove(self.slots[id.index()].flow.route()),
        };
        self.free_ids.push(id);
    }

    /// Marks the flow `id` as scheduled if it can send and is not scheduled yet, and returns whether it did.
    #[inline]
    pub(super) fn mark_scheduled(&mut self, id: SendFlowId) -> bool {
        let slot = &mut self.slots[id.index()];
        let needs_scheduling = !slot.is_scheduled && slot.flow.can_send();
        slot.is_scheduled |= needs_scheduling;
        needs_scheduling
    }

    /// Updates a flow that the scheduler has just returned: it stays scheduled if it can send. Returns whether it can.
    #[inline]
    pub(super) fn refresh_scheduled(&mut self, id: SendFlowId) -> bool {
        let slot = &mut self.slots[id.index()];
        slot.is_scheduled = slot.flow.can_send();
        slot.is_scheduled
    }

    /// Ensures that the heap has an entry for the flow `id` at or before its deadline. Deadlines usually move later,
    /// in which case the existing entry is kept and corrected when it expires.
    #[inline]
    pub(super) fn update_timer(&mut self, id: SendFlowId) {
        let slot = &mut self.slots[id.index()];
        if slot.flow.deadline() < slot.queued_deadline {
            slot.queued_deadline = slot.flow.deadline();
            self.timers.push(Reverse((slot.queued_deadline, id)));
        }
    }

    #[inline]
    pub(super) fn next_timeout(&self) -> Time {
        self.timers.peek().map_or(Time::NEVER, |Reverse((time, _))| *time)
    }

    /// Returns a flow whose deadline has passed. The caller must then call [`update_timer`](Self::update_timer).
    pub(super) fn pop_expired(&mut self, now: Time) -> Option<SendFlowId> {
        while self.next_timeout() <= now {
            let Reverse((time, id)) = self.timers.pop()?;
            let slot = &mut self.slots[id.index()];
            if slot.queued_deadline == time {
                slot.queued_deadline = Time::NEVER;
                if slot.flow.deadline() <= now {
                    return Some(id);
                }
                self.update_timer(id);
            }
        }
        None
    }
}

impl Index<SendFlowId> for FlowTable {
    type Output = SendFlow;

    #[inline]
    fn index(&self, id: SendFlowId) -> &SendFlow {
        &self.slots[id.index()].flow
    }
}

impl IndexMut<SendFlowId> for FlowTable {
    #[inline]
    fn index_mut(&mut self, id: SendFlowId) -> &mut SendFlow {
        &mut self.slots[id.index()].flow
    }
}
