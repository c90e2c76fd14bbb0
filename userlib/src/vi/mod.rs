//! Virtual interfaces (VIs). A VI is a send queue and a receive queue, connected to exactly one other VI.
//!
//! Descriptors complete in posting order. Every message needs a posted receive. On a reliable VI, a message without
//! one, like any other fault, breaks the connection and flushes both queues.

mod api;
pub(crate) mod attributes;
mod batch;
pub(crate) mod cm;
mod completion_queue;
mod connection;
pub(crate) mod context;
mod descriptor;
mod notifications;
mod recv_queue;
mod region_index;
mod send_queue;
pub(crate) mod state;
pub(crate) mod table;
#[cfg(test)]
mod tests;
mod work_queue;

pub use api::Vi;
pub use attributes::{
    Discriminator, MAX_DEPTH, MAX_INJECT, MAX_VIS, Mismatch, Reliability, State, ViAddr, ViAttributes,
};
pub use batch::Batch;
pub use cm::api::{ConnectRequest, Listener};
pub use completion_queue::CompletionQueue;
pub use descriptor::{Completion, Data, Descriptor, Kind, Operation};
pub use lanai_transport::cm::MAX_DISCRIMINATOR;
pub use notifications::{CompletionEntry, Queue};
