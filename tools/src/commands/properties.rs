//! Describes a PCI function as a list of named properties, for `lanai info` and `lanai regs`.

use std::io::{self, Write};

use lanai_driver::Model;
use lanai_driver::pci::ConfigSpace;
use lanai_hal::{Device, PciId};
use serde_json::json;

use crate::error::{CommandError, Result};
use crate::report::Reporter;

/// Number of base address registers in a type 0 configuration header.
pub(crate) const BAR_COUNT: u8 = 6;

/// The name and the value of one output row.
pub(crate) type Property = (String, String);

pub(crate) fn print_properties(properties: Vec<Property>, reporter: Reporter) -> Result<()> {
    for (name, value) in properties {
        if reporter.json {
            reporter.print_json(&json!({ "name": name, "value": value }))?;
        } else {
            writeln!(io::stdout(), "{name:<17} {value}")?;
        }
    }
    Ok(())
}

/// Returns the vendor and device IDs in `config`. Fails if they show that the device has been removed.
pub(crate) fn read_present_id(config: &ConfigSpace) -> Result<PciId> {
    match (config.u16(0), config.u16(2)) {
        (u16::MAX, _) => {
            Err(CommandError::failed("the device has been removed: its vendor ID reads as 0xffff"))
        }
        (vendor, device) => Ok(PciId { vendor, device }),
    }
}

/// Decodes `config`. `bar_size` returns the size in bytes of the BAR with the given index.
pub(crate) fn describe_config_space(
    id: PciId,
    config: &ConfigSpace,
    bar_size: &dyn Fn(usize) -> u64,
) -> Vec<Property> {
    let join_names = |names: Vec<&str>| if names.is_empty() { "none".into() } else { names.join(", ") };
    let model = Model::from_id(id).map_or("not supported by lanai".into(), |model| model.to_string());
    let mut properties: Vec<Property> = vec![
        ("id".into(), format!("{id}, revision {}, class {:04x}", config.revision(), config.class())),
        ("model".into(), model),
        ("enabled".into(), join_names(config.command_bits())),
    ];
    for bar in config.bars() {
        let size = bar_size(bar.index);
        if size > 0 {
            let location = if bar.address == 0 { String::new() } else { format!(" at {:#x}", bar.address) };
            let prefetchable = if bar.prefetchable { ", prefetchable" } else { "" };
            let text = format!("{} of {}{location}{prefetchable}", format_binary_size(size), bar.kind);
            properties.push((format!("BAR{}", bar.index), text));
        }
    }
    for capability in config.capabilities() {
        properties.push((format!("capability {:#x}", capability.offset), config.describe(capability)));
    }
    properties.extend(config.link().map(|link| ("link".into(), link.to_string())));
    properties.push(("errors".into(), join_names(config.errors())));
    if config.is_header_only() {
        let text = "capabilities, link and PCI Express errors are readable only by root";
        properties.push(("hidden".into(), text.into()));
    }
    properties
}

/// Formats a BAR size, which is a power of two and therefore a whole number of some binary unit.
fn format_binary_size(bytes: u64) -> String {
    let unit_index = (bytes.trailing_zeros() / 10).min(3);
    format!("{} {}", bytes >> (10 * unit_index), ["bytes", "KiB", "MiB", "GiB"][unit_index as usize])
}

/// Returns the size of each BAR of `device` in bytes.
pub(crate) fn query_bar_sizes(device: &dyn Device) -> lanai_driver::Result<Vec<u64>> {
    (0..BAR_COUNT).map(|bar| Ok(device.map_bar(bar)?.size as u64)).collect()
}
