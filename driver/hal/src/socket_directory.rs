//! The directory in which a firmware process serves its NICs, and the names of its sockets.

use std::env;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::{Error, Result};

/// The file name of the socket through which tools inspect and control a firmware process.
pub const CONTROL_SOCKET: &str = "control.sock";

/// Returns the file name of the socket of the emulated NIC with index `nic`.
pub fn nic_socket_name(nic: usize) -> String {
    format!("nic{nic}.sock")
}

/// Returns whether `name` is the file name of a NIC socket or of the control socket.
pub fn is_socket_name(name: &str) -> bool {
    name == CONTROL_SOCKET || parse_nic_socket_name(name).is_some()
}

/// Returns the sorted indices of the NICs that have a socket in `directory`.
pub fn list_nics(directory: &Path) -> Vec<usize> {
    let entries = directory.join(".").read_dir().into_iter().flatten().flatten();
    let mut nics: Vec<_> =
        entries.filter_map(|entry| parse_nic_socket_name(entry.file_name().to_str()?)).collect();
    nics.sort_unstable();
    nics
}

/// Returns the NIC index in a socket's file name.
pub fn parse_nic_socket_name(name: &str) -> Option<usize> {
    name.strip_prefix("nic")?.strip_suffix(".sock")?.parse().ok()
}

/// Returns the default socket directory: `$LANAI_DIR`, else `$XDG_RUNTIME_DIR/lanai`, else `/tmp/lanai-UID`.
///
/// # Errors
/// [`Error::Invalid`] if `LANAI_DIR` is not set and the directory belongs to another user.
pub fn default_socket_directory() -> Result<PathBuf> {
    let read_path_variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    if let Some(directory) = read_path_variable("LANAI_DIR") {
        return Ok(directory);
    }
    let user_id = rustix::process::geteuid().as_raw();
    let directory = read_path_variable("XDG_RUNTIME_DIR")
        .map_or_else(|| PathBuf::from(format!("/tmp/lanai-{user_id}")), |runtime| runtime.join("lanai"));
    // The owner of the directory could impersonate a NIC, and would receive the driver's DMA memory.
    if directory.symlink_metadata().is_ok_and(|metadata| metadata.uid() != user_id) {
        let directory = directory.display();
        return Err(Error::invalid_argument(
            "the socket directory",
            format_args!("{directory}, which belongs to another user"),
            "one that this user owns; set LANAI_DIR to choose it",
        ));
    }
    Ok(directory)
}

/// The environment variable that gives the preload library the root of its sysfs tree.
pub const VFIO_ROOT_VARIABLE: &str = "LANAI_VFIO_ROOT";

/// The name of the symbolic link to a function's vfio-user socket, in its directory of that tree.
pub const VFIO_SOCKET_LINK: &str = "vfio_user_socket";
