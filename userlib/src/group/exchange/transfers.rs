//! The rendezvous sends and receives that are in flight.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::group::workspace::ranges_overlap;
use crate::port::{Claim, CollectiveBuffer, CollectiveCompletion, RequestId};
use crate::{Buffer, Fault, Port, Result};

struct PendingSend {
    request: RequestId,
    destination_rank: usize,
    /// The workspace range that the NIC reads, or `None` if the send has its own buffer.
    source_range: Option<Range<usize>>,
}

#[derive(Default)]
pub(crate) struct Transfers {
    sends: Vec<PendingSend>,
    pending_receives: FxHashSet<RequestId>,
    /// The buffer of each completed receive, or `None` for a receive into the workspace.
    completed_receives: FxHashMap<RequestId, Option<Buffer>>,
}

impl Transfers {
    pub(super) fn track_send(
        &mut self,
        request: RequestId,
        destination_rank: usize,
        source_range: Option<Range<usize>>,
    ) {
        self.sends.push(PendingSend { request, destination_rank, source_range });
    }

    /// Records a receive whose completion the caller will wait for.
    pub(crate) fn track_receive(&mut self, request: RequestId) {
        self.pending_receives.insert(request);
    }

    /// Starts receiving an announced message into a new library buffer.
    pub(crate) fn receive_into_buffer(&mut self, port: &Port, claim: Claim) -> Result<RequestId> {
        let buffer = port.adapter().allocator().allocate(claim.message().len)?;
        let request = port.receive_collective(claim, CollectiveBuffer::Owned(buffer))?;
        self.track_receive(request);
        Ok(request)
    }

    /// Records a completion, and returns the error of a failed receive. An unknown request is ignored, since it
    /// belongs to the bootstrap group on the same port.
    pub(super) fn handle_completion(
        &mut self,
        completion: CollectiveCompletion,
    ) -> std::result::Result<(), Fault> {
        if let Some(index) = self.sends.iter().position(|send| send.request == completion.id) {
            // A send's error is ignored: the receiver may exit with the data before its acknowledgement arrives.
            self.sends.remove(index);
        } else if self.pending_receives.remove(&completion.id) {
            completion.result?;
            self.completed_receives.insert(completion.id, completion.buffer);
        }
        Ok(())
    }

    pub(super) fn take_completed_receive(&mut self, request: RequestId) -> Option<Option<Buffer>> {
        self.completed_receives.remove(&request)
    }

    /// Returns the destination ranks of the pending sends, oldest first.
    pub(crate) fn send_destinations(&self) -> impl Iterator<Item = usize> {
        self.sends.iter().map(|send| send.destination_rank)
    }

    /// Returns the destination rank of a pending send that reads any of the workspace range `bytes`.
    pub(crate) fn find_send_reading(&self, bytes: &Range<usize>) -> Option<usize> {
        let overlaps = |send: &&PendingSend| {
            send.source_range.as_ref().is_some_and(|range| ranges_overlap(range, bytes))
        };
        self.sends.iter().find(overlaps).map(|send| send.destination_rank)
    }
}
