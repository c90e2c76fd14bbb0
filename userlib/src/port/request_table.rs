//! The requests of one port. There is no I/O here.

use std::collections::BTreeSet;

use slab::Slab;

use super::address::{PeerSet, PortAddr};
use super::completion::Completion;
use super::request::{Owner, Request, Stage};
use super::wire::RequestId;
use crate::ids::RequestSlot;

#[derive(Default)]
pub(super) struct RequestTable {
    requests: Slab<Request>,
    /// Number of requests in [`Stage::Finished`].
    finished_count: usize,
    /// All requests, ordered by peer. The first failure builds the index, which is maintained until the table is empty.
    /// Without failures it costs nothing.
    peer_index: Option<BTreeSet<(PortAddr, RequestSlot)>>,
}

impl RequestTable {
    /// Inserts a request whose identifier has the serial number `serial`.
    pub(super) fn insert(&mut self, serial: u32, completion: Completion, owner: Owner) -> &mut Request {
        let entry = self.requests.vacant_entry();
        let request =
            Request::new(RequestId::new(serial, RequestSlot(entry.key() as u32)), completion, owner);
        if let Some(index) = &mut self.peer_index {
            index.insert((request.peer(), request.id.slot()));
        }
        entry.insert(request)
    }

    pub(super) fn remove(&mut self, slot: RequestSlot) -> Request {
        let request = self.requests.remove(slot.0 as usize);
        if let Some(index) = &mut self.peer_index {
            index.remove(&(request.peer(), slot));
            self.peer_index.take_if(|index| index.is_empty());
        }
        request
    }

    pub(super) fn get(&mut self, id: RequestId) -> Option<&mut Request> {
        self.requests.get_mut(id.slot().0 as usize).filter(|request| request.id == id)
    }

    /// Returns the request in `slot`, which is occupied.
    pub(super) fn get_by_slot(&mut self, slot: RequestSlot) -> &mut Request {
        &mut self.requests[slot.0 as usize]
    }

    /// Returns whether request `id` exists and is in [`Stage::Queued`].
    pub(super) fn is_queued(&mut self, id: RequestId) -> bool {
        self.get(id).is_some_and(|request| request.stage == Stage::Queued)
    }

    /// Returns the requests that have not finished.
    pub(super) fn iter_active(&self) -> impl Iterator<Item = &Request> {
        self.requests.iter().map(|(_, request)| request).filter(|request| request.stage != Stage::Finished)
    }

    /// Returns the identifiers of all requests to `peers`, in amortized time proportional to their number.
    pub(super) fn find_by_peer(&mut self, peers: PeerSet) -> Vec<RequestId> {
        if self.requests.is_empty() {
            return Vec::new();
        }
        let index = self.peer_index.get_or_insert_with(|| {
            self.requests.iter().map(|(_, request)| (request.peer(), request.id.slot())).collect()
        });
        let (first_peer, last_peer) = peers.to_range().into_inner();
        let entries = index.range((first_peer, RequestSlot(0))..=(last_peer, RequestSlot(u32::MAX)));
        entries.map(|(_, slot)| self.requests[slot.0 as usize].id).collect()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.requests.len() == self.finished_count
    }

    /// Keeps the result of the prefetch in `slot` for [`take_finished`](Self::take_finished).
    pub(super) fn mark_finished(&mut self, slot: RequestSlot) {
        self.get_by_slot(slot).stage = Stage::Finished;
        self.finished_count += 1;
    }

    /// Removes the prefetch `id` if it has finished, and returns its result.
    pub(super) fn take_finished(&mut self, id: RequestId) -> Option<Completion> {
        self.get(id).filter(|request| request.stage == Stage::Finished)?;
        self.finished_count -= 1;
        Some(self.remove(id.slot()).completion)
    }

    pub(super) fn release_idle_memory(&mut self) {
        if self.requests.is_empty() {
            self.requests = Slab::new();
        }
    }
}
