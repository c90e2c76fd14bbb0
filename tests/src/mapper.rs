//! Runs the network mapper on an emulated NIC.
//!
//! ```
//! use lanai_harness::{Backend, Setup, mapper};
//!
//! let testbed = Setup::from_file("network.topology = 'mesh:2x2'").start(Backend::InProcess);
//! let map = mapper::open(testbed.device(0))?.explore()?;
//! assert_eq!((map.nodes().count(), map.wiring.cables().len()), (4, 8));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::sync::Arc;

use lanai_driver::Result;
use lanai_driver::mapping::MapperNic;
use lanai_fabric::mapper::Mapper;
use lanai_hal::Device;

/// Initializes `device` and returns a mapper that sends its scouts (source-routed probe packets) from it.
///
/// # Errors
///
/// Fails as [`MapperNic::open`] does.
pub fn open(device: Arc<dyn Device>) -> Result<Mapper<MapperNic>> {
    MapperNic::open(device).map(Mapper::new)
}
