//! The PCIe port: the link layer, the tags of read requests, and the ring of received records.
//!
//! The link never loses a packet or runs out of credit, so each TLP is acknowledged as it is sent.

use std::collections::VecDeque;

use lanai_protocol::BusAddr;
use lanai_protocol::checksum::Sum;

use crate::fault::FaultCause;
use crate::host::Host;
use crate::packet::PacketBuilder;
use crate::registers::Status;
use crate::sram::{Sram, write_wrapping};
use crate::tlp::Tlp;

const BUFFER_SIZE: usize = 32 << 10;
/// A read that wraps is first stored after the buffer's end, which needs this many bytes.
const MAX_READ_LEN: usize = 0x1fff;
const RING_ADDRESS: usize = 0x1e_0000;
const RING_SIZE: usize = 32 << 10;
const RECORD_ALIGNMENT: usize = 16;
const SEQUENCE_MASK: u16 = 0xfff;
const TAG_COUNT: usize = 16;
/// The bit of a length word that makes its pair the description of a read tag.
const DESCRIBES_TAG: u32 = 1 << 27;
/// The bit of a tag's pointer that cancels its read.
const CANCEL_TAG: u32 = 1 << 30;
/// The selector of the link-layer setting that holds the split size in words.
const SPLIT_SIZE_SETTING: u32 = 0xa;
// Bits of the first byte of a packet's prefix.
const LINK_LAYER_PACKET: u8 = 0x80;
const SPLIT_WRITE: u8 = 0x10;
// The capacities of the port's queues. The vendor's firmware needs a small part of each.
const MAX_BACKLOG_RECORDS: usize = 4096;
const MAX_CHECKSUMS: usize = 256;

/// The kind of a record in the receive ring, in bits 31:27 of its first word.
#[derive(Clone, Copy)]
enum RecordKind {
    MailboxWrite = 12,
    LongMailboxWrite = 13,
    OtherTlp = 17,
    ReadDone = 18,
}

/// The description of a read tag: what to do with the data that its request returns.
#[derive(Clone, Copy, Default)]
struct ReadTag {
    buffer_offset: usize,
    checksum_start: usize,
    skipped_len: usize,
    kept_len: usize,
}

/// The ring in SRAM through which the firmware receives TLPs and the ends of its reads.
#[derive(Default)]
struct ReceiveRing {
    write_offset: usize,
    limit: usize,
    waiting_count: u16,
    /// The records that did not fit before the limit, oldest first.
    backlog: VecDeque<Vec<u8>>,
}

impl ReceiveRing {
    /// Writes `record` to the ring if it fits, and returns whether it does.
    #[inline]
    fn try_write(&mut self, sram: Sram<'_>, record: &mut [u8]) -> bool {
        let len = record.len().next_multiple_of(RECORD_ALIGNMENT);
        let does_fit = len <= self.limit.wrapping_sub(self.write_offset) % RING_SIZE;
        if does_fit {
            write_wrapping(sram.span().at(RING_ADDRESS, RING_SIZE), self.write_offset, record.into());
            self.write_offset = (self.write_offset + len) % RING_SIZE;
            self.waiting_count = self.waiting_count.saturating_add(1);
        }
        does_fit
    }

    /// Appends `record`. It is lost only if the firmware has stopped reading the ring.
    #[inline]
    fn push(&mut self, sram: Sram<'_>, record: &mut [u8]) {
        let is_written = self.backlog.is_empty() && self.try_write(sram, record);
        if !is_written && self.backlog.len() < MAX_BACKLOG_RECORDS {
            self.backlog.push_back(record.to_vec());
        }
    }

    fn set_limit(&mut self, sram: Sram<'_>, limit: u32) {
        self.limit = limit as usize & (RING_SIZE - RECORD_ALIGNMENT);
        while let Some(mut record) = self.backlog.pop_front() {
            if !self.try_write(sram, &mut record) {
                return self.backlog.push_front(record);
            }
        }
    }
}

pub(crate) struct PciePort {
    /// A ring of the data that was read from the host, followed by [`MAX_READ_LEN`] bytes.
    buffer: Box<[u8]>,
    ring: ReceiveRing,
    builder: PacketBuilder,
    sent_count: u16,
    acknowledged_sequence: u16,
    split_word_count: usize,
    checksums: VecDeque<Sum>,
    tags: [ReadTag; TAG_COUNT],
    /// The tag and the address of each unanswered read request, oldest first.
    pending_reads: VecDeque<(usize, BusAddr)>,
}

impl PciePort {
    pub(crate) fn new() -> PciePort {
        PciePort {
            buffer: vec![0; BUFFER_SIZE + MAX_READ_LEN].into(),
            ring: ReceiveRing::default(),
            builder: PacketBuilder::default(),
            sent_count: 0,
            acknowledged_sequence: SEQUENCE_MASK,
            split_word_count: 32,
            checksums: VecDeque::new(),
            tags: Default::default(),
            pending_reads: VecDeque::new(),
        }
    }

    #[inline]
    pub(crate) fn buffer(&self) -> &[u8] {
        &self.buffer[..BUFFER_SIZE]
    }

    #[inline]
    pub(crate) fn status(&self) -> Status {
        let mut status = Status::CREDIT;
        status.set(Status::PACKET_SENT, self.sent_count != 0);
        status.set(Status::RECORD_WAITING, self.ring.waiting_count != 0);
        status
    }

    pub(crate) fn waiting_register(&self) -> u32 {
        (self.ring.write_offset as u32) << 16 | u32::from(self.ring.waiting_count)
    }

    pub(crate) fn consume_record(&mut self) {
        self.ring.waiting_count = self.ring.waiting_count.saturating_sub(1);
    }

    pub(crate) fn set_limit(&mut self, sram: Sram<'_>, limit: u32) {
        self.ring.set_limit(sram, limit);
    }

    pub(crate) fn has_pending_reads(&self) -> bool {
        !self.pending_reads.is_empty()
    }

    pub(crate) fn sent_count(&self) -> u16 {
        self.sent_count
    }

    pub(crate) fn acknowledge_sent_packet(&mut self) {
        self.sent_count = self.sent_count.wrapping_sub(1);
    }

    #[inline]
    pub(crate) fn acknowledged_sequence(&self) -> u16 {
        self.acknowledged_sequence
    }

    pub(crate) fn oldest_checksum(&self) -> Sum {
        self.checksums.front().copied().unwrap_or_default()
    }

    pub(crate) fn remove_checksum(&mut self) {
        self.checksums.pop_front();
    }

    pub(crate) fn write_setting(&mut self, setting: u32) {
        if setting >> 28 == SPLIT_SIZE_SETTING {
            self.split_word_count = (setting as usize & 0x7ff).max(1);
        }
    }

    /// Appends `tlp` to the receive ring. `is_for_bar0` tells whether its address is in BAR0.
    pub(crate) fn receive(&mut self, sram: Sram<'_>, tlp: &Tlp<'_>, is_for_bar0: bool) {
        let kind = match tlp {
            Tlp::MemoryWrite { address, .. } if is_for_bar0 && address.high() == 0 => {
                RecordKind::MailboxWrite
            }
            Tlp::MemoryWrite { .. } if is_for_bar0 => RecordKind::LongMailboxWrite,
            _ => RecordKind::OtherTlp,
        };
        let mut record = vec![0; 4];
        tlp.encode(&mut record);
        // The link CRC, which the firmware does not check.
        record.extend([0; 4]);
        let first_word = (kind as u32) << 27 | (record.len() as u32 / 4) << 16;
        record[..4].copy_from_slice(&first_word.to_be_bytes());
        self.ring.push(sram, &mut record);
    }

    /// Takes a `word` that was written to the send register, and returns the number of bytes that it has moved.
    #[inline(never)]
    pub(crate) fn write_send_register(
        &mut self,
        word: u32,
        sram: Sram<'_>,
        ethernet_buffer: &[u8],
        host: &mut dyn Host,
    ) -> Result<usize, FaultCause> {
        let Some(pair) = self.builder.pair_word(word) else { return Ok(0) };
        if word & DESCRIBES_TAG != 0 {
            self.describe_tag(pair);
            return Ok(0);
        }
        let Some(packet) = self.builder.add_segment(pair, sram, ethernet_buffer)? else { return Ok(0) };
        self.sent_count = self.sent_count.wrapping_add(1);
        let packet_len = packet.bytes.len();
        let Some((&[flags, checksum_start, high, low], bytes)) = packet.bytes.split_first_chunk() else {
            return Ok(packet_len);
        };
        let sequence = u16::from_be_bytes([high, low]) & SEQUENCE_MASK;
        // The `ethp` images pace their reads with packets that are numbered one ahead, which the receiver discards.
        if flags & LINK_LAYER_PACKET != 0 || sequence != (self.acknowledged_sequence + 1) & SEQUENCE_MASK {
            return Ok(packet_len);
        }
        let header = bytes.first_chunk().map_or(0, |word| u32::from_be_bytes(*word));
        let tlp = Tlp::parse(bytes).ok_or(FaultCause::MalformedTlp(header))?;
        host.handle_tlp(&tlp);
        let tlp_count = match tlp {
            Tlp::MemoryWrite { address, data, .. } if flags & SPLIT_WRITE != 0 => {
                (address.low() as usize % 4 + data.len()).div_ceil(4 * self.split_word_count).max(1)
            }
            _ => 1,
        };
        self.acknowledged_sequence = (self.acknowledged_sequence + tlp_count as u16) & SEQUENCE_MASK;
        if packet.has_payload && checksum_start != 0 {
            self.checksums.truncate(MAX_CHECKSUMS - 1);
            self.checksums.push_back(Sum::of(packet.bytes.get(checksum_start.into()..).unwrap_or_default()));
        }
        let Tlp::MemoryRead { address, len, tag } = tlp else { return Ok(packet_len) };
        if self.pending_reads.len() == TAG_COUNT {
            return Err(FaultCause::PortOverflow);
        }
        self.pending_reads.push_back((usize::from(tag) % TAG_COUNT, BusAddr(address.0 & !3)));
        self.complete_reads(sram, host);
        Ok(packet_len + len.max(self.tags[usize::from(tag) % TAG_COUNT].kept_len))
    }

    fn describe_tag(&mut self, (pointer, length_word): (u32, u32)) {
        let (tag, word) = (length_word as usize >> 28, length_word as usize);
        if pointer & CANCEL_TAG != 0 {
            self.pending_reads.retain(|(pending_tag, _)| *pending_tag != tag);
        }
        self.tags[tag] = ReadTag {
            buffer_offset: pointer as usize % BUFFER_SIZE,
            checksum_start: word >> 16 & 0xff,
            skipped_len: word >> 13 & 7,
            kept_len: word & MAX_READ_LEN,
        };
    }

    /// Completes read requests in order until `host` has no data, and returns whether it completed any.
    #[inline]
    pub(crate) fn complete_reads(&mut self, sram: Sram<'_>, host: &mut dyn Host) -> bool {
        let pending_count = self.pending_reads.len();
        while let Some(&(tag, address)) = self.pending_reads.front() {
            let ReadTag { buffer_offset, checksum_start, skipped_len, kept_len } = self.tags[tag];
            let data = &mut self.buffer[buffer_offset..][..kept_len];
            if host.read_memory(BusAddr(address.0.wrapping_add(skipped_len as u64)), data).is_pending() {
                break;
            }
            let sum = Sum::of(data.get(checksum_start..).unwrap_or_default()).at_offset(checksum_start);
            if buffer_offset + kept_len > BUFFER_SIZE {
                self.buffer.copy_within(BUFFER_SIZE..buffer_offset + kept_len, 0);
            }
            let first_word = (RecordKind::ReadDone as u32) << 27 | (tag as u32) << 16 | u32::from(sum.0);
            self.ring.push(sram, &mut first_word.to_be_bytes());
            self.pending_reads.pop_front();
        }
        self.pending_reads.len() < pending_count
    }
}
