//! The locks on the resources that the driver shares with the other port's driver and the management firmware.

use lanai_protocol::intel::{SWSM_DRIVERS, SWSM_FIRMWARE};

use super::registers::Registers;
use crate::{Error, Result};

/// The bit in SW_FW_SYNC with which software claims the first port's PHY or I2C bus.
const FIRST_PHY_CLAIM: u32 = 2;

/// The offsets of a chip's lock registers.
pub(super) struct Semaphores {
    pub(super) swsm: usize,
    pub(super) sw_fw_sync: usize,
    /// The distance in bits from the software's claim on a resource to the firmware's.
    pub(super) firmware_claim_shift: u32,
}

impl Semaphores {
    /// Runs `operation` while holding this port's PHY or I2C bus.
    pub(super) fn with_phy<T>(
        &self,
        registers: &Registers,
        operation: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.with_claim(registers, FIRST_PHY_CLAIM << registers.read_port_index()?, operation)
    }

    /// Runs `operation` while holding the resource whose bit in SW_FW_SYNC is `claim`.
    pub(super) fn with_claim<T>(
        &self,
        registers: &Registers,
        claim: u32,
        operation: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let acquire_claim = || {
            registers.poll_until("the claim in SW_FW_SYNC", || {
                self.with_semaphores(registers, || {
                    let claims = registers.read(self.sw_fw_sync)?;
                    let is_free = claims & (claim | claim << self.firmware_claim_shift) == 0;
                    is_free.then(|| registers.write(self.sw_fw_sync, claims | claim)).transpose()
                })
            })
        };
        let release_claim =
            || self.with_semaphores(registers, || registers.modify(self.sw_fw_sync, claim, 0));
        acquire_or_break_lock(registers, acquire_claim, release_claim)?;
        let (result, release_result) = (operation(), release_claim());
        result.and_then(|value| release_result.map(|()| value))
    }

    /// Runs `operation` while holding both semaphores, which protect SW_FW_SYNC.
    fn with_semaphores<T>(&self, registers: &Registers, operation: impl FnOnce() -> Result<T>) -> Result<T> {
        let acquire_semaphore =
            || registers.wait_for_bits("the drivers' semaphore", self.swsm, SWSM_DRIVERS, 0);
        let release_semaphores = || registers.modify(self.swsm, SWSM_DRIVERS | SWSM_FIRMWARE, 0);
        acquire_or_break_lock(registers, acquire_semaphore, release_semaphores)?;
        let acquire_result = registers.poll_until("the firmware's semaphore", || {
            registers.modify(self.swsm, 0, SWSM_FIRMWARE)?;
            Ok(registers.has_bits(self.swsm, SWSM_FIRMWARE)?.then_some(()))
        });
        let result = acquire_result.and_then(|()| operation());
        release_semaphores().and(result)
    }
}

/// Runs `acquire`. After a timeout, assumes that a process exited while holding the lock, which no reset frees: runs
/// `release` and tries once more.
fn acquire_or_break_lock<T>(
    registers: &Registers,
    acquire: impl Fn() -> Result<T>,
    release: impl Fn() -> Result<()>,
) -> Result<T> {
    match acquire() {
        Err(error @ Error::Timeout { .. }) => {
            log::warn!(
                "{}: {error}; releasing the stale lock of a previous driver",
                registers.device().name()
            );
            release().and_then(|()| acquire())
        }
        result => result,
    }
}
