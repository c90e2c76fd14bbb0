//! Memory that is mapped for DMA during the lifetime of its owner.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use lanai_protocol::BusAddr;
use lanai_protocol::pci::Access;

use crate::{Device, Error, MappedRegion, PAGE_SIZE, Result, Span};

/// Memory that is mapped for DMA, and unmapped on drop.
///
/// The backend holds a separate reference to the pages, so a device that ignores the unmap cannot access memory that
/// this process has reused.
pub struct DmaMemory {
    device: Arc<dyn Device>,
    region: MappedRegion,
    address: BusAddr,
    is_mapped: AtomicBool,
}

impl DmaMemory {
    /// Allocates at least `len` zeroed bytes that `device` can read and write.
    ///
    /// # Errors
    /// Those of [`Device::allocate`] and [`Device::map_dma`].
    pub fn new(device: &Arc<dyn Device>, len: usize) -> Result<DmaMemory> {
        let rounded_len = len.max(1).checked_next_multiple_of(PAGE_SIZE);
        let len = rounded_len.ok_or_else(|| {
            Error::out_of_range("the DMA memory length", len, 0..=usize::MAX - PAGE_SIZE + 1)
        })?;
        DmaMemory::map(device, device.allocate(len)?, Access::READ_WRITE)
    }

    /// Maps the existing memory `region` for DMA with `access`.
    ///
    /// # Errors
    /// Those of [`Device::map_dma`].
    pub fn map(device: &Arc<dyn Device>, region: MappedRegion, access: Access) -> Result<DmaMemory> {
        let address = device.map_dma(&region, access)?;
        // Otherwise the process's file descriptor limit would limit the number of mappings.
        let region = region.without_file();
        Ok(DmaMemory { address, device: device.clone(), region, is_mapped: AtomicBool::new(true) })
    }

    /// Ends the device's access before the drop, and keeps the contents. If the device does not respond, the memory is
    /// replaced by a private copy.
    ///
    /// # Errors
    /// If the unmap fails and the memory cannot be made private.
    pub fn revoke_access(&self) -> Result<()> {
        self.unmap().or_else(|error| self.region.make_private().unwrap_or(Err(error)))
    }

    fn unmap(&self) -> Result<()> {
        if !self.is_mapped.swap(false, Relaxed) {
            return Ok(());
        }
        self.device.unmap_dma(self.address, self.region.len())
    }

    /// Returns the bus address of the first byte.
    #[inline]
    pub fn address(&self) -> BusAddr {
        self.address
    }

    /// Returns the process's mapping of the memory.
    #[inline]
    pub fn mapped_region(&self) -> &MappedRegion {
        &self.region
    }

    /// Returns a view of the bytes.
    #[inline]
    pub fn span(&self) -> Span<'_> {
        self.region.span()
    }
}

impl Drop for DmaMemory {
    fn drop(&mut self) {
        match self.unmap() {
            Ok(()) | Err(Error::Gone { .. } | Error::Inherited { .. }) => {}
            Err(error) => log::warn!("{}: cannot unmap {}: {error}", self.device.name(), self.address),
        }
    }
}
