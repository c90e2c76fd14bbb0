//! The implementation of [`TxPort`].

use std::sync::Arc;

use lanai_hal::Span;
use lanai_protocol::ethernet::MAX_HEADER_LEN;
use lanai_protocol::{Class, MacAddr, Time};
use lanai_transport::{ArbitrationRequest, Packet};

use super::instant::InstantNetwork;
use super::link_arbiter::LinkArbiter;
use super::multicast::Channel;
use super::switch::Switch;
use super::timed::{Destination, TimedNetwork};
use crate::device::{DeviceContext, PeerPath, TxPort};
use crate::frame::{Frame, FrameCost, MAX_BURST, Processing};
use crate::function::Function;
use crate::function_table::Peers;
use crate::id::FunctionId;
use crate::stats::Counter;
use crate::trace::TraceEvent;

/// The implementation that carries frames between NICs.
pub(super) enum Medium {
    Instant(InstantNetwork),
    Timed(Box<TimedNetwork>),
}

impl Medium {
    /// Returns the timed network, which on the `fast` clock exists only for mapper packets.
    #[inline]
    pub(super) fn event_source(&self) -> Option<&TimedNetwork> {
        match self {
            Medium::Instant(instant) => instant.mapper_network(),
            Medium::Timed(timed) => Some(timed),
        }
    }

    #[inline]
    pub(super) fn event_source_mut(&mut self) -> Option<&mut TimedNetwork> {
        match self {
            Medium::Instant(instant) => instant.mapper_network_mut(),
            Medium::Timed(timed) => Some(timed),
        }
    }
}

/// One function's access to the network during one poll.
pub(super) struct Port<'a, 'p> {
    now: Time,
    sender: &'a DeviceContext,
    peers: &'a mut Peers<'p>,
    switch: &'a mut Switch,
    medium: &'a mut Medium,
    arbiter: &'a mut LinkArbiter,
    has_sent_data: bool,
}

impl<'a, 'p> Port<'a, 'p> {
    #[inline]
    pub(super) fn new(
        now: Time,
        sender: &'a DeviceContext,
        peers: &'a mut Peers<'p>,
        switch: &'a mut Switch,
        medium: &'a mut Medium,
        arbiter: &'a mut LinkArbiter,
    ) -> Port<'a, 'p> {
        Port { now, sender, peers, switch, medium, arbiter, has_sent_data: false }
    }

    /// Returns whether the function has sent anything other than control packets.
    #[inline]
    pub(super) fn has_sent_data(&self) -> bool {
        self.has_sent_data
    }

    /// Counts transmitted frames, and returns whether the sender's link is up.
    #[inline]
    fn count_sent(&self, frame_count: usize, byte_count: usize) -> bool {
        let (stats, is_up) = (self.sender.stats(), self.sender.link().is_up());
        stats.add(Counter::SentFrames, frame_count);
        stats.add(Counter::SentBytes, byte_count);
        if !is_up {
            stats.add(Counter::LinkDown, frame_count);
        }
        is_up
    }

    /// Transmits `frames`. A `cost` of `None` selects the cost of an ordinary Ethernet frame.
    fn transmit(&mut self, frames: &[Frame<'_>], cost: Option<FrameCost>) {
        let (now, sender) = (self.now, self.sender);
        if !self.count_sent(frames.len(), frames.iter().map(Frame::size).sum()) {
            return;
        }
        sender.tracer().capture(frames, TraceEvent::Sent);
        let is_sibling = |owner: FunctionId| owner.nic == sender.id().nic && owner != sender.id();
        for run in frames.chunk_by(|frame, next| frame.address_key() == next.address_key()) {
            if self.switch.find_owner(run[0].header().source).is_some_and(is_sibling) {
                sender.stats().add(Counter::Forged, run.len());
                continue;
            }
            match self.medium {
                Medium::Instant(instant) => instant.transmit(now, self.switch, self.peers, sender, run),
                Medium::Timed(timed) => {
                    run.iter()
                        .for_each(|frame| timed.transmit(now, self.switch, self.peers, sender, frame, cost));
                }
            }
        }
    }

    /// Opens a channel to the functions in `member_addresses`, and closes the channels that have expired.
    fn open_channel(&mut self, member_addresses: &Arc<[MacAddr]>) -> Arc<Channel> {
        let sender = self.sender.id();
        let owners = member_addresses.iter().filter_map(|mac| self.switch.find_owner(*mac));
        let mut members: Vec<_> = owners.filter(|id| *id != sender).collect();
        members.sort();
        members.dedup();
        let expired_trees = self.switch.channels_mut().remove_expired();
        let tree = match self.medium {
            Medium::Instant(_) => None,
            Medium::Timed(timed) => {
                expired_trees.into_iter().for_each(|tree| timed.close_multicast(tree));
                Some(timed.open_multicast(sender.nic, &members))
            }
        };
        self.switch.channels_mut().open(member_addresses, members, tree)
    }
}

impl TxPort for Port<'_, '_> {
    fn capacity(&mut self) -> usize {
        // The next frame's class is unknown. Waiting for that of the last frame bounds the backlog of every class.
        self.request_link(self.sender.link().last_class().get().into())
    }

    fn request_link(&mut self, request: ArbitrationRequest) -> usize {
        let (id, link) = (self.sender.id(), self.sender.link());
        let (ready_classes, burst_len) = match &*self.medium {
            Medium::Instant(_) => ([true; Class::COUNT], MAX_BURST),
            Medium::Timed(timed) => (timed.ready_classes(id.nic), 1),
        };
        let winner = if link.is_shared() {
            let sent_bytes = self.sender.stats().get(Counter::SentBytes);
            self.arbiter.arbitrate(id.function, request, sent_bytes, ready_classes)
        } else {
            ready_classes[request.class.index()].then_some(id.function)
        };
        match winner {
            Some(function) if function == id.function => return burst_len,
            Some(function) => self.peers.activate(self.now, FunctionId { function, ..id }),
            None => {}
        }
        if let Medium::Timed(timed) = self.medium {
            timed.wait_for_link(id);
        }
        0
    }

    fn send(&mut self, frames: &[Frame<'_>]) {
        self.has_sent_data |= !frames.is_empty();
        if let Some(last) = frames.last().filter(|_| self.sender.link().is_contended()) {
            self.sender
                .link()
                .last_class()
                .set(Class::from_frame(last.copy_prefix(&mut [0; MAX_HEADER_LEN])));
        }
        self.transmit(frames, None);
    }

    fn send_with_cost(&mut self, frame: &Frame<'_>, cost: FrameCost) {
        self.has_sent_data |= cost.processing != Processing::Control;
        self.transmit(std::slice::from_ref(frame), Some(cost));
    }

    fn send_multicast(
        &mut self,
        members: &Arc<[MacAddr]>,
        build_frame: &dyn Fn(MacAddr) -> (Vec<u8>, FrameCost),
    ) {
        let channel = self.switch.channels_mut().find(members).unwrap_or_else(|| self.open_channel(members));
        let (mut bytes, cost) = build_frame(channel.address());
        if !self.count_sent(1, bytes.len()) {
            return;
        }
        self.sender.tracer().capture(Frame::new(&mut bytes[..]).as_slice(), TraceEvent::Sent);
        if let (Medium::Timed(timed), Some(tree)) = (&mut *self.medium, channel.tree()) {
            return timed.submit(self.now, self.sender.id(), Destination::Multicast(tree), bytes, cost);
        }
        let frame = Frame::new(&mut bytes[..]);
        for &member in channel.members() {
            self.switch.forward_to(self.now, self.peers, Some(self.sender), member, frame.as_slice());
        }
    }

    fn find_peer(&mut self, mac: MacAddr) -> PeerPath {
        let owner = self.switch.find_owner(mac);
        let Some(Function { model, context: peer }) = owner.and_then(|id| self.peers.get_mut(id)) else {
            return PeerPath::Ethernet;
        };
        if model.packet_sink().is_none() {
            return PeerPath::Ethernet;
        }
        let is_eligible =
            |context: &DeviceContext| context.link().is_up() && !context.tracer().is_capturing();
        let is_direct = matches!(&*self.medium, Medium::Instant(instant) if instant.allows_direct_path())
            && is_eligible(self.sender)
            && is_eligible(peer)
            && !peer.has_failed()
            && !self.switch.impairments().affects_path(Some(self.sender.id().nic), peer.id().nic);
        if is_direct { PeerPath::Direct(peer.id()) } else { PeerPath::Framed }
    }

    fn send_direct(&mut self, peer: FunctionId, packet: &Packet<'_, Span<'_>>, is_first_request: bool) {
        let now = self.now;
        self.has_sent_data |= !packet.header.is_ack_or_reset();
        self.count_sent(1, packet.frame_len());
        self.peers.with_function(now, peer, |Function { model, context }| {
            if let Some(sink) = model.packet_sink() {
                sink.receive_packet(context, now, packet, is_first_request);
            }
        });
    }
}
