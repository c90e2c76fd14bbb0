//! The receive queue (virtio 1.2, 5.1.6.4). Each frame arrives in one buffer, and its header is directly before it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use lanai_protocol::BusAddr;
use lanai_protocol::virtio::header::{DATA_VALID, HashReport, Header, NEEDS_CSUM};
use lanai_protocol::virtio::ring::WRITE;
use zerocopy::FromBytes;

use super::queue::{Virtqueue, create_descriptor};
use crate::Result;
use crate::buffer::packet::{Checksum, Packet, PacketMetadata};
use crate::buffer::pool::{Buffer, Pool, SizeClass};
use crate::config::Config;

pub(super) struct Receiver {
    queue: Virtqueue,
    /// The posted buffers, indexed by descriptor.
    buffers: Vec<Option<Buffer>>,
    /// The number of buffers that are missing from the configured number.
    missing_count: usize,
    size_class: SizeClass,
    max_frame_len: usize,
    oversize_count: Arc<AtomicU64>,
}

/// Splits the `bytes` before a frame. The report is empty if they are only a [`Header`].
#[inline]
fn decode_header(bytes: &[u8]) -> (Header, HashReport) {
    let (header, report) = Header::read_from_prefix(bytes).unwrap_or_default();
    (header, HashReport::read_from_bytes(report).unwrap_or_default())
}

impl Receiver {
    pub(super) fn new(queue: Virtqueue, config: &Config, oversize_count: Arc<AtomicU64>) -> Receiver {
        queue.fill_available_ring();
        Receiver {
            buffers: (0..queue.size()).map(|_| None).collect(),
            missing_count: queue.size().min(config.receive_buffers),
            queue,
            size_class: config.frame_size_class(),
            max_frame_len: config.max_frame_len(),
            oversize_count,
        }
    }

    pub(super) fn queue(&self) -> &Virtqueue {
        &self.queue
    }

    #[inline]
    pub(super) fn refill<const HEADER_LEN: usize>(&mut self, pool: &mut Pool) -> Result<()> {
        let (dma_range, len) = (pool.dma_range(), HEADER_LEN + self.size_class.capacity());
        let (descriptors, mut posted_count) = (self.queue.descriptors(), 0);
        while posted_count < self.missing_count {
            let first = self.queue.next_available() + posted_count as u32;
            let slots = &mut self.buffers[descriptors.index(first)..];
            // A device that uses buffers out of order can still own one of the next descriptors.
            let limit = slots.len().min(self.missing_count - posted_count);
            let free_count = slots[..limit].iter().position(Option::is_some).unwrap_or(limit);
            let run = pool.allocate_run(self.size_class, free_count);
            if run.len() == 0 {
                break;
            }
            posted_count += run.len();
            descriptors.prefetch(first, run.len() as u32, true);
            let descriptors = descriptors.view();
            for ((buffer, slot), counter) in run.zip(slots).zip(first..) {
                let address = BusAddr(dma_range.bus_address_of(&buffer).0.wrapping_sub(HEADER_LEN as u64));
                descriptors.slot(counter).write(0, &create_descriptor(address, len, WRITE));
                // The slot is empty, and an assignment would check that again.
                std::mem::forget(slot.replace(buffer));
            }
        }
        self.missing_count -= posted_count;
        self.queue.publish(posted_count)
    }

    #[inline]
    pub(super) fn receive<const HEADER_LEN: usize>(
        &mut self,
        packets: &mut Vec<Packet>,
        limit: usize,
    ) -> Result<()> {
        let mut remaining_count = self.queue.used_count().min(limit);
        while remaining_count > 0 {
            let count = self.receive_run::<HEADER_LEN>(packets, remaining_count);
            if count == 0 {
                self.receive_unusual_frame::<HEADER_LEN>(packets)?;
            }
            self.queue.remove_used(count.max(1));
            self.missing_count += count.max(1);
            remaining_count -= count.max(1);
        }
        Ok(())
    }

    /// Receives up to `limit` frames, until one needs [`Receiver::receive_unusual_frame`]. Returns their number.
    #[inline]
    fn receive_run<const HEADER_LEN: usize>(&mut self, packets: &mut Vec<Packet>, limit: usize) -> usize {
        let (buffers, max_frame_len, initial_len) =
            (&mut self.buffers[..], self.max_frame_len, packets.len());
        packets.extend(self.queue.read_used(limit).map_while(move |(id, written_len)| {
            let (slot, len) = (buffers.get_mut(id)?, written_len.wrapping_sub(HEADER_LEN));
            let buffer = slot.as_mut().filter(|_| len <= max_frame_len)?;
            buffer.prefetch_for_write();
            let (header, report) = decode_header(buffer.driver_header::<HEADER_LEN>());
            let buffer = slot.take_if(|_| header.flags & NEEDS_CSUM == 0)?;
            Some(create_packet(buffer, len, header.flags & DATA_VALID != 0, report))
        }));
        packets.len() - initial_len
    }

    /// Handles the next used entry if it is invalid, or its frame is too long or has a partial checksum. The latter
    /// comes from another process on the host.
    #[cold]
    fn receive_unusual_frame<const HEADER_LEN: usize>(&mut self, packets: &mut Vec<Packet>) -> Result<()> {
        let (id, written_len) = self.queue.read_used(1).next().unwrap_or_default();
        let len = written_len.wrapping_sub(HEADER_LEN);
        let buffer =
            self.buffers.get_mut(id).and_then(|slot| slot.take_if(|buffer| len <= buffer.capacity()));
        let mut buffer = buffer.ok_or_else(|| self.queue.invalid_used_entry_error(id, written_len))?;
        if len > self.max_frame_len {
            self.oversize_count.fetch_add(1, Ordering::Relaxed);
            return Ok(());
        }
        let (header, report) = decode_header(buffer.driver_header::<HEADER_LEN>());
        let (mut packet, start) =
            (create_packet(buffer, len, true, report), usize::from(header.checksum_start));
        packet.complete_checksum(start, start + usize::from(header.checksum_offset))?;
        packets.push(packet);
        Ok(())
    }
}

#[inline]
fn create_packet(buffer: Buffer, len: usize, is_verified: bool, report: HashReport) -> Packet {
    let checksum = if is_verified { Checksum::Good } else { Checksum::Unknown };
    let (has_hash, hash) = (report.hash_type != 0, report.hash.get());
    Packet::new(buffer, len, PacketMetadata::RxHashed { checksum, has_hash, hash })
}
