//! The connection to one device. Register accesses use the server's mailbox if it has one, and the socket otherwise.

mod transport;

use std::cell::{Cell, RefCell};
use std::io;
use std::path::Path;

use lanai_driver::vfio_user::{Connection, REQUEST_TIMEOUT};
use lanai_hal::register_mailbox::{RegisterData, RegisterMailbox};
use lanai_hal::{Backoff, Error, Runtime};
use lanai_protocol::pci::Region;
use lanai_protocol::vfio_user::{Capabilities, RegionAccess};
use lanai_protocol::{Deadline, Time};

use self::transport::{InheritedMemory, SharedTransport};
use crate::error::{Errno, Result, report, report_errno};

pub(crate) struct Link {
    connection: Connection<SharedTransport>,
    mailbox: Option<InheritedMemory>,
    backoff: RefCell<Backoff>,
    /// Set after the first error other than an error reply. The device then behaves like a removed one.
    has_failed: Cell<bool>,
}

impl Link {
    /// Connects to the server at `socket_path`. `name` identifies the device in messages.
    pub(crate) fn connect(socket_path: &Path, name: &str) -> Result<Link> {
        let connect = || {
            let transport = SharedTransport::connect(socket_path, name.into())?;
            let (connection, file) =
                Connection::negotiate(transport, Capabilities::LOCAL.with_register_mailbox())?;
            let mailbox = file.map(|file| InheritedMemory::map(file, RegisterMailbox::SIZE)).transpose();
            let mailbox = mailbox.map_err(Error::system("map the register mailbox"))?;
            Ok(Link { connection, mailbox, backoff: RefCell::default(), has_failed: Cell::new(false) })
        };
        connect()
            .map_err(|error: Error| report_errno(Errno::NODEV, format_args!("cannot open {name}: {error}")))
    }

    pub(crate) fn can_reset(&self) -> bool {
        self.connection.can_reset()
    }

    /// Runs `request` on the connection, and reports its error.
    pub(crate) fn send_request<T>(
        &self,
        request: impl FnOnce(&Connection<SharedTransport>) -> lanai_hal::Result<T>,
    ) -> Result<T> {
        if self.has_failed.get() {
            return Err(Errno::NODEV);
        }
        request(&self.connection).map_err(|error| {
            report(format_args!("{}: {error}", self.connection.transport().name()));
            let Error::Refused { reason, .. } = error else {
                self.has_failed.set(true);
                return Errno::NODEV;
            };
            reason.downcast_ref::<io::Error>().and_then(Errno::from_io_error).unwrap_or(Errno::IO)
        })
    }

    /// Reads `data` from `offset` in `region`, in accesses of at most 8 bytes. A failed access reads as all ones.
    pub(crate) fn read(&self, region: Region, offset: usize, data: &mut [u8]) {
        const MAX_LEN: usize = size_of::<RegisterData>();
        for (chunk, offset) in data.chunks_mut(MAX_LEN).zip((offset..).step_by(MAX_LEN)) {
            let result = self.send_request(|connection| {
                match self.access_through_mailbox(RegionAccess::new(region, offset, chunk.len()), None)? {
                    Some(value) => chunk.copy_from_slice(&value[..chunk.len()]),
                    None => connection.read(region, offset, chunk)?,
                }
                Ok(())
            });
            if result.is_err() {
                chunk.fill(0xff);
            }
        }
    }

    /// Writes `data` to `offset` in `region`, in accesses of at most 8 bytes. As on PCI, a failure has no result.
    pub(crate) fn write(&self, region: Region, offset: usize, data: &[u8]) {
        const MAX_LEN: usize = size_of::<RegisterData>();
        for (chunk, offset) in data.chunks(MAX_LEN).zip((offset..).step_by(MAX_LEN)) {
            let mut value = RegisterData::default();
            value[..chunk.len()].copy_from_slice(chunk);
            _ = self.send_request(|connection| {
                match self
                    .access_through_mailbox(RegionAccess::new(region, offset, chunk.len()), Some(value))?
                {
                    Some(_) => Ok(()),
                    None => connection.write(region, offset, chunk),
                }
            });
        }
    }

    /// Returns `None` if there is no open mailbox.
    fn access_through_mailbox(
        &self,
        access: RegionAccess,
        write_data: Option<RegisterData>,
    ) -> lanai_hal::Result<Option<RegisterData>> {
        let Some(memory) = &self.mailbox else { return Ok(None) };
        let mailbox = RegisterMailbox::new(memory.span());
        self.connection.transport().with_lock(|_| {
            let is_submitted = mailbox.try_submit(access, write_data);
            is_submitted.then(|| self.wait_for_completion(mailbox).map(|()| mailbox.data())).transpose()
        })?
    }

    fn wait_for_completion(&self, mailbox: RegisterMailbox) -> lanai_hal::Result<()> {
        let (runtime, mut backoff, mut deadline) = (Runtime::system(), self.backoff.borrow_mut(), None);
        let transport = self.connection.transport();
        backoff.reset();
        while mailbox.is_pending() {
            if backoff.pause_until(&runtime, Time::NEVER) {
                continue;
            }
            let now = runtime.now();
            let deadline = deadline.get_or_insert_with(|| Deadline::new(now, REQUEST_TIMEOUT));
            if deadline.has_expired(now) {
                return Err(Error::Timeout {
                    operation: "a register access".into(),
                    timeout: REQUEST_TIMEOUT,
                });
            }
            if transport.has_hung_up() {
                return Err(Error::Gone { device: transport.name().into() });
            }
            mailbox.wait_for_completion(deadline.next_check() - now);
        }
        Ok(())
    }
}
