//! The VFIO operations that `vfio-ioctls` lacks: the IOMMU's address ranges, read-only DMA mappings, the results of a
//! reset and of enabling interrupts, revocation of a BAR mapping, and borrowed file descriptors.
//!
//! Every access to a device file goes through the C library, where the preload library can intercept it.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd};

use lanai_hal::MappedRegion;
use lanai_protocol::BusAddr;
use lanai_protocol::pci::Access;
use vfio_bindings::bindings::vfio::{
    VFIO_BASE, VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE, VFIO_IRQ_SET_ACTION_TRIGGER, VFIO_IRQ_SET_DATA_EVENTFD,
    VFIO_TYPE, vfio_iommu_type1_dma_map, vfio_irq_set,
};
use vfio_ioctls::{VfioContainer, VfioDevice};
use vmm_sys_util::ioctl::{_IOC_NONE, ioctl, ioctl_expr, ioctl_with_mut_ptr, ioctl_with_ptr, ioctl_with_ref};
use zerocopy::{FromBytes, IntoBytes};

const DEVICE_SET_IRQS: libc::c_ulong = ioctl_expr(_IOC_NONE, VFIO_TYPE as u32, VFIO_BASE + 10, 0);
const DEVICE_RESET: libc::c_ulong = ioctl_expr(_IOC_NONE, VFIO_TYPE as u32, VFIO_BASE + 11, 0);
const IOMMU_GET_INFO: libc::c_ulong = ioctl_expr(_IOC_NONE, VFIO_TYPE as u32, VFIO_BASE + 12, 0);
const IOMMU_MAP_DMA: libc::c_ulong = ioctl_expr(_IOC_NONE, VFIO_TYPE as u32, VFIO_BASE + 13, 0);

/// The offset of the `cap_offset` field in `vfio_iommu_type1_info`.
const CAP_OFFSET_FIELD: usize = 16;
/// The buffer size for `vfio_iommu_type1_info`, which is enough for thousands of ranges.
const INFO_SIZE: usize = 64 * 1024;

/// The fields of `vfio_iommu_type1_info_cap_iova_range` that precede its ranges.
#[derive(FromBytes)]
#[repr(C)]
struct RangesHeader {
    id: u16,
    _version: u16,
    next: u32,
    count: u32,
    _reserved: u32,
}

fn check_status(status: libc::c_int) -> io::Result<()> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Returns the ranges of bus addresses that the IOMMU translates, which exclude the MSI window and other reserved
/// ranges.
pub(super) fn query_iova_ranges(container: &VfioContainer) -> io::Result<Vec<Range<u64>>> {
    let mut info = vec![0u32; INFO_SIZE / 4];
    info[0] = INFO_SIZE as u32;
    // SAFETY: the kernel writes at most `argsz` bytes, and that first word holds the buffer's size.
    check_status(unsafe { ioctl_with_mut_ptr(container, IOMMU_GET_INFO, info.as_mut_ptr()) })?;
    parse_ranges(info.as_bytes())
        .ok_or_else(|| io::Error::other("the kernel reports no IOVA ranges; Linux 5.4 or later is required"))
}

fn parse_ranges(info: &[u8]) -> Option<Vec<Range<u64>>> {
    let mut offset = u32::read_from_prefix(info.get(CAP_OFFSET_FIELD..)?).ok()?.0 as usize;
    while offset != 0 {
        let (header, rest) = RangesHeader::read_from_prefix(info.get(offset..)?).ok()?;
        if u32::from(header.id) == VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE {
            let bounds = rest.as_chunks::<16>().0.get(..header.count as usize)?;
            let bounds = bounds.iter().map(|bytes| -> [u64; 2] { zerocopy::transmute!(*bytes) });
            return Some(bounds.map(|[first, last]| first..last.saturating_add(1)).collect());
        }
        offset = Some(header.next as usize).filter(|&next| next > offset)?;
    }
    None
}

/// Pins `memory`, and maps it at `address` for the devices in `container`.
pub(super) fn map_dma(
    container: &VfioContainer,
    address: BusAddr,
    memory: &MappedRegion,
    access: Access,
) -> io::Result<()> {
    let request = vfio_iommu_type1_dma_map {
        argsz: size_of::<vfio_iommu_type1_dma_map>() as u32,
        flags: access.bits(),
        vaddr: memory.span().as_ptr().addr().get() as u64,
        iova: address.0,
        size: memory.len() as u64,
    };
    // SAFETY: the kernel only reads the request. A region's bytes may change at any time, and the kernel
    // keeps the pinned pages from any other use until they are unmapped.
    check_status(unsafe { ioctl_with_ref(container, IOMMU_MAP_DMA, &request) })
}

/// Resets the function. The kernel returns `EINVAL` if it has no method to reset it alone.
pub(super) fn reset(device: &VfioDevice) -> io::Result<()> {
    // SAFETY: the request has no argument.
    check_status(unsafe { ioctl(device, DEVICE_RESET) })
}

/// Returns the device file, in which each region occupies a range of offsets.
pub(super) fn device_fd(device: &VfioDevice) -> BorrowedFd<'_> {
    // SAFETY: the device keeps its file open for as long as it is borrowed.
    unsafe { BorrowedFd::borrow_raw(device.as_raw_fd()) }
}

/// Calls `transfer` with the device file.
pub(super) fn with_device_file<T>(device: &VfioDevice, transfer: impl FnOnce(&File) -> T) -> T {
    // SAFETY: the device keeps its file open for as long as it is borrowed, and `ManuallyDrop` does not close it.
    transfer(&ManuallyDrop::new(unsafe { File::from_raw_fd(device.as_raw_fd()) }))
}

/// Enables one vector of interrupt kind `index` for each of `eventfds`.
pub(super) fn enable_interrupts(
    device: &VfioDevice,
    index: u32,
    eventfds: &[BorrowedFd<'_>],
) -> io::Result<()> {
    let request_size = size_of::<vfio_irq_set>() + size_of_val(eventfds);
    let flags = VFIO_IRQ_SET_DATA_EVENTFD | VFIO_IRQ_SET_ACTION_TRIGGER;
    let mut request = vec![request_size as u32, flags, index, 0, eventfds.len() as u32];
    request.extend(eventfds.iter().map(|eventfd| eventfd.as_raw_fd() as u32));
    // SAFETY: the kernel only reads the request, which is a `vfio_irq_set` and its `count` file descriptors.
    check_vector_allocation(unsafe { ioctl_with_ptr(device, DEVICE_SET_IRQS, request.as_ptr()) })
}

/// Converts the result of `VFIO_DEVICE_SET_IRQS`. A positive `status` is the number of vectors that the kernel could
/// have allocated; it has enabled none.
fn check_vector_allocation(status: libc::c_int) -> io::Result<()> {
    if status > 0 {
        return Err(io::Error::other(format!("the kernel can allocate only {status}")));
    }
    check_status(status)
}

/// Replaces the pages of `bar_region`, a whole mapping of a BAR, with zeroed memory at the same address.
pub(super) fn replace_with_anonymous_memory(bar_region: &MappedRegion) -> io::Result<()> {
    let (start, protection) =
        (bar_region.span().as_ptr().as_ptr().cast(), libc::PROT_READ | libc::PROT_WRITE);
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED | libc::MAP_NORESERVE;
    // SAFETY: the borrow keeps the range mapped, and it is replaced atomically with the same protection. To other
    // holders of the region, that is equivalent to the device changing its registers.
    match unsafe { libc::mmap(start, bar_region.len(), protection, flags, -1, 0) } {
        libc::MAP_FAILED => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A 39-bit Intel IOMMU: another capability first, then two ranges around the MSI window.
    const INFO: [u32; 21] = [
        84,
        3,
        0x1000,
        0,
        24,
        0, // the header
        0x1_0003,
        36,
        65535, // mappings left
        0x1_0001,
        0,
        2,
        0,
        0,
        0,
        0xfedf_ffff,
        0,
        0xfef0_0000,
        0,
        0xffff_ffff,
        0x7f,
    ];

    #[test]
    fn parse_ranges_excludes_msi_window_and_ends_at_address_width() {
        assert_eq!(parse_ranges(INFO.as_bytes()), Some(vec![0..0xfee0_0000, 0xfef0_0000..1 << 39]));
    }

    #[test]
    fn vector_allocation_fails_when_status_is_positive() {
        assert!(check_vector_allocation(0).is_ok());
        assert_eq!(check_vector_allocation(2).unwrap_err().to_string(), "the kernel can allocate only 2");
    }

    #[test]
    fn parse_ranges_fails_when_info_is_truncated() {
        assert!((0..INFO.len()).all(|words| parse_ranges(INFO[..words].as_bytes()).is_none()));
    }
}
