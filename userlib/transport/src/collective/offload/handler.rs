//! The firmware's table of groups, and the dispatch of messages to them.

use std::collections::BTreeMap;

use lanai_protocol::{MacAddr, Time};
use zerocopy::FromBytes;

use super::member::{HostPort, LocalMember};
use super::message::{MemberEntry, NO_VALUE, OffloadHeader, OffloadMessage, OffloadOpcode};
use super::window::ChunkWindow;
use crate::collective::layout::MAX_MEMBERS;
use crate::collective::tag::{MessageTag, MessageType};
use crate::record::PortHeader;
use crate::{Endpoint, OffloadHandler, OffloadSender};

/// The maximum number of group memberships of one PCI function.
const MAX_GROUPS: usize = 256;

/// A group identifier and a rank. One PCI function can hold several ranks of a group.
type MemberKey = (u32, u16);

/// The [`OffloadHandler`] that executes collective schedules. It drops malformed messages.
pub struct CollectiveOffload {
    mac: MacAddr,
    cluster: Option<u16>,
    /// The incomplete member tables.
    joining: BTreeMap<MemberKey, Vec<MemberEntry>>,
    memberships: BTreeMap<MemberKey, ChunkWindow>,
}

impl CollectiveOffload {
    /// Creates the handler of the PCI function with address `mac`. `cluster` is `None` on a network without a
    /// timing model.
    pub fn new(mac: MacAddr, cluster: Option<u16>) -> CollectiveOffload {
        CollectiveOffload { mac, cluster, joining: BTreeMap::new(), memberships: BTreeMap::new() }
    }

    /// Appends a request's entries to a member table, and creates the membership when the table is complete. Returns
    /// false, and discards the table, if it is invalid or [`MAX_GROUPS`] is reached.
    fn join_group(&mut self, host: HostPort, key: MemberKey, request: &OffloadMessage<'_>) -> bool {
        let group_size = request.header.chunk_index.get() as usize;
        let mut entries = self.joining.remove(&key).unwrap_or_default();
        let Ok(new_entries) = <[MemberEntry]>::ref_from_bytes(request.payload) else { return false };
        entries.extend_from_slice(new_entries);
        let is_full = self.memberships.len() + self.joining.len() >= MAX_GROUPS;
        if is_full || group_size > MAX_MEMBERS || entries.len() > group_size {
            return false;
        }
        if entries.len() < group_size {
            self.joining.insert(key, entries);
            return true;
        }
        let Some(member) = LocalMember::new(host, key.1.into(), &entries) else { return false };
        self.memberships.insert(key, ChunkWindow::new(member));
        true
    }

    fn remove_membership(&mut self, key: MemberKey) {
        self.joining.remove(&key);
        self.memberships.remove(&key);
    }

    fn handle_request(
        &mut self,
        sender: &mut dyn OffloadSender,
        endpoint: Endpoint,
        request: &OffloadMessage<'_>,
    ) {
        let host = HostPort { node: self.mac, endpoint, group_id: request.header.group_id.get() };
        let key = (host.group_id, request.header.source_rank.get());
        let response = match request.opcode {
            OffloadOpcode::QueryCluster => self.cluster.map(u32::from),
            OffloadOpcode::Join => self.join_group(host, key, request).then_some(0),
            OffloadOpcode::Start | OffloadOpcode::QueryAwaitedRank => {
                let window = self.memberships.get_mut(&key);
                let awaited_rank = window.and_then(|window| window.handle_message(sender, request));
                if request.opcode == OffloadOpcode::Start {
                    return;
                }
                awaited_rank.map(|rank| rank as u32)
            }
            OffloadOpcode::Leave => {
                let can_leave =
                    sender.is_drained() && self.memberships.get(&key).is_none_or(ChunkWindow::is_empty);
                if can_leave {
                    self.remove_membership(key);
                }
                can_leave.then_some(0)
            }
            // No response is sent: the host does not wait for one, so the next group on its port would receive it.
            OffloadOpcode::Abort => return self.remove_membership(key),
            _ => return,
        };
        let tag = MessageTag { message_type: MessageType::Response, ..request.tag };
        host.send(sender, tag, &[&response.unwrap_or(NO_VALUE).to_le_bytes()]);
    }

    /// Passes `message` to each destination rank, provided that `peer` is the node of its source rank.
    fn handle_peer_message(
        &mut self,
        sender: &mut dyn OffloadSender,
        peer: MacAddr,
        message: &OffloadMessage<'_>,
    ) {
        let group_id = message.header.group_id.get();
        let last_rank = message.header.destination_rank.get();
        let first_rank = if last_rank == OffloadHeader::ALL_RANKS { 0 } else { last_rank };
        for (_, window) in self.memberships.range_mut((group_id, first_rank)..=(group_id, last_rank)) {
            if window.member().node_of(message.header.source_rank.get().into()) == Some(peer) {
                window.handle_message(sender, message);
            }
        }
    }
}

impl OffloadHandler for CollectiveOffload {
    fn handle_datagram(
        &mut self,
        _: Time,
        peer: MacAddr,
        source: Endpoint,
        bytes: &[u8],
        sender: &mut dyn OffloadSender,
    ) {
        if source == Endpoint::OFFLOAD {
            if let Some(message) =
                OffloadMessage::parse(bytes).filter(|message| !message.opcode.is_from_host())
            {
                self.handle_peer_message(sender, peer, &message);
            }
            return;
        }
        // Only the function's own ports may make requests.
        if peer != self.mac {
            return;
        }
        let mut records = bytes;
        while let Ok((header, remainder)) = PortHeader::read_from_prefix(records)
            && let Some((payload, remainder)) = remainder.split_at_checked(header.len.get().into())
        {
            if let Some(request) = OffloadMessage::parse(payload) {
                self.handle_request(sender, source, &request);
            }
            records = remainder;
        }
    }
}
