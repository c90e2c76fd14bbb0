//! DMA: a function's address space, checked access to it, and transfers to memory that this process cannot map.

pub(crate) mod access;
pub(crate) mod address_space;
mod contiguous;
pub(crate) mod engine;
pub(crate) mod error;
pub(crate) mod posted_writes;
mod read_attempt;
pub(crate) mod remote;
pub(crate) mod transaction;
