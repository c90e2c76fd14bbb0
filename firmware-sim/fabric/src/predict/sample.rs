//! Delay measurements, and statistics of them.

/// One measured one-way delay.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sample {
    /// The message size.
    pub size_bytes: u64,
    /// The one-way delay.
    pub delay_us: f64,
}

impl Sample {
    /// Returns the absolute error of `predicted_us` as a fraction of the measured delay.
    pub fn relative_error(&self, predicted_us: f64) -> f64 {
        (predicted_us / self.delay_us - 1.0).abs()
    }

    /// Returns whether the delay is from 1 ps to about 11 days. Other values could overflow the sums of a fit.
    pub(super) fn is_plausible(&self) -> bool {
        (1e-6..=1e12).contains(&self.delay_us)
    }
}

/// A summary of relative prediction errors, as fractions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RelativeErrors {
    /// The median error.
    pub median: f64,
    /// The maximum error.
    pub max: f64,
}

impl RelativeErrors {
    /// Summarizes `errors`, or returns `None` if there are none.
    pub(super) fn summarize(errors: impl Iterator<Item = f64>) -> Option<RelativeErrors> {
        let mut errors = Vec::from_iter(errors);
        let max = errors.iter().copied().reduce(f64::max)?;
        Some(RelativeErrors { median: median(&mut errors), max })
    }
}

/// Sorts `values` and returns their median: for an even count, the mean of the two middle values.
///
/// # Panics
///
/// Panics if `values` is empty.
pub fn median(values: &mut [f64]) -> f64 {
    values.sort_unstable_by(f64::total_cmp);
    f64::midpoint(values[(values.len() - 1) / 2], values[values.len() / 2])
}

pub(super) fn median_delay_us(samples: &[Sample]) -> f64 {
    median(&mut Vec::from_iter(samples.iter().map(|sample| sample.delay_us)))
}

/// Returns one sample with the median delay for each size, in ascending order of size.
pub(super) fn merge_repeated_sizes(samples: &[Sample]) -> Vec<Sample> {
    let mut sorted = samples.to_vec();
    sorted.sort_unstable_by_key(|sample| sample.size_bytes);
    let groups = sorted.chunk_by(|a, b| a.size_bytes == b.size_bytes);
    groups.map(|group| Sample { delay_us: median_delay_us(group), ..group[0] }).collect()
}
