//! The library's end of the work ring, which it shares with the transport engine.

use std::sync::Arc;

use lanai_hal::{MappedRegion, Span};
use lanai_protocol::Time;
use lanai_transport::ring;
use lanai_transport::work::{self, ReceiveSegment};
use lanai_transport::{Endpoint, Entry, OverflowMark, OverflowProducer, Payload};
use zerocopy::IntoBytes;

use crate::backend::traits::Backend;
use crate::buffer::allocator::BufferAllocator;
use crate::error::{Error, Result};
use crate::fault::DeviceFailure;

/// Number of staged receive segments at which they are posted. One more descriptor's segments still fit in the entry.
const MAX_STAGED_SEGMENTS: usize = 256;

/// Entries have been posted since the last doorbell.
const NEEDS_DOORBELL: u8 = 1;
/// Receives or coalesced records are staged: buffered in the library, and not yet posted to the work ring.
const HAS_STAGED_WORK: u8 = 2;
const HAS_FAILED: u8 = 4;

/// Posts work requests, rings the doorbell, and holds the device's failure state.
pub(crate) struct CommandChannel {
    backend: Box<dyn Backend>,
    /// Declared after `backend`, so that the engine stops before the rings are unmapped.
    rings: MappedRegion,
    /// Entries that do not fit in the work ring wait in its overflow queue, which flow windows and queue depths bound.
    producer: OverflowProducer<ring::WorkRing>,
    /// One byte, so that an unlock with nothing to flush costs one test.
    flags: u8,
    /// Receives of `staged_vi` that will be posted in one entry.
    staged_segments: Vec<ReceiveSegment>,
    staged_vi: Endpoint,
    failure: Option<Arc<DeviceFailure>>,
    allocator: Arc<BufferAllocator>,
}

impl CommandChannel {
    pub(crate) fn new(
        backend: Box<dyn Backend>,
        rings: MappedRegion,
        allocator: Arc<BufferAllocator>,
    ) -> CommandChannel {
        CommandChannel {
            backend,
            rings,
            producer: OverflowProducer::default(),
            flags: 0,
            staged_segments: Vec::new(),
            staged_vi: Endpoint::default(),
            failure: None,
            allocator,
        }
    }

    #[inline(always)]
    pub(crate) fn post<E: Entry>(&mut self, entry: E) {
        self.post_with_payload(entry, Payload::EMPTY);
    }

    #[inline(always)]
    pub(crate) fn post_with_payload<E: Entry>(&mut self, entry: E, payload: Payload<'_, Span<'_>>) {
        self.request_doorbell();
        self.producer.post(self.rings.span(), entry, payload);
    }

    /// Returns the list to which the caller appends the segments of one receive of `vi`.
    #[inline(always)]
    pub(crate) fn stage_receive(&mut self, vi: Endpoint) -> &mut Vec<ReceiveSegment> {
        if self.staged_vi != vi || self.staged_segments.len() >= MAX_STAGED_SEGMENTS {
            self.post_staged_receives();
            self.staged_vi = vi;
        }
        self.mark_staged();
        &mut self.staged_segments
    }

    /// As [`stage_receive`](Self::stage_receive), and also returns how many segments the caller may append.
    #[inline]
    pub(crate) fn stage_receives(&mut self, vi: Endpoint) -> (&mut Vec<ReceiveSegment>, usize) {
        let segments = self.stage_receive(vi);
        let free_count = MAX_STAGED_SEGMENTS - segments.len();
        (segments, free_count)
    }

    /// Posts the staged receives, if there are any.
    #[inline(always)]
    pub(crate) fn post_staged_receives(&mut self) {
        if !self.staged_segments.is_empty() {
            self.post_receive_entry();
        }
    }

    #[inline(never)]
    fn post_receive_entry(&mut self) {
        self.request_doorbell();
        let (rings, entry) = (self.rings.span(), work::PostReceives { vi: self.staged_vi });
        match &self.staged_segments[..] {
            // An unbatched post has a constant length, so its copy compiles to a few stores.
            [segment] => self.producer.post(rings, entry, Payload::Bytes(segment.as_bytes())),
            segments => self.producer.post(rings, entry, Payload::Bytes(segments.as_bytes())),
        }
        self.staged_segments.clear();
    }

    /// Records that the library holds work that must be posted before the lock is released.
    #[inline(always)]
    pub(crate) fn mark_staged(&mut self) {
        self.flags |= HAS_STAGED_WORK;
    }

    #[inline(always)]
    pub(crate) fn request_doorbell(&mut self) {
        self.flags |= NEEDS_DOORBELL;
    }

    /// Returns whether there is staged work, a doorbell to ring, or a failure to handle.
    #[inline(always)]
    pub(crate) fn needs_flush(&self) -> bool {
        self.flags != 0
    }

    /// Rings the doorbell if one has been requested. The caller has posted all staged work.
    #[inline(always)]
    pub(crate) fn ring_doorbell(&mut self) {
        let flags = self.flags;
        self.flags &= HAS_FAILED;
        if flags & (NEEDS_DOORBELL | HAS_FAILED) == NEEDS_DOORBELL
            && let Err(error) = self.backend.ring_doorbell()
        {
            self.fail(error);
        }
    }

    /// Moves entries from the overflow queue to the ring, and returns whether any were moved.
    #[inline(always)]
    pub(crate) fn drain_overflow(&mut self) -> bool {
        let has_moved = self.producer.flush(self.rings.span());
        if has_moved {
            self.request_doorbell();
        }
        has_moved
    }

    /// Returns whether all posted entries are in the ring.
    #[inline(always)]
    pub(crate) fn is_drained(&self) -> bool {
        self.producer.is_flushed()
    }

    /// Returns a mark that covers the entries posted so far, for [`is_drained_to`](Self::is_drained_to).
    pub(crate) fn mark_position(&self) -> OverflowMark {
        self.producer.mark()
    }

    /// Returns whether all entries that were posted before `mark` are in the ring.
    pub(crate) fn is_drained_to(&self, mark: OverflowMark) -> bool {
        self.producer.is_flushed_to(mark)
    }

    /// Calls [`Backend::poll`], and returns whether the backend made progress.
    #[inline(always)]
    pub(crate) fn poll_backend(&mut self) -> bool {
        self.backend.poll().unwrap_or_else(|error| {
            self.fail(error);
            false
        })
    }

    /// Calls [`Backend::prepare_to_sleep`], and returns the time by which the next poll is due.
    pub(crate) fn prepare_to_sleep(&mut self) -> Time {
        self.backend.prepare_to_sleep().unwrap_or_else(|error| {
            self.fail(error);
            Time::ZERO
        })
    }

    #[inline(always)]
    pub(crate) fn has_failed(&self) -> bool {
        self.flags & HAS_FAILED != 0
    }

    /// Returns [`Error::DeviceLost`] if the device has failed.
    #[inline(always)]
    pub(crate) fn check_device(&self) -> Result<()> {
        match &self.failure {
            None => Ok(()),
            Some(failure) => Err(build_device_lost_error(failure)),
        }
    }

    /// Records the first failure and stops the engine, which then accesses no buffer. Pending operations fail at the
    /// next flush.
    #[cold]
    pub(crate) fn fail(&mut self, failure: impl Into<DeviceFailure>) {
        if self.has_failed() {
            return;
        }
        self.failure = Some(Arc::new(failure.into()));
        self.flags |= HAS_FAILED;
        if let Err(error) = self.backend.stop() {
            log::debug!("{}: cannot stop the transport engine: {error}", self.allocator.device_name());
            self.allocator.revoke_access();
        }
    }
}

impl Drop for CommandChannel {
    fn drop(&mut self) {
        self.fail(DeviceFailure::Closed);
    }
}

#[cold]
fn build_device_lost_error(failure: &Arc<DeviceFailure>) -> Error {
    Error::DeviceLost(failure.clone())
}

#[cfg(test)]
mod tests {
    use lanai_transport::WorkRequest;

    use super::*;
    use crate::mock_engine::MockEngine;

    #[test]
    fn entries_beyond_ring_capacity_reach_engine_in_order_after_drain() {
        let (mut engine, mut tx) = MockEngine::start();
        let entry_count = 3000;
        (0..entry_count).for_each(|serial| tx.channel.post(work::Sync { serial }));
        let mark = tx.channel.mark_position();
        let mut take_serials = || -> Vec<u64> {
            let requests = engine.take_requests().into_iter();
            requests
                .filter_map(
                    |request| if let WorkRequest::Sync(sync) = request { Some(sync.serial) } else { None },
                )
                .collect()
        };
        let mut serials = take_serials();
        assert!(
            !tx.channel.is_drained_to(mark) && tx.channel.drain_overflow() && tx.channel.is_drained_to(mark)
        );
        serials.extend(take_serials());
        assert!(serials.into_iter().eq(0..entry_count));
    }

    #[test]
    fn staged_receives_share_entry_until_vi_changes() {
        let (mut engine, mut tx) = MockEngine::start();
        for vi in [1, 1, 1, 2] {
            tx.channel.stage_receive(Endpoint(vi)).push(ReceiveSegment::new(None, 8, 0));
        }
        tx.channel.post_staged_receives();
        let entries = engine.take_requests().into_iter().map(|request| match request {
            WorkRequest::PostReceives(entry, payload) => {
                (entry.vi.0, payload.len() / size_of::<ReceiveSegment>())
            }
            _ => panic!("expected only PostReceives entries"),
        });
        assert_eq!(Vec::from_iter(entries), [(1, 3), (2, 1)]);
    }

    #[test]
    fn doorbell_rings_once_for_each_burst_and_never_after_failure() {
        let (engine, mut tx) = MockEngine::start();
        tx.channel.post(work::Sync { serial: 1 });
        tx.channel.post(work::Sync { serial: 2 });
        tx.channel.ring_doorbell();
        tx.channel.ring_doorbell();
        tx.channel.fail(DeviceFailure::Closed);
        tx.channel.post(work::Sync { serial: 3 });
        tx.channel.ring_doorbell();
        assert_eq!(engine.doorbell_count(), 1);
        assert!(matches!(tx.channel.check_device(), Err(Error::DeviceLost(_))) && tx.channel.needs_flush());
    }
}
