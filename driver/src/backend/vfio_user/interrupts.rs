//! Programs the MSI and MSI-X registers of a vfio-user function.
//!
//! The kernel's VFIO does that when it receives eventfds, but a vfio-user server need not: libvfio-user only stores the
//! eventfds, and a device that QEMU serves has separate enable bits and masks.

use lanai_protocol::pci::{COMMAND, InterruptKind, MEMORY_SPACE, Region, msi, msix};
use lanai_protocol::vfio_user::IrqSet;

use super::connection::{Connection, Transport};
use crate::pci::ConfigSpace;
use crate::{Error, Result};

/// The part of configuration space that holds the capabilities.
const CONVENTIONAL_CONFIG_SIZE: usize = 256;

/// Enables and unmasks the first `vector_count` vectors of `kind`.
///
/// # Errors
/// Those of [`Connection`].
pub fn enable_interrupts(
    connection: &Connection<impl Transport>,
    kind: InterruptKind,
    vector_count: usize,
) -> Result<()> {
    configure_interrupts(connection, kind, vector_count, true)
}

/// Masks the first `vector_count` vectors of `kind`, disables `kind` and removes its eventfds.
///
/// # Errors
/// Those of [`Connection`].
pub fn disable_interrupts(
    connection: &Connection<impl Transport>,
    kind: InterruptKind,
    vector_count: usize,
) -> Result<()> {
    configure_interrupts(connection, kind, vector_count, false)?;
    connection.set_irqs(kind, IrqSet::DATA_NONE | IrqSet::ACTION_TRIGGER, 0..0, &[])
}

fn configure_interrupts(
    connection: &Connection<impl Transport>,
    kind: InterruptKind,
    vector_count: usize,
    is_enabled: bool,
) -> Result<()> {
    let id = match kind {
        InterruptKind::Intx => return Ok(()),
        InterruptKind::Msi => msi::ID,
        InterruptKind::MsiX => msix::ID,
    };
    let mut bytes = vec![0; CONVENTIONAL_CONFIG_SIZE];
    connection.read(Region::Config, 0, &mut bytes)?;
    let config = ConfigSpace::new(bytes);
    let Some(capability_offset) = config.find_capability(false, id.into()) else { return Ok(()) };
    let registers = InterruptRegisters { connection, config, capability_offset };
    match kind {
        InterruptKind::Msi => registers.configure_msi(vector_count, is_enabled),
        _ => registers.configure_msix(vector_count, is_enabled),
    }
}

struct InterruptRegisters<'a, T> {
    connection: &'a Connection<T>,
    config: ConfigSpace,
    capability_offset: usize,
}

impl<T: Transport> InterruptRegisters<'_, T> {
    fn configure_msi(&self, vector_count: usize, is_enabled: bool) -> Result<()> {
        let control_offset = self.capability_offset + msi::CONTROL;
        let mut control = self.config.u16(control_offset) & !(msi::ENABLE | msi::MULTIPLE_ENABLE);
        if is_enabled {
            let log2_count = vector_count.next_power_of_two().trailing_zeros() as u16;
            control |=
                msi::ENABLE | (log2_count << msi::MULTIPLE_ENABLE.trailing_zeros()) & msi::MULTIPLE_ENABLE;
            if let Some(mask_offset) = msi::mask_offset(control) {
                self.write(Region::Config, self.capability_offset + mask_offset, &[0; 4])?;
            }
        }
        self.write(Region::Config, control_offset, &control.to_le_bytes())
    }

    fn configure_msix(&self, vector_count: usize, is_enabled: bool) -> Result<()> {
        // The table is in a BAR.
        let command = self.config.u16(COMMAND);
        if is_enabled && command & MEMORY_SPACE == 0 {
            self.write(Region::Config, COMMAND, &(command | MEMORY_SPACE).to_le_bytes())?;
        }
        let table = msix::Location::from(self.config.u32(self.capability_offset + msix::TABLE));
        let vector_control = [if is_enabled { 0 } else { msix::VECTOR_MASKED }, 0, 0, 0];
        for vector in 0..vector_count {
            let offset = table.offset + msix::vector_control_offset(vector);
            self.write(Region::Bar(table.bar), offset, &vector_control)?;
        }
        let control_offset = self.capability_offset + msix::CONTROL;
        let other_bits = self.config.u16(control_offset) & !(msix::ENABLE | msix::FUNCTION_MASK);
        let control = other_bits | if is_enabled { msix::ENABLE } else { 0 };
        self.write(Region::Config, control_offset, &control.to_le_bytes())
    }

    /// Writes a register, ignoring an error reply. A server may expect its client to emulate these registers.
    fn write(&self, region: Region, offset: usize, data: &[u8]) -> Result<()> {
        match self.connection.write(region, offset, data) {
            Err(error @ Error::Refused { .. }) => {
                log::debug!("{region:?} offset {offset:#x}: {error}");
                Ok(())
            }
            result => result,
        }
    }
}
