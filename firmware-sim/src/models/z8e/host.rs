//! The host's side of the chip's ports: checked DMA, interrupts, completions and the link.

use std::task::Poll;

use lanai_protocol::BusAddr;
use lanai_protocol::pci::Access;
use lanai_z8e::{Host, Tlp};

use super::report::format_instruction;
use crate::device::{DeviceContext, ReadTransaction, TxPort};
use crate::frame::Frame;
use crate::stats::Counter;
use crate::trace::TraceCategory;

/// The address to which the firmware writes the number of an interrupt vector. No driver can map memory there.
pub(super) const INTERRUPT_ADDRESS: BusAddr = BusAddr(0xffff_ffff_fee0_0000);
/// Writes up to this length become visible in address order, because drivers poll the last byte of such a block.
const MAX_ORDERED_WRITE_LEN: usize = 256;

/// What a run does with the frames that the firmware sends.
pub(super) enum FrameSink<'a> {
    Link(&'a mut dyn TxPort),
    /// The frames wait in the chip for the next poll.
    Hold,
    /// The run is for a Reset or a handoff, so the frames are not needed, and are not read from the host either.
    Discard,
}

/// The part of the host's state that outlasts a run of the chip.
#[derive(Default)]
pub(super) struct HostState {
    pub(super) reads: ReadTransaction,
    /// The tag of the latest completion, and its data unless it reports an error.
    pub(super) completion: Option<(u8, Option<Vec<u8>>)>,
}

/// The chip's surroundings during one run.
pub(super) struct HostPorts<'a, 'b> {
    pub(super) context: &'a DeviceContext,
    pub(super) state: &'a mut HostState,
    pub(super) sink: FrameSink<'b>,
    /// The firmware has sent a frame, or a TLP other than a write that changes nothing.
    pub(super) has_output: bool,
}

impl HostPorts<'_, '_> {
    /// Returns whether `tlp` rewrites a word with the value that it has. While the driver holds the interrupt token, the
    /// vendor's firmware does that to the send count at every expiry of its coalescing timer.
    #[inline]
    fn is_redundant(&self, tlp: &Tlp<'_>) -> bool {
        let Tlp::MemoryWrite { address, data, .. } = *tlp else { return false };
        let is_unchanged = |target: lanai_hal::Span<'_>| target.read::<[u8; 4]>(0) == data;
        data.len() == 4 && self.context.dma().span(address, 4, Access::READ).is_some_and(is_unchanged)
    }

    #[inline]
    fn write_memory(&self, address: BusAddr, data: &[u8]) {
        let (context, dma) = (self.context, self.context.dma());
        match dma.span(address, data.len(), Access::WRITE) {
            Some(target) if data.len() <= MAX_ORDERED_WRITE_LEN => target.store_ascending(0, data),
            Some(target) => target.write_bytes(0, data),
            None => _ = context.check_dma(dma.write(address, data), "a write request of the firmware"),
        }
    }
}

impl Host for HostPorts<'_, '_> {
    fn handle_tlp(&mut self, tlp: &Tlp<'_>) {
        let context = self.context;
        context.tracer().trace(TraceCategory::Tlp, format_args!("from the chip: {tlp}"));
        self.has_output |= !self.is_redundant(tlp);
        match *tlp {
            Tlp::MemoryWrite { address: INTERRUPT_ADDRESS, data: [low, high, ..], .. } => {
                context.raise_interrupt(u16::from_le_bytes([*low, *high]).into());
            }
            Tlp::MemoryWrite { address, data, skipped_bytes: 0 } => self.write_memory(address, data),
            Tlp::MemoryWrite { address, data, skipped_bytes } => {
                for index in (0..data.len()).filter(|index| skipped_bytes >> index & 1 == 0) {
                    self.write_memory(address + index, &data[index..=index]);
                }
            }
            Tlp::Completion { tag, status, data } => {
                self.state.completion = Some((tag, (status == 0).then(|| data.to_vec())));
            }
            Tlp::Message { code: Tlp::ASSERT_INTA } => context.raise_interrupt(0),
            Tlp::Message { code: Tlp::DEASSERT_INTA } => context.interrupts().deassert(),
            _ => {}
        }
    }

    /// The firmware counts a send as complete once it has read the frame. A read therefore stays unanswered during a
    /// `stuck-send` fault and after it has failed, until a Reset command or a handoff discards it.
    fn read_memory(&mut self, address: BusAddr, data: &mut [u8]) -> Poll<()> {
        let (context, dma) = (self.context, self.context.dma());
        if matches!(self.sink, FrameSink::Discard) {
            self.state.reads = ReadTransaction::default();
            return Poll::Ready(());
        }
        if context.faults().is_send_stuck() || context.has_failed() {
            return Poll::Pending;
        }
        if let Some(source) = dma.span(address, data.len(), Access::READ) {
            source.read_bytes(0, data);
            return Poll::Ready(());
        }
        let read = || context.check_dma(dma.read(address, data), "a read request of the firmware");
        if self.state.reads.run(context, read) == Poll::Ready(true) { Poll::Ready(()) } else { Poll::Pending }
    }

    fn send_frame(&mut self, frame: &mut [u8]) -> Poll<()> {
        let context = self.context;
        let tx = match &mut self.sink {
            FrameSink::Discard => return Poll::Ready(()),
            _ if context.has_failed() => return Poll::Ready(()),
            FrameSink::Link(tx) => tx,
            FrameSink::Hold => return Poll::Pending,
        };
        if context.link().is_contended() && tx.capacity() == 0 {
            return Poll::Pending;
        }
        match Frame::new(frame) {
            Some(frame) => tx.send(&[frame]),
            None => context.stats().add(Counter::Runt, 1),
        }
        self.has_output = true;
        Poll::Ready(())
    }

    fn is_tracing_instructions(&self) -> bool {
        self.context.tracer().is_tracing_instructions()
    }

    fn trace_instruction(&mut self, pc: u32, word: u32) {
        self.context.tracer().trace(TraceCategory::Instruction, format_instruction(pc, word));
    }
}
