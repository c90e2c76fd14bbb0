//! The transport header.

use lanai_protocol::{Class, Time};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::operation::{Arguments, Flags, Opcode, OperationHeader, WriteNotification};
use crate::cause::Cause;
use crate::ids::{Endpoint, MemoryKey};

/// The version of the wire format. An engine drops frames with any other version.
pub const WIRE_VERSION: u8 = 1;

/// The first byte of a [`Header`]: the version in the high 4 bits, and an 802.1p priority in the low 3 bits.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(transparent)]
pub struct VersionAndClass(pub(super) u8);

impl VersionAndClass {
    const VERSION_SHIFT: u32 = 4;

    #[inline]
    pub(super) fn version(self) -> u8 {
        self.0 >> Self::VERSION_SHIFT
    }
}

impl From<Class> for VersionAndClass {
    #[inline]
    fn from(class: Class) -> VersionAndClass {
        VersionAndClass(WIRE_VERSION << Self::VERSION_SHIFT | class.priority())
    }
}

impl Default for VersionAndClass {
    #[inline]
    fn default() -> VersionAndClass {
        Class::default().into()
    }
}

/// The 64 bytes that follow the Ethernet header. A received header is not validated.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Header {
    /// The protocol version and the traffic class.
    pub version_and_class: VersionAndClass,
    /// An [`Opcode`].
    pub opcode: u8,
    /// The [`Flags`].
    pub flags: u8,
    /// Number of times that the sender has started to retransmit, modulo 256. Acknowledgements echo it, so that one
    /// loss causes one retransmission.
    pub retransmit_epoch: u8,
    /// The sending engine's identifier of the flow.
    pub flow: U32,
    /// Increases with each reuse of `flow`. The low 32 bits are the flow's initial sequence number.
    pub session: U64,
    /// Sequence number of the first payload byte. In an acknowledgement, the next expected sequence number.
    pub sequence: U32,
    /// Number of sequence numbers consumed: one per payload byte, plus one if the packet ends an operation.
    pub sequence_len: U32,
    /// Payload length in bytes.
    pub payload_len: U32,
    /// The sender's clock in microseconds. Acknowledgements echo it for round-trip time measurement.
    pub timestamp_us: U32,
    /// The sending [`Endpoint`].
    pub source: U32,
    /// The receiving [`Endpoint`].
    pub target: U32,
    /// The opcode-specific fields.
    pub arguments: Arguments,
    /// Distinguishes engines that use the same MAC address one after another.
    pub incarnation: U32,
}

/// The arguments of [`Opcode::Reset`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ResetReason {
    pub(crate) cause: Cause,
    /// Number of records of the rejected packet that were delivered before the error.
    pub(crate) delivered_count: u32,
}

impl From<Cause> for ResetReason {
    fn from(cause: Cause) -> ResetReason {
        ResetReason { cause, delivered_count: 0 }
    }
}

impl Header {
    /// Returns the opcode, or `None` if it is unknown.
    #[inline]
    pub fn opcode(&self) -> Option<Opcode> {
        Opcode::from_repr(self.opcode)
    }

    /// Returns the traffic class.
    #[inline]
    pub fn class(&self) -> Class {
        Class::from_priority(self.version_and_class.0)
    }

    /// Returns the sending endpoint.
    #[inline]
    pub fn source_endpoint(&self) -> Endpoint {
        Endpoint(self.source.get())
    }

    /// Returns the receiving endpoint.
    #[inline]
    pub fn target_endpoint(&self) -> Endpoint {
        Endpoint(self.target.get())
    }

    /// Returns whether the opcode is [`Opcode::Ack`] or [`Opcode::Reset`].
    #[inline]
    pub fn is_ack_or_reset(&self) -> bool {
        self.opcode == Opcode::Ack as u8 || self.opcode == Opcode::Reset as u8
    }

    /// Sets the opcode and the arguments to those of `operation`, and adds its flags.
    #[inline]
    #[must_use]
    pub fn with_operation(self, operation: OperationHeader) -> Header {
        Header {
            opcode: operation.opcode as u8,
            flags: self.flags | operation.flags.bits(),
            arguments: operation.arguments,
            ..self
        }
    }

    /// Converts an acknowledgement into a reset.
    pub(crate) fn with_reset(self, reason: ResetReason) -> Header {
        let arguments = Arguments {
            key: (reason.cause as u32).into(),
            immediate: reason.delivered_count.into(),
            ..Arguments::default()
        };
        Header { opcode: Opcode::Reset as u8, arguments, ..self }
    }

    #[inline]
    pub(crate) fn has_flag(&self, flag: Flags) -> bool {
        self.flags & flag.bits() != 0
    }

    /// `Send`, `Write`: returns the number of bytes from the start of the payload to the end of the message.
    /// `Read`: returns the number of bytes to read.
    #[inline]
    pub(crate) fn remaining_len(&self) -> u32 {
        self.arguments.len.get()
    }

    /// `Send`, `Write`: returns the immediate data.
    #[inline]
    pub(crate) fn immediate_data(&self) -> Option<u32> {
        self.has_flag(Flags::IMMEDIATE).then(|| self.arguments.immediate.get())
    }

    /// `Write`, `Read`: returns the key of the receiver's region.
    #[inline]
    pub(crate) fn region_key(&self) -> MemoryKey {
        MemoryKey(self.arguments.key.get())
    }

    /// `Write`, `Read`: returns the address of the first byte to access.
    #[inline]
    pub(crate) fn region_address(&self) -> u64 {
        self.arguments.address.get()
    }

    /// `Read`, `Confirm`: returns the key of the sender's sink buffer, to which the reply is addressed.
    #[inline]
    pub(crate) fn requester_sink_key(&self) -> MemoryKey {
        MemoryKey(self.arguments.immediate.get())
    }

    /// `Confirm`: returns the notification for the target port.
    #[inline]
    pub(crate) fn write_notification(&self) -> Option<WriteNotification> {
        let Arguments { key, len, address, .. } = self.arguments;
        let len = u64::from(len.get()) << 32 | u64::from(key.get());
        self.has_flag(Flags::IMMEDIATE).then_some(WriteNotification { data: address.get(), len })
    }

    /// `Reply`: returns the key of the receiver's sink buffer.
    #[inline]
    pub(crate) fn reply_sink_key(&self) -> MemoryKey {
        MemoryKey(self.arguments.key.get())
    }

    /// `Reply`: returns the offset of the payload in the sink buffer.
    #[inline]
    pub(crate) fn reply_offset(&self) -> u64 {
        self.arguments.address.get()
    }

    /// `Reply`: returns the responder's error.
    #[inline]
    pub(crate) fn reply_error(&self) -> Option<Cause> {
        self.has_flag(Flags::ERROR)
            .then(|| Cause::from_repr(self.arguments.immediate.get()).unwrap_or(Cause::RemoteProtection))
    }

    /// `Reset`: returns the reason for the reset.
    pub(crate) fn reset_reason(&self) -> ResetReason {
        ResetReason {
            cause: Cause::from_repr(self.arguments.key.get()).unwrap_or(Cause::Protocol),
            delivered_count: self.arguments.immediate.get(),
        }
    }
}

/// Returns whether the sequence number `earlier` precedes `later`, in serial number arithmetic.
#[inline]
pub(crate) fn sequence_precedes(earlier: u32, later: u32) -> bool {
    later.wrapping_sub(earlier).cast_signed() > 0
}

/// Converts `time` to a value of [`Header::timestamp_us`].
#[inline]
pub(crate) fn to_timestamp_us(time: Time) -> u32 {
    (time.as_nanos() / 1000) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    const REGION: MemoryKey = MemoryKey(0x0102_0304);
    const SINK: MemoryKey = MemoryKey(0x0506_0708);

    fn build_header(operation: OperationHeader) -> Header {
        Header::default().with_operation(operation)
    }

    #[test]
    fn accessors_return_arguments_of_each_opcode() {
        let read = build_header(OperationHeader::read(REGION, 4096, 100, SINK));
        assert_eq!((read.region_key(), read.region_address(), read.remaining_len()), (REGION, 4096, 100));
        assert_eq!(read.requester_sink_key(), SINK);

        for immediate in [None, Some(0), Some(7)] {
            assert_eq!(build_header(OperationHeader::send(1, immediate)).immediate_data(), immediate);
        }
        for notification in [None, Some(WriteNotification { data: u64::MAX - 1, len: (3 << 32) + 5 })] {
            let confirm = build_header(OperationHeader::confirm(SINK, notification));
            assert_eq!((confirm.requester_sink_key(), confirm.write_notification()), (SINK, notification));
        }

        let reply = OperationHeader::reply(SINK, 0);
        assert_eq!(build_header(reply).reply_error(), None);
        let failed = build_header(reply.with_error(Cause::Closed));
        assert_eq!((failed.reply_sink_key(), failed.reply_error()), (SINK, Some(Cause::Closed)));

        let reason = ResetReason { cause: Cause::NoReceive, delivered_count: 3 };
        assert_eq!(Header::default().with_reset(reason).reset_reason(), reason);
    }

    #[test]
    fn fragments_have_offset_arguments_and_boundary_flags() {
        let write = OperationHeader::write(REGION, 1000, 300, None);
        let fragments =
            [write.with_more_fragments(), write.advance(100).with_more_fragments(), write.advance(200)];
        let actual = fragments
            .map(build_header)
            .map(|header| (header.flags, header.region_address(), header.remaining_len()));
        assert_eq!(
            actual,
            [(Flags::FIRST.bits(), 1000, 300), (0, 1100, 200), (Flags::LAST.bits(), 1200, 100)]
        );
    }
}
