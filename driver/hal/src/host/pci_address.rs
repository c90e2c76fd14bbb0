//! The address of a PCI function.

use std::fmt;
use std::str::FromStr;

/// A domain, bus, device and function number, written `0000:03:00.0`. The domain is optional in text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PciAddress {
    domain: u32,
    bus: u8,
    device: u8,
    function: u8,
}

/// The error for text that is not a PCI address.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a PCI address such as 0000:03:00.0")]
pub struct InvalidPciAddress(String);

impl FromStr for PciAddress {
    type Err = InvalidPciAddress;

    fn from_str(text: &str) -> Result<PciAddress, InvalidPciAddress> {
        let parse = || {
            let mut parts = text.trim().rsplitn(3, ':');
            let (device, function) = parts.next()?.split_once('.')?;
            Some(PciAddress {
                bus: u8::from_str_radix(parts.next()?, 16).ok()?,
                domain: u32::from_str_radix(parts.next().unwrap_or("0"), 16).ok()?,
                device: u8::from_str_radix(device, 16).ok().filter(|&device| device < 32)?,
                function: function.parse().ok().filter(|&function| function < 8)?,
            })
        };
        parse().ok_or_else(|| InvalidPciAddress(text.into()))
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let PciAddress { domain, bus, device, function } = self;
        f.pad(&format!("{domain:04x}:{bus:02x}:{device:02x}.{function}"))
    }
}
