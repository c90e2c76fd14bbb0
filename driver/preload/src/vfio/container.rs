//! A container: one open file of `/dev/vfio/vfio`.

use std::cell::{Cell, RefCell};
use std::ffi::c_int;
use std::rc::Rc;

use vfio_bindings::bindings::vfio::{
    VFIO_API_VERSION, VFIO_DMA_CC_IOMMU, VFIO_TYPE1_IOMMU, VFIO_TYPE1v2_IOMMU, VFIO_UNMAP_ALL,
};

use super::iommu::Iommu;
use super::request::{self, Request};
use crate::error::{Errno, Result, require};
use crate::link::Link;
use crate::memory::shared::SharedFiles;
use crate::memory::user::UserAddress;

const UNSUPPORTED_IOCTLS: [(u32, &str); 3] =
    [(15, "IOMMU_ENABLE"), (16, "IOMMU_DISABLE"), (17, "IOMMU_DIRTY_PAGES")];

#[derive(Default)]
pub(crate) struct Container {
    group_count: Cell<usize>,
    iommu: RefCell<Option<Iommu>>,
}

impl Container {
    pub(crate) fn ioctl(
        &self,
        request: Request,
        argument: UserAddress,
        files: &mut SharedFiles,
    ) -> Result<c_int> {
        let mut iommu = self.iommu.borrow_mut();
        let extension = u32::try_from(argument.value());
        match (request, &mut *iommu) {
            (request::GET_API_VERSION, _) => return Ok(VFIO_API_VERSION as c_int),
            (request::CHECK_EXTENSION, iommu) => {
                #[expect(non_upper_case_globals, reason = "the kernel's name")]
                let is_supported =
                    matches!(extension, Ok(VFIO_TYPE1_IOMMU | VFIO_TYPE1v2_IOMMU | VFIO_UNMAP_ALL));
                return Ok((is_supported || iommu.is_some() && extension == Ok(VFIO_DMA_CC_IOMMU)).into());
            }
            (request::SET_IOMMU, iommu) => {
                require(self.group_count.get() > 0 && iommu.is_none())?;
                let is_v2 = extension == Ok(VFIO_TYPE1v2_IOMMU);
                if !is_v2 && extension != Ok(VFIO_TYPE1_IOMMU) {
                    return Err(Errno::NODEV);
                }
                *iommu = Some(Iommu::new(is_v2));
            }
            (_, None) => return Err(Errno::INVAL),
            (request::IOMMU_GET_INFO, Some(iommu)) => iommu.write_info(argument)?,
            (request::IOMMU_MAP_DMA, Some(iommu)) => iommu.map(argument, files)?,
            (request::IOMMU_UNMAP_DMA, Some(iommu)) => iommu.unmap(argument)?,
            _ => return Err(request.reject("a container", &UNSUPPORTED_IOCTLS)),
        }
        Ok(0)
    }
}

/// One group's membership of a container. When the last one ends, the container loses its IOMMU and its mappings.
pub(super) struct Attachment(Rc<Container>);

impl Attachment {
    pub(super) fn new(container: Rc<Container>) -> Attachment {
        container.group_count.update(|count| count + 1);
        Attachment(container)
    }

    pub(super) fn has_iommu(&self) -> bool {
        self.0.iommu.borrow().is_some()
    }

    /// Gives the device behind `link` the container's present and future DMA mappings.
    pub(super) fn add_device(&self, link: &Rc<Link>) -> Result<()> {
        self.0.iommu.borrow_mut().as_mut().ok_or(Errno::INVAL)?.add_device(link)
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.0.group_count.update(|count| count - 1);
        if self.0.group_count.get() == 0 {
            self.0.iommu.take();
        }
    }
}
