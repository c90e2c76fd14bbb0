//! libfabric's error numbers, and the conversion of `lanai_userlib` errors to them.

use std::ffi::c_int;
use std::fmt::Display;

use lanai_userlib::{Cause, Error, PostError};

use crate::sys::{FI_EBADFLAGS, FI_ETRUNC};

/// A libfabric error number. It is positive; entry points return its negation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Errno(pub(crate) c_int);

impl Errno {
    pub(crate) const AGAIN: Errno = Errno(libc::EAGAIN);
    pub(crate) const INVALID: Errno = Errno(libc::EINVAL);
    pub(crate) const UNSUPPORTED: Errno = Errno(libc::ENOSYS);
}

pub(crate) type Result<T = ()> = std::result::Result<T, Errno>;

/// Logs `reason` as a warning, and returns the error number.
#[cold]
pub(crate) fn log_failure(number: c_int, reason: impl Display) -> Errno {
    log::warn!("{reason}");
    Errno(number)
}

/// Logs `reason` as a warning, and returns `FI_EINVAL`.
#[cold]
pub(crate) fn reject_argument(reason: impl Display) -> Errno {
    log_failure(libc::EINVAL, reason)
}

/// Logs why `fi_getinfo` returns no result. The level is `info`, because libfabric queries every provider.
pub(crate) fn reject_hints(reason: impl Display) -> Errno {
    log::info!("cannot satisfy the hints: {reason}");
    Errno(libc::ENODATA)
}

/// Converts `None`, such as a null pointer, to `FI_EINVAL`.
#[inline]
pub(crate) fn require<T>(value: Option<T>) -> Result<T> {
    value.ok_or(Errno::INVALID)
}

#[inline]
pub(crate) fn check_flags(flags: u64, supported_flags: u64) -> Result {
    match flags & !supported_flags {
        0 => Ok(()),
        unsupported => {
            Err(log_failure(FI_EBADFLAGS, format_args!("the flags {unsupported:#x} are not supported")))
        }
    }
}

impl From<Cause> for Errno {
    fn from(cause: Cause) -> Errno {
        Errno(match cause {
            Cause::Length => FI_ETRUNC,
            Cause::Cancelled => libc::ECANCELED,
            Cause::Protection | Cause::RemoteProtection => libc::EACCES,
            Cause::Unreachable => libc::EHOSTUNREACH,
            Cause::PeerGone | Cause::Closed => libc::ECONNRESET,
            Cause::DeviceLost => libc::ENETDOWN,
            Cause::TooManyFlows => libc::ENOBUFS,
            _ => libc::EIO,
        })
    }
}

impl From<Error> for Errno {
    #[cold]
    fn from(error: Error) -> Errno {
        let number = match error {
            Error::Full(_) | Error::Timeout { .. } => return Errno::AGAIN,
            Error::Invalid(_) => libc::EINVAL,
            Error::InUse(_) => libc::EADDRINUSE,
            Error::TooMany(_) => libc::ENOSPC,
            Error::Device(_) => libc::ENODEV,
            Error::DeviceLost(_) => libc::ENETDOWN,
            _ => libc::EIO,
        };
        log_failure(number, error)
    }
}

impl From<Box<PostError>> for Errno {
    fn from(post_error: Box<PostError>) -> Errno {
        post_error.error.into()
    }
}
