//! Idle-loop detection, which needs no knowledge of the firmware.
//!
//! The processor is idle if it returns to an earlier state, with the same memory, without a side effect and without
//! having read the time. It would then repeat those instructions until an input changes: a word of SRAM that it has
//! fetched or accessed, a port, or a timer. If the handling of a timer's expiry also leads back to that state, it
//! becomes part of the loop. The vendor's firmware restarts such a timer every 12 µs.

use crate::bus::Bus;
use crate::fault::FaultCause;
use crate::instruction::Instruction;
use crate::processor::{Snapshot, State};
use crate::registers::{REGISTER_COUNT, Status};
use crate::sram::{SRAM_SIZE, Sram, WORD_COUNT};
use crate::timers::TimerSet;

/// The number of instructions in the longest loop that is detected. With several send queues, the vendor's firmware
/// rotates a list of 32 entries, at 45 instructions each.
const MAX_LOOP_LEN: usize = 4096;
/// The number of times that a loop may pass its first instruction in another state.
const MAX_MISMATCHES: usize = 72;

/// A candidate for an idle loop: the state at its start, and its inputs so far.
pub(crate) struct IdleLoop {
    pc: u32,
    processor: Snapshot,
    status: Status,
    stored_values: [u32; REGISTER_COUNT],
    /// The index of each word that the loop uses, and its raw value at the start.
    watched_words: Vec<(u32, u32)>,
    /// The timers that the loop restarts, whose expiry therefore changes nothing.
    restarted_timers: TimerSet,
}

impl IdleLoop {
    /// Creates a candidate that starts in the current state.
    pub(crate) fn new(state: &State, bus: &Bus<'_>) -> IdleLoop {
        IdleLoop {
            pc: state.pc(),
            processor: state.take_snapshot(),
            status: bus.peripherals.status(state.cycle()),
            stored_values: *bus.peripherals.stored_values(),
            watched_words: Vec::with_capacity(128),
            restarted_timers: 0,
        }
    }

    pub(crate) fn restarted_timers(&self) -> TimerSet {
        self.restarted_timers
    }

    /// Returns whether a word that the loop uses has changed.
    pub(crate) fn has_input_changed(&self, sram: Sram<'_>) -> bool {
        self.watched_words.iter().any(|&(index, value)| sram.raw_word(index as usize) != value)
    }

    fn watch(&mut self, sram: Sram<'_>, address: u32) {
        let index = address as usize / 4 % WORD_COUNT;
        self.watched_words.push((index as u32, sram.raw_word(index)));
    }

    /// Executes instructions, and returns whether they lead back to the start of the loop without any change. The bus
    /// must have no recorded activity.
    pub(crate) fn verify(&mut self, state: &mut State, bus: &mut Bus<'_>) -> Result<bool, FaultCause> {
        let (sram, mut mismatch_count) = (bus.sram, 0);
        for _ in 0..MAX_LOOP_LEN {
            // Each value is recorded before its use, so that a concurrent write is seen as a change.
            self.watch(sram, state.pc());
            let instruction = state.fetch(bus)?;
            if let Instruction::Load { address, .. } | Instruction::Store { address, .. } = &instruction
                && let (address, _) = state.resolve_address(address)
                && (address as usize) < SRAM_SIZE
            {
                self.watch(sram, address);
            }
            state.execute(&instruction, bus)?;
            if bus.peripherals.activity().has_side_effect || mismatch_count == MAX_MISMATCHES {
                break;
            }
            if state.pc() == self.pc {
                if self.is_at_start(state, bus) {
                    self.restarted_timers |= bus.peripherals.activity().started_timers;
                    return Ok(true);
                }
                mismatch_count += 1;
            }
        }
        Ok(false)
    }

    fn is_at_start(&mut self, state: &State, bus: &Bus<'_>) -> bool {
        if state.take_snapshot() != self.processor
            || bus.peripherals.status(state.cycle()) != self.status
            || *bus.peripherals.stored_values() != self.stored_values
        {
            return false;
        }
        // The sort is stable, so the first value of each word is kept.
        self.watched_words.sort_by_key(|(index, _)| *index);
        self.watched_words.dedup_by_key(|(index, _)| *index);
        !self.has_input_changed(bus.sram)
    }
}
