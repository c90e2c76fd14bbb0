//! VI connection management and completion queues.

use lanai_userlib::vi::{Mismatch, State};
use lanai_userlib::{Cause, Class, Error, Queue, Reliability, ViAddr, ViAttributes};

use super::*;

#[test]
fn connect_reaches_only_listener_with_matching_discriminator() {
    run_on_each_transport_pair(|local, remote| {
        let listener = remote.listen("service").unwrap();
        assert!(matches!(remote.listen("service"), Err(Error::InUse(_))));
        let (address, client_node) = (listener.address(), local.mac());
        let server = remote.runtime().clone().spawn("server", move || {
            listener.wait(TIMEOUT).unwrap().reject();
            let mut request = listener.wait(TIMEOUT).unwrap();
            assert_eq!(*request.client(), ViAddr::new(client_node, "client"));
            let unreliable = ViAttributes { reliability: Reliability::Unreliable, ..ViAttributes::default() };
            assert!(matches!(
                request.accept(&remote.vi(unreliable).unwrap()),
                Err(Error::Mismatch(Mismatch::Reliability))
            ));
            let vi = remote.vi(request.attributes()).unwrap();
            request.accept(&vi).unwrap();
            vi.send_copy(b"welcome", None, 0).unwrap();
            vi.wait(Queue::Send, TIMEOUT).unwrap().result.unwrap();
            vi
        });
        let vi = local.vi(ViAttributes::default()).unwrap();
        vi.post_receive(local.buffer(16).unwrap(), 0).unwrap();
        assert!(matches!(
            vi.connect("client", &ViAddr::new(address.node, "other"), TIMEOUT),
            Err(Error::NoMatch(_))
        ));
        assert!(matches!(vi.connect("client", &address, TIMEOUT), Err(Error::Rejected(_))));
        vi.connect("client", &address, TIMEOUT).unwrap();
        assert_eq!(&*vi.wait(Queue::Receive, TIMEOUT).unwrap().into_buffer().unwrap(), b"welcome");
        assert!(matches!(vi.connect("client", &address, TIMEOUT), Err(Error::State(State::Connected))));
        server.unwrap().join(TIMEOUT).unwrap();
    });
}

#[test]
fn unanswered_connect_times_out_and_late_accept_is_disconnected() {
    run_offloaded(|local, remote| {
        let (listener, client) = (remote.listen("slow").unwrap(), local.vi(ViAttributes::default()).unwrap());
        assert!(matches!(
            client.connect("", &listener.address(), Duration::from_millis(5)),
            Err(Error::Timeout { .. })
        ));
        assert_eq!(client.state(), State::Idle);
        let server = remote.vi(ViAttributes::default()).unwrap();
        listener.wait(TIMEOUT).unwrap().accept(&server).unwrap();
        assert_eq!(remote.wait_broken_connection(TIMEOUT).unwrap().1.cause, Cause::Closed);
    });
}

#[test]
fn peer_connect_succeeds_in_either_order_when_attributes_match() {
    run_offloaded(|local, remote| {
        let [local_vi, remote_vi] =
            [&local, &remote].map(|adapter| adapter.vi(ViAttributes::default()).unwrap());
        let (local_address, remote_address) = (ViAddr::new(local.mac(), "a"), ViAddr::new(remote.mac(), "b"));
        assert!(matches!(
            local_vi.connect_peer("a", &remote_address, Duration::from_secs(2)),
            Err(Error::Timeout { .. })
        ));

        remote_vi
            .set_attributes(ViAttributes { service: Class::Video.into(), ..ViAttributes::default() })
            .unwrap();
        local_vi.start_peer_connect("a", &remote_address, TIMEOUT).unwrap();
        assert!(matches!(
            remote_vi.connect_peer("b", &local_address, TIMEOUT),
            Err(Error::Mismatch(Mismatch::Class))
        ));
        assert!(matches!(local_vi.wait_peer_connect(), Err(Error::Mismatch(Mismatch::Class))));

        remote_vi.set_attributes(ViAttributes::default()).unwrap();
        local_vi.start_peer_connect("a", &remote_address, TIMEOUT).unwrap();
        local.runtime().sleep(Duration::from_secs(15));
        assert!(local_vi.poll_peer_connect().is_none());
        remote_vi.connect_peer("b", &local_address, TIMEOUT).and(local_vi.wait_peer_connect()).unwrap();
    });
}

#[test]
fn disconnect_flushes_both_vis_and_allows_reconnect() {
    run_on_each_transport_pair(|local, remote| {
        let (local_vi, remote_vi) = connect_vis(&local, &remote, ViAttributes::default());
        for vi in [&local_vi, &remote_vi] {
            vi.post_receive(vi.adapter().buffer(8).unwrap(), 0).unwrap();
        }
        local_vi.disconnect();
        let (local_completion, remote_completion) =
            (local_vi.poll(Queue::Receive).unwrap(), remote_vi.wait(Queue::Receive, TIMEOUT).unwrap());
        assert_eq!(
            (local_completion.is_flushed, local_completion.result),
            (true, fault_from(&remote, Cause::Disconnected))
        );
        assert_eq!(
            (remote_completion.is_flushed, remote_completion.result),
            (true, fault_from(&local, Cause::Closed))
        );
        assert!(local_vi.state() == State::Idle && matches!(remote_vi.state(), State::Error(_)));
        local_vi.send_copy(b"nowhere", None, 0).unwrap();
        assert!(local_vi.poll(Queue::Send).unwrap().is_flushed);

        remote_vi.disconnect();
        remote_vi.post_receive(remote.buffer(8).unwrap(), 0).unwrap();
        local_vi.connect_local(&remote_vi, TIMEOUT).unwrap();
        local_vi.send_copy(b"again", None, 0).unwrap();
        assert_eq!(&*remote_vi.wait(Queue::Receive, TIMEOUT).unwrap().into_buffer().unwrap(), b"again");
    });
}

#[test]
fn completion_queue_entry_identifies_vi_and_work_queue() {
    run_offloaded(|local, remote| {
        let queue = remote.create_completion_queue();
        let pairs = [1, 2].map(|context| {
            let receiver = remote
                .create_vi_with_queues(
                    ViAttributes { context, ..ViAttributes::default() },
                    Some(&queue),
                    Some(&queue),
                )
                .unwrap();
            let sender = local.vi(ViAttributes::default()).unwrap();
            (0..2).for_each(|_| receiver.post_receive(remote.buffer(8).unwrap(), 0).unwrap());
            sender.post_receive(local.buffer(8).unwrap(), 0).unwrap();
            sender.connect_local(&receiver, TIMEOUT).unwrap();
            (sender, receiver)
        });
        assert_eq!(queue.poll(), None);
        for (vi, expected) in [
            (&pairs[1].0, (2, Queue::Receive)),
            (&pairs[0].0, (1, Queue::Receive)),
            (&pairs[0].1, (1, Queue::Send)),
        ] {
            vi.send_copy(b"x", None, 0).unwrap();
            assert_eq!(queue.wait(TIMEOUT).map(|entry| (entry.vi_context, entry.queue)).unwrap(), expected);
        }
        assert!(pairs[1].1.poll(Queue::Receive).is_some() && queue.poll().is_none());
    });
}
