//! The simulation clock and the pending events.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::ids::{BufferId, PacketId};
use super::time::Picoseconds;
use crate::wiring::LinkId;

/// The width of an event's identifier in its packed form. The upper four bits of the word hold the variant.
const ID_BITS: u32 = 28;

/// An internal event. Simultaneous events run in the order of the variants, and then of their identifiers, so that
/// an output port has received STOP and all requests before it arbitrates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Event {
    /// The level of a slack buffer reaches its STOP or GO watermark.
    Watermark(BufferId),
    /// A slack buffer's STOP symbol reaches the sender.
    Stop(BufferId),
    /// A slack buffer's GO symbol reaches the sender.
    Go(BufferId),
    /// An input buffer's credit reaches the sender.
    Credit { buffer: BufferId, byte_count: u32 },
    /// The first packet of an input buffer can be routed.
    RouteHead(BufferId),
    /// A packet is completely in `buffer`, and can request a store-and-forward link.
    Buffered { packet: PacketId, buffer: BufferId },
    /// A packet in a switch's packet memory can request its output port.
    Stored(PacketId),
    /// A packet's tail has crossed a link without flow control.
    Received(PacketId),
    /// An output port can start its next packet.
    Arbitrate(LinkId),
    /// A packet's tail has reached its destination, or the point at which it is dropped.
    Complete(PacketId),
    /// The periodic deadlock check is due.
    DeadlockCheck,
}

impl Event {
    /// Packs the event into an integer that sorts in execution order.
    #[inline]
    fn pack(self) -> u64 {
        let (variant, id, argument): (u32, u32, u32) = match self {
            Event::Watermark(buffer) => (0, buffer.0, 0),
            Event::Stop(buffer) => (1, buffer.0, 0),
            Event::Go(buffer) => (2, buffer.0, 0),
            Event::Credit { buffer, byte_count } => (3, buffer.0, byte_count),
            Event::RouteHead(buffer) => (4, buffer.0, 0),
            Event::Buffered { packet, buffer } => (5, packet.0, buffer.0),
            Event::Stored(packet) => (6, packet.0, 0),
            Event::Received(packet) => (7, packet.0, 0),
            Event::Arbitrate(link) => (8, link.0, 0),
            Event::Complete(packet) => (9, packet.0, 0),
            Event::DeadlockCheck => (10, 0, 0),
        };
        u64::from(variant << ID_BITS | id) << 32 | u64::from(argument)
    }

    #[inline]
    fn unpack(packed: u64) -> Event {
        let (word, argument) = ((packed >> 32) as u32, packed as u32);
        let id = word & ((1 << ID_BITS) - 1);
        match word >> ID_BITS {
            0 => Event::Watermark(BufferId(id)),
            1 => Event::Stop(BufferId(id)),
            2 => Event::Go(BufferId(id)),
            3 => Event::Credit { buffer: BufferId(id), byte_count: argument },
            4 => Event::RouteHead(BufferId(id)),
            5 => Event::Buffered { packet: PacketId(id), buffer: BufferId(argument) },
            6 => Event::Stored(PacketId(id)),
            7 => Event::Received(PacketId(id)),
            8 => Event::Arbitrate(LinkId(id)),
            9 => Event::Complete(PacketId(id)),
            _ => Event::DeadlockCheck,
        }
    }
}

/// A min-heap of events, each packed with its time into one integer so that a comparison has no branches.
///
/// Events cannot be cancelled. A component that reschedules one records the new time and ignores the stale event.
#[derive(Default)]
pub(super) struct EventQueue {
    now: Picoseconds,
    heap: BinaryHeap<Reverse<u128>>,
}

impl EventQueue {
    #[inline]
    pub(super) fn now(&self) -> Picoseconds {
        self.now
    }

    /// Moves the clock forward to `time`. The caller must have popped all events up to `time`.
    #[inline]
    pub(super) fn advance_to(&mut self, time: Picoseconds) {
        self.now = self.now.max(time);
    }

    #[inline]
    pub(super) fn schedule(&mut self, time: Picoseconds, event: Event) {
        self.heap.push(Reverse((time as u128) << 64 | u128::from(event.pack())));
    }

    #[inline]
    pub(super) fn next_time(&self) -> Option<Picoseconds> {
        self.heap.peek().map(|packed| (packed.0 >> 64) as Picoseconds)
    }

    /// Removes the next event if it is due by `deadline`, and sets the clock to its time.
    #[inline]
    pub(super) fn pop_due(&mut self, deadline: Picoseconds) -> Option<Event> {
        self.now = self.next_time().filter(|&time| time <= deadline)?;
        self.heap.pop().map(|packed| Event::unpack(packed.0 as u64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn simultaneous_events_pop_in_variant_order_with_their_fields() {
        let (packet, buffer) = (PacketId((1 << ID_BITS) - 1), BufferId(7));
        let expected = [
            Event::Watermark(buffer),
            Event::Stop(buffer),
            Event::Go(buffer),
            Event::Credit { buffer, byte_count: u32::MAX },
            Event::RouteHead(buffer),
            Event::Buffered { packet, buffer },
            Event::Stored(packet),
            Event::Received(packet),
            Event::Arbitrate(LinkId(3)),
            Event::Complete(packet),
            Event::DeadlockCheck,
        ];
        let mut queue = EventQueue::default();
        queue.schedule(6, Event::Watermark(buffer));
        for &event in expected.iter().rev() {
            queue.schedule(5, event);
        }
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| queue.pop_due(5))), expected);
        assert_eq!((queue.now(), queue.next_time()), (5, Some(6)));
    }
}
