//! The assembly of an outgoing packet from pairs of register writes, which is the same in both ports.

use crate::fault::FaultCause;
use crate::sram::Sram;

/// The bit of a pointer that selects a port's buffer instead of SRAM.
pub(crate) const BUFFER_FLAG: u32 = 1 << 31;
/// The bit of a length word that ends the packet.
const LAST_SEGMENT: u32 = 1 << 28;
const MAX_PACKET_LEN: usize = 1 << 16;
const MAX_PAYLOAD_SEGMENTS: usize = 64;

/// Appends the `len` bytes at `pointer` in the ring `buffer` to `bytes`.
#[inline]
pub(crate) fn append_wrapping(
    bytes: &mut Vec<u8>,
    buffer: &[u8],
    pointer: u32,
    len: u32,
) -> Result<(), FaultCause> {
    if len as usize > buffer.len() {
        return Err(FaultCause::WildTransfer { address: pointer, len });
    }
    let offset = usize::from(pointer as u16);
    let tail = &buffer[offset.checked_sub(buffer.len()).unwrap_or(offset)..];
    let first_len = tail.len().min(len as usize);
    bytes.extend_from_slice(&tail[..first_len]);
    if first_len < len as usize {
        bytes.extend_from_slice(&buffer[..len as usize - first_len]);
    }
    Ok(())
}

/// A packet whose last segment has been written.
pub(crate) struct Packet<'a> {
    pub(crate) bytes: &'a mut [u8],
    /// Some of `bytes` are from the other port's buffer.
    pub(crate) has_payload: bool,
}

#[derive(Default)]
pub(crate) struct PacketBuilder {
    /// The first word of an incomplete pair.
    pointer: Option<u32>,
    /// The pointer and the length of each segment in the other port's buffer.
    payload: Vec<(u32, u32)>,
    bytes: Vec<u8>,
    /// `bytes` holds the previous packet.
    is_complete: bool,
}

impl PacketBuilder {
    /// Takes a written `word`, and returns the pointer and the length word if it completes a pair.
    #[inline]
    pub(crate) fn pair_word(&mut self, word: u32) -> Option<(u32, u32)> {
        let pointer = self.pointer.take();
        self.pointer = pointer.is_none().then_some(word);
        Some((pointer?, word))
    }

    /// Adds a segment, and returns the packet if it is the last. Segments in `buffer` go after those in SRAM.
    #[inline]
    pub(crate) fn add_segment(
        &mut self,
        (pointer, length_word): (u32, u32),
        sram: Sram<'_>,
        buffer: &[u8],
    ) -> Result<Option<Packet<'_>>, FaultCause> {
        if std::mem::take(&mut self.is_complete) {
            self.bytes.clear();
            self.payload.clear();
        }
        let len = length_word & 0xffff;
        if pointer & BUFFER_FLAG == 0 {
            sram.range(pointer, len)?.append_to(&mut self.bytes);
        } else {
            self.payload.push((pointer, len));
        }
        let payload_len: usize = self.payload.iter().map(|(_, len)| *len as usize).sum();
        if self.bytes.len() + payload_len > MAX_PACKET_LEN || self.payload.len() > MAX_PAYLOAD_SEGMENTS {
            return Err(FaultCause::PortOverflow);
        }
        if length_word & LAST_SEGMENT == 0 {
            return Ok(None);
        }
        for &(pointer, len) in &self.payload {
            append_wrapping(&mut self.bytes, buffer, pointer, len)?;
        }
        self.is_complete = true;
        Ok(Some(Packet { bytes: &mut self.bytes, has_payload: !self.payload.is_empty() }))
    }
}
