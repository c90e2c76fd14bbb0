//! The receive write-back: packet type, RSS hash, checksum status, length and VLAN tag.

use lanai_protocol::checksum::Sum;
use lanai_protocol::intel::descriptor::rx::{self, ErrorBits};
use lanai_protocol::intel::descriptor::{DONE, Descriptor};

use super::settings::{HASH_TYPES, Settings};
use crate::frame::Frame;
use crate::toolkit::{HeaderBuffer, Headers, PlainIpv4, Toeplitz};

const PACKET_TYPE_IPV4: u32 = 1 << 4;
const PACKET_TYPE_IPV6: u32 = 1 << 6;
const PACKET_TYPE_TCP: u32 = 1 << 8;

/// The part of a write-back that describes the frame. Only the frame's last descriptor has it.
#[derive(Clone, Copy, Default)]
pub(super) struct FrameReport {
    /// The packet type and the RSS type.
    types: u32,
    hash: u32,
    status: u32,
    vlan_tag: u16,
}

const NON_IP_REPORT: FrameReport = FrameReport { types: 0, hash: 0, status: rx::END_OF_PACKET, vlan_tag: 0 };

impl FrameReport {
    pub(super) fn with_vlan_tag(self, vlan_tag: u16) -> FrameReport {
        FrameReport { status: self.status | rx::VLAN_PRESENT, vlan_tag, ..self }
    }

    /// Returns the write-back for `posted`, in whose buffer the NIC has stored `len` bytes.
    #[inline]
    pub(super) fn to_write_back(self, posted: &Descriptor, len: usize, is_legacy: bool) -> Descriptor {
        let (status, tag) = (self.status | DONE, u32::from(self.vlan_tag) << 16);
        if is_legacy {
            std::hint::cold_path();
            // This format has only the first byte of the status and the last byte of the errors.
            return Descriptor::new(
                posted.address.get(),
                len as u32,
                status & 0xff | status >> 24 << 8 | tag,
            );
        }
        Descriptor::new(u64::from(self.hash) << 32 | u64::from(self.types), status, len as u32 | tag)
    }
}

/// Parses received frames, for RSS and for their write-backs.
pub(super) struct Classifier {
    toeplitz: Toeplitz,
    errors: ErrorBits,
    buffer: HeaderBuffer,
}

impl Classifier {
    pub(super) fn new(errors: ErrorBits) -> Classifier {
        Classifier { toeplitz: Toeplitz::default(), errors, buffer: HeaderBuffer::default() }
    }

    pub(super) fn set_rss_key(&mut self, key: &[u8]) {
        self.toeplitz.set_key(key);
    }

    /// Returns the receive queue of `frame`.
    #[inline]
    pub(super) fn select_queue(&mut self, settings: &Settings, frame: &Frame<'_>) -> u8 {
        let headers = Headers::parse(frame, &mut self.buffer);
        let hash = headers.and_then(|headers| self.toeplitz.hash(&headers, settings.rss.hash_types));
        hash.and_then(|(hash, _)| settings.rss.table.get(hash as usize & 0x7f).copied()).unwrap_or(0)
    }

    /// Describes `frame`, whose Ethernet payload has `sum`.
    #[inline(always)]
    pub(super) fn describe_frame(&mut self, settings: &Settings, frame: &Frame<'_>, sum: Sum) -> FrameReport {
        if !settings.rss.reports_hash
            && let Some(PlainIpv4 { is_tcp, is_ip_valid, is_transport_valid }) = PlainIpv4::verify(frame, sum)
        {
            let types = PACKET_TYPE_IPV4 | get_transport_type(is_tcp);
            return self.create_report(settings, types, Some(is_ip_valid), is_transport_valid);
        }
        if Headers::can_parse(frame) { self.describe_any_frame(settings, frame, sum) } else { NON_IP_REPORT }
    }

    #[inline(never)]
    fn describe_any_frame(&mut self, settings: &Settings, frame: &Frame<'_>, sum: Sum) -> FrameReport {
        let Some(headers) = Headers::parse(frame, &mut self.buffer) else { return NON_IP_REPORT };
        let hash =
            self.toeplitz.hash(&headers, settings.rss.hash_types).filter(|_| settings.rss.reports_hash);
        let hash_type = hash.and_then(|(_, hash_type)| HASH_TYPES.iter().find(|entry| entry.0 == hash_type));
        let types = hash_type.map_or(0, |entry| entry.2)
            | headers.ip().transport.map_or(0, |transport| get_transport_type(transport.is_tcp))
            | if headers.ip().is_v6 { PACKET_TYPE_IPV6 } else { PACKET_TYPE_IPV4 };
        let (is_ip_valid, is_transport_valid) =
            (headers.verify_ipv4_checksum(), headers.verify_transport_checksum(frame, sum));
        let report = self.create_report(settings, types, is_ip_valid, is_transport_valid);
        FrameReport { hash: hash.map_or(0, |(hash, _)| hash), ..report }
    }

    #[inline(always)]
    fn create_report(
        &self,
        settings: &Settings,
        types: u32,
        is_ip_valid: Option<bool>,
        is_transport_valid: Option<bool>,
    ) -> FrameReport {
        let mut status = rx::END_OF_PACKET;
        if let Some(is_valid) = is_ip_valid.filter(|_| settings.verifies_ip_checksum) {
            status |= rx::IP_CHECKSUM_CHECKED | if is_valid { 0 } else { self.errors.ip_checksum };
        }
        if let Some(is_valid) = is_transport_valid.filter(|_| settings.verifies_transport_checksum) {
            status |= rx::CHECKSUM_CHECKED | if is_valid { 0 } else { self.errors.checksum };
            status |= if types & PACKET_TYPE_TCP == 0 { rx::UDP_CHECKSUM_CHECKED } else { 0 };
        }
        FrameReport { types, status, ..FrameReport::default() }
    }
}

#[inline]
fn get_transport_type(is_tcp: bool) -> u32 {
    if is_tcp { PACKET_TYPE_TCP } else { rx::PACKET_TYPE_UDP }
}
