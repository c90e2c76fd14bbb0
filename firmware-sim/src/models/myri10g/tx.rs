//! The send queue. A frame with one descriptor and no offload is sent directly from the driver's memory.

use std::task::Poll;

use arrayvec::ArrayVec;
use lanai_hal::{MappedRegion, Span};
use lanai_protocol::Class;
use lanai_protocol::ethernet::HEADER_LEN;
use lanai_protocol::myri10g::{SendDescriptor, SendFlags};
use lanai_protocol::pci::Access;

use super::gather::RequestReader;
use super::rings::{SendRing, is_within_boundary, read_descriptor};
use crate::device::{DeviceContext, ReadTransaction, TxPort};
use crate::frame::{Frame, MAX_BURST};
use crate::toolkit::MAX_SHORT_FRAME_LEN;

pub(super) struct TxQueue {
    ring: SendRing,
    gatherer: RequestReader,
    /// The reads of the request at the head of the ring.
    reads: ReadTransaction,
    completed_count: u32,
}

/// Returns whether `descriptor` is a complete frame without offloads.
#[inline]
fn is_simple_frame(descriptor: &SendDescriptor) -> bool {
    let mask = SendFlags::PLAIN | SendFlags::FIRST | SendFlags::CHECKSUM | SendFlags::TSO_PAYLOAD;
    descriptor.flags() & mask == SendFlags::PLAIN | SendFlags::FIRST
        && descriptor.count == 1
        && usize::from(descriptor.len.get()) >= HEADER_LEN
}

impl TxQueue {
    pub(super) fn new(memory: &MappedRegion, slice: usize, slot_count: usize) -> TxQueue {
        let (gatherer, reads) = Default::default();
        TxQueue { ring: SendRing::new(memory, slice, slot_count), gatherer, reads, completed_count: 0 }
    }

    #[inline]
    pub(super) fn ring(&self) -> &SendRing {
        &self.ring
    }

    pub(super) fn set_tso_style(&mut self, is_ndis: bool) {
        self.gatherer.set_tso_style(is_ndis);
    }

    /// Returns the number of requests completed since the last reset, modulo 2^32.
    #[inline]
    pub(super) fn completed_count(&self) -> u32 {
        self.completed_count
    }

    /// Sends one burst of at most `limit` requests. Returns `false` if the ring is empty, a DMA read is outstanding
    /// or the link is unavailable.
    #[inline]
    pub(super) fn poll(
        &mut self,
        context: &DeviceContext,
        tx: &mut dyn TxPort,
        boundary: usize,
        limit: usize,
    ) -> bool {
        // Requesting the link while a read is outstanding would block the NIC's other functions.
        if self.ring.peek(0).flags == 0 || self.reads.is_waiting() {
            return false;
        }
        let capacity = if context.link().is_contended() {
            tx.request_link(self.next_class(context).unwrap_or_default().into())
        } else {
            MAX_BURST
        };
        let max_count = capacity.min(limit);
        if max_count == 0 {
            return capacity > 0;
        }
        // Initializing the arrays for a burst takes longer than sending a single frame.
        let mut sent_count = match self.ring.peek(1).flags {
            0 => self.send_simple_frames::<1>(context, tx, boundary, 1),
            _ => self.send_simple_frames::<MAX_BURST>(context, tx, boundary, max_count),
        };
        if sent_count == 0 {
            let send_request = || self.gatherer.send_request(context, tx, &mut self.ring, boundary);
            sent_count = usize::from(self.reads.run(context, send_request) == Poll::Ready(true));
        }
        self.completed_count = self.completed_count.wrapping_add(sent_count as u32);
        true
    }

    /// Returns the class of the next frame, from the 802.1p priority in its first buffer.
    pub(super) fn next_class(&self, context: &DeviceContext) -> Option<Class> {
        let first = Some(self.ring.peek(0)).filter(|first| first.flags != 0)?;
        let mut prefix = [0; HEADER_LEN + 1];
        let len = prefix.len().min(first.len.get().into());
        if let Some(buffer) = context.dma().span(first.address(), len, Access::READ) {
            buffer.read_bytes(0, &mut prefix[..len]);
        }
        Some(Class::from_frame(&prefix))
    }

    /// Prefetches the frames of the next burst, and the descriptors of the burst after that.
    #[inline]
    fn prefetch_next_burst(&self, context: &DeviceContext) {
        let mut cursor = context.dma().cursor(Access::READ);
        for descriptor in (0..MAX_BURST).map(|offset| self.ring.peek(offset)) {
            let Some(buffer) = cursor.span(descriptor.address(), 1).filter(|_| descriptor.flags != 0) else {
                return;
            };
            buffer.prefetch_for_write(0);
        }
        self.ring.slots().prefetch(self.ring.head().wrapping_add(MAX_BURST as u32), MAX_BURST as u32, true);
    }

    /// Sends up to `max_count` consecutive simple frames, and returns their number.
    #[inline(never)]
    fn send_simple_frames<const CAPACITY: usize>(
        &mut self,
        context: &DeviceContext,
        tx: &mut dyn TxPort,
        boundary: usize,
        max_count: usize,
    ) -> usize {
        // All buffers are prefetched before any is read, so that the cache misses overlap. Prefetching for
        // ownership saves the driver a cache-line upgrade when it writes the next frame to the buffer.
        let (slots, head) = (self.ring.slots().view(), self.ring.head());
        self.ring.slots().prefetch(head, max_count as u32, false);
        let mut cursor = context.dma().cursor(Access::READ);
        let (mut buffers, mut count) = ([Span::from(&mut [][..]); CAPACITY], 0);
        for buffer in buffers.iter_mut().take(max_count) {
            let descriptor = read_descriptor(slots.slot(head.wrapping_add(count as u32)));
            if !(is_simple_frame(&descriptor) & is_within_boundary(&descriptor, boundary)) {
                break;
            }
            let Some(span) = cursor.span(descriptor.address(), descriptor.len.get().into()) else { break };
            span.prefetch_for_write(0);
            *buffer = span;
            count += 1;
        }
        self.ring.consume(count);
        // Copying short frames is too fast to hide the cache misses of another burst.
        if count == MAX_BURST && buffers[0].len() > MAX_SHORT_FRAME_LEN {
            self.prefetch_next_burst(context);
        } else if count == MAX_BURST {
            self.ring.slots().prefetch(self.ring.head(), MAX_BURST as u32, false);
        }
        let mut frames = ArrayVec::<Frame<'_>, CAPACITY>::new();
        frames.extend(buffers[..count].iter().map_while(|buffer| Frame::new(*buffer)));
        tx.send(&frames);
        frames.len()
    }
}
