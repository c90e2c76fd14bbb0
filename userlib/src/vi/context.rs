//! The state that all VIs of an adapter share.

use std::collections::VecDeque;

use lanai_transport::{Endpoint, ViIndex};
use slab::Slab;

use super::attributes::MAX_VIS;
use super::notifications::NotificationQueue;
use super::region_index::RegionIndex;
use crate::context::TxContext;
use crate::fault::Fault;

/// Maximum number of unread reports of broken connections: one for each VI. Further reports are dropped.
const MAX_BROKEN_REPORTS: usize = MAX_VIS;

#[derive(Default)]
pub(super) struct SharedViState {
    pub(super) completion_queues: Slab<NotificationQueue>,
    pub(super) region_index: RegionIndex,
    /// Number of segments in all receives that have been posted and not taken.
    pub(super) receive_segment_count: usize,
    /// A private copy of the records of the current event, which the device could otherwise change during parsing.
    pub(super) event_copy: Vec<u8>,
    /// The VI context and the fault of each broken connection that the application has not read.
    broken_reports: VecDeque<(u64, Fault)>,
    last_generation: u16,
}

impl SharedViState {
    pub(super) fn new(last_generation: u16) -> SharedViState {
        SharedViState { last_generation, ..SharedViState::default() }
    }

    /// Returns the endpoint for a new connection of the VI at `index`.
    pub(super) fn allocate_endpoint(&mut self, index: ViIndex) -> Endpoint {
        self.last_generation = self.last_generation.wrapping_add(1);
        Endpoint::vi(index, self.last_generation)
    }

    pub(super) fn push_broken_report(&mut self, vi_context: u64, fault: Fault) {
        if self.broken_reports.len() < MAX_BROKEN_REPORTS {
            self.broken_reports.push_back((vi_context, fault));
        }
    }

    pub(super) fn pop_broken_report(&mut self) -> Option<(u64, Fault)> {
        self.broken_reports.pop_front()
    }
}

/// The borrows that an operation on one VI needs, apart from that VI.
pub(crate) struct ViContext<'a> {
    pub(super) tx: &'a mut TxContext,
    pub(super) shared: &'a mut SharedViState,
}
