//! Arbitration of one link between senders that each have their own scheduler.

use std::cmp::Reverse;

use lanai_protocol::Class;

use super::scheduler::{
    ArbitrationRequest, ServiceTier, VirtualTime, VirtualTimeCost, compute_virtual_duration,
};

const QUEUE_COUNT: usize = 2 * Class::COUNT;

/// Grants the link to the request with the highest class and tier, and shares it between equal requests in proportion
/// to their weights or rates. Flows therefore get the same bandwidth as under a single scheduler. Senders are
/// identified by small, dense indexes.
#[derive(Default)]
pub struct Arbiter {
    queues: Vec<FairQueue>,
}

/// Start-time fair queueing state for the weighted flows, or the reserved flows, of one class.
#[derive(Default)]
struct FairQueue {
    virtual_time: VirtualTime,
    senders: Vec<SenderState>,
}

#[derive(Clone, Copy, Default)]
struct SenderState {
    /// The finish tag of the sender's last packet.
    finish_tag: VirtualTime,
    /// The highest start tag that the sender has requested. If the virtual time is past it, the sender has been idle.
    max_start_tag: VirtualTime,
}

/// Reserved and surplus requests share a queue, so that a flow's total is proportional to its reservation.
fn queue_index(request: ArbitrationRequest) -> usize {
    2 * request.class.index() + usize::from(request.tier == ServiceTier::Weighted)
}

impl Arbiter {
    /// Returns the sender index and the request that win the link. The result is independent of the order of
    /// `requests`, so every sender that calls this gets the same result.
    pub fn select_sender(
        &mut self,
        requests: impl Iterator<Item = (usize, ArbitrationRequest)>,
    ) -> Option<(usize, ArbitrationRequest)> {
        let mut min_start_tags = [VirtualTime::MAX; QUEUE_COUNT];
        let (winner, winning_request) = requests.min_by_key(|&(sender, request)| {
            let start_tag = self.assign_start_tag(sender, request);
            let min_start_tag = &mut min_start_tags[queue_index(request)];
            *min_start_tag = start_tag.min(*min_start_tag);
            (Reverse((request.class, request.tier)), start_tag, sender)
        })?;
        let index = queue_index(winning_request);
        self.queues[index].virtual_time = self.queues[index].virtual_time.max(min_start_tags[index]);
        Some((winner, winning_request))
    }

    /// Records that `sender`, which won with `request`, has sent `sent_len` bytes.
    pub fn charge_sender(&mut self, sender: usize, request: ArbitrationRequest, sent_len: usize) {
        let start_tag = self.assign_start_tag(sender, request);
        let duration = match request.cost {
            VirtualTimeCost::PerByte(total_share) => compute_virtual_duration(sent_len, total_share),
            VirtualTimeCost::Fixed(_) => 0,
        };
        self.queues[queue_index(request)].senders[sender].finish_tag = start_tag + duration;
    }

    fn assign_start_tag(&mut self, sender: usize, request: ArbitrationRequest) -> VirtualTime {
        self.queues.resize_with(QUEUE_COUNT, FairQueue::default);
        let FairQueue { virtual_time, senders } = &mut self.queues[queue_index(request)];
        senders.resize(senders.len().max(sender + 1), SenderState::default());
        let state = &mut senders[sender];
        let fixed_cost = if let VirtualTimeCost::Fixed(cost) = request.cost { cost } else { 0 };
        if state.max_start_tag < *virtual_time {
            state.finish_tag = state.finish_tag.max(virtual_time.saturating_sub(fixed_cost));
        }
        let start_tag = state.finish_tag + fixed_cost;
        state.max_start_tag = state.max_start_tag.max(start_tag);
        start_tag
    }
}
