//! The buffer in which consecutive records for one flow are coalesced into a batch. It does no I/O.

use lanai_transport::{FlowId, MAX_INLINE, Opcode};

use super::operation::{CompletionAction, Tracking};

/// The contents of a non-empty [`Coalescer`].
pub(super) struct RecordBatch<'a> {
    pub(super) flow: FlowId,
    pub(super) opcode: Opcode,
    pub(super) records: &'a [u8],
    pub(super) action: CompletionAction,
}

pub(super) struct Coalescer {
    flow: FlowId,
    opcode: Opcode,
    tracking: Tracking,
    len: usize,
    /// The length up to which records are appended. Zero while no batch is open.
    max_len: usize,
    /// Number of records with [`Tracking::Counted`].
    counted_record_count: u32,
    bytes: Box<[u8; MAX_INLINE]>,
}

impl Default for Coalescer {
    fn default() -> Coalescer {
        Coalescer {
            flow: FlowId::default(),
            opcode: Opcode::Datagram,
            tracking: Tracking::None,
            len: 0,
            max_len: 0,
            counted_record_count: 0,
            bytes: Box::new([0; MAX_INLINE]),
        }
    }
}

impl Coalescer {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Returns whether a record of `len` bytes can be appended to the open batch.
    #[inline(always)]
    pub(super) fn accepts(&self, flow: FlowId, tracking: Tracking, len: usize) -> bool {
        self.len + len <= self.max_len && self.flow == flow && self.tracking == tracking
    }

    /// Opens a batch in the empty buffer. Its first record may be longer than `max_len`.
    #[inline(always)]
    pub(super) fn open_batch(&mut self, flow: FlowId, opcode: Opcode, tracking: Tracking, max_len: usize) {
        self.flow = flow;
        self.opcode = opcode;
        self.tracking = tracking;
        self.max_len = max_len;
    }

    /// Appends a record of `len` bytes, which the caller fills. `tracking` is that of the open batch.
    #[inline(always)]
    pub(super) fn append_record(&mut self, len: usize, tracking: Tracking) -> &mut [u8] {
        let start = self.len;
        self.len += len;
        self.counted_record_count += u32::from(tracking == Tracking::Counted);
        &mut self.bytes[start..start + len]
    }

    /// Appends an uncounted record of `len` bytes, which the caller fills, if a batch is open and has the capacity.
    #[inline(always)]
    pub(super) fn try_extend(&mut self, len: usize) -> Option<&mut [u8]> {
        let record = self.bytes.get_mut(..self.max_len)?.get_mut(self.len..self.len + len)?;
        self.len += len;
        Some(record)
    }

    /// Closes the open batch and returns its contents.
    #[inline(always)]
    pub(super) fn take_batch(&mut self) -> RecordBatch<'_> {
        let action = match self.tracking {
            Tracking::None => CompletionAction::None,
            Tracking::LossOnly => CompletionAction::ReportLoss,
            Tracking::Counted => CompletionAction::Count(self.counted_record_count),
        };
        let len = std::mem::take(&mut self.len);
        self.max_len = 0;
        self.counted_record_count = 0;
        RecordBatch { flow: self.flow, opcode: self.opcode, records: &self.bytes[..len], action }
    }
}
