//! Identification of the module in an 82599's SFP+ cage, through the I2C pins in I2CCTL. Offsets are those of SFF-8472.

use std::time::Duration;

use lanai_protocol::intel::i82599::{
    I2CCTL, I2CCTL_CLOCK_IN, I2CCTL_CLOCK_OUT, I2CCTL_DATA_IN, I2CCTL_DATA_OUT,
};

use super::registers::Registers;
use crate::{Error, Result};

/// Half a clock period at 100 kHz.
const HALF_PERIOD: Duration = Duration::from_micros(5);
const WRITE_ADDRESS: u8 = 0xa0;
const READ_ADDRESS: u8 = 0xa1;

const IDENTIFIER_OFFSET: u8 = 0;
const IDENTIFIER_SFP: u8 = 3;
const CODES_10G_OFFSET: u8 = 3;
const CODES_1G_OFFSET: u8 = 6;
/// 1000BASE-SX, -LX and -T.
const CODES_1G_MASK: u8 = 0b1011;
const CABLE_OFFSET: u8 = 8;
const CABLE_PASSIVE: u8 = 1 << 2;
const CABLE_ACTIVE: u8 = 1 << 3;

/// The kinds of module that need different settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Module {
    /// A passive direct-attach cable.
    PassiveCable,
    /// An optical module or an active cable for 10 Gb/s.
    Limiting10G,
    /// An optical or 1000BASE-T module for 1 Gb/s only.
    Limiting1G,
}

/// Returns the kind of the module, or `None` if none responds. The caller holds the port's PHY claim.
pub(super) fn identify_module(registers: &Registers) -> Result<Option<Module>> {
    let bus = I2cBus(registers);
    // A process that exited during a transfer may have left the module driving the data line.
    bus.receive_byte()?;
    bus.send_stop()?;
    match bus.read_byte(IDENTIFIER_OFFSET)? {
        None => return Ok(None),
        Some(IDENTIFIER_SFP) => {}
        Some(other) => {
            return Err(Error::unsupported("the module's identifier", other, "3, an SFP or SFP+ module"));
        }
    }
    let Some(cable) = bus.read_byte(CABLE_OFFSET)? else { return Ok(None) };
    if cable & CABLE_PASSIVE != 0 {
        return Ok(Some(Module::PassiveCable));
    }
    let codes = bus.read_byte(CODES_10G_OFFSET)?.zip(bus.read_byte(CODES_1G_OFFSET)?);
    Ok(codes.map(|(codes_10g, codes_1g)| {
        let is_10g = cable & CABLE_ACTIVE != 0 || codes_10g >> 4 != 0 || codes_1g & CODES_1G_MASK == 0;
        if is_10g { Module::Limiting10G } else { Module::Limiting1G }
    }))
}

/// An I2C controller in software. Between bits the clock is low.
struct I2cBus<'a>(&'a Registers);

impl I2cBus<'_> {
    /// Returns the byte at `offset` in the module's EEPROM, or `None` if the module does not acknowledge.
    fn read_byte(&self, offset: u8) -> Result<Option<u8>> {
        let is_acknowledged = self.send_address(WRITE_ADDRESS)?
            && self.send_byte(offset)?
            && self.send_address(READ_ADDRESS)?;
        let byte = is_acknowledged.then(|| self.receive_byte()).transpose()?;
        self.send_stop().map(|()| byte)
    }

    /// Sends a start condition and `address`, and returns whether it was acknowledged.
    fn send_address(&self, address: u8) -> Result<bool> {
        for (clock, data) in [(false, true), (true, true), (true, false), (false, false)] {
            self.set_lines(clock, data)?;
        }
        self.send_byte(address)
    }

    fn send_stop(&self) -> Result<()> {
        [(false, false), (true, false), (true, true)]
            .into_iter()
            .try_for_each(|(clock, data)| self.set_lines(clock, data).map(drop))
    }

    /// Sends `byte`, and returns whether it was acknowledged.
    fn send_byte(&self, byte: u8) -> Result<bool> {
        self.transfer_byte(byte)?;
        Ok(!self.transfer_bit(true)?)
    }

    /// Receives a byte and does not acknowledge it, which ends the read.
    fn receive_byte(&self) -> Result<u8> {
        let byte = self.transfer_byte(u8::MAX)?;
        self.transfer_bit(true).map(|_| byte)
    }

    fn transfer_byte(&self, byte: u8) -> Result<u8> {
        (0..8)
            .rev()
            .try_fold(0, |input, bit| Ok(input << 1 | u8::from(self.transfer_bit(byte >> bit & 1 != 0)?)))
    }

    /// Drives `data` for one clock pulse, and returns the level of the data line, which the module can pull low.
    fn transfer_bit(&self, data: bool) -> Result<bool> {
        self.set_lines(false, data)?;
        let level = self.set_lines(true, data)?;
        // `data` is held after the falling edge. A change before the clock is low would be a start or stop condition.
        self.set_lines(false, data).map(|_| level)
    }

    /// Drives both lines for half a period, and returns the level of the data line.
    fn set_lines(&self, clock: bool, data: bool) -> Result<bool> {
        let clock_in = u32::from(clock) * I2CCTL_CLOCK_IN;
        self.0.write(I2CCTL, (u32::from(clock) * I2CCTL_CLOCK_OUT) | (u32::from(data) * I2CCTL_DATA_OUT))?;
        // The module may hold the clock low until it is ready.
        let lines = self.0.wait_for_bits("the I2C clock", I2CCTL, clock_in, clock_in)?;
        self.0.device().runtime().sleep(HALF_PERIOD);
        Ok(lines & I2CCTL_DATA_IN != 0)
    }
}
