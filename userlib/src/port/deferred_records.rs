//! The confirmations and aborts that a port could not deliver. There is no I/O here.
//!
//! An outage can fail the flows of one direction only. The port whose flows failed keeps such records, and sends them
//! when a keepalive shows that the peer is reachable and still waiting.
//!
//! The next port with the same number inherits the records of a closed port. That port acknowledges the peers'
//! keepalives, so they would otherwise never learn that their requests were dropped.

use lanai_transport::record::{ControlKind, ControlRecord};
use rustc_hash::FxHashMap;

use super::address::PortAddr;
use super::wire::{RequestId, build_control_record};

/// Number of keepalive intervals for which a peer's records are kept: 24 hours, the maximum peer timeout.
const MAX_DEFERRED_INTERVALS: u32 = 24 * 3600;

#[derive(Default)]
struct PeerRecords {
    records: Vec<ControlRecord>,
    /// Number of keepalive intervals since the last record was added.
    interval_count: u32,
}

#[derive(Default)]
pub(super) struct DeferredRecords(FxHashMap<PortAddr, PeerRecords>);

impl DeferredRecords {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Keeps `record` until the next keepalive from `peer`.
    pub(super) fn push(&mut self, peer: PortAddr, record: ControlRecord) {
        let peer_records = self.0.entry(peer).or_default();
        peer_records.records.push(record);
        peer_records.interval_count = 0;
    }

    /// Keeps an abort for the peer's `request`, whose local end has failed.
    pub(super) fn push_abort(&mut self, peer: PortAddr, request: RequestId) {
        self.push(peer, build_control_record(ControlKind::Abort, false, request));
    }

    /// Keeps an abort for the peer's `request`, which is dropped because the port is closed.
    pub(super) fn push_closed_abort(&mut self, peer: PortAddr, request: RequestId) {
        self.push(peer, build_control_record(ControlKind::Abort, true, request));
    }

    /// Removes and returns the records for `peer`.
    pub(super) fn take(&mut self, peer: PortAddr) -> Vec<ControlRecord> {
        self.0.remove(&peer).unwrap_or_default().records
    }

    /// Counts one keepalive interval, and drops the expired records.
    pub(super) fn count_interval(&mut self) {
        self.0.retain(|_, peer_records| {
            peer_records.interval_count += 1;
            peer_records.interval_count <= MAX_DEFERRED_INTERVALS
        });
        self.0.shrink_to_fit();
    }
}
