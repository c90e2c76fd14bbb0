//! A 64-byte mailbox, whose request starts when every byte has been written, in any order.

use lanai_protocol::myri10g::bar0::MAILBOX_LEN;

pub(in crate::models) struct Mailbox {
    bytes: [u8; MAILBOX_LEN],
    /// One bit for each byte written since the last request.
    written_mask: u64,
}

impl Default for Mailbox {
    fn default() -> Mailbox {
        Mailbox { bytes: [0; MAILBOX_LEN], written_mask: 0 }
    }
}

/// Returns the mask bits of the `len` bytes at `offset` that are within the mailbox.
fn byte_mask(offset: usize, len: usize) -> u64 {
    (offset..MAILBOX_LEN).take(len).fold(0, |mask, index| mask | 1 << index)
}

impl Mailbox {
    /// If a write of `len` bytes at `offset` would overwrite an incomplete request, returns the offset of the
    /// first byte that this request lacks.
    pub(in crate::models) fn find_skipped_byte(&self, offset: usize, len: usize) -> Option<u32> {
        (self.written_mask & byte_mask(offset, len) != 0).then(|| self.written_mask.trailing_ones())
    }

    /// Stores `data` at `offset`, and returns the request if this write completes it.
    pub(in crate::models) fn write(&mut self, offset: usize, data: &[u8]) -> Option<[u8; MAILBOX_LEN]> {
        self.bytes.iter_mut().skip(offset).zip(data).for_each(|(byte, new)| *byte = *new);
        self.written_mask |= byte_mask(offset, data.len());
        (self.written_mask == u64::MAX).then(|| std::mem::take(self).bytes)
    }
}
