//! The configuration space, including the vendor capability that gives indirect access to SRAM.

use lanai_hal::Span;
use lanai_protocol::MacAddr;
use lanai_protocol::myri10g::{ID, bar0};
use lanai_protocol::pci::msix;
use zerocopy::big_endian::U32;

use crate::device::ConfigSpace;

/// The BAR that holds the MSI-X table.
pub(super) const MSIX_BAR: u8 = 2;
pub(super) const MSIX_BAR_SIZE: usize = 1 << 20;
pub(super) const MSIX_VECTOR_COUNT: usize = 64;

// The vendor capability and its registers.
const VENDOR_CAPABILITY: usize = 0xa0;
const MODE_REGISTER: usize = VENDOR_CAPABILITY + 0x10;
const DATA_REGISTER: usize = VENDOR_CAPABILITY + 0x14;
const ADDRESS_REGISTER: usize = VENDOR_CAPABILITY + 0x18;
// Values of the mode register.
const READ_WORDS: u8 = 3;
const LOCATE: u8 = 8;
// Special values of the address register.
const LOCATE_STRINGS: u32 = 3;
const REBOOT_STATUS: u32 = 0xffff_fff0;

pub(super) fn create_config_space(mac: MacAddr) -> ConfigSpace {
    let msix_location = |offset| msix::Location { bar: MSIX_BAR, offset };
    ConfigSpace::ethernet(ID)
        .with_revision(1)
        .with_bar(0, bar0::SIZE, true)
        .with_bar(MSIX_BAR, MSIX_BAR_SIZE, false)
        .with_msi(0x44)
        .with_power_management(0x54)
        .with_express(0x5c, 1, 8)
        .with_vendor_capability(VENDOR_CAPABILITY as u8, &[0; 29])
        .with_register(VENDOR_CAPABILITY + 5, &[], &[0xff; 3]) // EEPROM address
        .with_register(MODE_REGISTER, &[], &[0xff])
        .with_register(ADDRESS_REGISTER, &[], &[0xff; 4])
        .with_msix(0xd0, MSIX_VECTOR_COUNT, msix_location(0), msix_location(0x800))
        .with_error_reporting_and_serial(mac)
}

/// Loads the vendor capability's data register if the configuration write at `offset` is to its address register.
pub(super) fn handle_vendor_write(
    config: &mut ConfigSpace,
    offset: usize,
    sram: Span<'_>,
    reboot_status: u32,
) {
    if !(ADDRESS_REGISTER..ADDRESS_REGISTER + 4).contains(&offset) {
        return;
    }
    let data = match (config.bytes()[MODE_REGISTER], config.read_u32(ADDRESS_REGISTER)) {
        (READ_WORDS, REBOOT_STATUS) => reboot_status,
        (READ_WORDS, address) => sram.get(address as usize, 4).map_or(0, |word| word.read::<U32>(0).get()),
        (LOCATE, LOCATE_STRINGS) => {
            config.set(ADDRESS_REGISTER, &(bar0::STRINGS as u32).to_le_bytes());
            bar0::STRINGS_LEN as u32
        }
        _ => return,
    };
    config.set(DATA_REGISTER, &data.to_le_bytes());
}
