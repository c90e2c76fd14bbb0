//! The memory of one collective call, which the NIC may access in place.
//!
//! This module upholds the aliasing rules for any schedule. It records each range that it posts, checks that the
//! request has completed before it creates a conflicting slice, and keeps the memory borrowed while any request is
//! pending.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;

use crate::port::{Claim, CollectiveBuffer, RequestId};
use crate::{Buffer, Envelope, Port, Result};

/// The minimum length of `posted_ranges` at which the ranges of completed requests are removed.
const MIN_PRUNE_THRESHOLD: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Access {
    Read,
    Write,
}

/// A range that a request may still access.
struct PostedRange {
    request: RequestId,
    bytes: Range<usize>,
    access: Access,
}

/// A request that a [`Workspace`] has posted, and the range that it uses in place. The range is `None` if the request
/// has a library buffer.
type PostedRequest = (RequestId, Option<Range<usize>>);

/// The caller's data followed by scratch memory, as one range of offsets.
///
/// Each method panics if a range is not within one of the two areas, or conflicts with a pending request.
pub(super) struct Workspace<'a> {
    port: &'a Port,
    data: NonNull<[u8]>,
    scratch: NonNull<[u8]>,
    posted_ranges: Vec<PostedRange>,
    prune_threshold: usize,
    borrow: PhantomData<&'a mut [u8]>,
}

pub(super) fn ranges_overlap(first: &Range<usize>, second: &Range<usize>) -> bool {
    first.start.max(second.start) < first.end.min(second.end)
}

impl<'a> Workspace<'a> {
    /// Runs `body`. If a request is still pending afterwards, closes `port` and waits until the NIC has stopped.
    pub(super) fn scope<T>(
        port: &'a Port,
        data: &'a mut [u8],
        scratch: &'a mut [u8],
        body: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let (data, scratch, posted_ranges) = (NonNull::from(data), NonNull::from(scratch), Vec::new());
        body(&mut Workspace {
            port,
            data,
            scratch,
            posted_ranges,
            prune_threshold: MIN_PRUNE_THRESHOLD,
            borrow: PhantomData,
        })
    }

    pub(super) fn borrow_range(&self, bytes: Range<usize>) -> &[u8] {
        // SAFETY: the range is inside a borrowed area, no request writes it, and none can start while `self` is shared.
        unsafe { self.resolve_range(bytes, Access::Read).as_ref() }
    }

    pub(super) fn borrow_range_mut(&mut self, bytes: Range<usize>) -> &mut [u8] {
        // SAFETY: the range is inside a borrowed area, no request accesses it, and `self` is exclusive.
        unsafe { self.resolve_range(bytes, Access::Write).as_mut() }
    }

    /// Borrows two ranges together. Also panics if `target` and `source` overlap.
    pub(super) fn borrow_disjoint(
        &mut self,
        target: Range<usize>,
        source: Range<usize>,
    ) -> (&mut [u8], &[u8]) {
        assert!(
            !ranges_overlap(&target, &source),
            "source range {source:?} overlaps target range {target:?}"
        );
        let mut target = self.resolve_range(target, Access::Write);
        // SAFETY: as in the two methods above, and the slices are disjoint.
        unsafe { (target.as_mut(), self.resolve_range(source, Access::Read).as_ref()) }
    }

    /// Sends `bytes`: in place if the NIC can read them, and otherwise from a copy.
    pub(super) fn send(&mut self, envelope: Envelope, bytes: Range<usize>) -> Result<PostedRequest> {
        self.post(bytes, Access::Read, |port, buffer| port.send_collective(envelope, buffer))
    }

    /// Receives `claim`: in place if the NIC can write `bytes`, and otherwise into a library buffer of that length.
    pub(super) fn receive(&mut self, claim: Claim, bytes: Range<usize>) -> Result<PostedRequest> {
        self.post(bytes, Access::Write, |port, buffer| port.receive_collective(claim, buffer))
    }

    /// Posts a request on `bytes`. `post_request` must use the buffer only for `access`, and drop it if it fails.
    fn post(
        &mut self,
        bytes: Range<usize>,
        access: Access,
        post_request: impl FnOnce(&Port, CollectiveBuffer) -> Result<RequestId>,
    ) -> Result<PostedRequest> {
        let allocator = self.port.adapter().allocator();
        // SAFETY: no slice is live, since `self` is exclusive. The port drops the buffer when its request ends. Until
        // then the record below prevents conflicting slices, and `drop` keeps the memory borrowed.
        let Some(buffer) =
            (unsafe { Buffer::from_mapped(allocator, self.resolve_range(bytes.clone(), access)) })
        else {
            let mut buffer = allocator.allocate(bytes.len())?;
            if access == Access::Read {
                buffer.copy_from_slice(self.borrow_range(bytes));
            }
            let request = post_request(self.port, CollectiveBuffer::Owned(buffer))?;
            return Ok((request, None));
        };
        if self.posted_ranges.len() >= self.prune_threshold {
            self.posted_ranges.retain(|posted| self.port.is_pending(posted.request));
            self.prune_threshold = MIN_PRUNE_THRESHOLD.max(2 * self.posted_ranges.len());
        }
        let request = post_request(self.port, CollectiveBuffer::Borrowed(buffer))?;
        self.posted_ranges.push(PostedRange { request, bytes: bytes.clone(), access });
        Ok((request, Some(bytes)))
    }

    /// Returns a pointer to `bytes`, after checking the range and that `access` conflicts with no pending request.
    fn resolve_range(&self, bytes: Range<usize>, access: Access) -> NonNull<[u8]> {
        let conflicts = |posted: &PostedRange| {
            [access, posted.access].contains(&Access::Write)
                && ranges_overlap(&posted.bytes, &bytes)
                && self.port.is_pending(posted.request)
        };
        assert!(
            !self.posted_ranges.iter().any(conflicts),
            "a pending request accesses workspace range {bytes:?}"
        );
        let (area, start) = if bytes.end <= self.data.len() {
            (self.data, bytes.start)
        } else {
            (self.scratch, bytes.start.wrapping_sub(self.data.len()))
        };
        assert!(
            start <= area.len() && bytes.len() <= area.len() - start,
            "workspace range {bytes:?} is not within the data or the scratch memory"
        );
        // SAFETY: `start` is inside the area.
        NonNull::slice_from_raw_parts(unsafe { area.cast::<u8>().add(start) }, bytes.len())
    }
}

impl Drop for Workspace<'_> {
    fn drop(&mut self) {
        if self.posted_ranges.iter().any(|posted| self.port.is_pending(posted.request)) {
            self.port.shut_down();
        }
    }
}
