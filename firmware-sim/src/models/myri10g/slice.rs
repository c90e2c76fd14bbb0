//! A slice: one send queue, one receive queue and their interrupt.

use std::ops::RangeInclusive;

use lanai_hal::MappedRegion;
use lanai_protocol::myri10g::{Completion, InterruptBlock};
use lanai_protocol::pci::InterruptKind;
use lanai_protocol::{BusAddr, Class, Time};

use super::boot::FirmwareVariant;
use super::interrupts::{InterruptBlockLocation, LinkEvents};
use super::rx::RxQueue;
use super::settings::Settings;
use super::sram::{self, Token};
use super::strict::{self, DescriptorValidator};
use super::token_monitor::{OverdueToken, TokenMonitor};
use super::tx::TxQueue;
use crate::device::{DeviceContext, PollResult, TxPort};
use crate::stats::QueueStatus;
use crate::toolkit::InterruptModerator;

pub(super) struct Slice {
    index: usize,
    tx_queue: TxQueue,
    rx_queue: RxQueue,
    validator: DescriptorValidator,
    /// The driver has written the GO doorbell, and has not written the STOP doorbell since.
    is_send_enabled: bool,
    interrupt_block: Option<InterruptBlockLocation>,
    /// The send count that the last interrupt reported.
    notified_send_count: u32,
    /// The send count that was last written without an interrupt.
    published_send_count: u32,
    moderator: InterruptModerator,
    token_monitor: TokenMonitor,
    /// The validator's count of published descriptors at the last interrupt.
    descriptor_count_at_interrupt: u32,
}

impl Slice {
    pub(super) fn new(
        context: &DeviceContext,
        memory: &MappedRegion,
        index: usize,
        firmware: FirmwareVariant,
        is_in_process: bool,
    ) -> Slice {
        let tx_queue = TxQueue::new(memory, index, firmware.send_slot_count);
        sram::initialize_tokens(memory, index);
        Slice {
            index,
            validator: DescriptorValidator::new(context, tx_queue.ring()),
            tx_queue,
            rx_queue: RxQueue::new(memory, index, firmware.receive_slot_count),
            is_send_enabled: false,
            interrupt_block: None,
            notified_send_count: 0,
            published_send_count: 0,
            moderator: InterruptModerator::default(),
            token_monitor: TokenMonitor::new(is_in_process),
            descriptor_count_at_interrupt: 0,
        }
    }

    #[inline]
    pub(super) fn rx_queue_mut(&mut self) -> &mut RxQueue {
        &mut self.rx_queue
    }

    pub(super) fn has_completion_ring(&self) -> bool {
        self.rx_queue.completion_ring().is_some()
    }

    pub(super) fn interrupt_block(&self) -> Option<InterruptBlockLocation> {
        self.interrupt_block
    }

    pub(super) fn set_interrupt_block(&mut self, block: InterruptBlockLocation) {
        self.interrupt_block = Some(block);
    }

    pub(super) fn set_tso_style(&mut self, is_ndis: bool) {
        self.tx_queue.set_tso_style(is_ndis);
    }

    pub(super) fn is_send_enabled(&self) -> bool {
        self.is_send_enabled
    }

    pub(super) fn set_send_enabled(&mut self, is_enabled: bool) {
        self.is_send_enabled = is_enabled;
    }

    pub(super) fn next_send_class(&self, context: &DeviceContext) -> Option<Class> {
        self.tx_queue.next_class(context)
    }

    /// Sends one burst. The result is that of [`TxQueue::poll`].
    #[inline]
    pub(super) fn poll_send(
        &mut self,
        context: &DeviceContext,
        tx: &mut dyn TxPort,
        boundary: usize,
    ) -> bool {
        // A descriptor that was published after the last validation waits for the next poll.
        let limit = if strict::is_enabled(context) {
            self.validator.validated_count(self.tx_queue.ring())
        } else {
            usize::MAX
        };
        let has_sent = self.tx_queue.poll(context, tx, boundary, limit);
        if has_sent && context.is_strict() {
            self.validator.release_consumed(context, self.tx_queue.ring());
        }
        has_sent
    }

    /// Writes the buffered completions, and exempts the next interrupt from coalescing.
    pub(super) fn flush(&mut self, context: &DeviceContext, settings: &Settings) {
        self.rx_queue.flush_completions(context, settings);
        self.moderator = InterruptModerator::default();
    }

    /// Traces everything that the driver has posted since the last call, and in strict mode validates it.
    #[cold]
    pub(super) fn validate(&mut self, context: &DeviceContext, memory: &MappedRegion, settings: &Settings) {
        self.validator.validate_sends(context, self.tx_queue.ring());
        self.validator.validate_receive_buffers(context, settings, self.rx_queue.rings());
        if context.is_strict() {
            self.rx_queue.validate_next_slot(context, settings);
            strict::validate_tokens(context, memory, self.index);
        }
    }

    /// Writes the counters and the link state to the interrupt block, without an interrupt.
    #[cold]
    pub(super) fn write_statistics(&self, context: &DeviceContext, events: &LinkEvents) {
        if let Some(block) = self.interrupt_block {
            block.write_statistics(
                context,
                &events.to_block(context.stats(), self.tx_queue.completed_count()),
            );
        }
    }

    /// Raises the slice's interrupt if it has a cause, the firmware holds the tokens and the coalescing delay has
    /// elapsed. Only slice 0 reports `events`.
    #[inline]
    pub(super) fn poll_interrupt(
        &mut self,
        context: &DeviceContext,
        now: Time,
        memory: &MappedRegion,
        settings: &Settings,
        events: &mut LinkEvents,
    ) -> PollResult {
        let send_count = self.tx_queue.completed_count();
        // Myricom's firmware writes only the send count if it has no token for an interrupt.
        if self.published_send_count != send_count
            && (settings.extension.is_some() || !sram::holds_token(memory, self.index, Token::Block))
            && let Some(block) = self.interrupt_block
        {
            self.published_send_count = send_count;
            self.validator.mark_sends_reported(self.tx_queue.ring());
            block.write_send_count(context, send_count);
        }
        let has_received =
            self.rx_queue.has_unreported_frames() && sram::holds_token(memory, self.index, Token::Receive);
        let is_ready = if self.interrupt_block.is_some() {
            (has_received || self.has_block_update(events))
                && sram::holds_token(memory, self.index, Token::Block)
                && !context.interrupts().is_asserted()
        } else {
            has_received
        };
        if context.is_strict() && settings.extension.is_none() {
            let overdue = (settings.is_up && !is_ready)
                .then(|| self.find_overdue_token(context, memory, settings, events));
            let timer = self.token_monitor.update(context, now, self.index, overdue.flatten());
            if !is_ready {
                return timer;
            }
        } else if !is_ready {
            return PollResult::IDLE;
        }
        if let Err(until) = self.moderator.try_interrupt(now, sram::coalescing_delay(memory)) {
            return PollResult::Idle { until };
        }
        self.rx_queue.flush_completions(context, settings);
        self.raise_interrupt(context, memory, events, has_received);
        PollResult::Busy
    }

    /// Returns whether the interrupt block has news other than received frames.
    #[inline]
    fn has_block_update(&self, events: &LinkEvents) -> bool {
        self.notified_send_count != self.tx_queue.completed_count()
            || (self.index == 0 && events.needs_interrupt())
    }

    /// Returns each token that the driver holds and for which an interrupt waits.
    fn list_awaited_tokens(&self, memory: &MappedRegion, events: &LinkEvents) -> impl Iterator<Item = Token> {
        let has_frames = self.rx_queue.has_unreported_frames();
        let needs_block = self.interrupt_block.is_some() && (has_frames || self.has_block_update(events));
        [(Token::Block, needs_block), (Token::Receive, has_frames)]
            .into_iter()
            .filter(move |(token, is_needed)| *is_needed && !sram::holds_token(memory, self.index, *token))
            .map(|(token, _)| token)
    }

    /// Returns an awaited token if the driver is evidently done with the interrupt that consumed it. A driver that is
    /// merely not running may keep its tokens.
    #[cold]
    fn find_overdue_token(
        &self,
        context: &DeviceContext,
        memory: &MappedRegion,
        settings: &Settings,
        events: &LinkEvents,
    ) -> Option<OverdueToken> {
        let written_count = self.rx_queue.written_count();
        // A driver that only sends needs no interrupts.
        let ignores_interrupt = self.token_monitor.is_in_process()
            && self.rx_queue.has_unreported_frames()
            && self.validator.published_count() != self.descriptor_count_at_interrupt;
        self.list_awaited_tokens(memory, events).find_map(|token| match token {
            Token::Block => (self.interrupt_block?.is_acknowledged(context) || ignores_interrupt)
                .then_some(OverdueToken { token, progress: 0 }),
            Token::Receive => {
                let full_slot =
                    self.rx_queue.find_full_slot(context, settings, written_count.wrapping_sub(1));
                full_slot.is_none().then_some(OverdueToken { token, progress: written_count })
            }
        })
    }

    pub(super) fn list_pending_interrupts(
        &self,
        memory: &MappedRegion,
        events: &LinkEvents,
    ) -> impl Iterator<Item = String> {
        let describe = |token| format!("slice {} waits for the driver to return {token}", self.index);
        self.list_awaited_tokens(memory, events).map(describe)
    }

    #[cold]
    fn raise_interrupt(
        &mut self,
        context: &DeviceContext,
        memory: &MappedRegion,
        events: &mut LinkEvents,
        has_received: bool,
    ) {
        let kind = context.interrupts().kind();
        if has_received {
            self.rx_queue.mark_frames_reported();
            sram::consume_token(memory, self.index, Token::Receive);
        }
        if let Some(block) = self.interrupt_block {
            sram::consume_token(memory, self.index, Token::Block);
            if kind == InterruptKind::Intx {
                sram::arm_deassert_word(memory);
            }
            let send_count = self.tx_queue.completed_count();
            let mut content = match self.index {
                0 => events.to_block(context.stats(), send_count),
                _ => InterruptBlock { send_count: send_count.into(), ..InterruptBlock::default() },
            };
            if has_received {
                content.valid |= InterruptBlock::RECEIVED;
            }
            if self.has_block_update(events) {
                content.valid |= InterruptBlock::SENT;
            }
            (self.notified_send_count, self.published_send_count) = (send_count, send_count);
            self.validator.mark_sends_reported(self.tx_queue.ring());
            self.descriptor_count_at_interrupt = self.validator.published_count();
            if self.index == 0 {
                events.move_events_to(&mut content);
            }
            if !block.write_all(context, &content) {
                return;
            }
        }
        context.raise_interrupt(if kind == InterruptKind::MsiX { self.index } else { 0 });
    }

    pub(super) fn list_queues(&self, max_entries: usize) -> [QueueStatus; 3] {
        let [small, big] = self.rx_queue.rings().map(|ring| ring.status(max_entries));
        [self.tx_queue.ring().status(max_entries), small, big]
    }

    /// Describes the first ring or buffer in `range` that this slice can still access.
    pub(super) fn find_memory_user(
        &self,
        settings: &Settings,
        range: &RangeInclusive<BusAddr>,
    ) -> Option<String> {
        let ring_bytes = settings.completion_slot_count * size_of::<Completion>();
        let overlaps_ring = |start: BusAddr| start <= *range.end() && *range.start() < start + ring_bytes;
        if self.rx_queue.completion_ring().is_some_and(overlaps_ring) {
            return Some(format!("completion ring {} is in that range", self.index));
        }
        if self.interrupt_block.is_some_and(|block| range.contains(&block.send_count_address())) {
            return Some(format!("interrupt block {} is in that range", self.index));
        }
        for ring in self.rx_queue.rings() {
            if let Some((slot, buffer)) = ring.posted().find(|(_, buffer)| range.contains(buffer)) {
                return Some(format!("{ring}, slot {slot} holds the buffer at {buffer}"));
            }
        }
        let ring = self.tx_queue.ring();
        let (slot, descriptor) =
            ring.published().find(|(_, descriptor)| range.contains(&descriptor.address()))?;
        Some(format!("{ring}, slot {slot} is unsent ({descriptor})"))
    }
}
