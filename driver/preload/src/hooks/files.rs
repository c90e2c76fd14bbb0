//! The hooks of functions that take a file descriptor.

use std::ffi::{c_int, c_ulong};
use std::os::fd::RawFd;

use super::to_c_result;
use crate::memory::file::FileId;
use crate::memory::user::UserAddress;
use crate::state::{self, State, StateGuard};
use crate::trap;
use crate::vfio::request::Request;

/// Locks the state if `fd` is a VFIO file. For almost all other files, this takes no lock.
fn lock_for_file(fd: RawFd) -> Option<(StateGuard, FileId)> {
    let id = trap::is_installed().then(|| FileId::query_if_empty_memfd(fd))??;
    state::lock().filter(|state| state.vfio_files.get(id).is_some()).map(|state| (state, id))
}

/// Returns `None` if `fd` is not a VFIO file.
fn execute_ioctl(fd: RawFd, request: Request, argument: UserAddress) -> Option<c_int> {
    let Some((mut state, id)) = lock_for_file(fd) else {
        FileId::query_if_empty_memfd(fd)?;
        let errno =
            request.reject("a file that was inherited across exec or received from another process", &[]);
        return Some(to_c_result(Err(errno), -1));
    };
    let State { vfio_files, shared_files, .. } = &mut *state;
    Some(to_c_result(vfio_files.ioctl(vfio_files.get(id)?, request, argument, shared_files), -1))
}

/// Returns `None` if `fd` is not a device file.
fn transfer(fd: RawFd, buffer: UserAddress, len: usize, position: i64, is_write: bool) -> Option<isize> {
    let (state, id) = lock_for_file(fd)?;
    let result = state.vfio_files.find_device(id)?.device().transfer(buffer, len, position, is_write);
    Some(to_c_result(result.map(usize::cast_signed), -1))
}

/// Calls `close`, which closes `fd`, and releases a VFIO file if that was its last file descriptor.
fn close_file(fd: RawFd, close: impl FnOnce() -> c_int) -> c_int {
    let (state, result) = (lock_for_file(fd), close());
    if let Some((mut state, _)) = state.filter(|_| result >= 0) {
        state.vfio_files.release_closed();
    }
    result
}

define_hooks!([ioctl] (next; fd: RawFd, number: c_ulong, argument: usize) -> c_int {
    let result = Request::decode(number).and_then(|request| execute_ioctl(fd, request, UserAddress::new(argument)));
    result.unwrap_or_else(|| next(fd, number, argument))
});

define_hooks!(
    [pread, pread64, __pread_chk, __pread64_chk]
    (next; fd: RawFd, buffer: usize, len: usize, position: i64, buffer_len: usize) -> isize {
        transfer(fd, UserAddress::new(buffer), len, position, false)
            .unwrap_or_else(|| next(fd, buffer, len, position, buffer_len))
    }
);

define_hooks!([pwrite, pwrite64] (next; fd: RawFd, buffer: usize, len: usize, position: i64) -> isize {
    transfer(fd, UserAddress::new(buffer), len, position, true).unwrap_or_else(|| next(fd, buffer, len, position))
});

define_hooks!([close] (next; fd: RawFd) -> c_int { close_file(fd, || next(fd)) });

define_hooks!([dup2, dup3] (next; old_fd: RawFd, new_fd: RawFd, flags: usize) -> c_int {
    close_file(new_fd, || next(old_fd, new_fd, flags))
});
