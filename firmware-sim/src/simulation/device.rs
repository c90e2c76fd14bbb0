//! The [`Device`] implementation for a function of an in-process emulator.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use lanai_hal::{
    Access, BarLayout, ClaimState, Device, Interrupt, InterruptKind, IovaAllocator, MappedRegion, PAGE_SIZE,
    Region, Runtime, lock_mutex,
};
use lanai_hal::{Error, Result};
use lanai_protocol::{BusAddr, Time};

use super::executor::SimExecutor;
use crate::device::dma::address_space::DmaBacking;
use crate::device::{InterruptTrigger, ResetCause};
use crate::function::Function;
use crate::id::FunctionId;

pub(super) struct InProcessDevice {
    id: FunctionId,
    name: String,
    executor: Arc<SimExecutor>,
    runtime: Runtime,
    claim_state: ClaimState,
    iova_allocator: Mutex<IovaAllocator>,
    /// The virtual address of each DMA mapping.
    virtual_addresses: Mutex<BTreeMap<BusAddr, usize>>,
}

impl InProcessDevice {
    pub(super) fn connect(
        executor: Arc<SimExecutor>,
        runtime: Runtime,
        nic: usize,
    ) -> Result<InProcessDevice> {
        let id = executor.lock_firmware().connect(runtime.now(), nic)?;
        Ok(InProcessDevice {
            id,
            name: id.to_string(),
            executor,
            runtime,
            claim_state: ClaimState::default(),
            iova_allocator: Mutex::default(),
            virtual_addresses: Mutex::default(),
        })
    }

    fn access<T>(&self, operation: impl FnOnce(&mut Function, Time) -> T) -> Result<T> {
        let now = self.runtime.now();
        Ok(self.executor.lock_firmware().access(now, self.id, |function| operation(function, now))?)
    }
}

impl Drop for InProcessDevice {
    fn drop(&mut self) {
        self.executor.lock_firmware().disconnect(self.runtime.now(), self.id);
        self.executor.unwatch_memory(self.id, None);
    }
}

// SAFETY: each allocation is a new private mapping, and only the function's device model accesses mapped memory.
#[allow(unsafe_code)]
unsafe impl Device for InProcessDevice {
    fn name(&self) -> &str {
        &self.name
    }

    fn claim_state(&self) -> &ClaimState {
        &self.claim_state
    }

    fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    fn read(&self, region: Region, offset: usize, data: &mut [u8]) -> Result<()> {
        Ok(self.access(|function, now| function.read(now, region, offset, data))??)
    }

    fn write(&self, region: Region, offset: usize, data: &[u8]) -> Result<()> {
        Ok(self.executor.lock_firmware().write(self.runtime.now(), self.id, region, offset, data)?)
    }

    fn map_bar(&self, index: u8) -> Result<BarLayout> {
        let layout = self.executor.lock_firmware().bar_layout(self.id, index);
        layout.mapped.iter().for_each(|(_, memory)| _ = self.executor.watch_memory(self.id, memory));
        Ok(layout)
    }

    fn allocate(&self, len: usize) -> Result<MappedRegion> {
        MappedRegion::new_anonymous(len)
    }

    fn map_dma(&self, memory: &MappedRegion, access: Access) -> Result<BusAddr> {
        let address = lock_mutex(&self.iova_allocator).allocate(memory.len(), PAGE_SIZE)?;
        let backing = DmaBacking::Mapped(memory.clone());
        let len = memory.len();
        if let Err(error) =
            self.access(|function, _| function.map_dma(address, len as u64, access, backing))?
        {
            lock_mutex(&self.iova_allocator).free(address, len);
            return Err(Error::refused("a DMA mapping", error));
        }
        lock_mutex(&self.virtual_addresses).insert(address, self.executor.watch_memory(self.id, memory));
        Ok(address)
    }

    fn unmap_dma(&self, address: BusAddr, len: usize) -> Result<()> {
        // A test can disconnect the function, which also removes its mappings.
        _ = self.access(|function, _| function.unmap_dma(address, len as u64));
        if let Some(start) = lock_mutex(&self.virtual_addresses).remove(&address) {
            self.executor.unwatch_memory(self.id, Some(start));
        }
        lock_mutex(&self.iova_allocator).free(address, len);
        Ok(())
    }

    fn vector_count(&self, kind: InterruptKind) -> Result<usize> {
        Ok(self.executor.lock_firmware().vector_count(self.id, kind))
    }

    fn set_interrupts(&self, kind: InterruptKind, count: usize) -> Result<Vec<Interrupt>> {
        let available = self.vector_count(kind)?;
        if count > available {
            return Err(crate::error::Error::TooManyVectors {
                id: self.id,
                kind,
                requested: count,
                available,
            }
            .into());
        }
        let interrupts = (0..count).map(|_| Interrupt::new(&self.runtime)).collect::<Result<Vec<_>>>()?;
        self.access(|function, _| function.context.disconnect_interrupts())?;
        if count > 0 {
            let create_trigger =
                |interrupt: Interrupt| Some(Box::new(move || interrupt.raise()) as InterruptTrigger);
            let triggers = interrupts.iter().cloned().map(create_trigger).collect();
            self.executor.lock_firmware().connect_interrupts(self.runtime.now(), self.id, kind, triggers)?;
        }
        Ok(interrupts)
    }

    fn reset(&self) -> Result<()> {
        self.access(|function, now| function.reset(now, ResetCause::Host))
    }
}
