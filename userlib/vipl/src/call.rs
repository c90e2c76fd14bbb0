//! The conventions of the exported functions: return codes, output pointers and timeouts.

use std::ffi::{c_int, c_ulong};
use std::fmt::Display;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use lanai_userlib::vi::Mismatch;
use lanai_userlib::{Cause, Error, Fault};

use crate::abi::ReturnCode;

/// The maximum delay before a blocked call detects that its handle has been closed.
const MAX_WAIT_SLICE: Duration = Duration::from_millis(200);

pub(crate) type Result<T = ()> = std::result::Result<T, ReturnCode>;
/// An output pointer, which may be null.
pub(crate) type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// Runs the body of an exported function, and returns its `VIP_RETURN`. A panic becomes `VIP_ERROR_RESOURCE`.
#[inline]
pub(crate) fn run_entry_point(body: impl FnOnce() -> Result) -> c_int {
    match catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(ReturnCode::Resource)) {
        Ok(()) => 0,
        Err(code) => code as c_int,
    }
}

/// Converts `None`, such as a null pointer, to `VIP_INVALID_PARAMETER`.
#[inline(always)]
pub(crate) fn require<T>(value: Option<T>) -> Result<T> {
    if value.is_none() {
        std::hint::cold_path();
    }
    value.ok_or(ReturnCode::InvalidParameter)
}

/// Logs `reason`, and returns `code`.
#[cold]
pub(crate) fn log_failure(code: ReturnCode, reason: impl Display) -> ReturnCode {
    log::info!("{reason}");
    code
}

/// Logs `reason`, and returns `VIP_INVALID_PARAMETER`.
#[cold]
pub(crate) fn reject_parameter(reason: impl Display) -> ReturnCode {
    log_failure(ReturnCode::InvalidParameter, reason)
}

/// Converts a timeout in milliseconds, or `VIP_INFINITE`.
pub(crate) fn timeout_from_ms(timeout_ms: c_ulong) -> Duration {
    if timeout_ms == c_ulong::MAX { Duration::MAX } else { Duration::from_millis(timeout_ms) }
}

/// Calls `wait` with timeouts of at most [`MAX_WAIT_SLICE`], until it does not time out or they sum to `timeout`.
/// Like each slice, the sum excludes time during which the process was stopped.
pub(crate) fn wait_in_slices<T>(timeout: Duration, mut wait: impl FnMut(Duration) -> Result<T>) -> Result<T> {
    let mut remaining = timeout;
    loop {
        match wait(remaining.min(MAX_WAIT_SLICE)) {
            Err(ReturnCode::Timeout) if remaining > MAX_WAIT_SLICE => remaining -= MAX_WAIT_SLICE,
            result => return result,
        }
    }
}

impl From<Error> for ReturnCode {
    #[cold]
    fn from(error: Error) -> ReturnCode {
        let code = match error {
            Error::Timeout { .. } => return ReturnCode::Timeout,
            Error::Invalid(_) | Error::Device(lanai_driver::Error::Invalid(_)) => {
                ReturnCode::InvalidParameter
            }
            Error::State(_) => ReturnCode::InvalidState,
            Error::NoMatch(_) => ReturnCode::NoMatch,
            Error::Rejected(_) => ReturnCode::Reject,
            Error::Mismatch(Mismatch::Reliability) => ReturnCode::InvalidReliability,
            Error::Mismatch(Mismatch::MaxMessageLen) => ReturnCode::InvalidMtu,
            Error::Mismatch(Mismatch::Class) => ReturnCode::InvalidQos,
            Error::Fault(Fault { cause: Cause::Unreachable | Cause::PeerGone | Cause::Closed, .. }) => {
                ReturnCode::NotReachable
            }
            _ => ReturnCode::Resource,
        };
        log_failure(code, error)
    }
}
