//! The receive filter: frame lengths, destination addresses and VLANs.

use lanai_protocol::MacAddr;
use lanai_protocol::ethernet::MIN_FRAME;

use crate::device::LinkState;
use crate::frame::Frame;
use crate::stats::Counter;

/// A set of the numbers below 4,096. Number `n` is bit `n % 32` of word `n / 32`. Higher bits of a number are ignored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BitTable(pub [u32; 128]);

impl BitTable {
    /// The empty set.
    pub const EMPTY: BitTable = BitTable([0; 128]);

    /// Returns whether the set contains `number`.
    #[inline]
    pub fn contains(&self, number: u16) -> bool {
        self.0[usize::from(number / 32 % 128)] >> (number % 32) & 1 != 0
    }

    /// Adds or removes `number`.
    pub fn set(&mut self, number: u16, is_member: bool) {
        let word = &mut self.0[usize::from(number / 32 % 128)];
        *word = *word & !(1 << (number % 32)) | u32::from(is_member) << (number % 32);
    }
}

/// An inexact multicast filter, which is indexed by 12 bits of the destination address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MulticastHash {
    /// The position, at most 4, of the index in the address's last two bytes as a little-endian integer.
    pub shift: u32,
    /// The accepted indices.
    pub table: BitTable,
}

/// The frames that a function accepts. The default accepts none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ReceiveFilter {
    /// The length of the longest accepted frame, without the FCS.
    pub max_frame_len: usize,
    /// Whether a frame with a VLAN tag may be 4 bytes longer than `max_frame_len`.
    pub allows_extra_tag: bool,
    /// Whether to accept frames shorter than 60 bytes.
    pub accepts_runts: bool,
    /// The accepted unicast addresses. The first is the function's own.
    pub unicast: Vec<MacAddr>,
    /// The accepted multicast addresses.
    pub multicast: Vec<MacAddr>,
    /// Further accepted multicast addresses.
    pub multicast_hash: Option<MulticastHash>,
    /// Whether to accept every unicast address.
    pub accepts_all_unicast: bool,
    /// Whether to accept every multicast address, including the broadcast address.
    pub accepts_all_multicast: bool,
    /// Whether to accept the broadcast address.
    pub accepts_broadcast: bool,
    /// The accepted VLAN IDs of tagged frames, or `None` for all.
    pub vlans: Option<BitTable>,
}

impl ReceiveFilter {
    /// Returns the reason for which the filter drops `frame`, or `None` if it accepts the frame.
    #[inline]
    pub fn drop_reason(&self, frame: &Frame<'_>) -> Option<Counter> {
        let (destination, tag) = (frame.header().destination, frame.vlan_tag());
        let extra_len = if self.allows_extra_tag && tag.is_some() { 4 } else { 0 };
        if frame.size() < MIN_FRAME && !self.accepts_runts {
            Some(Counter::Runt)
        } else if frame.size() - extra_len > self.max_frame_len {
            Some(Counter::TooLong)
        } else if destination.is_multicast() && !self.accepts_group(destination) {
            Some(Counter::MulticastFiltered)
        } else if !(destination.is_multicast()
            || self.accepts_all_unicast
            || self.unicast.contains(&destination))
        {
            Some(Counter::UnicastFiltered)
        } else {
            let is_filtered = tag.zip(self.vlans.as_ref()).is_some_and(|(tag, vlans)| !vlans.contains(tag));
            is_filtered.then_some(Counter::VlanFiltered)
        }
    }

    fn accepts_group(&self, group: MacAddr) -> bool {
        let last_bytes = u16::from_le_bytes([group.0[4], group.0[5]]);
        self.accepts_all_multicast
            || (self.accepts_broadcast && group == MacAddr::BROADCAST)
            || self.multicast.contains(&group)
            || self.multicast_hash.as_ref().is_some_and(|hash| hash.table.contains(last_bytes >> hash.shift))
    }

    /// Calls `store` with each run of accepted `frames`, in order, and `on_drop` for each other frame.
    #[inline]
    pub fn split_accepted<'a>(
        &self,
        frames: &[Frame<'a>],
        mut on_drop: impl FnMut(Counter),
        mut store: impl FnMut(&[Frame<'a>]),
    ) {
        // A burst usually has one destination. Then only the first frame needs the address filter.
        let accepts_burst = |first: &Frame<'_>| {
            let (address_key, valid_sizes) = (first.address_key(), MIN_FRAME..=self.max_frame_len);
            let is_like_first = |frame: &Frame<'_>| {
                (frame.address_key() == address_key) & valid_sizes.contains(&frame.size())
            };
            self.drop_reason(first).is_none()
                && frames.iter().all(is_like_first)
                && (self.vlans.is_none() || frames.iter().all(|frame| frame.vlan_tag().is_none()))
        };
        if frames.first().is_some_and(accepts_burst) {
            return store(frames);
        }
        let is_dropped = |frame: &Frame<'_>| self.drop_reason(frame).map(&mut on_drop).is_some();
        frames.split(is_dropped).filter(|run| !run.is_empty()).for_each(store);
    }

    /// Makes the switch forward the accepted unicast frames to `link`. Call this after a change of the filter.
    /// Returns `false` if the first address belongs to another function, which keeps it.
    pub fn update_link(&self, link: &LinkState) -> bool {
        link.set_promiscuous(self.accepts_all_unicast || self.unicast.len() > 1);
        self.unicast.first().is_none_or(|mac| link.claim_address(*mac))
    }
}
