//! Ports: connectionless, tagged messages and RDMA to any other port.
//!
//! Messages from one port to another at one priority are matched in sending order. A message of up to [`MAX_EAGER`]
//! bytes uses the eager protocol: it is sent immediately, and queued at the receiver if no receive matches. A longer
//! message, or one from a sender that has exceeded the receiver's eager budget, uses the rendezvous protocol: the
//! payload stays at the sender until a receive matches, and then moves directly into that receive's buffer.

mod address;
mod api;
mod batch;
mod budget;
mod claim;
mod completion;
pub(crate) mod context;
mod control;
mod deferred_records;
mod flows;
mod group_api;
mod injections;
mod match_queue;
mod matcher;
mod message;
mod monitor;
mod numbers;
mod options;
mod rendezvous;
mod request;
mod request_result;
mod request_table;
mod rma;
mod sender;
pub(crate) mod state;
pub(crate) mod table;
#[cfg(test)]
mod tests;
mod wire;

pub use address::PortAddr;
pub use api::Port;
pub use batch::Batch;
pub use claim::Claim;
pub(crate) use completion::CollectiveCompletion;
pub use completion::{Completion, Operation};
pub(crate) use group_api::{CollectiveBuffer, CollectiveEvent};
pub(crate) use lanai_transport::record::Channel;
pub use message::{Envelope, Filter, MAX_EAGER, MAX_LEN, Message, Priority};
pub use options::PortOptions;
pub(crate) use wire::RequestId;
