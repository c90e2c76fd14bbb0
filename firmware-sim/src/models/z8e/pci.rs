//! The configuration space, which the emulator and the firmware share.
//!
//! The emulator implements the header, MSI and MSI-X for every model, so it keeps those. The firmware gets the enable
//! bits from them, and its own BAR and message addresses. It answers all other accesses itself.

use std::ops::Range;

use lanai_protocol::myri10g::{ID, IDS, bar0};
use lanai_protocol::pci::{self, msi, msix};

use super::host::{FrameSink, INTERRUPT_ADDRESS};
use super::root_complex::{BAR0_ADDRESS, BAR2_ADDRESS, RootComplex, split_range};
use crate::device::{ConfigSpace, DeviceContext};

// The layout is that of the vendor's firmware.
const MSI_CAPABILITY: usize = 0x44;
const MSIX_CAPABILITY: usize = 0xd0;
const MSIX_TABLE: msix::Location = msix::Location { bar: 2, offset: 0xf_0000 };
const MSIX_PENDING_BITS: msix::Location = msix::Location { bar: 2, offset: 0xf_9000 };
const MSIX_VECTOR_COUNT: usize = 128;
pub(super) const BAR2_SIZE: usize = 1 << 20;
/// The parts of configuration space that the emulator implements.
const EMULATED_RANGES: [Range<usize>; 2] = [0..MSI_CAPABILITY + 16, MSIX_CAPABILITY..MSIX_CAPABILITY + 12];
/// The offset of each 16-bit register that is mirrored to the firmware, the mirrored bits, and the bits that are
/// always set there.
const MIRRORED_REGISTERS: [(usize, u16, u16); 3] = [
    (pci::COMMAND, pci::BUS_MASTER, pci::MEMORY_SPACE),
    (MSI_CAPABILITY + msi::CONTROL, msi::ENABLE, 0),
    (MSIX_CAPABILITY + msix::CONTROL, msix::ENABLE, 0),
];

/// Returns the emulator's part of the configuration space, and defaults for firmware that does not answer.
pub(super) fn create_config_space() -> ConfigSpace {
    ConfigSpace::ethernet(ID)
        .with_subsystem(IDS[1])
        .with_bar(0, bar0::SIZE, true)
        .with_bar(MSIX_TABLE.bar, BAR2_SIZE, false)
        .with_msi(MSI_CAPABILITY as u8)
        .with_power_management(0x54)
        .with_express(0x5c, 1, 8)
        .with_vendor_capability(0x88, &[0; 29])
        .with_msix(MSIX_CAPABILITY as u8, MSIX_VECTOR_COUNT, MSIX_TABLE, MSIX_PENDING_BITS)
        .with_capability(0xe0, 0x03) // vital product data
}

/// Returns the parts of the `len` bytes at `offset` that the firmware implements, each within one word.
fn list_firmware_parts(offset: usize, len: usize) -> impl Iterator<Item = Range<usize>> {
    let is_emulated =
        move |part: &Range<usize>| EMULATED_RANGES.iter().any(|range| range.contains(&(offset + part.start)));
    split_range(offset, len, 4).filter(move |part| !is_emulated(part))
}

/// Replaces the bytes of `data`, which was read at `offset`, for which the firmware is responsible.
pub(super) fn forward_read(root: &mut RootComplex, context: &DeviceContext, offset: usize, data: &mut [u8]) {
    for part in list_firmware_parts(offset, data.len()) {
        let (start, len) = (offset + part.start, part.len());
        if let Some(word) = root.read_config(context, start & !3) {
            data[part].copy_from_slice(&word[start % 4..][..len]);
        }
    }
}

pub(super) fn forward_write(root: &mut RootComplex, context: &DeviceContext, offset: usize, data: &[u8]) {
    for part in list_firmware_parts(offset, data.len()) {
        root.write_config(context, offset + part.start, &data[part]);
    }
}

/// The values that the firmware has in [`MIRRORED_REGISTERS`].
#[derive(Default)]
pub(super) struct MirroredRegisters([u16; MIRRORED_REGISTERS.len()]);

impl MirroredRegisters {
    /// Configures firmware that has just started, as a BIOS would.
    pub(super) fn configure_firmware(root: &mut RootComplex, context: &DeviceContext) -> MirroredRegisters {
        root.read_config(context, pci::VENDOR_ID);
        root.write_config(context, pci::BAR0, &BAR0_ADDRESS.0.to_le_bytes());
        root.write_config(context, pci::BAR0 + 8, &BAR2_ADDRESS.0.to_le_bytes());
        root.write_config(context, MSI_CAPABILITY + 4, &INTERRUPT_ADDRESS.0.to_le_bytes());
        MirroredRegisters::default()
    }

    /// Repeats the configuration if the firmware has lost it. The vendor's firmware implements the function-level reset
    /// itself, and the host's writes that restore the BARs and the message address afterwards reach only the emulator.
    pub(super) fn restore_after_reset(&mut self, root: &mut RootComplex, context: &DeviceContext) {
        // The firmware completes the write that requests the reset before it resets.
        root.run_until_idle(context, FrameSink::Hold);
        let bar_address = root.read_config(context, pci::BAR0).map(|word| u32::from_le_bytes(word) & !0xf);
        if bar_address == Some(0) {
            *self = MirroredRegisters::configure_firmware(root, context);
        }
    }

    /// Passes the changes of the mirrored bits to the firmware. The emulator also changes them without a write.
    #[inline]
    pub(super) fn update(&mut self, root: &mut RootComplex, context: &DeviceContext) {
        for (mirrored, (offset, mask, forced_bits)) in self.0.iter_mut().zip(MIRRORED_REGISTERS) {
            let value = context.config().read_u16(offset) & mask | forced_bits;
            if std::mem::replace(mirrored, value) != value {
                std::hint::cold_path();
                root.write_config(context, offset, &value.to_le_bytes());
                if value == msix::ENABLE && root.answers_requests() {
                    write_msix_table(root, context);
                }
            }
        }
    }
}

/// Fills the firmware's MSI-X table with unmasked vectors. The masks that count are those of the emulator's table.
fn write_msix_table(root: &mut RootComplex, context: &DeviceContext) {
    for vector in 0..MSIX_VECTOR_COUNT {
        let entry = [INTERRUPT_ADDRESS.low(), INTERRUPT_ADDRESS.high(), vector as u32, 0];
        let address = BAR2_ADDRESS + MSIX_TABLE.offset + vector * msix::ENTRY_SIZE;
        for (index, word) in entry.into_iter().enumerate() {
            root.write_memory(context, address + 4 * index, &word.to_le_bytes());
        }
    }
    // A read returns only after the posted writes have been handled.
    root.read_config(context, pci::VENDOR_ID);
}
