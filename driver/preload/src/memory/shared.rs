//! Finds the file behind DMA memory. The kernel's ioctl takes an address, but a vfio-user server needs a file
//! descriptor and an offset.

#![allow(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, RawFd};
use std::rc::Rc;

use lanai_protocol::pci::Access;
use rustix::fs::fcntl_get_seals;
use rustix::mm::ProtFlags;

use super::file::{FileId, create_memfd, duplicate_privately, list_open_files, with_fd};
use super::maps::{Mapping, list_mappings};
use super::mmap::MapRequest;
use super::private::{Snapshot, move_to_memfd};
use crate::error::{Errno, Result, report_errno};

/// The number of retained files below which unused ones are not searched for.
const MIN_PRUNE_COUNT: usize = 16;

/// The library's file descriptor of a mapped file. The program may close it by accident, with `closefrom`.
pub(crate) struct RetainedFile {
    fd: RawFd,
    id: FileId,
}

impl RetainedFile {
    fn is_open(&self) -> bool {
        FileId::query(self.fd) == Ok(self.id)
    }

    pub(crate) fn try_borrow(&self) -> Result<BorrowedFd<'_>> {
        if !self.is_open() {
            return Err(report_errno(
                Errno::BADF,
                "the program has closed the file descriptor of its DMA memory",
            ));
        }
        // SAFETY: the file descriptor is open, and `self` owns it.
        Ok(unsafe { BorrowedFd::borrow_raw(self.fd) })
    }
}

impl Drop for RetainedFile {
    fn drop(&mut self) {
        if self.is_open() {
            // SAFETY: `self` owns the file descriptor.
            unsafe { rustix::io::close(self.fd) };
        }
    }
}

/// A part of a DMA mapping that is contiguous in one file.
pub(crate) struct Segment {
    pub(crate) file: Rc<RetainedFile>,
    pub(crate) file_offset: u64,
    pub(crate) len: u64,
}

/// The files of the program's shared mappings, which it may close before it maps them for DMA.
#[derive(Default)]
pub(crate) struct SharedFiles {
    files: BTreeMap<FileId, Rc<RetainedFile>>,
    /// The files that hold memory which the program believes to be private.
    private_files: BTreeSet<FileId>,
    /// The size of `files` at which the unused ones are closed.
    prune_count: usize,
    migration_count: u64,
}

impl SharedFiles {
    /// Returns the number of times that private memory has been write-protected in order to move it.
    pub(crate) fn migration_count(&self) -> u64 {
        self.migration_count
    }

    /// Executes the program's `request` for a shared mapping.
    ///
    /// # Safety
    /// As for [`MapRequest::execute`].
    pub(crate) unsafe fn map(&mut self, mut request: MapRequest) -> Result<Range<usize>> {
        let memfd;
        if request.has_flag(libc::MAP_ANONYMOUS) {
            let len = request.len.checked_next_multiple_of(rustix::param::page_size()).ok_or(Errno::NOMEM)?;
            memfd = create_memfd("lanai-shared", len)?;
            let flags = request.flags & !libc::MAP_ANONYMOUS;
            request = MapRequest { flags, fd: memfd.as_raw_fd(), offset: 0, ..request };
        }
        // SAFETY: the caller's guarantee.
        let range = unsafe { request.execute() }?;
        // Only tmpfs and hugetlbfs have seals. Closing a duplicate of a file on disk would release its POSIX locks.
        if request.protection & libc::PROT_WRITE != 0
            && with_fd(request.fd, |file| fcntl_get_seals(file)).is_ok()
        {
            // The mapping is valid without the duplicate, and `find_file` reports its absence.
            _ = with_fd(request.fd, |file| self.retain(file));
        }
        Ok(range)
    }

    fn retain(&mut self, file: BorrowedFd) -> Result<Rc<RetainedFile>> {
        let id = FileId::query(file.as_raw_fd())?;
        if let Some(retained) = self.files.get(&id).filter(|retained| retained.is_open()) {
            return Ok(retained.clone());
        }
        self.files.remove(&id);
        if self.files.len() >= self.prune_count.max(MIN_PRUNE_COUNT) {
            let mapped: BTreeSet<_> = list_mappings()?.iter().map(|mapping| mapping.file).collect();
            self.files.retain(|id, _| mapped.contains(id));
            self.private_files.retain(|id| mapped.contains(id));
            self.prune_count = 2 * self.files.len();
        }
        let retained = Rc::new(RetainedFile { fd: duplicate_privately(file)?.into_raw_fd(), id });
        self.files.insert(id, retained.clone());
        Ok(retained)
    }

    /// Returns the files behind `range`, in order. Private memory is first moved to a file.
    pub(crate) fn resolve(&mut self, range: Range<usize>, access: Access) -> Result<Vec<Segment>> {
        let required = if access.contains(Access::WRITE) { ProtFlags::WRITE } else { ProtFlags::READ };
        let is_accessible = |mapping: &Mapping| mapping.protection.contains(required);
        let mappings: Vec<_> = list_mappings()?
            .iter()
            .filter_map(|mapping| mapping.clip(&range))
            .filter(is_accessible)
            .collect();
        if mappings.iter().map(|mapping| mapping.range.len()).sum::<usize>() != range.len() {
            return Err(Errno::FAULT);
        }
        let resolve_mapping = |mapping: Mapping| {
            let len = mapping.range.len() as u64;
            if mapping.is_shared {
                return Ok(Segment {
                    file: self.find_file(&mapping)?,
                    file_offset: mapping.file_offset,
                    len,
                });
            }
            self.migration_count += 1;
            let file = self.retain(move_to_memfd(&mapping)?.as_fd())?;
            self.private_files.insert(file.id);
            Ok(Segment { file, file_offset: 0, len })
        };
        mappings.into_iter().map(resolve_mapping).collect()
    }

    fn find_file(&mut self, mapping: &Mapping) -> Result<Rc<RetainedFile>> {
        if let Some(retained) = self.files.get(&mapping.file).filter(|retained| retained.is_open()) {
            return Ok(retained.clone());
        }
        let Some((fd, _)) = list_open_files()?.into_iter().find(|(_, id)| *id == mapping.file) else {
            let message = format_args!(
                "VFIO_IOMMU_MAP_DMA: the shared memory at {:#x} has no open file; expected private memory, or a \
                 mapping of a memfd or a tmpfs file",
                mapping.range.start
            );
            return Err(report_errno(Errno::FAULT, message));
        };
        with_fd(fd, |file| self.retain(file))
    }

    /// Copies the memory that was moved to files, for the child of the `fork` that follows.
    pub(crate) fn snapshot_private_memory(&self) -> Vec<Snapshot> {
        if self.private_files.is_empty() {
            return Vec::new();
        }
        let mappings = list_mappings().into_iter().flatten();
        mappings
            .filter(|mapping| self.private_files.contains(&mapping.file))
            .filter_map(Snapshot::new)
            .collect()
    }
}
