//! Identifies files by inode, which is the same through every duplicate of a file descriptor.

#![allow(unsafe_code)]

use std::ffi::{OsStr, OsString};
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{
    Dir, FileType, MemfdFlags, Mode, OFlags, SealFlags, Stat, fcntl_add_seals, fstat, ftruncate, memfd_create,
};
use rustix::io::fcntl_dupfd_cloexec;

use crate::error::{Errno, Result};

/// The lowest number for the library's own file descriptors. Programs pass small numbers to `dup2`.
const MIN_PRIVATE_FD: RawFd = 512;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct FileId {
    pub(crate) device: u64,
    pub(crate) inode: u64,
}

impl FileId {
    pub(crate) fn query(fd: RawFd) -> Result<FileId> {
        with_fd(fd, |file| fstat(file)).map(FileId::from_status)
    }

    /// Returns the identity of `fd` if it can be a VFIO file, which is an empty memfd. This check needs no lock.
    pub(crate) fn query_if_empty_memfd(fd: RawFd) -> Option<FileId> {
        let status = with_fd(fd, |file| fstat(file)).ok()?;
        let is_regular = FileType::from_raw_mode(status.st_mode) == FileType::RegularFile;
        (is_regular && status.st_size == 0 && status.st_nlink == 0).then(|| FileId::from_status(status))
    }

    fn from_status(status: Stat) -> FileId {
        FileId { device: status.st_dev, inode: status.st_ino }
    }
}

/// Makes the system call `operation` on the program's file descriptor `fd`, which need not be open.
pub(crate) fn with_fd<T>(fd: RawFd, operation: impl FnOnce(BorrowedFd) -> Result<T>) -> Result<T> {
    if fd < 0 {
        return Err(Errno::BADF);
    }
    // SAFETY: the kernel checks the number, and the borrow ends with the call.
    operation(unsafe { BorrowedFd::borrow_raw(fd) })
}

/// Duplicates `file` for the library's own use.
pub(crate) fn duplicate_privately(file: BorrowedFd) -> Result<OwnedFd> {
    // `RLIMIT_NOFILE` may be below `MIN_PRIVATE_FD`.
    fcntl_dupfd_cloexec(file, MIN_PRIVATE_FD).or_else(|_| fcntl_dupfd_cloexec(file, 0))
}

/// Lists the file names in the directory `path`. `std::fs::read_dir` calls the program's `malloc` through `opendir`,
/// which must not happen under the state's lock.
pub(crate) fn list_directory(path: &Path) -> Result<Vec<OsString>> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let mut names = Vec::new();
    for entry in Dir::new(rustix::fs::open(path, flags, Mode::empty())?)? {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        if name != "." && name != ".." {
            names.push(name.to_os_string());
        }
    }
    Ok(names)
}

/// Lists the open file descriptors of this process.
pub(crate) fn list_open_files() -> Result<Vec<(RawFd, FileId)>> {
    let names = list_directory(Path::new("/proc/thread-self/fd"))?;
    let fds = names.into_iter().filter_map(|name| name.to_str()?.parse::<RawFd>().ok());
    Ok(fds.filter_map(|fd| Some((fd, FileId::query(fd).ok()?))).collect())
}

/// Creates a memfd called `name`, whose size is sealed at `len` bytes.
pub(crate) fn create_memfd(name: &str, len: usize) -> Result<OwnedFd> {
    let file = memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    ftruncate(&file, len as u64)?;
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
    Ok(file)
}
