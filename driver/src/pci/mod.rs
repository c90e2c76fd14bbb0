//! The host's PCI functions: their addresses, their configuration space, and their binding to `vfio-pci`.

mod binding;
mod checks;
mod config;
mod lookup;
mod sysfs;
#[cfg(test)]
mod tests;
mod usage;
mod virtio;

pub use binding::{BindError, BindOptions, BindPlan, BindStep};
pub use checks::query_memlock_limit;
pub use config::{BarKind, BarRegister, Capability, ConfigSpace, LinkRate, PciLink};
pub use lanai_hal::shell::{locate_lanai, quote_word};
pub use lanai_hal::{GroupMember, HostSetupError, HostUsage, InvalidPciAddress, PciAddress};
pub use lookup::LookupError;
pub use sysfs::{Function, Host, VFIO_DRIVER};
pub use virtio::find_virtio_capability;
