//! A request: an operation of a port that takes more than one step.

use lanai_transport::record::Channel;
use lanai_transport::{Cause, MemoryKey};

use super::address::PortAddr;
use super::completion::{Completion, Operation};
use super::wire::RequestId;
use crate::buffer::extent::Extent;
use crate::buffer::owned::Buffer;
use crate::context::TxContext;
use crate::ids::PortIndex;
use crate::memory::attributes::RemoteAddr;
use crate::memory::registry::SinkOwner;

/// A rendezvous payload, a put or a get moves in transport operations of at most this length.
pub(super) const CHUNK_BYTES: usize = 64 << 20;

/// The recipient of a request's result.
pub(super) enum Owner {
    /// The result goes to the application's completion queue.
    Application,
    /// An injected message on this channel. Only a failure is reported.
    Injection(Channel),
    /// A collective. A borrowed buffer is dropped, so that no pointer to its memory outlives the request.
    Collective { is_borrowed: bool },
    /// A receive for a message that is still in the unexpected queue. The result stays in the request table.
    Prefetch,
    /// A prefetch whose message the application has since matched. The payload is copied to `buffer`.
    MatchedPrefetch { buffer: Buffer, context: u64 },
    /// A receive whose result is dropped.
    Discard,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// The request waits for capacity in a flow or for sink keys.
    Queued,
    /// A rendezvous send waits for the clear-to-send record of this chunk.
    AwaitingClearToSend { chunk_index: u16 },
    /// Nothing remains to be submitted.
    Submitted,
    /// A prefetch has ended.
    Finished,
}

/// The protocol state of one operation. The `rendezvous`, `rma` and `sender` modules advance it.
pub(super) struct Request {
    pub(super) id: RequestId,
    pub(super) completion: Completion,
    pub(super) owner: Owner,
    pub(super) stage: Stage,
    /// The target of a put or the source of a get.
    pub(super) remote: Option<RemoteAddr>,
    /// The peer's request of a rendezvous, once it is known.
    pub(super) peer_request: Option<RequestId>,
    /// Whether a send still waits for a delivery confirmation, or a receive must send one.
    pub(super) needs_confirmation: bool,
    /// Number of flow operations and sink keys that may still access the buffer.
    reference_count: usize,
    sink_keys: Vec<MemoryKey>,
}

impl Request {
    pub(super) fn new(id: RequestId, completion: Completion, owner: Owner) -> Request {
        Request {
            id,
            completion,
            owner,
            stage: Stage::Queued,
            remote: None,
            peer_request: None,
            needs_confirmation: false,
            reference_count: 0,
            sink_keys: Vec::new(),
        }
    }

    pub(super) fn peer(&self) -> PortAddr {
        self.completion.message.peer
    }

    /// Returns the channel on which a send travels.
    pub(super) fn channel(&self) -> Channel {
        match self.owner {
            Owner::Injection(channel) => channel,
            Owner::Collective { .. } => Channel::Collective,
            _ => Channel::Application,
        }
    }

    /// Returns the number of chunks in the buffer. An empty buffer has one empty chunk.
    pub(super) fn chunk_count(&self) -> usize {
        self.completion.buffer.len().div_ceil(CHUNK_BYTES).max(1)
    }

    /// Returns a chunk of the buffer. The caller passes it to [`register_sink`](Self::register_sink), or to a flow
    /// after [`add_reference`](Self::add_reference).
    pub(super) fn find_chunk(&self, tx: &TxContext, chunk_index: usize) -> Option<Extent> {
        let (buffer, offset) = (&self.completion.buffer, chunk_index * CHUNK_BYTES);
        // SAFETY: the request owns the buffer, and each flow or sink that gets a chunk counts in `reference_count`,
        // which must reach zero before the request completes.
        #[allow(unsafe_code)]
        let extent = unsafe { buffer.extent(tx.memory.address_space()) };
        extent.get(offset, buffer.len().checked_sub(offset)?.min(CHUNK_BYTES))
    }

    /// Counts one more flow operation whose end the request waits for.
    pub(super) fn add_reference(&mut self) {
        self.reference_count += 1;
    }

    /// Counts the end of a flow operation or the release of a sink key.
    pub(super) fn release_reference(&mut self) {
        self.reference_count -= 1;
    }

    /// Registers `extent` for one reply from the peer, and returns its key. The caller has checked that a key is free.
    pub(super) fn register_sink(&mut self, tx: &mut TxContext, port: PortIndex, extent: Extent) -> MemoryKey {
        let owner = SinkOwner::Request { port, slot: self.id.slot() };
        let key = tx.memory.register_sink(&mut tx.channel, extent, self.peer().node, owner);
        self.add_reference();
        self.sink_keys.push(key);
        key
    }

    /// Returns whether the request waits for something other than its references.
    fn is_waiting(&self) -> bool {
        let awaits_confirmation = self.needs_confirmation && self.completion.operation == Operation::Send;
        self.stage != Stage::Submitted || awaits_confirmation
    }

    pub(super) fn is_done(&self) -> bool {
        self.reference_count == 0 && !self.is_waiting()
    }

    /// Ends all waits with `cause`, and revokes the sink keys. The request is done once its references are released.
    pub(super) fn abort(&mut self, tx: &mut TxContext, cause: Cause) {
        if self.is_waiting() {
            self.completion.set_failure(cause);
            self.stage = Stage::Submitted;
            self.needs_confirmation = false;
        }
        for key in std::mem::take(&mut self.sink_keys) {
            tx.memory.revoke_key(&mut tx.channel, key, cause);
        }
    }
}
