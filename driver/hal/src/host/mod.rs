//! The host configuration errors that [`Error::Host`](crate::Error::Host) carries, and the types in them.

pub(crate) mod pci_address;
pub(crate) mod setup_error;
pub mod shell;
pub(crate) mod usage;
