//! The Ethernet port. It only moves bytes: filtering, checksums and segmentation are the firmware's work.

use std::collections::VecDeque;

use lanai_hal::Span;

use crate::fault::FaultCause;
use crate::host::Host;
use crate::packet::PacketBuilder;
use crate::registers::Status;
use crate::sram::{Sram, write_wrapping};

const BUFFER_SIZE: usize = 48 << 10;
/// The address of the buffer's copy in SRAM, which is where the processor can read it.
const MIRROR_ADDRESS: usize = 0x1f_4000;
const RECORD_HEADER_LEN: usize = 8;
const RECORD_ALIGNMENT: usize = 16;
const FCS_LEN: usize = 4;
/// The bit of a length word that gives the frame a wrong FCS, so that no receiver accepts it.
const SPOIL_FRAME: u32 = 1 << 29;
/// More than the shortest frames that fit in the PCIe buffer.
const MAX_HELD_FRAMES: usize = 1024;

/// The reason why the port did not accept a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReceiveError {
    /// The firmware has not enabled the port.
    #[error("the Ethernet port is disabled")]
    Disabled,
    /// The firmware has not consumed enough of the earlier frames.
    #[error("the Ethernet buffer is full")]
    BufferFull,
}

pub(crate) struct EthernetPort {
    is_enabled: bool,
    is_link_up: bool,
    was_link_down: bool,
    /// A ring of received frames, each after a record header.
    buffer: Box<[u8]>,
    write_offset: usize,
    limit: usize,
    waiting_count: u16,
    drop_count: u16,
    builder: PacketBuilder,
    /// The frames that wait for the link, oldest first.
    held_frames: VecDeque<Vec<u8>>,
    sent_count: u16,
}

impl EthernetPort {
    pub(crate) fn new() -> EthernetPort {
        EthernetPort {
            is_enabled: false,
            is_link_up: true,
            was_link_down: true,
            buffer: vec![0; BUFFER_SIZE].into(),
            write_offset: 0,
            limit: 0,
            waiting_count: 0,
            drop_count: 0,
            builder: PacketBuilder::default(),
            held_frames: VecDeque::new(),
            sent_count: 0,
        }
    }

    #[inline]
    pub(crate) fn buffer(&self) -> &[u8] {
        &self.buffer
    }

    #[inline]
    pub(crate) fn status(&self) -> Status {
        let mut status = Status::empty();
        status.set(Status::LINK_WAS_DOWN, self.was_link_down);
        status.set(Status::FRAME_SENT, self.sent_count != 0);
        status.set(Status::FRAME_WAITING, self.waiting_count != 0);
        status
    }

    pub(crate) fn set_enabled(&mut self, is_enabled: bool) {
        self.is_enabled = is_enabled;
        if !is_enabled {
            (self.write_offset, self.waiting_count, self.was_link_down) = (0, 0, true);
        }
    }

    /// Sets the link state, and returns whether it has changed.
    pub(crate) fn set_link_up(&mut self, is_up: bool) -> bool {
        self.was_link_down |= !is_up;
        std::mem::replace(&mut self.is_link_up, is_up) != is_up
    }

    pub(crate) fn acknowledge_link_down(&mut self) {
        self.was_link_down = !(self.is_link_up && self.is_enabled);
    }

    pub(crate) fn waiting_register(&self) -> u32 {
        (self.write_offset as u32) << 16 | u32::from(self.waiting_count)
    }

    pub(crate) fn consume_frame(&mut self) {
        self.waiting_count = self.waiting_count.saturating_sub(1);
    }

    /// Returns the limit without bits 3:0. The vendor's firmware writes them as 6, and frees the record of a dropped
    /// frame only if the limit reads as that record's offset.
    pub(crate) fn limit(&self) -> u32 {
        self.limit as u32
    }

    pub(crate) fn set_limit(&mut self, limit: u32) {
        self.limit = (limit as usize & 0xfff0) % BUFFER_SIZE;
    }

    pub(crate) fn drop_count(&self) -> u16 {
        self.drop_count
    }

    pub(crate) fn clear_drop_count(&mut self) {
        self.drop_count = 0;
    }

    pub(crate) fn sent_count(&self) -> u16 {
        self.sent_count
    }

    pub(crate) fn acknowledge_sent_frame(&mut self) {
        self.sent_count = self.sent_count.saturating_sub(1);
    }

    /// Returns whether the record of a frame of `frame_len` bytes would end before the limit.
    pub(crate) fn has_capacity(&self, frame_len: usize) -> bool {
        let used_len = (self.write_offset + BUFFER_SIZE - self.limit) % BUFFER_SIZE;
        used_len + record_len(frame_len) < BUFFER_SIZE
    }

    /// Stores the frame that consists of `parts` in the buffer and its mirror. The FCS bytes are not written.
    pub(crate) fn receive(&mut self, sram: Sram<'_>, parts: &[Span<'_>]) -> Result<(), ReceiveError> {
        let frame_len = parts.iter().map(|part| part.len()).sum();
        if !self.is_enabled {
            return Err(ReceiveError::Disabled);
        }
        if !self.has_capacity(frame_len) {
            self.drop_count = self.drop_count.saturating_add(1);
            return Err(ReceiveError::BufferFull);
        }
        let (buffer, mirror) = (Span::from(&mut *self.buffer), sram.span().at(MIRROR_ADDRESS, BUFFER_SIZE));
        let (start, len) = (self.write_offset, record_len(frame_len));
        buffer.write(start, &((frame_len + FCS_LEN) as u64).to_be());
        let mut offset = start + RECORD_HEADER_LEN;
        for part in parts {
            write_wrapping(buffer, offset, *part);
            offset = (offset + part.len()) % BUFFER_SIZE;
        }
        // The mirror is copied from the buffer, because the sender can still change `parts`.
        let first_len = len.min(BUFFER_SIZE - start);
        mirror.slice_from(start).copy_from(buffer.at(start, first_len));
        if first_len < len {
            mirror.copy_from(buffer.at(0, len - first_len));
        }
        self.write_offset = (start + len) % BUFFER_SIZE;
        self.waiting_count = self.waiting_count.saturating_add(1);
        Ok(())
    }

    /// Takes a `word` that was written to the send register, and returns the length of the frame that it completes.
    #[inline(never)]
    pub(crate) fn write_send_register(
        &mut self,
        word: u32,
        sram: Sram<'_>,
        pcie_buffer: &[u8],
        host: &mut dyn Host,
    ) -> Result<usize, FaultCause> {
        let Some(pair) = self.builder.pair_word(word) else { return Ok(0) };
        let Some(frame) = self.builder.add_segment(pair, sram, pcie_buffer)? else { return Ok(0) };
        if word & SPOIL_FRAME != 0 || (self.held_frames.is_empty() && host.send_frame(frame.bytes).is_ready())
        {
            self.sent_count = self.sent_count.wrapping_add(1);
        } else if self.held_frames.len() < MAX_HELD_FRAMES {
            self.held_frames.push_back(frame.bytes.to_vec());
        } else {
            return Err(FaultCause::PortOverflow);
        }
        Ok(frame.bytes.len())
    }

    /// Offers the held frames to `host` again, and returns whether it took any.
    #[inline]
    pub(crate) fn send_held_frames(&mut self, host: &mut dyn Host) -> bool {
        let held_count = self.held_frames.len();
        while self.held_frames.pop_front_if(|frame| host.send_frame(frame).is_ready()).is_some() {
            self.sent_count = self.sent_count.wrapping_add(1);
        }
        self.held_frames.len() < held_count
    }
}

fn record_len(frame_len: usize) -> usize {
    (RECORD_HEADER_LEN + frame_len + FCS_LEN).next_multiple_of(RECORD_ALIGNMENT)
}
