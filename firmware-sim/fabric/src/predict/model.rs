//! The piecewise-linear delay function, and its file format.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::sample::{RelativeErrors, Sample};

const FORMAT: &str = "lanai-delay-model";
/// Incremented only if an older reader would misinterpret a new file. Readers ignore unknown keys.
const VERSION: u32 = 1;

/// A linear function that applies from `from_bytes` up to the start of the next segment.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Segment {
    /// The smallest size to which the segment applies.
    pub from_bytes: u64,
    /// The function's value at size zero.
    pub intercept_us: f64,
    /// The function's slope.
    pub us_per_byte: f64,
}

impl Segment {
    /// Returns the function's value at `size_bytes`.
    pub fn delay_us(&self, size_bytes: u64) -> f64 {
        self.intercept_us + self.us_per_byte * size_bytes as f64
    }

    fn is_valid(&self) -> bool {
        self.us_per_byte >= 0.0
            && self.delay_us(self.from_bytes) >= 0.0
            && self.delay_us(u64::MAX).is_finite()
    }
}

/// The one-way delay as a function of the message size. `Display` and `FromStr` write and read its TOML file.
#[derive(Clone, Debug, PartialEq)]
pub struct DelayModel {
    segments: Vec<Segment>,
}

/// An invalid model or model file. Segments are numbered from 1.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum ModelError {
    #[error("{0}")]
    Syntax(#[from] toml::de::Error),
    #[error("the format is {0:?}, not {FORMAT:?}")]
    UnknownFormat(String),
    #[error("the model has version {0}, and this release reads version {VERSION}")]
    UnsupportedVersion(u32),
    #[error("the first segment must start at 0 bytes")]
    NonzeroStart,
    #[error("segment {0} does not start above the preceding segment")]
    UnorderedSegment(usize),
    #[error("segment {0} has a negative slope, or a delay that is negative or not finite")]
    InvalidSegment(usize),
}

impl DelayModel {
    /// Creates a model from `segments`.
    ///
    /// # Errors
    ///
    /// Fails unless the segments start at size 0, are in ascending order, and have finite, non-negative slopes and
    /// delays.
    pub fn new(segments: Vec<Segment>) -> Result<DelayModel, ModelError> {
        if segments.first().is_none_or(|first| first.from_bytes != 0) {
            return Err(ModelError::NonzeroStart);
        }
        if let Some(index) = segments.windows(2).position(|pair| pair[0].from_bytes >= pair[1].from_bytes) {
            return Err(ModelError::UnorderedSegment(index + 2));
        }
        match segments.iter().position(|segment| !segment.is_valid()) {
            Some(index) => Err(ModelError::InvalidSegment(index + 1)),
            None => Ok(DelayModel { segments }),
        }
    }

    /// Returns the segments in ascending order of size.
    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }

    /// Returns the predicted delay of a message of `size_bytes` without contention.
    pub fn delay_us(&self, size_bytes: u64) -> f64 {
        let index = self.segments.partition_point(|segment| segment.from_bytes <= size_bytes) - 1;
        self.segments[index].delay_us(size_bytes)
    }

    /// Returns the payload rate of the last segment with a positive slope, or `None` if there is none.
    pub fn asymptotic_bytes_per_second(&self) -> Option<f64> {
        let segment = self.segments.iter().rfind(|segment| segment.us_per_byte > 0.0)?;
        Some(1e6 / segment.us_per_byte)
    }

    /// Returns the errors of the predictions for `samples`, or `None` if there are no samples.
    pub fn evaluate(&self, samples: &[Sample]) -> Option<RelativeErrors> {
        RelativeErrors::summarize(
            samples.iter().map(|sample| sample.relative_error(self.delay_us(sample.size_bytes))),
        )
    }

    /// Returns whether `text` looks like a model file, which may still be invalid.
    pub fn is_model_file(text: &str) -> bool {
        text.lines().map(str::trim).any(|line| {
            line.starts_with("[[segment]]") || (line.starts_with("format") && line.contains(FORMAT))
        })
    }
}

/// Parsed before the rest of the file, so that a later version is reported as such whatever keys it has.
#[derive(Serialize, Deserialize)]
struct FileHeader {
    format: String,
    version: u32,
}

#[derive(Serialize, Deserialize)]
struct FileBody {
    segment: Vec<Segment>,
}

impl fmt::Display for DelayModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let header = toml::to_string(&FileHeader { format: FORMAT.into(), version: VERSION });
        let body = toml::to_string(&FileBody { segment: self.segments.clone() });
        writeln!(f, "# One-way delay in microseconds = intercept-us + us-per-byte * bytes")?;
        write!(f, "{}\n{}", header.map_err(|_| fmt::Error)?, body.map_err(|_| fmt::Error)?)
    }
}

impl FromStr for DelayModel {
    type Err = ModelError;

    fn from_str(text: &str) -> Result<DelayModel, ModelError> {
        match toml::from_str(text)? {
            FileHeader { format, .. } if format != FORMAT => Err(ModelError::UnknownFormat(format)),
            FileHeader { version: VERSION, .. } => DelayModel::new(toml::from_str::<FileBody>(text)?.segment),
            FileHeader { version, .. } => Err(ModelError::UnsupportedVersion(version)),
        }
    }
}
