//! The hooks of functions that create and remove mappings.

use std::ffi::{c_char, c_int, c_uint};
use std::os::fd::RawFd;

use super::to_c_result;
use crate::error::Result;
use crate::memory::file::FileId;
use crate::memory::mmap::{MapRequest, to_page_range};
use crate::state::{self, State};
use crate::trap;

/// Returns whether `request` can concern the library. The requests of a memory allocator do not.
fn is_relevant(request: &MapRequest) -> bool {
    let may_affect_bar = request.has_flag(libc::MAP_FIXED) || !request.has_flag(libc::MAP_ANONYMOUS);
    request.has_flag(libc::MAP_SHARED | libc::MAP_HUGETLB) || may_affect_bar && trap::is_installed()
}

/// Executes `request`, and returns the address of the mapping.
///
/// # Safety
/// `request` comes from the program.
unsafe fn map_memory(state: &mut State, mut request: MapRequest) -> Result<usize> {
    let file =
        (!request.has_flag(libc::MAP_ANONYMOUS)).then(|| FileId::query_if_empty_memfd(request.fd)).flatten();
    if let Some(device) = file.and_then(|id| state.vfio_files.find_device(id)) {
        // SAFETY: the caller's guarantee.
        return Ok(unsafe { state.bars.map(device, request) }?.start);
    }
    if request.has_flag(libc::MAP_HUGETLB) {
        request = request.convert_to_base_pages()?;
    }
    // SAFETY: a fixed address is the program's, or that of the reservation for hugepages.
    let range = unsafe {
        if request.has_flag(libc::MAP_SHARED) { state.shared_files.map(request) } else { request.execute() }
    }?;
    state.bars.remove(&range);
    Ok(range.start)
}

define_hooks!(
    [mmap, mmap64]
    (next; address: usize, len: usize, protection: c_int, flags: c_int, fd: RawFd, offset: i64) -> usize {
        let request = MapRequest { address, len, protection, flags, fd, offset };
        match is_relevant(&request).then(state::lock).flatten() {
            Some(mut state) => to_c_result(map_memory(&mut state, request), libc::MAP_FAILED.addr()),
            None => next(address, len, protection, flags, fd, offset),
        }
    }
);

define_hooks!([munmap] (next; address: usize, len: usize) -> c_int {
    let (state, result) = (trap::is_installed().then(state::lock).flatten(), next(address, len));
    if let Some(mut state) = state.filter(|_| result == 0) {
        state.bars.remove(&to_page_range(address, len));
    }
    result
});

define_hooks!([memfd_create] (next; name: *const c_char, flags: c_uint) -> c_int {
    next(name, flags & !(libc::MFD_HUGETLB | libc::MFD_HUGE_MASK << libc::MFD_HUGE_SHIFT))
});
