//! The formats that engines exchange over the network. `docs/wire-format.md` specifies them.

pub mod cm;
pub(crate) mod header;
pub(crate) mod operation;
pub(crate) mod packet;
pub mod record;
