//! A device file: its ioctls, and `pread` and `pwrite` on its regions.

use std::cell::{Cell, RefCell};
use std::fs;
use std::ops::Range;
use std::os::fd::AsFd;
use std::path::Path;
use std::rc::Rc;

use lanai_driver::pci::{BarKind, Capability, ConfigSpace};
use lanai_driver::vfio_user::RegionLayout;
use lanai_hal::socket_directory::VFIO_SOCKET_LINK;
use lanai_protocol::pci::{self, Region, msix};
use lanai_protocol::vfio_user::{
    DeviceInfo, PCI_IRQ_TYPE_COUNT, PCI_REGION_COUNT, RegionInfo, region_from_index,
};
use vfio_bindings::bindings::vfio::{
    VFIO_PCI_CONFIG_REGION_INDEX, VFIO_PCI_ROM_REGION_INDEX, VFIO_PCI_VGA_REGION_INDEX,
    VFIO_REGION_INFO_CAP_MSIX_MAPPABLE,
};

use super::interrupts::Interrupts;
use super::request::{self, Request, read_argument, write_capabilities};
use crate::error::{Errno, Result, require, to_errno};
use crate::link::Link;
use crate::memory::file::duplicate_privately;
use crate::memory::user::UserAddress;

/// The bits of a file position above this hold the region index.
const REGION_SHIFT: u32 = 40;
const CONVENTIONAL_CONFIG_SIZE: usize = 256;
/// The offset and length of each header register that the kernel restores after a reset: the interrupt line, the BARs
/// and the cache line size. The command register follows them.
const RESTORED_REGISTERS: [(usize, usize); 8] =
    [(0x3c, 1), (0x24, 4), (0x20, 4), (0x1c, 4), (0x18, 4), (0x14, 4), (pci::BAR0, 4), (0x0c, 1)];
/// The offset of the device control register in the PCI Express capability.
const EXPRESS_DEVICE_CONTROL: usize = 8;
const UNSUPPORTED_IOCTLS: [(u32, &str); 7] = [
    (14, "DEVICE_QUERY_GFX_PLANE"),
    (15, "DEVICE_GET_GFX_DMABUF"),
    (16, "DEVICE_IOEVENTFD"),
    (17, "DEVICE_FEATURE"),
    (18, "DEVICE_BIND_IOMMUFD"),
    (19, "DEVICE_ATTACH_IOMMUFD_PT"),
    (20, "DEVICE_DETACH_IOMMUFD_PT"),
];

/// Splits a `position` in the device file into a region index and an offset.
pub(crate) fn split_position(position: i64) -> Result<(u32, usize)> {
    require(position >= 0)?;
    Ok(((position >> REGION_SHIFT) as u32, position as usize & ((1 << REGION_SHIFT) - 1)))
}

pub(crate) struct Device {
    link: Rc<Link>,
    bars: Vec<RegionLayout>,
    config_size: u64,
    /// The configuration space that sysfs shows, with the addresses of the BARs.
    initial_config: ConfigSpace,
    interrupts: RefCell<Interrupts>,
    /// Whether a `fork` has given another process the connection.
    is_shared: Cell<bool>,
}

impl Device {
    /// Opens, resets and enables the function with the PCI address `address` and the sysfs directory `directory`.
    pub(super) fn open(directory: &Path, address: &str) -> Result<Device> {
        let link =
            Link::connect(&fs::read_link(directory.join(VFIO_SOCKET_LINK)).map_err(to_errno)?, address)?;
        let query_region = |index| {
            let mut layout = link.send_request(|connection| connection.query_region(index))?;
            if let Some((file, _)) = &mut layout.file {
                *file = duplicate_privately(file.as_fd())?;
            }
            Ok(layout)
        };
        let initial_config = ConfigSpace::new(fs::read(directory.join("config")).map_err(to_errno)?);
        let is_express = initial_config.find_capability(false, Capability::EXPRESS).is_some();
        let device = Device {
            bars: (0..VFIO_PCI_ROM_REGION_INDEX).map(query_region).collect::<Result<_>>()?,
            config_size: query_region(VFIO_PCI_CONFIG_REGION_INDEX)?.size,
            initial_config,
            interrupts: RefCell::new(Interrupts::new(&link, is_express)?),
            link: Rc::new(link),
            is_shared: Cell::new(false),
        };
        if device.link.can_reset() {
            device.link.send_request(|connection| connection.reset())?;
        }
        device.restore_config(&device.initial_config)?;
        Ok(device)
    }

    pub(crate) fn link(&self) -> &Rc<Link> {
        &self.link
    }

    /// Records a `fork`, after which this process cannot tell whether its close is the last.
    pub(crate) fn mark_shared(&self) {
        self.is_shared.set(true);
    }

    /// Returns the layout of the region `index`, if it is a memory BAR.
    pub(crate) fn find_mappable_bar(&self, index: u32) -> Option<&RegionLayout> {
        let is_io = self
            .initial_config
            .bars()
            .iter()
            .any(|bar| bar.index == index as usize && bar.kind == BarKind::Io);
        self.bars.get(index as usize).filter(|layout| layout.size > 0 && !is_io)
    }

    fn region_size(&self, index: u32) -> u64 {
        match index {
            VFIO_PCI_CONFIG_REGION_INDEX => self.config_size,
            _ => self.bars.get(index as usize).map_or(0, |layout| layout.size),
        }
    }

    /// Returns the offsets of the MSI-X table, if it is in the region `index`.
    fn find_msix_table(&self, index: u32) -> Option<Range<usize>> {
        let config = &self.initial_config;
        let capability = config.find_capability(false, Capability::MSIX)?;
        let table = msix::Location::from(config.u32(capability + msix::TABLE));
        let len = msix::vector_count(config.u16(capability + msix::CONTROL)) * msix::ENTRY_SIZE;
        (u32::from(table.bar) == index).then_some(table.offset..table.offset + len)
    }

    pub(crate) fn ioctl(&self, request: Request, argument: UserAddress) -> Result<()> {
        match request {
            request::DEVICE_GET_INFO => self.write_info(argument),
            request::DEVICE_GET_REGION_INFO => self.write_region_info(argument),
            request::DEVICE_GET_IRQ_INFO => self.interrupts.borrow().write_info(argument),
            request::DEVICE_SET_IRQS => self.interrupts.borrow_mut().configure(&self.link, argument),
            request::DEVICE_RESET => self.reset(),
            // The function is on a root bus, which has no bridge that could reset it.
            request::DEVICE_GET_PCI_HOT_RESET_INFO | request::DEVICE_PCI_HOT_RESET => Err(Errno::NODEV),
            _ => Err(request.reject("a device", &UNSUPPORTED_IOCTLS)),
        }
    }

    fn write_info(&self, argument: UserAddress) -> Result<()> {
        let DeviceInfo { argsz, .. } = read_argument(argument)?;
        let flags = DeviceInfo::PCI | if self.link.can_reset() { DeviceInfo::RESET } else { 0 };
        argument.write(&DeviceInfo { argsz, flags, regions: PCI_REGION_COUNT, irq_types: PCI_IRQ_TYPE_COUNT })
    }

    /// Reports a memory BAR as mappable as a whole, even if all its pages trap.
    fn write_region_info(&self, argument: UserAddress) -> Result<()> {
        let mut info: RegionInfo = read_argument(argument)?;
        require(info.index < VFIO_PCI_VGA_REGION_INDEX)?;
        (info.offset, info.size) = (u64::from(info.index) << REGION_SHIFT, self.region_size(info.index));
        info.flags = if info.size > 0 { RegionInfo::READ | RegionInfo::WRITE } else { 0 };
        if self.find_mappable_bar(info.index).is_some() {
            info.flags |= RegionInfo::MMAP;
            if self.find_msix_table(info.index).is_some() {
                info.flags |= RegionInfo::CAPS;
                let capabilities = [(VFIO_REGION_INFO_CAP_MSIX_MAPPABLE, &[][..])];
                (info.argsz, info.cap_offset) =
                    write_capabilities(argument, info.argsz, size_of::<RegionInfo>(), &capabilities)?;
            }
        }
        argument.write(&info)
    }

    fn read_config(&self) -> Result<ConfigSpace> {
        let mut bytes = vec![0; CONVENTIONAL_CONFIG_SIZE];
        self.link.send_request(|connection| connection.read(Region::Config, 0, &mut bytes))?;
        Ok(ConfigSpace::new(bytes))
    }

    /// Resets the function and, as the kernel does, restores its configuration. DPDK enables bus mastering first.
    fn reset(&self) -> Result<()> {
        require(self.link.can_reset())?;
        let saved_config = self.read_config()?;
        self.link.send_request(|connection| connection.reset())?;
        self.restore_config(&saved_config)?;
        self.interrupts.borrow().restore(&self.link)
    }

    fn restore_config(&self, saved_config: &ConfigSpace) -> Result<()> {
        let current_config = self.read_config()?;
        let device_control = saved_config
            .find_capability(false, Capability::EXPRESS)
            .map(|offset| (offset + EXPRESS_DEVICE_CONTROL, 2));
        for (offset, len) in device_control.into_iter().chain(RESTORED_REGISTERS).chain([(pci::COMMAND, 2)]) {
            let [saved, current] =
                [saved_config, &current_config].map(|config| config.u32(offset).to_le_bytes());
            if saved[..len] != current[..len] {
                self.link.write(Region::Config, offset, &saved[..len]);
            }
        }
        Ok(())
    }

    /// Executes a `pread` or `pwrite` of `len` bytes at `position`, in aligned accesses of at most 4 bytes.
    pub(crate) fn transfer(
        &self,
        buffer: UserAddress,
        len: usize,
        position: i64,
        is_write: bool,
    ) -> Result<usize> {
        let (index, start) = split_position(position)?;
        if len == 0 {
            return Ok(0);
        }
        let region = region_from_index(index).ok_or(Errno::INVAL)?;
        let end = start.saturating_add(len).min(self.region_size(index) as usize);
        if region == Region::Config && end.saturating_sub(start) < len {
            return Err(Errno::FAULT);
        }
        require(start < end)?;
        // The kernel hides the table from these calls.
        let msix_table = self.find_msix_table(index).unwrap_or_default();
        let mut offset = start;
        while offset < end {
            let width =
                [4, 2].into_iter().find(|&width| offset.is_multiple_of(width) && offset + width <= end);
            let (data, user_data) = (&mut [0xff; 4][..width.unwrap_or(1)], buffer.add(offset - start));
            match (is_write, msix_table.contains(&offset)) {
                (true, true) => {}
                (true, false) => {
                    user_data.read_bytes(data).map(|()| self.link.write(region, offset, data))?
                }
                (false, true) => user_data.write(data)?,
                (false, false) => {
                    self.link.read(region, offset, data);
                    user_data.write(data)?;
                }
            }
            offset += data.len();
        }
        Ok(end - start)
    }
}

impl Drop for Device {
    /// Stops DMA before `close` returns, as the kernel does. The server notices the closed socket only later.
    fn drop(&mut self) {
        if !self.is_shared.get() && self.link.can_reset() {
            _ = self.link.send_request(|connection| connection.reset());
        }
    }
}
