//! Identifiers of NICs and PCI functions.

use std::fmt;

use lanai_protocol::MacAddr;
use serde::{Deserialize, Serialize};

/// The number of PCI functions on each NIC.
pub const FUNCTIONS_PER_NIC: usize = MacAddr::FUNCTIONS_PER_NODE;

/// One PCI function of one NIC, displayed as `nic3.2`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FunctionId {
    /// Zero-based index of the NIC.
    pub nic: usize,
    /// Function number, below [`FUNCTIONS_PER_NIC`].
    pub function: u8,
}

impl FunctionId {
    /// Returns the identifiers of all functions of `nic`, connected or not, in ascending order.
    pub(crate) fn all_on_nic(nic: usize) -> impl Iterator<Item = FunctionId> {
        (0..FUNCTIONS_PER_NIC as u8).map(move |function| FunctionId { nic, function })
    }
}

impl fmt::Display for FunctionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("nic{}.{}", self.nic, self.function))
    }
}

/// Selects one function of a NIC, or all of them. A NIC index and a [`FunctionId`] both convert to this type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FunctionSelector {
    /// Zero-based index of the NIC.
    pub nic: usize,
    /// Function number, or `None` for all functions.
    pub function: Option<u8>,
}

impl FunctionSelector {
    /// Returns whether the function `id` is selected.
    pub fn matches(self, id: FunctionId) -> bool {
        self.nic == id.nic && self.function.is_none_or(|function| function == id.function)
    }

    /// Returns the selected functions, connected or not.
    pub(crate) fn functions(self) -> impl Iterator<Item = FunctionId> {
        FunctionId::all_on_nic(self.nic).filter(move |id| self.matches(*id))
    }
}

impl From<usize> for FunctionSelector {
    fn from(nic: usize) -> FunctionSelector {
        FunctionSelector { nic, function: None }
    }
}

impl From<FunctionId> for FunctionSelector {
    fn from(id: FunctionId) -> FunctionSelector {
        FunctionSelector { nic: id.nic, function: Some(id.function) }
    }
}

impl fmt::Display for FunctionSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.function {
            Some(function) => FunctionId { nic: self.nic, function }.fmt(f),
            None => write!(f, "nic{}", self.nic),
        }
    }
}
