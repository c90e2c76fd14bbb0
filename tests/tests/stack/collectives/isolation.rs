//! A group's traffic is separate from the application's, and its messages are never lost silently.

use lanai_harness::Fault;
use lanai_userlib::group::GroupError;
use lanai_userlib::{Envelope, Error, Filter, Port, PortOptions};

use super::*;

const SECOND: Duration = Duration::from_secs(1);
const SLOW_LINK: &str = "nodes = 2\nclock = 'virtual'\n[network]\nrate = '500 kb/s'";

fn open_ports(testbed: &Testbed, options: PortOptions) -> [Port; 2] {
    [0, 1].map(|nic| Adapter::new(testbed.device(nic)).unwrap().open_port(Some(1), options).unwrap())
}

fn create_groups(testbed: &Testbed, ports: [Port; 2], clusters: [u16; 2]) -> [Group; 2] {
    let (members, mut clusters) = (ports.each_ref().map(Port::address), clusters.into_iter());
    let threads = ports.map(|port| {
        let options = GroupOptions { cluster: clusters.next(), ..GroupOptions::default() };
        testbed.runtime().spawn("member", move || Group::create(port, &members, options).unwrap()).unwrap()
    });
    threads.map(|thread| thread.join(TIMEOUT).unwrap())
}

fn assert_broadcast_arrives([root, member]: &[Group; 2]) {
    let mut source = root.array::<u8>(100_000).unwrap();
    source.fill(7);
    let handle = root.start_broadcast(source, 0);
    let mut target = member.array::<u8>(100_000).unwrap();
    member.broadcast(&mut target, 0).unwrap();
    assert!(*target == [7; 100_000]);
    handle.wait().unwrap();
}

#[test]
fn group_ignores_completions_receives_and_messages_left_on_its_port() {
    let testbed = start_cluster("nodes = 2\nclock = 'virtual'");
    let ports = open_ports(&testbed, PortOptions::default());
    let envelope = Envelope::new(ports[1].address(), 0);
    for context in 0..4 {
        ports[1].receive(Filter::ANY, vec![0; 100_000].into(), context).unwrap();
        ports[0].send(envelope, vec![0; 100_000].into(), context).unwrap();
    }
    for port in &ports {
        port.receive(Filter { context_id: u32::MAX, ..Filter::ANY }, vec![0; 64].into(), u64::MAX).unwrap();
        port.receive(Filter::ANY, vec![0; 64].into(), 1 << 62).unwrap();
    }
    let groups = create_groups(&testbed, ports, [0, 0]);
    testbed.runtime().sleep(SECOND);
    assert_broadcast_arrives(&groups);
}

#[test]
fn array_does_not_change_after_broadcast_times_out() {
    let testbed = start_cluster(SLOW_LINK);
    let [root, member] = create_groups(&testbed, open_ports(&testbed, PortOptions::default()), [0, 0]);
    let options = forced_options(Algorithm::Direct, Site::Host);
    root.set_options(options);
    member.set_options(GroupOptions { timeout: SECOND, ..options });
    let (handle, mut target) =
        (root.start_broadcast(vec![7u8; 1 << 20], 0), member.array::<u8>(1 << 20).unwrap());
    assert!(member.broadcast(&mut target, 0).is_err());
    let snapshot = target.to_vec();
    assert!(
        snapshot.contains(&7) && snapshot.contains(&0),
        "the transfer was not in progress at the timeout"
    );
    testbed.runtime().sleep(30 * SECOND);
    assert!(*target == *snapshot && handle.wait().is_err());
}

#[test]
fn group_needs_no_tokens_and_no_eager_budget() {
    let testbed = start_cluster("nodes = 2");
    let options =
        PortOptions { send_tokens: 0, receive_tokens: 0, unexpected_bytes: 0, ..Default::default() };
    let groups = create_groups(&testbed, open_ports(&testbed, options), [0, 1]);
    let lengths = [8, 5000, 20_000].repeat(5);
    for len in &lengths {
        groups[0].send(1, 0, &vec![*len as u8; *len]).unwrap();
        testbed.runtime().sleep(SECOND / 100);
    }
    assert_broadcast_arrives(&groups);
    for len in lengths {
        assert!(groups[1].receive::<u8>(None, None, TIMEOUT).unwrap().data == vec![len as u8; len]);
    }
    groups[0].flush(TIMEOUT).unwrap();
}

#[test]
fn receive_timeout_leaves_slow_message_complete_and_in_order() {
    for clusters in [[0, 0], [0, 1]] {
        let testbed = start_cluster(SLOW_LINK);
        let [sender, receiver] =
            create_groups(&testbed, open_ports(&testbed, PortOptions::default()), clusters);
        let data = Vec::from_iter(0..1u32 << 18);
        sender.send(1, 0, &data).unwrap();
        sender.send(1, 1, &[1u32]).unwrap();
        for _ in 0..12 {
            assert!(matches!(receiver.receive::<u32>(None, None, SECOND), Err(Error::Timeout { .. })));
        }
        assert!(receiver.receive::<u32>(None, None, TIMEOUT).unwrap().data == data);
        assert_eq!(receiver.receive::<u32>(None, None, TIMEOUT).unwrap().tag, 1);
    }
}

#[test]
fn send_after_loss_in_outage_fails_and_receiver_sees_no_gap() {
    let testbed = start_cluster("nodes = 2");
    let [sender, receiver] = create_groups(&testbed, open_ports(&testbed, PortOptions::default()), [0, 0]);
    sender.send(1, 0, &[0]).and_then(|()| sender.flush(TIMEOUT)).unwrap();
    testbed.inject(0, Fault::LinkDown);
    sender.send(1, 0, &[1]).unwrap();
    testbed.runtime().sleep(12 * SECOND);
    testbed.inject(0, Fault::LinkUp);
    assert!(matches!(sender.send(1, 0, &[2]), Err(Error::Fault(_))));
    assert!(matches!(sender.flush(TIMEOUT), Err(Error::Fault(_))));
    assert!(matches!(sender.receive::<i32>(Some(1), None, TIMEOUT), Err(Error::Fault(_))));
    assert_eq!(receiver.receive::<i32>(Some(0), None, TIMEOUT).unwrap().data, [0]);
    assert!(matches!(receiver.receive::<i32>(Some(0), None, 5 * SECOND), Err(Error::Timeout { .. })));
    let Err(Error::Group(error)) = sender.barrier() else { panic!("the barrier did not report the loss") };
    assert!(matches!(*error, GroupError::Undelivered { rank: 1, .. }));
    assert!(receiver.barrier().unwrap_err().to_string().contains("message to rank 1 may have been lost"));
}

#[test]
fn receive_and_send_fail_when_member_has_left() {
    let testbed = start_cluster("nodes = 2");
    let [group, remote_group] = create_groups(&testbed, open_ports(&testbed, PortOptions::default()), [0, 0]);
    drop(remote_group);
    assert!(matches!(group.receive::<u8>(Some(1), None, TIMEOUT), Err(Error::Fault(_))));
    let result = (0..20).try_for_each(|_| {
        testbed.runtime().sleep(SECOND);
        group.send(1, 0, b"x")
    });
    assert!(matches!(result, Err(Error::Fault(_))));
}

#[test]
fn group_failure_ends_blocked_calls_and_leaves_adapter_working() {
    let testbed = start_cluster("nodes = 2");
    let [group, remote_group] = create_groups(&testbed, open_ports(&testbed, PortOptions::default()), [0, 0]);
    let group = Arc::new(group);
    let [sending, receiving] = [group.clone(), group.clone()];
    let send_until_error = move || loop {
        if let Err(error) = sending.send(1, 0, &[0u8; 20_000]) {
            return error;
        }
        sending.runtime().sleep(SECOND / 50);
    };
    let receive = move || receiving.receive::<u8>(None, None, TIMEOUT).unwrap_err();
    let threads =
        [testbed.runtime().spawn("send", send_until_error), testbed.runtime().spawn("receive", receive)];
    let handle = remote_group.start_all_gather(vec![0u8]);
    assert!(group.all_gather(&[0u16]).is_err() && handle.wait().is_err());
    for thread in threads {
        assert!(matches!(thread.unwrap().join(SECOND).unwrap(), Error::Group(_)));
    }
    group.adapter().query_counters().unwrap();
}
