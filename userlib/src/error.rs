//! Errors that API calls return.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use lanai_protocol::MacAddr;
use lanai_transport::AdmissionError;

use crate::buffer::owned::Buffer;
use crate::fault::{DeviceFailure, Fault};
use crate::group::error::GroupError;
use crate::vi::attributes::{Discriminator, Mismatch, State};

/// The result of an API call.
pub type Result<T> = std::result::Result<T, Error>;

/// The result of a call that takes ownership of a buffer.
pub(crate) type PostResult = std::result::Result<(), Box<PostError>>;

/// The error of an API call.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The driver or the device failed during the call.
    #[error(transparent)]
    Device(#[from] lanai_driver::Error),
    /// The device failed earlier. Every later operation on the adapter fails too.
    #[error(transparent)]
    DeviceLost(Arc<DeviceFailure>),
    /// An operation or a connection failed.
    #[error(transparent)]
    Fault(#[from] Fault),
    /// A group has failed.
    #[error(transparent)]
    Group(Box<GroupError>),
    /// A blocking call timed out.
    #[error("{operation} timed out after {timeout:?}")]
    Timeout {
        /// Description of the blocking operation.
        operation: &'static str,
        /// The timeout that expired.
        timeout: Duration,
    },
    /// A queue is full, or a port has no free token. The call can succeed after completions have been taken.
    #[error("{0} is full; take completions and try again")]
    Full(Resource),
    /// A table of the adapter has no free entry.
    #[error("{0} has no free entry")]
    TooMany(Resource),
    /// The port number or the discriminator is already in use on this adapter.
    #[error("{0} is in use")]
    InUse(EndpointName),
    /// An argument is invalid.
    #[error(transparent)]
    Invalid(Box<InvalidArgument>),
    /// The VI's state does not allow the operation.
    #[error("the VI is {0}")]
    State(State),
    /// The node has no listener for the discriminator.
    #[error("{0} has no listener for the discriminator")]
    NoMatch(MacAddr),
    /// The listener on the node rejected the connection request.
    #[error("{0} rejected the connection")]
    Rejected(MacAddr),
    /// Admission control rejected a bandwidth reservation.
    #[error("the reservation was rejected: {0}")]
    NotAdmitted(Box<AdmissionError>),
    /// The two VIs of a connection have different values for an attribute that must be equal.
    #[error("the two VIs differ in {0}")]
    Mismatch(Mismatch),
}

impl Error {
    /// Creates an [`Error::Invalid`] for the integer argument `name`, whose `value` is outside `range`.
    #[cold]
    pub fn out_of_range(name: &'static str, value: usize, range: RangeInclusive<usize>) -> Error {
        let (min, max) = range.into_inner();
        Error::Invalid(Box::new(InvalidArgument::OutOfRange { name, value, min, max }))
    }

    /// Creates an [`Error::Invalid`] that reads "`name` is `value`; expected `expected`".
    #[cold]
    pub fn invalid(name: &'static str, value: impl Display, expected: impl Display) -> Error {
        let (value, expected) = (value.to_string(), expected.to_string());
        Error::Invalid(Box::new(InvalidArgument::Other { name, value, expected }))
    }

    /// Creates an [`Error::Invalid`] for the argument `name`, which was created on another adapter.
    #[cold]
    pub(crate) fn foreign_adapter(name: &'static str) -> Error {
        Error::Invalid(Box::new(InvalidArgument::ForeignAdapter { name }))
    }

    /// Creates an [`Error::Invalid`] for a destination `address` that is not unicast.
    #[cold]
    pub(crate) fn multicast_destination(address: MacAddr) -> Error {
        Error::Invalid(Box::new(InvalidArgument::MulticastDestination { address }))
    }
}

/// The payload of [`Error::Invalid`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum InvalidArgument {
    /// An integer is outside its range.
    #[error("{name} is {value}; expected {min} to {max}")]
    OutOfRange {
        /// Name of the argument.
        name: &'static str,
        /// Value of the argument.
        value: usize,
        /// Smallest valid value.
        min: usize,
        /// Largest valid value.
        max: usize,
    },
    /// A destination is a multicast address.
    #[error("destination {address} is a multicast address; expected a unicast address")]
    MulticastDestination {
        /// The destination address.
        address: MacAddr,
    },
    /// An object was created on another adapter than the one that the call uses.
    #[error("{name} belongs to another adapter")]
    ForeignAdapter {
        /// Name of the argument.
        name: &'static str,
    },
    /// An argument violates a constraint of another kind.
    #[error("{name} is {value}; expected {expected}")]
    Other {
        /// Name of the argument.
        name: &'static str,
        /// Formatted value of the argument.
        value: String,
        /// Description of the valid values.
        expected: String,
    },
}

/// A queue or table of limited size: the payload of [`Error::Full`] and [`Error::TooMany`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[non_exhaustive]
pub enum Resource {
    /// The send queue of a VI.
    #[strum(to_string = "the VI's send queue")]
    ViSendQueue,
    /// The receive queue of a VI.
    #[strum(to_string = "the VI's receive queue")]
    ViReceiveQueue,
    /// The send tokens of a port.
    #[strum(to_string = "the port's send queue")]
    PortSendQueue,
    /// The receive tokens of a port.
    #[strum(to_string = "the port's receive queue")]
    PortReceiveQueue,
    /// The injected messages that a port has queued for one peer.
    #[strum(to_string = "the port's injection queue for the peer")]
    InjectionQueue,
    /// The receive segments that are posted on all VIs of an adapter.
    #[strum(to_string = "the adapter's receive segment table")]
    ReceiveSegmentTable,
    /// The registered regions of an adapter.
    #[strum(to_string = "the adapter's region table")]
    RegionTable,
    /// The VIs of an adapter.
    #[strum(to_string = "the adapter's VI table")]
    ViTable,
    /// The dynamically allocated port numbers of an adapter.
    #[strum(to_string = "the adapter's port table")]
    PortTable,
}

/// A name that is unique on an adapter: the payload of [`Error::InUse`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EndpointName {
    /// A port number.
    #[error("port {0}")]
    Port(u16),
    /// The discriminator of a listener.
    #[error("discriminator \"{}\"", .0.0.escape_ascii())]
    Listener(Discriminator),
}

/// The error of a rejected post, with the buffer that the call took ownership of.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
pub struct PostError {
    /// The reason for the rejection.
    pub error: Error,
    /// The buffer that was passed to the call, if there was one.
    pub buffer: Option<Buffer>,
}

impl PostError {
    #[cold]
    pub(crate) fn new(error: Error, buffer: impl Into<Option<Buffer>>) -> Box<PostError> {
        Box::new(PostError { error, buffer: buffer.into() })
    }
}

impl From<Box<PostError>> for Error {
    fn from(post_error: Box<PostError>) -> Error {
        post_error.error
    }
}

/// Checks that the argument `name` is within `range`.
#[inline]
pub(crate) fn check_range(name: &'static str, value: usize, range: RangeInclusive<usize>) -> Result<()> {
    if range.contains(&value) { Ok(()) } else { Err(Error::out_of_range(name, value, range)) }
}
