//! The Ethernet interface: its settings, slices and data path.

use std::ops::RangeInclusive;
use std::time::Duration;

use lanai_hal::MappedRegion;
use lanai_protocol::myri10g::{Command, Status};
use lanai_protocol::{BusAddr, Time};

use super::boot::{BUILT_IN_VERSION, FirmwareVariant};
use super::flow_control::ReceiveFifo;
use super::interrupts::{InterruptBlockLocation, LinkEvents};
use super::settings::{Settings, check_range};
use super::slice::Slice;
use super::{counters, rss, rules, sram, strict};
use crate::device::{DeviceContext, DeviceParams, PollResult, TxPort};
use crate::frame::Frame;
use crate::stats::{Counter, QueueStatus};
use crate::toolkit::Toeplitz;

/// The time for which a DMA read stays outstanding: the firmware's PCIe acknowledgement timeout.
const DMA_READ_DURATION: Duration = Duration::from_micros(12);
// Flags in the second argument of the command that enables slices.
const VECTOR_PER_SLICE: u32 = 1;
const SEND_QUEUE_PER_SLICE: u32 = 2;

pub(super) struct Ethernet {
    params: DeviceParams,
    memory: MappedRegion,
    firmware: FirmwareVariant,
    settings: Settings,
    /// Not empty after the first reset.
    slices: Vec<Slice>,
    events: LinkEvents,
    toeplitz: Toeplitz,
    rss_key: [u8; sram::RSS_KEY_LEN],
    fifo: ReceiveFifo,
    /// The firmware resets itself once the driver has acknowledged the interrupt for a Down command.
    is_going_down: bool,
    /// The time at which the DMA reads of the latest send are acknowledged.
    read_completion_time: Time,
}

impl Ethernet {
    pub(super) fn new(params: DeviceParams, memory: MappedRegion) -> Ethernet {
        Ethernet {
            params,
            memory,
            firmware: FirmwareVariant::from_version(BUILT_IN_VERSION),
            settings: Settings::default(),
            slices: Vec::new(),
            events: LinkEvents::default(),
            toeplitz: Toeplitz::default(),
            rss_key: rss::DEFAULT_KEY,
            fifo: ReceiveFifo::default(),
            is_going_down: false,
            read_completion_time: Time::ZERO,
        }
    }

    #[inline]
    pub(super) fn settings(&self) -> &Settings {
        &self.settings
    }

    pub(super) fn settings_mut(&mut self) -> &mut Settings {
        &mut self.settings
    }

    pub(super) fn firmware(&self) -> FirmwareVariant {
        self.firmware
    }

    /// Selects `firmware`, and restores the settings that only a boot restores. A reset must follow.
    pub(super) fn set_firmware(&mut self, firmware: FirmwareVariant) {
        self.firmware = firmware;
        self.rss_key = rss::DEFAULT_KEY;
        self.settings = Settings::default();
    }

    /// Returns whether the interface is up, or has an event that the driver has not been notified of.
    pub(super) fn is_in_use(&self) -> bool {
        self.settings.is_up || self.is_going_down || self.events.needs_interrupt()
    }

    pub(super) fn has_waiting_frames(&self) -> bool {
        self.fifo.frame_count() > 0
    }

    pub(super) fn has_outstanding_read(&self, now: Time) -> bool {
        self.settings.is_up && now < self.read_completion_time
    }

    /// Stops traffic, empties the rings and clears the settings, as the Reset command does.
    pub(super) fn reset(&mut self, context: &DeviceContext) {
        context.recover();
        context.interrupts().deassert();
        context.link().set_promiscuous(false);
        context.link().set_mapper(false);
        context.link().claim_address(self.params.mac);
        sram::clear_control_words(&self.memory);
        self.memory.span().write_bytes(sram::RSS_KEY, &self.rss_key);
        self.settings.reset();
        self.is_going_down = false;
        context.stats().add(Counter::NotUp, std::mem::take(&mut self.fifo).frame_count());
        self.events = LinkEvents::new(context.stats());
        self.slices.clear();
        self.grow_slices(context, 1);
    }

    fn grow_slices(&mut self, context: &DeviceContext, count: usize) {
        for index in self.slices.len()..count {
            self.slices.push(Slice::new(context, &self.memory, index, self.firmware, self.params.in_process));
        }
    }

    /// Converts a command's `argument` to a slice index. With one slice, drivers leave the argument uninitialized.
    pub(super) fn resolve_slice_index(&self, argument: u32) -> Result<usize, Status> {
        let index = if self.slices.len() == 1 { 0 } else { argument as usize };
        check_range(index < self.slices.len()).map(|()| index)
    }

    fn slice_mut(&mut self, argument: u32) -> Result<&mut Slice, Status> {
        let index = self.resolve_slice_index(argument)?;
        Ok(&mut self.slices[index])
    }

    /// Executes an Ethernet `command` that returns no value.
    pub(super) fn configure(
        &mut self,
        context: &DeviceContext,
        now: Time,
        command: Command,
        arguments: [u32; 3],
    ) -> Result<(), Status> {
        let address = BusAddr::from_halves(arguments[1], arguments[0]);
        match command {
            Command::UP => self.bring_up(context)?,
            Command::DOWN => self.bring_down(context, now),
            Command::RSS_KEY_CHANGED => {
                self.rss_key = self.memory.span().read(sram::RSS_KEY);
                self.toeplitz.set_key(&self.rss_key);
            }
            Command::SET_RSS => {
                self.settings.set_rss(arguments)?;
                self.toeplitz.set_key(&self.rss_key);
            }
            Command::SET_COMPLETION_RING => {
                self.slice_mut(arguments[2])?.rx_queue_mut().set_completion_ring(address)
            }
            Command::SET_INTERRUPT_BLOCK => {
                self.slice_mut(arguments[2] >> 16)?.set_interrupt_block(InterruptBlockLocation::new(address));
            }
            Command::SET_OLD_INTERRUPT_BLOCK => {
                self.slices[0].set_interrupt_block(InterruptBlockLocation::new_legacy(address))
            }
            Command::ENABLE_SLICES => {
                let (count, flags) = (arguments[0] as usize, arguments[1]);
                check_range(
                    (1..=sram::MAX_SLICES).contains(&count) && (count == 1 || flags & VECTOR_PER_SLICE != 0),
                )?;
                self.settings.has_send_queue_per_slice |= count > 1 && flags & SEND_QUEUE_PER_SLICE != 0;
                self.grow_slices(context, count);
            }
            _ => self.settings.apply_command(context.link(), self.firmware, command, arguments)?,
        }
        Ok(())
    }

    fn bring_up(&mut self, context: &DeviceContext) -> Result<(), Status> {
        let settings = &self.settings;
        let prerequisites = [
            (!self.is_going_down, Command::RESET),
            (settings.completion_slot_count != 0, Command::SET_COMPLETION_SIZE),
            (self.slices.iter().all(Slice::has_completion_ring), Command::SET_COMPLETION_RING),
            (self.slices[0].interrupt_block().is_some(), Command::SET_INTERRUPT_BLOCK),
            (settings.big_buffer_size != 0, Command::SET_BIG_SIZE),
            (settings.mtu != 0, Command::SET_MTU),
            (!settings.filter.unicast.is_empty(), Command::SET_MAC),
        ];
        if let Some((_, command)) = prerequisites.iter().find(|(is_done, _)| !is_done) {
            context.fail(
                rules::UP_BEFORE_SETUP,
                format_args!("command {command} has to come before {}", Command::UP),
            );
        }
        if context.has_failed() {
            return Err(Status::CLOSED);
        }
        check_range(settings.is_big_buffer_size_usable(self.firmware))?;
        self.slices.iter_mut().for_each(|slice| slice.set_tso_style(settings.has_ndis_tso_style));
        self.settings.filter.max_frame_len = self.settings.mtu;
        self.settings.is_up = true;
        self.events.record_up();
        self.update_link_events(context);
        Ok(())
    }

    fn bring_down(&mut self, context: &DeviceContext, now: Time) {
        self.settings.is_up = false;
        self.is_going_down = true;
        self.events.record_down();
        self.slices.iter_mut().for_each(|slice| slice.flush(context, &self.settings));
        self.poll_interrupts(context, now);
    }

    pub(super) fn set_send_queue_enabled(&mut self, index: usize, is_enabled: bool) {
        if let Some(slice) = self.slices.get_mut(index) {
            slice.set_send_enabled(is_enabled);
        }
    }

    pub(super) fn receive_pause_frame(&mut self, now: Time, quanta: u16) {
        self.settings.flow_control.pause(now, quanta);
        self.events.record_pause_frame();
    }

    #[inline]
    pub(super) fn validate_if_enabled(&mut self, context: &DeviceContext) {
        if strict::is_enabled(context) && self.settings.is_up {
            self.slices.iter_mut().for_each(|slice| slice.validate(context, &self.memory, &self.settings));
        }
    }

    /// Transmits one burst from each send queue that may send.
    #[inline]
    pub(super) fn poll_send(
        &mut self,
        context: &DeviceContext,
        now: Time,
        tx: &mut dyn TxPort,
    ) -> PollResult {
        self.validate_if_enabled(context);
        if let Some(until) = self.settings.flow_control.paused_until(now) {
            return PollResult::Idle { until };
        }
        if !self.settings.is_up || (context.faults().is_send_stuck() | context.has_failed()) {
            return PollResult::IDLE;
        }
        let boundary = self.firmware.send_boundary;
        let mut has_sent = false;
        if self.settings.has_send_queue_per_slice {
            // On a contended link, only the queues whose next frame has the highest class may send.
            let is_contended = context.link().is_contended();
            let class_of = |slice: &Slice| if is_contended { slice.next_send_class(context) } else { None };
            let highest_class =
                self.slices.iter().filter(|slice| slice.is_send_enabled()).filter_map(class_of).max();
            for slice in &mut self.slices {
                if slice.is_send_enabled() && class_of(slice) >= highest_class {
                    has_sent |= slice.poll_send(context, tx, boundary);
                }
            }
        } else {
            has_sent = self.slices[0].poll_send(context, tx, boundary);
        }
        if !has_sent {
            return PollResult::IDLE;
        }
        self.read_completion_time = now + DMA_READ_DURATION;
        PollResult::Busy
    }

    #[inline]
    pub(super) fn receive(&mut self, context: &DeviceContext, frames: &[Frame<'_>]) {
        if !self.settings.is_up {
            return context.stats().add(Counter::NotUp, frames.len());
        }
        self.validate_if_enabled(context);
        let settings = &self.settings;
        if settings.flow_control.is_enabled() | self.has_waiting_frames() | (settings.rss_hash_type != 0) {
            self.store_or_queue(context, frames);
        } else {
            let queue = self.slices[0].rx_queue_mut();
            let count_drop = |reason| context.stats().add(reason, 1);
            settings
                .filter
                .split_accepted(frames, count_drop, |accepted| queue.store(context, settings, accepted));
        }
        self.update_link_events(context);
    }

    /// Stores or drops `frame`. Returns `false` if flow control makes it wait for a buffer instead.
    fn try_store(&mut self, context: &DeviceContext, frame: &Frame<'_>) -> bool {
        let Ethernet { settings, slices, memory, toeplitz, .. } = self;
        if let Some(reason) = settings.filter.drop_reason(frame) {
            context.stats().add(reason, 1);
            return true;
        }
        let mut index = 0;
        if settings.rss_hash_type != 0 {
            index = rss::look_up_slice(memory.span(), settings, toeplitz, frame) % slices.len();
        }
        let queue = slices[index].rx_queue_mut();
        let must_wait = settings.flow_control.is_enabled() && !queue.has_buffers(settings, frame.size());
        if !must_wait {
            queue.store(context, settings, std::slice::from_ref(frame));
        }
        !must_wait
    }

    #[inline(never)]
    fn store_or_queue(&mut self, context: &DeviceContext, frames: &[Frame<'_>]) {
        self.poll_waiting_frames(context);
        for frame in frames {
            let is_stored = !self.has_waiting_frames() && self.try_store(context, frame);
            if !is_stored && !self.fifo.push(frame) {
                context.stats().add(counters::LINK_OVERFLOW, 1);
            }
        }
    }

    /// Stores the waiting frames for which the driver has posted buffers.
    #[inline]
    pub(super) fn poll_waiting_frames(&mut self, context: &DeviceContext) -> PollResult {
        if !self.has_waiting_frames() || !self.settings.is_up {
            return PollResult::IDLE;
        }
        let mut fifo = std::mem::take(&mut self.fifo);
        let stored_count = fifo.drain_while(|frame| self.try_store(context, frame));
        self.fifo = fifo;
        if stored_count > 0 { PollResult::Busy } else { PollResult::IDLE }
    }

    /// Records new drops and link changes. With the extension, also writes them to the interrupt block immediately.
    #[inline]
    fn update_link_events(&mut self, context: &DeviceContext) {
        if self.settings.is_up && self.events.is_outdated(context) {
            let has_extension = self.settings.extension.is_some();
            self.events.update(context, has_extension);
            if has_extension {
                self.slices[0].write_statistics(context, &self.events);
            }
        }
    }

    /// Deasserts INTx if the driver has written the deassert word, and returns whether it has.
    #[inline]
    pub(super) fn poll_intx_deassert(&mut self, context: &DeviceContext) -> bool {
        let is_requested = context.interrupts().is_asserted() && sram::is_deassert_requested(&self.memory);
        if is_requested {
            context.interrupts().deassert();
            if let Some(block) = self.slices[0].interrupt_block() {
                block.clear_valid(context);
            }
        }
        is_requested
    }

    /// Raises the interrupts that are due and for which the firmware holds the tokens.
    #[inline]
    pub(super) fn poll_interrupts(&mut self, context: &DeviceContext, now: Time) -> PollResult {
        self.update_link_events(context);
        let mut result = if self.poll_intx_deassert(context) { PollResult::Busy } else { PollResult::IDLE };
        if self.is_going_down
            && !self.events.needs_interrupt()
            && sram::holds_token(&self.memory, 0, sram::Token::Block)
        {
            self.reset(context);
        }
        for slice in &mut self.slices {
            result = result.merge(slice.poll_interrupt(
                context,
                now,
                &self.memory,
                &self.settings,
                &mut self.events,
            ));
        }
        result
    }

    pub(super) fn list_queues(&self, max_entries: usize) -> Vec<QueueStatus> {
        self.slices.iter().flat_map(|slice| slice.list_queues(max_entries)).collect()
    }

    pub(super) fn list_pending_interrupts(&self) -> Vec<String> {
        self.slices
            .iter()
            .flat_map(|slice| slice.list_pending_interrupts(&self.memory, &self.events))
            .collect()
    }

    pub(super) fn find_memory_user(&self, range: &RangeInclusive<BusAddr>) -> Option<String> {
        let mut active_slices = self.slices.iter().filter(|_| self.settings.is_up);
        active_slices.find_map(|slice| slice.find_memory_user(&self.settings, range))
    }
}
