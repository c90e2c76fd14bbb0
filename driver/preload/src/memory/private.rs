//! Moves private memory to a memfd, so that the server can map it, and keeps it private across `fork`.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::os::fd::{AsRawFd, OwnedFd};
use std::{io, mem, ptr};

use rustix::mm::{
    MapFlags, MprotectFlags, MremapFlags, ProtFlags, mmap, mmap_anonymous, mprotect, mremap_fixed, munmap,
};

use super::file::create_memfd;
use super::maps::Mapping;
use crate::error::{Errno, Result, report, report_errno, to_errno};

/// Replaces the private `mapping` by a shared mapping of a new memfd with the same contents, and returns that file.
///
/// The range is write-protected during the copy. Another thread that stores to it waits in the `SIGSEGV` handler, and
/// then repeats the store.
pub(super) fn move_to_memfd(mapping: &Mapping) -> Result<OwnedFd> {
    let (start, len) = (mapping.range.start as *mut c_void, mapping.range.len());
    if mapping.range.contains(&(&raw const start).addr()) {
        let message =
            format_args!("VFIO_IOMMU_MAP_DMA: the range at {start:p} contains the caller's stack pointer");
        return Err(report_errno(Errno::FAULT, message));
    }
    let file = create_memfd("lanai-private", len)?;
    // SAFETY: the program has asked for the range to be mapped for DMA, and its contents do not change. This thread
    // makes only system calls while the range is write-protected.
    unsafe {
        mprotect(start, len, MprotectFlags::READ)?;
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        let result =
            write_all(&file, start, len).and_then(|()| mmap(start, len, mapping.protection, flags, &file, 0));
        if result.is_err() {
            mprotect(start, len, MprotectFlags::from_bits_retain(mapping.protection.bits()))?;
        }
        result.map(|_| file)
    }
}

fn write_all(file: &OwnedFd, start: *const c_void, len: usize) -> Result<()> {
    let mut written_len = 0;
    while written_len < len {
        // SAFETY: the kernel checks the range, and only reads it.
        let result =
            unsafe { libc::write(file.as_raw_fd(), start.wrapping_byte_add(written_len), len - written_len) };
        written_len += usize::try_from(result).map_err(|_| to_errno(io::Error::last_os_error()))?;
    }
    Ok(())
}

/// A private copy of a mapping that [`move_to_memfd`] has created. The parent of a `fork` drops it.
pub(crate) struct Snapshot {
    copy: *mut c_void,
    mapping: Mapping,
}

impl Snapshot {
    pub(super) fn new(mapping: Mapping) -> Option<Snapshot> {
        if !mapping.protection.contains(ProtFlags::READ) {
            return None;
        }
        let (start, len) = (mapping.range.start as *const c_void, mapping.range.len());
        // SAFETY: the kernel selects the address, so no memory in use is replaced.
        let copy = unsafe {
            mmap_anonymous(ptr::null_mut(), len, ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE)
        }
        .inspect_err(|errno| {
            report(format_args!("fork: the child shares the DMA memory at {start:p}: {errno}"))
        })
        .ok()?;
        // SAFETY: both ranges are mapped. Like `fork` itself, the copy is not ordered with other threads' stores.
        unsafe { libc::memcpy(copy, start, len) };
        Some(Snapshot { copy, mapping })
    }

    /// Replaces the original mapping by the copy, in the child.
    pub(crate) fn install(self) -> Result<()> {
        let (start, len) = (self.mapping.range.start as *mut c_void, self.mapping.range.len());
        // SAFETY: the range receives the contents that it had at the `fork`, and this is the only thread.
        unsafe {
            mprotect(self.copy, len, MprotectFlags::from_bits_retain(self.mapping.protection.bits()))?;
            mremap_fixed(self.copy, len, len, MremapFlags::MAYMOVE, start)?;
        }
        mem::forget(self);
        Ok(())
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        // SAFETY: this is the range that `mmap` returned, and nothing else refers to it.
        _ = unsafe { munmap(self.copy, self.mapping.range.len()) };
    }
}
