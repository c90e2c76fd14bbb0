//! The interface between the shared model and the parts that differ between the chips.

use std::ops::Range;

use lanai_protocol::MacAddr;
use lanai_protocol::intel::descriptor::rx::ErrorBits;

use super::interrupts::InterruptLayout;
use super::rx::RxLayout;
use super::settings::Settings;
use super::statistics::QueueCounts;
use crate::device::{ConfigSpace, DeviceContext, Register};
use crate::fault::CommandFault;
use crate::stats::{Counter, QueueDirection};
use crate::toolkit::RegisterFile;

pub(super) const BAR0_SIZE: usize = 128 << 10;
pub(super) const MSIX_BAR_SIZE: usize = 16 << 10;
/// The offset of the pending bit array in the MSI-X BAR, which starts with the table.
pub(super) const MSIX_PENDING_OFFSET: usize = 0x2000;

/// A register array that is a second address of another.
pub(super) struct Alias {
    pub(super) offsets: Range<usize>,
    /// The offset of the first register of the other array.
    pub(super) target: usize,
    /// The distance between the registers of the other array. Those of this array are adjacent.
    pub(super) target_stride: usize,
}

/// The constants of one chip.
pub(super) struct Layout {
    pub(super) registers: &'static [Register],
    pub(super) plain_pages: &'static [Range<usize>],
    pub(super) aliases: &'static [Alias],
    pub(super) msix_bar: u8,
    pub(super) queue_count: usize,
    /// Returns the offset of a queue's register block, and of its alias if it has one, and otherwise the same again.
    pub(super) locate_queue: fn(QueueDirection, usize) -> [usize; 2],
    /// The register blocks of the queues that a reset enables.
    pub(super) enabled_queues: &'static [usize],
    /// The offset and the enable bit of the register that controls the receiver.
    pub(super) receive_enable: (usize, u32),
    pub(super) rx: RxLayout,
    pub(super) rx_errors: ErrorBits,
    /// The length of the longest frame that the chip sends, without the FCS.
    pub(super) max_frame_len: usize,
    pub(super) interrupts: InterruptLayout,
    /// The bits of CTRL that reset the chip.
    pub(super) reset_bits: u32,
    pub(super) eerd: usize,
    pub(super) swsm: usize,
    pub(super) mpc: usize,
    pub(super) tsctc: Option<usize>,
    /// The operations that the chip has.
    pub(super) operations: &'static [Operation],
}

/// An operation that a driver starts and then waits for. The command faults select it by name or number.
#[derive(Clone, Copy, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub(super) enum Operation {
    Reset,
    EepromRead,
    PhyAccess,
}

impl Operation {
    /// Counts the start of this operation, and returns the fault that it must suffer.
    pub(super) fn start(self, context: &DeviceContext) -> Option<CommandFault> {
        let fault = context.faults().take_command_fault(self as u32);
        context.stats().add(Counter::Commands, 1);
        context.stats().add(Counter::RefusedCommands, usize::from(fault == Some(CommandFault::Fail)));
        fault
    }
}

/// The behaviour of one chip, with the state of its PHY or module.
pub(super) trait Chip: Send {
    fn layout(&self) -> &'static Layout;

    /// Restores the power-on state of the PHY or module.
    fn reset(&mut self);

    fn create_config_space(&self, mac: MacAddr) -> ConfigSpace;

    /// Returns the index and value of each EEPROM word that is not 0, except for the checksum.
    fn list_eeprom_words(&self, mac: MacAddr) -> Vec<(u16, u16)>;

    fn read_settings(&self, registers: &RegisterFile) -> Settings;

    /// Acts on a write of `value` to the register at `offset`, and returns whether it can have changed the settings.
    fn handle_write(
        &mut self,
        context: &DeviceContext,
        registers: &RegisterFile,
        offset: usize,
        value: u32,
    ) -> bool;

    /// Stores the link state in the status registers, and returns whether the link is up.
    fn update_link(&mut self, context: &DeviceContext, registers: &RegisterFile) -> bool;

    /// Stores the counts of all receive and send queues in their registers.
    fn store_queue_counts(&self, registers: &RegisterFile, received: &[QueueCounts], sent: &[QueueCounts]);
}
