//! The error of a DMA access.

use std::fmt;

use lanai_protocol::BusAddr;
use lanai_protocol::pci::Access;

use crate::violation::Rule;

/// The reason why a DMA access failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DmaError {
    /// The violated rule.
    pub rule: Rule,
    /// The first inaccessible bus address.
    pub address: BusAddr,
    /// The attempted access.
    pub access: Access,
}

impl fmt::Display for DmaError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let operation = if self.access.contains(Access::WRITE) { "write to" } else { "read from" };
        let reason = match self.rule {
            Rule::BusMasterOff => "bus mastering is off",
            Rule::ForbiddenDma => "the mapping does not permit this access",
            Rule::UnalignedAddress => "the address is not aligned",
            Rule::InjectedFault => "an injected dma-fault or reboot aborted the transfer",
            Rule::StalledClient => "the client did not complete the transfer",
            Rule::UnsharedMemory => "the mapping has no file descriptor",
            _ => "the address is not mapped",
        };
        write!(f, "cannot {operation} {}: {reason}", self.address)
    }
}

impl std::error::Error for DmaError {}
