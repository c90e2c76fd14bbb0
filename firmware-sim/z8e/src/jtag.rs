//! The JTAG master, through which the firmware reads the chip's own scan chains.
//!
//! Only the status chain has content: it reports a PCIe link of eight lanes. Every other chain reads as zeros.

use std::ops::RangeInclusive;

/// The instruction that selects the status chain.
const STATUS_CHAIN: u8 = 0xdf;
/// The bits of the status chain that are set: a valid bit, and one bit for each lane.
const LINK_BITS: RangeInclusive<u32> = 124..=132;

/// The states of the test access port of IEEE 1149.1.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum TapState {
    #[default]
    Reset,
    Idle,
    Select,
    Capture,
    Shift,
    Exit1,
    Pause,
    Exit2,
    Update,
}

#[derive(Default)]
pub(crate) struct Jtag {
    state: TapState,
    /// `state` refers to the instruction register instead of a data register.
    is_instruction_scan: bool,
    instruction: u8,
    /// The index of the next bit of the selected chain.
    bit_index: u32,
    /// The TDO pin, which the master samples one clock late.
    output: bool,
    captured_bits: u8,
}

impl Jtag {
    /// Returns the master's register: the captured TDO in bits 23:16, and no busy bits.
    pub(crate) fn read(&self) -> u32 {
        u32::from(self.captured_bits) << 16
    }

    /// Applies the number of clocks in bits 3:0 of `command`, with TMS from bit 8 and TDI from bit 16 upwards.
    #[cold]
    pub(crate) fn write(&mut self, command: u32) {
        self.captured_bits = 0;
        for index in 0..(command & 0xf).min(8) {
            self.captured_bits |= u8::from(self.output) << index;
            self.apply_clock(command >> (8 + index) & 1 != 0, command >> (16 + index) & 1 != 0);
        }
    }

    fn apply_clock(&mut self, tms: bool, tdi: bool) {
        use TapState::{Capture, Exit1, Exit2, Idle, Pause, Reset, Select, Shift, Update};
        self.output = false;
        match self.state {
            Capture => self.bit_index = 0,
            Shift if self.is_instruction_scan => {
                self.instruction = self.instruction >> 1 | u8::from(tdi) << 7
            }
            Shift => {
                self.output = self.instruction == STATUS_CHAIN && LINK_BITS.contains(&self.bit_index);
                self.bit_index = self.bit_index.saturating_add(1);
            }
            Reset | Idle | Update => self.is_instruction_scan = false,
            _ => {}
        }
        self.state = match (self.state, tms) {
            (Reset, true) => Reset,
            (Reset | Idle | Update, false) => Idle,
            (Idle | Update, true) => Select,
            (Select, true) if std::mem::replace(&mut self.is_instruction_scan, true) => Reset,
            (Select, true) => Select,
            (Select, false) => Capture,
            (Capture | Shift | Exit2, false) => Shift,
            (Capture | Shift, true) => Exit1,
            (Exit1 | Pause, false) => Pause,
            (Pause, true) => Exit2,
            (Exit1 | Exit2, true) => Update,
        };
    }
}
