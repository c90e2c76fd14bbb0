//! The DMA state of one function.

use std::cell::{Cell, RefCell};
use std::ops::RangeInclusive;

use lanai_protocol::BusAddr;
use lanai_protocol::pci::Access;

use super::address_space::{DmaAddressSpace, DmaBacking, MapError, Mapping};
use super::posted_writes::{PostedWrites, WriteEvent};
use super::read_attempt::ReadAttempt;
use super::remote::{Transfer, TransferError};

/// A function's DMA mappings, and its outstanding transfers to remote memory.
#[derive(Default)]
pub(crate) struct DmaEngine {
    address_space: DmaAddressSpace,
    read_attempt: ReadAttempt,
    posted_writes: RefCell<PostedWrites>,
    // Two properties of `posted_writes`, cached so that the data path does not borrow the `RefCell`.
    has_posted_writes: Cell<bool>,
    is_above_watermark: Cell<bool>,
}

impl DmaEngine {
    #[inline]
    pub(super) fn address_space(&self) -> &DmaAddressSpace {
        &self.address_space
    }

    #[inline]
    pub(in crate::device) fn read_attempt(&self) -> &ReadAttempt {
        &self.read_attempt
    }

    pub(crate) fn map(
        &mut self,
        address: BusAddr,
        len: u64,
        access: Access,
        backing: DmaBacking,
    ) -> Result<(), MapError> {
        self.address_space.map(address, len, access, backing)
    }

    /// Removes all mappings in a range, and cancels the posted writes to it.
    pub(crate) fn unmap(&mut self, address: BusAddr, len: u64) {
        if let Some(last_offset) = len.checked_sub(1) {
            self.cancel_posted_writes(address.0..=address.0.saturating_add(last_offset));
        }
        self.address_space.unmap(address, len);
    }

    #[inline]
    pub(crate) fn has_posted_writes(&self) -> bool {
        self.has_posted_writes.get()
    }

    /// Returns whether the posted writes have reached their high watermark, so that the function must get neither
    /// polls nor frames.
    #[inline]
    pub(crate) fn is_backlogged(&self) -> bool {
        self.is_above_watermark.get()
    }

    /// Queues a write of `data` at `address`. The whole range must be within `mapping`.
    #[cold]
    pub(super) fn post_write(
        &self,
        mapping: &Mapping,
        address: BusAddr,
        data: &[u8],
    ) -> Result<(), TransferError> {
        self.update_posted_writes(|writes| match &mapping.backing {
            DmaBacking::Remote(memory) => {
                let chunk_size = memory.max_transfer_size();
                for (index, chunk) in data.chunks(chunk_size).enumerate() {
                    writes.push(
                        Transfer::new_write(address + index * chunk_size, chunk),
                        mapping.backing.clone(),
                    )?;
                }
                Ok(())
            }
            DmaBacking::Mapped(region) => {
                let target = region.get(mapping.offset_of(address), data.len());
                let target = target.expect("the range is within the mapping");
                writes.push(Transfer::new_write(address, data), DmaBacking::Mapped(target))
            }
        })
    }

    /// Orders an interrupt on `vector` after the posted writes, of which there must be at least one.
    pub(crate) fn defer_interrupt(&self, vector: usize) {
        self.posted_writes.borrow_mut().defer_interrupt(vector);
    }

    pub(crate) fn retire_posted_writes(&self) -> Vec<WriteEvent> {
        self.update_posted_writes(PostedWrites::retire)
    }

    /// Cancels the posted writes to the bus addresses in `range`, to which the function has lost access.
    pub(crate) fn cancel_posted_writes(&mut self, range: RangeInclusive<u64>) {
        self.posted_writes.get_mut().cancel(range);
    }

    fn update_posted_writes<T>(&self, update: impl FnOnce(&mut PostedWrites) -> T) -> T {
        let mut writes = self.posted_writes.borrow_mut();
        let result = update(&mut writes);
        self.has_posted_writes.set(!writes.is_empty());
        self.is_above_watermark.set(writes.is_above_watermark());
        result
    }
}
