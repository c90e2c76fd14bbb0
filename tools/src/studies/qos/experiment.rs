//! The runs of the QoS study, and statistics over their seeds.

use std::time::Duration;

use lanai_fabric::ChannelPolicy;
use lanai_fabric::traffic::{DeliveryStats, RunStats};
use lanai_protocol::Class;

use super::workload::{build_network, build_workload};
use crate::error::{CommandError, Result};
use crate::sweep::run_in_parallel;

pub(super) const POLICIES: [ChannelPolicy; 3] =
    [ChannelPolicy::PerClass, ChannelPolicy::TwoPlain, ChannelPolicy::TwoOrdered];
/// The loads are the multiples of `1 / LOAD_COUNT` up to 1.
pub(super) const LOAD_COUNT: usize = 10;

/// The runs for each policy and load.
#[derive(Clone, Copy)]
pub(super) struct RunParams {
    pub(super) run_count: u64,
    /// The 97.5% quantile of Student's t with `run_count - 1` degrees of freedom.
    pub(super) t_quantile: f64,
    pub(super) duration: Duration,
}

impl RunParams {
    pub(super) const DEFAULT: RunParams =
        RunParams { run_count: 5, t_quantile: 2.776, duration: Duration::from_millis(1) };
    pub(super) const FULL: RunParams =
        RunParams { run_count: 10, t_quantile: 2.262, duration: Duration::from_millis(5) };
}

/// A quantity that is measured for each class.
#[derive(Clone, Copy, PartialEq, strum::Display)]
pub(super) enum Metric {
    #[strum(to_string = "throughput")]
    Throughput,
    #[strum(to_string = "latency-mean")]
    MeanLatency,
    #[strum(to_string = "latency-p99")]
    P99Latency,
    #[strum(to_string = "latency-worst")]
    MaxLatency,
    #[strum(to_string = "jitter")]
    Jitter,
}

impl Metric {
    pub(super) const ALL: [Metric; 5] =
        [Metric::Throughput, Metric::MeanLatency, Metric::P99Latency, Metric::MaxLatency, Metric::Jitter];

    fn evaluate(self, stats: &RunStats, class_stats: &DeliveryStats) -> f64 {
        match self {
            Metric::Throughput => stats.accepted_load_of(class_stats),
            Metric::MeanLatency => class_stats.mean_latency_us(),
            Metric::P99Latency => class_stats.latency_quantile_us(0.99),
            Metric::MaxLatency => class_stats.latency_quantile_us(1.0),
            Metric::Jitter => class_stats.jitter_us(),
        }
    }
}

/// The results of one run.
pub(super) struct RunResult {
    /// Indexed by class and then by metric.
    values: Vec<[f64; Metric::ALL.len()]>,
    /// For each class, whether its queues grew.
    saturation_flags: Vec<bool>,
    /// An order error is a packet sent while one of a higher class waited for the same virtual channel.
    order_errors_per_packet: f64,
    peak_buffer_bytes: u64,
}

impl RunResult {
    pub(super) fn value(&self, class: Class, metric: Metric) -> f64 {
        self.values[class.index()][metric as usize]
    }
}

pub(super) fn measure_run(
    policy: ChannelPolicy,
    load: f64,
    seed: u64,
    duration: Duration,
) -> Result<RunResult> {
    let network = build_network(policy)?;
    let stats =
        build_workload(&network, load, seed, duration).run(&network, |_| {}).map_err(CommandError::failed)?;
    let evaluate_metrics = |group| Metric::ALL.map(|metric| metric.evaluate(&stats, group));
    Ok(RunResult {
        values: stats.groups.iter().map(evaluate_metrics).collect(),
        saturation_flags: stats.groups.iter().map(|group| group.is_saturated).collect(),
        order_errors_per_packet: stats.order_error_count() as f64 / stats.total().packet_count as f64,
        peak_buffer_bytes: stats.peak_buffer_bytes(),
    })
}

/// A mean over the seeds, with the half width of its 95% confidence interval.
#[derive(Clone, Copy)]
pub(super) struct Estimate {
    pub(super) mean: f64,
    pub(super) half_width: f64,
}

/// The runs of one policy at one load.
pub(super) struct LoadPoint {
    pub(super) policy: ChannelPolicy,
    pub(super) load: f64,
    runs: Vec<RunResult>,
    t_quantile: f64,
}

impl LoadPoint {
    /// Estimates `metric` for `class`. A latency is NaN if the class delivered no packet in some run.
    pub(super) fn estimate(&self, class: Class, metric: Metric) -> Estimate {
        let values = self.runs.iter().map(|run| run.value(class, metric));
        let count = values.len() as f64;
        let mean = values.clone().sum::<f64>() / count;
        let variance = values.map(|value| (value - mean).powi(2)).sum::<f64>() / (count - 1.0);
        Estimate { mean, half_width: self.t_quantile * (variance / count).sqrt() }
    }

    /// Returns whether the queues of `class` grew in most of the runs.
    pub(super) fn is_saturated(&self, class: Class) -> bool {
        2 * self.runs.iter().filter(|run| run.saturation_flags[class.index()]).count() > self.runs.len()
    }

    pub(super) fn order_errors_per_packet(&self) -> f64 {
        self.runs.iter().map(|run| run.order_errors_per_packet).sum::<f64>() / self.runs.len() as f64
    }

    pub(super) fn peak_buffer_bytes(&self) -> u64 {
        self.runs.iter().map(|run| run.peak_buffer_bytes).max().unwrap_or(0)
    }
}

pub(super) struct Results {
    pub(super) params: RunParams,
    /// Ordered by policy and then by load.
    pub(super) points: Vec<LoadPoint>,
}

impl Results {
    /// Runs every policy at every load. All of them use the same seeds, which are derived from `study_seed`.
    pub(super) fn measure(params: RunParams, study_seed: u64) -> Result<Results> {
        let loads = (1..=LOAD_COUNT).map(|step| step as f64 / LOAD_COUNT as f64);
        let settings = POLICIES.into_iter().flat_map(|policy| loads.clone().map(move |load| (policy, load)));
        let seeds =
            (0..params.run_count).map(|index| study_seed.wrapping_mul(params.run_count).wrapping_add(index));
        let jobs = Vec::from_iter(
            settings.clone().flat_map(|setting| seeds.clone().map(move |seed| (setting, seed))),
        );
        let mut runs = run_in_parallel(&jobs, |&((policy, load), seed)| {
            measure_run(policy, load, seed, params.duration)
        })?;
        let points = settings.map(|(policy, load)| {
            let runs = runs.drain(..params.run_count as usize).collect();
            LoadPoint { policy, load, runs, t_quantile: params.t_quantile }
        });
        Ok(Results { params, points: points.collect() })
    }

    /// Returns the points of `policy` in ascending order of load.
    pub(super) fn points_of(&self, policy: ChannelPolicy) -> &[LoadPoint] {
        self.points.chunks(LOAD_COUNT).find(|points| points[0].policy == policy).unwrap_or_default()
    }
}
