//! A connection thread's access to its function, which the data thread owns.

use std::sync::Arc;

use lanai_hal::MappedRegion;
use lanai_hal::channel::ChannelError;
use lanai_protocol::Time;

use super::connection_state::ConnectionState;
use super::event_loop::ServerHandle;
use crate::emulator::Firmware;
use crate::function::Function;
use crate::id::FunctionId;
use crate::violation::Rule;

/// The maximum number of operations that are queued without a wait, which bounds the memory of posted writes.
const MAX_POSTED_COUNT: usize = 64;

/// Runs operations on the data thread, in order. They fail with [`ChannelError::Closed`] if the function has been
/// released or the server has stopped.
pub(super) struct FunctionProxy {
    handle: ServerHandle,
    connection_id: u64,
    /// The number of operations submitted since the last wait.
    posted_count: usize,
}

impl FunctionProxy {
    pub(super) fn new(handle: ServerHandle, connection_id: u64) -> FunctionProxy {
        FunctionProxy { handle, connection_id, posted_count: 0 }
    }

    /// Assigns a function of `nic` to `connection`.
    pub(super) fn connect(
        &self,
        nic: usize,
        connection: Arc<ConnectionState>,
    ) -> Result<crate::error::Result<()>, ChannelError> {
        self.handle.call(move |state, now| state.connect(now, nic, connection)).ok_or(ChannelError::Closed)
    }

    /// Serves the client's register accesses through the mailbox in `memory` too.
    pub(super) fn add_mailbox(&self, memory: MappedRegion) {
        let connection_id = self.connection_id;
        self.handle.submit(move |state, _| {
            if let Some(id) = state.find_function(connection_id) {
                state.mailboxes_mut().insert(id, memory);
            }
        });
    }

    /// Runs `operation`, and waits for its result.
    pub(super) fn call<T: Send + 'static>(
        &mut self,
        operation: impl FnOnce(&mut Firmware, Time, FunctionId) -> T + Send + 'static,
    ) -> Result<T, ChannelError> {
        let connection_id = self.connection_id;
        self.posted_count = 0;
        let result = self.handle.call(move |state, now| {
            let id = state.find_function(connection_id)?;
            state.mailboxes_mut().open(id);
            Some(operation(state.firmware_mut(), now, id))
        });
        result.flatten().ok_or(ChannelError::Closed)
    }

    /// Runs `operation` on the function itself, and waits for its result.
    pub(super) fn access<T: Send + 'static>(
        &mut self,
        operation: impl FnOnce(&mut Function, Time) -> T + Send + 'static,
    ) -> Result<T, ChannelError> {
        let result =
            self.call(|firmware, now, id| firmware.access(now, id, |function| operation(function, now)))?;
        result.map_err(|_| ChannelError::Closed)
    }

    /// Queues `operation`. Waits only if `MAX_POSTED_COUNT` operations have been queued since the last wait.
    pub(super) fn post(
        &mut self,
        operation: impl FnOnce(&mut Firmware, Time, FunctionId) + Send + 'static,
    ) -> Result<(), ChannelError> {
        if self.posted_count == MAX_POSTED_COUNT {
            return self.call(operation);
        }
        self.posted_count += 1;
        let connection_id = self.connection_id;
        self.handle.submit(move |state, now| {
            if let Some(id) = state.find_function(connection_id) {
                operation(state.firmware_mut(), now, id);
            }
        });
        Ok(())
    }

    /// Notifies the function that DMA transfers have completed.
    pub(super) fn complete_dma(&mut self) -> Result<(), ChannelError> {
        self.post(|firmware, now, id| _ = firmware.access(now, id, |function| function.complete_dma(now)))
    }

    /// Stops the function because its client violated `rule`.
    pub(super) fn fail(&mut self, rule: Rule, detail: String) -> Result<(), ChannelError> {
        self.access(move |function, _| function.context.fail(rule, detail))
    }

    /// Reports `violation`, if there is one, then disconnects the function and waits until that is done.
    pub(super) fn release(&self, violation: Option<(Rule, String)>) {
        let connection_id = self.connection_id;
        self.handle.call(move |state, now| {
            if let Some((id, (rule, detail))) = state.find_function(connection_id).zip(violation) {
                _ = state.firmware_mut().access(now, id, |function| function.context.fail(rule, detail));
            }
            state.release(now, connection_id);
        });
    }
}
