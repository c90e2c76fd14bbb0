//! The simulator's public interface, and the routing decision of the switches.

use std::collections::VecDeque;

use lanai_protocol::{Class, Time};

use super::arbiter::Origin;
use super::datapath::Datapath;
use super::deadlock::{Deadlock, find_deadlocked_buffers};
use super::event_queue::Event;
use super::ids::{BufferId, PacketId};
use super::multicast::{MulticastId, MulticastTable};
use super::output_port::LinkStats;
use super::packet::{Delivery, DropReason, NetworkEvent, Packet};
use super::packet_table::PacketState;
use super::time::{to_picoseconds, to_time};
use crate::network::Network;
use crate::routing::Turn;
use crate::wiring::{CableEnd, LinkId};

/// A discrete-event simulator of a [`Network`], whose packets carry payloads of type `P`.
///
/// The caller owns the clock: it submits packets with [`send`](Self::send), and calls [`poll`](Self::poll) no later
/// than [`next_event_time`](Self::next_event_time). A time in the past is treated as the current time. Idle nodes and
/// idle time cost nothing.
pub struct NetworkSimulator<P> {
    network: Network,
    datapath: Datapath,
    /// The payload of each in-flight packet, indexed by its identifier.
    payloads: Vec<Option<P>>,
    multicast_table: MulticastTable,
    unreported_events: VecDeque<NetworkEvent<P>>,
    deadlock: Option<Deadlock>,
}

impl<P: Clone> NetworkSimulator<P> {
    /// Creates an idle simulator at time zero. `seed` determines which packets the links corrupt.
    pub fn new(network: Network, seed: u64) -> NetworkSimulator<P> {
        NetworkSimulator {
            datapath: Datapath::new(network.wiring(), *network.switch_params(), seed),
            network,
            payloads: Vec::new(),
            multicast_table: MulticastTable::default(),
            unreported_events: VecDeque::new(),
            deadlock: None,
        }
    }

    /// Returns the simulated network.
    pub fn network(&self) -> &Network {
        &self.network
    }

    /// Submits `packet` to the link of `node`. `route` is not validated; the packet is dropped where it is invalid.
    ///
    /// The NIC has an unbounded queue for each class, and serves the highest class first. Each packet produces one
    /// [`NetworkEvent::Sent`], and then either `Delivered` or `Dropped`.
    ///
    /// # Panics
    ///
    /// Panics if `node` does not exist.
    pub fn send(&mut self, now: Time, node: usize, route: &[Turn], packet: Packet<P>) {
        self.advance_to(now);
        let id = insert_packet(&mut self.datapath, &mut self.payloads, node, now, route, packet);
        self.datapath.request_output(self.network.wiring().node_link(node), Origin::Nic, id);
    }

    /// Returns the number of packets of `class` that `node` has submitted but not started to transmit.
    ///
    /// A NIC that sends only while this is 0, and checks again at each [`NetworkEvent::Sent`], keeps its link busy
    /// and is subject to backpressure.
    ///
    /// # Panics
    ///
    /// Panics if `node` does not exist.
    pub fn waiting_packet_count(&self, node: usize, class: Class) -> usize {
        self.datapath.output(self.network.wiring().node_link(node)).arbiter().waiting_count(class)
    }

    /// Pauses or resumes reception at `node`. While it is paused, its link applies backpressure.
    ///
    /// # Panics
    ///
    /// Panics if `node` does not exist.
    pub fn set_receiving(&mut self, now: Time, node: usize, is_receiving: bool) {
        self.advance_to(now);
        self.datapath.set_receiver_paused(self.network.wiring().node_link(node).reverse(), !is_receiving);
    }

    /// Sets both links of the cable at `end` up or down. Returns false if `end` has no cable.
    ///
    /// A packet that is being transmitted when the link goes down arrives corrupted, and later packets are dropped.
    pub fn set_cable_up(&mut self, now: Time, end: CableEnd, is_up: bool) -> bool {
        let Some(link) = self.network.wiring().link_from(end) else { return false };
        self.advance_to(now);
        self.datapath.set_link_up(link, is_up);
        self.datapath.set_link_up(link.reverse(), is_up);
        self.multicast_table.rebuild(self.network.wiring(), |link| self.datapath.output(link).is_down());
        true
    }

    /// Opens a multicast channel from `source` to `members`. `source` receives a copy only if it is a member.
    ///
    /// The channel is a shortest-path tree, so a packet crosses each link at most once. The tree is recomputed when
    /// a cable goes down or up.
    ///
    /// # Panics
    ///
    /// Panics if one of the nodes does not exist.
    pub fn open_multicast(&mut self, source: usize, members: &[usize]) -> MulticastId {
        let is_down = |link| self.datapath.output(link).is_down();
        self.multicast_table.open(self.network.wiring(), is_down, source, members)
    }

    /// Closes `channel`. Its in-flight packets are dropped at their next switch.
    pub fn close_multicast(&mut self, channel: MulticastId) {
        self.multicast_table.close(channel);
    }

    /// Submits `packet` at the source of `channel`, like [`send`](Self::send). Each member gets one delivery.
    pub fn send_multicast(&mut self, now: Time, channel: MulticastId, packet: Packet<P>) {
        self.advance_to(now);
        let source = self.multicast_table.source(channel);
        let id = insert_packet(&mut self.datapath, &mut self.payloads, source, now, &[], packet);
        self.datapath.packets_mut()[id].multicast = Some(channel);
        self.datapath.request_output(self.network.wiring().node_link(source), Origin::Nic, id);
    }

    /// Returns the time at which [`poll`](Self::poll) next has work to do, which need not produce an event.
    pub fn next_event_time(&self) -> Option<Time> {
        if self.unreported_events.is_empty() {
            self.datapath.events().next_time().map(to_time)
        } else {
            Some(self.now())
        }
    }

    /// Simulates until the next event, or until `deadline`. The clock stops at the event, so the caller can respond
    /// at the event's time.
    pub fn poll(&mut self, deadline: Time) -> Option<NetworkEvent<P>> {
        let deadline = to_picoseconds(deadline - Time::ZERO);
        while self.unreported_events.is_empty() {
            let event = self.datapath.events_mut().pop_due(deadline)?;
            self.handle_event(event);
        }
        self.unreported_events.pop_front()
    }

    /// Simulates until `time`, and queues the resulting events for [`poll`](Self::poll).
    pub fn advance_to(&mut self, time: Time) {
        let time = to_picoseconds(time - Time::ZERO);
        while let Some(event) = self.datapath.events_mut().pop_due(time) {
            self.handle_event(event);
        }
        self.datapath.events_mut().advance_to(time);
    }

    /// Returns the first deadlock that was detected since the previous call.
    ///
    /// The simulator checks every millisecond while flow control is active. Like a Myrinet switch, it resolves a
    /// deadlock by dropping the blocked packets.
    pub fn take_deadlock(&mut self) -> Option<Deadlock> {
        self.deadlock.take()
    }

    /// Returns the number of packets that were submitted and have not completed.
    pub fn in_flight_packet_count(&self) -> usize {
        self.datapath.packets().packet_count()
    }

    /// Returns the number of packets that are queued at a NIC or a switch, excluding those that are crossing a cable.
    pub(crate) fn queued_packet_count(&self) -> usize {
        let (packets, now) = (self.datapath.packets(), self.datapath.events().now());
        let at_outputs = self.datapath.outputs().iter().map(|output| output.arbiter().total_waiting_count());
        let at_inputs = self.datapath.inputs().iter().map(|input| {
            input.queue().iter(packets).take_while(|&id| packets[id].arrival_time <= now).count()
        });
        at_outputs.chain(at_inputs).sum()
    }

    /// Returns the counters of `link`.
    pub fn link_stats(&self, link: LinkId) -> LinkStats {
        self.datapath.output(link).stats(self.datapath.events().now())
    }

    fn now(&self) -> Time {
        to_time(self.datapath.events().now())
    }

    #[inline]
    fn handle_event(&mut self, event: Event) {
        let datapath = &mut self.datapath;
        match event {
            Event::Watermark(buffer) => datapath.handle_watermark(buffer),
            Event::Stop(buffer) => datapath.handle_stop(buffer),
            Event::Go(buffer) => datapath.handle_go(buffer),
            Event::Credit { buffer, byte_count } => datapath.handle_credit(buffer, byte_count),
            Event::RouteHead(buffer) => {
                if let Some(packet) = datapath.dequeue_head(buffer) {
                    self.route_packet(packet, Some(buffer));
                }
            }
            Event::Buffered { packet, buffer } => {
                datapath.request_output(datapath.packets()[packet].link, Origin::InputBuffer(buffer), packet);
            }
            Event::Stored(packet) => {
                datapath.request_output(datapath.packets()[packet].link, Origin::PacketMemory, packet);
            }
            Event::Received(packet) => self.route_packet(packet, None),
            Event::Arbitrate(link) => {
                if let Some(class) = datapath.arbitrate(link)
                    && let CableEnd::Node(node) = datapath.output(link).hop().from
                {
                    self.unreported_events.push_back(NetworkEvent::Sent { time: self.now(), node, class });
                }
            }
            Event::Complete(packet) => self.complete_packet(packet),
            Event::DeadlockCheck => self.resolve_deadlock(),
        }
    }

    /// Delivers, replicates, forwards or drops packet `id`, whose head has crossed its link. `buffer` is `None` after
    /// a link without flow control.
    #[inline]
    fn route_packet(&mut self, id: PacketId, buffer: Option<BufferId>) {
        let location = self.datapath.output(self.datapath.packets()[id].link).hop().to;
        let packet = &mut self.datapath.packets_mut()[id];
        match (location, packet.next_turn(), packet.multicast) {
            _ if packet.drop_reason.is_some() => {}
            (CableEnd::Node(_), None, _) => {}
            (CableEnd::SwitchPort(switch, _), _, Some(channel)) => {
                return self.replicate_packet(id, buffer, switch, channel);
            }
            (CableEnd::SwitchPort(switch, port), Some(turn), None) => {
                if let Ok(link) = self.network.wiring().apply_turn(switch, port, turn) {
                    packet.consume_turn();
                    if turn == 0 {
                        packet.reflected_at = Some(location);
                    }
                    return self.datapath.forward_packet(id, buffer, link);
                }
                packet.drop_reason = Some(DropReason::InvalidRoute);
            }
            _ => packet.drop_reason = Some(DropReason::InvalidRoute),
        }
        self.datapath.consume_packet(id, buffer);
    }

    /// Drains a multicast packet into the packet memory of `switch`, as one copy for each output link. No copy
    /// occupies a link while it waits, so multicast cannot cause a deadlock.
    fn replicate_packet(
        &mut self,
        id: PacketId,
        buffer: Option<BufferId>,
        switch: usize,
        channel: MulticastId,
    ) {
        let tail_time = self.datapath.consume_packet(id, buffer);
        let links = self.multicast_table.output_links(channel, switch);
        let original = &mut self.datapath.packets_mut()[id];
        if links.len() == 0 {
            original.drop_reason = Some(DropReason::InvalidRoute);
        }
        let PacketState { source, send_time, size_bytes, class, is_corrupted, .. } = *original;
        for link in links {
            let payload = self.payloads[id.index()].clone().expect("an in-flight packet has a payload");
            let packet = Packet { size_bytes, class, payload };
            let copy_id =
                insert_packet(&mut self.datapath, &mut self.payloads, source, send_time, &[], packet);
            let copy = &mut self.datapath.packets_mut()[copy_id];
            copy.multicast = Some(channel);
            copy.is_corrupted = is_corrupted;
            self.datapath.store_packet(copy_id, link, tail_time);
        }
    }

    fn complete_packet(&mut self, id: PacketId) {
        let payload = self.payloads[id.index()].take().expect("a packet completes only once");
        let time = self.now();
        let packet = self.datapath.packets_mut().remove(id);
        let source = packet.source;
        self.unreported_events.push_back(
            match (packet.drop_reason, self.network.wiring().hop(packet.link).to) {
                (Some(reason), _) => NetworkEvent::Dropped { time, source, reason, payload },
                (None, CableEnd::Node(destination)) => NetworkEvent::Delivered(Delivery {
                    time,
                    destination,
                    source,
                    send_time: packet.send_time,
                    size_bytes: packet.size_bytes,
                    class: packet.class,
                    is_intact: !packet.is_corrupted,
                    reflected_at: packet.reflected_at,
                    payload,
                }),
                // A switch has replaced this multicast packet by its copies.
                (None, CableEnd::SwitchPort(..)) => return,
            },
        );
    }

    fn resolve_deadlock(&mut self) {
        if self.in_flight_packet_count() > 0
            && let Some(buffers) = find_deadlocked_buffers(&self.datapath)
        {
            let (wiring, inputs) = (self.network.wiring(), self.datapath.inputs());
            let cycle = buffers.iter().map(|buffer| wiring.hop(inputs[buffer.index()].link())).collect();
            let detection_time = self.now();
            self.deadlock.get_or_insert(Deadlock { detection_time, cycle });
            for buffer in buffers {
                self.datapath.flush_buffer(wiring, buffer);
            }
        }
        self.datapath.reschedule_deadlock_check();
    }
}

/// Allocates an identifier for `packet`, and moves its payload into `payloads`.
#[inline]
fn insert_packet<P>(
    datapath: &mut Datapath,
    payloads: &mut Vec<Option<P>>,
    source: usize,
    send_time: Time,
    route: &[Turn],
    packet: Packet<P>,
) -> PacketId {
    let id = datapath.packets_mut().insert(source, send_time, route, packet.size_bytes, packet.class);
    match payloads.get_mut(id.index()) {
        Some(slot) => *slot = Some(packet.payload),
        None => payloads.push(Some(packet.payload)),
    }
    id
}
