//! Parsing of a received frame's IP, TCP and UDP headers, and verification of their checksums.

use lanai_protocol::checksum::Sum;
use lanai_protocol::ethernet::{HEADER_LEN, IpHeaders, MIN_FRAME, TransportHeader};
use zerocopy::IntoBytes;

use crate::frame::Frame;

const IPV4_ETHER_TYPE: u16 = 0x0800;
/// The types that [`IpHeaders::locate`] can find an IP header in: IPv4, IPv6 and three kinds of VLAN tag.
const PARSED_ETHER_TYPES: [u16; 5] = [IPV4_ETHER_TYPE, 0x86dd, 0x8100, 0x88a8, 0x9100];
/// The offset of the transport header in an untagged IPv4 frame without options.
const PLAIN_TRANSPORT_START: usize = HEADER_LEN + 20;

/// Storage for the leading bytes of a frame. One buffer serves a whole burst.
pub struct HeaderBuffer([u8; 256]);

impl Default for HeaderBuffer {
    #[inline]
    fn default() -> HeaderBuffer {
        HeaderBuffer([0; _])
    }
}

/// A copy of the headers of an IP frame, which the sender can no longer change.
pub struct Headers<'a> {
    bytes: &'a [u8],
    ip: IpHeaders,
}

#[inline]
fn read_u16(bytes: &[u8], offset: usize) -> usize {
    u16::from_be_bytes([bytes[offset], bytes[offset + 1]]).into()
}

/// Returns the headers of an untagged, unfragmented TCP or UDP frame without IPv4 options. This common case takes a
/// tenth of the time of [`IpHeaders::locate`].
#[inline(always)]
fn locate_plain_ipv4(bytes: &[u8; MIN_FRAME]) -> Option<IpHeaders> {
    let (start, end) = (PLAIN_TRANSPORT_START, HEADER_LEN + read_u16(bytes, HEADER_LEN + 2));
    let (is_tcp, header_len) = match bytes[HEADER_LEN + 9] {
        6 if bytes[start + 12] >> 4 >= 5 => (true, usize::from(bytes[start + 12] >> 4) * 4),
        17 => (false, 8),
        _ => return None,
    };
    let is_fragment = read_u16(bytes, HEADER_LEN + 6) & 0x3fff != 0;
    let transport = TransportHeader { is_tcp, start, payload_offset: start + header_len, end };
    (bytes[HEADER_LEN] == 0x45 && !is_fragment && transport.payload_offset <= end).then_some(IpHeaders {
        start: HEADER_LEN,
        is_v6: false,
        addresses: HEADER_LEN + 12..start,
        transport: Some(transport),
    })
}

/// The checksum results of an untagged, unfragmented and unpadded TCP or UDP frame without IPv4 options.
///
/// This is a shortcut for a model that needs no hash. It reads only six fields of the frame, and copies none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PlainIpv4 {
    /// Whether the protocol is TCP rather than UDP.
    pub is_tcp: bool,
    /// Whether the IPv4 header checksum is correct.
    pub is_ip_valid: bool,
    /// Whether the TCP or UDP checksum is correct, or `None` for UDP without a checksum.
    pub is_transport_valid: Option<bool>,
}

impl PlainIpv4 {
    /// Verifies `frame`, whose Ethernet payload has `payload_sum`. Returns `None` for any other kind of frame.
    #[inline(always)]
    pub fn verify(frame: &Frame<'_>, payload_sum: Sum) -> Option<PlainIpv4> {
        let payload = frame.payload();
        if frame.header().ether_type != IPV4_ETHER_TYPE || frame.size() < MIN_FRAME {
            return None;
        }
        let read_word = |index: usize| payload.read::<u32>(4 * index);
        let words = [read_word(0), read_word(1), read_word(2), read_word(3), read_word(4)];
        let (first, is_fragment) = (u32::from_be(words[0]), u32::from_be(words[1]) & 0x3fff != 0);
        let (protocol, transport_len) = ((u32::from_be(words[2]) >> 16) as u8, payload.len() - 20);
        if first >> 24 != 0x45 || usize::from(first as u16) != payload.len() || is_fragment {
            return None;
        }
        let has_checksum = match protocol {
            6 if (20..=transport_len).contains(&(usize::from(payload.read::<u8>(32) >> 4) * 4)) => true,
            17 => payload.read::<u16>(26) != 0,
            _ => return None,
        };
        let address_total = u64::from(words[3]) + u64::from(words[4]);
        let ip_sum =
            Sum::fold_native(address_total + u64::from(words[0]) + u64::from(words[1]) + u64::from(words[2]));
        let verify_transport = || {
            let pseudo_header_sum =
                Sum::fold_native(address_total) + Sum(protocol.into()) + Sum(transport_len as u16);
            (payload_sum - ip_sum + pseudo_header_sum).is_valid()
        };
        let is_transport_valid = has_checksum.then(verify_transport);
        Some(PlainIpv4 { is_tcp: protocol == 6, is_ip_valid: ip_sum.is_valid(), is_transport_valid })
    }
}

impl<'a> Headers<'a> {
    /// Returns `false` if the EtherType of `frame` excludes that [`Headers::parse`] succeeds.
    #[inline(always)]
    pub fn can_parse(frame: &Frame<'_>) -> bool {
        let ether_type = frame.header().ether_type.get();
        PARSED_ETHER_TYPES.iter().fold(false, |is_found, parsed| is_found | (*parsed == ether_type))
    }

    /// Parses the first 256 bytes of `frame`, after any VLAN tags. Returns `None` unless it is IPv4 or IPv6.
    #[inline(always)]
    pub fn parse(frame: &Frame<'_>, buffer: &'a mut HeaderBuffer) -> Option<Headers<'a>> {
        let ether_type = frame.header().ether_type.get();
        if ether_type == IPV4_ETHER_TYPE && frame.size() >= MIN_FRAME {
            let payload: [u8; MIN_FRAME - HEADER_LEN] = frame.payload().read(0);
            buffer.0[..HEADER_LEN].copy_from_slice(frame.header().as_bytes());
            buffer.0[HEADER_LEN..MIN_FRAME].copy_from_slice(&payload);
            if let Some(ip) = buffer.0.first_chunk().and_then(locate_plain_ipv4) {
                return Some(Headers { bytes: &buffer.0[..MIN_FRAME], ip });
            }
        }
        if Headers::can_parse(frame) { Headers::parse_any(frame, buffer) } else { None }
    }

    #[inline(never)]
    fn parse_any(frame: &Frame<'_>, buffer: &'a mut HeaderBuffer) -> Option<Headers<'a>> {
        let bytes = frame.copy_prefix(&mut buffer.0);
        let mut ip = IpHeaders::locate(bytes)?;
        if let Some(transport) = &mut ip.transport {
            // `bytes` can end before the packet does.
            let len =
                if ip.is_v6 { 40 + read_u16(bytes, ip.start + 4) } else { read_u16(bytes, ip.start + 2) };
            transport.end = transport.end.max(ip.start + len);
        }
        Some(Headers { bytes, ip })
    }

    /// Returns the offsets of the headers. The end of the transport payload is the one that the IP header states.
    #[inline]
    pub fn ip(&self) -> &IpHeaders {
        &self.ip
    }

    /// Returns the leading bytes of the frame, which include the IP header and the fixed part of a TCP or UDP header.
    #[inline]
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// Returns the source and the destination address.
    #[inline]
    pub fn addresses(&self) -> &'a [u8] {
        &self.bytes[self.ip.addresses.clone()]
    }

    /// Returns the source and the destination port of a TCP or UDP packet.
    #[inline]
    pub fn ports(&self) -> Option<&'a [u8]> {
        self.ip.transport.map(|transport| &self.bytes[transport.start..][..4])
    }

    /// Returns whether the IPv4 header checksum is correct, or `None` for IPv6.
    #[inline]
    pub fn verify_ipv4_checksum(&self) -> Option<bool> {
        let header = &self.bytes[self.ip.start..];
        (!self.ip.is_v6).then(|| Sum::of(&header[..usize::from(header[0] & 0xf) * 4]).is_valid())
    }

    /// Returns whether the TCP or UDP checksum of the parsed `frame` is correct, given the sum of its Ethernet payload.
    /// Returns `None` for another protocol, a fragment, a truncated packet and UDP without a checksum.
    #[inline]
    pub fn verify_transport_checksum(&self, frame: &Frame<'_>, payload_sum: Sum) -> Option<bool> {
        let transport @ TransportHeader { is_tcp, start, end, .. } = self.ip.transport?;
        let padding = frame.payload().get(end - HEADER_LEN, frame.size().checked_sub(end)?)?;
        if !is_tcp && read_u16(self.bytes, transport.checksum_offset()) == 0 {
            return None;
        }
        let mut sum = payload_sum - Sum::of(&self.bytes[HEADER_LEN..start]);
        for offset in 0..padding.len() {
            sum = sum - Sum(u16::from(padding.read::<u8>(offset)) << 8).at_offset(end + offset);
        }
        Some((sum + self.ip.pseudo_header_sum(self.bytes, is_tcp, end - start)).is_valid())
    }
}
