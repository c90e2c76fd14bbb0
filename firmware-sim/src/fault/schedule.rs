//! Faults that take effect later: at a given time, or when a driver connects.

use std::time::Duration;

use lanai_fabric::units::TimeSpan;
use lanai_protocol::Time;
use serde::Deserialize;

use super::spec::{ActiveFault, Fault};
use crate::id::{FunctionId, FunctionSelector};

const MAX_DEFERRED_FAULTS: usize = 1024;

/// A `[[fault]]` table of the cluster file.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PlannedFault {
    /// Index of the affected NIC.
    pub node: usize,
    /// The affected function of that NIC, or `None` for all.
    pub function: Option<u8>,
    /// Injection time, relative to the start of the emulator.
    #[serde(default, deserialize_with = "TimeSpan::deserialize_duration")]
    pub at: Duration,
    /// The fault to inject.
    pub what: Fault,
}

impl PlannedFault {
    pub(crate) fn target(&self) -> FunctionSelector {
        FunctionSelector { nic: self.node, function: self.function }
    }
}

/// The planned faults that are not yet due, and the deferred faults that have no connected function.
pub(crate) struct FaultSchedule {
    /// Sorted by descending time.
    planned: Vec<PlannedFault>,
    /// The `now` of the first call of [`FaultSchedule::pop_due`].
    start_time: Option<Time>,
    next_time: Time,
    deferred: Vec<ActiveFault>,
}

impl FaultSchedule {
    pub(crate) fn new(faults: &[PlannedFault]) -> FaultSchedule {
        let mut planned = faults.to_vec();
        planned.sort_by_key(|fault| fault.at);
        planned.reverse();
        FaultSchedule { planned, start_time: None, next_time: Time::ZERO, deferred: Vec::new() }
    }

    /// Returns the time at which [`FaultSchedule::pop_due`] must next be called.
    #[inline]
    pub(crate) fn next_time(&self) -> Time {
        self.next_time
    }

    /// Removes and returns the earliest planned fault if it is due at `now`.
    pub(crate) fn pop_due(&mut self, now: Time) -> Option<PlannedFault> {
        let start_time = *self.start_time.get_or_insert(now);
        let due = self.planned.pop_if(|planned| start_time + planned.at <= now);
        self.next_time = self.planned.last().map_or(Time::NEVER, |planned| start_time + planned.at);
        due
    }

    /// Defers `fault` until a driver uses `target`. Returns `false` if the list is full, or if `fault` is not
    /// triggered by a later command, interrupt or DMA.
    pub(crate) fn defer(&mut self, target: FunctionSelector, fault: Fault) -> bool {
        let is_deferrable = matches!(
            fault,
            Fault::FailCommand(_) | Fault::IgnoreCommand(_) | Fault::LostInterrupt | Fault::DmaFault
        );
        let is_accepted = is_deferrable && self.deferred.len() < MAX_DEFERRED_FAULTS;
        if is_accepted {
            self.deferred.push(ActiveFault { target, fault });
        }
        is_accepted
    }

    pub(crate) fn deferred(&self) -> &[ActiveFault] {
        &self.deferred
    }

    /// Removes and returns the deferred faults that select the function `id`.
    pub(crate) fn take_deferred(&mut self, id: FunctionId) -> Vec<Fault> {
        let selected = self.deferred.extract_if(.., |deferred| deferred.target.matches(id));
        selected.map(|deferred| deferred.fault).collect()
    }

    pub(crate) fn cancel_deferred(&mut self, nic: usize) {
        self.deferred.retain(|deferred| deferred.target.nic != nic);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pop_due_measures_time_from_first_call() {
        let plan =
            |seconds, what| PlannedFault { node: 0, function: None, at: Duration::from_secs(seconds), what };
        let faults = [plan(2, Fault::LinkUp), plan(1, Fault::LinkDown)];
        let mut schedule = FaultSchedule::new(&faults);
        let start_time = Time::ZERO + Duration::from_secs(100);
        assert_eq!(schedule.pop_due(start_time), None);
        assert_eq!(schedule.next_time(), start_time + Duration::from_secs(1));

        let end_time = start_time + Duration::from_secs(2);
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| schedule.pop_due(end_time))), [faults[1], faults[0]]);
        assert_eq!(schedule.next_time(), Time::NEVER);
    }
}
