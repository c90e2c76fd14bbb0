//! The Myri-10G as a LANai Z8E that executes firmware, which is the vendor's unless the user names an image.
//!
//! The chip is [`lanai_z8e::Chip`]. This module is the card and the root complex around it, and decides when it runs.

mod commands;
mod host;
mod image;
mod pci;
mod report;
mod root_complex;
pub mod rules;
mod schedule;

use std::sync::Arc;

use lanai_hal::{BarLayout, MappedRegion, Span};
use lanai_protocol::myri10g::{Command, EepromStrings, bar0};
use lanai_protocol::{MacAddr, Time};
use lanai_z8e::{Chip, ReceiveError, SpecialRegister};
use strum::VariantArray;
use zerocopy::IntoBytes;

use self::commands::CommandObserver;
use self::host::FrameSink;
pub(super) use self::image::load_default_image;
pub use self::image::load_image;
use self::pci::MirroredRegisters;
use self::root_complex::{BAR0_ADDRESS, BAR2_ADDRESS, POLL_BUDGET, RootComplex};
use self::schedule::Schedule;
use crate::device::{
    ConfigSpace, DeviceContext, DeviceParams, Inspect, NetDevice, PciDevice, PollResult, Register,
    ResetCause, TxPort,
};
use crate::frame::Frame;
use crate::stats::{Counter, QueueStatus};

/// Drop, counted at the receiver: the firmware has not emptied the chip's Ethernet buffer in time.
pub const RECEIVE_OVERFLOW: Counter = Counter::new(0, "receive-overflow").into_drop();

/// The reboot status after an injected `reboot`. The cause is in bits 31:26, and its real codes are not public.
const INJECTED_REBOOT_STATUS: u32 = 1 << 26;

/// One function of a Myri-10G that executes firmware.
pub struct Z8e {
    params: DeviceParams,
    image: Arc<[u8]>,
    sram: MappedRegion,
    root: RootComplex,
    mirrored_registers: MirroredRegisters,
    commands: CommandObserver,
    schedule: Schedule,
    is_link_up: bool,
    /// Since the last poll, a run has failed to make space in the Ethernet buffer.
    is_receiver_stalled: bool,
}

impl Z8e {
    /// Creates a function that boots `image` at each [`PciDevice::reset`]. See [`load_image`].
    ///
    /// # Errors
    ///
    /// Fails if `image` would overwrite the EEPROM strings, or if the SRAM cannot be allocated.
    pub fn new(params: DeviceParams, image: Arc<[u8]>) -> lanai_hal::Result<Z8e> {
        if image.len() > bar0::STRINGS {
            let expected = format_args!("at most {}", bar0::STRINGS);
            return Err(lanai_hal::Error::invalid_argument(
                "the firmware image's length",
                image.len(),
                expected,
            ));
        }
        let sram = params.allocate_bar_memory(bar0::SRAM_SIZE)?;
        Ok(Z8e {
            params,
            image,
            root: RootComplex::new(Chip::new(sram.clone())),
            sram,
            mirrored_registers: MirroredRegisters::default(),
            commands: CommandObserver::default(),
            schedule: Schedule::default(),
            is_link_up: true,
            is_receiver_stalled: false,
        })
    }

    /// Returns the chip.
    pub fn chip(&self) -> &Chip {
        self.root.chip()
    }

    /// Gives the chip the time, the link state and the enable bits. This precedes every other input.
    #[inline]
    fn update_inputs(&mut self, context: &DeviceContext, now: Time) {
        let (chip, is_link_up) = (self.root.chip_mut(), context.link().is_up());
        if std::mem::replace(&mut self.is_link_up, is_link_up) != is_link_up {
            self.schedule.record_activity(now);
        }
        self.schedule.skip_idle_time(chip, now);
        chip.set_link_up(is_link_up);
        self.mirrored_registers.update(&mut self.root, context);
    }

    /// Passes `frame` to the chip. Senders on the `fast` clock have no rate limit, so a full buffer makes it run first.
    fn receive_frame(&mut self, context: &DeviceContext, frame: &Frame<'_>) -> Result<(), ReceiveError> {
        if !self.chip().can_receive_frame(frame.size()) && !self.is_receiver_stalled {
            self.root.run(context, FrameSink::Hold, POLL_BUDGET);
            self.is_receiver_stalled = !self.chip().can_receive_frame(frame.size());
        }
        let mut header = *frame.header();
        self.root.chip_mut().receive_frame(&[Span::from(header.as_mut_bytes()), frame.payload()])
    }
}

fn create_eeprom_strings(mac: MacAddr) -> EepromStrings {
    let [.., high, middle, low] = mac.0;
    let serial_number = 1 + u32::from_be_bytes([0, high, middle, low]);
    // This product has a CX4 port, which needs no PHY.
    EepromStrings(vec![format!("MAC={mac}"), format!("SN={serial_number}"), "PC=10G-PCIE-8A-C".into()])
}

impl PciDevice for Z8e {
    fn config_space(&self) -> ConfigSpace {
        pci::create_config_space()
    }

    fn bar_layout(&self, index: u8) -> BarLayout {
        match index {
            0 => BarLayout { size: bar0::SIZE, mapped: vec![(0, self.sram.clone())] },
            2 => BarLayout { size: pci::BAR2_SIZE, mapped: Vec::new() },
            _ => BarLayout::default(),
        }
    }

    fn registers(&self) -> &'static [Register] {
        super::myri10g::REGISTERS
    }

    fn read_bar(&mut self, context: &DeviceContext, now: Time, bar: u8, offset: usize, data: &mut [u8]) {
        // A card's firmware answers reads of the SRAM too. This way they also work after it has stopped.
        if let Some(source) = self.sram.span().get(offset, data.len()).filter(|_| bar == 0) {
            return source.read_bytes(0, data);
        }
        self.update_inputs(context, now);
        self.root.read_memory(context, if bar == 0 { BAR0_ADDRESS } else { BAR2_ADDRESS } + offset, data);
    }

    fn write_bar(&mut self, context: &DeviceContext, now: Time, bar: u8, offset: usize, data: &[u8]) {
        self.schedule.record_activity(now);
        self.update_inputs(context, now);
        match (bar, offset.checked_sub(bar0::COMMAND)) {
            (0, Some(mailbox_offset @ ..bar0::MAILBOX_LEN)) => {
                return self.commands.write(&mut self.root, context, mailbox_offset, data);
            }
            (0, _) if (bar0::HANDOFF..bar0::HANDOFF + bar0::MAILBOX_LEN).contains(&offset) => {
                return self.commands.write_handoff(&mut self.root, context, offset - bar0::HANDOFF, data);
            }
            (0, _) => {
                let (sram_data, rest) = data.split_at(bar0::SRAM_SIZE.saturating_sub(offset).min(data.len()));
                self.sram.span().store_ascending(offset, sram_data);
                self.root.write_memory(context, BAR0_ADDRESS + offset + sram_data.len(), rest);
            }
            _ => self.root.write_memory(context, BAR2_ADDRESS + offset, data),
        }
        self.root.run_until_idle(context, FrameSink::Hold);
    }

    fn forward_config_read(&mut self, context: &DeviceContext, now: Time, offset: usize, data: &mut [u8]) {
        self.update_inputs(context, now);
        pci::forward_read(&mut self.root, context, offset, data);
    }

    fn forward_config_write(&mut self, context: &DeviceContext, now: Time, offset: usize, data: &[u8]) {
        self.update_inputs(context, now);
        pci::forward_write(&mut self.root, context, offset, data);
        self.mirrored_registers.restore_after_reset(&mut self.root, context);
    }

    fn reset(&mut self, context: &DeviceContext, now: Time, cause: ResetCause) {
        let sram = self.sram.span();
        sram.fill(0);
        sram.write_bytes(0, &self.image);
        sram.write_bytes(bar0::STRINGS, &create_eeprom_strings(self.params.mac).to_bytes());
        let mut chip = Chip::new(self.sram.clone());
        chip.set_reboot_status(if cause == ResetCause::InternalError { INJECTED_REBOOT_STATUS } else { 0 });
        self.root = RootComplex::new(chip);
        self.root.boot(context);
        self.mirrored_registers = MirroredRegisters::configure_firmware(&mut self.root, context);
        self.commands = CommandObserver::default();
        self.schedule = Schedule::new(now);
    }

    fn find_command(&self, name: &str) -> Option<u32> {
        (0..=64).find(|number| Command(*number).name().as_deref() == Some(name))
    }

    fn inspector(&self) -> Option<&dyn Inspect> {
        Some(self)
    }
}

impl NetDevice for Z8e {
    fn poll(&mut self, context: &DeviceContext, now: Time, tx: &mut dyn TxPort) -> PollResult {
        if self.params.in_process && now < self.schedule.resume_time() {
            return PollResult::Idle { until: self.schedule.resume_time() };
        }
        self.update_inputs(context, now);
        self.is_receiver_stalled = false;
        let start_count = self.chip().instruction_count();
        let outcome = self.root.run(context, FrameSink::Link(tx), POLL_BUDGET);
        if self.params.in_process {
            let executed_count = self.chip().instruction_count() - start_count;
            self.schedule
                .charge_instructions(now, if outcome.is_busy { POLL_BUDGET } else { executed_count });
        }
        if outcome.has_output {
            self.schedule.record_activity(now);
        }
        if outcome.is_busy || outcome.has_output {
            PollResult::Busy
        } else {
            PollResult::Idle { until: self.schedule.next_timer(self.chip()) }
        }
    }

    fn receive(&mut self, context: &DeviceContext, now: Time, frames: &[Frame<'_>]) {
        self.schedule.record_activity(now);
        self.update_inputs(context, now);
        let stats = context.stats();
        for frame in frames {
            match self.receive_frame(context, frame) {
                Ok(()) => {
                    stats.add(Counter::ReceivedFrames, 1);
                    stats.add(Counter::ReceivedBytes, frame.size());
                }
                Err(ReceiveError::Disabled) => stats.add(Counter::NotUp, 1),
                Err(ReceiveError::BufferFull) => stats.add(RECEIVE_OVERFLOW, 1),
            }
        }
    }

    /// Any word of the SRAM can be an input of the firmware's idle loop.
    fn needs_polling(&self, _context: &DeviceContext) -> bool {
        true
    }
}

impl Inspect for Z8e {
    /// The rings are the firmware's own data structures, which the model does not know.
    fn list_queues(&self, _context: &DeviceContext, _max_entries: usize) -> Vec<QueueStatus> {
        Vec::new()
    }

    fn read_processor_registers(&self) -> Vec<(String, u32)> {
        let chip = self.chip();
        let name_general =
            |(number, value)| (if number == 2 { "pc".into() } else { format!("r{number}") }, value);
        let general = chip.general_registers().into_iter().enumerate().map(name_general);
        let special = SpecialRegister::VARIANTS
            .iter()
            .map(|register| (register.to_string(), chip.special_register(*register)));
        general.chain([("flags".into(), chip.flags())]).chain(special).collect()
    }
}
