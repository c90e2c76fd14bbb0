//! Parses the operands of `lanai regs`: register names, offsets, access widths and numbers.

use lanai_firmware::device::RegisterInfo;
use lanai_hal::Region;

use crate::error::{CommandError, Result};

const DEFAULT_WIDTH: usize = 4;

pub(crate) fn parse_number(text: &str) -> Result<u64> {
    let digits = text.trim().to_lowercase().replace('_', "");
    let value = digits.strip_prefix("0x").map_or_else(|| digits.parse(), |hex| u64::from_str_radix(hex, 16));
    value.map_err(|_| {
        CommandError::invalid_input(format!("{text:?} is not a number; expected a value such as 64 or 0x40"))
    })
}

/// The address space of a [`Location`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Space {
    Device(Region),
    /// The DMA buffer with this name.
    Buffer(String),
}

/// The address, width and byte order of an access.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Location {
    pub space: Space,
    pub offset: usize,
    /// The size of each access in bytes: 1, 2, 4 or 8.
    pub width: usize,
    pub is_big_endian: bool,
    /// The register's name, if the location was given by name.
    pub name: Option<String>,
}

impl Location {
    /// Converts the `width` bytes of an access to a number.
    pub(super) fn decode_value(&self, bytes: &[u8]) -> u64 {
        let append_byte = |value, &byte| value << 8 | u64::from(byte);
        if self.is_big_endian {
            bytes.iter().fold(0, append_byte)
        } else {
            bytes.iter().rfold(0, append_byte)
        }
    }

    /// Converts `value` to the bytes of an access. Fails if it does not fit.
    pub(super) fn encode_value(&self, value: u64) -> Result<Vec<u8>> {
        let bit_count = 8 * self.width as u32;
        if value.unbounded_shr(bit_count) != 0 {
            return Err(CommandError::invalid_input(format!("{value:#x} does not fit in {bit_count} bits")));
        }
        let mut bytes = value.to_le_bytes()[..self.width].to_vec();
        if self.is_big_endian {
            bytes.reverse();
        }
        Ok(bytes)
    }
}

/// The register names of a device, and the defaults for a location that has no name.
pub(super) struct LocationParser {
    pub registers: Vec<RegisterInfo>,
    /// The byte order of the named registers.
    pub has_big_endian_registers: bool,
    pub default_bar: u8,
    pub is_big_endian_default: bool,
}

impl LocationParser {
    /// Parses `NAME`, `OFFSET`, `SPACE:OFFSET` or the name of a buffer, optionally followed by a width in bits and a
    /// byte order as in `/16` or `/32be`. `is_buffer` tells whether a name is that of a DMA buffer.
    pub(super) fn parse(&self, text: &str, is_buffer: &dyn Fn(&str) -> bool) -> Result<Location> {
        let lowercase = text.trim().to_lowercase();
        let (address, suffix) = lowercase.split_once('/').unwrap_or((&lowercase, ""));
        let mut location = match address.split_once(':') {
            Some((space, offset)) => self.locate_offset(parse_space(space, is_buffer)?, offset)?,
            None if is_buffer(address) => self.locate_offset(Space::Buffer(address.into()), "0")?,
            None if address.starts_with(|first: char| first.is_ascii_digit()) => {
                self.locate_offset(Space::Device(Region::Bar(self.default_bar)), address)?
            }
            None => self.locate_register(self.find_register(address)?),
        };
        let (bits, byte_order) =
            suffix.split_at(suffix.find(|c: char| !c.is_ascii_digit()).unwrap_or(suffix.len()));
        match (bits.parse::<usize>(), byte_order) {
            (Ok(bits @ (8 | 16 | 32 | 64)), "" | "be" | "le") => location.width = bits / 8,
            (_, "" | "be" | "le") if bits.is_empty() => {}
            _ => {
                return Err(CommandError::invalid_input(format!(
                    "the suffix of {text:?} is invalid; expected /8, /16, /32 or /64, optionally with be or le"
                )));
            }
        }
        location.is_big_endian =
            if byte_order.is_empty() { location.is_big_endian } else { byte_order == "be" };
        let Location { offset, width, .. } = location;
        if !offset.is_multiple_of(width) {
            return Err(CommandError::invalid_input(format!(
                "the offset {offset:#x} must be a multiple of {width}; a suffix such as /8 selects a narrower access"
            )));
        }
        Ok(location)
    }

    pub(super) fn locate_register(&self, register: &RegisterInfo) -> Location {
        Location {
            space: Space::Device(Region::Bar(register.bar)),
            offset: register.offset,
            width: register.width,
            is_big_endian: self.has_big_endian_registers,
            name: Some(register.name.clone()),
        }
    }

    fn locate_offset(&self, space: Space, offset: &str) -> Result<Location> {
        let is_big_endian = self.is_big_endian_default && space != Space::Device(Region::Config);
        Ok(Location {
            space,
            offset: parse_number(offset)? as usize,
            width: DEFAULT_WIDTH,
            is_big_endian,
            name: None,
        })
    }

    fn find_register(&self, name: &str) -> Result<&RegisterInfo> {
        let found = self.registers.iter().find(|register| register.name.eq_ignore_ascii_case(name));
        found.ok_or_else(|| {
            let get_similarity =
                |register: &RegisterInfo| strsim::jaro_winkler(&register.name.to_lowercase(), name);
            let closest =
                self.registers.iter().rev().max_by(|a, b| get_similarity(a).total_cmp(&get_similarity(b)));
            let hint = closest.map_or(
                "this device has no register table, so use an offset such as 0x40".into(),
                |closest| format!("the closest name is {}, and --list shows all", closest.name),
            );
            CommandError::invalid_input(format!("there is no register {name:?}; {hint}"))
        })
    }
}

/// Parses `config`, `bar0` to `bar5`, or the name of a buffer.
pub(super) fn parse_space(name: &str, is_buffer: &dyn Fn(&str) -> bool) -> Result<Space> {
    match name.as_bytes() {
        b"config" => Ok(Space::Device(Region::Config)),
        [b'b', b'a', b'r', digit @ b'0'..=b'5'] => Ok(Space::Device(Region::Bar(digit - b'0'))),
        _ if is_buffer(name) => Ok(Space::Buffer(name.into())),
        _ => Err(CommandError::invalid_input(format!(
            "there is no address space {name:?}; expected config, bar0 to bar5, or a buffer from `dma`"
        ))),
    }
}
