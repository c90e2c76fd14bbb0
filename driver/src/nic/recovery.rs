//! Resets a failed NIC and brings it up again.

use std::sync::Arc;

use lanai_hal::lock_mutex;

use super::queue::Recovery;
use super::{Nic, SharedState};
use crate::drivers::model::start_driver;
use crate::{Error, Result};

impl Nic {
    /// Resets the NIC and brings it up again, after an error that [is recoverable](Error::is_recoverable).
    ///
    /// The settings, the filter, this queue's counters, its file descriptor and all packets stay valid.
    /// [`Nic::interrupt`] changes.
    ///
    /// # Errors
    /// As [`Nic::recover_queues`].
    pub fn recover(&mut self) -> Result<Recovery> {
        Ok(Nic::recover_queues(std::slice::from_mut(self))?.remove(0))
    }

    /// Does the same as [`Nic::recover`] for a NIC with several queues, and returns one report for each.
    ///
    /// # Errors
    /// [`Error::Invalid`] unless `queues` are exactly the queues of one NIC. If the reset or the bring-up fails,
    /// returns that error, and the call can be repeated.
    pub fn recover_queues(queues: &mut [Nic]) -> Result<Vec<Recovery>> {
        let shared = find_shared_state(queues).ok_or_else(|| {
            let expected = "all the queues of one Nic::open_queues call";
            Error::invalid_argument("the set of queues to recover", "incomplete or mixed", expected)
        })?;
        let (device, config) = (shared.device.clone(), shared.config.clone());
        let filter = lock_mutex(&shared.filter).clone();
        device.read_id()?;
        let install_driver = |queues: &mut [Nic], driver| {
            let shared = SharedState::new(&device, &config, driver, filter.clone());
            queues.iter_mut().for_each(|nic| nic.shared = shared.clone());
        };

        // Dropping the old driver stops DMA. Only then may its buffers be reused.
        install_driver(queues, None);
        for nic in queues.iter_mut() {
            let mut recovery = std::mem::take(&mut nic.pending_recovery);
            nic.queue().reclaim_buffers(&mut recovery);
            nic.pending_recovery = recovery;
        }
        match device.reset() {
            Ok(()) | Err(Error::Unsupported(_)) => {}
            Err(error) => return Err(error),
        }

        let mut pools: Vec<_> = queues.iter_mut().map(|nic| nic.queue().pool()).collect();
        let started = start_driver(&device, &config, &mut pools)?;
        let mut registration_result = Ok(());
        for (nic, (rings, interrupt)) in queues.iter_mut().zip(started.queues) {
            registration_result =
                registration_result.and(nic.poll_descriptor.replace_interrupt(&nic.interrupt, &interrupt));
            nic.queue().set_rings(rings, started.driver.capabilities());
            nic.interrupt = interrupt;
            nic.watchdog.restart();
        }
        install_driver(queues, Some(started.driver));
        registration_result?;
        queues[0].set_filter(&filter)?;
        Ok(queues.iter_mut().map(|nic| std::mem::take(&mut nic.pending_recovery)).collect())
    }
}

/// Returns the shared state of `queues`, if they are all the queues of one NIC.
fn find_shared_state(queues: &[Nic]) -> Option<&SharedState> {
    let shared = &queues.first()?.shared;
    let is_complete_set = Arc::strong_count(shared) == queues.len()
        && lock_mutex(&shared.closed_queues).is_empty()
        && queues.iter().all(|nic| Arc::ptr_eq(&nic.shared, shared));
    is_complete_set.then_some(shared)
}
