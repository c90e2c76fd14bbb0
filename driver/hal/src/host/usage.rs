//! The ways in which the host can be using a PCI function.

use std::net::IpAddr;

use crate::PciAddress;

/// The host's use of a function. It displays as a predicate that follows the function's address.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HostUsage {
    /// The function's network interface is up with an IP address.
    #[error("is {interface}, which is up with the address {ip}")]
    InterfaceUp {
        /// The interface, and any VLAN, bond or bridge between it and `ip`.
        interface: String,
        /// One of the addresses.
        ip: IpAddr,
    },
    /// The interface is in another network namespace, so its state is not visible.
    #[error("has its interface in another network namespace")]
    OtherNamespace,
    /// The function has a driver and is not a NIC: a disk or display controller, for example.
    #[error("is not a network card, and the host may depend on it")]
    NonNetworkDevice,
    /// The function is assigned to a process or a virtual machine.
    #[error("is bound to vfio-pci")]
    Vfio,
    /// An SR-IOV virtual function of this physical function is in use.
    #[error("would lose its SR-IOV virtual function {address}, which {usage}")]
    VirtualFunction {
        /// The virtual function.
        address: PciAddress,
        /// The use of the virtual function.
        usage: Box<HostUsage>,
    },
}
