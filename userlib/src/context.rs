//! [`TxContext`]: the components that all endpoints of an adapter share.

use std::sync::Arc;

use lanai_protocol::MacAddr;
use lanai_transport::{Cause, FlowId, Opcode};

use crate::buffer::allocator::BufferAllocator;
use crate::channel::CommandChannel;
use crate::flow::operation::{Tracking, Transfer};
use crate::flow::table::FlowTable;
use crate::memory::registry::MemoryRegistry;
use crate::wait_state::WaitState;

/// The lower layers, which a VI or a port borrows in order to transmit. Each component uses only those declared before
/// it, and none calls a VI or a port. The methods only pass the channel and the registry to the flow table.
pub(crate) struct TxContext {
    /// Declared first, so that the engine stops before any memory is freed.
    pub(crate) channel: CommandChannel,
    pub(crate) memory: MemoryRegistry,
    pub(crate) flows: FlowTable,
    pub(crate) wait: WaitState,
    /// The adapter's address.
    pub(crate) mac: MacAddr,
}

impl TxContext {
    pub(crate) fn new(
        channel: CommandChannel,
        allocator: Arc<BufferAllocator>,
        mac: MacAddr,
        id_seed: u32,
    ) -> TxContext {
        let memory = MemoryRegistry::new(allocator, id_seed);
        TxContext { channel, memory, flows: FlowTable::default(), wait: WaitState::default(), mac }
    }

    /// Calls [`FlowTable::append_record`].
    #[inline(always)]
    pub(crate) fn append_record(
        &mut self,
        flow: FlowId,
        opcode: Opcode,
        len: usize,
        tracking: Tracking,
    ) -> &mut [u8] {
        self.flows.append_record(&mut self.channel, &self.memory, flow, opcode, len, tracking)
    }

    /// Calls [`FlowTable::flush_staged`].
    #[inline(always)]
    pub(crate) fn flush_staged(&mut self) {
        self.flows.flush_staged(&mut self.channel, &self.memory);
    }

    /// Calls [`FlowTable::submit`].
    #[inline]
    pub(crate) fn submit(&mut self, flow: FlowId, transfer: Transfer) {
        self.flows.submit(&mut self.channel, &self.memory, flow, transfer);
    }

    /// Calls [`FlowTable::submit_reply`].
    #[inline]
    pub(crate) fn submit_reply(&mut self, flow: FlowId, reply: Transfer) {
        self.flows.submit_reply(&mut self.channel, &self.memory, flow, reply);
    }

    /// Calls [`FlowTable::probe_if_idle`].
    pub(crate) fn probe_if_idle(&mut self, flow: FlowId) {
        self.flows.probe_if_idle(&mut self.channel, &self.memory, flow);
    }

    /// Calls [`FlowTable::close`].
    pub(crate) fn close_flow(&mut self, flow: FlowId, cause: Cause) {
        self.flows.close(&mut self.channel, &self.memory, flow, cause);
    }
}
