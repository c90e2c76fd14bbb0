//! The senders that blocking receives wait for, and their failures. There is no I/O here.

use std::collections::BTreeMap;

use lanai_transport::Cause;

use super::address::{PeerSet, PortAddr};

#[derive(Default)]
struct MonitoredSender {
    waiter_count: usize,
    /// Whether a call has ended since the last keepalive interval, so that a loop of short waits is monitored too.
    was_polled: bool,
    failure_count: u64,
    /// The value of `failure_count` when a call last returned a failure.
    reported_count: u64,
    last_cause: Option<Cause>,
}

/// One call's registration. The call fails once `failure_count` exceeds `reported_count`.
pub(super) struct Waiter {
    sender: PortAddr,
    reported_count: u64,
}

#[derive(Default)]
pub(super) struct SenderMonitor(BTreeMap<PortAddr, MonitoredSender>);

impl SenderMonitor {
    pub(super) fn add_waiter(&mut self, sender: PortAddr) -> Waiter {
        let state = self.0.entry(sender).or_default();
        state.waiter_count += 1;
        Waiter { sender, reported_count: state.reported_count }
    }

    pub(super) fn remove_waiter(&mut self, waiter: Waiter) {
        if let Some(state) = self.0.get_mut(&waiter.sender) {
            state.waiter_count -= 1;
            state.was_polled = true;
        }
    }

    /// Returns the cause of a failure that no call had returned when `waiter` was added.
    pub(super) fn take_failure(&mut self, waiter: &Waiter) -> Option<Cause> {
        let state =
            self.0.get_mut(&waiter.sender).filter(|state| state.failure_count > waiter.reported_count)?;
        state.reported_count = state.failure_count;
        state.last_cause
    }

    /// Records `cause` for the monitored senders in `peers`.
    pub(super) fn record_failure(&mut self, peers: PeerSet, cause: Cause) {
        for (_, state) in self.0.range_mut(peers.to_range()) {
            state.failure_count += 1;
            state.last_cause = Some(cause);
        }
    }

    /// Starts a keepalive interval: removes the senders that no call waited for in the last one, and returns the rest.
    pub(super) fn start_interval(&mut self) -> impl Iterator<Item = PortAddr> {
        self.0.retain(|_, state| std::mem::take(&mut state.was_polled) || state.waiter_count != 0);
        self.0.keys().copied()
    }
}
