//! The arithmetic unit and its flags.

use crate::instruction::{Condition, Operation};

/// The outcome of an operation. As the processor's flags, `value` stands for Z and N.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Outcome {
    pub(super) value: u32,
    pub(super) carry: bool,
    pub(super) overflow: bool,
}

impl Outcome {
    /// Returns the outcome of a logical operation or a shift, which clears C and V.
    #[inline(always)]
    pub(super) const fn from_value(value: u32) -> Outcome {
        Outcome { value, carry: false, overflow: false }
    }

    #[inline(always)]
    pub(super) fn satisfies(self, condition: Condition) -> bool {
        let Outcome { carry, overflow, .. } = self;
        let (zero, negative) = (self.value == 0, self.value.cast_signed() < 0);
        match condition {
            Condition::Always => true,
            Condition::Never => false,
            Condition::UnsignedGreater => carry & !zero,
            Condition::UnsignedLessOrEqual => !carry | zero,
            Condition::UnsignedLess => !carry,
            Condition::UnsignedGreaterOrEqual => carry,
            Condition::NotEqual => !zero,
            Condition::Equal => zero,
            Condition::NoOverflow => !overflow,
            Condition::Overflow => overflow,
            Condition::NotNegative => !negative,
            Condition::Negative => negative,
            Condition::GreaterOrEqual => negative == overflow,
            Condition::Less => negative != overflow,
            Condition::Greater => (negative == overflow) & !zero,
            Condition::LessOrEqual => (negative != overflow) | zero,
        }
    }
}

#[inline(always)]
fn add(left: u32, right: u32, carry: bool) -> Outcome {
    let (value, carry) = left.carrying_add(right, carry);
    Outcome { value, carry, overflow: ((left ^ value) & (right ^ value)).cast_signed() < 0 }
}

/// Applies `operation`. `carry` is the C flag before it.
#[inline(always)]
pub(super) fn compute(operation: Operation, left: u32, right: u32, carry: bool) -> Outcome {
    let is_left_shift = right.cast_signed() >= 0;
    Outcome::from_value(match operation {
        Operation::Add => return add(left, right, false),
        Operation::AddWithCarry => return add(left, right, carry),
        Operation::Subtract => {
            let (value, borrow) = left.overflowing_sub(right);
            let overflow = left.cast_signed().overflowing_sub(right.cast_signed()).1;
            return Outcome { value, carry: !borrow, overflow };
        }
        Operation::SubtractWithBorrow => return add(left, !right, carry),
        Operation::And => left & right,
        Operation::Or => left | right,
        Operation::Xor => left ^ right,
        Operation::ShiftLogical | Operation::ShiftArithmetic if is_left_shift => left.unbounded_shl(right),
        Operation::ShiftLogical => left.unbounded_shr(right.wrapping_neg()),
        Operation::ShiftArithmetic => left.cast_signed().unbounded_shr(right.wrapping_neg()).cast_unsigned(),
    })
}
