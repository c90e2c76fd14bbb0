//! The allocator of library buffers. It divides a few large DMA mappings into blocks, so most allocations need no
//! request to the device.

use std::ptr::NonNull;
use std::sync::{Arc, Mutex, Weak};

use lanai_hal::{Device, DmaMemory, MappedRegion, lock_mutex};

use super::arena::{Arena, ArenaMemory, Block, BlockPool, MAX_BLOCK_LEN};
use super::extent::DmaAddressSpace;
use super::owned::Buffer;
use crate::error::Result;

pub(crate) struct BufferAllocator {
    device_name: String,
    /// The device that accesses the buffers by DMA. `None` with the software backend.
    dma_device: Option<Arc<dyn Device>>,
    pool: Arc<BlockPool>,
    arenas: Mutex<Vec<Weak<Arena>>>,
}

impl BufferAllocator {
    pub(crate) fn new(device_name: &str, dma_device: Option<Arc<dyn Device>>) -> BufferAllocator {
        BufferAllocator {
            device_name: device_name.into(),
            dma_device,
            pool: Arc::default(),
            arenas: Mutex::default(),
        }
    }

    pub(crate) fn device_name(&self) -> &str {
        &self.device_name
    }

    /// Returns the memory that this allocator's transport engine can access.
    pub(crate) fn address_space(&self) -> DmaAddressSpace {
        match self.dma_device {
            Some(_) => DmaAddressSpace::Arenas(self.pool.allocator_id()),
            None => DmaAddressSpace::Process,
        }
    }

    /// Allocates a buffer of `len` bytes, which may contain data from the block's previous use.
    pub(crate) fn allocate(&self, len: usize) -> Result<Buffer> {
        self.pool.generation.check_owner(&self.device_name)?;
        let block = if len > MAX_BLOCK_LEN {
            Block { arena: self.map_arena(len)?, offset: 0 }
        } else if let Some(block) = self.pool.allocate_block(len) {
            block
        } else {
            let arena_len = self.pool.next_arena_len(len);
            let arena = self.map_arena(arena_len)?;
            self.pool.add_arena(arena.clone(), arena_len, len);
            Block { arena, offset: 0 }
        };
        Ok(Buffer::from_block(block, len))
    }

    /// Allocates a buffer of `len` zero bytes.
    pub(crate) fn allocate_zeroed(&self, len: usize) -> Result<Buffer> {
        let mut buffer = self.allocate(len)?;
        // A longer buffer is a new mapping, which is already zeroed.
        if len <= MAX_BLOCK_LEN {
            buffer.fill(0);
        }
        Ok(buffer)
    }

    /// Allocates a buffer that contains a copy of `bytes`.
    pub(crate) fn allocate_copy(&self, bytes: &[u8]) -> Result<Buffer> {
        let mut buffer = self.allocate(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }

    /// Unmaps the arenas that have had no block in use since the last call. Blocks until the device has replied.
    pub(crate) fn release_idle_arenas(&self) {
        // The vector holds the last reference to each idle arena, so the unmapping happens outside the pool's lock.
        self.pool.remove_idle_arenas(&self.collect_arenas());
    }

    /// Revokes DMA access to all buffers, for a device that could not be stopped.
    pub(crate) fn revoke_access(&self) {
        // A forked child has a private snapshot, which revocation would replace with the parent's current bytes.
        if self.pool.generation.is_inherited() {
            return;
        }
        for arena in self.collect_arenas() {
            if let Err(error) = arena.revoke_access() {
                log::warn!("{} may still write to buffers: {error}", self.device_name);
            }
        }
    }

    /// Maps an arena of `len` bytes. Blocks until the device has replied, so the caller must hold no allocator lock.
    fn map_arena(&self, len: usize) -> Result<Arc<Arena>> {
        let memory = match &self.dma_device {
            Some(device) => ArenaMemory::Dma(DmaMemory::new(device, len)?),
            None => ArenaMemory::Private(MappedRegion::new_anonymous(len)?),
        };
        let arena = Arc::new(Arena::new(memory, &self.pool));
        let mut arenas = lock_mutex(&self.arenas);
        arenas.retain(|arena| arena.strong_count() != 0);
        arenas.push(Arc::downgrade(&arena));
        Ok(arena)
    }

    fn collect_arenas(&self) -> Vec<Arc<Arena>> {
        lock_mutex(&self.arenas).iter().filter_map(Weak::upgrade).collect()
    }
}

impl Buffer {
    /// Wraps `bytes` as [`from_raw`](Self::from_raw) does, but with their DMA mapping, so they need no bounce buffer.
    /// Returns `None` unless one arena of `allocator` contains all of `bytes`.
    ///
    /// # Safety
    /// As for `from_raw`.
    #[allow(unsafe_code)]
    pub(crate) unsafe fn from_mapped(allocator: &BufferAllocator, bytes: NonNull<[u8]>) -> Option<Buffer> {
        let arenas = allocator.collect_arenas();
        let mapping = arenas.iter().find_map(|arena| Some(arena.mapping(arena.find_offset(bytes)?)))?;
        // SAFETY: the caller guarantees the contract of `from_raw`, and `mapping` is the mapping of `bytes`.
        Some(unsafe { Buffer::from_raw_mapped(bytes, mapping) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn allocate_zeroed_reuses_and_clears_freed_block_of_same_size_class() {
        let allocator = BufferAllocator::new("test", None);
        let freed_address = allocator.allocate_copy(&[7; 100]).unwrap().as_ptr();
        let (reused, other) = (allocator.allocate_zeroed(128).unwrap(), allocator.allocate(128).unwrap());
        assert_eq!((reused.as_ptr(), &reused[..]), (freed_address, &[0; 128][..]));
        assert_ne!(other.as_ptr(), freed_address);
    }

    #[test]
    fn arena_is_unmapped_after_one_full_scan_without_use() {
        let allocator = BufferAllocator::new("test", None);
        let count_arenas_after_scan = || {
            allocator.release_idle_arenas();
            allocator.collect_arenas().len()
        };
        let buffer = allocator.allocate(64).unwrap();
        assert_eq!([count_arenas_after_scan(), count_arenas_after_scan()], [1, 1]);
        drop(buffer);
        assert_eq!([count_arenas_after_scan(), count_arenas_after_scan()], [1, 0]);
    }
}
