//! Scheduling by class, reservation, weight and rate limit.
//!
//! Classes have strict priority. Within a class, each flow with a reservation has a next dispatch time, as in the rate
//! control of Gulati et al. (ICPP 2001), and the earliest flow that is due is served. Otherwise the weighted flows
//! share the link by start-time fair queueing. If none of them is active, the class's reservation clock advances to the
//! next dispatch time, which divides the surplus in proportion to the reservations without charging it against later
//! traffic.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use lanai_protocol::{Class, Time};

use super::priority::PriorityScheduler;
use super::scheduler::{
    ArbitrationRequest, Scheduler, SendFlowId, ServiceTier, VirtualTime, VirtualTimeCost,
    compute_virtual_duration,
};
use super::service::Service;
use crate::ids::Endpoint;

const PICOSECONDS_PER_NANOSECOND: VirtualTime = 1000;
/// Maximum credit that a flow accumulates while the backend is late in serving it: 5 ms.
const MAX_CREDIT: VirtualTime = 5_000_000 * PICOSECONDS_PER_NANOSECOND;

/// The default scheduler. It takes constant time per packet until a flow has a weight, a reservation or a rate limit,
/// and then time that is logarithmic in the number of active flows.
#[derive(Default)]
pub struct ProportionalScheduler {
    /// Used until `fair` is created.
    priority: PriorityScheduler,
    fair: Option<Box<FairScheduler>>,
}

impl ProportionalScheduler {
    fn enable_fair_scheduler(&mut self) -> &mut FairScheduler {
        self.fair.get_or_insert_with(|| Box::new(std::mem::take(&mut self.priority).into()))
    }

    #[cfg(test)]
    pub(super) fn is_fair_scheduler_enabled(&self) -> bool {
        self.fair.is_some()
    }
}

impl Scheduler for ProportionalScheduler {
    fn configure_flow(&mut self, flow: SendFlowId, source: Endpoint, service: Service) {
        if self.fair.is_none() && service == service.class().into() {
            return self.priority.configure_flow(flow, source, service);
        }
        self.enable_fair_scheduler()
            .reconfigure_flow(flow, |previous| Flow::new(service, previous.reserved_rate));
    }

    fn set_reservation(&mut self, flow: SendFlowId, rate_bytes_per_sec: u64) {
        self.enable_fair_scheduler()
            .reconfigure_flow(flow, |previous| Flow::new(previous.service, rate_bytes_per_sec));
    }

    fn activate_flow(&mut self, now: Time, flow: SendFlowId) {
        match &mut self.fair {
            None => self.priority.activate_flow(now, flow),
            Some(fair) => fair.activate_flow(now, flow),
        }
    }

    fn pop_flow(&mut self, now: Time) -> Option<SendFlowId> {
        match &mut self.fair {
            None => self.priority.pop_flow(now),
            Some(fair) => fair.pop_flow(now),
        }
    }

    fn charge_flow(&mut self, now: Time, flow: SendFlowId, frame_len: usize, has_more: bool) {
        match &mut self.fair {
            None => self.priority.charge_flow(now, flow, frame_len, has_more),
            Some(fair) => fair.charge_flow(flow, frame_len, has_more),
        }
    }

    fn next_transmit_time(&self) -> Time {
        match &self.fair {
            None => self.priority.next_transmit_time(),
            Some(fair) => fair.next_transmit_time(),
        }
    }

    fn arbitration_request(&mut self, now: Time) -> Option<ArbitrationRequest> {
        match &mut self.fair {
            None => self.priority.arbitration_request(now),
            Some(fair) => fair.arbitration_request(now),
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Flow {
    service: Service,
    /// In bytes per second. Zero for a weighted flow.
    reserved_rate: u64,
    /// The next dispatch time, on the class's reservation clock or in its weighted virtual time.
    dispatch_time: VirtualTime,
    /// The earliest time at which the rate limit permits the next packet.
    eligible_time: VirtualTime,
    is_active: bool,
}

impl Flow {
    fn new(service: Service, reserved_rate: u64) -> Flow {
        Flow { service, reserved_rate, ..Flow::default() }
    }

    fn has_reservation(&self) -> bool {
        self.reserved_rate > 0
    }

    /// Returns the reserved rate, or the weight if there is no reservation.
    fn share(&self) -> u64 {
        if self.has_reservation() { self.reserved_rate } else { self.service.weight.max(1).into() }
    }
}

/// Flows in the order of a timestamp, and the sum of their shares.
#[derive(Default)]
struct FlowQueue {
    heap: BinaryHeap<Reverse<(VirtualTime, SendFlowId, u64)>>,
    total_share: u128,
}

impl FlowQueue {
    fn push(&mut self, time: VirtualTime, flow: SendFlowId, share: u64) {
        self.heap.push(Reverse((time, flow, share)));
        self.total_share += u128::from(share);
    }

    fn earliest_time(&self) -> Option<VirtualTime> {
        self.heap.peek().map(|Reverse((time, ..))| *time)
    }

    fn pop(&mut self) -> Option<(VirtualTime, SendFlowId)> {
        let Reverse((time, flow, share)) = self.heap.pop()?;
        self.total_share -= u128::from(share);
        Some((time, flow))
    }

    fn remove(&mut self, flow: SendFlowId) {
        self.heap.retain(|Reverse((_, queued_flow, _))| *queued_flow != flow);
        self.total_share = self.heap.iter().map(|Reverse((.., share))| u128::from(*share)).sum();
    }
}

#[derive(Default)]
struct ClassQueues {
    reserved: FlowQueue,
    weighted: FlowQueue,
    /// Offset of the reservation clock from real time, which grows while surplus bandwidth is distributed.
    reservation_clock_offset: VirtualTime,
    /// The dispatch time of the weighted flow that was last served.
    weighted_virtual_time: VirtualTime,
}

impl ClassQueues {
    /// Returns the tier of the flow that the class would serve at `now`.
    fn next_tier(&self, now: VirtualTime) -> Option<ServiceTier> {
        match (self.reserved.earliest_time(), self.weighted.earliest_time()) {
            (Some(time), _) if time <= now + self.reservation_clock_offset => Some(ServiceTier::Reserved),
            (_, Some(_)) => Some(ServiceTier::Weighted),
            (Some(_), None) => Some(ServiceTier::Surplus),
            (None, None) => None,
        }
    }

    fn queue_mut(&mut self, has_reservation: bool) -> &mut FlowQueue {
        if has_reservation { &mut self.reserved } else { &mut self.weighted }
    }
}

#[derive(Default)]
struct FairScheduler {
    /// The latest real time that the caller has passed, in picoseconds.
    now: VirtualTime,
    flows: Vec<Flow>,
    classes: [ClassQueues; Class::COUNT],
    /// The active flows that their rate limit delays, by eligible time.
    rate_limited: FlowQueue,
}

impl From<PriorityScheduler> for FairScheduler {
    fn from(priority: PriorityScheduler) -> FairScheduler {
        let (classes, active_flows) = priority.into_parts();
        let flows = classes.into_iter().map(|class| Flow::new(class.into(), 0)).collect();
        let mut fair = FairScheduler { flows, ..FairScheduler::default() };
        active_flows.for_each(|flow| fair.activate_flow(Time::ZERO, flow));
        fair
    }
}

impl FairScheduler {
    fn advance_clock(&mut self, now: Time) {
        self.now = self.now.max(VirtualTime::from(now.as_nanos()) * PICOSECONDS_PER_NANOSECOND);
    }

    /// Replaces the state of the flow `id`, so that its new parameters apply from the next packet.
    fn reconfigure_flow(&mut self, id: SendFlowId, build_flow: impl FnOnce(Flow) -> Flow) {
        self.flows.resize(self.flows.len().max(id.index() + 1), Flow::default());
        let previous = self.flows[id.index()];
        self.flows[id.index()] = build_flow(previous);
        if previous.is_active {
            self.rate_limited.remove(id);
            self.classes[previous.service.class().index()].queue_mut(previous.has_reservation()).remove(id);
            self.activate_flow(Time::ZERO, id);
        }
    }

    /// Activates an idle flow, which gets no credit for the time in which it was idle.
    #[inline(never)]
    fn activate_flow(&mut self, now: Time, id: SendFlowId) {
        self.advance_clock(now);
        let flow = &mut self.flows[id.index()];
        flow.eligible_time = flow.eligible_time.max(self.now);
        if flow.has_reservation() {
            let clock_offset = self.classes[flow.service.class().index()].reservation_clock_offset;
            flow.dispatch_time = flow.dispatch_time.max(self.now + clock_offset);
        }
        self.enqueue_flow(id);
    }

    fn enqueue_flow(&mut self, id: SendFlowId) {
        let flow = &mut self.flows[id.index()];
        flow.is_active = true;
        if flow.eligible_time > self.now {
            return self.rate_limited.push(flow.eligible_time, id, 0);
        }
        let class = &mut self.classes[flow.service.class().index()];
        let min_dispatch_time = if flow.has_reservation() {
            (self.now + class.reservation_clock_offset).saturating_sub(MAX_CREDIT)
        } else {
            class.weighted_virtual_time
        };
        flow.dispatch_time = flow.dispatch_time.max(min_dispatch_time);
        class.queue_mut(flow.has_reservation()).push(flow.dispatch_time, id, flow.share());
    }

    fn arbitration_request(&mut self, now: Time) -> Option<ArbitrationRequest> {
        self.advance_clock(now);
        while self.rate_limited.earliest_time().is_some_and(|eligible_time| eligible_time <= self.now) {
            let (_, flow) = self.rate_limited.pop()?;
            self.enqueue_flow(flow);
        }
        self.classes.iter().zip(Class::ALL).rev().find_map(|(queues, &class)| {
            let tier = queues.next_tier(self.now)?;
            let cost = if tier == ServiceTier::Weighted {
                VirtualTimeCost::Fixed(queues.weighted.earliest_time()? - queues.weighted_virtual_time)
            } else {
                VirtualTimeCost::PerByte(queues.reserved.total_share.try_into().unwrap_or(u64::MAX))
            };
            Some(ArbitrationRequest { class, tier, cost })
        })
    }

    #[inline(never)]
    fn pop_flow(&mut self, now: Time) -> Option<SendFlowId> {
        let ArbitrationRequest { class, tier, .. } = self.arbitration_request(now)?;
        let queues = &mut self.classes[class.index()];
        let (dispatch_time, id) = queues.queue_mut(tier != ServiceTier::Weighted).pop()?;
        match tier {
            ServiceTier::Reserved => {}
            ServiceTier::Weighted => queues.weighted_virtual_time = dispatch_time,
            ServiceTier::Surplus => queues.reservation_clock_offset = dispatch_time - self.now,
        }
        self.flows[id.index()].is_active = false;
        Some(id)
    }

    #[inline(never)]
    fn charge_flow(&mut self, id: SendFlowId, frame_len: usize, has_more: bool) {
        let flow = &mut self.flows[id.index()];
        flow.dispatch_time += compute_virtual_duration(frame_len, flow.share());
        if flow.service.rate_limit > 0 {
            let start_time = flow.eligible_time.max(self.now.saturating_sub(MAX_CREDIT));
            flow.eligible_time = start_time + compute_virtual_duration(frame_len, flow.service.rate_limit);
        }
        if has_more {
            self.enqueue_flow(id);
        }
    }

    #[inline(never)]
    fn next_transmit_time(&self) -> Time {
        if self.classes.iter().any(|queues| queues.next_tier(self.now).is_some()) {
            return Time::ZERO;
        }
        let eligible_time = self.rate_limited.earliest_time();
        let nanos = eligible_time.and_then(|time| time.div_ceil(PICOSECONDS_PER_NANOSECOND).try_into().ok());
        nanos.map_or(Time::NEVER, Time::from_nanos)
    }
}
