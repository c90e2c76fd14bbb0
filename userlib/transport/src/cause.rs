//! Completion status codes.

use crate::limits::MAX_FLOWS;

/// The reason why an operation or a connection failed. The discriminant is the code in packets and ring entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr, thiserror::Error)]
#[repr(u32)]
pub enum Cause {
    /// The descriptor is malformed, or requests an operation that its VI does not support.
    #[error("the descriptor is malformed")]
    Format = 1,
    /// A local segment has a stale handle or the wrong protection tag, or exceeds its region.
    #[error("a local segment has a stale handle or the wrong protection tag, or exceeds its region")]
    Protection,
    /// The message is longer than the receive buffer, or than the VI's maximum message length.
    #[error("the message is too long")]
    Length,
    /// The VI is not connected, or the application disconnected it.
    #[error("the VI is not connected")]
    Disconnected,
    /// The target rejected an RDMA access.
    #[error(
        "the peer rejected the RDMA access: stale handle, wrong protection tag, no access right or out of range"
    )]
    RemoteProtection,
    /// No receive was posted when the message arrived.
    #[error("no receive was posted")]
    NoReceive,
    /// The peer's receive buffer is shorter than the message.
    #[error("the peer's receive buffer is too short")]
    RemoteLength,
    /// The peer did not respond within the peer timeout.
    #[error("the peer did not respond within the peer timeout")]
    Unreachable,
    /// The peer's process exited or restarted, or its NIC was reset.
    #[error("the peer has exited or restarted")]
    PeerGone,
    /// The peer's VI or port is not open.
    #[error("the peer's VI or port is closed")]
    Closed,
    /// The peer violated the transport protocol.
    #[error("the peer violated the transport protocol")]
    Protocol,
    /// The caller cancelled the operation.
    #[error("the operation was cancelled")]
    Cancelled,
    /// The local device failed.
    #[error("the device has failed")]
    DeviceLost,
    /// The local or the remote adapter has [`MAX_FLOWS`] flows in use. A later attempt may succeed.
    #[error("the local or the remote adapter has {MAX_FLOWS} flows in use")]
    TooManyFlows,
}
