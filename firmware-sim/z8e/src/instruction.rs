//! The instruction set, and its decoder.
//!
//! The decoder accepts two dialects: that of Myricom's firmware, and that of LLVM's `lanai` target, which adds
//! conditional arithmetic, selection and bit counting. The firmware executes no encoding on which they differ.

/// One of the 32 general registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Register(u8);

impl Register {
    /// r0, which reads as 0 and discards writes.
    pub const ZERO: Register = Register(0);
    /// r1, which reads as all ones and discards writes.
    pub const ONES: Register = Register(1);
    /// r2, which reads as the address of the reading instruction. A write is a jump.
    pub const PC: Register = Register(2);

    /// Returns the register whose number is the low 5 bits of `field`.
    pub const fn from_field(field: u32) -> Register {
        Register((field & 31) as u8)
    }

    /// Returns the register's number, from 0 to 31.
    pub const fn number(self) -> u8 {
        self.0
    }
}

/// An operation of the arithmetic unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// `left + right`.
    Add,
    /// `left + right + C`.
    AddWithCarry,
    /// `left - right`. C is set if there is no borrow.
    Subtract,
    /// `left + !right + C`.
    SubtractWithBorrow,
    /// `left & right`.
    And,
    /// `left | right`.
    Or,
    /// `left ^ right`.
    Xor,
    /// A shift by the signed count `right`: left if it is positive, and otherwise right with zero fill.
    ShiftLogical,
    /// The same as [`Operation::ShiftLogical`], with sign fill.
    ShiftArithmetic,
}

impl Operation {
    fn from_field(field: u32, is_arithmetic_shift: bool) -> Operation {
        match field & 7 {
            0 => Operation::Add,
            1 => Operation::AddWithCarry,
            2 => Operation::Subtract,
            3 => Operation::SubtractWithBorrow,
            4 => Operation::And,
            5 => Operation::Or,
            6 => Operation::Xor,
            _ if is_arithmetic_shift => Operation::ShiftArithmetic,
            _ => Operation::ShiftLogical,
        }
    }
}

/// The second operand of an [`Operation`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    /// The value of a register.
    Register(Register),
    /// A constant, extended to 32 bits.
    Constant(u32),
}

/// A test of the flags Z, N, C and V. The comparisons hold after a subtraction that sets the flags.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::VariantArray)]
pub enum Condition {
    /// True.
    Always,
    /// False.
    Never,
    /// C and not Z.
    UnsignedGreater,
    /// Z or not C.
    UnsignedLessOrEqual,
    /// Not C.
    UnsignedLess,
    /// C.
    UnsignedGreaterOrEqual,
    /// Not Z.
    NotEqual,
    /// Z.
    Equal,
    /// Not V.
    NoOverflow,
    /// V.
    Overflow,
    /// Not N.
    NotNegative,
    /// N.
    Negative,
    /// N equals V.
    GreaterOrEqual,
    /// N differs from V.
    Less,
    /// N equals V, and not Z.
    Greater,
    /// N differs from V, or Z.
    LessOrEqual,
}

impl Condition {
    fn from_fields(test: u32, is_negated: bool) -> Condition {
        <Condition as strum::VariantArray>::VARIANTS[(test as usize & 7) << 1 | usize::from(is_negated)]
    }
}

/// The size of a memory access. The discriminant is the size in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Width {
    /// 8 bits.
    Byte = 1,
    /// 16 bits.
    Half = 2,
    /// 32 bits.
    Word = 4,
}

/// The address of a load or store. Its low bits are dropped to align it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    /// The base register. An absolute address has [`Register::ZERO`].
    pub base: Register,
    /// Combines `base` and `offset`. It is [`Operation::Add`] if `offset` is a constant.
    pub operation: Operation,
    /// The offset.
    pub offset: Operand,
    /// The P bit: the access uses the combined value, instead of `base` alone.
    pub applies_offset: bool,
    /// The Q bit: the combined value is written to `base`.
    pub updates_base: bool,
}

/// The quantity that [`Instruction::CountBits`] computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BitCount {
    /// The number of ones.
    Ones,
    /// The number of leading zeros.
    LeadingZeros,
    /// The number of trailing zeros.
    TrailingZeros,
}

/// A decoded instruction. A load into [`Register::PC`] has two delay slots, and every other jump has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the description of each variant names its fields")]
pub enum Instruction {
    /// If `condition` holds, `destination = left operation right`, which also sets the flags if `sets_flags`.
    Compute {
        operation: Operation,
        destination: Register,
        left: Register,
        right: Operand,
        sets_flags: bool,
        condition: Condition,
    },
    /// `destination` becomes `if_true` if `condition` holds, and otherwise `if_false`.
    Select { destination: Register, if_true: Register, if_false: Register, condition: Condition },
    /// `destination` becomes the `count` of the bits of `source`.
    CountBits { count: BitCount, destination: Register, source: Register },
    /// `destination` becomes the 21-bit `value`.
    LoadConstant { destination: Register, value: u32 },
    /// Loads `width` bytes at `address` into `destination`, with sign extension if `is_signed`.
    Load { destination: Register, address: Address, width: Width, is_signed: bool },
    /// Stores the low `width` bytes of `source` at `address`.
    Store { source: Register, address: Address, width: Width },
    /// If `condition` holds, jumps to `base + offset`. An absolute branch has the base [`Register::ZERO`].
    Branch { condition: Condition, base: Register, offset: u32 },
    /// `destination` becomes 1 if `condition` holds, and otherwise 0.
    SetOnCondition { destination: Register, condition: Condition },
}

/// An instruction word, with accessors for its fields.
#[derive(Clone, Copy)]
struct Word(u32);

impl Word {
    fn bit(self, index: u32) -> bool {
        self.0 >> index & 1 != 0
    }

    fn destination(self) -> Register {
        Register::from_field(self.0 >> 23)
    }

    fn left(self) -> Register {
        Register::from_field(self.0 >> 18)
    }

    fn right(self) -> Register {
        Register::from_field(self.0 >> 11)
    }

    /// Returns the low `bit_count` bits, sign-extended.
    fn signed_constant(self, bit_count: u32) -> u32 {
        ((self.0 << (32 - bit_count)).cast_signed() >> (32 - bit_count)).cast_unsigned()
    }

    /// Returns the operation of a form with two registers, or `None` if bits 10:3 encode none.
    fn register_operation(self) -> Option<Operation> {
        let is_shift = self.0 >> 8 & 7 == 7;
        (!is_shift || self.0 & 0xb8 == 0x80).then(|| Operation::from_field(self.0 >> 8, self.bit(6)))
    }

    /// Returns the address with `offset`, whose P bit is bit `p_index` and whose Q bit is the one below.
    fn address(self, operation: Operation, offset: Operand, p_index: u32) -> Address {
        let (applies_offset, updates_base) = (self.bit(p_index), self.bit(p_index - 1));
        Address { base: self.left(), operation, offset, applies_offset, updates_base }
    }

    fn to_access(self, is_store: bool, address: Address, width: Width, is_signed: bool) -> Instruction {
        if is_store {
            Instruction::Store { source: self.destination(), address, width }
        } else {
            Instruction::Load { destination: self.destination(), address, width, is_signed }
        }
    }

    fn to_compute(self, operation: Operation, right: Operand, condition: Condition) -> Instruction {
        let (destination, left, sets_flags) = (self.destination(), self.left(), self.bit(17));
        Instruction::Compute { operation, destination, left, right, sets_flags, condition }
    }

    fn decode_constant_form(self) -> Instruction {
        let operation = Operation::from_field(self.0 >> 28, self.bit(16));
        let half_shift = if self.bit(16) { 16 } else { 0 };
        let constant = match operation {
            Operation::ShiftLogical | Operation::ShiftArithmetic => self.signed_constant(16),
            Operation::And => (self.0 | 0xffff_0000).rotate_left(half_shift),
            _ => (self.0 & 0xffff) << half_shift,
        };
        self.to_compute(operation, Operand::Constant(constant), Condition::Always)
    }

    fn decode_indexed_access(self) -> Option<Instruction> {
        let width = *[Width::Half, Width::Word, Width::Byte].get(self.0 as usize >> 1 & 3)?;
        let address = self.address(self.register_operation()?, Operand::Register(self.right()), 17);
        Some(self.to_access(self.bit(28), address, width, !self.bit(0)))
    }

    fn decode_register_form(self) -> Option<Instruction> {
        let condition = Condition::from_fields(self.0, self.bit(16));
        if self.0 & 0x7f8 == 0x700 {
            let (destination, if_true, if_false) = (self.destination(), self.left(), self.right());
            return Some(Instruction::Select { destination, if_true, if_false, condition });
        }
        Some(self.to_compute(self.register_operation()?, Operand::Register(self.right()), condition))
    }

    fn decode_bit_count(self) -> Option<Instruction> {
        let count = match self.0 & 0x3_ffff {
            1 => BitCount::Ones,
            2 => BitCount::LeadingZeros,
            3 => BitCount::TrailingZeros,
            _ => return None,
        };
        Some(Instruction::CountBits { count, destination: self.destination(), source: self.left() })
    }

    fn decode_conditional_form(self) -> Instruction {
        let condition = Condition::from_fields(self.0 >> 25, self.bit(0));
        match (self.bit(1), self.bit(24)) {
            (false, _) => {
                Instruction::Branch { condition, base: Register::ZERO, offset: self.0 & 0x01ff_fffc }
            }
            (true, true) => {
                Instruction::Branch { condition, base: self.left(), offset: self.signed_constant(16) & !3 }
            }
            (true, false) => Instruction::SetOnCondition { destination: self.left(), condition },
        }
    }

    fn decode_special_form(self) -> Option<Instruction> {
        let value = u32::from(self.left().number()) << 16 | self.0 & 0xffff;
        match self.0 >> 16 & 3 {
            0 | 1 => {
                let (base, operation, offset) = (Register::ZERO, Operation::Add, Operand::Constant(value));
                let address = Address { base, operation, offset, applies_offset: true, updates_base: false };
                Some(self.to_access(self.bit(16), address, Width::Word, true))
            }
            2 => Some(Instruction::LoadConstant { destination: self.destination(), value }),
            _ if self.bit(15) => None,
            _ => {
                let address = self.address(Operation::Add, Operand::Constant(self.signed_constant(10)), 11);
                let width = if self.bit(14) { Width::Byte } else { Width::Half };
                Some(self.to_access(self.bit(13), address, width, !self.bit(12)))
            }
        }
    }
}

impl Instruction {
    /// Decodes `word`. Returns `None` if it is an illegal instruction.
    pub fn decode(word: u32) -> Option<Instruction> {
        let word = Word(word);
        match word.0 >> 28 {
            0..=7 => Some(word.decode_constant_form()),
            8 | 9 => {
                let address = word.address(Operation::Add, Operand::Constant(word.signed_constant(16)), 17);
                Some(word.to_access(word.bit(28), address, Width::Word, true))
            }
            10 | 11 => word.decode_indexed_access(),
            12 => word.decode_register_form(),
            13 => word.decode_bit_count(),
            14 => Some(word.decode_conditional_form()),
            _ => word.decode_special_form(),
        }
    }
}
