//! Opcodes, flags and the opcode-specific arguments of an operation.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::cause::Cause;
use crate::ids::MemoryKey;

/// The type of a packet. Zero is not a valid opcode, so zeroed memory does not parse as a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum Opcode {
    /// A datagram for a port, delivered through the event ring.
    Datagram = 1,
    /// One or more complete VI messages, each encoded as a [`Record`](crate::record::Record).
    PackedSend,
    /// A fragment of a VI message.
    Send,
    /// A fragment of an RDMA write.
    Write,
    /// An RDMA read request.
    Read,
    /// A request for an empty reply after the flow's earlier writes have been placed.
    Confirm,
    /// [`ControlRecord`](crate::record::ControlRecord)s for a port, which are accepted from a paused sender too.
    PortControl,
    /// A fragment of the data for a sink buffer.
    Reply,
    /// An operation whose only effect is its acknowledgement.
    Keepalive,
    /// A request for an acknowledgement, sent after a retransmission timeout.
    Probe,
    /// A cumulative acknowledgement.
    Ack,
    /// A cumulative acknowledgement that also terminates the flow.
    Reset,
    /// A notification that the sender has closed the flow.
    Close,
    /// A notification that the sending engine has stopped.
    Shutdown,
}

impl Opcode {
    /// Returns whether packets with this opcode carry an operation, and so consume sequence numbers.
    #[inline]
    pub const fn is_data(self) -> bool {
        self as u8 <= Opcode::Keepalive as u8
    }
}

bitflags::bitflags! {
    /// The flags of a packet.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Flags: u8 {
        /// The packet starts a message.
        const FIRST = 1;
        /// The packet ends a message.
        const LAST = 2;
        /// The message has immediate data, or the confirmation request has a write notification.
        const IMMEDIATE = 4;
        /// The reply reports an error and carries no data.
        const ERROR = 8;
        /// The flow has received no acknowledgement yet, so the receiver may have no state for it.
        const OPENING = 16;
        /// In an acknowledgement: a later packet was dropped, so the sender must retransmit.
        const GAP = 32;
        /// In an acknowledgement: the receiver has no capacity, so the sender must pause.
        const BUSY = 64;
    }
}

/// The header fields whose meaning depends on the opcode. [`OperationHeader`] builds them, and the accessors of
/// [`Header`](crate::Header) read them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Arguments {
    pub(super) key: U32,
    pub(super) len: U32,
    pub(super) address: U64,
    pub(super) immediate: U32,
}

/// The completion that a port receives for a put with remote data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WriteNotification {
    /// The remote data.
    pub data: u64,
    /// Length of the put, in bytes.
    pub len: u64,
}

/// The opcode, flags and arguments of an operation. Each constructor describes a complete message, from which
/// [`advance`](Self::advance) and [`with_more_fragments`](Self::with_more_fragments) derive fragments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OperationHeader {
    pub(crate) opcode: Opcode,
    pub(crate) flags: Flags,
    pub(crate) arguments: Arguments,
}

impl OperationHeader {
    /// Describes a message of `len` bytes whose opcode takes no other argument: [`Opcode::Datagram`],
    /// [`Opcode::PackedSend`], [`Opcode::PortControl`] or [`Opcode::Keepalive`].
    #[inline]
    pub fn message(opcode: Opcode, len: u32) -> OperationHeader {
        let arguments = Arguments { len: len.into(), ..Arguments::default() };
        OperationHeader { opcode, flags: Flags::FIRST | Flags::LAST, arguments }
    }

    /// Describes a VI message of `len` bytes.
    #[inline]
    pub fn send(len: u32, immediate: Option<u32>) -> OperationHeader {
        Self::message(Opcode::Send, len).with_immediate(immediate)
    }

    /// Describes an RDMA write of `len` bytes to `address` in the remote region `key`.
    #[inline]
    pub fn write(key: MemoryKey, address: u64, len: u32, immediate: Option<u32>) -> OperationHeader {
        Self::message(Opcode::Write, len).with_region(key, address).with_immediate(immediate)
    }

    /// Describes an RDMA read of `len` bytes at `address` in the remote region `key`, into the local sink `sink_key`.
    #[inline]
    pub fn read(key: MemoryKey, address: u64, len: u32, sink_key: MemoryKey) -> OperationHeader {
        let mut read = Self::message(Opcode::Read, len).with_region(key, address);
        read.arguments.immediate = sink_key.0.into();
        read
    }

    /// Describes a request for an empty reply to the local sink `sink_key` after the earlier writes are placed.
    #[inline]
    pub fn confirm(sink_key: MemoryKey, notification: Option<WriteNotification>) -> OperationHeader {
        let mut confirm = Self::message(Opcode::Confirm, 0);
        confirm.arguments.immediate = sink_key.0.into();
        if let Some(WriteNotification { data, len }) = notification {
            confirm.flags |= Flags::IMMEDIATE;
            confirm.arguments.address = data.into();
            confirm.arguments.key = (len as u32).into();
            confirm.arguments.len = ((len >> 32) as u32).into();
        }
        confirm
    }

    /// Describes a reply of `len` bytes for the remote sink `sink_key`.
    #[inline]
    pub fn reply(sink_key: MemoryKey, len: u32) -> OperationHeader {
        Self::message(Opcode::Reply, len).with_region(sink_key, 0)
    }

    /// Converts a reply into one that completes its sink with the error `cause`. It must be sent with no payload.
    #[inline]
    #[must_use]
    pub fn with_error(mut self, cause: Cause) -> OperationHeader {
        self.flags |= Flags::ERROR;
        self.arguments.immediate = (cause as u32).into();
        self
    }

    /// Returns the header for the rest of the message, after a fragment of `fragment_len` bytes.
    #[inline]
    #[must_use]
    pub fn advance(mut self, fragment_len: u32) -> OperationHeader {
        self.flags -= Flags::FIRST;
        self.arguments.len = self.arguments.len.get().wrapping_sub(fragment_len).into();
        self.arguments.address = self.arguments.address.get().wrapping_add(fragment_len.into()).into();
        self
    }

    /// Returns the header for a fragment that does not end the message.
    #[inline]
    #[must_use]
    pub fn with_more_fragments(mut self) -> OperationHeader {
        self.flags -= Flags::LAST;
        self
    }

    /// Returns the opcode.
    #[inline]
    pub fn opcode(&self) -> Opcode {
        self.opcode
    }

    /// Returns the remote sink that this operation completes, if it is the last fragment of a reply.
    #[inline]
    pub fn completed_sink(&self) -> Option<MemoryKey> {
        let ends_reply = self.opcode == Opcode::Reply && self.flags.contains(Flags::LAST);
        ends_reply.then(|| MemoryKey(self.arguments.key.get()))
    }

    #[inline]
    fn with_region(mut self, key: MemoryKey, address: u64) -> OperationHeader {
        self.arguments.key = key.0.into();
        self.arguments.address = address.into();
        self
    }

    #[inline]
    fn with_immediate(mut self, immediate: Option<u32>) -> OperationHeader {
        self.flags.set(Flags::IMMEDIATE, immediate.is_some());
        self.arguments.immediate = immediate.unwrap_or(0).into();
        self
    }
}
