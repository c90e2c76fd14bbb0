//! The data thread's job queue.
//!
//! `queue` imports its synchronization types from its parent module, so that the loom tests in `handoffs` can compile
//! it against their own.

#[cfg(test)]
mod handoffs;
pub(super) mod queue;

use std::sync;

use crossbeam_queue::SegQueue;
use lanai_hal::Runtime;
