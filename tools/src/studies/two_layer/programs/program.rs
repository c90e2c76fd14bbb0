//! The interface between the study and its programs.

use std::ops::Range;
use std::time::Duration;

use lanai_userlib::group::{Algorithm, Element};
use lanai_userlib::{Group, GroupOptions, Result};

/// One rank's elements of a program's result, each with its index.
pub(crate) type PartialResult = Vec<(usize, f64)>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub(crate) enum Variant {
    /// Topology-unaware, with binomial trees for collectives.
    Plain,
    /// Topology-unaware, with a separate send to each rank for collectives.
    PlainDirect,
    /// Topology-aware.
    Aware,
}

pub(crate) struct Program {
    pub(crate) name: &'static str,
    /// A description of the topology-aware variant, if there is one.
    pub(crate) optimization: Option<&'static str>,
    /// The assumed compute time of one `work_unit`.
    pub(crate) unit_cost: Duration,
    pub(crate) work_unit: &'static str,
    /// Computes the whole result for a seed and a rank count, on one thread and without messages.
    pub(crate) run_sequential: fn(u64, usize) -> Vec<f64>,
    pub(super) run_parallel: fn(&RankContext<'_>) -> Result<PartialResult>,
}

impl Program {
    /// Returns the variants to run. Without a topology-aware variant there is no gain, and so no second baseline.
    pub(crate) fn variants(&self) -> &'static [Variant] {
        match self.optimization {
            Some(_) => &[Variant::Plain, Variant::PlainDirect, Variant::Aware],
            None => &[Variant::Plain],
        }
    }

    pub(crate) fn run(&self, group: &Group, variant: Variant, seed: u64) -> Result<PartialResult> {
        let algorithm = Some(match variant {
            Variant::Plain => Algorithm::Tree,
            Variant::PlainDirect => Algorithm::Direct,
            Variant::Aware => Algorithm::TwoLayer,
        });
        group.set_options(GroupOptions { algorithm, confirm: false, ..group.options() });
        (self.run_parallel)(&RankContext {
            group,
            rank: group.rank(),
            rank_count: group.size(),
            is_topology_aware: variant == Variant::Aware,
            seed,
            timeout: group.options().timeout,
            unit_cost: self.unit_cost,
        })
    }
}

/// Returns whether the ranks' `results` together equal `expected`, apart from rounding.
pub(crate) fn matches_expected(results: &[PartialResult], expected: &[f64]) -> bool {
    let mut elements = results.concat();
    elements.sort_by_key(|&(index, _)| index);
    let is_close = |value: f64, expected: f64| (value - expected).abs() <= 1e-9 * expected.abs().max(1.0);
    elements.iter().map(|&(index, _)| index).eq(0..expected.len())
        && elements.iter().all(|&(index, value)| is_close(value, expected[index]))
}

/// Returns the indices that `rank` owns when `item_count` items are divided evenly among `rank_count` ranks.
pub(super) fn partition_range(item_count: usize, rank: usize, rank_count: usize) -> Range<usize> {
    item_count * rank / rank_count..item_count * (rank + 1) / rank_count
}

/// The parameters of one rank's run.
pub(super) struct RankContext<'a> {
    pub(super) group: &'a Group,
    pub(super) rank: usize,
    pub(super) rank_count: usize,
    pub(super) is_topology_aware: bool,
    pub(super) seed: u64,
    pub(super) timeout: Duration,
    unit_cost: Duration,
}

impl RankContext<'_> {
    /// Advances virtual time by the cost of `unit_count` units of work.
    pub(super) fn simulate_work(&self, unit_count: usize) {
        self.group.runtime().spend(self.unit_cost * unit_count as u32);
    }

    pub(super) fn receive<T: Element>(&self, source: usize, tag: u32) -> Result<Vec<T>> {
        Ok(self.group.receive(Some(source), Some(tag), self.timeout)?.data)
    }

    /// Returns the indices among `item_count` items that this rank owns.
    pub(super) fn local_range(&self, item_count: usize) -> Range<usize> {
        partition_range(item_count, self.rank, self.rank_count)
    }

    /// Returns all ranks at the site of `rank`.
    pub(super) fn site_ranks(&self, rank: usize) -> &[usize] {
        &self.group.clusters()[self.group.cluster_of(rank)]
    }
}
