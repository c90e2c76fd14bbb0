//! The files that hold one client's DMA memory.
//!
//! Behind an IOMMU, QEMU sends a mapping for each 4 KiB page, all in one file. So a file is mapped once,
//! completely, and each DMA mapping is a subrange of it.

use std::os::fd::OwnedFd;

use lanai_hal::{Access, MappedRegion};
use rustix::fs::{FileType, fstat};
use rustix::io::Errno;

use super::command_error::CommandError;
use super::sigbus::SigbusGuard;

/// The maximum number of mapped files of one client.
const MAX_FILES: usize = 4096;
/// The maximum total size of those files, so that one client cannot exhaust this process's address space.
const MAX_BYTES: u64 = 1 << 40;

struct MappedFile {
    /// Device and inode.
    identity: (u64, u64),
    is_writable: bool,
    guard: SigbusGuard,
}

pub(super) struct MappedFiles {
    connection_id: u64,
    mapped: Vec<MappedFile>,
}

impl MappedFiles {
    pub(super) fn new(connection_id: u64) -> MappedFiles {
        MappedFiles { connection_id, mapped: Vec::new() }
    }

    /// Returns a mapping of `len` bytes at `offset` in `file`. The file descriptor is not retained.
    pub(super) fn map_range(
        &mut self,
        file: &OwnedFd,
        offset: u64,
        len: u64,
        access: Access,
    ) -> Result<MappedRegion, CommandError> {
        let status = fstat(file)
            .map_err(|errno| CommandError::Rejected(errno, "fstat failed on the file descriptor".into()))?;
        let size = status.st_size as u64;
        if FileType::from_raw_mode(status.st_mode) != FileType::RegularFile {
            return Err(CommandError::Rejected(
                Errno::NODEV,
                "the file descriptor is not a regular file".into(),
            ));
        }
        if offset.saturating_add(len) > size {
            let reason = format!("{len} bytes at {offset:#x} overrun a file of {size} bytes");
            return Err(CommandError::invalid(reason));
        }
        let (identity, is_writable) = ((status.st_dev, status.st_ino), access.contains(Access::WRITE));
        let find_range = |file: &MappedFile| file.guard.region().get(offset as usize, len as usize);
        self.release_unused();
        let mut candidates =
            self.mapped.iter().filter(|file| file.identity == identity && file.is_writable == is_writable);
        if let Some(range) = candidates.find_map(find_range) {
            return Ok(range);
        }

        let mapped_bytes: u64 = self.mapped.iter().map(|file| file.guard.region().len() as u64).sum();
        let limit_error = || {
            let reason = format!("the limit is {MAX_FILES} files and {} GiB", MAX_BYTES >> 30);
            CommandError::Rejected(Errno::NOSPC, reason)
        };
        if self.mapped.len() == MAX_FILES || mapped_bytes.saturating_add(size) > MAX_BYTES {
            return Err(limit_error());
        }
        let region = MappedRegion::map_file(file, 0, size as usize, access)
            .map_err(|error| CommandError::Rejected(Errno::ACCESS, error.to_string()))?;
        let guard = SigbusGuard::new(region, self.connection_id).ok_or_else(limit_error)?;
        let file = MappedFile { identity, is_writable, guard };
        let range = find_range(&file).ok_or_else(limit_error);
        self.mapped.push(file);
        range
    }

    /// Unmaps the files that no DMA mapping refers to.
    pub(super) fn release_unused(&mut self) {
        self.mapped.retain(|file| file.guard.region().has_other_handles());
    }
}
