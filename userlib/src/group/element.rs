//! The element types of collectives, and reduction operators.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use lanai_transport::collective::{Builtin, Merge, NumberKind, Reducer, Reduction, merge_with};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Adapter, Buffer, Error, Result};

/// Plain data: numbers, arrays of them, and structures that derive the three `zerocopy` traits.
pub trait Element: FromBytes + IntoBytes + Immutable + Copy + Send + 'static {}

impl<T: FromBytes + IntoBytes + Immutable + Copy + Send + 'static> Element for T {}

/// The operand types of a [`Reducer`].
pub trait Number: Element {
    /// The identifier of this type in a collective's messages.
    const KIND: NumberKind;
}

macro_rules! implement_number {
    ($($number:ty: $kind:ident),*) => {
        $(impl Number for $number {
            const KIND: NumberKind = NumberKind::$kind;
        })*
    };
}

implement_number!(i8: I8, i16: I16, i32: I32, i64: I64, u8: U8, u16: U16, u32: U32, u64: U64, f32: F32, f64: F64);

/// An associative reduction operator: a [`Reducer`] such as [`Sum`](super::Sum), or a user-defined [`Own`].
pub trait Operator<T> {
    /// Returns the operator's operand size and commutativity, and which built-in operator it is, if any.
    fn reduction(&self) -> Reduction;

    /// Merges the elements in `source` into those in `target`.
    fn merge(&self, merge: Merge, target: &mut [u8], source: &[u8]);
}

impl<T: Number> Operator<T> for Reducer {
    fn reduction(&self) -> Reduction {
        Builtin { kind: T::KIND, reducer: *self }.into()
    }

    fn merge(&self, merge: Merge, target: &mut [u8], source: &[u8]) {
        Builtin { kind: T::KIND, reducer: *self }.merge(merge, target, source);
    }
}

/// A user-defined associative operator, like one from `MPI_Op_create`. It always runs on the host.
#[derive(Clone, Copy, Debug)]
pub struct Own<F> {
    combine: F,
    commutes: bool,
}

impl<F> Own<F> {
    /// Creates a non-commutative operator. The first operand of `combine` always comes from the lower ranks.
    pub fn ordered<T>(combine: F) -> Own<F>
    where
        F: Fn(T, T) -> T,
    {
        Own { combine, commutes: false }
    }

    /// Creates a commutative operator. Operands may be combined in any order, which allows faster algorithms.
    pub fn commutative<T>(combine: F) -> Own<F>
    where
        F: Fn(T, T) -> T,
    {
        Own { combine, commutes: true }
    }
}

impl<T: Element, F: Fn(T, T) -> T> Operator<T> for Own<F> {
    fn reduction(&self) -> Reduction {
        Reduction { builtin: None, width: size_of::<T>(), commutes: self.commutes }
    }

    fn merge(&self, merge: Merge, target: &mut [u8], source: &[u8]) {
        merge_with(merge, target, source, &self.combine);
    }
}

/// A slice in DMA-mapped memory. In-place collectives transfer it without bounce buffers.
#[derive(Debug)]
pub struct Array<T> {
    buffer: Buffer,
    element: PhantomData<T>,
}

impl<T: Element> Array<T> {
    pub(super) fn allocate(adapter: &Adapter, len: usize) -> Result<Array<T>> {
        const {
            assert!(
                size_of::<T>() != 0 && align_of::<T>() <= 64,
                "T must have a non-zero size and an alignment of at most 64 bytes"
            )
        };
        let Some(byte_len) = len.checked_mul(size_of::<T>()) else {
            return Err(Error::out_of_range("element count", len, 0..=usize::MAX / size_of::<T>()));
        };
        Ok(Array { buffer: adapter.buffer(byte_len)?, element: PhantomData })
    }
}

impl<T: Element> Deref for Array<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        <[T]>::ref_from_bytes(&self.buffer).expect("`allocate` guarantees the alignment and the length")
    }
}

impl<T: Element> DerefMut for Array<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        <[T]>::mut_from_bytes(&mut self.buffer).expect("`allocate` guarantees the alignment and the length")
    }
}
