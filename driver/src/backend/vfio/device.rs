//! [`Device`] on kernel VFIO, including the release of the function when the kernel removes it.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use lanai_hal::{
    BarLayout, Barrier, ClaimState, Device, Interrupt, JoinHandle, MappedRegion, ProcessGeneration, Runtime,
};
use lanai_protocol::pci::{Access, InterruptKind, Region};
use lanai_protocol::{BusAddr, Time};

use super::domain::HUGEPAGE_SIZE;
use super::handle::FunctionHandle;
use crate::pci::{Function, query_memlock_limit};
use crate::{Error, Result};

const MONITOR_JOIN_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct KernelDevice {
    name: String,
    runtime: Runtime,
    claim_state: ClaimState,
    generation: ProcessGeneration,
    state: Arc<DeviceState>,
    /// VFIO's request interrupt. The kernel blocks a removal or an unbind until the function is closed.
    release_request: Interrupt,
    /// Waits for `release_request`, so that the release does not depend on the program calling the driver.
    monitor_thread: Option<JoinHandle<()>>,
}

struct DeviceState {
    /// Set before `handle` is released, and readable without the lock.
    is_released: AtomicBool,
    handle: RwLock<Option<FunctionHandle>>,
}

impl DeviceState {
    /// Passes the handle to `release` once, and returns only when that has finished.
    fn release_handle(&self, release: impl FnOnce(FunctionHandle)) {
        self.is_released.store(true, SeqCst);
        let mut slot = self.handle.write().unwrap_or_else(PoisonError::into_inner);
        if let Some(handle) = slot.take() {
            release(handle);
        }
    }
}

impl KernelDevice {
    pub(super) fn open(function: &Function) -> Result<KernelDevice> {
        let runtime = Runtime::system();
        let release_request = Interrupt::new(&runtime)?;
        let handle = RwLock::new(Some(FunctionHandle::open(function, &release_request)?));
        let state = Arc::new(DeviceState { is_released: false.into(), handle });
        let monitor_thread = Some(runtime.spawn("lanai-vfio", {
            let (state, release_request) = (state.clone(), release_request.clone());
            move || {
                release_request.wait(Time::NEVER);
                state.release_handle(FunctionHandle::release_for_removal);
            }
        })?);
        Ok(KernelDevice {
            name: function.address().to_string(),
            runtime,
            claim_state: ClaimState::default(),
            generation: ProcessGeneration::current(),
            state,
            release_request,
            monitor_thread,
        })
    }

    fn with_handle<T>(&self, operation: impl FnOnce(&FunctionHandle) -> Result<T>) -> Result<T> {
        self.generation.check_owner(&self.name)?;
        let handle = self.state.handle.read().unwrap_or_else(PoisonError::into_inner);
        operation(handle.as_ref().ok_or_else(|| <dyn Device>::gone_error(self))?)
    }
}

// SAFETY: each allocation is a new private mapping, and mapped memory is only kept alive and passed to the kernel.
#[allow(unsafe_code)]
unsafe impl Device for KernelDevice {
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
        self.with_handle(|handle| handle.read(region, offset, data))
    }

    fn write(&self, region: Region, offset: usize, data: &[u8]) -> Result<()> {
        self.with_handle(|handle| handle.write(region, offset, data))
    }

    fn map_bar(&self, index: u8) -> Result<BarLayout> {
        self.with_handle(|handle| handle.map_bar(index))
    }

    fn allocate(&self, len: usize) -> Result<MappedRegion> {
        let length_error =
            || Error::out_of_range("the DMA memory length", len, 0..=usize::MAX - HUGEPAGE_SIZE + 1);
        let round_up = |page_size| len.checked_next_multiple_of(page_size).ok_or_else(length_error);
        let paged_len = round_up(rustix::param::page_size())?;
        if len >= HUGEPAGE_SIZE / 2
            && let Ok(hugepages) = MappedRegion::new_hugepages(round_up(HUGEPAGE_SIZE)?)
        {
            // Mapping the padding lets the IOMMU use a large page, but counts against the memlock limit.
            let unpadded = query_memlock_limit().and_then(|_| hugepages.get(0, paged_len));
            return Ok(unpadded.unwrap_or(hugepages));
        }
        MappedRegion::new_anonymous(paged_len)
    }

    fn map_dma(&self, memory: &MappedRegion, access: Access) -> Result<BusAddr> {
        self.with_handle(|handle| handle.map_dma(memory, access))
    }

    fn unmap_dma(&self, address: BusAddr, len: usize) -> Result<()> {
        match self.with_handle(|handle| handle.unmap_dma(address, len)) {
            // The release removed every mapping.
            Err(Error::Gone { .. }) => Ok(()),
            result => result,
        }
    }

    fn vector_count(&self, kind: InterruptKind) -> Result<usize> {
        self.with_handle(|handle| Ok(handle.vector_count(kind)))
    }

    fn set_interrupts(&self, kind: InterruptKind, count: usize) -> Result<Vec<Interrupt>> {
        self.with_handle(|handle| handle.set_interrupts(kind, count))
    }

    fn reset(&self) -> Result<()> {
        self.with_handle(FunctionHandle::reset)
    }

    fn check_present(&self) -> Result<()> {
        self.generation.check_owner(&self.name)?;
        if self.state.is_released.load(SeqCst) { Err(<dyn Device>::gone_error(self)) } else { Ok(()) }
    }

    fn barrier(&self) -> Barrier {
        Barrier::Bus
    }
}

impl Drop for KernelDevice {
    fn drop(&mut self) {
        // The monitor thread does not exist in a child, so its reference keeps the handle from being dropped there.
        if self.generation.is_inherited() {
            return;
        }
        self.state.release_handle(drop);
        self.release_request.raise();
        if let Some(Err(error)) = self.monitor_thread.take().map(|thread| thread.join(MONITOR_JOIN_TIMEOUT)) {
            log::warn!("{}: {error}", self.name);
        }
    }
}
