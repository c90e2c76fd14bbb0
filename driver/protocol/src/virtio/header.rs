//! The header that precedes each frame (5.1.6).

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Features;

/// Header flag: the checksum field holds only the sum of the pseudo-header.
pub const NEEDS_CSUM: u8 = 1;
/// Header flag: the device has verified the checksum.
pub const DATA_VALID: u8 = 2;

/// Segmentation type: none.
pub const GSO_NONE: u8 = 0;
/// Segmentation type: TCP over IPv4.
pub const GSO_TCPV4: u8 = 1;
/// Segmentation type: TCP over IPv6.
pub const GSO_TCPV6: u8 = 4;
/// Segmentation type: UDP.
pub const GSO_UDP_L4: u8 = 5;
/// Segmentation flag: the TCP header has the CWR flag.
pub const GSO_ECN: u8 = 0x80;

/// The length of a [`Header`].
pub const BASIC_HEADER_LEN: usize = size_of::<Header>();
/// The length of a [`Header`] and a [`HashReport`].
pub const HASH_HEADER_LEN: usize = BASIC_HEADER_LEN + size_of::<HashReport>();

/// The `virtio_net_hdr`.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    /// [`NEEDS_CSUM`] and [`DATA_VALID`].
    pub flags: u8,
    /// One of the `GSO_` types, and [`GSO_ECN`].
    pub gso_type: u8,
    /// A hint of the length of the Ethernet, IP and transport headers.
    pub header_len: U16,
    /// The payload bytes in each segment.
    pub mss: U16,
    /// The offset in the frame at which the summed range starts.
    pub checksum_start: U16,
    /// The offset of the checksum field from `checksum_start`.
    pub checksum_offset: U16,
    /// The number of buffers that a received frame occupies.
    pub buffer_count: U16,
}

/// The fields that follow the [`Header`] in both directions with [`Features::HASH_REPORT`].
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct HashReport {
    /// The hash of a received frame.
    pub hash: U32,
    /// The bit number of the hash type plus 1, or 0 if the device computed no hash.
    pub hash_type: U16,
    /// Zeros.
    pub padding: U16,
}

/// Returns the number of bytes before each frame with the negotiated `features`.
pub fn header_len(features: Features) -> usize {
    if features.contains(Features::HASH_REPORT) { HASH_HEADER_LEN } else { BASIC_HEADER_LEN }
}
