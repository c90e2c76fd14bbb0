//! Prediction of message delays with Kim and Lee's model.
//!
//! Without contention, the delay is a piecewise-linear function of the message size. [`DelayModel::fit`] fits that
//! function to measurements, which [`import_measurements`] reads from tables and from the output of common benchmarks.
//! On a shared link, the delay takes one of a few discrete values if the messages start simultaneously
//! ([`DelayModel::predict_simultaneous`]), and otherwise has a continuous distribution
//! ([`DelayModel::predict_scattered`]).
//!
//! ```
//! use lanai_fabric::predict::{DelayModel, ImportOptions, import_measurements};
//!
//! let table = "bytes,us\n0,5\n100,6\n200,7\n1000,30\n2000,35\n3000,40\n";
//! let measurements = import_measurements(table, &ImportOptions::default())?;
//! let model = DelayModel::fit(&measurements.samples, 4)?.model;
//! assert_eq!(model.segments().len(), 2);
//! assert!((model.delay_us(2500) - 37.5).abs() < 1e-6);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod contention;
mod cross_validation;
mod fit;
mod import;
mod model;
mod outliers;
mod packet_format;
mod round_robin;
mod sample;

pub use contention::{DelayPercentiles, DelayPrediction, ModelWarning, Stream, UnroutableStream};
pub use cross_validation::CrossValidation;
pub use fit::{Fit, FitError, MAX_SEGMENTS};
pub use import::{
    DecimalMark, ImportError, ImportErrorKind, ImportOptions, Measurements, TimeUnit, import_measurements,
};
pub use model::{DelayModel, ModelError, Segment};
pub use packet_format::PacketFormat;
pub use sample::{RelativeErrors, Sample, median};
