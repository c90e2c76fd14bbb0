//! Delivery over links with faults, long delays and outages, and in large clusters.

use lanai_firmware::cluster::LinkFaults;
use lanai_userlib::{Descriptor, Envelope, Filter, MemoryAttributes, Port, Queue, Reliability};

use super::*;

fn make_faulty_cluster(seed: u64) -> Cluster {
    let faults =
        LinkFaults { loss: 0.1, corruption: 0.1, duplication: 0.1, reordering: 0.1, ..LinkFaults::default() };
    Cluster { seed, links: vec![faults], ..Cluster::new(2) }
}

/// Returns a random length that covers coalesced records, single packets and rendezvous messages.
fn choose_len(random: &mut fastrand::Rng) -> usize {
    let max_len = 1 << random.u32(3..18);
    random.usize(..max_len)
}

/// Requires a link that loses frames.
pub(super) fn check_vi_delivery(local: Adapter, remote: Adapter, seed: u64) {
    let (random, (sender, receiver)) =
        (&mut fastrand::Rng::with_seed(seed), connect_vis(&local, &remote, ViAttributes::default()));
    let messages: Vec<_> = (0..60).map(|number| random_bytes(choose_len(random), number)).collect();
    for bytes in &messages {
        receiver.post_receive(make_buffer(&remote, random.bool(), &vec![0; bytes.len()]), 0).unwrap();
        sender.post_send(Descriptor::send(make_buffer(&local, random.bool(), bytes))).unwrap();
    }
    receiver.post_receive(remote.buffer(1 << 18).unwrap(), 0).unwrap();
    for bytes in &messages {
        assert!(*receiver.wait(Queue::Receive, TIMEOUT).unwrap().into_buffer().unwrap() == *bytes);
        sender.wait(Queue::Send, TIMEOUT).unwrap().result.unwrap();
    }
    assert!(receiver.wait(Queue::Receive, Duration::from_secs(3)).is_err());
    assert!(local.query_counters().unwrap().retransmitted > 0);
}

#[test]
fn vi_delivers_once_in_order_and_intact_over_faulty_link() {
    for (seed, transports) in (0..8).zip(TRANSPORT_PAIRS.into_iter().cycle()) {
        run_simulation(&make_faulty_cluster(seed), transports, |local, remote| {
            check_vi_delivery(local, remote, seed)
        });
    }
}

pub(super) fn check_rdma_and_port_delivery(local: Adapter, remote: Adapter, seed: u64) {
    let (random, (vi, _peer)) =
        (&mut fastrand::Rng::with_seed(seed), connect_vis(&local, &remote, ViAttributes::default()));
    let (sender, receiver) = (local.port(1).unwrap(), remote.port(1).unwrap());
    let messages: Vec<_> = (0..30).map(|number| random_bytes(choose_len(random), number)).collect();
    let region =
        remote.register(make_buffer(&remote, seed < 4, &[0; 1 << 17]), MemoryAttributes::SHARED).unwrap();
    for bytes in &messages {
        sender.inject(Envelope::new(receiver.address(), 0), bytes).unwrap();
        vi.post_send(Descriptor::write(make_buffer(&local, random.bool(), bytes), region.remote()).fenced())
            .unwrap();
        vi.post_send(Descriptor::read(
            make_buffer(&local, random.bool(), &vec![0; bytes.len()]),
            region.remote(),
        ))
        .unwrap();
    }
    for bytes in &messages {
        assert!(receiver.receive_vec(Filter::ANY, TIMEOUT).unwrap().1 == *bytes);
        vi.wait(Queue::Send, TIMEOUT).unwrap().result.unwrap();
        assert!(*vi.wait(Queue::Send, TIMEOUT).unwrap().into_buffer().unwrap() == *bytes);
    }
    sender.flush(TIMEOUT).unwrap();
    assert_eq!(receiver.peek(Filter::ANY), None);
}

#[test]
fn rdma_and_port_data_arrive_intact_over_faulty_link() {
    for (seed, transports) in (0..8).zip(TRANSPORT_PAIRS.into_iter().cycle()) {
        run_simulation(&make_faulty_cluster(seed), transports, |local, remote| {
            check_rdma_and_port_delivery(local, remote, seed)
        });
    }
}

#[test]
fn unreliable_vi_drops_but_never_duplicates_reorders_or_corrupts() {
    run_simulation(&make_faulty_cluster(1), [Transport::Offload, Transport::Software], |local, remote| {
        let (sender, receiver) = connect_vis(
            &local,
            &remote,
            ViAttributes { reliability: Reliability::Unreliable, ..ViAttributes::default() },
        );
        let message = |number: u32| random_bytes(number as usize * 20, number.into());
        for number in 0..200 {
            receiver.post_receive(remote.buffer(4000).unwrap(), 0).unwrap();
            sender.send_copy(&message(number), Some(number), 0).unwrap();
            sender.wait(Queue::Send, TIMEOUT).unwrap().result.unwrap();
        }
        let mut numbers = Vec::new();
        while let Ok(completion) = receiver.wait(Queue::Receive, Duration::from_secs(1)) {
            numbers.extend(completion.immediate);
            assert!(*completion.into_buffer().unwrap() == message(numbers[numbers.len() - 1]));
        }
        assert!(
            numbers.is_sorted_by(|previous, next| previous < next) && (20..190).contains(&numbers.len()),
            "{numbers:?}"
        );
    });
}

#[test]
fn lossless_300_ms_link_causes_no_retransmission() {
    let delayed_link = LinkFaults { delay: Duration::from_millis(300), ..LinkFaults::default() };
    run_simulation(
        &Cluster { links: vec![delayed_link], ..Cluster::new(2) },
        [Transport::Offload; 2],
        |local, remote| {
            let (sender, receiver) = (local.port(1).unwrap(), remote.port(1).unwrap());
            for len in [10, 3_000_000, 10] {
                sender.inject(Envelope::new(receiver.address(), 0), &random_bytes(len, 1)).unwrap();
                assert!(receiver.receive_vec(Filter::ANY, TIMEOUT).unwrap().1 == random_bytes(len, 1));
            }
            assert_eq!(
                [local, remote].map(|adapter| adapter.query_counters().unwrap().retransmitted),
                [0, 0]
            );
        },
    );
}

#[test]
fn vi_survives_short_outage_and_reports_peer_after_long_outage() {
    for (cluster, [first, second]) in all_configurations() {
        let simulation = start_simulation(&cluster);
        let (local, remote) = (open_adapter(&simulation, 0, first), open_adapter(&simulation, 1, second));
        let (sender, receiver) = connect_vis(&local, &remote, ViAttributes::default());
        let set_link = |is_up| simulation.with_firmware(|firmware| firmware.set_link(1, is_up)).unwrap();
        (0..2).for_each(|_| receiver.post_receive(remote.buffer(1 << 20).unwrap(), 0).unwrap());
        sender.send_copy(&random_bytes(1 << 20, 1), None, 0).unwrap();
        set_link(false);
        local.runtime().sleep(Duration::from_secs(5));
        set_link(true);
        assert!(
            *receiver.wait(Queue::Receive, TIMEOUT).unwrap().into_buffer().unwrap()
                == random_bytes(1 << 20, 1)
        );
        set_link(false);
        assert_eq!(
            receiver.wait(Queue::Receive, TIMEOUT).unwrap().result,
            fault_from(&local, Cause::Unreachable)
        );
    }
}

#[test]
fn client_receives_replies_after_restart_without_disconnect() {
    with_and_without_direct_path(|simulation| {
        let server = open_adapter(simulation, 0, Transport::Offload).port(1).unwrap();
        for incarnation in 0..3 {
            let client = open_adapter(simulation, 1, Transport::Offload).port(1).unwrap();
            client.inject(Envelope::new(server.address(), incarnation), &[]).unwrap();
            let (request, _) = server.receive_vec(Filter::ANY, TIMEOUT).unwrap();
            server.inject(Envelope::new(request.peer, request.tag), &[]).unwrap();
            assert_eq!(client.receive_vec(Filter::ANY, TIMEOUT).unwrap().0.tag, incarnation);
            server.flush(TIMEOUT).unwrap();
            simulation.with_firmware(|firmware| firmware.set_link(1, false)).unwrap();
            drop(client);
            simulation.with_firmware(|firmware| firmware.set_link(1, true)).unwrap();
        }
    });
}

#[test]
fn ping_succeeds_only_while_peer_adapter_is_open() {
    run_on_each_transport_pair(|local, remote| {
        let node = remote.mac();
        local.ping(node, 5000, TIMEOUT).unwrap();
        drop(remote);
        assert!(local.ping(node, 8, Duration::from_secs(1)).is_err());
    });
}

fn check_all_to_all(node_count: usize) {
    let simulation = Simulation::new(&Cluster::new(node_count)).unwrap();
    let ports: Vec<Port> = (0..node_count)
        .map(|nic| open_adapter(&simulation, nic, Transport::Offload).port(1).unwrap())
        .collect();
    for (number, port) in ports.iter().enumerate() {
        let mut batch = port.batch();
        for peer in &ports {
            batch.inject(Envelope::new(peer.address(), number as u64), &peer.address().to_bytes()).unwrap();
        }
    }
    for port in &ports {
        for (number, peer) in ports.iter().enumerate() {
            let (message, bytes) = port.receive_vec(Filter::ANY.from(peer.address()), TIMEOUT).unwrap();
            assert_eq!((message.tag, &bytes[..]), (number as u64, &port.address().to_bytes()[..]));
        }
    }
}

#[test]
fn all_to_all_messages_arrive_in_large_cluster() {
    check_all_to_all(std::env::var("LANAI_TEST_NODES").map_or(64, |node_count| node_count.parse().unwrap()));
}
