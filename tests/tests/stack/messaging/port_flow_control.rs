//! Flow control of ports whose senders are faster than the receiver.

use lanai_userlib::port::MAX_EAGER;
use lanai_userlib::{Envelope, Error, Filter, MemoryAttributes, Port, PortOptions, Priority};

use super::*;

const MIB: u64 = 1 << 20;

fn open_port(adapter: &Adapter, unexpected_bytes: usize) -> Port {
    let (send_tokens, receive_tokens) = (PortOptions::UNLIMITED, PortOptions::UNLIMITED);
    adapter
        .open_port(None, PortOptions { unexpected_bytes, send_tokens, receive_tokens, ..Default::default() })
        .unwrap()
}

fn assert_posted_receive_completes(sender: &Port, receiver: &Port, len: usize) {
    receiver.receive(Filter::tag(u64::MAX), vec![0; len].into(), 0).unwrap();
    sender.send(Envelope::new(receiver.address(), u64::MAX), random_bytes(len, 1).into(), 0).unwrap();
    assert!(*receiver.wait(TIMEOUT).unwrap().buffer == random_bytes(len, 1));
}

#[test]
fn sender_past_eager_budget_uses_rendezvous_and_blocks_no_posted_receive() {
    const MESSAGE_COUNT: u64 = 2500;
    for (cluster, transports) in all_configurations().filter(|(_, [first, second])| first == second) {
        run_simulation(&cluster, transports, |local, remote| {
            let ([sender, other_sender], receiver) =
                ([(); 2].map(|()| open_port(&local, 0)), open_port(&remote, 100_000));
            let mut batch = sender.batch();
            for tag in 0..MESSAGE_COUNT {
                batch
                    .send(Envelope::new(receiver.address(), tag), vec![tag as u8; MAX_EAGER].into(), 0)
                    .unwrap();
            }
            drop(batch);
            for len in [8, MAX_EAGER, 100_000] {
                assert_posted_receive_completes(&other_sender, &receiver, len);
                assert_posted_receive_completes(&sender, &receiver, len);
            }
            // Only the messages in the flow's window and backlog were eager, out of 20 MB.
            assert!(remote.query_counters().unwrap().received_bytes < 11 * MIB);
            for tag in 0..MESSAGE_COUNT {
                let (message, bytes) = receiver.receive_vec(Filter::ANY, TIMEOUT).unwrap();
                assert!(message.tag == tag && bytes == [tag as u8; MAX_EAGER]);
            }
            (0..MESSAGE_COUNT + 3).for_each(|_| sender.wait(TIMEOUT).unwrap().result.unwrap());

            // An eager send completes with no receive.
            sender.send(Envelope::new(receiver.address(), 0), vec![0; MAX_EAGER].into(), 0).unwrap();
            sender.wait(TIMEOUT).unwrap().result.unwrap();
        });
    }
}

#[test]
fn injections_past_eager_budget_stay_at_sender_until_received() {
    run_offloaded(|local, remote| {
        let (sender, receiver) = (local.port(1).unwrap(), open_port(&remote, 100_000));
        for tag in 0..800 {
            sender.inject(Envelope::new(receiver.address(), tag), &[tag as u8; 4000]).unwrap();
            local.runtime().sleep(Duration::from_micros(20));
        }
        assert!(matches!(sender.flush(TIMEOUT), Err(Error::Timeout { .. })));
        assert!(remote.query_counters().unwrap().received_bytes < MIB / 2);
        for tag in 0..800 {
            let (message, bytes) = receiver.receive_vec(Filter::ANY, TIMEOUT).unwrap();
            assert!(message.tag == tag && bytes == [tag as u8; 4000]);
        }
        sender.flush(TIMEOUT).unwrap();
    });
}

#[test]
fn sender_of_tiny_messages_is_paused_alone_at_memory_limit() {
    run_offloaded(|local, remote| {
        let ([sender, other_sender], receiver) =
            ([(); 2].map(|()| open_port(&local, 0)), open_port(&remote, 0));
        let (mut sent_count, mut rejection_count) = (0, 0);
        while rejection_count < 20 {
            let mut batch = sender.batch();
            while batch.inject(Envelope::new(receiver.address(), sent_count), &[0; 256]).is_ok() {
                (sent_count, rejection_count) = (sent_count + 1, 0);
                assert!(sent_count < 200_000);
            }
            drop(batch);
            rejection_count += 1;
            local.runtime().sleep(Duration::from_millis(5));
        }
        assert!(remote.query_counters().unwrap().received_bytes < 32 * MIB);
        assert_posted_receive_completes(&other_sender, &receiver, 8);
        other_sender.inject(Envelope::new(receiver.address(), 0), b"unexpected").unwrap();
        assert_eq!(
            receiver.receive_vec(Filter::ANY.from(other_sender.address()), TIMEOUT).unwrap().1,
            b"unexpected"
        );
        assert_posted_receive_completes(&receiver, &sender, 100_000);
        (0..sent_count)
            .for_each(|tag| assert_eq!(receiver.receive_vec(Filter::ANY, TIMEOUT).unwrap().0.tag, tag));
    });
}

#[test]
fn operations_deferred_behind_full_flow_keep_posting_order() {
    const SEND_COUNT: u64 = 1500;
    run_offloaded(|local, remote| {
        let (sender, receiver) = (open_port(&local, 0), open_port(&remote, 256 << 20));
        let (destination, region) =
            (receiver.address(), remote.register(vec![0; 8], MemoryAttributes::SHARED).unwrap());
        (0..=SEND_COUNT).for_each(|_| receiver.receive(Filter::ANY, vec![0; MAX_EAGER].into(), 0).unwrap());
        let mut batch = sender.batch();
        for data in 0..SEND_COUNT {
            let envelope = Envelope { data: Some(data), ..Envelope::new(destination, 0) };
            batch.send(envelope, vec![0; MAX_EAGER].into(), 0).unwrap();
        }
        batch
            .put_with_data(destination, Priority::Low, vec![1; 8].into(), region.remote(), SEND_COUNT, 0)
            .unwrap();
        let last_envelope = Envelope { data: Some(SEND_COUNT + 1), ..Envelope::new(destination, 0) };
        assert!(matches!(batch.inject(last_envelope, &[]), Err(Error::Full(_))));
        drop(batch);
        wait_until(&local, || sender.inject(last_envelope, &[]).is_ok());
        (0..SEND_COUNT + 2)
            .for_each(|data| assert_eq!(receiver.wait(TIMEOUT).unwrap().message.data, Some(data)));
    });
}
