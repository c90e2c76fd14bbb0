//! The receive queue of one slice: the small and big buffer rings, and the completion ring.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use lanai_hal::{MappedRegion, RingView, Span};
use lanai_protocol::BusAddr;
use lanai_protocol::checksum::Sum;
use lanai_protocol::myri10g::{Completion, ReceiveEntry};
use lanai_protocol::pci::Access;
use zerocopy::transmute;

use super::counters;
use super::rings::{ReceiveRing, clear_entry, read_entry};
use super::settings::Settings;
use super::strict;
use crate::device::DeviceContext;
use crate::frame::{Frame, MAX_BURST};
use crate::stats::Counter;
use crate::toolkit::{MAX_SHORT_FRAME_LEN, Scatterer, copy_frames};
use crate::trace::TraceCategory;
use crate::violation::Rule;

/// Between interrupts, Myricom's firmware copies completions to the host only in whole blocks of this many slots.
const COMPLETION_BLOCK_SLOTS: usize = 32;
const ENTRIES_PER_CACHE_LINE: u32 = 8;

pub(super) struct RxQueue {
    slice: usize,
    small_ring: ReceiveRing,
    big_ring: ReceiveRing,
    completion_ring: Option<BusAddr>,
    /// The number of completions written to the host.
    written_count: usize,
    /// Completions that wait in the NIC for an interrupt or a full block.
    buffered_completions: Vec<Completion>,
    has_unreported_frames: bool,
    scatterer: Scatterer,
}

#[inline]
fn create_completion(frame: &Frame<'_>, sum: Sum) -> Completion {
    Completion { sum: sum.0.into(), len: (frame.size() as u16).into() }
}

/// Moves the head of `ring` to `head`. Prefetches as many entries as that consumed, and optionally their buffers.
#[inline]
fn advance_and_prefetch(
    context: &DeviceContext,
    ring: &mut ReceiveRing,
    head: u32,
    prefetches_buffers: bool,
) {
    let count = ring.advance_to(head);
    if count == 0 {
        return;
    }
    if prefetches_buffers {
        let mut cursor = context.dma().cursor(Access::WRITE);
        for buffer in (0..count as usize).map_while(|offset| cursor.span(ring.peek(offset)?, 1)) {
            buffer.prefetch_for_write(0);
        }
    }
    ring.slots().prefetch(head.wrapping_add(ENTRIES_PER_CACHE_LINE), count, true);
}

impl RxQueue {
    pub(super) fn new(memory: &MappedRegion, slice: usize, slot_count: usize) -> RxQueue {
        let [small_ring, big_ring] = ReceiveRing::new_pair(memory, slice, slot_count);
        RxQueue {
            slice,
            small_ring,
            big_ring,
            completion_ring: None,
            written_count: 0,
            buffered_completions: Vec::new(),
            has_unreported_frames: false,
            scatterer: Scatterer::default(),
        }
    }

    /// Returns the small and the big ring.
    pub(super) fn rings(&self) -> [&ReceiveRing; 2] {
        [&self.small_ring, &self.big_ring]
    }

    pub(super) fn completion_ring(&self) -> Option<BusAddr> {
        self.completion_ring
    }

    pub(super) fn set_completion_ring(&mut self, address: BusAddr) {
        self.completion_ring = Some(address);
    }

    /// Returns the number of completions written to the host.
    pub(super) fn written_count(&self) -> usize {
        self.written_count
    }

    /// Returns the index of the slot for completion number `count`, if the slot is in local memory and the driver has
    /// not zeroed its length.
    pub(super) fn find_full_slot(
        &self,
        context: &DeviceContext,
        settings: &Settings,
        count: usize,
    ) -> Option<usize> {
        let slot = count & (settings.completion_slot_count - 1);
        let address = self.completion_ring? + slot * size_of::<Completion>();
        let memory = context.dma().span(address, size_of::<Completion>(), Access::WRITE)?;
        (memory.read::<Completion>(0).len != 0).then_some(slot)
    }

    /// Checks that the completion slot for the next frame is free if a buffer is posted for that frame. A driver that
    /// does not zero slots would otherwise read a stale completion before the NIC overwrites it.
    pub(super) fn validate_next_slot(&self, context: &DeviceContext, settings: &Settings) {
        if self.rings().iter().any(|ring| ring.peek(0).is_some()) {
            self.validate_slot(
                context,
                settings,
                self.written_count.wrapping_add(self.buffered_completions.len()),
            );
        }
    }

    /// Checks that the slot for completion number `count` is free, and returns whether it is.
    fn validate_slot(&self, context: &DeviceContext, settings: &Settings, count: usize) -> bool {
        let Some(slot) = self.find_full_slot(context, settings, count) else { return true };
        let location = format_args!("completion ring {}, slot {slot}", self.slice);
        context
            .fail(Rule::CompletionOverrun, format_args!("{location}: the driver has not zeroed its length"));
        false
    }

    /// Returns whether frames have been stored since the last receive interrupt.
    #[inline]
    pub(super) fn has_unreported_frames(&self) -> bool {
        self.has_unreported_frames
    }

    pub(super) fn mark_frames_reported(&mut self) {
        self.has_unreported_frames = false;
    }

    /// Returns whether the buffers for a frame of `len` bytes are posted.
    pub(super) fn has_buffers(&self, settings: &Settings, len: usize) -> bool {
        if len <= settings.max_small_len {
            return self.small_ring.peek(0).is_some();
        }
        let needed_count = (settings.receive_pad() + len).div_ceil(settings.big_buffer_size);
        (0..needed_count).all(|offset| self.big_ring.peek(offset).is_some())
    }

    /// Stores `frames`, which have passed the receive filter, or counts them as dropped.
    pub(super) fn store(&mut self, context: &DeviceContext, settings: &Settings, mut frames: &[Frame<'_>]) {
        while let Some(first) = frames.first() {
            if context.has_failed() {
                return context.stats().add(Counter::NotUp, frames.len());
            }
            let stored_count = match frames {
                [_] => self.store_in_single_buffers::<1>(context, settings, frames),
                _ => self.store_in_single_buffers::<MAX_BURST>(context, settings, frames),
            };
            if stored_count == 0 {
                self.store_scattered(context, settings, first);
            }
            frames = &frames[stored_count.max(1)..];
        }
    }

    /// Stores the leading `frames` that each fit in one buffer in local memory, and returns their number.
    fn store_in_single_buffers<const CAPACITY: usize>(
        &mut self,
        context: &DeviceContext,
        settings: &Settings,
        frames: &[Frame<'_>],
    ) -> usize {
        let (pad, max_small_len) = (settings.receive_pad(), settings.max_small_len);
        let max_big_len = if settings.buffers_per_frame > 1 { 0 } else { settings.big_buffer_size - pad };
        let (small_slots, big_slots) = (self.small_ring.slots().view(), self.big_ring.slots().view());
        let (mut small_head, mut big_head) = (self.small_ring.head(), self.big_ring.head());
        let mut cursor = context.dma().cursor(Access::WRITE);
        let (mut targets, mut count) = ([Span::from(&mut [][..]); CAPACITY], 0);
        for (frame, target) in frames.iter().zip(&mut targets) {
            let mut take_buffer = |slots: RingView<'_, ReceiveEntry>, head: &mut u32| {
                let entry = slots.slot(*head).atomic::<AtomicU64>(0);
                let buffer = cursor.span(read_entry(entry)? + pad, frame.size())?;
                clear_entry(entry);
                *head = head.wrapping_add(1);
                Some(buffer)
            };
            let buffer = match frame.size() {
                size if size <= max_small_len => take_buffer(small_slots, &mut small_head),
                size if size <= max_big_len => take_buffer(big_slots, &mut big_head),
                _ => None,
            };
            let Some(buffer) = buffer else { break };
            buffer.prefetch_for_write(0);
            *target = buffer;
            count += 1;
        }
        let prefetches_buffers = frames[0].size() > MAX_SHORT_FRAME_LEN;
        advance_and_prefetch(context, &mut self.small_ring, small_head, prefetches_buffers);
        advance_and_prefetch(context, &mut self.big_ring, big_head, prefetches_buffers);
        let mut completions = [Completion::default(); CAPACITY];
        copy_frames(frames, &targets[..count], |index, frame, sum| {
            completions[index % CAPACITY] = create_completion(frame, sum)
        });
        self.report_completions(context, settings, &completions[..count]);
        count
    }

    /// Stores `frame` in as many buffers as it needs, which can be in remote memory.
    #[cold]
    fn store_scattered(&mut self, context: &DeviceContext, settings: &Settings, frame: &Frame<'_>) {
        let pad = settings.receive_pad();
        let (padded_len, is_small) = (pad + frame.size(), frame.size() <= settings.max_small_len);
        let (ring, buffer_size, no_buffer_counter) = if is_small {
            (&mut self.small_ring, padded_len, counters::NO_SMALL_BUFFER)
        } else {
            (&mut self.big_ring, settings.big_buffer_size, counters::NO_BIG_BUFFER)
        };
        let needed_count = padded_len.div_ceil(buffer_size);
        let consumed_count = if is_small || settings.buffers_per_frame == 0 {
            needed_count
        } else {
            settings.buffers_per_frame
        };
        if needed_count > consumed_count {
            return context.stats().add(Counter::TooLong, 1);
        }
        let Some(addresses) = (0..needed_count).map(|offset| ring.peek(offset)).collect::<Option<Vec<_>>>()
        else {
            return context.stats().add(no_buffer_counter, 1);
        };
        let (_, sum) = self.scatterer.load(0, frame);
        for (index, address) in addresses.into_iter().enumerate() {
            let skipped_len = if index == 0 { pad } else { 0 };
            let result = self
                .scatterer
                .write_next(context, address + skipped_len, buffer_size - skipped_len)
                .map(drop);
            if !context.check_dma(result, format_args!("{ring}, slot {}", ring.slot_index(index))) {
                return context.stats().add(Counter::NotUp, 1);
            }
        }
        ring.consume(consumed_count);
        self.report_completions(context, settings, &[create_completion(frame, sum)]);
    }

    /// Reports stored frames: immediately with the extension, and otherwise in blocks as Myricom's firmware does.
    #[inline]
    fn report_completions(
        &mut self,
        context: &DeviceContext,
        settings: &Settings,
        completions: &[Completion],
    ) {
        let count = match settings.extension {
            Some(_) => self.write_completions(context, settings, completions),
            None => self.buffer_completions(context, settings, completions),
        };
        let byte_count =
            completions[..count].iter().map(|completion| usize::from(completion.len.get())).sum();
        self.has_unreported_frames |= count > 0;
        context.stats().add(Counter::ReceivedFrames, count);
        context.stats().add(Counter::ReceivedBytes, byte_count);
        if count < completions.len() {
            context.stats().add(Counter::NotUp, completions.len() - count);
        }
    }

    /// Buffers `completions`, writes each block that fills, and returns the number accepted.
    #[inline(never)]
    fn buffer_completions(
        &mut self,
        context: &DeviceContext,
        settings: &Settings,
        completions: &[Completion],
    ) -> usize {
        let block_slots = COMPLETION_BLOCK_SLOTS.min(settings.completion_slot_count);
        for (index, completion) in completions.iter().enumerate() {
            if context.has_failed() {
                return index;
            }
            self.buffered_completions.push(*completion);
            if self.written_count.wrapping_add(self.buffered_completions.len()).is_multiple_of(block_slots) {
                self.flush_completions(context, settings);
            }
        }
        completions.len()
    }

    /// Writes the buffered completions to the host.
    pub(super) fn flush_completions(&mut self, context: &DeviceContext, settings: &Settings) {
        if !self.buffered_completions.is_empty() {
            let mut completions = std::mem::take(&mut self.buffered_completions);
            self.write_completions(context, settings, &completions);
            completions.clear();
            self.buffered_completions = completions;
        }
    }

    /// Writes `completions` to the completion ring, and returns the number written before any failure.
    #[inline]
    fn write_completions(
        &mut self,
        context: &DeviceContext,
        settings: &Settings,
        completions: &[Completion],
    ) -> usize {
        let (ring_address, slot_count) =
            (self.completion_ring.unwrap_or_default(), settings.completion_slot_count);
        let (slice, first_index) = (self.slice, self.written_count);
        let slot_of = |index: usize| first_index.wrapping_add(index) & (slot_count - 1);
        let is_valid = |(index, Completion { sum, len }): (usize, &Completion)| {
            let location = format_args!("completion ring {slice}, slot {}", slot_of(index));
            let message = format_args!("{location}: stored a frame of {len} bytes with sum {sum:#06x}");
            context.tracer().trace(TraceCategory::Dma, message);
            !context.is_strict() || self.validate_slot(context, settings, first_index.wrapping_add(index))
        };
        if strict::is_enabled(context) && !completions.iter().enumerate().all(is_valid) {
            return 0;
        }
        let ring_memory =
            context.dma().span(ring_address, slot_count * size_of::<Completion>(), Access::WRITE);
        let count = if let Some(slots) = ring_memory.and_then(Span::atomics::<AtomicU32>) {
            for (index, completion) in completions.iter().enumerate() {
                slots[slot_of(index)].store(transmute!(*completion), Ordering::Release);
            }
            completions.len()
        } else {
            let write_one = |&(index, completion): &(usize, &Completion)| {
                let slot = slot_of(index);
                let result = context
                    .dma()
                    .write_word(ring_address + slot * size_of::<Completion>(), transmute!(*completion));
                context.check_dma(result, format_args!("completion ring {slice}, slot {slot}"))
            };
            completions.iter().enumerate().take_while(write_one).count()
        };
        self.written_count = first_index.wrapping_add(count);
        count
    }
}
