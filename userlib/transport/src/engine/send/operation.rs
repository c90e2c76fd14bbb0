//! Queued operations, and the send buffer that holds their inline payloads.

use lanai_protocol::BusAddr;

use crate::ids::{Endpoint, MemoryKey};
use crate::memory::SharedSlice;
use crate::queue::budget::SendBufferBudget;
use crate::wire::operation::OperationHeader;

/// Maximum number of payload buffers that are kept for reuse.
const MAX_FREE_BUFFERS: usize = 64;

/// The data of an RDMA read. Access is checked again for each packet, since the library may revoke it at any time.
#[derive(Clone, Copy)]
pub(in crate::engine) struct RegionSource {
    pub(in crate::engine) key: MemoryKey,
    /// The local endpoint that received the read request.
    pub(in crate::engine) endpoint: Endpoint,
    pub(in crate::engine) offset: u64,
}

/// The location of an operation's payload.
pub(super) enum Source {
    Empty,
    Inline(Vec<u8>),
    Host(BusAddr),
    Region(RegionSource),
}

pub(super) struct Operation {
    pub(super) header: OperationHeader,
    /// Number of later batches that were appended to this operation.
    pub(super) coalesced_count: u16,
    /// Payload length in bytes.
    pub(super) len: u32,
    pub(super) source: Source,
}

impl Operation {
    #[inline]
    pub(super) fn new(header: OperationHeader, len: u32, source: Source) -> Operation {
        Operation { header, coalesced_count: 0, len, source }
    }

    /// Returns the payload if it is inline, and otherwise an empty slice.
    #[inline]
    pub(super) fn inline_payload(&self) -> &[u8] {
        if let Source::Inline(bytes) = &self.source { bytes } else { &[] }
    }
}

/// The budget to which an operation is charged.
#[derive(Clone, Copy)]
pub(super) enum Account {
    Library,
    /// Replies and offload datagrams. They have their own budget, so that a peer cannot stall the work ring by not
    /// acknowledging them.
    Engine,
}

/// The engine's memory for queued operations.
#[derive(Default)]
pub(super) struct SendBuffer {
    budgets: [SendBufferBudget; 2],
    free_buffers: Vec<Vec<u8>>,
}

impl SendBuffer {
    #[inline]
    pub(super) fn is_exhausted(&self, account: Account) -> bool {
        self.budgets[account as usize].is_exhausted()
    }

    /// Copies `payload` into a reused buffer.
    #[inline(always)]
    pub(super) fn copy_payload(&mut self, payload: impl SharedSlice) -> Source {
        let mut bytes = self.free_buffers.pop().unwrap_or_default();
        bytes.clear();
        payload.append_to(&mut bytes);
        Source::Inline(bytes)
    }

    #[inline]
    pub(super) fn charge(&mut self, account: Account, operation_count: usize, inline_len: usize) {
        self.budgets[account as usize].charge(operation_count, inline_len);
    }

    /// Releases the budget and the payload buffer of a completed or dropped operation.
    #[inline]
    pub(super) fn release(&mut self, account: Account, operation: Operation) {
        self.budgets[account as usize].release(1, operation.inline_payload().len());
        if let Source::Inline(bytes) = operation.source
            && self.free_buffers.len() < MAX_FREE_BUFFERS
        {
            self.free_buffers.push(bytes);
        }
    }
}
