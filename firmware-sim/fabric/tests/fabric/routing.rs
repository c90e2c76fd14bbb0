//! Computed routes reach their destinations, balance the load, and cannot deadlock.

use lanai_fabric::{Cable, CableEnd, LinkParams, Routes, Wiring};
use proptest::prelude::*;

use crate::build_topology;
use crate::properties::create_seeded_config;

/// Checks the routes of all pairs, and returns the number of routes on each used link between switches.
fn check_all_pairs(routes: &Routes) -> Vec<usize> {
    let wiring = routes.wiring();
    let mut route_counts = vec![0; wiring.links().len()];
    for from in 0..wiring.node_count() {
        for to in 0..wiring.node_count() {
            let links = routes.find_links(from, to).unwrap();
            assert_eq!(wiring.hop(links[links.len() - 1]).to, CableEnd::Node(to));
            links[1..links.len() - 1].iter().for_each(|link| route_counts[link.index()] += 1);
        }
    }
    assert_eq!(routes.find_dependency_cycle(), None);
    route_counts.into_iter().filter(|&count| count > 0).collect()
}

#[test]
fn regular_topologies_have_no_dependency_cycle() {
    let topologies = "crossbar:1 crossbar:128 chain:7 chain:3x5 mesh:5x3 mesh:2x3x2 torus:2x2 torus:6x5 torus:3x3x3 \
                  clos:5 clos:17 clos:130 clos:37/4";
    for topology in topologies.split_whitespace() {
        check_all_pairs(build_topology(topology).routes());
    }
}

#[test]
fn clos_routes_load_the_links_of_a_level_equally() {
    let mut route_counts = check_all_pairs(build_topology("clos:128/8").routes());
    assert_eq!(route_counts.len(), 4 * 128);
    route_counts.sort_unstable();
    route_counts.dedup();
    assert_eq!(route_counts, [128 - 16, 128 - 4]);
}

#[test]
fn largest_networks_have_expected_switch_and_hop_counts() {
    for (topology, switch_count, hop_count) in
        [("clos:1024", 320, 5), ("clos:8192", 3584, 7), ("torus:64x64", 4096, 3)]
    {
        let network = build_topology(topology);
        assert_eq!(network.wiring().switch_count(), switch_count);
        assert_eq!(network.routes().find_route(0, network.node_count() - 1).unwrap().len(), hop_count);
    }
}

#[test]
fn reversed_and_negated_route_leads_to_source() {
    let network = build_topology("clos:64/4");
    let reply: Vec<i8> = network.routes().find_route(3, 60).unwrap().iter().rev().map(|turn| -turn).collect();
    let last = network.wiring().trace_route(60, &reply).unwrap().pop().unwrap();
    assert_eq!(network.wiring().hop(last).to, CableEnd::Node(3));
}

proptest! {
    #![proptest_config(create_seeded_config(100))]

    #[test]
    fn connected_wiring_has_no_dependency_cycle(switch_count in 1..12_usize, extra_cable_count in 0..15, seed: u64) {
        let (mut rng, mut wiring) = (fastrand::Rng::with_seed(seed), Wiring::default());
        let mut used_port_counts = vec![0; switch_count];
        let mut allocate_port = |switch: usize| {
            used_port_counts[switch] += 1;
            CableEnd::SwitchPort(switch, used_port_counts[switch])
        };
        let mut ends = Vec::new();
        for switch in 1..switch_count {
            ends.push((allocate_port(switch), allocate_port(rng.usize(..switch))));
        }
        for _ in 0..extra_cable_count {
            ends.push((allocate_port(rng.usize(..switch_count)), allocate_port(rng.usize(..switch_count))));
        }
        ends.extend((0..10).map(|node| (CableEnd::Node(node), allocate_port(rng.usize(..switch_count)))));
        for (a, b) in ends {
            let new_cable = if rng.u8(..8) == 0 { Cable::between_gateways } else { Cable::new };
            wiring.connect(new_cable(a, b, LinkParams::default())).unwrap();
        }
        check_all_pairs(&Routes::new(wiring));
    }
}
