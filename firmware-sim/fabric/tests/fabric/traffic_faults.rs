//! Link faults and outages under synthetic traffic.

use std::time::Duration;

use lanai_fabric::traffic::{Pattern, RunLength, RunStats, Workload};
use lanai_fabric::{LinkFaults, Outage};

use crate::build_topology;

const PACKET_COUNT: u64 = 20_000;

/// Runs uniform traffic on two switches of two nodes, with the faults in the given TOML tables.
fn run_with_faults(link_tables: &[&str], outage_tables: &[&str]) -> RunStats {
    let workload = Workload {
        link_faults: link_tables.iter().map(|table| toml::from_str::<LinkFaults>(table).unwrap()).collect(),
        outages: outage_tables.iter().map(|table| toml::from_str::<Outage>(table).unwrap()).collect(),
        ..Workload::symmetric(4, Pattern::Uniform, 0.2, 1024, RunLength::Packets(PACKET_COUNT))
    };
    workload.run(&build_topology("chain:2x2"), |_| {}).unwrap()
}

#[track_caller]
fn assert_fraction(count: u64, expected_fraction: f64) {
    let fraction = count as f64 / PACKET_COUNT as f64;
    assert!((fraction - expected_fraction).abs() < 0.015, "{fraction}, expected {expected_fraction}");
}

#[test]
fn loss_and_trunk_outage_drop_expected_fractions() {
    assert_fraction(run_with_faults(&["loss = '50%'"], &[]).lost_count, 0.5);
    assert_fraction(run_with_faults(&[], &["cable = 'switch0.3'"]).lost_count, 0.5);
    let both = run_with_faults(&["loss = '50%'"], &["cable = 'switch0.3'"]);
    assert_fraction(both.lost_count, 0.75);
    assert!(!both.is_saturated && (both.accepted_load() - 0.05).abs() < 0.003);
}

#[test]
fn rule_for_one_node_covers_packets_from_and_to_it() {
    assert_fraction(run_with_faults(&["node = 3\ncorruption = 1"], &[]).lost_count, 7.0 / 16.0);
}

#[test]
fn delay_and_reordering_add_latency_and_duplicates_add_no_load() {
    let baseline = run_with_faults(&[], &[]);
    let faulty = run_with_faults(&["delay = '1 ms'\nduplication = '10%'", "reordering = '20%'"], &[]);
    assert!(
        (faulty.total().mean_latency_us() - baseline.total().mean_latency_us() - (1000.0 + 0.2 * 25.0)).abs()
            < 0.3
    );
    assert_fraction(faulty.duplicate_count, 0.1);
    assert_eq!((faulty.lost_count, faulty.accepted_load()), (0, baseline.accepted_load()));
}

#[test]
fn outage_times_count_from_the_start_of_the_measurement() {
    for table in
        ["cable = 'switch0.3'\nuntil = '20 ms'", "cable = 'switch1.2'\nfrom = '1 ms'\nuntil = '21 ms'"]
    {
        let stats = run_with_faults(&[], &[table]);
        assert_fraction(stats.lost_count, 0.5 * Duration::from_millis(20).div_duration_f64(stats.duration));
    }
}
