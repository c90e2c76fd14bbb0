//! VI sends, receives, RDMA and memory protection.

use lanai_userlib::vi::{Data, Kind, State};
use lanai_userlib::{
    Cause, Descriptor, Error, MemoryAttributes, Queue, Region, Reliability, RemoteAddr, ViAttributes,
};

use super::*;

fn read_region(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.size()];
    region.read(0, &mut bytes).unwrap();
    bytes
}

#[test]
fn messages_and_immediate_data_arrive_at_every_size_and_reliability_level() {
    run_on_each_transport_pair(|local, remote| {
        for reliability in [Reliability::Unreliable, Reliability::Delivery, Reliability::Reception] {
            let (sender, receiver) =
                connect_vis(&local, &remote, ViAttributes { reliability, ..ViAttributes::default() });
            for (len, is_mapped) in [0, 1, 512, 513, 1500, 65_537, 200_000]
                .into_iter()
                .flat_map(|len| [(len, true), (len, false)])
            {
                let bytes = random_bytes(len, 1);
                receiver.post_receive(make_buffer(&remote, is_mapped, &vec![0; len + 1]), 1).unwrap();
                sender
                    .post_send(
                        Descriptor::send(make_buffer(&local, is_mapped, &bytes))
                            .immediate(len as u32)
                            .context(2),
                    )
                    .unwrap();
                let (received, sent) = (
                    receiver.wait(Queue::Receive, TIMEOUT).unwrap(),
                    sender.wait(Queue::Send, TIMEOUT).unwrap(),
                );
                assert_eq!(
                    (received.context, received.kind, received.immediate),
                    (1, Kind::Receive, Some(len as u32))
                );
                assert_eq!(
                    (sent.context, sent.kind, sent.len, sent.result),
                    (2, Kind::Send, len as u32, Ok(()))
                );
                assert!(*received.into_buffer().unwrap() == bytes, "{len} bytes, {reliability:?}");
            }
        }
    });
}

#[test]
fn recycled_receives_match_later_messages_in_order_until_one_fails() {
    run_on_each_transport_pair(|local, remote| {
        let (sender, receiver) = connect_vis(&local, &remote, ViAttributes::default());
        (0..700).for_each(|_| receiver.post_receive(remote.buffer(600).unwrap(), 0).unwrap());
        let message = |number: u32| {
            (
                random_bytes(number as usize % 601, number.into()),
                Some(number).filter(|sequence| sequence % 3 == 0),
            )
        };
        let mut expected_number = 0;
        for round in 0..5 {
            for (bytes, immediate) in (round * 650..(round + 1) * 650).map(message) {
                sender.send_copy(&bytes, immediate, 0).unwrap();
                sender.wait(Queue::Send, TIMEOUT).unwrap().result.unwrap();
            }
            wait_until(&remote, || {
                let check_message = |bytes: &[u8], immediate| {
                    assert_eq!((bytes.to_vec(), immediate), message(expected_number));
                    expected_number += 1;
                };
                assert!(receiver.batch().recycle(300, check_message).unwrap() <= 300);
                expected_number == (round + 1) * 650
            });
        }
        [600, 601].into_iter().for_each(|len| sender.send_copy(&vec![0; len], None, 0).unwrap());
        wait_until(&remote, || receiver.state() != State::Connected);
        assert_eq!(receiver.batch().recycle(9, |_, _| ()).unwrap(), 1);
        assert!(matches!(
            receiver.batch().recycle(9, |_, _| ()),
            Err(Error::Fault(Fault { cause: Cause::Length, .. }))
        ));
        assert!((0..700).all(|_| receiver.wait(Queue::Receive, TIMEOUT).unwrap().result.is_err()));
    });
}

#[test]
fn every_inject_of_batch_is_validated() {
    run_offloaded(|local, remote| {
        let (vi, peer) =
            connect_vis(&local, &remote, ViAttributes { max_message_len: 100, ..ViAttributes::default() });
        (0..2).for_each(|_| peer.post_receive(remote.buffer(100).unwrap(), 0).unwrap());
        let region = remote.register(vec![0; 8], MemoryAttributes::SHARED).unwrap();
        let [first, second] = [(); 2].map(|()| Descriptor::read(local.buffer(8).unwrap(), region.remote()));
        let mut batch = vi.batch();
        batch.inject(&[0; 100], None).unwrap();
        assert!(matches!(batch.inject(&[0; 101], None), Err(Error::Invalid(_))));
        batch.post_send(first).unwrap();
        batch.inject(&[0], None).unwrap();
        batch.post_send(second.fenced()).unwrap();
        assert!(matches!(batch.inject(&[0], None), Err(Error::Full(_))));
    });
}

#[test]
fn segments_are_gathered_and_scattered_in_order() {
    run_on_each_transport_pair(|local, remote| {
        let (sender, receiver) = connect_vis(&local, &remote, ViAttributes::default());
        for (unit, is_mapped) in [(10, true), (10, false), (40_000, true), (40_000, false)] {
            let bytes = random_bytes(4 * unit, 1);
            let source =
                local.register(make_buffer(&local, is_mapped, &bytes), MemoryAttributes::default()).unwrap();
            let attributes = MemoryAttributes { base: 0x7000, ..MemoryAttributes::default() };
            let target =
                remote.register(make_buffer(&remote, is_mapped, &vec![0; 5 * unit]), attributes).unwrap();
            receiver
                .post_receive(
                    [4 * unit..5 * unit, 0..0, 0..3 * unit].map(|range| target.segment(range)).to_vec(),
                    0,
                )
                .unwrap();
            sender
                .post_send(Descriptor::send(
                    [2 * unit..4 * unit, 0..unit].map(|range| source.segment(range)).to_vec(),
                ))
                .unwrap();
            assert_eq!(receiver.wait(Queue::Receive, TIMEOUT).unwrap().len as usize, 3 * unit);
            sender.wait(Queue::Send, TIMEOUT).unwrap().result.unwrap();
            let expected =
                [&bytes[3 * unit..], &bytes[..unit], &vec![0; 2 * unit], &bytes[2 * unit..3 * unit]].concat();
            assert!(read_region(&target) == expected);
        }
    });
}

#[test]
fn rdma_accesses_stack_memory_without_calls_at_target() {
    run_on_each_transport_pair(|local, remote| {
        let (sender, _receiver) = connect_vis(
            &local,
            &remote,
            ViAttributes { reliability: Reliability::Reception, ..ViAttributes::default() },
        );
        let mut stack = [9; 3000];
        remote
            .with_region(&mut stack, MemoryAttributes::SHARED, |region| {
                sender
                    .post_send(Descriptor::write(
                        make_buffer(&local, false, &[1; 2000]),
                        region.remote().offset(500),
                    ))
                    .unwrap();
                sender
                    .post_send(Descriptor::read(local.buffer(3).unwrap(), region.remote().offset(499)))
                    .unwrap();
                assert_eq!(
                    sender
                        .wait(Queue::Send, TIMEOUT)
                        .map(|completion| (completion.kind, completion.result))
                        .unwrap(),
                    (Kind::Write, Ok(()))
                );
                assert_eq!(*sender.wait(Queue::Send, TIMEOUT).unwrap().into_buffer().unwrap(), [9, 1, 1]);
            })
            .unwrap();
        assert!(stack[..] == [&[9; 500][..], &[1; 2000], &[9; 500]].concat());
    });
}

#[test]
fn rdma_write_consumes_receive_only_with_immediate_data() {
    run_on_each_transport_pair(|local, remote| {
        let (sender, receiver) = connect_vis(&local, &remote, ViAttributes::default());
        let region = remote.register(vec![0; 100_001], MemoryAttributes::SHARED).unwrap();
        receiver.post_receive(Data::None, 0).unwrap();
        sender.post_send(Descriptor::write(make_buffer(&local, true, &[1]), region.remote())).unwrap();
        sender
            .post_send(
                Descriptor::write(make_buffer(&local, true, &[2; 100_000]), region.remote().offset(1))
                    .immediate(42),
            )
            .unwrap();
        let completion = receiver.wait(Queue::Receive, TIMEOUT).unwrap();
        assert_eq!(
            (completion.kind, completion.immediate, completion.len),
            (Kind::RemoteWrite, Some(42), 100_000)
        );
        assert!(read_region(&region) == [vec![1], vec![2; 100_000]].concat());
    });
}

#[test]
fn fenced_write_waits_for_preceding_read() {
    run_on_each_transport_pair(|local, remote| {
        const LEN: usize = 2 << 20;
        let (sender, _receiver) = connect_vis(&local, &remote, ViAttributes::default());
        let region = remote.register(vec![1; LEN], MemoryAttributes::SHARED).unwrap();
        sender.post_send(Descriptor::read(local.buffer(LEN).unwrap(), region.remote())).unwrap();
        sender
            .post_send(
                Descriptor::write(make_buffer(&local, true, &[2]), region.remote().offset(LEN - 1)).fenced(),
            )
            .unwrap();
        assert!(*sender.wait(Queue::Send, TIMEOUT).unwrap().into_buffer().unwrap() == vec![1; LEN]);
        sender.wait(Queue::Send, TIMEOUT).unwrap().result.unwrap();
        assert_eq!(read_region(&region)[LEN - 1], 2);
    });
}

#[test]
fn rdma_protection_error_breaks_connection_and_leaves_memory_unchanged() {
    run_on_each_transport_pair(|local, remote| {
        const LEN: usize = 100_000;
        let shared_attributes = MemoryAttributes { base: 4096, ..MemoryAttributes::SHARED };
        let region = |attributes| remote.register(make_buffer(&remote, true, &[7; LEN]), attributes).unwrap();
        let stale = region(shared_attributes).remote();
        let regions = [
            shared_attributes,
            MemoryAttributes { tag: remote.allocate_protection_tag(), ..shared_attributes },
            MemoryAttributes::default(),
        ]
        .map(region);
        let [valid, other_tag, private] = regions.each_ref().map(Region::remote);
        let (below_base, wrapping) =
            (RemoteAddr { address: 4095, ..valid }, RemoteAddr { address: u64::MAX - 5, ..valid });
        let invalid_cases = [stale, other_tag, private, valid.offset(1), below_base, wrapping]
            .map(|remote_address| (remote_address, true));
        for (remote_address, is_rdma_enabled) in invalid_cases.into_iter().chain([(valid, false)]) {
            for access in [Descriptor::write, Descriptor::read] {
                let attributes = ViAttributes {
                    rdma_read: is_rdma_enabled,
                    rdma_write: is_rdma_enabled,
                    ..ViAttributes::default()
                };
                let (sender, receiver) = connect_vis(&local, &remote, attributes);
                sender.post_send(access(make_buffer(&local, true, &[1; LEN]), remote_address)).unwrap();
                sender.send_copy(b"next", None, 0).unwrap();
                let [first, second] = [(); 2].map(|()| sender.wait(Queue::Send, TIMEOUT).unwrap());
                assert_eq!(
                    (first.result, first.is_flushed, second.is_flushed),
                    (fault_from(&remote, Cause::RemoteProtection), false, true)
                );
                assert!(*first.data.into_buffer().unwrap() == [1; LEN]);
                wait_until(&remote, || {
                    receiver.state() == State::Error(fault_from(&local, Cause::RemoteProtection).unwrap_err())
                });
            }
        }
        assert!(regions.iter().all(|region| read_region(region) == [7; LEN]));
    });
}

#[test]
fn invalid_local_segment_fails_descriptor_in_posting_order() {
    run_offloaded(|local, remote| {
        let region = |tag| {
            local.register(vec![0; 1000], MemoryAttributes { tag, ..MemoryAttributes::default() }).unwrap()
        };
        let (valid, other_tag) = (region(Default::default()), region(local.allocate_protection_tag()));
        let stale = region(Default::default()).segment(0..10);
        for segment in [stale, other_tag.segment(0..10), valid.segment(995..1001)] {
            let (sender, receiver) = connect_vis(&local, &remote, ViAttributes::default());
            receiver.post_receive(remote.buffer(1000).unwrap(), 0).unwrap();
            for segment in [valid.segment(0..1000), segment, valid.segment(0..1)] {
                sender.post_send(Descriptor::send(segment)).unwrap();
            }
            let results = [(); 3].map(|()| {
                sender
                    .wait(Queue::Send, TIMEOUT)
                    .map(|completion| (completion.result, completion.is_flushed))
                    .unwrap()
            });
            assert_eq!(
                results,
                [
                    (Ok(()), false),
                    (fault_from(&remote, Cause::Protection), false),
                    (fault_from(&remote, Cause::Protection), true)
                ]
            );

            let (receiver, sender) = connect_vis(&local, &remote, ViAttributes::default());
            receiver.post_receive(segment, 0).unwrap();
            sender.send_copy(&[1; 5], None, 0).unwrap();
            assert_eq!(
                receiver.wait(Queue::Receive, TIMEOUT).unwrap().result,
                fault_from(&remote, Cause::Protection)
            );
        }
        assert!(read_region(&valid) == [0; 1000] && read_region(&other_tag) == [0; 1000]);
    });
}

#[test]
fn deregistering_posted_memory_breaks_connection() {
    run_on_each_transport_pair(|local, remote| {
        let (sender, receiver) = connect_vis(&local, &remote, ViAttributes::default());
        let region = remote.register(remote.buffer(1000).unwrap(), MemoryAttributes::default()).unwrap();
        receiver.post_receive(region.segment(0..1000), 0).unwrap();
        let memory = region.deregister();
        sender.send_copy(&[1; 1000], None, 0).unwrap();
        assert!(sender.wait(Queue::Send, TIMEOUT).unwrap().result.is_err());
        assert_eq!(
            receiver.wait(Queue::Receive, TIMEOUT).unwrap().result,
            fault_from(&local, Cause::Protection)
        );
        assert!(*memory == [0; 1000]);
    });
}

#[test]
fn reliable_connection_breaks_at_message_with_missing_or_short_receive() {
    run_on_each_transport_pair(|local, remote| {
        for (len, has_short_receive) in [(8, false), (8, true), (100_000, false), (100_000, true)] {
            let (sender, receiver) = connect_vis(&local, &remote, ViAttributes::default());
            receiver.post_receive(remote.buffer(len).unwrap(), 0).unwrap();
            if has_short_receive {
                receiver.post_receive(remote.buffer(len - 1).unwrap(), 0).unwrap();
            }
            let mut batch = sender.batch();
            (0..3).for_each(|_| batch.send_copy(&vec![1; len], None, 0).unwrap());
            drop(batch);
            let failed =
                fault_from(&remote, if has_short_receive { Cause::RemoteLength } else { Cause::NoReceive });
            let results = [(); 3].map(|()| {
                sender
                    .wait(Queue::Send, TIMEOUT)
                    .map(|completion| (completion.result, completion.is_flushed))
                    .unwrap()
            });
            assert_eq!(results, [(Ok(()), false), (failed, false), (failed, true)]);
            receiver.wait(Queue::Receive, TIMEOUT).unwrap().result.unwrap();
            let cause = remote.wait_broken_connection(TIMEOUT).unwrap().1.cause;
            assert_eq!(cause, if has_short_receive { Cause::Length } else { Cause::NoReceive });
            if has_short_receive {
                let completion = receiver.wait(Queue::Receive, TIMEOUT).unwrap();
                assert!(
                    completion.result == fault_from(&local, Cause::Length)
                        && completion.data.into_buffer().unwrap().iter().all(|byte| *byte == 0)
                );
            }
        }
    });
}

#[test]
fn coalesced_sends_complete_individually_when_receives_are_exhausted() {
    run_offloaded(|local, remote| {
        // 3,000 messages exceed a flow's send window.
        for receive_count in [5, 3000] {
            let (sender, receiver) =
                connect_vis(&local, &remote, ViAttributes { depth: 4000, ..ViAttributes::default() });
            (0..receive_count).for_each(|_| receiver.post_receive(remote.buffer(8).unwrap(), 0).unwrap());
            let packets_before = local.query_counters().unwrap().sent;
            (0..receive_count + 4)
                .for_each(|sequence: u64| sender.send_copy(&sequence.to_ne_bytes(), None, sequence).unwrap());
            for number in 0..receive_count + 4 {
                let completion = sender.wait(Queue::Send, TIMEOUT).unwrap();
                assert_eq!((completion.context, completion.result.is_ok()), (number, number < receive_count));
            }
            for number in 0..receive_count {
                let message = receiver.wait(Queue::Receive, TIMEOUT).unwrap().into_buffer().unwrap();
                assert_eq!(*message, number.to_ne_bytes());
            }
            assert!(local.query_counters().unwrap().sent - packets_before < 5 + receive_count / 50);
        }
    });
}

#[test]
fn unreliable_connection_drops_message_without_receive_and_stays_connected() {
    run_offloaded(|local, remote| {
        let (sender, receiver) = connect_vis(
            &local,
            &remote,
            ViAttributes { reliability: Reliability::Unreliable, ..ViAttributes::default() },
        );
        sender.send_copy(b"dropped", None, 0).unwrap();
        sender.post_send(Descriptor::read(Data::None, RemoteAddr::from_bytes([0; 12]))).unwrap();
        assert_eq!(
            [(); 2].map(|()| sender.wait(Queue::Send, TIMEOUT).unwrap().result),
            [Ok(()), fault_from(&remote, Cause::Format)]
        );
        wait_until(&remote, || remote.query_counters().unwrap().refused == 1);
        receiver.post_receive(remote.buffer(8).unwrap(), 0).unwrap();
        sender.send_copy(b"kept", None, 0).unwrap();
        assert_eq!(&*receiver.wait(Queue::Receive, TIMEOUT).unwrap().into_buffer().unwrap(), b"kept");
    });
}

#[test]
fn queue_depth_and_message_size_limits_are_enforced() {
    run_offloaded(|local, remote| {
        let (sender, _receiver) = connect_vis(
            &local,
            &remote,
            ViAttributes { depth: 1, max_message_len: 10, ..ViAttributes::default() },
        );
        sender.post_receive(Data::None, 0).unwrap();
        assert!(matches!(sender.post_receive(Data::None, 0).unwrap_err().error, Error::Full(_)));
        sender.send_copy(&[0; 11], None, 0).unwrap();
        assert_eq!(sender.wait(Queue::Send, TIMEOUT).unwrap().result, fault_from(&remote, Cause::Length));
        assert!(
            local.vi(ViAttributes { max_message_len: (1 << 30) + 1, ..ViAttributes::default() }).is_err()
        );
    });
}

#[test]
fn injected_messages_keep_order_and_generate_no_completion() {
    run_on_each_transport_pair(|local, remote| {
        let (sender, receiver) = connect_vis(&local, &remote, ViAttributes::default());
        (0..4).for_each(|_| receiver.post_receive(remote.buffer(8).unwrap(), 0).unwrap());
        let mut batch = sender.batch();
        batch.inject(&[0], None).and(batch.send_copy(&[1], None, 1)).and(batch.inject(&[2], None)).unwrap();
        assert!(matches!(batch.inject(&[0; 513], None), Err(Error::Invalid(_))));
        drop(batch);
        sender.flush(TIMEOUT).unwrap();
        assert_eq!(
            [(); 3].map(|()| receiver.wait(Queue::Receive, TIMEOUT).unwrap().into_buffer().unwrap()[0]),
            [0, 1, 2]
        );
        assert_eq!(
            [(); 2].map(|()| sender.poll(Queue::Send).map(|completion| completion.context)),
            [Some(1), None]
        );

        // The injected message consumes the last receive, so the following send has none.
        let mut batch = sender.batch();
        batch.inject(&[3], None).and(batch.send_copy(&[4], None, 2)).unwrap();
        drop(batch);
        assert_eq!(sender.wait(Queue::Send, TIMEOUT).unwrap().result, fault_from(&remote, Cause::NoReceive));
        assert!(matches!(sender.inject(&[5], None), Err(Error::Fault(_))) && sender.flush(TIMEOUT).is_err());
    });
}

#[test]
fn vi_drop_delivers_pending_sends() {
    run_on_each_transport_pair(|local, remote| {
        let (sender, receiver) = connect_vis(&local, &remote, ViAttributes::default());
        receiver.post_receive(remote.buffer(2 << 20).unwrap(), 0).unwrap();
        sender.post_send(Descriptor::send(make_buffer(&local, false, &random_bytes(2 << 20, 1)))).unwrap();
        drop((sender, local));
        assert!(
            *receiver.wait(Queue::Receive, TIMEOUT).unwrap().into_buffer().unwrap()
                == random_bytes(2 << 20, 1)
        );
    });
}
