//! The advanced descriptors of the 82576 and the 82599.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The layout that all descriptor types share.
///
/// | Type | `address` | `first` | `second` |
/// |---|---|---|---|
/// | Send data | The buffer | The command, and the buffer length in bits 15 to 0 | The options, and later the status |
/// | Send context | The header lengths and the VLAN tag | The command | The MSS and the TCP header length |
/// | Receive | The buffer | 0 | 0 |
/// | Receive write-back | The packet type, and the RSS hash in the high half | The status | The length, and the VLAN tag in the high half |
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Descriptor {
    /// Bytes 0 to 7.
    pub address: U64,
    /// Bytes 8 to 11.
    pub first: U32,
    /// Bytes 12 to 15.
    pub second: U32,
}

impl Descriptor {
    /// The offset of `first` in bytes.
    pub const FIRST_WORD_OFFSET: usize = std::mem::offset_of!(Descriptor, first);
    /// The offset of `second` in bytes.
    pub const SECOND_WORD_OFFSET: usize = std::mem::offset_of!(Descriptor, second);

    /// Creates a descriptor from its three fields.
    #[inline]
    pub fn new(address: u64, first: u32, second: u32) -> Descriptor {
        Descriptor { address: address.into(), first: first.into(), second: second.into() }
    }
}

/// DD, in a send or receive status: the NIC has finished with the descriptor.
pub const DONE: u32 = 1;

/// The bits of send descriptors.
pub mod tx {
    /// DTYP, in the command.
    pub const TYPE_MASK: u32 = 0xf << 20;
    /// DTYP of a context descriptor.
    pub const TYPE_CONTEXT: u32 = 2 << 20;
    /// DTYP of a data descriptor.
    pub const TYPE_DATA: u32 = 3 << 20;
    /// EOP, in the command.
    pub const END_OF_PACKET: u32 = 1 << 24;
    /// IFCS, in the command.
    pub const INSERT_FCS: u32 = 1 << 25;
    /// RS, in the command.
    pub const REPORT_STATUS: u32 = 1 << 27;
    /// DEXT, in the command.
    pub const ADVANCED: u32 = 1 << 29;
    /// VLE, in the command.
    pub const INSERT_VLAN: u32 = 1 << 30;
    /// TSE, in the command.
    pub const SEGMENT: u32 = 1 << 31;

    /// IDX, in `second` of a data or context descriptor.
    pub const CONTEXT_INDEX_SHIFT: u32 = 4;
    /// CC, in the options. Only the 82599 has it.
    pub const CHECK_CONTEXT: u32 = 1 << 7;
    /// IXSM, in the options.
    pub const INSERT_IP_CHECKSUM: u32 = 1 << 8;
    /// TXSM, in the options.
    pub const INSERT_CHECKSUM: u32 = 1 << 9;
    /// PAYLEN, in the options: the frame length, or with `SEGMENT` the TCP payload length.
    pub const PAYLOAD_LEN_SHIFT: u32 = 14;

    /// MACLEN, in a context's `address`. IPLEN is in the bits below it.
    pub const MAC_LEN_SHIFT: u32 = 9;
    /// The VLAN tag, in a context's `address`.
    pub const VLAN_SHIFT: u32 = 16;
    /// TUCMD.IPV4, in a context's command.
    pub const CONTEXT_IPV4: u32 = 1 << 10;
    /// TUCMD.L4T, in a context's command. It is 0 for UDP.
    pub const CONTEXT_PROTOCOL_MASK: u32 = 3 << 11;
    /// TUCMD.L4T for TCP.
    pub const CONTEXT_TCP: u32 = 1 << 11;
    /// L4LEN, in a context's `second`.
    pub const TCP_HEADER_LEN_SHIFT: u32 = 8;
    /// MSS, in a context's `second`.
    pub const MSS_SHIFT: u32 = 16;
}

/// The bits of a receive write-back.
pub mod rx {
    /// The RSS type, in `address`. It is 0 if the frame has no hash.
    pub const RSS_TYPE_MASK: u32 = 0xf;
    /// EOP, in the status.
    pub const END_OF_PACKET: u32 = 1 << 1;
    /// VP, in the status.
    pub const VLAN_PRESENT: u32 = 1 << 3;
    /// UDPCS, in the status.
    pub const UDP_CHECKSUM_CHECKED: u32 = 1 << 4;
    /// L4CS, in the status.
    pub const CHECKSUM_CHECKED: u32 = 1 << 5;
    /// IPCS, in the status.
    pub const IP_CHECKSUM_CHECKED: u32 = 1 << 6;
    /// The UDP bit of the packet type, in `address`.
    pub const PACKET_TYPE_UDP: u32 = 1 << 9;

    /// The positions of the error bits in the status, which differ between the chips.
    #[derive(Clone, Copy, Debug)]
    pub struct ErrorBits {
        /// L4E: the TCP or UDP checksum is incorrect.
        pub checksum: u32,
        /// IPE: the IPv4 header checksum is incorrect.
        pub ip_checksum: u32,
        /// RXE: the frame is damaged.
        pub frame: u32,
    }
}
