//! Protected, reliable, zero-copy messaging: VIs, RDMA and ports.
//!
//! An [`Adapter`] is one process's handle on a NIC. It provides two kinds of endpoint:
//!
//! - A [`Vi`] is a connected pair of work queues, as in the Virtual Interface Architecture.
//! - A [`Port`] sends tagged messages to any other port without a connection, as in Myricom's GM.
//!
//! A [`Group`] of ports runs collective operations.
//!
//! A posted [`Buffer`] belongs to the library until its completion returns it. A [`Region`] is registered memory that
//! peers may read or write.
//!
//! The *engine* is the state machine of `lanai-transport`, which implements reliability and protection. It runs in the
//! NIC's firmware or in this process. The library posts requests to it in a *work ring*, and reads an *event ring*. A
//! *flow* is an ordered, one-way stream of operations to one endpoint, and a *record* is a small message that can share
//! a packet with others.
//!
//! ```no_run
//! use std::time::Duration;
//! use lanai_userlib::{Adapter, Envelope, Filter};
//!
//! let sender = Adapter::open("nic0")?.port(1)?;
//! let receiver = Adapter::open("nic1")?.port(1)?;
//! sender.inject(Envelope::new(receiver.address(), 7), b"hello")?;
//! let (message, bytes) = receiver.receive_vec(Filter::ANY, Duration::from_secs(1))?;
//! assert_eq!((message.tag, &bytes[..]), (7, &b"hello"[..]));
//! # Ok::<(), lanai_userlib::Error>(())
//! ```

#![warn(unreachable_pub, clippy::missing_errors_doc, clippy::missing_panics_doc)]
#![cfg_attr(not(test), deny(clippy::disallowed_methods, clippy::disallowed_types))]

mod adapter;
mod allocation;
mod backend;
mod buffer;
mod channel;
mod context;
mod error;
mod fault;
mod flow;
pub mod group;
mod ids;
mod memory;
#[cfg(test)]
mod mock_engine;
mod options;
pub mod port;
#[doc(hidden)]
pub mod provider;
mod queue;
pub mod vi;
mod wait_state;

pub use adapter::handle::Adapter;
pub use adapter::ping::MAX_PING_LEN;
pub use buffer::owned::Buffer;
pub use error::{EndpointName, Error, InvalidArgument, PostError, Resource, Result};
pub use fault::{DeviceFailure, EventError, Fault};
pub use group::{Group, GroupOptions};
pub use lanai_hal::PollPolicy;
pub use lanai_protocol::{Class, MacAddr};
pub use lanai_transport::{AdmissionError, Cause, Counters, MAX_MESSAGE, MAX_SEGMENTS, Service};
pub use memory::attributes::{MemoryAttributes, MemoryHandle, ProtectionTag, RemoteAddr, Segment};
pub use memory::region::Region;
pub use memory::registry::MAX_REGIONS;
pub use options::AdapterOptions;
pub use port::{Envelope, Filter, Message, Port, PortAddr, PortOptions, Priority};
pub use vi::{
    CompletionQueue, Descriptor, Discriminator, Listener, Queue, Reliability, Vi, ViAddr, ViAttributes,
};
