//! The allocator of packet buffers in DMA memory.
//!
//! Each buffer has an in-use flag. Only its queue's [`Pool`] sets the flag, and only its [`Lease`] clears it. A buffer
//! therefore has one owner, and neither allocation nor freeing needs a lock or an atomic read-modify-write. The value
//! of a set flag is the buffer's size class.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU8, Ordering, fence};
use std::sync::{Arc, Mutex};

use lanai_hal::{Access, Device, DmaMemory, MappedRegion, PAGE_SIZE, lock_mutex};

use super::dma_buffer::FREE;
pub(crate) use super::dma_buffer::{Buffer, DmaRange, FreeRun, Lease, NewBuffer};
pub(crate) use super::size_class::SizeClass;
use super::size_class::{BUFFER_OFFSETS, CACHE_LINE_SIZE, GROUP_SIZE};
use crate::Result;

/// The memory and the flags to which buffers point.
struct Storage {
    memory: MappedRegion,
    in_use: Vec<AtomicU8>,
}

impl Storage {
    fn is_in_use(&self) -> bool {
        self.in_use.iter().any(|in_use| in_use.load(Ordering::Acquire) != FREE)
    }
}

/// Storage that packets still use after their NIC has been dropped. Buffers hold no reference count, so this list keeps
/// it alive. Unused entries are freed whenever a pool is created or dropped.
static ORPHANS: Mutex<Vec<Arc<Storage>>> = Mutex::new(Vec::new());

fn free_orphans() {
    lock_mutex(&ORPHANS).retain(|storage| storage.is_in_use());
}

/// The mapping of a [`Storage`] for one NIC.
struct MappedStorage {
    _dma: DmaMemory,
    storage: Arc<Storage>,
}

impl Drop for MappedStorage {
    fn drop(&mut self) {
        lock_mutex(&ORPHANS).push(self.storage.clone());
        free_orphans();
    }
}

/// One queue's buffers of one size class.
///
/// A cursor scans the flags of the first `active_count` buffers. That count grows only when a scan finds few free
/// buffers, so the working set stays in the cache.
#[derive(Clone, Copy, Default)]
struct SizeClassPool {
    first_flag_index: usize,
    memory_offset: usize,
    count: usize,
    active_count: usize,
    cursor: usize,
    allocated_in_scan: usize,
}

impl SizeClassPool {
    /// Advances the cursor to the next free buffer. Returns `false` if there is none.
    #[inline]
    fn find_free_buffer(&mut self, flags: &[AtomicU8]) -> bool {
        let is_free = |flag: &AtomicU8| flag.load(Ordering::Relaxed) == FREE;
        let mut empty_scan_count = 0;
        while empty_scan_count < 2 {
            if let Some(skipped) = flags[self.cursor..self.active_count].iter().position(is_free) {
                self.cursor += skipped;
                return true;
            }
            empty_scan_count += usize::from(!self.finish_scan());
        }
        false
    }

    /// Starts the next scan, or extends this one if it found at most an eighth of the active buffers free. Returns
    /// `false` if it found none and all buffers are active.
    #[cold]
    fn finish_scan(&mut self) -> bool {
        const GROWTH_STEP: usize = 32;
        let grown_count = (self.active_count + GROWTH_STEP).min(self.count);
        let may_find_buffer = self.allocated_in_scan > 0 || grown_count > self.active_count;
        if self.allocated_in_scan <= self.active_count / 8 && grown_count > self.active_count {
            self.cursor = self.active_count;
            self.active_count = grown_count;
            self.allocated_in_scan += 1;
        } else {
            self.cursor = 0;
            self.allocated_in_scan = 0;
        }
        may_find_buffer
    }
}

/// Returns the number of free flags at the start of `flags`.
#[inline]
fn count_free_flags(flags: &[AtomicU8]) -> usize {
    const CHUNK_LEN: usize = 16;
    let is_free = |flags: &[AtomicU8]| {
        flags.iter().fold(FREE, |bits, flag| bits & flag.load(Ordering::Relaxed)) == FREE
    };
    let chunked_count =
        CHUNK_LEN * flags.as_chunks::<CHUNK_LEN>().0.iter().take_while(|chunk| is_free(*chunk)).count();
    let count = chunked_count + flags[chunked_count..].chunks(1).take_while(|flag| is_free(flag)).count();
    fence(Ordering::Acquire);
    count
}

/// The buffer allocator of one queue.
pub(crate) struct Pool {
    classes: [SizeClassPool; 4],
    dma_range: DmaRange,
    mapped: Arc<MappedStorage>,
}

impl Pool {
    /// Creates `queue_count` pools for each of `devices`, with `count(size_class)` buffers of each size class. Every
    /// device maps the memory of all the pools.
    pub(crate) fn for_queues(
        devices: &[Arc<dyn Device>],
        queue_count: usize,
        count: impl Fn(SizeClass) -> usize,
    ) -> Result<Vec<Vec<Pool>>> {
        let Some(first_device) = devices.first() else { return Ok(Vec::new()) };
        free_orphans();
        let (mut flag_count, mut memory_len) = (0, 0);
        let mut create_class_pool = |size_class: SizeClass| {
            let class_pool = SizeClassPool {
                first_flag_index: flag_count,
                memory_offset: memory_len,
                count: count(size_class),
                ..SizeClassPool::default()
            };
            flag_count += class_pool.count.next_multiple_of(CACHE_LINE_SIZE);
            if class_pool.count > 0 {
                memory_len += size_class.memory_len(class_pool.count).next_multiple_of(PAGE_SIZE);
            }
            class_pool
        };
        let classes: Vec<_> =
            (0..devices.len() * queue_count).map(|_| SizeClass::ALL.map(&mut create_class_pool)).collect();
        let memory = first_device.allocate(memory_len)?;
        let in_use: Vec<_> = (0..flag_count).map(|_| AtomicU8::new(FREE)).collect();
        _ = (in_use.as_ptr().expose_provenance(), memory.span().as_ptr().expose_provenance());
        let storage = Arc::new(Storage { memory: memory.without_file(), in_use });
        let create_pools = |(device, classes): (_, &[[SizeClassPool; 4]])| {
            let dma = DmaMemory::map(device, memory.clone(), Access::READ_WRITE)?;
            let dma_range = DmaRange::new(&dma);
            let mapped = Arc::new(MappedStorage { _dma: dma, storage: storage.clone() });
            Ok(classes.iter().map(|&classes| Pool { classes, dma_range, mapped: mapped.clone() }).collect())
        };
        devices.iter().zip(classes.chunks(queue_count)).map(create_pools).collect()
    }

    #[inline]
    pub(crate) fn dma_range(&self) -> DmaRange {
        self.dma_range
    }

    /// Returns the smallest size class of this pool whose buffers hold `len` bytes.
    #[inline]
    pub(crate) fn size_class_for(&self, len: usize) -> Option<SizeClass> {
        SizeClass::ALL
            .into_iter()
            .find(|size_class| len <= size_class.capacity() && self.classes[*size_class as usize].count > 0)
    }

    /// Allocates up to `limit` free buffers with consecutive flags, as the iterator is consumed. The iterator is empty
    /// only if `limit` is 0 or no buffer is free.
    #[inline]
    pub(crate) fn allocate_run(
        &mut self,
        size_class: SizeClass,
        limit: usize,
    ) -> impl ExactSizeIterator<Item = Buffer> {
        self.find_free_run(size_class, limit).into_buffers()
    }

    /// Returns up to `limit` free buffers. The run is empty only if `limit` is 0 or no buffer is free.
    #[inline]
    pub(crate) fn find_free_run(&mut self, size_class: SizeClass, limit: usize) -> FreeRun<'_> {
        let (class_pool, storage) = (&mut self.classes[size_class as usize], &*self.mapped.storage);
        let flags = &storage.in_use[class_pool.first_flag_index..][..class_pool.count];
        let limit = if limit > 0 && class_pool.find_free_buffer(flags) { limit } else { 0 };
        let first = class_pool.cursor;
        let offsets = &BUFFER_OFFSETS[size_class as usize][first % GROUP_SIZE..];
        let candidates = &flags[first..class_pool.active_count.min(first + limit.min(offsets.len()))];
        let free_count = count_free_flags(candidates);
        class_pool.cursor = first + free_count;
        class_pool.allocated_in_scan += free_count;
        let group_offset = class_pool.memory_offset + first / GROUP_SIZE * GROUP_SIZE * size_class.stride();
        let base = storage.memory.span().slice_from(group_offset).as_ptr();
        // SAFETY: `SizeClass::memory_len` covers the offset of every index below the count, no two buffers overlap, and
        // `ORPHANS` keeps the storage.
        unsafe { FreeRun::new(size_class, &candidates[..free_count], offsets, base) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scan_finds_last_free_buffer_and_fails_when_none_is_free() {
        let flags: Vec<_> = (0..100).map(|index| AtomicU8::new(if index == 99 { FREE } else { 0 })).collect();
        let mut class_pool = SizeClassPool { count: flags.len(), ..SizeClassPool::default() };
        assert!(class_pool.find_free_buffer(&flags));
        assert_eq!(class_pool.cursor, 99);
        flags[99].store(0, Ordering::Relaxed);
        assert!(!class_pool.find_free_buffer(&flags));
    }
}
