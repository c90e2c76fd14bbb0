//! The bandwidth reservations of one engine's flows.

use lanai_protocol::MacAddr;
use rustc_hash::FxHashMap;

use crate::qos::admission::{AdmissionControl, AdmissionError};
use crate::qos::scheduler::{Scheduler, SendFlowId};

pub(super) struct Reservations {
    admission_control: Option<Box<dyn AdmissionControl>>,
    /// The nonzero reservations, in bytes per second.
    rates: FxHashMap<SendFlowId, u64>,
}

impl Reservations {
    pub(super) fn new(admission_control: Option<Box<dyn AdmissionControl>>) -> Reservations {
        Reservations { admission_control, rates: FxHashMap::default() }
    }

    /// Returns the reservation of `flow` in bytes per second.
    pub(super) fn rate(&self, flow: SendFlowId) -> u64 {
        self.rates.get(&flow).copied().unwrap_or(0)
    }

    /// Requests `rate` bytes per second for `flow`, and passes a granted rate to `scheduler`.
    pub(super) fn set_rate(
        &mut self,
        scheduler: &mut dyn Scheduler,
        flow: SendFlowId,
        peer: MacAddr,
        rate: u64,
    ) -> Result<(), AdmissionError> {
        if self.rate(flow) == rate {
            return Ok(());
        }
        self.admission_control.as_mut().ok_or(AdmissionError::Unsupported)?.reserve_rate(flow, peer, rate)?;
        if rate == 0 {
            self.rates.remove(&flow);
        } else {
            self.rates.insert(flow, rate);
        }
        scheduler.set_reservation(flow, rate);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::qos::priority::PriorityScheduler;

    const FLOW: SendFlowId = SendFlowId(0);
    const PEER: MacAddr = MacAddr([2; 6]);

    struct MockAdmissionControl(u64);

    impl AdmissionControl for MockAdmissionControl {
        fn reserve_rate(&mut self, _: SendFlowId, peer: MacAddr, rate: u64) -> Result<(), AdmissionError> {
            if rate <= self.0 { Ok(()) } else { Err(AdmissionError::NoRoute { peer }) }
        }
    }

    #[test]
    fn rejected_request_keeps_previous_rate() {
        let mut reservations = Reservations::new(Some(Box::new(MockAdmissionControl(100))));
        let scheduler = &mut PriorityScheduler::default();
        assert_eq!(reservations.set_rate(scheduler, FLOW, PEER, 100), Ok(()));
        assert!(reservations.set_rate(scheduler, FLOW, PEER, 101).is_err());
        assert_eq!(reservations.rate(FLOW), 100);
    }

    #[test]
    fn only_zero_rate_succeeds_without_admission_control() {
        let (mut reservations, scheduler) = (Reservations::new(None), &mut PriorityScheduler::default());
        assert_eq!(reservations.set_rate(scheduler, FLOW, PEER, 0), Ok(()));
        assert_eq!(reservations.set_rate(scheduler, FLOW, PEER, 1), Err(AdmissionError::Unsupported));
    }
}
