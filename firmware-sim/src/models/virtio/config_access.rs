//! The PCI configuration access capability (4.1.4.9), through which a driver accesses BAR 0 without mapping it.

use std::ops::Range;

use lanai_protocol::virtio::pci::Capability;
use zerocopy::IntoBytes;

use super::registers::BAR_SIZE;
use crate::device::ConfigSpace;

/// `VIRTIO_PCI_CAP_PCI_CFG`.
const CAPABILITY_TYPE: u8 = 5;
// Offsets in configuration space.
const CAPABILITY: usize = 0xe0;
const BAR_FIELD: usize = CAPABILITY + 4;
const OFFSET_FIELD: usize = CAPABILITY + 8;
const LEN_FIELD: usize = CAPABILITY + 12;
const DATA_FIELD: usize = CAPABILITY + 16;
/// The length of the data field, `pci_cfg_data`.
pub(super) const DATA_LEN: usize = 4;

/// Appends the capability to `space`. The model stores the data field, because a read also changes it.
pub(super) fn add_capability(space: ConfigSpace) -> ConfigSpace {
    let capability = Capability { structure: CAPABILITY_TYPE, ..Capability::default() };
    space
        .with_vendor_capability(CAPABILITY as u8, capability.as_bytes())
        .with_register(BAR_FIELD, &[], &[0xff])
        .with_register(OFFSET_FIELD, &[], &[0xff; 4])
        .with_register(LEN_FIELD, &[], &[0xff; 4])
}

/// Returns the bytes that an access of `len` bytes at `offset` shares with the data field, if there are any, as a
/// range in the field and a range in the access.
pub(super) fn find_data_overlap(offset: usize, len: usize) -> Option<(Range<usize>, Range<usize>)> {
    let (start, end) = (offset.max(DATA_FIELD), (offset + len).min(DATA_FIELD + DATA_LEN));
    if start >= end {
        return None;
    }
    Some((start - DATA_FIELD..end - DATA_FIELD, start - offset..end - offset))
}

/// Returns the offset and the length that the driver has selected, if they are 1, 2 or 4 aligned bytes in BAR 0.
pub(super) fn find_selected_range(space: &ConfigSpace) -> Option<(usize, usize)> {
    let (offset, len) = (space.read_u32(OFFSET_FIELD) as usize, space.read_u32(LEN_FIELD) as usize);
    let is_in_bar = space.bytes()[BAR_FIELD] == 0 && offset < BAR_SIZE;
    (is_in_bar && matches!(len, 1 | 2 | 4) && offset.is_multiple_of(len)).then_some((offset, len))
}
