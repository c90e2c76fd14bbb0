//! Deadlock detection on the wait-for graph of the input buffers.

use lanai_protocol::Time;

use super::datapath::Datapath;
use super::ids::BufferId;
use crate::graph::find_cycle;
use crate::wiring::{Hop, format_hops};

/// A cycle of links that wait for each other. Unlike saturation, it persists when the senders stop.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("deadlock detected at {:?} in the link cycle {}", *detection_time - Time::ZERO, format_hops(cycle))]
pub struct Deadlock {
    /// The time of the check that found the cycle.
    pub detection_time: Time,
    /// The links of the cycle. The packets on each wait for the next link, and those on the last for the first.
    pub cycle: Vec<Hop>,
}

/// Returns a cycle of input buffers that no pending event can unblock.
pub(super) fn find_deadlocked_buffers(datapath: &Datapath) -> Option<Vec<BufferId>> {
    let inputs = datapath.inputs();
    let mut waits_for = vec![Vec::new(); inputs.len()];
    let mut unblocked = Vec::new();
    for output in datapath.outputs() {
        let link = output.link();
        if let Some(upstream) =
            output.stalled_origin().and_then(|origin| datapath.upstream_slack_buffer(origin))
        {
            waits_for[upstream.index()].push(datapath.find_buffer(link, Default::default()).index());
        }
        for (buffer, candidate) in output.arbiter().waiting_buffers() {
            if datapath.can_transmit(link, candidate) {
                unblocked.push(buffer.index());
            } else {
                let downstream = datapath.find_buffer(link, datapath.packets()[candidate].class);
                waits_for[buffer.index()].push(downstream.index());
            }
        }
    }

    let mut waiters = vec![Vec::new(); inputs.len()];
    for (index, input) in inputs.iter().enumerate() {
        if input.has_pending_event() || waits_for[index].is_empty() {
            unblocked.push(index);
        }
        for &downstream in &waits_for[index] {
            waiters[downstream].push(index);
        }
    }
    // A buffer that waits for an unblocked one is not deadlocked either.
    while let Some(index) = unblocked.pop() {
        waits_for[index].clear();
        unblocked.append(&mut waiters[index]);
    }
    Some(find_cycle(&waits_for)?.into_iter().map(|index| BufferId(index as u32)).collect())
}
