//! Links whose rate differs from the network's, and rates whose byte time is not a whole number of picoseconds.

use lanai_fabric::traffic::{Pattern, RunLength, RunStats, TrafficError, Workload};
use lanai_fabric::{Network, NetworkSimulator, Packet};
use lanai_protocol::Time;

use crate::{build_network, collect_deliveries, configure_deadlocking_ring, from_nanos};

/// Builds two switches of four nodes at 100 Gb/s, and a trunk with `trunk_keys`.
fn build_trunk_network(channels: &str, trunk_keys: &str) -> Network {
    build_network(&format!(
        "topology = 'chain:2x4'\nrate = '100 Gb/s'\nstore = '256 KiB'\nchannels = '{channels}'\n\
         cable = [{{ ends = ['switch0.5', 'switch1.4'], {trunk_keys} }}]"
    ))
}

fn run_pattern(network: &Network, pattern: Pattern, load: f64, packet_bytes: u32) -> RunStats {
    Workload::symmetric(network.node_count(), pattern, load, packet_bytes, RunLength::Packets(10_000))
        .run(network, |_| {})
        .unwrap()
}

#[test]
fn hot_spot_behind_trunk_of_another_rate_loses_nothing() {
    for channels in ["stop-go", "one"] {
        for trunk_keys in ["rate = '400 Gb/s'", "rate = '25 Gb/s'"] {
            let stats =
                run_pattern(&build_trunk_network(channels, trunk_keys), Pattern::HotSpot(1.0), 0.3, 1024);
            assert_eq!((stats.lost_count, stats.is_saturated), (0, true), "{channels}, {trunk_keys}");
            assert!((stats.accepted_load() - 1.0 / 8.0).abs() < 0.002, "{}", stats.accepted_load());
        }
    }
}

#[test]
fn trunk_of_another_rate_runs_at_its_full_rate() {
    for (trunk_keys, packet_bytes, expected_load) in [
        ("rate = '400 Gb/s'", 1024, 1.0),
        ("rate = '400 Gb/s'", 65_536, 1.0),
        ("rate = '200 Gb/s', delay = '20 us'", 1024, 0.5),
        ("rate = '40 Gb/s'", 9000, 0.1),
    ] {
        let network = build_trunk_network("stop-go", trunk_keys);
        let accepted_load = run_pattern(&network, Pattern::Shift(4), 1.0, packet_bytes).accepted_load();
        assert!((accepted_load / expected_load - 1.0).abs() < 0.03, "{trunk_keys}: {accepted_load}");
    }
}

#[test]
fn trunk_without_flow_control_drops_when_packet_memory_is_full() {
    let network = build_trunk_network("stop-go", "rate = '25 Gb/s', flow-control = false");
    assert!(run_pattern(&network, Pattern::Shift(4), 0.3, 1024).lost_count > 5000);
}

#[test]
fn only_slower_trunk_separates_sites() {
    let get_site = |trunk_keys| build_trunk_network("stop-go", trunk_keys).site_of(7);
    assert_eq!(["rate = '400 Gb/s'", "rate = '25 Gb/s'"].map(get_site), [0, 1]);
}

#[test]
fn packet_is_fully_buffered_on_both_sides_of_a_rate_change() {
    let network = build_trunk_network("stop-go", "rate = '400 Gb/s'");
    let route = network.routes().find_route(0, 7).unwrap();
    let mut simulator = NetworkSimulator::new(network, 0);
    simulator.send(Time::ZERO, 0, &route, Packet::new(10_000, ()));
    assert_eq!(
        collect_deliveries(&mut simulator)[0].time,
        from_nanos(3 * 65 + 2 * 370 + 800 + 200 + 800 + 1)
    );
}

#[test]
fn deadlock_through_cable_of_another_rate_is_rejected_or_detected() {
    let cable =
        "buffer = 256\ncable = [{ ends = ['switch0.2', 'switch1.1'], rate = '4 Gb/s', flow-control = true }]";
    assert!(configure_deadlocking_ring(cable).build(0).unwrap_err().to_string().contains("can deadlock"));
    let network = configure_deadlocking_ring(&format!("allow-deadlock = true\n{cable}")).build(0).unwrap();
    let result = Workload::symmetric(4, Pattern::Shift(2), 0.45, 256, RunLength::Packets(50_000))
        .run(&network, |_| {});
    assert!(matches!(result, Err(TrafficError::Deadlock(deadlock)) if deadlock.cycle.len() == 4));
}

#[test]
fn cable_of_another_rate_has_no_flow_control_when_custom_routes_could_deadlock() {
    let build_ring = |keys| {
        configure_deadlocking_ring(&format!("cable = [{{ ends = ['switch0.2', 'switch1.1'], {keys} }}]"))
            .build(0)
    };
    let network = build_ring("rate = '1 Gb/s'").unwrap();
    assert_eq!(network.wiring().cables().iter().filter(|cable| !cable.has_flow_control).count(), 1);
    for keys in ["delay = '1 us'", "rate = '1 Gb/s', flow-control = true"] {
        assert!(build_ring(keys).unwrap_err().to_string().contains("deadlock"));
    }
}

#[test]
fn replaced_wide_area_link_has_flow_control_only_at_the_network_rate() {
    let is_lossless = |keys| {
        let network = build_network(&format!(
            "topology = 'crossbar:2'\nwide-area = {{ clusters = 2, rate = '1 MB/s', delay = '10 ms' }}\n\
             cable = [{{ ends = ['switch2.1', 'switch3.0'], {keys} }}]"
        ));
        network.wiring().cables().iter().all(|cable| cable.has_flow_control)
    };
    assert_eq!(["delay = '1 us'", "rate = '2 MB/s'"].map(is_lossless), [true, false]);
}

#[test]
fn load_is_relative_to_each_nodes_own_link() {
    let network = build_network("cable = [{ ends = ['nic0', 'nic1'], rate = '10 Gb/s' }]");
    let stats = run_pattern(&network, Pattern::Shift(1), 0.5, 1024);
    assert!(network.wiring().links().all(|link| (stats.link_utilization(link) - 0.5).abs() < 0.03));
    assert!((stats.accepted_load() - 0.5).abs() < 0.02);
}

#[test]
fn link_at_700_gbps_carries_exactly_its_rate() {
    let network = build_network("topology = 'crossbar:2'\nrate = '700 Gb/s'");
    let mut simulator = NetworkSimulator::new(network.clone(), 0);
    simulator.send(Time::ZERO, 0, &[1], Packet::new(7_000_000 - 3, ()));
    assert_eq!(collect_deliveries(&mut simulator)[0].time, from_nanos(500 + 80_000));
    for packet_bytes in [16, 64] {
        let accepted_load = run_pattern(&network, Pattern::Shift(1), 1.0, packet_bytes).accepted_load();
        let expected_load = f64::from(packet_bytes) / f64::from(packet_bytes + 3);
        assert!((accepted_load / expected_load - 1.0).abs() < 0.003, "{packet_bytes} B: {accepted_load}");
    }
}
