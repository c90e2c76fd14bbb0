//! Decodes and emulates an x86-64 instruction that has accessed a trapped page.

mod alu;
mod registers;

use std::ffi::CStr;
use std::{mem, slice};

use iced_x86::{
    Decoder, DecoderError, DecoderOptions, EncodingKind, Instruction, Mnemonic, OpKind, Register,
};
use libc::{PROT_READ, PROT_WRITE, REG_EFL, REG_RCX, REG_RDI, REG_RIP, REG_RSI, ucontext_t};

use self::alu::Width;
use self::registers::{Registers, Vector};
use crate::error::{Errno, Result, report};
use crate::memory::bars::BarMappings;
use crate::memory::user::UserAddress;

const MAX_INSTRUCTION_LEN: usize = 15;
const PAGE_SIZE: usize = 4096;
const DIRECTION_FLAG: u64 = 1 << 10;
/// The error for an instruction that is not emulated. Any other error is a fault that the hardware would also raise.
const UNSUPPORTED: Errno = Errno::NOSYS;

/// Builds the decoder's tables, which allocates memory and so must not be left to the signal handler.
pub(super) fn initialize_decoder() {
    _ = Decoder::new(64, &[0x90], DecoderOptions::NONE).decode();
}

/// Executes the instruction at which `context` was interrupted, and advances `context` past it.
pub(super) fn emulate_instruction(context: &mut ucontext_t, bars: &BarMappings) -> Result<()> {
    let mut registers = Registers(context);
    let address = *registers.raw(REG_RIP) as usize;
    if bars.find(address).is_some() {
        return Err(Errno::FAULT);
    }
    // The next page may be unmapped, unless the instruction extends into it.
    let (instruction, bytes) = decode(address, MAX_INSTRUCTION_LEN.min(PAGE_SIZE - address % PAGE_SIZE))
        .or_else(|| decode(address, MAX_INSTRUCTION_LEN))
        .ok_or(Errno::FAULT)?;
    let result = Emulator { instruction, registers, bars }.execute();
    if result == Err(UNSUPPORTED) {
        let name = format!("{:?}", instruction.mnemonic()).to_lowercase();
        let location = describe_location(address);
        report(format_args!(
            "cannot emulate the instruction `{name}` {bytes:02x?} at {location} on a trapped page"
        ));
    }
    result
}

/// Decodes the instruction at `address`. Returns `None` if it is longer than `max_len`.
fn decode(address: usize, max_len: usize) -> Option<(Instruction, &'static [u8])> {
    // SAFETY: the processor has just fetched the instruction, and the caller stays within its pages.
    let bytes = unsafe { slice::from_raw_parts(address as *const u8, max_len) };
    let mut decoder = Decoder::with_ip(64, bytes, address as u64, DecoderOptions::NONE);
    let instruction = decoder.decode();
    (decoder.last_error() != DecoderError::NoMoreBytes).then(|| (instruction, &bytes[..instruction.len()]))
}

/// Formats `address` as a file and an offset, which `addr2line` accepts.
fn describe_location(address: usize) -> String {
    // SAFETY: zeros are a valid `Dl_info`, and a successful call sets the file name to a C string.
    unsafe {
        let mut info: libc::Dl_info = mem::zeroed();
        if libc::dladdr(address as *const _, &mut info) == 0 {
            return format!("{address:#x}");
        }
        format!("{}+{:#x}", CStr::from_ptr(info.dli_fname).to_string_lossy(), address - info.dli_fbase.addr())
    }
}

struct Emulator<'a> {
    instruction: Instruction,
    registers: Registers<'a>,
    bars: &'a BarMappings,
}

impl Emulator<'_> {
    fn execute(mut self) -> Result<()> {
        use Mnemonic::*;
        match self.instruction.mnemonic() {
            Movsb | Movsw | Movsd | Movsq | Stosb | Stosw | Stosd | Stosq
                if self.instruction.is_string_instruction() =>
            {
                return self.move_string_element();
            }
            Mov | Movzx | Movnti | Movdiri => self.move_operand(|_, value| value)?,
            Movsx | Movsxd => self.move_operand(|width, value| width.sign_extend(value) as u64)?,
            Movbe => self.move_operand(|width, value| value.swap_bytes() >> (64 - 8 * width.0))?,
            Xchg => {
                let (first, second) = (self.read_operand(0)?, self.read_operand(1)?);
                self.write_operand(0, second)?;
                self.write_operand(1, first)?;
            }
            Movd | Movq | Movss | Movsd | Movups | Movupd | Movaps | Movapd | Movdqu | Movdqa | Lddqu
            | Movntdq | Movntdqa | Movntps | Movntpd | Vmovd | Vmovq | Vmovss | Vmovsd | Vmovups
            | Vmovupd | Vmovaps | Vmovapd | Vmovdqu | Vmovdqa | Vlddqu | Vmovntdq | Vmovntdqa | Vmovntps
            | Vmovntpd | Vmovdqu8 | Vmovdqu16 | Vmovdqu32 | Vmovdqu64 | Vmovdqa32 | Vmovdqa64 => {
                self.move_vector()?
            }
            _ => self.execute_arithmetic()?,
        }
        *self.registers.raw(REG_RIP) = self.instruction.next_ip();
        Ok(())
    }

    /// Returns the width of the memory operand.
    fn width(&self) -> Width {
        Width(self.instruction.memory_size().size())
    }

    fn move_operand(&mut self, convert: impl FnOnce(Width, u64) -> u64) -> Result<()> {
        let value = convert(self.width(), self.read_operand(1)?);
        self.write_operand(0, value)
    }

    fn execute_arithmetic(&mut self) -> Result<()> {
        use Mnemonic::{Bt, Btc, Btr, Bts, Cmp, Imul, Test};
        let (mnemonic, operand_count) = (self.instruction.mnemonic(), self.instruction.op_count());
        let operation = alu::find_operation(mnemonic).ok_or(UNSUPPORTED)?;
        // A bit index in a register also selects the address, and `imul` with one operand has implicit ones.
        let has_register_index =
            matches!(mnemonic, Bt | Bts | Btr | Btc) && self.instruction.op1_kind() == OpKind::Register;
        if has_register_index || mnemonic == Imul && operand_count == 1 {
            return Err(UNSUPPORTED);
        }
        let (left, right) = match operand_count {
            1 => (self.read_operand(0)?, 0),
            _ => (self.read_operand(operand_count - 2)?, self.read_operand(operand_count - 1)?),
        };
        let mut flags = *self.registers.raw(REG_EFL);
        let result = operation(self.width(), left, right, &mut flags);
        if !matches!(mnemonic, Cmp | Test | Bt) {
            self.write_operand(0, result)?;
        }
        *self.registers.raw(REG_EFL) = flags;
        Ok(())
    }

    /// Executes one iteration of `movs` or `stos`. With a `rep` prefix, the processor continues with the next.
    fn move_string_element(&mut self) -> Result<()> {
        if self.instruction.op0_kind() != OpKind::MemoryESRDI {
            return Err(UNSUPPORTED);
        }
        self.move_operand(|_, value| value)?;
        let is_descending = *self.registers.raw(REG_EFL) & DIRECTION_FLAG != 0;
        let step = self.width().0 as i64 * if is_descending { -1 } else { 1 };
        let source = (self.instruction.op1_kind() != OpKind::Register).then_some(REG_RSI);
        for index in source.into_iter().chain([REG_RDI]) {
            let pointer = self.registers.raw(index);
            *pointer = pointer.wrapping_add_signed(step);
        }
        let is_repeated = self.instruction.has_rep_prefix() || self.instruction.has_repne_prefix();
        let remaining_count = self.registers.raw(REG_RCX);
        *remaining_count -= u64::from(is_repeated);
        if !is_repeated || *remaining_count == 0 {
            *self.registers.raw(REG_RIP) = self.instruction.next_ip();
        }
        Ok(())
    }

    fn move_vector(&mut self) -> Result<()> {
        let is_load = self.instruction.op0_kind() == OpKind::Register;
        let (register, len) = (self.instruction.op_register(if is_load { 0 } else { 1 }), self.width().0);
        if !register.is_vector_register() || self.instruction.op_mask() != Register::None {
            return Err(UNSUPPORTED);
        }
        if !is_load {
            let value = self.registers.read_vector(register);
            return self.store(0, &value[..len]);
        }
        let mut value: Vector = [0; _];
        self.load(1, &mut value[..len])?;
        // Only the SSE encoding preserves the register above its first 16 bytes.
        let written_len = if self.instruction.encoding() == EncodingKind::Legacy { 16 } else { value.len() };
        self.registers.write_vector(register, &value, written_len);
        Ok(())
    }

    /// Returns the general-purpose register that is `operand`, or `None` if it is not a register.
    fn find_register(&self, operand: u32) -> Result<Option<Register>> {
        match (self.instruction.op_kind(operand), self.instruction.op_register(operand)) {
            (OpKind::Register, register) if register.is_gpr() => Ok(Some(register)),
            (OpKind::Register, _) => Err(UNSUPPORTED),
            _ => Ok(None),
        }
    }

    fn read_operand(&mut self, operand: u32) -> Result<u64> {
        if let Some(register) = self.find_register(operand)? {
            return Ok(self.registers.read(register));
        }
        let (width, mut bytes) = (self.width(), [0; 8]);
        if let Ok(immediate) = self.instruction.try_immediate(operand) {
            return Ok(width.truncate(immediate));
        }
        self.load(operand, &mut bytes[..width.0])?;
        Ok(u64::from_le_bytes(bytes))
    }

    fn write_operand(&mut self, operand: u32, value: u64) -> Result<()> {
        match self.find_register(operand)? {
            Some(register) => self.registers.write(register, value),
            None => self.store(operand, &value.to_le_bytes()[..self.width().0])?,
        }
        Ok(())
    }

    fn compute_address(&mut self, operand: u32) -> Result<usize> {
        let address = self.instruction.virtual_address(operand, 0, |register, _, _| match register {
            Register::ES | Register::CS | Register::SS | Register::DS => Some(0),
            _ => register.is_gpr().then(|| self.registers.read(register)),
        });
        address.map(|address| address as usize).ok_or(UNSUPPORTED)
    }

    fn load(&mut self, operand: u32, data: &mut [u8]) -> Result<()> {
        let address = self.compute_address(operand)?;
        let Some(bar) = self.bars.find(address) else {
            // SAFETY: the instruction reads this address.
            return unsafe { UserAddress::new(address) }.read_bytes(data);
        };
        let (link, region, offset) = bar.translate(address, data.len(), PROT_READ | PROT_WRITE)?;
        link.read(region, offset, data);
        Ok(())
    }

    fn store(&mut self, operand: u32, data: &[u8]) -> Result<()> {
        let address = self.compute_address(operand)?;
        let Some(bar) = self.bars.find(address) else {
            // SAFETY: the instruction writes this address.
            return unsafe { UserAddress::new(address) }.write(data);
        };
        let (link, region, offset) = bar.translate(address, data.len(), PROT_WRITE)?;
        link.write(region, offset, data);
        Ok(())
    }
}
