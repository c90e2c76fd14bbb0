//! The event dispatcher, which selects the firmware's next handler.

/// The bit of an event definition that inverts the event.
const INVERT: u32 = 1 << 6;

/// The table of 64 events, each a test of the status register and the firmware's state word.
///
/// The firmware dispatches every few instructions, so the table is stored by input byte. A selection then takes eight
/// lookups instead of 64 tests.
pub(crate) struct Dispatcher {
    /// For each byte of the input and each of its values, the set of events whose masks that value satisfies.
    matching_events: [[u64; 256]; 8],
    inverted_events: u64,
}

fn concatenate(status: u32, state: u32) -> [u8; 8] {
    (u64::from(status) << 32 | u64::from(state)).to_le_bytes()
}

impl Dispatcher {
    /// Creates a table in which no event holds.
    pub(crate) fn new() -> Dispatcher {
        Dispatcher { matching_events: [[0; 256]; 8], inverted_events: 0 }
    }

    /// Defines the event in bits 5:0 of `definition`. It holds when the bits in both `set` masks are 1, and those in
    /// both `clear` masks are 0.
    #[cold]
    pub(crate) fn define_event(&mut self, definition: u32, masks: [u32; 4]) {
        let [status_set, status_clear, state_set, state_clear] = masks;
        let event = 1 << (definition % 64);
        let assign =
            |events: &mut u64, is_member| *events = *events & !event | if is_member { event } else { 0 };
        assign(&mut self.inverted_events, definition & INVERT != 0);
        let byte_masks =
            concatenate(status_set, state_set).into_iter().zip(concatenate(status_clear, state_clear));
        for (table, (set, clear)) in self.matching_events.iter_mut().zip(byte_masks) {
            for (events, value) in table.iter_mut().zip(0..=u8::MAX) {
                assign(events, value & set == set && value & clear == 0);
            }
        }
    }

    /// Returns the lowest-numbered event that holds, or 64 if none does.
    #[inline]
    pub(crate) fn select_event(&self, status: u32, state: u32) -> u32 {
        let lookups = self.matching_events.iter().zip(concatenate(status, state));
        let matching = lookups.fold(u64::MAX, |events, (table, value)| events & table[usize::from(value)]);
        (matching ^ self.inverted_events).trailing_zeros()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn select_event_returns_lowest_event_that_holds() {
        let mut dispatcher = Dispatcher::new();
        dispatcher.define_event(3, [0x100, 0x2, 0x8000_0000, 0x1_0000]);
        dispatcher.define_event(9 | INVERT, [0, 0, 0, 0b11]);
        dispatcher.define_event(1 | INVERT, [0; 4]);
        let inputs = [(0x100, 0x8000_0001), (0x102, 0x8000_0001), (0x100, 0x8001_0002), (0, 0x8000_0000)];
        assert_eq!(inputs.map(|(status, state)| dispatcher.select_event(status, state)), [3, 9, 9, 64]);
        dispatcher.define_event(1, [0; 4]);
        assert_eq!(dispatcher.select_event(0x100, 0x8000_0001), 1);
    }
}
