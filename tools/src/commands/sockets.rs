//! Examines the socket directory without occupying a PCI function, for `lanai list` and `lanai doctor`.

use std::io;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};

use lanai_hal::socket_directory::is_socket_name;

/// Returns the paths in `directory` that have the name of a NIC socket or of the control socket.
pub(crate) fn list_sockets(directory: &Path) -> Vec<PathBuf> {
    let entries = directory.read_dir().into_iter().flatten().flatten();
    let sockets = entries.filter(|entry| entry.file_name().to_str().is_some_and(is_socket_name));
    sockets.map(|entry| entry.path()).collect()
}

/// Returns true if `socket` has no listener.
///
/// The probe is a datagram socket, which a stream listener rejects with `EPROTOTYPE` instead of `ECONNREFUSED`. The
/// server never sees a connection, so it allocates no PCI function.
pub(crate) fn is_stale(socket: &Path) -> bool {
    let attempt = UnixDatagram::unbound().and_then(|probe| probe.connect(socket));
    attempt.is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}
