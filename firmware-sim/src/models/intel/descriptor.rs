//! The decoding of descriptors for the data path, traces and violation reports.

use std::fmt;

use lanai_protocol::BusAddr;
use lanai_protocol::intel::descriptor::{DONE, Descriptor, tx};

use crate::stats::QueueDirection;
use crate::toolkit::HeaderOffsets;

/// IC, in the command of a legacy send descriptor.
pub(super) const LEGACY_INSERT_CHECKSUM: u32 = 1 << 26;

/// The format of a send descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SendFormat {
    Legacy,
    Data,
    Context,
    Invalid,
}

/// The fields of a send descriptor.
pub(super) trait SendFields {
    fn format(&self) -> SendFormat;
    /// Returns whether any of `bits` is set in the command.
    fn has_command(&self, bits: u32) -> bool;
    /// Returns whether any of `bits` is set in the options.
    fn has_option(&self, bits: u32) -> bool;
    /// Returns the address and length of the buffer of a data or legacy descriptor.
    fn buffer(&self) -> (BusAddr, usize);
    fn payload_len(&self) -> usize;
    fn context_index(&self) -> usize;
}

impl SendFields for Descriptor {
    #[inline]
    fn format(&self) -> SendFormat {
        match self.first.get() & tx::TYPE_MASK {
            _ if !self.has_command(tx::ADVANCED) => SendFormat::Legacy,
            tx::TYPE_DATA => SendFormat::Data,
            tx::TYPE_CONTEXT => SendFormat::Context,
            _ => SendFormat::Invalid,
        }
    }

    #[inline]
    fn has_command(&self, bits: u32) -> bool {
        self.first.get() & bits != 0
    }

    #[inline]
    fn has_option(&self, bits: u32) -> bool {
        self.second.get() & bits != 0
    }

    #[inline]
    fn buffer(&self) -> (BusAddr, usize) {
        (BusAddr(self.address.get()), usize::from(self.first.get() as u16))
    }

    #[inline]
    fn payload_len(&self) -> usize {
        (self.second.get() >> tx::PAYLOAD_LEN_SHIFT) as usize
    }

    #[inline]
    fn context_index(&self) -> usize {
        (self.second.get() >> tx::CONTEXT_INDEX_SHIFT) as usize & 7
    }
}

/// The transport protocol of a context.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "UPPERCASE")]
pub(super) enum Protocol {
    Udp,
    Tcp,
    Sctp,
    Reserved,
}

/// The offload parameters that a context descriptor loads.
#[derive(Clone, Copy, Debug)]
pub(super) struct OffloadContext {
    pub(super) ip_start: usize,
    pub(super) transport_start: usize,
    pub(super) payload_start: usize,
    pub(super) mss: usize,
    pub(super) vlan_tag: u16,
    pub(super) is_ipv4: bool,
    pub(super) protocol: Protocol,
}

impl OffloadContext {
    pub(super) fn header_offsets(&self) -> HeaderOffsets {
        HeaderOffsets { ip: self.ip_start, transport: self.transport_start }
    }

    pub(super) fn from_descriptor(descriptor: &Descriptor) -> OffloadContext {
        const PROTOCOLS: [Protocol; 4] = [Protocol::Udp, Protocol::Tcp, Protocol::Sctp, Protocol::Reserved];
        let (lengths, second) = (descriptor.address.get() as usize, descriptor.second.get() as usize);
        let ip_start = (lengths >> tx::MAC_LEN_SHIFT) & 0x7f;
        let transport_start = ip_start + (lengths & 0x1ff);
        let protocol_index = (descriptor.first.get() & tx::CONTEXT_PROTOCOL_MASK) / tx::CONTEXT_TCP;
        OffloadContext {
            ip_start,
            transport_start,
            payload_start: transport_start + ((second >> tx::TCP_HEADER_LEN_SHIFT) & 0xff),
            mss: second >> tx::MSS_SHIFT,
            vlan_tag: (lengths >> tx::VLAN_SHIFT) as u16,
            is_ipv4: descriptor.has_command(tx::CONTEXT_IPV4),
            protocol: PROTOCOLS[protocol_index as usize],
        }
    }
}

/// A descriptor as the driver posted it, which displays with the field names of the datasheets.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Posted(pub(super) QueueDirection, pub(super) Descriptor);

fn write_flags(f: &mut fmt::Formatter<'_>, word: u32, names: &[(u32, &str)]) -> fmt::Result {
    names.iter().filter(|(bit, _)| word & bit != 0).try_for_each(|(_, name)| write!(f, " {name}"))
}

impl fmt::Display for Posted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Posted(direction, descriptor) = self;
        let ((address, len), first, second) =
            (descriptor.buffer(), descriptor.first.get(), descriptor.second.get());
        let common_commands = [
            (tx::END_OF_PACKET, "EOP"),
            (tx::INSERT_FCS, "IFCS"),
            (tx::REPORT_STATUS, "RS"),
            (tx::INSERT_VLAN, "VLE"),
        ];
        match (direction, descriptor.format()) {
            (QueueDirection::Receive, _) if first == 0 && second == 0 => write!(f, "buffer at {address}"),
            (QueueDirection::Receive, _) | (_, SendFormat::Invalid) => {
                write!(f, "address {address}, then {first:#010x} {second:#010x}")
            }
            (_, SendFormat::Legacy) => {
                write!(f, "legacy, {len} bytes at {address}")?;
                write_flags(f, first, &common_commands)?;
                write_flags(f, first, &[(LEGACY_INSERT_CHECKSUM, "IC")])?;
                write_flags(f, second, &[(DONE, "DD")])
            }
            (_, SendFormat::Data) => {
                let (payload_len, index) = (descriptor.payload_len(), descriptor.context_index());
                write!(f, "data, {len} bytes at {address}, PAYLEN {payload_len}, IDX {index},")?;
                write_flags(f, first, &common_commands)?;
                write_flags(f, first, &[(tx::SEGMENT, "TSE")])?;
                write_flags(f, second, &[(tx::INSERT_IP_CHECKSUM, "IXSM"), (tx::INSERT_CHECKSUM, "TXSM")])?;
                write_flags(f, second, &[(DONE, "DD")])
            }
            (_, SendFormat::Context) => {
                let context = OffloadContext::from_descriptor(descriptor);
                let OffloadContext { ip_start, transport_start, mss, vlan_tag, protocol, .. } = context;
                let (ip_len, transport_len) =
                    (transport_start - ip_start, context.payload_start - transport_start);
                let (index, version) = (descriptor.context_index(), if context.is_ipv4 { 4 } else { 6 });
                write!(f, "context, IDX {index}, IPv{version}, {protocol}, VLAN {vlan_tag:#x}, ")?;
                write!(f, "MACLEN {ip_start}, IPLEN {ip_len}, L4LEN {transport_len}, MSS {mss}")
            }
        }
    }
}
