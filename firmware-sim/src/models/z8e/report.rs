//! The report of a fault that has stopped the processor.

use std::fmt::Write;

use lanai_z8e::{Chip, Fault, FaultCause, LogReader, disassemble};

use super::rules;
use crate::device::DeviceContext;

/// The number of instructions that a report shows on each side of the program counter.
const CONTEXT_INSTRUCTIONS: i32 = 4;
const MAX_LOG_LINES: usize = 8;

/// Formats the instruction `word` at `address` as one line of a listing.
pub(super) fn format_instruction(address: u32, word: u32) -> impl std::fmt::Display {
    std::fmt::from_fn(move |f| write!(f, "{address:08x}  {word:08x}  {}", disassemble(word)))
}

/// Stops the function because of `fault`, with the disassembly around the program counter and the end of the log.
#[cold]
pub(super) fn report_fault(context: &DeviceContext, chip: &Chip, fault: Fault) {
    let rule = match fault.cause {
        FaultCause::IllegalInstruction(_) => rules::ILLEGAL_INSTRUCTION,
        FaultCause::WildLoad(_) | FaultCause::WildStore(_) | FaultCause::WildTransfer { .. } => {
            rules::WILD_ACCESS
        }
        FaultCause::Watchdog => rules::WATCHDOG_EXPIRY,
        FaultCause::Fatal(_) => rules::FATAL_ERROR,
        _ => rules::BAD_PACKET,
    };
    let mut detail = fault.to_string();
    for distance in -CONTEXT_INSTRUCTIONS..=CONTEXT_INSTRUCTIONS {
        if let Some(address) = fault.pc.checked_add_signed(4 * distance) {
            let marker = if distance == 0 { '>' } else { ' ' };
            _ = write!(detail, "\n  {marker} {}", format_instruction(address, chip.read_word(address)));
        }
    }
    let lines = LogReader::default().read_lines(chip);
    for line in &lines[lines.len().saturating_sub(MAX_LOG_LINES)..] {
        _ = write!(detail, "\n    log: {line}");
    }
    context.fail(rule, detail);
}
