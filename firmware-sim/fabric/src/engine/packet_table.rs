//! The state of in-flight packets, and intrusive queues of them.

use std::ops::{Index, IndexMut};

use lanai_protocol::{Class, Time};

use super::ids::PacketId;
use super::multicast::MulticastId;
use super::packet::DropReason;
use super::time::Picoseconds;
use crate::routing::Turn;
use crate::wiring::{CableEnd, LinkId};

/// The length of the multicast identifier that replaces the source route.
const MULTICAST_HEADER_BYTES: usize = 2;
/// The minimum allocation in a switch's packet memory, which bounds the number of stored packets.
const MIN_MEMORY_BYTES: u32 = 256;

/// The record of one in-flight packet, which each stage reads and updates.
#[derive(Default)]
pub(super) struct PacketState {
    pub(super) multicast: Option<MulticastId>,
    pub(super) size_bytes: u32,
    pub(super) class: Class,
    pub(super) source: usize,
    pub(super) send_time: Time,
    /// The link that the head last entered, or that the stored packet waits for.
    pub(super) link: LinkId,
    /// The time at which the head has crossed `link`.
    pub(super) arrival_time: Picoseconds,
    /// The time between the arrival of the head and of the tail; 0 once the packet is completely buffered.
    pub(super) tail_delay: Picoseconds,
    /// The length on `link`, including framing.
    pub(super) wire_bytes: u32,
    pub(super) is_corrupted: bool,
    pub(super) drop_reason: Option<DropReason>,
    pub(super) reflected_at: Option<CableEnd>,
    route: Vec<Turn>,
    /// The number of turns that switches have removed from `route`.
    route_offset: usize,
    next_in_queue: Option<PacketId>,
}

impl PacketState {
    #[inline]
    pub(super) fn next_turn(&self) -> Option<Turn> {
        self.route.get(self.route_offset).copied()
    }

    #[inline]
    pub(super) fn consume_turn(&mut self) {
        self.route_offset += 1;
    }

    /// Returns the length of the remaining route, or of the multicast identifier.
    #[inline]
    pub(super) fn header_bytes(&self) -> usize {
        if self.multicast.is_some() { MULTICAST_HEADER_BYTES } else { self.route.len() - self.route_offset }
    }

    /// Returns the space that the packet occupies in a switch's packet memory.
    #[inline]
    pub(super) fn memory_bytes(&self) -> u64 {
        self.size_bytes.max(MIN_MEMORY_BYTES).into()
    }
}

/// A slab of [`PacketState`]s. Slots keep their route allocations when they are reused.
#[derive(Default)]
pub(super) struct PacketTable {
    slots: Vec<PacketState>,
    free_ids: Vec<PacketId>,
}

impl PacketTable {
    #[inline]
    pub(super) fn packet_count(&self) -> usize {
        self.slots.len() - self.free_ids.len()
    }

    #[inline]
    pub(super) fn insert(
        &mut self,
        source: usize,
        send_time: Time,
        turns: &[Turn],
        size_bytes: u32,
        class: Class,
    ) -> PacketId {
        let id = self.free_ids.pop().unwrap_or_else(|| {
            self.slots.push(PacketState::default());
            PacketId(self.slots.len() as u32 - 1)
        });
        let slot = &mut self[id];
        let mut route = std::mem::take(&mut slot.route);
        route.clear();
        route.extend_from_slice(turns);
        *slot = PacketState { route, size_bytes, class, source, send_time, ..PacketState::default() };
        id
    }

    /// Frees the slot of `id`, and returns the packet's final state.
    #[inline]
    pub(super) fn remove(&mut self, id: PacketId) -> &PacketState {
        self.free_ids.push(id);
        &self[id]
    }
}

impl Index<PacketId> for PacketTable {
    type Output = PacketState;

    #[inline]
    fn index(&self, id: PacketId) -> &PacketState {
        &self.slots[id.index()]
    }
}

impl IndexMut<PacketId> for PacketTable {
    #[inline]
    fn index_mut(&mut self, id: PacketId) -> &mut PacketState {
        &mut self.slots[id.index()]
    }
}

/// A FIFO that is linked through the [`PacketTable`]. A packet is in at most one queue.
#[derive(Clone, Copy, Default)]
pub(super) struct PacketQueue {
    head: Option<PacketId>,
    /// Valid only if `head` is set.
    tail: PacketId,
}

impl PacketQueue {
    #[inline]
    pub(super) fn head(self) -> Option<PacketId> {
        self.head
    }

    #[inline]
    pub(super) fn push(&mut self, packets: &mut PacketTable, id: PacketId) {
        packets[id].next_in_queue = None;
        match self.head {
            None => self.head = Some(id),
            Some(_) => packets[self.tail].next_in_queue = Some(id),
        }
        self.tail = id;
    }

    #[inline]
    pub(super) fn pop(&mut self, packets: &PacketTable) -> Option<PacketId> {
        let id = self.head?;
        self.head = packets[id].next_in_queue;
        Some(id)
    }

    pub(super) fn iter(mut self, packets: &PacketTable) -> impl Iterator<Item = PacketId> {
        std::iter::from_fn(move || self.pop(packets))
    }
}
