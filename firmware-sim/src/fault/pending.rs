//! The injected faults of one function.

use std::cell::{Cell, RefCell};

use super::spec::Fault;

/// The maximum number of pending command faults. A further one replaces the oldest.
const MAX_COMMAND_FAULTS: usize = 64;

/// The action that a device model must take instead of executing a firmware command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommandFault {
    /// Reply with an error status.
    Fail,
    /// Send no reply.
    Ignore,
}

/// The injected faults of one function that are pending or in effect.
///
/// The emulator applies DMA, interrupt, reboot and removal faults itself. A device model must query this type for
/// command faults and transmit hangs.
#[derive(Default)]
pub struct PendingFaults {
    /// Command number, or `None` for any, and the fault. Oldest first.
    command_faults: RefCell<Vec<(Option<u32>, Fault)>>,
    is_send_stuck: Cell<bool>,
    loses_next_interrupt: Cell<bool>,
    aborts_next_dma: Cell<bool>,
    /// A reboot disabled bus mastering, and the driver has not enabled it since.
    has_rebooted: bool,
    is_removed: bool,
}

impl PendingFaults {
    /// Removes and returns the oldest fault for the command with `number`. Call this before executing each command.
    pub fn take_command_fault(&self, number: u32) -> Option<CommandFault> {
        let mut faults = self.command_faults.borrow_mut();
        let index =
            faults.iter().position(|(selected, _)| selected.is_none_or(|selected| selected == number))?;
        match faults.remove(index) {
            (_, Fault::FailCommand(_)) => Some(CommandFault::Fail),
            _ => Some(CommandFault::Ignore),
        }
    }

    pub(crate) fn has_command_faults(&self) -> bool {
        !self.command_faults.borrow().is_empty()
    }

    /// Returns whether a `stuck-send` fault is in effect, so that the model must not process its send queues.
    /// [`DeviceContext::recover`](crate::device::DeviceContext::recover) ends the fault.
    #[inline]
    pub fn is_send_stuck(&self) -> bool {
        self.is_send_stuck.get()
    }

    /// Records `fault`, whose command, if it selects one, has `command_number`.
    /// Link faults and spurious interrupts have no per-function state.
    pub(crate) fn insert(&mut self, fault: Fault, command_number: Option<u32>) {
        let command_faults = self.command_faults.get_mut();
        match fault {
            Fault::FailCommand(_) | Fault::IgnoreCommand(_) => command_faults.push((command_number, fault)),
            Fault::StuckSend => self.is_send_stuck.set(true),
            Fault::LostInterrupt => self.loses_next_interrupt.set(true),
            Fault::DmaFault => self.aborts_next_dma.set(true),
            Fault::Reboot => self.has_rebooted = true,
            Fault::Remove => self.is_removed = true,
            _ => {}
        }
        if command_faults.len() > MAX_COMMAND_FAULTS {
            command_faults.remove(0);
        }
    }

    /// Cancels all faults except a past reboot or removal.
    pub(crate) fn clear(&mut self) {
        *self = PendingFaults {
            has_rebooted: self.has_rebooted,
            is_removed: self.is_removed,
            ..Default::default()
        };
    }

    pub(crate) fn to_vec(&self) -> Vec<Fault> {
        let mut faults: Vec<Fault> = self.command_faults.borrow().iter().map(|(_, fault)| *fault).collect();
        faults.extend(self.is_send_stuck().then_some(Fault::StuckSend));
        faults.extend(self.loses_next_interrupt.get().then_some(Fault::LostInterrupt));
        faults.extend(self.aborts_next_dma().then_some(Fault::DmaFault));
        faults.extend(self.is_removed.then_some(Fault::Remove));
        faults
    }

    pub(crate) fn clear_stuck_send(&self) {
        self.is_send_stuck.set(false);
    }

    /// Consumes a pending `lost-interrupt` fault, and returns whether there was one.
    pub(crate) fn take_lost_interrupt(&self) -> bool {
        self.loses_next_interrupt.take()
    }

    #[inline]
    pub(crate) fn aborts_next_dma(&self) -> bool {
        self.aborts_next_dma.get()
    }

    pub(crate) fn clear_dma_abort(&self) {
        self.aborts_next_dma.set(false);
    }

    pub(crate) fn has_rebooted(&self) -> bool {
        self.has_rebooted
    }

    pub(crate) fn clear_reboot(&mut self) {
        self.has_rebooted = false;
    }

    pub(crate) fn is_removed(&self) -> bool {
        self.is_removed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn command_fault_triggers_once_for_matching_number() {
        let mut faults = PendingFaults::default();
        faults.insert(Fault::FailCommand(Some(14.into())), Some(14));
        let actions = [13, 14, 14].map(|number| faults.take_command_fault(number));
        assert_eq!(actions, [None, Some(CommandFault::Fail), None]);
    }

    #[test]
    fn clear_keeps_removal() {
        let mut faults = PendingFaults::default();
        for fault in [Fault::StuckSend, Fault::IgnoreCommand(None), Fault::Remove] {
            faults.insert(fault, None);
        }
        faults.clear();
        assert_eq!(faults.to_vec(), [Fault::Remove]);
    }
}
