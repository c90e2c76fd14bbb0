//! Seeded link faults: loss, corruption, duplication, reordering and delay.

use std::collections::BTreeMap;

use lanai_fabric::{FaultEffects, LinkFaults};
use lanai_protocol::Time;

use crate::device::DeviceContext;
use crate::fault::Fault;
use crate::frame::Frame;
use crate::id::FunctionId;
use crate::stats::{Counter, Statistics};

/// The capacity of the delay queue, which all links share.
const MAX_DELAYED_BYTES: usize = 256 << 20;

/// A copy of a frame in the delay queue.
pub(super) struct DelayedFrame {
    /// The sender, or `None` for the uplink.
    pub(super) source: Option<FunctionId>,
    pub(super) receiver: FunctionId,
    pub(super) bytes: Vec<u8>,
    pub(super) is_corrupted: bool,
}

/// Returns the approximate memory that a queued frame of `len` bytes uses.
fn memory_size(len: usize) -> usize {
    len + 2 * size_of::<DelayedFrame>()
}

/// The fault rules of all links, and the queue of frames that they have delayed.
pub(crate) struct Impairments {
    rules: Vec<LinkFaults>,
    random: fastrand::Rng,
    /// Keyed by arrival time and sequence number.
    delayed: BTreeMap<(Time, u64), DelayedFrame>,
    delayed_bytes: usize,
    next_sequence: u64,
}

impl Impairments {
    pub(super) fn new(rules: Vec<LinkFaults>, seed: u64) -> Impairments {
        let random = fastrand::Rng::with_seed(seed);
        Impairments { rules, random, delayed: BTreeMap::new(), delayed_bytes: 0, next_sequence: 0 }
    }

    /// Applies `update` to the rule for the link of `nic`, which is created if necessary.
    pub(crate) fn update_rule(&mut self, nic: usize, update: impl FnOnce(&mut LinkFaults)) {
        match self.rules.iter_mut().find(|rule| rule.node == Some(nic)) {
            Some(rule) => update(rule),
            None => update(self.rules.push_mut(LinkFaults { node: Some(nic), ..LinkFaults::default() })),
        }
        self.remove_ineffective_rules();
    }

    /// Removes the rules that apply only to the link of `nic`.
    pub(crate) fn remove_rules(&mut self, nic: usize) {
        self.rules.retain(|rule| rule.node != Some(nic));
        self.remove_ineffective_rules();
    }

    /// Removes the rules without effect, which would still force frames through the delay queue.
    fn remove_ineffective_rules(&mut self) {
        self.rules.retain(|rule| *rule != LinkFaults { node: rule.node, ..LinkFaults::default() });
    }

    /// Returns the faults that are in effect on the link of `nic`.
    pub(crate) fn list_faults(&self, nic: usize) -> Vec<Fault> {
        let mut faults = Vec::new();
        for rule in self.rules.iter().filter(|rule| rule.node.is_none_or(|node| node == nic)) {
            faults.extend((rule.loss > 0.0).then_some(Fault::Loss(rule.loss)));
            faults.extend((rule.corruption > 0.0).then_some(Fault::Corruption(rule.corruption)));
            faults.extend((rule.duplication > 0.0).then_some(Fault::Duplication(rule.duplication)));
            faults.extend((rule.reordering > 0.0).then_some(Fault::Reordering(rule.reordering)));
            faults.extend((!rule.delay.is_zero()).then_some(Fault::Delay(rule.delay)));
        }
        faults
    }

    /// Returns whether any rule applies to the path between two NICs. A `source_nic` of `None` is the uplink.
    #[inline]
    pub(super) fn affects_path(&self, source_nic: Option<usize>, receiver_nic: usize) -> bool {
        source_nic != Some(receiver_nic)
            && self.rules.iter().any(|rule| rule.applies_to(source_nic, receiver_nic))
    }

    /// Applies the receiver's link state and the fault rules to `frames`. Returns `true` if the caller must deliver
    /// the frames immediately, and `false` if they were dropped or queued. Drops are counted in `sender_stats`.
    #[inline]
    pub(super) fn apply(
        &mut self,
        now: Time,
        source: Option<FunctionId>,
        receiver: &DeviceContext,
        frames: &[Frame<'_>],
        sender_stats: &Statistics,
    ) -> bool {
        if !receiver.link().is_up() {
            sender_stats.add(Counter::LinkDown, frames.len());
            return false;
        }
        let is_affected = self.affects_path(source.map(|id| id.nic), receiver.id().nic);
        if is_affected {
            frames.iter().for_each(|frame| self.apply_rules(now, source, receiver.id(), frame, sender_stats));
        }
        !is_affected
    }

    fn apply_rules(
        &mut self,
        now: Time,
        source: Option<FunctionId>,
        receiver: FunctionId,
        frame: &Frame<'_>,
        sender_stats: &Statistics,
    ) {
        let source_nic = source.map(|id| id.nic);
        let Some(effects) = FaultEffects::sample(&self.rules, source_nic, receiver.nic, &mut self.random)
        else {
            return sender_stats.add(Counter::Lost, 1);
        };
        for copy_index in 0..=effects.duplicate_count {
            sender_stats.add(Counter::Duplicated, usize::from(copy_index > 0));
            self.delay(now + effects.delay, source, receiver, frame, effects.is_corrupted, sender_stats);
        }
    }

    /// Queues a copy of `frame` until `arrival_time`, or counts it as dropped if the queue is full.
    pub(super) fn delay(
        &mut self,
        arrival_time: Time,
        source: Option<FunctionId>,
        receiver: FunctionId,
        frame: &Frame<'_>,
        is_corrupted: bool,
        sender_stats: &Statistics,
    ) {
        let delayed_bytes = self.delayed_bytes + memory_size(frame.size());
        if delayed_bytes > MAX_DELAYED_BYTES {
            return sender_stats.add(Counter::LinkOverflow, 1);
        }
        let copy = DelayedFrame { source, receiver, bytes: frame.to_vec(), is_corrupted };
        self.delayed.insert((arrival_time, self.next_sequence), copy);
        self.delayed_bytes = delayed_bytes;
        self.next_sequence += 1;
    }

    #[inline]
    pub(super) fn next_arrival_time(&self) -> Time {
        self.delayed.first_key_value().map_or(Time::NEVER, |((arrival_time, _), _)| *arrival_time)
    }

    /// Removes and returns the earliest delayed frame if it is due at `now`.
    #[inline]
    pub(super) fn pop_due(&mut self, now: Time) -> Option<DelayedFrame> {
        let frame = self.delayed.first_entry().filter(|entry| entry.key().0 <= now)?.remove();
        self.delayed_bytes -= memory_size(frame.bytes.len());
        Some(frame)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn path_is_unaffected_after_rule_is_set_to_zero() {
        let mut impairments = Impairments::new(Vec::new(), 0);
        impairments.update_rule(1, |rule| rule.loss = 0.5);
        assert_eq!(impairments.list_faults(1), [Fault::Loss(0.5)]);
        let is_affected =
            [(0, 1), (1, 0), (1, 1), (0, 2)].map(|(from, to)| impairments.affects_path(Some(from), to));
        assert_eq!(is_affected, [true, true, false, false]);

        impairments.update_rule(1, |rule| rule.loss = 0.0);
        assert!(!impairments.affects_path(Some(0), 1));
    }
}
