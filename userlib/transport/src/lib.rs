//! The reliable transport for virtual interfaces (VIs) and ports, as a state machine with no I/O, clock or `unsafe`
//! code.
//!
//! The library and the [`Engine`] share two [`ring`]s: one for [`work`] requests and one for [`event`]s. A *backend*
//! (the NIC's firmware, or the library itself over any Ethernet NIC) owns the engine, supplies the time and an
//! [`AddressSpace`], and transmits and receives its [`Packet`]s.
//!
//! A *flow* is a unidirectional, ordered sequence of operations. Sequence numbers count bytes, so a retransmission can
//! use a different packet size. Loss recovery is go-back-N. A retransmission timeout sends a probe instead of data, so
//! a long delay alone causes no retransmission.
//!
//! `docs/wire-format.md` specifies the packets and the rings. [`collective`] contains the schedules of the collective
//! operations, which run on the host or in an [`OffloadHandler`].

#![warn(unreachable_pub, clippy::missing_errors_doc, clippy::missing_panics_doc)]
#![forbid(unsafe_code)]
#![cfg_attr(not(test), deny(clippy::disallowed_methods, clippy::disallowed_types))]

mod cause;
pub mod collective;
mod engine;
#[cfg(test)]
mod handoffs;
mod ids;
mod limits;
mod memory;
mod offload;
mod qos;
mod queue;
mod span;
mod stats;
#[cfg(test)]
mod test_memory;
mod wire;

use std::sync;

use lanai_hal::Span;

pub use cause::Cause;
pub use engine::Engine;
pub use engine::config::EngineConfig;
pub use engine::error::WorkQueueError;
pub use engine::offload_port::Multicast;
pub use ids::{AccessFlags, Endpoint, FlowId, MemoryKey, ProtectionTag, ViIndex};
pub use limits::{
    DEFAULT_PEER_TIMEOUT, MAX_CHUNK, MAX_FLOWS, MAX_INLINE, MAX_MESSAGE, MAX_RECEIVES, MAX_REPLIES,
    MAX_SEGMENTS, PEER_TIMEOUT_RANGE,
};
pub use memory::{AddressSpace, Payload, SharedSlice};
pub use offload::{OffloadHandler, OffloadSender};
pub use qos::admission::{AdmissionControl, AdmissionError, LinkEnd};
pub use qos::arbiter::Arbiter;
pub use qos::priority::PriorityScheduler;
pub use qos::proportional::ProportionalScheduler;
pub use qos::scheduler::{ArbitrationRequest, Scheduler, SendFlowId};
pub use qos::service::Service;
pub use queue::budget::{SEND_BUFFER_BYTES, SendBufferBudget};
pub use queue::coalesce::{CoalesceKey, max_batch_len};
pub use queue::entry::{DecodeError, Entry, RawEntry};
pub use queue::event::Event;
pub use queue::overflow::{OverflowMark, OverflowProducer};
pub use queue::work::WorkRequest;
pub use queue::{ATTACH_COMMAND, event, ring, work};
pub use stats::{ClassStats, Counters};
pub use wire::header::{Header, VersionAndClass, WIRE_VERSION};
pub use wire::operation::{Arguments, Flags, Opcode, OperationHeader, WriteNotification};
pub use wire::packet::{ETHERTYPE, FRAME_OVERHEAD, FrameError, Packet, is_transport_frame, peek_header};
pub use wire::{cm, record};
