//! Completion guarantees of ports, and reporting of lost messages.

use lanai_userlib::provider::PortExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use lanai_harness::{Backend, Setup, Testbed};
use lanai_userlib::port::{MAX_EAGER, Operation};
use lanai_userlib::{AdapterOptions, Envelope, Error, Filter, MemoryAttributes, Port, Priority};

use super::*;

const SECOND: Duration = Duration::from_secs(1);
const RENDEZVOUS_BYTES: usize = 100_000;

fn open_ports(local: &Adapter, remote: &Adapter) -> (Port, Port) {
    (local.port(1).unwrap(), remote.port(1).unwrap())
}

/// Returns two ports that are connected by a link on which 1 MiB takes about 17 s.
fn start_slow_link() -> (Testbed, Port, Port) {
    let file = "nodes = 2\nclock = 'virtual'\n[network]\nrate = '500 kb/s'";
    let testbed = Setup::from_file(file).start(Backend::InProcess);
    let [sender, receiver] = [0, 1].map(|nic| Adapter::new(testbed.device(nic)).unwrap().port(1).unwrap());
    (testbed, sender, receiver)
}

fn is_timeout<T>(result: lanai_userlib::Result<T>) -> bool {
    matches!(result, Err(Error::Timeout { .. }))
}

#[test]
fn put_with_data_reports_at_target_after_region_is_deregistered() {
    run_on_each_transport_pair(|local, remote| {
        let (sender, target) = open_ports(&local, &remote);
        for (len, is_mapped) in [(0, true), (6, true), (6, false), (300_000, true), (300_000, false)] {
            let region = remote
                .register(make_buffer(&remote, is_mapped, &vec![0; len]), MemoryAttributes::SHARED)
                .unwrap();
            let (source, data) = (random_bytes(len, 1).into(), u64::MAX - len as u64);
            sender.put_with_data(target.address(), Priority::Low, source, region.remote(), data, 7).unwrap();
            let put = sender.wait(TIMEOUT).unwrap();
            assert_eq!((put.operation, put.context, put.result), (Operation::Put, 7, Ok(())));
            assert!(*region.deregister() == random_bytes(len, 1));
            let write = target.poll().unwrap();
            assert_eq!((write.operation, write.result), (Operation::RemoteWrite, Ok(())));
            assert_eq!(
                (write.message.peer, write.message.data, write.message.len),
                (sender.address(), Some(data), len)
            );
            assert!(target.poll().is_none());
        }
    });
}

#[test]
fn put_with_data_reports_only_accepted_writes_and_only_after_their_bytes() {
    run_on_each_transport_pair(|local, remote| {
        let (sender, target) = open_ports(&local, &remote);
        let region = remote.register(vec![0; 300_000], MemoryAttributes::SHARED).unwrap();
        for (data, offset) in [(1, 1), (2, 0)] {
            let (source, remote_address) =
                (random_bytes(300_000, data).into(), region.remote().offset(offset));
            sender
                .put_with_data(target.address(), Priority::Low, source, remote_address, data, data)
                .unwrap();
        }
        assert_eq!(target.wait(TIMEOUT).unwrap().message.data, Some(2));
        assert!(*region.deregister() == random_bytes(300_000, 2));
        let results = [1, 2].map(|context| {
            sender.wait_for(TIMEOUT, |completion| completion.context == context).unwrap().result
        });
        assert_eq!(results, [fault_from(&remote, Cause::RemoteProtection), Ok(())]);
        assert!(target.poll().is_none());
    });
}

#[test]
fn confirmed_send_completes_after_bytes_are_in_posted_buffer() {
    run_on_each_transport_pair(|local, remote| {
        let ((sender, receiver), deliveries) =
            (open_ports(&local, &remote), Arc::new(Mutex::new(Vec::new())));
        let log = deliveries.clone();
        receiver.set_delivery_hook(Box::new(move |context, bytes| {
            log.lock().unwrap().push((context, bytes.to_vec()))
        }));
        for len in [0, 8, MAX_EAGER, RENDEZVOUS_BYTES] {
            receiver.receive(Filter::ANY, vec![0; len].into(), len as u64).unwrap();
            sender
                .send_confirmed(Envelope::new(receiver.address(), 0), random_bytes(len, 1).into(), 0)
                .unwrap();
            sender.wait(TIMEOUT).unwrap().result.unwrap();
            assert!(deliveries.lock().unwrap().pop() == Some((len as u64, random_bytes(len, 1))));
            assert!(*receiver.batch().take_completion().unwrap().buffer == random_bytes(len, 1));
        }
        sender.send_confirmed(Envelope::new(receiver.address(), 0), vec![1].into(), 0).unwrap();
        sender.wait(TIMEOUT).unwrap().result.unwrap();
        assert_eq!(receiver.receive_vec(Filter::ANY, Duration::ZERO).unwrap().1, [1]);
    });
}

#[test]
fn multi_chunk_transfer_arrives_completely_or_not_at_all() {
    const LEN: usize = (64 << 20) + 4099;
    run_offloaded(|local, remote| {
        let ((sender, receiver), expected) =
            (open_ports(&local, &remote), random_bytes(4099, 1).repeat(LEN / 4099 + 1));
        let (destination, expected) = (receiver.address(), &expected[..LEN]);
        receiver.receive(Filter::ANY, remote.buffer(LEN).unwrap(), 0).unwrap();
        sender.send(Envelope::new(destination, 0), make_buffer(&local, true, expected), 0).unwrap();
        let (received, sent) = (receiver.wait(TIMEOUT).unwrap(), sender.wait(TIMEOUT).unwrap());
        assert!(received.result.and(sent.result).is_ok() && *received.buffer == *expected);

        let region = remote.register(remote.buffer(LEN).unwrap(), MemoryAttributes::SHARED).unwrap();
        sender.put(destination, Priority::Low, sent.buffer, region.remote().offset(1), 0).unwrap();
        let (rejected, mut first_bytes) = (sender.wait(TIMEOUT).unwrap(), [1; 64]);
        region.read(0, &mut first_bytes).unwrap();
        assert_eq!((rejected.result, first_bytes), (fault_from(&remote, Cause::RemoteProtection), [0; 64]));

        sender.put_with_data(destination, Priority::Low, rejected.buffer, region.remote(), 1, 0).unwrap();
        sender.get(destination, Priority::Low, local.buffer(LEN).unwrap(), region.remote(), 0).unwrap();
        let read = sender.wait_for(TIMEOUT, |completion| completion.operation == Operation::Get).unwrap();
        assert!(read.result.is_ok() && *read.buffer == *expected);
        assert_eq!(receiver.wait(TIMEOUT).unwrap().message.len, LEN);
    });
}

#[test]
fn receive_vec_timeout_leaves_slow_message_in_order() {
    let (testbed, sender, receiver) = start_slow_link();
    sender.inject(Envelope::new(receiver.address(), 0), &random_bytes(1 << 20, 1)).unwrap();
    sender.inject(Envelope::new(receiver.address(), 1), b"second").unwrap();
    let start = testbed.runtime().now();
    (0..12).for_each(|_| assert!(is_timeout(receiver.receive_vec(Filter::ANY, SECOND))));
    assert!(testbed.runtime().now() - start < 13 * SECOND);
    assert_eq!(receiver.peek(Filter::ANY).unwrap().tag, 0);
    assert!(receiver.receive_vec(Filter::ANY, TIMEOUT).unwrap().1 == random_bytes(1 << 20, 1));
    assert_eq!(receiver.receive_vec(Filter::ANY, TIMEOUT).unwrap().1, b"second");
}

#[test]
fn posted_receive_takes_message_that_receive_vec_left() {
    for (delay, capacity) in
        [(Duration::ZERO, RENDEZVOUS_BYTES), (5 * SECOND, RENDEZVOUS_BYTES), (SECOND, 10)]
    {
        let (testbed, sender, receiver) = start_slow_link();
        sender.inject(Envelope::new(receiver.address(), 0), &random_bytes(RENDEZVOUS_BYTES, 1)).unwrap();
        assert!(is_timeout(receiver.receive_vec(Filter::ANY, SECOND / 2)));
        testbed.runtime().sleep(delay);
        receiver.receive(Filter::ANY, vec![0; capacity].into(), u64::MAX).unwrap();
        let received = receiver.wait(TIMEOUT).unwrap();
        assert_eq!((received.context, received.result.is_ok()), (u64::MAX, capacity == RENDEZVOUS_BYTES));
        assert!(*received.buffer == random_bytes(RENDEZVOUS_BYTES, 1)[..capacity]);
        sender.flush(TIMEOUT).unwrap();
        assert!(receiver.poll().is_none());
    }
}

#[test]
fn blocking_receives_fail_when_specified_sender_has_closed() {
    run_on_each_transport_pair(|local, remote| {
        let (sender, receiver) = open_ports(&local, &remote);
        let filter = Filter::ANY.from(sender.address());
        sender.inject(Envelope::new(receiver.address(), 0), b"last").unwrap();
        drop(sender);
        assert_eq!(receiver.receive_vec(filter, TIMEOUT).unwrap().1, b"last");
        assert!(matches!(receiver.receive_vec(filter, TIMEOUT), Err(Error::Fault(_))));
        assert!(matches!(receiver.wait_claim(filter, TIMEOUT), Err(Error::Fault(_))));
        let poll_fails = |_| {
            remote.runtime().sleep(SECOND / 4);
            matches!(receiver.receive_vec(filter, Duration::ZERO), Err(Error::Fault(_)))
        };
        assert!((0..100).any(poll_fails));
    });
}

#[test]
fn rendezvous_send_fails_when_only_receiver_times_out_in_outage() {
    let testbed = Testbed::in_process(2);
    let options = AdapterOptions::default().with_peer_timeout(1000 * SECOND);
    let (local, remote) =
        (Adapter::new_with(testbed.device(0), &options).unwrap(), Adapter::new(testbed.device(1)).unwrap());
    let (sender, receiver) = open_ports(&local, &remote);
    sender.send(Envelope::new(receiver.address(), 0), vec![0; RENDEZVOUS_BYTES].into(), 0).unwrap();
    let claim = receiver.wait_claim(Filter::ANY, TIMEOUT).unwrap();
    testbed.inject(1, lanai_harness::Fault::LinkDown);
    receiver.receive_claimed(claim, vec![0; RENDEZVOUS_BYTES].into(), 0).unwrap();
    assert_eq!(receiver.wait(TIMEOUT).unwrap().result, fault_from(&local, Cause::Unreachable));
    testbed.inject(1, lanai_harness::Fault::LinkUp);
    assert_eq!(sender.wait(4 * TIMEOUT).unwrap().result, fault_from(&remote, Cause::Unreachable));
}

#[test]
fn port_dropped_during_panic_delivers_its_messages() {
    let (_testbed, sender, receiver) = start_slow_link();
    let envelope = Envelope::new(receiver.address(), 0);
    let result = catch_unwind(AssertUnwindSafe(move || {
        let sender = sender;
        (0..4).for_each(|_| sender.inject(envelope, &[7; MAX_EAGER]).unwrap());
        panic!("intentional panic");
    }));
    assert!(result.is_err());
    (0..4).for_each(|_| assert!(receiver.receive_vec(Filter::ANY, TIMEOUT).unwrap().1 == [7; MAX_EAGER]));
}

#[test]
fn close_delivers_injections_and_cancels_unmatched_operations() {
    run_on_each_transport_pair(|local, remote| {
        let (sender, receiver) = open_ports(&local, &remote);
        let (envelope, start) = (Envelope::new(receiver.address(), 0), local.runtime().now());
        sender.send(envelope, vec![0; RENDEZVOUS_BYTES].into(), 0).unwrap();
        sender.receive(Filter::ANY, Buffer::default(), 0).unwrap();
        sender.inject(Envelope { tag: 1, ..envelope }, b"injected").unwrap();
        sender.close(TIMEOUT).unwrap();
        assert_eq!([(); 2].map(|()| sender.poll().unwrap().result.unwrap_err().cause), [Cause::Cancelled; 2]);
        assert!(
            sender.inject(envelope, &[]).is_err() && sender.send(envelope, Buffer::default(), 0).is_err()
        );
        assert!(sender.receive(Filter::ANY, Buffer::default(), 0).is_err());
        drop(sender);
        assert!(local.runtime().now() - start < SECOND);
        assert_eq!(receiver.receive_vec(Filter::tag(1), TIMEOUT).unwrap().1, b"injected");
        local.check_device().unwrap();
    });
}

#[test]
fn close_reports_injection_that_is_never_received() {
    run_offloaded(|local, remote| {
        let (sender, receiver) = open_ports(&local, &remote);
        sender.inject(Envelope::new(receiver.address(), 0), &[0; RENDEZVOUS_BYTES]).unwrap();
        assert!(is_timeout(sender.close(SECOND)));
        assert!(matches!(receiver.receive_vec(Filter::ANY, TIMEOUT), Err(Error::Fault(_))));
    });
}

#[test]
fn rendezvous_send_fails_when_receiver_closes_and_reopens() {
    let prepare_receiver: [fn(&Port); 4] = [
        // The request-to-send is in the unexpected queue.
        |port| wait_until(port.adapter(), || port.peek(Filter::ANY).is_some()),
        // The receive is cancelled with the port.
        |port| {
            let claim = port.wait_claim(Filter::ANY, TIMEOUT).unwrap();
            port.receive_claimed(claim, vec![0; RENDEZVOUS_BYTES].into(), 0).unwrap();
        },
        // The application holds the claim.
        |port| {
            let claim = port.wait_claim(Filter::ANY, TIMEOUT).unwrap();
            port.close(Duration::ZERO).unwrap();
            port.discard(claim);
        },
        // The request-to-send is in the event ring, or still in flight.
        |_| {},
    ];
    for (case_index, prepare) in prepare_receiver.into_iter().enumerate() {
        run_on_each_transport_pair(|local, remote| {
            let (sender, receiver) = open_ports(&local, &remote);
            let envelope = Envelope::new(receiver.address(), 0);
            sender.send_confirmed(envelope, vec![0; RENDEZVOUS_BYTES].into(), 0).unwrap();
            prepare(&receiver);
            receiver.close(Duration::ZERO).unwrap();
            drop(receiver);
            let reopened = remote.port(1).unwrap();
            reopened.receive(Filter::ANY, vec![0; RENDEZVOUS_BYTES].into(), 0).unwrap();
            let result = sender.wait(TIMEOUT).unwrap().result;
            let expected =
                if reopened.poll().is_some() { Ok(()) } else { fault_from(&remote, Cause::Closed) };
            assert_eq!(result, expected, "case {case_index}");
        });
    }
}

#[test]
fn rendezvous_receive_ends_when_sender_closes_and_reopens() {
    for delay_us in 0..20 {
        run_offloaded(|local, remote| {
            let (sender, receiver) = open_ports(&local, &remote);
            sender.send(Envelope::new(receiver.address(), 0), vec![0; RENDEZVOUS_BYTES].into(), 0).unwrap();
            let claim = receiver.wait_claim(Filter::ANY, TIMEOUT).unwrap();
            // A recent poll prevents the progress thread from consuming the clear-to-send record.
            assert!(sender.poll().is_none());
            receiver.receive_claimed(claim, vec![0; RENDEZVOUS_BYTES].into(), 0).unwrap();
            local.runtime().sleep(Duration::from_micros(delay_us));
            sender.close(Duration::ZERO).unwrap();
            drop(sender);
            let _reopened = local.port(1).unwrap();
            let result = receiver.wait(TIMEOUT).unwrap().result.map_err(|fault| fault.cause);
            assert!(matches!(result, Ok(()) | Err(Cause::Closed | Cause::Unreachable)), "{result:?}");
        });
    }
}

#[test]
fn rendezvous_send_completes_when_its_claim_is_dropped() {
    run_on_each_transport_pair(|local, remote| {
        let (sender, receiver) = open_ports(&local, &remote);
        for holds_batch in [false, true] {
            sender.send(Envelope::new(receiver.address(), 0), vec![0; RENDEZVOUS_BYTES].into(), 0).unwrap();
            let claim = receiver.wait_claim(Filter::ANY, TIMEOUT).unwrap();
            let batch = holds_batch.then(|| receiver.batch());
            drop(claim);
            drop(batch);
            assert_eq!(sender.wait(TIMEOUT).unwrap().result, Ok(()));
        }
        assert!(receiver.poll().is_none());
    });
}
