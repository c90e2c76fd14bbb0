//! Behaviour of an adapter when its tables and memory budgets are exhausted.

use lanai_userlib::port::MAX_EAGER;
use lanai_userlib::{
    Descriptor, Envelope, Error, Filter, MAX_SEGMENTS, MemoryAttributes, Port, PortOptions, Queue,
};

use super::*;

fn deep_queue_attributes() -> ViAttributes {
    ViAttributes { depth: 1 << 16, ..ViAttributes::default() }
}

/// Opens a port that applies backpressure as soon as one message is unmatched.
fn open_port_without_eager_budget(adapter: &Adapter) -> Port {
    adapter.open_port(None, PortOptions { unexpected_bytes: 0, ..PortOptions::default() }).unwrap()
}

fn assert_message_arrives(sender: &Port, receiver: &Port, len: usize) {
    sender.inject(Envelope::new(receiver.address(), u64::MAX), &random_bytes(len, 1)).unwrap();
    assert!(receiver.receive_vec(Filter::tag(u64::MAX), TIMEOUT).unwrap().1 == random_bytes(len, 1));
}

#[test]
fn paused_flows_do_not_block_other_flows() {
    run_offloaded(|local, remote| {
        let (congested_receiver, healthy_receiver) =
            (open_port_without_eager_budget(&remote), remote.port(1).unwrap());
        // The first 140 senders fill the NIC's send buffers, and the other 300 use the remaining budget.
        let message_counts = [vec![66; 140], vec![3; 300]].concat();
        let senders: Vec<Port> =
            message_counts.iter().map(|_| local.open_port(None, Default::default()).unwrap()).collect();
        for (sender, message_count) in senders.iter().zip(&message_counts) {
            for tag in 0..*message_count {
                sender.inject(Envelope::new(congested_receiver.address(), tag), &[tag as u8; 8000]).unwrap();
            }
        }
        local.runtime().sleep(Duration::from_millis(20));
        let healthy_sender = local.port(1).unwrap();
        for len in [8, 8000, 300_000] {
            assert_message_arrives(&healthy_sender, &healthy_receiver, len);
            assert_message_arrives(&healthy_receiver, &healthy_sender, len);
        }
        for (sender, message_count) in senders.iter().zip(&message_counts) {
            for _ in 0..*message_count {
                congested_receiver
                    .receive(Filter::ANY.from(sender.address()), vec![0; 8000].into(), 0)
                    .unwrap();
            }
        }
        let mut expected_tags = std::collections::HashMap::new();
        for _ in 0..message_counts.iter().sum() {
            let completion = congested_receiver.wait(TIMEOUT).unwrap();
            let tag = expected_tags.entry(completion.message.peer).or_insert(0);
            assert!(completion.message.tag == *tag && *completion.buffer == [*tag as u8; 8000]);
            *tag += 1;
        }
    });
}

#[test]
fn post_receive_fails_while_adapter_receive_table_is_full() {
    run_offloaded(|local, remote| {
        let ((sender, receiver), idle_vi) = (
            connect_vis(&local, &remote, deep_queue_attributes()),
            remote.vi(deep_queue_attributes()).unwrap(),
        );
        let region =
            remote.register(remote.buffer(MAX_SEGMENTS).unwrap(), MemoryAttributes::default()).unwrap();
        let make_segments =
            || (0..MAX_SEGMENTS).map(|offset| region.segment(offset..offset + 1)).collect::<Vec<_>>();
        idle_vi.post_receive(make_segments(), 0).unwrap();
        let scatter_receive_count =
            (0..5000).take_while(|_| receiver.post_receive(make_segments(), 0).is_ok()).count();
        let empty_receive_count =
            (0..5000).take_while(|_| receiver.post_receive(Buffer::default(), 0).is_ok()).count();
        assert_eq!((1 + scatter_receive_count) * MAX_SEGMENTS + empty_receive_count, 1 << 20);
        let rejected = receiver.post_receive(Buffer::from(vec![7]), 0).unwrap_err();
        assert!(matches!(rejected.error, Error::Full(_)) && *rejected.buffer.unwrap() == [7]);

        sender.send_copy(b"one", None, 0).unwrap();
        assert_eq!(receiver.wait(Queue::Receive, TIMEOUT).unwrap().len, 3);
        drop(idle_vi);
        assert_eq!([(); 3].map(|()| receiver.post_receive(make_segments(), 0).is_ok()), [true, true, false]);
        remote.query_counters().unwrap();
    });
}

#[test]
fn fenced_reads_are_rejected_before_sink_table_is_exhausted() {
    run_with_direct_path(|local, remote| {
        let (vi, _peer) = connect_vis(&local, &remote, deep_queue_attributes());
        let bytes = random_bytes(MAX_SEGMENTS, 1);
        let source = remote.register(make_buffer(&remote, true, &bytes), MemoryAttributes::SHARED).unwrap();
        let target =
            local.register(local.buffer(MAX_SEGMENTS).unwrap(), MemoryAttributes::default()).unwrap();
        let make_read = || {
            let segments: Vec<_> =
                (0..MAX_SEGMENTS).map(|offset| target.segment(offset..offset + 1)).collect();
            Descriptor::read(segments, source.remote())
        };
        let mut batch = vi.batch();
        batch.post_send(make_read()).and(batch.post_send(make_read().fenced())).unwrap();
        let posted_count = 2 + (0..1100).take_while(|_| batch.post_send(make_read()).is_ok()).count();
        assert!(matches!(batch.post_send(make_read()).unwrap_err().error, Error::Full(_)));
        drop(batch);
        (0..posted_count).for_each(|_| vi.wait(Queue::Send, TIMEOUT).unwrap().result.unwrap());

        // A disconnect also releases the sink table entries of the flushed reads.
        let mut batch = vi.batch();
        assert_eq!(
            (0..1100).take_while(|_| batch.post_send(make_read().fenced()).is_ok()).count(),
            posted_count
        );
        drop(batch);
        vi.disconnect();
        let (second_vi, _peer) = connect_vis(&local, &remote, deep_queue_attributes());
        let mut batch = second_vi.batch();
        assert_eq!(
            (0..1100).take_while(|_| batch.post_send(make_read().fenced()).is_ok()).count(),
            posted_count
        );
        drop(batch);
        second_vi.disconnect();
        assert!(*target.deregister() == bytes);
    });
}

#[test]
#[allow(unsafe_code)]
fn rendezvous_receives_are_deferred_while_sink_table_is_full() {
    const MESSAGES_PER_PORT: usize = 88_000;
    static RENDEZVOUS_PAYLOAD: [u8; MAX_EAGER + 1] = [7; _];
    run_with_direct_path(|local, remote| {
        let open_port = |adapter: &Adapter, send_tokens, receive_tokens| {
            adapter
                .open_port(None, PortOptions { send_tokens, receive_tokens, ..Default::default() })
                .unwrap()
        };
        let pairs = [(); 3]
            .map(|()| (open_port(&local, MESSAGES_PER_PORT, 0), open_port(&remote, 0, MESSAGES_PER_PORT)));
        for (sender, receiver) in &pairs {
            let mut batch = sender.batch();
            for tag in 0..MESSAGES_PER_PORT as u64 {
                // SAFETY: the payload is static, and a send only reads it.
                let payload = unsafe {
                    Buffer::from_raw(RENDEZVOUS_PAYLOAD.as_ptr().cast_mut(), RENDEZVOUS_PAYLOAD.len())
                };
                batch.send(Envelope::new(receiver.address(), tag), payload, 0).unwrap();
            }
            drop(batch);
            sender.flush(TIMEOUT).unwrap();
        }
        local.runtime().sleep(Duration::from_millis(10));
        for (_, receiver) in &pairs {
            let mut batch = receiver.batch();
            (0..MESSAGES_PER_PORT).for_each(|_| batch.receive(Filter::ANY, vec![0].into(), 0).unwrap());
        }
        for (sender, receiver) in &pairs {
            for tag in 0..MESSAGES_PER_PORT as u64 {
                let completion = receiver.wait(TIMEOUT).unwrap();
                assert_eq!(
                    (completion.message.tag, completion.result),
                    (tag, fault_from(&local, Cause::Length))
                );
                assert_eq!((&*completion.buffer, sender.wait(TIMEOUT).unwrap().result), (&[7][..], Ok(())));
            }
        }
    });
}
