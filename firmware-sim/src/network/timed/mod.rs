//! The network of the `paced` and `virtual` clocks, which passes every frame through the timing model.

mod in_flight;
mod model;
mod pipeline;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

use lanai_fabric::{MulticastId, mapper};
use lanai_protocol::{Class, MacAddr, Time};

pub(super) use self::in_flight::Destination;
use self::in_flight::InFlightFrame;
use self::model::{Event, TimingModel};
use super::switch::Switch;
use crate::cluster::{Clock, Cluster};
use crate::device::{DeviceContext, LinkTiming};
use crate::frame::{Frame, FrameCost};
use crate::function_table::Peers;
use crate::id::FunctionId;
use crate::stats::Counter;

/// The lag behind the wall clock above which a warning is logged.
const LAG_WARNING_THRESHOLD: Duration = Duration::from_millis(10);
const LAG_WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// Returns whether `frame` carries its own source route.
pub(super) fn is_mapper_packet(sender: &DeviceContext, frame: &Frame<'_>) -> bool {
    sender.link().is_mapper() && frame.header().ether_type.get() == mapper::ETHER_TYPE
}

/// Connects the functions to a [`TimingModel`].
pub(super) struct TimedNetwork {
    model: TimingModel,
    /// The emulator's time at the model's time zero. It is set on first use.
    origin: Option<Time>,
    /// The latest time that any function has been given.
    clock: Time,
    /// For each NIC, the numbers of the functions to poll when it can send again, in order.
    waiting_functions: Vec<VecDeque<u8>>,
    /// The functions to poll before the next event is processed.
    ready_functions: VecDeque<FunctionId>,
    max_lag: Duration,
    next_warning_time: Time,
}

impl TimedNetwork {
    pub(super) fn new(cluster: &Cluster, topology: lanai_fabric::Network) -> TimedNetwork {
        TimedNetwork {
            model: TimingModel::new(cluster, topology),
            origin: None,
            clock: Time::ZERO,
            waiting_functions: vec![VecDeque::new(); cluster.nodes],
            ready_functions: VecDeque::new(),
            max_lag: Duration::ZERO,
            next_warning_time: if cluster.clock == Clock::Fast { Time::NEVER } else { Time::ZERO },
        }
    }

    pub(super) fn link_timing(&self, nic: usize) -> LinkTiming {
        LinkTiming {
            site: self.model.topology().site_of(nic),
            max_payload_len: self.model.timing().packet.bytes(),
        }
    }

    pub(super) fn max_lag(&self) -> Duration {
        self.max_lag
    }

    /// Returns, for each class, whether `nic` can start to send a packet now.
    pub(super) fn ready_classes(&self, nic: usize) -> [bool; Class::COUNT] {
        std::array::from_fn(|index| self.model.can_send(nic, Class::ALL[index]))
    }

    /// Schedules a poll of the function `id` for when its NIC can send again.
    pub(super) fn wait_for_link(&mut self, id: FunctionId) {
        let waiting = &mut self.waiting_functions[id.nic];
        if !waiting.contains(&id.function) {
            waiting.push_back(id.function);
        }
    }

    pub(super) fn open_multicast(&mut self, source_nic: usize, members: &[FunctionId]) -> MulticastId {
        self.model.open_multicast(source_nic, &Vec::from_iter(members.iter().map(|id| id.nic)))
    }

    pub(super) fn close_multicast(&mut self, tree: MulticastId) {
        self.model.close_multicast(tree);
    }

    /// Transmits `frame`. A `cost` of `None` selects the cost of an ordinary Ethernet frame.
    pub(super) fn transmit(
        &mut self,
        now: Time,
        switch: &mut Switch,
        peers: &mut Peers<'_>,
        sender: &DeviceContext,
        frame: &Frame<'_>,
        cost: Option<FrameCost>,
    ) {
        let destination = if is_mapper_packet(sender, frame) {
            Destination::SourceRoute
        } else if let Some(receiver) = switch.find_owner(frame.header().destination) {
            Destination::Node(receiver.nic)
        } else if flood_locally(now, switch, peers, sender, frame) {
            Destination::Broadcast
        } else {
            return;
        };
        let bytes = frame.to_vec();
        let cost = cost.unwrap_or_else(|| FrameCost::from_ethernet_frame(&bytes));
        self.submit(now, sender.id(), destination, bytes, cost);
    }

    /// Passes a frame to the NIC of `source`.
    pub(super) fn submit(
        &mut self,
        now: Time,
        source: FunctionId,
        destination: Destination,
        bytes: Vec<u8>,
        cost: FrameCost,
    ) {
        self.wait_for_link(source);
        let model_time = self.convert_to_model_time(now);
        self.model.send(model_time, InFlightFrame::new(source, destination, bytes, cost));
    }

    pub(super) fn advance_clock(&mut self, now: Time) {
        self.clock = self.clock.max(now);
    }

    fn convert_to_model_time(&mut self, time: Time) -> Time {
        Time::ZERO + (time - *self.origin.get_or_insert(time))
    }

    fn convert_to_emulator_time(&self, model_time: Time) -> Time {
        self.origin.unwrap_or(Time::ZERO) + (model_time - Time::ZERO)
    }

    pub(super) fn next_event_time(&self) -> Time {
        self.model.next_event_time().map_or(Time::NEVER, |time| self.convert_to_emulator_time(time))
    }

    /// Processes events up to `now`. Stops at the first function that can send, and returns it with the time of that
    /// event. Polling the function at that time keeps the links saturated when the `paced` clock lags.
    pub(super) fn process_events(
        &mut self,
        now: Time,
        switch: &mut Switch,
        peers: &mut Peers<'_>,
    ) -> Option<(FunctionId, Time)> {
        let limit = self.convert_to_model_time(now);
        loop {
            if let Some(id) = self.ready_functions.pop_front() {
                return Some((id, self.clock));
            }
            let Some((model_time, event)) = self.model.poll(limit) else {
                self.advance_clock(now);
                return None;
            };
            let event_time = self.convert_to_emulator_time(model_time);
            self.record_lag(now, now - event_time);
            self.advance_clock(event_time);
            self.handle_event(switch, peers, event);
        }
    }

    fn handle_event(&mut self, switch: &mut Switch, peers: &mut Peers<'_>, event: Event) {
        match event {
            Event::Ready { nic } => {
                let waiting = self.waiting_functions[nic].drain(..);
                self.ready_functions.extend(waiting.map(|function| FunctionId { nic, function }));
            }
            Event::Arrived { nic, source, bytes } => {
                let mut bytes = bytes.to_vec();
                if let Some(frame) = Frame::new(&mut bytes[..]) {
                    deliver_at_nic(self.clock, switch, peers, source, nic, &frame);
                }
            }
            Event::Corrupted { nic, destination } => count_bad_crc(switch, peers, nic, destination),
            Event::Dropped { source, counter } => count_drop(peers, source, counter),
        }
    }

    fn record_lag(&mut self, now: Time, lag: Duration) {
        self.max_lag = self.max_lag.max(lag);
        if lag > LAG_WARNING_THRESHOLD && now >= self.next_warning_time {
            log::warn!(
                "the paced clock is {lag:.1?} behind the wall clock, so delays are longer than modelled"
            );
            self.next_warning_time = now + LAG_WARNING_INTERVAL;
        }
    }
}

/// Floods `frame` to the other functions of the sender's NIC and to the uplink. Returns whether other NICs need it.
fn flood_locally(
    now: Time,
    switch: &mut Switch,
    peers: &mut Peers<'_>,
    sender: &DeviceContext,
    frame: &Frame<'_>,
) -> bool {
    let has_local_listener = switch.deliver_to_listeners(now, peers, sender.id(), sender.id().nic, frame);
    let uplink_drop_count = switch.send_to_uplink(std::slice::from_ref(frame));
    sender.stats().add(Counter::LinkDown, uplink_drop_count.unwrap_or(0));
    let needs_broadcast = frame.header().destination.is_multicast()
        || peers.contexts().any(|context| context.link().is_promiscuous());
    if !needs_broadcast && !has_local_listener && uplink_drop_count.is_none() {
        sender.stats().add(Counter::NoRoute, 1);
    }
    needs_broadcast
}

/// Delivers a `frame` that has arrived at `nic` to the function or functions that it addresses.
fn deliver_at_nic(
    now: Time,
    switch: &mut Switch,
    peers: &mut Peers<'_>,
    source: FunctionId,
    nic: usize,
    frame: &Frame<'_>,
) {
    let Some(receiver) = switch.find_owner(frame.header().destination) else {
        switch.deliver_to_listeners(now, peers, source, nic, frame);
        return;
    };
    if receiver.nic != nic || !switch.deliver(now, peers, source, receiver, frame) {
        count_drop(peers, source, Counter::NoRoute);
    }
}

/// Counts a corrupted frame at the owner of `destination`, or else at the lowest connected function of `nic`.
fn count_bad_crc(switch: &Switch, peers: &Peers<'_>, nic: usize, destination: MacAddr) {
    let owner = switch.find_owner(destination).filter(|owner| owner.nic == nic);
    if let Some(context) =
        owner.into_iter().chain(FunctionId::all_on_nic(nic)).find_map(|id| peers.context(id))
    {
        context.stats().add(Counter::BadCrc, 1);
    }
}

fn count_drop(peers: &Peers<'_>, source: FunctionId, counter: Counter) {
    if let Some(context) = peers.context(source) {
        context.stats().add(counter, 1);
    }
}
