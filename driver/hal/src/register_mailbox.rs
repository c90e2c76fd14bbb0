//! lanai's extension of vfio-user that carries one register access at a time through shared memory.
//!
//! The server polls the mailbox while its data thread is awake, and closes it before that thread sleeps. A client that
//! finds it closed uses the socket, which makes the server open it again. Each transition from `OPEN` is a
//! compare-and-swap, so a request cannot be left in a closed mailbox.
//!
//! Writes are not posted: a later store to a mapped page of the BAR would overtake them.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use lanai_protocol::vfio_user::RegionAccess;
use rustix::thread::futex;

use crate::Span;

// Byte offsets of the fields, which share one cache line.
const STATE: usize = 0;
const REGION: usize = 4;
const COUNT: usize = 8;
const IS_WRITE: usize = 12;
const OFFSET: usize = 16;
const DATA: usize = 24;

// Values of the state field.
const CLOSED: u32 = 0;
const OPEN: u32 = 1;
const REQUESTED: u32 = 2;
/// A request is pending, and the client waits on the state field as a futex.
const REQUESTED_WITH_WAITER: u32 = 3;

/// The data of one access, of which the first `count` bytes are used.
pub type RegisterData = [u8; 8];

/// A view of the mailbox. The client's threads and processes must use it one at a time.
#[derive(Clone, Copy)]
pub struct RegisterMailbox<'a>(Span<'a>);

impl<'a> RegisterMailbox<'a> {
    /// The size of the mailbox's file in bytes.
    pub const SIZE: usize = 4096;

    /// Wraps `memory`, which must be a mapping of the mailbox's file.
    #[inline]
    pub fn new(memory: Span<'a>) -> RegisterMailbox<'a> {
        RegisterMailbox(memory)
    }

    #[inline]
    fn word(self, offset: usize) -> &'a AtomicU32 {
        self.0.atomic(offset)
    }

    #[inline]
    fn double_word(self, offset: usize) -> &'a AtomicU64 {
        self.0.atomic(offset)
    }

    #[inline]
    fn try_transition(self, from: u32, to: u32) -> bool {
        self.word(STATE).compare_exchange(from, to, AcqRel, Acquire).is_ok()
    }

    /// Returns whether a request awaits the server.
    #[inline]
    pub fn is_pending(self) -> bool {
        matches!(self.word(STATE).load(Acquire), REQUESTED | REQUESTED_WITH_WAITER)
    }

    /// Client: submits `access`, which is a write if it has `data`. Returns `false` if the mailbox is not open.
    pub fn try_submit(self, access: RegionAccess, data: Option<RegisterData>) -> bool {
        if self.word(STATE).load(Acquire) != OPEN {
            return false;
        }
        self.word(REGION).store(access.region, Relaxed);
        self.word(COUNT).store(access.count, Relaxed);
        self.word(IS_WRITE).store(data.is_some().into(), Relaxed);
        self.double_word(OFFSET).store(access.offset, Relaxed);
        self.double_word(DATA).store(u64::from_ne_bytes(data.unwrap_or_default()), Relaxed);
        self.try_transition(OPEN, REQUESTED)
    }

    /// Client: sleeps until the pending request completes, for at most `timeout`.
    pub fn wait_for_completion(self, timeout: Duration) {
        self.try_transition(REQUESTED, REQUESTED_WITH_WAITER);
        let timeout = futex::Timespec::try_from(timeout).ok();
        // The caller checks `is_pending` after a timeout, a signal or a change of state.
        _ = futex::wait(self.word(STATE), futex::Flags::empty(), REQUESTED_WITH_WAITER, timeout.as_ref());
    }

    /// Returns the data of a pending write or of a completed read.
    pub fn data(self) -> RegisterData {
        self.double_word(DATA).load(Relaxed).to_ne_bytes()
    }

    /// Server: starts to accept requests.
    pub fn open(self) {
        self.try_transition(CLOSED, OPEN);
    }

    /// Server: stops accepting requests. Returns `false` instead if one is pending.
    pub fn try_close(self) -> bool {
        let closed = self.word(STATE).compare_exchange(OPEN, CLOSED, AcqRel, Acquire);
        !matches!(closed, Err(REQUESTED | REQUESTED_WITH_WAITER))
    }

    /// Server: returns the pending access, which the client controls, with its data if it is a write.
    pub fn read_request(self) -> (RegionAccess, Option<RegisterData>) {
        let access = RegionAccess {
            offset: self.double_word(OFFSET).load(Relaxed),
            region: self.word(REGION).load(Relaxed),
            count: self.word(COUNT).load(Relaxed),
        };
        (access, (self.word(IS_WRITE).load(Relaxed) != 0).then(|| self.data()))
    }

    /// Server: completes the pending request with `data`.
    pub fn complete(self, data: RegisterData) {
        self.double_word(DATA).store(u64::from_ne_bytes(data), Relaxed);
        if self.word(STATE).swap(OPEN, Release) == REQUESTED_WITH_WAITER {
            // This fails only for an invalid address.
            _ = futex::wake(self.word(STATE), futex::Flags::empty(), 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::MappedRegion;

    #[test]
    fn request_is_accepted_only_while_open_and_prevents_closing() {
        let memory = MappedRegion::new_anonymous(RegisterMailbox::SIZE).unwrap();
        let (mailbox, access) =
            (RegisterMailbox::new(memory.span()), RegionAccess { offset: 16, region: 2, count: 4 });
        assert!(!mailbox.try_submit(access, None));
        mailbox.open();
        assert!(mailbox.try_submit(access, Some([1; 8])));
        assert!(mailbox.is_pending() && !mailbox.try_close() && !mailbox.try_submit(access, None));
        assert_eq!(mailbox.read_request(), (access, Some([1; 8])));
        mailbox.complete([2; 8]);
        assert_eq!((mailbox.is_pending(), mailbox.data()), (false, [2; 8]));
        assert!(mailbox.try_close() && !mailbox.try_submit(access, None));
    }
}
