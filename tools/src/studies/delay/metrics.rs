//! The accuracy metrics of the shared-link predictions.

use lanai_fabric::predict::median;
use serde::Serialize;

use self::Statistic::{Mean, Median};
use super::measure::StartMode;

/// The relative error within which a predicted value covers a delay.
const VALUE_TOLERANCE: f64 = 0.05;
/// The margin at each end of an interval. Many delays equal the lower end, which has the error of the fit.
pub(super) const INTERVAL_TOLERANCE: f64 = 0.01;

/// One message's delay and its predictions, as a row of `shared.csv`.
#[derive(Serialize)]
pub(super) struct Observation {
    pub(super) start: StartMode,
    pub(super) streams: usize,
    pub(super) bytes: u64,
    pub(super) simulated_us: f64,
    /// The nearest of the discrete values, which is known only after the measurement.
    pub(super) nearest_predicted_us: f64,
    pub(super) divide_by_n_us: f64,
    /// The median of the discrete values, or of the predicted distribution for scattered starts.
    pub(super) predicted_median_us: f64,
    pub(super) predicted_min_us: f64,
    pub(super) predicted_max_us: f64,
    pub(super) predicted_p5_us: Option<f64>,
    pub(super) predicted_p95_us: Option<f64>,
}

impl Observation {
    fn compute_error(&self, predicted_us: f64) -> f64 {
        (predicted_us / self.simulated_us - 1.0).abs()
    }

    /// Returns 1 if `predicted_us` is within [`VALUE_TOLERANCE`] of the delay, and otherwise 0.
    fn score_value(&self, predicted_us: f64) -> f64 {
        f64::from(self.compute_error(predicted_us) <= VALUE_TOLERANCE)
    }

    /// Returns 1 if the interval contains the delay, and otherwise 0.
    fn score_interval(&self, [lower, upper]: [f64; 2]) -> f64 {
        let interval = lower * (1.0 - INTERVAL_TOLERANCE)..=upper * (1.0 + INTERVAL_TOLERANCE);
        f64::from(interval.contains(&self.simulated_us))
    }

    /// Returns the width of the interval as a fraction of the predicted median.
    fn compute_width(&self, [lower, upper]: [f64; 2]) -> f64 {
        (upper - lower) / self.predicted_median_us
    }

    fn range_us(&self) -> [f64; 2] {
        [self.predicted_min_us, self.predicted_max_us]
    }

    pub(super) fn percentile_interval_us(&self) -> [f64; 2] {
        [self.predicted_p5_us, self.predicted_p95_us].map(|delay_us| delay_us.unwrap_or(f64::NAN))
    }
}

/// A statistic of a group of observations, with the function that evaluates each of them.
#[derive(Clone, Copy)]
pub(super) enum Statistic {
    Mean(fn(&Observation) -> f64),
    Median(fn(&Observation) -> f64),
}

/// A statistic with its row name and its table heading.
pub(super) type Metric = (&'static str, &'static str, Statistic);

/// The *set* is the model's discrete delays. *Divide-by-n* gives each of n streams 1/n of the link's bandwidth.
pub(super) const VALUE_METRICS: [Metric; 5] = [
    ("set-coverage", "Set: within 5% of a value", Mean(|row| row.score_value(row.nearest_predicted_us))),
    (
        "set-error-median",
        "Set: error of nearest value",
        Median(|row| row.compute_error(row.nearest_predicted_us)),
    ),
    (
        "point-error-median",
        "Predicted median: error",
        Median(|row| row.compute_error(row.predicted_median_us)),
    ),
    ("divide-by-n-coverage", "Divide-by-n: within 5%", Mean(|row| row.score_value(row.divide_by_n_us))),
    ("divide-by-n-error-median", "Divide-by-n: error", Median(|row| row.compute_error(row.divide_by_n_us))),
];

pub(super) const INTERVAL_METRICS: [Metric; 4] = [
    ("range-coverage", "Minimum to maximum: coverage", Mean(|row| row.score_interval(row.range_us()))),
    ("range-width", "Width", Mean(|row| row.compute_width(row.range_us()))),
    (
        "p5-p95-coverage",
        "5th to 95th percentile: coverage",
        Mean(|row| row.score_interval(row.percentile_interval_us())),
    ),
    ("p5-p95-width", "Width", Mean(|row| row.compute_width(row.percentile_interval_us()))),
];

impl Statistic {
    /// Returns the statistic of `group` as a fraction.
    pub(super) fn compute(self, group: &[&Observation]) -> f64 {
        let rows = group.iter().copied();
        match self {
            Mean(evaluate) => rows.map(evaluate).sum::<f64>() / group.len() as f64,
            Median(evaluate) => median(&mut Vec::from_iter(rows.map(evaluate))),
        }
    }
}
