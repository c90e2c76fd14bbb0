//! A kernel-bypass NIC driver.
//!
//! ```no_run
//! use std::time::Duration;
//! use lanai_driver::{Config, Nic};
//!
//! let mut nic = Nic::open(lanai_driver::open("03:00.0")?, &Config::default())?;
//! nic.send_frame(&[0xff; 64])?;
//! while let Some(frame) = nic.receive_frame(Duration::from_secs(1))? {
//!     println!("{} bytes", frame.len());
//! }
//! # Ok::<(), lanai_driver::Error>(())
//! ```
//!
//! [`open`] takes a PCI address, or the name of an emulated NIC such as `nic0`. A [`Nic`] sends and receives
//! [`Packet`]s in bursts, on any supported [`Model`]. A custom driver is built on [`seam`], the hardware abstraction
//! layer. [`pci`] finds real NICs and binds them to VFIO.

#![warn(unreachable_pub, clippy::missing_errors_doc, clippy::missing_panics_doc)]
#![cfg_attr(not(test), deny(clippy::disallowed_methods, clippy::disallowed_types))]

#[expect(clippy::disallowed_methods, reason = "these backends run in real time")]
mod backend;
mod buffer;
mod config;
mod drivers;
pub mod mapping;
pub mod name;
mod nic;
pub mod pci;
pub mod seam;
#[cfg(feature = "smoltcp")]
pub mod smoltcp;

pub use backend::{vfio, vfio_user};
pub use buffer::packet::{Checksum, Packet};
pub use config::{Config, Filter, RSS_KEY};
pub use drivers::model::Model;
pub use drivers::myri10g;
pub use drivers::traits::Capabilities;
pub use lanai_hal::{Error, FailureCause, PollPolicy, Result, ValidationError};
pub use lanai_protocol::ethernet;
pub use lanai_protocol::{BusAddr, MacAddr, Time};
pub use name::{DeviceName, open};
pub use nic::{Nic, PublishedStats, Recovery, Stats};
