//! The message format of the benchmarks: a sequence number at each end, and [`FILL_BYTE`] in between.

pub(crate) const FILL_BYTE: u8 = 0xa5;

#[inline(always)]
pub(crate) fn write_sequence(message: &mut [u8], sequence: u64) {
    let (sequence_bytes, len) = (sequence.to_le_bytes(), message.len());
    // Array assignments compile to single stores. Slice copies in several branches are merged into a call to memcpy.
    let Some(head) = message.first_chunk_mut() else {
        return message.copy_from_slice(&sequence_bytes[..len]);
    };
    *head = sequence_bytes;
    if let Some(tail) = message[sequence_bytes.len()..].last_chunk_mut() {
        *tail = sequence_bytes;
    }
}

/// Returns true if `message` has `size` bytes and contains `sequence`. `checks_all_bytes` also verifies the fill
/// bytes.
#[inline(always)]
pub(crate) fn is_valid(message: &[u8], sequence: u64, size: usize, checks_all_bytes: bool) -> bool {
    let sequence_bytes = sequence.to_le_bytes();
    message.len() == size
        && match size {
            ..8 => message == &sequence_bytes[..size],
            8..16 => message[..8] == sequence_bytes,
            _ => {
                message[..8] == sequence_bytes
                    && message[size - 8..] == sequence_bytes
                    && (!checks_all_bytes || has_only_fill_bytes(&message[8..size - 8]))
            }
        }
}

/// Checks the first cache line, and compares the rest with `bytes` shifted by one cache line, so that `memcmp` does
/// the work.
fn has_only_fill_bytes(bytes: &[u8]) -> bool {
    let prefix_len = bytes.len().min(64);
    bytes[..prefix_len] == [FILL_BYTE; 64][..prefix_len]
        && bytes[prefix_len..] == bytes[..bytes.len() - prefix_len]
}
