//! The DMA mappings of one function.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use lanai_hal::MappedRegion;
use lanai_protocol::BusAddr;
use lanai_protocol::pci::Access;
use lanai_protocol::vfio_user::MAX_DMA_MAPS;

use super::contiguous::ContiguousView;
use super::remote::RemoteMemory;

/// The maximum number of mappings for which a linear search is used. The processor can speculate through a linear
/// search, whereas each step of a binary search depends on the previous load.
const MAX_LINEAR_SEARCH_LEN: usize = 8;

/// The memory behind a range of bus addresses.
#[derive(Clone)]
pub(crate) enum DmaBacking {
    /// Memory that is mapped into this process, with the same length as the range.
    Mapped(MappedRegion),
    /// Memory that only its owner can access.
    Remote(Arc<dyn RemoteMemory>),
}

/// The reason why a range cannot be mapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum MapError {
    #[error(
        "the range of {len} bytes at {address} is empty, wraps around, or differs in length from its memory"
    )]
    InvalidRange { address: BusAddr, len: u64 },
    #[error("the range of {len} bytes at {address} overlaps a mapping")]
    Overlap { address: BusAddr, len: u64 },
    #[error("a function has at most {MAX_DMA_MAPS} mappings")]
    TooManyMappings,
}

/// The mapping of the bus addresses `first..=last`.
pub(super) struct Mapping {
    pub(super) first: u64,
    pub(super) last: u64,
    pub(super) access: Access,
    pub(super) backing: DmaBacking,
    /// The view of this mapping and the adjacent ones, created on first use.
    contiguous_view: OnceLock<Option<Arc<ContiguousView>>>,
}

impl Mapping {
    #[inline]
    pub(super) fn offset_of(&self, address: BusAddr) -> usize {
        (address.0 - self.first) as usize
    }

    /// Returns the part of this mapping that covers `first..=last`.
    fn slice(&self, first: u64, last: u64) -> Option<Mapping> {
        let backing = match &self.backing {
            DmaBacking::Mapped(region) => {
                DmaBacking::Mapped(region.get(self.offset_of(BusAddr(first)), (last - first) as usize + 1)?)
            }
            remote => remote.clone(),
        };
        Some(Mapping { first, last, access: self.access, backing, contiguous_view: OnceLock::new() })
    }
}

/// Creates the view of adjacent `mappings` in descending order, if there are several and all are local.
fn create_view(mappings: &[Mapping]) -> Option<Arc<ContiguousView>> {
    let [_, .., lowest] = mappings else { return None };
    let regions = mappings.iter().rev().map(|mapping| match &mapping.backing {
        DmaBacking::Mapped(region) => Some(region),
        DmaBacking::Remote(_) => None,
    });
    ContiguousView::new(BusAddr(lowest.first), &regions.collect::<Option<Vec<_>>>()?).map(Arc::new)
}

/// A set of disjoint mappings.
#[derive(Default)]
pub(super) struct DmaAddressSpace {
    /// Sorted by descending address. A guest's IOMMU driver allocates from the top, so insertions usually append.
    mappings: Vec<Mapping>,
    /// Whether any mapping's `contiguous_view` is initialized.
    has_views: AtomicBool,
}

impl DmaAddressSpace {
    /// Returns the index of the first mapping that starts at or below `address`.
    #[inline]
    fn index_at_or_below(&self, address: u64) -> usize {
        self.mappings.partition_point(|mapping| mapping.first > address)
    }

    /// Returns the mapping that contains `address`.
    #[inline]
    pub(super) fn find(&self, address: BusAddr) -> Option<&Mapping> {
        let candidate = if self.mappings.len() <= MAX_LINEAR_SEARCH_LEN {
            self.mappings.iter().find(|mapping| mapping.first <= address.0)
        } else {
            self.mappings.get(self.index_at_or_below(address.0))
        };
        candidate.filter(|mapping| address.0 <= mapping.last)
    }

    /// Returns a view of the longest run of adjacent mappings with equal permissions that contains `address`.
    pub(super) fn contiguous_view(&self, address: BusAddr) -> Option<&ContiguousView> {
        let mapping = self.find(address)?;
        if mapping.contiguous_view.get().is_none() {
            let index = self.index_at_or_below(address.0);
            let are_adjacent =
                |pair: &&[Mapping]| pair[0].first == pair[1].last + 1 && pair[0].access == pair[1].access;
            let count_above = self.mappings[..=index].windows(2).rev().take_while(are_adjacent).count();
            let count_below = self.mappings[index..].windows(2).take_while(are_adjacent).count();
            let run = &self.mappings[index - count_above..=index + count_below];
            let view = create_view(run);
            for member in run {
                member.contiguous_view.get_or_init(|| view.clone());
            }
            self.has_views.store(true, Relaxed);
        }
        mapping.contiguous_view.get()?.as_deref()
    }

    fn invalidate_views(&mut self) {
        if std::mem::take(self.has_views.get_mut()) {
            for mapping in &mut self.mappings {
                mapping.contiguous_view.take();
            }
        }
    }

    pub(super) fn map(
        &mut self,
        address: BusAddr,
        len: u64,
        access: Access,
        backing: DmaBacking,
    ) -> Result<(), MapError> {
        let has_other_len = matches!(&backing, DmaBacking::Mapped(region) if region.len() as u64 != len);
        let last = match len.checked_sub(1).and_then(|last_offset| address.0.checked_add(last_offset)) {
            Some(last) if !has_other_len => last,
            _ => return Err(MapError::InvalidRange { address, len }),
        };
        let index = self.index_at_or_below(last);
        if self.mappings.get(index).is_some_and(|below| below.last >= address.0) {
            return Err(MapError::Overlap { address, len });
        }
        if self.mappings.len() >= MAX_DMA_MAPS {
            return Err(MapError::TooManyMappings);
        }
        self.invalidate_views();
        let mapping = Mapping { first: address.0, last, access, backing, contiguous_view: OnceLock::new() };
        self.mappings.insert(index, mapping);
        Ok(())
    }

    /// Unmaps `len` bytes at `address`. The range can contain holes and extend past the end of the address space.
    pub(super) fn unmap(&mut self, address: BusAddr, len: u64) {
        let Some(last_offset) = len.checked_sub(1) else { return };
        let (first, last) = (address.0, address.0.saturating_add(last_offset));
        self.invalidate_views();
        let indices =
            self.index_at_or_below(last)..self.mappings.partition_point(|mapping| mapping.last >= first);
        let overlapping = &self.mappings[indices.clone()];
        let highest = overlapping.first().filter(|highest| highest.last > last);
        let lowest = overlapping.last().filter(|lowest| lowest.first < first);
        let lower_remainder = lowest.and_then(|lowest| lowest.slice(lowest.first, first - 1));
        // If splitting a mapping could exceed the limit, its upper remainder is unmapped too.
        let upper_remainder = highest
            .filter(|_| self.mappings.len() < MAX_DMA_MAPS || lower_remainder.is_none())
            .and_then(|highest| highest.slice(last + 1, highest.last));
        self.mappings.splice(indices, upper_remainder.into_iter().chain(lower_remainder));
    }
}

#[cfg(test)]
mod tests {
    use lanai_hal::{PAGE_SIZE, Span};

    use super::*;

    const START: BusAddr = BusAddr(1 << 32);

    /// Maps pages 3, 0 and 1 of `memory` at consecutive bus addresses.
    fn map_scattered_pages(memory: &MappedRegion) -> DmaAddressSpace {
        let mut space = DmaAddressSpace::default();
        for (index, page) in [3, 0, 1].into_iter().enumerate() {
            let backing = DmaBacking::Mapped(memory.get(page * PAGE_SIZE, PAGE_SIZE).unwrap());
            space.map(START + index * PAGE_SIZE, PAGE_SIZE as u64, Access::READ_WRITE, backing).unwrap();
        }
        space
    }

    fn view_prefix(space: &DmaAddressSpace, len: usize) -> Option<Span<'_>> {
        space.contiguous_view(START)?.span(START, len)
    }

    #[test]
    fn contiguous_view_covers_scattered_pages_until_one_is_unmapped() {
        let memory = MappedRegion::new_shared("guest", 4 * PAGE_SIZE).unwrap();
        let mut space = map_scattered_pages(&memory);
        view_prefix(&space, 3 * PAGE_SIZE).unwrap().write_bytes(PAGE_SIZE - 1, &[7, 8]);
        assert_eq!([4 * PAGE_SIZE - 1, 0].map(|offset| memory.span().read::<u8>(offset)), [7, 8]);
        assert!(view_prefix(&space, 3 * PAGE_SIZE + 1).is_none());

        space.unmap(START + 2 * PAGE_SIZE, PAGE_SIZE as u64);
        assert!(view_prefix(&space, 3 * PAGE_SIZE).is_none());
        assert!(view_prefix(&space, 2 * PAGE_SIZE).is_some());
    }

    #[test]
    fn contiguous_view_fails_when_file_is_not_sealed() {
        let file = rustix::fs::memfd_create("unsealed", rustix::fs::MemfdFlags::empty()).unwrap();
        rustix::fs::ftruncate(&file, 4 * PAGE_SIZE as u64).unwrap();
        let memory = MappedRegion::map_file(&file, 0, 4 * PAGE_SIZE, Access::READ_WRITE).unwrap();
        assert!(view_prefix(&map_scattered_pages(&memory), 2 * PAGE_SIZE).is_none());
    }
}
