//! Encoding and decoding of the records that ports exchange.

use lanai_hal::Span;
use lanai_transport::record::{Channel, ControlKind, ControlRecord, PortHeader as Header, PortKind as Kind};

use super::address::PortAddr;
use super::message::{MAX_LEN, Message, Priority};
use crate::buffer::extent::copy_small;
use crate::ids::RequestSlot;

/// A message of up to this length is always eager, since a rendezvous would save the receiver too little memory.
const MAX_ALWAYS_EAGER_BYTES: usize = 256;

/// Returns whether a throttled sender uses rendezvous for an eager-sized message of `len` bytes on `channel`.
/// Collectives have their own flow control, and their abort messages must arrive without a receive.
#[inline]
pub(super) fn is_subject_to_throttle(channel: Channel, len: usize) -> bool {
    len > MAX_ALWAYS_EAGER_BYTES && matches!(channel, Channel::Application | Channel::GroupMessage)
}

/// Identifies a request, locally and to peers: a serial number in the high half, and a slot in the low half. The serial
/// number keeps a stale identifier from matching a later request in the same slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RequestId(pub(super) u64);

impl RequestId {
    pub(super) fn new(serial: u32, slot: RequestSlot) -> RequestId {
        RequestId(u64::from(serial) << 32 | u64::from(slot.0))
    }

    pub(super) fn slot(self) -> RequestSlot {
        RequestSlot(self.0 as u32)
    }
}

/// Builds a control record for the peer's request `target_request`.
pub(super) fn build_control_record(
    kind: ControlKind,
    flag: bool,
    target_request: RequestId,
) -> ControlRecord {
    ControlRecord { target_request: target_request.0.into(), ..ControlRecord::new(kind, flag) }
}

/// The ready-to-send (RTS) record of a rendezvous message.
#[derive(Clone, Copy, Debug)]
pub(super) struct ReadyToSend {
    pub(super) request: RequestId,
    /// Whether the sender waits for a delivery confirmation.
    pub(super) is_confirmed: bool,
}

/// The body of a record. `B` is the type of its payload.
#[derive(Clone, Copy)]
pub(super) enum Body<B> {
    /// The complete payload.
    Eager(B),
    /// The complete payload of a request that waits for a delivery confirmation.
    ConfirmedEager(RequestId, B),
    ReadyToSend(ReadyToSend),
}

impl Body<&[u8]> {
    #[inline(always)]
    fn encoded_len(self) -> usize {
        match self {
            Body::Eager(bytes) => bytes.len(),
            Body::ConfirmedEager(_, bytes) => WORD_BYTES + bytes.len(),
            Body::ReadyToSend(_) => 2 * WORD_BYTES,
        }
    }
}

const WORD_BYTES: usize = size_of::<u64>();

/// Returns the length in bytes of the record for `message` with `body`.
#[inline]
pub(super) fn record_len(message: &Message, body: Body<&[u8]>) -> usize {
    size_of::<Header>() + if message.data.is_some() { WORD_BYTES } else { 0 } + body.encoded_len()
}

/// Writes `word` at the start of `bytes`, and returns the rest.
#[inline(always)]
fn write_word(bytes: &mut [u8], word: u64) -> &mut [u8] {
    let (head, rest) = bytes.split_at_mut(WORD_BYTES);
    head.copy_from_slice(&word.to_le_bytes());
    rest
}

/// Removes a word from the start of `bytes`.
#[inline(always)]
fn take_word(bytes: &mut Span<'_>) -> Option<u64> {
    let word = u64::from_le_bytes(bytes.get(0, WORD_BYTES)?.read(0));
    *bytes = bytes.slice_from(WORD_BYTES);
    Some(word)
}

/// Writes a record of [`record_len`] bytes.
#[inline(always)]
pub(super) fn emit_record(record: &mut [u8], channel: Channel, message: &Message, body: Body<&[u8]>) {
    let kind = match body {
        Body::Eager(_) => Kind::Eager,
        Body::ConfirmedEager(..) => Kind::ConfirmedEager,
        Body::ReadyToSend(ReadyToSend { is_confirmed: false, .. }) => Kind::ReadyToSend,
        Body::ReadyToSend(ReadyToSend { is_confirmed: true, .. }) => Kind::ConfirmedReadyToSend,
    };
    let (is_high_priority, has_data) = (message.priority == Priority::High, message.data.is_some());
    let header =
        Header::new(kind, body.encoded_len(), message.context_id, message.tag, is_high_priority, has_data);
    let (head, mut rest) = record.split_at_mut(size_of::<Header>());
    head.copy_from_slice(zerocopy::IntoBytes::as_bytes(&header.with_channel(channel)));
    if let Some(data) = message.data {
        rest = write_word(rest, data);
    }
    match body {
        Body::Eager(bytes) => copy_small(rest, bytes),
        Body::ConfirmedEager(request, bytes) => write_word(rest, request.0).copy_from_slice(bytes),
        Body::ReadyToSend(ready_to_send) => {
            write_word(write_word(rest, ready_to_send.request.0), message.len as u64);
        }
    }
}

/// Removes the first record from a `datagram` of `peer`. Returns `None` if it is incomplete or malformed.
#[inline(always)]
pub(super) fn take_record<'a>(
    datagram: &mut Span<'a>,
    peer: PortAddr,
) -> Option<(Channel, Message, Body<Span<'a>>)> {
    let header: Header = datagram.get(0, size_of::<Header>())?.read(0);
    let mut rest = datagram.slice_from(size_of::<Header>());
    let data = if header.has_data() { Some(take_word(&mut rest)?) } else { None };
    let mut bytes = rest.get(0, header.len.get().into())?;
    *datagram = rest.slice_from(bytes.len());
    let (len, body) = match Kind::from_repr(header.kind)? {
        Kind::Eager => (bytes.len(), Body::Eager(bytes)),
        Kind::ConfirmedEager => {
            let request = RequestId(take_word(&mut bytes)?);
            (bytes.len(), Body::ConfirmedEager(request, bytes))
        }
        kind @ (Kind::ReadyToSend | Kind::ConfirmedReadyToSend) => {
            let request = RequestId(take_word(&mut bytes)?);
            let len = usize::try_from(take_word(&mut bytes)?).ok().filter(|len| *len <= MAX_LEN)?;
            let is_confirmed = kind == Kind::ConfirmedReadyToSend;
            (len, Body::ReadyToSend(ReadyToSend { request, is_confirmed }))
        }
    };
    let priority = if header.is_high_priority() { Priority::High } else { Priority::Low };
    let message =
        Message { peer, tag: header.tag.get(), context_id: header.context_id.get(), data, priority, len };
    Some((header.channel(), message, body))
}
