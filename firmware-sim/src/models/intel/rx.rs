//! A receive queue. A frame that fits in one local buffer is copied there directly.

use std::sync::atomic::{Ordering, fence};

use arrayvec::ArrayVec;
use lanai_hal::Span;
use lanai_protocol::BusAddr;
use lanai_protocol::intel::QUEUE_CONTROL;
use lanai_protocol::intel::descriptor::Descriptor;
use lanai_protocol::pci::Access;
use zerocopy::IntoBytes;

use super::ring::{DESCRIPTOR_LEN, Ring};
use super::rules;
use super::settings::{FCS_LEN, Settings};
use super::statistics::{QueueCounts, Statistics};
use super::strict::RingUse;
use super::write_back::{Classifier, FrameReport};
use crate::device::DeviceContext;
use crate::frame::{Frame, MAX_BURST};
use crate::stats::{Counter, QueueDirection};
use crate::toolkit::{RegisterFile, Scatterer, copy_frames};
use crate::trace::TraceCategory;

/// The number of descriptors that are read ahead from remote memory, since a frame cannot wait for such a read.
const REMOTE_READ_AHEAD: usize = 256;

/// The locations of a receive queue's settings, which differ between the chips.
#[derive(Clone, Copy)]
pub(super) struct RxLayout {
    /// The offset of SRRCTL in the queue's block.
    pub(super) srrctl: usize,
    /// DROP_EN, in SRRCTL.
    pub(super) drop_bit: u32,
    /// VME in RXDCTL, or 0.
    pub(super) strip_vlan_bit: u32,
}

/// What the receive queues share while they store a burst.
pub(super) struct RxEnvironment<'a> {
    pub(super) context: &'a DeviceContext,
    pub(super) registers: &'a RegisterFile,
    pub(super) settings: &'a Settings,
    pub(super) statistics: &'a mut Statistics,
    pub(super) classifier: &'a mut Classifier,
    pub(super) scatterer: &'a mut Scatterer,
}

/// The settings in a queue's own registers.
#[derive(Clone, Copy)]
struct BufferFormat {
    size: usize,
    is_legacy: bool,
    strips_vlan: bool,
    counts_drops: bool,
}

pub(super) struct RxQueue {
    ring: Ring,
    layout: RxLayout,
    counts: QueueCounts,
    /// Whether the model sees every change of the queue's registers.
    is_observed_exactly: bool,
}

impl RxQueue {
    pub(super) fn new(
        index: usize,
        block_offsets: [usize; 2],
        layout: RxLayout,
        in_process: bool,
    ) -> RxQueue {
        let ring = Ring::new(QueueDirection::Receive, index, block_offsets);
        let is_observed_exactly = in_process && cfg!(debug_assertions);
        RxQueue { ring, layout, counts: QueueCounts::default(), is_observed_exactly }
    }

    #[inline]
    pub(super) fn ring(&self) -> &Ring {
        &self.ring
    }

    pub(super) fn take_counts(&mut self) -> QueueCounts {
        std::mem::take(&mut self.counts)
    }

    /// Returns the queue's settings, or stops the function if they are invalid.
    #[inline]
    fn read_format(
        &self,
        context: &DeviceContext,
        registers: &RegisterFile,
        settings: &Settings,
    ) -> Option<BufferFormat> {
        let block = self.ring.block();
        let srrctl = block.get(registers, self.layout.srrctl);
        let descriptor_type = srrctl >> 25 & 7;
        let size = match (srrctl as usize & 0x7f) << 10 {
            0 => settings.default_buffer_size,
            size => size,
        };
        if size == 0 || descriptor_type > 1 {
            let expected = "a buffer size, and one buffer for each descriptor";
            self.ring.fail(
                context,
                rules::BAD_QUEUE_SETUP,
                format_args!("SRRCTL is {srrctl:#x}; expected {expected}"),
            );
            return None;
        }
        Some(BufferFormat {
            size,
            is_legacy: descriptor_type == 0,
            strips_vlan: settings.strips_vlan
                || block.get(registers, QUEUE_CONTROL) & self.layout.strip_vlan_bit != 0,
            counts_drops: srrctl & self.layout.drop_bit != 0,
        })
    }

    /// Follows the queue's registers, and validates what the driver has published.
    #[inline]
    pub(super) fn observe(&mut self, context: &DeviceContext, registers: &RegisterFile, settings: &Settings) {
        self.ring.poll_registers(context, registers, settings.is_rx_enabled);
        if self.ring.needs_validation(context)
            && settings.is_rx_enabled
            && let Some(BufferFormat { size, is_legacy, .. }) = self.read_format(context, registers, settings)
        {
            let writable_len = size.min(settings.filter.max_frame_len);
            self.ring.validate(context, RingUse::Receive { writable_len, is_legacy });
        }
    }

    /// Reads descriptors ahead if the ring is in remote memory.
    #[inline]
    pub(super) fn read_ahead(&mut self, context: &DeviceContext) {
        if self.ring.owned_count() > 0 && context.dma().is_remote(self.ring.slot_address(0)) {
            self.ring.fetch(context, REMOTE_READ_AHEAD);
        }
    }

    /// Stores `frames`, which have passed the receive filter, or counts them as dropped. Returns whether any is stored.
    pub(super) fn store(&mut self, environment: &mut RxEnvironment<'_>, mut frames: &[Frame<'_>]) -> bool {
        let RxEnvironment { context, registers, settings, .. } = *environment;
        if context.is_strict() && !self.is_observed_exactly {
            self.ring.allow_unseen_restart();
        }
        self.observe(context, registers, settings);
        let format = self.ring.is_running().then(|| self.read_format(context, registers, settings)).flatten();
        let initial_counts = self.counts;
        while let Some(format) = format.filter(|_| !frames.is_empty() && !context.has_failed()) {
            let count = self.store_in_single_buffers(environment, format, frames);
            if count == 0 && !self.store_scattered(environment, format, &frames[0]) {
                break;
            }
            frames = &frames[count.max(1)..];
        }
        self.ring.publish_head(registers);
        let stored_count = (self.counts.frames - initial_counts.frames) as usize;
        context.stats().add(Counter::ReceivedFrames, stored_count);
        context.stats().add(Counter::ReceivedBytes, (self.counts.bytes - initial_counts.bytes) as usize);
        if !frames.is_empty() {
            context.stats().add(Counter::NotUp, frames.len());
        }
        self.ring.prefetch(context, stored_count);
        stored_count > 0
    }

    /// Stores the leading `frames` that need no change and each fit in one local buffer, and returns their number.
    #[inline]
    fn store_in_single_buffers(
        &mut self,
        environment: &mut RxEnvironment<'_>,
        format: BufferFormat,
        frames: &[Frame<'_>],
    ) -> usize {
        let RxEnvironment { context, settings, .. } = *environment;
        let max_len = if settings.strips_fcs { format.size } else { 0 };
        let descriptors = self.ring.fetch(context, frames.len());
        let mut cursor = context.dma().cursor(Access::WRITE);
        let mut targets = ArrayVec::<Span<'_>, MAX_BURST>::new();
        targets.extend(frames.iter().zip(descriptors).map_while(|(frame, descriptor)| {
            let is_eligible = frame.size() <= max_len && !(format.strips_vlan && frame.vlan_tag().is_some());
            let buffer =
                is_eligible.then(|| cursor.span(BusAddr(descriptor.address.get()), frame.size()))??;
            buffer.prefetch_for_write(0);
            Some(buffer)
        }));
        let count = targets.len();
        if count == 0 || !self.ring.check_unchanged(context, count) {
            return 0;
        }
        let (descriptors, classifier) = (self.ring.fetched_mut(), &mut *environment.classifier);
        copy_frames(
            frames,
            &targets,
            #[inline(always)]
            |index, frame, sum| {
                let report = classifier.describe_frame(settings, frame, sum);
                descriptors[index] =
                    report.to_write_back(&descriptors[index], frame.size(), format.is_legacy);
            },
        );
        self.write_back(context, count);
        environment.statistics.received.add_burst(&mut self.counts, &frames[..count]);
        count
    }

    /// Stores `frame` in as many buffers as it needs, or counts it as dropped. Returns `false` if the function fails.
    #[cold]
    fn store_scattered(
        &mut self,
        environment: &mut RxEnvironment<'_>,
        format: BufferFormat,
        frame: &Frame<'_>,
    ) -> bool {
        let RxEnvironment { context, settings, .. } = *environment;
        let vlan_tag = frame.vlan_tag().filter(|_| format.strips_vlan);
        let mut stored = if format.strips_vlan { frame.without_vlan_tag() } else { *frame };
        let mut bytes_with_fcs;
        if !settings.strips_fcs {
            let fcs: [u8; FCS_LEN] = crc32fast::hash(&frame.to_vec()).to_le_bytes();
            bytes_with_fcs = [&stored.to_vec()[..], &fcs].concat();
            stored = Frame::new(&mut bytes_with_fcs[..]).unwrap_or(stored);
        }
        let count = stored.size().div_ceil(format.size);
        if self.ring.fetch(context, count).len() < count && !context.has_failed() {
            context.stats().add(Counter::NoBuffer, 1);
            *if format.counts_drops {
                &mut self.counts.drops
            } else {
                &mut environment.statistics.missed_count
            } += 1;
            return true;
        }
        if context.has_failed() || !self.ring.check_unchanged(context, count) {
            return false;
        }
        let (_, sum) = environment.scatterer.load(0, &stored);
        let report = environment.classifier.describe_frame(settings, &stored, sum);
        let report = vlan_tag.map_or(report, |tag| report.with_vlan_tag(tag));
        for offset in 0..count {
            let posted = self.ring.fetched()[offset];
            match environment.scatterer.write_next(context, BusAddr(posted.address.get()), format.size) {
                Ok(len) => {
                    let report = if offset + 1 == count { report } else { FrameReport::default() };
                    self.ring.fetched_mut()[offset] = report.to_write_back(&posted, len, format.is_legacy);
                }
                Err(error) => return context.check_dma(Err(error), self.ring.describe_slot(offset)),
            }
        }
        self.write_back(context, count);
        environment.statistics.received.add_burst(&mut self.counts, std::slice::from_ref(frame));
        true
    }

    /// Stores the first `count` fetched descriptors, which have become write-backs, in their slots.
    #[inline]
    fn write_back(&mut self, context: &DeviceContext, count: usize) {
        let descriptors = &self.ring.fetched()[..count];
        let slots = context.dma().span(self.ring.slot_address(0), count * DESCRIPTOR_LEN, Access::WRITE);
        let is_contiguous = self.ring.slot_index(count - 1) >= self.ring.slot_index(0);
        if let Some(slots) = slots.filter(|_| is_contiguous && !context.tracer().is_tracing()) {
            for (offset, descriptor) in descriptors.iter().enumerate() {
                // The half with DD is stored last.
                let slot = slots.at(offset * DESCRIPTOR_LEN, DESCRIPTOR_LEN);
                slot.write(0, &descriptor.address);
                fence(Ordering::Release);
                slot.write(Descriptor::FIRST_WORD_OFFSET, &[descriptor.first, descriptor.second]);
            }
        } else {
            (0..count).for_each(|offset| self.write_back_one(context, offset));
        }
        self.ring.consume(count);
    }

    #[cold]
    fn write_back_one(&self, context: &DeviceContext, offset: usize) {
        let (descriptor, location) = (self.ring.fetched()[offset], self.ring.describe_slot(offset));
        let Descriptor { address, first, second } = descriptor;
        let message = format_args!("{location}: wrote back {address:#018x} {first:#010x} {second:#010x}");
        context.tracer().trace(TraceCategory::Ring, message);
        let (low_half, high_half) = descriptor.as_bytes().split_at(Descriptor::FIRST_WORD_OFFSET);
        let (dma, slot) = (context.dma(), self.ring.slot_address(offset));
        let result = dma.write(slot, low_half).and_then(|()| {
            fence(Ordering::Release);
            dma.write(slot + low_half.len(), high_half)
        });
        context.check_dma(result, &location);
    }
}
