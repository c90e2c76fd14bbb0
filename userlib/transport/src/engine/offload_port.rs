//! The endpoint of the offload handler, and its multicast queue.

use std::collections::VecDeque;
use std::sync::Arc;

use lanai_protocol::{Class, MacAddr, Time};

use super::send::{Route, SendFlows};
use crate::ids::Endpoint;
use crate::memory::Payload;
use crate::offload::{OffloadHandler, OffloadSender};
use crate::wire::header::Header;
use crate::wire::operation::{Opcode, OperationHeader};
use crate::wire::packet::Packet;

/// Maximum number of queued multicasts. Further ones are dropped, as a congested switch would drop them.
const MAX_QUEUED_MULTICASTS: usize = 1024;

/// An unreliable datagram from the offload handler, which the switches replicate.
pub struct Multicast {
    /// The receivers. All multicasts to one group share this allocation.
    pub members: Arc<[MacAddr]>,
    source_mac: MacAddr,
    bytes: Vec<u8>,
}

impl Multicast {
    /// Returns the packet for the multicast address `group_mac`.
    pub fn to_packet<S>(&self, group_mac: MacAddr) -> Packet<'_, S> {
        let len = self.bytes.len() as u32;
        let endpoint = Endpoint::OFFLOAD.0.into();
        let header =
            Header { payload_len: len.into(), source: endpoint, target: endpoint, ..Header::default() };
        Packet {
            source_mac: self.source_mac,
            destination_mac: group_mac,
            header: header.with_operation(OperationHeader::message(Opcode::Datagram, len)),
            payload: Payload::Bytes(&self.bytes),
        }
    }
}

pub(super) struct OffloadPort {
    mac: MacAddr,
    handler: Option<Box<dyn OffloadHandler>>,
    multicasts: VecDeque<Multicast>,
}

impl OffloadPort {
    pub(super) fn new(mac: MacAddr, handler: Option<Box<dyn OffloadHandler>>) -> OffloadPort {
        OffloadPort { mac, handler, multicasts: VecDeque::new() }
    }

    /// Passes a datagram to the handler, which may queue datagrams on `flows`.
    pub(super) fn deliver_datagram(
        &mut self,
        now: Time,
        flows: &mut SendFlows,
        peer: MacAddr,
        source: Endpoint,
        bytes: &[u8],
    ) {
        if let Some(handler) = &mut self.handler {
            let mut sender = Sender { now, mac: self.mac, flows, multicasts: &mut self.multicasts };
            handler.handle_datagram(now, peer, source, bytes, &mut sender);
        }
    }

    #[inline]
    pub(super) fn has_multicast(&self) -> bool {
        !self.multicasts.is_empty()
    }

    #[inline]
    pub(super) fn pop_multicast(&mut self) -> Option<Multicast> {
        self.multicasts.pop_front()
    }
}

struct Sender<'a> {
    now: Time,
    mac: MacAddr,
    flows: &'a mut SendFlows,
    multicasts: &'a mut VecDeque<Multicast>,
}

impl OffloadSender for Sender<'_> {
    fn send_datagram(&mut self, peer: MacAddr, target: Endpoint, class: Class, bytes: &[u8]) {
        self.flows.queue_datagram(self.now, Route { peer, source: Endpoint::OFFLOAD, target, class }, bytes);
    }

    fn send_multicast(&mut self, members: &Arc<[MacAddr]>, bytes: Vec<u8>) {
        if self.multicasts.len() < MAX_QUEUED_MULTICASTS {
            self.multicasts.push_back(Multicast { members: members.clone(), source_mac: self.mac, bytes });
        }
    }

    fn is_drained(&self) -> bool {
        self.flows.are_engine_flows_drained(Endpoint::OFFLOAD)
    }
}
