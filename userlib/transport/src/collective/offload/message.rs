//! The format of messages to the firmware's collective offload.

use lanai_protocol::MacAddr;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::collective::call::{Call, Operation};
use crate::collective::tag::MessageTag;

/// The maximum length of a chunk in bytes. It is a multiple of every built-in operand size.
pub const MAX_CHUNK_LEN: usize = 4000;
/// The maximum number of chunks that a host has outstanding.
pub const CHUNK_WINDOW: usize = 16;
/// A host sets [`OffloadHeader::confirm`] at this interval, in chunks, which bounds how far a member can lag.
pub const CONFIRM_INTERVAL: u32 = 256;
/// The response to a request that failed or has no value.
pub const NO_VALUE: u32 = u32::MAX;

/// The type of a message to the firmware.
///
/// The opcodes up to `Abort` are requests from the local host. All of those except `Start` and `Abort` have a `u32`
/// response. The remaining opcodes come from other members' firmware.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum OffloadOpcode {
    /// Returns the NIC's cluster, or [`NO_VALUE`] on a network without a timing model.
    QueryCluster = 1,
    /// Appends [`MemberEntry`] records to a group's member table. `chunk_index` holds the group's size.
    Join,
    /// Starts a chunk. The payload is the host's operand, or the root's data.
    Start,
    /// Returns the rank that a chunk is waiting for, or [`NO_VALUE`].
    QueryAwaitedRank,
    /// Ends the membership, or returns [`NO_VALUE`] if other members still depend on this one.
    Leave,
    /// Ends the membership immediately.
    Abort,
    /// A send step of the peer's schedule.
    Step,
    /// The data of a multicast step, either replicated by the switches or retransmitted by unicast.
    MulticastData,
    /// The parent in the repair tree has the multicast data, and can retransmit it.
    MulticastNotify,
    /// A child in the repair tree has the multicast data.
    MulticastAck,
    /// A child in the repair tree requests a retransmission.
    MulticastNak,
}

impl OffloadOpcode {
    pub(super) fn is_from_host(self) -> bool {
        (self as u8) < OffloadOpcode::Step as u8
    }
}

/// The header of every message to the firmware.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct OffloadHeader {
    /// An [`OffloadOpcode`].
    pub opcode: u8,
    /// Non-zero if this chunk is confirmed. It overrides [`Call::confirm`] in `tag`.
    pub confirm: u8,
    /// The sender's rank.
    pub source_rank: U16,
    /// The receiver's rank, or [`OffloadHeader::ALL_RANKS`].
    pub destination_rank: U16,
    /// The chunk's length in bytes.
    pub len: U16,
    /// The group's identifier, which is also the context ID of messages to its ports.
    pub group_id: U32,
    /// The chunk's index.
    pub chunk_index: U32,
    /// The encoded [`MessageTag`] of the call that contains the chunk.
    pub tag: [U64; 2],
}

impl OffloadHeader {
    /// The destination rank of a multicast.
    pub const ALL_RANKS: u16 = u16::MAX;

    /// Returns `call` with this chunk's length and confirmation flag.
    pub fn chunk_call(&self, call: Call) -> Call {
        Call { len: self.len.get().into(), confirm: self.confirm != 0, ..call }
    }
}

/// One entry of a group's member table.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct MemberEntry {
    /// The address of the member's adapter.
    pub node: MacAddr,
    /// The index of the member's cluster.
    pub cluster: U16,
}

/// A decoded message to the firmware.
#[derive(Clone, Copy)]
pub(super) struct OffloadMessage<'a> {
    pub(super) opcode: OffloadOpcode,
    pub(super) tag: MessageTag,
    pub(super) header: OffloadHeader,
    pub(super) payload: &'a [u8],
}

impl OffloadMessage<'_> {
    /// Returns `None` if `bytes` is shorter than a header, or if the opcode or the tag is invalid.
    pub(super) fn parse(bytes: &[u8]) -> Option<OffloadMessage<'_>> {
        let (header, payload) = OffloadHeader::read_from_prefix(bytes).ok()?;
        let opcode = OffloadOpcode::from_repr(header.opcode)?;
        let tag = MessageTag::from_words(header.tag.map(U64::get))?;
        Some(OffloadMessage { opcode, tag, header, payload })
    }
}

/// Returns whether the firmware of `rank` executes a chunk without [`OffloadOpcode::Start`] from its host.
pub fn starts_without_host(chunk_call: &Call, rank: usize) -> bool {
    chunk_call.operation == Operation::Broadcast && !chunk_call.confirm && rank != chunk_call.root
}

/// Returns whether [`OffloadOpcode::Start`] from the host of `rank` carries data.
pub fn host_supplies_data(call: &Call, rank: usize) -> bool {
    call.operation != Operation::Broadcast || rank == call.root
}

/// Returns whether the result for the host of `rank` carries data.
pub fn host_receives_result(call: &Call, rank: usize) -> bool {
    match call.operation {
        Operation::Broadcast => rank != call.root,
        Operation::Reduce => rank == call.root,
        _ => true,
    }
}
