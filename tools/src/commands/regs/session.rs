//! Accesses and prints the locations of one function and of the DMA buffers that were allocated for it.

use std::collections::BTreeMap;
use std::sync::Arc;

use lanai_firmware::device::RegisterKind;
use lanai_hal::{Device, DmaMemory, Span};
use lanai_protocol::myri10g;
use serde_json::json;

use super::access::RegisterAccess;
use super::location::{Location, LocationParser, Space, parse_space};
use super::table::has_read_effect;
use crate::error::{CommandError, Result};
use crate::report::Reporter;

const BYTES_PER_LINE: usize = 16;

pub(super) struct Session {
    access: RegisterAccess,
    parser: LocationParser,
    buffers: BTreeMap<String, DmaMemory>,
    reporter: Reporter,
}

impl Session {
    /// Creates a session in which a plain offset refers to `default_bar`.
    pub(super) fn new(
        mut access: RegisterAccess,
        default_bar: u8,
        is_big_endian_default: bool,
        reporter: Reporter,
    ) -> Result<Session> {
        let (id, registers) = access.list_registers()?;
        let parser = LocationParser {
            registers,
            has_big_endian_registers: myri10g::IDS.contains(&id),
            default_bar,
            is_big_endian_default,
        };
        Ok(Session { access, parser, buffers: BTreeMap::new(), reporter })
    }

    pub(super) fn parse_location(&self, text: &str) -> Result<Location> {
        self.parser.parse(text, &|name| self.buffers.contains_key(name))
    }

    /// Returns the device, if this process has opened it.
    pub(super) fn opened_device(&self) -> Result<&Arc<dyn Device>> {
        match &self.access {
            RegisterAccess::Opened(device, _) => Ok(device),
            _ => Err(CommandError::invalid_input(
                "the function belongs to a driver; name its NIC to open another",
            )),
        }
    }

    /// Allocates a zeroed DMA buffer of `len` bytes, and enables bus mastering.
    pub(super) fn allocate_buffer(&mut self, name: &str, len: usize) -> Result<()> {
        let name = name.to_lowercase();
        let is_identifier = name.starts_with(|first: char| first.is_ascii_alphabetic())
            && name.chars().all(|character| character.is_ascii_alphanumeric() || character == '_');
        if !is_identifier || self.parse_location(&name).is_ok() || parse_space(&name, &|_| false).is_ok() {
            return Err(CommandError::invalid_input(format!(
                "{name:?} cannot name a buffer; expected an identifier that is not that of a register or address space"
            )));
        }
        let device = self.opened_device()?;
        let memory = DmaMemory::new(device, len)?;
        device.set_bus_master(true)?;
        self.buffers.insert(name, memory);
        Ok(())
    }

    /// Returns the bus address of `location`, which must be in a DMA buffer.
    pub(super) fn get_bus_address(&self, location: &Location) -> Result<u64> {
        let Space::Buffer(name) = &location.space else {
            return Err(CommandError::invalid_input(
                "a value must be a number, or an address in a buffer from `dma`",
            ));
        };
        self.get_span(name, location.offset, 0)?;
        Ok((self.buffers[name].address() + location.offset).0)
    }

    fn get_span(&self, name: &str, offset: usize, len: usize) -> Result<Span<'_>> {
        let span = self.buffers[name].span();
        span.get(offset, len).ok_or_else(|| {
            let size = span.len();
            CommandError::invalid_input(format!(
                "{len} bytes at {offset:#x} exceed the {size} bytes of buffer {name}"
            ))
        })
    }

    fn read_bytes(&mut self, location: &Location, count: usize) -> Result<Vec<u8>> {
        match &location.space {
            Space::Device(region) => self.access.read(*region, location.offset, location.width, count),
            Space::Buffer(name) => Ok(self.get_span(name, location.offset, location.width * count)?.to_vec()),
        }
    }

    pub(super) fn read_value(&mut self, location: &Location) -> Result<u64> {
        Ok(location.decode_value(&self.read_bytes(location, 1)?))
    }

    /// Writes `values` to consecutive addresses from `location`, or none of them if one does not fit its width.
    pub(super) fn write_values(&mut self, location: &Location, values: &[u64]) -> Result<()> {
        let encoded = values.iter().map(|&value| location.encode_value(value)).collect::<Result<Vec<_>>>()?;
        for (index, mut bytes) in encoded.into_iter().enumerate() {
            let offset = location.offset.saturating_add(index * location.width);
            match &location.space {
                Space::Device(region) => self.access.write(*region, offset, &mut bytes)?,
                Space::Buffer(name) => self.get_span(name, offset, bytes.len())?.write_bytes(0, &bytes),
            }
        }
        Ok(())
    }

    /// Reads and prints `count` values from `location`.
    pub(super) fn print_values(&mut self, location: &Location, count: usize) -> Result<()> {
        let (bytes, width) = (self.read_bytes(location, count)?, location.width);
        let format_value = |bytes| format!("{:01$x}", location.decode_value(bytes), 2 * width);
        if let Some(name) = location.name.as_ref().filter(|_| count == 1) {
            if self.reporter.json {
                return Ok(self
                    .reporter
                    .print_json(&json!({ "name": name, "value": location.decode_value(&bytes) }))?);
            }
            return Ok(self.reporter.print_line(format_args!("{name:<24}0x{}", format_value(&bytes)))?);
        }
        if self.reporter.json {
            for (index, value) in bytes.chunks(width).enumerate() {
                let name = format!("{:#x}", location.offset + index * width);
                self.reporter.print_json(&json!({ "name": name, "value": location.decode_value(value) }))?;
            }
            return Ok(());
        }
        for (index, line) in bytes.chunks(BYTES_PER_LINE).enumerate() {
            let values: String =
                line.chunks(width).map(|value| format!(" {}", format_value(value))).collect();
            let to_printable = |&byte: &u8| if (b' '..=b'~').contains(&byte) { byte.into() } else { '.' };
            let (offset, text) =
                (location.offset + index * BYTES_PER_LINE, String::from_iter(line.iter().map(to_printable)));
            let values_len = 2 * BYTES_PER_LINE + BYTES_PER_LINE / width;
            self.reporter.print_line(format_args!("{offset:#010x} {values:<values_len$}  {text}"))?;
        }
        Ok(())
    }

    /// Prints each register whose name contains `pattern`, with its value if reading it has no side effect.
    pub(super) fn list_registers(&mut self, pattern: &str) -> Result<()> {
        let mut registers = self.parser.registers.clone();
        let total_count = registers.len();
        registers.retain(|register| register.name.to_lowercase().contains(&pattern.to_lowercase()));
        if registers.is_empty() {
            return Err(CommandError::invalid_input(format!(
                "none of the device's {total_count} named registers matches {pattern:?}"
            )));
        }
        for register in registers {
            // A read through the control socket never has an effect.
            let is_readable = register.kind != RegisterKind::WriteOnly
                && (matches!(self.access, RegisterAccess::Emulated(_)) || !has_read_effect(&register));
            let location = self.parser.locate_register(&register);
            let value = is_readable.then(|| self.read_value(&location)).transpose()?;
            if self.reporter.json {
                let mut object = json!(register);
                object["value"] = json!(value);
                self.reporter.print_json(&object)?;
                continue;
            }
            let address = format!("bar{}:{:#x}/{}", register.bar, register.offset, 8 * register.width);
            let value =
                value.map_or("not read".into(), |value| format!("0x{value:00$x}", 2 * register.width));
            self.reporter
                .print_line(format_args!("{:<24}{value:<20}{address:<20}{}", register.name, register.kind))?;
        }
        Ok(())
    }
}

impl Drop for Session {
    /// Stops DMA before the buffers are unmapped.
    fn drop(&mut self) {
        if let (RegisterAccess::Opened(device, _), false) = (&self.access, self.buffers.is_empty())
            && let Err(error) = device.set_bus_master(false)
        {
            log::debug!("cannot disable bus mastering: {error}");
        }
    }
}
