//! Arenas (large mappings that are divided into blocks), and the free lists of their blocks.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use lanai_hal::{DmaMemory, MappedRegion, ProcessGeneration, Span, lock_mutex};
use lanai_protocol::BusAddr;

const MIN_BLOCK_LEN: usize = 64;
/// A longer buffer gets a dedicated arena, which is unmapped when the buffer is dropped.
pub(super) const MAX_BLOCK_LEN: usize = 4 << 20;
const MIN_ARENA_LEN: usize = 1 << 20;
const MAX_ARENA_LEN: usize = 64 << 20;
const SIZE_CLASS_COUNT: usize = MAX_BLOCK_LEN.ilog2() as usize + 1;

/// Identifies the allocator whose device can access a buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct AllocatorId(usize);

/// The address at which one device accesses a buffer.
#[derive(Clone, Copy)]
pub(super) struct DmaMapping {
    pub(super) allocator: AllocatorId,
    pub(super) bus_address: BusAddr,
}

impl DmaMapping {
    /// The mapping of memory outside all arenas. No allocator has its identifier.
    pub(super) const NONE: DmaMapping = DmaMapping { allocator: AllocatorId(0), bus_address: BusAddr(0) };
}

pub(super) enum ArenaMemory {
    Dma(DmaMemory),
    /// Memory for the software backend, which needs no DMA mapping.
    Private(MappedRegion),
}

pub(super) struct Arena {
    memory: ArenaMemory,
    pool: Weak<BlockPool>,
    /// Number of allocated blocks. This and `was_used` change only under the lock of the pool's free lists.
    live_block_count: AtomicUsize,
    /// Whether a block was allocated or freed since the last [`BlockPool::remove_idle_arenas`].
    was_used: AtomicBool,
}

impl Arena {
    /// Creates an arena whose block at offset 0 is already allocated.
    pub(super) fn new(memory: ArenaMemory, pool: &Arc<BlockPool>) -> Arena {
        Arena { memory, pool: Arc::downgrade(pool), live_block_count: 1.into(), was_used: true.into() }
    }

    #[inline]
    pub(super) fn span(&self) -> Span<'_> {
        match &self.memory {
            ArenaMemory::Dma(memory) => memory.span(),
            ArenaMemory::Private(region) => region.span(),
        }
    }

    /// Returns the DMA mapping of the byte at `offset`.
    pub(super) fn mapping(&self, offset: usize) -> DmaMapping {
        match &self.memory {
            ArenaMemory::Dma(memory) => DmaMapping {
                allocator: AllocatorId(self.pool.as_ptr().addr()),
                bus_address: memory.address() + offset,
            },
            ArenaMemory::Private(_) => DmaMapping::NONE,
        }
    }

    /// Returns the offset of `bytes` if the arena contains all of them.
    pub(super) fn find_offset(&self, bytes: NonNull<[u8]>) -> Option<usize> {
        let offset = bytes.addr().get().checked_sub(self.span().as_ptr().addr().get())?;
        self.span().get(offset, bytes.len()).map(|_| offset)
    }

    /// Revokes the device's access to the arena.
    pub(super) fn revoke_access(&self) -> lanai_driver::Result<()> {
        match &self.memory {
            ArenaMemory::Dma(memory) => Ok(memory.revoke_access()?),
            ArenaMemory::Private(_) => Ok(()),
        }
    }

    /// Returns the block at `start`, which was allocated for `len` bytes, to its free list.
    pub(super) fn free_block(self: Arc<Arena>, start: NonNull<u8>, len: usize) {
        if len <= MAX_BLOCK_LEN
            && let Some(pool) = self.pool.upgrade()
            && !pool.generation.is_inherited()
        {
            let offset = start.addr().get() - self.span().as_ptr().addr().get();
            let mut free_lists = lock_mutex(&pool.free_lists);
            self.adjust_block_count(-1);
            free_lists.blocks_mut(len).push(Block { arena: self, offset });
        }
    }

    #[inline]
    fn adjust_block_count(&self, change: isize) {
        self.live_block_count.store(self.live_block_count.load(Relaxed).wrapping_add_signed(change), Relaxed);
        self.was_used.store(true, Relaxed);
    }

    /// Returns whether no block has been in use since the last call.
    fn take_idle_flag(&self) -> bool {
        !self.was_used.swap(false, Relaxed) && self.live_block_count.load(Relaxed) == 0
    }
}

/// A range of an arena that belongs to at most one buffer.
pub(super) struct Block {
    pub(super) arena: Arc<Arena>,
    pub(super) offset: usize,
}

/// The newest arena. Blocks are bump-allocated from it when their free list is empty.
struct CurrentArena {
    arena: Arc<Arena>,
    used_len: usize,
    len: usize,
}

#[derive(Default)]
struct FreeLists {
    /// Indexed by the base-2 logarithm of the block length.
    size_classes: [Vec<Block>; SIZE_CLASS_COUNT],
    current: Option<CurrentArena>,
}

impl FreeLists {
    /// Returns the free list for buffers of `len` bytes.
    fn blocks_mut(&mut self, len: usize) -> &mut Vec<Block> {
        &mut self.size_classes[block_len(len).ilog2() as usize]
    }

    fn bump_allocate_block(&mut self, len: usize) -> Option<Block> {
        let current =
            self.current.as_mut().filter(|current| current.used_len + block_len(len) <= current.len)?;
        let offset = current.used_len;
        current.used_len += block_len(len);
        Some(Block { arena: current.arena.clone(), offset })
    }
}

/// The free blocks of one allocator, in power-of-two size classes.
#[derive(Default)]
pub(super) struct BlockPool {
    /// A forked child must not lock `free_lists`, which another thread may have held at the fork.
    pub(super) generation: ProcessGeneration,
    free_lists: Mutex<FreeLists>,
}

impl BlockPool {
    pub(super) fn allocator_id(&self) -> AllocatorId {
        AllocatorId(std::ptr::from_ref(self).addr())
    }

    /// Allocates a block for `len` bytes, at most [`MAX_BLOCK_LEN`], from the existing arenas.
    #[inline]
    pub(super) fn allocate_block(&self, len: usize) -> Option<Block> {
        let mut free_lists = lock_mutex(&self.free_lists);
        let block = free_lists.blocks_mut(len).pop().or_else(|| free_lists.bump_allocate_block(len))?;
        block.arena.adjust_block_count(1);
        Some(block)
    }

    /// Returns the length of the arena to map when no block for `len` bytes is free. Arena lengths double.
    pub(super) fn next_arena_len(&self, len: usize) -> usize {
        let current_len = lock_mutex(&self.free_lists).current.as_ref().map_or(0, |current| current.len);
        (2 * current_len).clamp(MIN_ARENA_LEN, MAX_ARENA_LEN).max(block_len(len))
    }

    /// Makes `arena` the source of new blocks. Its first block is allocated for `first_len` bytes.
    pub(super) fn add_arena(&self, arena: Arc<Arena>, arena_len: usize, first_len: usize) {
        let current = CurrentArena { arena, used_len: block_len(first_len), len: arena_len };
        lock_mutex(&self.free_lists).current = Some(current);
    }

    /// Drops the pool's references to those `arenas` that have had no block in use since the last call.
    pub(super) fn remove_idle_arenas(&self, arenas: &[Arc<Arena>]) {
        let mut free_lists = lock_mutex(&self.free_lists);
        let idle_arenas = Vec::from_iter(arenas.iter().filter(|arena| arena.take_idle_flag()));
        if idle_arenas.is_empty() {
            return;
        }
        let is_idle =
            |arena: &Arc<Arena>| idle_arenas.iter().any(|idle_arena| Arc::ptr_eq(idle_arena, arena));
        free_lists.current.take_if(|current| is_idle(&current.arena));
        for blocks in &mut free_lists.size_classes {
            blocks.retain(|block| !is_idle(&block.arena));
            blocks.shrink_to_fit();
        }
    }
}

/// Returns the length of the smallest block that holds `len` bytes.
fn block_len(len: usize) -> usize {
    len.max(MIN_BLOCK_LEN).next_power_of_two()
}
