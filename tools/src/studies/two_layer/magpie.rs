//! MagPIe's comparison of topology-aware and topology-unaware collectives, on WAN links of 10 ms and 1 MB/s.
//! MagPIe is a library of MPI collectives for wide-area networks.

use std::time::Duration;

use lanai::grid::Grid;
use lanai_fabric::units::Rate;
use lanai_userlib::GroupOptions;
use lanai_userlib::group::{Algorithm, Operation};
use serde::Serialize;
use strum::VariantArray;

use crate::error::Result;
use crate::report::Row;
use crate::studies::collective_trial::{Trial, time_trials};
use crate::studies::output::{MarkdownTable, Study};
use crate::sweep::run_in_parallel;

const ALGORITHMS: [Algorithm; 5] =
    [Algorithm::Tree, Algorithm::Ring, Algorithm::TwoLayer, Algorithm::Direct, Algorithm::Doubling];
/// A typical root: it is not the first rank of its site, so a ring that starts at it leaves the site and re-enters it.
const ROOT: usize = 11;

/// The times of one call with each algorithm.
#[derive(Debug, Serialize)]
struct CallTimes {
    operation: String,
    bytes: usize,
    tree_ms: f64,
    ring_ms: f64,
    aware_ms: f64,
    direct_ms: f64,
    doubling_ms: f64,
}

impl CallTimes {
    /// Returns the time of the fastest topology-unaware algorithm.
    fn best_unaware_ms(&self) -> f64 {
        self.direct_ms.min(self.tree_ms).min(self.ring_ms).min(self.doubling_ms)
    }
}

/// Times each operation, at a small and a large size, with every algorithm.
fn measure_calls() -> Result<Vec<CallTimes>> {
    let mut calls = Vec::new();
    for &operation in Operation::VARIANTS {
        match operation {
            Operation::Barrier => calls.push((operation, 0)),
            _ if operation.has_blocks() => calls.extend([(operation, 8), (operation, 1 << 10)]),
            _ => calls.extend([(operation, 8), (operation, 32 << 10)]),
        }
    }
    let cluster =
        Grid::default().build_cluster(Duration::from_millis(10), Rate::from_bytes_per_second(1_000_000))?;
    let times_us = run_in_parallel(&ALGORITHMS, |&algorithm| {
        let options = GroupOptions { algorithm: Some(algorithm), confirm: false, ..GroupOptions::default() };
        let trials =
            calls.iter().map(|&(operation, size_bytes)| Trial { operation, size_bytes, root: ROOT, options });
        time_trials(&cluster, cluster.nodes, trials.collect())
    })?;
    Ok(Vec::from_iter(calls.iter().enumerate().map(|(call_index, &(operation, bytes))| {
        let [tree_ms, ring_ms, aware_ms, direct_ms, doubling_ms] =
            std::array::from_fn(|algorithm_index| times_us[algorithm_index][call_index] / 1e3);
        CallTimes {
            operation: operation.to_string(),
            bytes,
            tree_ms,
            ring_ms,
            aware_ms,
            direct_ms,
            doubling_ms,
        }
    })))
}

pub(super) fn run(study: &mut Study) -> Result<()> {
    let calls = measure_calls()?;
    let mut table = MarkdownTable::new(
        "Operation | Bytes | Direct | Tree | Ring | Doubling | Topology-aware | Gain over the best",
    );
    for call in &calls {
        let times_ms = [call.direct_ms, call.tree_ms, call.ring_ms, call.doubling_ms, call.aware_ms];
        let cells = times_ms.map(|time_ms| format!("{time_ms:.1}")).join(" | ");
        let gain = call.best_unaware_ms() / call.aware_ms;
        table.add_row(&format!("{} | {} | {cells} | {gain:.2}x", call.operation, call.bytes));
    }
    type Baseline = fn(&CallTimes) -> f64;
    let baselines: [(_, Baseline); 4] = [
        ("aware-over-best", CallTimes::best_unaware_ms),
        ("aware-over-direct", |call| call.direct_ms),
        ("aware-over-tree", |call| call.tree_ms),
        ("aware-over-ring", |call| call.ring_ms),
    ];
    for (row_name, get_baseline_ms) in baselines {
        let mut gains =
            Vec::from_iter(calls.iter().map(|call| (get_baseline_ms(call) / call.aware_ms, call)));
        gains.sort_by(|a, b| a.0.total_cmp(&b.0));
        let ((max_gain, call), (median_gain, _)) = (gains[gains.len() - 1], gains[gains.len() / 2]);
        let row =
            Row::new(row_name, max_gain, "x").with("operation", &*call.operation).with("bytes", call.bytes);
        study.print_row(&row.with("median", (median_gain * 100.0).round() / 100.0))?;
    }
    study.write_csv("collectives.csv", &calls)?;
    study.append_summary(&format!(
        "## Collectives at 10 ms and 1 MB/s\n\nThe table has the milliseconds from a common start until the last rank \
         finishes, with `confirm: false` and root {ROOT}. For operations with blocks, the size is that of one block. \
         All-to-all and scan have no tree algorithm, and use recursive doubling in that column; reduce, gather and \
         scatter have no doubling algorithm, and use the tree. The gain is relative to the fastest of the four \
         topology-unaware algorithms. MagPIe reported up to 10x over MPICH.\n\n{table}"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn largest_gain_over_ring_is_small_against_best_unaware_algorithm() {
        let calls = measure_calls().unwrap();
        let compute_ring_gain = |call: &CallTimes| call.ring_ms / call.aware_ms;
        let call = calls.iter().max_by(|a, b| compute_ring_gain(a).total_cmp(&compute_ring_gain(b))).unwrap();
        assert!(compute_ring_gain(call) > 20.0 && call.best_unaware_ms() / call.aware_ms < 1.6, "{call:?}");
    }
}
