//! Errors for the program, which are errno values, and messages for its user.

use std::fmt::Display;
use std::io::{self, Write};

pub(crate) use rustix::io::{Errno, Result};

/// Prints `message` on standard error.
pub(crate) fn report(message: impl Display) {
    // A failure to print must not change the result of the program's call.
    _ = io::stderr().write_all(format!("lanai: {message}\n").as_bytes());
}

/// Prints `message`, for a failure that the kernel would not have, and returns `errno`.
pub(crate) fn report_errno(errno: Errno, message: impl Display) -> Errno {
    report(message);
    errno
}

pub(crate) fn to_errno(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

/// Returns `EINVAL` unless `is_valid`.
pub(crate) fn require(is_valid: bool) -> Result<()> {
    if is_valid { Ok(()) } else { Err(Errno::INVAL) }
}
