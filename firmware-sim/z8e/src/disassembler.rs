//! Prints instructions in the syntax of LLVM's `lanai` target.

use std::fmt::{self, Display, Formatter};

use crate::instruction::{Address, BitCount, Condition, Instruction, Operand, Operation, Register, Width};

/// Returns the assembly text of `word`, which is a `.long` directive if it is no instruction.
pub fn disassemble(word: u32) -> impl Display {
    fmt::from_fn(move |f| match Instruction::decode(word) {
        Some(instruction) => instruction.fmt(f),
        None => write!(f, ".long {word:#010x}"),
    })
}

impl Display for Register {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(match self.number() {
            2 => "%pc",
            4 => "%sp",
            5 => "%fp",
            8 => "%rv",
            10 => "%rr1",
            11 => "%rr2",
            15 => "%rca",
            number => return write!(f, "%r{number}"),
        })
    }
}

impl Display for Operation {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Operation::Add => "add",
            Operation::AddWithCarry => "addc",
            Operation::Subtract => "sub",
            Operation::SubtractWithBorrow => "subb",
            Operation::And => "and",
            Operation::Or => "or",
            Operation::Xor => "xor",
            Operation::ShiftLogical => "sh",
            Operation::ShiftArithmetic => "sha",
        })
    }
}

impl Display for Condition {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        const SUFFIXES: [&str; 16] = [
            "t", "f", "ugt", "ule", "ult", "uge", "ne", "eq", "vc", "vs", "pl", "mi", "ge", "lt", "gt", "le",
        ];
        f.write_str(SUFFIXES[*self as usize])
    }
}

fn get_width_suffix(width: Width) -> &'static str {
    match width {
        Width::Byte => ".b",
        Width::Half => ".h",
        Width::Word => "",
    }
}

/// Formats `address` for an access of `width`. A `*` marks the update of the base, before or after the access.
fn format_address(address: Address, width: Width) -> impl Display {
    let Address { base, operation, offset, applies_offset, updates_base } = address;
    let mark = move |text| match (updates_base, applies_offset) {
        (false, _) => ("", ""),
        (true, true) => (text, ""),
        (true, false) => ("", text),
    };
    fmt::from_fn(move |f| {
        let (before, after) = mark("*");
        match offset {
            _ if !applies_offset && !updates_base => write!(f, "0[{base}]"),
            Operand::Register(index) => write!(f, "[{before}{base}{after} {operation} {index}]"),
            Operand::Constant(value) if base == Register::ZERO && !updates_base => write!(f, "[{value:#x}]"),
            Operand::Constant(step) if updates_base && step.cast_signed().unsigned_abs() == width as u32 => {
                let (before, after) = mark(if step.cast_signed() < 0 { "--" } else { "++" });
                write!(f, "[{before}{base}{after}]")
            }
            Operand::Constant(value) => write!(f, "{}[{before}{base}{after}]", value.cast_signed()),
        }
    })
}

/// Formats the right operand of `operation`. The count of a shift is signed.
fn format_operand(operand: Operand, operation: Operation) -> impl Display {
    let is_shift = matches!(operation, Operation::ShiftLogical | Operation::ShiftArithmetic);
    fmt::from_fn(move |f| match operand {
        Operand::Register(register) => register.fmt(f),
        Operand::Constant(count) if is_shift && count.cast_signed() < 0 => {
            write!(f, "-{:#x}", count.wrapping_neg())
        }
        Operand::Constant(value) => write!(f, "{value:#x}"),
    })
}

/// Returns the pseudo-instruction for `instruction`, if there is one.
fn find_alias(instruction: &Instruction) -> Option<String> {
    use Operation::{Add, And, Or};
    const ZERO: Register = Register::ZERO;
    let &Instruction::Compute { operation, destination, left, right, sets_flags: false, condition } =
        instruction
    else {
        return None;
    };
    Some(match (operation, left, right, destination, condition) {
        (Add, ZERO, Operand::Constant(1), ZERO, _) => "nop".into(),
        (Add, ZERO, Operand::Constant(value), ..) | (And, Register::ONES, Operand::Constant(value), ..) => {
            format!("mov {value:#x}, {destination}")
        }
        (Add, _, Operand::Register(ZERO), _, Condition::Always) => format!("mov {left}, {destination}"),
        (Or, target, Operand::Register(ZERO), Register::PC, _) => format!("b{condition} {target}"),
        _ => return None,
    })
}

impl Display for Instruction {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if let Some(alias) = find_alias(self) {
            return f.write_str(&alias);
        }
        match *self {
            Instruction::Compute { operation, destination, left, right, sets_flags, condition } => {
                write!(f, "{operation}{}", if sets_flags { ".f" } else { "" })?;
                match condition {
                    Condition::Always => {}
                    // LLVM prints `.f`, which already means that the flags are set.
                    Condition::Never => f.write_str(".never")?,
                    _ => write!(f, ".{condition}")?,
                }
                write!(f, " {left}, {}, {destination}", format_operand(right, operation))
            }
            Instruction::Select { destination, if_true, if_false, condition } => {
                write!(f, "sel.{condition} {if_true}, {if_false}, {destination}")
            }
            Instruction::CountBits { count, destination, source } => {
                let mnemonic = match count {
                    BitCount::Ones => "popc",
                    BitCount::LeadingZeros => "leadz",
                    BitCount::TrailingZeros => "trailz",
                };
                write!(f, "{mnemonic} {source}, {destination}")
            }
            Instruction::LoadConstant { destination, value } => write!(f, "mov {value:#x}, {destination}"),
            Instruction::Load { destination, address, width, is_signed } => {
                let mnemonic = if is_signed { "ld" } else { "uld" };
                write!(
                    f,
                    "{mnemonic}{} {}, {destination}",
                    get_width_suffix(width),
                    format_address(address, width)
                )
            }
            Instruction::Store { source, address, width } => {
                write!(f, "st{} {source}, {}", get_width_suffix(width), format_address(address, width))
            }
            Instruction::Branch { condition, base: Register::ZERO, offset } => {
                write!(f, "b{condition} {offset:#x}")
            }
            Instruction::Branch { condition, base, offset: 0 } => write!(f, "b{condition} {base}"),
            Instruction::Branch { condition, base, offset } => {
                write!(f, "b{condition} {}[{base}]", offset.cast_signed())
            }
            Instruction::SetOnCondition { destination, condition } => write!(f, "s{condition} {destination}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `tests/llvm` compares all other forms with LLVM's disassembler.
    #[test]
    fn disassemble_prints_each_form() {
        for (word, expected) in [
            (0x0000_0001, "nop"),
            (0x4185_0012, "mov 0x12ffff, %r3"),
            (0x718f_fffe, "sha.f %r3, -0x2, %r3"),
            (0x9293_fffc, "st %fp, [--%sp]"),
            (0xa18d_2205, "uld.b [%r3* sub %sp], %r3"),
            (0xa18c_2402, "ld 0[%r3], %r3"),
            (0x8182_fea8, "ld [0xfffffea8], %r3"),
            (0xc18d_2000, "add.never %r3, %sp, %r3"),
            (0xe600_0101, "beq 0x100"),
            (0xe50c_0002, "bult %r3"),
            (0xe10c_fffa, "bt -8[%r3]"),
            (0xffff_ffff, ".long 0xffffffff"),
        ] {
            assert_eq!(disassemble(word).to_string(), expected);
        }
    }
}
