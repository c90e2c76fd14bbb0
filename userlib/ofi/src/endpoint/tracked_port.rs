//! A port with the state of its outstanding operations, both protected by the lock that a [`Batch`] holds.
//!
//! The state is accessed in only two ways: through a [`TrackedBatch`], which holds the lock, and in the port's
//! delivery hook, which `lanai_userlib` calls with the lock held. The hook can run during a call on the batch, and
//! the borrows of [`TrackedBatch`] exclude a reference to the state during such a call. A separate mutex would add two
//! atomic operations to every post.

use std::cell::UnsafeCell;
use std::sync::Arc;

use lanai_userlib::Port;
use lanai_userlib::port::Batch;
use lanai_userlib::provider::PortExt;

use super::operations::OperationTable;
use crate::buffers::BufferCache;

#[derive(Default)]
pub(super) struct PostState {
    pub(super) operations: OperationTable,
    pub(super) buffers: BufferCache,
}

#[derive(Default)]
struct PostStateCell(UnsafeCell<PostState>);

// SAFETY: `PostState` is `Send`, and the port's lock serializes all access, as the module's documentation describes.
unsafe impl Sync for PostStateCell {}

impl PostStateCell {
    #[inline(always)]
    fn as_ptr(&self) -> *mut PostState {
        self.0.get()
    }
}

pub(super) struct TrackedPort {
    port: Port,
    state: Arc<PostStateCell>,
}

impl TrackedPort {
    pub(super) fn new(port: Port) -> TrackedPort {
        let state = Arc::<PostStateCell>::default();
        let hook_state = state.clone();
        // A vectored receive must be scattered before the sender learns that the delivery is complete.
        port.set_delivery_hook(Box::new(move |id, bytes| {
            // SAFETY: the hook runs with the port's lock held, and not while `TrackedBatch::state` is borrowed.
            let state = unsafe { &mut *hook_state.as_ptr() };
            if let Some(scatter_list) = state.operations.take_scatter_list(id) {
                scatter_list.scatter(bytes);
            }
        }));
        TrackedPort { port, state }
    }

    #[inline(always)]
    pub(super) fn port(&self) -> &Port {
        &self.port
    }

    #[inline(always)]
    pub(super) fn lock(&self) -> TrackedBatch<'_> {
        TrackedBatch { batch: self.port.batch(), state: &self.state }
    }
}

pub(super) struct TrackedBatch<'a> {
    batch: Batch<'a>,
    state: &'a PostStateCell,
}

impl<'a> TrackedBatch<'a> {
    /// Returns the port's batch. The caller must not replace it, since it holds the lock.
    #[inline(always)]
    pub(super) fn batch(&mut self) -> &mut Batch<'a> {
        &mut self.batch
    }

    #[inline(always)]
    pub(super) fn state(&mut self) -> &mut PostState {
        // SAFETY: `self.batch` holds the lock, and cannot call the hook while `self` is borrowed exclusively.
        unsafe { &mut *self.state.as_ptr() }
    }
}
