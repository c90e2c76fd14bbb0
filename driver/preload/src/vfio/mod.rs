//! The kernel's VFIO interface with the type 1 IOMMU. The checks and errno values are those of Linux's `drivers/vfio`.

mod container;
pub(crate) mod device;
pub(crate) mod files;
pub(crate) mod group;
mod interrupts;
mod iommu;
pub(crate) mod request;
