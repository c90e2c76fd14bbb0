//! Power-on state, and the handoff to a firmware image that the host has loaded.
//!
//! The model validates a loaded image, and uses its version string to select the firmware's variant.

use lanai_hal::Span;
use lanai_protocol::MacAddr;
use lanai_protocol::myri10g::{
    BootRequest, EepromStrings, FirmwareHeader, ImageError, ReceiveEntry, SAFE_SEND_BOUNDARY, bar0, extension,
};
use zerocopy::IntoBytes;
use zerocopy::big_endian::U32;

use super::sram;
use crate::device::DeviceContext;

/// The version at power-on. Drivers enable every feature for version 1.4.37 and later.
pub(super) const BUILT_IN_VERSION: &str = "1.4.57 -P- lanai";
/// The marker of firmware for unaligned PCIe completions, which has the smaller send boundary.
const UNALIGNED_MARKER: &str = "-P-";
// The version suffixes of Myricom's images.
const SINGLE_SLICE_SUFFIX: &str = "myri10ge firmware";
const RSS_SUFFIX: &str = "myri10ge ndis firmware";

/// The properties that differ between firmware images.
#[derive(Clone, Copy)]
pub(super) struct FirmwareVariant {
    /// A power of two. No send buffer may cross a multiple of it.
    pub(super) send_boundary: usize,
    /// The firmware implements the slice and RSS commands.
    pub(super) supports_slices: bool,
    pub(super) send_slot_count: usize,
    /// The slots of each receive ring. A completion ring normally has twice as many.
    pub(super) receive_slot_count: usize,
}

impl FirmwareVariant {
    pub(super) fn from_version(version: &str) -> FirmwareVariant {
        let supports_slices = !version.ends_with(SINGLE_SLICE_SUFFIX);
        FirmwareVariant {
            send_boundary: SAFE_SEND_BOUNDARY * if version.contains(UNALIGNED_MARKER) { 1 } else { 2 },
            supports_slices,
            send_slot_count: if version.ends_with(RSS_SUFFIX) { 2048 } else { 1024 },
            receive_slot_count: if supports_slices { 1024 } else { 512 },
        }
    }

    pub(super) fn receive_ring_bytes(self) -> usize {
        self.receive_slot_count * size_of::<ReceiveEntry>()
    }
}

#[derive(Debug, thiserror::Error)]
pub(super) enum HandoffError {
    #[error("the image of {len} bytes at {offset:#x} is outside the SRAM")]
    OutOfBounds { offset: usize, len: usize },
    #[error(transparent)]
    InvalidImage(#[from] ImageError),
}

/// Writes the firmware header and the EEPROM strings to `memory`.
pub(super) fn write_boot_data(memory: Span<'_>, mac: MacAddr, version: &str) {
    let [.., high, middle, low] = mac.0;
    let strings = EepromStrings(vec![
        format!("MAC={mac}"),
        format!("SN={}", 1 + u32::from_be_bytes([0, high, middle, low])),
        "PC=10G-PCIE-8B-C".into(),
        format!("{}=1", extension::EEPROM_KEY),
    ]);
    let header = FirmwareHeader {
        sram_size: (bar0::SRAM_SIZE as u32).into(),
        strings_offset: (bar0::STRINGS as u32).into(),
        strings_len: (bar0::STRINGS_LEN as u32).into(),
        ..FirmwareHeader::new(version)
    };
    memory.write(bar0::HEADER_POINTER, &U32::new(sram::HEADER as u32));
    memory.write_bytes(sram::HEADER, header.as_bytes());
    memory.write_bytes(bar0::STRINGS, &strings.to_bytes());
}

/// Returns the version of the image in `memory` that the handoff `request` specifies.
pub(super) fn read_image_version(memory: Span<'_>, request: &BootRequest) -> Result<String, HandoffError> {
    let [offset, len, ..] = request.arguments.map(|word| word.get() as usize);
    let image = offset
        .checked_sub(BootRequest::IMAGE_SKIP)
        .and_then(|start| memory.at(0, bar0::SRAM_SIZE).get(start, len + BootRequest::IMAGE_SKIP))
        .ok_or(HandoffError::OutOfBounds { offset, len })?;
    Ok(FirmwareHeader::from_image(&image.to_vec())?.version())
}

/// Writes the confirmation word of a handoff or keep-alive `request`.
pub(super) fn confirm_request(context: &DeviceContext, request: &BootRequest) {
    let result = context.dma().write_word(request.confirmation_address(), request.confirmation.to_bytes());
    context.check_dma(result, "the confirmation of a boot request");
}
