//! The chip's interface to its surroundings.

use std::task::Poll;

use lanai_protocol::BusAddr;

use crate::tlp::Tlp;

/// The other ends of the chip's PCIe and Ethernet links.
pub trait Host {
    /// Handles a `tlp` that the firmware has sent. [`Host::read_memory`] follows a [`Tlp::MemoryRead`].
    fn handle_tlp(&mut self, tlp: &Tlp<'_>);

    /// Fills `data` from `address`, for the oldest unanswered read request. After [`Poll::Pending`], the chip repeats
    /// the call in its next run.
    fn read_memory(&mut self, address: BusAddr, data: &mut [u8]) -> Poll<()>;

    /// Transmits `frame`, which has no FCS. After [`Poll::Pending`], the chip repeats the call in its next run.
    fn send_frame(&mut self, frame: &mut [u8]) -> Poll<()>;

    /// Returns whether the chip must call [`Host::trace_instruction`], which slows it down.
    fn is_tracing_instructions(&self) -> bool {
        false
    }

    /// Observes the instruction `word` at `pc` before it is executed.
    fn trace_instruction(&mut self, _pc: u32, _word: u32) {}
}
