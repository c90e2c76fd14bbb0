//! Port addresses, and sets of them.

use std::fmt;
use std::ops::RangeInclusive;

use lanai_protocol::MacAddr;
use lanai_transport::Endpoint;

/// The address of a port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PortAddr {
    /// MAC address of the port's adapter.
    pub node: MacAddr,
    /// Port number on that adapter.
    pub port: u16,
}

impl PortAddr {
    /// The port number of a node's collective offload handler, which runs in the NIC's firmware.
    pub const OFFLOAD_PORT: u16 = u16::MAX;

    /// Serializes the MAC address and then the port number, in big-endian byte order.
    pub fn to_bytes(self) -> [u8; 8] {
        let mut bytes = [0; 8];
        bytes[..6].copy_from_slice(&self.node.0);
        bytes[6..].copy_from_slice(&self.port.to_be_bytes());
        bytes
    }

    /// Deserializes the result of [`to_bytes`](Self::to_bytes).
    #[inline]
    pub fn from_bytes([node @ .., high, low]: [u8; 8]) -> PortAddr {
        PortAddr { node: MacAddr(node), port: u16::from_be_bytes([high, low]) }
    }

    #[inline]
    pub(super) fn endpoint(self) -> Endpoint {
        if self.port == Self::OFFLOAD_PORT { Endpoint::OFFLOAD } else { Endpoint::port(self.port) }
    }

    #[inline]
    pub(super) fn from_endpoint(node: MacAddr, endpoint: Endpoint) -> PortAddr {
        PortAddr { node, port: endpoint.0.try_into().unwrap_or(Self::OFFLOAD_PORT) }
    }
}

impl fmt::Display for PortAddr {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.node, self.port)
    }
}

/// The remote ports that the failure of one flow affects.
#[derive(Clone, Copy, Debug)]
pub(super) enum PeerSet {
    Port(PortAddr),
    /// All ports of a node.
    Node(MacAddr),
}

impl PeerSet {
    pub(super) fn to_range(self) -> RangeInclusive<PortAddr> {
        match self {
            PeerSet::Port(address) => address..=address,
            PeerSet::Node(node) => PortAddr { node, port: 0 }..=PortAddr { node, port: u16::MAX },
        }
    }
}
