//! Violations of the ring ABI by the library.

use std::time::Duration;

use lanai_protocol::{BusAddr, MacAddr};

use crate::ids::{Endpoint, FlowId};
use crate::limits::{MAX_FLOWS, MAX_INLINE, MAX_MESSAGE, MAX_RECEIVES, PEER_TIMEOUT_RANGE};
use crate::queue::entry::DecodeError;

/// A violation of the ring ABI by the library. The engine stops permanently at the first one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum WorkQueueError {
    /// A buffer is outside the function's DMA mappings.
    #[error("transport DMA failed: {len} bytes at {address} are not mapped")]
    Unmapped {
        /// Bus address of the buffer.
        address: BusAddr,
        /// Buffer length in bytes.
        len: usize,
    },
    /// The rings do not start on a cache line.
    #[error("transport ring address {0} is not a multiple of 64")]
    MisalignedRings(BusAddr),
    /// A work request cannot be decoded.
    #[error("invalid transport work request: {0}")]
    Malformed(#[from] DecodeError),
    /// A work request refers to a flow that is not open.
    #[error("invalid transport work request: flow {0} is not open")]
    UnknownFlow(FlowId),
    /// `OpenFlow` specifies a flow that is already open.
    #[error("invalid transport work request OpenFlow: flow {0} is already open")]
    FlowInUse(FlowId),
    /// An inline payload is longer than [`MAX_INLINE`].
    #[error(
        "invalid transport work request: the inline payload has {0} bytes, but the limit is {MAX_INLINE}"
    )]
    InlineTooLong(usize),
    /// The length of a `Transfer` exceeds [`MAX_MESSAGE`] or does not match its inline payload.
    #[error(
        "invalid transport work request Transfer: len is {len} with {inline_len} inline bytes; expected either \
         no source and len inline bytes, or a source, no inline bytes and len <= {MAX_MESSAGE}"
    )]
    TransferLength {
        /// The `len` field.
        len: u32,
        /// Length of the inline payload.
        inline_len: usize,
    },
    /// `PostReceives` specifies a VI that is not bound.
    #[error("invalid transport work request PostReceives: VI {0} is not bound")]
    UnboundVi(Endpoint),
    /// `PostReceives` exceeds [`MAX_RECEIVES`] segments.
    #[error(
        "invalid transport work request PostReceives: {0} segments are posted, but the limit is {MAX_RECEIVES}"
    )]
    TooManyReceives(usize),
    /// `BindVi` specifies a port, or a VI that is bound with another generation.
    #[error("invalid transport work request BindVi: endpoint {0} is a port, or its VI index is in use")]
    InvalidVi(Endpoint),
    /// `BindPort` specifies an endpoint that is neither an application port nor the connection manager.
    #[error("invalid transport work request BindPort: endpoint {0} is above {max}", max = Endpoint::MANAGER)]
    InvalidPort(Endpoint),
    /// `PausePeer` resumes a peer that is not paused, or pauses too many.
    #[error(
        "invalid transport work request PausePeer: {0} is not paused, or {MAX_FLOWS} peers are already paused"
    )]
    PauseCount(MacAddr),
    /// `AbortReply` specifies a multicast address.
    #[error("invalid transport work request AbortReply: peer {0} is not a unicast address")]
    MulticastPeer(MacAddr),
    /// `Configure` specifies a peer timeout outside [`PEER_TIMEOUT_RANGE`].
    #[error("invalid transport work request Configure: peer timeout {0:?} is outside {PEER_TIMEOUT_RANGE:?}")]
    PeerTimeout(Duration),
}
