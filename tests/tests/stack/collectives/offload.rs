//! Effects of NIC offload, multicast and hierarchical algorithms on collective latency, in virtual time.

use lanai_userlib::group::*;

use super::*;

/// Returns each rank's broadcast latency when rank 4, an interior node of the tree, calls 5 ms late.
fn measure_broadcast_with_busy_host(options: GroupOptions) -> Vec<Duration> {
    run_on_nics(&start_cluster("nodes = 8\nclock = 'virtual'"), 8, move |group| {
        group.set_options(GroupOptions { confirm: false, ..options });
        let (start, mut data) = (group.runtime().now(), vec![group.rank() as u8; 10_000]);
        group.runtime().spend(Duration::from_millis(if group.rank() == 4 { 5 } else { 0 }));
        group.broadcast(&mut data, 0).unwrap();
        assert_eq!(data, [0; 10_000]);
        group.runtime().now() - start
    })
}

#[test]
fn busy_interior_host_delays_other_ranks_only_without_offload() {
    let count_delayed_ranks = |options| {
        measure_broadcast_with_busy_host(options).iter().filter(|time| time.as_millis() >= 4).count()
    };
    assert!(count_delayed_ranks(forced_options(Algorithm::Tree, Site::Host)) >= 4);
    assert_eq!(count_delayed_ranks(forced_options(Algorithm::Tree, Site::Card)), 1);
    assert_eq!(count_delayed_ranks(forced_options(Algorithm::Multicast, Site::Card)), 1);
}

#[test]
fn multicast_loses_nothing_when_root_runs_ahead() {
    run_on_nics(&start_cluster("nodes = 5\nclock = 'virtual'\n[[link]]\nloss = 0.03"), 5, |group| {
        group
            .set_options(GroupOptions { confirm: false, ..forced_options(Algorithm::Multicast, Site::Card) });
        group.runtime().spend(Duration::from_millis(100 * group.rank() as u64));
        for round in 0..1500 {
            let mut data = [if group.rank() == 0 { round } else { -1 }];
            group.broadcast(&mut data, 0).unwrap();
            assert_eq!(data, [round]);
        }
    });
}

#[test]
fn broadcast_crosses_300_ms_wan_link_once_without_retransmission() {
    let file = "clock = 'virtual'\n[network]\ntopology = 'crossbar:3'\n[network.wide-area]\nclusters = 4\nrate = '1 MB/s'\ndelay = '300 ms'";
    run_on_nics(&start_cluster(file), 12, |group| {
        let start = lanai_driver::Time::ZERO + Duration::from_secs(20);
        group.runtime().sleep(start - group.runtime().now());
        group.broadcast(&mut [1u8; 50_000], 1).unwrap();
        assert_eq!(group.last_call().unwrap().algorithm, Algorithm::TwoLayer);
        assert!((300..400).contains(&(group.runtime().now() - start).as_millis()));
        group.all_reduce(&mut [1.0; 20_000], Sum).unwrap();
        assert_eq!(group.adapter().query_counters().unwrap().retransmitted, 0);
    });
}

#[test]
fn multicast_survives_outage_on_retransmission_path() {
    // Only the traffic between ranks 1 and 3 uses the link that fails.
    let file = "clock = 'virtual'
        network.cable = [
            { ends = ['nic0', 'switch0.0'] }, { ends = ['nic2', 'switch0.1'] },
            { ends = ['nic1', 'switch1.0'] }, { ends = ['nic3', 'switch2.0'] },
            { ends = ['switch0.2', 'switch1.1'] }, { ends = ['switch0.3', 'switch2.1'] },
            { ends = ['switch1.2', 'switch2.2'] },
        ]
        outage = [{ cable = 'switch1.2', from = '1 s', until = '2 s' }]";
    run_on_nics(&start_cluster(file), 4, |group| {
        group.set_options(forced_options(Algorithm::Multicast, Site::Card));
        group.runtime().sleep(Duration::from_secs(1));
        (0..1200).for_each(|_| group.barrier().unwrap());
    });
}

#[test]
fn large_tree_broadcast_takes_one_message_time_per_level() {
    let time = |size| {
        let times = run_on_nics(&start_cluster("nodes = 16\nclock = 'virtual'"), size, |group| {
            group.set_options(GroupOptions { confirm: false, ..forced_options(Algorithm::Tree, Site::Host) });
            let start = lanai_driver::Time::ZERO + Duration::from_secs(1);
            group.runtime().sleep(start - group.runtime().now());
            group.broadcast(&mut [1u8; 100_000], 0).unwrap();
            group.runtime().now() - start
        });
        times.into_iter().max().unwrap()
    };
    let levels = time(16).div_duration_f64(time(2));
    assert!((3.5..4.5).contains(&levels), "{levels}");
}
