//! Compares every collective with a sequential reference computation.

use lanai_harness::{Counter, Setup};
use lanai_userlib::group::*;
use lanai_userlib::{Adapter, Error};

use super::*;

fn make_input(rank: usize, len: usize) -> Vec<u64> {
    let mut random = fastrand::Rng::with_seed(rank as u64);
    (0..len).map(|_| random.u64(..)).collect()
}

/// Composes two affine maps `x -> a * x + b`, each packed into a `u64`. The operation is not commutative.
fn compose(first: u64, second: u64) -> u64 {
    let [(a, b), (c, d)] = [first, second].map(|map| ((map >> 32) as u32 | 1, map as u32));
    u64::from(a.wrapping_mul(c)) << 32 | u64::from(b.wrapping_mul(c).wrapping_add(d))
}

fn reduce_sequentially(rank_count: usize, len: usize, combine: fn(u64, u64) -> u64) -> Vec<u64> {
    let pairwise =
        |all: Vec<u64>, next: Vec<u64>| all.into_iter().zip(next).map(|(a, b)| combine(a, b)).collect();
    (0..rank_count).map(|rank| make_input(rank, len)).reduce(pairwise).unwrap()
}

fn assert_result_eq(group: &Group, actual: &[u64], expected: &[u64]) {
    assert!(
        actual == expected,
        "{} at rank {} of {}",
        group.last_call().unwrap(),
        group.rank(),
        group.size()
    );
}

/// Checks barrier, broadcast, reduce and all-reduce, which a NIC can execute.
fn check_offloadable_collectives(group: &Group, len: usize, root: usize) {
    let (rank, sum) = (group.rank(), reduce_sequentially(group.size(), len, u64::wrapping_add));
    let mut data = group.array(len).unwrap();
    group.barrier().unwrap();
    data.copy_from_slice(&make_input(rank, len));
    group.broadcast(&mut data, root).unwrap();
    assert_result_eq(group, &data, &make_input(root, len));
    let reduced = group.reduce(&make_input(rank, len), Sum, root).unwrap();
    assert_eq!(reduced.inspect(|reduced| assert_result_eq(group, reduced, &sum)).is_some(), rank == root);
    data.copy_from_slice(&make_input(rank, len));
    group.all_reduce(&mut data, Sum).unwrap();
    assert_result_eq(group, &data, &sum);
}

fn check_host_only_collectives(group: &Group, len: usize, root: usize) {
    let (rank, size) = (group.rank(), group.size());
    let (local_input, blocks) = (make_input(rank, len), make_input(rank, len * size));
    let block = |all: &[u64]| all[rank * len..][..len].to_vec();
    let all: Vec<_> = (0..size).flat_map(|rank| make_input(rank, len)).collect();
    let gathered = group.gather(&local_input, root).unwrap();
    assert_eq!(gathered.inspect(|gathered| assert_result_eq(group, gathered, &all)).is_some(), rank == root);
    assert_result_eq(
        group,
        &group.scatter(&blocks, len, root).unwrap(),
        &block(&make_input(root, len * size)),
    );
    assert_result_eq(group, &group.all_gather(&local_input).unwrap(), &all);
    let mut data = group.array(blocks.len()).unwrap();
    data.copy_from_slice(&blocks);
    group.all_to_all(&mut data).unwrap();
    assert_result_eq(
        group,
        &data,
        &Vec::from_iter((0..size).flat_map(|from| block(&make_input(from, len * size)))),
    );
    let reduced_block = group.reduce_scatter(&blocks, Sum).unwrap();
    assert_result_eq(
        group,
        &reduced_block,
        &block(&reduce_sequentially(size, len * size, u64::wrapping_add)),
    );
    let mut data = local_input.clone();
    group.scan(&mut data, Own::ordered(compose)).unwrap();
    assert_result_eq(group, &data, &reduce_sequentially(rank + 1, len, compose));
    let mut data = local_input;
    group.all_reduce(&mut data, Own::ordered(compose)).unwrap();
    assert_result_eq(group, &data, &reduce_sequentially(size, len, compose));
}

fn check_all_collectives(group: &Group, len: usize, variants: impl Iterator<Item = GroupOptions>) {
    for (variant_index, options) in variants.enumerate() {
        group.set_options(GroupOptions {
            confirm: !(variant_index + group.size()).is_multiple_of(3),
            ..options
        });
        let root = (7 * variant_index + 1) % group.size();
        check_offloadable_collectives(group, len, root);
        if options.site != Some(Site::Card) {
            check_host_only_collectives(group, len, root);
        }
    }
}

const LINK_FAULTS: &str = "[[link]]\nloss = 0.02\nduplication = 0.01\nreordering = 0.01\ncorruption = 0.01";

/// Checks a group of 33 ranks and its subgroups of 1 to 16 ranks. Subgroup members are assigned to three sites.
fn check_group_sizes(testbed: &Testbed) {
    run_on_nics(testbed, 33, |world| {
        for size in 1..=16 {
            let subgroup = world.split((world.rank() < size).into(), !(world.rank() as u32)).unwrap();
            let port = subgroup.adapter().open_port(Some(size as u16), Default::default()).unwrap();
            let members = subgroup
                .members()
                .iter()
                .map(|member| lanai_userlib::PortAddr { port: size as u16, ..*member });
            let options =
                GroupOptions { cluster: Some(subgroup.rank() as u16 % 5 / 2), ..Default::default() };
            check_all_collectives(
                &Group::create(port, &Vec::from_iter(members), options).unwrap(),
                2,
                option_variants(),
            );
        }
        check_all_collectives(&world, 2, option_variants());
    });
}

#[test]
fn collectives_match_reference_for_1_to_33_ranks() {
    check_group_sizes(&start_cluster("nodes = 33"));
}

#[test]
fn collectives_match_reference_for_1_to_33_ranks_under_loss() {
    let testbed = start_cluster(&format!("nodes = 33\n{LINK_FAULTS}"));
    check_group_sizes(&testbed);
    assert!(testbed.total(Counter::BadCrc) > 100);
}

#[test]
fn collectives_match_reference_without_direct_path() {
    run_on_nics(&start_cluster("nodes = 5\ndirect-path = false"), 5, |group| {
        for len in [2, 3000] {
            check_all_collectives(&group, len, option_variants());
        }
    });
}

#[test]
fn collectives_match_reference_for_256_ranks_under_loss() {
    run_on_nics(&start_cluster("nodes = 256\n[[link]]\nloss = 0.002"), 256, |group| {
        check_all_collectives(&group, 1, option_variants())
    });
}

#[test]
fn large_collectives_match_reference_on_both_backends() {
    Setup::new(3).on_each_backend(|testbed| {
        drop(run_on_nics(testbed, 3, |group| check_all_collectives(&group, 50_001, option_variants())))
    });
}

#[test]
fn large_collectives_match_reference_on_lossy_wide_area_network() {
    let network = "[network]\ntopology = 'crossbar:3'\n[network.wide-area]\nclusters = 2\nrate = '10 MB/s'\ndelay = '1 ms'";
    run_on_nics(&start_cluster(&format!("clock = 'virtual'\n{network}\n{LINK_FAULTS}")), 6, |group| {
        assert_eq!(group.clusters(), [[0, 1, 2], [3, 4, 5]]);
        check_all_collectives(&group, 2500, option_variants());
        let next = (group.rank() + 3) % 6;
        group.send(next, 9, &make_input(group.rank(), 5000)).unwrap();
        assert_eq!(
            group.receive(None, None, TIMEOUT).unwrap(),
            Received { from: next, tag: 9, data: make_input(next, 5000) }
        );
    });
}

#[test]
fn collectives_match_reference_with_shared_adapters_and_software_transport() {
    let testbed = start_cluster("nodes = 3");
    let [first, second] = [0, 1].map(|nic| Adapter::new(testbed.device(nic)).unwrap());
    run_on_adapters(vec![first.clone(), second.clone(), first.clone(), second], |group| {
        check_all_collectives(&group, 600, option_variants())
    });
    run_on_adapters(vec![first, Adapter::on_host(testbed.nic(2)).unwrap()], |group| {
        check_all_collectives(&group, 3000, option_variants());
        assert_eq!(group.last_call().unwrap().site, Site::Host);
    });
}

#[test]
fn reductions_support_every_operator_type_and_empty_input() {
    run_on_nics(&start_cluster("nodes = 4"), 4, |group| {
        macro_rules! check_types {
            ($($number:ty),*) => {$(
                for (operator, expected) in [(Sum, 10), (Product, 24), (Min, 1), (Max, 4)] {
                    let mut data = [group.rank() as $number + 1 as $number; 19];
                    group.all_reduce(&mut data, operator).unwrap();
                    assert_eq!(data, [expected as $number; 19]);
                }
            )*};
        }
        check_types!(i8, i16, i32, i64, u8, u16, u32, u64, f32, f64);
        for (operator, expected) in [(And, -16), (Or, -1), (Xor, 15)] {
            assert_eq!(
                group.reduce(&[-16 | 1 << group.rank()], operator, 0).unwrap().unwrap_or(vec![expected]),
                [expected]
            );
        }
        check_all_collectives(&group, 0, option_variants());
    });
}

#[test]
fn floating_point_sum_does_not_depend_on_timing() {
    let run = |seed: u64| {
        run_on_nics(&start_cluster(&format!("nodes = 7\nseed = {seed}\n{LINK_FAULTS}")), 7, move |group| {
            let mut random = fastrand::Rng::with_seed(seed + group.rank() as u64);
            let sum = |options| {
                group.set_options(options);
                group.runtime().sleep(Duration::from_micros(random.u64(..500)));
                let mut data: Vec<_> =
                    make_input(group.rank(), 30).iter().map(|&word| word as i64 as f64 / 3.0).collect();
                group.all_reduce(&mut data, Sum).unwrap();
                data
            };
            option_variants().map(sum).collect::<Vec<_>>()
        })
    };
    let all = [run(1), run(200)].concat();
    assert!(all.iter().all(|sums| *sums == all[0]));
    assert!(
        all[0].iter().any(|sum| *sum != all[0][0]),
        "the sum of these inputs must depend on the reduction order"
    );
}

#[test]
fn invalid_arguments_are_rejected_and_leave_group_usable() {
    run_on_nics(&start_cluster("nodes = 3"), 3, |group| {
        let cases = [
            (group.broadcast(&mut [0u8], 3), "root is 3; expected 0 to 2"),
            (
                group.all_to_all(&mut [0u8; 4]),
                "element count is 4; expected a multiple of the member count, 3",
            ),
            (group.send(5, 0, &[0u8]), "destination rank is 5; expected 0 to 2"),
        ];
        for (result, text) in cases {
            assert!(
                matches!(&result, Err(error @ Error::Invalid(_)) if error.to_string() == text),
                "{result:?}"
            );
        }
        group.barrier().unwrap();
        let port = group.adapter().port(77).unwrap();
        let nonmember_result = Group::create(port, group.members(), GroupOptions::default());
        assert!(nonmember_result.err().unwrap().to_string().contains("expected one of the members"));
    });
}

#[test]
fn min_and_max_ignore_nan_and_give_all_ranks_same_signed_zero() {
    let all = run_on_nics(&start_cluster("nodes = 4"), 4, |group| {
        let local_input = [0.0, -0.0, f64::NAN, -0.0][group.rank()];
        let compute_extremum = |(options, operator)| {
            let mut data = [local_input; 9];
            group.set_options(options);
            group.all_reduce(&mut data, operator).unwrap();
            assert_eq!(data, [0.0; 9]);
            data.map(f64::to_bits)
        };
        Vec::from_iter(
            option_variants().flat_map(|options| [(options, Min), (options, Max)]).map(compute_extremum),
        )
    });
    assert!(all.iter().all(|bits| *bits == all[0]));
}
