//! Groups of ports, and collective operations on them.
//!
//! All members must make the same collective calls in the same order. Each call blocks; [`Group::start`] and the
//! `start_*` methods run calls on the group's worker thread and return a [`Handle`]. A [`GroupError`] closes the group.
//!
//! ```no_run
//! use lanai_userlib::group::{Group, GroupOptions, Sum};
//! use lanai_userlib::{Adapter, PortAddr};
//!
//! # fn run(members: &[PortAddr]) -> lanai_userlib::Result<()> {
//! let port = Adapter::open("nic0")?.port(1)?;
//! let group = Group::create(port, members, GroupOptions::default())?;
//! let mut totals = [1.0, group.rank() as f64];
//! group.all_reduce(&mut totals, Sum)?;
//! # Ok(()) }
//! ```

mod api;
mod bootstrap;
mod collectives;
mod context;
mod creation;
mod element;
pub(crate) mod error;
mod exchange;
mod executor;
mod firmware;
mod host_executor;
mod members;
mod nonblocking;
mod offload;
mod options;
mod point_to_point;
mod selection;
mod worker;
mod workspace;

pub use api::Group;
pub use element::{Array, Element, Number, Operator, Own};
pub use error::{AdapterFailure, GroupError};
pub use lanai_transport::collective::Reducer::{self, And, Max, Min, Or, Product, Sum, Xor};
pub use lanai_transport::collective::{Algorithm, Call, MAX_MEMBERS, Operation, Site};
pub use options::GroupOptions;
pub use point_to_point::Received;
pub use worker::Handle;
