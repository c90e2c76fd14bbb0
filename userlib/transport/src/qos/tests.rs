//! Tests of the proportional scheduler, alone and with the arbiter.

use std::time::Duration;

use lanai_protocol::{Class, Time};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{Arbiter, Endpoint, ProportionalScheduler, Scheduler, SendFlowId, Service};

const MEGABYTE: u64 = 1_000_000;

#[derive(Clone, Copy)]
struct FlowParams {
    service: Service,
    reserved_bytes_per_sec: u64,
}

impl FlowParams {
    /// The two rates are in MB/s.
    fn new(weight: u32, reserved_rate: u64, rate_limit: u64) -> FlowParams {
        let service = Service::default().weighted(weight).capped(rate_limit * MEGABYTE);
        FlowParams { service, reserved_bytes_per_sec: reserved_rate * MEGABYTE }
    }

    fn from_service(service: impl Into<Service>) -> FlowParams {
        FlowParams { service: service.into(), reserved_bytes_per_sec: 0 }
    }
}

/// A 1,000 MB/s link with backlogged flows of different packet lengths, assigned round-robin to its schedulers.
struct SharedLink {
    schedulers: Vec<ProportionalScheduler>,
    arbiter: Arbiter,
    flow_count: usize,
    now: Time,
}

impl SharedLink {
    fn new(scheduler_count: usize, flows: &[FlowParams]) -> SharedLink {
        let schedulers = (0..scheduler_count).map(|_| ProportionalScheduler::default()).collect();
        let mut link =
            SharedLink { schedulers, arbiter: Arbiter::default(), flow_count: flows.len(), now: Time::ZERO };
        for (flow_index, &params) in flows.iter().enumerate() {
            link.configure_flow(flow_index, params).activate_flow(Time::ZERO, SendFlowId(flow_index as u32));
        }
        link
    }

    /// Applies `params`, and returns the flow's scheduler.
    fn configure_flow(&mut self, flow_index: usize, params: FlowParams) -> &mut ProportionalScheduler {
        let (flow, scheduler_index) = (SendFlowId(flow_index as u32), flow_index % self.schedulers.len());
        let scheduler = &mut self.schedulers[scheduler_index];
        scheduler.configure_flow(flow, Endpoint::MANAGER, params.service);
        if params.reserved_bytes_per_sec > 0 || scheduler.is_fair_scheduler_enabled() {
            scheduler.set_reservation(flow, params.reserved_bytes_per_sec);
        }
        scheduler
    }

    /// Runs the link for 100 ms, and checks that each flow's rate is within 2% of `expected_rates`, in MB/s.
    #[track_caller]
    fn assert_rates(&mut self, expected_rates: &[u64]) {
        let (end_time, mut sent_bytes) = (self.now + Duration::from_millis(100), vec![0; self.flow_count]);
        while self.now < end_time {
            let requests = (self.schedulers.iter_mut().enumerate())
                .filter_map(|(index, scheduler)| Some((index, scheduler.arbitration_request(self.now)?)));
            let Some((index, request)) = self.arbiter.select_sender(requests) else {
                self.now = self.schedulers.iter().map(Scheduler::next_transmit_time).min().unwrap();
                continue;
            };
            let flow = self.schedulers[index].pop_flow(self.now).unwrap();
            let frame_len = 4000 - 900 * (flow.index() % 4);
            self.schedulers[index].charge_flow(self.now, flow, frame_len, true);
            self.arbiter.charge_sender(index, request, frame_len);
            sent_bytes[flow.index()] += frame_len as u64;
            self.now += Duration::from_nanos(frame_len as u64);
        }
        let is_within_tolerance =
            |(&bytes, &rate): (&u64, &u64)| (bytes * 10).abs_diff(rate * MEGABYTE) <= rate * MEGABYTE / 50;
        assert!(
            sent_bytes.iter().zip(expected_rates).all(is_within_tolerance),
            "sent {sent_bytes:?} bytes in 100 ms, expected {expected_rates:?} MB/s"
        );
    }
}

#[test]
fn flows_get_same_shares_with_one_or_several_schedulers() {
    let flow = FlowParams::new;
    let capped_video = FlowParams::from_service(Service::from(Class::Video).capped(400 * MEGABYTE));
    for (flows, expected_rates) in [
        ([flow(1, 0, 0), flow(2, 0, 0), flow(4, 0, 0)], [143, 286, 571]),
        ([flow(0, 10, 0), flow(0, 20, 0), flow(0, 40, 0)], [143, 286, 571]),
        ([flow(0, 120, 0), flow(0, 240, 0), flow(0, 480, 0)], [143, 286, 571]),
        ([flow(0, 0, 10), flow(0, 20, 20), flow(9, 0, 40)], [10, 20, 40]),
        ([flow(1, 0, 0), flow(3, 0, 0), flow(0, 600, 0)], [100, 300, 600]),
        ([flow(1, 0, 0), flow(2, 0, 0), flow(4, 0, 100)], [300, 600, 100]),
        ([flow(1, 0, 800), flow(0, 0, 0), flow(0, 0, 0)], [333, 333, 333]),
        ([flow(1, 0, 0), flow(2, 0, 0), capped_video], [200, 400, 400]),
        ([flow(9, 0, 0), flow(0, 500, 0), FlowParams::from_service(Class::Audio)], [0, 0, 1000]),
    ] {
        for scheduler_count in 1..=3 {
            SharedLink::new(scheduler_count, &flows).assert_rates(&expected_rates);
        }
    }
}

#[test]
fn new_parameters_apply_immediately_regardless_of_past_surplus() {
    let mut link =
        SharedLink::new(1, &[FlowParams::new(0, 200, 0), FlowParams::from_service(Class::Background)]);
    link.assert_rates(&[1000, 0]);
    link.configure_flow(1, FlowParams::new(1, 0, 0));
    link.assert_rates(&[200, 800]);
    link.configure_flow(0, FlowParams::from_service(Service::default().capped(1)));
    link.configure_flow(0, FlowParams::new(3, 0, 0));
    link.assert_rates(&[750, 250]);
}

#[test]
fn class_change_applies_when_flow_is_active() {
    let mut link = SharedLink::new(1, &[Class::Video, Class::Background].map(FlowParams::from_service));
    link.assert_rates(&[1000, 0]);
    link.configure_flow(1, FlowParams::from_service(Class::Control));
    link.assert_rates(&[0, 1000]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 100,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn active_flow_is_served_exactly_once_under_random_calls(seed: u64) {
        const RATES: [u64; 4] = [0, 1, MEGABYTE, u64::MAX];
        let (mut rng, mut scheduler) = (fastrand::Rng::with_seed(seed), ProportionalScheduler::default());
        let (mut is_active, mut now) = ([false; 8], Time::ZERO);
        (0..8).for_each(|id| scheduler.configure_flow(SendFlowId(id), Endpoint::MANAGER, Service::default()));
        for step in 0..300 {
            let flow = SendFlowId(rng.u32(..8));
            // The first steps use only classes, so that they exercise the priority scheduler.
            let uses_rates = step >= 100;
            now += Duration::from_nanos(rng.u64(..10_000));
            match rng.u8(..3) {
                0 => {
                    let mut pick_rate = || if uses_rates { RATES[rng.usize(..4)] } else { 0 };
                    let (rate_limit, weight) = (pick_rate(), pick_rate() as u32);
                    let service = Service { rate_limit, weight, priority: rng.u32(..8) };
                    scheduler.configure_flow(flow, Endpoint::MANAGER, service);
                    if uses_rates {
                        scheduler.set_reservation(flow, RATES[rng.usize(..4)]);
                    }
                }
                1 if !std::mem::replace(&mut is_active[flow.index()], true) => scheduler.activate_flow(now, flow),
                _ => if let Some(flow) = scheduler.pop_flow(now) {
                    prop_assert!(std::mem::replace(&mut is_active[flow.index()], rng.bool()));
                    scheduler.charge_flow(now, flow, rng.usize(..70_000), is_active[flow.index()]);
                },
            }
        }
        while scheduler.next_transmit_time() != Time::NEVER {
            now = now.max(scheduler.next_transmit_time());
            let flow = scheduler.pop_flow(now).unwrap();
            prop_assert!(std::mem::take(&mut is_active[flow.index()]));
        }
        prop_assert_eq!(is_active, [false; 8]);
    }
}
