//! Integer operations and the flags that they set.

use iced_x86::Mnemonic;

const CARRY: u64 = 1 << 0;
const PARITY: u64 = 1 << 2;
const AUXILIARY_CARRY: u64 = 1 << 4;
const ZERO: u64 = 1 << 6;
const SIGN: u64 = 1 << 7;
const OVERFLOW: u64 = 1 << 11;

/// The width of an operand in bytes: 1, 2, 4 or 8.
#[derive(Clone, Copy)]
pub(super) struct Width(pub(super) usize);

impl Width {
    fn bits(self) -> u32 {
        8 * self.0 as u32
    }

    pub(super) fn truncate(self, value: u64) -> u64 {
        value & u64::MAX >> (64 - self.bits())
    }

    pub(super) fn sign_extend(self, value: u64) -> i64 {
        (value << (64 - self.bits())).cast_signed() >> (64 - self.bits())
    }
}

fn set_flag(flags: &mut u64, flag: u64, is_set: bool) {
    *flags = *flags & !flag | if is_set { flag } else { 0 };
}

/// An operation on one or two operands, which returns its result and updates the flags.
pub(super) type Operation = fn(Width, u64, u64, &mut u64) -> u64;

/// Returns the operation of `mnemonic`. The operands are truncated to the width, and a missing one is 0.
pub(super) fn find_operation(mnemonic: Mnemonic) -> Option<Operation> {
    Some(match mnemonic {
        Mnemonic::Add => |width, left, right, flags| add(width, left, right, 0, 1, flags),
        Mnemonic::Adc => |width, left, right, flags| add(width, left, right, *flags & CARRY, 1, flags),
        Mnemonic::Sub | Mnemonic::Cmp => |width, left, right, flags| add(width, left, right, 0, -1, flags),
        Mnemonic::Sbb => |width, left, right, flags| add(width, left, right, *flags & CARRY, -1, flags),
        Mnemonic::Neg => |width, value, _, flags| add(width, 0, value, 0, -1, flags),
        Mnemonic::Inc => |width, value, _, flags| increment(width, value, 1, flags),
        Mnemonic::Dec => |width, value, _, flags| increment(width, value, -1, flags),
        Mnemonic::And | Mnemonic::Test => {
            |width, left, right, flags| set_result_flags(width, left & right, flags)
        }
        Mnemonic::Or => |width, left, right, flags| set_result_flags(width, left | right, flags),
        Mnemonic::Xor => |width, left, right, flags| set_result_flags(width, left ^ right, flags),
        Mnemonic::Not => |_, value, _, _| !value,
        Mnemonic::Bt | Mnemonic::Bts => {
            |width, value, index, flags| value | test_bit(width, value, index, flags)
        }
        Mnemonic::Btr => |width, value, index, flags| value & !test_bit(width, value, index, flags),
        Mnemonic::Btc => |width, value, index, flags| value ^ test_bit(width, value, index, flags),
        Mnemonic::Imul => multiply,
        _ => return None,
    })
}

/// Sets the flags as a logical operation with `result` does, and returns `result`.
fn set_result_flags(width: Width, result: u64, flags: &mut u64) -> u64 {
    *flags &= !(CARRY | AUXILIARY_CARRY | OVERFLOW);
    set_flag(flags, ZERO, result == 0);
    set_flag(flags, SIGN, width.sign_extend(result) < 0);
    set_flag(flags, PARITY, (result as u8).count_ones().is_multiple_of(2));
    result
}

/// Computes `left + sign * (right + carry)`.
fn add(width: Width, left: u64, right: u64, carry: u64, sign: i128, flags: &mut u64) -> u64 {
    let compute = |left: i128, right: i128| left + sign * (right + i128::from(carry));
    let unsigned = compute(left.into(), right.into());
    let signed = compute(width.sign_extend(left).into(), width.sign_extend(right).into());
    let result = set_result_flags(width, width.truncate(unsigned as u64), flags);
    set_flag(flags, CARRY, unsigned != result.into());
    set_flag(flags, OVERFLOW, signed != width.sign_extend(result).into());
    set_flag(flags, AUXILIARY_CARRY, (left ^ right ^ result) & 0x10 != 0);
    result
}

/// Computes `value + sign`, and preserves the carry flag.
fn increment(width: Width, value: u64, sign: i128, flags: &mut u64) -> u64 {
    let has_carry = *flags & CARRY != 0;
    let result = add(width, value, 1, 0, sign, flags);
    set_flag(flags, CARRY, has_carry);
    result
}

fn multiply(width: Width, left: u64, right: u64, flags: &mut u64) -> u64 {
    let product = i128::from(width.sign_extend(left)) * i128::from(width.sign_extend(right));
    set_flag(flags, CARRY | OVERFLOW, product != width.sign_extend(product as u64).into());
    product as u64
}

/// Copies bit `index` of `value` to the carry flag, and returns the mask of that bit.
fn test_bit(width: Width, value: u64, index: u64, flags: &mut u64) -> u64 {
    let mask = 1 << (index % u64::from(width.bits()));
    set_flag(flags, CARRY, value & mask != 0);
    mask
}
