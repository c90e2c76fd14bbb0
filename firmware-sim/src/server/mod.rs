//! The firmware process: a [`Firmware`] served over vfio-user, with one socket for each NIC.
//!
//! The *data thread*, which calls [`Server::run`], owns the emulator and performs all DMA. Each connection has a
//! thread that does its socket I/O and submits jobs to the data thread through a queue, so a slow client delays only
//! itself. DMA messages pass in the other direction through a second queue, and the data thread never waits for them.
//!
//! ```no_run
//! use lanai_firmware::{Firmware, cluster::Cluster, server::Server};
//!
//! let firmware = Firmware::new(&Cluster::new(4))?;
//! Server::bind(firmware, "/run/user/1000/lanai".as_ref())?.run();
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod command_error;
mod commands;
mod connection;
mod connection_state;
mod control_connection;
mod dma_messages;
mod error;
mod event_loop;
mod eventfd;
mod files;
mod function_proxy;
mod inbox;
mod irq;
mod listener;
mod mailboxes;
mod response_wait;
mod sigbus;
mod socket_directory;
mod tap;

use std::io;
use std::path::Path;

use lanai_hal::PollPolicy;
use rustix::process::{Resource, getrlimit, setrlimit};

pub use self::error::ServerError;
pub use self::event_loop::ServerHandle;
use self::eventfd::EventfdSignaller;
use self::listener::Acceptor;
use self::socket_directory::SocketDirectory;
pub use self::tap::{Tap, TapError};
use crate::emulator::Firmware;
use crate::stats::Status;

/// An emulator with its listening sockets. Clients can connect immediately, and are served once it runs.
pub struct Server {
    firmware: Firmware,
    handle: ServerHandle,
    poll_policy: PollPolicy,
    acceptor: Acceptor,
    directory: SocketDirectory,
}

impl Server {
    /// Creates `nic0.sock`, `nic1.sock`, … and `control.sock` in `directory`, accessible only to this user.
    ///
    /// # Errors
    ///
    /// Fails if another server uses `directory`, or if a socket, a thread or the AIO context cannot be created.
    pub fn bind(firmware: Firmware, directory: &Path) -> Result<Server, ServerError> {
        // Each NIC and each client needs file descriptors, and the default soft limit is 1,024.
        let mut limit = getrlimit(Resource::Nofile);
        limit.current = limit.maximum;
        setrlimit(Resource::Nofile, limit).map_err(io::Error::from)?;

        EventfdSignaller::instance().map_err(ServerError::AioContext)?;
        let (directory, handle) = (SocketDirectory::claim(directory)?, ServerHandle::default());
        let acceptor = Acceptor::start(&directory, firmware.nic_count(), handle.clone())?;
        Ok(Server { firmware, handle, poll_policy: PollPolicy::default(), acceptor, directory })
    }

    /// Returns the socket directory.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// Returns a handle through which other threads can access the emulator and stop the server.
    pub fn handle(&self) -> ServerHandle {
        self.handle.clone()
    }

    /// Sets how the data thread waits when it has no work. The default is [`PollPolicy::Adaptive`].
    pub fn set_poll_policy(&mut self, policy: PollPolicy) {
        self.poll_policy = policy;
    }

    /// Connects the switch to the host through `tap`. The host receives multicast frames, and frames for addresses
    /// that no emulated function has.
    ///
    /// # Errors
    ///
    /// Fails if the thread that reads `tap` cannot be started.
    pub fn attach(&mut self, tap: Tap) -> io::Result<()> {
        self.firmware.set_uplink(tap.into_uplink(self.handle())?);
        Ok(())
    }

    /// Runs the emulator on this thread until [`ServerHandle::stop`], then closes all connections and removes the
    /// sockets. Returns the final counters and violations.
    pub fn run(self) -> Status {
        let Server { firmware, handle, poll_policy, acceptor, directory } = self;
        let status = event_loop::run(firmware, &handle, poll_policy);
        drop((acceptor, directory));
        status
    }
}
