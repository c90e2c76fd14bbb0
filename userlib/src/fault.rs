//! Failures of one operation ([`Fault`]) and of a whole adapter ([`DeviceFailure`]).

use std::time::Duration;

use lanai_protocol::MacAddr;
use lanai_transport::{Cause, DecodeError, Endpoint, FlowId, MemoryKey};

/// The error status of a completion or a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{peer}: {cause}")]
pub struct Fault {
    /// MAC address of the remote node. All zeros for a VI that has never had a peer.
    pub peer: MacAddr,
    /// Status code of the failure.
    pub cause: Cause,
}

/// The reason that an adapter has stopped its transport engine permanently.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DeviceFailure {
    /// The driver reported an error.
    #[error(transparent)]
    Driver(#[from] lanai_driver::Error),
    /// The engine posted an event that failed validation.
    #[error("invalid transport event: {0}")]
    InvalidEvent(#[from] EventError),
    /// The engine stopped processing the work ring.
    #[error("the transport engine did not respond within {timeout:?}")]
    Unresponsive {
        /// The device timeout that expired.
        timeout: Duration,
    },
    /// The last handle of the adapter was dropped.
    #[error("the adapter is closed")]
    Closed,
}

/// The result of an event handler.
pub(crate) type EventResult<T = ()> = Result<T, EventError>;

/// The reason that an entry of the event ring failed validation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum EventError {
    /// The entry is malformed.
    #[error(transparent)]
    Decode(#[from] DecodeError),
    /// The flow is not in the flow table.
    #[error("flow {flow} does not exist")]
    UnknownFlow {
        /// Flow identifier in the event.
        flow: FlowId,
    },
    /// The event acknowledges more operations than were posted.
    #[error("flow {flow} has {in_flight_count} operations in flight, but count is {count}")]
    TooManyAcknowledged {
        /// Flow identifier in the event.
        flow: FlowId,
        /// Number of unacknowledged operations on the flow.
        in_flight_count: usize,
        /// Number of operations that the event acknowledges.
        count: u32,
    },
    /// The event reports the close of a flow that the library has not asked to close.
    #[error("flow {flow} was closed without a request")]
    UnrequestedClose {
        /// Flow identifier in the event.
        flow: FlowId,
    },
    /// The memory key is not registered.
    #[error("memory key {key} is not registered")]
    UnknownKey {
        /// Memory key in the event.
        key: MemoryKey,
    },
    /// The event reports the revocation of a key that the library has not asked to revoke.
    #[error("memory key {key} was revoked without a request")]
    UnrequestedRevocation {
        /// Memory key in the event.
        key: MemoryKey,
    },
    /// The event completes a read, but its key belongs to a region.
    #[error("memory key {key} belongs to a region; expected a sink buffer")]
    NotSinkKey {
        /// Memory key in the event.
        key: MemoryKey,
    },
    /// The payload does not fit in the memory that the key identifies.
    #[error("{len} bytes at offset {offset} exceed the {capacity} bytes of memory key {key}")]
    WriteOutOfBounds {
        /// Memory key in the event.
        key: MemoryKey,
        /// Offset of the payload in bytes.
        offset: u64,
        /// Payload length in bytes.
        len: usize,
        /// Length of the registered memory in bytes.
        capacity: usize,
    },
    /// The endpoint is not the current or last connection of any VI.
    #[error("endpoint {endpoint} does not belong to a VI")]
    UnknownVi {
        /// Endpoint in the event.
        endpoint: Endpoint,
    },
    /// The event delivers a message to a VI with no pending receive.
    #[error("VI endpoint {endpoint} has no pending receive")]
    NoPendingReceive {
        /// Endpoint in the event.
        endpoint: Endpoint,
    },
    /// The event reports success for a message that is longer than the receive buffer.
    #[error("the received length is {len}, but the buffer's capacity is {capacity}")]
    ReceiveTooLong {
        /// Message length in bytes.
        len: u32,
        /// Capacity of the receive buffer in bytes.
        capacity: usize,
    },
}
