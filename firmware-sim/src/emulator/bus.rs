//! The driver operations that need emulator-wide state or a function lookup. Back ends run the others on the
//! [`Function`](crate::function::Function) through [`Firmware::access`].

use lanai_hal::BarLayout;
use lanai_protocol::pci::{InterruptKind, Region};
use lanai_protocol::{BusAddr, Time};

use super::Firmware;
use crate::device::InterruptTrigger;
use crate::error::Result;
use crate::id::FunctionId;

impl Firmware {
    /// Returns the layout of BAR `index`, which is empty if `id` is not connected.
    pub(crate) fn bar_layout(&self, id: FunctionId, index: u8) -> BarLayout {
        self.functions.get(id).map(|function| function.model.bar_layout(index)).unwrap_or_default()
    }

    /// Returns the number of vectors of `kind`, which is 0 if `id` is not connected.
    pub(crate) fn vector_count(&self, id: FunctionId, kind: InterruptKind) -> usize {
        self.functions.get(id).map_or(0, |function| function.model.vector_count(kind))
    }

    /// Performs a driver's trapped write. Any command that it starts has completed on return, except for DMA to
    /// remote memory.
    pub(crate) fn write(
        &mut self,
        now: Time,
        id: FunctionId,
        region: Region,
        offset: usize,
        data: &[u8],
    ) -> Result<()> {
        self.access(now, id, |function| function.write(now, region, offset, data))??;
        let is_bus_master =
            self.functions.get(id).is_some_and(|function| function.context.config().is_bus_master());
        if region == Region::Config && is_bus_master {
            self.apply_deferred_faults(now, id);
        }
        Ok(())
    }

    /// Selects the interrupt type `kind`, and connects `triggers` to its first vectors.
    pub(crate) fn connect_interrupts(
        &mut self,
        now: Time,
        id: FunctionId,
        kind: InterruptKind,
        triggers: Vec<Option<InterruptTrigger>>,
    ) -> Result<()> {
        self.access(now, id, |function| function.connect_interrupts(kind, triggers))??;
        self.apply_deferred_faults(now, id);
        Ok(())
    }

    /// Removes the DMA mappings of `id` in the `len` bytes at `address`. No DMA to them starts afterwards.
    ///
    /// # Errors
    ///
    /// Returns [`Error::NotConnected`](crate::Error::NotConnected) if `id` is not connected.
    pub fn unmap_dma(&mut self, now: Time, id: FunctionId, address: BusAddr, len: u64) -> Result<()> {
        self.access(now, id, |function| function.unmap_dma(address, len))
    }
}
