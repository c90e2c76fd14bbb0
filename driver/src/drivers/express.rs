//! The settings in a function's PCI Express capability that drivers change.

use lanai_hal::Device;
use lanai_protocol::pci::Region;

use crate::Result;
use crate::pci::{Capability, ConfigSpace};

/// A value for one field of a 16-bit register in the PCI Express capability.
#[derive(Clone, Copy)]
pub(crate) struct ExpressSetting {
    register_offset: usize,
    mask: u16,
    value: u16,
}

impl ExpressSetting {
    /// Device Control: read requests of up to 4096 bytes.
    pub(super) const MAX_READ_REQUEST_4096: ExpressSetting =
        ExpressSetting { register_offset: 0x08, mask: 7 << 12, value: 5 << 12 };
    /// Device Control 2: a completion timeout of 16 to 55 ms.
    pub(super) const COMPLETION_TIMEOUT_16_MS: ExpressSetting =
        ExpressSetting { register_offset: 0x28, mask: 0xf, value: 5 };

    /// Writes the field. A function without the capability, as a hypervisor may present it, is left unchanged.
    pub(super) fn apply(self, device: &dyn Device) -> Result<()> {
        let config = ConfigSpace::read(device)?;
        let Some(capability_offset) = config.find_capability(false, Capability::EXPRESS) else {
            return Ok(());
        };
        let offset = capability_offset + self.register_offset;
        device.write(Region::Config, offset, &(config.u16(offset) & !self.mask | self.value).to_le_bytes())
    }
}
