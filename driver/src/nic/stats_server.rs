//! Publishes the counters of a real NIC to `lanai top`.
//!
//! Each queue listens on an abstract Unix socket, which leaves no file behind. At each watchdog check it replies to the
//! clients that have connected, so it needs no thread and one system call per second.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use lanai_hal::{PciAddress, ProcessLocal};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const MAX_CLIENTS_PER_CHECK: usize = 8;
/// The timeout for a reply, which is sent at the server's next watchdog check.
const QUERY_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REPLY_LEN: u64 = 64 << 10;

#[derive(Debug, thiserror::Error)]
enum QueryError {
    #[error("no program in this network namespace drives {0} with lanai")]
    NoDriver(PciAddress),
    #[error("the program that drives {0} accepts queries from only its own user and root")]
    PermissionDenied(PciAddress),
    #[error("the program that drives {0} closed the connection without a reply")]
    EmptyReply(PciAddress),
    #[error("the program that drives {0} sent an invalid reply: {1}")]
    InvalidReply(PciAddress, serde_json::Error),
}

/// The counters of one queue of a real NIC, as reported by the process that drives it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublishedStats {
    /// The time of the report, on that process's monotonic clock.
    pub timestamp: Duration,
    /// Whether the link is up.
    pub link_up: bool,
    /// The number of sends that have not completed.
    pub in_flight: usize,
    /// The number of frames sent.
    pub sent_frames: u64,
    /// The total length of the sent frames.
    pub sent_bytes: u64,
    /// The number of frames received.
    pub received_frames: u64,
    /// The total length of the received frames.
    pub received_bytes: u64,
    /// Frames that the NIC dropped on all queues, by reason.
    pub drops: BTreeMap<String, u64>,
}

fn socket_name(address: PciAddress, queue_index: usize) -> String {
    format!("lanai/{address}/{queue_index}")
}

/// The listening socket of one queue.
pub(super) struct StatsServer(ProcessLocal<UnixListener>);

impl StatsServer {
    /// Starts to listen, if `device_name` is a PCI address. An emulated NIC's counters come from its firmware process.
    pub(super) fn start(device_name: &str, queue_index: usize) -> Option<StatsServer> {
        let name = socket_name(device_name.parse().ok()?, queue_index);
        let bind = || {
            let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
            listener.set_nonblocking(true)?;
            ProcessLocal::new(listener).map(StatsServer).map_err(io::Error::other)
        };
        bind().inspect_err(|error| log::warn!("{device_name}: cannot publish the counters: {error}")).ok()
    }

    /// Accepts the waiting clients, and returns those of this user or root. An abstract socket has no file permissions.
    pub(super) fn accept_clients(&self) -> Vec<UnixStream> {
        let is_authorized = |client: &UnixStream| {
            sockopt::socket_peercred(client)
                .is_ok_and(|peer| peer.uid.is_root() || peer.uid == rustix::process::geteuid())
        };
        self.0
            .incoming()
            .map_while(io::Result::ok)
            .take(MAX_CLIENTS_PER_CHECK)
            .filter(is_authorized)
            .collect()
    }
}

impl PublishedStats {
    /// Requests the counters of each queue from the process that drives the NIC at `address`. The reply takes up to a
    /// second.
    ///
    /// # Errors
    /// [`Error::Invalid`] if no process drives the NIC, it belongs to another user, or its reply is empty or invalid;
    /// [`Error::Timeout`] if the process does not poll the NIC; and [`Error::System`] if the reply cannot be read.
    pub fn query(address: PciAddress) -> Result<Vec<PublishedStats>> {
        let connect = |queue_index| -> io::Result<UnixStream> {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
            let name = SocketAddrUnix::new_abstract_name(socket_name(address, queue_index).as_bytes())?;
            rustix::net::connect(&socket, &name)?;
            let stream = UnixStream::from(socket);
            stream.set_nonblocking(false)?;
            stream.set_read_timeout(Some(QUERY_TIMEOUT))?;
            Ok(stream)
        };
        let streams: Vec<_> = (0..).map_while(|queue_index| connect(queue_index).ok()).collect();
        if streams.is_empty() {
            return Err(Error::invalid_input(QueryError::NoDriver(address)));
        }
        let user = rustix::process::geteuid();
        let read_queue_stats = |stream: UnixStream| {
            let is_authorized =
                user.is_root() || sockopt::socket_peercred(&stream).is_ok_and(|server| server.uid == user);
            read_reply(address, stream, is_authorized)
        };
        streams.into_iter().map(read_queue_stats).collect()
    }

    /// Writes the reply, which fits an empty socket buffer. A client that has disconnected is ignored.
    pub(super) fn send_to(&self, mut client: UnixStream) {
        _ = serde_json::to_vec(self).map(|reply| client.write_all(&reply));
    }
}

/// Reads and parses one queue's reply. The server sends nothing to a client that it does not authorize.
fn read_reply(address: PciAddress, stream: impl Read, is_authorized: bool) -> Result<PublishedStats> {
    let mut reply = Vec::new();
    stream.take(MAX_REPLY_LEN).read_to_end(&mut reply).map_err(|error| match error.kind() {
        io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => Error::Timeout {
            operation: format!("the counters of {address}, which its program reports only while it polls"),
            timeout: QUERY_TIMEOUT,
        },
        _ => Error::System { action: format!("read the counters of {address}"), source: error },
    })?;
    if reply.is_empty() {
        let error = if is_authorized {
            QueryError::EmptyReply(address)
        } else {
            QueryError::PermissionDenied(address)
        };
        return Err(Error::invalid_input(error));
    }
    serde_json::from_slice(&reply)
        .map_err(|error| Error::invalid_input(QueryError::InvalidReply(address, error)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_read_error(stream: impl Read, is_authorized: bool, expected: &str) {
        let error = read_reply("0000:01:00.0".parse().unwrap(), stream, is_authorized).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }

    #[test]
    fn read_reply_error_names_its_cause() {
        assert_read_error(io::empty(), false, "only its own user and root");
        assert_read_error(io::empty(), true, "without a reply");
        assert_read_error("{".as_bytes(), true, "an invalid reply");

        let (client, _server) = UnixStream::pair().unwrap();
        client.set_nonblocking(true).unwrap();
        assert_read_error(client, true, "timed out");

        // Reading a directory fails with EISDIR.
        assert_read_error(std::fs::File::open(".").unwrap(), true, "cannot read the counters");
    }
}
