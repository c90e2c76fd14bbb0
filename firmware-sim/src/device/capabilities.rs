//! The standard capabilities. Each method appends one to the capability list, at `offset`.

use lanai_protocol::MacAddr;
use lanai_protocol::pci::{msi, msix};

use super::config_space::ConfigSpace;

impl ConfigSpace {
    /// Adds power management, version 3, which takes 8 bytes.
    pub fn with_power_management(self, offset: u8) -> ConfigSpace {
        self.with_capability(offset, 0x01).with_register(usize::from(offset) + 2, &[3, 0], &[0, 0, 0b11])
    }

    /// Adds MSI with one vector and a 64-bit address, which takes 14 bytes.
    pub fn with_msi(self, offset: u8) -> ConfigSpace {
        let control = usize::from(offset) + msi::CONTROL;
        self.with_capability(offset, msi::ID)
            .with_register(control, &[0x80], &[msi::ENABLE as u8, 0, 0xfc])
            .with_register(control + 3, &[], &[0xff; 9])
    }

    /// Adds MSI-X with 1 to 2,048 vectors, which takes 12 bytes. The emulator implements the `table` and the
    /// `pending_bits`, which must be in parts of BARs that are not mapped.
    pub fn with_msix(
        self,
        offset: u8,
        vector_count: usize,
        table: msix::Location,
        pending_bits: msix::Location,
    ) -> ConfigSpace {
        let encode =
            |location: msix::Location| (location.offset as u32 | u32::from(location.bar)).to_le_bytes();
        let (start, control_mask) = (usize::from(offset), msix::ENABLE | msix::FUNCTION_MASK);
        let control = (vector_count as u16 - 1).to_le_bytes();
        self.with_capability(offset, msix::ID)
            .with_register(start + msix::CONTROL, &control, &control_mask.to_le_bytes())
            .with_register(start + msix::TABLE, &encode(table), &[])
            .with_register(start + msix::PENDING_BITS, &encode(pending_bits), &[])
    }

    /// Adds PCI Express, version 2, for an endpoint on a link of `generation` with `lane_count` lanes. It takes 60
    /// bytes.
    pub fn with_express(self, offset: u8, generation: u8, lane_count: u8) -> ConfigSpace {
        let start = usize::from(offset);
        let link = (u16::from(lane_count) << 4 | u16::from(generation)).to_le_bytes();
        self.with_capability(offset, 0x10)
            .with_register(start + 0x02, &[2, 0, 0x05, 0x80], &[]) // payloads up to 4096 bytes
            .with_register(start + 0x08, &0x2810u16.to_le_bytes(), &0x7fffu16.to_le_bytes()) // device control
            .with_register(start + 0x0c, &link, &[])
            .with_register(start + 0x10, &[], &[0xcb]) // link control
            .with_register(start + 0x12, &link, &[])
    }

    /// Adds a vendor-specific capability. The read-only `body` follows its length byte, at `offset + 3`.
    pub fn with_vendor_capability(self, offset: u8, body: &[u8]) -> ConfigSpace {
        let start = usize::from(offset);
        self.with_capability(offset, 0x09)
            .with_register(start + 2, &[body.len() as u8 + 3], &[])
            .with_register(start + 3, body, &[])
    }

    /// Adds two extended capabilities: advanced error reporting at 0x100, and a serial number from `mac` at 0x1a8.
    pub fn with_error_reporting_and_serial(self, mac: MacAddr) -> ConfigSpace {
        let [a, b, c, d, e, f] = mac.0;
        self.with_register(0x100, &0x1a81_0001u32.to_le_bytes(), &[])
            .with_register(0x108, &[], &[0xff; 8]) // mask and severity of uncorrectable errors
            .with_register(0x114, &[], &[0xff; 4]) // mask of correctable errors
            .with_register(0x1a8, &0x0001_0003u32.to_le_bytes(), &[])
            .with_register(0x1ac, &[f, e, d, 0xff, 0xff, c, b, a], &[])
    }
}
