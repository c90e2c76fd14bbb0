//! Multicast channels, on which the switches replicate a frame to a fixed set of functions.

use std::sync::{Arc, Weak};

use lanai_fabric::MulticastId;
use lanai_protocol::MacAddr;

use crate::id::FunctionId;

/// The first bytes of a channel's multicast address. The big-endian channel number follows.
const ADDRESS_PREFIX: [u8; 2] = [0x03, 0x4c];

pub(super) struct Channel {
    address: MacAddr,
    /// The sender's list of addresses. The channel expires when the list is dropped.
    member_addresses: Weak<[MacAddr]>,
    /// Sorted.
    members: Vec<FunctionId>,
    tree: Option<MulticastId>,
}

impl Channel {
    pub(super) fn address(&self) -> MacAddr {
        self.address
    }

    pub(super) fn members(&self) -> &[FunctionId] {
        &self.members
    }

    pub(super) fn has_member(&self, id: FunctionId) -> bool {
        self.members.binary_search(&id).is_ok()
    }

    /// Returns the multicast tree in the timed network, or `None` on the `fast` clock.
    pub(super) fn tree(&self) -> Option<MulticastId> {
        self.tree
    }
}

#[derive(Default)]
pub(super) struct ChannelTable {
    /// Sorted by address, because channel numbers increase and are not reused.
    channels: Vec<Arc<Channel>>,
    last_number: u32,
}

impl ChannelTable {
    /// Returns the channel that was opened for the allocation `member_addresses`.
    pub(super) fn find(&self, member_addresses: &Arc<[MacAddr]>) -> Option<Arc<Channel>> {
        let key = Arc::downgrade(member_addresses);
        self.channels.iter().find(|channel| channel.member_addresses.ptr_eq(&key)).cloned()
    }

    pub(super) fn find_by_address(&self, address: MacAddr) -> Option<Arc<Channel>> {
        let index = self.channels.binary_search_by_key(&address, |channel| channel.address).ok()?;
        Some(self.channels[index].clone())
    }

    /// Removes the expired channels, and returns their multicast trees.
    pub(super) fn remove_expired(&mut self) -> Vec<MulticastId> {
        let expired = self.channels.extract_if(.., |channel| channel.member_addresses.strong_count() == 0);
        expired.filter_map(|channel| channel.tree).collect()
    }

    /// Opens a channel to the sorted `members`, which own `member_addresses`.
    pub(super) fn open(
        &mut self,
        member_addresses: &Arc<[MacAddr]>,
        members: Vec<FunctionId>,
        tree: Option<MulticastId>,
    ) -> Arc<Channel> {
        self.last_number += 1;
        let mut address = MacAddr([0; 6]);
        address.0[..2].copy_from_slice(&ADDRESS_PREFIX);
        address.0[2..].copy_from_slice(&self.last_number.to_be_bytes());
        let channel =
            Arc::new(Channel { address, member_addresses: Arc::downgrade(member_addresses), members, tree });
        self.channels.push(channel.clone());
        channel
    }
}
