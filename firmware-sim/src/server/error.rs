//! The error of server start-up.

use std::io;
use std::path::PathBuf;

/// The reason why a server cannot start.
#[derive(Debug, thiserror::Error)]
pub enum ServerError {
    /// Another firmware process holds the lock on this socket directory.
    #[error("another firmware process is serving {0}; stop it or choose another directory")]
    InUse(PathBuf),
    /// This socket path exceeds the limit for Unix sockets.
    #[error("{0} is too long for a socket (107 bytes at most); choose a shorter directory")]
    PathTooLong(PathBuf),
    /// The socket directory or a socket cannot be created.
    #[error("{path}: {source}")]
    Path {
        /// The path of the directory or socket.
        path: PathBuf,
        /// The operating system's error.
        source: io::Error,
    },
    /// The AIO context for signalling interrupts cannot be created.
    #[error(
        "cannot start serving: interrupts need a Linux AIO context (CONFIG_AIO, and capacity in fs.aio-max-nr): {0}"
    )]
    AioContext(io::Error),
    /// A thread or a file descriptor cannot be created.
    #[error("cannot start serving: {0}")]
    System(#[from] io::Error),
}
