//! Layer-2 forwarding: address lookup, flooding, the uplink, and the application of link faults.

use std::sync::Arc;

use lanai_protocol::{MacAddr, Time};

use super::impairments::{DelayedFrame, Impairments};
use super::multicast::ChannelTable;
use crate::address_table::AddressTable;
use crate::device::DeviceContext;
use crate::frame::Frame;
use crate::function_table::Peers;
use crate::id::FunctionId;
use crate::stats::{Counter, Statistics};

/// A switch port to an external network. The callback receives multicast frames and frames for unknown addresses,
/// and returns `false` if its link is down.
pub type Uplink = Box<dyn FnMut(&Frame<'_>) -> bool + Send>;

/// Returns whether a frame that is flooded to `destination` reaches the function with `context`.
fn receives_flood(context: &DeviceContext, destination: MacAddr) -> bool {
    destination.is_multicast() || context.link().is_promiscuous()
}

/// The forwarding state. A `sender` parameter is the function that is being polled, or `None` for the uplink.
pub(crate) struct Switch {
    addresses: Arc<AddressTable>,
    channels: ChannelTable,
    impairments: Impairments,
    uplink: Option<Uplink>,
    /// Drop counters of frames whose sender is the uplink or has disconnected.
    unattributed_stats: Statistics,
}

impl Switch {
    pub(super) fn new(addresses: Arc<AddressTable>, impairments: Impairments) -> Switch {
        let (channels, unattributed_stats) = Default::default();
        Switch { addresses, channels, impairments, uplink: None, unattributed_stats }
    }

    #[inline(always)]
    pub(super) fn find_owner(&self, mac: MacAddr) -> Option<FunctionId> {
        self.addresses.find_owner(mac)
    }

    pub(super) fn channels_mut(&mut self) -> &mut ChannelTable {
        &mut self.channels
    }

    #[inline]
    pub(crate) fn impairments(&self) -> &Impairments {
        &self.impairments
    }

    pub(crate) fn impairments_mut(&mut self) -> &mut Impairments {
        &mut self.impairments
    }

    pub(crate) fn unattributed_stats(&self) -> &Statistics {
        &self.unattributed_stats
    }

    pub(crate) fn set_uplink(&mut self, uplink: Uplink) {
        self.uplink = Some(uplink);
    }

    /// Passes `frames` to the uplink, and returns the number that it dropped, or `None` if there is no uplink.
    pub(super) fn send_to_uplink(&mut self, frames: &[Frame<'_>]) -> Option<usize> {
        let uplink = self.uplink.as_mut()?;
        Some(frames.iter().filter(|frame| !uplink(frame)).count())
    }

    fn count_drops(&self, sender: Option<&DeviceContext>, counter: Counter, frame_count: usize) {
        sender.map_or(&self.unattributed_stats, DeviceContext::stats).add(counter, frame_count);
    }

    /// Forwards one or more `frames` with the same destination address, without network delay.
    #[inline]
    pub(crate) fn forward(
        &mut self,
        now: Time,
        peers: &mut Peers<'_>,
        sender: Option<&DeviceContext>,
        frames: &[Frame<'_>],
    ) {
        let destination = frames[0].header().destination;
        let owner = if destination.is_multicast() { None } else { self.find_owner(destination) };
        let has_route = match owner {
            Some(receiver) => self.forward_to(now, peers, sender, receiver, frames),
            None => self.flood(now, peers, sender, frames),
        };
        if !has_route {
            self.count_drops(sender, Counter::NoRoute, frames.len());
        }
    }

    /// Floods `frames` to the other functions and the uplink, and returns whether there is any receiver.
    #[cold]
    fn flood(
        &mut self,
        now: Time,
        peers: &mut Peers<'_>,
        sender: Option<&DeviceContext>,
        frames: &[Frame<'_>],
    ) -> bool {
        let destination = frames[0].header().destination;
        let listeners = peers.contexts().filter(|context| receives_flood(context, destination));
        let receivers: Vec<_> = listeners.map(DeviceContext::id).collect();
        for &receiver in &receivers {
            self.forward_to(now, peers, sender, receiver, frames);
        }
        if sender.is_some()
            && let Some(drop_count) = self.send_to_uplink(frames)
        {
            self.count_drops(sender, Counter::LinkDown, drop_count);
            return true;
        }
        !receivers.is_empty()
    }

    /// Forwards `frames` to `receiver` without network delay. Returns `false` if `receiver` is not connected.
    #[inline]
    pub(super) fn forward_to(
        &mut self,
        now: Time,
        peers: &mut Peers<'_>,
        sender: Option<&DeviceContext>,
        receiver: FunctionId,
        frames: &[Frame<'_>],
    ) -> bool {
        let source = sender.map(DeviceContext::id);
        let stats = sender.map_or(&self.unattributed_stats, DeviceContext::stats);
        if source == Some(receiver) {
            // The model is borrowed by its own poll, so looped-back frames are delivered in the next step.
            frames
                .iter()
                .for_each(|frame| self.impairments.delay(now, source, receiver, frame, false, stats));
            return true;
        }
        let Some(context) = peers.context(receiver) else { return false };
        if self.impairments.apply(now, source, context, frames, stats) {
            peers.with_function(now, receiver, |function| function.receive(now, frames));
        }
        true
    }

    /// Delivers a `frame` that the timed network has carried from `source` to the NIC of `receiver`. Returns `false`
    /// if `receiver` is not connected.
    pub(super) fn deliver(
        &mut self,
        now: Time,
        peers: &mut Peers<'_>,
        source: FunctionId,
        receiver: FunctionId,
        frame: &Frame<'_>,
    ) -> bool {
        let Some(context) = peers.context(receiver) else { return false };
        let stats = peers.context(source).map_or(&self.unattributed_stats, DeviceContext::stats);
        let frames = std::slice::from_ref(frame);
        if self.impairments.apply(now, Some(source), context, frames, stats) {
            peers.with_function(now, receiver, |function| function.receive(now, frames));
        }
        true
    }

    /// Delivers a multicast or flooded `frame` to the listening functions of `nic`. Returns whether there are any.
    pub(super) fn deliver_to_listeners(
        &mut self,
        now: Time,
        peers: &mut Peers<'_>,
        source: FunctionId,
        nic: usize,
        frame: &Frame<'_>,
    ) -> bool {
        let destination = frame.header().destination;
        let channel = self.channels.find_by_address(destination);
        let mut has_listener = false;
        for receiver in FunctionId::all_on_nic(nic) {
            let is_member =
                channel.as_ref().map_or(receiver != source, |channel| channel.has_member(receiver));
            if is_member
                && peers.context(receiver).is_some_and(|context| receives_flood(context, destination))
            {
                has_listener |= self.deliver(now, peers, source, receiver, frame);
            }
        }
        has_listener
    }

    /// Delivers the delayed frames that are due at `now`, and returns whether there were any.
    #[inline]
    pub(crate) fn deliver_delayed(&mut self, now: Time, peers: &mut Peers<'_>) -> bool {
        let mut has_delivered = false;
        while let Some(DelayedFrame { source, receiver, mut bytes, is_corrupted }) =
            self.impairments.pop_due(now)
        {
            has_delivered = true;
            let frame = Frame::new(&mut bytes[..]).filter(|_| !is_corrupted);
            let delivery = peers.with_function(now, receiver, |function| match frame {
                Some(frame) => function.receive(now, &[frame]),
                None => function.context.stats().add(Counter::BadCrc, 1),
            });
            if delivery.is_none() {
                self.count_drops(source.and_then(|source| peers.context(source)), Counter::NoRoute, 1);
            }
        }
        has_delivered
    }
}
