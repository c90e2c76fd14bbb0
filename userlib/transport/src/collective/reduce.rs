//! Reduction operators. The loops read unaligned fixed-size elements, which the compiler vectorizes.

use std::fmt;

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The way in which source bytes are combined with the bytes at their destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Merge {
    /// `target = source`.
    Replace,
    /// `target = operator(source, target)`.
    AsLeftOperand,
    /// `target = operator(target, source)`.
    AsRightOperand,
}

/// The built-in operators, which the firmware also implements. Integer arithmetic wraps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::FromRepr, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Reducer {
    /// Addition.
    Sum,
    /// Multiplication.
    Product,
    /// Minimum. If one operand is NaN, the result is the other.
    Min,
    /// Maximum. If one operand is NaN, the result is the other.
    Max,
    /// Bitwise AND.
    And,
    /// Bitwise OR.
    Or,
    /// Bitwise exclusive OR.
    Xor,
}

/// A [`Reducer`] with its operand type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Builtin {
    /// The operand type.
    pub kind: NumberKind,
    /// The operator.
    pub reducer: Reducer,
}

/// Declares the operand types, each with its addition, its multiplication and the unsigned integer of its width.
macro_rules! declare_number_kinds {
    ($($kind:ident: $number:ty, $add:expr, $multiply:expr, $bits:ty;)*) => {
        /// The operand types of a [`Reducer`].
        #[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::FromRepr)]
        #[strum(serialize_all = "lowercase")]
        pub enum NumberKind {
            $(#[doc = concat!("`", stringify!($number), "`.")] $kind,)*
        }

        impl NumberKind {
            /// Returns the size of one operand in bytes.
            #[inline]
            pub fn width(self) -> usize {
                match self {
                    $(NumberKind::$kind => size_of::<$number>(),)*
                }
            }
        }

        impl Builtin {
            /// Merges `source` into `target`, element by element.
            ///
            /// # Panics
            /// As [`merge_with`] does.
            pub fn merge(self, merge: Merge, target: &mut [u8], source: &[u8]) {
                match self.kind {
                    $(NumberKind::$kind => match self.reducer {
                        Reducer::Sum => merge_with::<$number>(merge, target, source, $add),
                        Reducer::Product => merge_with::<$number>(merge, target, source, $multiply),
                        Reducer::Min => merge_with::<$number>(merge, target, source, |a, b| select_operand(a, b, b < a)),
                        Reducer::Max => merge_with::<$number>(merge, target, source, |a, b| select_operand(a, b, b > a)),
                        Reducer::And => merge_with::<$bits>(merge, target, source, std::ops::BitAnd::bitand),
                        Reducer::Or => merge_with::<$bits>(merge, target, source, std::ops::BitOr::bitor),
                        Reducer::Xor => merge_with::<$bits>(merge, target, source, std::ops::BitXor::bitxor),
                    },)*
                }
            }
        }
    };
}

declare_number_kinds! {
    I8: i8, i8::wrapping_add, i8::wrapping_mul, u8;
    I16: i16, i16::wrapping_add, i16::wrapping_mul, u16;
    I32: i32, i32::wrapping_add, i32::wrapping_mul, u32;
    I64: i64, i64::wrapping_add, i64::wrapping_mul, u64;
    U8: u8, u8::wrapping_add, u8::wrapping_mul, u8;
    U16: u16, u16::wrapping_add, u16::wrapping_mul, u16;
    U32: u32, u32::wrapping_add, u32::wrapping_mul, u32;
    U64: u64, u64::wrapping_add, u64::wrapping_mul, u64;
    F32: f32, std::ops::Add::add, std::ops::Mul::mul, u32;
    F64: f64, std::ops::Add::add, std::ops::Mul::mul, u64;
}

/// Returns `right` if `prefer_right` is set or `left` is NaN, and otherwise `left`. `f64::min` cannot be used: for
/// +0.0 and -0.0 it may return either, so members could compute different bits.
#[inline]
fn select_operand<T: PartialOrd>(left: T, right: T, prefer_right: bool) -> T {
    let left_is_nan = left.partial_cmp(&left).is_none();
    if prefer_right | left_is_nan { right } else { left }
}

/// Merges the elements of `source` into those of `target`. The left operand of `combine` comes from the lower ranks.
///
/// # Panics
/// If `merge` is [`Merge::Replace`] and the lengths differ, or if it is another value and `T` has size zero.
#[inline]
pub fn merge_with<T: FromBytes + IntoBytes + Immutable>(
    merge: Merge,
    target: &mut [u8],
    source: &[u8],
    combine: impl Fn(T, T) -> T,
) {
    match merge {
        Merge::Replace => target.copy_from_slice(source),
        Merge::AsLeftOperand => combine_elements(target, source, |target, source| combine(source, target)),
        Merge::AsRightOperand => combine_elements(target, source, combine),
    }
}

#[inline]
fn combine_elements<T: FromBytes + IntoBytes + Immutable>(
    target: &mut [u8],
    source: &[u8],
    combine: impl Fn(T, T) -> T,
) {
    for (target, source) in target.chunks_exact_mut(size_of::<T>()).zip(source.chunks_exact(size_of::<T>())) {
        if let (Ok(left), Ok(right)) = (T::read_from_bytes(target), T::read_from_bytes(source)) {
            target.copy_from_slice(combine(left, right).as_bytes());
        }
    }
}

/// The properties of an operator on which a schedule depends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reduction {
    /// The built-in operator, or `None` for a user-defined one.
    pub builtin: Option<Builtin>,
    /// The size of one operand in bytes, from 1 to [`MAX_WIDTH`](Self::MAX_WIDTH).
    pub width: usize,
    /// Whether operands may be combined out of rank order.
    pub commutes: bool,
}

impl Reduction {
    /// The value for operations that only copy bytes.
    pub const NONE: Reduction = Reduction { builtin: None, width: 1, commutes: true };
    /// The maximum size of an operand in bytes.
    pub const MAX_WIDTH: usize = 4095;
}

impl From<Builtin> for Reduction {
    #[inline]
    fn from(builtin: Builtin) -> Reduction {
        Reduction { builtin: Some(builtin), width: builtin.kind.width(), commutes: true }
    }
}

impl fmt::Display for Reduction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let order = if self.commutes { "commutative" } else { "ordered" };
        match self.builtin {
            Some(Builtin { kind, reducer }) => write!(f, "{reducer} of {kind}"),
            None => write!(f, "user-defined {order} operator on {} bytes", self.width),
        }
    }
}
