//! Runs the same random sequence of group calls on each member. Each call must return the correct result or fail.

use std::sync::Arc;
use std::time::Duration;

use lanai_userlib::group::{Site, Sum};
use lanai_userlib::{Error, Group, GroupOptions, PortAddr, Result};

use crate::scenario::{DEFAULT_SEED_COUNT, DRAIN_TIMEOUT, NODE_COUNT, make_payload, run_scenarios};

const STEP_COUNT: u64 = 40;
const MAX_LEN: usize = 60_000;

/// Receives from `source` with many short timeouts, to check that a timed-out receive consumes no message.
fn receive_message(group: &Group, source: usize, random: &mut fastrand::Rng) -> Result<(u32, Vec<u8>)> {
    let deadline = group.runtime().now() + DRAIN_TIMEOUT;
    loop {
        match group.receive(Some(source), None, Duration::from_micros(1 << random.u32(..20))) {
            Err(Error::Timeout { .. }) if group.runtime().now() < deadline => {}
            result => return result.map(|message| (message.tag, message.data)),
        }
    }
}

fn run_random_calls(group: &Group, seed: u64) -> Result<()> {
    let rank = group.rank();
    let (mut shared_random, mut random) =
        (fastrand::Rng::with_seed(seed), fastrand::Rng::with_seed(seed ^ rank as u64));
    for step in 0..STEP_COUNT {
        let (len, root) =
            (shared_random.usize(..MAX_LEN) >> shared_random.u32(..14), shared_random.usize(..NODE_COUNT));
        let payload_of = |rank: usize| make_payload(step * NODE_COUNT as u64 + rank as u64, len);
        // A random delay makes this member a slow receiver.
        group.runtime().sleep(Duration::from_micros(1 << random.u32(..18)));
        match shared_random.u8(..3) {
            0 => {
                let mut bytes = payload_of(rank);
                group.broadcast(&mut bytes, root)?;
                assert!(bytes == payload_of(root), "step {step}: broadcast data differs from the root's");
            }
            1 => {
                let mut values = vec![step + rank as u64; len / 8];
                group.all_reduce(&mut values, Sum)?;
                let expected: u64 = (step..step + NODE_COUNT as u64).sum();
                assert!(
                    values.iter().all(|value| *value == expected),
                    "step {step}: incorrect all-reduce sum"
                );
            }
            _ => {
                let source = (rank + NODE_COUNT - 1) % NODE_COUNT;
                (0..3).try_for_each(|tag| group.send((rank + 1) % NODE_COUNT, tag, &payload_of(rank)))?;
                for tag in 0..3 {
                    let message = receive_message(group, source, &mut random)?;
                    assert!(
                        message == (tag, payload_of(source)),
                        "step {step}: expected tag {tag} and its payload, got tag {}",
                        message.0
                    );
                }
            }
        }
    }
    group.barrier()
}

#[test]
fn group_call_returns_correct_result_or_fails() {
    let failures = run_scenarios(|scenario| {
        let runtime = scenario.adapters[0].runtime().clone();
        let members =
            Vec::from_iter(scenario.adapters.iter().map(|adapter| PortAddr { node: adapter.mac(), port: 1 }));
        let (seed, site) = (scenario.random.u64(..), scenario.random.bool().then_some(Site::Card));
        let running_token = Arc::new(());
        let threads = Vec::from_iter(scenario.adapters.iter().map(|adapter| {
            let (port, members, token) = (adapter.port(1).unwrap(), members.clone(), running_token.clone());
            let run_member = move || {
                let _token = token;
                run_random_calls(
                    &Group::create(port, &members, GroupOptions { site, ..GroupOptions::default() })?,
                    seed,
                )
            };
            runtime.spawn("member", run_member).unwrap()
        }));
        scenario.sleep(Duration::from_millis(1));
        for _ in (0..200).take_while(|_| Arc::strong_count(&running_token) > 1) {
            scenario.apply_disturbance();
            scenario.sleep(Duration::from_millis(20));
        }
        scenario.restore_links();
        let errors = Vec::from_iter(
            threads.into_iter().filter_map(|thread| thread.join(10 * DRAIN_TIMEOUT).unwrap().err()),
        );
        assert!(scenario.allows_failures || errors.is_empty(), "{errors:?}");
        let has_timed_out = errors.iter().any(|error| matches!(error, Error::Timeout { .. }));
        assert!(!has_timed_out, "a member timed out instead of reporting a loss: {errors:?}");
        !errors.is_empty()
    });
    assert!(failures.len() < DEFAULT_SEED_COUNT || failures.contains(&true), "no outage made a group fail");
}
