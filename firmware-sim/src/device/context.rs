//! The per-function services that the emulator provides to a device model.

use std::fmt::Display;

use lanai_protocol::pci::{self, InterruptKind};

use super::config_space::ConfigSpace;
use super::dma::engine::DmaEngine;
use super::dma::error::DmaError;
use super::dma::posted_writes::WriteEvent;
use super::dma::remote::{Transfer, TransferError};
use super::failure::FailureState;
use super::interrupts::{InterruptController, InterruptTrigger};
use super::link::LinkState;
use crate::fault::{Fault, PendingFaults};
use crate::id::FunctionId;
use crate::stats::{Counter, Statistics};
use crate::trace::{TraceCategory, Tracer};
use crate::violation::{Rule, Violation};

/// The environment of one function: DMA, interrupts, link, statistics, tracer and injected faults.
///
/// Each component has an accessor. The other methods coordinate several components.
pub struct DeviceContext {
    id: FunctionId,
    is_strict: bool,
    is_peeking: bool,
    config: ConfigSpace,
    dma_engine: DmaEngine,
    interrupts: InterruptController,
    link: LinkState,
    stats: Statistics,
    tracer: Tracer,
    faults: PendingFaults,
    failure: FailureState,
}

/// The interface for device models.
impl DeviceContext {
    /// Returns the function's identifier.
    #[inline]
    pub fn id(&self) -> FunctionId {
        self.id
    }

    /// Returns whether strict mode is enabled, in which the model also performs its expensive checks.
    #[inline]
    pub fn is_strict(&self) -> bool {
        self.is_strict
    }

    /// Returns whether the current register read is a tool's, which must have no side effects.
    pub fn is_peeking(&self) -> bool {
        self.is_peeking
    }

    /// Returns the current configuration space.
    #[inline]
    pub fn config(&self) -> &ConfigSpace {
        &self.config
    }

    /// Returns the interrupt state.
    #[inline]
    pub fn interrupts(&self) -> &InterruptController {
        &self.interrupts
    }

    /// Returns the link state.
    #[inline]
    pub fn link(&self) -> &LinkState {
        &self.link
    }

    /// Returns the counters.
    #[inline]
    pub fn stats(&self) -> &Statistics {
        &self.stats
    }

    /// Returns the tracer.
    #[inline]
    pub fn tracer(&self) -> &Tracer {
        &self.tracer
    }

    /// Returns the injected faults.
    #[inline]
    pub fn faults(&self) -> &PendingFaults {
        &self.faults
    }

    /// Raises and counts an interrupt on `vector`, ordered after all earlier DMA writes.
    ///
    /// With INTx, the pin stays asserted until [`InterruptController::deassert`]. MSI and MSI-X messages are subject
    /// to bus mastering, their enable bits and the MSI-X masks.
    pub fn raise_interrupt(&self, vector: usize) {
        self.stats.add(Counter::Interrupts, 1);
        self.interrupts.assert_pin();
        if !self.faults.take_lost_interrupt() {
            self.signal_interrupt(vector);
        }
    }

    /// Signals `vector` after all earlier DMA writes, for error notifications. Unlike
    /// [`DeviceContext::raise_interrupt`], this is not counted, asserts no pin and is exempt from `lost-interrupt`.
    pub fn signal_interrupt(&self, vector: usize) {
        if self.dma_engine.has_posted_writes() {
            self.dma_engine.defer_interrupt(vector);
        } else {
            self.interrupts.deliver(&self.config, &self.tracer, vector);
        }
    }

    /// Stops the function because its driver violated `rule`. Has no effect if the function has already stopped.
    #[cold]
    pub fn fail(&self, rule: Rule, detail: impl Display) {
        // The operation has seen incomplete data, and will be repeated.
        if self.dma_engine.read_attempt().is_pending() {
            return;
        }
        if rule == Rule::InjectedFault {
            self.faults.clear_dma_abort();
        }
        if !self.has_failed() {
            self.stats.add(Counter::Violations, usize::from(rule != Rule::InjectedFault));
            self.tracer.trace(TraceCategory::Fault, format_args!("{rule}: {detail}"));
            self.failure.set_failed(Some(Violation { function: self.id, rule, detail: detail.to_string() }));
        }
    }

    /// Calls [`DeviceContext::fail`] in strict mode, for a violation that the device otherwise tolerates.
    pub fn fail_if_strict(&self, rule: Rule, detail: impl Display) {
        if self.is_strict {
            self.fail(rule, detail);
        }
    }

    /// Returns `true` if the DMA with `result` succeeded, and otherwise stops the function. `object` names the
    /// accessed structure in the violation report.
    #[inline]
    pub fn check_dma(&self, result: Result<(), DmaError>, object: impl Display) -> bool {
        if let Err(error) = result {
            self.fail(error.rule, format_args!("{object}: {error}"));
        }
        result.is_ok()
    }

    /// Returns whether the function has stopped.
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.failure.has_failed()
    }

    /// Restarts a stopped function unless it was removed, and ends a `stuck-send` fault. A model calls this for a
    /// reset that the driver requests through a register or command.
    pub fn recover(&self) {
        if !self.faults.is_removed() {
            self.failure.clear();
        }
        self.faults.clear_stuck_send();
    }
}

/// The interface for the emulator.
impl DeviceContext {
    pub(crate) fn new(
        id: FunctionId,
        config: ConfigSpace,
        link: LinkState,
        is_strict: bool,
    ) -> DeviceContext {
        DeviceContext {
            id,
            is_strict,
            is_peeking: false,
            interrupts: InterruptController::new(&config),
            config,
            dma_engine: DmaEngine::default(),
            link,
            stats: Statistics::default(),
            tracer: Tracer::new(id, is_strict),
            faults: PendingFaults::default(),
            failure: FailureState::default(),
        }
    }

    #[inline]
    pub(crate) fn dma_engine(&self) -> &DmaEngine {
        &self.dma_engine
    }

    pub(crate) fn dma_engine_mut(&mut self) -> &mut DmaEngine {
        &mut self.dma_engine
    }

    pub(crate) fn set_peeking(&mut self, is_peeking: bool) {
        self.is_peeking = is_peeking;
    }

    pub(crate) fn link_mut(&mut self) -> &mut LinkState {
        &mut self.link
    }

    #[inline]
    pub(crate) fn tracer_mut(&mut self) -> &mut Tracer {
        &mut self.tracer
    }

    pub(crate) fn clear_faults(&mut self) {
        self.faults.clear();
    }

    pub(crate) fn current_violation(&self) -> Option<Violation> {
        self.failure.current_violation()
    }

    #[inline]
    pub(crate) fn take_unreported_violation(&self) -> Option<Violation> {
        self.failure.take_unreported()
    }

    pub(super) fn fail_transfer(&self, transfer: &Transfer, error: TransferError) {
        self.fail(error.rule(), format_args!("a {transfer} failed: {error}"));
    }

    /// Delivers the interrupts and reports the errors of the posted writes that have completed.
    pub(crate) fn retire_posted_writes(&self) {
        for event in self.dma_engine.retire_posted_writes() {
            match event {
                WriteEvent::Interrupt(vector) => self.interrupts.deliver(&self.config, &self.tracer, vector),
                WriteEvent::Failure(transfer, error) => self.fail_transfer(&transfer, error),
            }
        }
    }

    /// Reads a range that is within configuration space.
    pub(crate) fn read_config(&mut self, offset: usize, data: &mut [u8]) {
        self.config.set_interrupt_status(self.interrupts.is_asserted());
        data.copy_from_slice(&self.config.bytes()[offset..][..data.len()]);
    }

    /// Writes a range that is within configuration space, and calls `notify_model` before any interrupt that the
    /// write unmasks.
    pub(crate) fn write_config(
        &mut self,
        offset: usize,
        data: &[u8],
        notify_model: impl FnOnce(&mut ConfigSpace),
    ) {
        let was_intx_disabled = self.config.command() & pci::INTX_DISABLE != 0;
        self.tracer
            .trace(TraceCategory::Pci, format_args!("configuration write at {offset:#x}: {data:02x?}"));
        self.config.write(offset, data);
        if self.config.is_bus_master() {
            self.faults.clear_reboot();
        } else {
            self.dma_engine.cancel_posted_writes(0..=u64::MAX);
        }
        notify_model(&mut self.config);
        if was_intx_disabled {
            self.resignal_intx();
        }
        self.signal_unmasked_vectors();
    }

    /// Handles a write to `bar` if it is in the MSI-X table or pending bit array, and returns whether it is.
    pub(crate) fn write_msix(&mut self, bar: u8, offset: usize, data: &[u8]) -> bool {
        let is_handled = self.interrupts.write_msix(bar, offset, data);
        if is_handled {
            self.signal_unmasked_vectors();
        }
        is_handled
    }

    /// Signals INTx if the pin is asserted.
    pub(crate) fn resignal_intx(&self) {
        if self.interrupts.is_asserted() {
            self.signal_interrupt(0);
        }
    }

    fn signal_unmasked_vectors(&self) {
        for vector in self.interrupts.take_unmasked_vectors(&self.config) {
            self.signal_interrupt(vector);
        }
    }

    /// Selects the interrupt type `kind`, and connects `triggers` to its first vectors.
    pub(crate) fn connect_interrupts(
        &mut self,
        kind: InterruptKind,
        triggers: Vec<Option<InterruptTrigger>>,
    ) {
        self.interrupts.connect(&mut self.config, kind, triggers);
        self.signal_unmasked_vectors();
    }

    pub(crate) fn disconnect_interrupts(&mut self) {
        self.interrupts.disconnect(&mut self.config);
    }

    /// Performs a function reset. `reset_model` resets the model and returns its power-on configuration space. DMA
    /// mappings and interrupt triggers are kept.
    pub(crate) fn reset(&mut self, reset_model: impl FnOnce(&DeviceContext) -> ConfigSpace) {
        self.tracer.trace(TraceCategory::Pci, "function reset");
        self.interrupts.deassert();
        self.link.set_promiscuous(false);
        self.recover();
        // Bus mastering is still enabled here, so that the model can report a reboot with an interrupt.
        self.config = reset_model(self);
        self.dma_engine.cancel_posted_writes(0..=u64::MAX);
        self.interrupts.reset(&mut self.config);
    }

    /// Applies the part of a device fault that does not involve the model. `command_number` is the number of the
    /// command that `fault` selects.
    pub(crate) fn apply_fault(&mut self, fault: Fault, command_number: Option<u32>) {
        self.faults.insert(fault, command_number);
        match fault {
            Fault::SpuriousInterrupt => {
                self.interrupts.connected_vectors().for_each(|vector| self.signal_interrupt(vector));
            }
            // The kernel is not involved in this reset, so the driver has to restore the enable bit.
            Fault::Reboot => self.interrupts.clear_enable_bit(&mut self.config),
            Fault::Remove => {
                self.failure.set_failed(None);
                self.interrupts.signal_removal();
            }
            _ => {}
        }
    }
}
