//! The state that the negotiated features and the control commands determine.

use lanai_protocol::MacAddr;
use lanai_protocol::virtio::Features;
use lanai_protocol::virtio::control::Coalescing;

use super::steering::Steering;
use crate::device::LinkState;
use crate::toolkit::{BitTable, ReceiveFilter};

/// The length of the longest frame that the device sends or receives.
pub(super) const MAX_FRAME_LEN: usize = 9728;
/// An address table with more entries than this accepts every address of its kind (5.1.6.5.2).
const MAX_TABLE_LEN: usize = 64;

pub(super) struct Settings {
    pub(super) features: Features,
    pub(super) mac: MacAddr,
    pub(super) is_promiscuous: bool,
    pub(super) accepts_all_multicast: bool,
    pub(super) unicast_table: Vec<MacAddr>,
    pub(super) multicast_table: Vec<MacAddr>,
    pub(super) vlans: BitTable,
    pub(super) verifies_checksums: bool,
    pub(super) steering: Steering,
    /// The highest number of send queues that a command has enabled. A driver that lowers the number can still have
    /// frames in the other queues.
    pub(super) send_queue_limit: usize,
    /// The initial coalescing of a receive queue.
    pub(super) receive_coalescing: Coalescing,
    /// The initial coalescing of a send queue.
    pub(super) send_coalescing: Coalescing,
}

impl Settings {
    pub(super) fn new(mac: MacAddr, features: Features) -> Settings {
        Settings {
            features,
            mac,
            is_promiscuous: false,
            accepts_all_multicast: !features.contains(Features::CTRL_RX),
            unicast_table: Vec::new(),
            multicast_table: Vec::new(),
            vlans: BitTable::EMPTY,
            verifies_checksums: features.contains(Features::GUEST_CSUM),
            steering: Steering::new(),
            send_queue_limit: 1,
            receive_coalescing: Coalescing::default(),
            send_coalescing: Coalescing::default(),
        }
    }

    /// Returns the receive filter, and makes the switch forward the frames that it accepts to `link`.
    pub(super) fn install_filter(&self, link: &LinkState) -> ReceiveFilter {
        let other_unicast = self.unicast_table.iter().filter(|mac| **mac != self.mac).take(MAX_TABLE_LEN);
        let filters_vlans = self.features.contains(Features::CTRL_VLAN) && !self.is_promiscuous;
        let filter = ReceiveFilter {
            max_frame_len: MAX_FRAME_LEN,
            unicast: [self.mac].into_iter().chain(other_unicast.copied()).collect(),
            multicast: self.multicast_table.iter().take(MAX_TABLE_LEN).copied().collect(),
            accepts_all_unicast: self.is_promiscuous || self.unicast_table.len() > MAX_TABLE_LEN,
            accepts_all_multicast: self.is_promiscuous
                || self.accepts_all_multicast
                || self.multicast_table.len() > MAX_TABLE_LEN,
            accepts_broadcast: true,
            vlans: filters_vlans.then(|| self.vlans.clone()),
            ..ReceiveFilter::default()
        };
        filter.update_link(link);
        filter
    }
}
