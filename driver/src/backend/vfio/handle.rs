//! The kernel resources of one open function. Dropping the handle releases all of them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;

use lanai_hal::{BarLayout, Interrupt, MappedRegion, Runtime, lock_mutex};
use lanai_protocol::BusAddr;
use lanai_protocol::pci::{self, Access, InterruptKind, Region};
use vfio_bindings::bindings::vfio::{
    VFIO_PCI_CONFIG_REGION_INDEX, VFIO_PCI_REQ_IRQ_INDEX, VFIO_REGION_INFO_FLAG_MMAP,
};
use vfio_ioctls::VfioRegionInfoCap;

use super::domain::DomainMember;
use super::ioctl;
use crate::backend::check_unmap_range;
use crate::pci::{Function, PciAddress};
use crate::{Error, Result, ValidationError};

const BAR_COUNT: u8 = 6;

pub(super) struct FunctionHandle {
    address: PciAddress,
    member: DomainMember,
    /// Each BAR is mapped once, so that every mapping can be revoked.
    bars: Mutex<BTreeMap<u8, BarLayout>>,
    dma_mappings: Mutex<BTreeMap<BusAddr, MappedRegion>>,
    /// The VFIO index of the enabled interrupt kind, with its vectors.
    vectors: Mutex<Option<(u32, Vec<Interrupt>)>>,
}

/// Returns the VFIO index of `kind`. INTx is not supported: VFIO masks it after each interrupt, and every supported NIC
/// has MSI or MSI-X.
fn interrupt_index(kind: InterruptKind) -> Option<u32> {
    (kind != InterruptKind::Intx).then_some(kind as u32)
}

impl FunctionHandle {
    /// Opens `function`. The kernel raises `release_request` when it needs the function to be closed.
    pub(super) fn open(function: &Function, release_request: &Interrupt) -> Result<FunctionHandle> {
        let handle = FunctionHandle {
            address: function.address(),
            member: DomainMember::open(function)?,
            bars: Mutex::default(),
            dma_mappings: Mutex::default(),
            vectors: Mutex::default(),
        };
        handle.enable_vectors(VFIO_PCI_REQ_IRQ_INDEX, "request", std::slice::from_ref(release_request))?;
        Ok(handle)
    }

    pub(super) fn read(&self, region: Region, offset: usize, data: &mut [u8]) -> Result<()> {
        self.access_region(region, offset, data.len(), |file, position| file.read_at(data, position))
    }

    pub(super) fn write(&self, region: Region, offset: usize, data: &[u8]) -> Result<()> {
        self.access_region(region, offset, data.len(), |file, position| file.write_at(data, position))
    }

    /// Runs `transfer` at the position in the device file that corresponds to `offset` in `region`.
    fn access_region(
        &self,
        region: Region,
        offset: usize,
        len: usize,
        transfer: impl FnOnce(&File, u64) -> io::Result<usize>,
    ) -> Result<()> {
        let device = &self.member.device;
        let index = match region {
            Region::Bar(index) => (index < BAR_COUNT).then_some(index.into()),
            Region::Config => Some(VFIO_PCI_CONFIG_REGION_INDEX),
        };
        let is_in_bounds = |&index: &u32| offset.saturating_add(len) as u64 <= device.get_region_size(index);
        let bounds_error = || Error::Invalid(ValidationError::OutOfBounds { region, offset, len });
        let index = index.filter(is_in_bounds).ok_or_else(bounds_error)?;
        let position = device.get_region_offset(index) + offset as u64;
        let cause = match ioctl::with_device_file(device, |file| transfer(file, position)) {
            Ok(transferred_len) if transferred_len == len => return Ok(()),
            Ok(_) => io::Error::from(io::ErrorKind::UnexpectedEof),
            Err(error) => error,
        };
        Err(Error::system(format!("access {region:?} of {} at {offset:#x}", self.address))(cause))
    }

    pub(super) fn map_bar(&self, index: u8) -> Result<BarLayout> {
        if index >= BAR_COUNT {
            return Ok(BarLayout::default());
        }
        let mut bars = lock_mutex(&self.bars);
        if let Some(layout) = bars.get(&index) {
            return Ok(layout.clone());
        }
        let layout = self.map_region(index.into())?;
        bars.insert(index, layout.clone());
        Ok(layout)
    }

    fn map_region(&self, index: u32) -> Result<BarLayout> {
        let device = &self.member.device;
        let size = device.get_region_size(index);
        let sparse = device.get_region_caps(index).into_iter().find_map(|capability| match capability {
            VfioRegionInfoCap::SparseMmap(sparse) => Some(sparse.areas),
            _ => None,
        });
        let areas = match sparse {
            _ if device.get_region_flags(index) & VFIO_REGION_INFO_FLAG_MMAP == 0 => Vec::new(),
            Some(areas) => areas.iter().map(|area| (area.offset, area.size)).collect(),
            None => vec![(0, size)],
        };
        let mapped = areas.into_iter().filter(|&(_, len)| len != 0).map(|(offset, len)| {
            let position = device.get_region_offset(index) + offset;
            let region =
                MappedRegion::map_file(ioctl::device_fd(device), position, len as usize, Access::READ_WRITE)?;
            Ok((offset as usize, region))
        });
        Ok(BarLayout { size: size as usize, mapped: mapped.collect::<Result<_>>()? })
    }

    pub(super) fn map_dma(&self, memory: &MappedRegion, access: Access) -> Result<BusAddr> {
        let address = self.member.map(memory, access)?;
        lock_mutex(&self.dma_mappings).insert(address, memory.clone());
        Ok(address)
    }

    pub(super) fn unmap_dma(&self, address: BusAddr, len: usize) -> Result<()> {
        let mut mappings = lock_mutex(&self.dma_mappings);
        check_unmap_range(address, len, mappings.get(&address).map(MappedRegion::len))?;
        self.member.unmap(address, len)?;
        mappings.remove(&address);
        Ok(())
    }

    pub(super) fn vector_count(&self, kind: InterruptKind) -> usize {
        let info = interrupt_index(kind).and_then(|index| self.member.device.get_irq_info(index));
        info.map_or(0, |info| info.count as usize)
    }

    pub(super) fn set_interrupts(&self, kind: InterruptKind, count: usize) -> Result<Vec<Interrupt>> {
        ValidationError::check_range("the interrupt vector count", count, 0..=self.vector_count(kind))
            .map_err(Error::Unsupported)?;
        let mut enabled = lock_mutex(&self.vectors);
        if let Some((index, _)) = enabled.take() {
            let disabled = self.member.device.disable_irq(index);
            disabled.map_err(io::Error::other).map_err(Error::system("disable interrupts"))?;
        }
        let Some(index) = interrupt_index(kind).filter(|_| count > 0) else { return Ok(Vec::new()) };
        let vectors = (0..count).map(|_| Interrupt::new(&Runtime::system())).collect::<Result<Vec<_>>>()?;
        self.enable_vectors(index, &format!("{kind:?}"), &vectors)?;
        *enabled = Some((index, vectors.clone()));
        Ok(vectors)
    }

    fn enable_vectors(&self, index: u32, kind_name: &str, vectors: &[Interrupt]) -> Result<()> {
        let eventfds: Vec<_> = vectors.iter().filter_map(Interrupt::eventfd).collect();
        let action = format!("enable {} {kind_name} vectors on {}", vectors.len(), self.address);
        ioctl::enable_interrupts(&self.member.device, index, &eventfds).map_err(Error::system(action))
    }

    pub(super) fn reset(&self) -> Result<()> {
        ioctl::reset(&self.member.device).map_err(|error| match error.kind() {
            io::ErrorKind::InvalidInput => Error::missing_feature("a function-level reset"),
            _ => Error::system(format!("reset {}", self.address))(error),
        })
    }

    /// Releases a function that the kernel is waiting to remove, and wakes the threads that wait on it.
    pub(super) fn release_for_removal(mut self) {
        self.member.prepare_for_removal();
        lock_mutex(&self.vectors).iter().flat_map(|(_, vectors)| vectors).for_each(Interrupt::raise);
    }

    fn disable_bus_master(&self) -> Result<()> {
        let mut command = [0; 2];
        self.read(Region::Config, pci::COMMAND, &mut command)?;
        let command = u16::from_le_bytes(command) & !pci::BUS_MASTER;
        self.write(Region::Config, pci::COMMAND, &command.to_le_bytes())
    }

    /// Replaces the BAR mappings with anonymous memory. They would keep the device file open, and drivers may still
    /// hold handles on them.
    fn revoke_bars(&self) -> Result<()> {
        let bars = lock_mutex(&self.bars);
        let mut regions = bars.values().flat_map(|layout| &layout.mapped).map(|(_, region)| region);
        regions.try_for_each(ioctl::replace_with_anonymous_memory).map_err(Error::system("unmap a BAR"))
    }

    /// Removes this function's DMA mappings. Closing the device file would not, if another function keeps the domain
    /// alive.
    fn unmap_all_dma(&self) -> Result<()> {
        lock_mutex(&self.dma_mappings)
            .iter()
            .try_for_each(|(&address, memory)| self.member.unmap(address, memory.len()))
    }
}

impl Drop for FunctionHandle {
    fn drop(&mut self) {
        if let Err(error) = self.revoke_bars().and(self.disable_bus_master()).and(self.unmap_all_dma()) {
            log::warn!("{}: {error}", self.address);
        }
    }
}
