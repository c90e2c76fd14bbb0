//! Invariants for random traffic on random networks.

use std::collections::HashMap;

use lanai_fabric::{
    Cable, CableConfig, CableEnd, Network, NetworkConfig, NetworkEvent, NetworkSimulator, Packet,
};
use lanai_protocol::Class;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::{collect_deliveries, drain_events, from_nanos, parse_config};

pub(crate) fn create_seeded_config(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

fn arbitrary_network() -> impl Strategy<Value = Network> {
    let topologies = select(&["crossbar:6", "chain:3x2", "mesh:3x3", "torus:4x4", "clos:16/4"][..]);
    let channels = select(&["stop-go", "one", "per-class", "two-plain", "two-ordered"][..]);
    let wide_area = select(&["", "[wide-area]\nclusters = 3\nprofile = 'atm'\ndelay = '1 ms'"][..]);
    (topologies, channels, 100..5000, wide_area, any::<Option<u64>>()).prop_map(
        |(topology, channels, buffer, wide_area, rate_seed)| {
            let mut config = parse_config(&format!(
                "topology = '{topology}'\nchannels = '{channels}'\nbuffer = {buffer}\n{wide_area}"
            ));
            if let Some(seed) = rate_seed {
                vary_cable_rates(&mut config, seed);
            }
            config.build(0).unwrap()
        },
    )
}

/// Sets a lower or a higher rate on about a third of the cables.
fn vary_cable_rates(config: &mut NetworkConfig, seed: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    for &Cable { ends, .. } in config.build(0).unwrap().wiring().cables() {
        if let Some(rate) = ["300 Mb/s", "7 Gb/s"].get(rng.usize(..6)) {
            let rate = Some(rate.parse().unwrap());
            config.cables.push(CableConfig {
                ends,
                rate,
                profile: None,
                length: None,
                delay: None,
                flow_control: None,
            });
        }
    }
}

fn assert_idle<P: Clone>(simulator: &NetworkSimulator<P>) {
    assert_eq!(simulator.in_flight_packet_count(), 0);
    assert!(
        simulator
            .network()
            .wiring()
            .links()
            .all(|link| simulator.link_stats(link).outstanding_credit_bytes == 0)
    );
}

proptest! {
    #![proptest_config(create_seeded_config(150))]

    #[test]
    fn packets_arrive_in_order_and_all_credit_returns(network in arbitrary_network(), seed: u64) {
        let (mut rng, node_count) = (fastrand::Rng::with_seed(seed), network.node_count());
        let mut simulator = NetworkSimulator::new(network.clone(), seed);
        let members: Vec<usize> = (0..node_count).filter(|_| rng.bool()).chain([node_count - 1]).collect();
        let channels: Vec<_> = (0..node_count).map(|node| simulator.open_multicast(node, &members)).collect();
        let mut sent: HashMap<_, Vec<u64>> = HashMap::new();
        for index in 0..400 {
            let (from, to) = (rng.usize(..node_count), rng.usize(..node_count));
            let class = Class::ALL[rng.usize(..8)];
            let is_multicast = rng.u8(..10) == 0;
            let packet = Packet::new(rng.u32(..2000), (is_multicast, index)).with_class(class);
            let mut receivers = if is_multicast { members.clone() } else { vec![to] };
            if is_multicast {
                simulator.send_multicast(from_nanos(index * 100), channels[from], packet);
            } else {
                let route = network.routes().find_route(from, to).unwrap();
                simulator.send(from_nanos(index * 100), from, &route, packet);
            }
            receivers.dedup();
            for to in receivers {
                sent.entry((from, to, class, is_multicast)).or_default().push(index);
            }
            simulator.set_receiving(from_nanos(index * 100), to, rng.u8(..4) > 0);
        }
        (0..node_count).for_each(|node| simulator.set_receiving(from_nanos(3_000_000), node, true));
        let mut received: HashMap<_, Vec<u64>> = HashMap::new();
        for delivery in collect_deliveries(&mut simulator) {
            let (is_multicast, index) = delivery.payload;
            let key = (delivery.source, delivery.destination, delivery.class, is_multicast);
            received.entry(key).or_default().push(index);
        }
        prop_assert_eq!(received, sent);
        prop_assert_eq!(simulator.take_deadlock(), None);
        assert_idle(&simulator);
        let params = network.switch_params();
        for link in network.wiring().links() {
            // A cable of another rate has credit for its round trip and for two more packets.
            let is_store_and_forward = network.wiring().cable(link).is_store_and_forward;
            let vc_bytes = if is_store_and_forward {
                params.vc_buffer_bytes + 440 + 2 * 2020
            } else {
                params.vc_buffer_bytes.max(2020)
            };
            let peak_bytes = simulator.link_stats(link).peak_outstanding_credit_bytes;
            prop_assert!(peak_bytes <= vc_bytes * params.channel_policy.vc_count() as u64);
        }
    }

    #[test]
    fn each_packet_completes_once_with_random_routes_and_link_failures(network in arbitrary_network(), seed: u64) {
        let (mut rng, wiring) = (fastrand::Rng::with_seed(seed), network.wiring());
        let mut simulator = NetworkSimulator::new(network.clone(), seed);
        for index in 0..400 {
            let from = rng.usize(..network.node_count());
            let (mut location, mut ports) = (wiring.peer(CableEnd::Node(from)).unwrap(), Vec::new());
            while let CableEnd::SwitchPort(switch, _) = location && ports.len() < 12 {
                let port = rng.usize(..wiring.ports(switch).len());
                if let Some(next) = wiring.peer(CableEnd::SwitchPort(switch, port)) {
                    location = next;
                    ports.push(port);
                }
            }
            let route = wiring.route_from_ports(from, &ports).unwrap();
            simulator.send(from_nanos(index * 200), from, &route, Packet::new(rng.u32(..2000), index));
            let cable = wiring.cables()[rng.usize(..wiring.cables().len())];
            simulator.set_cable_up(from_nanos(index * 200), cable.ends[0], rng.u8(..10) > 0);
        }
        let mut completed: Vec<u64> = drain_events(&mut simulator).into_iter().filter_map(|event| match event {
            NetworkEvent::Delivered(delivery) => Some(delivery.payload),
            NetworkEvent::Dropped { payload, .. } => Some(payload),
            NetworkEvent::Sent { .. } => None,
        }).collect();
        completed.sort_unstable();
        prop_assert_eq!(completed, (0..400).collect::<Vec<_>>());
        assert_idle(&simulator);
    }
}
