//! The interruption of blocking reads by POSIX signals.
//!
//! The waits of `lanai_userlib` resume after a signal handler has run. A read therefore waits in time slices with
//! signals blocked, and delivers pending signals between slices with `ppoll`, which reports whether a handler ran.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

/// The maximum delay of a signal, and of enabling or closing an endpoint whose queue has a blocked read.
const MAX_SLICE: Duration = Duration::from_millis(20);
/// The time for which a read polls before it blocks signals, which takes two system calls. A signal in this
/// interval does not interrupt the read.
const POLL_INTERVAL: Duration = Duration::from_micros(100);
/// The synchronous signals. They stay unblocked, because a fault would otherwise bypass the application's handler.
const FAULT_SIGNALS: [c_int; 6] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP, libc::SIGSYS];

/// Blocks the calling thread's asynchronous signals until it is dropped. New threads inherit the mask.
pub(crate) struct BlockedSignals {
    original_mask: libc::sigset_t,
}

impl BlockedSignals {
    pub(crate) fn new() -> BlockedSignals {
        let (mut mask, mut original_mask) = (MaybeUninit::uninit(), MaybeUninit::zeroed());
        // SAFETY: `sigfillset` initializes `mask`, and zeros are a valid set.
        unsafe {
            libc::sigfillset(mask.as_mut_ptr());
            for signal in FAULT_SIGNALS {
                libc::sigdelset(mask.as_mut_ptr(), signal);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, mask.as_ptr(), original_mask.as_mut_ptr());
            BlockedSignals { original_mask: original_mask.assume_init() }
        }
    }

    /// Delivers the pending signals that the original mask allows. Returns whether a handler ran.
    fn deliver_pending(&self) -> bool {
        let zero_timeout = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the call has no file descriptors, and so fails only with `EINTR`.
        unsafe { libc::ppoll(null_mut(), 0, &zero_timeout, &self.original_mask) != 0 }
    }
}

impl Drop for BlockedSignals {
    fn drop(&mut self) {
        // SAFETY: the mask is a valid set.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.original_mask, null_mut()) };
    }
}

/// The timeouts of the successive waits of one blocking read. The iterator ends at the read's timeout, or
/// after a signal handler has run on this thread.
pub(crate) struct WaitSlices {
    start: Instant,
    timeout: Duration,
    blocked_signals: Option<BlockedSignals>,
}

impl WaitSlices {
    /// Starts the timer. A negative `timeout_ms` is infinite.
    #[inline]
    pub(crate) fn new(timeout_ms: c_int) -> WaitSlices {
        let timeout = timeout_ms.try_into().map_or(Duration::MAX, Duration::from_millis);
        WaitSlices { start: Instant::now(), timeout, blocked_signals: None }
    }
}

impl Iterator for WaitSlices {
    type Item = Duration;

    #[inline]
    fn next(&mut self) -> Option<Duration> {
        let elapsed = self.start.elapsed();
        let remaining = self.timeout.checked_sub(elapsed).filter(|remaining| !remaining.is_zero())?;
        if elapsed < POLL_INTERVAL {
            return Some(remaining.min(POLL_INTERVAL - elapsed));
        }
        let is_interrupted = self.blocked_signals.get_or_insert_with(BlockedSignals::new).deliver_pending();
        (!is_interrupted).then_some(remaining.min(MAX_SLICE))
    }
}
