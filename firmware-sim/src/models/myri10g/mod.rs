//! A behavioural model of the Myri-10G and its Ethernet firmware. It executes no LANai code.
//!
//! Each poll corresponds to one iteration of the firmware's dispatch loop. On the `fast` clock, the sender's and the
//! receiver's DMA together are one copy.
//!
//! The *extension* is the set of commands and registers that lanai adds to Myricom's interface; see [`extension`].

mod boot;
mod commands;
pub mod counters;
mod ethernet;
mod flow_control;
mod gather;
mod interrupts;
pub(super) mod mailbox;
mod pci;
mod rings;
mod rss;
pub mod rules;
mod rx;
mod settings;
mod slice;
mod sram;
mod strict;
mod token_monitor;
mod transport;
mod tx;

use std::ops::{Range, RangeInclusive};

use lanai_hal::{BarLayout, MappedRegion};
use lanai_protocol::myri10g::{BootRequest, bar0, doorbell, extension};
use lanai_protocol::{BusAddr, MacAddr, Time};
use lanai_transport::ClassStats;
use zerocopy::transmute;

use self::boot::FirmwareVariant;
use self::commands::CommandProcessor;
pub use self::commands::Commands;
use self::ethernet::Ethernet;
use self::mailbox::Mailbox;
use self::transport::Transport;
use crate::device::{
    ConfigSpace, DeviceContext, DeviceParams, Inspect, NetDevice, PacketSink, PciDevice, PollResult,
    Register, ResetCause, TxPort,
};
use crate::frame::Frame;
use crate::stats::QueueStatus;
use crate::trace::TraceCategory;
use crate::violation::{Rule, Violation};

/// The ranges of BAR0 that are ordinary memory, which a driver can map.
const MAPPED_RANGES: [Range<usize>; 2] = [0..bar0::SRAM_SIZE, extension::AREA];
const MAILBOX_OFFSETS: [usize; 3] = [bar0::COMMAND, bar0::HANDOFF, bar0::KEEP_ALIVE];
/// The trapped parts of BAR0, in 32-bit words. Their contents are big-endian, and they read as 0.
pub(crate) const REGISTERS: &[Register] = &[
    Register::new("COMMAND", bar0::COMMAND).array(bar0::MAILBOX_LEN / 4, 4).write_only(),
    Register::new("HANDOFF", bar0::HANDOFF).array(bar0::MAILBOX_LEN / 4, 4).write_only(),
    Register::new("KEEP_ALIVE", bar0::KEEP_ALIVE).array(bar0::MAILBOX_LEN / 4, 4).write_only(),
    Register::new("SEND_GO", bar0::SEND_GO).array(sram::MAX_SLICES, bar0::DOORBELL_STRIDE).write_only(),
    Register::new("SEND_STOP", bar0::SEND_STOP).array(sram::MAX_SLICES, bar0::DOORBELL_STRIDE).write_only(),
    Register::new("WAKEUP", extension::WAKEUP_DOORBELL).write_only(),
];
/// The reboot status after an SRAM parity error. The real codes are not public, and drivers only log the value.
const PARITY_REBOOT_STATUS: u32 = 1;

/// One function of an emulated Myri-10G.
pub struct Myri10g {
    mac: MacAddr,
    /// BAR0, up to the end of its last mapped range.
    memory: MappedRegion,
    mailboxes: [Mailbox; MAILBOX_OFFSETS.len()],
    commands: CommandProcessor,
    ethernet: Ethernet,
    transport: Transport,
    reboot_status: u32,
    /// The target of keep-alive reads while they are enabled.
    keep_alive_address: Option<BusAddr>,
    idle_state: doorbell::IdleState,
}

impl Myri10g {
    /// Creates a function, which is usable after its first [`PciDevice::reset`].
    ///
    /// # Errors
    ///
    /// Fails if the SRAM cannot be allocated.
    pub fn new(params: DeviceParams) -> lanai_hal::Result<Myri10g> {
        let memory = params.allocate_bar_memory(extension::AREA.end)?;
        Ok(Myri10g {
            mac: params.mac,
            mailboxes: Default::default(),
            commands: CommandProcessor::default(),
            ethernet: Ethernet::new(params, memory.clone()),
            transport: Transport::new(params.mac),
            memory,
            reboot_status: 0,
            keep_alive_address: None,
            idle_state: doorbell::IdleState::new(params.in_process),
        })
    }

    /// Adds the custom firmware `commands`.
    pub fn with_commands(mut self, commands: impl Commands + 'static) -> Myri10g {
        self.commands.set_custom_commands(Box::new(commands));
        self
    }

    /// Delivers an IEEE 802.3x pause frame. Unless the driver has disabled flow control, Ethernet transmission stops
    /// for `quanta` times 512 bit times. The emulated switch itself sends no pause frames.
    pub fn receive_pause_frame(&mut self, now: Time, quanta: u16) {
        self.ethernet.receive_pause_frame(now, quanta);
    }

    /// Starts the firmware with `version`.
    fn boot(&mut self, context: &DeviceContext, version: &str) {
        boot::write_boot_data(self.memory.span(), self.mac, version);
        self.keep_alive_address = None;
        self.mailboxes = Default::default();
        self.commands.cancel_pending();
        self.transport.detach();
        self.ethernet.set_firmware(FirmwareVariant::from_version(version));
        self.ethernet.reset(context);
    }

    fn write_mailbox(
        &mut self,
        context: &DeviceContext,
        now: Time,
        index: usize,
        offset: usize,
        data: &[u8],
    ) {
        let (mailbox, mailbox_offset) = (&mut self.mailboxes[index], MAILBOX_OFFSETS[index]);
        if context.is_strict()
            && let Some(byte) = mailbox.find_skipped_byte(offset, data.len())
        {
            let detail = format_args!(
                "the mailbox at {mailbox_offset:#x} got a new request, but not byte {byte} of the last"
            );
            context.fail(rules::PARTIAL_MAILBOX, detail);
        }
        let Some(request) = mailbox.write(offset, data) else { return };
        match mailbox_offset {
            bar0::COMMAND => self.commands.start(
                context,
                now,
                transmute!(request),
                &mut self.ethernet,
                &mut self.transport,
            ),
            bar0::HANDOFF => self.handle_handoff(context, transmute!(request)),
            _ => self.handle_keep_alive(context, transmute!(request)),
        }
    }

    fn handle_handoff(&mut self, context: &DeviceContext, request: BootRequest) {
        match boot::read_image_version(self.memory.span(), &request) {
            Ok(version) => {
                context
                    .tracer()
                    .trace(TraceCategory::Command, format_args!("handoff to firmware {version:?}"));
                self.boot(context, &version);
                boot::confirm_request(context, &request);
            }
            Err(error) => context.fail(rules::BAD_FIRMWARE, error),
        }
    }

    /// Records the keep-alive address. The model issues no reads, because they only work around a chipset defect.
    fn handle_keep_alive(&mut self, context: &DeviceContext, request: BootRequest) {
        let [high, low, enable, _] = request.arguments.map(|word| word.get());
        let message = if enable == 0 { "keep-alive reads off" } else { "keep-alive reads on" };
        context.tracer().trace(TraceCategory::Command, message);
        self.keep_alive_address = (enable != 0).then_some(BusAddr::from_halves(high, low));
        boot::confirm_request(context, &request);
    }

    fn write_send_doorbell(&mut self, context: &DeviceContext, offset: usize) {
        let is_go = offset < bar0::SEND_STOP;
        let (name, base) = if is_go { ("GO", bar0::SEND_GO) } else { ("STOP", bar0::SEND_STOP) };
        let index = (offset - base) / bar0::DOORBELL_STRIDE;
        context.tracer().trace(TraceCategory::Doorbell, format_args!("{name} for send queue {index}"));
        self.ethernet.set_send_queue_enabled(index, is_go);
    }
}

fn is_mapped(offset: usize, len: usize) -> bool {
    MAPPED_RANGES.iter().any(|range| range.start <= offset && offset + len <= range.end)
}

fn signal_all_vectors(context: &DeviceContext) {
    (0..pci::MSIX_VECTOR_COUNT).for_each(|vector| context.signal_interrupt(vector));
}

impl PciDevice for Myri10g {
    fn config_space(&self) -> ConfigSpace {
        pci::create_config_space(self.mac)
    }

    fn bar_layout(&self, index: u8) -> BarLayout {
        let map_range = |range: Range<usize>| Some((range.start, self.memory.get(range.start, range.len())?));
        match index {
            0 => BarLayout {
                size: bar0::SIZE,
                mapped: MAPPED_RANGES.into_iter().filter_map(map_range).collect(),
            },
            pci::MSIX_BAR => BarLayout { size: pci::MSIX_BAR_SIZE, mapped: Vec::new() },
            _ => BarLayout::default(),
        }
    }

    fn registers(&self) -> &'static [Register] {
        REGISTERS
    }

    fn read_bar(&mut self, _context: &DeviceContext, _now: Time, bar: u8, offset: usize, data: &mut [u8]) {
        data.fill(0);
        if bar == 0 && is_mapped(offset, data.len()) {
            self.memory.span().read_bytes(offset, data);
        }
    }

    fn write_bar(&mut self, context: &DeviceContext, now: Time, bar: u8, offset: usize, data: &[u8]) {
        let mailbox_index =
            MAILBOX_OFFSETS.iter().position(|start| (*start..start + bar0::MAILBOX_LEN).contains(&offset));
        if bar == pci::MSIX_BAR {
            // This BAR contains only the MSI-X structures, which the emulator implements.
        } else if is_mapped(offset, data.len()) {
            self.memory.span().write_bytes(offset, data);
            // A hypervisor traps these writes while INTx is asserted, and samples the pin after each one.
            self.ethernet.poll_intx_deassert(context);
        } else if let Some(index) = mailbox_index {
            self.write_mailbox(context, now, index, offset - MAILBOX_OFFSETS[index], data);
        } else if (bar0::SEND_GO..extension::AREA.start).contains(&offset) {
            self.write_send_doorbell(context, offset);
        } else if offset == extension::WAKEUP_DOORBELL {
            context.tracer().trace(TraceCategory::Doorbell, "wake");
        } else if context.is_strict() {
            let len = data.len();
            context.fail(
                Rule::StrayWrite,
                format_args!("write of {len} bytes at {offset:#x} in BAR{bar}, which has no register there"),
            );
        }
    }

    fn handle_config_write(&mut self, config: &mut ConfigSpace, offset: usize) {
        pci::handle_vendor_write(
            config,
            offset,
            self.memory.span().at(0, bar0::SRAM_SIZE),
            self.reboot_status,
        );
    }

    fn resume_dma(&mut self, context: &DeviceContext, now: Time) {
        self.commands.resume(context, now, &mut self.ethernet, &mut self.transport);
    }

    fn reset(&mut self, context: &DeviceContext, _now: Time, cause: ResetCause) {
        let had_extension = self.ethernet.settings().extension.is_some();
        self.boot(context, boot::BUILT_IN_VERSION);
        if cause == ResetCause::InternalError {
            self.reboot_status = PARITY_REBOOT_STATUS;
            if had_extension {
                sram::publish_failure(&self.memory, "the card has rebooted after an SRAM parity error");
                signal_all_vectors(context);
            }
        }
    }

    fn halt(&mut self, context: &DeviceContext, violation: &Violation) {
        self.ethernet.settings_mut().is_up = false;
        sram::publish_failure(&self.memory, &format!("{}: {}", violation.rule, violation.detail));
        if self.ethernet.settings().extension.is_some() {
            signal_all_vectors(context);
        }
    }

    fn find_command(&self, name: &str) -> Option<u32> {
        self.commands.find_command(name).map(|command| command.0)
    }

    fn inspector(&self) -> Option<&dyn Inspect> {
        Some(self)
    }
}

impl NetDevice for Myri10g {
    fn poll(&mut self, context: &DeviceContext, now: Time, tx: &mut dyn TxPort) -> PollResult {
        let result = self.ethernet.poll_send(context, now, tx);
        let result = result.merge(self.ethernet.poll_waiting_frames(context));
        let result = result.merge(self.transport.poll(context, now, tx));
        result.merge(self.ethernet.poll_interrupts(context, now))
    }

    fn receive(&mut self, context: &DeviceContext, now: Time, frames: &[Frame<'_>]) {
        if self.transport.is_attached() {
            frames.iter().for_each(|frame| self.transport.receive_frame(context, now, frame));
        } else {
            self.ethernet.receive(context, frames);
        }
    }

    fn needs_polling(&self, context: &DeviceContext) -> bool {
        // The driver's write that deasserts INTx goes to mapped memory, and rings no doorbell.
        context.interrupts().is_asserted()
            || self.ethernet.has_waiting_frames()
            || (self.ethernet.settings().extension.is_none() && self.ethernet.is_in_use())
    }

    fn observe_stores(&mut self, context: &DeviceContext) {
        self.ethernet.validate_if_enabled(context);
    }

    fn enter_idle(&mut self, _context: &DeviceContext, now: Time) -> Time {
        match self.ethernet.settings().extension {
            Some(_) => self.idle_state.request_wakeup(sram::need_wakeup(&self.memory), now),
            None => Time::NEVER,
        }
    }

    fn exit_idle(&mut self) {
        doorbell::cancel_wakeup_request(sram::need_wakeup(&self.memory));
    }

    fn shut_down(&mut self, _context: &DeviceContext, tx: &mut dyn TxPort) {
        self.transport.detach();
        self.transport.send_shutdown_packets(tx);
    }

    fn packet_sink(&mut self) -> Option<&mut dyn PacketSink> {
        self.transport.packet_sink()
    }
}

impl Inspect for Myri10g {
    fn list_queues(&self, _context: &DeviceContext, max_entries: usize) -> Vec<QueueStatus> {
        self.ethernet.list_queues(max_entries)
    }

    fn list_pending_interrupts(&self, _context: &DeviceContext) -> Vec<String> {
        self.ethernet.list_pending_interrupts()
    }

    fn class_stats(&self) -> Vec<ClassStats> {
        self.transport.class_stats()
    }

    fn find_memory_user(&self, _context: &DeviceContext, range: &RangeInclusive<BusAddr>) -> Option<String> {
        match self.keep_alive_address.filter(|address| range.contains(address)) {
            Some(address) => Some(format!("keep-alive reads of {address} are enabled")),
            None => self.ethernet.find_memory_user(range),
        }
    }
}
