//! The interface that both transport backends implement.

use std::sync::Arc;

use lanai_driver::{MacAddr, Result, Time};
use lanai_hal::{Device, Interrupt, MappedRegion};

/// The operations on a transport engine that do not go through the rings.
pub(crate) trait Backend: Send {
    /// Notifies the engine of new entries in the work ring, or of free space in the event ring.
    fn ring_doorbell(&mut self) -> Result<()>;

    /// Checks that the device works, and runs the engine if it is in this process. Returns whether that made progress.
    fn poll(&mut self) -> Result<bool>;

    /// Prepares for a sleep on the interrupt, and returns the time by which the next poll is due.
    fn prepare_to_sleep(&mut self) -> Result<Time>;

    /// Stops the engine and all its memory accesses. After an error the engine may still be running.
    fn stop(&mut self) -> Result<()>;
}

/// A running engine, and the resources through which the library uses it.
pub(crate) struct StartedBackend {
    pub(crate) backend: Box<dyn Backend>,
    pub(crate) device: Arc<dyn Device>,
    pub(crate) mac: MacAddr,
    pub(crate) rings: MappedRegion,
    pub(crate) interrupt: Interrupt,
    pub(crate) is_offloaded: bool,
}
