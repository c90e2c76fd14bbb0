//! The LANai Z8E, the processor and chip of the Myri-10G, as a state machine with no I/O, clock or `unsafe` code.
//!
//! A [`Chip`] executes a firmware image in its SRAM. It has no DMA engine and no configuration space: the firmware
//! builds and answers PCI Express transaction-layer packets ([`Tlp`]s) itself. The caller supplies the other end of
//! the PCIe and Ethernet ports as a [`Host`]. `docs/z8e.md` describes the chip.

#![warn(unreachable_pub, clippy::missing_errors_doc, clippy::missing_panics_doc)]
#![forbid(unsafe_code)]
#![cfg_attr(not(test), deny(clippy::disallowed_methods, clippy::disallowed_types))]

mod bus;
mod chip;
mod copy;
mod disassembler;
mod dispatcher;
pub mod elf;
mod ethernet;
mod fault;
mod host;
mod idle;
pub mod instruction;
mod jtag;
mod log;
mod packet;
mod pcie;
mod processor;
mod registers;
mod sram;
mod timers;
mod tlp;

pub use chip::{Chip, RunState};
pub use disassembler::disassemble;
pub use ethernet::ReceiveError;
pub use fault::{Fault, FaultCause};
pub use host::Host;
pub use instruction::Instruction;
pub use log::LogReader;
pub use registers::{SpecialRegister, Status};
pub use sram::SRAM_SIZE;
pub use timers::cycles_to_duration;
pub use tlp::Tlp;
