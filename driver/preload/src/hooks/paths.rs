//! The hooks of functions that take a path. glibc's internal calls bypass the hooks, so `fopen`, `opendir` and the
//! like need their own.

use std::ffi::{CStr, c_char, c_int};
use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd};

use super::to_c_result;
use crate::{paths, state, trap};

/// Calls `call` with `path`, or with its replacement in the tree.
///
/// # Safety
/// `path` is null or a C string.
unsafe fn with_redirected<T>(path: *const c_char, call: impl FnOnce(*const c_char) -> T) -> T {
    // SAFETY: the caller's guarantee.
    let redirected = (!path.is_null()).then(|| paths::redirect(unsafe { CStr::from_ptr(path) })).flatten();
    call(redirected.as_deref().map_or(path, CStr::as_ptr))
}

/// Opens `path` with `open`, and converts a file in `/dev/vfio` to a container or a group.
///
/// # Safety
/// `path` is null or a C string, and `open` returns a new file descriptor or a negative value.
unsafe fn open_file(path: *const c_char, flags: c_int, open: impl FnOnce(*const c_char) -> c_int) -> c_int {
    // SAFETY: the caller's guarantees. `path` is not null if the open has succeeded.
    unsafe {
        let fd = with_redirected(path, open);
        if fd >= 0
            && flags & libc::O_PATH == 0
            && let Some(name) = paths::parse_vfio_file_name(CStr::from_ptr(path))
            && let Some(mut state) = state::lock()
        {
            let tree_file = OwnedFd::from_raw_fd(fd);
            let result = trap::install(&mut state).and_then(|()| state.vfio_files.open(name, tree_file));
            return to_c_result(result.map(OwnedFd::into_raw_fd), -1);
        }
        fd
    }
}

define_hooks!([open, open64, __open_2, __open64_2] (next; path: *const c_char, flags: c_int, mode: usize) -> c_int {
    open_file(path, flags, |path| next(path, flags, mode))
});

define_hooks!(
    [openat, openat64, __openat_2, __openat64_2]
    (next; directory: c_int, path: *const c_char, flags: c_int, mode: usize) -> c_int {
        open_file(path, flags, |path| next(directory, path, flags, mode))
    }
);

define_hooks!(
    [
        access, canonicalize_file_name, chdir, eaccess, euidaccess, fopen, fopen64, freopen, freopen64, getxattr, glob,
        glob64, lgetxattr, listxattr, llistxattr, lstat, lstat64, opendir, readlink, __readlink_chk, __realpath_chk,
        scandir, scandir64, stat, stat64, statfs, statfs64, statvfs, statvfs64
    ]
    (next; path: *const c_char, second: usize, third: usize, fourth: usize) -> usize {
        with_redirected(path, |path| next(path, second, third, fourth))
    }
);

define_hooks!(
    [faccessat, fstatat, fstatat64, readlinkat, __readlinkat_chk, scandirat, scandirat64, statx]
    (next; directory: c_int, path: *const c_char, third: usize, fourth: usize, fifth: usize) -> usize {
        with_redirected(path, |path| next(directory, path, third, fourth, fifth))
    }
);

/// Before glibc 2.36, `dlsym` returns an obsolete version of `realpath` that rejects a null `resolved`.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn realpath(path: *const c_char, resolved: usize) -> usize {
    // SAFETY: `resolved` is null or holds `PATH_MAX` bytes.
    unsafe { __realpath_chk(path, resolved, libc::PATH_MAX as usize, 0) }
}

/// Defines the `stat` functions of programs that were built before glibc 2.33, which `dlsym` no longer finds.
macro_rules! define_versioned_stat {
    ($($name:ident: $flags:expr),*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(_version: c_int, path: *const c_char, status: *mut libc::stat) -> c_int {
            // SAFETY: the kernel checks both pointers, and its structure has glibc's layout.
            unsafe {
                with_redirected(path, |path| libc::syscall(libc::SYS_newfstatat, libc::AT_FDCWD, path, status, $flags)) as c_int
            }
        }
    )*};
}

define_versioned_stat!(__xstat: 0, __xstat64: 0, __lxstat: libc::AT_SYMLINK_NOFOLLOW, __lxstat64: libc::AT_SYMLINK_NOFOLLOW);
