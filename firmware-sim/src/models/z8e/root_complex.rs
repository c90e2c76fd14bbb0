//! The root complex, which runs the chip and turns the host's accesses into TLPs.

use lanai_protocol::BusAddr;
use lanai_z8e::{Chip, LogReader, RunState, Tlp};

use super::host::{FrameSink, HostPorts, HostState};
use super::report::report_fault;
use crate::device::DeviceContext;
use crate::trace::TraceCategory;

/// The bus addresses at which the root complex places the BARs. The host sees only its own assignment.
pub(super) const BAR0_ADDRESS: BusAddr = BusAddr(0xf000_0000);
pub(super) const BAR2_ADDRESS: BusAddr = BusAddr(0xf100_0000);
/// A TLP from the host does not cross a multiple of this many bytes, like the burst of a write-combining buffer.
const MAX_REQUEST_LEN: usize = 64;

// Budgets in instructions.
/// For one poll. This bounds the delay that one chip causes to the other NICs.
pub(super) const POLL_BUDGET: u64 = 1 << 14;
/// For one access by the host. The vendor's longest command takes 384,000.
const ACCESS_BUDGET: u64 = 1 << 20;
/// For a cold start, which takes the vendor's firmware up to 1.4 million.
const BOOT_BUDGET: u64 = 1 << 21;
/// For each millisecond of a DMA test.
const DMA_TEST_BUDGET: u64 = 1 << 11;
/// Between two checks for a completion.
const COMPLETION_BUDGET: u64 = 1 << 10;

/// The result of [`RootComplex::run`].
pub(super) struct RunOutcome {
    /// The processor has used up the budget.
    pub(super) is_busy: bool,
    /// The firmware has sent something that the host or the network can notice.
    pub(super) has_output: bool,
}

pub(super) struct RootComplex {
    chip: Chip,
    host: HostState,
    log: LogReader,
    last_tag: u8,
    /// The firmware has answered every request since power-on. If not, it gets no more of them.
    answers_requests: bool,
    /// An access has used up its budget, and the processor has not been idle since.
    is_overloaded: bool,
}

impl RootComplex {
    pub(super) fn new(chip: Chip) -> RootComplex {
        let (host, log) = Default::default();
        RootComplex { chip, host, log, last_tag: 0, answers_requests: true, is_overloaded: false }
    }

    #[inline]
    pub(super) fn chip(&self) -> &Chip {
        &self.chip
    }

    #[inline]
    pub(super) fn chip_mut(&mut self) -> &mut Chip {
        &mut self.chip
    }

    pub(super) fn answers_requests(&self) -> bool {
        self.answers_requests
    }

    /// Runs the chip for up to `budget` instructions, and stops the function if the processor has a fault.
    pub(super) fn run(&mut self, context: &DeviceContext, sink: FrameSink<'_>, budget: u64) -> RunOutcome {
        let mut ports = HostPorts { context, state: &mut self.host, sink, has_output: false };
        let result = self.chip.run(&mut ports, budget);
        if context.tracer().is_tracing() {
            for line in self.log.read_lines(&self.chip) {
                context.tracer().trace(TraceCategory::Log, line);
            }
        }
        match result {
            Ok(RunState::Idle) => self.is_overloaded = false,
            Err(fault) if !context.has_failed() => report_fault(context, &self.chip, fault),
            _ => {}
        }
        RunOutcome { is_busy: result == Ok(RunState::Busy), has_output: ports.has_output }
    }

    /// Runs the firmware's start-up.
    pub(super) fn boot(&mut self, context: &DeviceContext) {
        self.is_overloaded = self.run(context, FrameSink::Hold, BOOT_BUDGET).is_busy;
    }

    /// Runs the firmware until it has handled the host's accesses, so that a command is complete when its write is
    /// acknowledged. Firmware that is never idle gets that much time only once.
    pub(super) fn run_until_idle(&mut self, context: &DeviceContext, sink: FrameSink<'_>) {
        let budget = if self.is_overloaded { POLL_BUDGET } else { ACCESS_BUDGET };
        self.is_overloaded = self.run(context, sink, budget).is_busy;
    }

    /// Runs the firmware through its DMA test, which spins for a fixed time on the chip's clock. Executing all of that
    /// time can take longer than a driver waits for the reply, so the chip stalls for most of it.
    pub(super) fn run_dma_test(&mut self, context: &DeviceContext) {
        const MAX_DURATION_MS: usize = 40;
        for _ in 0..MAX_DURATION_MS {
            self.run(context, FrameSink::Hold, DMA_TEST_BUDGET);
            self.chip.stall(std::time::Duration::from_millis(1));
        }
    }

    fn send(&mut self, context: &DeviceContext, tlp: &Tlp<'_>, is_for_bar0: bool) {
        context.tracer().trace(TraceCategory::Tlp, format_args!("to the chip: {tlp}"));
        self.chip.receive_tlp(tlp, is_for_bar0);
    }

    /// Sends the request that `create_request` returns for a tag, and runs the firmware until it answers. Returns the
    /// completion's data, or `None` if it reports an error or does not arrive.
    fn execute_request<'a>(
        &mut self,
        context: &DeviceContext,
        create_request: impl FnOnce(u8) -> Tlp<'a>,
    ) -> Option<Vec<u8>> {
        if !self.answers_requests {
            return None;
        }
        self.last_tag = (self.last_tag + 1) % 32;
        self.host.completion = None;
        self.send(context, &create_request(self.last_tag), false);
        for _ in 0..ACCESS_BUDGET / COMPLETION_BUDGET {
            let is_busy = self.run(context, FrameSink::Hold, COMPLETION_BUDGET).is_busy;
            match self.host.completion.take() {
                Some((tag, data)) if tag == self.last_tag => return data,
                _ if is_busy => {}
                _ => break,
            }
        }
        context.tracer().trace(TraceCategory::Pci, "the firmware did not answer a request, and gets no more");
        self.answers_requests = false;
        None
    }

    /// Returns the word at the aligned `offset` in the firmware's configuration space.
    pub(super) fn read_config(&mut self, context: &DeviceContext, offset: usize) -> Option<[u8; 4]> {
        self.execute_request(context, |tag| Tlp::ConfigRead { offset, tag })?.first_chunk().copied()
    }

    pub(super) fn write_config(&mut self, context: &DeviceContext, offset: usize, data: &[u8]) {
        for range in split_range(offset, data.len(), 4) {
            let (offset, data) = (offset + range.start, &data[range]);
            self.execute_request(context, |tag| Tlp::ConfigWrite { offset, data, tag });
        }
    }

    /// Reads at `address` in a BAR. Bytes for which there is no answer are all ones.
    pub(super) fn read_memory(&mut self, context: &DeviceContext, address: BusAddr, data: &mut [u8]) {
        data.fill(0xff);
        for range in split_range(address.low() as usize, data.len(), MAX_REQUEST_LEN) {
            let (address, len) = (address + range.start, range.len());
            let words = self.execute_request(context, |tag| Tlp::MemoryRead { address, len, tag });
            let Some(bytes) =
                words.as_ref().and_then(|words| words.get(address.low() as usize % 4..)?.get(..len))
            else {
                return;
            };
            data[range].copy_from_slice(bytes);
        }
    }

    /// Posts a write of `data` at `address` in a BAR. The firmware handles it in the next run.
    pub(super) fn write_memory(&mut self, context: &DeviceContext, address: BusAddr, data: &[u8]) {
        for range in split_range(address.low() as usize, data.len(), MAX_REQUEST_LEN) {
            let tlp =
                Tlp::MemoryWrite { address: address + range.start, data: &data[range], skipped_bytes: 0 };
            self.send(context, &tlp, address < BAR2_ADDRESS);
        }
    }
}

/// Splits the `len` bytes at `start` at the multiples of `alignment`, and returns the parts relative to `start`.
pub(super) fn split_range(
    start: usize,
    len: usize,
    alignment: usize,
) -> impl Iterator<Item = std::ops::Range<usize>> {
    let create_part = move |offset: usize| {
        (offset < len).then(|| offset..(offset + alignment - (start + offset) % alignment).min(len))
    };
    std::iter::successors(create_part(0), move |part| create_part(part.end))
}
