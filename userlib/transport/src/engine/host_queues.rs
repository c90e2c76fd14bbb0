//! The engine's side of the host interface: the ring memory, the event ring, the interrupt and DMA errors.

use lanai_protocol::BusAddr;

use super::error::WorkQueueError;
use crate::memory::{AddressSpace, CACHE_LINE_BYTES, Payload, SharedSlice};
use crate::queue::entry::Entry;
use crate::queue::overflow::OverflowProducer;
use crate::queue::ring;
use crate::queue::work::ArmInterrupt;

/// Size of the event overflow queue up to which received frames are accepted while the event ring is full.
const MAX_RECEIVE_OVERFLOW_BYTES: usize = 4 << 20;
/// Size of the event overflow queue at which the engine stops processing work requests.
const MAX_OVERFLOW_BYTES: usize = 2 * MAX_RECEIVE_OVERFLOW_BYTES;

/// Methods that access the event ring take the result of [`map_rings`](Self::map_rings).
#[derive(Default)]
pub(super) struct HostQueues {
    rings_address: BusAddr,
    events: OverflowProducer<ring::EventRing>,
    /// The library's event ring position, if it has requested an interrupt.
    armed_position: Option<u32>,
    /// The producer position of the event ring at the last interrupt.
    last_interrupt_position: u32,
    /// Whether a packet was deferred because the event ring was full.
    has_deferred_packets: bool,
    error: Option<WorkQueueError>,
}

impl HostQueues {
    pub(super) fn new(rings_address: BusAddr) -> HostQueues {
        let is_aligned = rings_address.0.is_multiple_of(CACHE_LINE_BYTES as u64);
        HostQueues {
            rings_address,
            error: (!is_aligned).then_some(WorkQueueError::MisalignedRings(rings_address)),
            ..HostQueues::default()
        }
    }

    #[inline]
    pub(super) fn error(&self) -> Option<WorkQueueError> {
        self.error
    }

    #[inline]
    pub(super) fn has_failed(&self) -> bool {
        self.error.is_some()
    }

    /// Stops the engine with `error`.
    #[cold]
    pub(super) fn fail(&mut self, error: WorkQueueError) {
        self.error = Some(error);
    }

    /// Lets a test continue after an invalid work request, and returns whether there was one.
    #[cfg(test)]
    pub(super) fn clear_error(&mut self) -> bool {
        self.error.take().is_some()
    }

    /// Returns the memory of both rings, or `None` if the engine has failed.
    #[inline(always)]
    pub(super) fn map_rings<M: AddressSpace>(&mut self, memory: M) -> Option<M::Slice> {
        if self.has_failed() {
            return None;
        }
        let (address, len) = (self.rings_address, ring::SHARED_BYTES);
        self.check_mapping(memory.writable_slice(address, len), address, len)
    }

    /// Returns `slice`, the result of mapping `len` bytes at `address`. Stops the engine if they are not mapped.
    #[inline(always)]
    pub(super) fn check_mapping<S>(&mut self, slice: Option<S>, address: BusAddr, len: usize) -> Option<S> {
        if slice.is_none() {
            self.fail(WorkQueueError::Unmapped { address, len });
        }
        slice
    }

    /// Returns whether work requests must stay in the ring, because of an error or of unread events.
    #[inline]
    pub(super) fn is_stalled(&self) -> bool {
        self.events.overflow_bytes() >= MAX_OVERFLOW_BYTES || self.has_failed()
    }

    #[inline(always)]
    pub(super) fn post_event(&mut self, rings: impl SharedSlice, event: impl Entry) {
        self.events.post(rings, event, Payload::EMPTY);
    }

    #[inline(always)]
    pub(super) fn post_events(&mut self, rings: impl SharedSlice, events: impl IntoIterator<Item: Entry>) {
        for event in events {
            self.post_event(rings, event);
        }
    }

    #[inline(always)]
    pub(super) fn post_event_with_payload<S: SharedSlice>(
        &mut self,
        rings: S,
        event: impl Entry,
        payload: Payload<'_, S>,
    ) {
        self.events.post(rings, event, payload);
    }

    /// Returns whether a packet that produces an event with `payload_len` bytes can be accepted. If not, the caller
    /// must defer the packet until [`flush_events`](Self::flush_events) returns `true`.
    #[inline]
    pub(super) fn admit_event(
        &mut self,
        rings: impl SharedSlice,
        payload_len: usize,
        may_overflow: bool,
    ) -> bool {
        if self.events.has_ring_capacity(rings, payload_len)
            || (may_overflow && self.events.overflow_bytes() < MAX_RECEIVE_OVERFLOW_BYTES)
        {
            return true;
        }
        self.has_deferred_packets = true;
        false
    }

    /// Moves overflowed events to the ring. Returns whether deferred flows should resume, which they do when a quarter
    /// of the ring is free.
    #[inline]
    pub(super) fn flush_events(&mut self, rings: impl SharedSlice) -> bool {
        self.events.flush(rings);
        let can_resume =
            self.has_deferred_packets && self.events.has_ring_capacity(rings, ring::EVENTS.capacity() / 4);
        if can_resume {
            self.has_deferred_packets = false;
        }
        can_resume
    }

    #[inline]
    pub(super) fn arm_interrupt(&mut self, request: ArmInterrupt) {
        self.armed_position = Some(request.position);
    }

    /// Arms the interrupt while the engine is stalled, since an `ArmInterrupt` request may be among the unread work.
    #[cold]
    pub(super) fn arm_interrupt_for_stall(&mut self) {
        self.armed_position.get_or_insert(self.last_interrupt_position);
    }

    /// Returns whether the interrupt is armed and the event ring has new entries, and disarms it if so.
    #[inline]
    pub(super) fn take_interrupt(&mut self) -> bool {
        let position = self.events.position();
        let is_due = self.armed_position.take_if(|armed_position| *armed_position != position).is_some();
        if is_due {
            self.last_interrupt_position = position;
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::FlowId;
    use crate::queue::event;
    use crate::test_memory::allocate_memory;

    const EVENT: event::Sent = event::Sent { flow: FlowId(0), count: 1 };

    #[test]
    fn interrupt_fires_once_after_event_when_armed() {
        let (memory, mut host) = (allocate_memory(ring::SHARED_BYTES), HostQueues::new(BusAddr(0)));
        host.arm_interrupt(ArmInterrupt { position: 0 });
        assert!(!host.take_interrupt());
        host.post_event(&memory[..], EVENT);
        assert!(host.take_interrupt());
        host.post_event(&memory[..], EVENT);
        assert!(!host.take_interrupt());
    }

    #[test]
    fn map_rings_fails_when_rings_are_misaligned_or_unmapped() {
        let memory = allocate_memory(ring::SHARED_BYTES);
        for (address, expected) in [
            (BusAddr(8), WorkQueueError::MisalignedRings(BusAddr(8))),
            (BusAddr(64), WorkQueueError::Unmapped { address: BusAddr(64), len: ring::SHARED_BYTES }),
        ] {
            let mut host = HostQueues::new(address);
            assert!(host.map_rings(&memory[..]).is_none());
            assert_eq!(host.error(), Some(expected));
        }
    }
}
