//! Behavioural models of Intel's 82599 (`ixgbe`) and 82576 (`igb`), which share their rings and descriptors.
//!
//! The pages with the queues' registers are plain memory, which the model polls. All other registers trap.

mod chip;
mod data_path;
mod descriptor;
mod eeprom;
mod i82576;
mod i82599;
mod interrupts;
mod offloads;
mod phy;
mod queue_registers;
mod registers;
mod ring;
pub mod rules;
mod rx;
mod settings;
mod sfp;
mod statistics;
mod strict;
mod tx;
mod write_back;

use std::ops::{Range, RangeInclusive};

use lanai_hal::BarLayout;
use lanai_protocol::intel::{CTRL, QUEUE_CONTROL, QUEUE_ENABLE, RAH, RAH_VALID, RAL, SWSM_DRIVERS};
use lanai_protocol::{BusAddr, Time};

use self::chip::{BAR0_SIZE, Chip, Layout, MSIX_BAR_SIZE, Operation};
use self::data_path::DataPath;
use self::eeprom::Eeprom;
use self::interrupts::Interrupts;
pub(crate) use self::registers::{I82576_REGISTERS, I82599_REGISTERS};
use self::statistics::{CRCERRS, Statistics};
use crate::device::{
    ConfigSpace, DeviceContext, DeviceParams, Inspect, NetDevice, PciDevice, PollResult, Register,
    ResetCause, TxPort,
};
use crate::frame::Frame;
use crate::stats::QueueStatus;
use crate::toolkit::RegisterFile;
use crate::violation::Violation;

/// The offsets that contain the statistics registers of both chips.
const STATISTICS: Range<usize> = 0x3fa0..0x4100;
/// The number of queues that an idle function checks for being enabled, each time that its timer expires.
const IDLE_SCAN_COUNT: usize = 4;

/// One function of an emulated 82599 or 82576.
pub struct IntelNic {
    params: DeviceParams,
    chip: Box<dyn Chip>,
    layout: &'static Layout,
    registers: RegisterFile,
    eeprom: Eeprom,
    data_path: DataPath,
    interrupts: Interrupts,
    /// The state of the emulator's link at the last update of the status registers.
    has_carrier: bool,
    /// The state that those registers report.
    is_link_up: bool,
}

impl IntelNic {
    /// Creates an 82599, which is usable after its first [`PciDevice::reset`].
    ///
    /// # Errors
    ///
    /// Fails if the register memory cannot be allocated.
    pub fn new_82599(params: DeviceParams) -> lanai_hal::Result<IntelNic> {
        IntelNic::new(params, Box::<i82599::I82599>::default())
    }

    /// Creates an 82576, which is usable after its first [`PciDevice::reset`].
    ///
    /// # Errors
    ///
    /// Fails if the register memory cannot be allocated.
    pub fn new_82576(params: DeviceParams) -> lanai_hal::Result<IntelNic> {
        IntelNic::new(params, Box::<i82576::I82576>::default())
    }

    fn new(params: DeviceParams, chip: Box<dyn Chip>) -> lanai_hal::Result<IntelNic> {
        let layout = chip.layout();
        Ok(IntelNic {
            params,
            layout,
            registers: RegisterFile::new(params, layout.registers, 0, BAR0_SIZE, layout.plain_pages)?,
            eeprom: Eeprom::new(chip.list_eeprom_words(params.mac)),
            data_path: DataPath::new(layout, Statistics::default(), params.in_process),
            interrupts: Interrupts::new(&layout.interrupts),
            chip,
            has_carrier: false,
            is_link_up: false,
        })
    }

    /// Resets everything except the configuration space and the PHY.
    fn reset_mac(&mut self, context: &DeviceContext) {
        context.recover();
        context.interrupts().deassert();
        self.registers.reset();
        self.layout
            .enabled_queues
            .iter()
            .for_each(|block| self.registers.set(block + QUEUE_CONTROL, QUEUE_ENABLE));
        self.registers.set(RAH, RAH_VALID);
        self.registers.span().write_bytes(RAL, &self.params.mac.0);
        self.data_path = DataPath::new(self.layout, Statistics::new(context), self.params.in_process);
        self.update_settings(context);
        self.update_link(context);
        self.interrupts = Interrupts::new(&self.layout.interrupts);
    }

    fn update_settings(&mut self, context: &DeviceContext) {
        self.data_path.apply_settings(context, &self.registers, self.chip.read_settings(&self.registers));
    }

    #[cold]
    fn update_link(&mut self, context: &DeviceContext) {
        self.has_carrier = context.link().is_up();
        let is_up = self.chip.update_link(context, &self.registers);
        if std::mem::replace(&mut self.is_link_up, is_up) != is_up {
            self.interrupts.signal_link_change();
        }
    }

    #[inline]
    fn poll_link(&mut self, context: &DeviceContext) {
        if self.has_carrier != context.link().is_up() {
            self.update_link(context);
        }
    }

    /// Returns the register of which the one at `offset` is an alias.
    fn find_alias_target(&self, offset: usize) -> Option<usize> {
        let alias = self.layout.aliases.iter().find(|alias| alias.offsets.contains(&offset))?;
        Some(alias.target + (offset - alias.offsets.start) / 4 * alias.target_stride)
    }

    /// Brings the register at `offset` up to date for a read.
    fn prepare_read(&mut self, context: &DeviceContext, offset: usize) {
        self.interrupts.prepare_read(context, &self.registers, offset);
        if let Some(target) = self.find_alias_target(offset) {
            self.registers.set(offset, self.registers.get(target));
        }
        if STATISTICS.contains(&offset) {
            self.data_path.flush_statistics(context, &self.registers);
        }
        // A read cannot clear the queue counters in the plain pages. Drivers read CRCERRS once in each pass over the
        // counters, so that read replaces them with the counts since the previous one.
        if offset == CRCERRS && !context.is_peeking() {
            let [received, sent] = self.data_path.take_queue_counts();
            self.chip.store_queue_counts(&self.registers, &received, &sent);
        }
    }

    fn handle_write(&mut self, context: &DeviceContext, offset: usize, value: u32) {
        if let Some(target) = self.find_alias_target(offset) {
            self.registers.set(target, self.registers.get(offset));
        }
        if offset == CTRL && value & self.layout.reset_bits != 0 {
            // After a fault the reset bit stays set, so that the driver's wait times out.
            if Operation::Reset.start(context).is_none() {
                self.reset_mac(context);
            }
        } else if offset == self.layout.eerd {
            self.registers.set(offset, self.eeprom.execute_read(context, value));
        } else if !self.interrupts.handle_write(context, offset, value)
            && self.chip.handle_write(context, &self.registers, offset, value)
        {
            self.update_settings(context);
            self.update_link(context);
        }
    }
}

impl PciDevice for IntelNic {
    fn config_space(&self) -> ConfigSpace {
        self.chip.create_config_space(self.params.mac)
    }

    fn bar_layout(&self, index: u8) -> BarLayout {
        if index == self.layout.msix_bar {
            return BarLayout { size: MSIX_BAR_SIZE, mapped: Vec::new() };
        }
        self.registers.layout(index)
    }

    fn registers(&self) -> &'static [Register] {
        self.layout.registers
    }

    fn read_bar(&mut self, context: &DeviceContext, _now: Time, bar: u8, offset: usize, data: &mut [u8]) {
        if bar != 0 {
            return data.fill(0);
        }
        // A driver flushes its writes with a read, so the model must have seen those to the plain pages by now.
        self.observe_stores(context);
        self.poll_link(context);
        let range = offset..offset + data.len();
        (offset & !3..range.end).step_by(4).for_each(|word_offset| self.prepare_read(context, word_offset));
        self.registers.read(context, offset, data);
        if range.contains(&self.layout.swsm) && !context.is_peeking() {
            self.registers.update(self.layout.swsm, |swsm| swsm | SWSM_DRIVERS);
        }
    }

    fn write_bar(&mut self, context: &DeviceContext, _now: Time, bar: u8, offset: usize, data: &[u8]) {
        if bar != 0 {
            return;
        }
        if context.is_strict() && !(offset | data.len()).is_multiple_of(4) {
            let cause = "registers take only whole, aligned 32-bit words";
            let detail = format_args!("write of {} bytes at {offset:#x} in BAR0: {cause}", data.len());
            return context.fail(rules::BAD_ACCESS_WIDTH, detail);
        }
        self.observe_stores(context);
        for write in self.registers.write(context, offset, data) {
            self.handle_write(context, write.register.offset, write.value as u32);
        }
        self.observe_stores(context);
    }

    fn reset(&mut self, context: &DeviceContext, _now: Time, _cause: ResetCause) {
        self.chip.reset();
        self.reset_mac(context);
    }

    /// The chips have no report for a fatal error, so the model disables its receiver and wakes the driver.
    fn halt(&mut self, context: &DeviceContext, _violation: &Violation) {
        let (offset, enable_bit) = self.layout.receive_enable;
        self.registers.update(offset, |value| value & !enable_bit);
        (0..self.layout.interrupts.vector_count).for_each(|vector| context.signal_interrupt(vector));
    }

    fn find_command(&self, name: &str) -> Option<u32> {
        let operation = self.layout.operations.iter().find(|operation| <&str>::from(*operation) == name)?;
        Some(*operation as u32)
    }

    fn inspector(&self) -> Option<&dyn Inspect> {
        Some(self)
    }
}

impl NetDevice for IntelNic {
    fn poll(&mut self, context: &DeviceContext, now: Time, tx: &mut dyn TxPort) -> PollResult {
        self.poll_link(context);
        let has_sent = self.data_path.poll(context, &self.registers, &mut self.interrupts, tx);
        let result = self.interrupts.poll(context, &self.registers, now);
        if has_sent { PollResult::Busy } else { result }
    }

    fn receive(&mut self, context: &DeviceContext, _now: Time, frames: &[Frame<'_>]) {
        self.data_path.receive(context, &self.registers, &mut self.interrupts, frames);
    }

    fn needs_polling(&self, _context: &DeviceContext) -> bool {
        self.data_path.is_enabled()
    }

    fn observe_stores(&mut self, context: &DeviceContext) {
        if !context.has_failed() {
            self.data_path.observe(context, &self.registers);
        }
    }

    fn enter_idle(&mut self, _context: &DeviceContext, _now: Time) -> Time {
        // In process, no timer follows.
        let count = if self.params.in_process { self.layout.queue_count } else { IDLE_SCAN_COUNT };
        self.data_path.scan_queues(&self.registers, count);
        Time::NEVER
    }
}

impl Inspect for IntelNic {
    fn list_queues(&self, context: &DeviceContext, max_entries: usize) -> Vec<QueueStatus> {
        self.data_path.running_rings().map(|ring| ring.status(context, max_entries)).collect()
    }

    fn list_pending_interrupts(&self, _context: &DeviceContext) -> Vec<String> {
        self.interrupts.list_pending()
    }

    fn find_memory_user(&self, _context: &DeviceContext, range: &RangeInclusive<BusAddr>) -> Option<String> {
        self.data_path.find_memory_user(&self.registers, range)
    }
}
