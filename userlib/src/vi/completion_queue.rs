//! [`CompletionQueue`]: one queue of notifications for the completions of many VIs.

use std::sync::Arc;
use std::time::Duration;

use super::notifications::{CompletionEntry, CompletionQueueIndex};
use crate::adapter::handle::Adapter;
use crate::error::Result;

/// Collects a [`CompletionEntry`] for each completion on the work queues that are attached to it. It cannot overflow.
#[derive(Clone)]
pub struct CompletionQueue(Arc<CompletionQueueHandle>);

struct CompletionQueueHandle {
    adapter: Adapter,
    index: CompletionQueueIndex,
}

impl Adapter {
    /// Creates an empty completion queue, for [`Adapter::create_vi_with_queues`].
    pub fn create_completion_queue(&self) -> CompletionQueue {
        let index = self.lock().vis.insert_completion_queue();
        CompletionQueue(Arc::new(CompletionQueueHandle { adapter: self.clone(), index }))
    }
}

impl CompletionQueue {
    /// Removes the oldest entry, if there is one.
    #[inline]
    pub fn poll(&self) -> Option<CompletionEntry> {
        self.0.adapter.lock().poll_for(|state| state.vis.take_completion_entry(self.0.index))
    }

    /// Waits for an entry, and removes the oldest one.
    ///
    /// # Errors
    /// [`Error::Timeout`](crate::Error::Timeout) or [`Error::DeviceLost`](crate::Error::DeviceLost).
    pub fn wait(&self, timeout: Duration) -> Result<CompletionEntry> {
        self.0
            .adapter
            .wait("wait for a completion", timeout, |state| state.vis.take_completion_entry(self.0.index))
    }

    /// Returns the queue's index, or an error if the queue does not belong to `adapter`.
    pub(super) fn index_on(&self, adapter: &Adapter) -> Result<CompletionQueueIndex> {
        adapter.check_same(&self.0.adapter, "the completion queue")?;
        Ok(self.0.index)
    }
}

impl Drop for CompletionQueueHandle {
    fn drop(&mut self) {
        if !self.adapter.is_inherited() {
            self.adapter.lock().vis.remove_completion_queue(self.index);
        }
    }
}
