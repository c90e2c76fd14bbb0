//! The program's `mmap` calls, and the emulation of hugepages.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::io;
use std::ops::Range;
use std::os::fd::RawFd;

use crate::error::{Errno, Result, require, to_errno};

const HUGEPAGE_SIZE: usize = 2 << 20;
const PLACEMENT_FLAGS: c_int = libc::MAP_FIXED | libc::MAP_FIXED_NOREPLACE;
#[cfg(target_arch = "x86_64")]
const LOW_ADDRESS_FLAG: c_int = libc::MAP_32BIT;
#[cfg(not(target_arch = "x86_64"))]
const LOW_ADDRESS_FLAG: c_int = 0;

/// The arguments of one `mmap` call.
#[derive(Clone, Copy)]
pub(crate) struct MapRequest {
    pub(crate) address: usize,
    pub(crate) len: usize,
    pub(crate) protection: c_int,
    pub(crate) flags: c_int,
    pub(crate) fd: RawFd,
    pub(crate) offset: i64,
}

impl MapRequest {
    pub(crate) fn has_flag(&self, flag: c_int) -> bool {
        self.flags & flag != 0
    }

    /// Calls `mmap`, and returns the mapped pages.
    ///
    /// # Safety
    /// If the request has `MAP_FIXED`, the program has asked for its range to be replaced.
    pub(crate) unsafe fn execute(self) -> Result<Range<usize>> {
        let MapRequest { address, len, protection, flags, fd, offset } = self;
        // SAFETY: the caller's guarantee.
        match unsafe { libc::mmap(address as *mut c_void, len, protection, flags, fd, offset) } {
            libc::MAP_FAILED => Err(to_errno(io::Error::last_os_error())),
            start => Ok(to_page_range(start.addr(), len)),
        }
    }

    /// Returns the request for `len` inaccessible bytes, with this request's constraints on the address.
    pub(crate) fn to_reservation(self, len: usize) -> MapRequest {
        let kept_flags = self.flags & (PLACEMENT_FLAGS | LOW_ADDRESS_FLAG);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | kept_flags;
        MapRequest { len, protection: libc::PROT_NONE, flags, fd: -1, offset: 0, ..self }
    }

    /// Converts a request with `MAP_HUGETLB` to one for base pages, with the length and alignment of hugepages. It
    /// reserves the address range, unless the program has chosen one.
    pub(crate) fn convert_to_base_pages(self) -> Result<MapRequest> {
        let page_size = match self.flags >> libc::MAP_HUGE_SHIFT & libc::MAP_HUGE_MASK {
            0 => HUGEPAGE_SIZE,
            size_log2 => 1 << size_log2,
        };
        let len = self.len.checked_next_multiple_of(page_size).ok_or(Errno::NOMEM)?;
        require(len > 0 && page_size >= rustix::param::page_size())?;
        // Hugepages do not count against `RLIMIT_MEMLOCK`.
        let flags = self.flags
            & !(libc::MAP_HUGETLB | libc::MAP_LOCKED | libc::MAP_HUGE_MASK << libc::MAP_HUGE_SHIFT);
        if self.has_flag(PLACEMENT_FLAGS) {
            require(self.address.is_multiple_of(page_size))?;
            return Ok(MapRequest { len, flags, ..self });
        }
        // SAFETY: the reservation has no `MAP_FIXED`.
        let reserved = unsafe { self.to_reservation(len.saturating_add(page_size)).execute() }?;
        let address = reserved.start.next_multiple_of(page_size);
        for excess in [reserved.start..address, address + len..reserved.end] {
            // SAFETY: the range is an unused part of the reservation. The call fails only if that part is empty.
            _ = unsafe { rustix::mm::munmap(excess.start as *mut c_void, excess.len()) };
        }
        Ok(MapRequest { address, len, flags: flags | libc::MAP_FIXED, ..self })
    }
}

/// Returns the pages that a successful `mmap` or `munmap` of `len` bytes at `start` has affected.
pub(crate) fn to_page_range(start: usize, len: usize) -> Range<usize> {
    start..start + len.next_multiple_of(rustix::param::page_size())
}
