//! Port sends, receives, matching, puts and gets.

use lanai_userlib::port::{MAX_EAGER, Operation};
use lanai_userlib::{
    Adapter, Buffer, Cause, Envelope, Error, Filter, MemoryAttributes, Port, PortAddr, PortOptions, Priority,
};

use super::*;

fn open_ports(local: &Adapter, remote: &Adapter) -> (Port, Port) {
    (local.port(1).unwrap(), remote.port(2).unwrap())
}

#[test]
fn messages_of_every_size_arrive_with_mapped_and_unmapped_buffers() {
    run_on_each_transport_pair(|local, remote| {
        let (sender, receiver) = open_ports(&local, &remote);
        for (number, len) in
            [0, 1, 8, 1400, 1500, MAX_EAGER, MAX_EAGER + 1, 65_536, 65_537, 1_200_000].into_iter().enumerate()
        {
            for (is_source_mapped, is_target_mapped, is_preposted) in
                [(true, true, true), (false, false, false), (true, false, true), (false, true, false)]
            {
                let (bytes, tag) = (random_bytes(len, number as u64), number as u64);
                let receive = || {
                    receiver
                        .receive(
                            Filter::tag(tag),
                            make_buffer(&remote, is_target_mapped, &vec![0; len + 3]),
                            7,
                        )
                        .unwrap()
                };
                if is_preposted {
                    receive();
                }
                let envelope = Envelope { data: Some(99), ..Envelope::new(receiver.address(), tag) };
                sender.send(envelope, make_buffer(&local, is_source_mapped, &bytes), 5).unwrap();
                if !is_preposted {
                    wait_until(&remote, || receiver.peek(Filter::ANY).is_some());
                    receive();
                }
                let (received, sent) = (receiver.wait(TIMEOUT).unwrap(), sender.wait(TIMEOUT).unwrap());
                assert_eq!((sent.context, sent.operation, sent.result), (5, Operation::Send, Ok(())));
                assert_eq!((received.context, received.result), (7, Ok(())));
                let message = received.message;
                assert_eq!(
                    (message.peer, message.tag, message.data, message.len),
                    (sender.address(), tag, Some(99), len)
                );
                assert!(*received.buffer == bytes && *sent.buffer == bytes, "{len} bytes");
            }
        }
    });
}

#[test]
fn port_sends_to_itself_and_to_port_of_same_adapter() {
    run_on_each_transport_pair(|local, _| {
        let (port, other_port) = open_ports(&local, &local);
        for (receiver, len) in [(&port, 5), (&other_port, 5), (&port, 300_000), (&other_port, 300_000)] {
            port.inject(Envelope::new(receiver.address(), 1), &random_bytes(len, 1)).unwrap();
            assert!(receiver.receive_vec(Filter::ANY, TIMEOUT).unwrap().1 == random_bytes(len, 1));
        }
    });
}

#[test]
fn receives_match_tag_mask_context_and_source_in_send_order() {
    run_offloaded(|local, remote| {
        let ((sender, receiver), other_port) = (open_ports(&local, &remote), local.port(3).unwrap());
        for (source_port, tag, context_id) in [
            (&sender, 0x11, 0),
            (&sender, 0x21, 0),
            (&sender, 0x22, 0),
            (&sender, 0x21, 9),
            (&other_port, 0x21, 0),
        ] {
            source_port
                .inject(Envelope { context_id, ..Envelope::new(receiver.address(), tag) }, &[])
                .unwrap();
            source_port.flush(TIMEOUT).unwrap();
        }
        let claim_message =
            |filter| receiver.claim(filter).map(|claim| (claim.message().peer.port, claim.message().tag));
        assert_eq!(claim_message(Filter::tag(0x23)), None);
        assert_eq!(claim_message(Filter::ANY.from(other_port.address())), Some((3, 0x21)));
        let masked_filter = Filter { ignore: 0xf, ..Filter::tag(0x20) };
        assert_eq!(
            [claim_message(masked_filter), claim_message(masked_filter), claim_message(masked_filter)],
            [Some((1, 0x21)), Some((1, 0x22)), None]
        );
        assert_eq!(claim_message(Filter { context_id: 9, ..Filter::ANY }), Some((1, 0x21)));
        assert_eq!([claim_message(Filter::ANY), claim_message(Filter::ANY)], [Some((1, 0x11)), None]);
    });
}

#[test]
fn claimed_message_is_excluded_from_matching() {
    run_offloaded(|local, remote| {
        let (sender, receiver) = open_ports(&local, &remote);
        for tag in 0..2 {
            sender
                .send(Envelope::new(receiver.address(), tag), random_bytes(100_000, tag).into(), tag)
                .unwrap();
        }
        let [first, second] = [(); 2].map(|()| receiver.wait_claim(Filter::ANY, TIMEOUT).unwrap());
        assert_eq!((first.message().len, receiver.peek(Filter::ANY)), (100_000, None));
        receiver.discard(first);
        assert_eq!(sender.wait(TIMEOUT).map(|sent| (sent.context, sent.result)).unwrap(), (0, Ok(())));
        receiver.receive_claimed(second, vec![0; 100_000].into(), 0).unwrap();
        assert!(receiver.wait(TIMEOUT).unwrap().buffer.into_vec() == random_bytes(100_000, 1));
    });
}

#[test]
fn cancelled_receive_completes_without_matching_message() {
    run_offloaded(|local, remote| {
        let (sender, receiver) = open_ports(&local, &remote);
        (1..=2).for_each(|context| receiver.receive(Filter::ANY, vec![0; 8].into(), context).unwrap());
        assert!(receiver.cancel(1) && !receiver.cancel(1));
        sender.inject(Envelope::new(receiver.address(), 0), b"x").unwrap();
        let [first, second] = [(); 2].map(|()| receiver.wait(TIMEOUT).unwrap());
        assert_eq!((first.context, first.result.unwrap_err().cause), (1, Cause::Cancelled));
        assert_eq!((second.context, &*second.buffer), (2, &b"x"[..]));
    });
}

#[test]
fn receive_reports_truncation_when_buffer_too_short() {
    run_on_each_transport_pair(|local, remote| {
        let (sender, receiver) = open_ports(&local, &remote);
        for (len, capacity) in [(100, 10), (100_000, 70_001), (100_000, 0)] {
            receiver.receive(Filter::ANY, remote.buffer(capacity).unwrap(), 0).unwrap();
            sender.inject(Envelope::new(receiver.address(), 0), &random_bytes(len, 1)).unwrap();
            let completion = receiver.wait(TIMEOUT).unwrap();
            assert_eq!((completion.result, completion.message.len), (fault_from(&local, Cause::Length), len));
            assert!(*completion.buffer == random_bytes(len, 1)[..capacity]);
        }
        sender.flush(TIMEOUT).unwrap();
    });
}

#[test]
fn post_fails_without_tokens_until_completion_returns_one() {
    run_offloaded(|local, remote| {
        let options = PortOptions { send_tokens: 2, receive_tokens: 1, ..PortOptions::default() };
        let (sender, receiver) = (local.open_port(None, options).unwrap(), remote.port(1).unwrap());
        let send = || sender.send(Envelope::new(receiver.address(), 0), vec![1].into(), 0);
        send().and(send()).unwrap();
        let rejected = send().unwrap_err();
        assert!(matches!(rejected.error, Error::Full(_)) && *rejected.buffer.unwrap() == [1]);
        sender.wait(TIMEOUT).unwrap();
        send().unwrap();
        sender.receive(Filter::ANY, Buffer::default(), 0).unwrap();
        assert!(sender.receive(Filter::ANY, Buffer::default(), 0).is_err());
        assert!(matches!(remote.port(1), Err(Error::InUse(_))));
    });
}

#[test]
fn high_priority_message_overtakes_large_put() {
    run_offloaded(|local, remote| {
        let (sender, receiver) = open_ports(&local, &remote);
        let region = remote.register(remote.buffer(8 << 20).unwrap(), MemoryAttributes::SHARED).unwrap();
        sender
            .put(receiver.address(), Priority::Low, local.buffer(8 << 20).unwrap(), region.remote(), 0)
            .unwrap();
        sender.inject(Envelope::new(receiver.address(), 1), &[]).unwrap();
        sender
            .inject(Envelope { priority: Priority::High, ..Envelope::new(receiver.address(), 2) }, &[])
            .unwrap();
        assert_eq!([(); 2].map(|()| receiver.receive_vec(Filter::ANY, TIMEOUT).unwrap().0.tag), [2, 1]);
    });
}

#[test]
fn put_and_get_complete_without_calls_at_target() {
    run_on_each_transport_pair(|local, remote| {
        let (sender, receiver) = open_ports(&local, &remote);
        for is_mapped in [true, false] {
            let region = remote
                .register(make_buffer(&remote, is_mapped, &[0; 400_000]), MemoryAttributes::SHARED)
                .unwrap();
            let (bytes, remote_address) = (random_bytes(300_000, 1), region.remote().offset(5));
            sender
                .put(
                    receiver.address(),
                    Priority::Low,
                    make_buffer(&local, is_mapped, &bytes),
                    remote_address,
                    0,
                )
                .unwrap();
            sender.wait(TIMEOUT).unwrap().result.unwrap();
            sender
                .get(
                    receiver.address(),
                    Priority::Low,
                    make_buffer(&local, !is_mapped, &[0; 300_000]),
                    remote_address,
                    0,
                )
                .unwrap();
            let read = sender.wait(TIMEOUT).unwrap();
            assert!(read.result.is_ok() && *read.buffer == bytes);
            assert!(*region.deregister() == [vec![0; 5], bytes, vec![0; 99_995]].concat());
        }
    });
}

#[test]
fn out_of_bounds_put_or_get_fails_without_side_effects() {
    run_on_each_transport_pair(|local, remote| {
        let (sender, receiver) = open_ports(&local, &remote);
        let region = remote.register(Buffer::from_owner([7; 100_000]), MemoryAttributes::SHARED).unwrap();
        let (receiver, past_the_end) = (receiver.address(), region.remote().offset(1));
        sender.put(receiver, Priority::Low, vec![1; 100_000].into(), past_the_end, 0).unwrap();
        sender.get(receiver, Priority::Low, vec![1; 100_000].into(), past_the_end, 1).unwrap();
        sender.put(receiver, Priority::Low, vec![2].into(), region.remote(), 2).unwrap();
        for (context, result) in [
            fault_from(&remote, Cause::RemoteProtection),
            fault_from(&remote, Cause::RemoteProtection),
            Ok(()),
        ]
        .into_iter()
        .enumerate()
        {
            assert_eq!(
                sender.wait_for(TIMEOUT, |completion| completion.context == context as u64).unwrap().result,
                result
            );
        }
        assert!(*region.deregister() == [vec![2], vec![7; 99_999]].concat());
    });
}

#[test]
fn send_succeeds_when_port_opens_late_and_fails_when_it_never_opens() {
    run_offloaded(|local, remote| {
        let sender = local.port(1).unwrap();
        let [late_address, unopened_address] = [5, 6].map(|port| PortAddr { node: remote.mac(), port });
        sender.send(Envelope::new(late_address, 0), vec![1].into(), 0).unwrap();
        sender.send(Envelope::new(unopened_address, 0), vec![1].into(), 0).unwrap();
        remote.runtime().sleep(Duration::from_secs(3));
        assert_eq!(remote.port(5).unwrap().receive_vec(Filter::ANY, TIMEOUT).unwrap().1, [1]);
        let results = [(); 2].map(|()| {
            sender.wait(TIMEOUT).map(|completion| (completion.message.peer, completion.result)).unwrap()
        });
        assert_eq!(results, [(late_address, Ok(())), (unopened_address, fault_from(&remote, Cause::Closed))]);
    });
}

#[test]
fn pending_operations_fail_when_peer_port_closes() {
    run_offloaded(|local, remote| {
        let (sender, receiver) = open_ports(&local, &remote);
        sender.receive(Filter::ANY.from(receiver.address()), Buffer::default(), 0).unwrap();
        sender.send(Envelope::new(receiver.address(), 0), vec![0; 100_000].into(), 1).unwrap();
        wait_until(&remote, || receiver.peek(Filter::ANY).is_some());
        drop(receiver);
        assert_eq!(
            [(); 2].map(|()| sender.wait(TIMEOUT).unwrap().result),
            [fault_from(&remote, Cause::Closed); 2]
        );
    });
}

#[test]
fn only_lost_injections_are_reported_when_reporting_is_enabled() {
    run_on_each_transport_pair(|local, remote| {
        for lost_len in [None, Some(8), Some(MAX_EAGER + 1)] {
            let (sender, receiver) =
                (local.open_port(None, PortOptions::default()).unwrap(), remote.port(2).unwrap());
            let envelope = Envelope::new(receiver.address(), 0);
            sender.report_lost_injections(77);
            sender.inject(envelope, b"arrives").and_then(|()| sender.flush(TIMEOUT)).unwrap();
            drop(receiver);
            lost_len.into_iter().for_each(|len| sender.inject(envelope, &vec![0; len]).unwrap());
            sender.send(envelope, vec![0].into(), 1).unwrap();
            let mut failed: Vec<_> = std::iter::from_fn(|| sender.wait(Duration::from_secs(1)).ok())
                .map(|completion| (completion.context, completion.message.peer, completion.result))
                .collect();
            failed.sort_by_key(|(context, ..)| *context);
            let contexts = [1].into_iter().chain(lost_len.map(|_| 77));
            let expected = contexts.map(|context| (context, envelope.to, fault_from(&remote, Cause::Closed)));
            assert_eq!(failed, expected.collect::<Vec<_>>());
        }
    });
}

#[test]
fn port_drop_delivers_pending_rendezvous_sends_and_puts() {
    run_on_each_transport_pair(|local, remote| {
        let (sender, receiver) = open_ports(&local, &remote);
        let region = remote.register(remote.buffer(100_000).unwrap(), MemoryAttributes::SHARED).unwrap();
        sender.send(Envelope::new(receiver.address(), 0), random_bytes(100_000, 1).into(), 0).unwrap();
        sender
            .put(receiver.address(), Priority::Low, random_bytes(100_000, 2).into(), region.remote(), 0)
            .unwrap();
        let drop_thread = local.runtime().spawn("sender", move || drop(sender)).unwrap();
        remote.runtime().sleep(Duration::from_secs(2));
        assert!(receiver.receive_vec(Filter::ANY, TIMEOUT).unwrap().1 == random_bytes(100_000, 1));
        drop_thread.join(Duration::from_secs(1)).unwrap();
        assert!(*region.deregister() == random_bytes(100_000, 2));
    });
}
