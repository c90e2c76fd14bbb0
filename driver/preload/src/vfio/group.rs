//! A group: the open file of `/dev/vfio/N`. Each group has one device.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::rc::{Rc, Weak};

use rustix::fs::{FlockOperation, flock};
use vfio_bindings::bindings::vfio::{VFIO_GROUP_FLAGS_CONTAINER_SET, VFIO_GROUP_FLAGS_VIABLE};

use super::container::{Attachment, Container};
use super::device::Device;
use super::request::read_argument;
use crate::error::{Errno, Result, require};
use crate::memory::file::{duplicate_privately, list_directory};
use crate::memory::user::UserAddress;
use crate::paths;

pub(crate) struct Group {
    /// The device's directory in sysfs, whose name is its PCI address.
    device_directory: PathBuf,
    attachment: RefCell<Option<Attachment>>,
    device: RefCell<Weak<OpenDevice>>,
    /// The group's file in the tree, with a lock that excludes other opens in all processes.
    _lock: OwnedFd,
}

/// A device, and the group that it keeps open.
pub(crate) struct OpenDevice {
    device: Device,
    _group: Rc<Group>,
}

impl OpenDevice {
    pub(crate) fn device(&self) -> &Device {
        &self.device
    }
}

impl Group {
    /// Opens the group with `number`, given its `file` in the tree.
    pub(crate) fn open(number: &OsStr, file: BorrowedFd) -> Result<Group> {
        let members = paths::root().join("sys/kernel/iommu_groups").join(number).join("devices");
        let member = list_directory(&members)?.pop().ok_or(Errno::NODEV)?;
        flock(file, FlockOperation::NonBlockingLockExclusive).map_err(|_| Errno::BUSY)?;
        Ok(Group {
            device_directory: members.join(member),
            attachment: RefCell::default(),
            device: RefCell::default(),
            _lock: duplicate_privately(file)?,
        })
    }

    pub(crate) fn write_status(&self, argument: UserAddress) -> Result<()> {
        let [argsz, _] = read_argument::<[u32; 2]>(argument)?;
        let container_flag =
            if self.attachment.borrow().is_some() { VFIO_GROUP_FLAGS_CONTAINER_SET } else { 0 };
        argument.write(&[argsz, VFIO_GROUP_FLAGS_VIABLE | container_flag])
    }

    /// Attaches the group to `container`, which is `None` if the program has passed another kind of file.
    pub(crate) fn set_container(&self, container: Option<Rc<Container>>) -> Result<()> {
        require(self.attachment.borrow().is_none())?;
        self.attachment.replace(Some(Attachment::new(container.ok_or(Errno::BADFD)?)));
        Ok(())
    }

    pub(crate) fn unset_container(&self) -> Result<()> {
        if self.device.borrow().strong_count() > 0 {
            return Err(Errno::BUSY);
        }
        self.attachment.take().map(drop).ok_or(Errno::INVAL)
    }

    /// Opens the device whose name is the C string at `name`.
    pub(crate) fn open_device(self: &Rc<Group>, name: UserAddress) -> Result<Rc<OpenDevice>> {
        let address = self.device_directory.file_name().unwrap_or_default();
        for (index, expected) in address.as_bytes().iter().chain(&[0]).enumerate() {
            if name.add(index).read::<u8>()? != *expected {
                return Err(Errno::NODEV);
            }
        }
        let attachment = self.attachment.borrow();
        let attachment =
            attachment.as_ref().filter(|attachment| attachment.has_iommu()).ok_or(Errno::INVAL)?;
        if let Some(device) = self.device.borrow().upgrade() {
            return Ok(device);
        }
        let device = Device::open(&self.device_directory, &address.to_string_lossy())?;
        attachment.add_device(device.link())?;
        let device = Rc::new(OpenDevice { device, _group: self.clone() });
        self.device.replace(Rc::downgrade(&device));
        Ok(device)
    }
}
