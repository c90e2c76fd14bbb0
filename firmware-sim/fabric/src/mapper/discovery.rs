//! The mapper's side of the protocol.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use lanai_protocol::MacAddr;
use lanai_protocol::mapping::{
    HEADER_BYTES, MAX_PACKET_BYTES, MapperMessage, MapperPacket, MapperTransport, reverse_route,
};

use crate::link::LinkParams;
use crate::routing::{Routes, Turn};
use crate::wiring::{Cable, CableEnd, MAX_PORTS, Wiring, WiringError};

/// The maximum number of switches between the mapper and a port. The round-trip route must fit in one packet.
const MAX_DEPTH: usize = 700;
/// The number of NICs whose tables are sent concurrently. All tables together are quadratic in the node count.
const INSTALL_BATCH_SIZE: usize = 64;

/// A failure to map the network or to install routes. `E` is the transport's error.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum MapError<E> {
    #[error(transparent)]
    Transport(E),
    #[error("no scout came back: the NIC's link is down, or its round trip exceeds the mapper's timeout")]
    NoResponse,
    #[error("the network is more than {MAX_DEPTH} switches deep")]
    TooDeep,
    #[error("the scout replies are inconsistent: {0}")]
    InconsistentReplies(#[from] WiringError),
    #[error("nic{0} did not acknowledge its routes")]
    RoutesNotAcknowledged(usize),
}

/// The part of a network that scouts can reach.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NetworkMap {
    /// The mapper's node.
    pub origin: usize,
    /// The cables that are up, sorted by their ends. They have default parameters, which scouts cannot measure.
    pub wiring: Wiring,
    /// The address of each other node that replied.
    pub mac_addresses: BTreeMap<usize, MacAddr>,
}

impl NetworkMap {
    /// Returns the reachable nodes, including the origin, in ascending order.
    pub fn nodes(&self) -> impl Iterator<Item = usize> {
        (0..self.wiring.node_count()).filter(|&node| self.wiring.peer(CableEnd::Node(node)).is_some())
    }

    /// Returns the reachable switches in ascending order.
    pub fn switches(&self) -> impl Iterator<Item = usize> {
        (0..self.wiring.switch_count()).filter(|&switch| !self.wiring.ports(switch).is_empty())
    }
}

/// Maps a network and installs routes through a [`MapperTransport`].
pub struct Mapper<T> {
    /// The time without any reply after which unanswered requests are retransmitted. It must exceed the longest
    /// round trip.
    pub timeout: Duration,
    /// The number of transmissions of a request after which its port is considered down.
    pub max_attempts: u32,
    transport: T,
    last_request_id: u32,
    /// The largest node count of any map so far, so that routes to nodes that became unreachable are removed.
    max_node_count: usize,
    installed_wiring: Option<Wiring>,
}

/// Packets with one request identifier, of which at most one gets a reply.
struct Request<C> {
    packets: Vec<(Vec<Turn>, MapperMessage)>,
    context: C,
}

/// The context of a pair of scouts.
struct Probe {
    /// The probed switch port, or `None` for the mapper's own NIC.
    port: Option<CableEnd>,
    /// The route that leaves through `port`.
    route: Vec<Turn>,
}

impl Probe {
    fn into_request(self) -> Request<Probe> {
        let round_trip = self.route.iter().copied().chain([0]).chain(reverse_route(&self.route)).collect();
        let packets = vec![(self.route.clone(), MapperMessage::Scout), (round_trip, MapperMessage::Scout)];
        Request { packets, context: self }
    }
}

impl<T: MapperTransport> Mapper<T> {
    /// Creates a mapper with a timeout of 100 ms and three attempts.
    pub fn new(transport: T) -> Mapper<T> {
        Mapper {
            timeout: Duration::from_millis(100),
            max_attempts: 3,
            transport,
            last_request_id: 0,
            max_node_count: 0,
            installed_wiring: None,
        }
    }

    /// Maps the network without changing any route.
    ///
    /// # Errors
    ///
    /// Fails if the transport fails, no scout gets a reply, the replies are inconsistent, or the network is more than
    /// 700 switches deep.
    pub fn explore(&mut self) -> Result<NetworkMap, MapError<T::Error>> {
        let (mut cables, mut mac_addresses, mut origin) = (BTreeSet::new(), BTreeMap::new(), None);
        let mut explored_switches = BTreeSet::new();
        let first_request = Probe { port: None, route: Vec::new() }.into_request();
        self.run_requests([first_request].into(), |probe, reply, new_requests| {
            let origin = *origin.insert(usize::from(reply.origin));
            let peer = match reply.message {
                MapperMessage::NicReply { node, mac } => {
                    mac_addresses.insert(node.into(), mac);
                    CableEnd::Node(node.into())
                }
                MapperMessage::SwitchReply { switch, port, port_count } => {
                    let (switch, input_port) = (usize::from(switch), usize::from(port));
                    if probe.route.len() >= MAX_DEPTH {
                        return Err(MapError::TooDeep);
                    }
                    if explored_switches.insert(switch) {
                        for output_port in
                            (0..MAX_PORTS.min(port_count.into())).filter(|&port| port != input_port)
                        {
                            let turn = (output_port as Turn).wrapping_sub(input_port as Turn);
                            let route = [&probe.route[..], &[turn]].concat();
                            let port = Some(CableEnd::SwitchPort(switch, output_port));
                            new_requests.push_back(Probe { port, route }.into_request());
                        }
                    }
                    CableEnd::SwitchPort(switch, input_port)
                }
                _ => return Ok(()),
            };
            let probed_port = probe.port.unwrap_or(CableEnd::Node(origin));
            cables.insert((probed_port.min(peer), probed_port.max(peer)));
            Ok(())
        })?;
        let mut wiring = Wiring::default();
        for (first, second) in cables {
            wiring.connect(Cable::new(first, second, LinkParams::default()))?;
        }
        self.max_node_count = self.max_node_count.max(wiring.node_count());
        Ok(NetworkMap { origin: origin.ok_or(MapError::NoResponse)?, wiring, mac_addresses })
    }

    /// Computes up*/down* routes over `map`, and sends each of its NICs a route table.
    ///
    /// # Errors
    ///
    /// Fails if the transport fails, or a NIC does not acknowledge its table.
    pub fn install_routes(&mut self, map: &NetworkMap) -> Result<(), MapError<T::Error>> {
        self.installed_wiring = None;
        let routes = Routes::new(map.wiring.clone());
        for nodes in Vec::from_iter(map.nodes()).chunks(INSTALL_BATCH_SIZE) {
            let requests =
                nodes.iter().flat_map(|&node| self.build_table_requests(node, map.origin, &routes));
            if let Some(&node) = self.run_requests(requests.collect(), |_, _, _| Ok(()))?.first() {
                return Err(MapError::RoutesNotAcknowledged(node));
            }
        }
        self.installed_wiring = Some(map.wiring.clone());
        Ok(())
    }

    /// Maps the network. If it differs from the last installed map, installs routes and returns the new map.
    ///
    /// # Errors
    ///
    /// Fails if [`Mapper::explore`] or [`Mapper::install_routes`] fails.
    pub fn refresh(&mut self) -> Result<Option<NetworkMap>, MapError<T::Error>> {
        let map = self.explore()?;
        if self.installed_wiring.as_ref() == Some(&map.wiring) {
            return Ok(None);
        }
        self.install_routes(&map)?;
        Ok(Some(map))
    }

    /// Returns the requests that send `node` its route table. The context of each is `node`.
    fn build_table_requests(&self, node: usize, origin: usize, routes: &Routes) -> Vec<Request<usize>> {
        // A NIC that is cabled directly to another has no route to itself, and needs no table.
        let Some(route_to_node) = routes.find_route(origin, node) else { return Vec::new() };
        let destinations = 0..self.max_node_count.max(routes.wiring().node_count());
        let entries =
            destinations.map(|destination| (destination as u16, routes.find_route(node, destination)));
        let to_request = |message| Request { packets: vec![(route_to_node.clone(), message)], context: node };
        split_route_table(entries, route_to_node.len()).into_iter().map(to_request).collect()
    }

    /// Sends `new_requests`, and those that `on_reply` adds, until each has a reply or has been sent `max_attempts`
    /// times. Returns the contexts of the requests without a reply.
    fn run_requests<C>(
        &mut self,
        mut new_requests: VecDeque<Request<C>>,
        mut on_reply: impl FnMut(C, MapperPacket, &mut VecDeque<Request<C>>) -> Result<(), MapError<T::Error>>,
    ) -> Result<Vec<C>, MapError<T::Error>> {
        // Each request without a reply, with its number of attempts.
        let mut pending: BTreeMap<u32, (Request<C>, u32)> = BTreeMap::new();
        let mut send_queue = VecDeque::new();
        loop {
            for request in new_requests.drain(..) {
                self.last_request_id = self.last_request_id.wrapping_add(1);
                pending.insert(self.last_request_id, (request, 0));
                send_queue.push_back(self.last_request_id);
            }
            if pending.is_empty() {
                return Ok(Vec::new());
            }
            let timeout = if send_queue.is_empty() { self.timeout } else { Duration::ZERO };
            if let Some(reply) = self.transport.receive(timeout).map_err(MapError::Transport)? {
                if let Some((request, _)) = pending.remove(&reply.request_id) {
                    on_reply(request.context, reply, &mut new_requests)?;
                }
            } else if let Some(request_id) = send_queue.pop_front() {
                let Some((request, attempt_count)) = pending.get_mut(&request_id) else { continue };
                *attempt_count += 1;
                for (route, message) in request.packets.iter().cloned() {
                    let packet = MapperPacket { request_id, origin: 0, route, message };
                    self.transport.send(&packet).map_err(MapError::Transport)?;
                }
            } else {
                let retries =
                    pending.iter().filter(|(_, (_, attempt_count))| *attempt_count < self.max_attempts);
                send_queue.extend(retries.map(|(&request_id, _)| request_id));
                if send_queue.is_empty() {
                    return Ok(pending.into_values().map(|(request, _)| request.context).collect());
                }
            }
        }
    }
}

/// Splits a route table into `SetRoutes` messages that each fit in a packet with a route of `route_len` turns.
fn split_route_table(
    entries: impl Iterator<Item = (u16, Option<Vec<Turn>>)>,
    route_len: usize,
) -> Vec<MapperMessage> {
    let capacity_bytes = MAX_PACKET_BYTES.saturating_sub(HEADER_BYTES + route_len + size_of::<u16>());
    let (mut messages, mut current_entries, mut used_bytes) = (Vec::new(), Vec::new(), 0);
    for (node, route) in entries {
        let entry_bytes = 2 * size_of::<u16>() + route.as_ref().map_or(0, Vec::len);
        if used_bytes + entry_bytes > capacity_bytes {
            messages.push(MapperMessage::SetRoutes(std::mem::take(&mut current_entries)));
            used_bytes = 0;
        }
        used_bytes += entry_bytes;
        current_entries.push((node, route));
    }
    messages.push(MapperMessage::SetRoutes(current_entries));
    messages
}
