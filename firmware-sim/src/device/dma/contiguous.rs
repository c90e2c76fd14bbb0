//! A virtually contiguous view of mappings that are adjacent in bus address space.
//!
//! Behind a guest's IOMMU, a buffer is mapped page by page from scattered guest memory. Remapping those pages
//! consecutively lets the transport access the buffer as one slice.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use lanai_hal::{MappedRegion, Span};
use lanai_protocol::BusAddr;

/// The kernel allows a process 65,530 mappings, and the server reserves most of them for clients' files.
const MAX_REMAPPED_RANGES: usize = 12_288;
static REMAPPED_RANGE_COUNT: AtomicUsize = AtomicUsize::new(0);

pub(super) struct ContiguousView {
    start: BusAddr,
    region: MappedRegion,
    /// This view's share of `REMAPPED_RANGE_COUNT`.
    range_count: usize,
}

impl ContiguousView {
    /// Remaps `regions`, which cover consecutive bus addresses from `start`.
    pub(super) fn new(start: BusAddr, regions: &[&MappedRegion]) -> Option<ContiguousView> {
        let range_count = regions.chunk_by(|region, next| region.is_followed_by(next)).count();
        if REMAPPED_RANGE_COUNT.fetch_add(range_count, Relaxed) + range_count <= MAX_REMAPPED_RANGES
            && let Some(region) = MappedRegion::concatenate(regions)
        {
            return Some(ContiguousView { start, region, range_count });
        }
        REMAPPED_RANGE_COUNT.fetch_sub(range_count, Relaxed);
        log::warn!("cannot remap {range_count} scattered ranges at {start}; use hugepages in the guest");
        None
    }

    /// Returns `len` bytes at `address`, which must not be below the start of the view.
    pub(super) fn span(&self, address: BusAddr, len: usize) -> Option<Span<'_>> {
        self.region.span().get((address.0 - self.start.0) as usize, len)
    }
}

impl Drop for ContiguousView {
    fn drop(&mut self) {
        REMAPPED_RANGE_COUNT.fetch_sub(self.range_count, Relaxed);
    }
}
