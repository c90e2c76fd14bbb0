//! The numbers of VFIO's ioctls, and the conventions of their arguments.

use std::ffi::c_ulong;

use vfio_bindings::bindings::vfio::{VFIO_BASE, VFIO_TYPE};
use zerocopy::{FromBytes, IntoBytes};

use crate::error::{Errno, Result, report_errno, require};
use crate::memory::user::UserAddress;

pub(crate) const GET_API_VERSION: Request = Request(0);
pub(crate) const CHECK_EXTENSION: Request = Request(1);
pub(crate) const SET_IOMMU: Request = Request(2);
pub(crate) const GROUP_GET_STATUS: Request = Request(3);
pub(crate) const GROUP_SET_CONTAINER: Request = Request(4);
pub(crate) const GROUP_UNSET_CONTAINER: Request = Request(5);
pub(crate) const GROUP_GET_DEVICE_FD: Request = Request(6);
pub(crate) const DEVICE_GET_INFO: Request = Request(7);
pub(crate) const DEVICE_GET_REGION_INFO: Request = Request(8);
pub(crate) const DEVICE_GET_IRQ_INFO: Request = Request(9);
pub(crate) const DEVICE_SET_IRQS: Request = Request(10);
pub(crate) const DEVICE_RESET: Request = Request(11);
// From here on, the meaning of a number depends on the file.
pub(crate) const DEVICE_GET_PCI_HOT_RESET_INFO: Request = Request(12);
pub(crate) const DEVICE_PCI_HOT_RESET: Request = Request(13);
pub(crate) const IOMMU_GET_INFO: Request = Request(12);
pub(crate) const IOMMU_MAP_DMA: Request = Request(13);
pub(crate) const IOMMU_UNMAP_DMA: Request = Request(14);

/// A VFIO ioctl, as its number relative to `VFIO_BASE`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Request(u32);

impl Request {
    /// Returns `None` if `number` is not a VFIO ioctl. Like the kernel, this ignores its upper 32 bits.
    pub(crate) fn decode(number: c_ulong) -> Option<Request> {
        let number = number as u32;
        (number >> 8 == u32::from(VFIO_TYPE)).then_some(number & 0xff)?.checked_sub(VFIO_BASE).map(Request)
    }

    /// Reports that a `file_kind` does not support this ioctl, and returns `ENOTTY`. `names` lists the ioctls that the
    /// kernel has for that kind of file.
    pub(crate) fn reject(self, file_kind: &str, names: &[(u32, &str)]) -> Errno {
        let name = match names.iter().find(|(number, _)| *number == self.0) {
            Some((_, name)) => format!("VFIO_{name}"),
            None => format!("VFIO_BASE + {}", self.0),
        };
        report_errno(Errno::NOTTY, format_args!("the ioctl {name} is not supported on {file_kind}"))
    }
}

/// Reads the required fields of a structure that starts with its size, `argsz`.
pub(crate) fn read_argument<T: FromBytes + IntoBytes>(argument: UserAddress) -> Result<T> {
    let fields = argument.read()?;
    require(argument.read::<u32>()? as usize >= size_of::<T>())?;
    Ok(fields)
}

/// Appends a chain of `capabilities`, each an ID and a body, to the structure of `struct_size` bytes at `argument`.
/// Returns its new `argsz` and `cap_offset`. If the chain does not fit, they are the required size and 0.
pub(crate) fn write_capabilities(
    argument: UserAddress,
    argsz: u32,
    struct_size: usize,
    capabilities: &[(u32, &[u8])],
) -> Result<(u32, u32)> {
    const HEADER_SIZE: usize = 8;
    const VERSION: u16 = 1;
    let mut chain = Vec::new();
    for (index, (id, body)) in capabilities.iter().enumerate() {
        let end = struct_size + chain.len() + HEADER_SIZE + body.len();
        let next = if index + 1 < capabilities.len() { end as u32 } else { 0 };
        chain.extend([[*id as u16, VERSION].as_bytes(), next.as_bytes(), body].concat());
    }
    let required_size = (struct_size + chain.len()) as u32;
    if argsz < required_size {
        return Ok((required_size, 0));
    }
    argument.add(struct_size).write(&chain[..])?;
    Ok((argsz, struct_size as u32))
}
