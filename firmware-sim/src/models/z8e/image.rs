//! The firmware image that the chip boots.

use std::path::Path;

use lanai_hal::image_file::{DEFAULT_FIRMWARE_DIRECTORY, find_image, read_file};
use lanai_hal::{Error, Result};
use lanai_z8e::elf;

const DEFAULT_IMAGE_NAME: &str = "myri10ge_eth_z8e.dat";

/// Returns the bytes for address 0 of the SRAM from the file at `path`. The file can be compressed, and is either
/// those bytes or an ELF object from `clang --target=lanai`.
///
/// # Errors
///
/// [`Error::Invalid`] if the file cannot be read, decompressed or linked, or is empty or too long.
pub fn load_image(path: &Path) -> Result<Vec<u8>> {
    let to_error = |cause: &dyn std::fmt::Display| {
        Error::invalid_input(format!("cannot load the firmware image {}: {cause}", path.display()))
    };
    let content = read_file(path).map_err(|error| to_error(&error))?;
    if content.is_empty() {
        return Err(to_error(&"the file is empty"));
    }
    if elf::is_elf(&content) {
        return elf::link(&content).map(|image| image.bytes).map_err(|error| to_error(&error));
    }
    Ok(content)
}

/// Returns the vendor's Ethernet firmware, from the directories in which Linux looks for it.
pub(in crate::models) fn load_default_image() -> Result<Vec<u8>> {
    find_image(Path::new(DEFAULT_FIRMWARE_DIRECTORY), DEFAULT_IMAGE_NAME).ok_or_else(|| {
        Error::invalid_input(format!(
            "the z8e model needs a firmware image, and {DEFAULT_FIRMWARE_DIRECTORY} has no usable \
             {DEFAULT_IMAGE_NAME}; install Debian's package firmware-myricom, or name a file with --firmware"
        ))
    })
}
