//! A send queue. A frame with one descriptor and no offload is sent directly from the driver's memory.

use std::task::Poll;

use arrayvec::ArrayVec;
use lanai_hal::Span;
use lanai_protocol::ethernet::MIN_FRAME;
use lanai_protocol::intel::descriptor::{DONE, Descriptor, tx};
use lanai_protocol::pci::Access;
use lanai_protocol::{BusAddr, MacAddr};

use super::descriptor::{OffloadContext, Posted, SendFields, SendFormat};
use super::offloads::{Request, RequestError};
use super::ring::Ring;
use super::settings::Settings;
use super::statistics::{QueueCounts, Statistics};
use super::strict::RingUse;
use crate::device::{DeviceContext, ReadTransaction, TxPort};
use crate::frame::{Frame, MAX_BURST};
use crate::stats::QueueDirection;
use crate::toolkit::{Gatherer, MAX_SHORT_FRAME_LEN, Offloads, RegisterFile, SentCount};

/// The largest PAYLEN, and the longest headers that a context can describe.
const MAX_SEGMENTED_LEN: usize = (1 << 18) + 1024;
/// TDWBAL, in the queue's block. If bit 0 is set, the NIC stores its head at this address instead of setting DD.
const HEAD_WRITE_BACK: usize = 0x38;

/// What the send queues share during one poll.
pub(super) struct TxEnvironment<'a> {
    pub(super) context: &'a DeviceContext,
    pub(super) registers: &'a RegisterFile,
    pub(super) settings: &'a Settings,
    pub(super) max_frame_len: usize,
    pub(super) statistics: &'a mut Statistics,
    pub(super) gatherer: &'a mut Gatherer,
    pub(super) port: &'a mut dyn TxPort,
}

/// The result of a queue's poll.
#[derive(Default)]
pub(super) struct TxProgress {
    pub(super) has_sent: bool,
    /// A descriptor with RS has completed, which is an interrupt cause.
    pub(super) has_reported: bool,
}

pub(super) struct TxQueue {
    ring: Ring,
    contexts: [Option<OffloadContext>; 2],
    /// The buffer reads of the request at the head.
    reads: ReadTransaction,
    counts: QueueCounts,
}

/// Returns whether `descriptor` is a complete frame that needs no processing, and that strict mode accepts.
#[inline]
fn is_simple_frame(descriptor: &Descriptor, max_frame_len: usize) -> bool {
    const COMMAND: u32 = tx::ADVANCED | tx::TYPE_DATA | tx::END_OF_PACKET | tx::INSERT_FCS;
    const COMMAND_MASK: u32 = COMMAND | tx::TYPE_MASK | tx::INSERT_VLAN | tx::SEGMENT;
    let (_, len) = descriptor.buffer();
    (descriptor.first.get() & COMMAND_MASK == COMMAND)
        & !descriptor.has_option(tx::INSERT_IP_CHECKSUM | tx::INSERT_CHECKSUM)
        & (descriptor.payload_len() == len)
        & (MIN_FRAME..=max_frame_len).contains(&len)
}

/// Returns whether `descriptor` is the last that belongs to a request, even if that is invalid.
#[inline]
fn ends_request(descriptor: &Descriptor) -> bool {
    descriptor.has_command(tx::END_OF_PACKET)
        || matches!(descriptor.format(), SendFormat::Context | SendFormat::Invalid)
}

impl TxQueue {
    pub(super) fn new(index: usize, block_offsets: [usize; 2]) -> TxQueue {
        let (contexts, reads, counts) = Default::default();
        TxQueue { ring: Ring::new(QueueDirection::Send, index, block_offsets), contexts, reads, counts }
    }

    #[inline]
    pub(super) fn ring(&self) -> &Ring {
        &self.ring
    }

    pub(super) fn take_counts(&mut self) -> QueueCounts {
        std::mem::take(&mut self.counts)
    }

    /// Follows the queue's registers, and validates what the driver has published.
    #[inline]
    pub(super) fn observe(&mut self, context: &DeviceContext, registers: &RegisterFile, settings: &Settings) {
        self.ring.poll_registers(context, registers, settings.is_tx_enabled);
        if self.ring.needs_validation(context) && settings.is_tx_enabled {
            self.ring.validate(context, RingUse::Send);
        }
    }

    /// Sends at most one burst.
    pub(super) fn poll(&mut self, environment: &mut TxEnvironment<'_>) -> TxProgress {
        let (context, mut progress, mut budget) = (environment.context, TxProgress::default(), MAX_BURST);
        let is_contended = context.link().is_contended();
        // Requesting the link while a read is outstanding would block the NIC's other functions.
        while budget > 0
            && !(self.reads.is_waiting() | context.has_failed())
            && let Some(request_len) = self.fetch_request(context, if is_contended { 1 } else { budget })
        {
            let capacity = if is_contended { environment.port.capacity().min(budget) } else { budget };
            if capacity == 0 {
                break;
            }
            let mut count = self.send_simple_frames(environment, capacity);
            if count == 0 && self.send_request(environment, request_len) {
                count = request_len;
            }
            if count == 0 {
                break;
            }
            progress.has_sent = true;
            progress.has_reported |= self.complete(environment, count);
            budget = budget.saturating_sub(count);
        }
        self.ring.publish_head(environment.registers);
        progress
    }

    /// Loads the contexts at the head, and returns the number of descriptors in the next request once all are fetched.
    #[inline]
    fn fetch_request(&mut self, context: &DeviceContext, fetch_count: usize) -> Option<usize> {
        loop {
            let first = match self.ring.fetched().first() {
                Some(first) => *first,
                None => *self.ring.fetch(context, fetch_count).first()?,
            };
            if first.format() != SendFormat::Context {
                break;
            }
            self.ring.check_unchanged(context, 1).then_some(())?;
            self.contexts[first.context_index() % 2] = Some(OffloadContext::from_descriptor(&first));
            self.ring.consume(1);
        }
        let last = self.ring.fetched().iter().position(ends_request);
        Some(1 + last.or_else(|| self.ring.fetch(context, usize::MAX).iter().position(ends_request))?)
    }

    /// Sends up to `max_count` consecutive simple frames, and returns their number.
    #[inline(never)]
    fn send_simple_frames(&mut self, environment: &mut TxEnvironment<'_>, max_count: usize) -> usize {
        let (context, max_frame_len) = (environment.context, environment.max_frame_len);
        // All buffers are prefetched before any is read, so that the cache misses overlap. Prefetching for
        // ownership saves the driver a cache-line upgrade when it writes the next frame to the buffer.
        let mut cursor = context.dma().cursor(Access::READ);
        let mut buffers = ArrayVec::<Span<'_>, MAX_BURST>::new();
        buffers.extend(self.ring.fetched().iter().take(max_count).map_while(|descriptor| {
            let (address, len) = descriptor.buffer();
            let buffer = is_simple_frame(descriptor, max_frame_len).then(|| cursor.span(address, len))??;
            buffer.prefetch_for_write(0);
            Some(buffer)
        }));
        if buffers.is_empty() || !self.ring.check_unchanged(context, buffers.len()) {
            return 0;
        }
        let mut frames = ArrayVec::<Frame<'_>, MAX_BURST>::new();
        frames.extend(buffers.iter().map_while(|buffer| Frame::new(*buffer)));
        environment.port.send(&frames);
        environment.statistics.sent.add_burst(&mut self.counts, &frames);
        frames.len()
    }

    /// Gathers and sends the request of `count` descriptors. Returns `false` if its reads are pending or it is invalid.
    #[inline(never)]
    fn send_request(&mut self, environment: &mut TxEnvironment<'_>, count: usize) -> bool {
        let TxEnvironment { context, max_frame_len, settings, .. } = *environment;
        if context.has_failed() {
            return false;
        }
        let descriptors = &self.ring.fetched()[..count];
        let (first, gatherer) = (descriptors[0], &mut *environment.gatherer);
        let Poll::Ready(result) =
            self.reads.run(context, || gather(context, gatherer, descriptors, max_frame_len))
        else {
            return false;
        };
        if !self.ring.check_unchanged(context, count) {
            return false;
        }
        let result = result.and_then(|()| {
            let (is_strict, pads) = (context.is_strict(), settings.pads);
            let request = Request { first, bytes: gatherer.bytes_mut(), is_strict, pads, max_frame_len };
            let offloads = request.prepare(&self.contexts).map_err(|error| (0, error))?;
            let sent =
                gatherer.send(context, environment.port, &offloads).map_err(|error| (0, error.into()))?;
            let destination = MacAddr(gatherer.bytes().first_chunk().copied().unwrap_or_default());
            count_request(environment.statistics, &mut self.counts, destination, &offloads, sent);
            Ok(())
        });
        if let Err((index, error)) = &result {
            let descriptor = Posted(QueueDirection::Send, self.ring.fetched()[*index]);
            context.fail(
                error.rule(),
                format_args!("{}: {error} ({descriptor})", self.ring.describe_slot(*index)),
            );
        }
        result.is_ok()
    }

    /// Completes `count` descriptors, and returns whether any of them has RS.
    #[inline]
    fn complete(&mut self, environment: &TxEnvironment<'_>, count: usize) -> bool {
        let (context, block) = (environment.context, self.ring.block());
        let head_address = block.get(environment.registers, HEAD_WRITE_BACK);
        let (mut cursor, mut has_reported) = (context.dma().cursor(Access::WRITE), false);
        let descriptors = self.ring.fetched()[..count].iter().enumerate();
        for (offset, _) in descriptors.filter(|(_, descriptor)| descriptor.has_command(tx::REPORT_STATUS)) {
            let (address, value) = if head_address & 1 == 0 {
                (self.ring.slot_address(offset) + Descriptor::SECOND_WORD_OFFSET, DONE)
            } else {
                let high = block.get(environment.registers, HEAD_WRITE_BACK + 4);
                (BusAddr::from_halves(high, head_address & !3), self.ring.slot_index(offset + 1) as u32)
            };
            if let Err(error) = cursor.write_word(address, value.to_le_bytes()) {
                context.check_dma(Err(error), self.ring.describe_slot(offset));
            }
            has_reported = true;
        }
        let is_long = self.ring.fetched()[0].buffer().1 > MAX_SHORT_FRAME_LEN;
        self.ring.consume(count);
        if count == MAX_BURST && !is_long {
            self.ring.prefetch(context, MAX_BURST);
        }
        has_reported
    }
}

/// Copies the buffers of `descriptors` to `gatherer`. An error includes the index of the offending descriptor.
fn gather(
    context: &DeviceContext,
    gatherer: &mut Gatherer,
    descriptors: &[Descriptor],
    max_frame_len: usize,
) -> Result<(), (usize, RequestError)> {
    let (first, last_index) = (descriptors[0], descriptors.len() - 1);
    if matches!(descriptors[last_index].format(), SendFormat::Context | SendFormat::Invalid) {
        return Err((last_index, RequestError::InvalidType));
    }
    let is_segmented = first.format() == SendFormat::Data && first.has_command(tx::SEGMENT);
    let max_len = if is_segmented { MAX_SEGMENTED_LEN } else { max_frame_len };
    let len = descriptors.iter().map(|descriptor| descriptor.buffer().1).sum();
    if len > max_len {
        return Err((0, RequestError::TooLong { len, max_len }));
    }
    gatherer.clear();
    let mut result = Ok(());
    for (index, (address, len)) in descriptors.iter().map(Descriptor::buffer).enumerate() {
        result = result.and(gatherer.append(context, address, len).map_err(|error| (index, error.into())));
    }
    result
}

fn count_request(
    statistics: &mut Statistics,
    queue: &mut QueueCounts,
    destination: MacAddr,
    offloads: &Offloads,
    sent: SentCount,
) {
    let mut last_len = sent.byte_count;
    if let Some(segmentation) = offloads.segmentation {
        let tag_len = if offloads.vlan_tag.is_some() { 4 } else { 0 };
        let full_len = (segmentation.header_len.unwrap_or(0) + segmentation.mss).max(MIN_FRAME) + tag_len;
        statistics.sent.add_frames(queue, destination, full_len, sent.frame_count - 1);
        statistics.segmentation_count += 1;
        last_len = last_len.saturating_sub(full_len * (sent.frame_count - 1));
    }
    statistics.sent.add_frames(queue, destination, last_len, 1);
}
