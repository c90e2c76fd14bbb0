//! Group creation and shutdown.

use lanai_userlib::group::*;
use lanai_userlib::{PortAddr, Result};

use super::*;

/// Calls `run_member` on four NICs, with the rank, the adapter, and the addresses of port 1 on all four.
fn run_on_four_nics<T: Send + 'static>(
    testbed: &Testbed,
    run_member: fn(usize, Adapter, Vec<PortAddr>) -> T,
) -> Vec<T> {
    let adapters = [0, 1, 2, 3].map(|nic| Adapter::new(testbed.device(nic)).unwrap());
    let members = adapters.each_ref().map(|adapter| PortAddr { node: adapter.mac(), port: 1 });
    let spawn = |rank: usize| {
        let adapter = adapters[rank].clone();
        testbed.runtime().spawn("member", move || run_member(rank, adapter, members.into())).unwrap()
    };
    [0, 1, 2, 3].map(spawn).map(|thread| thread.join(TIMEOUT).unwrap()).into()
}

fn create_group(adapter: &Adapter, members: &[PortAddr]) -> Result<Group> {
    Group::create(adapter.port(1)?, members, GroupOptions::default())
}

#[test]
fn create_succeeds_when_members_start_50_seconds_apart() {
    run_on_four_nics(&start_cluster("nodes = 4"), |rank, adapter, members| {
        adapter.runtime().sleep(Duration::from_secs([25, 0, 50, 1][rank]));
        assert_eq!(
            create_group(&adapter, &members).unwrap().all_gather(&[rank as u8]).unwrap(),
            [0, 1, 2, 3]
        );
    });
}

#[test]
fn create_succeeds_repeatedly_on_same_ports() {
    for file in ["nodes = 4", "nodes = 4\nclock = 'virtual'\n[[link]]\nloss = 0.05"] {
        run_on_four_nics(&start_cluster(file), |rank, adapter, members| {
            for round in 0..8 {
                let group = create_group(&adapter, &members).unwrap();
                assert_eq!(group.all_gather(&[round as u8]).unwrap(), [round as u8; 4]);
                // The delay keeps this member's previous port open while the others create the next group.
                adapter.runtime().sleep(Duration::from_millis(if rank == round % 4 { 50 } else { 0 }));
            }
        });
    }
}

#[test]
fn create_identifies_rank_that_is_absent_or_has_different_member_list() {
    let errors = run_on_four_nics(&start_cluster("nodes = 4"), |rank, adapter, members| {
        adapter.runtime().sleep(Duration::from_secs(rank as u64));
        (rank != 2).then(|| create_group(&adapter, &members).err().unwrap().to_string())
    });
    assert!(errors.iter().flatten().all(|error| error.contains("60s for rank 2")), "{errors:?}");

    let errors = run_on_four_nics(&start_cluster("nodes = 4"), |rank, adapter, mut members| {
        members.swap(1, if rank == 3 { 2 } else { 1 });
        create_group(&adapter, &members).err().unwrap().to_string()
    });
    assert!(errors.iter().all(|error| error.contains("member list of rank 3 differs")), "{errors:?}");
}

#[test]
fn collective_runs_on_host_when_nic_group_table_is_full() {
    run_on_nics(&start_cluster("nodes = 4"), 4, |world| {
        let query_barrier_site =
            |group: &Group| group.barrier().map(|()| group.last_call().unwrap().site).unwrap();
        let singleton_count = if world.rank() == 2 { 255 } else { 0 };
        let mut singleton_groups = Vec::from_iter((0..singleton_count).map(|_| {
            let port = world.adapter().open_port(None, Default::default()).unwrap();
            let members = [port.address()];
            Group::create(port, &members, GroupOptions::default()).unwrap()
        }));
        assert_eq!(query_barrier_site(&world.split(0, 0).unwrap()), Site::Host);
        singleton_groups.pop();
        assert_eq!(query_barrier_site(&world.split(0, 0).unwrap()), Site::Card);
    });
}

#[test]
fn drop_waits_until_rendezvous_message_is_received() {
    run_on_nics(&start_cluster("nodes = 2"), 2, |group| match group.rank() {
        0 => group.send(1, 0, &[7u8; 100_000]).unwrap(),
        _ => {
            group.runtime().sleep(Duration::from_secs(40));
            assert_eq!(group.receive::<u8>(None, None, TIMEOUT).unwrap().data, [7; 100_000]);
        }
    });
}

#[test]
fn drop_does_not_wait_when_both_members_leave_messages_unreceived() {
    run_on_nics(&start_cluster("nodes = 2"), 2, |group| {
        let runtime = group.runtime().clone();
        group.send(1 - group.rank(), 0, &[7u8; 100_000]).unwrap();
        let start = runtime.now();
        drop(group);
        assert!(runtime.now() - start < Duration::from_secs(5));
    });
}
