//! Allocation of bus addresses (IOVAs) for DMA mappings.

use std::collections::BTreeMap;
use std::ops::Range;

use lanai_protocol::BusAddr;

use crate::{Error, PAGE_SIZE, Result};

/// A first-fit allocator for the bus addresses of one IOMMU domain.
#[derive(Debug)]
pub struct IovaAllocator {
    /// The end of each free range, keyed by its start.
    free_ranges: BTreeMap<u64, u64>,
}

impl Default for IovaAllocator {
    /// Creates the address space of an emulated device. It starts at 4 GiB, so a driver that truncates an address to 32
    /// bits causes a fault.
    fn default() -> IovaAllocator {
        IovaAllocator::new(std::iter::once(1 << 32..1 << 46))
    }
}

impl IovaAllocator {
    /// Unmapped bytes after each mapping, so that an overrun faults.
    const GUARD_LEN: u64 = PAGE_SIZE as u64;

    /// Creates an allocator for `ranges`, which must not overlap.
    pub fn new(ranges: impl IntoIterator<Item = Range<u64>>) -> IovaAllocator {
        IovaAllocator { free_ranges: ranges.into_iter().map(|range| (range.start, range.end)).collect() }
    }

    /// Allocates `len` bytes at the lowest free multiple of `alignment`.
    ///
    /// # Errors
    /// [`Error::Invalid`] if no free range is large enough.
    pub fn allocate(&mut self, len: usize, alignment: usize) -> Result<BusAddr> {
        let fit = self.free_ranges.iter().find_map(|(&range_start, &range_end)| {
            let start = range_start.checked_next_multiple_of(alignment as u64)?;
            let end = start.checked_add(len as u64)?.checked_add(Self::GUARD_LEN)?;
            (end <= range_end).then_some((range_start..range_end, start..end))
        });
        let (range, allocated) = fit.ok_or_else(|| {
            Error::invalid_argument(
                "the DMA mapping length",
                len,
                "a length that fits a free range of bus addresses",
            )
        })?;
        self.free_ranges.remove(&range.start);
        for remainder in [range.start..allocated.start, allocated.end..range.end] {
            if !remainder.is_empty() {
                self.free_ranges.insert(remainder.start, remainder.end);
            }
        }
        Ok(BusAddr(allocated.start))
    }

    /// Frees the `len` bytes at `address`, which [`IovaAllocator::allocate`] returned.
    pub fn free(&mut self, address: BusAddr, len: usize) {
        let guard_end = address.0.saturating_add(len as u64).saturating_add(Self::GUARD_LEN);
        let end = self.free_ranges.remove(&guard_end).unwrap_or(guard_end);
        let start = match self.free_ranges.range(..address.0).next_back() {
            Some((&previous_start, &previous_end)) if previous_end == address.0 => previous_start,
            _ => address.0,
        };
        self.free_ranges.insert(start, end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn allocations_are_aligned_and_guarded_and_merge_when_freed() {
        let mut allocator = IovaAllocator::new(std::iter::once(0x1000..0x10000));
        let addresses =
            [0x1000, 0x4000, 0x1000].map(|alignment| allocator.allocate(0x1000, alignment).unwrap());
        assert_eq!(addresses, [0x1000, 0x4000, 0x6000].map(BusAddr));
        assert!(allocator.allocate(0xe000, PAGE_SIZE).is_err());
        for index in [0, 2, 1] {
            allocator.free(addresses[index], 0x1000);
        }
        assert_eq!(allocator.allocate(0xe000, PAGE_SIZE).unwrap(), BusAddr(0x1000));
    }
}
