//! Firmware images, the header of the running firmware, and the EEPROM strings.

use std::ffi::CStr;

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::bar0;
use crate::{BusAddr, MacAddr};

/// The reason that firmware cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ImageError {
    /// The image's length is too small for a header pointer, or too large for the staging area.
    #[error("{0} bytes is not the size of a firmware image")]
    Size(usize),
    /// The header pointer is unaligned or outside the image.
    #[error("there is no firmware header at {0:#x}")]
    NoHeader(usize),
    /// The firmware type is not Ethernet.
    #[error("the firmware's type is {0:?}, not Ethernet")]
    NotEthernet(String),
    /// The interface version is not 1.4.
    #[error("the firmware's version is {0:?}, not 1.4")]
    Version(String),
    /// A 1.4 release before [`FirmwareHeader::MIN_PATCH_VERSION`].
    #[error(
        "the firmware's version is {0:?}, but the driver needs 1.4.{min} or later",
        min = FirmwareHeader::MIN_PATCH_VERSION
    )]
    TooOld(String),
}

/// The header of a firmware image, and of the running firmware in SRAM.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct FirmwareHeader {
    /// The length of the header in bytes.
    pub len: U32,
    /// The firmware type: [`FirmwareHeader::ETHERNET`].
    pub kind: [u8; 4],
    /// NUL-terminated text that starts with `major.minor.patch`.
    pub version: [u8; 128],
    /// A pointer that only the firmware uses.
    pub private: U32,
    /// The SRAM size in bytes, which the running firmware sets.
    pub sram_size: U32,
    /// The offset of the EEPROM strings, which the running firmware sets.
    pub strings_offset: U32,
    /// The length of the EEPROM strings, which the running firmware sets.
    pub strings_len: U32,
    /// The boot stage, and three PCIe and board options.
    pub switches: [u8; 4],
    /// The address of the counters, and the copy block information.
    pub blocks: [U32; 2],
    /// The handoff id and capabilities.
    pub handoff: [U16; 2],
    /// The MSI-X table's address, the BSS address, feature bits and the EEPROM header's address.
    pub addresses: [U32; 4],
    /// The LED pattern and its default.
    pub leds: [U32; 2],
}

fn decode_c_string(bytes: &[u8]) -> String {
    String::from_utf8_lossy(CStr::from_bytes_until_nul(bytes).map_or(bytes, CStr::to_bytes)).into_owned()
}

impl FirmwareHeader {
    /// The type of Ethernet firmware.
    pub const ETHERNET: [u8; 4] = *b"ETH ";
    /// The oldest 1.4 release that the driver runs. Earlier ones have bugs in broadcast filtering and in TSO
    /// behind a VLAN tag, or lack commands.
    pub const MIN_PATCH_VERSION: u32 = 37;
    /// The largest image that fits the staging area, in bytes.
    pub const MAX_IMAGE_LEN: usize = bar0::STRINGS - bar0::STAGING - 1;

    /// Creates the header of an Ethernet firmware image with `version`.
    pub fn new(version: &str) -> FirmwareHeader {
        let mut header = FirmwareHeader::new_zeroed();
        (header.len, header.kind) = ((size_of::<FirmwareHeader>() as u32).into(), FirmwareHeader::ETHERNET);
        header.version[..127].iter_mut().zip(version.bytes()).for_each(|(to, from)| *to = from);
        header
    }

    /// Returns the header of `image`.
    ///
    /// # Errors
    /// If the length of `image` or its header pointer is invalid, and those of [`FirmwareHeader::check_interface`].
    pub fn from_image(image: &[u8]) -> Result<FirmwareHeader, ImageError> {
        let pointer = image.get(bar0::HEADER_POINTER..).and_then(|rest| U32::read_from_prefix(rest).ok());
        let pointer = pointer.filter(|_| image.len() <= FirmwareHeader::MAX_IMAGE_LEN);
        let offset = pointer.ok_or(ImageError::Size(image.len()))?.0.get() as usize;
        let header = image.get(offset..).and_then(|rest| FirmwareHeader::read_from_prefix(rest).ok());
        let (header, _) = header.filter(|_| offset.is_multiple_of(4)).ok_or(ImageError::NoHeader(offset))?;
        header.check_interface()?;
        Ok(header)
    }

    /// Checks that this is Ethernet firmware of version 1.4.
    ///
    /// # Errors
    /// [`ImageError::NotEthernet`] or [`ImageError::Version`].
    pub fn check_interface(&self) -> Result<(), ImageError> {
        if self.kind != FirmwareHeader::ETHERNET {
            return Err(ImageError::NotEthernet(decode_c_string(&self.kind)));
        }
        self.version.starts_with(b"1.4.").then_some(()).ok_or_else(|| ImageError::Version(self.version()))
    }

    /// Checks that the driver can run this firmware.
    ///
    /// # Errors
    ///
    /// Those of [`FirmwareHeader::check_interface`], and [`ImageError::TooOld`].
    pub fn check_supported(&self) -> Result<(), ImageError> {
        self.check_interface()?;
        let version = self.version();
        let patch = version.split(|character: char| !character.is_ascii_digit()).nth(2);
        match patch.and_then(|digits| digits.parse().ok()) {
            Some(FirmwareHeader::MIN_PATCH_VERSION..) => Ok(()),
            _ => Err(ImageError::TooOld(version)),
        }
    }

    /// Returns the version text.
    pub fn version(&self) -> String {
        decode_c_string(&self.version)
    }
}

/// The contents of a boot mailbox.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct BootRequest {
    confirm_high: U32,
    confirm_low: U32,
    /// The value that the NIC writes to the confirmation address.
    pub confirmation: U32,
    /// For a handoff: the source, length, destination and entry point. For keep-alive reads: the high and low words of
    /// their target, and 1 to enable or 0 to disable them.
    pub arguments: [U32; 4],
    padding: [U32; 9],
}

impl BootRequest {
    /// The number of bytes at the start of an image that the handoff does not copy.
    pub const IMAGE_SKIP: usize = 8;

    /// Creates a request that the NIC confirms by writing all ones to `confirmation_address`.
    pub fn new(confirmation_address: BusAddr, arguments: [u32; 4]) -> BootRequest {
        BootRequest {
            confirm_high: confirmation_address.high().into(),
            confirm_low: confirmation_address.low().into(),
            confirmation: U32::MAX_VALUE,
            arguments: arguments.map(U32::new),
            padding: Default::default(),
        }
    }

    /// Returns the bus address of the confirmation word.
    pub fn confirmation_address(&self) -> BusAddr {
        BusAddr::from_halves(self.confirm_high.get(), self.confirm_low.get())
    }
}

/// The `KEY=value` items in the NIC's EEPROM.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EepromStrings(pub Vec<String>);

impl EepromStrings {
    /// Parses the NUL-terminated items in `bytes`, up to the first empty one.
    pub fn parse(bytes: &[u8]) -> EepromStrings {
        EepromStrings(
            bytes.split(|byte| *byte == 0).take_while(|item| !item.is_empty()).map(decode_c_string).collect(),
        )
    }

    /// Returns the items in their SRAM format, truncated to fit.
    pub fn to_bytes(&self) -> [u8; bar0::STRINGS_LEN] {
        let mut bytes = [0; bar0::STRINGS_LEN];
        let items = self.0.iter().flat_map(|item| item.bytes().chain([0]));
        bytes[..bar0::STRINGS_LEN - 2].iter_mut().zip(items).for_each(|(to, from)| *to = from);
        bytes
    }

    /// Returns the value of `key`.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.iter().find_map(|item| item.strip_prefix(key)?.strip_prefix('='))
    }

    /// Returns the NIC's factory MAC address.
    pub fn mac(&self) -> Option<MacAddr> {
        self.get("MAC")?.parse().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn check_supported_accepts_only_1_4_37_or_a_later_1_4() {
        let is_supported = |version| FirmwareHeader::new(version).check_supported().is_ok();
        assert_eq!(["1.4.37", "1.4.57 -P- 2013", "1.4.100a"].map(is_supported), [true; 3]);
        assert_eq!(["1.4.36", "1.4.4", "1.4. 57", "1.4.", "1.5.57"].map(is_supported), [false; 5]);
    }
}
