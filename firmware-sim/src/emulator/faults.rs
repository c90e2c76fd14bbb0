//! Fault injection into links and functions.

use lanai_protocol::Time;

use super::Firmware;
use crate::error::{Error, Result, check_selector};
use crate::fault::{ActiveFault, CommandId, Fault, InjectionResult};
use crate::id::{FunctionId, FunctionSelector};

impl Firmware {
    /// Injects `fault` into `target`. If no selected function is connected, a fault that is triggered by a later
    /// command, interrupt or DMA is deferred until a driver uses one.
    ///
    /// # Errors
    ///
    /// Fails if `target` or the fault's parameter is out of range, or if the device model has no command with the
    /// fault's name. Returns [`Error::NoFaultTarget`] if a device fault can be neither applied nor deferred.
    pub fn inject_fault(
        &mut self,
        now: Time,
        target: impl Into<FunctionSelector>,
        fault: Fault,
    ) -> Result<InjectionResult> {
        let target = target.into();
        check_selector(target, self.nic_count())?;
        fault.validate()?;
        self.check_command_name(target, fault)?;
        let (nic, impairments) = (target.nic, self.network.switch_mut().impairments_mut());
        match fault {
            Fault::Loss(probability) => impairments.update_rule(nic, |rule| rule.loss = probability),
            Fault::Corruption(probability) => {
                impairments.update_rule(nic, |rule| rule.corruption = probability)
            }
            Fault::Duplication(probability) => {
                impairments.update_rule(nic, |rule| rule.duplication = probability)
            }
            Fault::Reordering(probability) => {
                impairments.update_rule(nic, |rule| rule.reordering = probability)
            }
            Fault::Delay(delay) => impairments.update_rule(nic, |rule| rule.delay = delay),
            Fault::LinkDown | Fault::LinkUp => self.set_link(nic, fault == Fault::LinkUp)?,
            Fault::Clear => self.clear_faults(target)?,
            _ => return self.inject_device_fault(now, target, fault),
        }
        Ok(InjectionResult::Link)
    }

    /// Checks that the model of the valid `target` knows the command that `fault` names. This uses a temporary
    /// instance of the model, because `target` need not be connected.
    pub(super) fn check_command_name(&self, target: FunctionSelector, fault: Fault) -> Result<()> {
        if let Some(CommandId::Name(_)) = fault.command() {
            let id = FunctionId { nic: target.nic, function: target.function.unwrap_or(0) };
            self.create_function(id, true)?.resolve_command(fault)?;
        }
        Ok(())
    }

    fn clear_faults(&mut self, target: FunctionSelector) -> Result<()> {
        self.network.switch_mut().impairments_mut().remove_rules(target.nic);
        self.fault_schedule.cancel_deferred(target.nic);
        for id in target.functions() {
            if let Some(context) = self.functions.context_mut(id) {
                context.clear_faults();
            }
        }
        self.set_link(target.nic, true)
    }

    fn inject_device_fault(
        &mut self,
        now: Time,
        target: FunctionSelector,
        fault: Fault,
    ) -> Result<InjectionResult> {
        let affected: Vec<_> = target.functions().filter(|id| self.apply_fault(now, *id, fault)).collect();
        if !affected.is_empty() {
            Ok(InjectionResult::Functions(affected))
        } else if self.fault_schedule.defer(target, fault) {
            Ok(InjectionResult::Waiting)
        } else {
            Err(Error::NoFaultTarget { target, fault })
        }
    }

    /// Applies `fault` to the function `id`. Returns `false` if that is not connected or was removed.
    fn apply_fault(&mut self, now: Time, id: FunctionId, fault: Fault) -> bool {
        self.access(now, id, |function| function.apply_fault(now, fault)).unwrap_or(false)
    }

    /// Applies the deferred faults that select `id`. Call this when its client enables bus mastering or interrupts,
    /// so that a client that only reads registers consumes no fault.
    pub(super) fn apply_deferred_faults(&mut self, now: Time, id: FunctionId) {
        for fault in self.fault_schedule.take_deferred(id) {
            self.apply_fault(now, id, fault);
        }
    }

    /// Injects the planned faults that are due at `now`.
    #[cold]
    pub(super) fn inject_planned_faults(&mut self, now: Time) {
        while let Some(planned) = self.fault_schedule.pop_due(now) {
            if let Err(error) = self.inject_fault(now, planned.target(), planned.what) {
                log::warn!("a planned fault is skipped: {error}");
            }
        }
    }

    /// Returns the faults of links, then those of connected functions, then the deferred faults.
    pub fn list_faults(&self) -> Vec<ActiveFault> {
        let mut faults = Vec::new();
        for nic in 0..self.nic_count() {
            let link_down = (!self.network.is_link_up(nic)).then_some(Fault::LinkDown);
            let link_faults =
                link_down.into_iter().chain(self.network.switch().impairments().list_faults(nic));
            faults.extend(link_faults.map(|fault| ActiveFault { target: nic.into(), fault }));
        }
        for function in self.functions.iter() {
            let target = function.context.id().into();
            faults.extend(
                function.context.faults().to_vec().into_iter().map(|fault| ActiveFault { target, fault }),
            );
        }
        faults.extend_from_slice(self.fault_schedule.deferred());
        faults
    }
}
