//! The interrupt state of one function: the selected type, the INTx pin, and a trigger for each vector.

use std::cell::Cell;

use lanai_protocol::pci::{self, InterruptKind};

use super::config_space::ConfigSpace;
use super::msi::MsiState;
use crate::trace::{TraceCategory, Tracer};

/// A back end's callback that signals one interrupt vector to the driver. It must not block.
pub(crate) type InterruptTrigger = Box<dyn Fn() + Send>;

/// The interrupt state of one function. To raise an interrupt, use
/// [`DeviceContext::raise_interrupt`](super::DeviceContext::raise_interrupt).
pub struct InterruptController {
    kind: InterruptKind,
    /// Indexed by vector.
    triggers: Vec<Option<InterruptTrigger>>,
    msi: MsiState,
    is_asserted: Cell<bool>,
}

impl InterruptController {
    pub(super) fn new(config: &ConfigSpace) -> InterruptController {
        InterruptController {
            kind: InterruptKind::Intx,
            triggers: Vec::new(),
            msi: MsiState::new(config),
            is_asserted: Cell::new(false),
        }
    }

    /// Returns the interrupt type that the driver has selected.
    #[inline]
    pub fn kind(&self) -> InterruptKind {
        self.kind
    }

    /// Returns whether the INTx pin is asserted.
    #[inline]
    pub fn is_asserted(&self) -> bool {
        self.is_asserted.get()
    }

    /// Deasserts the INTx pin.
    pub fn deassert(&self) {
        self.is_asserted.set(false);
    }

    /// Describes the asserted pin and the pending MSI-X vectors.
    pub(crate) fn list_pending(&self) -> Vec<String> {
        let vectors = self.msi.pending_vectors().map(|vector| format!("MSI-X vector {vector} is masked"));
        vectors.chain(self.is_asserted().then(|| "INTx is asserted".into())).collect()
    }

    /// Asserts the pin if INTx is selected.
    pub(super) fn assert_pin(&self) {
        self.is_asserted.set(self.kind == InterruptKind::Intx);
    }

    /// Calls the trigger of `vector`, unless `config` or the MSI-X table disables or masks it.
    pub(super) fn deliver(&self, config: &ConfigSpace, tracer: &Tracer, vector: usize) {
        // An MSI-X vector without a trigger is masked, so it stays pending until one is connected.
        let is_sent = match self.kind {
            InterruptKind::Intx => config.command() & pci::INTX_DISABLE == 0,
            kind => self.msi.request_message(config, kind, vector),
        };
        if is_sent && let Some(Some(trigger)) = self.triggers.get(vector) {
            tracer.trace(TraceCategory::Interrupt, format_args!("{:?} vector {vector}", self.kind));
            trigger();
        }
    }

    /// Deasserts the pin and calls every trigger. This emulates VFIO's device-request interrupt, so no mask applies.
    pub(super) fn signal_removal(&self) {
        self.deassert();
        self.triggers.iter().flatten().for_each(|trigger| trigger());
    }

    /// Returns the vectors that have a trigger. INTx and MSI use only vector 0.
    pub(super) fn connected_vectors(&self) -> impl Iterator<Item = usize> {
        let vector_count = if self.kind == InterruptKind::MsiX { self.triggers.len() } else { 1 };
        (0..vector_count).filter(|vector| self.is_connected(*vector))
    }

    fn is_connected(&self, vector: usize) -> bool {
        matches!(self.triggers.get(vector), Some(Some(_)))
    }

    /// Clears and returns the pending MSI-X vectors that are no longer masked.
    pub(super) fn take_unmasked_vectors(&self, config: &ConfigSpace) -> Vec<usize> {
        self.msi.take_unmasked_vectors(config)
    }

    /// Selects `kind`, and replaces the triggers of the vectors below `triggers.len()`.
    ///
    /// Like the kernel's VFIO driver, this enables `kind` and unmasks each newly connected vector. A hypervisor
    /// emulates the MSI-X table for its guest, and never writes the function's table.
    pub(super) fn connect(
        &mut self,
        config: &mut ConfigSpace,
        kind: InterruptKind,
        triggers: Vec<Option<InterruptTrigger>>,
    ) {
        if self.kind != kind {
            self.disconnect(config);
            self.deassert();
            self.kind = kind;
        }
        self.triggers.resize_with(self.triggers.len().max(triggers.len()), || None);
        for (vector, trigger) in triggers.into_iter().enumerate() {
            if kind == InterruptKind::MsiX && trigger.is_some() != self.is_connected(vector) {
                self.msi.set_masked(vector, trigger.is_none());
            }
            self.triggers[vector] = trigger;
        }
        self.msi.set_enabled(config, kind, true);
    }

    /// Disables the selected type, removes all triggers and selects INTx.
    pub(super) fn disconnect(&mut self, config: &mut ConfigSpace) {
        self.clear_enable_bit(config);
        self.kind = InterruptKind::Intx;
        self.triggers.clear();
    }

    pub(super) fn clear_enable_bit(&self, config: &mut ConfigSpace) {
        self.msi.set_enabled(config, self.kind, false);
    }

    /// Resets MSI and MSI-X, and then restores the state set by [`InterruptController::connect`], as the kernel does.
    pub(super) fn reset(&mut self, config: &mut ConfigSpace) {
        self.msi = MsiState::new(config);
        let triggers = std::mem::take(&mut self.triggers);
        self.connect(config, self.kind, triggers);
    }

    /// Handles a read of `bar` if it is in the MSI-X table or pending bit array, and returns whether it is.
    pub(crate) fn read_msix(&self, bar: u8, offset: usize, data: &mut [u8]) -> bool {
        self.msi.read(bar, offset, data)
    }

    pub(super) fn write_msix(&mut self, bar: u8, offset: usize, data: &[u8]) -> bool {
        self.msi.write(bar, offset, data)
    }
}
