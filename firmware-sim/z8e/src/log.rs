//! The firmware's text log, a ring at a fixed address in SRAM.

use crate::chip::Chip;
use crate::instruction::Width;

const RING_ADDRESS: u32 = 0x1d_c9e8;
const RING_SIZE: u32 = 8 << 10;
/// The address of the word that counts the bytes written to the ring.
const COUNT_ADDRESS: u32 = 0x1d_e9f4;

/// A position in the firmware's log. The default is the oldest line that the ring still holds.
#[derive(Default)]
pub struct LogReader {
    read_count: u32,
}

impl LogReader {
    /// Returns the complete, nonempty lines after this position, and advances past them. Bytes that are not printable
    /// ASCII are escaped.
    pub fn read_lines(&mut self, chip: &Chip) -> Vec<String> {
        let sram = chip.sram();
        let written_count = sram.load(COUNT_ADDRESS, Width::Word);
        if written_count < self.read_count {
            self.read_count = 0;
        }
        let start = self.read_count.max(written_count.saturating_sub(RING_SIZE));
        let load_byte = |count| sram.load(RING_ADDRESS + count % RING_SIZE, Width::Byte) as u8;
        let mut text: Vec<u8> = (start..written_count).map(load_byte).collect();
        text.truncate(text.iter().rposition(|byte| *byte == b'\n').map_or(0, |index| index + 1));
        self.read_count = start + text.len() as u32;
        let lines = text.split(|byte| *byte == b'\n').filter(|line| !line.is_empty());
        lines.map(|line| line.escape_ascii().to_string()).collect()
    }
}
