//! The timing, ordering and loss of individual packets.

use std::time::Duration;

use lanai_fabric::{CableEnd, DropReason, Network, NetworkEvent, NetworkSimulator, Packet};
use lanai_protocol::{Class, Time};

use crate::{
    build_network, build_topology, collect_deliveries, configure_deadlocking_ring, drain_events, from_nanos,
};

fn send_packet<P: Clone>(
    simulator: &mut NetworkSimulator<P>,
    nanos: u64,
    (from, to): (usize, usize),
    packet: Packet<P>,
) {
    let route = simulator.network().routes().find_route(from, to).unwrap();
    simulator.send(from_nanos(nanos), from, &route, packet);
}

fn measure_idle_delay(network: &Network, ends: (usize, usize), bytes: u32) -> u64 {
    let mut simulator = NetworkSimulator::new(network.clone(), 0);
    send_packet(&mut simulator, 0, ends, Packet::new(bytes, ()));
    collect_deliveries(&mut simulator)[0].time.as_nanos()
}

fn collect_drop_reasons<P: Clone>(simulator: &mut NetworkSimulator<P>) -> Vec<DropReason> {
    let to_reason =
        |event| if let NetworkEvent::Dropped { reason, .. } = event { Some(reason) } else { None };
    drain_events(simulator).into_iter().filter_map(to_reason).collect()
}

#[test]
fn cut_through_delay_includes_serialization_once() {
    let chain = build_topology("chain:5");
    assert_eq!(measure_idle_delay(&chain, (0, 0), 0), 500 + 3 * 4);
    assert_eq!(measure_idle_delay(&chain, (0, 4), 1000), 5 * 370 + 6 * 65 + (1 + 5 + 1000 + 1) * 4);
}

#[test]
fn atm_delay_increases_in_whole_cells() {
    let atm = build_network("topology = 'crossbar:2'\nprofile = 'atm'");
    let measure_delay = |bytes| measure_idle_delay(&atm, (0, 1), bytes);
    assert_eq!(measure_delay(1), measure_delay(40));
    assert!((measure_delay(41) - measure_delay(40)).abs_diff(2726) <= 1);
}

#[test]
fn blocked_packet_occupies_upstream_links() {
    let mut simulator = NetworkSimulator::new(build_topology("chain:3x2"), 0);
    simulator.set_receiving(Time::ZERO, 4, false);
    send_packet(&mut simulator, 0, (0, 4), Packet::new(4096, "blocked"));
    send_packet(&mut simulator, 100, (1, 2), Packet::new(16, "behind"));
    send_packet(&mut simulator, 100, (2, 1), Packet::new(16, "opposite"));
    send_packet(&mut simulator, 100, (0, 1), Packet::new(16, "in the NIC"));
    let collect_payloads = |simulator: &mut NetworkSimulator<_>| {
        collect_deliveries(simulator).iter().map(|delivery| delivery.payload).collect::<Vec<_>>()
    };
    assert_eq!(collect_payloads(&mut simulator), ["opposite"]);
    assert!(simulator.waiting_packet_count(0, Class::BestEffort) > 0 && simulator.take_deadlock().is_none());
    simulator.set_receiving(from_nanos(10_000_000), 4, true);
    assert_eq!(collect_payloads(&mut simulator).len(), 3);
}

#[test]
fn higher_class_overtakes_in_nic_queue() {
    let mut simulator = NetworkSimulator::new(build_topology("crossbar:2"), 0);
    (0..3).for_each(|index| send_packet(&mut simulator, 0, (0, 1), Packet::new(4096, index)));
    send_packet(&mut simulator, 10, (0, 1), Packet::new(16, 9).with_class(Class::Control));
    assert_eq!(
        collect_deliveries(&mut simulator).iter().map(|delivery| delivery.payload).collect::<Vec<_>>(),
        [0, 9, 1, 2]
    );
}

#[test]
fn channel_policy_determines_service_order() {
    // While a large packet occupies the output, packets of three classes arrive at separate inputs.
    let get_service_order = |channels: &str| {
        let mut simulator = NetworkSimulator::new(
            build_network(&format!("topology = 'crossbar:5'\nchannels = '{channels}'")),
            0,
        );
        send_packet(&mut simulator, 0, (0, 4), Packet::new(4096, 0));
        for (node, class) in [(1, Class::BestEffort), (2, Class::Video), (3, Class::Control)] {
            send_packet(
                &mut simulator,
                100 * node as u64,
                (node, 4),
                Packet::new(64, node).with_class(class),
            );
        }
        let order: Vec<usize> =
            collect_deliveries(&mut simulator).iter().map(|delivery| delivery.payload).collect();
        (
            order,
            simulator
                .network()
                .wiring()
                .links()
                .map(|link| simulator.link_stats(link).order_error_count)
                .sum::<u64>(),
        )
    };
    assert_eq!(get_service_order("one"), (vec![0, 1, 2, 3], 2));
    assert_eq!(get_service_order("two-plain"), (vec![0, 2, 3, 1], 1));
    assert_eq!(get_service_order("two-ordered"), (vec![0, 3, 2, 1], 0));
    assert_eq!(get_service_order("per-class"), (vec![0, 3, 2, 1], 0));
}

#[test]
fn scout_is_reflected_and_invalid_routes_are_dropped() {
    let mut simulator = NetworkSimulator::new(build_topology("chain:2"), 0);
    simulator.send(Time::ZERO, 0, &[2, 0, -2], Packet::new(8, ()));
    let scout = collect_deliveries(&mut simulator).remove(0);
    assert_eq!((scout.destination, scout.reflected_at), (0, Some(CableEnd::SwitchPort(1, 1))));
    for route in [&[][..], &[2], &[1], &[-128], &[127], &[0, 0]] {
        simulator.send(Time::ZERO, 0, route, Packet::new(4096, ()));
        assert_eq!(collect_drop_reasons(&mut simulator), [DropReason::InvalidRoute], "{route:?}");
    }
}

#[test]
fn link_down_corrupts_current_packet_and_drops_later_ones() {
    let mut simulator = NetworkSimulator::new(build_topology("chain:2"), 0);
    (0..3).for_each(|_| send_packet(&mut simulator, 0, (0, 1), Packet::new(4096, ())));
    assert!(simulator.set_cable_up(from_nanos(20_000), CableEnd::SwitchPort(1, 1), false));
    let results = drain_events(&mut simulator).into_iter().filter_map(|event| match event {
        NetworkEvent::Delivered(delivery) => Some(Ok(delivery.is_intact)),
        NetworkEvent::Dropped { reason, .. } => Some(Err(reason)),
        NetworkEvent::Sent { .. } => None,
    });
    assert_eq!(results.collect::<Vec<_>>(), [Ok(true), Ok(false), Err(DropReason::LinkDown)]);
    simulator.set_cable_up(Time::ZERO, CableEnd::SwitchPort(0, 2), true);
    send_packet(&mut simulator, 0, (0, 1), Packet::new(64, ()));
    assert!(collect_deliveries(&mut simulator)[0].is_intact);
}

#[test]
fn deadlock_is_reported_and_flushed() {
    for keys in ["", "channels = 'one'\nbuffer = 4096"] {
        let mut simulator = NetworkSimulator::new(
            configure_deadlocking_ring(&format!("allow-deadlock = true\n{keys}")).build(0).unwrap(),
            0,
        );
        (0..16).for_each(|index| {
            send_packet(&mut simulator, 0, (index % 4, (index + 2) % 4), Packet::new(4096, ()))
        });
        assert!(collect_drop_reasons(&mut simulator).contains(&DropReason::Deadlock), "{keys}");
        let mut cycle: Vec<CableEnd> =
            simulator.take_deadlock().unwrap().cycle.iter().map(|hop| hop.from).collect();
        cycle.sort();
        assert_eq!(cycle, [0, 1, 2, 3].map(|switch| CableEnd::SwitchPort(switch, 2)));
        assert_eq!(simulator.in_flight_packet_count(), 0);
    }
}

#[test]
fn multicast_crosses_each_link_once_and_avoids_down_links() {
    let network = build_topology("clos:64");
    let mut simulator = NetworkSimulator::new(network.clone(), 0);
    let members: Vec<usize> = (1..64).collect();
    let channel = simulator.open_multicast(0, &members);
    let send_to_members = |simulator: &mut NetworkSimulator<()>| {
        simulator.send_multicast(Time::ZERO, channel, Packet::new(1024, ()));
        let copies = collect_deliveries(simulator);
        let mut nodes: Vec<usize> = copies.iter().map(|copy| copy.destination).collect();
        nodes.sort_unstable();
        (nodes, copies.last().map(|copy| copy.time.as_nanos()))
    };
    let (nodes, last_arrival_nanos) = send_to_members(&mut simulator);
    assert_eq!(nodes, members);
    assert!(last_arrival_nanos.unwrap() < measure_idle_delay(&network, (0, 63), 1024) + 50);
    assert!(network.wiring().links().all(|link| simulator.link_stats(link).packet_count <= 1));
    simulator.set_cable_up(Time::ZERO, CableEnd::SwitchPort(0, 8), false);
    assert_eq!(send_to_members(&mut simulator).0, members);
    simulator.close_multicast(channel);
    assert_eq!(send_to_members(&mut simulator).0, [0; 0]);
}

const FOUR_SITES: &str =
    "topology = 'crossbar:8'\n[wide-area]\nclusters = 4\nrate = '1 MB/s'\ndelay = '10 ms'";

#[test]
fn wan_link_is_crossed_once_and_does_not_block_local_traffic() {
    let network = build_network(FOUR_SITES);
    assert_eq!([0, 7, 8, 31].map(|node| network.site_of(node)), [0, 0, 1, 3]);
    let mut simulator = NetworkSimulator::new(network, 0);
    (0..10).for_each(|_| send_packet(&mut simulator, 0, (0, 31), Packet::new(996, ())));
    send_packet(&mut simulator, 0, (0, 1), Packet::new(64, ()));
    let delays: Vec<Duration> =
        collect_deliveries(&mut simulator).iter().map(|delivery| delivery.time - Time::ZERO).collect();
    assert!(delays[0] < Duration::from_micros(50));
    assert_eq!(
        delays[1..].iter().map(Duration::as_millis).collect::<Vec<_>>(),
        (11..=20).collect::<Vec<_>>()
    );
}

#[test]
fn gateway_drops_when_packet_memory_is_full() {
    let mut simulator = NetworkSimulator::new(build_network(&format!("store = 3000\n{FOUR_SITES}")), 0);
    (0..6).for_each(|_| send_packet(&mut simulator, 0, (0, 31), Packet::new(1000, ())));
    assert_eq!(collect_drop_reasons(&mut simulator), [DropReason::PacketMemoryFull; 2]);
}

#[test]
fn corruption_probability_applies_to_each_link() {
    let mut simulator = NetworkSimulator::new(build_network("topology = 'chain:3'\ncorruption = '10%'"), 7);
    (0..4000).for_each(|_| send_packet(&mut simulator, 0, (0, 2), Packet::new(16, ())));
    let intact_count =
        collect_deliveries(&mut simulator).iter().filter(|delivery| delivery.is_intact).count();
    assert!((intact_count as f64 / 4000.0 - 0.9_f64.powi(4)).abs() < 0.03, "{intact_count}");
}
