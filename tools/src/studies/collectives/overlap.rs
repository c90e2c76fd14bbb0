//! The interaction of collectives with computation on the hosts.

use std::time::Duration;

use lanai::ranks;
use lanai_userlib::GroupOptions;
use lanai_userlib::group::Operation;

use super::methods::{BROADCAST_1_KIB, HOST_TREE, MULTICAST, Method, NIC_TREE, build_cluster};
use crate::error::Result;
use crate::report::Row;
use crate::studies::collective_trial::{Trial, get_elapsed_us, time_trials, verify_results};
use crate::studies::output::{MarkdownTable, Study};

const PROFILE: &str = "atm";
const RANK_COUNT: usize = 16;
/// The root of the largest subtree of a binomial tree.
const BUSY_RANK: usize = RANK_COUNT / 2;
const BUSY_TIME: Duration = Duration::from_millis(5);

/// Reports how much later the other ranks finish a broadcast when an interior rank calls it late.
pub(super) fn report_busy_host(study: &mut Study) -> Result<()> {
    const TREE_METHODS: [Method; 3] = [HOST_TREE, NIC_TREE, MULTICAST];
    let cluster = build_cluster(PROFILE, RANK_COUNT)?;
    let mut phases =
        ranks::run_phases(&cluster, RANK_COUNT, 2 * TREE_METHODS.len(), |group, phase_index| {
            if phase_index % 2 == 1 && group.rank() == BUSY_RANK {
                group.runtime().spend(BUSY_TIME);
            }
            TREE_METHODS[phase_index / 2].to_trial(BROADCAST_1_KIB).run(group)
        })?;
    verify_results(&phases)?;
    for phase in &mut phases {
        phase.times.remove(BUSY_RANK);
    }
    let mut table = MarkdownTable::new("Method | All idle | One busy");
    for (method, pair) in TREE_METHODS.iter().zip(phases.chunks(2)) {
        let (idle_us, busy_us) = (get_elapsed_us(&pair[0]), get_elapsed_us(&pair[1]));
        table.add_row(&format!("{} | {idle_us:.1} | {busy_us:.1}", method.name));
        study.print_row(&Row::new("busy-host-delay", busy_us - idle_us, "us").with("way", method.name))?;
    }
    study.append_summary(&format!(
        "## A busy interior host\n\nRank {BUSY_RANK} of {RANK_COUNT} computes for {BUSY_TIME:?} before it \
         calls a broadcast of 1 KiB on ATM. The table has the microseconds until the last of the other ranks \
         finishes.\n\n{table}"
    ))
}

/// Reports how much of a large all-reduce overlaps with an equally long computation.
pub(super) fn report_overlap(study: &mut Study) -> Result<()> {
    let cluster = build_cluster(PROFILE, RANK_COUNT)?;
    let trial = Trial {
        operation: Operation::AllReduce,
        size_bytes: 64 << 10,
        root: 0,
        options: GroupOptions::default(),
    };
    let collective_us = time_trials(&cluster, RANK_COUNT, vec![trial])?[0];
    let compute_time = Duration::from_secs_f64(collective_us / 1e6);
    let phases = ranks::run_phases(&cluster, RANK_COUNT, 2, move |group, phase_index| {
        if phase_index == 0 {
            let is_correct = trial.run(group)?;
            group.runtime().spend(compute_time);
            return Ok(is_correct);
        }
        let handle = group.start(move |group| trial.run(group));
        group.runtime().spend(compute_time);
        handle.wait()
    })?;
    verify_results(&phases)?;
    let (blocking_us, nonblocking_us) = (get_elapsed_us(&phases[0]), get_elapsed_us(&phases[1]));
    let overlap_percent = 100.0 * (blocking_us - nonblocking_us) / collective_us;
    study.print_row(&Row::new("overlap", overlap_percent, "%"))?;
    study.append_summary(&format!(
        "## Overlap\n\nAn all-reduce of 64 KiB among {RANK_COUNT} ranks on ATM takes {collective_us:.0} us. \
         With an equally long computation, the blocking call takes {blocking_us:.0} us and the non-blocking call \
         {nonblocking_us:.0} us, an overlap of {overlap_percent:.0}%. In virtual time, threads do not compete for \
         processors."
    ))
}
