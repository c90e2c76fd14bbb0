//! Traffic classes, weights, rate limits and bandwidth reservations, through the public API.

use std::time::Duration;

use lanai_harness::{Backend, Setup, Testbed};
use lanai_test_support::frames::{TIMEOUT, expect_frame, make_frame};
use lanai_userlib::{
    Adapter, Class, Descriptor, Envelope, Error, Filter, PortOptions, Priority, Queue, Service, Vi,
    ViAttributes,
};

const MEGABYTE: usize = 1_000_000;
const TWO_SWITCHES: &str = "[network]\ntopology = 'chain:2x2'";

fn start_in_process(file: &str) -> Testbed {
    Setup::from_file(file).start(Backend::InProcess)
}

fn open_adapter(testbed: &Testbed, nic: usize) -> Adapter {
    Adapter::new(testbed.device(nic)).unwrap()
}

/// Two connected VIs.
struct Connection {
    adapters: [Adapter; 2],
    sender: Vi,
    receiver: Vi,
}

impl Connection {
    fn new(from: &Adapter, to: &Adapter, service: impl Into<Service>) -> Connection {
        let attributes = ViAttributes { service: service.into(), ..ViAttributes::default() };
        let (sender, receiver) = (from.vi(attributes).unwrap(), to.vi(attributes).unwrap());
        sender.connect_local(&receiver, TIMEOUT).unwrap();
        Connection { adapters: [from.clone(), to.clone()], sender, receiver }
    }

    fn start_transfer(&self, bytes: usize) {
        let [from, to] = self.adapters.each_ref().map(|adapter| adapter.buffer(bytes).unwrap());
        self.receiver.post_receive(to, 0).unwrap();
        self.sender.post_send(Descriptor::send(from)).unwrap();
    }

    fn wait_for_transfer(&self) {
        self.receiver.wait(Queue::Receive, TIMEOUT).unwrap().result.unwrap();
    }
}

/// Returns the number of payload bytes that the function of `from` has sent in `class`.
fn query_sent_bytes(testbed: &Testbed, from: &Adapter, class: Class) -> usize {
    let status = testbed.status();
    let function = status.functions.iter().find(|function| function.mac == from.mac()).unwrap();
    let class_stats = function.classes.iter().find(|class_stats| class_stats.priority == class.priority());
    class_stats.map_or(0, |class_stats| class_stats.sent_bytes as usize)
}

/// Advances the firmware by a small amount. With the `fast` clock any sleep would complete all transfers, so this runs
/// a single firmware step instead.
fn step_firmware(testbed: &Testbed, clock: &str) {
    let now = testbed.runtime().now();
    match clock {
        "fast" => _ = testbed.simulation().with_firmware(|firmware| firmware.step(now)),
        _ => testbed.runtime().sleep(Duration::from_micros(10)),
    }
}

#[test]
fn high_priority_message_preempts_bulk_at_next_packet() {
    for (clock, packet_bytes) in [("fast", 65_536), ("virtual", 4096)] {
        for is_same_function in [true, false] {
            let testbed = start_in_process(&format!("clock = '{clock}'"));
            let (from, to) = (open_adapter(&testbed, 0), open_adapter(&testbed, 1));
            let bulk: Vec<Connection> =
                (0..16).map(|_| Connection::new(&from, &to, Class::BestEffort)).collect();
            let high_priority_adapter =
                if is_same_function { from.clone() } else { open_adapter(&testbed, 0) };
            let high_priority = Connection::new(&high_priority_adapter, &to, Class::Audio);
            bulk.iter().for_each(|connection| connection.start_transfer(MEGABYTE));
            (0..20).for_each(|_| step_firmware(&testbed, clock));
            let bulk_bytes_before = query_sent_bytes(&testbed, &from, Class::BestEffort);
            high_priority.start_transfer(64);
            assert!((0..1000).any(|_| {
                step_firmware(&testbed, clock);
                query_sent_bytes(&testbed, &high_priority_adapter, Class::Audio) > 0
            }));
            let bulk_bytes_during = query_sent_bytes(&testbed, &from, Class::BestEffort) - bulk_bytes_before;
            assert!((1..8 * MEGABYTE).contains(&bulk_bytes_before), "{clock}: {bulk_bytes_before}");
            assert!(bulk_bytes_during <= packet_bytes, "{clock}, {is_same_function}: {bulk_bytes_during}");
            bulk.iter().chain([&high_priority]).for_each(Connection::wait_for_transfer);
        }
    }
}

#[test]
fn high_priority_message_preempts_bulk_with_paced_clock() {
    // A packet takes 3 ms, so the bulk transfers last minutes and the counters resolve individual packets.
    let testbed = Setup::from_file("clock = 'paced'\n[network]\nrate = '10 Mb/s'").start(Backend::Process);
    let (from, to) = (open_adapter(&testbed, 0), open_adapter(&testbed, 1));
    let bulk: Vec<Connection> = (0..16).map(|_| Connection::new(&from, &to, Class::BestEffort)).collect();
    let high_priority = Connection::new(&from, &to, Class::Audio);
    bulk.iter().for_each(|connection| connection.start_transfer(4 * MEGABYTE));
    let deadline = testbed.runtime().now() + TIMEOUT;
    let wait_briefly = || {
        assert!(testbed.runtime().now() < deadline);
        testbed.runtime().sleep(Duration::from_micros(200));
    };
    while query_sent_bytes(&testbed, &from, Class::BestEffort) == 0 {
        wait_briefly();
    }
    high_priority.start_transfer(64);
    // The counter query returns after the NIC has consumed the send. The loop checks only bulk bytes that were read
    // before the message was seen to be sent.
    from.query_counters().unwrap();
    let bulk_bytes_before = query_sent_bytes(&testbed, &from, Class::BestEffort);
    while let (bulk, 0) = (
        query_sent_bytes(&testbed, &from, Class::BestEffort),
        query_sent_bytes(&testbed, &from, Class::Audio),
    ) {
        assert!(bulk - bulk_bytes_before <= 4096, "{}", bulk - bulk_bytes_before);
        wait_briefly();
    }
    high_priority.wait_for_transfer();
    assert!(query_sent_bytes(&testbed, &from, Class::BestEffort) < 32 * MEGABYTE);
}

#[test]
fn port_gets_reserved_rate_and_releases_it_on_drop() {
    let testbed = start_in_process(&format!("clock = 'virtual'\n{TWO_SWITCHES}"));
    let (from, to) = (open_adapter(&testbed, 0), open_adapter(&testbed, 2));
    let (port, peer) = (from.port(1).unwrap(), to.port(1).unwrap());
    let competitor = Connection::new(&open_adapter(&testbed, 0), &to, Class::BestEffort);
    port.reserve(peer.address(), Priority::Low, 20_000_000).unwrap();
    port.reserve_long(to.mac(), Priority::Low, 200_000_000).unwrap();
    assert!(matches!(
        port.reserve(peer.address(), Priority::High, 10_000_000),
        Err(Error::NotAdmitted(reason)) if reason.to_string().contains("nic0 -> switch0.0")
    ));

    // Without a reservation, the port would get half of the link, and the transfer would take 33 ms.
    competitor.start_transfer(8 * MEGABYTE);
    let start = testbed.runtime().now();
    peer.receive(Filter::ANY, to.buffer(4 * MEGABYTE).unwrap(), 0).unwrap();
    port.send(Envelope::new(peer.address(), 0), from.buffer(4 * MEGABYTE).unwrap(), 0).unwrap();
    while peer.poll().is_none() {
        port.poll();
        assert!(testbed.runtime().now() - start < Duration::from_millis(22));
    }
    competitor.wait_for_transfer();

    assert!(competitor.sender.reserve(10_000_000).is_err());
    drop(port);
    competitor.sender.reserve(225_000_000).unwrap();
}

#[test]
fn weights_divide_bandwidth_between_functions() {
    for clock in ["fast", "virtual"] {
        let testbed = start_in_process(&format!("clock = '{clock}'"));
        let (to, senders) = (open_adapter(&testbed, 1), [0; 2].map(|nic| open_adapter(&testbed, nic)));
        let connections = [(0, 1), (1, 3)].map(|(index, weight)| {
            Connection::new(&senders[index], &to, Service::default().weighted(weight))
        });
        connections.iter().for_each(|connection| connection.start_transfer(24 * MEGABYTE));
        assert!((0..100_000).any(|_| {
            step_firmware(&testbed, clock);
            query_sent_bytes(&testbed, &senders[1], Class::BestEffort) >= 24 * MEGABYTE
        }));
        let share = query_sent_bytes(&testbed, &senders[0], Class::BestEffort) as f64 / (8 * MEGABYTE) as f64;
        assert!((share - 1.0).abs() < 0.02, "{clock}: {share}");
        connections.iter().for_each(Connection::wait_for_transfer);
    }
}

#[test]
fn rate_limit_applies_on_idle_link_until_removed() {
    Setup::new(2).on_each_backend(|testbed| {
        let connection = Connection::new(
            &open_adapter(testbed, 0),
            &open_adapter(testbed, 1),
            Service::default().capped(20_000_000),
        );
        let start = testbed.runtime().now();
        connection.start_transfer(MEGABYTE);
        connection.wait_for_transfer();
        assert!(testbed.runtime().now() - start > Duration::from_millis(45));

        let set_service = |service| {
            connection
                .sender
                .set_attributes(ViAttributes { service, ..connection.sender.attributes() })
                .unwrap()
        };
        set_service(Service::default().capped(1));
        connection.start_transfer(MEGABYTE);
        testbed.runtime().sleep(Duration::from_millis(5));
        assert!(connection.receiver.poll(Queue::Receive).is_none());
        set_service(Service::default());
        connection.wait_for_transfer();
    });
}

#[test]
fn port_sends_in_configured_class() {
    let testbed = Testbed::in_process(2);
    let (from, to) = (open_adapter(&testbed, 0), open_adapter(&testbed, 1).port(1).unwrap());
    let port =
        from.open_port(None, PortOptions { low: Class::Video.into(), ..PortOptions::default() }).unwrap();
    port.inject(Envelope::new(to.address(), 0), &[7; 1000]).unwrap();
    to.receive_vec(Filter::ANY, TIMEOUT).unwrap();
    assert!(
        query_sent_bytes(&testbed, &from, Class::Video) >= 1000
            && query_sent_bytes(&testbed, &from, Class::BestEffort) == 0
    );
}

#[test]
fn priority_tagged_frames_preempt_untagged_frames_of_sibling() {
    for clock in ["fast", "virtual"] {
        let testbed = start_in_process(&format!("clock = '{clock}'"));
        let (mut untagged, mut tagged, mut receiver) = (testbed.nic(0), testbed.nic(0), testbed.nic(1));
        let mut voice = make_frame(receiver.mac(), tagged.mac(), 1000, 0);
        voice[12..18].copy_from_slice(&[0x81, 0x00, 6 << 5, 0, 0x88, 0xb6]);
        (0..200).for_each(|seed| {
            untagged.send_frame(&make_frame(receiver.mac(), untagged.mac(), 1000, seed)).unwrap()
        });
        (0..200).for_each(|_| tagged.send_frame(&voice).unwrap());
        let is_voice: Vec<bool> = (0..400).map(|_| *expect_frame(&mut receiver) == voice).collect();
        let first = is_voice.iter().position(|&is_voice_frame| is_voice_frame).unwrap();
        assert!(first < 100 && !is_voice[first..first + 200].contains(&false), "{clock}: {is_voice:?}");
    }
}

#[test]
fn admission_error_identifies_link_and_disconnect_releases_reservation() {
    Setup::from_file(&format!("clock = 'fast'\n{TWO_SWITCHES}")).on_each_backend(|testbed| {
        let [first, second] = [0, 1].map(|nic| {
            Connection::new(&open_adapter(testbed, nic), &open_adapter(testbed, nic + 2), Class::Video)
        });
        first.sender.reserve(150_000_000).unwrap();
        second.sender.reserve(75_000_000).unwrap();
        let error = second.sender.reserve(100_000_000).unwrap_err();
        assert!(
            matches!(&error, Error::NotAdmitted(reason) if reason.to_string().contains("switch0.3 -> switch1.2")),
            "{error}"
        );
        assert!(first.sender.reserve(150_000_001).is_err(), "the earlier reservation still holds");
        assert!(first.sender.reserve(u64::MAX).is_err());
        second.receiver.reserve(200_000_000).unwrap();

        first.sender.disconnect();
        assert!(matches!(first.sender.reserve(1), Err(Error::State(_))));
        second.sender.reserve(225_000_000).unwrap();
    });
}

#[test]
fn function_disconnect_releases_reservation() {
    let testbed = start_in_process(TWO_SWITCHES);
    let [exiting, remaining] = [0, 1].map(|nic| {
        Connection::new(&open_adapter(&testbed, nic), &open_adapter(&testbed, nic + 2), Class::Video)
    });
    exiting.sender.reserve(200_000_000).unwrap();
    assert!(remaining.sender.reserve(200_000_000).is_err());
    // The firmware detects a process exit only as a closed socket, which `disconnect` simulates.
    let function = testbed.status().functions[0].id;
    testbed.simulation().with_firmware(|firmware| firmware.disconnect(testbed.runtime().now(), function));
    remaining.sender.reserve(200_000_000).unwrap();
}

#[test]
fn software_transport_rejects_reservations() {
    let testbed = Testbed::in_process(2);
    let connection =
        Connection::new(&Adapter::on_host(testbed.nic(0)).unwrap(), &open_adapter(&testbed, 1), Class::Video);
    assert!(
        matches!(connection.sender.reserve(1000), Err(Error::NotAdmitted(reason)) if reason.to_string().contains("no admission control"))
    );
}
