//! Signals a client's eventfd without any chance of blocking.
//!
//! `write` blocks while the counter is full, and the client controls both the counter and `O_NONBLOCK`, so no
//! check before the call is sufficient. The kernel's own increment saturates instead. Linux AIO gives access to
//! it: a request with `IOCB_FLAG_RESFD` signals an eventfd on completion, and an empty read of a memfd completes
//! inside `io_submit`.

#![allow(unsafe_code)]

use std::ffi::{c_long, c_ulong};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::OnceLock;

use rustix::fs::{MemfdFlags, memfd_create};

const IOCB_CMD_PREAD: u16 = 0;
const IOCB_FLAG_RESFD: u32 = 1;
/// The minimum capacity of the context, and the number of completions that one call discards.
const COMPLETION_CAPACITY: usize = 64;

/// `struct iocb` of `<linux/aio_abi.h>`.
#[derive(Default)]
#[repr(C)]
struct ControlBlock {
    user_data: u64,
    key_and_rw_flags: [u32; 2],
    opcode: u16,
    priority: i16,
    file: u32,
    buffer: u64,
    byte_count: u64,
    offset: i64,
    reserved: u64,
    flags: u32,
    result_eventfd: u32,
}

/// An AIO context. A process has one, since destroying it takes tens of milliseconds.
pub(super) struct EventfdSignaller {
    context: c_ulong,
    empty_file: OwnedFd,
}

impl EventfdSignaller {
    /// Returns the process's signaller, which the first call creates.
    pub(super) fn instance() -> io::Result<&'static EventfdSignaller> {
        static INSTANCE: OnceLock<EventfdSignaller> = OnceLock::new();
        if let Some(signaller) = INSTANCE.get() {
            return Ok(signaller);
        }
        let (empty_file, mut context) = (memfd_create("lanai-interrupts", MemfdFlags::CLOEXEC)?, 0);
        // SAFETY: the kernel writes one `aio_context_t` through the pointer.
        check_result(unsafe { libc::syscall(libc::SYS_io_setup, COMPLETION_CAPACITY, &raw mut context) })?;
        Ok(INSTANCE.get_or_init(|| EventfdSignaller { context, empty_file }))
    }

    /// Adds 1 to the counter of `eventfd`. Fails with `EINVAL` for any other kind of file.
    pub(super) fn signal(&self, eventfd: BorrowedFd) -> io::Result<()> {
        let mut request = ControlBlock {
            opcode: IOCB_CMD_PREAD,
            file: self.empty_file.as_raw_fd().cast_unsigned(),
            flags: IOCB_FLAG_RESFD,
            result_eventfd: eventfd.as_raw_fd().cast_unsigned(),
            ..ControlBlock::default()
        };
        let requests = [&raw mut request];
        loop {
            // SAFETY: `requests` holds one valid control block. The kernel copies it, and its read has no buffer.
            let result = unsafe { libc::syscall(libc::SYS_io_submit, self.context, 1usize, &requests) };
            match check_result(result) {
                // Other threads can fill the context again before the next attempt.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.discard_completions()?,
                result => return result.map(drop),
            }
        }
    }

    /// Frees entries of the context without waiting.
    fn discard_completions(&self) -> io::Result<()> {
        let mut events = [[0u64; 4]; COMPLETION_CAPACITY];
        let (min_count, timeout) = (0usize, std::ptr::null::<libc::timespec>());
        // SAFETY: `events` has space for that many `struct io_event`, each of four 64-bit fields.
        check_result(unsafe {
            libc::syscall(
                libc::SYS_io_getevents,
                self.context,
                min_count,
                events.len(),
                &raw mut events,
                timeout,
            )
        })
        .map(drop)
    }
}

fn check_result(result: c_long) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use rustix::event::{EventfdFlags, eventfd};

    use super::*;

    fn read_counter(event: &OwnedFd) -> u64 {
        let mut counter = [0; 8];
        rustix::io::read(event, &mut counter).unwrap();
        u64::from_ne_bytes(counter)
    }

    #[test]
    fn signal_returns_when_a_blocking_eventfd_is_full() {
        let event = eventfd(0, EventfdFlags::CLOEXEC).unwrap();
        rustix::io::write(&event, &(u64::MAX - 1).to_ne_bytes()).unwrap();
        (0..3).for_each(|_| EventfdSignaller::instance().unwrap().signal(event.as_fd()).unwrap());
        assert_eq!(read_counter(&event), u64::MAX);
    }

    #[test]
    fn signal_counts_every_call_beyond_the_context_capacity() {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).unwrap();
        (0..10_000).for_each(|_| EventfdSignaller::instance().unwrap().signal(event.as_fd()).unwrap());
        assert_eq!(read_counter(&event), 10_000);
    }

    #[test]
    fn signal_counts_every_call_when_threads_share_the_context() {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).unwrap();
        let signaller = EventfdSignaller::instance().unwrap();
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| (0..25_000).for_each(|_| signaller.signal(event.as_fd()).unwrap()));
            }
        });
        assert_eq!(read_counter(&event), 200_000);
    }
}
