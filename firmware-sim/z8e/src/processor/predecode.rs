//! The translation of an instruction to the form that the interpreter executes.

use strum::VariantArray;

use super::state::{BRANCH_DELAY, LOAD_DELAY};
use crate::instruction::{Address, Condition, Instruction, Operand, Operation, Register, Width};
use crate::registers::SpecialRegister;
use crate::sram::SRAM_SIZE;

/// The index in the register array that receives the results for r0 and r1.
const DISCARD: u8 = 32;
const DISPATCH_ADDRESS: u32 = SpecialRegister::Dispatch.address();
/// The address of the register's low half.
const ACKNOWLEDGED_ADDRESS: u32 = SpecialRegister::PcieAcknowledged.address() + 2;

/// The handler of a [`MicroOp`]. In the descriptions, `d`, `a` and `b` are its registers and `k` is its constant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Nop,
    // `d = a op k`
    AddConstant,
    AndConstant,
    OrConstant,
    XorConstant,
    ShiftLeft,
    ShiftRight,
    ShiftRightSigned,
    /// `d` becomes the block's address plus `k`.
    AddPc,
    /// `d = k`
    Constant,
    /// `d` becomes whether the condition holds.
    SetIf,
    // `d = a op b`
    Add,
    Subtract,
    And,
    Or,
    Xor,
    ShiftLogical,
    // `d = a op (b | k)`, where one of `b` and `k` is 0. All but the last set the flags.
    AddSetFlags,
    SubtractSetFlags,
    AndSetFlags,
    OrSetFlags,
    XorSetFlags,
    ShiftLeftSetFlags,
    AddWithCarry,
    // An access to `d` at `k`, which is in SRAM.
    LoadAbsolute,
    StoreAbsolute,
    // The accesses to special registers with which each handler of the vendor's firmware ends.
    LoadAcknowledged,
    Dispatch,
    LoadEvent,
    // An access to `d` at `a + k`.
    LoadWord,
    StoreWord,
    // An access to `d` at `a + b + k`.
    LoadWordIndexed,
    LoadHalf,
    LoadHalfSigned,
    LoadByte,
    LoadByteSigned,
    StoreWordIndexed,
    StoreHalf,
    StoreByte,
    // An access to `d` at `a + k` if `b` is 1, or at `a` if it is 0. Then `a += k`.
    LoadWordUpdate,
    StoreWordUpdate,
    /// A jump to the word at `a + b + k`.
    LoadPc,
    // A jump to `a + k`. The last one tests any condition.
    Branch,
    BranchIfEqual,
    BranchIfNotEqual,
    BranchIfNotNegative,
    BranchIf,
}

impl Kind {
    pub(super) fn is_store(self) -> bool {
        use Kind::*;
        matches!(self, StoreAbsolute | StoreWord | StoreWordIndexed | StoreHalf | StoreByte | StoreWordUpdate)
    }

    /// Returns the number of delay slots, which is 0 unless this is a jump.
    pub(super) fn delay_slot_count(self) -> usize {
        match self {
            Kind::LoadPc => LOAD_DELAY as usize,
            Kind::Branch
            | Kind::BranchIfEqual
            | Kind::BranchIfNotEqual
            | Kind::BranchIfNotNegative
            | Kind::BranchIf => BRANCH_DELAY as usize,
            _ => 0,
        }
    }
}

/// A predecoded instruction.
#[derive(Clone, Copy)]
pub(super) struct MicroOp {
    pub(super) kind: Kind,
    pub(super) d: u8,
    pub(super) a: u8,
    /// For a handler that tests a condition, its discriminant.
    pub(super) b: u8,
    pub(super) constant: u32,
}

/// Returns the array index of a register that is read, unless it is the program counter.
fn source_index(register: Register) -> Option<u8> {
    (register != Register::PC).then_some(register.number())
}

/// Returns the array index of a register that is written, unless it is the program counter.
fn destination_index(register: Register) -> Option<u8> {
    source_index(register).map(|index| if index < Register::PC.number() { DISCARD } else { index })
}

/// Returns `b` and `k` for `operand`. The unused one is 0.
fn split_operand(operand: Operand) -> Option<(u8, u32)> {
    match operand {
        Operand::Register(register) => Some((source_index(register)?, 0)),
        Operand::Constant(constant) => Some((0, constant)),
    }
}

impl MicroOp {
    /// Translates `word`, which has `position` instructions before it in its block. Returns `None` if it is illegal or
    /// has no handler.
    pub(super) fn from_word(word: u32, position: usize) -> Option<MicroOp> {
        let mut operation = MicroOp::translate(Instruction::decode(word)?)?;
        if operation.kind == Kind::AddPc {
            operation.constant = operation.constant.wrapping_add(4 * position as u32);
        }
        Some(operation)
    }

    #[inline(always)]
    pub(super) fn condition(&self) -> Condition {
        Condition::VARIANTS[usize::from(self.b % 16)]
    }

    fn new(kind: Kind, d: u8, a: u8, (b, constant): (u8, u32)) -> MicroOp {
        MicroOp { kind, d, a, b, constant }
    }

    fn translate(instruction: Instruction) -> Option<MicroOp> {
        match instruction {
            Instruction::Compute {
                operation,
                destination,
                left,
                right,
                sets_flags,
                condition: Condition::Always,
            } => {
                if sets_flags {
                    MicroOp::translate_flag_setter(operation, destination, left, right)
                } else {
                    MicroOp::translate_compute(operation, destination, left, right)
                }
            }
            Instruction::LoadConstant { destination, value } => MicroOp::translate_compute(
                Operation::Add,
                destination,
                Register::ZERO,
                Operand::Constant(value),
            ),
            Instruction::Load { destination: Register::PC, address, width: Width::Word, .. } => {
                MicroOp::translate_access(Kind::LoadPc, 0, address)
            }
            Instruction::Load { destination, address, width, is_signed } => {
                let kind = match (width, is_signed) {
                    (Width::Word, _) => Kind::LoadWordIndexed,
                    (Width::Half, false) => Kind::LoadHalf,
                    (Width::Half, true) => Kind::LoadHalfSigned,
                    (Width::Byte, false) => Kind::LoadByte,
                    (Width::Byte, true) => Kind::LoadByteSigned,
                };
                MicroOp::translate_access(kind, destination_index(destination)?, address)
            }
            Instruction::Store { source, address, width } => {
                let kind = match width {
                    Width::Word => Kind::StoreWordIndexed,
                    Width::Half => Kind::StoreHalf,
                    Width::Byte => Kind::StoreByte,
                };
                MicroOp::translate_access(kind, source_index(source)?, address)
            }
            Instruction::Branch { condition, base, offset } => {
                let kind = match condition {
                    Condition::Always => Kind::Branch,
                    Condition::Equal => Kind::BranchIfEqual,
                    Condition::NotEqual => Kind::BranchIfNotEqual,
                    Condition::NotNegative => Kind::BranchIfNotNegative,
                    _ => Kind::BranchIf,
                };
                Some(MicroOp::new(kind, 0, source_index(base)?, (condition as u8, offset)))
            }
            Instruction::SetOnCondition { destination, condition } => {
                Some(MicroOp::new(Kind::SetIf, destination_index(destination)?, 0, (condition as u8, 0)))
            }
            _ => None,
        }
    }

    fn translate_flag_setter(
        operation: Operation,
        destination: Register,
        left: Register,
        right: Operand,
    ) -> Option<MicroOp> {
        let kind = match operation {
            Operation::Add => Kind::AddSetFlags,
            Operation::Subtract => Kind::SubtractSetFlags,
            Operation::And => Kind::AndSetFlags,
            Operation::Or => Kind::OrSetFlags,
            Operation::Xor => Kind::XorSetFlags,
            Operation::ShiftLogical | Operation::ShiftArithmetic
                if matches!(right, Operand::Constant(..32)) =>
            {
                Kind::ShiftLeftSetFlags
            }
            _ => return None,
        };
        Some(MicroOp::new(kind, destination_index(destination)?, source_index(left)?, split_operand(right)?))
    }

    fn translate_compute(
        operation: Operation,
        destination: Register,
        left: Register,
        right: Operand,
    ) -> Option<MicroOp> {
        use Operation::*;
        let (b, constant) = split_operand(right)?;
        // Register 0 is the same as the constant 0.
        let (is_constant, right_shift) = (b == 0, constant.wrapping_neg());
        let (kind, constant) = match operation {
            Add if is_constant => (Kind::AddConstant, constant),
            Or if is_constant && constant == 0 => (Kind::AddConstant, 0),
            Subtract if is_constant => (Kind::AddConstant, constant.wrapping_neg()),
            And if is_constant => (Kind::AndConstant, constant),
            Or if is_constant => (Kind::OrConstant, constant),
            Xor if is_constant => (Kind::XorConstant, constant),
            ShiftLogical | ShiftArithmetic if is_constant && constant < 32 => (Kind::ShiftLeft, constant),
            ShiftLogical if is_constant && right_shift < 32 => (Kind::ShiftRight, right_shift),
            ShiftArithmetic if is_constant && right_shift < 32 => (Kind::ShiftRightSigned, right_shift),
            Add => (Kind::Add, 0),
            Subtract => (Kind::Subtract, 0),
            And => (Kind::And, 0),
            Or => (Kind::Or, 0),
            Xor => (Kind::Xor, 0),
            ShiftLogical if !is_constant => (Kind::ShiftLogical, 0),
            AddWithCarry => (Kind::AddWithCarry, constant),
            _ => return None,
        };
        Some(match (kind, destination_index(destination), source_index(left)) {
            (_, Some(DISCARD), _) => MicroOp::new(Kind::Nop, 0, 0, (0, 0)),
            (Kind::AddConstant | Kind::OrConstant, Some(d), Some(0)) => {
                MicroOp::new(Kind::Constant, d, 0, (0, constant))
            }
            (Kind::AddConstant, Some(d), None) => MicroOp::new(Kind::AddPc, d, 0, (0, constant)),
            (Kind::AddConstant, None, Some(a)) => MicroOp::new(Kind::Branch, 0, a, (0, constant)),
            (_, d, a) => MicroOp::new(kind, d?, a?, (b, constant)),
        })
    }

    /// Translates an access to the register index `d`. `kind` is the handler for `a + b + k`.
    fn translate_access(kind: Kind, d: u8, address: Address) -> Option<MicroOp> {
        let (a, (b, constant)) = (source_index(address.base)?, split_operand(address.offset)?);
        if address.operation != Operation::Add {
            return None;
        }
        if address.updates_base {
            let kind = match kind {
                _ if b != 0 || destination_index(address.base) == Some(DISCARD) => return None,
                Kind::LoadWordIndexed => Kind::LoadWordUpdate,
                Kind::StoreWordIndexed => Kind::StoreWordUpdate,
                _ => return None,
            };
            return Some(MicroOp::new(kind, d, a, (address.applies_offset.into(), constant)));
        }
        let offset = if address.applies_offset { (b, constant) } else { (0, 0) };
        let is_in_sram = (offset.1 as usize) < SRAM_SIZE;
        let kind = match (kind, offset) {
            (Kind::LoadWordIndexed, (0, _)) if a == 0 && is_in_sram => Kind::LoadAbsolute,
            (Kind::StoreWordIndexed, (0, _)) if a == 0 && is_in_sram => Kind::StoreAbsolute,
            (Kind::LoadHalf, (0, ACKNOWLEDGED_ADDRESS)) if a == 0 => Kind::LoadAcknowledged,
            (Kind::StoreWordIndexed, (0, DISPATCH_ADDRESS)) if a == 0 => Kind::Dispatch,
            (Kind::LoadHalf, (0, DISPATCH_ADDRESS)) if a == 0 => Kind::LoadEvent,
            (Kind::LoadWordIndexed, (0, _)) => Kind::LoadWord,
            (Kind::StoreWordIndexed, (0, _)) => Kind::StoreWord,
            _ => kind,
        };
        Some(MicroOp::new(kind, d, a, offset))
    }
}
