//! The translation of a send request's first descriptor and context into [`Offloads`].

use lanai_protocol::checksum::Sum;
use lanai_protocol::ethernet::{IpHeaders, MIN_FRAME};
use lanai_protocol::intel::descriptor::{Descriptor, tx};

use super::descriptor::{LEGACY_INSERT_CHECKSUM, OffloadContext, Protocol, SendFields, SendFormat};
use super::rules;
use super::settings::FCS_LEN;
use crate::device::DmaError;
use crate::toolkit::{ChecksumRequest, OffloadError, Offloads, Segmentation};
use crate::violation::Rule;

#[derive(Debug, thiserror::Error)]
pub(super) enum RequestError {
    #[error("DTYP must be 2 or 3, and a context descriptor must not be inside a request")]
    InvalidType,
    #[error("the request has {len} bytes; expected at most {max_len}")]
    TooLong { len: usize, max_len: usize },
    #[error("no context descriptor has loaded slot {index}")]
    MissingContext { index: usize },
    #[error("{0}")]
    InconsistentFlags(&'static str),
    #[error("IFCS is clear, but the frame does not end with its FCS")]
    MissingFcs,
    #[error("PAYLEN is {stated}; expected {expected}")]
    WrongPayloadLen { stated: usize, expected: usize },
    #[error("the {field} checksum field holds {actual:#06x}; expected {expected:#06x}, {meaning}")]
    WrongSeed { field: &'static str, actual: u16, expected: u16, meaning: &'static str },
    #[error("padding is disabled, so the driver must pad {len} bytes to {MIN_FRAME}")]
    Unpadded { len: usize },
    #[error(transparent)]
    Offload(#[from] OffloadError),
    #[error(transparent)]
    Dma(#[from] DmaError),
}

impl RequestError {
    pub(super) fn rule(&self) -> Rule {
        match self {
            Self::InvalidType | Self::InconsistentFlags(_) | Self::MissingFcs => Rule::BadFlags,
            Self::TooLong { .. } => Rule::OversizeFrame,
            Self::MissingContext { .. } => rules::MISSING_CONTEXT,
            Self::WrongPayloadLen { .. } => rules::BAD_PAYLOAD_LENGTH,
            Self::WrongSeed { .. } => rules::BAD_CHECKSUM_SEED,
            Self::Unpadded { .. } => Rule::UnpaddedFrame,
            Self::Offload(error) => error.rule(),
            Self::Dma(error) => error.rule,
        }
    }
}

/// One send request whose buffers have been gathered.
pub(super) struct Request<'a> {
    pub(super) first: Descriptor,
    pub(super) bytes: &'a mut Vec<u8>,
    pub(super) is_strict: bool,
    pub(super) pads: bool,
    pub(super) max_frame_len: usize,
}

impl Request<'_> {
    /// Returns the offloads that remain after those that only these NICs have were applied to `bytes`.
    pub(super) fn prepare(mut self, contexts: &[Option<OffloadContext>]) -> Result<Offloads, RequestError> {
        let mut offloads = match self.first.format() {
            SendFormat::Legacy => self.decode_legacy(),
            _ => self.decode_advanced(contexts)?,
        };
        if !self.first.has_command(tx::INSERT_FCS) {
            let (frame, fcs) = self.bytes.split_last_chunk::<FCS_LEN>().ok_or(RequestError::MissingFcs)?;
            if self.is_strict && crc32fast::hash(frame).to_le_bytes() != *fcs {
                return Err(RequestError::MissingFcs);
            }
            self.bytes.truncate(frame.len());
        }
        let len = self.bytes.len();
        if self.is_strict && !self.pads && len < MIN_FRAME && offloads.segmentation.is_none() {
            return Err(RequestError::Unpadded { len });
        }
        offloads.pads = self.pads;
        Ok(offloads)
    }

    fn decode_legacy(&self) -> Offloads {
        let [_, _, field_offset, _] = self.first.first.to_bytes().map(usize::from);
        let ([_, start, ..], tag) = (self.first.second.to_bytes(), (self.first.second.get() >> 16) as u16);
        let checksum = ChecksumRequest { start: start.into(), field_offset };
        Offloads {
            checksum: self.first.has_command(LEGACY_INSERT_CHECKSUM).then_some(checksum),
            vlan_tag: self.first.has_command(tx::INSERT_VLAN).then_some(tag),
            ..Offloads::default()
        }
    }

    fn decode_advanced(&mut self, contexts: &[Option<OffloadContext>]) -> Result<Offloads, RequestError> {
        let (first, mut offloads) = (self.first, Offloads::default());
        if !first.has_command(tx::INSERT_VLAN | tx::SEGMENT)
            && !first.has_option(tx::INSERT_IP_CHECKSUM | tx::INSERT_CHECKSUM)
        {
            return self.check_payload_len(0).map(|()| offloads);
        }
        let index = first.context_index();
        let context = contexts[index % contexts.len()].ok_or(RequestError::MissingContext { index })?;
        let OffloadContext { transport_start: start, payload_start, mss, protocol, .. } = context;
        offloads.vlan_tag = first.has_command(tx::INSERT_VLAN).then_some(context.vlan_tag);
        offloads.ipv4_header = first.has_option(tx::INSERT_IP_CHECKSUM).then_some(context.ip_start);
        match protocol {
            Protocol::Tcp | Protocol::Udp if first.has_command(tx::SEGMENT) => {
                let (is_tcp, max_frame_len) = (protocol == Protocol::Tcp, self.max_frame_len);
                offloads.header_offsets = Some(context.header_offsets());
                offloads.segmentation =
                    Some(Segmentation { is_tcp, mss, header_len: Some(payload_start), max_frame_len });
            }
            _ if first.has_command(tx::SEGMENT) => {
                return Err(RequestError::InconsistentFlags("TSE needs a TCP or UDP context"));
            }
            _ if !first.has_option(tx::INSERT_CHECKSUM) => {}
            Protocol::Tcp => offloads.checksum = Some(ChecksumRequest { start, field_offset: start + 16 }),
            Protocol::Udp => offloads.checksum = Some(ChecksumRequest { start, field_offset: start + 6 }),
            Protocol::Sctp => self.insert_sctp_crc(start)?,
            Protocol::Reserved => {
                return Err(RequestError::InconsistentFlags("TXSM needs a TCP, UDP or SCTP context"));
            }
        }
        self.check_payload_len(if first.has_command(tx::SEGMENT) { payload_start } else { 0 })?;
        if self.is_strict {
            self.check_checksum_setup(&context)?;
        }
        Ok(offloads)
    }

    fn insert_sctp_crc(&mut self, start: usize) -> Result<(), OffloadError> {
        let (len, field) = (self.bytes.len(), start + 8..start + 12);
        self.bytes.get_mut(field.clone()).ok_or(OffloadError::InvalidChecksumOffset { len })?.fill(0);
        let crc = crc32c::crc32c(&self.bytes[start..]);
        self.bytes[field].copy_from_slice(&crc.to_le_bytes());
        Ok(())
    }

    fn check_payload_len(&self, header_len: usize) -> Result<(), RequestError> {
        let (stated, expected) = (self.first.payload_len(), self.bytes.len().saturating_sub(header_len));
        if self.is_strict && stated != expected {
            return Err(RequestError::WrongPayloadLen { stated, expected });
        }
        Ok(())
    }

    /// The model computes these checksums from the headers, but the real NIC relies on the flags and the seeds.
    fn check_checksum_setup(&self, context: &OffloadContext) -> Result<(), RequestError> {
        let (inserts_ip, segments) =
            (self.first.has_option(tx::INSERT_IP_CHECKSUM), self.first.has_command(tx::SEGMENT));
        if inserts_ip && !context.is_ipv4 {
            return Err(RequestError::InconsistentFlags("IXSM needs an IPv4 context"));
        }
        if !inserts_ip && !segments {
            return Ok(());
        }
        let Some(ip) = IpHeaders::locate(self.bytes) else { return Ok(()) };
        if segments && (!self.first.has_option(tx::INSERT_CHECKSUM) || inserts_ip == ip.is_v6) {
            return Err(RequestError::InconsistentFlags("TSE needs TXSM, and IXSM exactly for IPv4"));
        }
        let check_seed = |field, offset: usize, expected: Sum, meaning| {
            let actual = Sum::of(&self.bytes[offset..][..2]);
            // One's complement arithmetic has two zeros.
            if actual.0 % 0xffff == expected.0 % 0xffff {
                return Ok(());
            }
            Err(RequestError::WrongSeed { field, actual: actual.0, expected: expected.0, meaning })
        };
        let uses_offsets = segments && context.header_offsets().overrides(Some(&ip));
        if !ip.is_v6 && ip.start == context.ip_start {
            // The NIC sums IPLEN bytes, which include any tunnel headers.
            let header_end = ip.start + usize::from(self.bytes[ip.start] & 0xf) * 4;
            let (expected, meaning) = match self.bytes.get(header_end..context.transport_start) {
                Some(tunnel) if uses_offsets => {
                    (Sum(!Sum::of(tunnel).0), "the complement of the tunnel headers' sum")
                }
                _ => (Sum(0), "as IXSM is set"),
            };
            check_seed("IPv4", ip.start + 10, expected, meaning)?;
        }
        // With a tunnel or a routing header, the pseudo-header has other addresses.
        match ip.transport.filter(|_| segments && !uses_offsets) {
            Some(transport) => {
                let expected = ip.pseudo_header_sum(self.bytes, transport.is_tcp, 0);
                let meaning = "the sum of the pseudo-header without its length";
                check_seed("transport", transport.checksum_offset(), expected, meaning)
            }
            None => Ok(()),
        }
    }
}
