//! Outlier detection that preserves the steps and slope changes of a delay curve.
//!
//! A sample's *residual* is its relative distance from the [`MIN_SUPPORT`]-th closest line through two of its
//! neighbours.

use super::sample::{Sample, median, median_delay_us};

/// The number of neighbours through which lines are drawn: three on each side, where possible.
const NEIGHBOUR_COUNT: usize = 6;
/// Next to a step, only the three lines through the neighbours on the sample's own side can pass close to it.
const MIN_SUPPORT: usize = 3;
/// The maximum number of consecutive outliers that can be distinguished from a segment.
const MAX_BURST_LENGTH: usize = 5;
/// A sample with at most this residual is never an outlier.
const MIN_TOLERANCE: f64 = 0.03;
/// The maximum residual that a slope change can explain.
const MAX_SLOPE_CHANGE_RESIDUAL: f64 = 0.3;
/// The tolerance as a multiple of the median residual, which is about four standard deviations of normal noise.
const TOLERANCE_FACTOR: f64 = 10.0;
/// The first size is a warm-up if its delay exceeds those of the next two by this factor.
const WARM_UP_FACTOR: f64 = 2.0;

/// Splits `samples`, which must have strictly ascending sizes, into inliers and outliers.
pub(super) fn partition_outliers(samples: Vec<Sample>) -> (Vec<Sample>, Vec<Sample>) {
    if samples.len() < NEIGHBOUR_COUNT + 2 {
        return partition_warm_up(samples);
    }
    let residuals = Vec::from_iter((0..samples.len()).map(|index| compute_residual(&samples, index)));
    let tolerance = (TOLERANCE_FACTOR * median(&mut residuals.clone())).max(MIN_TOLERANCE);
    let (mut candidates, mut outliers) = (Vec::new(), Vec::new());
    for (index, (&sample, &residual)) in samples.iter().zip(&residuals).enumerate() {
        // In a sparse sweep, a slope change also has a large residual, but the delay remains monotonic.
        let (previous, next) =
            (samples[index.saturating_sub(1)], samples[(index + 1).min(samples.len() - 1)]);
        let is_monotonic = (previous.delay_us..=next.delay_us).contains(&sample.delay_us);
        let is_sparse = next.size_bytes / 3 >= previous.size_bytes / 2;
        let may_be_slope_change = is_monotonic && is_sparse && residual <= MAX_SLOPE_CHANGE_RESIDUAL;
        if residual > tolerance && !may_be_slope_change {
            outliers.push(sample);
        } else {
            candidates.push(sample);
        }
    }
    // Adjacent outliers have small residuals. A running median detects them, and does not change a monotonic curve.
    let mut inliers = Vec::with_capacity(candidates.len());
    for (index, &sample) in candidates.iter().enumerate() {
        let radius = MAX_BURST_LENGTH.min(index).min(candidates.len() - 1 - index);
        if sample.relative_error(median_delay_us(&candidates[index - radius..=index + radius])) > tolerance {
            outliers.push(sample);
        } else {
            inliers.push(sample);
        }
    }
    outliers.sort_unstable_by_key(|sample| sample.size_bytes);
    (inliers, outliers)
}

/// Handles a sweep with too few sizes for residuals, in which only connection setup in the first size is detectable.
fn partition_warm_up(mut samples: Vec<Sample>) -> (Vec<Sample>, Vec<Sample>) {
    let has_warm_up = matches!(&samples[..], [first, second, third, _, ..]
        if first.delay_us > WARM_UP_FACTOR * second.delay_us.max(third.delay_us));
    let outliers = samples.drain(..usize::from(has_warm_up)).collect();
    (samples, outliers)
}

fn compute_residual(samples: &[Sample], index: usize) -> f64 {
    let start = index.saturating_sub(NEIGHBOUR_COUNT / 2).min(samples.len() - NEIGHBOUR_COUNT - 1);
    let mut neighbours = samples[start..=start + NEIGHBOUR_COUNT].to_vec();
    let sample = neighbours.remove(index - start);
    let mut distances = Vec::with_capacity(NEIGHBOUR_COUNT * NEIGHBOUR_COUNT / 2);
    for (left_index, left) in neighbours.iter().enumerate() {
        for right in &neighbours[left_index + 1..] {
            let slope = (right.delay_us - left.delay_us) / (right.size_bytes - left.size_bytes) as f64;
            let expected_us = left.delay_us + slope * (sample.size_bytes as f64 - left.size_bytes as f64);
            distances.push(
                (sample.delay_us - expected_us).abs() / expected_us.min(sample.delay_us).max(f64::EPSILON),
            );
        }
    }
    *distances.select_nth_unstable_by(MIN_SUPPORT - 1, f64::total_cmp).1
}
