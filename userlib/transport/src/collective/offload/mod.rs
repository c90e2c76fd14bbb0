//! Collective offload: the messages between a host and its firmware, and the [`CollectiveOffload`] that executes
//! schedules there.
//!
//! A host joins its firmware to a group once. It then submits each call as *chunks* that fit in one packet, and
//! receives one result for each chunk. Chunk indexes increase over the lifetime of the group. The members' firmware
//! exchanges all other messages without involving the hosts.

mod chunk;
mod handler;
mod member;
mod message;
mod window;

pub use handler::CollectiveOffload;
pub use message::{
    CHUNK_WINDOW, CONFIRM_INTERVAL, MAX_CHUNK_LEN, MemberEntry, NO_VALUE, OffloadHeader, OffloadOpcode,
    host_receives_result, host_supplies_data, starts_without_host,
};
