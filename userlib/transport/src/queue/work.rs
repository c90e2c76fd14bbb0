//! Work requests: the entries that the library posts to the engine.

use lanai_protocol::{BusAddr, MacAddr};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::coalesce::CoalesceKey;
use super::entry::{DecodeError, RawEntry, define_entries};
use super::field::{decode_bus_address, encode_bus_address};
use crate::cause::Cause;
use crate::ids::{AccessFlags, Endpoint, FlowId, MemoryKey, ProtectionTag};
use crate::qos::service::Service;
use crate::wire::operation::OperationHeader;

define_entries! {
    /// A decoded entry of the work ring. `S` is a payload that is still in the ring.
    enum WorkRequest<S>;

    /// Opens a send flow.
    OpenFlow = 1 {
        /// An unused identifier. If it is [`MAX_FLOWS`](crate::MAX_FLOWS) or more, the flow fails immediately.
        flow: FlowId,
        /// The local endpoint.
        source: Endpoint,
        /// The remote endpoint.
        target: Endpoint,
        /// The QoS parameters.
        service: Service,
        /// MAC address of the remote function.
        peer: MacAddr,
        /// Whether packets are acknowledged and retransmitted.
        is_reliable: bool,
    }
    /// Changes the QoS parameters of a flow.
    SetQos = 2 {
        /// An open flow.
        flow: FlowId,
        /// The new parameters.
        service: Service,
    }
    /// Closes a flow and drops its operations. The engine responds with [`FlowClosed`](crate::event::FlowClosed).
    CloseFlow = 3 {
        /// An open or failed flow.
        flow: FlowId,
    }
    /// Queues the payload, a batch of records, as one complete message.
    SendInline = 4, payload S, padding 2 {
        /// An open flow.
        flow: FlowId,
        /// The opcode, and the condition for appending the batch to the flow's last unsent operation. Each appended
        /// batch still counts as one operation in [`Sent`](crate::event::Sent).
        key: CoalesceKey,
    }
    /// Queues one operation.
    Transfer = 5, payload S, padding 2 {
        /// Bus address of the data, or `None` if the data is the payload of this entry.
        source: Option<BusAddr>,
        /// An open flow.
        flow: FlowId,
        /// Length of the data in bytes.
        len: u32,
        /// The opcode and its arguments.
        operation: OperationHeader,
    }
    /// Registers a region for remote access, or changes its attributes.
    RegisterRegion = 6 {
        /// Bus address of the region, or `None` to deliver accesses to the library through the event ring.
        bus_address: Option<BusAddr>,
        /// The address that peers use for the first byte.
        base_address: u64,
        /// Region length in bytes.
        len: u64,
        /// Memory key. Overwrites the table entry at `key.index()`.
        key: MemoryKey,
        /// Peers can access the region only through endpoints with this tag.
        tag: ProtectionTag,
        /// The permitted remote accesses.
        access: AccessFlags,
    }
    /// Registers a sink buffer for one reply. `key` is invalidated when the reply completes.
    RegisterSink = 7 {
        /// Bus address of the buffer, or `None` to deliver the data through the event ring.
        bus_address: Option<BusAddr>,
        /// Buffer length in bytes.
        len: u32,
        /// Memory key. Overwrites the table entry at `key.index()`.
        key: MemoryKey,
        /// MAC address of the only peer that may write to the buffer.
        peer: MacAddr,
    }
    /// Invalidates a region or a sink buffer. The engine responds with [`KeyRevoked`](crate::event::KeyRevoked).
    RevokeKey = 8 {
        /// The key to invalidate.
        key: MemoryKey,
    }
    /// Enables reception on a VI, or changes the `tag`, `access` and `is_reliable` of a bound VI.
    BindVi = 9 {
        /// The VI's endpoint for this connection.
        vi: Endpoint,
        /// The protection tag.
        tag: ProtectionTag,
        /// MAC address of the only peer whose packets are accepted.
        peer: MacAddr,
        /// The permitted remote accesses.
        access: AccessFlags,
        /// Whether packets are acknowledged. An unreliable VI skips lost packets.
        is_reliable: bool,
    }
    /// Disables reception on an endpoint and drops its posted receives. The engine responds with
    /// [`Unbound`](crate::event::Unbound).
    Unbind = 10 {
        /// A port or a VI.
        endpoint: Endpoint,
    }
    /// Posts receives. The payload is an array of [`ReceiveSegment`]s.
    PostReceives = 11, payload S {
        /// A bound VI.
        vi: Endpoint,
    }
    /// Requests one interrupt, when the producer position of the event ring differs from `position`.
    ArmInterrupt = 12 {
        /// The library's consumer position in the event ring.
        position: u32,
    }
    /// Requests a [`Synced`](crate::event::Synced) event, which shows that all earlier requests have been processed.
    Sync = 13 {
        /// A value that the event echoes.
        serial: u64,
    }
    /// Applies backpressure to a peer's `PortControl` packets, and to its requests that need a reply from the library.
    /// Pauses are reference-counted.
    PausePeer = 14 {
        /// MAC address of the peer.
        peer: MacAddr,
        /// `true` increments the pause count, and `false` decrements it.
        is_paused: bool,
    }
    /// Sets the parameters that apply to all flows.
    Configure = 15 {
        /// How long a peer may be unresponsive, within [`PEER_TIMEOUT_RANGE`](crate::PEER_TIMEOUT_RANGE).
        peer_timeout_ns: u64,
    }
    /// Applies backpressure to the datagrams and write notifications from one remote port to one local port. The
    /// request is idempotent.
    PauseSender = 16 {
        /// The local port.
        target: Endpoint,
        /// The remote port.
        source: Endpoint,
        /// MAC address of the remote port's function.
        peer: MacAddr,
        /// `false` resumes the sender.
        is_paused: bool,
    }
    /// Sends an error reply to a peer whose reply was dropped with a failed flow.
    AbortReply = 17 {
        /// Key of the peer's sink buffer.
        key: MemoryKey,
        /// The error to report to the peer.
        cause: Cause,
        /// MAC address of the peer.
        peer: MacAddr,
    }
    /// Enables reception on a port, or changes its attributes.
    BindPort = 18 {
        /// An application port or [`Endpoint::MANAGER`].
        port: Endpoint,
        /// The protection tag.
        tag: ProtectionTag,
        /// The permitted remote accesses.
        access: AccessFlags,
    }
    /// Replaces the bandwidth reservation of a flow. The engine responds only on failure, with
    /// [`ReservationDenied`](crate::event::ReservationDenied).
    ReserveRate = 20 {
        /// The rate in bytes per second. Zero releases the reservation.
        rate: u64,
        /// An open flow.
        flow: FlowId,
    }
}

/// One segment of a posted receive.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ReceiveSegment {
    bus_address: u64,
    /// Segment length in bytes.
    pub len: u32,
    /// Total length of the later segments of the same receive. Zero in the last segment.
    pub remaining_len: u32,
}

impl ReceiveSegment {
    /// Returns a segment of `len` bytes. If `bus_address` is `None`, the segment must be the only one of its receive,
    /// and the data is delivered through the event ring.
    #[inline]
    pub fn new(bus_address: Option<BusAddr>, len: u32, remaining_len: u32) -> ReceiveSegment {
        ReceiveSegment { bus_address: encode_bus_address(bus_address), len, remaining_len }
    }

    /// Returns the bus address, or `None` if the engine cannot access the segment.
    #[inline]
    pub fn bus_address(&self) -> Option<BusAddr> {
        decode_bus_address(self.bus_address)
    }
}
