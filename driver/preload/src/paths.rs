//! The redirection of paths to the tree that `lanai exec --vfio` writes.

use std::env;
use std::ffi::{CStr, CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use lanai_hal::socket_directory::VFIO_ROOT_VARIABLE;

/// The redirected directories, without their leading slash. A component that ends in `*` matches by prefix. Those that
/// the tree lacks are hidden.
const REDIRECTED: [&str; 11] = [
    "dev/iommu",
    "dev/vfio",
    "proc/bus/pci",
    "sys/bus/pci",
    "sys/class/iommu",
    "sys/class/vfio*",
    "sys/devices/pci*",
    "sys/devices/system/node/node*/hugepages",
    "sys/kernel/iommu_groups",
    "sys/kernel/mm/hugepages",
    "sys/module/vfio*",
];

/// Returns the root of the tree. Without one, the host's devices are still hidden.
pub(crate) fn root() -> &'static Path {
    static ROOT: OnceLock<PathBuf> = OnceLock::new();
    ROOT.get_or_init(|| env::var_os(VFIO_ROOT_VARIABLE).unwrap_or_else(|| "/nonexistent".into()).into())
}

/// Returns the components of `path` after the root directory, or `None` if it is relative.
fn split_absolute(path: &CStr) -> Option<impl Iterator<Item = &[u8]> + Clone> {
    let components = path.to_bytes().strip_prefix(b"/")?.split(|&byte| byte == b'/');
    Some(components.filter(|component| !matches!(component, [] | [b'.'])))
}

/// Returns the path in the tree that replaces `path`, if there is one.
pub(crate) fn redirect(path: &CStr) -> Option<CString> {
    let components = split_absolute(path)?;
    let is_match = |directory: &str| {
        let mut components = components.clone();
        directory.split('/').all(|pattern| {
            components.next().is_some_and(|component| match pattern.strip_suffix('*') {
                Some(prefix) => component.starts_with(prefix.as_bytes()),
                None => component == pattern.as_bytes(),
            })
        })
    };
    if !REDIRECTED.into_iter().any(is_match) {
        return None;
    }
    CString::new([root().as_os_str().as_bytes(), path.to_bytes()].concat()).ok()
}

/// Returns the file name of `path`, if it is in `/dev/vfio`.
pub(crate) fn parse_vfio_file_name(path: &CStr) -> Option<&OsStr> {
    let mut components = split_absolute(path)?;
    match [(); 4].map(|()| components.next()) {
        [Some(b"dev"), Some(b"vfio"), Some(name), None] => Some(OsStr::from_bytes(name)),
        _ => None,
    }
}
