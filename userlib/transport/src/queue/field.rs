//! The binary representation of each type that a ring entry can contain.

use lanai_protocol::{BusAddr, Class, MacAddr};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::cause::Cause;
use crate::ids::{AccessFlags, Endpoint, FlowId, MemoryKey, ProtectionTag};
use crate::qos::admission::{AdmissionError, LinkEnd};
use crate::qos::service::Service;
use crate::stats::Counters;
use crate::wire::operation::{Arguments, Flags, Opcode, OperationHeader};

/// A field of a ring entry. Integers have the host's byte order, since both sides run on one machine.
pub trait Field: Copy {
    /// The representation in the ring.
    type Raw: FromBytes + IntoBytes + Immutable + Copy;

    /// Returns the representation of the value.
    fn encode(self) -> Self::Raw;

    /// Validates and converts `raw`.
    fn decode(raw: Self::Raw) -> Result<Self, InvalidCode>;
}

/// A code that is not defined for its field.
pub struct InvalidCode(pub(super) u32);

/// Implements [`Field`] for types in which every bit pattern is valid.
macro_rules! impl_identity_field {
    ($($type:ty),*) => {$(
        impl Field for $type {
            type Raw = Self;

            #[inline]
            fn encode(self) -> Self {
                self
            }

            #[inline]
            fn decode(raw: Self) -> Result<Self, InvalidCode> {
                Ok(raw)
            }
        }
    )*};
}

impl_identity_field!(u32, u64, MacAddr, Endpoint, FlowId, MemoryKey, ProtectionTag, Service, Counters);

/// Implements [`Field`] from an encoding and a decoding expression.
macro_rules! impl_field {
    ($type:ty as $raw_type:ty, |$value:ident| $encode:expr, |$raw:pat_param| $decode:expr) => {
        impl Field for $type {
            type Raw = $raw_type;

            #[inline]
            fn encode(self) -> $raw_type {
                let $value = self;
                $encode
            }

            #[inline]
            fn decode($raw: $raw_type) -> Result<Self, InvalidCode> {
                $decode
            }
        }
    };
}
pub(super) use impl_field;

/// Represents a bus address of `None`: memory that the engine cannot access.
const NO_BUS_ADDRESS: u64 = u64::MAX;

#[inline]
pub(super) fn encode_bus_address(address: Option<BusAddr>) -> u64 {
    address.map_or(NO_BUS_ADDRESS, |address| address.0)
}

#[inline]
pub(super) fn decode_bus_address(raw: u64) -> Option<BusAddr> {
    (raw != NO_BUS_ADDRESS).then_some(BusAddr(raw))
}

/// Decodes an opcode that the library may post.
#[inline]
pub(super) fn decode_data_opcode(code: u8) -> Result<Opcode, InvalidCode> {
    Opcode::from_repr(code).filter(|opcode| opcode.is_data()).ok_or(InvalidCode(code.into()))
}

impl_field!(bool as u8, |value| value.into(), |raw| Ok(raw != 0));
impl_field!(Class as u8, |class| class.priority(), |raw| Ok(Class::from_priority(raw)));
impl_field!(AccessFlags as u8, |flags| flags.bits(), |raw| Ok(AccessFlags::from_bits_truncate(raw)));
impl_field!(Option<BusAddr> as u64, |address| encode_bus_address(address), |raw| Ok(decode_bus_address(raw)));
impl_field!(Cause as u32, |cause| cause as u32, |raw| Cause::from_repr(raw).ok_or(InvalidCode(raw)));
impl_field!(Option<Cause> as u32, |cause| cause.map_or(0, Cause::encode), |raw| match raw {
    0 => Ok(None),
    code => Cause::decode(code).map(Some),
});
impl_field!(
    Option<u32> as [u32; 2],
    |value| [value.is_some().into(), value.unwrap_or(0)],
    |[is_present, value]| Ok((is_present != 0).then_some(value))
);

/// The representation of an [`OperationHeader`].
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RawOperationHeader {
    arguments: Arguments,
    opcode: u8,
    flags: u8,
}

/// The flags that the library may set. The engine sets the others.
const OPERATION_FLAGS: Flags = Flags::FIRST.union(Flags::LAST).union(Flags::IMMEDIATE).union(Flags::ERROR);

impl_field!(
    OperationHeader as RawOperationHeader,
    |header| RawOperationHeader {
        arguments: header.arguments,
        opcode: header.opcode as u8,
        flags: header.flags.bits()
    },
    |raw| Ok(OperationHeader {
        opcode: decode_data_opcode(raw.opcode)?,
        flags: Flags::from_bits_retain(raw.flags) & OPERATION_FLAGS,
        arguments: raw.arguments,
    })
);

/// Represents the port number of a link end that is a NIC.
const NO_PORT: u32 = u32::MAX;

impl_field!(
    LinkEnd as [u32; 2],
    |end| match end {
        LinkEnd::Nic(index) => [index, NO_PORT],
        LinkEnd::Switch { index, port } => [index, port],
    },
    |[index, port]| Ok(if port == NO_PORT { LinkEnd::Nic(index) } else { LinkEnd::Switch { index, port } })
);

/// The representation of an [`AdmissionError`]. Fields that the variant does not have are zero.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct RawAdmissionError {
    code: u32,
    requested_bits_per_sec: u64,
    available_bits_per_sec: u64,
    from: [u32; 2],
    to: [u32; 2],
    peer: MacAddr,
}

impl Field for AdmissionError {
    type Raw = RawAdmissionError;

    fn encode(self) -> RawAdmissionError {
        let zeroed = RawAdmissionError::default();
        match self {
            AdmissionError::Unsupported => RawAdmissionError { code: 1, ..zeroed },
            AdmissionError::FlowFailed => RawAdmissionError { code: 2, ..zeroed },
            AdmissionError::NoRoute { peer } => RawAdmissionError { code: 3, peer, ..zeroed },
            AdmissionError::LinkFull { from, to, requested_bits_per_sec, available_bits_per_sec } => {
                let (from, to) = (from.encode(), to.encode());
                RawAdmissionError {
                    code: 4,
                    requested_bits_per_sec,
                    available_bits_per_sec,
                    from,
                    to,
                    ..zeroed
                }
            }
        }
    }

    fn decode(raw: RawAdmissionError) -> Result<AdmissionError, InvalidCode> {
        match raw.code {
            1 => Ok(AdmissionError::Unsupported),
            2 => Ok(AdmissionError::FlowFailed),
            3 => Ok(AdmissionError::NoRoute { peer: raw.peer }),
            4 => Ok(AdmissionError::LinkFull {
                from: LinkEnd::decode(raw.from)?,
                to: LinkEnd::decode(raw.to)?,
                requested_bits_per_sec: raw.requested_bits_per_sec,
                available_bits_per_sec: raw.available_bits_per_sec,
            }),
            code => Err(InvalidCode(code)),
        }
    }
}
