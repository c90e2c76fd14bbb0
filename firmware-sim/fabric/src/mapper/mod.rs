//! Topology discovery with scout packets, and distribution of routes to the NICs, as in GM's mapper.
//!
//! A *scout* is a probe packet with an explicit source route.
//!
//! The [`Mapper`] sends two scouts through each port of each known switch. The route of the first ends there, so a
//! NIC on that port replies. The route of the second continues with a turn of 0 and the reverse route, so a switch on
//! that port reflects it, and records its own index in it. [`RouteTables`] is the NICs' side of the protocol, and
//! [`lanai_protocol::mapping`] defines its packets.

mod discovery;
mod table;

pub use discovery::{MapError, Mapper, NetworkMap};
pub use lanai_protocol::mapping::{CLAIM_COMMAND, ETHER_TYPE, MapperMessage, MapperPacket, MapperTransport};
pub use table::{MapperAction, RouteTables};
