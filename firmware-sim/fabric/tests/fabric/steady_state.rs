//! The warm-up, the steady-state test and the confidence intervals.

use lanai_fabric::Network;
use lanai_fabric::traffic::{Pattern, RunLength, RunStats, Stream, TrafficError, Workload};
use lanai_protocol::Class;

use crate::{build_network, build_topology};

fn run_seeded(network: &Network, pattern: Pattern, load: f64, packet_count: u64, seed: u64) -> RunStats {
    let workload =
        Workload::symmetric(network.node_count(), pattern, load, 1024, RunLength::Packets(packet_count));
    Workload { seed, ..workload }.run(network, |_| {}).unwrap()
}

#[test]
fn load_just_above_capacity_is_saturated_at_every_run_length() {
    for packet_count in [100, 20_000, 100_000, 500_000] {
        let stats = run_seeded(&build_topology("crossbar:16"), Pattern::Uniform, 0.61, packet_count, 0);
        assert!(stats.is_saturated, "{packet_count} packets");
        assert_eq!(stats.latency_half_width(&stats.total()), None);
    }
}

#[test]
fn load_just_below_capacity_is_steady_at_every_run_length() {
    for packet_count in [100, 20_000, 100_000] {
        let stats = run_seeded(&build_topology("crossbar:16"), Pattern::Uniform, 0.58, packet_count, 0);
        assert_eq!((stats.is_saturated, stats.total().packet_count), (false, packet_count));
    }
}

#[test]
fn initial_transient_of_many_queues_is_not_saturation() {
    assert!(!run_seeded(&build_topology("crossbar:128"), Pattern::Permutation, 0.85, 10_000, 0).is_saturated);
}

#[test]
fn long_link_is_measured_after_it_has_filled() {
    let network = build_network(
        "topology = 'crossbar:2'\nrate = '100 Gb/s'\nwide-area = { clusters = 2, delay = '10 ms' }",
    );
    let stats = run_seeded(&network, Pattern::Uniform, 0.4, 100_000, 0);
    assert!(!stats.is_saturated && (stats.accepted_load() - 0.4).abs() < 0.01);
    // Half of the packets cross the link.
    assert!((stats.total().mean_latency_us() - 5000.0).abs() < 50.0, "{}", stats.total().mean_latency_us());
}

#[test]
fn overload_is_found_although_the_window_is_shorter_than_the_delay() {
    let network = build_network(
        "topology = 'crossbar:2'\nwide-area = { clusters = 2, delay = '10 ms', rate = '1 Gb/s' }",
    );
    assert_eq!(
        [0.4, 0.55].map(|load| run_seeded(&network, Pattern::Uniform, load, 5000, 0).is_saturated),
        [false, true]
    );
}

#[test]
fn full_load_is_saturated_by_framing_alone() {
    assert!((0..8).all(|seed| {
        run_seeded(&build_topology("crossbar:2"), Pattern::Shift(1), 1.0, 1000, seed).is_saturated
    }));
}

#[test]
fn control_class_stays_steady_when_framing_saturates_its_sender() {
    let network = build_network("topology = 'crossbar:2'\nchannels = 'per-class'");
    let mut workload = Workload::symmetric(2, Pattern::Shift(1), 0.8, 1024, RunLength::Packets(20_000));
    let to_control = |stream| Stream { class: Class::Control, load: 0.2, group: 1, ..stream };
    workload.streams.extend(workload.streams.clone().into_iter().map(to_control));
    for seed in 0..4 {
        let stats = Workload { seed, ..workload.clone() }.run(&network, |_| {}).unwrap();
        assert_eq!([0, 1].map(|group| stats.groups[group].is_saturated), [true, false], "seed {seed}");
    }
}

#[test]
fn run_fails_when_warm_up_exceeds_packet_limit() {
    let network = build_network("topology = 'crossbar:2'\nrate = '100 Gb/s'\ndelay = '60 s'");
    let result =
        Workload::symmetric(2, Pattern::Uniform, 0.5, 1024, RunLength::Packets(10)).run(&network, |_| {});
    assert!(matches!(result, Err(TrafficError::WarmUpTooLong { .. })));
}

#[test]
fn confidence_intervals_cover_the_m_d_1_values() {
    const RUN_COUNT: u64 = 60;
    let network = build_topology("crossbar:2");
    for load in [0.3, 0.8] {
        let (service_us, utilization) = (1027.0 * 0.004, load * 1027.0 / 1024.0);
        let expected_us = 0.5 + service_us + service_us * utilization / (2.0 * (1.0 - utilization));
        let mut scaled_errors = [Vec::new(), Vec::new()];
        for seed in 0..RUN_COUNT {
            let stats = run_seeded(&network, Pattern::Shift(1), load, 5000, seed);
            let total = stats.total();
            scaled_errors[0].push(
                (total.mean_latency_us() - expected_us).abs() / stats.latency_half_width(&total).unwrap(),
            );
            scaled_errors[1].push((stats.accepted_load() - load).abs() / stats.load_half_width(&total));
        }
        for errors in scaled_errors {
            let count_within = |limit| errors.iter().filter(|&&error| error <= limit).count();
            // A correct interval covers 57 of 60 runs, and one with a quarter of its width covers 24.
            assert!(count_within(1.0) >= 52 && count_within(0.25) <= 34, "load {load}: {errors:?}");
        }
    }
}
