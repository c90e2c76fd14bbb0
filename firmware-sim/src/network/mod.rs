//! The network between the functions: the instant implementation for the `fast` clock, the timed one for the other
//! clocks, and the switch, link faults and link arbitration that both use.

mod impairments;
mod instant;
mod link_arbiter;
mod multicast;
mod port;
mod switch;
mod timed;

use std::sync::Arc;
use std::time::Duration;

use lanai_protocol::{MacAddr, Time};

use self::impairments::Impairments;
use self::instant::InstantNetwork;
use self::link_arbiter::LinkArbiter;
use self::port::{Medium, Port};
use self::switch::Switch;
pub use self::switch::Uplink;
use self::timed::TimedNetwork;
use crate::address_table::AddressTable;
use crate::admission::SharedAdmission;
use crate::cluster::{Clock, Cluster, ClusterError};
use crate::device::{DeviceContext, LinkState, PollResult};
use crate::function::Function;
use crate::function_table::Peers;
use crate::id::FunctionId;
use crate::stats::Counter;

/// The network of one cluster. It owns no function: each operation borrows them as [`Peers`].
pub(crate) struct Network {
    switch: Switch,
    medium: Medium,
    /// Indexed by NIC, as is `arbiters`.
    links_up: Vec<bool>,
    arbiters: Vec<LinkArbiter>,
    addresses: Arc<AddressTable>,
    admission: Arc<SharedAdmission>,
}

impl Network {
    /// Builds the network of the validated `cluster`.
    pub(crate) fn new(cluster: &Cluster) -> Result<Network, ClusterError> {
        let topology = cluster.build_network()?;
        let addresses = Arc::new(AddressTable::new(cluster.first_node..cluster.first_node + cluster.nodes));
        let medium = match cluster.clock {
            Clock::Fast => Medium::Instant(InstantNetwork::new(cluster, topology.clone())),
            Clock::Paced | Clock::Virtual => {
                Medium::Timed(Box::new(TimedNetwork::new(cluster, topology.clone())))
            }
        };
        Ok(Network {
            switch: Switch::new(addresses.clone(), Impairments::new(cluster.links.clone(), cluster.seed)),
            medium,
            links_up: vec![true; cluster.nodes],
            arbiters: std::iter::repeat_with(LinkArbiter::default).take(cluster.nodes).collect(),
            admission: Arc::new(SharedAdmission::new(topology, addresses.clone())),
            addresses,
        })
    }

    pub(crate) fn nic_count(&self) -> usize {
        self.links_up.len()
    }

    pub(crate) fn factory_address(&self, id: FunctionId) -> MacAddr {
        self.addresses.factory_address(id)
    }

    /// Creates the link state of a new function `id`.
    pub(crate) fn create_link(&self, id: FunctionId) -> LinkState {
        let timing = match &self.medium {
            Medium::Instant(_) => None,
            Medium::Timed(timed) => Some(timed.link_timing(id.nic)),
        };
        LinkState::new(id, self.links_up[id.nic], timing, self.addresses.clone(), self.admission.clone())
    }

    pub(crate) fn is_link_up(&self, nic: usize) -> bool {
        self.links_up[nic]
    }

    /// Sets the link state that new functions of `nic` get.
    pub(crate) fn set_link_up(&mut self, nic: usize, is_up: bool) {
        self.links_up[nic] = is_up;
    }

    /// Updates link arbitration after the function `id` has connected or disconnected.
    pub(crate) fn update_link_sharing(&mut self, now: Time, peers: &mut Peers<'_>, id: FunctionId) {
        let is_shared = FunctionId::all_on_nic(id.nic).filter_map(|other| peers.context(other)).count() > 1;
        for other in FunctionId::all_on_nic(id.nic) {
            peers.with_function(now, other, |function| function.context.link_mut().set_shared(is_shared));
        }
        if is_shared {
            self.arbiters[id.nic].cancel_request(id.function);
        } else {
            self.arbiters[id.nic] = LinkArbiter::default();
        }
    }

    pub(crate) fn switch(&self) -> &Switch {
        &self.switch
    }

    #[inline]
    pub(crate) fn switch_mut(&mut self) -> &mut Switch {
        &mut self.switch
    }

    /// Returns the maximum delay between the time of a timed event and its processing.
    pub(crate) fn max_lag(&self) -> Duration {
        self.medium.event_source().map_or(Duration::ZERO, TimedNetwork::max_lag)
    }

    fn create_port<'a, 'p>(
        &'a mut self,
        now: Time,
        sender: &'a DeviceContext,
        peers: &'a mut Peers<'p>,
    ) -> Port<'a, 'p> {
        Port::new(now, sender, peers, &mut self.switch, &mut self.medium, &mut self.arbiters[sender.id().nic])
    }

    /// Polls `function` with access to the network. Calls `on_data_sent` if it sends anything but control packets.
    #[inline]
    pub(crate) fn poll_function(
        &mut self,
        now: Time,
        Function { model, context }: &mut Function,
        peers: &mut Peers<'_>,
        on_data_sent: &mut impl FnMut(FunctionId),
    ) -> PollResult {
        let (id, is_shared) = (context.id(), context.link().is_shared());
        if is_shared {
            self.arbiters[id.nic].cancel_request(id.function);
        }
        if context.has_failed() | context.dma_engine().is_backlogged() {
            return PollResult::IDLE;
        }
        let mut port = self.create_port(now, context, peers);
        let result = model.poll(context, now, &mut port);
        if port.has_sent_data() {
            on_data_sent(id);
        }
        let has_lost_arbitration = is_shared
            && self.arbiters[id.nic].finish_poll(id.function, context.stats().get(Counter::SentBytes));
        if has_lost_arbitration { PollResult::Busy } else { result }
    }

    /// Lets the disconnected `function` send its final packets, and releases its address.
    pub(crate) fn detach_function(&mut self, now: Time, function: &mut Function, peers: &mut Peers<'_>) {
        let Function { model, context } = function;
        context.tracer_mut().set_timestamp(now);
        model.shut_down(context, &mut self.create_port(now, context, peers));
        context.link().release_address();
        self.update_link_sharing(now, peers, context.id());
    }

    /// Records that a function was accessed at `now`, so that overdue events do not give it an earlier time.
    pub(crate) fn advance_clock(&mut self, now: Time) {
        if let Some(timed) = self.medium.event_source_mut() {
            timed.advance_clock(now);
        }
    }

    /// Processes timed events up to `now`. Stops early if a function that waited for its link can send, and then
    /// returns that function and the time at which to poll it.
    #[inline]
    pub(crate) fn process_events(&mut self, now: Time, peers: &mut Peers<'_>) -> Option<(FunctionId, Time)> {
        self.medium.event_source_mut()?.process_events(now, &mut self.switch, peers)
    }

    /// Returns the time of the next timed event or delayed frame.
    #[inline]
    pub(crate) fn next_event_time(&self) -> Time {
        let timed_event = self.medium.event_source().map_or(Time::NEVER, TimedNetwork::next_event_time);
        timed_event.min(self.switch.impairments().next_arrival_time())
    }
}
