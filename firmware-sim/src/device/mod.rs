//! The interface between the emulator and a device model.
//!
//! A model implements [`PciDevice`] and [`NetDevice`], and optionally [`Inspect`] and [`PacketSink`]. Each call
//! receives the function's [`DeviceContext`] and, where it can matter, the current time. A poll also receives a
//! [`TxPort`]. The emulator supplies the vfio-user server, virtual time, checked DMA, MSI-X, the network, fault
//! injection, counters, capture and tracing. [`toolkit`](crate::toolkit) has registers, offloads and filters.
//! `tests/examples/own_card.rs` is a complete model with its driver.

mod capabilities;
mod config_space;
mod context;
pub(crate) mod dma;
mod failure;
mod interrupts;
mod link;
mod model;
mod msi;
mod register;
mod tx_port;

pub use config_space::ConfigSpace;
pub use context::DeviceContext;
pub use dma::access::{Dma, DmaCursor};
pub use dma::error::DmaError;
pub use dma::transaction::ReadTransaction;
pub use interrupts::InterruptController;
pub(crate) use interrupts::InterruptTrigger;
pub use link::{LinkState, LinkTiming};
pub use model::{
    DeviceModel, DeviceParams, Inspect, ModelFactory, NetDevice, PacketSink, PciDevice, PollResult,
    ResetCause,
};
pub(crate) use register::format_access;
pub use register::{Register, RegisterInfo, RegisterKind, RegisterRef};
pub use tx_port::{PeerPath, TxPort};

pub use crate::frame::{FrameCost, LocalDirection, MAX_BURST, Processing};
