//! Tests of the complete engine.

mod fixture;

use std::time::Duration;

use lanai_protocol::{BusAddr, Time};
use zerocopy::{FromBytes, IntoBytes};

use self::fixture::{DATA_ADDRESS, DATA_LEN, DATA_OFFSET, FLOW, Fixture, Node, PORT, TAG, node_mac};
use crate::test_memory::{TestSlice, read_bytes};
use crate::*;

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
const REGION_KEY: MemoryKey = MemoryKey(7);

fn generate_bytes(rng: &mut fastrand::Rng, len: usize) -> Vec<u8> {
    std::iter::repeat_with(|| rng.u8(..)).take(len).collect()
}

/// Sends `count` datagrams of random lengths, checks that exactly those arrive, and returns their total length.
fn stream_datagrams(fixture: &mut Fixture, count: usize) -> usize {
    let mut expected = Vec::new();
    for _ in 0..count {
        let len =
            if fixture.rng.bool() { fixture.rng.usize(..100) } else { fixture.rng.usize(..=MAX_INLINE) };
        expected.push(generate_bytes(&mut fixture.rng, len));
        fixture.send(expected.last().unwrap());
    }
    assert!(fixture.run_until_sent(count), "{:?}", fixture.nodes[0].failure);
    // Delayed and duplicated frames arrive during this time.
    fixture.run_for(2 * SECOND);
    assert!(fixture.nodes[1].datagrams == expected);
    expected.iter().map(Vec::len).sum()
}

fn build_region(
    bus_address: BusAddr,
    base_address: u64,
    len: u64,
    access: AccessFlags,
) -> work::RegisterRegion {
    work::RegisterRegion {
        bus_address: Some(bus_address),
        base_address,
        len,
        key: REGION_KEY,
        tag: TAG,
        access,
    }
}

#[test]
fn datagrams_arrive_once_in_order_on_faulty_link_across_sequence_wrap() {
    const BYTES_BEFORE_WRAP: u64 = 100_000;
    for seed in 0..24 {
        let mut fixture = Fixture::new(seed, Time::from_nanos((1 << 32) - BYTES_BEFORE_WRAP));
        fixture.fault_probability = 0.1;
        assert!(stream_datagrams(&mut fixture, 100) as u64 > BYTES_BEFORE_WRAP, "seed {seed}");
        let [sender, receiver] = fixture.nodes.each_ref().map(|node| node.engine.counters());
        assert!(sender.retransmitted > 0 && receiver.corrupt > 0 && receiver.out_of_order > 0, "seed {seed}");
    }
}

#[test]
fn queued_batches_coalesce_only_with_equal_keys_and_within_length_limit() {
    let mut fixture = Fixture::new(1, Time::ZERO);
    let [untracked, tracked] =
        [false, true].map(|is_tracked| CoalesceKey::new(PORT, Opcode::Datagram, is_tracked));
    let exclusive = CoalesceKey::exclusive(Opcode::Datagram);
    let full_batch = [b'h'; max_batch_len(true)];
    for (key, bytes) in [
        (untracked, &b"a"[..]),
        (untracked, b"b"),
        (tracked, b"c"),
        (tracked, b"d"),
        (exclusive, b"e"),
        (exclusive, b"f"),
        (tracked, b"g"),
        (tracked, &full_batch),
    ] {
        fixture.send_with_key(key, bytes);
    }
    assert!(fixture.run_until_sent(8));
    assert_eq!(fixture.nodes[1].datagrams, [&b"ab"[..], b"cd", b"e", b"f", b"g", &full_batch]);
}

#[test]
fn batch_does_not_grow_while_awaiting_retransmission() {
    for seed in 0..24 {
        let (mut fixture, mut expected) =
            (Fixture::new(seed, Time::from_nanos((1 << 32) - 10_000)), Vec::new());
        fixture.fault_probability = 0.1;
        for _ in 0..500 {
            let len = fixture.rng.usize(..300);
            expected.push(generate_bytes(&mut fixture.rng, len));
            fixture.send_with_key(CoalesceKey::new(PORT, Opcode::Datagram, false), expected.last().unwrap());
            if fixture.rng.u8(..4) == 0 {
                fixture.step();
            }
        }
        assert!(fixture.run_until_sent(500), "seed {seed}");
        let actual = &fixture.nodes[1].datagrams;
        assert!(actual.len() < 400 && actual.concat() == expected.concat(), "seed {seed}");
    }
}

#[test]
fn datagrams_arrive_when_scheduler_is_replaced() {
    let mut fixture = Fixture::new(1, Time::ZERO);
    let config =
        EngineConfig { scheduler: Box::new(PriorityScheduler::default()), ..EngineConfig::default() };
    fixture.nodes[0].engine = Engine::new(node_mac(0), BusAddr(0), config);
    stream_datagrams(&mut fixture, 20);
}

#[test]
fn write_modifies_exactly_its_range_on_faulty_link() {
    const BASE_ADDRESS: u64 = 64;
    for seed in 0..8 {
        let mut fixture = Fixture::new(seed, Time::from_nanos((1 << 32) - 1000));
        fixture.fault_probability = 0.1;
        let (len, offset) = (fixture.rng.usize(100_000..300_000), fixture.rng.usize(..5000));
        let data = generate_bytes(&mut fixture.rng, len);
        fixture.nodes[0].memory[..].copy_in(DATA_OFFSET, &data);
        fixture.nodes[1].post(build_region(DATA_ADDRESS, BASE_ADDRESS, DATA_LEN as u64, AccessFlags::WRITE));
        let operation = OperationHeader::write(REGION_KEY, BASE_ADDRESS + offset as u64, len as u32, None);
        fixture.nodes[0].post(work::Transfer {
            source: Some(DATA_ADDRESS),
            flow: FLOW,
            len: len as u32,
            operation,
        });
        assert!(fixture.run_until_sent(1), "seed {seed}");
        let expected = [vec![0; offset], data, vec![0; DATA_LEN - offset - len]].concat();
        assert!(read_bytes(&fixture.nodes[1].memory[DATA_OFFSET..]) == expected, "seed {seed}");
    }
}

#[test]
fn lossless_link_with_long_delay_causes_no_retransmission() {
    let mut fixture = Fixture::new(1, Time::ZERO);
    fixture.link_delay = Duration::from_millis(300);
    stream_datagrams(&mut fixture, 400);
    let counters = fixture.nodes[0].engine.counters();
    assert_eq!(counters.retransmitted, 0);
    assert!(counters.probes < 10, "{counters:?}");
}

#[test]
fn unread_event_ring_pauses_sender_without_loss() {
    let mut fixture = Fixture::new(1, Time::ZERO);
    fixture.nodes[1].is_reading_events = false;
    let expected: Vec<_> = (0..400).map(|index| vec![index as u8; MAX_INLINE]).collect();
    expected.iter().for_each(|datagram| fixture.send(datagram));
    assert!(!fixture.run_until_sent(400));
    assert_eq!(fixture.nodes[0].failure, None);
    fixture.nodes[1].is_reading_events = true;
    assert!(fixture.run_until_sent(400));
    assert!(fixture.run_until(MINUTE, |fixture| fixture.nodes[1].datagrams.len() == 400));
    assert!(fixture.nodes[1].datagrams == expected);
}

#[test]
fn flow_fails_after_peer_timeout_when_peer_is_unresponsive() {
    let mut fixture = Fixture::new(1, Time::ZERO);
    stream_datagrams(&mut fixture, 1);
    fixture.fault_probability = 1.0;
    fixture.send(b"lost");
    assert_eq!(fixture.run_until_failure(9 * SECOND), None);
    assert_eq!(fixture.run_until_failure(3 * SECOND), Some(Cause::Unreachable));
}

#[test]
fn flow_fails_immediately_when_peer_has_restarted() {
    let mut fixture = Fixture::new(1, Time::ZERO);
    stream_datagrams(&mut fixture, 1);
    fixture.nodes[1] = Node::new(1);
    fixture.send(b"for the previous engine");
    assert_eq!(fixture.run_until_failure(Duration::from_millis(1)), Some(Cause::PeerGone));
    assert!(fixture.nodes[1].datagrams.is_empty());
}

#[test]
fn new_flow_fails_after_short_timeout_when_peer_has_exited() {
    let mut fixture = Fixture::new(1, Time::ZERO);
    stream_datagrams(&mut fixture, 1);
    fixture.shut_down_receiver();
    fixture.send(b"no receiver");
    assert_eq!(fixture.run_until_failure(Duration::from_millis(250)), Some(Cause::PeerGone));
}

#[test]
fn new_flow_reaches_restarted_peer_on_slow_or_faulty_link() {
    for (link_delay, fault_probability) in [(SECOND, 0.0), (Duration::from_micros(5), 0.3)] {
        for seed in 0..8 {
            let mut fixture = Fixture::new(seed, Time::ZERO);
            fixture.link_delay = link_delay;
            stream_datagrams(&mut fixture, 1);
            fixture.shut_down_receiver();
            (fixture.max_frame_len, fixture.fault_probability) = (usize::MAX, fault_probability);
            fixture.send(b"for the restarted peer");
            assert!(fixture.run_until_sent(2), "seed {seed}: {:?}", fixture.nodes[0].failure);
            assert_eq!(fixture.nodes[1].datagrams, [b"for the restarted peer"]);
        }
    }
}

#[test]
fn black_holed_flow_limits_retransmissions_and_fails_unless_path_recovers() {
    for path_recovers in [false, true] {
        let mut fixture = Fixture::new(1, Time::ZERO);
        fixture.max_frame_len = 200;
        fixture.send(&[1; 300]);
        fixture.send(b"short");
        assert!(
            !fixture.run_until(5 * SECOND, |fixture| fixture.nodes[0].engine.counters().retransmitted > 300)
        );
        if path_recovers {
            fixture.max_frame_len = usize::MAX;
        }
        assert!(fixture.run_until(7 * SECOND, |fixture| {
            fixture.nodes[0].sent_count == 2 || fixture.nodes[0].failure.is_some()
        }));
        assert_eq!(fixture.nodes[0].failure, (!path_recovers).then_some(Cause::Unreachable));
        assert_eq!(fixture.nodes[1].datagrams.len(), if path_recovers { 2 } else { 0 });
    }
}

#[test]
fn flow_fails_when_peer_acknowledges_unsent_data() {
    let mut fixture = Fixture::new(1, Time::ZERO);
    fixture.send(b"modified");
    let [sender, receiver] = &mut fixture.nodes;
    let frame = sender.transmit_frame(Time::ZERO, 1000).unwrap();
    let mut packet = Packet::parse(&frame).unwrap();
    packet.header.sequence_len = 1_000_000.into();
    receiver.engine.drain_work(Time::ZERO, &receiver.memory[..]);
    receiver.engine.handle_packet(Time::ZERO, &receiver.memory[..], &packet);
    assert_eq!(fixture.run_until_failure(MINUTE), Some(Cause::Unreachable));
}

#[test]
fn frame_is_counted_and_dropped_when_wire_version_differs() {
    const VERSION_OFFSET: usize = 14;
    let mut fixture = Fixture::new(1, Time::ZERO);
    fixture.send(b"versioned");
    let [sender, receiver] = &mut fixture.nodes;
    let frame = sender.transmit_frame(Time::ZERO, 1000).unwrap();
    for version in [WIRE_VERSION - 1, WIRE_VERSION + 1] {
        let mut contents = frame[..frame.len() - size_of::<u32>()].to_vec();
        contents[VERSION_OFFSET] = version << 4;
        receiver
            .receive_frame(Time::ZERO, &[&contents[..], &crc32fast::hash(&contents).to_le_bytes()].concat());
    }
    assert_eq!(receiver.transmit_frame(Time::ZERO, 1000), None);
    assert_eq!(receiver.engine.counters(), Counters { version_mismatches: 2, ..Counters::default() });
    receiver.receive_frame(Time::ZERO, &frame);
    receiver.read_events();
    assert_eq!(receiver.datagrams, [b"versioned"]);
}

#[test]
fn engine_reports_address_when_source_is_unmapped() {
    let (mut fixture, address) = (Fixture::new(1, Time::ZERO), BusAddr(1 << 40));
    let operation = OperationHeader::write(REGION_KEY, 0, 100, None);
    fixture.nodes[0].post(work::Transfer { source: Some(address), flow: FLOW, len: 100, operation });
    fixture.step();
    assert_eq!(fixture.nodes[0].engine.error(), Some(WorkQueueError::Unmapped { address, len: 100 }));
}

#[test]
fn engine_reports_field_values_when_work_request_is_invalid() {
    let close_flow = work::CloseFlow { flow: FlowId(9) }.encode();
    let operation = OperationHeader::send(8, None);
    let transfer = work::Transfer { source: None, flow: FLOW, len: 8, operation }.encode();
    let ack = work::SendInline { flow: FLOW, key: CoalesceKey::exclusive(Opcode::Ack) }.encode();
    for (kind, bytes, expected) in [
        (99, &[][..], DecodeError::UnknownKind { kind: 99 }.into()),
        (work::CloseFlow::KIND, &[0; 3], DecodeError::Truncated { kind: 3, len: 3, expected_len: 4 }.into()),
        (
            work::SendInline::KIND,
            ack.as_bytes(),
            DecodeError::InvalidField { kind: 4, field: "key", code: 11 }.into(),
        ),
        (work::CloseFlow::KIND, close_flow.as_bytes(), WorkQueueError::UnknownFlow(FlowId(9))),
        (work::Transfer::KIND, transfer.as_bytes(), WorkQueueError::TransferLength { len: 8, inline_len: 0 }),
    ] {
        let mut node = Node::new(0);
        node.work.push_bytes(&node.memory[..], kind, bytes, Payload::EMPTY);
        node.process_work(Time::ZERO);
        assert_eq!(node.engine.error(), Some(expected));
    }
}

#[test]
fn engine_dispatches_every_defined_work_request_kind() {
    // An empty entry is `Truncated` if its kind is defined, and otherwise `UnknownKind`.
    for kind in 0..=2 * work::ReserveRate::KIND {
        let mut node = Node::new(0);
        let expected = WorkRequest::decode(RawEntry { kind, bytes: &node.memory[..0] }).unwrap_err();
        node.work.push_bytes(&node.memory[..], kind, &[], Payload::EMPTY);
        node.process_work(Time::ZERO);
        assert_eq!(node.engine.error(), Some(expected.into()));
    }
}

#[test]
fn interrupt_fires_when_arm_request_is_behind_stalled_work() {
    let Fixture { nodes: [mut stalled, mut peer], .. } = Fixture::new(1, Time::ZERO);
    let datagram = work::SendInline { flow: FLOW, key: CoalesceKey::exclusive(Opcode::Datagram) };
    while stalled.try_post(datagram, &[0; MAX_INLINE]) {
        stalled.process_work(Time::ZERO);
    }
    stalled.post(work::ArmInterrupt { position: 0 });
    assert!(!stalled.process_work(Time::ZERO) && !stalled.engine.take_interrupt());

    peer.open_flow(0);
    assert!(peer.try_post(datagram, b"wake up"));
    stalled.receive_frame(Time::ZERO, &peer.transmit_frame(Time::ZERO, 1000).unwrap());
    assert!(stalled.engine.take_interrupt());
    stalled.read_events();
    assert_eq!(stalled.datagrams, [b"wake up"]);
    assert!(!stalled.process_work(Time::ZERO) && !stalled.engine.take_interrupt());
}

/// Returns bytes that are mostly zero or small, so that they often pass the validation of an entry or a header.
fn generate_sparse_bytes(rng: &mut fastrand::Rng, len: usize) -> Vec<u8> {
    let generate_byte = |offset: usize| match rng.u8(..16) {
        0 => rng.u8(..),
        1..8 if offset.is_multiple_of(4) => rng.u8(..12),
        _ => 0,
    };
    (0..len).map(generate_byte).collect()
}

#[test]
fn random_work_requests_cause_no_panic() {
    let mut fixture = Fixture::new(1, Time::ZERO);
    let mut error_count = 0;
    for _ in 0..20_000 {
        let (kind, len) = (fixture.rng.u8(..=work::ReserveRate::KIND), fixture.rng.usize(..80));
        let (bytes, node) = (generate_sparse_bytes(&mut fixture.rng, len), &mut fixture.nodes[0]);
        node.work.push_bytes(&node.memory[..], kind, &bytes, Payload::EMPTY);
        fixture.step();
        error_count += usize::from(fixture.nodes[0].engine.host.clear_error());
    }
    assert!((1000..19_000).contains(&error_count), "{error_count}");
}

#[test]
fn random_packets_cause_no_panic_or_write_outside_posted_buffers() {
    let (mut rng, mut node, peer) = (fastrand::Rng::with_seed(1), Node::new(1), node_mac(0));
    let (vi, access) = (Endpoint::vi(ViIndex(0), 1), AccessFlags::all());
    node.post(work::BindVi { vi, tag: TAG, peer, access, is_reliable: true });
    node.post(work::RegisterRegion { key: MemoryKey(0), ..build_region(DATA_ADDRESS + 100, 4, 100, access) });
    let segment = work::ReceiveSegment::new(Some(DATA_ADDRESS + 200), 50, 0);
    for session in 0..50_000u64 {
        assert!(node.try_post(work::PostReceives { vi }, segment.as_bytes()));
        let header = Header {
            opcode: rng.u8(..16),
            flags: rng.u8(..) | Flags::OPENING.bits(),
            flow: 0.into(),
            session: session.into(),
            sequence: (session as u32).into(),
            target: if rng.bool() { vi.0 } else { PORT.0 }.into(),
            ..Header::read_from_bytes(&generate_sparse_bytes(&mut rng, size_of::<Header>())).unwrap()
        };
        let bytes = vec![0xff; rng.usize(..120)];
        let payload = Payload::<TestSlice<'_>>::Bytes(&bytes);
        let packet = Packet { source_mac: peer, destination_mac: node_mac(1), header, payload };
        node.engine.drain_work(Time::ZERO, &node.memory[..]);
        node.engine.handle_packet(Time::ZERO, &node.memory[..], &packet);
        while node.engine.poll_transmit(Time::ZERO, &node.memory[..], |_| 1000).is_some() {}
        node.read_events();
    }
    assert_eq!(node.engine.error(), None);
    let data = read_bytes(&node.memory[DATA_OFFSET..]);
    assert!(data[100..200].contains(&0xff) && data[200..250].contains(&0xff));
    assert!(data[..100].iter().chain(&data[250..]).all(|byte| *byte == 0));
}

#[test]
fn peer_timeout_excludes_time_in_which_engine_was_suspended() {
    let mut fixture = Fixture::new(1, Time::ZERO);
    stream_datagrams(&mut fixture, 1);
    fixture.fault_probability = 1.0;
    fixture.send(b"delayed");
    fixture.run_for(SECOND);
    fixture.now += MINUTE;
    assert_eq!(fixture.run_until_failure(7 * SECOND), None);
    assert_eq!(fixture.run_until_failure(4 * SECOND), Some(Cause::Unreachable));
}

#[test]
fn closed_receive_flow_rejects_duplicates_and_is_freed_later() {
    let mut fixture = Fixture::new(1, Time::ZERO);
    fixture.send(b"once");
    let frame = fixture.nodes[0].transmit_frame(Time::ZERO, 1000).unwrap();
    fixture.nodes[1].receive_frame(fixture.now, &frame);
    assert!(fixture.run_until_sent(1));
    fixture.nodes[0].post(work::CloseFlow { flow: FLOW });
    fixture.run_for(MINUTE);
    fixture.nodes[1].receive_frame(fixture.now, &frame);
    assert!(fixture.run_until(3 * MINUTE, |fixture| fixture.nodes[1].engine.receive_flows.is_empty()));
    assert_eq!(fixture.nodes[1].datagrams, [b"once"]);
    assert!(fixture.nodes.iter().all(|node| node.engine.next_timeout() == Time::NEVER));
}

#[test]
fn send_queue_shrinks_after_burst() {
    let mut fixture = Fixture::new(1, Time::ZERO);
    stream_datagrams(&mut fixture, 100);
    assert_eq!(fixture.nodes[0].engine.send_flows.queue_capacity(SendFlowId(0)), 0);
}

#[test]
fn read_fails_when_path_drops_its_reply() {
    const SINK_KEY: MemoryKey = MemoryKey(5);
    let mut fixture = Fixture::new(1, Time::ZERO);
    fixture.max_frame_len = 200;
    let [requester, responder] = &mut fixture.nodes;
    requester.post(work::BindPort { port: Endpoint::MANAGER, tag: TAG, access: AccessFlags::empty() });
    requester.post(work::RegisterSink {
        bus_address: Some(DATA_ADDRESS),
        len: 1000,
        key: SINK_KEY,
        peer: node_mac(1),
    });
    let operation = OperationHeader::read(REGION_KEY, 0, 1000, SINK_KEY);
    requester.post(work::Transfer { source: None, flow: FLOW, len: 0, operation });
    responder.post(work::BindPort { port: PORT, tag: TAG, access: AccessFlags::READ });
    responder.post(build_region(DATA_ADDRESS, 0, 1000, AccessFlags::READ));
    assert!(fixture.run_until(MINUTE, |fixture| fixture.nodes[0].read_errors == [Some(Cause::Unreachable)]));
}
