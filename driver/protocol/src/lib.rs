//! The definitions that a host and a NIC share: registers, descriptors and messages. It has no I/O and no clock.
//!
//! ```
//! use lanai_protocol::BusAddr;
//! use lanai_protocol::ethernet::Offload;
//! use lanai_protocol::myri10g::build_descriptors;
//!
//! // No buffer may cross a multiple of 2,048, so this frame needs two descriptors.
//! let mut lens = Vec::new();
//! build_descriptors(BusAddr(2000), 100, Offload::None, &mut |descriptor| lens.push(descriptor.len.get()))?;
//! assert_eq!(lens, [48, 52]);
//! # Ok::<(), lanai_protocol::myri10g::OddHeaderSplit>(())
//! ```
//!
//! [`myri10g`] and [`intel`] are the interfaces of NICs, and [`vfio_user`] is the protocol for access to an emulated
//! device.

#![warn(unreachable_pub, clippy::missing_errors_doc, clippy::missing_panics_doc)]
#![forbid(unsafe_code)]
#![cfg_attr(not(test), deny(clippy::disallowed_methods, clippy::disallowed_types))]

mod address;
pub mod checksum;
mod class;
mod deadline;
pub mod ethernet;
pub mod intel;
pub mod mapping;
pub mod myri10g;
pub mod pci;
mod time;
pub mod vfio_user;
pub mod virtio;

pub use address::{BusAddr, InvalidMac, MacAddr};
pub use class::Class;
pub use deadline::{Deadline, measure_suspension};
pub use time::Time;
