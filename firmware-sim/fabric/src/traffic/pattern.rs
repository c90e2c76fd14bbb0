//! Spatial traffic patterns: the distribution of each sender's destinations.

use std::str::FromStr;
use std::sync::Arc;

use fastrand::Rng;

/// A traffic pattern. Its text form is `uniform`, `permutation`, `shift:3`, `hot-spot:0.2`, `zipf:1.2` or
/// `own-zipf:1.2`, where the parameter is optional.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pattern {
    /// Every node with equal probability, including the sender.
    Uniform,
    /// A random permutation in which no node sends to itself.
    Permutation,
    /// The sender's index plus this offset, modulo the node count.
    Shift(usize),
    /// Node 0 for this fraction of the packets, and uniform for the remainder.
    HotSpot(f64),
    /// Node `k` with a probability proportional to `1 / (k + 1)^exponent`.
    Zipf(f64),
    /// Like `Zipf`, with a different ranking of the nodes for each sender.
    PerSenderZipf(f64),
}

/// An invalid pattern string.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "expected uniform, permutation, shift[:OFFSET], hot-spot[:FRACTION from 0 to 1], \
     zipf[:EXPONENT from 0 to 10] or own-zipf[:EXPONENT]"
)]
pub struct PatternError;

impl FromStr for Pattern {
    type Err = PatternError;

    fn from_str(text: &str) -> Result<Pattern, PatternError> {
        let (name, parameter) =
            text.split_once(':').map_or((text, None), |(name, value)| (name, Some(value.trim())));
        let parse_parameter = |max: f64, default: f64| {
            let value = parameter.map_or(Some(default), |text| text.parse().ok());
            value.filter(|value| (0.0..=max).contains(value))
        };
        let pattern = match &*name.to_lowercase().replace(['-', '_', ' '], "") {
            "uniform" if parameter.is_none() => Some(Pattern::Uniform),
            "permutation" if parameter.is_none() => Some(Pattern::Permutation),
            "shift" => parameter.map_or(Some(1), |offset| offset.parse().ok()).map(Pattern::Shift),
            "hotspot" => parse_parameter(1.0, 0.1).map(Pattern::HotSpot),
            "zipf" => parse_parameter(10.0, 1.0).map(Pattern::Zipf),
            "ownzipf" => parse_parameter(10.0, 1.0).map(Pattern::PerSenderZipf),
            _ => None,
        };
        pattern.ok_or(PatternError)
    }
}

/// The distribution of one sender's destinations.
#[derive(Clone, Debug)]
pub struct Destinations(Distribution);

#[derive(Clone, Debug)]
enum Distribution {
    Fixed(usize),
    Uniform {
        node_count: usize,
        hot_spot_fraction: f64,
    },
    /// The node of rank `r` is `first_node + r * stride`, modulo the node count.
    Ranked {
        cumulative_weights: Arc<[f64]>,
        first_node: usize,
        stride: usize,
    },
}

impl Pattern {
    /// Returns the destinations of each of `node_count` senders.
    pub fn assign_destinations(self, node_count: usize, rng: &mut Rng) -> Vec<Destinations> {
        let distributions = match self {
            Pattern::Uniform => return Pattern::HotSpot(0.0).assign_destinations(node_count, rng),
            Pattern::HotSpot(hot_spot_fraction) => {
                vec![Distribution::Uniform { node_count, hot_spot_fraction }; node_count]
            }
            Pattern::Shift(offset) => (0..node_count)
                .map(|node| Distribution::Fixed((node + offset % node_count) % node_count))
                .collect(),
            Pattern::Permutation => {
                // Sattolo's shuffle produces a permutation without fixed points.
                let mut permutation = Vec::from_iter(0..node_count);
                for index in (1..node_count).rev() {
                    permutation.swap(index, rng.usize(..index));
                }
                permutation.into_iter().map(Distribution::Fixed).collect()
            }
            Pattern::Zipf(exponent) => {
                let cumulative_weights = accumulate_zipf_weights(node_count, exponent);
                vec![Distribution::Ranked { cumulative_weights, first_node: 0, stride: 1 }; node_count]
            }
            Pattern::PerSenderZipf(exponent) => {
                let cumulative_weights = accumulate_zipf_weights(node_count, exponent);
                let strides =
                    Vec::from_iter((1..=node_count).filter(|&stride| are_coprime(stride, node_count)));
                let sample_ranking = |_| Distribution::Ranked {
                    cumulative_weights: cumulative_weights.clone(),
                    first_node: rng.usize(..node_count),
                    stride: strides[rng.usize(..strides.len())],
                };
                (0..node_count).map(sample_ranking).collect()
            }
        };
        distributions.into_iter().map(Destinations).collect()
    }
}

fn accumulate_zipf_weights(node_count: usize, exponent: f64) -> Arc<[f64]> {
    let add_weight = |sum: &mut f64, rank| {
        *sum += (rank as f64).powf(-exponent);
        Some(*sum)
    };
    (1..=node_count).scan(0.0, add_weight).collect()
}

fn are_coprime(a: usize, b: usize) -> bool {
    if b == 0 { a == 1 } else { are_coprime(b, a % b) }
}

impl Destinations {
    /// Creates the distribution that always selects `node`.
    pub fn fixed(node: usize) -> Destinations {
        Destinations(Distribution::Fixed(node))
    }

    /// Samples a destination node.
    pub fn sample(&self, rng: &mut Rng) -> usize {
        match self.0 {
            Distribution::Fixed(node) => node,
            Distribution::Uniform { node_count, hot_spot_fraction } => {
                if hot_spot_fraction > 0.0 && rng.f64() < hot_spot_fraction {
                    0
                } else {
                    rng.usize(..node_count)
                }
            }
            Distribution::Ranked { ref cumulative_weights, first_node, stride } => {
                let node_count = cumulative_weights.len();
                let threshold = rng.f64() * cumulative_weights[node_count - 1];
                let rank = cumulative_weights.partition_point(|&sum| sum < threshold);
                (first_node + rank * stride) % node_count
            }
        }
    }
}
