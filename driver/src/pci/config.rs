//! Decodes a copy of a function's configuration space. The bytes are not trusted.

use std::fmt;

use lanai_hal::Device;
use lanai_protocol::pci::{BAR0, CAPABILITIES, COMMAND, CONFIG_SIZE, Region, STATUS};

use crate::Result;

const HEADER_TYPE: usize = 0x0e;
const HEADER_END: usize = 0x40;
const EXTENDED_START: usize = 0x100;
const STATUS_HAS_CAPABILITIES: u16 = 0x10;

const EXPRESS_DEVICE_STATUS: usize = 0x0a;
const EXPRESS_LINK_CAPABILITIES: usize = 0x0c;
const EXPRESS_LINK_STATUS: usize = 0x12;
const AER_UNCORRECTABLE: usize = 0x04;
const AER_CORRECTABLE: usize = 0x10;

type BitNames = &'static [(u32, &'static str)];

const COMMAND_BITS: BitNames = &[(0, "I/O"), (1, "memory"), (2, "bus master"), (10, "INTx disabled")];
const STATUS_ERRORS: BitNames = &[
    (8, "master data parity error"),
    (11, "signalled target abort"),
    (12, "received target abort"),
    (13, "received master abort"),
    (14, "signalled system error"),
    (15, "detected parity error"),
];
const DEVICE_ERRORS: BitNames =
    &[(0, "correctable error"), (1, "non-fatal error"), (2, "fatal error"), (3, "unsupported request")];
const UNCORRECTABLE_ERRORS: BitNames = &[
    (4, "AER: data link protocol error"),
    (5, "AER: surprise down"),
    (12, "AER: poisoned TLP"),
    (13, "AER: flow control protocol error"),
    (14, "AER: completion timeout"),
    (15, "AER: completer abort"),
    (16, "AER: unexpected completion"),
    (17, "AER: receiver overflow"),
    (18, "AER: malformed TLP"),
    (19, "AER: ECRC error"),
    (20, "AER: unsupported request"),
    (21, "AER: ACS violation"),
    (22, "AER: uncorrectable internal error"),
];
const CORRECTABLE_ERRORS: BitNames = &[
    (0, "AER: receiver error"),
    (6, "AER: bad TLP"),
    (7, "AER: bad DLLP"),
    (8, "AER: replay number rollover"),
    (12, "AER: replay timer timeout"),
    (13, "AER: advisory non-fatal error"),
    (14, "AER: corrected internal error"),
    (15, "AER: header log overflow"),
];

fn decode_bit_names(value: u32, names: BitNames) -> impl Iterator<Item = &'static str> {
    names.iter().filter(move |(bit, _)| value >> bit & 1 != 0).map(|&(_, name)| name)
}

/// A copy of configuration space: 4096 bytes, 256, or the 64 that Linux shows without root.
/// Offsets beyond the copy read as zero.
#[derive(Clone, Debug)]
pub struct ConfigSpace(Vec<u8>);

/// An entry in one of the two capability lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capability {
    /// The offset in configuration space, which is at least `0x100` for an extended capability.
    pub offset: usize,
    /// The capability id. The two lists have separate ids.
    pub id: u16,
}

impl Capability {
    /// The id of the MSI capability.
    pub const MSI: u16 = 0x05;
    /// The id of the vendor-specific capability.
    pub const VENDOR: u16 = 0x09;
    /// The id of the PCI Express capability.
    pub const EXPRESS: u16 = 0x10;
    /// The id of the MSI-X capability.
    pub const MSIX: u16 = 0x11;
    const ADVANCED_ERRORS: u16 = 0x01;
    const SERIAL_NUMBER: u16 = 0x03;

    /// Returns whether this is a PCI Express extended capability.
    pub fn is_extended(self) -> bool {
        self.offset >= EXTENDED_START
    }

    fn name(self) -> Option<&'static str> {
        Some(match (self.is_extended(), self.id) {
            (false, 0x01) => "power management",
            (false, 0x03) => "vital product data",
            (false, Self::MSI) => "MSI",
            (false, 0x07) => "PCI-X",
            (false, Self::VENDOR) | (true, 0x0b | 0x23) => "vendor specific",
            (false, 0x0d) => "bridge subsystem id",
            (false, Self::EXPRESS) => "PCI Express",
            (false, Self::MSIX) => "MSI-X",
            (false, 0x12) => "SATA",
            (false, 0x13) => "advanced features",
            (true, Self::ADVANCED_ERRORS) => "advanced error reporting",
            (true, 0x02 | 0x09) => "virtual channels",
            (true, Self::SERIAL_NUMBER) => "serial number",
            (true, 0x04) => "power budget",
            (true, 0x0d) => "access control services",
            (true, 0x0e) => "alternative routing id",
            (true, 0x0f) => "address translation services",
            (true, 0x10) => "SR-IOV",
            (true, 0x15) => "resizable BAR",
            (true, 0x17) => "TLP processing hints",
            (true, 0x18) => "latency tolerance reporting",
            (true, 0x19) => "secondary PCI Express",
            (true, 0x1b) => "PASID",
            (true, 0x1e) => "L1 power substates",
            (true, 0x1f) => "precision time measurement",
            _ => return None,
        })
    }
}

/// The contents of a base address register. The BAR's size is not among them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BarRegister {
    /// The BAR index, from 0 to 5.
    pub index: usize,
    /// The assigned address, or 0 if there is none.
    pub address: u64,
    /// The address space that the BAR decodes.
    pub kind: BarKind,
    /// Whether reads have no side effects.
    pub prefetchable: bool,
}

/// The address space that a BAR decodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum BarKind {
    /// I/O ports.
    #[strum(to_string = "I/O ports")]
    Io,
    /// Memory below 4 GiB.
    #[strum(to_string = "32-bit memory")]
    Memory32,
    /// Memory at a 64-bit address, whose high half is in the next register.
    #[strum(to_string = "64-bit memory")]
    Memory64,
}

/// The speed and width of a PCI Express link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkRate {
    /// 1 for 2.5 GT/s, 2 for 5 GT/s, and so on.
    pub generation: u8,
    /// Lanes in each direction.
    pub lanes: u8,
}

impl LinkRate {
    /// Decodes the Link Capabilities or Link Status register, which have the same layout.
    fn from_register(value: u16) -> LinkRate {
        LinkRate { generation: (value & 0xf) as u8, lanes: (value >> 4 & 0x3f) as u8 }
    }
}

impl fmt::Display for LinkRate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match ["2.5", "5", "8", "16", "32", "64"].get(usize::from(self.generation).wrapping_sub(1)) {
            Some(speed) => write!(f, "{speed} GT/s x{}", self.lanes),
            None => write!(f, "unknown speed x{}", self.lanes),
        }
    }
}

/// A function's PCI Express link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PciLink {
    /// The speed and width that link training selected.
    pub negotiated: LinkRate,
    /// The maximum speed and width of the function.
    pub capable: LinkRate,
}

impl fmt::Display for PciLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.negotiated)?;
        if self.negotiated != self.capable {
            write!(f, " (capable of {})", self.capable)?;
        }
        Ok(())
    }
}

impl ConfigSpace {
    /// Wraps bytes that were read from offset 0.
    pub fn new(bytes: Vec<u8>) -> ConfigSpace {
        ConfigSpace(bytes)
    }

    /// Reads the configuration space of the open `device`.
    ///
    /// # Errors
    /// If its first 256 bytes cannot be read.
    pub fn read(device: &dyn Device) -> Result<ConfigSpace> {
        let mut bytes = vec![0; CONFIG_SIZE];
        let (conventional, extended) = bytes.split_at_mut(EXTENDED_START);
        device.read(Region::Config, 0, conventional)?;
        // A conventional function, or one behind a conventional bridge, has no extended part.
        if device.read(Region::Config, EXTENDED_START, extended).is_err() {
            bytes.truncate(EXTENDED_START);
        }
        Ok(ConfigSpace(bytes))
    }

    /// Returns the byte at `offset`.
    pub fn u8(&self, offset: usize) -> u8 {
        self.0.get(offset).copied().unwrap_or(0)
    }

    /// Returns the 16-bit register at `offset`.
    pub fn u16(&self, offset: usize) -> u16 {
        u16::from_le_bytes([self.u8(offset), self.u8(offset + 1)])
    }

    /// Returns the 32-bit register at `offset`.
    pub fn u32(&self, offset: usize) -> u32 {
        u32::from(self.u16(offset)) | u32::from(self.u16(offset + 2)) << 16
    }

    /// Returns whether the copy has only the 64-byte header, without the capabilities.
    pub fn is_header_only(&self) -> bool {
        self.0.len() <= HEADER_END
    }

    /// Returns the revision id.
    pub fn revision(&self) -> u8 {
        self.u8(0x08)
    }

    /// Returns the class and subclass, such as `0x0200` for Ethernet.
    pub fn class(&self) -> u16 {
        self.u16(0x0a)
    }

    /// Returns whether the function is a bridge to another bus.
    pub fn is_bridge(&self) -> bool {
        self.u8(HEADER_TYPE) & 0x7f != 0
    }

    /// Returns the names of the bits that are set in the command register.
    pub fn command_bits(&self) -> Vec<&'static str> {
        decode_bit_names(self.u16(COMMAND).into(), COMMAND_BITS).collect()
    }

    /// Returns the base address registers, including unused ones.
    pub fn bars(&self) -> Vec<BarRegister> {
        let count = if self.is_bridge() { 2 } else { 6 };
        let mut registers = (0..count).map(|index| (index, u64::from(self.u32(BAR0 + 4 * index))));
        let mut bars = Vec::new();
        while let Some((index, low)) = registers.next() {
            let (kind, address) = match low & 7 {
                _ if low & 1 != 0 => (BarKind::Io, low & !3),
                4 => (BarKind::Memory64, low & !0xf | registers.next().map_or(0, |(_, high)| high << 32)),
                _ => (BarKind::Memory32, low & !0xf),
            };
            bars.push(BarRegister {
                index,
                address,
                kind,
                prefetchable: kind != BarKind::Io && low & 8 != 0,
            });
        }
        bars
    }

    /// Returns the capabilities of both lists, in list order. A list that has a cycle ends before its first repeated
    /// entry.
    pub fn capabilities(&self) -> Vec<Capability> {
        let mut capabilities: Vec<Capability> = Vec::new();
        let is_new = |capabilities: &[Capability], offset| {
            offset < self.0.len() && capabilities.iter().all(|capability| capability.offset != offset)
        };
        let has_list = self.u16(STATUS) & STATUS_HAS_CAPABILITIES != 0;
        let mut offset = usize::from(self.u8(CAPABILITIES) & !3);
        while has_list && offset >= HEADER_END && is_new(&capabilities, offset) {
            capabilities.push(Capability { offset, id: self.u8(offset).into() });
            offset = usize::from(self.u8(offset + 1) & !3);
        }
        offset = EXTENDED_START;
        while offset >= EXTENDED_START && is_new(&capabilities, offset) && self.u32(offset) != u32::MAX {
            capabilities.push(Capability { offset, id: self.u16(offset) });
            offset = usize::from(self.u16(offset + 2) >> 4 & !3);
        }
        // Id 0 is the null capability, which only links to the next entry.
        capabilities.retain(|capability| capability.id != 0);
        capabilities
    }

    /// Returns the offset of the first capability with `id` in the extended or the conventional list.
    pub fn find_capability(&self, is_extended: bool, id: u16) -> Option<usize> {
        let is_match =
            |capability: &Capability| capability.is_extended() == is_extended && capability.id == id;
        self.capabilities().into_iter().find(is_match).map(|capability| capability.offset)
    }

    /// Returns the name of `capability`, with the settings that are relevant to bring-up.
    pub fn describe(&self, capability: Capability) -> String {
        let Some(name) = capability.name() else { return format!("id {:#04x}", capability.id) };
        let offset = capability.offset;
        let control = self.u16(offset + 2);
        let state = |bit: u16| if control >> bit & 1 != 0 { "on" } else { "off" };
        match (capability.is_extended(), capability.id) {
            (false, 0x01) => format!("{name}: state D{}", self.u16(offset + 4) & 3),
            (false, Capability::MSI) => format!("{name}: {}, vectors {}", state(0), 1 << (control >> 1 & 7)),
            (false, Capability::MSIX) => {
                let (vectors, table) = ((control & 0x7ff) + 1, self.u32(offset + 4));
                format!(
                    "{name}: {}, vectors {vectors}, table at BAR{}+{:#x}",
                    state(15),
                    table & 7,
                    table & !7
                )
            }
            (false, Capability::EXPRESS) => {
                let size = |shift: u16| 128 << (self.u16(offset + 8) >> shift & 7);
                format!("{name}: payload {} bytes, read request {} bytes", size(5), size(12))
            }
            (true, Capability::SERIAL_NUMBER) => {
                format!("{name}: {:08x}{:08x}", self.u32(offset + 8), self.u32(offset + 4))
            }
            _ => name.into(),
        }
    }

    /// Returns the state of the PCI Express link, or `None` if the function has no link.
    pub fn link(&self) -> Option<PciLink> {
        let express = self.find_capability(false, Capability::EXPRESS)?;
        let rate = |register| LinkRate::from_register(self.u16(express + register));
        let link =
            PciLink { negotiated: rate(EXPRESS_LINK_STATUS), capable: rate(EXPRESS_LINK_CAPABILITIES) };
        (link.capable.lanes != 0).then_some(link)
    }

    /// Returns the names of the errors that are latched in the status, PCI Express and AER registers.
    pub fn errors(&self) -> Vec<&'static str> {
        let mut errors: Vec<_> = decode_bit_names(self.u16(STATUS).into(), STATUS_ERRORS).collect();
        if let Some(express) = self.find_capability(false, Capability::EXPRESS) {
            errors.extend(decode_bit_names(self.u16(express + EXPRESS_DEVICE_STATUS).into(), DEVICE_ERRORS));
        }
        if let Some(aer) = self.find_capability(true, Capability::ADVANCED_ERRORS) {
            errors.extend(decode_bit_names(self.u32(aer + AER_UNCORRECTABLE), UNCORRECTABLE_ERRORS));
            errors.extend(decode_bit_names(self.u32(aer + AER_CORRECTABLE), CORRECTABLE_ERRORS));
        }
        errors
    }
}
