//! Checksum offload, TCP segmentation offload and RSS, compared with packets built by the `etherparse` crate.

use std::time::Duration;

use etherparse::{IpHeaders, Ipv4Header, PacketBuilder, PacketBuilderStep, VlanId};
use lanai_driver::{Checksum, Error, Nic, RSS_KEY};
use lanai_harness::{Model, Testbed};
use lanai_test_support::frames::{TIMEOUT, expect_frame};

use crate::table::{Row, on_each_model};

on_each_model! {
    nic_inserts_and_verifies_checksums,
    segmentation_wraps_sequence_number_and_ip_id,
    offloaded_segments_equal_software_segmentation,
    multiqueue_rss_keeps_each_flow_on_one_queue_and_each_queue_sends,
}

#[derive(Clone, Copy, Debug, Default)]
struct Encapsulation {
    is_ipv6: bool,
    has_vlan: bool,
}

impl Encapsulation {
    fn build_ip_headers(self, from: &Nic, to: &Nic, id: u16) -> PacketBuilderStep<IpHeaders> {
        let ethernet = PacketBuilder::ethernet2(from.mac().0, to.mac().0);
        let v4 = Ipv4Header {
            identification: id,
            source: [10, 0, 0, 1],
            destination: [10, 0, 0, 2],
            ..Default::default()
        };
        let (v4, vlan) = (IpHeaders::Ipv4(v4, Default::default()), VlanId::try_new(7).unwrap());
        match (self.has_vlan, self.is_ipv6) {
            (false, false) => ethernet.ip(v4),
            (false, true) => ethernet.ipv6([1; 16], [2; 16], 9),
            (true, false) => ethernet.single_vlan(vlan).ip(v4),
            (true, true) => ethernet.single_vlan(vlan).ipv6([1; 16], [2; 16], 9),
        }
    }
}

fn make_udp_frame(ip: PacketBuilderStep<IpHeaders>, port: u16, payload: &[u8]) -> Vec<u8> {
    let mut frame = Vec::new();
    ip.udp(port, 53).write(&mut frame, payload).unwrap();
    frame
}

fn make_tcp_frame(
    ip: PacketBuilderStep<IpHeaders>,
    sequence: u32,
    has_cwr: bool,
    is_last: bool,
    payload: &[u8],
) -> Vec<u8> {
    let mut tcp = ip.tcp(4000, 80, sequence, 1000).ack(5);
    tcp = if has_cwr { tcp.cwr() } else { tcp };
    tcp = if is_last { tcp.psh().fin() } else { tcp };
    let mut frame = Vec::new();
    tcp.write(&mut frame, payload).unwrap();
    frame
}

fn pad_frame(mut frame: Vec<u8>) -> Vec<u8> {
    frame.resize(frame.len().max(60), 0);
    frame
}

fn make_payload(len: usize) -> Vec<u8> {
    lanai_test_support::random_bytes(len, len as u64)
}

fn nic_inserts_and_verifies_checksums(row: Row) {
    let is_virtio = matches!(row.model, Model::VirtioNet | Model::VirtioNetSplit);
    row.configure(|config| config.mtu = 9000).on_each_backend(2, |testbed| {
        let (mut sender, mut receiver) = (testbed.nic(0), testbed.nic(1));
        for (len, kind) in
            [1, 2, 17, 1401, 8000].into_iter().flat_map(|len| (0..8).map(move |kind| (len, kind)))
        {
            let ip = Encapsulation { is_ipv6: kind & 1 != 0, has_vlan: kind & 2 != 0 }
                .build_ip_headers(&sender, &receiver, 1);
            let (valid, checksum_distance) = match kind & 4 {
                0 => (make_udp_frame(ip, 9, &make_payload(len)), 2),
                _ => (make_tcp_frame(ip, 1, false, false, &make_payload(len)), 4),
            };
            let mut corrupted = valid.clone();
            corrupted[valid.len() - len - checksum_distance] ^= 0x10;
            sender.send_frame(&corrupted).unwrap();
            // A virtio-net device has no flag for a wrong checksum.
            let status = expect_frame(&mut receiver).checksum();
            assert!(status == Checksum::Bad || (is_virtio && status != Checksum::Good), "{status:?}");

            let mut packet = sender.alloc(corrupted.len()).unwrap();
            packet.copy_from_slice(&corrupted);
            packet.offload_checksum().unwrap();
            sender.send_all(&mut vec![packet]).unwrap();
            let arrived = expect_frame(&mut receiver);
            assert_eq!((&*arrived, arrived.checksum()), (&pad_frame(valid)[..], Checksum::Good));
        }
    });
}

#[test]
fn invalid_offload_request_is_rejected() {
    let testbed = Testbed::in_process(2);
    let (mut sender, receiver) = (testbed.nic(0), testbed.nic(1));
    let segment = make_tcp_frame(
        Encapsulation::default().build_ip_headers(&sender, &receiver, 0),
        0,
        false,
        false,
        &[0; 1000],
    );
    let mut packet = sender.alloc(segment.len()).unwrap();
    packet.fill(0);
    assert!(matches!(packet.offload_checksum(), Err(Error::Invalid(_))));
    packet.copy_from_slice(&segment);
    assert!(matches!(packet.offload_segmentation(0), Err(Error::Invalid(_))));
    assert_eq!(packet[..], segment[..], "a rejected request must not modify the packet");
    packet.offload_segmentation(100).unwrap();
    assert!(
        sender.send(&mut vec![packet]).unwrap_err().to_string().contains("Config::segmentation is false")
    );
}

fn check_segments(
    [sender, receiver]: &mut [Nic; 2],
    encapsulation: Encapsulation,
    len: usize,
    mss: usize,
    sequence: u32,
    id: u16,
) {
    let payload = make_payload(len);
    let repeats_cwr = sender.model().unwrap().starts_with("Myri-10G");
    let unsegmented =
        make_tcp_frame(encapsulation.build_ip_headers(sender, receiver, id), sequence, true, true, &payload);
    let mut packet = sender.alloc(unsegmented.len()).unwrap();
    packet.copy_from_slice(&unsegmented);
    packet.offload_segmentation(mss as u16).unwrap();
    sender.send_all(&mut vec![packet]).unwrap();
    for (index, chunk) in payload.chunks(mss).enumerate() {
        let (ip, position) =
            (encapsulation.build_ip_headers(sender, receiver, id.wrapping_add(index as u16)), index * mss);
        let expected = make_tcp_frame(
            ip,
            sequence.wrapping_add(position as u32),
            index == 0 || repeats_cwr,
            position + mss >= len,
            chunk,
        );
        assert_eq!(*expect_frame(receiver), pad_frame(expected), "segment {index} of {len} bytes, MSS {mss}");
    }
    // An empty poll refills the receive ring.
    receiver.receive(&mut Vec::new(), 0).unwrap();
}

fn enable_segmentation(row: Row) -> Row {
    row.configure(|config| (config.mtu, config.segmentation) = (9000, true))
}

fn segmentation_wraps_sequence_number_and_ip_id(row: Row) {
    enable_segmentation(row).on_each_backend(2, |testbed| {
        let nics = &mut [testbed.nic(0), testbed.nic(1)];
        check_segments(nics, Encapsulation::default(), 65_000, 1460, u32::MAX - 3000, u16::MAX - 1);
    });
}

fn offloaded_segments_equal_software_segmentation(row: Row) {
    let testbed = enable_segmentation(row).start_in_process(2);
    let (nics, mut random) =
        (&mut [testbed.nic(0), testbed.nic(1)], fastrand::Rng::with_seed(testbed.seed()));
    for case in 0..72 {
        let encapsulation = Encapsulation { is_ipv6: case & 1 != 0, has_vlan: case & 2 != 0 };
        let len = random.usize(1..if case & 4 == 0 { 3000 } else { 65_000 });
        let mss = [random.usize(130..8900), 1994, 2048][case % 3];
        check_segments(nics, encapsulation, len, mss, random.u32(..), random.u16(..));
    }
}

/// Computes the Toeplitz hash of `input` bit by bit, as its specification does.
fn compute_toeplitz(input: &[u8]) -> u32 {
    let read_bit = |bytes: &[u8], index: usize| u32::from(bytes[index / 8] >> (7 - index % 8) & 1);
    let read_key_word =
        |start: usize| (start..start + 32).fold(0, |word, index| word << 1 | read_bit(&RSS_KEY, index));
    (0..8 * input.len())
        .filter(|index| read_bit(input, *index) == 1)
        .fold(0, |hash, index| hash ^ read_key_word(index))
}

fn multiqueue_rss_keeps_each_flow_on_one_queue_and_each_queue_sends(row: Row) {
    row.on_each_backend(2, |testbed| {
        let (mut peer, mut queues) =
            (testbed.nic(0), Nic::open_queues(testbed.device(1), &testbed.config, 4).unwrap());
        let mut queue_indices = Vec::new();
        for port in (1000..1024).chain(1000..1024) {
            let request = make_udp_frame(
                Encapsulation::default().build_ip_headers(&peer, &queues[0], 0),
                port,
                &[1; 30],
            );
            peer.send_frame(&request).unwrap();
            let find_ready_queue =
                || Ok(queues.iter_mut().position(|queue| queue.wait(Duration::ZERO).unwrap()));
            let index = testbed.runtime().poll_for("the request", TIMEOUT, find_ready_queue).unwrap();
            let (queue, hash) = (&mut queues[index], compute_toeplitz(&request[26..38]));
            let packet = expect_frame(queue);
            assert_eq!(*packet, request);
            if row.is_myri10g() {
                assert_eq!(index, usize::from(port + 53) % 4);
            } else {
                assert_eq!(packet.rss_hash(), Some(hash));
            }
            let response =
                make_udp_frame(Encapsulation::default().build_ip_headers(queue, &peer, 0), port, &[2; 30]);
            queue.send_frame(&response).unwrap();
            assert_eq!(*expect_frame(&mut peer), response);
            queue_indices.push(index);
        }
        assert_eq!(queue_indices[..24], queue_indices[24..]);
        assert!((0..4).all(|index| queue_indices.contains(&index)), "{queue_indices:?}");
    });
}

#[test]
fn myri10g_rejects_queue_count_that_is_not_power_of_two() {
    let testbed = Testbed::in_process(1);
    assert!(matches!(
        Nic::open_queues(testbed.device(0), &Default::default(), 3),
        Err(Error::Unsupported(_))
    ));
}
