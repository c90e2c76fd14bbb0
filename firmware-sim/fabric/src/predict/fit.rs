//! Segmented least squares on relative errors.
//!
//! Dynamic programming finds the best breakpoints for each number of segments, and the Bayesian information criterion
//! selects the number. The function may be discontinuous, because a change of protocol causes a step.

use super::model::{DelayModel, ModelError, Segment};
use super::outliers::partition_outliers;
use super::sample::{Sample, merge_repeated_sizes};

/// The maximum number of segments of a fit.
pub const MAX_SEGMENTS: usize = 16;
/// Up to this many sizes, every breakpoint is a candidate. Longer sweeps use a grid of this size, and then refine it.
const MAX_GRID_POINTS: usize = 512;
const MAX_REFINEMENTS: usize = 32;
/// Relative errors below this are treated as rounding, and do not justify another segment.
const ERROR_RESOLUTION: f64 = 1e-3;
/// The parameter count of a segment in the criterion: intercept, slope, and two for the searched breakpoint.
const PARAMETERS_PER_SEGMENT: f64 = 4.0;
/// Any two samples fit a line exactly, so only sweeps with fewer sizes than this may have segments of two samples.
const MIN_DENSE_SWEEP_SIZES: usize = 32;

/// A fitted model and its input.
#[derive(Clone, Debug)]
pub struct Fit {
    /// The fitted function.
    pub model: DelayModel,
    /// The fitted samples: one for each size, with the median delay.
    pub samples: Vec<Sample>,
    /// The samples that were excluded as inconsistent with their neighbours.
    pub outliers: Vec<Sample>,
}

/// The reason for which measurements cannot be fitted.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum FitError {
    #[error("a fit needs delays for at least two different sizes, and there are {0}")]
    TooFewSizes(usize),
    #[error("the segment count {0} is not from 1 to {MAX_SEGMENTS}")]
    InvalidSegmentCount(usize),
    #[error("the delay of {} us for {} bytes is not from 1e-6 to 1e12 us", .0.delay_us, .0.size_bytes)]
    ImplausibleDelay(Sample),
    #[error(transparent)]
    Model(#[from] ModelError),
}

impl DelayModel {
    /// Fits at most `max_segments` segments to `samples`, which may be in any order and may repeat sizes.
    ///
    /// # Errors
    ///
    /// Fails if `max_segments` or a delay is out of range, or if fewer than two sizes remain without the outliers.
    pub fn fit(samples: &[Sample], max_segments: usize) -> Result<Fit, FitError> {
        if !(1..=MAX_SEGMENTS).contains(&max_segments) {
            return Err(FitError::InvalidSegmentCount(max_segments));
        }
        if let Some(&sample) = samples.iter().find(|sample| !sample.is_plausible()) {
            return Err(FitError::ImplausibleDelay(sample));
        }
        let (samples, outliers) = partition_outliers(merge_repeated_sizes(samples));
        if samples.len() < 2 {
            return Err(FitError::TooFewSizes(samples.len()));
        }
        let model = DelayModel::new(build_segments(&samples, &find_breakpoints(&samples, max_segments)))?;
        Ok(Fit { model, samples, outliers })
    }
}

/// The weighted central moments of consecutive samples, with the size as x and the delay as y. Centring avoids
/// cancellation between sizes of very different magnitude.
#[derive(Clone, Copy, Default)]
struct Moments {
    weight: f64,
    mean_x: f64,
    mean_y: f64,
    /// `xx`, `xy` and `yy` are the weighted sums of the products of the deviations from the means.
    xx: f64,
    xy: f64,
    yy: f64,
}

impl Moments {
    /// Weights each sample by the inverse square of its delay, which makes the squared errors relative.
    fn from_samples(samples: &[Sample]) -> Moments {
        let to_moments = |sample: &Sample| Moments {
            weight: sample.delay_us.powi(-2),
            mean_x: sample.size_bytes as f64,
            mean_y: sample.delay_us,
            ..Moments::default()
        };
        samples.iter().map(to_moments).fold(Moments::default(), Moments::merge)
    }

    fn merge(self, other: Moments) -> Moments {
        let weight = self.weight + other.weight;
        let other_fraction = other.weight / weight;
        let cross_weight = self.weight * other_fraction;
        let (dx, dy) = (other.mean_x - self.mean_x, other.mean_y - self.mean_y);
        Moments {
            weight,
            mean_x: self.mean_x + dx * other_fraction,
            mean_y: self.mean_y + dy * other_fraction,
            xx: self.xx + other.xx + dx * dx * cross_weight,
            xy: self.xy + other.xy + dx * dy * cross_weight,
            yy: self.yy + other.yy + dy * dy * cross_weight,
        }
    }

    /// Returns the least-squares slope, limited so that it and the delay at `from_bytes` are not negative.
    fn slope(&self, from_bytes: u64) -> f64 {
        let max_slope = 0.999 * self.mean_y / (self.mean_x - from_bytes as f64).max(0.0);
        (self.xy / self.xx).max(0.0).min(max_slope)
    }

    fn to_segment(self, from_bytes: u64) -> Segment {
        let us_per_byte = self.slope(from_bytes);
        Segment { from_bytes, intercept_us: self.mean_y - us_per_byte * self.mean_x, us_per_byte }
    }

    fn squared_error(&self, from_bytes: u64) -> f64 {
        let slope = self.slope(from_bytes);
        (self.yy - slope * (2.0 * self.xy - slope * self.xx)).max(0.0)
    }
}

/// Returns the initial `from_bytes` of a segment whose first sample is `samples[index]`.
fn get_start_bytes(samples: &[Sample], index: usize) -> u64 {
    if index == 0 { 0 } else { samples[index].size_bytes }
}

/// Returns the index of the first sample of each segment, followed by the sample count.
fn find_breakpoints(samples: &[Sample], max_segments: usize) -> Vec<usize> {
    let sample_count = samples.len();
    let mut breakpoints = vec![0, sample_count];
    for _ in 0..MAX_REFINEMENTS {
        let mut candidates =
            Vec::from_iter((0..sample_count).step_by(sample_count.div_ceil(MAX_GRID_POINTS)));
        for &index in &breakpoints {
            let offsets =
                (0..=(sample_count / MAX_GRID_POINTS + 1).ilog2()).map(|power| 1 << power).chain([0]);
            for offset in offsets {
                candidates.extend([index.saturating_sub(offset), (index + offset).min(sample_count)]);
            }
        }
        candidates.sort_unstable();
        candidates.dedup();
        let refined = select_breakpoints(samples, &candidates, max_segments);
        if refined == breakpoints || sample_count <= MAX_GRID_POINTS {
            return refined;
        }
        breakpoints = refined;
    }
    breakpoints
}

/// The best segmentation of a prefix of the samples into a given number of segments.
#[derive(Clone, Copy)]
struct Solution {
    squared_error: f64,
    /// The candidate at which the last segment starts.
    last_start: usize,
}

/// Returns the subset of the sample indices in `candidates` that minimizes the information criterion.
fn select_breakpoints(samples: &[Sample], candidates: &[usize], max_segments: usize) -> Vec<usize> {
    let min_segment_samples = if samples.len() < MIN_DENSE_SWEEP_SIZES { 2 } else { 3 };
    let blocks =
        Vec::from_iter(candidates.windows(2).map(|pair| Moments::from_samples(&samples[pair[0]..pair[1]])));

    // Indexed by the candidate at which the prefix ends, and then by the segment count.
    let unsolved = Solution { squared_error: f64::INFINITY, last_start: 0 };
    let mut solutions = vec![vec![unsolved; max_segments + 1]; candidates.len()];
    solutions[0][0].squared_error = 0.0;
    for start in 0..blocks.len() {
        let mut moments = Moments::default();
        for end in start + 1..candidates.len() {
            moments = moments.merge(blocks[end - 1]);
            if candidates[end] - candidates[start] < min_segment_samples {
                continue;
            }
            let segment_error = moments.squared_error(get_start_bytes(samples, candidates[start]));
            for segment_count in 1..=max_segments {
                let squared_error = solutions[start][segment_count - 1].squared_error + segment_error;
                if squared_error < solutions[end][segment_count].squared_error {
                    solutions[end][segment_count] = Solution { squared_error, last_start: start };
                }
            }
        }
    }

    let (sample_count, mut end) = (samples.len() as f64, blocks.len());
    let compute_criterion = |segment_count: usize| {
        let variance = solutions[end][segment_count].squared_error / sample_count + ERROR_RESOLUTION.powi(2);
        sample_count * variance.ln() + PARAMETERS_PER_SEGMENT * segment_count as f64 * sample_count.ln()
    };
    let best_count =
        (1..=max_segments).min_by(|&a, &b| compute_criterion(a).total_cmp(&compute_criterion(b)));
    let mut breakpoints = vec![samples.len()];
    for segment_count in (1..=best_count.unwrap_or(1)).rev() {
        end = solutions[end][segment_count].last_start;
        breakpoints.push(candidates[end]);
    }
    breakpoints.reverse();
    breakpoints
}

/// Fits a segment between each two `breakpoints`. In the gap between the samples of two segments, the second starts
/// at the size at which the two lines are closest.
fn build_segments(samples: &[Sample], breakpoints: &[usize]) -> Vec<Segment> {
    let mut segments: Vec<Segment> = Vec::new();
    for pair in breakpoints.windows(2) {
        let (start, end) = (pair[0], pair[1]);
        let mut segment =
            Moments::from_samples(&samples[start..end]).to_segment(get_start_bytes(samples, start));
        if let Some(previous) = segments.last() {
            let intersection =
                (segment.intercept_us - previous.intercept_us) / (previous.us_per_byte - segment.us_per_byte);
            let from_bytes =
                (intersection.ceil() as u64).clamp(samples[start - 1].size_bytes + 1, segment.from_bytes);
            if segment.delay_us(from_bytes) > 0.0 {
                segment.from_bytes = from_bytes;
            }
        }
        segments.push(segment);
    }
    segments
}
