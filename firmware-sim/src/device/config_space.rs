//! PCI configuration space, with a write mask for each byte.

use lanai_protocol::pci::{self, CONFIG_SIZE, InterruptKind, PciId, msi, msix};

// Bits of the command register.
const PARITY_ERROR_RESPONSE: u16 = 1 << 6;
const SERR_ENABLE: u16 = 1 << 8;
// Bits of the status register's low byte.
const INTERRUPT_STATUS: u8 = 1 << 3;
const HAS_CAPABILITIES: u8 = 1 << 4;
/// The number of 4-byte capabilities that fit after the header, which bounds the search of a cyclic list.
const MAX_CAPABILITIES: usize = 48;

const INTERRUPT_LINE: usize = 0x3c;
const BAR_COUNT: u8 = 6;
// The type bits of a BAR.
const IO_BAR: u8 = 0b0001;
const BAR_64_BIT: u8 = 0b0100;

fn encode_id(id: PciId) -> [u8; 4] {
    (u32::from(id.device) << 16 | u32::from(id.vendor)).to_le_bytes()
}

fn bar_offset(index: u8) -> usize {
    pci::BAR0 + 4 * usize::from(index)
}

/// The configuration space of one function. Methods that take an offset panic if the range exceeds 4,096 bytes.
#[derive(Clone)]
pub struct ConfigSpace {
    bytes: Box<[u8; CONFIG_SIZE]>,
    write_mask: Box<[u8; CONFIG_SIZE]>,
    /// Offset of the null pointer that ends the capability list.
    list_end: usize,
}

impl ConfigSpace {
    /// Creates the header of an Ethernet controller with `id` that uses interrupt pin A.
    pub fn ethernet(id: PciId) -> ConfigSpace {
        let zeroed = || Box::new([0; CONFIG_SIZE]);
        let command_mask =
            pci::MEMORY_SPACE | pci::BUS_MASTER | pci::INTX_DISABLE | PARITY_ERROR_RESPONSE | SERR_ENABLE;
        ConfigSpace { bytes: zeroed(), write_mask: zeroed(), list_end: pci::CAPABILITIES }
            .with_register(pci::VENDOR_ID, &encode_id(id), &[])
            .with_register(pci::COMMAND, &[], &command_mask.to_le_bytes())
            .with_register(0x09, &[0, 0, 2], &[]) // class code
            .with_register(0x0c, &[], &[0xff]) // cache line size
            .with_subsystem(id)
            .with_register(INTERRUPT_LINE, &[0, 1], &[0xff]) // interrupt line and pin
    }

    /// Sets the initial `value` of the register at `offset`, and the `write_mask` of bits that a driver can change.
    pub fn with_register(mut self, offset: usize, value: &[u8], write_mask: &[u8]) -> ConfigSpace {
        self.set(offset, value);
        self.write_mask[offset..][..write_mask.len()].copy_from_slice(write_mask);
        self
    }

    /// Sets the revision ID.
    pub fn with_revision(self, revision: u8) -> ConfigSpace {
        self.with_register(0x08, &[revision], &[])
    }

    /// Sets the subsystem IDs, which by default equal the function's own.
    pub fn with_subsystem(self, id: PciId) -> ConfigSpace {
        self.with_register(0x2c, &encode_id(id), &[])
    }

    /// Adds a 32-bit memory BAR that is not prefetchable. `size` must be a power of two.
    pub fn with_bar32(self, index: u8, size: usize) -> ConfigSpace {
        self.with_register(bar_offset(index), &[], &(size as u32).wrapping_neg().to_le_bytes())
    }

    /// Adds an I/O BAR. `size` must be a power of two.
    pub fn with_io_bar(mut self, index: u8, size: usize) -> ConfigSpace {
        self.write_mask[pci::COMMAND] |= pci::IO_SPACE as u8;
        self.with_bar32(index, size).with_register(bar_offset(index), &[IO_BAR], &[])
    }

    /// Adds a 64-bit memory BAR, which occupies `index` and `index + 1`. `size` must be a power of two.
    pub fn with_bar(self, index: u8, size: usize, is_prefetchable: bool) -> ConfigSpace {
        let type_bits = BAR_64_BIT | u8::from(is_prefetchable) << 3;
        let address_mask = (size as u64).wrapping_neg();
        self.with_register(bar_offset(index), &[type_bits], &address_mask.to_le_bytes())
    }

    /// Appends the capability `id` at `offset` to the capability list. Its registers start at `offset + 2`.
    pub fn with_capability(mut self, offset: u8, id: u8) -> ConfigSpace {
        self.bytes[self.list_end] = offset;
        self.bytes[usize::from(offset)] = id;
        self.bytes[pci::STATUS] |= HAS_CAPABILITIES;
        self.list_end = usize::from(offset) + 1;
        self
    }

    /// Returns the whole configuration space.
    pub fn bytes(&self) -> &[u8] {
        &*self.bytes
    }

    /// Stores `value` at `offset`, ignoring the write mask.
    pub fn set(&mut self, offset: usize, value: &[u8]) {
        self.bytes[offset..][..value.len()].copy_from_slice(value);
    }

    /// Returns the 32-bit register at `offset`.
    pub fn read_u32(&self, offset: usize) -> u32 {
        u32::from_le_bytes(std::array::from_fn(|index| self.bytes[offset + index]))
    }

    /// Returns the 16-bit register at `offset`.
    #[inline]
    pub fn read_u16(&self, offset: usize) -> u16 {
        u16::from_le_bytes([self.bytes[offset], self.bytes[offset + 1]])
    }

    /// Returns the command register.
    #[inline]
    pub fn command(&self) -> u16 {
        self.read_u16(pci::COMMAND)
    }

    #[inline]
    pub(crate) fn is_bus_master(&self) -> bool {
        self.command() & pci::BUS_MASTER != 0
    }

    /// Returns whether the command register enables the address space of BAR `index`.
    pub(crate) fn decodes_bar(&self, index: u8) -> bool {
        let is_io = self.bytes[bar_offset(index)] & IO_BAR != 0;
        let enable_bit = if is_io { pci::IO_SPACE } else { pci::MEMORY_SPACE };
        self.command() & enable_bit != 0
    }

    /// Returns the size of BAR `index`, which is 0 if it is absent or the upper half of another.
    pub(super) fn bar_size(&self, index: u8) -> usize {
        if index >= BAR_COUNT {
            return 0;
        }
        let address_mask =
            u32::from_le_bytes(std::array::from_fn(|byte| self.write_mask[bar_offset(index) + byte]));
        // Every bit of an upper half is writable, and the type bits of a BAR are not.
        if address_mask & 1 == 0 { address_mask.wrapping_neg() as usize } else { 0 }
    }

    /// Returns the number of vectors of `kind` that the interrupt pin and the capabilities declare.
    pub(super) fn vector_count(&self, kind: InterruptKind) -> usize {
        match kind {
            InterruptKind::Intx => (self.bytes[INTERRUPT_LINE + 1] != 0).into(),
            InterruptKind::Msi => self.find_capability(msi::ID).is_some().into(),
            InterruptKind::MsiX => self
                .find_capability(msix::ID)
                .map_or(0, |capability| msix::vector_count(self.read_u16(capability + msix::CONTROL))),
        }
    }

    /// Returns the offset of the first capability with `id`.
    pub(super) fn find_capability(&self, id: u8) -> Option<usize> {
        let read_pointer =
            |offset: usize| Some(usize::from(self.bytes[offset])).filter(|pointer| *pointer != 0);
        let offsets =
            std::iter::successors(read_pointer(pci::CAPABILITIES), |offset| read_pointer(offset + 1));
        offsets.take(MAX_CAPABILITIES).find(|offset| self.bytes[*offset] == id)
    }

    pub(super) fn set_interrupt_status(&mut self, is_asserted: bool) {
        self.bytes[pci::STATUS] &= !INTERRUPT_STATUS;
        if is_asserted {
            self.bytes[pci::STATUS] |= INTERRUPT_STATUS;
        }
    }

    /// Applies a driver's write, which changes only the bits in the write mask.
    pub(super) fn write(&mut self, offset: usize, data: &[u8]) {
        for ((byte, mask), new) in self.bytes.iter_mut().zip(&*self.write_mask).skip(offset).zip(data) {
            *byte = (*byte & !mask) | (new & mask);
        }
    }
}
