//! The client's side of a vfio-user connection: requests with timeouts, and a thread that receives replies and DMA
//! messages.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, AtomicU16, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, SyncSender};
use std::sync::{Arc, Mutex};

use lanai_hal::channel::{Channel, ChannelError, Message};
use lanai_hal::{Interrupt, MappedRegion, ProcessGeneration, ProcessLocal, Runtime, lock_mutex};
use lanai_protocol::pci::Access;
use lanai_protocol::vfio_user::{Command, DmaAccess, Header, MAX_TRANSFER_LEN, parse};
use lanai_protocol::{BusAddr, Deadline};
use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::connection::{REQUEST_TIMEOUT, Transport};
use crate::{Error, Result};

pub(super) struct Session {
    name: String,
    /// The memory that the server's DMA messages may access, keyed by bus address.
    dma_mappings: Mutex<BTreeMap<BusAddr, (MappedRegion, Access)>>,
    /// The enabled interrupts, which are raised when the connection closes so that waiting threads wake.
    interrupts: Mutex<Vec<Interrupt>>,
    channel: ProcessLocal<Channel>,
    generation: ProcessGeneration,
    next_id: AtomicU16,
    pending_requests: Mutex<HashMap<u16, SyncSender<Message>>>,
    is_closed: AtomicBool,
}

impl Session {
    /// Starts the thread that reads from `channel`. It runs until [`Session::close`].
    pub(super) fn start(name: String, channel: Channel) -> Result<Arc<Session>> {
        let session = Arc::new(Session {
            name,
            dma_mappings: Mutex::default(),
            interrupts: Mutex::default(),
            channel: ProcessLocal::new(channel)?,
            generation: ProcessGeneration::current(),
            next_id: AtomicU16::default(),
            pending_requests: Mutex::default(),
            is_closed: AtomicBool::default(),
        });
        let receiver = session.clone();
        Runtime::system().spawn("vfio-user", move || receiver.run_receive_loop())?;
        Ok(session)
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    /// Allows the server's DMA messages to access `memory` at `address`.
    pub(super) fn add_mapping(&self, address: BusAddr, memory: MappedRegion, access: Access) {
        lock_mutex(&self.dma_mappings).insert(address, (memory, access));
    }

    /// Returns the length of the mapping that starts at `address`.
    pub(super) fn mapping_len(&self, address: BusAddr) -> Option<usize> {
        lock_mutex(&self.dma_mappings).get(&address).map(|(memory, _)| memory.len())
    }

    /// Removes the mapping at `address`. No DMA message accesses it after this returns.
    pub(super) fn remove_mapping(&self, address: BusAddr) {
        lock_mutex(&self.dma_mappings).remove(&address);
    }

    /// Sets the interrupts that [`Session::close`] raises.
    pub(super) fn set_interrupts(&self, interrupts: Vec<Interrupt>) {
        *lock_mutex(&self.interrupts) = interrupts;
    }

    fn wait_for_reply(&self, command: Command, replies: &mpsc::Receiver<Message>) -> Result<Message> {
        let mut deadline = Deadline::new(Runtime::system().now(), REQUEST_TIMEOUT);
        loop {
            match replies.recv_timeout(deadline.next_check() - Runtime::system().now()) {
                Ok(reply) => return Ok(reply),
                Err(RecvTimeoutError::Disconnected) => return Err(self.gone_error()),
                Err(RecvTimeoutError::Timeout) if deadline.has_expired(Runtime::system().now()) => {
                    return Err(Error::Timeout { operation: command.to_string(), timeout: REQUEST_TIMEOUT });
                }
                Err(RecvTimeoutError::Timeout) => {}
            }
        }
    }

    /// Sends a command that gets no reply.
    pub(super) fn post(&self, command: Command, parts: [&[u8]; 2]) -> Result<()> {
        self.generation.check_owner(&self.name)?;
        self.send(self.next_header(command).with_no_reply(), parts, &[])
    }

    #[inline]
    pub(super) fn check_open(&self) -> Result<()> {
        self.generation.check_owner(&self.name)?;
        if self.is_closed.load(Ordering::SeqCst) { Err(self.gone_error()) } else { Ok(()) }
    }

    /// Closes the connection, and wakes every thread that waits for a reply or an interrupt.
    pub(super) fn close(&self) {
        // A child shares the eventfds with its parent, and may have inherited a held lock.
        if self.generation.is_inherited() {
            return;
        }
        self.is_closed.store(true, Ordering::SeqCst);
        self.channel.close();
        lock_mutex(&self.pending_requests).clear();
        lock_mutex(&self.interrupts).iter().for_each(Interrupt::raise);
    }

    #[cold]
    fn gone_error(&self) -> Error {
        Error::Gone { device: self.name.clone() }
    }

    fn next_header(&self, command: Command) -> Header {
        Header::request(self.next_id.fetch_add(1, Ordering::Relaxed), command)
    }

    fn send(&self, header: Header, parts: [&[u8]; 2], fds: &[BorrowedFd]) -> Result<()> {
        self.channel.send(header, parts, fds).map_err(|error| match error {
            // The limit on descriptors in flight is the limit on open files. Nothing has been sent.
            ChannelError::Io(source) if Errno::from_io_error(&source) == Some(Errno::TOOMANYREFS) => {
                Error::System {
                    action: format!("send a file descriptor to {} (`ulimit -n`)", self.name),
                    source,
                }
            }
            error => self.close_after_error(error),
        })
    }

    fn close_after_error(&self, error: ChannelError) -> Error {
        if !matches!(error, ChannelError::Closed) {
            log::warn!("{}: {error}", self.name);
        }
        self.close();
        self.gone_error()
    }

    fn run_receive_loop(&self) {
        while let Ok(message) = self.channel.receive().map_err(|error| self.close_after_error(error)) {
            let header = message.header;
            if header.is_reply() {
                // A reply without a pending request has arrived after its timeout.
                if let Some(caller) = lock_mutex(&self.pending_requests).remove(&header.id) {
                    _ = caller.try_send(message);
                }
                continue;
            }
            let result = self.handle_dma_request(&message);
            // If the reply cannot be sent, the next receive ends the loop.
            _ = match result {
                _ if !header.expects_reply() => Ok(()),
                Ok((access, data)) => self.send(header.reply(), [access.as_bytes(), &data], &[]),
                Err(errno) => self.send(header.error_reply(errno.raw_os_error()), [&[], &[]], &[]),
            };
        }
    }

    /// Executes a `DMA_READ` or `DMA_WRITE`. The mappings stay locked during the copy, so DMA has stopped once a
    /// mapping is removed.
    fn handle_dma_request(&self, message: &Message) -> std::result::Result<(DmaAccess, Vec<u8>), Errno> {
        let required_access = match Command::from_repr(message.header.command) {
            Some(Command::DmaRead) => Access::READ,
            Some(Command::DmaWrite) => Access::WRITE,
            _ => return Err(Errno::OPNOTSUPP),
        };
        let (access, data) = parse::<DmaAccess>(&message.payload).map_err(|_| Errno::INVAL)?;
        let len = access.count as usize;
        if len > MAX_TRANSFER_LEN || (required_access == Access::WRITE && data.len() != len) {
            return Err(Errno::INVAL);
        }
        let mappings = lock_mutex(&self.dma_mappings);
        let (start, (region, granted_access)) =
            mappings.range(..=BusAddr(access.address)).next_back().ok_or(Errno::FAULT)?;
        let span = region.span().get((access.address - start.0) as usize, len).ok_or(Errno::FAULT)?;
        if !granted_access.contains(required_access) {
            return Err(Errno::ACCESS);
        }
        if required_access == Access::READ {
            return Ok((access, span.to_vec()));
        }
        // A driver polls words that the device writes, so each word must be written atomically and in ascending order.
        span.store_ascending(0, data);
        Ok((access, Vec::new()))
    }
}

impl Transport for Arc<Session> {
    fn exchange(&self, command: Command, parts: [&[u8]; 2], fds: &[BorrowedFd]) -> Result<Message> {
        self.generation.check_owner(&self.name)?;
        let header = self.next_header(command);
        let (sender, replies) = mpsc::sync_channel(1);
        lock_mutex(&self.pending_requests).insert(header.id, sender);
        let reply = self.send(header, parts, fds).and_then(|()| self.wait_for_reply(command, &replies));
        reply.inspect_err(|_| drop(lock_mutex(&self.pending_requests).remove(&header.id)))
    }
}
