//! The steady-state test, which examines the backlog: the number of queued packets.
//!
//! Below capacity the backlog is stationary. At capacity it is a random walk, and grows with the square root of time;
//! a stable network in its initial transient grows no faster. Above capacity it grows linearly.

/// The number of intervals between the samples of one series.
pub(super) const INTERVAL_COUNT: usize = 64;
/// The variance is also estimated over this many intervals, in case successive changes are correlated.
const COARSE_STRIDE: usize = 8;
/// The growth score, in standard deviations, above which growth is statistically significant.
const SIGNIFICANT_GROWTH_SCORE: f64 = 3.0;
/// The lower threshold for the growth score, which applies when the run cannot be extended.
const LIKELY_GROWTH_SCORE: f64 = 1.0;
/// The minimum ratio of a series' end time to its start time for its trend to be significant.
const MIN_END_TO_START_RATIO: f64 = 1.5;

#[derive(Clone, Copy)]
struct BacklogSample {
    /// The time since the network was empty.
    seconds: f64,
    packet_count: f64,
}

/// The backlog at `INTERVAL_COUNT + 1` times.
#[derive(Clone, Default)]
pub(super) struct BacklogSeries {
    samples: Vec<BacklogSample>,
}

impl BacklogSeries {
    pub(super) fn add_sample(&mut self, seconds: f64, packet_count: f64) {
        self.samples.push(BacklogSample { seconds, packet_count });
    }

    /// Returns whether the von Neumann ratio is at least 1. Independent samples give 2, and a random walk about 0.15.
    /// At 1 or more, batches of four intervals are nearly independent.
    pub(super) fn is_steady(&self) -> bool {
        let counts = Vec::from_iter(self.samples.iter().map(|sample| sample.packet_count));
        let mean = counts.iter().sum::<f64>() / counts.len() as f64;
        let squared_deviations: f64 = counts.iter().map(|count| (count - mean).powi(2)).sum();
        let squared_changes: f64 = counts.windows(2).map(|pair| (pair[1] - pair[0]).powi(2)).sum();
        squared_changes >= squared_deviations
    }

    /// Returns whether the series is long enough, relative to the time before it, to have a significant trend.
    pub(super) fn can_show_trend(&self) -> bool {
        self.samples[INTERVAL_COUNT].seconds >= MIN_END_TO_START_RATIO * self.samples[0].seconds
    }

    pub(super) fn is_significantly_growing(&self) -> bool {
        self.can_show_trend() && self.compute_growth_score() > SIGNIFICANT_GROWTH_SCORE
    }

    pub(super) fn is_likely_growing(&self) -> bool {
        !self.is_steady() && self.compute_growth_score() > LIKELY_GROWTH_SCORE
    }

    /// Returns the increase of `backlog / sqrt(time)`, in standard deviations of that increase for a random walk.
    fn compute_growth_score(&self) -> f64 {
        let (first, last) = (self.samples[0], self.samples[INTERVAL_COUNT]);
        let duration = last.seconds - first.seconds;
        let drift = (last.packet_count - first.packet_count) / duration;
        let compute_variance_rate = |stride| {
            let samples = self.samples.iter().step_by(stride);
            let residuals = samples.clone().zip(samples.skip(1)).map(|(earlier, later)| {
                later.packet_count - earlier.packet_count - drift * (later.seconds - earlier.seconds)
            });
            residuals.map(|residual| residual.powi(2)).sum::<f64>() / duration
        };
        let variance_rate = compute_variance_rate(1).max(compute_variance_rate(COARSE_STRIDE));
        let increase = last.packet_count / last.seconds.sqrt() - first.packet_count / first.seconds.sqrt();
        increase / (2.0 * variance_rate * (1.0 - (first.seconds / last.seconds).sqrt())).sqrt()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns whether `trend`, plus random noise of up to one packet, is steady and whether it is growing.
    fn classify_trend(trend: fn(f64) -> f64) -> (bool, bool) {
        let (mut series, mut rng) = (BacklogSeries::default(), fastrand::Rng::with_seed(1));
        for seconds in (6..).take(INTERVAL_COUNT + 1).map(f64::from) {
            series.add_sample(seconds, trend(seconds) + rng.f64());
        }
        (series.is_steady(), series.is_significantly_growing())
    }

    #[test]
    fn constant_backlog_is_steady_and_linear_backlog_is_growing() {
        assert_eq!(classify_trend(|_| 100.0), (true, false));
        assert_eq!(classify_trend(|seconds| 2.0 * seconds), (false, true));
    }

    #[test]
    fn initial_transient_is_neither_steady_nor_growing() {
        assert_eq!(classify_trend(|seconds| 1000.0 * seconds.powf(0.45)), (false, false));
    }
}
