//! The adapter: the owner of all components, their lock, the event dispatcher, and the progress thread.

mod dispatch;
pub(crate) mod handle;
#[cfg(test)]
mod handoffs;
pub(crate) mod ping;
pub(crate) mod progress;
pub(crate) mod shared;
mod state;
