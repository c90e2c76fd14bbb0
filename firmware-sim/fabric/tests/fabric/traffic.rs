//! Synthetic traffic compared with queueing theory.

use lanai_fabric::traffic::{Arrivals, Pattern, RunLength, RunStats, TrafficError, Workload};

use crate::{build_topology, configure_deadlocking_ring};

fn run_traffic(topology: &str, pattern: &str, load: f64, arrivals: Arrivals) -> RunStats {
    let network = build_topology(topology);
    let mut workload = Workload::symmetric(
        network.node_count(),
        pattern.parse().unwrap(),
        load,
        1024,
        RunLength::Packets(30_000),
    );
    workload.streams.iter_mut().for_each(|stream| stream.arrivals = arrivals);
    workload.run(&network, |_| {}).unwrap()
}

#[test]
fn saturated_crossbar_throughput_matches_karol_hluchyj_morgan() {
    for (port_count, expected_load) in [(2, 0.75), (8, 0.618), (16, 0.602)] {
        let stats = run_traffic(&format!("crossbar:{port_count}"), "uniform", 1.0, Arrivals::Poisson);
        assert!(
            stats.is_saturated && (stats.accepted_load() - expected_load).abs() < 0.01,
            "{}",
            stats.accepted_load()
        );
    }
}

#[test]
fn uncontended_link_latency_matches_m_d_1_queue() {
    let stats = run_traffic("crossbar:4", "permutation", 0.5, Arrivals::Poisson);
    let (service_us, utilization) = (1027.0 * 0.004, 0.5 * 1027.0 / 1024.0);
    let expected_us = 0.5 + service_us + service_us * utilization / (2.0 * (1.0 - utilization));
    assert!(
        (stats.total().mean_latency_us() / expected_us - 1.0).abs() < 0.02,
        "{}",
        stats.total().mean_latency_us()
    );
}

#[test]
fn accepted_load_equals_offered_load_below_saturation() {
    for pattern in ["uniform", "permutation", "shift:5", "hot-spot:0.1", "zipf", "own-zipf:1.5"] {
        for arrivals in [Arrivals::Poisson, Arrivals::Periodic, Arrivals::Bursty(4.0)] {
            let stats = run_traffic("clos:16/8", pattern, 0.1, arrivals);
            assert!(
                !stats.is_saturated && (stats.accepted_load() - 0.1).abs() < 0.004,
                "{pattern} {arrivals:?}"
            );
            assert_eq!(stats.total().packet_count, 30_000);
        }
    }
}

#[test]
fn skewed_traffic_is_limited_by_most_popular_node() {
    let harmonic_number: f64 = (1..=16).map(|rank| 1.0 / f64::from(rank)).sum();
    for (pattern, top_node_fraction) in [("hot-spot:0.5", 0.5 + 0.5 / 16.0), ("zipf", 1.0 / harmonic_number)]
    {
        let accepted_load = run_traffic("crossbar:16", pattern, 1.0, Arrivals::Poisson).accepted_load();
        assert!((accepted_load * 16.0 * top_node_fraction - 1.0).abs() < 0.03, "{pattern}: {accepted_load}");
    }
}

#[test]
fn wan_link_saturation_is_detected_before_gateway_overflows() {
    let network =
        crate::build_network("topology = 'crossbar:4'\nwide-area = { clusters = 2, rate = '100 MB/s' }");
    let run_at_load = |load| {
        Workload::symmetric(8, Pattern::Uniform, load, 1024, RunLength::Packets(10_000)).run(&network, |_| {})
    };
    assert_eq!(
        [0.1, 0.3].map(|load| run_at_load(load).map(|stats| (stats.is_saturated, stats.lost_count))),
        [Ok((false, 0)), Ok((true, 0))]
    );
}

#[test]
fn deadlock_is_an_error_and_saturation_is_not() {
    let create_workload =
        |load| Workload::symmetric(4, Pattern::Shift(2), load, 256, RunLength::Packets(50_000));
    let ring = configure_deadlocking_ring("allow-deadlock = true").build(0).unwrap();
    let result = create_workload(0.2).run(&ring, |_| {});
    assert!(matches!(result, Err(TrafficError::Deadlock(deadlock)) if deadlock.cycle.len() == 4));
    assert!(create_workload(1.0).run(&build_topology("torus:4"), |_| {}).unwrap().is_saturated);
}

#[test]
fn pattern_parameter_keeps_minus_signs() {
    assert_eq!("Hot_Spot: 1e-1".parse(), Ok(Pattern::HotSpot(0.1)));
    assert_eq!("zipf:5e-1".parse(), Ok(Pattern::Zipf(0.5)));
    for text in ["shift:-1", "zipf:-1", "hot-spot:-0.5"] {
        assert!(text.parse::<Pattern>().is_err(), "{text}");
    }
}
