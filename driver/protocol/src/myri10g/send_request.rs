//! Builds the send descriptors for one frame.

use std::ops::Range;

use super::{SAFE_SEND_BOUNDARY, SendDescriptor, SendFlags};
use crate::BusAddr;
use crate::ethernet::Offload;

/// A frame that is contiguous in bus addresses, identified by its start address.
#[derive(Clone, Copy)]
struct ContiguousFrame(BusAddr);

impl ContiguousFrame {
    /// Returns the distance from the frame offset `offset` to the next multiple of `SAFE_SEND_BOUNDARY` in bus
    /// addresses.
    #[inline]
    fn bytes_to_boundary(self, offset: usize) -> usize {
        SAFE_SEND_BOUNDARY - (self.0 + offset).0 as usize % SAFE_SEND_BOUNDARY
    }

    /// Returns the number of descriptors for `range`.
    #[inline]
    fn descriptor_count(self, range: Range<usize>) -> u8 {
        1 + range.len().saturating_sub(self.bytes_to_boundary(range.start)).div_ceil(SAFE_SEND_BOUNDARY) as u8
    }

    #[inline]
    fn split_at_boundaries(self, mut range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        std::iter::from_fn(move || {
            let buffer = range.start..range.end.min(range.start + self.bytes_to_boundary(range.start));
            range.start = buffer.end;
            (!buffer.is_empty()).then_some(buffer)
        })
    }

    #[inline]
    fn build_descriptor(
        self,
        buffer: &Range<usize>,
        field_or_mss: u16,
        count: u8,
        start: u8,
        flags: SendFlags,
    ) -> SendDescriptor {
        SendDescriptor {
            address: (self.0 + buffer.start).0.into(),
            field_or_mss: field_or_mss.into(),
            len: (buffer.len() as u16).into(),
            reserved: 0,
            count,
            checksum_start: start,
            flags: flags.bits(),
        }
    }
}

#[inline]
fn flags_if(condition: bool, flags: SendFlags) -> SendFlags {
    if condition { flags } else { SendFlags::empty() }
}

/// Returns the checksum's `start` offset relative to `buffer`, or 0 if it is in an earlier buffer.
#[inline]
fn relative_checksum_start(buffer: &Range<usize>, start: u8) -> u8 {
    usize::from(start).saturating_sub(buffer.start) as u8
}

/// Returns the descriptor for a frame of `len` bytes at `address` without an offload, if the frame is small and needs
/// only one. This is the fast path of [`build_descriptors`].
#[inline]
pub fn build_single_descriptor(address: BusAddr, len: usize) -> Option<SendDescriptor> {
    let (frame, flags) = (ContiguousFrame(address), SendFlags::PLAIN | SendFlags::FIRST | SendFlags::SMALL);
    (len <= frame.bytes_to_boundary(0).min(SendFlags::MAX_SMALL_LEN))
        .then(|| frame.build_descriptor(&(0..len), 0, 1, 0, flags))
}

/// A TSO header that would be split at an odd offset, for which the firmware can compute wrong TCP checksums.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the TSO header at {address} crosses a send boundary at the odd offset {offset}")]
pub struct OddHeaderSplit {
    /// The start of the frame.
    pub address: BusAddr,
    /// The frame offset of the boundary.
    pub offset: usize,
}

/// Passes the descriptors for the frame of `len` bytes at `address` with `offload` to `emit`, in ring order.
///
/// # Errors
///
/// [`OddHeaderSplit`], before anything is emitted. A frame at an even `address` never fails.
pub fn build_descriptors(
    address: BusAddr,
    len: usize,
    offload: Offload,
    emit: &mut dyn FnMut(SendDescriptor),
) -> Result<(), OddHeaderSplit> {
    let frame = ContiguousFrame(address);
    let (start, field_offset, has_checksum) = match offload {
        Offload::None => (0, 0, false),
        Offload::Checksum { start, field_offset } => (start, field_offset, true),
        Offload::Segment { start, payload_offset, is_v6, mss } => {
            let offset = frame.bytes_to_boundary(0);
            if offset < payload_offset.into() && offset % 2 == 1 {
                return Err(OddHeaderSplit { address, offset });
            }
            build_tso_descriptors(frame, usize::from(payload_offset)..len, start, is_v6, mss.max(1), emit);
            return Ok(());
        }
    };
    for buffer in frame.split_at_boundaries(0..len) {
        let is_first = buffer.start == 0;
        let flags = SendFlags::PLAIN
            | flags_if(is_first, SendFlags::FIRST)
            | flags_if(len <= SendFlags::MAX_SMALL_LEN, SendFlags::SMALL)
            | flags_if(has_checksum, SendFlags::CHECKSUM | flags_if(buffer.start % 2 == 1, SendFlags::ODD));
        let count = if is_first { frame.descriptor_count(0..len) } else { 1 };
        emit(frame.build_descriptor(
            &buffer,
            field_offset.into(),
            count,
            relative_checksum_start(&buffer, start),
            flags,
        ));
    }
    Ok(())
}

fn build_tso_descriptors(
    frame: ContiguousFrame,
    payload: Range<usize>,
    tcp_offset: u8,
    is_v6: bool,
    mss: u16,
    emit: &mut dyn FnMut(SendDescriptor),
) {
    let tcp_header_len = (payload.start as u8).saturating_sub(tcp_offset);
    let start = |buffer: &Range<usize>| {
        if is_v6 { tcp_header_len } else { relative_checksum_start(buffer, tcp_offset) }
    };
    for buffer in frame.split_at_boundaries(0..payload.start) {
        let is_first = buffer.start == 0;
        let flags = SendFlags::SMALL | flags_if(is_first, SendFlags::FIRST);
        let count = if is_first { frame.descriptor_count(0..payload.start) } else { 1 };
        emit(frame.build_descriptor(&buffer, mss, count, start(&buffer), flags));
    }
    for buffer in frame.split_at_boundaries(payload.clone()) {
        let (flags, counted_segment) = tso_payload_flags(&payload, &buffer, mss);
        let size_hint = flags_if(usize::from(mss) <= SendFlags::MAX_SMALL_LEN, SendFlags::SMALL);
        let count = counted_segment.map_or(1, |segment| frame.descriptor_count(segment));
        emit(frame.build_descriptor(&buffer, mss, count, start(&buffer), flags | size_hint));
    }
}

/// Returns the flags, except [`SendFlags::SMALL`], for the non-empty range `buffer` of a TSO `payload`. If a segment
/// starts in `buffer`, also returns the last such segment, whose descriptors the `count` field counts.
pub fn tso_payload_flags(
    payload: &Range<usize>,
    buffer: &Range<usize>,
    mss: u16,
) -> (SendFlags, Option<Range<usize>>) {
    let segment_len = usize::from(mss.max(1));
    let segment_containing = |offset: usize| {
        let first = offset - (offset - payload.start) % segment_len;
        first..payload.end.min(first + segment_len)
    };
    let (first_segment, last_segment) =
        (segment_containing(buffer.start), segment_containing(buffer.end - 1));
    let flags = SendFlags::TSO_PAYLOAD
        | flags_if(first_segment.start == buffer.start, SendFlags::FIRST)
        | flags_if((buffer.start - first_segment.start) % 2 == 1, SendFlags::ODD)
        | flags_if(last_segment.start > buffer.start, SendFlags::TSO_CHOP)
        | flags_if(last_segment.end == payload.end, SendFlags::TSO_LAST);
    (flags, (last_segment.start >= buffer.start).then_some(last_segment))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn build_descriptors_sets_tso_counts_and_flags_by_segment() {
        let offload = Offload::Segment { start: 34, payload_offset: 54, is_v6: false, mss: 1460 };
        let mut descriptors = Vec::new();
        build_descriptors(BusAddr(2048 - 54), 54 + 3548, offload, &mut |descriptor| {
            descriptors.push((descriptor.len.get(), descriptor.count, descriptor.flags))
        })
        .unwrap();
        assert_eq!(descriptors, [(54, 1, 0x03), (2048, 2, 0x33), (1500, 1, 0x39)]);
    }

    #[test]
    fn build_descriptors_fails_only_when_tso_header_splits_at_odd_offset() {
        let offload = Offload::Segment { start: 34, payload_offset: 54, is_v6: false, mss: 1460 };
        for offset in 1..100 {
            let (address, mut descriptor_count) = (BusAddr(2048 - offset as u64), 0);
            let result = build_descriptors(address, 3000, offload, &mut |_| descriptor_count += 1);
            let is_odd_split = offset < 54 && offset % 2 == 1;
            assert_eq!(result.err(), is_odd_split.then_some(OddHeaderSplit { address, offset }));
            assert_eq!(descriptor_count == 0, is_odd_split);
        }
    }
}
