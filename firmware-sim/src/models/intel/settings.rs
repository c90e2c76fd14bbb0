//! The data path's settings, which are decoded from the trapped registers after each write.

use lanai_protocol::MacAddr;
use lanai_protocol::intel::*;

use crate::toolkit::{BitTable, HashTypes, MulticastHash, ReceiveFilter, RegisterFile};

/// The length of the frame check sequence.
pub(super) const FCS_LEN: usize = 4;

/// For each hash type, its bit in MRQC and its number in a receive write-back.
pub(super) const HASH_TYPES: [(HashTypes, u32, u32); 6] = [
    (HashTypes::TCP_IPV4, MRQC_TCP_IPV4, 1),
    (HashTypes::IPV4, MRQC_IPV4, 2),
    (HashTypes::TCP_IPV6, MRQC_TCP_IPV6, 3),
    (HashTypes::IPV6, MRQC_IPV6, 5),
    (HashTypes::UDP_IPV4, MRQC_UDP_IPV4, 7),
    (HashTypes::UDP_IPV6, MRQC_UDP_IPV6, 8),
];

/// The settings of both directions. The default has them disabled.
#[derive(Default)]
pub(super) struct Settings {
    pub(super) is_tx_enabled: bool,
    pub(super) pads: bool,
    pub(super) is_rx_enabled: bool,
    pub(super) filter: ReceiveFilter,
    pub(super) strips_fcs: bool,
    /// Whether all queues strip VLAN tags.
    pub(super) strips_vlan: bool,
    pub(super) verifies_ip_checksum: bool,
    pub(super) verifies_transport_checksum: bool,
    /// The receive buffer size of a queue whose SRRCTL specifies none.
    pub(super) default_buffer_size: usize,
    pub(super) rss: RssSettings,
    /// An enabled mode that the model ignores.
    pub(super) unmodelled_mode: Option<&'static str>,
}

/// The RSS settings. The default selects queue 0 for all frames.
#[derive(Default)]
pub(super) struct RssSettings {
    pub(super) hash_types: HashTypes,
    /// The queue for each hash, modulo its length. Empty if every entry is queue 0.
    pub(super) table: Vec<u8>,
    pub(super) reports_hash: bool,
}

impl RssSettings {
    pub(super) fn read(registers: &RegisterFile) -> RssSettings {
        let enabled_types = HASH_TYPES.iter().filter(|(_, bit, _)| registers.get(MRQC) & bit != 0);
        let hash_types: HashTypes = enabled_types.map(|(hash_type, ..)| *hash_type).collect();
        let mut table = registers.span().at(RETA, RETA_ENTRY_COUNT).to_vec();
        table.iter_mut().for_each(|queue| *queue &= 0xf);
        if table.iter().all(|queue| *queue == 0) {
            table.clear();
        }
        RssSettings {
            hash_types,
            table,
            reports_hash: !hash_types.is_empty() && registers.get(RXCSUM) & RXCSUM_REPORT_HASH != 0,
        }
    }
}

pub(super) fn read_bit_table(registers: &RegisterFile, offset: usize) -> BitTable {
    BitTable(std::array::from_fn(|index| registers.get(offset + 4 * index)))
}

/// Reads the multicast table. The two low bits of `offset_field` are MO, which selects the address bits of its index.
pub(super) fn read_multicast_hash(registers: &RegisterFile, offset_field: u32) -> MulticastHash {
    MulticastHash { shift: [4, 3, 2, 0][offset_field as usize & 3], table: read_bit_table(registers, MTA) }
}

/// Returns a filter that accepts only the valid receive addresses: the 16 at `RAL`, and `extra_count` at `extra_offset`.
pub(super) fn read_addresses(
    registers: &RegisterFile,
    extra_offset: usize,
    extra_count: usize,
) -> ReceiveFilter {
    let offsets = (RAL..).step_by(8).take(16).chain((extra_offset..).step_by(8).take(extra_count));
    let valid_offsets = offsets.filter(|offset| registers.get(offset + 4) & RAH_VALID != 0);
    let addresses = valid_offsets.map(|offset| MacAddr(registers.span().read(offset)));
    let (multicast, unicast) = addresses.partition(|address| address.is_multicast());
    ReceiveFilter { unicast, multicast, ..ReceiveFilter::default() }
}
