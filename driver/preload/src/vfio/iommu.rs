//! The type 1 IOMMU of a container: its DMA mappings, which each open device's server receives.

use std::collections::BTreeMap;
use std::mem::offset_of;
use std::rc::{Rc, Weak};

use lanai_protocol::BusAddr;
use lanai_protocol::pci::Access;
use lanai_protocol::vfio_user::{DmaUnmap, MAX_DMA_MAPS};
use vfio_bindings::bindings::vfio::{
    VFIO_IOMMU_INFO_CAPS, VFIO_IOMMU_INFO_PGSIZES, VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE,
    VFIO_IOMMU_TYPE1_INFO_DMA_AVAIL, vfio_iommu_type1_dma_unmap, vfio_iommu_type1_info,
};
use zerocopy::{FromBytes, IntoBytes};

use super::request::{read_argument, write_capabilities};
use crate::error::{Errno, Result, report_errno, require};
use crate::link::Link;
use crate::memory::shared::{Segment, SharedFiles};
use crate::memory::user::UserAddress;

/// The first and last address of each valid range: 48 bits without the MSI window, as on an x86 IOMMU.
const IOVA_RANGES: [[u64; 2]; 2] = [[0, 0xfedf_ffff], [0xfef0_0000, (1 << 48) - 1]];
const LARGE_PAGE_SIZES: u64 = 1 << 21 | 1 << 30;

/// The kernel's `vfio_iommu_type1_dma_map`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct MapArgument {
    argsz: u32,
    flags: u32,
    vaddr: u64,
    iova: u64,
    size: u64,
}

struct DmaMapping {
    iova: u64,
    size: u64,
    access: Access,
    segments: Vec<Segment>,
}

impl DmaMapping {
    fn iter_segments(&self) -> impl Iterator<Item = (BusAddr, &Segment)> {
        self.segments.iter().scan(self.iova, |iova, segment| {
            *iova += segment.len;
            Some((BusAddr(*iova - segment.len), segment))
        })
    }

    /// Creates the mapping in the server behind `link`, completely or not at all.
    fn send(&self, link: &Link) -> Result<()> {
        for (index, (address, segment)) in self.iter_segments().enumerate() {
            let result = segment.file.try_borrow().and_then(|file| {
                let file = Some((file, segment.file_offset));
                link.send_request(|connection| connection.map_dma(address, segment.len, self.access, file))
            });
            result.inspect_err(|_| self.revoke(link, index))?;
        }
        Ok(())
    }

    /// Removes the first `segment_count` segments from the server behind `link`.
    fn revoke(&self, link: &Link, segment_count: usize) {
        for (address, segment) in self.iter_segments().take(segment_count) {
            // The kernel's unmap cannot fail, and the link has reported the error.
            _ = link.send_request(|connection| connection.unmap_dma(address, segment.len));
        }
    }
}

pub(super) struct Iommu {
    is_v2: bool,
    /// Keyed by IOVA.
    mappings: BTreeMap<u64, DmaMapping>,
    devices: Vec<Weak<Link>>,
}

fn page_size() -> u64 {
    rustix::param::page_size() as u64
}

impl Iommu {
    pub(super) fn new(is_v2: bool) -> Iommu {
        Iommu { is_v2, mappings: BTreeMap::new(), devices: Vec::new() }
    }

    pub(super) fn add_device(&mut self, link: &Rc<Link>) -> Result<()> {
        self.mappings.values().try_for_each(|mapping| mapping.send(link))?;
        self.devices.retain(|device| device.strong_count() > 0);
        self.devices.push(Rc::downgrade(link));
        Ok(())
    }

    fn list_devices(&self) -> Vec<Rc<Link>> {
        self.devices.iter().filter_map(Weak::upgrade).collect()
    }

    /// Returns the last mapping that overlaps the addresses from `first` to `last`.
    fn find_overlap(&self, first: u64, last: u64) -> Option<&DmaMapping> {
        let (_, mapping) = self.mappings.range(..=last).next_back()?;
        (mapping.iova + mapping.size > first).then_some(mapping)
    }

    pub(super) fn write_info(&self, argument: UserAddress) -> Result<()> {
        const STRUCT_SIZE: usize = size_of::<vfio_iommu_type1_info>();
        let [argsz, ..] = read_argument::<[u32; 4]>(argument)?;
        let available = [(MAX_DMA_MAPS - self.mappings.len()) as u32, 0];
        let ranges = [[IOVA_RANGES.len() as u32, 0].as_bytes(), IOVA_RANGES.as_bytes()].concat();
        let capabilities = [
            (VFIO_IOMMU_TYPE1_INFO_DMA_AVAIL, available.as_bytes()),
            (VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE, &ranges),
        ];
        let (new_argsz, cap_offset) = write_capabilities(argument, argsz, STRUCT_SIZE, &capabilities)?;
        let (flags, page_sizes) =
            (VFIO_IOMMU_INFO_PGSIZES | VFIO_IOMMU_INFO_CAPS, page_size() | LARGE_PAGE_SIZES);
        let info =
            [[new_argsz, flags].as_bytes(), page_sizes.as_bytes(), [cap_offset, 0].as_bytes()].concat();
        argument.write(&info[..STRUCT_SIZE.min(argsz as usize)])
    }

    pub(super) fn map(&mut self, argument: UserAddress, files: &mut SharedFiles) -> Result<()> {
        let MapArgument { flags, vaddr, iova, size, .. } = read_argument(argument)?;
        let access = Access::from_bits(flags).ok_or_else(|| reject_flags("MAP", flags))?;
        require(!access.is_empty() && size > 0 && (size | iova | vaddr).is_multiple_of(page_size()))?;
        let (last, vaddr_end) =
            iova.checked_add(size - 1).zip(vaddr.checked_add(size)).ok_or(Errno::INVAL)?;
        if self.find_overlap(iova, last).is_some() {
            return Err(Errno::EXIST);
        }
        if self.mappings.len() == MAX_DMA_MAPS {
            return Err(Errno::NOSPC);
        }
        require(IOVA_RANGES.iter().any(|range| range[0] <= iova && last <= range[1]))?;
        let segments = files.resolve(vaddr as usize..vaddr_end as usize, access)?;
        let (mapping, devices) = (DmaMapping { iova, size, access, segments }, self.list_devices());
        for (index, link) in devices.iter().enumerate() {
            let roll_back =
                |_: &Errno| devices[..index].iter().for_each(|link| mapping.revoke(link, usize::MAX));
            mapping.send(link).inspect_err(roll_back)?;
        }
        self.mappings.insert(iova, mapping);
        Ok(())
    }

    pub(super) fn unmap(&mut self, argument: UserAddress) -> Result<()> {
        // vfio-user has the kernel's layout for this request.
        let DmaUnmap { flags, address: first, size, .. } = read_argument(argument)?;
        let last = match flags {
            0 if size > 0 && (first | size).is_multiple_of(page_size()) => first.checked_add(size - 1),
            DmaUnmap::ALL if first | size == 0 => Some(u64::MAX),
            0 | DmaUnmap::ALL => None,
            _ => return Err(reject_flags("UNMAP", flags)),
        };
        let last = last.ok_or(Errno::INVAL)?;
        let splits_first = self.find_overlap(first, first).is_some_and(|mapping| mapping.iova != first);
        let splits_last =
            self.find_overlap(last, last).is_some_and(|mapping| mapping.iova + mapping.size - 1 != last);
        require(!self.is_v2 || !(splits_first || splits_last))?;
        // Version 1 unmaps nothing if the range starts inside a mapping, and otherwise each one that starts in it.
        let (devices, mut unmapped_size) = (self.list_devices(), 0);
        for (_, mapping) in self.mappings.extract_if(first..=last, |_, _| !splits_first) {
            devices.iter().for_each(|link| mapping.revoke(link, usize::MAX));
            unmapped_size += mapping.size;
        }
        argument.add(offset_of!(vfio_iommu_type1_dma_unmap, size)).write(&unmapped_size)
    }
}

fn reject_flags(operation: &str, flags: u32) -> Errno {
    report_errno(
        Errno::INVAL,
        format_args!("VFIO_IOMMU_{operation}_DMA: the flags {flags:#x} are not supported"),
    )
}
