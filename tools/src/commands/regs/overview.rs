//! Decodes the firmware header, the processor and the rings of a function.

use lanai_driver::Error;
use lanai_firmware::stats::QueueStatus;
use lanai_hal::Region;
use lanai_protocol::myri10g::{self, EepromStrings, FirmwareHeader, bar0};
use zerocopy::FromBytes;
use zerocopy::big_endian::U32;

use super::access::RegisterAccess;
use crate::commands::properties::Property;
use crate::error::{CommandError, Result};

const WORD_SIZE: usize = 4;

/// Returns the overview of a function, with at most `max_entries` entries of each ring.
pub(super) fn describe_function(access: &mut RegisterAccess, max_entries: usize) -> Result<Vec<Property>> {
    let (id, mut properties) = access.describe()?;
    if myri10g::IDS.contains(&id) {
        properties.extend(
            describe_firmware(access).unwrap_or_else(|error| vec![("firmware".into(), error.to_string())]),
        );
    }
    if let RegisterAccess::Emulated(function) = access {
        let registers = function.read_processor_registers()?.into_iter();
        properties
            .extend(registers.map(|(name, value)| (format!("processor {name}"), format!("{value:#010x}"))));
        for QueueStatus { name, slots, next, depth, entries, .. } in function.list_queues(max_entries)? {
            let state = format!("{depth} of {slots} slots posted; the NIC reads slot {next} next");
            properties.push((format!("ring {name}"), state));
            properties.extend(entries.into_iter().map(|(slot, entry)| (format!("  slot {slot}"), entry)));
        }
    }
    Ok(properties)
}

fn read_sram<T: FromBytes>(access: &mut RegisterAccess, offset: usize) -> Result<T> {
    if offset >= bar0::SRAM_SIZE || !offset.is_multiple_of(WORD_SIZE) {
        let expected = "a word-aligned offset in SRAM";
        return Err(
            Error::device_protocol("a firmware pointer", format_args!("{offset:#x}"), expected).into()
        );
    }
    let bytes = access.read(Region::Bar(0), offset, WORD_SIZE, size_of::<T>() / WORD_SIZE)?;
    T::read_from_bytes(&bytes).map_err(|_| CommandError::failed("a read of SRAM returned too few bytes"))
}

/// Decodes the firmware header and the EEPROM strings of a Myri-10G.
fn describe_firmware(access: &mut RegisterAccess) -> Result<Vec<Property>> {
    let header_offset = read_sram::<U32>(access, bar0::HEADER_POINTER)?.get() as usize;
    let header: FirmwareHeader = read_sram(access, header_offset)?;
    let strings: [u8; bar0::STRINGS_LEN] = read_sram(access, header.strings_offset.get() as usize)?;
    let (kind, sram_kib) = (header.kind.escape_ascii(), header.sram_size.get() >> 10);
    let layout = format!(
        "at {header_offset:#x}, type \"{kind}\", {sram_kib} KiB of SRAM, strings at {:#x}",
        header.strings_offset
    );
    let mut properties = vec![
        ("firmware".into(), header.version().escape_debug().to_string()),
        ("firmware header".into(), layout),
    ];
    let strings = EepromStrings::parse(&strings);
    properties.extend(strings.0.iter().map(|item| ("EEPROM".into(), item.escape_debug().to_string())));
    Ok(properties)
}
