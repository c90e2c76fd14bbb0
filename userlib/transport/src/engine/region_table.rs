//! The memory that peers may access: registered regions, and sink buffers for one reply each.

use lanai_protocol::{BusAddr, MacAddr};

use super::endpoint_table::EndpointAttributes;
use super::sparse_table::SparseTable;
use crate::ids::{AccessFlags, MemoryKey, ProtectionTag};
use crate::limits::MAX_MESSAGE;
use crate::queue::work::{RegisterRegion, RegisterSink};

struct TableEntry {
    key: MemoryKey,
    bus_address: Option<BusAddr>,
    len: u64,
    kind: EntryKind,
}

enum EntryKind {
    Region { base_address: u64, tag: ProtectionTag, access: AccessFlags },
    Sink { peer: MacAddr, filled_len: u64 },
}

impl TableEntry {
    #[inline]
    fn locate(&self, offset: u64) -> Location {
        Location { key: self.key, offset, bus_address: self.bus_address.map(|start| start + offset as usize) }
    }
}

/// The start of an access.
#[derive(Clone, Copy)]
pub(super) enum Position {
    /// An address from a packet. The region's first byte is at its `base_address`.
    Address(u64),
    /// An offset from the first byte of the region.
    Offset(u64),
}

/// A validated position in a region or a sink buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Location {
    pub(super) key: MemoryKey,
    pub(super) offset: u64,
    /// Bus address of the byte at `offset`, or `None` if only the library can access the memory.
    pub(super) bus_address: Option<BusAddr>,
}

/// The unfilled part of a sink buffer.
pub(super) struct SinkSpace {
    pub(super) start: Location,
    pub(super) len: u64,
}

/// The protection check that a remote access failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum AccessError {
    UnknownKey,
    WrongTag,
    NotPermitted,
    OutOfRange,
}

#[derive(Default)]
pub(super) struct RegionTable(SparseTable<TableEntry>);

impl RegionTable {
    pub(super) fn register_region(&mut self, request: RegisterRegion) {
        let RegisterRegion { bus_address, base_address, len, key, tag, access } = request;
        let kind = EntryKind::Region { base_address, tag, access };
        self.0.insert(key.index(), TableEntry { key, bus_address, len, kind });
    }

    #[inline]
    pub(super) fn register_sink(&mut self, request: RegisterSink) {
        let RegisterSink { bus_address, len, key, peer } = request;
        let kind = EntryKind::Sink { peer, filled_len: 0 };
        self.0.insert(key.index(), TableEntry { key, bus_address, len: len.into(), kind });
    }

    /// Invalidates `key`. A stale key has no effect.
    #[inline]
    pub(super) fn revoke(&mut self, key: MemoryKey) {
        self.0.remove_if(key.index(), |entry| entry.key == key);
    }

    /// Checks that a peer may perform `access` on `len` bytes of the region `key` through `endpoint`. This is the only
    /// protection check for RDMA reads and writes.
    #[inline]
    pub(super) fn check_access(
        &self,
        key: MemoryKey,
        endpoint: EndpointAttributes,
        access: AccessFlags,
        position: Position,
        len: usize,
    ) -> Result<Location, AccessError> {
        let entry = self.find(key).ok_or(AccessError::UnknownKey)?;
        let EntryKind::Region { base_address, tag, access: region_access } = entry.kind else {
            return Err(AccessError::UnknownKey);
        };
        if tag != endpoint.tag {
            return Err(AccessError::WrongTag);
        }
        if !(region_access & endpoint.access).contains(access) {
            return Err(AccessError::NotPermitted);
        }
        let offset = match position {
            Position::Address(address) => address.checked_sub(base_address).ok_or(AccessError::OutOfRange)?,
            Position::Offset(offset) => offset,
        };
        if len > MAX_MESSAGE || offset.checked_add(len as u64).is_none_or(|end| end > entry.len) {
            return Err(AccessError::OutOfRange);
        }
        Ok(entry.locate(offset))
    }

    /// Returns the unfilled part of the sink buffer `key`, if it is registered for `sender`.
    #[inline]
    pub(super) fn find_sink_space(&self, key: MemoryKey, sender: MacAddr) -> Option<SinkSpace> {
        let entry = self.find(key)?;
        match entry.kind {
            EntryKind::Sink { peer, filled_len } if peer == sender => {
                Some(SinkSpace { start: entry.locate(filled_len), len: entry.len - filled_len })
            }
            _ => None,
        }
    }

    /// Marks `len` more bytes of the sink buffer `key` as filled. `len` must not exceed its [`SinkSpace`].
    #[inline]
    pub(super) fn advance_sink(&mut self, key: MemoryKey, len: u64) {
        if let Some(TableEntry { kind: EntryKind::Sink { filled_len, .. }, .. }) = self.0.get_mut(key.index())
        {
            *filled_len += len;
        }
    }

    #[inline]
    fn find(&self, key: MemoryKey) -> Option<&TableEntry> {
        self.0.get(key.index()).filter(|entry| entry.key == key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: MemoryKey = MemoryKey(1 << MemoryKey::INDEX_BITS | 5);
    const STALE_KEY: MemoryKey = MemoryKey(5);
    const PEER: MacAddr = MacAddr([2, 0, 0, 0, 0, 1]);
    const ENDPOINT: EndpointAttributes =
        EndpointAttributes { tag: ProtectionTag(7), access: AccessFlags::all(), is_reliable: true };

    /// Returns a table with one read-only region at the addresses 1000..1100.
    fn build_table() -> RegionTable {
        let mut table = RegionTable::default();
        table.register_region(RegisterRegion {
            bus_address: Some(BusAddr(0x8000)),
            base_address: 1000,
            len: 100,
            key: KEY,
            tag: ENDPOINT.tag,
            access: AccessFlags::READ,
        });
        table
    }

    #[test]
    fn check_access_accepts_only_ranges_inside_region() {
        let table = build_table();
        let check = |position, len| table.check_access(KEY, ENDPOINT, AccessFlags::READ, position, len);
        let expected = Location { key: KEY, offset: 90, bus_address: Some(BusAddr(0x8000 + 90)) };
        assert_eq!(check(Position::Address(1090), 10), Ok(expected));
        assert_eq!(check(Position::Offset(90), 10), Ok(expected));
        for (position, len) in
            [(Position::Address(999), 1), (Position::Address(1090), 11), (Position::Offset(u64::MAX), 2)]
        {
            assert_eq!(check(position, len), Err(AccessError::OutOfRange));
        }
    }

    #[test]
    fn check_access_requires_key_tag_and_rights_of_region_and_endpoint() {
        let table = build_table();
        let other_tag = EndpointAttributes { tag: ProtectionTag(8), ..ENDPOINT };
        let write_only = EndpointAttributes { access: AccessFlags::WRITE, ..ENDPOINT };
        for (key, endpoint, access, expected) in [
            (STALE_KEY, ENDPOINT, AccessFlags::READ, AccessError::UnknownKey),
            (KEY, other_tag, AccessFlags::READ, AccessError::WrongTag),
            (KEY, ENDPOINT, AccessFlags::WRITE, AccessError::NotPermitted),
            (KEY, write_only, AccessFlags::READ, AccessError::NotPermitted),
        ] {
            assert_eq!(table.check_access(key, endpoint, access, Position::Offset(0), 1), Err(expected));
        }
    }

    #[test]
    fn revoke_ignores_stale_key() {
        let mut table = build_table();
        table.revoke(STALE_KEY);
        assert!(table.find(KEY).is_some());
        table.revoke(KEY);
        assert!(table.find(KEY).is_none());
    }

    #[test]
    fn sink_accepts_only_replies_from_its_peer() {
        let mut table = build_table();
        assert!(table.find_sink_space(KEY, PEER).is_none());
        table.register_sink(RegisterSink { bus_address: None, len: 100, key: KEY, peer: PEER });
        table.advance_sink(KEY, 30);
        let space = table.find_sink_space(KEY, PEER).unwrap();
        assert_eq!((space.start.offset, space.len), (30, 70));
        assert!(table.find_sink_space(KEY, MacAddr([2; 6])).is_none());
        let result = table.check_access(KEY, ENDPOINT, AccessFlags::WRITE, Position::Offset(0), 1);
        assert_eq!(result, Err(AccessError::UnknownKey));
    }
}
