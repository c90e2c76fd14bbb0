//! A firmware process that runs as a child of the current process, for tests and benchmarks.
//!
//! The child is the current executable, started with arguments or environment variables that make it call
//! [`serve_parent`]. Its standard input is one end of a socket pair:
//!
//! 1. The parent sends the path of the socket directory and the text of the cluster file, each terminated by NUL.
//! 2. The child replies with one line: `ready` once its sockets are bound, or an error message.
//! 3. The child exits at end of file, so it does not outlive a parent that is killed.

use std::error::Error;
use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Child, Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use lanai_hal::socket_directory::nic_socket_name;
use rustix::net::SendFlags;
use tempfile::TempDir;

use crate::cluster::{Cluster, ClusterError};
use crate::emulator::Firmware;
use crate::server::Server;

/// Timeout of each step of the start-up handshake, which allows for a loaded machine.
const START_TIMEOUT: Duration = Duration::from_secs(30);
const READY: &str = "ready";

/// The reason why a child firmware process did not start.
#[derive(Debug, thiserror::Error)]
pub enum SpawnError {
    /// The cluster file is invalid.
    #[error(transparent)]
    InvalidCluster(#[from] ClusterError),
    /// Creating the directory, the socket pair or the process failed, or the handshake timed out.
    #[error("cannot start the firmware process: {0}")]
    Io(#[from] io::Error),
    /// The child exited without a reply.
    #[error("the firmware process exited during start-up")]
    Exited,
    /// The child replied with an error.
    #[error("cannot start the firmware process: {message}")]
    Reported {
        /// Error message from the child.
        message: String,
    },
}

/// A child firmware process and its temporary socket directory. Dropping it kills the process.
pub struct ChildProcess {
    child: Child,
    /// The child exits when this socket is closed.
    _parent_socket: UnixStream,
    socket_directory: TempDir,
}

impl ChildProcess {
    /// Starts the current executable as a firmware process for `cluster_toml`, and waits until its sockets are bound.
    ///
    /// `configure` adds the arguments or environment variables that make the executable call [`serve_parent`].
    /// The child's log is off unless `LANAI_LOG` is set.
    ///
    /// # Errors
    ///
    /// Fails if `cluster_toml` is not a valid cluster file, or if the child does not report `ready` within 30 s.
    pub fn spawn(cluster_toml: &str, configure: fn(&mut Command)) -> Result<ChildProcess, SpawnError> {
        // Unlike parsing, this also loads the firmware images.
        Firmware::new(&cluster_toml.parse()?)?;
        let socket_directory = tempfile::Builder::new().prefix("lanai-").tempdir()?;
        let (mut parent_socket, child_socket) = UnixStream::pair()?;
        parent_socket.set_read_timeout(Some(START_TIMEOUT))?;
        parent_socket.set_write_timeout(Some(START_TIMEOUT))?;

        let mut command = Command::new("/proc/self/exe");
        command.arg0("lanai-firmware").stdin(OwnedFd::from(child_socket)).stdout(Stdio::null());
        command.env("LANAI_LOG", env::var_os("LANAI_LOG").unwrap_or_else(|| "off".into()));
        // In its own process group the child survives Ctrl-C, and can then remove the socket directory.
        command.process_group(0);
        configure(&mut command);
        let process = ChildProcess {
            _parent_socket: parent_socket.try_clone()?,
            child: command.spawn()?,
            socket_directory,
        };
        // Closes this process's copy of `child_socket`, so that the read below ends if the child exits.
        drop(command);

        let directory = process.socket_directory().as_os_str().as_bytes();
        parent_socket.write_all(&[directory, b"\0", cluster_toml.as_bytes(), b"\0"].concat())?;
        let mut response = String::new();
        BufReader::new(parent_socket).read_line(&mut response)?;
        match response.trim_end() {
            READY => Ok(process),
            "" => Err(SpawnError::Exited),
            message => Err(SpawnError::Reported { message: message.into() }),
        }
    }

    /// Returns the directory of the sockets, which other programs take as `LANAI_DIR`.
    pub fn socket_directory(&self) -> &Path {
        self.socket_directory.path()
    }

    /// Returns the path of the vfio-user socket of NIC `nic`.
    pub fn socket_path(&self, nic: usize) -> PathBuf {
        self.socket_directory().join(nic_socket_name(nic))
    }

    /// Returns the process ID.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends SIGKILL and waits for the process to exit. The socket files remain until `self` is dropped.
    pub fn kill(&mut self) {
        // Both calls fail only if the process has already been reaped.
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Runs the child's side of [`ChildProcess::spawn`], and exits the process when the parent closes its socket.
pub fn serve_parent() -> ! {
    let result = read_field().map_err(Into::into).and_then(|directory| {
        let socket_directory = Path::new(OsStr::from_bytes(&directory));
        let result = serve(socket_directory);
        _ = fs::remove_dir(socket_directory);
        result
    });
    if let Err(error) = &result {
        send_line(&error.to_string().replace('\n', " "));
    }
    process::exit(result.is_err().into());
}

fn serve(socket_directory: &Path) -> Result<(), Box<dyn Error>> {
    let cluster: Cluster = String::from_utf8(read_field()?)?.parse()?;
    let server = Server::bind(Firmware::new(&cluster)?, socket_directory)?;
    let handle = server.handle();
    thread::Builder::new().name("parent-monitor".into()).spawn(move || {
        _ = io::copy(&mut io::stdin(), &mut io::sink());
        handle.stop();
    })?;
    send_line(READY);
    server.run();
    Ok(())
}

/// Reads one NUL-terminated field from the parent.
fn read_field() -> io::Result<Vec<u8>> {
    let mut field = Vec::new();
    io::stdin().lock().read_until(0, &mut field)?;
    match field.pop() {
        Some(0) => Ok(field),
        _ => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}

/// Sends `line` to the parent. A failure means that the parent has exited, and is ignored.
fn send_line(line: &str) {
    _ = rustix::net::send(io::stdin(), format!("{line}\n").as_bytes(), SendFlags::NOSIGNAL);
}
