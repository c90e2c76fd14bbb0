//! Synthetic traffic on a network without NIC models, in virtual time.
//!
//! ```
//! use lanai_fabric::NetworkConfig;
//! use lanai_fabric::traffic::{Pattern, RunLength, Workload};
//!
//! let network = NetworkConfig::default().build(8)?;
//! let workload = Workload::symmetric(8, Pattern::Uniform, 1.0, 1024, RunLength::Packets(20_000));
//! let stats = workload.run(&network, |_| {})?;
//! assert!(stats.is_saturated && (stats.accepted_load() - 0.62).abs() < 0.02);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod backlog;
mod confidence_interval;
mod delivery_stats;
mod error;
mod measure;
mod pattern;
mod run;
mod run_stats;
mod stream;
mod warm_up;
mod workload;

pub use delivery_stats::DeliveryStats;
pub use error::TrafficError;
pub use pattern::{Destinations, Pattern, PatternError};
pub use run_stats::RunStats;
pub use stream::{Arrivals, Stream};
pub use workload::{RunLength, Workload};
