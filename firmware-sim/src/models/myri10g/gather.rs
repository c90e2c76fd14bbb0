//! Send requests with several descriptors or an offload, which are validated and gathered into a staging buffer.
//!
//! Reports use the term of the rule names: a *piece* is one descriptor of a request, with its buffer.

use std::ops::Range;

use lanai_protocol::ethernet::IpHeaders;
use lanai_protocol::myri10g::{
    MAX_FRAME_LEN, MAX_SEND_DESCRIPTORS, SendDescriptor, SendFlags, tso_payload_flags,
};
use lanai_protocol::pci::Access;

use super::rings::{SendRing, is_within_boundary};
use super::rules;
use crate::device::{DeviceContext, DmaError, TxPort};
use crate::frame::Frame;
use crate::toolkit::{ChecksumRequest, Gatherer, OffloadError, Offloads, Segmentation};
use crate::violation::Rule;

/// The maximum total length of the Ethernet, IP and TCP headers of a TSO request.
pub(super) const MAX_HEADER_BYTES: usize = 1022;
const UDP_CHECKSUM_OFFSET: usize = 6;

#[derive(Debug, thiserror::Error)]
enum RequestError {
    #[error("a request has at most {MAX_SEND_DESCRIPTORS} descriptors")]
    TooManyDescriptors,
    #[error("the count must be from 1 to {MAX_SEND_DESCRIPTORS}")]
    InvalidCount,
    #[error("the request was published before this descriptor was written")]
    Unpublished,
    #[error("of the flags {mask:#04x}, piece {index} needs {expected:#04x}")]
    InvalidFlags { index: usize, mask: u8, expected: u8 },
    #[error("the descriptor's length is 0")]
    EmptyDescriptor,
    #[error("a piece crosses a multiple of {boundary}")]
    CrossesBoundary { boundary: usize },
    #[error("a frame of {len} bytes is longer than {MAX_FRAME_LEN}")]
    FrameTooLong { len: usize },
    #[error("the TSO headers have {len} bytes; the limit is {MAX_HEADER_BYTES}")]
    HeadersTooLong { len: usize },
    #[error("the TSO header is split at the odd offset {offset}")]
    OddHeaderSplit { offset: usize },
    #[error("the TCP checksum field holds {actual:#06x}; it must hold the pseudo-header sum {expected:#06x}")]
    InvalidTsoSeed { actual: u16, expected: u16 },
    #[error("every descriptor must repeat the MSS, {mss}")]
    InconsistentMss { mss: u16 },
    #[error("payload bytes {range:?} need the flags {expected:#04x}")]
    InvalidTsoFlags { range: Range<usize>, expected: u8 },
    #[error("payload bytes {range:?} need the count {expected}")]
    InvalidTsoCount { range: Range<usize>, expected: usize },
    #[error(transparent)]
    Offload(OffloadError),
    #[error(transparent)]
    Dma(DmaError),
}

impl RequestError {
    fn rule(&self) -> Rule {
        match self {
            Self::TooManyDescriptors | Self::InvalidCount | Self::InvalidTsoCount { .. } => {
                rules::BAD_PIECE_COUNT
            }
            Self::Unpublished => Rule::HalfWrittenRequest,
            Self::InvalidFlags { .. } | Self::InvalidTsoFlags { .. } => Rule::BadFlags,
            Self::EmptyDescriptor => rules::EMPTY_PIECE,
            Self::CrossesBoundary { .. } => rules::CROSSED_BOUNDARY,
            Self::FrameTooLong { .. } => Rule::OversizeFrame,
            Self::Offload(error) => error.rule(),
            Self::OddHeaderSplit { .. }
            | Self::InconsistentMss { .. }
            | Self::InvalidTsoSeed { .. }
            | Self::HeadersTooLong { .. } => Rule::BadSegmentation,
            Self::Dma(error) => error.rule,
        }
    }
}

/// A result whose error includes the index of the offending descriptor in its request.
type Result<T> = std::result::Result<T, (usize, RequestError)>;

fn total_len(descriptors: &[SendDescriptor]) -> usize {
    descriptors.iter().map(|descriptor| usize::from(descriptor.len.get())).sum()
}

/// The staging buffers for the request at the head of a send ring.
#[derive(Default)]
pub(super) struct RequestReader {
    /// Copies of the descriptors that have been read.
    descriptors: Vec<SendDescriptor>,
    gatherer: Gatherer,
    has_ndis_tso_style: bool,
}

impl RequestReader {
    /// Selects whether the sum in a TSO request's checksum field excludes the length.
    pub(super) fn set_tso_style(&mut self, is_ndis: bool) {
        self.has_ndis_tso_style = is_ndis;
    }

    /// Sends the request at the head of `ring`. Returns `false` if its reads are pending or it violates a rule.
    pub(super) fn send_request(
        &mut self,
        context: &DeviceContext,
        tx: &mut dyn TxPort,
        ring: &mut SendRing,
        boundary: usize,
    ) -> bool {
        self.descriptors.clear();
        let result = self.read_first_group(ring, boundary).and_then(|first| {
            if first.flags().contains(SendFlags::PLAIN) {
                self.send_frame(context, tx, first)
            } else {
                self.send_tso(context, tx, ring, boundary, first)
            }
        });
        if let Err((index, error)) = result {
            let (slot, descriptor) = (ring.slot_index(index), self.descriptors[index]);
            context.fail(error.rule(), format_args!("{ring}, slot {slot}: {error} ({descriptor})"));
            return false;
        }
        ring.consume(self.descriptors.len());
        true
    }

    /// Reads the next descriptor, whose flags within `mask` must be `expected`.
    fn read_next(
        &mut self,
        ring: &SendRing,
        boundary: usize,
        mask: SendFlags,
        expected: SendFlags,
    ) -> Result<SendDescriptor> {
        let index = self.descriptors.len();
        let descriptor = ring.peek(index);
        self.descriptors.push(descriptor);
        let error = if index >= MAX_SEND_DESCRIPTORS {
            RequestError::TooManyDescriptors
        } else if descriptor.flags == 0 {
            RequestError::Unpublished
        } else if descriptor.flags() & mask != expected {
            RequestError::InvalidFlags { index, mask: mask.bits(), expected: expected.bits() }
        } else if descriptor.len == 0 {
            RequestError::EmptyDescriptor
        } else if !is_within_boundary(&descriptor, boundary) {
            RequestError::CrossesBoundary { boundary }
        } else {
            return Ok(descriptor);
        };
        Err((index, error))
    }

    /// Reads the descriptors of a frame, or of a TSO request's headers, and returns the first.
    fn read_first_group(&mut self, ring: &SendRing, boundary: usize) -> Result<SendDescriptor> {
        let mask = SendFlags::FIRST | SendFlags::TSO_PAYLOAD;
        let first = self.read_next(ring, boundary, mask, SendFlags::FIRST)?;
        if !(1..=MAX_SEND_DESCRIPTORS).contains(&first.count.into()) {
            return Err((0, RequestError::InvalidCount));
        }
        for _ in 1..first.count {
            self.read_next(ring, boundary, mask | SendFlags::PLAIN, first.flags() & SendFlags::PLAIN)?;
        }
        Ok(first)
    }

    /// Reads all buffers, and sends their contents with `offloads`.
    fn gather_and_send(
        &mut self,
        context: &DeviceContext,
        tx: &mut dyn TxPort,
        offloads: Offloads,
    ) -> Result<()> {
        self.gatherer.clear();
        let mut result = Ok(());
        for (index, descriptor) in self.descriptors.iter().enumerate() {
            let read = self.gatherer.append(context, descriptor.address(), descriptor.len.get().into());
            result = result.and(read.map_err(|error| (index, RequestError::Dma(error))));
        }
        result?;
        if context.is_strict() && offloads.segmentation.is_some() {
            self.validate_tso_seed()?;
        }
        self.gatherer
            .send(context, tx, &offloads)
            .map(drop)
            .map_err(|error| (0, RequestError::Offload(error)))
    }

    fn send_frame(
        &mut self,
        context: &DeviceContext,
        tx: &mut dyn TxPort,
        first: SendDescriptor,
    ) -> Result<()> {
        let (len, needs_checksum) =
            (total_len(&self.descriptors), first.flags().contains(SendFlags::CHECKSUM));
        if len > MAX_FRAME_LEN {
            return Err((0, RequestError::FrameTooLong { len }));
        }
        let are_adjacent =
            |pair: &[SendDescriptor]| pair[0].address() + pair[0].len.get().into() == pair[1].address();
        if !needs_checksum
            && self.descriptors.windows(2).all(are_adjacent)
            && let Some(frame) = context.dma().span(first.address(), len, Access::READ).and_then(Frame::new)
        {
            tx.send(&[frame]);
            return Ok(());
        }
        let (start, field_offset) =
            (usize::from(first.checksum_start), usize::from(first.field_or_mss.get()));
        let checksum = needs_checksum.then_some(ChecksumRequest { start, field_offset });
        // In UDP, which is recognized by the position of its checksum, 0 would mean that there is no checksum.
        let keeps_zero_checksum = field_offset != start + UDP_CHECKSUM_OFFSET;
        self.gather_and_send(context, tx, Offloads { checksum, keeps_zero_checksum, ..Offloads::default() })
    }

    fn send_tso(
        &mut self,
        context: &DeviceContext,
        tx: &mut dyn TxPort,
        ring: &SendRing,
        boundary: usize,
        first: SendDescriptor,
    ) -> Result<()> {
        let (header_len, mss) = (total_len(&self.descriptors), first.field_or_mss.get());
        let mut read_payload =
            || self.read_next(ring, boundary, SendFlags::TSO_PAYLOAD, SendFlags::TSO_PAYLOAD);
        let mut descriptor = read_payload()?;
        while !descriptor.flags().contains(SendFlags::TSO_LAST) {
            descriptor = read_payload()?;
        }
        for _ in 1..descriptor.count {
            read_payload()?;
        }
        if context.is_strict() && mss != 0 {
            self.validate_header_splits(first.count.into())?;
            self.validate_tso_payload(first.count.into(), mss)?;
        }
        if header_len > MAX_HEADER_BYTES {
            return Err((0, RequestError::HeadersTooLong { len: header_len }));
        }
        let (mss, header_len) = (mss.into(), Some(header_len));
        let segmentation = Some(Segmentation { is_tcp: true, mss, header_len, max_frame_len: MAX_FRAME_LEN });
        self.gather_and_send(context, tx, Offloads { segmentation, repeats_cwr: true, ..Offloads::default() })
    }

    /// The model computes each checksum from the headers, but the real firmware starts from the checksum field.
    fn validate_tso_seed(&self) -> Result<()> {
        let frame = self.gatherer.bytes();
        let Some(ip @ IpHeaders { transport: Some(tcp), .. }) = IpHeaders::locate(frame) else {
            return Ok(());
        };
        let len = if self.has_ndis_tso_style { 0 } else { frame.len() - tcp.start };
        let expected = ip.pseudo_header_sum(frame, true, len).0;
        let actual = u16::from_be_bytes([0, 1].map(|index| frame[tcp.checksum_offset() + index]));
        // 0 and 0xffff are the same one's complement number.
        let is_valid = !tcp.is_tcp || actual % u16::MAX == expected % u16::MAX;
        if is_valid { Ok(()) } else { Err((0, RequestError::InvalidTsoSeed { actual, expected })) }
    }

    /// Myricom's firmware can compute wrong TCP checksums if a header descriptor starts at an odd frame offset.
    fn validate_header_splits(&self, header_count: usize) -> Result<()> {
        let mut offset = 0;
        for (index, descriptor) in self.descriptors[..header_count].iter().enumerate() {
            if offset % 2 == 1 {
                return Err((index, RequestError::OddHeaderSplit { offset }));
            }
            offset += usize::from(descriptor.len.get());
        }
        Ok(())
    }

    /// The model segments by the MSS alone, but the real firmware relies on the payload descriptors' flags and counts.
    fn validate_tso_payload(&self, header_count: usize, mss: u16) -> Result<()> {
        let (mut ranges, mut payload_len) = (Vec::new(), 0);
        for descriptor in &self.descriptors[header_count..] {
            let start = payload_len;
            payload_len += usize::from(descriptor.len.get());
            ranges.push(start..payload_len);
        }
        let count_overlapping = |segment: Range<usize>| {
            ranges.iter().filter(|range| range.start < segment.end && segment.start < range.end).count()
        };
        for (index, range) in (header_count..).zip(ranges.iter().cloned()) {
            let descriptor = self.descriptors[index];
            let (expected_flags, counted_segment) = tso_payload_flags(&(0..payload_len), &range, mss);
            let expected_count = counted_segment.map_or(1, count_overlapping);
            if descriptor.field_or_mss != mss {
                return Err((index, RequestError::InconsistentMss { mss }));
            } else if descriptor.flags().difference(SendFlags::SMALL) != expected_flags {
                return Err((
                    index,
                    RequestError::InvalidTsoFlags { range, expected: expected_flags.bits() },
                ));
            } else if usize::from(descriptor.count) != expected_count {
                return Err((index, RequestError::InvalidTsoCount { range, expected: expected_count }));
            }
        }
        Ok(())
    }
}
