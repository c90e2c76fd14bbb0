//! The backend for a PCI function that another process emulates, through the vfio-user protocol.

mod client;
mod connection;
mod interrupts;
mod session;

pub use client::Client;
pub use connection::{Connection, REQUEST_TIMEOUT, RegionLayout, Transport};
pub use interrupts::{disable_interrupts, enable_interrupts};
