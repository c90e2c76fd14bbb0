//! The registers of the interrupted thread, which the kernel restores when the signal handler returns.

use std::arch::x86_64::__cpuid_count;
use std::ops::Range;
use std::sync::LazyLock;

use iced_x86::Register;
use libc::ucontext_t;

use super::alu::Width;

/// The index in `gregs` of each register, in the order of the instruction encoding.
const GREG_INDICES: [libc::c_int; 16] = {
    use libc::*;
    [
        REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI, REG_R8, REG_R9, REG_R10,
        REG_R11, REG_R12, REG_R13, REG_R14, REG_R15,
    ]
};

// Offsets in the floating-point state. Linux describes the XSAVE area in the last bytes of the FXSAVE area.
const XMM_REGISTERS: Range<usize> = 160..416;
const MAGIC: usize = 464;
const SAVED_COMPONENTS: usize = 472;
const XSAVE_LEN: usize = 480;
const FXSAVE_LEN: usize = 512;
/// The components whose values the area holds. The others are zero.
const USED_COMPONENTS: usize = 512;
const XSAVE_MAGIC: u32 = 0x4650_5853;

// The XSAVE components that hold vector registers.
const SSE: u32 = 1;
const YMM_HIGH: u32 = 2;
const ZMM_HIGH: u32 = 6;
const ZMM_16_TO_31: u32 = 7;

/// The contents of a ZMM register.
pub(super) type Vector = [u8; 64];

pub(super) struct Registers<'a>(pub(super) &'a mut ucontext_t);

impl Registers<'_> {
    /// Returns the register with `index` in `gregs`, such as `REG_RIP`.
    pub(super) fn raw(&mut self, index: libc::c_int) -> &mut u64 {
        zerocopy::transmute_mut!(&mut self.0.uc_mcontext.gregs[index as usize])
    }

    /// Returns the 64-bit register that contains `register`, and the position of `register` in it in bits.
    fn locate(&mut self, register: Register) -> (&mut u64, u32) {
        let shift = if (Register::AH..=Register::BH).contains(&register) { 8 } else { 0 };
        (self.raw(GREG_INDICES[register.full_register().number()]), shift)
    }

    pub(super) fn read(&mut self, register: Register) -> u64 {
        let (full, shift) = self.locate(register);
        Width(register.size()).truncate(*full >> shift)
    }

    /// Writes a general-purpose register. A 32-bit write clears the upper half, and a narrower one preserves the rest.
    pub(super) fn write(&mut self, register: Register, value: u64) {
        let ((full, shift), width) = (self.locate(register), Width(register.size()));
        let preserved = if register.size() < 4 { *full & !(width.truncate(u64::MAX) << shift) } else { 0 };
        *full = preserved | width.truncate(value) << shift;
    }

    pub(super) fn read_vector(&mut self, register: Register) -> Vector {
        let mut value = [0; _];
        self.for_each_vector_part(register, |part, saved| value[part].copy_from_slice(saved));
        value
    }

    /// Writes the first `len` bytes of the ZMM register that contains `register`. `len` is 16 or 64.
    pub(super) fn write_vector(&mut self, register: Register, value: &Vector, len: usize) {
        self.for_each_vector_part(register, |part, saved| {
            if part.start < len {
                saved.copy_from_slice(&value[part]);
            }
        });
    }

    /// Calls `visit` with each byte range of the ZMM register that this processor has, and with its saved value.
    fn for_each_vector_part(&mut self, register: Register, mut visit: impl FnMut(Range<usize>, &mut [u8])) {
        let parts: &[_] = match register.number() {
            ..16 => &[(SSE, 0..16), (YMM_HIGH, 16..32), (ZMM_HIGH, 32..64)],
            _ => &[(ZMM_16_TO_31, 0..64)],
        };
        for (component, part) in parts.iter().cloned() {
            if let Some(saved) = activate_component(self.floating_point_state(), component) {
                let offset = register.number() % 16 * part.len();
                visit(part.clone(), &mut saved[offset..][..part.len()]);
            }
        }
    }

    fn floating_point_state(&mut self) -> &mut [u8] {
        let start = self.0.uc_mcontext.fpregs.cast::<u8>();
        // SAFETY: `fpregs` points to an FXSAVE area in the signal frame, which declares the length of its extension.
        unsafe {
            let legacy = std::slice::from_raw_parts(start, FXSAVE_LEN);
            let has_xsave = read_u32(legacy, MAGIC) == XSAVE_MAGIC;
            let len = if has_xsave { read_u32(legacy, XSAVE_LEN) as usize } else { FXSAVE_LEN };
            std::slice::from_raw_parts_mut(start, len)
        }
    }
}

fn read_u32(bytes: &[u8], offset: usize) -> u32 {
    u32::from_le_bytes(std::array::from_fn(|index| bytes[offset + index]))
}

/// Returns the bytes of `component` in the floating-point `state`, and makes the kernel restore them.
fn activate_component(state: &mut [u8], component: u32) -> Option<&mut [u8]> {
    // `cpuid` is slow in a virtual machine.
    static EXTENDED_RANGES: LazyLock<[Range<usize>; 8]> = LazyLock::new(|| {
        let leaves = std::array::from_fn(|component| __cpuid_count(0xd, component as u32));
        leaves.map(|leaf| leaf.ebx as usize..leaf.ebx as usize + leaf.eax as usize)
    });
    if state.len() == FXSAVE_LEN {
        return (component == SSE).then(|| &mut state[XMM_REGISTERS]);
    }
    let bit = 1 << component;
    if state[SAVED_COMPONENTS] & bit == 0 {
        return None;
    }
    let range = if component == SSE { XMM_REGISTERS } else { EXTENDED_RANGES[component as usize].clone() };
    if state[USED_COMPONENTS] & bit == 0 {
        state[USED_COMPONENTS] |= bit;
        state[range.clone()].fill(0);
    }
    Some(&mut state[range])
}
