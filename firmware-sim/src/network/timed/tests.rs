use std::convert::Infallible;
use std::time::Duration;

use lanai_fabric::CableEnd;
use lanai_fabric::mapper::{Mapper, MapperPacket, MapperTransport};
use lanai_protocol::{Class, MacAddr, Time};

use super::in_flight::{Destination, InFlightFrame};
use super::model::{Event, TimingModel};
use crate::cluster::Cluster;
use crate::frame::{FrameCost, LocalDirection, Processing};
use crate::id::FunctionId;

/// Stage durations for a 1,000-byte frame: send 1,000 ns, each DMA 1,500 ns, receive 2,000 ns, host 300 ns.
const CLUSTER_WITH_ROUND_DURATIONS: &str = r#"
    [card]
    processor = "100 MHz"
    send-cycles = 100
    receive-cycles = 200
    control-cycles = 10
    bus = "1 GB/s"
    bus-latency = "500 ns"
    host-overhead = "300 ns"
    [network]
    rate = "1 GB/s"
    delay = "50 ns"
    switch-delay = "100 ns"
"#;

fn create_model(cluster_toml: &str) -> TimingModel {
    let cluster: Cluster = cluster_toml.parse().unwrap();
    TimingModel::new(&cluster, cluster.build_network().unwrap())
}

fn create_frame(nic: usize, destination: Destination, bytes: Vec<u8>) -> InFlightFrame {
    let cost = FrameCost::from_ethernet_frame(&bytes);
    InFlightFrame::new(FunctionId { nic, function: 0 }, destination, bytes, cost)
}

/// Runs `model` until it is idle, and returns the time and NIC of each arrival.
fn collect_arrivals(model: &mut TimingModel) -> Vec<(Time, usize)> {
    let mut arrivals = Vec::new();
    while let Some((time, event)) = model.poll(Time::NEVER) {
        if let Event::Arrived { nic, .. } = event {
            arrivals.push((time, nic));
        }
    }
    arrivals
}

#[test]
fn latency_is_sum_of_stages_that_sender_cost_selects() {
    let host_data = Processing::HostData { dma_bytes: 1000 };
    let fabric_nanos = 50 + 100 + 50 + 1000;
    for (processing, local_direction, expected_nanos) in [
        (host_data, None, 1000 + 1500 + fabric_nanos + 2000 + 1500 + 300),
        (Processing::Control, None, 100 + fabric_nanos + 100),
        (Processing::FirmwareData, None, 1000 + fabric_nanos + 2000),
        (host_data, Some(LocalDirection::ToFirmware), 1000 + 1500),
        (host_data, Some(LocalDirection::ToHost), 2000 + 1500 + 300),
    ] {
        let mut model = create_model(CLUSTER_WITH_ROUND_DURATIONS);
        let receiver_nic = usize::from(local_direction.is_none());
        let mut frame = create_frame(0, Destination::Node(receiver_nic), vec![0; 1000]);
        frame.cost = FrameCost { processing, local_direction, ..frame.cost };
        model.send(Time::ZERO, frame);
        let [(time, nic)] = collect_arrivals(&mut model)[..] else { panic!("expected exactly one arrival") };
        assert_eq!(nic, receiver_nic);
        // Framing adds a few bytes, each of which takes 1 ns.
        assert!((expected_nanos..expected_nanos + 5).contains(&time.as_nanos()), "{processing:?}: {time:?}");
    }
}

#[test]
fn broadcast_reaches_every_other_nic_once() {
    let mut model = create_model("network.topology = 'mesh:3x3'");
    model.send(Time::ZERO, create_frame(4, Destination::Broadcast, vec![0; 64]));
    let mut nics: Vec<usize> = collect_arrivals(&mut model).into_iter().map(|(_, nic)| nic).collect();
    nics.sort_unstable();
    assert_eq!(nics, [0, 1, 2, 3, 5, 6, 7, 8]);
}

#[test]
fn slow_receiver_applies_backpressure_without_loss() {
    let mut model = create_model("nodes = 3\ncard.receive-cycles = 13300");
    let (mut sent_count, mut arrived_count) = (0, 0);
    let mut next_event = Some((Time::ZERO, Event::Ready { nic: 0 }));
    while let Some((now, event)) = next_event {
        arrived_count += usize::from(matches!(event, Event::Arrived { nic: 2, .. }));
        for nic in [0, 1] {
            if sent_count < 200 && Class::ALL.iter().all(|&class| model.can_send(nic, class)) {
                model.send(now, create_frame(nic, Destination::Node(2), vec![0; 2000]));
                sent_count += 1;
            }
        }
        assert!(sent_count - arrived_count <= 10, "{sent_count} sent, {arrived_count} arrived");
        next_event = model.poll(Time::NEVER);
    }
    assert_eq!(arrived_count, 200);
}

#[test]
fn link_is_down_during_union_of_its_outages() {
    // The first two overlap. The next two are consecutive, but listed in reverse order.
    let mut model = create_model(
        "outage = [
            { cable = 'nic1', from = '1 s', until = '3 s' },
            { cable = 'switch0.1', from = '2 s', until = '4 s' },
            { cable = 'nic1', from = '6 s', until = '7 s' },
            { cable = 'nic1', from = '5 s', until = '6 s' },
            { cable = 'nic0', from = '8 s' },
        ]",
    );
    let is_delivered = |second: &u64| {
        let now = Time::ZERO + Duration::from_millis(1000 * second + 500);
        while model.poll(now).is_some() {}
        model.send(now, create_frame(0, Destination::Node(1), vec![0; 64]));
        let mut events = std::iter::from_fn(|| model.poll(now + Duration::from_millis(1)));
        events.any(|(_, event)| matches!(event, Event::Arrived { .. }))
    };
    assert_eq!(Vec::from_iter((0..9).filter(is_delivered)), [0, 4, 7]);
}

/// Runs a mapper on `nic`, directly on the timing model.
struct ModelTransport<'a> {
    model: &'a mut TimingModel,
    nic: usize,
    now: Time,
}

impl MapperTransport for ModelTransport<'_> {
    type Error = Infallible;

    fn send(&mut self, packet: &MapperPacket) -> Result<(), Infallible> {
        self.model.send(
            self.now,
            create_frame(self.nic, Destination::SourceRoute, packet.to_frame(MacAddr([2; 6]))),
        );
        Ok(())
    }

    fn receive(&mut self, timeout: Duration) -> Result<Option<MapperPacket>, Infallible> {
        let deadline = self.now + timeout;
        while let Some((time, event)) = self.model.poll(deadline) {
            if let Event::Arrived { bytes, .. } = event {
                self.now = time;
                return Ok(MapperPacket::from_frame(&bytes).map(|(_, packet)| packet));
            }
        }
        self.now = deadline;
        Ok(None)
    }
}

fn list_sorted_cables(wiring: &lanai_fabric::Wiring) -> Vec<[CableEnd; 2]> {
    let mut cables: Vec<_> = wiring.cables().iter().map(|cable| cable.ends).collect();
    cables.iter_mut().for_each(|ends| ends.sort_unstable());
    cables.sort_unstable();
    cables
}

#[test]
fn mapper_finds_every_cable() {
    for cluster_toml in [
        "nodes = 128",
        "network.topology = 'torus:4x3'",
        "network.topology = 'clos:40/4'",
        "network = { topology = 'chain:5x2', corruption = '1%' }",
        "network.cable = [{ ends = ['nic0', 'nic1'] }]",
        "nodes = 6\nnetwork.wide-area = { clusters = 3, delay = '5 ms', rate = '10 Mb/s' }",
        "network = { topology = 'crossbar:2', cable = [{ ends = ['switch0.4', 'switch0.9'] }] }",
    ] {
        let mut model = create_model(cluster_toml);
        let expected = list_sorted_cables(model.topology().wiring());
        let transport = ModelTransport { model: &mut model, nic: 1, now: Time::ZERO };
        let map = Mapper::new(transport).refresh().unwrap().unwrap();
        assert_eq!((map.origin, list_sorted_cables(&map.wiring)), (1, expected), "{cluster_toml}");
    }
}

#[test]
fn installed_routes_avoid_link_that_is_down() {
    let mut model = create_model("network.topology = 'mesh:3x3'\noutage = [{ cable = 'switch4.2' }]");
    let count_all_to_all_arrivals = |model: &mut TimingModel, now| {
        (0..9).for_each(|nic| model.send(now, create_frame(nic, Destination::Broadcast, vec![0; 3000])));
        collect_arrivals(model).len()
    };
    assert!(count_all_to_all_arrivals(&mut model, Time::ZERO) < 72);
    let now = Time::ZERO + Duration::from_secs(1);
    let mut mapper = Mapper::new(ModelTransport { model: &mut model, nic: 0, now });
    assert_eq!(mapper.refresh().unwrap().unwrap().wiring.cables().len(), 9 + 11);
    assert_eq!(mapper.refresh().unwrap(), None);
    assert_eq!(count_all_to_all_arrivals(&mut model, Time::ZERO + Duration::from_secs(9)), 72);
}
