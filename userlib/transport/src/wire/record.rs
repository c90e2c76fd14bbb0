//! Records: the encoding of small messages, several of which share one ring entry and one packet as a *batch*.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Maximum length of a VI message that is sent as a [`Record`].
pub const MAX_RECORD_PAYLOAD: usize = 512;
/// Length of the header of a [`Record`].
pub const HEADER_LEN: usize = 8;

const HAS_IMMEDIATE: u64 = 1 << 16;

/// One VI message in an [`Opcode::PackedSend`](crate::Opcode::PackedSend) batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record<'a> {
    /// The immediate data.
    pub immediate: Option<u32>,
    /// The message.
    pub payload: &'a [u8],
}

/// Returns the header of a [`Record`] with `payload_len` bytes.
#[inline]
pub fn encode_header(payload_len: usize, immediate: Option<u32>) -> [u8; HEADER_LEN] {
    let immediate_bits = immediate.map_or(0, |data| HAS_IMMEDIATE | u64::from(data) << 32);
    (payload_len as u64 | immediate_bits).to_le_bytes()
}

/// Removes the first record from `batch`. Returns `None`, and leaves `batch` unchanged, if no complete record remains.
#[inline]
pub fn take_record<'a>(batch: &mut &'a [u8]) -> Option<Record<'a>> {
    let (header, remaining) = batch.split_first_chunk()?;
    let header = u64::from_le_bytes(*header);
    let (payload, remaining) = remaining.split_at_checked(usize::from(header as u16))?;
    *batch = remaining;
    Some(Record { immediate: (header & HAS_IMMEDIATE != 0).then_some((header >> 32) as u32), payload })
}

/// The type of the body that follows a [`PortHeader`]. Request identifiers and lengths are little-endian `u64`s.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum PortKind {
    /// A complete message.
    Eager = 1,
    /// The start of a rendezvous: the sender's request identifier and the message length.
    ReadyToSend,
    /// The sender's request identifier and a complete message. The receiver responds with [`ControlKind::Delivered`].
    ConfirmedEager,
    /// A [`ReadyToSend`](Self::ReadyToSend) whose receiver sends [`ControlKind::Delivered`] after the last chunk.
    ConfirmedReadyToSend,
}

/// A matching domain. Channels separate the library's messages from the application's, so that no tag or context
/// identifier is reserved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Channel {
    /// The application's messages.
    Application,
    /// The handshake that forms a group.
    Bootstrap,
    /// Messages of collective operations, including the responses of the NIC's collective offload.
    Collective,
    /// Point-to-point messages between the members of a group.
    GroupMessage,
}

impl Channel {
    /// All channels, in the order of their discriminants.
    pub const ALL: [Channel; 4] =
        [Channel::Application, Channel::Bootstrap, Channel::Collective, Channel::GroupMessage];
}

/// The header of each record in a datagram between ports. Optional remote data follows it, and then the body.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct PortHeader {
    /// Body length in bytes.
    pub len: U16,
    /// A [`PortKind`].
    pub kind: u8,
    flags: u8,
    /// The matching context of the message.
    pub context_id: U32,
    /// The tag of the message.
    pub tag: U64,
}

impl PortHeader {
    const HIGH_PRIORITY: u8 = 1;
    const HAS_DATA: u8 = 2;
    const CHANNEL_SHIFT: u32 = 6;

    /// Returns the header for a body of `len` bytes on [`Channel::Application`].
    #[inline]
    pub fn new(
        kind: PortKind,
        len: usize,
        context_id: u32,
        tag: u64,
        is_high_priority: bool,
        has_data: bool,
    ) -> PortHeader {
        PortHeader {
            len: (len as u16).into(),
            kind: kind as u8,
            flags: (u8::from(is_high_priority) * Self::HIGH_PRIORITY) | (u8::from(has_data) * Self::HAS_DATA),
            context_id: context_id.into(),
            tag: tag.into(),
        }
    }

    /// Sets the channel of a header that [`new`](Self::new) returned.
    #[inline]
    #[must_use]
    pub fn with_channel(self, channel: Channel) -> PortHeader {
        PortHeader { flags: self.flags | (channel as u8) << Self::CHANNEL_SHIFT, ..self }
    }

    /// Returns the channel of the message.
    #[inline]
    pub fn channel(&self) -> Channel {
        Channel::ALL[usize::from(self.flags >> Self::CHANNEL_SHIFT)]
    }

    /// Returns whether the message has high priority.
    #[inline]
    pub fn is_high_priority(&self) -> bool {
        self.flags & Self::HIGH_PRIORITY != 0
    }

    /// Returns whether 8 bytes of remote data follow the header.
    #[inline]
    pub fn has_data(&self) -> bool {
        self.flags & Self::HAS_DATA != 0
    }
}

/// The type of a [`ControlRecord`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum ControlKind {
    /// A request for one chunk of a rendezvous message. `flag` is set for the last chunk.
    ClearToSend,
    /// The message of a confirmed send is in the receiver's memory.
    Delivered,
    /// The sender's side of a request has failed. `flag` is set if its port has closed.
    Abort,
    /// `flag` is set if the target port must use the rendezvous protocol for eager-sized messages too.
    SetThrottle,
    /// The source port is waiting for the target port. `flag` repeats the last [`SetThrottle`](Self::SetThrottle) that
    /// the source port received.
    Keepalive,
}

/// A record between ports that is not matched against receives. It is sent in
/// [`Opcode::PortControl`](crate::Opcode::PortControl) packets.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ControlRecord {
    /// A [`ControlKind`].
    pub kind: u8,
    /// Zero or one. Each [`ControlKind`] defines its meaning.
    pub flag: u8,
    /// Index of the requested chunk in its message.
    pub chunk_index: U16,
    /// Length of the requested chunk, in bytes.
    pub len: U32,
    /// Key of the sink buffer for the requested chunk.
    pub sink_key: U32,
    /// Identifier of the request at the target port.
    pub target_request: U64,
    /// Identifier of the request at the source port.
    pub source_request: U64,
}

impl ControlRecord {
    /// Returns a record with `kind` and `flag`, whose other fields are zero.
    #[inline]
    pub fn new(kind: ControlKind, flag: bool) -> ControlRecord {
        ControlRecord { kind: kind as u8, flag: flag.into(), ..ControlRecord::default() }
    }
}
