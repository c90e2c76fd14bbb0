//! The EEPROM, which a driver reads through EERD.

use lanai_protocol::intel::{EERD_ADDRESS_SHIFT, EERD_DATA_SHIFT, EERD_DONE, EERD_START};

use super::chip::Operation;
use crate::device::DeviceContext;
use crate::fault::CommandFault;

/// The word that makes the sum of itself and all earlier words `EXPECTED_SUM`.
const CHECKSUM_INDEX: u16 = 0x3f;
const EXPECTED_SUM: u16 = 0xbaba;
const ERASED: u16 = 0xffff;

pub(super) struct Eeprom {
    /// Indices and values. Other words are 0 up to the checksum, and erased after it.
    words: Vec<(u16, u16)>,
}

impl Eeprom {
    pub(super) fn new(mut words: Vec<(u16, u16)>) -> Eeprom {
        let summed_words = words.iter().filter(|(index, _)| *index < CHECKSUM_INDEX);
        let checksum = summed_words.fold(EXPECTED_SUM, |sum, (_, value)| sum.wrapping_sub(*value));
        words.push((CHECKSUM_INDEX, checksum));
        Eeprom { words }
    }

    fn read_word(&self, index: u16) -> u16 {
        let default = if index < CHECKSUM_INDEX { 0 } else { ERASED };
        self.words.iter().find(|word| word.0 == index).map_or(default, |word| word.1)
    }

    /// Returns the value of EERD after a write of `request`.
    pub(super) fn execute_read(&self, context: &DeviceContext, request: u32) -> u32 {
        let address_field = request & 0xffff & !(EERD_START | EERD_DONE);
        if request & EERD_START == 0 {
            return address_field;
        }
        let word = match Operation::EepromRead.start(context) {
            None => self.read_word((address_field >> EERD_ADDRESS_SHIFT) as u16),
            Some(CommandFault::Fail) => ERASED,
            Some(CommandFault::Ignore) => return address_field | EERD_START,
        };
        u32::from(word) << EERD_DATA_SHIFT | address_field | EERD_DONE
    }
}
