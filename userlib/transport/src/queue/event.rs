//! Events: the entries that the engine posts to the library.

use lanai_protocol::{Class, MacAddr};

use super::entry::{DecodeError, RawEntry, define_entries};
use crate::cause::Cause;
use crate::ids::{Endpoint, FlowId, MemoryKey};
use crate::qos::admission::AdmissionError;
use crate::stats::Counters;

define_entries! {
    /// A decoded entry of the event ring. `S` is a payload that is still in the ring.
    enum Event<S>;

    /// The oldest operations of a flow were acknowledged, or were transmitted if the flow is unreliable.
    Sent = 1 {
        /// The flow.
        flow: FlowId,
        /// Number of completed work requests. Each coalesced batch counts as one.
        count: u32,
    }
    /// A flow has failed. It sends nothing more, and the library must close it.
    FlowFailed = 2 {
        /// The flow.
        flow: FlowId,
        /// The error.
        cause: Cause,
        /// Number of records that were delivered from the oldest operation and the batches coalesced with it.
        delivered_count: u32,
    }
    /// A flow is closed. The library may reuse its identifier and the buffers of its operations.
    FlowClosed = 3 {
        /// The flow.
        flow: FlowId,
    }
    /// A port received the payload as one datagram.
    Datagram = 4, payload S, padding 1 {
        /// The local port.
        target: Endpoint,
        /// The remote port.
        source: Endpoint,
        /// MAC address of the sender.
        peer: MacAddr,
        /// Traffic class of the packet.
        class: Class,
    }
    /// A VI received the [`Record`](crate::record::Record)s in the payload. Each has consumed one posted receive.
    PackedSend = 5, payload S {
        /// The local VI.
        vi: Endpoint,
    }
    /// The payload, which starts on a cache line, must be copied to the oldest receive, which has no bus address.
    ReceiveData = 6, payload S, padding 48 {
        /// The local VI.
        vi: Endpoint,
        /// Offset of the payload in the message.
        offset: u32,
    }
    /// The oldest receive of a VI is complete.
    ReceiveComplete = 7 {
        /// The local VI.
        vi: Endpoint,
        /// Message length in bytes.
        len: u32,
        /// The immediate data.
        immediate: Option<u32>,
        /// The error, if the receive failed.
        error: Option<Cause>,
        /// Whether an RDMA write with immediate data consumed the receive.
        is_remote_write: bool,
    }
    /// A reliable VI rejected a packet, and accepts no more on that flow.
    ViFailed = 8 {
        /// The local VI.
        vi: Endpoint,
        /// The error.
        cause: Cause,
    }
    /// An endpoint is unbound. The library may reuse the buffers of its receives.
    Unbound = 9 {
        /// The port or the VI.
        endpoint: Endpoint,
    }
    /// The payload, which starts on a cache line, must be copied to a region or sink buffer that has no bus address.
    WriteData = 10, payload S, padding 44 {
        /// Offset of the payload in the region or the sink buffer.
        offset: u64,
        /// Key of the region or the sink buffer.
        key: MemoryKey,
    }
    /// A sink buffer has received its reply, and its key is invalid.
    ReadComplete = 11 {
        /// Key of the sink buffer.
        key: MemoryKey,
        /// The error, if the reply failed.
        error: Option<Cause>,
    }
    /// A peer reads a region that has no bus address, so the library must send the reply.
    ReadRequest = 12 {
        /// Offset of the data in the region.
        offset: u64,
        /// Key of the region.
        key: MemoryKey,
        /// Number of bytes to read.
        len: u32,
        /// Key of the peer's sink buffer.
        sink_key: MemoryKey,
        /// The local VI or port that received the request.
        endpoint: Endpoint,
        /// MAC address of the requester.
        peer: MacAddr,
        /// Traffic class of the request.
        class: Class,
    }
    /// A key is invalid. The library may reuse its memory.
    KeyRevoked = 13 {
        /// The key.
        key: MemoryKey,
    }
    /// The response to [`Sync`](crate::work::Sync).
    Synced = 14 {
        /// The `serial` of the request.
        serial: u64,
        /// The engine's current counters.
        counters: Counters,
    }
    /// A port received the [`ControlRecord`](crate::record::ControlRecord)s in the payload.
    PortControl = 15, payload S {
        /// The local port.
        target: Endpoint,
        /// The remote port.
        source: Endpoint,
        /// MAC address of the sender.
        peer: MacAddr,
    }
    /// A put with remote data is complete. Its [`WriteData`] events, if any, precede this event.
    RemoteWrite = 16 {
        /// The remote data.
        data: u64,
        /// Length of the put in bytes.
        len: u64,
        /// The local port.
        target: Endpoint,
        /// The remote port.
        source: Endpoint,
        /// MAC address of the sender.
        peer: MacAddr,
        /// Traffic class of the put.
        class: Class,
    }
    /// A peer requests confirmation of writes that were delivered as [`WriteData`] events, so the library must send
    /// an empty reply.
    ConfirmRequest = 17 {
        /// Key of the peer's sink buffer.
        sink_key: MemoryKey,
        /// MAC address of the requester.
        peer: MacAddr,
        /// Traffic class of the request.
        class: Class,
    }
    /// A [`ReserveRate`](crate::work::ReserveRate) request failed. The flow keeps its previous reservation.
    ReservationDenied = 20 {
        /// The flow.
        flow: FlowId,
        /// The error.
        error: AdmissionError,
    }
}
