//! A vfio-user transport without a thread, which a process shares with its forked children.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::ptr::{self, NonNull};
use std::time::{SystemTime, UNIX_EPOCH};

use lanai_driver::vfio_user::{REQUEST_TIMEOUT, Transport};
use lanai_hal::channel::{Channel, ChannelError, Message, connect};
use lanai_hal::{Error, Result, Runtime, Span};
use lanai_protocol::Deadline;
use lanai_protocol::vfio_user::{Command, Header};
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use crate::memory::file::{create_memfd, duplicate_privately};

/// A shared mapping that, unlike a `MappedRegion`, stays shared in a forked child.
pub(super) struct InheritedMemory {
    start: NonNull<u8>,
    len: usize,
}

impl InheritedMemory {
    pub(super) fn map(file: OwnedFd, len: usize) -> rustix::io::Result<InheritedMemory> {
        if rustix::fs::fstat(&file)?.st_size < len as i64 {
            return Err(Errno::INVAL);
        }
        // SAFETY: the kernel selects the address, so no memory in use is replaced.
        let start = unsafe {
            mmap(ptr::null_mut(), len, ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED, file, 0)
        }?;
        Ok(InheritedMemory { start: NonNull::new(start.cast()).ok_or(Errno::FAULT)?, len })
    }

    pub(super) fn span(&self) -> Span<'_> {
        // SAFETY: the range stays mapped until `self` is dropped.
        unsafe { Span::from_raw(self.start, self.len) }
    }
}

impl Drop for InheritedMemory {
    fn drop(&mut self) {
        // SAFETY: this is the range that `mmap` returned, and every `Span` borrows from `self`.
        _ = unsafe { munmap(self.start.as_ptr().cast(), self.len) };
    }
}

#[repr(C)]
struct SharedState {
    /// A robust mutex, so that a process that is killed during a request does not block the others.
    mutex: libc::pthread_mutex_t,
    next_message_id: u16,
}

pub(crate) struct SharedTransport {
    name: String,
    channel: Channel,
    /// Holds a [`SharedState`].
    memory: InheritedMemory,
}

impl SharedTransport {
    /// Connects to the socket at `path`. `name` identifies the device in error messages.
    pub(super) fn connect(path: &Path, name: String) -> Result<SharedTransport> {
        let socket = duplicate_privately(connect(path, REQUEST_TIMEOUT)?.as_fd());
        let socket = UnixStream::from(socket.map_err(Error::system("duplicate a socket"))?);
        let len = size_of::<SharedState>();
        let memory = create_memfd("lanai-lock", len).and_then(|file| InheritedMemory::map(file, len));
        let memory = memory.map_err(Error::system("create shared memory"))?;
        let transport = SharedTransport { name, channel: Channel::new(socket, REQUEST_TIMEOUT), memory };
        let mut attributes = MaybeUninit::uninit();
        // SAFETY: the attributes are initialized first, and no other process has the mutex yet.
        unsafe {
            libc::pthread_mutexattr_init(attributes.as_mut_ptr());
            libc::pthread_mutexattr_setpshared(attributes.as_mut_ptr(), libc::PTHREAD_PROCESS_SHARED);
            libc::pthread_mutexattr_setrobust(attributes.as_mut_ptr(), libc::PTHREAD_MUTEX_ROBUST);
            libc::pthread_mutex_init(&raw mut (*transport.shared_state()).mutex, attributes.as_ptr());
        }
        Ok(transport)
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    fn shared_state(&self) -> *mut SharedState {
        self.memory.start.as_ptr().cast()
    }

    /// Runs `operation` with the next message ID, while no other process uses the connection. Fails if the mutex is
    /// not available within [`REQUEST_TIMEOUT`].
    pub(super) fn with_lock<T>(&self, operation: impl FnOnce(u16) -> T) -> Result<T> {
        let state = self.shared_state();
        // SAFETY: `connect` has initialized the mutex, which guards `next_message_id`.
        unsafe {
            let mut status = libc::pthread_mutex_trylock(&raw mut (*state).mutex);
            if status == libc::EBUSY {
                status = self.wait_for_mutex()?;
            }
            if status == libc::EOWNERDEAD {
                libc::pthread_mutex_consistent(&raw mut (*state).mutex);
            } else if status != 0 {
                return Err(Error::system("lock the connection")(Errno::from_raw_os_error(status)));
            }
            (*state).next_message_id = (*state).next_message_id.wrapping_add(1);
            let result = operation((*state).next_message_id);
            libc::pthread_mutex_unlock(&raw mut (*state).mutex);
            Ok(result)
        }
    }

    /// Returns the first status of `pthread_mutex_timedlock` other than `ETIMEDOUT`. It waits in short intervals, so
    /// that the time for which this process is itself stopped does not count towards the timeout.
    #[cold]
    fn wait_for_mutex(&self) -> Result<c_int> {
        let (runtime, state) = (Runtime::system(), self.shared_state());
        let mut deadline = Deadline::new(runtime.now(), REQUEST_TIMEOUT);
        while !deadline.has_expired(runtime.now()) {
            let wall_time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
            let end = wall_time + (deadline.next_check() - runtime.now());
            let end =
                libc::timespec { tv_sec: end.as_secs().cast_signed(), tv_nsec: end.subsec_nanos().into() };
            // SAFETY: `connect` has initialized the mutex.
            let status = unsafe { libc::pthread_mutex_timedlock(&raw mut (*state).mutex, &end) };
            if status != libc::ETIMEDOUT {
                return Ok(status);
            }
        }
        Err(Error::Timeout {
            operation: "another process to unlock the connection".into(),
            timeout: REQUEST_TIMEOUT,
        })
    }

    pub(super) fn has_hung_up(&self) -> bool {
        self.channel.has_hung_up()
    }

    fn wait_for_reply(&self, id: u16) -> std::result::Result<Message, ChannelError> {
        let runtime = Runtime::system();
        // Each receive has its own timeout. The deadline limits a stream of unrelated messages.
        let mut deadline = Deadline::new(runtime.now(), REQUEST_TIMEOUT).with_check_interval(REQUEST_TIMEOUT);
        while !deadline.has_expired(runtime.now()) {
            let message = self.channel.receive_with_timeout()?;
            match message.header {
                header if header.is_reply() && header.id == id => return Ok(message),
                // This is the reply to a process that was killed, or a command that needs none.
                header if header.is_reply() || !header.expects_reply() => {}
                // All DMA memory has a file, so the server has no reason to send a DMA message.
                header => self.channel.send(header.error_reply(libc::EFAULT), [&[], &[]], &[])?,
            }
        }
        Err(ChannelError::Stalled(REQUEST_TIMEOUT))
    }
}

impl Transport for SharedTransport {
    fn exchange(&self, command: Command, parts: [&[u8]; 2], fds: &[BorrowedFd]) -> Result<Message> {
        // A lock timeout leaves the socket open, because the other processes still use it.
        let result = self.with_lock(|id| {
            self.channel.send(Header::request(id, command), parts, fds)?;
            self.wait_for_reply(id)
        })?;
        result.inspect_err(|_| self.channel.close()).map_err(|error| match error {
            ChannelError::Closed => Error::Gone { device: self.name.clone() },
            ChannelError::Stalled(timeout) => Error::Timeout { operation: command.to_string(), timeout },
            error => Error::malformed(error),
        })
    }
}
