//! The Myri-10G driver. [`Card`] is its firmware and command layer, which tools and custom drivers can use alone.
//!
//! `docs/myri10g.md` describes the interface.

mod card;
mod ethernet;
mod extension;
mod fifo;
mod receive;
mod send;
mod slice;
mod tokens;

pub use card::{Card, DmaRates};
pub(crate) use ethernet::start;
pub use extension::Extension;
