//! The processor. [`State::execute`] defines each instruction, and [`Interpreter`] runs the common ones faster.

mod alu;
mod code_cache;
mod interpreter;
mod predecode;
mod state;

pub(crate) use interpreter::Interpreter;
pub(crate) use state::{Snapshot, State};
