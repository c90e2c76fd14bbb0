//! The queues of an output port, and the choice among them.
//!
//! Virtual channels have strict priority. Within one, the queues are served round-robin, or by the class of their
//! first packets at a NIC and under [`ChannelPolicy::TwoOrdered`].

use lanai_protocol::Class;

use super::ids::{BufferId, PacketId};
use super::packet_table::{PacketQueue, PacketTable};
use crate::switching::ChannelPolicy;

/// The location of a packet while it waits for an output port.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Origin {
    InputBuffer(BufferId),
    Nic,
    PacketMemory,
}

impl Origin {
    #[inline]
    pub(super) fn input_buffer(self) -> Option<BufferId> {
        match self {
            Origin::InputBuffer(buffer) => Some(buffer),
            Origin::Nic | Origin::PacketMemory => None,
        }
    }
}

/// The packets from one origin that must stay in order. A request is never empty.
#[derive(Clone, Copy)]
struct Request {
    origin: Origin,
    /// The class index at a NIC, and the VC index in a switch.
    queue_index: u8,
    head_class: Class,
    queue: PacketQueue,
}

/// The index of the request that each virtual channel serves next.
type Candidates = [Option<u16>; Class::COUNT];

/// The index of the request that won an arbitration.
pub(super) struct Grant(usize);

pub(super) struct Arbiter {
    policy: ChannelPolicy,
    compares_classes: bool,
    /// In round-robin order: a request moves to the back when it is served.
    requests: Vec<Request>,
    waiting_counts: [u32; Class::COUNT],
    order_error_count: u64,
}

impl Arbiter {
    pub(super) fn new(policy: ChannelPolicy, is_at_nic: bool) -> Arbiter {
        Arbiter {
            policy,
            compares_classes: is_at_nic || policy == ChannelPolicy::TwoOrdered,
            requests: Vec::new(),
            waiting_counts: [0; Class::COUNT],
            order_error_count: 0,
        }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    #[inline]
    pub(super) fn waiting_count(&self, class: Class) -> usize {
        self.waiting_counts[class.index()] as usize
    }

    pub(super) fn total_waiting_count(&self) -> usize {
        self.waiting_counts.iter().sum::<u32>() as usize
    }

    pub(super) fn order_error_count(&self) -> u64 {
        self.order_error_count
    }

    #[inline]
    pub(super) fn enqueue(&mut self, packets: &mut PacketTable, origin: Origin, packet: PacketId) {
        let class = packets[packet].class;
        let queue_index =
            if origin == Origin::Nic { class.index() } else { self.policy.vc_index(class) } as u8;
        self.waiting_counts[class.index()] += 1;
        let is_match = |request: &Request| request.origin == origin && request.queue_index == queue_index;
        let index = self.requests.iter().position(is_match).unwrap_or_else(|| {
            self.requests.push(Request {
                origin,
                queue_index,
                head_class: class,
                queue: PacketQueue::default(),
            });
            self.requests.len() - 1
        });
        self.requests[index].queue.push(packets, packet);
    }

    /// Selects the candidate of the highest virtual channel whose first packet `can_transmit` accepts.
    #[inline]
    pub(super) fn select(&self, can_transmit: impl Fn(PacketId) -> bool) -> Option<Grant> {
        let candidates = self.select_candidates();
        let by_priority = candidates[..self.policy.vc_count()].iter().rev().flatten();
        by_priority
            .map(|&index| Grant(index.into()))
            .find(|grant| self.requests[grant.0].queue.head().is_some_and(&can_transmit))
    }

    /// Removes the first packet of the granted request.
    #[inline]
    pub(super) fn dequeue(&mut self, packets: &PacketTable, grant: Grant) -> Option<(Origin, PacketId)> {
        let mut request = self.requests.remove(grant.0);
        let packet = request.queue.pop(packets)?;
        if let Some(next) = request.queue.head() {
            self.requests.push(Request { head_class: packets[next].class, ..request });
        }
        self.record_departure(request.head_class);
        Some((request.origin, packet))
    }

    /// Selects candidates without regard to credits, so that small packets cannot starve a large one.
    #[inline]
    fn select_candidates(&self) -> Candidates {
        let mut candidates = [None; Class::COUNT];
        for (index, request) in self.requests.iter().enumerate() {
            let candidate = &mut candidates[self.policy.vc_index(request.head_class)];
            let has_priority_over = |other: u16| {
                self.compares_classes && request.head_class > self.requests[usize::from(other)].head_class
            };
            if candidate.is_none_or(has_priority_over) {
                *candidate = Some(index as u16);
            }
        }
        candidates
    }

    #[inline]
    fn record_departure(&mut self, class: Class) {
        self.waiting_counts[class.index()] -= 1;
        let vc_index = self.policy.vc_index(class);
        let is_order_error = Class::ALL[class.index() + 1..]
            .iter()
            .any(|&higher| self.waiting_count(higher) > 0 && self.policy.vc_index(higher) == vc_index);
        self.order_error_count += u64::from(is_order_error);
    }

    /// Returns each input buffer that has a request, with the packet that the request's virtual channel serves next.
    pub(super) fn waiting_buffers(&self) -> impl Iterator<Item = (BufferId, PacketId)> {
        let candidates = self.select_candidates();
        self.requests.iter().filter_map(move |request| {
            let candidate = candidates[self.policy.vc_index(request.head_class)]?;
            Some((request.origin.input_buffer()?, self.requests[usize::from(candidate)].queue.head()?))
        })
    }

    /// Removes and returns all packets that wait in `buffer`.
    pub(super) fn remove_requests_from(&mut self, packets: &PacketTable, buffer: BufferId) -> Vec<PacketId> {
        let requests = self.requests.extract_if(.., |request| request.origin == Origin::InputBuffer(buffer));
        let removed = Vec::from_iter(requests.flat_map(|request| request.queue.iter(packets)));
        for &packet in &removed {
            self.waiting_counts[packets[packet].class.index()] -= 1;
        }
        removed
    }
}

#[cfg(test)]
mod tests {
    use lanai_protocol::Time;

    use super::*;

    /// Enqueues `(input buffer, class)` requests as packets 0, 1, ..., and returns the order of service.
    fn get_service_order(policy: ChannelPolicy, requests: &[(u32, Class)], blocked: Option<u32>) -> Vec<u32> {
        let (mut arbiter, mut packets) = (Arbiter::new(policy, false), PacketTable::default());
        for &(buffer, class) in requests {
            let packet = packets.insert(0, Time::ZERO, &[], 64, class);
            arbiter.enqueue(&mut packets, Origin::InputBuffer(BufferId(buffer)), packet);
        }
        let grants = std::iter::from_fn(|| {
            let grant = arbiter.select(|packet| Some(packet.0) != blocked)?;
            arbiter.dequeue(&packets, grant)
        });
        grants.map(|(_, packet)| packet.0).collect()
    }

    #[test]
    fn inputs_of_one_channel_are_served_round_robin() {
        let requests = [0, 0, 1, 1].map(|buffer| (buffer, Class::BestEffort));
        assert_eq!(get_service_order(ChannelPolicy::One, &requests, None), [0, 2, 1, 3]);
    }

    #[test]
    fn candidate_without_credit_blocks_only_its_own_channel() {
        let requests = [(0, Class::Video), (1, Class::Video), (2, Class::BestEffort)];
        assert_eq!(get_service_order(ChannelPolicy::TwoPlain, &requests, Some(0)), [2]);
    }
}
