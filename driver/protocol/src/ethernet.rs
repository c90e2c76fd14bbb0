//! The Ethernet header, the location of IP, TCP and UDP headers in a frame, and transmit offloads.

use std::ops::Range;

use etherparse::{LaxNetSlice, LaxSlicedPacket, TransportSlice};
use zerocopy::big_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::MacAddr;
use crate::checksum::Sum;

/// The length of an Ethernet header in bytes.
pub const HEADER_LEN: usize = 14;
/// The length of an Ethernet header with one VLAN tag. The longest frame is the MTU plus this.
pub const MAX_HEADER_LEN: usize = 18;
/// The minimum frame length in bytes, without the FCS.
pub const MIN_FRAME: usize = 60;

/// An Ethernet header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Header {
    /// The destination address.
    pub destination: MacAddr,
    /// The source address.
    pub source: MacAddr,
    /// The protocol of the payload.
    pub ether_type: U16,
}

impl Header {
    /// Creates a header.
    #[inline]
    pub fn new(destination: MacAddr, source: MacAddr, ether_type: u16) -> Header {
        Header { destination, source, ether_type: ether_type.into() }
    }
}

/// The location of a frame's IP header and its TCP or UDP header. Offsets are from the start of the frame.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IpHeaders {
    /// The offset of the IP header.
    pub start: usize,
    /// Whether the packet is IPv6.
    pub is_v6: bool,
    /// The range of the source and destination addresses.
    pub addresses: Range<usize>,
    /// The TCP or UDP header, or `None` for a fragment or another protocol.
    pub transport: Option<TransportHeader>,
}

/// The location of a frame's TCP or UDP header and payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TransportHeader {
    /// Whether the protocol is TCP rather than UDP.
    pub is_tcp: bool,
    /// The offset of the header.
    pub start: usize,
    /// The offset of the payload.
    pub payload_offset: usize,
    /// The offset of the end of the payload, after which Ethernet padding may follow.
    pub end: usize,
}

impl TransportHeader {
    /// Returns the offset of the checksum field in the frame.
    pub fn checksum_offset(self) -> usize {
        self.start + if self.is_tcp { 16 } else { 6 }
    }
}

impl IpHeaders {
    /// Locates the headers in `frame`, after any VLAN tags. The frame may be truncated after its headers.
    pub fn locate(frame: &[u8]) -> Option<IpHeaders> {
        let offset = |part: &[u8]| part.as_ptr().addr() - frame.as_ptr().addr();
        let packet = LaxSlicedPacket::from_ethernet(frame).ok()?;
        let (start, is_v6, addresses) = match &packet.net? {
            LaxNetSlice::Ipv4(ip) => (offset(ip.header().slice()), false, 12..20),
            LaxNetSlice::Ipv6(ip) => (offset(ip.header().slice()), true, 8..40),
            LaxNetSlice::Arp(_) => return None,
        };
        let transport = match &packet.transport {
            Some(TransportSlice::Tcp(tcp)) => Some((true, tcp.slice(), tcp.header_len())),
            Some(TransportSlice::Udp(udp)) => Some((false, udp.slice(), udp.header_len())),
            _ => None,
        };
        let transport = transport.map(|(is_tcp, bytes, header_len)| {
            let start = offset(bytes);
            TransportHeader { is_tcp, start, payload_offset: start + header_len, end: start + bytes.len() }
        });
        Some(IpHeaders { start, is_v6, addresses: start + addresses.start..start + addresses.end, transport })
    }

    /// Returns the sum of the pseudo-header for `len` bytes of TCP or UDP header and payload in `frame`.
    ///
    /// # Panics
    /// If `frame` is too short for the located addresses.
    pub fn pseudo_header_sum(&self, frame: &[u8], is_tcp: bool, len: usize) -> Sum {
        let protocol = if is_tcp { 6 } else { 17 };
        Sum::of(&frame[self.addresses.clone()]) + Sum(protocol) + Sum::of(&(len as u32).to_be_bytes())
    }
}

/// The processing that a NIC applies to a frame as it sends it. Offsets are from the start of the frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Offload {
    /// The frame is sent unchanged.
    #[default]
    None,
    /// Checksum insertion. The checksum field must hold the sum of the pseudo-header.
    Checksum {
        /// The offset from which the NIC sums to the end of the frame.
        start: u8,
        /// The offset at which the NIC stores the complement of the sum.
        field_offset: u8,
    },
    /// TCP segmentation offload (TSO): the NIC splits the payload, and gives each segment an updated copy of the
    /// headers.
    Segment {
        /// The offset of the TCP header.
        start: u8,
        /// The offset of the payload.
        payload_offset: u8,
        /// Whether the packet is IPv6.
        is_v6: bool,
        /// The maximum segment size: the payload bytes in each segment.
        mss: u16,
    },
}
