//! The interface between a driver and the backend of its PCI function.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use lanai_protocol::BusAddr;
use lanai_protocol::pci::{self, Access, InterruptKind, PciId, Region};
use zerocopy::{FromBytes, IntoBytes, LittleEndian, U16};

use crate::{Barrier, Error, Interrupt, MappedRegion, Result, Runtime};

/// The time for which a rebooting NIC may read as all ones, like a removed one.
const REBOOT_DURATION: Duration = Duration::from_millis(100);

/// The size of a BAR, and the parts of it that are mapped into this process.
#[derive(Clone, Debug, Default)]
pub struct BarLayout {
    /// The size in bytes, or 0 if the function has no BAR at this index.
    pub size: usize,
    /// The offset in the BAR and the mapping of each mapped part.
    pub mapped: Vec<(usize, MappedRegion)>,
}

/// A PCI function. The backend applies a timeout to every method.
///
/// # Safety
/// Packets and buffers are plain slices of DMA memory, so an implementation guarantees that:
///
/// - [`allocate`](Self::allocate) returns memory that nothing else in this process can access.
/// - The memory passed to [`map_dma`](Self::map_dma) is accessed only by the DMA that the driver requests, and no
///   handle on it is passed to other code.
///
/// A wrapper that forwards both calls unchanged meets these conditions. As for any driver, soundness also assumes
/// that the NIC or its emulator writes only to posted buffers, and that no other code programs its registers.
#[allow(unsafe_code)]
pub unsafe trait Device: Send + Sync {
    /// Returns the name under which the user opened the device.
    fn name(&self) -> &str;

    /// Returns the state that records whether a driver has claimed the function.
    fn claim_state(&self) -> &ClaimState;

    /// Returns the runtime that provides the device's clock and threads.
    fn runtime(&self) -> &Runtime;

    /// Reads `data` from `offset` in `region` through the backend. [`Bar`](crate::Bar) is faster for a mapped BAR.
    ///
    /// # Errors
    /// If the range is outside `region`, or the backend fails.
    fn read(&self, region: Region, offset: usize, data: &mut [u8]) -> Result<()>;

    /// Writes `data` to `offset` in `region` through the backend, and returns when the device has processed it.
    ///
    /// # Errors
    /// If the range is outside `region`, or the backend fails.
    fn write(&self, region: Region, offset: usize, data: &[u8]) -> Result<()>;

    /// Writes like [`write`](Self::write), without waiting for the device. The write stays ordered with other accesses.
    ///
    /// # Errors
    /// If the backend cannot issue the write. An error in the device is not reported.
    fn write_posted(&self, region: Region, offset: usize, data: &[u8]) -> Result<()> {
        self.write(region, offset, data)
    }

    /// Maps the parts of BAR `index` that can be mapped.
    ///
    /// # Errors
    /// If the backend or the `mmap` fails.
    fn map_bar(&self, index: u8) -> Result<BarLayout>;

    /// Allocates at least `len` bytes of zeroed, page-aligned memory, of the kind that the device accesses fastest.
    ///
    /// # Errors
    /// If the memory cannot be allocated.
    fn allocate(&self, len: usize) -> Result<MappedRegion>;

    /// Maps `memory`, which must be whole pages, for DMA with `access`, and returns its bus address.
    /// [`DmaMemory`](crate::DmaMemory) also unmaps it.
    ///
    /// # Errors
    /// If a limit on mappings or on locked memory is reached, or the backend fails.
    fn map_dma(&self, memory: &MappedRegion, access: Access) -> Result<BusAddr>;

    /// Removes the mapping of `len` bytes at `address`. When this returns `Ok`, DMA to it has stopped.
    ///
    /// # Errors
    /// If the range is not exactly one mapping, or the backend fails.
    fn unmap_dma(&self, address: BusAddr, len: usize) -> Result<()>;

    /// Returns the number of interrupt vectors of `kind`.
    ///
    /// # Errors
    /// If the backend fails.
    fn vector_count(&self, kind: InterruptKind) -> Result<usize>;

    /// Enables the first `count` vectors of `kind`, disables all others, and returns the enabled ones.
    ///
    /// # Errors
    /// If the function has fewer than `count` vectors, or the backend fails.
    fn set_interrupts(&self, kind: InterruptKind, count: usize) -> Result<Vec<Interrupt>>;

    /// Resets the function, and keeps its DMA mappings.
    ///
    /// # Errors
    /// [`Error::Unsupported`] if the function cannot be reset alone, or the backend's error.
    fn reset(&self) -> Result<()>;

    /// Checks the backend's state without accessing the device, which is cheap enough for every empty poll.
    ///
    /// # Errors
    /// [`Error::Gone`] if the backend has detected a removal, or [`Error::Inherited`] in a forked child.
    fn check_present(&self) -> Result<()> {
        Ok(())
    }

    /// Returns the barrier that orders accesses to the device's mapped BARs.
    fn barrier(&self) -> Barrier {
        Barrier::Memory
    }
}

impl dyn Device {
    /// Reads a value at `offset` in configuration space, which is little-endian.
    ///
    /// # Errors
    /// Those of [`Device::read`].
    pub fn config<T: FromBytes + IntoBytes>(&self, offset: usize) -> Result<T> {
        let mut value = T::new_zeroed();
        self.read(Region::Config, offset, value.as_mut_bytes())?;
        Ok(value)
    }

    /// Reads the PCI command register. Kernel VFIO emulates the id registers, so only this register reveals a removal.
    ///
    /// # Errors
    /// [`Error::Gone`] if the register reads as all ones twice, 100 ms apart.
    pub fn read_command(&self) -> Result<u16> {
        let read_if_present = || {
            let command = u16::from_le(self.config(pci::COMMAND)?);
            // VFIO also emulates the INTx-disable bit.
            Ok::<_, Error>((command | pci::INTX_DISABLE != u16::MAX).then_some(command))
        };
        if let Some(command) = read_if_present()? {
            return Ok(command);
        }
        self.check_present()?;
        self.runtime().sleep(REBOOT_DURATION);
        read_if_present()?.ok_or_else(|| self.gone_error())
    }

    /// Reads the vendor and device ids.
    ///
    /// # Errors
    /// [`Error::Gone`] if the device has been removed.
    pub fn read_id(&self) -> Result<PciId> {
        self.read_command()?;
        match self.config::<[U16<LittleEndian>; 2]>(pci::VENDOR_ID)?.map(U16::get) {
            [0xffff, _] => Err(self.gone_error()),
            [vendor, device] => Ok(PciId { vendor, device }),
        }
    }

    /// Enables or disables bus mastering, which permits DMA. Memory decoding is enabled in both cases.
    ///
    /// # Errors
    /// [`Error::Gone`] if the device has been removed, or the backend's error.
    pub fn set_bus_master(&self, is_enabled: bool) -> Result<()> {
        let other_bits = self.read_command()? & !pci::BUS_MASTER;
        let command = other_bits | pci::MEMORY_SPACE | if is_enabled { pci::BUS_MASTER } else { 0 };
        self.write(Region::Config, pci::COMMAND, &command.to_le_bytes())
    }

    /// Returns the [`Error::Gone`] for this device.
    pub fn gone_error(&self) -> Error {
        Error::Gone { device: self.name().into() }
    }
}

/// Whether a driver has claimed a device. Each backend holds one, and a wrapper forwards its inner device's.
#[derive(Debug, Default)]
pub struct ClaimState(AtomicBool);

/// The exclusive right to reset and configure a device, released on drop.
///
/// Bring-up resets the function, so a second driver would stop the first one's rings.
pub struct DriverClaim(Arc<dyn Device>);

impl DriverClaim {
    /// Claims `device`.
    ///
    /// # Errors
    /// [`Error::InUse`] if another driver holds a claim on `device`.
    pub fn acquire(device: &Arc<dyn Device>) -> Result<DriverClaim> {
        if device.claim_state().0.swap(true, Ordering::Acquire) {
            return Err(Error::InUse { device: device.name().into() });
        }
        Ok(DriverClaim(device.clone()))
    }
}

impl Drop for DriverClaim {
    fn drop(&mut self) {
        self.0.claim_state().0.store(false, Ordering::Release);
    }
}
