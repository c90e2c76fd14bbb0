//! An emulator of NICs, their firmware and the network between them.
//!
//! ```
//! use std::time::Duration;
//! use lanai_driver::{Config, Nic};
//! use lanai_firmware::{Simulation, cluster::Cluster};
//!
//! let simulation = Simulation::new(&Cluster::new(2))?;
//! let mut sender = Nic::open(simulation.device(0)?, &Config::default())?;
//! let mut receiver = Nic::open(simulation.device(1)?, &Config::default())?;
//! sender.send_frame(&[0xff; 64])?;
//! assert_eq!(receiver.receive_frame(Duration::from_secs(1))?.as_deref(), Some(&[0xff; 64][..]));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`Firmware`] is the emulator core, a state machine without I/O. [`Simulation`] runs it in this process in virtual
//! time, and [`server::Server`] runs it for other processes and virtual machines. [`Model`] lists the built-in
//! device models. [`device`] is the interface for custom ones, and [`toolkit`] has the parts that most NICs share.

#![warn(unreachable_pub, clippy::missing_errors_doc, clippy::missing_panics_doc)]
#![cfg_attr(not(test), deny(clippy::disallowed_methods, clippy::disallowed_types))]

mod address_table;
mod admission;
pub mod cluster;
pub mod control;
pub mod device;
mod emulator;
mod error;
pub mod fault;
mod frame;
mod function;
mod function_table;
mod id;
pub mod models;
mod network;
#[expect(clippy::disallowed_types, reason = "a child process runs in real time")]
pub mod process;
mod report;
#[expect(clippy::disallowed_methods, clippy::disallowed_types, reason = "the server runs in real time")]
pub mod server;
#[expect(clippy::disallowed_types, reason = "the command runs in real time")]
pub mod sim;
mod simulation;
pub mod stats;
pub mod toolkit;
pub mod trace;
mod violation;

pub use cluster::Model;
pub use device::ConfigSpace;
pub use emulator::Firmware;
pub use error::Error;
pub use fault::Fault;
pub use frame::Frame;
pub use id::{FUNCTIONS_PER_NIC, FunctionId, FunctionSelector};
pub use models::myri10g::{Commands, Myri10g};
pub use network::Uplink;
pub use simulation::Simulation;
pub use stats::{Counter, Status};
pub use violation::{Rule, Violation};
