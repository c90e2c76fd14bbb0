//! Encoding and decoding of ring entries.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::memory::SharedSlice;

/// The fixed part of a work request or an event.
pub trait Entry: Copy {
    /// The type code, which is unique within one ring.
    const KIND: u8;
    /// The representation in the ring.
    type Raw: FromBytes + IntoBytes + Immutable;

    /// Returns the representation of the entry.
    fn encode(self) -> Self::Raw;

    /// Validates and converts `raw`.
    ///
    /// # Errors
    ///
    /// Returns [`DecodeError::InvalidField`] if a field contains an undefined code.
    fn decode(raw: Self::Raw) -> Result<Self, DecodeError>;
}

/// The reason why a ring entry is malformed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    /// The type code is not defined for the ring.
    #[error("unknown entry kind {kind}")]
    UnknownKind {
        /// The type code.
        kind: u8,
    },
    /// The entry is shorter than its fixed part, or longer than the ring permits.
    #[error("entry of kind {kind} has {len} valid bytes, but at least {expected_len} are required")]
    Truncated {
        /// The type code.
        kind: u8,
        /// Length of the entry. Zero if it exceeds the ring's maximum.
        len: u32,
        /// Length of the fixed part.
        expected_len: u32,
    },
    /// A field contains an undefined code.
    #[error("entry of kind {kind} has undefined code {code} in field `{field}`")]
    InvalidField {
        /// The type code.
        kind: u8,
        /// Name of the field.
        field: &'static str,
        /// The undefined code.
        code: u32,
    },
}

/// An undecoded entry that is still in its ring.
#[derive(Clone, Copy)]
pub struct RawEntry<S> {
    /// The type code.
    pub kind: u8,
    /// The fixed part, followed by the payload.
    pub bytes: S,
}

impl<S: SharedSlice> RawEntry<S> {
    /// Copies the fixed part out of the ring once, decodes the copy as an `E`, and returns it with the payload.
    ///
    /// # Errors
    ///
    /// Returns a [`DecodeError`] if the entry is too short or a field contains an undefined code.
    #[inline(always)]
    pub fn parse<E: Entry>(self) -> Result<(E, S), DecodeError> {
        let (len, fixed_len) = (self.bytes.size(), size_of::<E::Raw>());
        if len < fixed_len {
            return Err(DecodeError::Truncated {
                kind: E::KIND,
                len: len as u32,
                expected_len: fixed_len as u32,
            });
        }
        Ok((E::decode(self.bytes.read_value(0))?, self.bytes.subslice(fixed_len, len - fixed_len)))
    }

    /// Like [`parse`](Self::parse), for an entry that has no payload.
    #[inline(always)]
    pub(crate) fn decode<E: Entry>(self) -> Result<E, DecodeError> {
        Ok(self.parse()?.0)
    }
}

/// Defines the entries of one ring: a struct that implements [`Entry`] for each, and an enum of all of them.
///
/// `Name = 4, payload S, padding 2 { .. }` has type code 4. Its fields are packed in order and followed by 2 zero
/// bytes, and its enum variant also holds the payload.
macro_rules! define_entries {
    (
        $(#[$enum_doc:meta])*
        enum $enum_name:ident<$slice:ident>;
        $(
            $(#[$doc:meta])*
            $name:ident = $kind:literal $(, payload $payload:ident)? $(, padding $padding_len:literal)? {
                $($(#[$field_doc:meta])* $field:ident: $type:ty,)*
            }
        )*
    ) => {
        $(#[$enum_doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $enum_name<$slice> {
            $($(#[$doc])* $name($name $(, $payload)?),)*
        }

        impl<$slice: $crate::memory::SharedSlice> $enum_name<$slice> {
            /// Copies the fixed part of `entry` out of its ring once, and decodes the copy.
            ///
            /// # Errors
            ///
            /// Returns a [`DecodeError`] if the entry is malformed.
            #[inline(always)]
            pub fn decode(entry: RawEntry<$slice>) -> Result<Self, DecodeError> {
                match entry.kind {
                    $($kind => {
                        let parsed = entry.parse()?;
                        Ok(Self::$name(parsed.0 $(, <$payload>::from(parsed.1))?))
                    })*
                    kind => Err(DecodeError::UnknownKind { kind }),
                }
            }
        }

        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, PartialEq, Eq)]
            pub struct $name {
                $($(#[$field_doc])* pub $field: $type,)*
            }

            const _: () = {
                use $crate::queue::entry::Entry;
                use $crate::queue::field::Field;

                #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
                #[repr(C, packed)]
                pub struct Raw {
                    $($field: <$type as Field>::Raw,)*
                    $(padding: [u8; $padding_len],)?
                }

                impl Entry for $name {
                    const KIND: u8 = $kind;
                    type Raw = Raw;

                    #[inline(always)]
                    fn encode(self) -> Raw {
                        Raw { $($field: Field::encode(self.$field),)* $(padding: [0; $padding_len],)? }
                    }

                    #[inline(always)]
                    fn decode(raw: Raw) -> Result<Self, DecodeError> {
                        Ok($name {$(
                            $field: <$type as Field>::decode(raw.$field).map_err(|code| {
                                DecodeError::InvalidField { kind: $kind, field: stringify!($field), code: code.0 }
                            })?,
                        )*})
                    }
                }
            };
        )*
    };
}
pub(super) use define_entries;
