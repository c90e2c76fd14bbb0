//! The interface between the library and the engine: two rings in shared memory, their entries, and the rules that
//! both sides apply. `docs/wire-format.md` specifies it.

pub(crate) mod budget;
pub(crate) mod coalesce;
pub(crate) mod entry;
pub mod event;
pub(crate) mod field;
pub(crate) mod overflow;
pub mod ring;
pub mod work;

/// The firmware extension command that starts the engine. Its arguments are the low and the high half of the bus
/// address of [`ring::SHARED_BYTES`] zeroed bytes. A reset of the function stops the engine.
pub const ATTACH_COMMAND: u32 = 0x5649_0010;
