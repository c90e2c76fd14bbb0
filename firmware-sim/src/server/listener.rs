//! The thread that accepts connections, and starts a thread for each.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use lanai_hal::socket_directory::{CONTROL_SOCKET, nic_socket_name};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::io::Errno;

use super::error::ServerError;
use super::event_loop::ServerHandle;
use super::socket_directory::SocketDirectory;
use super::{connection, control_connection};

const STOP_TOKEN: u64 = u64::MAX;
/// The pause after a failed accept. Without free file descriptors a listener stays readable, and the thread would spin.
const RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// The accept thread, which stops when this value is dropped.
pub(super) struct Acceptor {
    stop: OwnedFd,
    thread: Option<JoinHandle<()>>,
}

impl Acceptor {
    pub(super) fn start(
        directory: &SocketDirectory,
        nic_count: usize,
        handle: ServerHandle,
    ) -> Result<Acceptor, ServerError> {
        // The control socket is created last, so its existence implies that all the others are ready.
        let names = (0..nic_count).map(nic_socket_name).chain([CONTROL_SOCKET.into()]);
        let listeners = names.map(|name| directory.listen(&name)).collect::<Result<Vec<_>, _>>()?;
        Ok(Acceptor::spawn_thread(listeners, handle)?)
    }

    fn spawn_thread(listeners: Vec<UnixListener>, handle: ServerHandle) -> io::Result<Acceptor> {
        let (poller, stop) = (epoll::create(CreateFlags::CLOEXEC)?, eventfd(0, EventfdFlags::CLOEXEC)?);
        epoll::add(&poller, &stop, EventData::new_u64(STOP_TOKEN), EventFlags::IN)?;
        for (index, listener) in listeners.iter().enumerate() {
            epoll::add(&poller, listener, EventData::new_u64(index as u64), EventFlags::IN)?;
        }
        let mut spare_fd = Some(poller.try_clone()?);
        let run = move || {
            let mut events = Vec::with_capacity(16);
            loop {
                spare_fd = spare_fd.or_else(|| poller.try_clone().ok());
                let timeout = Timespec::try_from(RETRY_INTERVAL).ok().filter(|_| spare_fd.is_none());
                // A signal can end this wait without events.
                _ = epoll::wait(&poller, spare_capacity(&mut events), timeout.as_ref());
                for index in events.drain(..).map(|event| event.data.u64()) {
                    if index == STOP_TOKEN {
                        return;
                    }
                    if let Err(error) =
                        accept_connection(&listeners, index as usize, &mut spare_fd, handle.clone())
                    {
                        log::warn!("cannot accept a connection: {error}");
                        thread::sleep(RETRY_INTERVAL);
                    }
                }
            }
        };
        Ok(Acceptor { stop, thread: Some(thread::Builder::new().name("accept".into()).spawn(run)?) })
    }
}

/// Accepts a connection on listener `index`, and starts its thread. At the file descriptor limit, closes `spare_fd` to
/// accept one more client, which can then receive an error reply.
fn accept_connection(
    listeners: &[UnixListener],
    index: usize,
    spare_fd: &mut Option<OwnedFd>,
    handle: ServerHandle,
) -> io::Result<()> {
    let accepted = listeners[index].accept().or_else(|error| match Errno::from_io_error(&error) {
        Some(Errno::MFILE) => {
            *spare_fd = None;
            listeners[index].accept()
        }
        _ => Err(error),
    });
    let socket = match accepted {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
        other => other?.0,
    };
    let thread = thread::Builder::new();
    if index + 1 == listeners.len() {
        thread.name("control".into()).spawn(move || control_connection::serve(socket, &handle)).map(drop)
    } else {
        thread.name(format!("nic{index}")).spawn(move || connection::serve(socket, index, handle)).map(drop)
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        if rustix::io::write(&self.stop, &1u64.to_ne_bytes()).is_ok() {
            _ = self.thread.take().map(JoinHandle::join);
        }
    }
}
