//! The C entry points, and the operation tables through which libfabric calls them.
//!
//! # Safety
//! Every `extern "C"` function here relies on the *call contract*, which is what libfabric's manual requires of the
//! application:
//! - an object pointer is an open object of the class whose operation table contains the function;
//! - other pointers are valid for their type and length, or null where the manual allows that;
//! - a transfer's buffers belong to the provider until it completes, and registered memory stays valid until its
//!   region is closed.

mod av;
mod cq;
mod domain;
mod ep;
mod eq;
mod fabric;
mod getinfo;
mod mr;
mod msg;
mod object;
pub(crate) mod provider;
mod returns;
mod rma;
mod tagged;
mod transfer;
