//! The metadata of a collective's message, which is packed into a port message's tag and remote data.

use rustc_hash::FxHashMap;

use super::call::{Algorithm, Call, Operation, Site};
use super::layout::MAX_MEMBERS;
use super::reduce::{Builtin, NumberKind, Reducer, Reduction};

/// The type of a message to a member's port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::FromRepr)]
pub enum MessageType {
    /// A schedule step of the operation itself.
    Data,
    /// An empty schedule step that [`Call::confirm`] adds for synchronization.
    Confirm,
    /// Tests that the receiver is alive and has made the same call. The payload is the waiting rank, as a `u16`.
    LivenessProbe,
    /// Reports that the group has failed. The payload is the error message.
    Abort,
    /// A chunk's result from the member's firmware. The payload is the chunk index, as a `u32`, and the data.
    Result,
    /// The firmware's response to a request. The payload is a `u32`.
    Response,
}

/// The sequence numbers of one call's messages in one direction, for each rank and message type.
///
/// A flow that times out during an outage drops its queued messages. The sequence number prevents a later message
/// from being accepted in place of a dropped one.
#[derive(Default)]
pub struct SequenceCounters(FxHashMap<(usize, MessageType), u16>);

impl SequenceCounters {
    /// Returns the next sequence number without consuming it.
    pub fn peek(&self, rank: usize, message_type: MessageType) -> u16 {
        self.0.get(&(rank, message_type)).copied().unwrap_or(0)
    }

    /// Returns the next sequence number and increments the counter.
    #[inline]
    pub fn advance(&mut self, rank: usize, message_type: MessageType) -> u16 {
        let counter = self.0.entry((rank, message_type)).or_default();
        let sequence = *counter;
        *counter = (sequence + 1) % (1 << MessageTag::SEQUENCE_BITS);
        sequence
    }

    /// Resets all counters for a new call.
    pub fn clear(&mut self) {
        self.0.clear();
    }
}

/// The decoded tag and remote data of a collective's message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MessageTag {
    /// The number of collective calls that the group made before this one.
    pub call_index: u32,
    /// The message type.
    pub message_type: MessageType,
    /// The number from [`SequenceCounters`] for a schedule step, and 0 for other messages.
    pub sequence: u16,
    /// The sender's call.
    pub call: Call,
}

impl MessageTag {
    /// The width of each field of the tag word, starting at the least significant bit.
    const FIELD_BITS: [u32; 10] = [3, 4, 3, 1, 1, 1, 4, 3, 12, 32];
    /// The remote data word holds, from the least significant bit, the root, the sequence number and the length.
    const ROOT_BITS: u32 = MAX_MEMBERS.ilog2();
    const SEQUENCE_BITS: u32 = 11;

    /// Encodes the tag word and the remote data word.
    #[inline]
    pub fn to_words(&self) -> [u64; 2] {
        let Call { operation, algorithm, site, root, len, reduction, confirm } = self.call;
        let (kind, reducer) =
            reduction.builtin.map_or((0, 0), |builtin| (builtin.kind as u64 + 1, builtin.reducer as u64));
        let fields = [
            self.message_type as u64,
            operation as u64,
            algorithm as u64,
            site as u64,
            confirm.into(),
            reduction.commutes.into(),
            kind,
            reducer,
            reduction.width as u64,
            self.call_index.into(),
        ];
        let tag = fields.iter().zip(Self::FIELD_BITS).rev().fold(0, |tag, (field, bits)| tag << bits | field);
        let len_and_sequence = (len as u64) << Self::SEQUENCE_BITS | u64::from(self.sequence);
        [tag, len_and_sequence << Self::ROOT_BITS | root as u64]
    }

    /// Decodes the output of [`to_words`](Self::to_words). Returns `None` if a field has an invalid value.
    #[inline]
    pub fn from_words([mut tag, data]: [u64; 2]) -> Option<MessageTag> {
        let [message_type, operation, algorithm, site, confirm, commutes, kind, reducer, width, call_index] =
            Self::FIELD_BITS.map(|bits| {
                let field = tag & ((1 << bits) - 1);
                tag >>= bits;
                field as usize
            });
        let reduction = match kind.checked_sub(1) {
            None if width == 0 => return None,
            None => Reduction { builtin: None, width, commutes: commutes != 0 },
            Some(kind) => {
                Builtin { kind: NumberKind::from_repr(kind)?, reducer: Reducer::from_repr(reducer)? }.into()
            }
        };
        let call = Call {
            operation: Operation::from_repr(operation)?,
            algorithm: Algorithm::from_repr(algorithm)?,
            site: Site::from_repr(site)?,
            root: (data & ((1 << Self::ROOT_BITS) - 1)) as usize,
            len: (data >> (Self::ROOT_BITS + Self::SEQUENCE_BITS)) as usize,
            reduction,
            confirm: confirm != 0,
        };
        Some(MessageTag {
            call_index: call_index as u32,
            message_type: MessageType::from_repr(message_type)?,
            sequence: (data >> Self::ROOT_BITS) as u16 % (1 << Self::SEQUENCE_BITS),
            call,
        })
    }
}
