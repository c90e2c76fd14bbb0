//! The operations that are submitted to a flow.

use std::num::NonZeroU32;

use lanai_transport::{Endpoint, MemoryKey, Opcode, OperationHeader};

use crate::buffer::extent::Extent;
use crate::buffer::owned::Buffer;
use crate::ids::RequestSlot;

/// What the flow's owner is told when an operation is acknowledged or fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CompletionAction {
    None,
    /// Only a failure is reported.
    ReportLoss,
    /// The operation completes this many of the owner's descriptors or records, which the owner counts in order.
    Count(u32),
    /// The operation no longer accesses the buffer of this request.
    Request(RequestSlot),
}

impl CompletionAction {
    /// Returns the single action that is equivalent to this one followed by `next`, if there is one.
    #[inline]
    pub(super) fn merge(self, next: CompletionAction) -> Option<CompletionAction> {
        match (self, next) {
            (Self::Count(count), Self::Count(next_count)) => Some(Self::Count(count + next_count)),
            (Self::None, Self::None) => Some(Self::None),
            (Self::None | Self::ReportLoss, Self::None | Self::ReportLoss) => Some(Self::ReportLoss),
            _ => None,
        }
    }
}

/// What the flow's owner is told about a record. All records of a batch have the same value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tracking {
    None,
    /// Only a failure is reported, as [`CompletionAction::ReportLoss`].
    LossOnly,
    /// Both success and failure are reported, in a [`CompletionAction::Count`].
    Counted,
}

/// The payload of a [`Transfer`].
#[derive(Clone, Copy)]
pub(crate) enum Source {
    Memory(Extent),
    /// A range of an unmapped region that a peer reads through `endpoint`. Access is checked again for each chunk.
    Region {
        key: MemoryKey,
        endpoint: Endpoint,
        offset: usize,
        len: usize,
    },
}

/// An operation other than a batch of records.
#[derive(Clone, Copy)]
pub(crate) struct Transfer {
    pub(crate) header: OperationHeader,
    pub(crate) source: Source,
    pub(crate) action: CompletionAction,
}

impl Transfer {
    #[inline]
    pub(crate) fn new(header: OperationHeader, payload: Extent) -> Transfer {
        Transfer { header, source: Source::Memory(payload), action: CompletionAction::None }
    }

    #[inline]
    pub(crate) fn without_payload(header: OperationHeader) -> Transfer {
        Transfer::new(header, Extent::EMPTY)
    }

    /// Creates an operation whose only effect is that the peer acknowledges it.
    pub(crate) fn keepalive() -> Transfer {
        Transfer::without_payload(OperationHeader::message(Opcode::Keepalive, 0))
    }

    #[inline]
    pub(crate) fn with_action(self, action: CompletionAction) -> Transfer {
        Transfer { action, ..self }
    }
}

/// An operation that the engine has not acknowledged.
pub(super) struct InFlight {
    /// Number of payload bytes that were copied into the work entry or a bounce buffer.
    pub(super) copied_len: u32,
    /// The key of the remote sink buffer, if the operation ends a reply. No valid key is 0.
    pub(super) completed_sink: Option<NonZeroU32>,
    pub(super) action: CompletionAction,
    /// Keeps the bounce buffer allocated while the engine reads it.
    pub(super) _bounce_buffer: Option<Buffer>,
}

impl InFlight {
    #[inline(always)]
    pub(super) fn for_batch(len: usize, action: CompletionAction) -> InFlight {
        InFlight { copied_len: len as u32, completed_sink: None, action, _bounce_buffer: None }
    }

    #[inline]
    pub(super) fn for_transfer(
        transfer: &Transfer,
        copied_len: usize,
        bounce_buffer: Option<Buffer>,
    ) -> InFlight {
        InFlight {
            copied_len: copied_len as u32,
            completed_sink: transfer.header.completed_sink().and_then(|key| NonZeroU32::new(key.0)),
            action: transfer.action,
            _bounce_buffer: bounce_buffer,
        }
    }
}
