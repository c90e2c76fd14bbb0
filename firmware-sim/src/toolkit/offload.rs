//! Transmit offload requests, and checksum insertion.

use lanai_protocol::checksum::Sum;
use lanai_protocol::ethernet::{IpHeaders, TransportHeader};

use crate::violation::Rule;

/// The processing of a frame that is being sent. Offsets are from the start of the frame as the driver supplied it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offloads {
    /// The offset of an IPv4 header whose checksum is to be computed.
    pub ipv4_header: Option<usize>,
    /// A TCP or UDP checksum to insert.
    pub checksum: Option<ChecksumRequest>,
    /// Whether an inserted checksum of 0 is stored as 0, instead of as the equivalent 0xffff.
    pub keeps_zero_checksum: bool,
    /// Segmentation, which computes all checksums and so overrides the fields above.
    pub segmentation: Option<Segmentation>,
    /// The offsets that the driver states for `segmentation`. Without them, a tunnelled frame cannot be segmented.
    pub header_offsets: Option<HeaderOffsets>,
    /// Whether every TCP segment keeps the CWR flag, instead of only the first.
    pub repeats_cwr: bool,
    /// The tag control information of an 802.1Q tag to insert.
    pub vlan_tag: Option<u16>,
    /// Whether to pad a short frame to 60 bytes. Segments are always padded.
    pub pads: bool,
}

/// A checksum over the end of a frame. The checksum field must hold the sum of the pseudo-header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChecksumRequest {
    /// The offset at which the summed range starts.
    pub start: usize,
    /// The offset of the checksum field.
    pub field_offset: usize,
}

/// TCP or UDP segmentation offload. The lengths and checksums in the supplied headers are ignored, except
/// as [`HeaderOffsets`] describes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segmentation {
    /// Whether the frame must be TCP rather than UDP.
    pub is_tcp: bool,
    /// The payload bytes in each segment.
    pub mss: usize,
    /// The total length of the Ethernet, IP and transport headers, if the driver states it.
    pub header_len: Option<usize>,
    /// The length of the longest frame that the device sends.
    pub max_frame_len: usize,
}

/// The offsets of the two headers that segmentation updates. Any tunnel headers between them are copied unchanged.
///
/// They apply to a frame with a tunnel, MPLS labels or IPv6 extension headers. Its TCP or UDP checksum field must hold
/// the sum of the pseudo-header without the length, because the outer IP header does not determine that sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeaderOffsets {
    /// The offset of the outer IP header.
    pub ip: usize,
    /// The offset of the inner TCP or UDP header.
    pub transport: usize,
}

impl HeaderOffsets {
    /// Returns whether these offsets apply instead of `parsed`, the result of [`IpHeaders::locate`].
    pub(crate) fn overrides(self, parsed: Option<&IpHeaders>) -> bool {
        let Some((ip, outer)) = parsed.and_then(|ip| Some((ip, ip.transport?))) else { return true };
        let is_udp_tunnel = !outer.is_tcp && outer.payload_offset <= self.transport;
        is_udp_tunnel || (ip.is_v6 && outer.start != ip.addresses.end)
    }

    /// Returns the headers at these offsets, or `None` if they overlap or `frame` does not contain them.
    pub(super) fn locate_headers(self, frame: &[u8], is_tcp: bool) -> Option<IpHeaders> {
        let (is_v6, ip_len, addresses) = match *frame.get(self.ip)? {
            first_byte @ 0x45..=0x4f => (false, usize::from(first_byte & 0xf) * 4, 12..20),
            0x60..=0x6f => (true, 40, 8..40),
            _ => return None,
        };
        let (start, segment) = (self.transport, frame.get(self.transport..)?);
        let (min_len, len) = if is_tcp { (20, usize::from(*segment.get(12)? >> 4) * 4) } else { (8, 8) };
        if start < self.ip + ip_len || !(min_len..=segment.len()).contains(&len) {
            return None;
        }
        let transport =
            Some(TransportHeader { is_tcp, start, payload_offset: start + len, end: frame.len() });
        let addresses = self.ip + addresses.start..self.ip + addresses.end;
        Some(IpHeaders { start: self.ip, is_v6, addresses, transport })
    }
}

/// The reason why a frame's [`Offloads`] cannot be applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages describe the variants and their fields")]
pub enum OffloadError {
    #[error("a checksum offset is outside the frame of {len} bytes")]
    InvalidChecksumOffset { len: usize },
    #[error("the frame of {len} bytes has no IPv4 header at offset {offset}")]
    InvalidIpv4Header { offset: usize, len: usize },
    #[error("a frame to segment must start with Ethernet, IP and {protocol} headers")]
    InvalidHeaders { protocol: &'static str },
    #[error(
        "the request has {stated} bytes of headers, but the Ethernet, IP and transport headers have {actual}"
    )]
    WrongHeaderLen { stated: usize, actual: usize },
    #[error("the MSS is {mss}; it must not be 0 or make frames longer than {max_frame_len} bytes")]
    InvalidMss { mss: usize, max_frame_len: usize },
}

impl OffloadError {
    /// Returns the rule that the driver has violated.
    pub fn rule(&self) -> Rule {
        match self {
            Self::InvalidChecksumOffset { .. } | Self::InvalidIpv4Header { .. } => Rule::BadChecksumOffset,
            _ => Rule::BadSegmentation,
        }
    }
}

pub(super) fn write_field(bytes: &mut [u8], offset: usize, value: &[u8]) {
    bytes[offset..][..value.len()].copy_from_slice(value);
}

pub(super) fn insert_checksum(
    frame: &mut [u8],
    request: ChecksumRequest,
    keeps_zero: bool,
) -> Result<(), OffloadError> {
    let len = frame.len();
    if request.start > len || request.field_offset.saturating_add(2) > len {
        return Err(OffloadError::InvalidChecksumOffset { len });
    }
    let sum = Sum::of(&frame[request.start..]);
    let checksum = if keeps_zero { !sum.0 } else { sum.to_checksum_field() };
    write_field(frame, request.field_offset, &checksum.to_be_bytes());
    Ok(())
}

pub(super) fn insert_ipv4_checksum(frame: &mut [u8], offset: usize) -> Result<(), OffloadError> {
    let error = OffloadError::InvalidIpv4Header { offset, len: frame.len() };
    let first_byte = frame.get(offset).filter(|byte| (0x45..=0x4f).contains(*byte)).ok_or(error)?;
    let header_len = usize::from(first_byte & 0xf) * 4;
    let header = frame.get_mut(offset..offset + header_len).ok_or(error)?;
    write_field(header, 10, &[0, 0]);
    let checksum = !Sum::of(header).0;
    write_field(header, 10, &checksum.to_be_bytes());
    Ok(())
}
