//! Time, threads, locks and waiting, in real and in virtual time.

mod executor;
#[cfg(test)]
mod handoffs;
mod lock;
mod poll_policy;
mod signal;
mod thread;

pub use executor::{Executor, Runtime};
pub use lock::{Lock, LockGuard};
pub use poll_policy::{Backoff, PollPolicy};
pub use signal::{Signal, WaitKey};
pub use thread::JoinHandle;

// `handoffs` compiles `signal` a second time, with loom's types under this name.
use crate::sync;
