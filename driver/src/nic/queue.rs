//! The data path of one queue pair: its rings, its buffers and its counters.

use std::collections::BTreeMap;

use lanai_protocol::ethernet::{HEADER_LEN, MIN_FRAME, Offload};

use crate::buffer::burst::PlainLimits;
use crate::buffer::fifo::Fifo;
use crate::buffer::packet::{Packet, PacketMetadata};
use crate::buffer::pool::{Lease, Pool, SizeClass};
use crate::config::Config;
use crate::drivers::traits::{Capabilities, Rings};
use crate::{Error, FailureCause, Result};

/// The most packets that are validated before they are passed to the ring, which bounds the work if it is full.
const MAX_BURST_SIZE: usize = 64;
/// The most sends that are in flight, whatever the size of the NIC's ring.
const MAX_IN_FLIGHT_COUNT: usize = 1024;
/// Reading the send completions costs a cache miss, so it is deferred until this many sends are in flight.
const REAP_THRESHOLD: usize = 96;

/// The frame counters of one queue, and the drop counters of its NIC.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    /// Frames that this queue passed to the NIC. A packet with segmentation offload counts once.
    pub sent_frames: u64,
    /// The total length of the sent frames.
    pub sent_bytes: u64,
    /// Frames that this queue received.
    pub received_frames: u64,
    /// The total length of the received frames.
    pub received_bytes: u64,
    /// Frames that the NIC dropped on all queues, by reason.
    pub drops: BTreeMap<&'static str, u64>,
}

/// The traffic that was in flight on one queue when its NIC was reset.
#[derive(Debug, Default)]
pub struct Recovery {
    /// The number of most recent sends that had not completed. Each may or may not have been transmitted.
    pub unfinished_sends: usize,
    /// The frames that had arrived, but had not been returned by a receive call.
    pub frames: Vec<Packet>,
}

/// One send queue and one receive queue. It must not be dropped while the NIC can access its buffers.
pub(super) struct Queue {
    rings: Box<dyn Rings>,
    capabilities: Capabilities,
    /// The buffers of the sends that have not completed, oldest first.
    in_flight: Fifo<Lease>,
    plain_limits: PlainLimits,
    pool: Pool,
    /// `drops` stays empty.
    stats: Stats,
    max_frame_len: usize,
    has_segmentation: bool,
    reap_threshold: usize,
}

impl Queue {
    pub(super) fn new(
        rings: Box<dyn Rings>,
        capabilities: Capabilities,
        pool: Pool,
        config: &Config,
    ) -> Queue {
        Queue {
            rings,
            capabilities,
            in_flight: Fifo::new(MAX_IN_FLIGHT_COUNT),
            plain_limits: PlainLimits::new(pool.dma_range(), config.max_frame_len()),
            pool,
            stats: Stats::default(),
            max_frame_len: config.max_frame_len(),
            has_segmentation: config.segmentation,
            // Completed sends must leave at least half of the spare buffers for the receive rings.
            reap_threshold: REAP_THRESHOLD.min(config.spare_buffers / 2),
        }
    }

    #[inline]
    pub(super) fn rings(&mut self) -> &mut dyn Rings {
        &mut *self.rings
    }

    pub(super) fn pool(&mut self) -> &mut Pool {
        &mut self.pool
    }

    pub(super) fn stats(&self) -> &Stats {
        &self.stats
    }

    /// Returns the number of sends that had not completed at the last [`reap`](Self::reap).
    #[inline]
    pub(super) fn in_flight_count(&self) -> usize {
        self.in_flight.len()
    }

    /// Frees the buffers of completed sends.
    #[inline]
    pub(super) fn reap(&mut self) -> Result<()> {
        if self.in_flight.len() > 0 {
            self.in_flight.discard(self.rings.poll_send_completions()?);
        }
        Ok(())
    }

    #[inline]
    fn reap_if_due(&mut self) -> Result<()> {
        if self.in_flight.len() >= self.reap_threshold { self.reap() } else { Ok(()) }
    }

    #[inline]
    fn size_class_for(&self, len: usize) -> Result<SizeClass> {
        const EXPECTED: &str =
            "a length that fits a buffer; open the NIC with a larger MTU or with segmentation";
        self.pool
            .size_class_for(len)
            .ok_or_else(|| Error::invalid_argument("the packet length", len, EXPECTED))
    }

    /// Appends up to `count` packets of `len` bytes to `packets`, and returns their number.
    #[inline]
    pub(super) fn allocate(&mut self, packets: &mut Vec<Packet>, count: usize, len: usize) -> Result<usize> {
        let size_class = self.size_class_for(len)?;
        let mut allocated_count = self.allocate_from_pool(packets, size_class, count, len);
        if allocated_count < count {
            self.reap()?;
            allocated_count += self.allocate_from_pool(packets, size_class, count - allocated_count, len);
        }
        Ok(allocated_count)
    }

    fn allocate_from_pool(
        &mut self,
        packets: &mut Vec<Packet>,
        size_class: SizeClass,
        count: usize,
        len: usize,
    ) -> usize {
        let mut allocated_count = 0;
        while allocated_count < count {
            let run = self.pool.allocate_run(size_class, count - allocated_count);
            if run.len() == 0 {
                break;
            }
            allocated_count += run.len();
            packets.extend(run.map(move |buffer| {
                buffer.prefetch_for_write();
                Packet::new(buffer, len, PacketMetadata::TxOffload(Offload::None))
            }));
        }
        allocated_count
    }

    /// Sends a prefix of `packets`, removes it, and returns its length.
    #[inline]
    pub(super) fn send(&mut self, packets: &mut Vec<Packet>) -> Result<usize> {
        self.reap_if_due()?;
        let (limit, mut sent_count) = (packets.len().min(self.in_flight.vacant_len()), 0);
        let result = self.publish_packets(&mut packets[..limit], &mut sent_count);
        self.stats.sent_frames += sent_count as u64;
        self.in_flight.push_prefix(packets, sent_count, Packet::into_lease);
        result.map(|()| sent_count)
    }

    /// Passes a prefix of `packets` to the rings, and adds its length to `sent_count`, even if that fails.
    #[inline(always)]
    fn publish_packets(&mut self, packets: &mut [Packet], sent_count: &mut usize) -> Result<()> {
        for burst in packets.chunks_mut(MAX_BURST_SIZE) {
            let (ready_count, byte_count, result) = match self.plain_limits.measure_burst(burst) {
                Some(byte_count) => (burst.len(), byte_count, self.rings.send_plain(burst, &self.pool)),
                None => {
                    let count = self.prepare_burst(burst, *sent_count == 0)?;
                    (count, total_len(&burst[..count]), self.rings.send(&mut burst[..count], &self.pool))
                }
            };
            // The NIC may have read the descriptors before an error, so their buffers count as in flight.
            let published_count = *result.as_ref().unwrap_or(&ready_count);
            *sent_count += published_count;
            self.stats.sent_bytes += byte_count - total_len(&burst[published_count..ready_count]);
            if result? < burst.len() {
                break;
            }
        }
        Ok(())
    }

    /// Prepares a prefix of `burst` for the rings, and returns its length. An invalid packet ends the prefix, and is an
    /// error only at the start of the first burst.
    #[inline(never)]
    fn prepare_burst(&mut self, burst: &mut [Packet], is_first_burst: bool) -> Result<usize> {
        for (index, packet) in burst.iter_mut().enumerate() {
            match if self.plain_limits.accepts(packet) { Ok(true) } else { self.prepare_packet(packet) } {
                Ok(true) => {}
                Err(error) if is_first_burst && index == 0 => return Err(error),
                _ => return Ok(index),
            }
        }
        Ok(burst.len())
    }

    /// Validates a packet that is short, long, from another pool or has an offload, and converts it to a form that the
    /// rings accept. Returns `false` if that needs a buffer and none is free.
    fn prepare_packet(&mut self, packet: &mut Packet) -> Result<bool> {
        let (len, offload) = (packet.len(), packet.offload());
        self.validate_packet(len, offload)?;
        if !self.pool.dma_range().contains(packet.buffer()) {
            let Some(buffer) = self.pool.allocate_run(self.size_class_for(len)?, 1).next() else {
                return Ok(false);
            };
            let mut copy = Packet::new(buffer, len, PacketMetadata::TxOffload(offload));
            copy.copy_from_slice(packet);
            *packet = copy;
        }
        // Some NICs would include the padding of a short frame in its checksum.
        if let Offload::Checksum { start, field_offset } = offload
            && (len < MIN_FRAME || !self.capabilities.tx_checksum)
        {
            packet.complete_checksum(start.into(), field_offset.into())?;
            packet.set_offload(Offload::None);
        }
        if !matches!(offload, Offload::Segment { .. }) {
            packet.resize(len.max(MIN_FRAME))?;
        } else if !packet.as_ptr().addr().is_multiple_of(2) {
            // A Myri-10G computes wrong checksums if the headers are split at an odd offset. The headroom is odd too.
            packet.move_into_headroom(1);
        }
        Ok(true)
    }

    fn validate_packet(&self, len: usize, offload: Offload) -> Result<()> {
        let (min_len, wire_len) = match offload {
            Offload::None => (HEADER_LEN, len),
            Offload::Checksum { field_offset, .. } => (usize::from(field_offset) + size_of::<u16>(), len),
            Offload::Segment { .. } if !self.has_segmentation => {
                let expected = "true for a packet with segmentation offload";
                return Err(Error::invalid_argument("Config::segmentation", false, expected));
            }
            Offload::Segment { payload_offset, mss, .. } => {
                let header_len = usize::from(payload_offset);
                (header_len + 1, len.min(header_len + usize::from(mss)))
            }
        };
        if len < min_len || wire_len > self.max_frame_len {
            return Err(Error::out_of_range("the frame length", wire_len, min_len..=self.max_frame_len));
        }
        Ok(())
    }

    /// Appends up to `limit` received frames to `packets`, and returns their number.
    #[inline]
    pub(super) fn receive(&mut self, packets: &mut Vec<Packet>, limit: usize) -> Result<usize> {
        let initial_len = packets.len();
        self.reap_if_due()?;
        self.rings.receive(packets, limit, &mut self.pool)?;
        Ok(self.count_received(&packets[initial_len..]))
    }

    #[inline]
    fn count_received(&mut self, frames: &[Packet]) -> usize {
        self.stats.received_frames += frames.len() as u64;
        self.stats.received_bytes += total_len(frames);
        frames.len()
    }

    /// Returns whether a frame can be received. If not, refills the receive rings, which may have been exhausted while
    /// the caller held the buffers.
    pub(super) fn has_frames(&mut self) -> Result<bool> {
        if self.rings.has_frames() {
            return Ok(true);
        }
        self.rings.receive(&mut Vec::new(), 0, &mut self.pool)?;
        Ok(self.rings.has_frames())
    }

    /// Frees the rings and buffers of a NIC whose DMA has stopped, and adds the incomplete sends and the unread frames
    /// to `recovery`. Operations then fail until [`set_rings`](Self::set_rings).
    pub(super) fn reclaim_buffers(&mut self, recovery: &mut Recovery) {
        // A failed NIC may have written invalid completions. Those before the first invalid one are kept.
        let mut frames = Vec::new();
        _ = self.reap();
        _ = self.rings.receive(&mut frames, usize::from(u16::MAX), &mut self.pool);
        self.rings = Box::new(StoppedRings);
        self.count_received(&frames);
        recovery.unfinished_sends += self.in_flight.len();
        self.in_flight.discard(usize::MAX);
        recovery.frames.append(&mut frames);
    }

    pub(super) fn set_rings(&mut self, rings: Box<dyn Rings>, capabilities: Capabilities) {
        (self.rings, self.capabilities) = (rings, capabilities);
    }
}

#[inline]
fn total_len(packets: &[Packet]) -> u64 {
    packets.iter().map(|packet| packet.len() as u64).sum()
}

/// The rings of a queue during a recovery, and after one that failed.
struct StoppedRings;

impl StoppedRings {
    fn fail<T>() -> Result<T> {
        Err(Error::failed(FailureCause::RecoveryIncomplete))
    }
}

impl Rings for StoppedRings {
    fn send(&mut self, _: &mut [Packet], _: &Pool) -> Result<usize> {
        StoppedRings::fail()
    }

    fn poll_send_completions(&mut self) -> Result<usize> {
        StoppedRings::fail()
    }

    fn receive(&mut self, _: &mut Vec<Packet>, _: usize, _: &mut Pool) -> Result<()> {
        StoppedRings::fail()
    }

    fn has_frames(&self) -> bool {
        false
    }

    fn arm_interrupt(&mut self) -> Result<()> {
        StoppedRings::fail()
    }

    fn check_health(&mut self) -> Result<()> {
        StoppedRings::fail()
    }
}
