//! The process's open VFIO files.
//!
//! The program holds an empty memfd for each, which is identified by its inode. The kernel therefore handles `dup` and
//! `fork`, and a file is released once no file descriptor of this process refers to it.

use std::collections::BTreeMap;
use std::ffi::{OsStr, c_int};
use std::os::fd::{AsFd, AsRawFd, IntoRawFd, OwnedFd, RawFd};
use std::rc::Rc;

use rustix::io::{DupFlags, FdFlags, dup3, fcntl_getfd};

use super::container::Container;
use super::group::{Group, OpenDevice};
use super::request::{self, Request};
use crate::error::Result;
use crate::memory::file::{FileId, create_memfd, list_open_files};
use crate::memory::shared::SharedFiles;
use crate::memory::user::UserAddress;

#[derive(Clone)]
pub(crate) enum VfioFile {
    Container(Rc<Container>),
    Group(Rc<Group>),
    Device(Rc<OpenDevice>),
}

#[derive(Default)]
pub(crate) struct VfioFiles(BTreeMap<FileId, VfioFile>);

impl VfioFiles {
    pub(crate) fn get(&self, id: FileId) -> Option<VfioFile> {
        self.0.get(&id).cloned()
    }

    pub(crate) fn find_device(&self, id: FileId) -> Option<Rc<OpenDevice>> {
        if let VfioFile::Device(device) = self.get(id)? { Some(device) } else { None }
    }

    pub(crate) fn iter_devices(&self) -> impl Iterator<Item = &Rc<OpenDevice>> {
        self.0
            .values()
            .filter_map(|file| if let VfioFile::Device(device) = file { Some(device) } else { None })
    }

    /// Releases the files that have no file descriptor. `close_range` and direct system calls bypass the hooks, so
    /// this also precedes each operation whose result depends on it.
    pub(crate) fn release_closed(&mut self) {
        if let Ok(open_files) = list_open_files() {
            self.0.retain(|id, _| open_files.iter().any(|(_, open_id)| open_id == id));
        }
    }

    fn insert(&mut self, file: VfioFile) -> Result<OwnedFd> {
        let memfd = create_memfd("lanai-vfio", 0)?;
        self.0.insert(FileId::query(memfd.as_raw_fd())?, file);
        Ok(memfd)
    }

    /// Converts `tree_file`, the regular file that represents `/dev/vfio/NAME`, to a container or a group.
    pub(crate) fn open(&mut self, name: &OsStr, mut tree_file: OwnedFd) -> Result<OwnedFd> {
        self.release_closed();
        let memfd = self.insert(if name == "vfio" {
            VfioFile::Container(Rc::default())
        } else {
            VfioFile::Group(Rc::new(Group::open(name, tree_file.as_fd())?))
        })?;
        let is_close_on_exec = fcntl_getfd(&tree_file)?.contains(FdFlags::CLOEXEC);
        dup3(memfd, &mut tree_file, if is_close_on_exec { DupFlags::CLOEXEC } else { DupFlags::empty() })?;
        Ok(tree_file)
    }

    pub(crate) fn ioctl(
        &mut self,
        file: VfioFile,
        request: Request,
        argument: UserAddress,
        shared_files: &mut SharedFiles,
    ) -> Result<c_int> {
        match file {
            VfioFile::Container(container) => container.ioctl(request, argument, shared_files),
            VfioFile::Group(group) => self.execute_group_ioctl(&group, request, argument),
            VfioFile::Device(device) => device.device().ioctl(request, argument).map(|()| 0),
        }
    }

    fn execute_group_ioctl(
        &mut self,
        group: &Rc<Group>,
        request: Request,
        argument: UserAddress,
    ) -> Result<c_int> {
        self.release_closed();
        match request {
            request::GROUP_GET_STATUS => group.write_status(argument)?,
            request::GROUP_SET_CONTAINER => match self.get(FileId::query(argument.read::<RawFd>()?)?) {
                Some(VfioFile::Container(container)) => group.set_container(Some(container))?,
                _ => group.set_container(None)?,
            },
            request::GROUP_UNSET_CONTAINER => group.unset_container()?,
            request::GROUP_GET_DEVICE_FD => {
                return Ok(self.insert(VfioFile::Device(group.open_device(argument)?))?.into_raw_fd());
            }
            _ => return Err(request.reject("a group", &[])),
        }
        Ok(0)
    }
}
