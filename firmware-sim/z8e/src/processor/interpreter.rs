//! The interpreter, which executes the predecoded blocks.

use super::alu::{Outcome, compute};
use super::code_cache::{CodeCache, CodeWatch};
use super::predecode::{Kind, MicroOp};
use super::state::{State, extend_sign};
use crate::bus::Bus;
use crate::fault::FaultCause;
use crate::instruction::{Condition, Operation, Width};
use crate::registers::SpecialRegister;
use crate::sram::{SRAM_SIZE, Sram, WORD_COUNT};

/// The translation of one instruction takes about as long as the engines take to move this many bytes.
const TRANSLATION_COST: usize = 256;

pub(crate) struct Interpreter {
    code: CodeCache,
}

/// An early end of a block.
struct Exit {
    /// The number of completed instructions.
    executed_count: usize,
    result: Result<(), FaultCause>,
}

/// The execution of one block. The program counter and the cycle in `state` remain those of its first instruction.
struct BlockRun<'a, 'b> {
    state: &'a mut State,
    bus: &'a mut Bus<'b>,
    sram: Sram<'b>,
    watch: &'a mut CodeWatch,
    len: usize,
    /// The operations after the current one.
    remaining: std::slice::Iter<'a, MicroOp>,
    /// The address at which execution continues after the block.
    next_pc: u32,
    exit: Option<Exit>,
}

impl Interpreter {
    pub(crate) fn new() -> Interpreter {
        Interpreter { code: CodeCache::new() }
    }

    /// Declares that any word of SRAM may have been changed by something other than [`Interpreter::run`].
    pub(crate) fn revalidate_code(&mut self) {
        self.code.watch_mut().start_epoch();
    }

    /// Executes blocks until it has executed at least `instruction_count` instructions, or the bus must yield. After
    /// an error, the program counter is that of the failed instruction.
    #[inline(never)]
    pub(crate) fn run(
        &mut self,
        state: &mut State,
        bus: &mut Bus<'_>,
        instruction_count: u64,
    ) -> Result<(), FaultCause> {
        let (sram, code) = (Sram::new(bus.sram.span()), &mut self.code);
        let end_cycle = state.cycle + instruction_count;
        while state.cycle < end_cycle && !bus.must_yield() {
            let word_index = state.pc as usize / 4 % WORD_COUNT;
            if state.jumps.is_empty() {
                let Some((operations, watch)) = code.find_current_block(word_index) else {
                    std::hint::cold_path();
                    bus.add_work(TRANSLATION_COST * code.load_block(sram, word_index));
                    continue;
                };
                if !operations.is_empty() {
                    let (len, remaining) = (operations.len(), operations.iter());
                    let next_pc = state.pc.wrapping_add(4 * len as u32);
                    BlockRun { state, bus, sram, watch, len, remaining, next_pc, exit: None }.run()?;
                    continue;
                }
            }
            std::hint::cold_path();
            let watch = code.watch_mut();
            if state
                .step(bus)?
                .is_some_and(|target| target as usize >= SRAM_SIZE || watch.record_store(target))
            {
                watch.start_epoch();
            }
        }
        Ok(())
    }
}

impl BlockRun<'_, '_> {
    #[inline(always)]
    fn run(mut self) -> Result<(), FaultCause> {
        // An early end empties `remaining`, so that the loop has a single test.
        while let Some(op) = self.remaining.next() {
            self.execute(op);
        }
        if let Some(Exit { executed_count, result }) = self.exit {
            std::hint::cold_path();
            self.state.cycle += executed_count as u64;
            self.state.pc = self.state.pc.wrapping_add(4 * executed_count as u32);
            return result;
        }
        self.state.cycle = self.state.cycle.wrapping_add(self.len as u64);
        self.state.pc = self.next_pc & !3;
        Ok(())
    }

    /// Returns the number of instructions before the current one.
    #[inline(always)]
    fn position(&self) -> usize {
        self.len.wrapping_sub(self.remaining.len() + 1)
    }

    #[inline(always)]
    fn cycle(&self) -> u64 {
        self.state.cycle.wrapping_add(self.position() as u64)
    }

    /// Ends the block, after the current instruction if `result` is `Ok`, and otherwise before it.
    #[inline(always)]
    fn stop(&mut self, result: Result<(), FaultCause>) {
        std::hint::cold_path();
        self.exit = Some(Exit { executed_count: self.position() + usize::from(result.is_ok()), result });
        self.remaining = [].iter();
    }

    /// Leaves the block after a store that may have changed code. A store in a delay slot is the last instruction.
    #[inline(always)]
    fn handle_code_change(&mut self) {
        self.watch.start_epoch();
        if self.remaining.len() > 0 {
            self.stop(Ok(()));
        }
    }

    /// Sets the flags field by field, which takes fewer instructions than packing them into a word.
    #[inline(always)]
    fn write_with_flags(&mut self, index: u8, Outcome { value, carry, overflow }: Outcome) {
        let flags = &mut self.state.flags;
        (flags.value, flags.carry, flags.overflow) = (value, carry, overflow);
        self.write(index, value);
    }

    #[inline(always)]
    fn read(&self, index: u8) -> u32 {
        self.state.registers[usize::from(index)]
    }

    #[inline(always)]
    fn write(&mut self, index: u8, value: u32) {
        self.state.registers[usize::from(index)] = value;
    }

    #[inline(always)]
    fn compute(&mut self, op: &MicroOp, operation: Operation, right: u32) {
        self.write(op.d, compute(operation, self.read(op.a), right, self.state.flags.carry).value);
    }

    #[inline(always)]
    fn compute_with_flags(&mut self, op: &MicroOp, operation: Operation) {
        self.write_with_flags(
            op.d,
            compute(operation, self.read(op.a), self.read(op.b) | op.constant, false),
        );
    }

    #[inline(always)]
    fn offset_address(&self, op: &MicroOp) -> u32 {
        self.read(op.a).wrapping_add(op.constant)
    }

    #[inline(always)]
    fn indexed_address(&self, op: &MicroOp) -> u32 {
        self.offset_address(op).wrapping_add(self.read(op.b))
    }

    /// Returns the address of an access that updates its base.
    #[inline(always)]
    fn updating_address(&self, op: &MicroOp) -> u32 {
        if op.b == 0 { self.read(op.a) } else { self.offset_address(op) }
    }

    #[inline(always)]
    fn load(&mut self, address: u32, width: Width) -> Option<u32> {
        if (address as usize) < SRAM_SIZE {
            return Some(self.sram.load(address, width));
        }
        self.bus.load_special(address, width, self.cycle()).map_err(|cause| self.stop(Err(cause))).ok()
    }

    #[inline(always)]
    fn load_indexed(&mut self, op: &MicroOp, width: Width, is_signed: bool) -> Option<()> {
        let value = self.load(self.indexed_address(op), width)?;
        self.write(op.d, if is_signed { extend_sign(value, width) } else { value });
        Some(())
    }

    #[inline(always)]
    fn store(&mut self, op: &MicroOp, address: u32, width: Width) -> Option<()> {
        if self.write_memory(op, address, width)? {
            self.handle_code_change();
        }
        Some(())
    }

    /// Stores register `d`, and returns whether that may have changed code.
    #[inline(always)]
    fn write_memory(&mut self, op: &MicroOp, address: u32, width: Width) -> Option<bool> {
        let value = self.read(op.d);
        if (address as usize) < SRAM_SIZE {
            self.sram.store(address, width, value);
            return Some(self.watch.record_store(address));
        }
        self.bus
            .store_special(address, width, value, self.cycle())
            .map_err(|cause| self.stop(Err(cause)))
            .ok()
    }

    #[inline(always)]
    fn branch(&mut self, op: &MicroOp, condition: Condition) {
        if self.state.flags.satisfies(condition) {
            self.next_pc = self.offset_address(op);
        }
    }

    /// Executes `op`. Here and in the accesses to memory, `None` means that a fault has stopped the block.
    #[inline(always)]
    fn execute(&mut self, op: &MicroOp) -> Option<()> {
        match op.kind {
            Kind::Nop => {}
            Kind::AddConstant => self.compute(op, Operation::Add, op.constant),
            Kind::AndConstant => self.compute(op, Operation::And, op.constant),
            Kind::OrConstant => self.compute(op, Operation::Or, op.constant),
            Kind::XorConstant => self.compute(op, Operation::Xor, op.constant),
            Kind::ShiftLeft => self.write(op.d, self.read(op.a).wrapping_shl(op.constant)),
            Kind::ShiftRight => self.write(op.d, self.read(op.a).wrapping_shr(op.constant)),
            Kind::ShiftRightSigned => {
                self.write(op.d, self.read(op.a).cast_signed().wrapping_shr(op.constant).cast_unsigned());
            }
            Kind::AddPc => self.write(op.d, self.state.pc.wrapping_add(op.constant)),
            Kind::Constant => self.write(op.d, op.constant),
            Kind::Add => self.compute(op, Operation::Add, self.read(op.b)),
            Kind::Subtract => self.compute(op, Operation::Subtract, self.read(op.b)),
            Kind::And => self.compute(op, Operation::And, self.read(op.b)),
            Kind::Or => self.compute(op, Operation::Or, self.read(op.b)),
            Kind::Xor => self.compute(op, Operation::Xor, self.read(op.b)),
            Kind::ShiftLogical => self.compute(op, Operation::ShiftLogical, self.read(op.b)),
            Kind::AddSetFlags => self.compute_with_flags(op, Operation::Add),
            Kind::SubtractSetFlags => self.compute_with_flags(op, Operation::Subtract),
            Kind::AndSetFlags => self.compute_with_flags(op, Operation::And),
            Kind::OrSetFlags => self.compute_with_flags(op, Operation::Or),
            Kind::XorSetFlags => self.compute_with_flags(op, Operation::Xor),
            Kind::ShiftLeftSetFlags => {
                self.write_with_flags(op.d, Outcome::from_value(self.read(op.a).wrapping_shl(op.constant)));
            }
            Kind::SetIf => self.write(op.d, self.state.flags.satisfies(op.condition()).into()),
            Kind::LoadAbsolute => self.write(op.d, self.sram.load(op.constant, Width::Word)),
            Kind::StoreAbsolute => self.store(op, op.constant % SRAM_SIZE as u32, Width::Word)?,
            Kind::LoadEvent => {
                self.write(op.d, self.bus.peripherals.peek(SpecialRegister::Dispatch, 0) >> 16)
            }
            Kind::LoadAcknowledged => {
                self.write(op.d, self.bus.peripherals.peek(SpecialRegister::PcieAcknowledged, 0))
            }
            Kind::Dispatch => self.bus.peripherals.dispatch(self.read(op.d), self.cycle()),
            Kind::AddWithCarry => self.compute(op, Operation::AddWithCarry, self.read(op.b) | op.constant),
            Kind::LoadWord => {
                let value = self.load(self.offset_address(op), Width::Word)?;
                self.write(op.d, value);
            }
            Kind::StoreWord => self.store(op, self.offset_address(op), Width::Word)?,
            Kind::LoadWordIndexed => self.load_indexed(op, Width::Word, false)?,
            Kind::LoadHalf => self.load_indexed(op, Width::Half, false)?,
            Kind::LoadHalfSigned => self.load_indexed(op, Width::Half, true)?,
            Kind::LoadByte => self.load_indexed(op, Width::Byte, false)?,
            Kind::LoadByteSigned => self.load_indexed(op, Width::Byte, true)?,
            Kind::StoreWordIndexed => self.store(op, self.indexed_address(op), Width::Word)?,
            Kind::StoreHalf => self.store(op, self.indexed_address(op), Width::Half)?,
            Kind::StoreByte => self.store(op, self.indexed_address(op), Width::Byte)?,
            Kind::LoadWordUpdate => {
                let value = self.load(self.updating_address(op), Width::Word)?;
                self.write(op.a, self.offset_address(op));
                self.write(op.d, value);
            }
            Kind::StoreWordUpdate => {
                let may_have_changed_code = self.write_memory(op, self.updating_address(op), Width::Word)?;
                self.write(op.a, self.offset_address(op));
                if may_have_changed_code {
                    self.handle_code_change();
                }
            }
            Kind::LoadPc => self.next_pc = self.load(self.indexed_address(op), Width::Word)?,
            Kind::Branch => self.branch(op, Condition::Always),
            Kind::BranchIfEqual => self.branch(op, Condition::Equal),
            Kind::BranchIfNotEqual => self.branch(op, Condition::NotEqual),
            Kind::BranchIfNotNegative => self.branch(op, Condition::NotNegative),
            Kind::BranchIf => self.branch(op, op.condition()),
        }
        Some(())
    }
}
