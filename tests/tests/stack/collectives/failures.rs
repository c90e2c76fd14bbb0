//! Errors when a member exits, stalls, or makes a mismatched call.

use lanai_userlib::group::*;
use lanai_userlib::{Error, Result};

use super::*;

/// Calls `run_member` on five ranks with each option variant, and passes each rank and its error text to `check`.
fn check_member_errors(run_member: fn(&Group) -> Result<()>, mut check: impl FnMut(usize, &str)) {
    for options in option_variants() {
        let results = run_on_nics(&start_cluster("nodes = 5"), 5, move |group| {
            group.set_options(GroupOptions { timeout: Duration::from_secs(30), ..options });
            let result = run_member(&group);
            if let Err(error) = &result {
                assert!(matches!(error, Error::Group(_)));
                assert_eq!(group.barrier().unwrap_err().to_string(), error.to_string());
            }
            result
        });
        for (rank, result) in results.into_iter().enumerate() {
            check(
                rank,
                &result.map_or_else(|error| error.to_string(), |()| format!("no error with {options:?}")),
            );
        }
    }
}

#[test]
fn length_mismatch_is_reported_to_all_ranks() {
    let assert_mentions_both =
        |_, error: &str| assert!(error.contains("of 8 bytes") && error.contains("of 80000 bytes"), "{error}");
    fn allocate_mismatched_array(group: &Group) -> Array<u64> {
        group.array(if group.rank() == 3 { 10_000 } else { 1 }).unwrap()
    }
    check_member_errors(
        |group| group.broadcast(&mut allocate_mismatched_array(group), 0),
        assert_mentions_both,
    );
    check_member_errors(
        |group| group.broadcast(&mut allocate_mismatched_array(group), 3),
        assert_mentions_both,
    );
    check_member_errors(
        |group| group.all_reduce(&mut allocate_mismatched_array(group), Sum),
        assert_mentions_both,
    );
    check_member_errors(
        |group| group.gather(&allocate_mismatched_array(group), 1).map(drop),
        assert_mentions_both,
    );
    check_member_errors(|group| group.scan(&mut allocate_mismatched_array(group), Max), assert_mentions_both);
}

#[test]
fn root_mismatch_is_reported_to_all_ranks() {
    let assert_mentions_both =
        |_, error: &str| assert!(error.contains("root 0") && error.contains("root 4"), "{error}");
    check_member_errors(|group| group.broadcast(&mut [1], group.rank() / 4 * 4), assert_mentions_both);
    check_member_errors(|group| group.broadcast(&mut [1], 4 - group.rank() / 4 * 4), assert_mentions_both);
    check_member_errors(
        |group| group.reduce(&[1], Sum, group.rank() / 4 * 4).map(drop),
        assert_mentions_both,
    );
    check_member_errors(
        |group| group.scatter(&[1; 5], 1, group.rank() % 2 * 4).map(drop),
        assert_mentions_both,
    );
}

#[test]
fn operator_or_operation_mismatch_is_reported_to_all_ranks() {
    let assert_mentions = |first, second| {
        move |_, error: &str| assert!(error.contains(first) && error.contains(second), "{error}")
    };
    check_member_errors(
        |group| group.all_reduce(&mut [1], if group.rank() == 2 { Max } else { Sum }),
        assert_mentions("max of i32", "sum of i32"),
    );
    check_member_errors(
        |group| if group.rank() == 2 { group.barrier() } else { group.scan(&mut [1], Sum) },
        assert_mentions("barrier", "scan"),
    );
}

#[test]
fn timeout_identifies_rank_that_never_calls() {
    check_member_errors(
        |group| {
            group.runtime().sleep(Duration::from_secs(if group.rank() == 4 { 100 } else { 0 }));
            group.broadcast(&mut [1], 0)
        },
        |_, error| {
            assert!(
                error.contains("broadcast of 4 bytes with root 0") && error.contains("30s for rank"),
                "{error}"
            )
        },
    );
}

#[test]
fn error_identifies_rank_that_exits_or_loses_its_nic() {
    for (options, is_nic_removed) in option_variants().flat_map(|options| [(options, false), (options, true)])
    {
        let fault = if is_nic_removed { "[[fault]]\nnode = 3\nat = '5 s'\nwhat = 'remove'" } else { "" };
        let errors = run_on_nics(&start_cluster(&format!("nodes = 5\n{fault}")), 5, move |group| {
            group.set_options(options);
            group.runtime().sleep(Duration::from_secs(6));
            if group.rank() == 3 {
                return None;
            }
            Some(group.reduce(&[1.0; 3000], Sum, 1).unwrap_err().to_string())
        });
        assert!(errors.iter().flatten().all(|error| error.contains("rank 3 is unreachable")), "{errors:?}");
    }
}

#[test]
fn mismatch_in_unconfirmed_call_fails_next_call() {
    run_on_nics(&start_cluster("nodes = 2"), 2, |group| {
        group.set_options(GroupOptions { confirm: false, ..GroupOptions::default() });
        group.broadcast(&mut [1], group.rank()).unwrap();
        assert!(group.barrier().unwrap_err().to_string().contains("call mismatch in an earlier collective"));
    });
}

#[test]
fn all_reduce_fails_when_outage_exceeds_peer_timeout() {
    let file = "clock = 'virtual'\nnodes = 4\n[[outage]]\ncable = 'nic1'\nfrom = '1 s'\nuntil = '13 s'";
    for site in [Site::Host, Site::Card] {
        run_on_nics(&start_cluster(file), 4, move |group| {
            group.set_options(forced_options(Algorithm::Ring, site));
            // Rank 0's first message times out before the other ranks call, but its later messages would arrive.
            group.runtime().sleep(Duration::from_secs(if group.rank() == 0 { 2 } else { 14 }));
            let error = group.all_reduce(&mut [1; 8], Sum).unwrap_err().to_string();
            assert!(
                error.contains(if site == Site::Host { "rank 0 was lost" } else { "for rank" }),
                "{error}"
            );
        });
    }
}

#[test]
fn operator_panic_is_reported_to_all_ranks() {
    let errors = run_on_nics(&start_cluster("nodes = 3"), 3, |group| {
        let rank = group.rank();
        let operator = Own::ordered(
            move |first: u8, second| if rank == 1 { panic!("intentional panic") } else { first + second },
        );
        group.set_options(forced_options(Algorithm::Ring, Site::Host));
        let call = std::panic::AssertUnwindSafe(|| group.all_reduce(&mut [1], operator));
        assert_eq!(std::panic::catch_unwind(call).is_err(), rank == 1);
        group.runtime().sleep(Duration::from_secs(100));
        [group.barrier(), group.send(0, 0, &[1])].map(|result| result.unwrap_err().to_string())
    });
    assert!(errors.iter().flatten().all(|error| error.contains("operator panicked")), "{errors:?}");
}

#[test]
fn collective_fails_when_one_rank_rejected_previous_call_as_too_large() {
    run_on_nics(&start_cluster("nodes = 2"), 2, |group| {
        if group.rank() == 1 {
            assert!(matches!(group.scatter(&[0u8], usize::MAX, 0), Err(Error::Invalid(_))));
        }
        assert!(matches!(group.scatter(&[1u8, 2], 1, 0), Err(Error::Group(_))));
    });
}
