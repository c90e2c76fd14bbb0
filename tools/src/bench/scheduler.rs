//! `scheduler`: the time per packet of the transmit scheduler in isolation.

use std::time::Duration;

use lanai_protocol::Time;
use lanai_transport::{Endpoint, ProportionalScheduler, Scheduler, SendFlowId, Service};

use super::options::Options;
use crate::error::{CommandError, Result};
use crate::report::Row;

const FLOW_COUNTS: [u32; 2] = [10, 10_000];
const PACKETS_PER_ITERATION: u64 = 1024;

pub(crate) fn run(options: &Options) -> Result<Vec<Row>> {
    let options = Options { seconds: options.seconds / 6, ..options.clone() };
    let mut rows = Vec::new();
    for qos_mode in ["weights", "reservations", "none"] {
        for flow_count in FLOW_COUNTS {
            let nanos = 1e9 / measure_packet_rate(&options, qos_mode, flow_count)?;
            rows.push(Row::new("scheduler", nanos, "ns").with("terms", qos_mode).with("flows", flow_count));
        }
    }
    Ok(rows)
}

/// Returns the packets scheduled per second when all `flow_count` flows are backlogged with packets of random
/// length.
fn measure_packet_rate(options: &Options, qos_mode: &str, flow_count: u32) -> Result<f64> {
    let (mut scheduler, mut random, mut now) =
        (ProportionalScheduler::default(), fastrand::Rng::with_seed(0), Time::ZERO);
    for flow in (0..flow_count).map(SendFlowId) {
        let weight = if qos_mode == "weights" { random.u32(1..=16) } else { 0 };
        scheduler.configure_flow(flow, Endpoint::MANAGER, Service::default().weighted(weight));
        if qos_mode == "reservations" {
            scheduler.set_reservation(flow, random.u64(1000..100_000));
        }
        scheduler.activate_flow(now, flow);
    }
    options.measure_rate(|| {
        for _ in 0..PACKETS_PER_ITERATION {
            let flow = scheduler.pop_flow(now).ok_or_else(|| {
                CommandError::failed("the scheduler returned no flow although all flows are backlogged")
            })?;
            let bytes = random.usize(64..4096);
            scheduler.charge_flow(now, flow, bytes, true);
            now += Duration::from_nanos(bytes as u64);
        }
        Ok(PACKETS_PER_ITERATION)
    })
}
