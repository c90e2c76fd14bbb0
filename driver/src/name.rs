//! Device names, and the selection of a backend from them.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use lanai_hal::Device;
use lanai_hal::socket_directory::{default_socket_directory, nic_socket_name, parse_nic_socket_name};

use crate::backend::vfio_user::Client;
use crate::pci::PciAddress;
use crate::{Error, Result};

/// A parsed device name, as the `lanai` command and [`open`] accept it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeviceName {
    /// A real NIC, such as `0000:03:00.0`.
    Pci(PciAddress),
    /// The socket of any vfio-user server: a path with a slash, or one that ends in `.sock`.
    Socket(PathBuf),
    /// `nic3`: the socket of that NIC in the [default directory](default_socket_directory).
    Nic(usize),
    /// `nic3.2`: function 2 of that NIC, which a driver has opened. Tools can inspect it, but it cannot be opened
    /// again.
    Function(usize, u8),
}

/// The location of an emulated NIC.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EmulatedNic {
    /// The socket directory of the firmware process.
    pub directory: PathBuf,
    /// The NIC's index in that process.
    pub nic: usize,
    /// The function index, if the name has one.
    pub function: Option<u8>,
}

impl DeviceName {
    /// Opens the device. An emulated NIC allocates a separate PCI function for each call.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a [`DeviceName::Function`], [`Error::Host`] if the host is not set up for a real
    /// NIC, [`Error::System`] if no server listens on the socket, or [`Error::Refused`] if it has no free function.
    pub fn open(&self) -> Result<Arc<dyn Device>> {
        let connect = |path: &Path| Ok(Arc::new(Client::connect(path, self.to_string())?) as Arc<dyn Device>);
        match self {
            DeviceName::Pci(address) => crate::backend::vfio::open(*address),
            DeviceName::Socket(path) => connect(path),
            DeviceName::Nic(nic) => connect(&default_socket_directory()?.join(nic_socket_name(*nic))),
            DeviceName::Function(nic, _) => Err(Error::invalid_argument(
                "the device",
                format_args!("{self}, a function that belongs to the driver that opened it"),
                format_args!("nic{nic}, which allocates a new function"),
            )),
        }
    }

    /// Returns the location of the NIC, or `None` if the name is not that of a NIC in a firmware process.
    ///
    /// # Errors
    /// Those of [`default_socket_directory`].
    pub fn resolve_emulated(&self) -> Result<Option<EmulatedNic>> {
        let in_default_directory =
            |nic, function| Ok(Some(EmulatedNic { directory: default_socket_directory()?, nic, function }));
        match self {
            DeviceName::Pci(_) => Ok(None),
            DeviceName::Socket(path) => {
                let nic = path.file_name().and_then(|name| parse_nic_socket_name(name.to_str()?));
                Ok(nic.map(|nic| EmulatedNic { directory: path.with_file_name(""), nic, function: None }))
            }
            DeviceName::Nic(nic) => in_default_directory(*nic, None),
            DeviceName::Function(nic, function) => in_default_directory(*nic, Some(*function)),
        }
    }
}

impl FromStr for DeviceName {
    type Err = Error;

    fn from_str(text: &str) -> Result<DeviceName> {
        if text.contains('/') || text.ends_with(".sock") {
            return Ok(DeviceName::Socket(text.into()));
        }
        let lower = text.trim().to_ascii_lowercase();
        let name = match lower.strip_prefix("nic").map(|number| (number, number.split_once('.'))) {
            Some((nic, None)) => nic.parse().ok().map(DeviceName::Nic),
            Some((_, Some((nic, function)))) => nic
                .parse()
                .ok()
                .zip(function.parse().ok())
                .map(|(nic, index)| DeviceName::Function(nic, index)),
            None => lower.parse().ok().map(DeviceName::Pci),
        };
        name.ok_or_else(|| {
            Error::invalid_argument(
                "the device name",
                format_args!("{text:?}"),
                "a PCI address (0000:03:00.0), an emulated NIC (nic0) or the path of a socket (./nic0.sock)",
            )
        })
    }
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            DeviceName::Pci(address) => address.fmt(f),
            DeviceName::Socket(path) => path.display().fmt(f),
            DeviceName::Nic(nic) => f.pad(&format!("nic{nic}")),
            DeviceName::Function(nic, function) => f.pad(&format!("nic{nic}.{function}")),
        }
    }
}

/// Opens the device called `name`: a PCI address, a socket path, or an emulated NIC such as `nic3`.
///
/// # Errors
/// [`Error::Invalid`] if `name` has none of these forms, and those of [`DeviceName::open`].
pub fn open(name: &str) -> Result<Arc<dyn Device>> {
    name.parse::<DeviceName>()?.open()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_distinguishes_device_name_kinds() {
        let name = |text: &str| text.parse::<DeviceName>().ok();
        assert_eq!(name("NIC3"), Some(DeviceName::Nic(3)));
        assert_eq!(name("nic3.2"), Some(DeviceName::Function(3, 2)));
        assert_eq!(name("nic3.sock"), Some(DeviceName::Socket("nic3.sock".into())));
        assert_eq!([name("eth0"), name("nic"), name("nic1.x"), name("")], [None, None, None, None]);
    }

    #[test]
    fn resolve_emulated_returns_directory_and_index_of_socket_path() {
        let resolved = DeviceName::Socket("/run/lab/nic7.sock".into()).resolve_emulated().unwrap();
        assert_eq!(resolved, Some(EmulatedNic { directory: "/run/lab".into(), nic: 7, function: None }));
    }
}
