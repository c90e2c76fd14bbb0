//! The in-process back end: drivers, firmware and network in one thread, on virtual time.

mod coroutine;
mod device;
mod executor;

use std::sync::Arc;

use device::InProcessDevice;
use executor::SimExecutor;
use lanai_hal::{Device, Runtime, add_store_observer};

use crate::cluster::{Cluster, ClusterError};
use crate::emulator::Firmware;
use crate::stats::Status;

/// A cluster inside this process. It is deterministic: every run of a program has the same data and timestamps.
///
/// The emulator and the threads of [`Runtime::spawn`] run whenever the thread that created the simulation waits or
/// makes an empty poll. No other OS thread may wait on its devices.
pub struct Simulation {
    executor: Arc<SimExecutor>,
    runtime: Runtime,
}

impl Simulation {
    /// Creates a simulation of `cluster` at time zero.
    ///
    /// # Errors
    ///
    /// Fails if [`Firmware::new`] does.
    pub fn new(cluster: &Cluster) -> Result<Simulation, ClusterError> {
        Firmware::new(cluster).map(Simulation::from_firmware)
    }

    /// Creates a simulation that runs `firmware`, which must not have been stepped yet.
    pub fn from_firmware(mut firmware: Firmware) -> Simulation {
        firmware.set_in_process();
        let is_strict = firmware.is_strict();
        let executor = Arc::new(SimExecutor::new(firmware));
        if is_strict {
            add_store_observer(Arc::<SimExecutor>::downgrade(&executor));
        }
        Simulation { runtime: Runtime::simulated(executor.clone()), executor }
    }

    /// Connects the lowest free function of `nic`. Dropping the device disconnects it.
    ///
    /// # Errors
    ///
    /// Fails if `nic` is out of range or has no free function, or if the device model cannot be created.
    pub fn device(&self, nic: usize) -> lanai_hal::Result<Arc<dyn Device>> {
        Ok(Arc::new(InProcessDevice::connect(self.executor.clone(), self.runtime.clone(), nic)?))
    }

    /// Returns the runtime, which provides the simulation's clock and threads.
    pub fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    /// Runs `operation` with exclusive access to the emulator. The current time is that of [`Simulation::runtime`].
    pub fn with_firmware<T>(&self, operation: impl FnOnce(&mut Firmware) -> T) -> T {
        operation(&mut self.executor.lock_firmware())
    }

    /// Returns [`Firmware::report`], or `None` during a call into the emulator. A panic hook can call this.
    pub fn try_report(&self) -> Option<String> {
        Some(self.executor.try_lock_firmware()?.report())
    }

    /// Returns the counters and violations.
    pub fn status(&self) -> Status {
        self.with_firmware(|firmware| firmware.status())
    }
}

impl Drop for Simulation {
    /// Runs the ready threads, so that those that were stopped but not joined release their resources.
    fn drop(&mut self) {
        self.executor.run_ready_tasks();
    }
}
