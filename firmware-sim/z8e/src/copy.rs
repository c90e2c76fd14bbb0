//! The copy engine and the CRC engine. Both finish within the write that starts them.

use lanai_hal::Span;

use crate::fault::FaultCause;
use crate::packet::{BUFFER_FLAG, append_wrapping};
use crate::sram::Sram;

/// The bit of a length that sends the bytes to the CRC engine, so that no destination follows.
const TO_CRC: u32 = 1 << 31;

#[derive(Clone, Copy, Default)]
enum Operands {
    #[default]
    None,
    Source(u32),
    SourceAndLength(u32, u32),
}

#[derive(Default)]
pub(crate) struct CopyEngine {
    operands: Operands,
    /// The bytes of a source in the PCIe buffer.
    staged: Vec<u8>,
    crc: u32,
}

impl CopyEngine {
    /// Takes the next operand, and returns the number of bytes that this write has moved.
    #[inline(never)]
    pub(crate) fn write(
        &mut self,
        value: u32,
        sram: Sram<'_>,
        pcie_buffer: &[u8],
    ) -> Result<usize, FaultCause> {
        let (source, len, destination) = match std::mem::take(&mut self.operands) {
            Operands::None => {
                self.operands = Operands::Source(value);
                return Ok(0);
            }
            Operands::Source(source) if value & TO_CRC == 0 => {
                self.operands = Operands::SourceAndLength(source, value);
                return Ok(0);
            }
            Operands::Source(source) => (source, value & !TO_CRC, None),
            Operands::SourceAndLength(source, len) => (source, len, Some(value)),
        };
        let bytes = if source & BUFFER_FLAG == 0 {
            sram.range(source, len)?
        } else {
            self.staged.clear();
            append_wrapping(&mut self.staged, pcie_buffer, source & !7, len)?;
            Span::from(&mut self.staged[..])
        };
        match destination {
            Some(destination) => {
                copy_forwards(bytes, sram.range(destination, len)?, destination.wrapping_sub(source));
            }
            None => {
                let bytes = bytes.to_vec();
                self.update_crc(&bytes);
            }
        }
        Ok(len as usize)
    }

    /// Returns whether the next write is the first operand.
    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        matches!(self.operands, Operands::None)
    }

    pub(crate) fn crc(&self) -> u32 {
        self.crc
    }

    pub(crate) fn set_crc(&mut self, crc: u32) {
        self.crc = crc;
    }

    /// Feeds `bytes` to the reflected CRC-32, without the initial and final inversions.
    pub(crate) fn update_crc(&mut self, bytes: &[u8]) {
        let mut hasher = crc32fast::Hasher::new_with_initial(!self.crc);
        hasher.update(bytes);
        self.crc = !hasher.finalize();
    }
}

/// Copies as if byte by byte in ascending order. If `target` starts `distance` bytes into `source`, those bytes are
/// repeated, which is how the firmware fills memory.
fn copy_forwards(source: Span<'_>, target: Span<'_>, distance: u32) {
    let period = if distance == 0 { source.len() } else { source.len().min(distance as usize) };
    let mut copied_len = 0;
    while copied_len < source.len() {
        let len = (period + copied_len).min(source.len() - copied_len);
        target.slice_from(copied_len).copy_from(source.at(0, len));
        copied_len += len;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copy_forwards_equals_bytewise_copy_at_any_overlap() {
        for (target, len) in (0..40).flat_map(|target| (0..30).map(move |len| (target, len))) {
            let (mut actual, mut expected) = (Vec::from_iter(0..80u8), Vec::from_iter(0..80u8));
            (0..len).for_each(|index| expected[target + index] = expected[10 + index]);
            let memory = Span::from(&mut actual[..]);
            copy_forwards(memory.at(10, len), memory.at(target, len), (target as u32).wrapping_sub(10));
            assert_eq!(actual, expected, "{len} bytes to {target}");
        }
    }

    #[test]
    fn update_crc_gives_standard_check_value() {
        let mut engine = CopyEngine::default();
        engine.set_crc(u32::MAX);
        [&b"1234"[..], b"56789"].into_iter().for_each(|bytes| engine.update_crc(bytes));
        assert_eq!(!engine.crc(), 0xcbf4_3926);
    }
}
