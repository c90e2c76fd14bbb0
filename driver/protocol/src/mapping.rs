//! The packets that the network mapper exchanges with NICs and switches.
//!
//! Integers are big-endian. A route is encoded as a 16-bit length followed by one *turn* byte for each switch: the
//! output port number minus the input port number.

use std::time::Duration;

use crate::MacAddr;
use crate::ethernet::MIN_FRAME;

/// EtherType of the frames that hold mapper packets. Myricom's GM library uses the same value as its mapping packet
/// type.
pub const ETHER_TYPE: u16 = 0x700f;
/// Extension command that makes the NIC interpret a function's [`ETHER_TYPE`] frames as mapper packets.
pub const CLAIM_COMMAND: u32 = 0x5649_0100;
/// Maximum encoded size of a mapper packet: the payload of a standard Ethernet frame.
pub const MAX_PACKET_BYTES: usize = 1500;
/// Encoded size of a packet, excluding its turns and the fields of its message.
pub const HEADER_BYTES: usize = 9;
/// Route length that encodes an unreachable destination.
const NO_ROUTE: u16 = u16::MAX;

/// One byte of a source route: the output port number minus the input port number.
type Turn = i8;

/// The interface through which the mapper sends requests and receives responses.
pub trait MapperTransport {
    /// Error type of the underlying NIC.
    type Error;

    /// Sends `packet` along [`MapperPacket::route`].
    ///
    /// # Errors
    ///
    /// Fails if the NIC cannot transmit the packet.
    fn send(&mut self, packet: &MapperPacket) -> Result<(), Self::Error>;

    /// Returns the next response, or `None` if no response arrives within `timeout`.
    ///
    /// # Errors
    ///
    /// Fails if the NIC has failed or has been removed.
    fn receive(&mut self, timeout: Duration) -> Result<Option<MapperPacket>, Self::Error>;
}

/// A mapper request or response.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MapperPacket {
    /// Identifier of the request, which its response repeats.
    pub request_id: u32,
    /// Node index of the mapper. The mapper's NIC sets this field.
    pub origin: u16,
    /// Source route of the packet, which overrides the NIC's route table.
    pub route: Vec<Turn>,
    /// Payload of the packet.
    pub message: MapperMessage,
}

/// The payload of a [`MapperPacket`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MapperMessage {
    /// A probe that requests the identity of the NIC or switch at the end of the route.
    Scout,
    /// Response to a [`Scout`](Self::Scout) that a switch sent back through its input port.
    SwitchReply {
        /// Index of the switch.
        switch: u16,
        /// Port on which the probe entered the switch.
        port: u8,
        /// Number of ports of the switch.
        port_count: u8,
    },
    /// Response to a [`Scout`](Self::Scout) that reached a NIC.
    NicReply {
        /// Node index of the NIC.
        node: u16,
        /// MAC address of the NIC.
        mac: MacAddr,
    },
    /// Replaces the routes to the listed nodes. `None` marks a node as unreachable.
    SetRoutes(Vec<(u16, Option<Vec<Turn>>)>),
    /// Acknowledges [`SetRoutes`](Self::SetRoutes).
    RoutesAck,
}

impl MapperPacket {
    /// Encodes the packet as an Ethernet frame between a NIC and its function with the address `mapper_mac`.
    pub fn to_frame(&self, mapper_mac: MacAddr) -> Vec<u8> {
        let mut frame = [&mapper_mac.0[..], &mapper_mac.0, &ETHER_TYPE.to_be_bytes()].concat();
        self.emit(&mut frame);
        frame.resize(frame.len().max(MIN_FRAME), 0);
        frame
    }

    /// Decodes the mapper's MAC address and the packet from `frame`, ignoring trailing padding.
    ///
    /// Returns `None` if `frame` has another EtherType, is truncated, or has an unknown message type.
    pub fn from_frame(frame: &[u8]) -> Option<(MacAddr, MapperPacket)> {
        let mut reader = Reader(frame.get(size_of::<MacAddr>()..)?);
        let mapper_mac = MacAddr(reader.read_array()?);
        if reader.read_u16()? != ETHER_TYPE {
            return None;
        }
        Some((mapper_mac, MapperPacket::parse(reader)?))
    }

    fn emit(&self, bytes: &mut Vec<u8>) {
        bytes.extend(self.request_id.to_be_bytes());
        bytes.extend(self.origin.to_be_bytes());
        emit_route(Some(&self.route), bytes);
        match &self.message {
            MapperMessage::Scout => bytes.push(1),
            MapperMessage::SwitchReply { switch, port, port_count } => {
                bytes.push(2);
                bytes.extend(switch.to_be_bytes());
                bytes.extend([port, port_count]);
            }
            MapperMessage::NicReply { node, mac } => {
                bytes.push(3);
                bytes.extend(node.to_be_bytes());
                bytes.extend(mac.0);
            }
            MapperMessage::SetRoutes(routes) => {
                bytes.push(4);
                bytes.extend((routes.len() as u16).to_be_bytes());
                for (node, route) in routes {
                    bytes.extend(node.to_be_bytes());
                    emit_route(route.as_deref(), bytes);
                }
            }
            MapperMessage::RoutesAck => bytes.push(5),
        }
    }

    fn parse(mut reader: Reader) -> Option<MapperPacket> {
        let request_id = u32::from_be_bytes(reader.read_array()?);
        let origin = reader.read_u16()?;
        let route = reader.read_route()??;
        let message = match reader.read_array()? {
            [1] => MapperMessage::Scout,
            [2] => {
                let switch = reader.read_u16()?;
                let [port, port_count] = reader.read_array()?;
                MapperMessage::SwitchReply { switch, port, port_count }
            }
            [3] => MapperMessage::NicReply { node: reader.read_u16()?, mac: MacAddr(reader.read_array()?) },
            [4] => {
                let route_count = reader.read_u16()?;
                let routes = (0..route_count).map(|_| Some((reader.read_u16()?, reader.read_route()?)));
                MapperMessage::SetRoutes(routes.collect::<Option<_>>()?)
            }
            [5] => MapperMessage::RoutesAck,
            _ => return None,
        };
        Some(MapperPacket { request_id, origin, route, message })
    }
}

/// Returns the route from the destination of `route` back to its source.
pub fn reverse_route(route: &[Turn]) -> impl Iterator<Item = Turn> {
    route.iter().rev().map(|turn| turn.wrapping_neg())
}

fn emit_route(route: Option<&[Turn]>, bytes: &mut Vec<u8>) {
    bytes.extend(route.map_or(NO_ROUTE, |route| route.len() as u16).to_be_bytes());
    bytes.extend(route.unwrap_or_default().iter().map(|turn| turn.cast_unsigned()));
}

/// The unread bytes of a frame. Each method returns `None` if too few bytes remain.
struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn read_array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    fn read_u16(&mut self) -> Option<u16> {
        self.read_array().map(u16::from_be_bytes)
    }

    /// Returns `Some(None)` for the length [`NO_ROUTE`].
    fn read_route(&mut self) -> Option<Option<Vec<Turn>>> {
        let len = self.read_u16()?;
        if len == NO_ROUTE {
            return Some(None);
        }
        let turns = self.0.split_off(..len.into())?;
        Some(Some(turns.iter().map(|turn| turn.cast_signed()).collect()))
    }
}
