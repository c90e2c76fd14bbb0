//! The NICs' side of the protocol: their route tables, and their replies to the mapper.

use std::collections::BTreeMap;

use lanai_protocol::MacAddr;
use lanai_protocol::mapping::{MapperMessage, MapperPacket, reverse_route};

use crate::network::Network;
use crate::routing::{NoRoute, Turn};
use crate::wiring::CableEnd;

/// The route tables of all NICs. They start with the network's routes, which a mapper can replace.
#[derive(Debug)]
pub struct RouteTables {
    network: Network,
    /// The entries that differ from the network's routes. Full tables would be quadratic in the node count.
    overrides: BTreeMap<(usize, usize), Option<Vec<Turn>>>,
}

/// The response of a NIC to a mapper packet from the network.
#[derive(Debug, PartialEq, Eq)]
pub enum MapperAction {
    /// Send the packet along its own route.
    SendReply(MapperPacket),
    /// Deliver the packet to the mapper on this NIC's host.
    DeliverToHost(MapperPacket),
}

impl RouteTables {
    /// Creates tables that hold the routes of `network`.
    pub fn new(network: Network) -> RouteTables {
        RouteTables { network, overrides: BTreeMap::new() }
    }

    /// Replaces the contents of `route` by the route from node `from` to node `to`.
    ///
    /// # Errors
    ///
    /// Fails if the table of `from` has no route to `to`.
    pub fn write_route(&self, from: usize, to: usize, route: &mut Vec<Turn>) -> Result<(), NoRoute> {
        match self.overrides.get(&(from, to)) {
            Some(Some(installed)) => {
                route.clone_from(installed);
                Ok(())
            }
            Some(None) => Err(NoRoute { from, to }),
            None => self.network.routes().write_route(from, to, route),
        }
    }

    /// Processes `packet` at the NIC of `node`, whose address is `mac`. `reflected_at` is the switch port that
    /// reflected the packet, if any.
    pub fn handle_packet(
        &mut self,
        node: usize,
        mac: MacAddr,
        packet: MapperPacket,
        reflected_at: Option<CableEnd>,
    ) -> MapperAction {
        let is_origin = usize::from(packet.origin) == node;
        let message = match (packet.message, reflected_at) {
            (MapperMessage::Scout, Some(CableEnd::SwitchPort(switch, port))) if is_origin => {
                let port_count = self.network.wiring().ports(switch).len() as u8;
                MapperMessage::SwitchReply { switch: switch as u16, port: port as u8, port_count }
            }
            (MapperMessage::Scout, _) => MapperMessage::NicReply { node: node as u16, mac },
            (MapperMessage::SetRoutes(entries), _) => {
                for (destination, route) in entries {
                    self.set_route(node, destination.into(), route);
                }
                MapperMessage::RoutesAck
            }
            (reply, _) => return MapperAction::DeliverToHost(MapperPacket { message: reply, ..packet }),
        };
        let reply = MapperPacket { route: reverse_route(&packet.route).collect(), message, ..packet };
        if is_origin { MapperAction::DeliverToHost(reply) } else { MapperAction::SendReply(reply) }
    }

    fn set_route(&mut self, from: usize, to: usize, route: Option<Vec<Turn>>) {
        if to >= self.network.node_count() || route == self.network.routes().find_route(from, to) {
            self.overrides.remove(&(from, to));
        } else {
            self.overrides.insert((from, to), route);
        }
    }
}
