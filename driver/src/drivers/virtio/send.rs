//! The send queue (virtio 1.2, 5.1.6.2). Each frame has one descriptor, and its header is directly before it.

use lanai_protocol::BusAddr;
use lanai_protocol::ethernet::Offload;
use lanai_protocol::virtio::header::{BASIC_HEADER_LEN, GSO_TCPV4, GSO_TCPV6, Header, NEEDS_CSUM};
use zerocopy::{IntoBytes, transmute};

use super::queue::{Virtqueue, create_descriptor};
use crate::Result;
use crate::buffer::packet::Packet;
use crate::buffer::pool::Pool;

/// The offset of the checksum field in a TCP header.
const TCP_CHECKSUM_OFFSET: u16 = 16;

pub(super) struct Sender {
    queue: Virtqueue,
    /// The number of frames up to the oldest one that has not completed.
    in_flight_count: usize,
    /// Indexed by descriptor: whether the device has used it before an older one.
    is_completed_early: Vec<bool>,
    early_count: usize,
}

fn create_header(offload: Offload) -> Header {
    match offload {
        Offload::None => Header::default(),
        Offload::Checksum { start, field_offset } => Header {
            flags: NEEDS_CSUM,
            checksum_start: u16::from(start).into(),
            checksum_offset: u16::from(field_offset - start).into(),
            ..Header::default()
        },
        Offload::Segment { start, payload_offset, is_v6, mss } => Header {
            flags: NEEDS_CSUM,
            gso_type: if is_v6 { GSO_TCPV6 } else { GSO_TCPV4 },
            header_len: u16::from(payload_offset).into(),
            mss: mss.into(),
            checksum_start: u16::from(start).into(),
            checksum_offset: TCP_CHECKSUM_OFFSET.into(),
            buffer_count: 0.into(),
        },
    }
}

/// Writes the header of `packet`, whose length is `LEN`. The device ignores the hash report.
#[inline(always)]
fn write_header<const LEN: usize>(packet: &mut Packet, may_have_offload: bool) {
    let offload = (may_have_offload && !packet.has_no_offload()).then(|| packet.offload());
    let Some(header) = packet.driver_header::<LEN>().first_chunk_mut::<BASIC_HEADER_LEN>() else { return };
    let [first, second, third]: [u32; 3] = transmute!(*header);
    match offload {
        Some(offload) => header.copy_from_slice(create_header(offload).as_bytes()),
        None if first | second | third != 0 => header.fill(0),
        // An unnecessary store would take the cache line from an emulated device's core.
        None => {}
    }
}

impl Sender {
    pub(super) const DESCRIPTOR_COUNT: usize = 1024;

    pub(super) fn new(queue: Virtqueue) -> Sender {
        queue.fill_available_ring();
        Sender { is_completed_early: vec![false; queue.size()], queue, in_flight_count: 0, early_count: 0 }
    }

    pub(super) fn queue(&self) -> &Virtqueue {
        &self.queue
    }

    #[inline]
    pub(super) fn send<const HEADER_LEN: usize, const HAS_OFFLOADS: bool>(
        &mut self,
        packets: &mut [Packet],
        pool: &Pool,
    ) -> Result<usize> {
        let count = packets.len().min(self.queue.size() - self.in_flight_count);
        let (first, dma_range) = (self.queue.next_available(), pool.dma_range());
        self.queue.descriptors().prefetch(first, count as u32, true);
        let descriptors = self.queue.descriptors().view();
        for (packet, counter) in packets[..count].iter_mut().zip(first..) {
            write_header::<HEADER_LEN>(packet, HAS_OFFLOADS);
            let address =
                BusAddr(dma_range.bus_address_of(packet.buffer()).0.wrapping_sub(HEADER_LEN as u64));
            descriptors.slot(counter).write(0, &create_descriptor(address, HEADER_LEN + packet.len(), 0));
        }
        self.in_flight_count += count;
        self.queue.publish(count).map(|()| count)
    }

    /// Returns the descriptor of the oldest frame in flight.
    #[inline]
    fn oldest_id(&self) -> usize {
        (self.queue.next_available() as usize).wrapping_sub(self.in_flight_count) & (self.queue.size() - 1)
    }

    #[inline]
    pub(super) fn poll_completions(&mut self) -> Result<usize> {
        let (count, oldest_id, mask) = (self.queue.used_count(), self.oldest_id(), self.queue.size() - 1);
        let is_in_order = |((head, _), id): ((usize, usize), usize)| head == id & mask;
        if count > self.in_flight_count
            || self.early_count > 0
            || !self.queue.read_used(count).zip(oldest_id..).all(is_in_order)
        {
            return self.poll_unordered_completions(count);
        }
        self.queue.remove_used(count);
        self.in_flight_count -= count;
        Ok(count)
    }

    /// Handles `count` used entries of a device that completes frames in any order.
    #[cold]
    fn poll_unordered_completions(&mut self, count: usize) -> Result<usize> {
        let (oldest_id, mask) = (self.oldest_id(), self.queue.size() - 1);
        for (head, written_len) in self.queue.read_used(count) {
            match self.is_completed_early.get_mut(head) {
                Some(is_completed @ false) if head.wrapping_sub(oldest_id) & mask < self.in_flight_count => {
                    *is_completed = true;
                }
                _ => return Err(self.queue.invalid_used_entry_error(head, written_len)),
            }
        }
        self.queue.remove_used(count);
        let take_flag = |id: &usize| std::mem::take(&mut self.is_completed_early[id & mask]);
        let completed_count = (oldest_id..).take_while(take_flag).count();
        self.early_count = (self.early_count + count).saturating_sub(completed_count);
        self.in_flight_count -= completed_count;
        Ok(completed_count)
    }
}
