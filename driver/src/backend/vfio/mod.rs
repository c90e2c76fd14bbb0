//! The backend for real NICs, which accesses a PCI function through the kernel's VFIO.

mod device;
mod domain;
mod handle;
mod ioctl;

use std::sync::Arc;

use lanai_hal::Device;

use crate::Result;
use crate::pci::{Host, PciAddress};

/// Opens a function that is bound to `vfio-pci`.
///
/// When the kernel removes or unbinds the function, it is released immediately, even while the program still holds
/// it. Calls then fail with [`Error::Gone`](crate::Error::Gone).
///
/// # Errors
/// A [`HostSetupError`](crate::pci::HostSetupError) that includes the fix, if the host is not set up or another process
/// has the function open.
pub fn open(address: PciAddress) -> Result<Arc<dyn Device>> {
    let function = Host::default().function(address)?;
    match function.find_setup_errors().into_iter().next() {
        Some(error) => Err(error.into()),
        None => Ok(Arc::new(device::KernelDevice::open(&function)?)),
    }
}
