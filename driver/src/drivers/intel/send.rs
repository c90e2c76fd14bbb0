//! The send ring.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;

use lanai_hal::PAGE_SIZE;
use lanai_protocol::checksum::Sum;
use lanai_protocol::ethernet::{HEADER_LEN, IpHeaders, Offload};
use lanai_protocol::intel::descriptor::Descriptor;
use lanai_protocol::intel::descriptor::tx::*;

use super::queue::{HardwareQueue, write_slot};
use crate::Result;
use crate::buffer::packet::Packet;
use crate::buffer::pool::DmaRange;
use crate::config::Config;

/// The command of a data descriptor, without its length.
const DATA: u32 = ADVANCED | TYPE_DATA | INSERT_FCS;
/// The offset of the checksum field in a TCP header.
const TCP_CHECKSUM_OFFSET: u8 = 16;
const MIN_IP_HEADER_LEN: usize = 20;
/// The most descriptors in a [`Batch`]. An 82599 hangs if 40 in sequence request no status.
const MAX_BATCH_LEN: usize = 32;

/// Consecutive frames, of which only the last descriptor requests a status write-back.
struct Batch {
    last: u32,
    frame_count: u32,
}

pub(super) struct Sender {
    queue: HardwareQueue,
    next: u32,
    /// The counter of the oldest descriptor that the NIC may still access.
    oldest: u32,
    batches: VecDeque<Batch>,
    /// The last context descriptor, which the NIC still holds.
    context: Descriptor,
    context_option: u32,
    /// Whether the pool has buffers that cross a page boundary.
    has_large_buffers: bool,
}

impl Sender {
    pub(super) const DESCRIPTOR_COUNT: usize = 512;

    pub(super) fn new(queue: HardwareQueue, config: &Config, context_option: u32) -> Sender {
        Sender {
            batches: VecDeque::with_capacity(queue.ring.slot_count()),
            queue,
            next: 0,
            oldest: 0,
            context: Descriptor::default(),
            context_option,
            has_large_buffers: config.is_jumbo() || config.segmentation,
        }
    }

    /// Publishes as many of `packets` as fit, and returns their number.
    #[inline(never)]
    pub(super) fn send(&mut self, packets: &mut [Packet], dma_range: DmaRange) -> Result<usize> {
        self.send_batches(|sender, index, limit| {
            sender.write_any_frames(&mut packets[index..], limit, dma_range)
        })
    }

    /// Does the same as [`Sender::send`] for packets without an offload.
    #[inline]
    pub(super) fn send_plain(&mut self, packets: &mut [Packet], dma_range: DmaRange) -> Result<usize> {
        if self.has_large_buffers {
            return self.send(packets, dma_range);
        }
        self.send_batches(|sender, index, limit| {
            let packets = &packets[index..];
            if packets.is_empty() {
                0
            } else {
                sender.write_plain_frames(&packets[..limit.min(packets.len())], dma_range)
            }
        })
    }

    /// Calls `write_batch` with the index of the next packet and a limit on its descriptors, until it writes no frame.
    #[inline(always)]
    fn send_batches(
        &mut self,
        mut write_batch: impl FnMut(&mut Sender, usize, usize) -> usize,
    ) -> Result<usize> {
        let mut sent_count = 0;
        loop {
            // One descriptor stays unused, because with head equal to tail the ring is empty.
            let free_count = Self::DESCRIPTOR_COUNT - 1 - self.next.wrapping_sub(self.oldest) as usize;
            let frame_count = write_batch(self, sent_count, free_count.min(MAX_BATCH_LEN));
            if frame_count == 0 {
                break;
            }
            let last = self.next.wrapping_sub(1);
            let command = self.queue.descriptor_word(last, Descriptor::FIRST_WORD_OFFSET);
            command.store(command.load(Ordering::Relaxed) | REPORT_STATUS.to_le(), Ordering::Relaxed);
            self.batches.push_back(Batch { last, frame_count: frame_count as u32 });
            sent_count += frame_count;
        }
        if sent_count > 0 {
            self.queue.publish(self.next)?;
            // The NIC is about to read the line of the last descriptor, so the prefetch starts after it.
            self.queue.prefetch_burst(self.next.wrapping_add(3));
        }
        Ok(sent_count)
    }

    /// Writes one descriptor for each of `packets`, up to the end of the ring, and returns their number.
    #[inline(always)]
    fn write_plain_frames(&mut self, packets: &[Packet], dma_range: DmaRange) -> usize {
        /// Copies a length to the command and to the options.
        const LEN_MULTIPLIER: u64 = 1 | 1 << (32 + PAYLOAD_LEN_SHIFT);
        let slots = self.queue.ring.slots_from(self.next);
        let frame_count = packets.len().min(slots.len());
        for (packet, slot) in packets.iter().zip(slots) {
            let words = packet.len() as u64 * LEN_MULTIPLIER + u64::from(DATA | END_OF_PACKET);
            write_slot(slot, dma_range.bus_address_of(packet.buffer()).0, words);
        }
        self.next = self.next.wrapping_add(frame_count as u32);
        frame_count
    }

    /// Writes as many of `packets` as fit `descriptor_limit` descriptors, and returns their number.
    #[inline]
    fn write_any_frames(
        &mut self,
        packets: &mut [Packet],
        descriptor_limit: usize,
        dma_range: DmaRange,
    ) -> usize {
        let first = self.next;
        for (index, packet) in packets.iter_mut().enumerate() {
            let (mut address, mut remaining_len) = (dma_range.bus_address_of(packet.buffer()), packet.len());
            let page_count = (address.0 as usize % PAGE_SIZE + remaining_len).div_ceil(PAGE_SIZE);
            if self.next.wrapping_sub(first) as usize + 1 + page_count > descriptor_limit {
                return index;
            }
            let (command, options) = self.prepare_offload(packet);
            // QEMU's model drops a buffer that is not physically contiguous, so each descriptor covers one page.
            while remaining_len > 0 {
                let len = remaining_len.min(PAGE_SIZE - address.0 as usize % PAGE_SIZE);
                let end = if len == remaining_len { END_OF_PACKET } else { 0 };
                self.push_descriptor(Descriptor::new(address.0, command | end | len as u32, options));
                (address, remaining_len) = (address + len, remaining_len - len);
            }
        }
        packets.len()
    }

    #[inline]
    fn push_descriptor(&mut self, descriptor: Descriptor) {
        self.queue.ring.write(self.next, &descriptor);
        self.next = self.next.wrapping_add(1);
    }

    /// Loads the context for the offload of `packet`, and returns the command and the options of its data descriptors.
    #[inline]
    fn prepare_offload(&mut self, packet: &mut Packet) -> (u32, u32) {
        let checksum_options = INSERT_CHECKSUM | self.context_option;
        let (command, options, payload_offset) = match packet.offload() {
            Offload::None => (DATA, 0, 0),
            // The NIC uses only the sum of the two header lengths, so a VLAN tag counts as part of the IP header.
            Offload::Checksum { start, field_offset } => {
                let protocol = if field_offset - start == TCP_CHECKSUM_OFFSET { CONTEXT_TCP } else { 0 };
                self.set_context(HEADER_LEN, start.into(), protocol, 0);
                (DATA, checksum_options, 0)
            }
            Offload::Segment { start, payload_offset, is_v6, mss } => {
                let ip_start = clear_lengths(packet, start.into(), is_v6);
                let (version, ip_option) = if is_v6 { (0, 0) } else { (CONTEXT_IPV4, INSERT_IP_CHECKSUM) };
                let sizes =
                    u32::from(mss) << MSS_SHIFT | u32::from(payload_offset - start) << TCP_HEADER_LEN_SHIFT;
                self.set_context(ip_start, start.into(), CONTEXT_TCP | version, sizes);
                (DATA | SEGMENT, checksum_options | ip_option, payload_offset)
            }
        };
        (command, options | (packet.len() as u32 - u32::from(payload_offset)) << PAYLOAD_LEN_SHIFT)
    }

    /// Writes a context descriptor, unless the NIC holds an equal one.
    fn set_context(&mut self, ip_start: usize, transport_start: usize, protocols: u32, sizes: u32) {
        let lengths = (ip_start << MAC_LEN_SHIFT | (transport_start - ip_start)) as u64;
        let context = Descriptor::new(lengths, ADVANCED | TYPE_CONTEXT | protocols, sizes);
        if std::mem::replace(&mut self.context, context) != context {
            self.push_descriptor(context);
        }
    }

    #[inline]
    pub(super) fn poll_completions(&mut self) -> usize {
        let mut frame_count = 0;
        let is_done = |batch: &mut Batch| self.queue.is_done(batch.last, Descriptor::SECOND_WORD_OFFSET);
        while let Some(batch) = self.batches.pop_front_if(is_done) {
            frame_count += batch.frame_count as usize;
            self.oldest = batch.last.wrapping_add(1);
        }
        frame_count
    }
}

/// Removes the lengths from the IP header and the TCP pseudo-header sum of `frame`, because the NIC adds each segment's.
/// Returns the offset of the IP header.
fn clear_lengths(frame: &mut [u8], tcp_start: usize, is_v6: bool) -> usize {
    let ip_start = IpHeaders::locate(frame).map_or(HEADER_LEN, |headers| headers.start);
    // The caller may have changed the headers since it requested the offload.
    let ip_start = ip_start.min(tcp_start - MIN_IP_HEADER_LEN);
    // IPv6 has a payload length. IPv4 has a total length and a header checksum.
    for field_offset in if is_v6 { &[4][..] } else { &[2, 10] } {
        frame[ip_start + field_offset..][..2].fill(0);
    }
    let length_sum = Sum::of(&((frame.len() - tcp_start) as u32).to_be_bytes());
    let field = &mut frame[tcp_start + usize::from(TCP_CHECKSUM_OFFSET)..][..2];
    let seed = Sum::of(field) - length_sum;
    field.copy_from_slice(&seed.0.to_be_bytes());
    ip_start
}
