//! Tests of the driver's `Nic` interface on every device model.

use std::collections::VecDeque;
use std::time::Duration;

use lanai_driver::{Config, Error, Filter, MacAddr, Nic};
use lanai_firmware::models::myri10g::counters;
use lanai_harness::{Backend, Counter, Model, Setup, Testbed};
use lanai_test_support::frames::{
    TIMEOUT, assert_frame_arrives, expect_frame, make_frame, with_and_without_extension,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::table::{Row, on_each_model};

on_each_model! {
    frames_of_every_length_arrive_intact,
    jumbo_frames_arrive_unless_receiver_mtu_is_smaller,
    every_frame_is_delivered_or_counted_when_receive_ring_is_empty,
    runt_frame_is_padded_with_zeros,
    received_packet_can_be_forwarded_by_same_or_different_nic,
    receive_filter_accepts_only_matching_destinations,
    function_cannot_receive_or_spoof_unicast_of_sibling,
    wait_ends_on_frame_or_at_deadline,
    interrupt_fd_becomes_readable_on_frame_and_on_firmware_exit,
    send_fails_after_firmware_exit,
    forwarder_with_minimum_buffers_keeps_receive_ring_filled,
    link_status_and_delivery_follow_set_link,
    drop_waits_for_pending_sends,
    faulty_link_counts_every_frame_and_is_deterministic_per_seed,
    blocking_echo_runs_on_threads_and_on_coroutines,
    rings_preserve_order_and_content_across_wraps,
}

fn frames_of_every_length_arrive_intact(row: Row) {
    row.on_each_backend(2, |testbed| {
        let (mut sender, mut receiver) = (testbed.nic(0), testbed.nic(1));
        let lengths: Vec<usize> = (60..=1518).collect();
        for burst in lengths.chunks(100) {
            let frames: Vec<_> =
                burst.iter().map(|&len| make_frame(receiver.mac(), sender.mac(), len, len as u64)).collect();
            frames.iter().for_each(|frame| sender.send_frame(frame).unwrap());
            frames.iter().for_each(|frame| assert_eq!(*expect_frame(&mut receiver), *frame));
        }
        let bytes = lengths.iter().sum::<usize>() as u64;
        assert_eq!(
            (sender.stats().unwrap().sent_bytes, receiver.stats().unwrap().received_bytes),
            (bytes, bytes)
        );
        testbed.expect_total(Counter::ReceivedBytes, bytes);
        sender.close().unwrap();
    });
}

fn jumbo_frames_arrive_unless_receiver_mtu_is_smaller(row: Row) {
    // Intel's NICs limit the length less precisely. A virtio-net device does not tell its driver why it dropped a frame.
    let oversize_len = if matches!(row.model, Model::Ixgbe | Model::Igb) { 3000 } else { 1519 };
    row.clone().configure(|config| config.mtu = 9000).on_each_backend(3, |testbed| {
        let (mut sender, mut receiver) = (testbed.nic(0), testbed.nic(1));
        let mut small_mtu_receiver = testbed.nic_with(2, &row.config);
        for len in [60, 128, 1534, 1535, 1536, 1537, 2048, 2049, 4095, 4096, 4097, 9018] {
            assert_frame_arrives(&mut sender, &mut receiver, len);
        }
        sender.send_frame(&make_frame(small_mtu_receiver.mac(), sender.mac(), oversize_len, 0)).unwrap();
        assert_frame_arrives(&mut sender, &mut small_mtu_receiver, 1518);
        let poll_drop_count =
            || Ok((small_mtu_receiver.stats()?.drops.get("too-long") == Some(&1)).then_some(()));
        testbed.runtime().poll_for("the too-long counter", TIMEOUT, poll_drop_count).unwrap();
    });
}

fn every_frame_is_delivered_or_counted_when_receive_ring_is_empty(row: Row) {
    let is_z8e = row.model == Model::Z8e;
    row.configure(|config| config.receive_buffers = 16).on_each_backend(2, |testbed| {
        let (mut sender, mut receiver) = (testbed.nic(0), testbed.nic(1));
        let frames: Vec<_> =
            (0..200).map(|seed| make_frame(receiver.mac(), sender.mac(), 1000, seed)).collect();
        frames.iter().for_each(|frame| sender.send_frame(frame).unwrap());
        sender.flush(TIMEOUT).unwrap();
        let mut packets = Vec::new();
        let poll_counts = || {
            receiver.receive(&mut packets, 200)?;
            // Only the driver sees the counters of firmware that the emulator executes.
            let drop_count =
                if is_z8e { receiver.stats()?.drops.values().sum() } else { testbed.count_drops() };
            Ok((packets.len() as u64 + drop_count == 200).then_some(()))
        };
        testbed.runtime().poll_for("every frame to be counted", TIMEOUT, poll_counts).unwrap();
        assert!((15..200).contains(&packets.len()), "{} frames arrived", packets.len());
        assert!(packets.drain(..).zip(&frames).take(15).all(|(packet, frame)| *packet == *frame));
        assert!(!receiver.wait(Duration::ZERO).unwrap());
        assert_frame_arrives(&mut sender, &mut receiver, 1000);
    });
}

fn runt_frame_is_padded_with_zeros(row: Row) {
    let testbed = row.start_in_process(2);
    let (mut sender, mut receiver) = (testbed.nic(0), testbed.nic(1));
    (0..100).for_each(|_| assert_frame_arrives(&mut sender, &mut receiver, 100));
    let runt = make_frame(receiver.mac(), sender.mac(), 20, 1);
    sender.send_frame(&runt).unwrap();
    assert_eq!(*expect_frame(&mut receiver), [runt, vec![0; 40]].concat());
}

#[test]
fn send_rejects_invalid_length_and_keeps_packet() {
    let testbed = Testbed::in_process(2);
    let mut nic = testbed.nic(0);
    for (len, cause) in
        [(13, "is 13; it must be from 14 to 1518"), (1519, "is 1519; it must be from 14 to 1518")]
    {
        let mut packets = vec![nic.alloc(64).unwrap(), nic.alloc(len).unwrap()];
        assert_eq!(nic.send(&mut packets).unwrap(), 1);
        assert!(nic.send(&mut packets).unwrap_err().to_string().contains(cause));
        assert_eq!(packets.len(), 1);
    }
    assert!(matches!(nic.alloc(2000), Err(Error::Invalid(_))));
    let error = Nic::open(testbed.device(1), &Config { mtu: 9001, ..Config::default() }).err().unwrap();
    assert_eq!(error.to_string(), "the MTU is 9001; it must be from 68 to 9000");
}

#[test]
fn myri10g_counts_drops_for_each_empty_receive_ring() {
    with_and_without_extension(2, Config { receive_buffers: 16, ..Config::default() }, |testbed, config| {
        let (mut sender, mut receiver) = (testbed.nic_with(0, config), testbed.nic_with(1, config));
        for len in [[64; 20], [1000; 20]].concat() {
            sender.send_frame(&make_frame(receiver.mac(), sender.mac(), len, 0)).unwrap();
        }
        sender.send_frame(&make_frame("02:00:00:00:00:01".parse().unwrap(), sender.mac(), 64, 0)).unwrap();
        sender.flush(TIMEOUT).unwrap();
        (0..32).for_each(|_| _ = expect_frame(&mut receiver));
        let counters =
            [Counter::SentFrames, counters::NO_SMALL_BUFFER, counters::NO_BIG_BUFFER, Counter::NoRoute];
        assert_eq!(counters.map(|counter| testbed.total(counter)), [41, 4, 4, 1]);
        let poll_drop_count = || Ok((receiver.stats()?.drops["no-big-buffer"] == 4).then_some(()));
        testbed.runtime().poll_for("the NIC's drop counters", TIMEOUT, poll_drop_count).unwrap();
        assert!(!receiver.wait(Duration::ZERO).unwrap());
        assert_frame_arrives(&mut sender, &mut receiver, 1000);
    });
}

#[test]
fn packets_return_to_pool_on_drop_and_may_outlive_nic() {
    let testbed = Testbed::in_process(2);
    let mut nic = testbed.nic_with(0, &Config { spare_buffers: 40, ..Config::default() });
    let mut packets = Vec::new();
    assert_eq!(nic.alloc_burst(&mut packets, 100, 1000).unwrap(), 40);
    assert!(matches!(nic.alloc(1000), Err(Error::NoBuffers)));
    let mut moved_packets = packets.split_off(30);
    std::thread::spawn(move || moved_packets.clear()).join().unwrap();
    assert_eq!(nic.alloc_burst(&mut packets, 100, 1000).unwrap(), 10);
    packets.iter_mut().zip(0..).for_each(|(packet, fill_byte)| packet.fill(fill_byte));
    drop(nic);
    let _reuses_freed_memory = testbed.nic(0);
    assert!(packets.iter().zip(0..).all(|(packet, fill_byte)| **packet == [fill_byte; 1000]));
}

fn received_packet_can_be_forwarded_by_same_or_different_nic(row: Row) {
    row.on_each_backend(3, |testbed| {
        let [mut first, mut second, mut third] = [0, 1, 2].map(|nic| testbed.nic(nic));
        let mut sent = make_frame(second.mac(), first.mac(), 700, 3);
        for uses_other_nic in [false, true] {
            sent[..6].copy_from_slice(&second.mac().0);
            first.send_frame(&sent).unwrap();
            let mut packet = expect_frame(&mut second);
            packet[..6].copy_from_slice(&first.mac().0);
            sent[..6].copy_from_slice(&first.mac().0);
            (if uses_other_nic { &mut third } else { &mut second }).send_all(&mut vec![packet]).unwrap();
            assert_eq!(*expect_frame(&mut first), sent);
        }
    });
}

fn receive_filter_accepts_only_matching_destinations(row: Row) {
    row.on_each_backend(2, |testbed| {
        let (mut sender, mut nic) = (testbed.nic(0), testbed.nic(1));
        let group = |last| MacAddr([0x01, 0, 0x5e, 0, 0, last]);
        let probes = [group(1), group(200), MacAddr([2, 0, 0, 0, 0, 9]), MacAddr::BROADCAST];
        let filters = [
            (Filter::default(), vec![3]),
            (Filter { groups: vec![group(1)], ..Filter::default() }, vec![0, 3]),
            (Filter { all_multicast: true, ..Filter::default() }, vec![0, 1, 3]),
            // No multicast group may be lost when the list exceeds the NIC's filter table.
            (Filter { groups: (1..=200).map(group).collect(), ..Filter::default() }, vec![0, 1, 3]),
            (Filter { promiscuous: true, ..Filter::default() }, vec![0, 1, 2, 3]),
            (Filter::default(), vec![3]),
        ];
        for (filter, accepted) in filters {
            nic.set_filter(&filter).unwrap();
            probes.iter().for_each(|to| sender.send_frame(&make_frame(*to, sender.mac(), 64, 0)).unwrap());
            accepted
                .iter()
                .for_each(|&probe| assert_eq!(expect_frame(&mut nic)[..6], probes[probe].0, "{filter:?}"));
        }
        if row.is_myri10g() {
            let drops = nic.stats().unwrap().drops;
            assert_eq!((drops["multicast-filtered"], drops["link-error"]), (5, 0));
        }
        if row.model != Model::Z8e {
            testbed.expect_total(Counter::MulticastFiltered, 5);
        }
    });
}

fn function_cannot_receive_or_spoof_unicast_of_sibling(row: Row) {
    row.on_each_backend(2, |testbed| {
        let (mut nic, mut sibling, mut peer) = (testbed.nic(0), testbed.nic(0), testbed.nic(1));
        sibling.set_filter(&Filter { promiscuous: true, ..Filter::default() }).unwrap();
        assert_frame_arrives(&mut peer, &mut nic, 100);
        sibling.send_frame(&make_frame(peer.mac(), nic.mac(), 200, 0)).unwrap();
        assert_frame_arrives(&mut sibling, &mut peer, 300);
        assert_frame_arrives(&mut nic, &mut sibling, 400);
        assert_eq!(testbed.count(0, 1, Counter::Forged), 1);
        let device = sibling.device().clone();
        drop(sibling);
        device.reset().unwrap();
        assert_frame_arrives(&mut peer, &mut nic, 500);
    });
}

#[test]
fn nic_has_16_functions_and_reopened_function_keeps_its_mac() {
    Setup::new(1).on_each_backend(|testbed| {
        let mut nics: Vec<Nic> = (0..16).map(|_| testbed.nic(0)).collect();
        assert!(testbed.try_device(0).is_err());
        let mac = nics.remove(5).mac();
        assert_eq!((testbed.nic(0).mac(), mac.to_string().as_str()), (mac, "00:60:dd:00:00:05"));
    });
}

fn wait_ends_on_frame_or_at_deadline(row: Row) {
    row.on_each_backend(2, |testbed| {
        let (mut sender, mut receiver) = (testbed.nic(0), testbed.nic(1));
        let (runtime, start) = (testbed.runtime().clone(), testbed.runtime().now());
        assert!(!receiver.wait(Duration::from_millis(5)).unwrap());
        assert!(runtime.now() - start >= Duration::from_millis(5));
        let sent = make_frame(receiver.mac(), sender.mac(), 64, 0);
        for _ in 0..5 {
            assert!(receiver.arm().unwrap());
            runtime.sleep(Duration::from_millis(2));
            sender.send_frame(&sent).unwrap();
            while receiver.arm().unwrap() {
                assert!(receiver.interrupt().wait(runtime.now() + TIMEOUT), "the frame raised no interrupt");
            }
            assert_eq!(*expect_frame(&mut receiver), sent);
        }
    });
}

fn interrupt_fd_becomes_readable_on_frame_and_on_firmware_exit(row: Row) {
    let mut testbed = row.start(Setup::new(2), Backend::Process);
    let (mut sender, mut receiver) = (testbed.nic(0), testbed.nic(1));
    let is_readable = |nic: &Nic| {
        let (fd, timeout) = (nic.descriptor().unwrap(), Timespec::try_from(TIMEOUT).unwrap());
        poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&timeout)).unwrap() == 1
    };
    // Consume the link-status interrupt first, so that only the frame can make the file descriptor readable.
    assert_frame_arrives(&mut sender, &mut receiver, 64);
    assert!(receiver.arm().unwrap());
    sender.send_frame(&make_frame(receiver.mac(), sender.mac(), 64, 0)).unwrap();
    assert!(is_readable(&receiver));
    expect_frame(&mut receiver);
    assert!(receiver.arm().unwrap());
    testbed.testbed.kill_firmware();
    assert!(is_readable(&receiver));
    assert!(matches!(receiver.wait(TIMEOUT), Err(Error::Gone { .. })));
}

fn send_fails_after_firmware_exit(row: Row) {
    let mut testbed = row.start(Setup::new(1), Backend::Process);
    let mut nic = testbed.nic(0);
    testbed.testbed.kill_firmware();
    // A request returns only after the client has detected the closed socket.
    assert!(nic.device().read_id().is_err());
    assert!(matches!(nic.send_frame(&[0xff; 64]), Err(Error::Gone { .. })));
}

fn forwarder_with_minimum_buffers_keeps_receive_ring_filled(row: Row) {
    let testbed = row.start_in_process(2);
    let config = Config { receive_buffers: 8, spare_buffers: 8, ..row.config.clone() };
    let (mut peer, mut forwarder) = (testbed.nic(0), testbed.nic_with(1, &config));
    for _ in 0..10 {
        let mut packets = Vec::new();
        for seed in 0..16 {
            assert!(!forwarder.wait(Duration::ZERO).unwrap());
            peer.send_frame(&make_frame(forwarder.mac(), peer.mac(), 64, seed)).unwrap();
            packets.push(expect_frame(&mut forwarder));
        }
        packets.iter_mut().for_each(|packet| packet[..12].rotate_left(6));
        forwarder.send_all(&mut packets).unwrap();
        (0..16).for_each(|_| _ = expect_frame(&mut peer));
        assert!(!forwarder.wait(Duration::from_millis(1)).unwrap());
    }
    assert_eq!(testbed.count_drops(), 0);
}

#[test]
fn dropped_uplink_frames_are_counted() {
    let testbed = Testbed::in_process(2);
    let (mut nic, uplink_mac) = (testbed.nic(0), MacAddr([2, 0, 0, 0, 0, 1]));
    let closed_mac = testbed.nic(1).mac();
    testbed.simulation().with_firmware(|firmware| {
        firmware.set_uplink(Box::new(|_| false));
        firmware.receive_from_uplink(
            testbed.runtime().now(),
            lanai_firmware::Frame::new(&mut make_frame(closed_mac, uplink_mac, 64, 0)[..]).unwrap(),
        );
    });
    nic.send_frame(&make_frame(uplink_mac, nic.mac(), 64, 0)).unwrap();
    nic.flush(TIMEOUT).unwrap();
    assert_eq!((testbed.total(Counter::NoRoute), testbed.total(Counter::LinkDown)), (1, 1));
}

fn link_status_and_delivery_follow_set_link(row: Row) {
    let testbed = row.start_in_process(2);
    let (mut sender, mut receiver) = (testbed.nic(0), testbed.nic(1));
    for is_up in [true, false, true] {
        testbed.simulation().with_firmware(|firmware| firmware.set_link(1, is_up)).unwrap();
        testbed
            .runtime()
            .poll_for("the link", TIMEOUT, || Ok((receiver.link_up()? == is_up).then_some(())))
            .unwrap();
        sender.send_frame(&make_frame(receiver.mac(), sender.mac(), 64, 0)).unwrap();
        assert_eq!(receiver.receive_frame(Duration::from_millis(1)).unwrap().is_some(), is_up);
    }
    assert_eq!(testbed.total(Counter::LinkDown), 1);
}

fn drop_waits_for_pending_sends(row: Row) {
    row.on_each_backend(2, |testbed| {
        let (mut sender, mut receiver) = (testbed.nic(0), testbed.nic(1));
        (0..300)
            .for_each(|seed| sender.send_frame(&make_frame(receiver.mac(), sender.mac(), 64, seed)).unwrap());
        drop(sender);
        testbed.expect_total(Counter::ReceivedFrames, 300);
        (0..300).for_each(|seed| {
            assert_eq!(
                expect_frame(&mut receiver)[14..],
                make_frame(receiver.mac(), receiver.mac(), 64, seed)[14..]
            )
        });
    });
}

fn faulty_link_counts_every_frame_and_is_deterministic_per_seed(row: Row) {
    let run = |backend, seed: u64| {
        let faults = "loss = 0.1\ncorruption = 0.1\nduplication = 0.1\nreordering = 0.1";
        let testbed = row.start(Setup::from_file(&format!("seed = {seed}\n[[link]]\n{faults}")), backend);
        let (mut sender, mut receiver) = (testbed.nic(0), testbed.nic(1));
        let frames: Vec<_> =
            (0..400).map(|seed| make_frame(receiver.mac(), sender.mac(), 64, seed)).collect();
        frames.iter().for_each(|frame| sender.send_frame(frame).unwrap());
        sender.flush(TIMEOUT).unwrap();
        let arrived = testbed.wait_for("every frame to be counted", |status| {
            let [lost, corrupted, arrived, duplicated] =
                [Counter::Lost, Counter::BadCrc, Counter::ReceivedFrames, Counter::Duplicated]
                    .map(|counter| status.total(counter));
            (lost + corrupted + arrived == 400 + duplicated).then(|| {
                assert!(
                    [lost, corrupted, duplicated].iter().all(|count| (15..70).contains(count)),
                    "{:?}",
                    status.totals
                );
                arrived
            })
        });
        let order = (0..arrived)
            .map(|_| expect_frame(&mut receiver))
            .map(|actual| frames.iter().position(|sent| *sent == *actual).unwrap());
        let order: Vec<_> = order.collect();
        (order, testbed.runtime().now())
    };
    let first = run(Backend::InProcess, 1);
    assert!(!first.0.is_sorted());
    assert_eq!(first, run(Backend::InProcess, 1));
    assert_ne!(first, run(Backend::InProcess, 2));
    assert_eq!(run(Backend::Process, 1).0.len(), first.0.len());
}

fn blocking_echo_runs_on_threads_and_on_coroutines(row: Row) {
    row.on_each_backend(2, |testbed| {
        let (mut client, mut server) = (testbed.nic(0), testbed.nic(1));
        let request = make_frame(server.mac(), client.mac(), 200, 7);
        let echo = move || {
            for _ in 0..50 {
                let mut packet = expect_frame(&mut server);
                packet[..12].rotate_left(6);
                server.send_all(&mut vec![packet]).unwrap();
            }
            server.stats().unwrap().sent_frames
        };
        let echo = testbed.runtime().spawn("echo", echo).unwrap();
        for _ in 0..50 {
            client.send_frame(&request).unwrap();
            assert_eq!(expect_frame(&mut client)[12..], request[12..]);
        }
        assert_eq!(echo.join(TIMEOUT).unwrap(), 50);
    });
}

/// Sends bursts of random lengths, so that the rings fill up and wrap many times.
fn rings_preserve_order_and_content_across_wraps(row: Row) {
    let testbed = row.configure(|config| config.mtu = 9000).start_in_process(2);
    let (mut sender, mut receiver) = (testbed.nic(0), testbed.nic(1));
    let (mut random, mut in_flight) = (fastrand::Rng::with_seed(testbed.seed()), VecDeque::new());
    for round in (0..80).rev() {
        let max_len = random.usize(60..=9018);
        // A jumbo frame can take five receive buffers.
        for _ in 0..random.usize(1..200).min(100 - in_flight.len()) {
            let len = random.usize(60..=max_len);
            in_flight.push_back(make_frame(receiver.mac(), sender.mac(), len, random.u64(..)));
            sender.send_frame(&in_flight[in_flight.len() - 1]).unwrap();
        }
        let receive_count = if round == 0 { usize::MAX } else { random.usize(1..150) };
        for sent in in_flight.drain(..receive_count.min(in_flight.len())) {
            assert!(*expect_frame(&mut receiver) == sent);
        }
        // An empty poll refills the receive ring.
        receiver.receive(&mut Vec::new(), 0).unwrap();
    }
    sender.flush(TIMEOUT).unwrap();
    assert_eq!(testbed.total(Counter::ReceivedFrames), sender.stats().unwrap().sent_frames);
}
