//! The thread of one vfio-user client, which reads its messages, sends the replies and exchanges DMA messages.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use lanai_hal::channel::{Channel, ChannelError, Message};
use lanai_protocol::vfio_user::{Command, MAX_TRANSFER_LEN};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::command_error::CommandError;
use super::commands::{CommandHandler, Reply};
use super::connection_state::{CLIENT_TIMEOUT, ConnectionState};
use super::dma_messages::DmaMessages;
use super::event_loop::ServerHandle;
use super::function_proxy::FunctionProxy;
use crate::error::Error;
use crate::violation::Rule;

/// The maximum size of the messages that are read ahead while a reply waits behind DMA messages.
const MAX_BACKLOG_BYTES: usize = 16 * MAX_TRANSFER_LEN;

type Result<T> = std::result::Result<T, ChannelError>;

struct Connection {
    state: Arc<ConnectionState>,
    handler: CommandHandler,
    /// The messages that were read ahead.
    backlog: VecDeque<Message>,
    backlog_bytes: usize,
}

/// Serves a client of `nic` on `socket` until the connection ends.
pub(super) fn serve(socket: UnixStream, nic: usize, handle: ServerHandle) {
    let state = Arc::new(ConnectionState::new(Channel::new(socket, CLIENT_TIMEOUT)));
    let handler = CommandHandler::new(FunctionProxy::new(handle, state.id), state.id);
    let mut connection = Connection { state, handler, backlog: VecDeque::new(), backlog_bytes: 0 };
    let Err(error) = connection.handle_requests(nic);
    let rule = match error {
        ChannelError::Closed | ChannelError::Io(_) => None,
        ChannelError::Stalled(_) => Some(Rule::StalledClient),
        ChannelError::Malformed(_) | ChannelError::TooManyFds => Some(Rule::MalformedMessage),
    };
    // The handler's SIGBUS guards must outlive the function.
    connection.handler.function().release(rule.map(|rule| (rule, error.to_string())));
}

fn memory_size(message: &Message) -> usize {
    size_of::<Message>() + message.payload.len()
}

impl Connection {
    fn handle_requests(&mut self, nic: usize) -> Result<Infallible> {
        // A client that only tests whether the socket accepts connections gets no function.
        if poll_events([(&self.state.channel, PollFlags::IN)], Some(CLIENT_TIMEOUT))?[0].is_empty() {
            return Err(ChannelError::Closed);
        }
        // Any other receive error is returned after the function is connected, so that it is reported as a violation.
        let first_message = match self.state.channel.receive() {
            Err(ChannelError::Closed) => return Err(ChannelError::Closed),
            result => result,
        };
        if let Err(error) = self.handler.function().connect(nic, self.state.clone())? {
            log::warn!("nic{nic}: rejected a connection: {error}");
            let errno = match &error {
                Error::NoFreeFunction { .. } | Error::CreateModel(lanai_hal::Error::Refused { .. }) => {
                    Errno::BUSY
                }
                Error::CreateModel(lanai_hal::Error::System { source, .. }) => {
                    Errno::from_io_error(source).unwrap_or(Errno::IO)
                }
                _ => Errno::IO,
            };
            let reply_header = first_message?.header.error_reply(errno.raw_os_error());
            self.state.channel.send(reply_header, [&[], &[]], &[])?;
            return Err(ChannelError::Closed);
        }
        self.handle_message(first_message?)?;
        loop {
            let message = self.receive_message()?;
            self.handle_message(message)?;
        }
    }

    fn receive_message(&mut self) -> Result<Message> {
        if self.handler.dma_messages().is_none() {
            return self.state.channel.receive();
        }
        loop {
            if let Some(message) = self.backlog.pop_front() {
                self.backlog_bytes -= memory_size(&message);
                return Ok(message);
            }
            self.collect_transfers()?;
            self.exchange_messages()?;
        }
    }

    fn collect_transfers(&mut self) -> Result<()> {
        if self.handler.dma_messages().is_some_and(DmaMessages::collect_submitted) {
            self.handler.function().complete_dma()?;
        }
        Ok(())
    }

    /// Waits until it can send a DMA message, read a message into the backlog, or collect more transfers.
    ///
    /// Reads continue while the socket is full, because the client may not read before it has sent its own message.
    fn exchange_messages(&mut self) -> Result<()> {
        let (Some(dma), channel) = (self.handler.dma_messages(), &self.state.channel) else { return Ok(()) };
        let (mut socket_events, mut queue_events) = (PollFlags::empty(), PollFlags::empty());
        socket_events.set(PollFlags::IN, self.backlog_bytes < MAX_BACKLOG_BYTES);
        socket_events.set(PollFlags::OUT, dma.has_unsent());
        queue_events.set(PollFlags::IN, !dma.has_unsent());
        let timeout = match dma.check_deadline() {
            Ok(timeout) => timeout,
            Err(transfer) => {
                let detail = format!("the client did not answer a {transfer} within {CLIENT_TIMEOUT:?}");
                self.handler.function().fail(Rule::StalledClient, detail)?;
                return Err(ChannelError::Closed);
            }
        };
        let [ready, _] = poll_events([(channel, socket_events), (&**dma.queue(), queue_events)], timeout)?;
        if ready.contains(PollFlags::OUT) {
            dma.send_next(channel)?;
        }
        if !ready.difference(PollFlags::OUT).is_empty() {
            let message = channel.receive()?;
            self.backlog_bytes += memory_size(&message);
            self.backlog.push_back(message);
        }
        Ok(())
    }

    /// Sends the DMA messages of all commands so far, so that a reply cannot overtake them. It does not wait for
    /// their replies, because QEMU sends none while it waits for a reply itself.
    fn flush_transfers(&mut self) -> Result<()> {
        self.collect_transfers()?;
        while self.handler.dma_messages().is_some_and(|dma| dma.has_unsent()) {
            self.exchange_messages()?;
        }
        Ok(())
    }

    /// Handles a command or a reply to a DMA message. The two are processed in order of arrival, so that an unmap
    /// takes effect before the DMA errors that it causes.
    fn handle_message(&mut self, message: Message) -> Result<()> {
        let header = message.header;
        if header.is_reply() && self.handler.dma_messages().is_some_and(|dma| dma.handle_reply(&message)) {
            return self.handler.function().complete_dma();
        }
        let (reply_header, reply) = match self.handler.execute(message) {
            Ok(reply) => (header.reply(), reply),
            Err(error) => {
                let errno = self.report_error(header.command, error)?;
                (header.error_reply(errno.raw_os_error()), Reply::default())
            }
        };
        if !header.expects_reply() || header.is_reply() {
            return Ok(());
        }
        self.flush_transfers()?;
        let file = reply.memory.as_ref().and_then(|memory| Some(memory.file()?.0));
        self.state.channel.send(reply_header, [&reply.payload, &[]], file.as_slice())
    }

    /// Reports the `error` of the command with the number `command`, and returns the errno for its reply.
    fn report_error(&mut self, command: u16, error: CommandError) -> Result<Errno> {
        let name =
            Command::from_repr(command).map_or(format!("command {command}"), |known| known.to_string());
        let proxy = self.handler.function();
        match error {
            CommandError::Rejected(errno, reason) => {
                let id = proxy.access(|function, _| function.context.id())?;
                log::warn!("{id}: rejected {name}: {reason}");
                Ok(errno)
            }
            CommandError::Malformed(reason) => {
                proxy.fail(Rule::MalformedMessage, format!("{name}: {reason}")).map(|()| Errno::INVAL)
            }
            CommandError::Closed(error) => Err(error),
        }
    }
}

/// Waits until one of `sources` has one of its events or is closed, and returns the events of each.
fn poll_events<const N: usize>(
    sources: [(&dyn AsFd, PollFlags); N],
    timeout: Option<Duration>,
) -> Result<[PollFlags; N]> {
    let mut poll_fds = sources.map(|(source, events)| PollFd::from_borrowed_fd(source.as_fd(), events));
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    rustix::io::retry_on_intr(|| poll(&mut poll_fds, timeout.as_ref()))?;
    Ok(poll_fds.map(|poll_fd| poll_fd.revents()))
}
