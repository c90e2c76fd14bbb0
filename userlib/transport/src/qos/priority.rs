//! Strict priority scheduling, in constant time per packet.

use std::collections::VecDeque;

use lanai_protocol::{Class, Time};

use super::scheduler::{ArbitrationRequest, Scheduler, SendFlowId, VirtualTimeCost};
use super::service::Service;
use crate::ids::Endpoint;

/// Serves the highest class that has an active flow, and its flows round-robin. Weights and rates are ignored.
#[derive(Default)]
pub struct PriorityScheduler {
    /// The class of each flow.
    classes: Vec<Class>,
    /// The active flows of each class.
    queues: [VecDeque<SendFlowId>; Class::COUNT],
    /// Has one bit for each nonempty queue.
    active_class_mask: u8,
}

impl PriorityScheduler {
    /// Returns the class of each flow, in identifier order, and the active flows.
    pub(super) fn into_parts(self) -> (Vec<Class>, impl Iterator<Item = SendFlowId>) {
        (self.classes, self.queues.into_iter().flatten())
    }
}

impl Scheduler for PriorityScheduler {
    fn configure_flow(&mut self, flow: SendFlowId, _: Endpoint, service: Service) {
        let class = service.class();
        self.classes.resize(self.classes.len().max(flow.index() + 1), class);
        let previous_class = std::mem::replace(&mut self.classes[flow.index()], class);
        let queue = &mut self.queues[previous_class.index()];
        if previous_class != class
            && let Some(index) = queue.iter().position(|&active_flow| active_flow == flow)
        {
            queue.remove(index);
            if queue.is_empty() {
                self.active_class_mask &= !(1 << previous_class.index());
            }
            self.activate_flow(Time::ZERO, flow);
        }
    }

    fn set_reservation(&mut self, _: SendFlowId, _: u64) {}

    #[inline]
    fn activate_flow(&mut self, _: Time, flow: SendFlowId) {
        let class_index = self.classes[flow.index()].index();
        self.queues[class_index].push_back(flow);
        self.active_class_mask |= 1 << class_index;
    }

    #[inline]
    fn pop_flow(&mut self, _: Time) -> Option<SendFlowId> {
        let class_index = self.active_class_mask.checked_ilog2()? as usize;
        let queue = &mut self.queues[class_index];
        if queue.len() == 1 {
            self.active_class_mask &= !(1 << class_index);
        }
        queue.pop_front()
    }

    #[inline]
    fn charge_flow(&mut self, now: Time, flow: SendFlowId, _: usize, has_more: bool) {
        if has_more {
            self.activate_flow(now, flow);
        }
    }

    #[inline]
    fn next_transmit_time(&self) -> Time {
        if self.active_class_mask == 0 { Time::NEVER } else { Time::ZERO }
    }

    fn arbitration_request(&mut self, _: Time) -> Option<ArbitrationRequest> {
        let class_index = self.active_class_mask.checked_ilog2()? as usize;
        let cost = VirtualTimeCost::PerByte(self.queues[class_index].len() as u64);
        Some(ArbitrationRequest { cost, ..Class::ALL[class_index].into() })
    }
}
