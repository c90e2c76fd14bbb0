//! The firmware's view of a group: the member table, and sending to the host and to other members.

use std::sync::Arc;

use lanai_protocol::{Class, MacAddr};
use zerocopy::IntoBytes;

use super::message::{MemberEntry, OffloadHeader, OffloadOpcode};
use crate::collective::layout::ClusterLayout;
use crate::collective::tag::MessageTag;
use crate::record::{Channel, PortHeader, PortKind};
use crate::{Endpoint, OffloadSender};

/// The port of a group's member on the local host.
#[derive(Clone, Copy)]
pub(super) struct HostPort {
    pub(super) node: MacAddr,
    pub(super) endpoint: Endpoint,
    pub(super) group_id: u32,
}

impl HostPort {
    /// Sends the concatenation of `parts` as an eager message.
    pub(super) fn send(&self, sender: &mut dyn OffloadSender, tag: MessageTag, parts: &[&[u8]]) {
        let [tag_word, data_word] = tag.to_words();
        let payload = parts.concat();
        let header = PortHeader::new(PortKind::Eager, payload.len(), self.group_id, tag_word, false, true)
            .with_channel(Channel::Collective);
        let record = [header.as_bytes(), &data_word.to_le_bytes(), &payload].concat();
        sender.send_datagram(self.node, self.endpoint, Class::default(), &record);
    }
}

/// One rank of a group, whose chunks this firmware executes.
pub(super) struct LocalMember {
    rank: usize,
    nodes: Arc<[MacAddr]>,
    layout: ClusterLayout,
    host: HostPort,
}

impl LocalMember {
    /// Returns `None` if an entry has a multicast address, or if the entry at `rank` is not the host's node.
    pub(super) fn new(host: HostPort, rank: usize, entries: &[MemberEntry]) -> Option<LocalMember> {
        if entries.get(rank)?.node != host.node || entries.iter().any(|entry| entry.node.is_multicast()) {
            return None;
        }
        let nodes = entries.iter().map(|entry| entry.node).collect();
        let layout = ClusterLayout::new(entries.iter().map(|entry| entry.cluster.get()));
        Some(LocalMember { rank, nodes, layout, host })
    }

    pub(super) fn rank(&self) -> usize {
        self.rank
    }

    pub(super) fn layout(&self) -> &ClusterLayout {
        &self.layout
    }

    pub(super) fn host(&self) -> &HostPort {
        &self.host
    }

    pub(super) fn node_of(&self, rank: usize) -> Option<MacAddr> {
        self.nodes.get(rank).copied()
    }

    /// Sends a message reliably to the firmware of `rank`, which must be in the group.
    pub(super) fn send_to_peer(
        &self,
        sender: &mut dyn OffloadSender,
        rank: usize,
        opcode: OffloadOpcode,
        header: OffloadHeader,
        payload: &[u8],
    ) {
        let message = self.encode_message(rank as u16, opcode, header, payload);
        sender.send_datagram(self.nodes[rank], Endpoint::OFFLOAD, Class::default(), &message);
    }

    /// Multicasts `payload` to the firmware of all other members. Any copy may be lost.
    pub(super) fn send_multicast(
        &self,
        sender: &mut dyn OffloadSender,
        header: OffloadHeader,
        payload: &[u8],
    ) {
        let message =
            self.encode_message(OffloadHeader::ALL_RANKS, OffloadOpcode::MulticastData, header, payload);
        sender.send_multicast(&self.nodes, message);
    }

    fn encode_message(
        &self,
        destination_rank: u16,
        opcode: OffloadOpcode,
        mut header: OffloadHeader,
        payload: &[u8],
    ) -> Vec<u8> {
        header.opcode = opcode as u8;
        header.source_rank.set(self.rank as u16);
        header.destination_rank.set(destination_rank);
        [header.as_bytes(), payload].concat()
    }
}
