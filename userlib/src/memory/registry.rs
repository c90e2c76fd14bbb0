//! The table of memory keys, and the library's copy of the engine's access checks.
//!
//! A key identifies a registered region or a *sink buffer*: the local destination of one reply from one peer, such as
//! the data of an RDMA read or a rendezvous payload.

use std::collections::VecDeque;
use std::sync::Arc;

use lanai_hal::Span;
use lanai_protocol::MacAddr;
use lanai_transport::{AccessFlags, Cause, Endpoint, MAX_SEGMENTS, MemoryKey, Payload, work};
use rustc_hash::FxHashMap;

use super::attributes::{MemoryAttributes, MemoryHandle, ProtectionTag, Segment};
use crate::buffer::allocator::BufferAllocator;
use crate::buffer::extent::{DmaAddressSpace, Extent};
use crate::channel::CommandChannel;
use crate::error::{Error, Resource, Result};
use crate::fault::{EventError, EventResult};
use crate::ids::{PortIndex, RequestSlot};

/// A freed index is reused only when more than this many are free, so a key repeats only after a million allocations.
const MIN_FREE_INDEXES: usize = 64;
/// A key is an index in its low bits, and a generation in its high bits.
const INDEX_COUNT: usize = 1 << MemoryKey::INDEX_BITS;
/// Maximum number of registered regions on one adapter.
pub const MAX_REGIONS: usize = INDEX_COUNT / 4;
const MAX_SINKS: usize = INDEX_COUNT - MAX_REGIONS;

/// The operation that waits for a sink buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SinkOwner {
    Descriptor { vi: Endpoint, sequence: u64 },
    Request { port: PortIndex, slot: RequestSlot },
}

/// The event that the engine no longer accesses a sink buffer.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct ReleasedSink {
    pub(crate) owner: SinkOwner,
    pub(crate) key: MemoryKey,
    /// `None` if the reply has filled the buffer.
    pub(crate) cause: Option<Cause>,
}

#[derive(Clone, Copy)]
enum KeyUse {
    Region(MemoryAttributes),
    Sink(SinkOwner),
}

struct KeyEntry {
    key: MemoryKey,
    extent: Extent,
    usage: KeyUse,
    /// Set when the engine has been asked to revoke the key.
    revocation_cause: Option<Cause>,
}

pub(crate) struct MemoryRegistry {
    entries: Vec<Option<KeyEntry>>,
    /// The next key of each free index, least recently freed first.
    free_keys: VecDeque<MemoryKey>,
    /// The first key of index 0.
    first_key: MemoryKey,
    region_count: usize,
    /// Number of sink keys that are reserved for descriptors that have not been submitted.
    reserved_sink_count: usize,
    /// The protection tag of each bound endpoint that allows RDMA reads.
    read_tags: FxHashMap<Endpoint, ProtectionTag>,
    address_space: DmaAddressSpace,
    allocator: Arc<BufferAllocator>,
}

impl MemoryRegistry {
    /// Creates an empty registry. The high bits of `id_seed` are the first generation.
    pub(crate) fn new(allocator: Arc<BufferAllocator>, id_seed: u32) -> MemoryRegistry {
        let first_generation = (id_seed >> MemoryKey::INDEX_BITS).max(1);
        MemoryRegistry {
            entries: Vec::new(),
            free_keys: VecDeque::new(),
            first_key: MemoryKey(first_generation << MemoryKey::INDEX_BITS),
            region_count: 0,
            reserved_sink_count: 0,
            read_tags: FxHashMap::default(),
            address_space: allocator.address_space(),
            allocator,
        }
    }

    #[inline(always)]
    pub(crate) fn address_space(&self) -> DmaAddressSpace {
        self.address_space
    }

    pub(crate) fn allocator(&self) -> &BufferAllocator {
        &self.allocator
    }

    pub(crate) fn register_region(
        &mut self,
        channel: &mut CommandChannel,
        extent: Extent,
        attributes: MemoryAttributes,
    ) -> Result<MemoryHandle> {
        channel.check_device()?;
        let has_capacity = self.region_count < MAX_REGIONS;
        let key = if has_capacity { self.insert(extent, KeyUse::Region(attributes)) } else { None };
        let region = MemoryHandle(key.ok_or(Error::TooMany(Resource::RegionTable))?.0);
        self.region_count += 1;
        self.set_region_attributes(channel, region, attributes);
        Ok(region)
    }

    pub(crate) fn set_region_attributes(
        &mut self,
        channel: &mut CommandChannel,
        region: MemoryHandle,
        attributes: MemoryAttributes,
    ) {
        let Some(entry) = self.get_mut(region.key()) else { return };
        entry.usage = KeyUse::Region(attributes);
        channel.post(work::RegisterRegion {
            bus_address: entry.extent.bus_address(),
            base_address: attributes.base,
            len: entry.extent.len() as u64,
            key: entry.key,
            tag: attributes.tag.0,
            access: AccessFlags::new(attributes.rdma_read, attributes.rdma_write),
        });
    }

    /// Returns whether `count` more sink buffers can be registered.
    #[inline]
    pub(crate) fn has_sink_capacity(&self, count: usize) -> bool {
        let sink_count = self.entries.len() - self.free_keys.len() - self.region_count;
        sink_count + self.reserved_sink_count + count <= MAX_SINKS
    }

    /// Counts `count` sink keys as used until [`release_sink_reservation`](Self::release_sink_reservation).
    pub(crate) fn reserve_sinks(&mut self, count: usize) {
        self.reserved_sink_count += count;
    }

    pub(crate) fn release_sink_reservation(&mut self, count: usize) {
        self.reserved_sink_count -= count;
    }

    /// Registers `extent` for one reply from `peer`.
    ///
    /// # Panics
    /// If no key is free. The caller checks [`has_sink_capacity`](Self::has_sink_capacity) first.
    #[inline]
    pub(crate) fn register_sink(
        &mut self,
        channel: &mut CommandChannel,
        extent: Extent,
        peer: MacAddr,
        owner: SinkOwner,
    ) -> MemoryKey {
        let key = self.insert(extent, KeyUse::Sink(owner)).expect("has_sink_capacity was checked");
        channel.post(work::RegisterSink {
            bus_address: extent.bus_address(),
            len: extent.len() as u32,
            key,
            peer,
        });
        key
    }

    /// Asks the engine to revoke `key`. The owner of a sink buffer gets `cause` when the engine has confirmed that.
    pub(crate) fn revoke_key(&mut self, channel: &mut CommandChannel, key: MemoryKey, cause: Cause) {
        if let Some(entry) = self.get_mut(key).filter(|entry| entry.revocation_cause.is_none()) {
            entry.revocation_cause = Some(cause);
            channel.post(work::RevokeKey { key });
        }
    }

    pub(crate) fn contains_key(&self, key: MemoryKey) -> bool {
        self.get(key).is_some()
    }

    pub(crate) fn collect_keys(&self) -> Vec<MemoryKey> {
        self.entries.iter().flatten().map(|entry| entry.key).collect()
    }

    /// Sets the tag of the regions that peers may read through `endpoint`. With `None` they may read no region.
    pub(crate) fn set_read_tag(&mut self, endpoint: Endpoint, tag: Option<ProtectionTag>) {
        match tag {
            Some(tag) => self.read_tags.insert(endpoint, tag),
            None => self.read_tags.remove(&endpoint),
        };
    }

    /// Makes the engine drop packets for `endpoint`, and ends the remote reads through it.
    pub(crate) fn unbind_endpoint(&mut self, channel: &mut CommandChannel, endpoint: Endpoint) {
        self.set_read_tag(endpoint, None);
        channel.post(work::Unbind { endpoint });
    }

    /// Returns the memory of the region `key` if a peer may read it through `endpoint`.
    pub(crate) fn resolve_remote_read(&self, key: MemoryKey, endpoint: Endpoint) -> Option<Extent> {
        let (extent, attributes) = self.get_region(key)?;
        (attributes.rdma_read && self.read_tags.get(&endpoint) == Some(&attributes.tag)).then_some(extent)
    }

    /// Returns the memory of `segment` if it is within a region with the protection tag `tag`.
    #[inline(always)]
    pub(crate) fn resolve_segment(&self, segment: &Segment, tag: ProtectionTag) -> Option<Extent> {
        let (extent, attributes) = self.get_region(segment.handle.key())?;
        if attributes.tag != tag {
            return None;
        }
        let offset = segment.address.checked_sub(attributes.base)?.try_into().ok()?;
        extent.get(offset, segment.len as usize)
    }

    /// Returns the total length of `segments`, or the failure cause if there are too many or one is invalid for `tag`.
    #[inline]
    pub(crate) fn validate_segments(
        &self,
        segments: &[Segment],
        tag: ProtectionTag,
    ) -> std::result::Result<usize, Cause> {
        if segments.len() > MAX_SEGMENTS {
            return Err(Cause::Format);
        }
        let extents = segments.iter().map(|segment| self.resolve_segment(segment, tag));
        extents.map(|extent| extent.map(Extent::len).ok_or(Cause::Protection)).sum()
    }

    /// Returns the number of bytes from `address` to the end of `region`, whatever its protection tag.
    #[inline(always)]
    pub(crate) fn region_len_from(&self, region: MemoryHandle, address: u64) -> Option<usize> {
        let (extent, attributes) = self.get_region(region.key())?;
        let offset = address.checked_sub(attributes.base)?.try_into().ok()?;
        extent.len().checked_sub(offset)
    }

    /// Copies `bytes` to `offset` in the memory of `key`, which is not DMA-mapped.
    #[inline]
    pub(crate) fn handle_write_data(&self, key: MemoryKey, offset: u64, bytes: Span<'_>) -> EventResult {
        let extent = self.get(key).ok_or(EventError::UnknownKey { key })?.extent;
        let Some(target) = usize::try_from(offset).ok().and_then(|offset| extent.get(offset, bytes.len()))
        else {
            return Err(EventError::WriteOutOfBounds {
                key,
                offset,
                len: bytes.len(),
                capacity: extent.len(),
            });
        };
        Payload::Shared(bytes).copy_to_ordered(target.span());
        Ok(())
    }

    /// Handles the end of the reply for `key`. If the key is being revoked, the `KeyRevoked` event releases it instead.
    #[inline]
    pub(crate) fn handle_read_complete(
        &mut self,
        key: MemoryKey,
        cause: Option<Cause>,
    ) -> EventResult<Option<ReleasedSink>> {
        match self.get(key).ok_or(EventError::UnknownKey { key })? {
            KeyEntry { revocation_cause: Some(_), .. } => Ok(None),
            KeyEntry { usage: KeyUse::Sink(_), .. } => Ok(self.remove(key, cause)),
            KeyEntry { usage: KeyUse::Region(_), .. } => Err(EventError::NotSinkKey { key }),
        }
    }

    /// Frees `key`, whose revocation the engine has confirmed.
    pub(crate) fn handle_revoked(&mut self, key: MemoryKey) -> EventResult<Option<ReleasedSink>> {
        let entry = self.get(key).ok_or(EventError::UnknownKey { key })?;
        let cause = entry.revocation_cause.ok_or(EventError::UnrequestedRevocation { key })?;
        Ok(self.remove(key, Some(cause)))
    }

    #[inline(always)]
    fn get(&self, key: MemoryKey) -> Option<&KeyEntry> {
        self.entries.get(key.index())?.as_ref().filter(|entry| entry.key == key)
    }

    fn get_mut(&mut self, key: MemoryKey) -> Option<&mut KeyEntry> {
        self.entries.get_mut(key.index())?.as_mut().filter(|entry| entry.key == key)
    }

    #[inline(always)]
    fn get_region(&self, key: MemoryKey) -> Option<(Extent, &MemoryAttributes)> {
        match self.get(key)? {
            KeyEntry { usage: KeyUse::Region(attributes), extent, revocation_cause: None, .. } => {
                Some((*extent, attributes))
            }
            _ => None,
        }
    }

    fn insert(&mut self, extent: Extent, usage: KeyUse) -> Option<MemoryKey> {
        let key = if self.free_keys.len() > MIN_FREE_INDEXES || self.entries.len() == INDEX_COUNT {
            self.free_keys.pop_front()?
        } else {
            let index = self.entries.len();
            self.entries.push(None);
            MemoryKey(self.first_key.0 + index as u32)
        };
        self.entries[key.index()] = Some(KeyEntry { key, extent, usage, revocation_cause: None });
        Some(key)
    }

    /// Frees the existing `key`, and returns the event for its owner if it belongs to a sink buffer.
    #[inline]
    fn remove(&mut self, key: MemoryKey, cause: Option<Cause>) -> Option<ReleasedSink> {
        let entry = self.entries[key.index()].take()?;
        // The generation wraps to 1, so that no key is 0.
        let next_key = key.0.checked_add(INDEX_COUNT as u32).unwrap_or((INDEX_COUNT + key.index()) as u32);
        self.free_keys.push_back(MemoryKey(next_key));
        match entry.usage {
            KeyUse::Sink(owner) => Some(ReleasedSink { owner, key, cause }),
            KeyUse::Region(_) => {
                self.region_count -= 1;
                None
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::buffer::owned::Buffer;
    use crate::context::TxContext;
    use crate::mock_engine::{MockEngine, PEER_MAC};

    const OWNER: SinkOwner = SinkOwner::Request { port: PortIndex(0), slot: RequestSlot(0) };
    const OTHER_TAG: ProtectionTag = ProtectionTag(lanai_transport::ProtectionTag(1));

    fn register_buffer(tx: &mut TxContext, buffer: &Buffer, attributes: MemoryAttributes) -> MemoryHandle {
        // SAFETY: each test keeps `buffer` alive and unreferenced while it uses the registry.
        #[allow(unsafe_code)]
        let extent = unsafe { buffer.extent(tx.memory.address_space()) };
        tx.memory.register_region(&mut tx.channel, extent, attributes).unwrap()
    }

    #[test]
    fn resolve_segment_checks_bounds_tag_and_revocation() {
        let ((_engine, mut tx), buffer) = (MockEngine::start(), Buffer::from(vec![0; 100]));
        let handle = register_buffer(&mut tx, &buffer, MemoryAttributes { base: 1000, ..Default::default() });
        let resolve_len = |tx: &TxContext, address, len, tag| {
            tx.memory.resolve_segment(&Segment { address, handle, len }, tag).map(Extent::len)
        };
        let tag = ProtectionTag::default();
        assert_eq!(resolve_len(&tx, 1010, 90, tag), Some(90));
        assert_eq!([resolve_len(&tx, 1010, 91, tag), resolve_len(&tx, 999, 1, tag)], [None, None]);
        assert_eq!(resolve_len(&tx, 1010, 90, OTHER_TAG), None);
        tx.memory.revoke_key(&mut tx.channel, handle.key(), Cause::Cancelled);
        assert_eq!(resolve_len(&tx, 1010, 90, tag), None);
    }

    #[test]
    fn remote_read_needs_bound_endpoint_with_region_tag() {
        let ((_engine, mut tx), buffer) = (MockEngine::start(), Buffer::from(vec![0; 100]));
        let (key, endpoint) =
            (register_buffer(&mut tx, &buffer, MemoryAttributes::SHARED).key(), Endpoint::port(1));
        tx.memory.set_read_tag(endpoint, Some(OTHER_TAG));
        assert!(tx.memory.resolve_remote_read(key, endpoint).is_none());
        tx.memory.set_read_tag(endpoint, Some(ProtectionTag::default()));
        assert!(tx.memory.resolve_remote_read(key, endpoint).is_some());
        tx.memory.unbind_endpoint(&mut tx.channel, endpoint);
        assert!(tx.memory.resolve_remote_read(key, endpoint).is_none());
    }

    #[test]
    fn revoked_sink_is_released_only_by_revocation_event() {
        let (_engine, mut tx) = MockEngine::start();
        let key = tx.memory.register_sink(&mut tx.channel, Extent::EMPTY, PEER_MAC, OWNER);
        assert_eq!(tx.memory.handle_revoked(key), Err(EventError::UnrequestedRevocation { key }));
        tx.memory.revoke_key(&mut tx.channel, key, Cause::Closed);
        assert_eq!(tx.memory.handle_read_complete(key, None), Ok(None));
        let expected = ReleasedSink { owner: OWNER, key, cause: Some(Cause::Closed) };
        assert_eq!(tx.memory.handle_revoked(key), Ok(Some(expected)));
        assert_eq!(tx.memory.handle_revoked(key), Err(EventError::UnknownKey { key }));
    }

    #[test]
    fn events_that_do_not_fit_region_are_rejected() {
        let ((_engine, mut tx), buffer) = (MockEngine::start(), Buffer::from(vec![0; 100]));
        let key = register_buffer(&mut tx, &buffer, MemoryAttributes::SHARED).key();
        assert_eq!(tx.memory.handle_read_complete(key, None), Err(EventError::NotSinkKey { key }));
        let result = tx.memory.handle_write_data(key, 99, Span::from(&mut [1, 2][..]));
        assert_eq!(result, Err(EventError::WriteOutOfBounds { key, offset: 99, len: 2, capacity: 100 }));
    }

    #[test]
    fn reused_index_gets_new_key() {
        let (_engine, mut tx) = MockEngine::start();
        let mut keys = rustc_hash::FxHashSet::default();
        for _ in 0..1000 {
            let key = tx.memory.register_sink(&mut tx.channel, Extent::EMPTY, PEER_MAC, OWNER);
            assert!(keys.insert(key) && key.index() <= MIN_FREE_INDEXES);
            assert!(matches!(tx.memory.handle_read_complete(key, None), Ok(Some(_))));
        }
    }
}
