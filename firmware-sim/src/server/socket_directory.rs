//! The directory of sockets that one firmware process owns.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use lanai_hal::socket_directory::is_socket_name;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, bind, listen, socket_with};

use super::error::ServerError;

const LISTEN_BACKLOG: i32 = 128;

/// An exclusive lock on the directory, which the kernel releases on any exit. Dropping this removes the sockets.
#[derive(Debug)]
pub(super) struct SocketDirectory {
    path: PathBuf,
    _lock: File,
}

impl SocketDirectory {
    /// Creates the directory if necessary, and removes the stale sockets of a firmware process that was killed.
    pub(super) fn claim(path: &Path) -> Result<SocketDirectory, ServerError> {
        let path_error = |source| ServerError::Path { path: path.into(), source };
        DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(path_error)?;
        let lock = File::open(path).map_err(path_error)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => ServerError::InUse(path.into()),
            TryLockError::Error(source) => path_error(source),
        })?;
        let directory = SocketDirectory { path: path.into(), _lock: lock };
        directory.remove_sockets().map_err(path_error)?;
        Ok(directory)
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    /// Opens a socket that only this user can connect to.
    pub(super) fn listen(&self, name: &str) -> Result<UnixListener, ServerError> {
        let path = self.path.join(name);
        let address = SocketAddrUnix::new(&path).map_err(|_| ServerError::PathTooLong(path.clone()))?;
        let open = || -> io::Result<UnixListener> {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
            bind(&socket, &address)?;
            // Connections fail until `listen`, so none is accepted under the umask's permissions.
            fs::set_permissions(&path, Permissions::from_mode(0o600))?;
            listen(&socket, LISTEN_BACKLOG)?;
            Ok(socket.into())
        };
        open().map_err(|source| ServerError::Path { path, source })
    }

    fn remove_sockets(&self) -> io::Result<()> {
        for entry in fs::read_dir(&self.path)? {
            let entry = entry?;
            if entry.file_name().to_str().is_some_and(is_socket_name) && entry.file_type()?.is_socket() {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    }
}

impl Drop for SocketDirectory {
    fn drop(&mut self) {
        if let Err(error) = self.remove_sockets() {
            log::debug!("{}: {error}", self.path.display());
        }
    }
}
