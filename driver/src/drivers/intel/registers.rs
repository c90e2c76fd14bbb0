//! Access to the registers in BAR0, and the sequences that both controllers share.

use std::sync::Arc;
use std::time::Duration;

use lanai_hal::{Bar, Device, Doorbell};
use lanai_protocol::MacAddr;
use lanai_protocol::intel::*;

use crate::Result;

const REGISTER_TIMEOUT: Duration = Duration::from_secs(1);
/// The time for which the NIC must not be read, while it resets and loads its EEPROM.
const RESET_DURATION: Duration = Duration::from_millis(20);
/// EERD's address field has 14 bits.
pub(super) const EEPROM_WORD_COUNT: u32 = 1 << 14;

#[derive(Clone)]
pub(super) struct Registers(Bar);

impl Registers {
    pub(super) fn map(device: &Arc<dyn Device>) -> Result<Registers> {
        Bar::map(device, 0).map(Registers)
    }

    pub(super) fn device(&self) -> &Arc<dyn Device> {
        self.0.device()
    }

    /// Reads `register`. No register that the driver reads can be all ones, so that value indicates a removal.
    pub(super) fn read(&self, register: usize) -> Result<u32> {
        match self.0.read(register)? {
            u32::MAX => Err(self.device().gone_error()),
            value => Ok(u32::from_le(value)),
        }
    }

    /// Returns whether any of `bits` is set in `register`.
    pub(super) fn has_bits(&self, register: usize, bits: u32) -> Result<bool> {
        Ok(self.read(register)? & bits != 0)
    }

    pub(super) fn write(&self, register: usize, value: u32) -> Result<()> {
        self.0.write(register, value.to_le())
    }

    /// Writes `words` to consecutive registers from `first_register`.
    pub(super) fn write_table(
        &self,
        first_register: usize,
        words: impl IntoIterator<Item = u32>,
    ) -> Result<()> {
        (first_register..).step_by(4).zip(words).try_for_each(|(register, word)| self.write(register, word))
    }

    /// Clears the bits `clear` and then sets the bits `set` in `register`.
    pub(super) fn modify(&self, register: usize, clear: u32, set: u32) -> Result<()> {
        self.write(register, self.read(register)? & !clear | set)
    }

    /// Waits until earlier writes have reached the NIC, and then for `delay`.
    pub(super) fn flush_and_sleep(&self, delay: Duration) -> Result<()> {
        self.read(STATUS).map(|_| self.device().runtime().sleep(delay))
    }

    /// Waits until the bits of `mask` in `register` equal `expected`, and returns the register's value.
    pub(super) fn wait_for_bits(
        &self,
        operation: &str,
        register: usize,
        mask: u32,
        expected: u32,
    ) -> Result<u32> {
        self.poll_until(operation, || Ok(Some(self.read(register)?).filter(|value| value & mask == expected)))
    }

    pub(super) fn poll_until<T>(
        &self,
        operation: &str,
        ready: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        self.device().runtime().poll_for(operation, REGISTER_TIMEOUT, ready)
    }

    /// Returns `register` as a doorbell for the data path.
    pub(super) fn doorbell(&self, register: usize) -> Result<Doorbell<u32>> {
        self.0.doorbell(register)
    }

    /// Returns the index, 0 or 1, of this function's port on the chip.
    pub(super) fn read_port_index(&self) -> Result<u32> {
        self.has_bits(STATUS, STATUS_SECOND_PORT).map(u32::from)
    }

    /// Returns the first receive address.
    pub(super) fn read_address(&self) -> Result<MacAddr> {
        let ([a, b, c, d], [e, f, ..]) = (self.read(RAL)?.to_le_bytes(), self.read(RAH)?.to_le_bytes());
        Ok(MacAddr([a, b, c, d, e, f]))
    }

    /// Reads the EEPROM through the chip's register `eerd`.
    pub(super) fn read_eeprom_word(&self, eerd: usize, word_index: u32) -> Result<u16> {
        self.write(eerd, (word_index % EEPROM_WORD_COUNT) << EERD_ADDRESS_SHIFT | EERD_START)?;
        Ok((self.wait_for_bits("the EEPROM read", eerd, EERD_DONE, EERD_DONE)? >> EERD_DATA_SHIFT) as u16)
    }

    /// Blocks new DMA requests, and returns whether the pending ones have completed.
    pub(super) fn stop_dma(&self) -> Result<bool> {
        self.modify(CTRL, 0, CTRL_MASTER_DISABLE)?;
        let result = self.wait_for_bits("the end of DMA", STATUS, STATUS_MASTER_ACTIVE, 0);
        Ok(result.inspect_err(|error| log::debug!("{}: {error}", self.device().name())).is_ok())
    }

    /// Sets `reset_bit` in CTRL, and waits until the NIC has loaded its address from the EEPROM.
    pub(super) fn run_reset(&self, reset_bit: u32) -> Result<()> {
        self.modify(CTRL, CTRL_MASTER_DISABLE, reset_bit)?;
        self.device().runtime().sleep(RESET_DURATION);
        self.wait_for_bits("the reset", CTRL, reset_bit, 0)?;
        self.wait_for_bits("the loading of the EEPROM", RAH, RAH_VALID, RAH_VALID).map(drop)
    }
}
