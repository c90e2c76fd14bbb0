//! The receive ring.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use lanai_protocol::ethernet::IpHeaders;
use lanai_protocol::intel::descriptor::Descriptor;
use lanai_protocol::intel::descriptor::rx::*;

#[cfg(target_arch = "x86_64")]
use super::avx2::{GROUP_LEN, VectorLoops};
use super::queue::{HardwareQueue, write_slot};
use crate::Result;
use crate::buffer::fifo::Fifo;
use crate::buffer::packet::{Checksum, Packet, PacketMetadata};
use crate::buffer::pool::{Buffer, NewBuffer, Pool, SizeClass};
use crate::config::Config;

pub(super) struct Receiver {
    queue: HardwareQueue,
    /// The buffers of the descriptors that the NIC owns or has written back. Its counters are the ring's.
    posted: Fifo<NewBuffer>,
    fill_level: usize,
    size_class: SizeClass,
    max_frame_len: usize,
    errors: ErrorBits,
    #[cfg(target_arch = "x86_64")]
    vector_loops: Option<VectorLoops>,
    /// Whether the previous descriptor did not end its frame.
    is_mid_frame: bool,
    discarded_count: Arc<AtomicU64>,
}

impl Receiver {
    pub(super) fn new(
        queue: HardwareQueue,
        config: &Config,
        errors: ErrorBits,
        discarded_count: Arc<AtomicU64>,
    ) -> Receiver {
        Receiver {
            posted: Fifo::new(queue.ring.slot_count()),
            fill_level: config.receive_buffers.min(queue.ring.slot_count() - 1),
            queue,
            size_class: config.frame_size_class(),
            max_frame_len: config.max_frame_len(),
            errors,
            #[cfg(target_arch = "x86_64")]
            vector_loops: VectorLoops::new(config.frame_size_class(), config.max_frame_len()),
            is_mid_frame: false,
            discarded_count,
        }
    }

    #[inline]
    pub(super) fn has_frames(&self) -> bool {
        self.posted.len() > 0
            && self.queue.is_done(self.posted.front_counter(), Descriptor::FIRST_WORD_OFFSET)
    }

    #[inline]
    pub(super) fn refill(&mut self, pool: &mut Pool) -> Result<()> {
        // A write to the tail register costs as much as many frames, so refills are batched.
        if self.fill_level - self.posted.len() > self.fill_level / 8 {
            self.post_buffers(pool)
        } else {
            Ok(())
        }
    }

    fn post_buffers(&mut self, pool: &mut Pool) -> Result<()> {
        let (dma_range, first) = (pool.dma_range(), self.posted.back_counter());
        while self.posted.len() < self.fill_level {
            let limit = self.posted.vacant_run_len().min(self.fill_level - self.posted.len());
            #[cfg_attr(not(target_arch = "x86_64"), expect(unused_mut))]
            let mut run = pool.find_free_run(self.size_class, limit);
            if run.len() == 0 {
                break;
            }
            #[cfg(target_arch = "x86_64")]
            if let Some(vector_loops) = &self.vector_loops {
                let (groups, slots) = (
                    run.split_off_front(run.len() / GROUP_LEN * GROUP_LEN),
                    self.queue.ring.slots_from(self.posted.back_counter()),
                );
                vector_loops.post_buffers(groups, dma_range, slots, &mut self.posted);
            }
            if run.len() > 0 {
                let slots = self.queue.ring.slots_from(self.posted.back_counter());
                self.posted.push_run(run.into_new_buffers(dma_range).zip(slots).map(
                    |((buffer, address), slot)| {
                        write_slot(slot, address.0, 0);
                        buffer
                    },
                ));
            }
        }
        if self.posted.back_counter() == first {
            Ok(())
        } else {
            self.queue.publish(self.posted.back_counter())
        }
    }

    /// Processes up to `limit` descriptors.
    #[inline]
    pub(super) fn receive(&mut self, packets: &mut Vec<Packet>, limit: usize) {
        let mut remaining_count = limit;
        while remaining_count > 0 && self.has_frames() {
            #[cfg(target_arch = "x86_64")]
            if let Some(vector_loops) = self.vector_loops.as_ref().filter(|_| !self.is_mid_frame) {
                let slots = self.queue.ring.slots_from(self.posted.front_counter());
                let count = vector_loops.receive_frames(
                    &slots[..remaining_count.min(slots.len())],
                    &mut self.posted,
                    packets,
                );
                if count > 0 {
                    remaining_count -= count;
                    continue;
                }
            }
            self.receive_descriptor(packets);
            remaining_count -= 1;
        }
        // After a full burst, more frames have probably arrived.
        if remaining_count == 0 && limit > 1 {
            self.queue.prefetch_burst(self.posted.front_counter());
        }
    }

    /// Processes the next descriptor, which has been written back.
    #[inline(never)]
    fn receive_descriptor(&mut self, packets: &mut Vec<Packet>) {
        let descriptor = self.queue.ring.read(self.posted.front_counter());
        let Some(buffer) = self.posted.pop().map(Buffer::from) else { return };
        let (status, len) = (descriptor.first.get(), usize::from(descriptor.second.get() as u16));
        let is_continuation = std::mem::replace(&mut self.is_mid_frame, status & END_OF_PACKET == 0);
        if is_continuation || self.is_mid_frame || status & self.errors.frame != 0 || len > self.max_frame_len
        {
            // A frame that spans several descriptors is counted once.
            self.discarded_count.fetch_add((!is_continuation).into(), Ordering::Relaxed);
            return;
        }
        let checksum = match status & self.errors.checksum {
            0 if status & (CHECKSUM_CHECKED | UDP_CHECKSUM_CHECKED) == 0 => Checksum::Unknown,
            0 => Checksum::Good,
            // An 82599 reports an error for a UDP datagram that has no checksum.
            _ if is_udp_without_checksum(&buffer.bytes()[..len]) => Checksum::Unknown,
            _ => Checksum::Bad,
        };
        let low_half = descriptor.address.get();
        let (has_hash, hash) = (low_half as u32 & RSS_TYPE_MASK != 0, (low_half >> 32) as u32);
        packets.push(Packet::new(buffer, len, PacketMetadata::RxHashed { checksum, has_hash, hash }));
    }
}

fn is_udp_without_checksum(frame: &[u8]) -> bool {
    let transport = IpHeaders::locate(frame).and_then(|headers| headers.transport);
    transport
        .is_some_and(|transport| !transport.is_tcp && frame[transport.checksum_offset()..][..2] == [0, 0])
}
