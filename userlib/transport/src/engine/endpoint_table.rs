//! The bound ports and VIs, and the receives that are posted to the VIs.

use std::collections::VecDeque;

use lanai_protocol::MacAddr;
use rustc_hash::FxHashMap;

use super::error::WorkQueueError;
use super::sparse_table::SparseTable;
use crate::cause::Cause;
use crate::ids::{AccessFlags, Endpoint, ProtectionTag};
use crate::limits::MAX_RECEIVES;
use crate::memory::SharedSlice;
use crate::queue::work::{BindPort, BindVi, ReceiveSegment};
use crate::wire::record::take_record;

const SEGMENT_BYTES: usize = size_of::<ReceiveSegment>();

/// The attributes of a bound endpoint.
#[derive(Clone, Copy)]
pub(super) struct EndpointAttributes {
    pub(super) tag: ProtectionTag,
    pub(super) access: AccessFlags,
    pub(super) is_reliable: bool,
}

struct Vi {
    endpoint: Endpoint,
    peer: MacAddr,
    attributes: EndpointAttributes,
    /// The segments of the posted receives, oldest first.
    segments: VecDeque<ReceiveSegment>,
}

impl Vi {
    /// Removes the oldest receive, and returns its capacity in bytes.
    #[inline]
    fn pop_receive(&mut self) -> Option<usize> {
        let first = self.segments.pop_front()?;
        let mut remaining_len = first.remaining_len;
        while remaining_len != 0 {
            remaining_len = self.segments.pop_front().map_or(0, |segment| segment.remaining_len);
        }
        Some(first.len as usize + first.remaining_len as usize)
    }
}

/// The result of matching a batch of records against a VI's receives.
pub(super) struct BatchMatch {
    /// Length of the prefix of the batch whose records have consumed a receive.
    pub(super) consumed_len: usize,
    /// Number of records that were matched before `error`.
    pub(super) delivered_count: u32,
    /// The error at which matching stopped.
    pub(super) error: Option<Cause>,
}

#[derive(Default)]
pub(super) struct EndpointTable {
    ports: FxHashMap<Endpoint, EndpointAttributes>,
    vis: SparseTable<Vi>,
    posted_segment_count: usize,
    /// Reused buffer for copying the segments out of a work request.
    scratch: Vec<u8>,
}

impl EndpointTable {
    pub(super) fn bind_port(&mut self, request: BindPort) -> Result<(), WorkQueueError> {
        let BindPort { port, tag, access } = request;
        if port.0 > Endpoint::MANAGER.0 {
            return Err(WorkQueueError::InvalidPort(port));
        }
        self.ports.insert(port, EndpointAttributes { tag, access, is_reliable: true });
        Ok(())
    }

    /// Binds [`Endpoint::OFFLOAD`], which permits no RDMA.
    pub(super) fn bind_offload_port(&mut self) {
        let (tag, access) = (ProtectionTag::default(), AccessFlags::empty());
        self.ports.insert(Endpoint::OFFLOAD, EndpointAttributes { tag, access, is_reliable: true });
    }

    pub(super) fn bind_vi(&mut self, request: BindVi) -> Result<(), WorkQueueError> {
        let BindVi { vi: endpoint, tag, peer, access, is_reliable } = request;
        let attributes = EndpointAttributes { tag, access, is_reliable };
        let index = endpoint.vi_index().ok_or(WorkQueueError::InvalidVi(endpoint))?.index();
        match self.vis.get_mut(index) {
            Some(vi) if vi.endpoint == endpoint => vi.attributes = attributes,
            Some(_) => return Err(WorkQueueError::InvalidVi(endpoint)),
            None => self.vis.insert(index, Vi { endpoint, peer, attributes, segments: VecDeque::new() }),
        }
        Ok(())
    }

    pub(super) fn unbind(&mut self, endpoint: Endpoint) {
        if let Some(index) = endpoint.vi_index() {
            let vi = self.vis.remove_if(index.index(), |vi| vi.endpoint == endpoint);
            self.posted_segment_count -= vi.map_or(0, |vi| vi.segments.len());
        } else {
            self.ports.remove(&endpoint);
        }
    }

    /// Returns the attributes of `endpoint`, if it is bound and accepts packets from `peer`.
    #[inline]
    pub(super) fn find_attributes(&self, endpoint: Endpoint, peer: MacAddr) -> Option<EndpointAttributes> {
        if endpoint.is_vi() {
            self.find_vi(endpoint).filter(|vi| vi.peer == peer).map(|vi| vi.attributes)
        } else {
            self.ports.get(&endpoint).copied()
        }
    }

    /// Returns whether packets for `endpoint` are acknowledged. Only a bound, unreliable VI omits acknowledgements.
    #[inline]
    pub(super) fn is_reliable(&self, endpoint: Endpoint) -> bool {
        self.find_vi(endpoint).is_none_or(|vi| vi.attributes.is_reliable)
    }

    /// Appends `segments`, an array of [`ReceiveSegment`]s, to the receive queue of the VI `endpoint`.
    #[inline]
    pub(super) fn post_receives(
        &mut self,
        endpoint: Endpoint,
        segments: impl SharedSlice,
    ) -> Result<(), WorkQueueError> {
        let vi = find_vi_mut(&mut self.vis, endpoint).ok_or(WorkQueueError::UnboundVi(endpoint))?;
        self.posted_segment_count += segments.size() / SEGMENT_BYTES;
        if self.posted_segment_count > MAX_RECEIVES {
            return Err(WorkQueueError::TooManyReceives(self.posted_segment_count));
        }
        if segments.size() == SEGMENT_BYTES {
            vi.segments.push_back(segments.read_value(0));
            return Ok(());
        }
        self.scratch.clear();
        segments.append_to(&mut self.scratch);
        let (chunks, _) = self.scratch.as_chunks::<SEGMENT_BYTES>();
        vi.segments.extend(chunks.iter().map(|bytes| -> ReceiveSegment { zerocopy::transmute!(*bytes) }));
        Ok(())
    }

    /// Returns the segment at `index` in the receive queue of the VI `endpoint`.
    #[inline]
    pub(super) fn receive_segment(&self, endpoint: Endpoint, index: usize) -> Option<ReceiveSegment> {
        self.find_vi(endpoint)?.segments.get(index).copied()
    }

    /// Returns the capacity in bytes of the oldest receive of the VI `endpoint`.
    #[inline]
    pub(super) fn receive_capacity(&self, endpoint: Endpoint) -> Option<usize> {
        self.receive_segment(endpoint, 0).map(|first| first.len as usize + first.remaining_len as usize)
    }

    /// Returns whether the VI `endpoint` has a posted receive for each record in `batch`.
    #[cold]
    pub(super) fn has_receives_for(&self, endpoint: Endpoint, mut batch: &[u8]) -> bool {
        let segments = self.find_vi(endpoint).into_iter().flat_map(|vi| &vi.segments);
        let receive_count = segments.filter(|segment| segment.remaining_len == 0).count();
        receive_count >= std::iter::from_fn(|| take_record(&mut batch)).count()
    }

    /// Removes the oldest receive of the VI `endpoint`.
    #[inline]
    pub(super) fn consume_receive(&mut self, endpoint: Endpoint) {
        if let Some(vi) = find_vi_mut(&mut self.vis, endpoint) {
            let initial_segment_count = vi.segments.len();
            vi.pop_receive();
            self.posted_segment_count -= initial_segment_count - vi.segments.len();
        }
    }

    /// Removes one receive of the VI `endpoint` for each record in `batch`. Returns `None` if the VI is not bound.
    #[inline]
    pub(super) fn match_batch(&mut self, endpoint: Endpoint, batch: &[u8]) -> Option<BatchMatch> {
        let vi = find_vi_mut(&mut self.vis, endpoint)?;
        let (initial_segment_count, is_reliable) = (vi.segments.len(), vi.attributes.is_reliable);
        let (mut unmatched, mut delivered_count) = (batch, 0);
        let error = loop {
            if unmatched.is_empty() {
                break None;
            }
            let mut later_records = unmatched;
            let Some(record) = take_record(&mut later_records) else { break Some(Cause::Protocol) };
            let Some(capacity) = vi.pop_receive() else { break Some(Cause::NoReceive) };
            unmatched = later_records;
            if record.payload.len() > capacity && is_reliable {
                break Some(Cause::RemoteLength);
            }
            delivered_count += 1;
        };
        self.posted_segment_count -= initial_segment_count - vi.segments.len();
        Some(BatchMatch { consumed_len: batch.len() - unmatched.len(), delivered_count, error })
    }

    #[inline]
    fn find_vi(&self, endpoint: Endpoint) -> Option<&Vi> {
        self.vis.get(endpoint.vi_index()?.index()).filter(|vi| vi.endpoint == endpoint)
    }
}

#[inline]
fn find_vi_mut(vis: &mut SparseTable<Vi>, endpoint: Endpoint) -> Option<&mut Vi> {
    vis.get_mut(endpoint.vi_index()?.index()).filter(|vi| vi.endpoint == endpoint)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use zerocopy::IntoBytes;

    use super::*;
    use crate::ids::ViIndex;
    use crate::wire::record::{HEADER_LEN, encode_header};

    const PEER: MacAddr = MacAddr([2, 0, 0, 0, 0, 1]);
    const VI: Endpoint = Endpoint::vi(ViIndex(3), 1);
    const BIND: BindVi =
        BindVi { vi: VI, tag: ProtectionTag(0), peer: PEER, access: AccessFlags::empty(), is_reliable: true };

    /// Returns a table in which `VI` has segments with the given `(len, remaining_len)`.
    fn build_table(segment_lens: &[(u32, u32)]) -> EndpointTable {
        let segments: Vec<_> = segment_lens
            .iter()
            .map(|&(len, remaining_len)| ReceiveSegment::new(None, len, remaining_len))
            .collect();
        let bytes: Vec<_> = segments.as_bytes().iter().copied().map(Cell::new).collect();
        let mut table = EndpointTable::default();
        table.bind_vi(BIND).unwrap();
        table.post_receives(VI, &bytes[..]).unwrap();
        table
    }

    #[test]
    fn vi_matches_only_its_peer_and_generation() {
        let (mut table, next_generation) = (build_table(&[]), Endpoint::vi(ViIndex(3), 2));
        assert!(table.find_attributes(VI, PEER).is_some());
        assert!(table.find_attributes(VI, MacAddr([2; 6])).is_none());
        assert!(table.find_attributes(next_generation, PEER).is_none());
        let rebind = BindVi { vi: next_generation, ..BIND };
        assert_eq!(table.bind_vi(rebind), Err(WorkQueueError::InvalidVi(next_generation)));
        table.unbind(VI);
        assert_eq!(table.bind_vi(rebind), Ok(()));
    }

    #[test]
    fn consume_receive_removes_all_segments_of_oldest_receive() {
        let mut table = build_table(&[(10, 50), (20, 30), (30, 0), (5, 0)]);
        assert_eq!(table.receive_capacity(VI), Some(60));
        table.consume_receive(VI);
        assert_eq!((table.receive_capacity(VI), table.posted_segment_count), (Some(5), 1));
    }

    #[test]
    fn match_batch_stops_at_short_or_missing_receive() {
        const RECORD_LEN: usize = HEADER_LEN + 4;
        let batch = [&encode_header(4, None)[..], b"data"].concat().repeat(3);
        for (segment_lens, expected) in [
            (&[(4, 0); 3][..], (3 * RECORD_LEN, 3, None)),
            (&[(4, 0); 2], (2 * RECORD_LEN, 2, Some(Cause::NoReceive))),
            (&[(4, 0), (3, 0), (4, 0)], (2 * RECORD_LEN, 1, Some(Cause::RemoteLength))),
        ] {
            let actual = build_table(segment_lens).match_batch(VI, &batch).unwrap();
            assert_eq!((actual.consumed_len, actual.delivered_count, actual.error), expected);
        }
    }
}
