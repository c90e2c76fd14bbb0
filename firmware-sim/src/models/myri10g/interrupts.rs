//! The interrupt block in host memory, and the link events and counters that it reports.

use std::mem::offset_of;

use lanai_protocol::BusAddr;
use lanai_protocol::myri10g::InterruptBlock;
use lanai_protocol::pci::Access;
use zerocopy::IntoBytes;
use zerocopy::big_endian::U32;

use super::counters;
use crate::device::{DeviceContext, DmaError};
use crate::stats::{Counter, Statistics};

const BLOCK_NAME: &str = "the interrupt block";
/// The offset of the last word, which contains the event bytes and the valid byte.
const LAST_WORD_OFFSET: usize = offset_of!(InterruptBlock, send_stopped);
/// The drop counters that the interrupt block reports.
const REPORTED_DROPS: [Counter; 8] = [
    Counter::UnicastFiltered,
    Counter::BadCrc,
    Counter::MulticastFiltered,
    Counter::Runt,
    Counter::TooLong,
    counters::NO_SMALL_BUFFER,
    counters::NO_BIG_BUFFER,
    counters::LINK_OVERFLOW,
];

/// The location of an interrupt block in host memory. A failed write stops the function.
#[derive(Clone, Copy)]
pub(super) struct InterruptBlockLocation {
    /// The address that corresponds to offset 0 of [`InterruptBlock`].
    base: BusAddr,
    /// The offset of the first field that the driver has allocated.
    first_offset: usize,
}

impl InterruptBlockLocation {
    pub(super) fn new(address: BusAddr) -> InterruptBlockLocation {
        InterruptBlockLocation { base: address, first_offset: 0 }
    }

    /// Creates the location of a block in the legacy layout, which starts at `send_count`.
    pub(super) fn new_legacy(address: BusAddr) -> InterruptBlockLocation {
        let first_offset = offset_of!(InterruptBlock, send_count);
        InterruptBlockLocation { base: BusAddr(address.0.wrapping_sub(first_offset as u64)), first_offset }
    }

    #[inline]
    pub(super) fn send_count_address(self) -> BusAddr {
        self.base + offset_of!(InterruptBlock, send_count)
    }

    #[inline]
    pub(super) fn write_send_count(self, context: &DeviceContext, send_count: u32) {
        context.check_dma(
            context.dma().write_word(self.send_count_address(), send_count.to_be_bytes()),
            BLOCK_NAME,
        );
    }

    /// Returns whether the block is in local memory and its valid byte is zero.
    pub(super) fn is_acknowledged(self, context: &DeviceContext) -> bool {
        let valid = context.dma().span(self.base + offset_of!(InterruptBlock, valid), 1, Access::WRITE);
        valid.is_some_and(|valid| valid.read::<u8>(0) == 0)
    }

    pub(super) fn clear_valid(self, context: &DeviceContext) {
        context
            .check_dma(context.dma().write(self.base + offset_of!(InterruptBlock, valid), &[0]), BLOCK_NAME);
    }

    /// Writes all of `content` except its last word.
    pub(super) fn write_statistics(self, context: &DeviceContext, content: &InterruptBlock) {
        context.check_dma(self.write_prefix(context, content, LAST_WORD_OFFSET), BLOCK_NAME);
    }

    /// Writes `content`, and returns whether the DMA succeeded.
    pub(super) fn write_all(self, context: &DeviceContext, content: &InterruptBlock) -> bool {
        context.check_dma(self.write_prefix(context, content, size_of::<InterruptBlock>()), BLOCK_NAME)
    }

    /// Writes `content` up to `end_offset` in atomic words, so that the driver never reads a torn counter.
    fn write_prefix(
        self,
        context: &DeviceContext,
        content: &InterruptBlock,
        end_offset: usize,
    ) -> Result<(), DmaError> {
        let (start, bytes) =
            (self.base + self.first_offset, &content.as_bytes()[self.first_offset..end_offset]);
        let mut cursor = context.dma().cursor(Access::WRITE);
        if cursor.span(start, bytes.len()).is_none() {
            // The bytes of one remote transfer are not stored in order, and the last word validates the others.
            let (leading_words, last_word) = bytes.split_at(bytes.len() - 4);
            context.dma().write(start, leading_words)?;
            return context.dma().write(start + leading_words.len(), last_word);
        }
        for (index, word) in bytes.as_chunks().0.iter().enumerate() {
            cursor.write_word(start + 4 * index, *word)?;
        }
        Ok(())
    }
}

/// The link state and the counters as reported to the driver.
#[derive(Default)]
pub(super) struct LinkEvents {
    /// An interrupt is due.
    needs_interrupt: bool,
    /// The next interrupt reports the link state or a down event.
    has_link_event: bool,
    /// A field has changed since the last [`LinkEvents::update`].
    is_dirty: bool,
    is_link_up: bool,
    has_down_event: bool,
    pause_frame_count: u32,
    seen_drop_count: u64,
    /// The values of `REPORTED_DROPS` at the last reset.
    baseline: [u64; REPORTED_DROPS.len()],
}

impl LinkEvents {
    /// Creates the state after a reset, whose reported counters start at the current values of `stats`.
    pub(super) fn new(stats: &Statistics) -> LinkEvents {
        let baseline = REPORTED_DROPS.map(|counter| stats.get(counter));
        LinkEvents { seen_drop_count: stats.drop_count(), baseline, ..LinkEvents::default() }
    }

    #[inline]
    pub(super) fn needs_interrupt(&self) -> bool {
        self.needs_interrupt
    }

    pub(super) fn record_up(&mut self) {
        self.needs_interrupt = true;
        self.has_link_event = true;
        self.is_dirty = true;
    }

    pub(super) fn record_down(&mut self) {
        *self = LinkEvents { needs_interrupt: true, has_link_event: true, has_down_event: true, ..*self };
    }

    pub(super) fn record_pause_frame(&mut self) {
        self.pause_frame_count = self.pause_frame_count.wrapping_add(1);
        self.is_dirty = true;
    }

    #[inline]
    pub(super) fn is_outdated(&self, context: &DeviceContext) -> bool {
        self.is_dirty
            || self.seen_drop_count != context.stats().drop_count()
            || self.is_link_up != context.link().is_up()
    }

    /// Samples the link and the drop count. With the extension, only a link change requires an interrupt.
    #[cold]
    pub(super) fn update(&mut self, context: &DeviceContext, has_extension: bool) {
        let has_link_changed = self.is_link_up != context.link().is_up();
        self.is_link_up = context.link().is_up();
        self.has_link_event |= has_link_changed;
        self.needs_interrupt |= has_link_changed || !has_extension;
        self.seen_drop_count = context.stats().drop_count();
        self.is_dirty = false;
    }

    /// Moves the pending events to the last word of `block`.
    pub(super) fn move_events_to(&mut self, block: &mut InterruptBlock) {
        self.needs_interrupt = false;
        block.statistics_updated = std::mem::take(&mut self.has_link_event).into();
        block.down_events = std::mem::take(&mut self.has_down_event).into();
    }

    /// Returns an interrupt block with the current counters, whose last word is zero.
    pub(super) fn to_block(&self, stats: &Statistics, send_count: u32) -> InterruptBlock {
        let [
            unicast_filtered,
            bad_crc,
            multicast_filtered,
            runts,
            too_long,
            no_small_buffer,
            no_big_buffer,
            link_overflows,
        ] = std::array::from_fn(|index| {
            U32::new((stats.get(REPORTED_DROPS[index]) - self.baseline[index]) as u32)
        });
        InterruptBlock {
            unicast_filtered,
            bad_crc,
            multicast_filtered,
            runts,
            too_long,
            no_small_buffer,
            no_big_buffer,
            link_overflows,
            link_errors: unicast_filtered.get().wrapping_add(bad_crc.get()).into(),
            pause_frames: self.pause_frame_count.into(),
            send_count: send_count.into(),
            link: u32::from(self.is_link_up).into(),
            read_tags: InterruptBlock::READ_TAG_COUNT.into(),
            ..InterruptBlock::default()
        }
    }
}
