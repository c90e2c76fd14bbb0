//! The processor's registers, and the definition of every instruction.

use super::alu::{Outcome, compute};
use crate::bus::Bus;
use crate::fault::FaultCause;
use crate::instruction::{Address, BitCount, Instruction, Operand, Register, Width};
use crate::sram::SRAM_SIZE;

/// The number of instructions that still run after a branch, or after arithmetic into the program counter.
pub(super) const BRANCH_DELAY: u64 = 1;
/// The number of instructions that still run after a load into the program counter.
pub(super) const LOAD_DELAY: u64 = 2;

/// The jumps whose delay slots are running, by the cycle at which they take effect, modulo 4.
#[derive(Clone, Copy, Default)]
pub(super) struct PendingJumps {
    targets: [u32; 4],
    /// One bit for each valid element of `targets`.
    valid_mask: u32,
}

impl PendingJumps {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.valid_mask == 0
    }

    /// Schedules a jump by the instruction at `cycle`. It replaces an earlier one that is due at the same time.
    #[inline(always)]
    fn schedule(&mut self, cycle: u64, delay: u64, target: u32) {
        let index = cycle.wrapping_add(1 + delay) as usize % 4;
        self.targets[index] = target & !3;
        self.valid_mask |= 1 << index;
    }

    /// Removes and returns the address of the instruction at `cycle`, if a jump determines it.
    #[inline(always)]
    fn take(&mut self, cycle: u64) -> Option<u32> {
        let index = cycle as usize % 4;
        let is_due = self.valid_mask & 1 << index != 0;
        self.valid_mask &= !(1 << index);
        is_due.then_some(self.targets[index])
    }
}

/// The part of a [`State`] that determines the following instructions.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Snapshot {
    registers: [u32; 32],
    flags: Outcome,
    jumps: [Option<u32>; 4],
}

#[derive(Clone)]
pub(crate) struct State {
    /// Indexed by register number. The length lets any `u8` index it unchecked, and predecoded instructions direct
    /// discarded results to an element above 31.
    pub(super) registers: [u32; 256],
    pub(super) flags: Outcome,
    pub(super) pc: u32,
    pub(super) jumps: PendingJumps,
    /// The number of instructions that have been executed or skipped.
    pub(super) cycle: u64,
}

#[inline(always)]
pub(super) fn extend_sign(value: u32, width: Width) -> u32 {
    let shift = 32 - 8 * width as u32;
    ((value << shift).cast_signed() >> shift).cast_unsigned()
}

impl State {
    pub(crate) fn new() -> State {
        let mut registers = [0; 256];
        registers[usize::from(Register::ONES.number())] = u32::MAX;
        State { registers, flags: Outcome::from_value(1), pc: 0, jumps: PendingJumps::default(), cycle: 0 }
    }

    pub(crate) fn pc(&self) -> u32 {
        self.pc
    }

    pub(crate) fn cycle(&self) -> u64 {
        self.cycle
    }

    /// Returns r0 to r31.
    pub(crate) fn general_registers(&self) -> [u32; 32] {
        std::array::from_fn(|number| self.read(Register::from_field(number as u32)))
    }

    /// Returns the flags N, Z, C and V in bits 3 to 0.
    pub(crate) fn flag_bits(&self) -> u32 {
        let Outcome { value, carry, overflow } = self.flags;
        value >> 31 << 3 | u32::from(value == 0) << 2 | u32::from(carry) << 1 | u32::from(overflow)
    }

    pub(crate) fn take_snapshot(&self) -> Snapshot {
        let mut jumps = self.jumps;
        let jumps = std::array::from_fn(|distance| jumps.take(self.cycle + distance as u64));
        Snapshot { registers: self.general_registers(), flags: self.flags, jumps }
    }

    /// Lets `cycle_count` cycles pass without an instruction.
    pub(crate) fn skip_cycles(&mut self, cycle_count: u64) {
        let rotation = (cycle_count % 4) as usize;
        self.jumps.targets.rotate_right(rotation);
        self.jumps.valid_mask = (self.jumps.valid_mask * 0x11) >> (4 - rotation) & 0xf;
        self.cycle += cycle_count;
    }

    #[inline]
    fn read(&self, register: Register) -> u32 {
        if register == Register::PC { self.pc } else { self.registers[usize::from(register.number())] }
    }

    #[inline]
    fn read_operand(&self, operand: Operand) -> u32 {
        match operand {
            Operand::Register(register) => self.read(register),
            Operand::Constant(value) => value,
        }
    }

    /// Writes `register`. A write to the program counter takes effect after `delay` more instructions.
    #[inline]
    fn write(&mut self, register: Register, value: u32, delay: u64) {
        match register {
            Register::ZERO | Register::ONES => {}
            Register::PC => self.jumps.schedule(self.cycle, delay, value),
            _ => self.registers[usize::from(register.number())] = value,
        }
    }

    /// Returns the address that an access with `address` uses, and the base combined with the offset.
    pub(crate) fn resolve_address(&self, address: &Address) -> (u32, u32) {
        let base = self.read(address.base);
        let combined =
            compute(address.operation, base, self.read_operand(address.offset), self.flags.carry).value;
        (if address.applies_offset { combined } else { base }, combined)
    }

    fn update_base(&mut self, address: &Address, combined: u32) {
        if address.updates_base {
            self.write(address.base, combined, BRANCH_DELAY);
        }
    }

    /// Executes `instruction` as the one at the program counter, and advances to the next. After an error, the state
    /// is unchanged.
    pub(crate) fn execute(&mut self, instruction: &Instruction, bus: &mut Bus<'_>) -> Result<(), FaultCause> {
        let sram = bus.sram;
        match *instruction {
            Instruction::Compute { operation, destination, left, right, sets_flags, condition } => {
                if self.flags.satisfies(condition) {
                    let outcome =
                        compute(operation, self.read(left), self.read_operand(right), self.flags.carry);
                    self.write(destination, outcome.value, BRANCH_DELAY);
                    if sets_flags {
                        self.flags = outcome;
                    }
                }
            }
            Instruction::Select { destination, if_true, if_false, condition } => {
                let source = if self.flags.satisfies(condition) { if_true } else { if_false };
                self.write(destination, self.read(source), BRANCH_DELAY);
            }
            Instruction::CountBits { count, destination, source } => {
                let bit_count = match count {
                    BitCount::Ones => self.read(source).count_ones(),
                    BitCount::LeadingZeros => self.read(source).leading_zeros(),
                    BitCount::TrailingZeros => self.read(source).trailing_zeros(),
                };
                self.write(destination, bit_count, BRANCH_DELAY);
            }
            Instruction::LoadConstant { destination, value } => self.write(destination, value, BRANCH_DELAY),
            Instruction::Load { destination, address, width, is_signed } => {
                let (source, combined) = self.resolve_address(&address);
                let value = if (source as usize) < SRAM_SIZE {
                    sram.load(source, width)
                } else {
                    bus.load_special(source, width, self.cycle)?
                };
                self.update_base(&address, combined);
                self.write(
                    destination,
                    if is_signed { extend_sign(value, width) } else { value },
                    LOAD_DELAY,
                );
            }
            Instruction::Store { source, address, width } => {
                let ((target, combined), value) = (self.resolve_address(&address), self.read(source));
                if (target as usize) < SRAM_SIZE {
                    sram.store(target, width, value);
                } else {
                    bus.store_special(target, width, value, self.cycle)?;
                }
                self.update_base(&address, combined);
            }
            Instruction::Branch { condition, base, offset } => {
                if self.flags.satisfies(condition) {
                    self.write(Register::PC, self.read(base).wrapping_add(offset), BRANCH_DELAY);
                }
            }
            Instruction::SetOnCondition { destination, condition } => {
                self.write(destination, self.flags.satisfies(condition).into(), BRANCH_DELAY);
            }
        }
        self.cycle += 1;
        self.pc = self.jumps.take(self.cycle).unwrap_or(self.pc.wrapping_add(4));
        Ok(())
    }

    /// Fetches and decodes the instruction at the program counter, and passes it to the host's tracer.
    pub(crate) fn fetch(&self, bus: &mut Bus<'_>) -> Result<Instruction, FaultCause> {
        let word = bus.sram.load(self.pc, Width::Word);
        if bus.host.is_tracing_instructions() {
            bus.host.trace_instruction(self.pc, word);
        }
        Instruction::decode(word).ok_or(FaultCause::IllegalInstruction(word))
    }

    /// Executes the instruction at the program counter, and returns the address to which it has stored.
    #[inline(never)]
    pub(crate) fn step(&mut self, bus: &mut Bus<'_>) -> Result<Option<u32>, FaultCause> {
        let instruction = self.fetch(bus)?;
        let target = match &instruction {
            Instruction::Store { address, .. } => Some(self.resolve_address(address).0),
            _ => None,
        };
        self.execute(&instruction, bus).map(|()| target)
    }
}
