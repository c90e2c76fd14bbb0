//! The send ring.

use std::collections::VecDeque;

use lanai_hal::{Barrier, Ring, RingView};
use lanai_protocol::myri10g::{
    SAFE_SEND_BOUNDARY, SendDescriptor, build_descriptors, build_single_descriptor,
};
use zerocopy::transmute;

use crate::buffer::packet::Packet;
use crate::buffer::pool::{Pool, SizeClass};
use crate::{BusAddr, Error, Result, ValidationError};

/// The number of descriptors at the start of a burst that can share a cache line with the one that the NIC polls.
const DEFERRED_COUNT: usize = 4;

type DeferredDescriptors = [SendDescriptor; DEFERRED_COUNT];

/// Returns an upper bound on the descriptors for a packet of `len` bytes, at any address and with any offload.
const fn max_descriptor_count(len: usize) -> usize {
    len / SAFE_SEND_BOUNDARY + 3
}

/// Writes `descriptor` to the slot `index` after `first`, or to `deferred` if it may be in the polled cache line.
/// Deferred descriptors are written last and together, so that the NIC's polling cannot transfer the cache line between
/// the stores.
#[inline(always)]
fn write_descriptor(
    ring: RingView<'_, SendDescriptor>,
    first: u32,
    deferred: &mut DeferredDescriptors,
    index: usize,
    descriptor: SendDescriptor,
) {
    match deferred.get_mut(index) {
        Some(deferred) => *deferred = descriptor,
        None => ring.slot(first.wrapping_add(index as u32)).write(0, &descriptor),
    }
}

/// Writes the descriptors for `packet` from `index`, with any length and offload, and returns their number.
#[inline(never)]
fn write_request(
    ring: RingView<'_, SendDescriptor>,
    first: u32,
    deferred: &mut DeferredDescriptors,
    index: usize,
    address: BusAddr,
    packet: &Packet,
) -> usize {
    let mut descriptor_count = 0;
    build_descriptors(address, packet.len(), packet.offload(), &mut |descriptor| {
        write_descriptor(ring, first, deferred, index + descriptor_count, descriptor);
        descriptor_count += 1;
    })
    .expect("packets start at even addresses");
    descriptor_count
}

struct MultiSlotRequest {
    /// The value of `published_count` before this request.
    sequence: u32,
    /// The number of slots after the first.
    extra_slot_count: u32,
}

pub(super) struct SendRing {
    ring: Ring<SendDescriptor>,
    barrier: Barrier,
    /// The counter of the next slot to write.
    head: u32,
    /// The counter of the oldest slot that the NIC may not have read.
    tail: u32,
    /// The number of requests published since the reset.
    published_count: u32,
    /// The NIC's send count when it was last read.
    completed_count: u32,
    /// The incomplete requests that `write_request` wrote, oldest first. All others occupy one slot.
    multi_slot_requests: VecDeque<MultiSlotRequest>,
}

impl SendRing {
    /// The smallest usable ring: the slots for the longest packet, plus the one that stays empty.
    pub(super) const MIN_SLOTS: usize = max_descriptor_count(SizeClass::Tso.capacity()) + 1;

    pub(super) fn new(ring: Ring<SendDescriptor>, barrier: Barrier) -> SendRing {
        SendRing {
            ring,
            barrier,
            head: 0,
            tail: 0,
            published_count: 0,
            completed_count: 0,
            multi_slot_requests: VecDeque::new(),
        }
    }

    /// Publishes as many of `packets` as fit, and returns their number. The NIC reads descriptors in order, so writing
    /// the first one's flags last publishes the whole burst.
    pub(super) fn publish(&mut self, packets: &[Packet], pool: &Pool) -> usize {
        let (ring, first) = (&self.ring, self.head);
        ring.prefetch(first, packets.len() as u32, true);
        // One slot stays empty, so that the NIC stops before it reaches stale descriptors from before the ring wrapped.
        let free_slots = ring.slot_count() - 1 - first.wrapping_sub(self.tail) as usize;
        let (dma_range, mut deferred) = (pool.dma_range(), [SendDescriptor::default(); DEFERRED_COUNT]);
        let (view, mut used_slots, mut packet_count) = (ring.view(), 0, 0);
        for packet in packets {
            let address = dma_range.bus_address_of(packet.buffer());
            let single = build_single_descriptor(address, packet.len())
                .filter(|_| packet.has_no_offload() & (used_slots < free_slots));
            if let Some(descriptor) = single {
                write_descriptor(view, first, &mut deferred, used_slots, descriptor);
                used_slots += 1;
            } else if used_slots + max_descriptor_count(packet.len()) <= free_slots {
                let descriptor_count = write_request(view, first, &mut deferred, used_slots, address, packet);
                self.multi_slot_requests.push_back(MultiSlotRequest {
                    sequence: self.published_count.wrapping_add(packet_count),
                    extra_slot_count: descriptor_count as u32 - 1,
                });
                used_slots += descriptor_count;
            } else {
                break;
            }
            packet_count += 1;
        }
        if let [first_descriptor, others @ ..] = &deferred[..used_slots.min(DEFERRED_COUNT)] {
            for (descriptor, index) in others.iter().zip(1..) {
                ring.write(first.wrapping_add(index), descriptor);
            }
            let [.., commit_word]: [u32; 4] = transmute!(*first_descriptor);
            ring.write(first, &SendDescriptor { flags: 0, ..*first_descriptor });
            self.barrier.order_stores();
            ring.slot(first).register(SendDescriptor::COMMIT_WORD_OFFSET).write(commit_word);
            self.barrier.order_stores();
        }
        self.head = first.wrapping_add(used_slots as u32);
        self.published_count = self.published_count.wrapping_add(packet_count);
        packet_count as usize
    }

    /// Frees the slots of the requests up to the NIC's send count `count`, and returns the number of those requests.
    #[inline]
    pub(super) fn complete_requests(&mut self, count: u32) -> Result<usize> {
        let previous_count = self.completed_count;
        let completed = count.wrapping_sub(previous_count);
        let outstanding = self.published_count.wrapping_sub(previous_count) as usize;
        ValidationError::check_range("the number of completed sends", completed as usize, 0..=outstanding)
            .map_err(Error::DeviceProtocol)?;
        self.completed_count = count;
        self.tail = self.tail.wrapping_add(completed);
        let is_completed =
            |request: &mut MultiSlotRequest| request.sequence.wrapping_sub(previous_count) < completed;
        while let Some(request) = self.multi_slot_requests.pop_front_if(is_completed) {
            self.tail = self.tail.wrapping_add(request.extra_slot_count);
        }
        Ok(completed as usize)
    }
}

#[cfg(test)]
mod tests {
    use lanai_protocol::ethernet::Offload;

    use super::*;

    #[test]
    fn longest_packet_fits_minimum_ring_at_any_address() {
        assert_eq!(SendRing::MIN_SLOTS.next_power_of_two(), 64);
        let offload = Offload::Segment { start: 34, payload_offset: 54, is_v6: false, mss: 536 };
        for address in (0..SAFE_SEND_BOUNDARY as u64).step_by(2).map(BusAddr) {
            let mut descriptor_count = 0;
            build_descriptors(address, SizeClass::Tso.capacity(), offload, &mut |_| descriptor_count += 1)
                .unwrap();
            assert!(descriptor_count < SendRing::MIN_SLOTS, "{descriptor_count} descriptors at {address}");
        }
    }
}
