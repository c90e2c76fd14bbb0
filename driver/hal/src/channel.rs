//! The framing of vfio-user messages and their file descriptors on a Unix socket, for both client and server.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use lanai_protocol::Deadline;
use lanai_protocol::vfio_user::{Header, MAX_FDS, MessageError};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType, recvmsg, sendmsg, socket_with,
};
use zerocopy::IntoBytes;

use crate::{Runtime, lock_mutex};

/// Connects to the Unix socket at `path`.
///
/// # Errors
/// [`Error::System`](crate::Error::System) if no server listens there, or its backlog stays full for `timeout`.
pub fn connect(path: &Path, timeout: Duration) -> crate::Result<UnixStream> {
    let try_connect = || -> io::Result<UnixStream> {
        let socket = socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        let socket = UnixStream::from(socket);
        socket.set_write_timeout(Some(timeout))?;
        rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?;
        Ok(socket)
    };
    try_connect().map_err(|source| {
        let hint = match source.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => " (is `lanai sim` serving it?)",
            _ => "",
        };
        crate::Error::System { action: format!("connect to {}{hint}", path.display()), source }
    })
}

/// One received message.
#[derive(Debug, Default)]
pub struct Message {
    /// The header, whose length and type have been validated.
    pub header: Header,
    /// The bytes after the header.
    pub payload: Vec<u8>,
    /// The file descriptors that arrived with the message.
    pub fds: Vec<OwnedFd>,
    /// Whether file descriptors were discarded, because this process has too many open files.
    pub has_lost_fds: bool,
}

/// A fatal error of a [`Channel`]. Afterwards the stream may not be at a message boundary.
#[derive(Debug, thiserror::Error)]
pub enum ChannelError {
    /// The peer closed the socket or exited.
    #[error("the peer closed the connection")]
    Closed,
    /// A partly sent or received message timed out.
    #[error("a message made no progress for {0:?}")]
    Stalled(Duration),
    /// The header is invalid.
    #[error(transparent)]
    Malformed(#[from] MessageError),
    /// A message has more than [`MAX_FDS`] file descriptors.
    #[error("a message has more than {MAX_FDS} file descriptors")]
    TooManyFds,
    /// A system call on the socket failed.
    #[error(transparent)]
    Io(io::Error),
}

impl From<Errno> for ChannelError {
    fn from(errno: Errno) -> ChannelError {
        match errno {
            Errno::PIPE | Errno::CONNRESET => ChannelError::Closed,
            other => ChannelError::Io(other.into()),
        }
    }
}

/// One end of a vfio-user connection. Any thread may send, and one may receive.
#[derive(Debug)]
pub struct Channel {
    socket: UnixStream,
    timeout: Duration,
    send_lock: Mutex<()>,
}

impl Channel {
    /// Wraps the connected `socket`. Once a message has begun, it must complete within `timeout`.
    pub fn new(socket: UnixStream, timeout: Duration) -> Channel {
        Channel { socket, timeout, send_lock: Mutex::new(()) }
    }

    /// Sends `header`, with its size set, and the concatenation of `parts` as the payload, with the file descriptors
    /// `fds`.
    ///
    /// # Errors
    /// Any [`ChannelError`] but `Malformed`.
    pub fn send(
        &self,
        mut header: Header,
        parts: [&[u8]; 2],
        fds: &[BorrowedFd],
    ) -> Result<(), ChannelError> {
        header.size = (size_of::<Header>() + parts[0].len() + parts[1].len()) as u32;
        let mut slices = [header.as_bytes(), parts[0], parts[1]].map(IoSlice::new);
        let mut remaining = &mut slices[..];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
            return Err(ChannelError::TooManyFds);
        }
        let _guard = lock_mutex(&self.send_lock);
        let mut deadline = None;
        while !remaining.is_empty() {
            match sendmsg(&self.socket, remaining, &mut control, SendFlags::NOSIGNAL | SendFlags::DONTWAIT) {
                Ok(sent) => {
                    control.clear();
                    IoSlice::advance_slices(&mut remaining, sent);
                }
                Err(Errno::AGAIN | Errno::INTR) => self.wait_for_socket(PollFlags::OUT, &mut deadline)?,
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }

    /// Waits for the next message. The wait for its first byte has no timeout, and [`close`](Self::close) ends it.
    ///
    /// # Errors
    /// Any [`ChannelError`].
    pub fn receive(&self) -> Result<Message, ChannelError> {
        let (mut header, mut message) = (Header::default(), Message::default());
        let first_len = loop {
            if let Some(len) = self.read_some(header.as_mut_bytes(), &mut message, RecvFlags::empty())? {
                break len;
            }
        };
        self.finish_receive(header, first_len, message)
    }

    /// Waits for the next message, which must also begin within the channel's timeout.
    ///
    /// # Errors
    /// Any [`ChannelError`].
    pub fn receive_with_timeout(&self) -> Result<Message, ChannelError> {
        self.finish_receive(Header::default(), 0, Message::default())
    }

    /// Receives the rest of a `message`, of whose `header` the first `received_len` bytes have arrived.
    fn finish_receive(
        &self,
        mut header: Header,
        received_len: usize,
        mut message: Message,
    ) -> Result<Message, ChannelError> {
        let mut deadline = None;
        self.read_all(&mut header.as_mut_bytes()[received_len..], &mut message, &mut deadline)?;
        let mut payload = vec![0; header.payload_len()?];
        self.read_all(&mut payload, &mut message, &mut deadline)?;
        Ok(Message { header, payload, ..message })
    }

    /// Returns whether the peer has closed its socket, even if some of its messages are still unread.
    pub fn has_hung_up(&self) -> bool {
        let mut socket = [PollFd::new(&self.socket, PollFlags::empty())];
        poll(&mut socket, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }

    /// Shuts the socket down, which also ends a wait in another thread.
    pub fn close(&self) {
        // This fails only if the socket is already disconnected.
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    fn read_all(
        &self,
        mut remaining: &mut [u8],
        message: &mut Message,
        deadline: &mut Option<Deadline>,
    ) -> Result<(), ChannelError> {
        while !remaining.is_empty() {
            match self.read_some(remaining, message, RecvFlags::DONTWAIT)? {
                Some(len) => remaining = &mut remaining[len..],
                None => self.wait_for_socket(PollFlags::IN, deadline)?,
            }
        }
        Ok(())
    }

    /// Reads into `buffer` once. It never reads ahead, because file descriptors belong to the message with whose bytes
    /// they arrive.
    fn read_some(
        &self,
        buffer: &mut [u8],
        message: &mut Message,
        flags: RecvFlags,
    ) -> Result<Option<usize>, ChannelError> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = flags | RecvFlags::CMSG_CLOEXEC;
        let received = match recvmsg(&self.socket, &mut [IoSliceMut::new(buffer)], &mut control, flags) {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
            other => other?,
        };
        for ancillary in control.drain() {
            if let RecvAncillaryMessage::ScmRights(passed) = ancillary {
                message.fds.extend(passed);
            }
        }
        // The kernel truncates when the buffer is full, or when it cannot allocate a descriptor.
        let is_truncated = received.flags.contains(ReturnFlags::CTRUNC);
        if message.fds.len() + usize::from(is_truncated) > MAX_FDS {
            return Err(ChannelError::TooManyFds);
        }
        message.has_lost_fds |= is_truncated;
        match received.bytes {
            0 => Err(ChannelError::Closed),
            len => Ok(Some(len)),
        }
    }

    /// Waits for `events`. The deadline starts at a message's first wait, so a message that never blocks reads no
    /// clock.
    fn wait_for_socket(
        &self,
        events: PollFlags,
        deadline: &mut Option<Deadline>,
    ) -> Result<(), ChannelError> {
        let now = Runtime::system().now();
        let deadline = deadline.get_or_insert_with(|| Deadline::new(now, self.timeout));
        let has_expired = deadline.has_expired(now);
        let timeout = Timespec::try_from(deadline.next_check() - now).ok();
        match poll(&mut [PollFd::new(&self.socket, events)], timeout.as_ref()) {
            Ok(0) if has_expired => Err(ChannelError::Stalled(self.timeout)),
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }
}

impl AsRawFd for Channel {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
