//! The whole chip: the processor, its SRAM and its peripherals.

use std::time::Duration;

use lanai_hal::{MappedRegion, Span};

use crate::bus::{Bus, Peripherals};
use crate::ethernet::ReceiveError;
use crate::fault::{Fault, FaultCause};
use crate::host::Host;
use crate::idle::IdleLoop;
use crate::instruction::Width;
use crate::processor::{Interpreter, State};
use crate::registers::SpecialRegister;
use crate::sram::Sram;
use crate::timers::{WATCHDOG, cycles_to_duration, duration_to_cycles};
use crate::tlp::Tlp;

// The processor is tested for an idle loop after this many instructions without a side effect. The interval doubles
// after each negative test, because a test runs at a fraction of the interpreter's speed.
const MIN_IDLE_TEST_INTERVAL: u64 = 256;
const MAX_IDLE_TEST_INTERVAL: u64 = 1 << 16;
/// The engines and ports use up one instruction of a run's budget for this many bytes.
const BYTES_PER_INSTRUCTION: usize = 16;
/// The bit of the program counter with which the vendor's firmware marks the addresses of handlers.
const HANDLER_TAG: u32 = 1 << 24;

/// The state in which a run has left the processor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunState {
    /// It has used up the budget.
    Busy,
    /// It is in a loop that only an input or a timer can end. Runs cost next to nothing until then.
    Idle,
}

enum Phase {
    /// The interpreter runs until `test_cycle`, which each side effect postpones.
    Running { test_cycle: u64 },
    /// The next instructions show whether the processor is in this loop, or returns to it after a timer's expiry.
    Testing(Box<IdleLoop>),
    /// The processor is in this loop, and no port or timer has changed since.
    Idle(Box<IdleLoop>),
}

/// A LANai Z8E.
///
/// Its clock advances by one cycle for each instruction, and through [`Chip::skip_time`]. A delay of the caller
/// therefore cannot make the watchdog expire.
pub struct Chip {
    memory: MappedRegion,
    state: Box<State>,
    interpreter: Interpreter,
    peripherals: Box<Peripherals>,
    phase: Phase,
    idle_test_interval: u64,
    instruction_count: u64,
    fault: Option<Fault>,
}

impl Chip {
    /// Powers on a chip whose SRAM is `memory`, which must already hold the firmware. Execution starts at address 0.
    ///
    /// # Panics
    ///
    /// Panics unless `memory` is aligned to 4 bytes and has at least [`SRAM_SIZE`](crate::SRAM_SIZE) bytes.
    pub fn new(memory: MappedRegion) -> Chip {
        Sram::new(memory.span());
        Chip {
            memory,
            state: Box::new(State::new()),
            interpreter: Interpreter::new(),
            peripherals: Box::new(Peripherals::new()),
            phase: Phase::Running { test_cycle: MIN_IDLE_TEST_INTERVAL },
            idle_test_interval: MIN_IDLE_TEST_INTERVAL,
            instruction_count: 0,
            fault: None,
        }
    }

    pub(crate) fn sram(&self) -> Sram<'_> {
        Sram::new(self.memory.span())
    }

    /// Returns the word at `address` in SRAM. As in a fetch, bits 31:21 and 1:0 of `address` are ignored.
    pub fn read_word(&self, address: u32) -> u32 {
        self.sram().load(address, Width::Word)
    }

    /// Returns r0 to r31. r2 is the address of the next instruction.
    pub fn general_registers(&self) -> [u32; 32] {
        self.state.general_registers()
    }

    /// Returns the flags N, Z, C and V in bits 3 to 0.
    pub fn flags(&self) -> u32 {
        self.state.flag_bits()
    }

    /// Returns the value of `register`, without the side effect of a read by the processor.
    pub fn special_register(&self, register: SpecialRegister) -> u32 {
        self.peripherals.peek(register, self.state.cycle())
    }

    /// Sets the value of [`SpecialRegister::RebootStatus`].
    pub fn set_reboot_status(&mut self, status: u32) {
        self.peripherals.set_stored_value(SpecialRegister::RebootStatus, status);
    }

    /// Returns the number of instructions that have been executed, which excludes the skipped ones.
    pub fn instruction_count(&self) -> u64 {
        self.instruction_count
    }

    /// Returns the fault that has stopped the processor.
    pub fn fault(&self) -> Option<Fault> {
        self.fault
    }

    /// Passes `tlp` to the firmware. `is_for_bar0` tells whether it is a request for an address in BAR0. Writes to the
    /// SRAM bypass the firmware, and need no TLP.
    pub fn receive_tlp(&mut self, tlp: &Tlp<'_>, is_for_bar0: bool) {
        self.peripherals.pcie.receive(Sram::new(self.memory.span()), tlp, is_for_bar0);
        self.exit_idle();
    }

    /// Returns whether the Ethernet buffer has enough free space for a frame of `frame_len` bytes.
    pub fn can_receive_frame(&self, frame_len: usize) -> bool {
        self.peripherals.ethernet.has_capacity(frame_len)
    }

    /// Passes the frame that consists of `parts`, without an FCS, to the firmware.
    ///
    /// # Errors
    ///
    /// Fails if the port drops the frame.
    pub fn receive_frame(&mut self, parts: &[Span<'_>]) -> Result<(), ReceiveError> {
        self.exit_idle();
        self.peripherals.ethernet.receive(Sram::new(self.memory.span()), parts)
    }

    /// Returns whether a read request of the firmware is waiting for the host's data.
    pub fn has_pending_reads(&self) -> bool {
        self.peripherals.pcie.has_pending_reads()
    }

    /// Sets the state of the Ethernet link, which is up at power-on.
    pub fn set_link_up(&mut self, is_up: bool) {
        if self.peripherals.ethernet.set_link_up(is_up) {
            self.exit_idle();
        }
    }

    /// Returns the time until a timer ends the idle loop, or `None` if no timer can or the processor is not idle.
    pub fn time_until_timer(&self) -> Option<Duration> {
        let Phase::Idle(idle_loop) = &self.phase else { return None };
        let deadline = self.peripherals.timers.next_deadline(idle_loop.restarted_timers())?;
        Some(cycles_to_duration(deadline.saturating_sub(self.state.cycle())))
    }

    /// Advances the clock by `duration` even if the processor is running, as if it waited for a slow bus.
    pub fn stall(&mut self, duration: Duration) {
        self.start_running(MIN_IDLE_TEST_INTERVAL);
        self.state.skip_cycles(duration_to_cycles(duration));
    }

    /// If the processor is idle, advances the clock by `duration`. The watchdog does not count the time for which
    /// another timer is overdue.
    pub fn skip_time(&mut self, duration: Duration) {
        let Phase::Idle(idle_loop) = &self.phase else { return };
        let (timers, cycle) = (&mut self.peripherals.timers, self.state.cycle());
        let deadline = timers.next_deadline(idle_loop.restarted_timers()).unwrap_or(u64::MAX);
        let cycle_count = duration_to_cycles(duration);
        if timers.next_deadline(!(1 << WATCHDOG)) != Some(deadline) {
            timers.postpone(1 << WATCHDOG, (cycle + cycle_count).saturating_sub(deadline));
        }
        timers.postpone(idle_loop.restarted_timers(), cycle_count);
        self.state.skip_cycles(cycle_count);
        if self.state.cycle() >= deadline
            && let Phase::Idle(idle_loop) = self.start_running(MIN_IDLE_TEST_INTERVAL)
        {
            self.phase = Phase::Testing(idle_loop);
        }
    }

    #[inline]
    fn exit_idle(&mut self) {
        self.start_running(MIN_IDLE_TEST_INTERVAL);
    }

    /// Schedules the next test for an idle loop after `interval` instructions, and returns the previous phase.
    #[inline]
    fn start_running(&mut self, interval: u64) -> Phase {
        self.idle_test_interval = interval;
        std::mem::replace(&mut self.phase, Phase::Running { test_cycle: self.state.cycle() + interval })
    }

    /// Executes instructions until the processor is idle, or for about `budget` instructions. The work of the engines
    /// and ports also counts, so the duration of the call is bounded for any firmware.
    ///
    /// # Errors
    ///
    /// Fails if the processor stops, or has stopped earlier.
    pub fn run(&mut self, host: &mut dyn Host, budget: u64) -> Result<RunState, Fault> {
        if let Some(fault) = self.fault {
            return Err(fault);
        }
        let (sram, Peripherals { ethernet, pcie, .. }) =
            (Sram::new(self.memory.span()), &mut *self.peripherals);
        let has_port_changed = ethernet.send_held_frames(host) | pcie.complete_reads(sram, host);
        if has_port_changed
            || matches!(&self.phase, Phase::Idle(idle_loop) if idle_loop.has_input_changed(sram))
        {
            self.exit_idle();
        }
        let mut remaining_budget = budget;
        if !matches!(self.phase, Phase::Idle(_)) {
            self.interpreter.revalidate_code();
        }
        while !matches!(self.phase, Phase::Idle(_)) {
            if remaining_budget == 0 {
                return Ok(RunState::Busy);
            }
            let start_cycle = self.state.cycle();
            let result = self.run_phase(host, remaining_budget).and_then(|()| self.check_halt());
            let executed_count = self.state.cycle() - start_cycle;
            self.instruction_count += executed_count;
            result.map_err(|cause| *self.fault.insert(Fault { cause, pc: self.state.pc() }))?;
            let transfer_cost = self.peripherals.take_activity().moved_bytes / BYTES_PER_INSTRUCTION;
            remaining_budget = remaining_budget.saturating_sub(executed_count + transfer_cost as u64);
        }
        Ok(RunState::Idle)
    }

    /// Executes the current phase, or up to `budget` instructions of it, and selects the next.
    fn run_phase(&mut self, host: &mut dyn Host, budget: u64) -> Result<(), FaultCause> {
        let mut bus = Bus { sram: Sram::new(self.memory.span()), peripherals: &mut self.peripherals, host };
        let is_idle = match &mut self.phase {
            Phase::Running { test_cycle } if *test_cycle <= self.state.cycle() => {
                self.phase = Phase::Testing(Box::new(IdleLoop::new(&self.state, &bus)));
                return Ok(());
            }
            Phase::Running { .. } if bus.host.is_tracing_instructions() => {
                self.state.step(&mut bus).map(|_| false)?
            }
            Phase::Running { test_cycle } => {
                let instruction_count = budget.min(*test_cycle - self.state.cycle());
                self.interpreter.run(&mut self.state, &mut bus, instruction_count).map(|()| false)?
            }
            Phase::Testing(idle_loop) | Phase::Idle(idle_loop) => {
                self.interpreter.revalidate_code();
                idle_loop.verify(&mut self.state, &mut bus)?
            }
        };
        if self.peripherals.activity().has_side_effect {
            self.exit_idle();
        } else if matches!(self.phase, Phase::Testing(_))
            && let Phase::Testing(idle_loop) =
                self.start_running((2 * self.idle_test_interval).min(MAX_IDLE_TEST_INTERVAL))
            && is_idle
        {
            self.phase = Phase::Idle(idle_loop);
        }
        Ok(())
    }

    /// Fails if the watchdog has expired, or if the firmware has halted itself.
    fn check_halt(&mut self) -> Result<(), FaultCause> {
        let (timers, cycle) = (&mut self.peripherals.timers, self.state.cycle());
        timers.collect_expired(cycle);
        let has_watchdog_expired = timers.expired_at(cycle) >> WATCHDOG != 0;
        // The vendor's firmware reports a fatal error by spinning with a code in the program counter.
        let error_code = (self.state.pc() >> 23 & 0x3f) as u8;
        let has_error_code = error_code != 0 && u32::from(error_code) << 23 != HANDLER_TAG;
        if has_error_code && (has_watchdog_expired || matches!(self.phase, Phase::Idle(_))) {
            return Err(FaultCause::Fatal(error_code));
        }
        if has_watchdog_expired { Err(FaultCause::Watchdog) } else { Ok(()) }
    }
}
