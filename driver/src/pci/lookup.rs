//! Resolves a PCI address or a network interface name to a function.

use lanai_hal::shell::locate_lanai;

use super::{Function, Host, HostSetupError, PciAddress};

/// The reason that a name does not identify one function.
#[derive(Debug, thiserror::Error)]
pub enum LookupError {
    /// The name is the address of no function.
    #[error(transparent)]
    Address(#[from] HostSetupError),
    /// The name is neither an address nor an interface.
    #[error(
        "{0:?} is not a PCI address such as 0000:03:00.0, nor the network interface of a PCI function; \
         run `{lanai} list` to see both",
        lanai = locate_lanai()
    )]
    UnknownName(String),
    /// The kernel reused the interface name of a function that is bound to `vfio-pci`.
    #[error("interface name {name:?} matches both {} and {}; give a PCI address", addresses[0], addresses[1])]
    AmbiguousName {
        /// The interface name.
        name: String,
        /// Two functions that have or had `name`.
        addresses: [PciAddress; 2],
    },
}

impl Host {
    /// Finds the function that `name` identifies: a PCI address, the name of its network interface, or the name
    /// that the interface had before `lanai bind` removed it.
    ///
    /// # Errors
    /// If `name` matches no function, or several.
    pub fn find_function(&self, name: &str) -> Result<Function, LookupError> {
        if let Ok(address) = name.parse() {
            return Ok(self.function(address)?);
        }
        let mut matches = self.functions().into_iter().filter(|function| {
            let names = if function.is_bound() { function.saved_interfaces() } else { function.interfaces() };
            names.iter().any(|interface| interface == name)
        });
        match (matches.next(), matches.next()) {
            (None, _) => Err(LookupError::UnknownName(name.into())),
            (Some(function), None) => Ok(function),
            (Some(first), Some(second)) => Err(LookupError::AmbiguousName {
                name: name.into(),
                addresses: [first.address(), second.address()],
            }),
        }
    }
}
