//! The error type of device backends and drivers.

use std::fmt::Display;
use std::io;
use std::ops::RangeInclusive;
use std::time::Duration;

use lanai_protocol::pci::{PciId, Region};
use lanai_protocol::vfio_user::MessageError;

use crate::HostSetupError;

/// The result of a device or driver operation.
pub type Result<T> = std::result::Result<T, Error>;

/// An error of a type that this crate does not know. Callers can downcast it.
type BoxedError = Box<dyn std::error::Error + Send + Sync>;

/// The reason that a device or driver operation failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The NIC was removed, or its firmware process exited.
    #[error("{device} is gone: the card was removed or its firmware process exited")]
    Gone {
        /// The device name.
        device: String,
    },
    /// Another driver holds the [`DriverClaim`](crate::DriverClaim) of this device handle.
    #[error("{device} is in use by another Nic, Adapter or Card of this process; drop that one first")]
    InUse {
        /// The device name.
        device: String,
    },
    /// A forked child used a device that its parent opened.
    #[error(
        "{device} was opened before a fork and belongs to the parent process; open it again in the child"
    )]
    Inherited {
        /// The device name.
        device: String,
    },
    /// The PCI function has stopped, and needs a reset.
    #[error("the card stopped this function: {cause}")]
    Failed {
        /// The reason that the function stopped.
        cause: FailureCause,
    },
    /// An operation did not complete in time.
    #[error("timed out after {timeout:?} waiting for {operation}")]
    Timeout {
        /// The operation or event that was awaited.
        operation: String,
        /// The timeout that expired.
        timeout: Duration,
    },
    /// The device replied to a request with an error.
    #[error("the device refused {operation}: {reason}")]
    Refused {
        /// The request.
        operation: String,
        /// The error in the reply, such as a Myri-10G command status or an [`io::Error`].
        reason: BoxedError,
    },
    /// The device returned a value that its interface does not allow.
    #[error("device protocol violation: {0}")]
    DeviceProtocol(ValidationError),
    /// Every packet buffer is held by the caller.
    #[error("every packet buffer is in use; drop some packets or open the NIC with more spare buffers")]
    NoBuffers,
    /// No driver supports this PCI id.
    #[error("no driver for card {0}; lanai drives Myri-10G, virtio-net and Intel 82576 cards")]
    UnknownCard(PciId),
    /// The request is valid, but the device or its backend lacks a feature that it needs.
    #[error("not supported: {0}")]
    Unsupported(ValidationError),
    /// The caller passed an invalid value.
    #[error(transparent)]
    Invalid(ValidationError),
    /// The host's configuration does not allow VFIO access to the function.
    #[error(transparent)]
    Host(#[from] HostSetupError),
    /// A system call failed.
    #[error("cannot {action}: {source}")]
    System {
        /// The purpose of the call, as a verb phrase such as "map BAR0".
        action: String,
        /// The error that the call returned.
        source: io::Error,
    },
}

/// The reason for an [`Error::Failed`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FailureCause {
    /// The firmware detected a violation of its interface.
    #[error("{report}")]
    Violation {
        /// The firmware's report, which starts with the name of the rule.
        report: String,
    },
    /// The driver found bus mastering disabled, which is the state after a NIC reboots.
    #[error("bus mastering is disabled, as after a reboot")]
    BusMasterDisabled,
    /// The NIC was reset by something other than its driver, or requests a reset.
    #[error("the NIC was reset, or requests a reset")]
    UnexpectedReset,
    /// The last recovery failed before the NIC was up again.
    #[error("the last recovery failed; call recover again")]
    RecoveryIncomplete,
}

/// A value that failed a check. The enclosing [`Error`] variant identifies the origin of the value.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ValidationError {
    /// A number is outside its range.
    #[error("{name} is {value}; it must be from {min} to {max}")]
    OutOfRange {
        /// The parameter or field.
        name: &'static str,
        /// The actual value.
        value: usize,
        /// The lowest valid value.
        min: usize,
        /// The highest valid value.
        max: usize,
    },
    /// A register access is unaligned, or extends beyond its region.
    #[error("{len} bytes at {offset:#x} are unaligned or outside {region}")]
    OutOfBounds {
        /// The BAR or configuration space.
        region: Region,
        /// The offset of the access in `region`.
        offset: usize,
        /// The length of the access in bytes.
        len: usize,
    },
    /// A value violates a condition other than a range.
    #[error("{name} is {value}; expected {expected}")]
    Unexpected {
        /// The parameter or field.
        name: &'static str,
        /// The actual value, formatted.
        value: String,
        /// The valid values, formatted.
        expected: String,
    },
    /// A required item is absent.
    #[error("{name} is missing")]
    Missing {
        /// The item.
        name: &'static str,
    },
    /// A parser or validator with an error type of its own rejected the value.
    #[error(transparent)]
    Source(BoxedError),
}

impl ValidationError {
    /// Checks that the `value` of the parameter or field `name` is in `range`.
    ///
    /// # Errors
    /// [`ValidationError::OutOfRange`], which the caller wraps in the [`Error`] variant for the origin of `value`.
    #[inline]
    pub fn check_range(
        name: &'static str,
        value: usize,
        range: RangeInclusive<usize>,
    ) -> std::result::Result<(), Self> {
        let (min, max) = range.into_inner();
        if (min..=max).contains(&value) { Ok(()) } else { Err(Self::OutOfRange { name, value, min, max }) }
    }

    fn unexpected(name: &'static str, value: impl Display, expected: impl Display) -> ValidationError {
        ValidationError::Unexpected { name, value: value.to_string(), expected: expected.to_string() }
    }
}

impl Error {
    /// Returns whether the NIC is still present but has stopped working, so that `Nic::recover` may succeed.
    pub fn is_recoverable(&self) -> bool {
        matches!(self, Error::Failed { .. } | Error::Timeout { .. } | Error::DeviceProtocol(_))
    }

    /// Returns an [`Error::Invalid`] for the parameter `name`, whose `value` is outside `range`.
    #[cold]
    pub fn out_of_range(name: &'static str, value: usize, range: RangeInclusive<usize>) -> Error {
        let (min, max) = range.into_inner();
        Error::Invalid(ValidationError::OutOfRange { name, value, min, max })
    }

    /// Returns an [`Error::Invalid`] for the parameter `name`, which is `value` instead of `expected`.
    #[cold]
    pub fn invalid_argument(name: &'static str, value: impl Display, expected: impl Display) -> Error {
        Error::Invalid(ValidationError::unexpected(name, value, expected))
    }

    /// Returns an [`Error::Invalid`] that wraps the error `source`.
    #[cold]
    pub fn invalid_input(source: impl Into<BoxedError>) -> Error {
        Error::Invalid(ValidationError::Source(source.into()))
    }

    /// Returns an [`Error::DeviceProtocol`] for the field `name`, which is `value` instead of `expected`.
    #[cold]
    pub fn device_protocol(name: &'static str, value: impl Display, expected: impl Display) -> Error {
        Error::DeviceProtocol(ValidationError::unexpected(name, value, expected))
    }

    /// Returns an [`Error::DeviceProtocol`] that wraps the parse error `source`.
    #[cold]
    pub fn malformed(source: impl Into<BoxedError>) -> Error {
        Error::DeviceProtocol(ValidationError::Source(source.into()))
    }

    /// Returns an [`Error::Unsupported`] for the property `name`, which is `value` instead of `expected`.
    #[cold]
    pub fn unsupported(name: &'static str, value: impl Display, expected: impl Display) -> Error {
        Error::Unsupported(ValidationError::unexpected(name, value, expected))
    }

    /// Returns an [`Error::Unsupported`] for a device that lacks the feature `name`.
    #[cold]
    pub fn missing_feature(name: &'static str) -> Error {
        Error::Unsupported(ValidationError::Missing { name })
    }

    /// Returns an [`Error::Failed`] with `cause`.
    #[cold]
    pub fn failed(cause: FailureCause) -> Error {
        Error::Failed { cause }
    }

    /// Returns an [`Error::Refused`] for `operation`, to which the device replied with `reason`.
    #[cold]
    pub fn refused(operation: impl Display, reason: impl Into<BoxedError>) -> Error {
        Error::Refused { operation: operation.to_string(), reason: reason.into() }
    }

    /// Returns a function for `map_err` that creates an [`Error::System`] with `action`.
    pub fn system<E: Into<io::Error>>(action: impl Into<String>) -> impl FnOnce(E) -> Error {
        move |source| Error::System { action: action.into(), source: source.into() }
    }
}

impl From<MessageError> for Error {
    fn from(error: MessageError) -> Error {
        Error::malformed(error)
    }
}
