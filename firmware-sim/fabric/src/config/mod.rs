//! The `[network]` table of the cluster file, and the construction of a network from it.

mod build;
mod error;
mod tables;

pub use error::{ConfigError, ConfigErrorKind};
pub use tables::{CableConfig, NetworkConfig, RouteConfig, WideAreaConfig};
