//! Nonblocking collectives, and concurrent use of several groups.

use lanai_userlib::group::*;

use super::*;

#[test]
fn nonblocking_and_blocking_collectives_run_in_call_order() {
    Setup::new(3).on_each_backend(|testbed| {
        run_on_nics(testbed, 3, |group| {
            let rank = group.rank() as i32;
            let barrier = group.start_barrier();
            let broadcast = group.start_broadcast(vec![rank], 2);
            let reduce = group.start_reduce(vec![rank], Sum, 1);
            let gather = group.start_gather(vec![rank], 0);
            let scatter = group.start_scatter(vec![7, 8, 9], 1, 1);
            assert_eq!(group.all_gather(&[rank]).unwrap(), [0, 1, 2]);
            assert!(barrier.is_done() && scatter.is_done());
            let all_gather = group.start_all_gather(vec![-rank]);
            let all_to_all = group.start_all_to_all(vec![rank, 10 + rank, 20 + rank]);
            let reduce_scatter = group.start_reduce_scatter(vec![1, 2, 3], Product);
            assert_eq!(group.start_scan(vec![rank + 1], Sum).wait().unwrap(), [(rank + 1) * (rank + 2) / 2]);
            assert_eq!(broadcast.wait().unwrap(), [2]);
            assert_eq!(reduce.wait().unwrap(), (rank == 1).then(|| vec![3]));
            assert_eq!(gather.wait().unwrap(), (rank == 0).then(|| vec![0, 1, 2]));
            assert_eq!(scatter.wait().unwrap(), [7 + rank]);
            assert_eq!(all_gather.wait().unwrap(), [0, -1, -2]);
            assert_eq!(all_to_all.wait().unwrap(), [0, 1, 2].map(|from| 10 * rank + from));
            assert_eq!(reduce_scatter.wait().unwrap(), [(rank + 1).pow(3)]);
        });
    });
}

#[test]
fn nonblocking_collective_completes_while_caller_computes() {
    run_on_nics(&start_cluster("nodes = 6\nclock = 'virtual'"), 6, |group| {
        let sum = group.start_all_reduce(vec![1.5; 20_000], Sum);
        assert!(!sum.is_done());
        group.runtime().spend(Duration::from_millis(20));
        assert!(sum.is_done());
        assert_eq!(sum.wait().unwrap(), [9.0; 20_000]);
    });
}

#[test]
fn threads_run_collectives_on_different_groups_concurrently() {
    Setup::new(4).on_each_backend(|testbed| {
        run_on_nics(testbed, 4, |group| {
            let rank = group.rank() as u32;
            let splits = [(rank / 2, rank / 2 * 4 + 1), (rank % 2, rank % 2 * 2 + 2), (0, 6)];
            let threads = splits.map(|(colour, sum)| {
                let subgroup = group.split(colour, 0).unwrap();
                let run_rounds = move || {
                    for round in 1..40 {
                        let mut data = vec![rank * round; 100 * round as usize];
                        subgroup.all_reduce(&mut data, Sum).unwrap();
                        assert!(data.iter().all(|value| *value == sum * round));
                    }
                };
                group.runtime().spawn("subgroup", run_rounds).unwrap()
            });
            threads.into_iter().for_each(|thread| thread.join(TIMEOUT).unwrap());
        });
    });
}
