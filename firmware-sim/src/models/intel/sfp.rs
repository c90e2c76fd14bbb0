//! The 82599's SFP+ module: a passive copper cable, whose identification EEPROM is an I2C target.

const WRITE_ADDRESS: u8 = 0xa0;
const READ_ADDRESS: u8 = 0xa1;

/// Returns the byte at `offset` of the identification EEPROM, as SFF-8472 defines it.
fn read_identification(offset: u8) -> u8 {
    match offset {
        0 => 0x03,  // an SFP or SFP+ module
        2 => 0x21,  // a copper pigtail
        8 => 0x04,  // a passive cable
        12 => 0x67, // 10.3 GBd
        _ => 0,
    }
}

/// The meaning of the byte that is being transferred.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    /// The module ignores the bus until the next start condition.
    #[default]
    Idle,
    Address,
    Offset,
    Read,
}

#[derive(Default)]
pub(super) struct SfpModule {
    phase: Phase,
    /// The number of clock pulses in the current byte. The ninth is the acknowledgement.
    pulse_count: u8,
    received_byte: u8,
    offset: u8,
    is_pulling_data_low: bool,
    is_clock_low: bool,
    is_data_low: bool,
}

impl SfpModule {
    /// Sets the levels of the NIC's outputs, and returns the resulting level of the data line.
    pub(super) fn set_outputs(&mut self, clock: bool, data: bool) -> bool {
        match (!self.is_clock_low, clock) {
            (true, true) if data == self.is_data_low => {
                self.phase = if data { Phase::Idle } else { Phase::Address };
                (self.pulse_count, self.is_pulling_data_low) = (0, false);
            }
            (false, true) => self.sample_data(data && !self.is_pulling_data_low),
            (true, false) => self.drive_data(),
            _ => {}
        }
        (self.is_clock_low, self.is_data_low) = (!clock, !data);
        data && !self.is_pulling_data_low
    }

    fn sample_data(&mut self, data: bool) {
        self.pulse_count += 1;
        if self.pulse_count <= 8 {
            self.received_byte = self.received_byte << 1 | u8::from(data);
        } else if data {
            self.phase = Phase::Idle;
        }
    }

    fn drive_data(&mut self) {
        self.pulse_count %= 9;
        self.is_pulling_data_low = match (self.phase, self.pulse_count) {
            (Phase::Address, 8) => {
                self.phase = match self.received_byte {
                    WRITE_ADDRESS => Phase::Offset,
                    READ_ADDRESS => Phase::Read,
                    _ => Phase::Idle,
                };
                self.phase != Phase::Idle
            }
            (Phase::Offset, 8) => {
                (self.offset, self.phase) = (self.received_byte, Phase::Idle);
                true
            }
            (Phase::Read, 8) => {
                self.offset = self.offset.wrapping_add(1);
                false
            }
            (Phase::Read, bit) => read_identification(self.offset) & 0x80 >> bit == 0,
            _ => false,
        };
    }
}
