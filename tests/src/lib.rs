//! Emulated clusters for tests, in the test's process or in a separate firmware process.
//!
//! ```
//! use std::time::Duration;
//! use lanai_harness::{Counter, Setup};
//!
//! Setup::new(2).on_each_backend(|testbed| {
//!     let (mut sender, mut receiver) = (testbed.nic(0), testbed.nic(1));
//!     sender.send_frame(&[0xff; 64]).unwrap();
//!     assert!(receiver.receive_frame(Duration::from_secs(10)).unwrap().is_some());
//!     assert_eq!(testbed.total(Counter::ReceivedFrames), 1);
//! });
//! ```
//!
//! The methods of a [`Testbed`] panic on errors, and dropping it fails the test if the firmware has reported a
//! [`Violation`] of a [`Rule`] of the driver interface.
//! [`FirmwareProcess`] and [`Simulation`] return errors instead.

#![warn(unreachable_pub, clippy::missing_errors_doc, clippy::missing_panics_doc)]

mod child;
pub mod mapper;
mod panic_report;
mod process;
mod setup;
mod testbed;
mod thread;

pub use lanai_firmware::{
    Counter, Fault, FunctionId, FunctionSelector, Model, Rule, Simulation, Status, Violation,
};
pub use process::FirmwareProcess;
pub use setup::{Backend, Setup};
pub use testbed::Testbed;
