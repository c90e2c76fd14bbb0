//! The `[[link]]` and `[[outage]]` tables of the cluster file, and their effect on packets and cables.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use serde::Deserialize;

use crate::units::{Probability, TimeSpan};
use crate::wiring::{CableEnd, Wiring};

/// The maximum additional delay of a reordered packet.
const MAX_REORDER_DELAY_NANOS: u64 = 50_000;

/// A rule that injects faults on a node's link. Each probability is per packet, from 0 to 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct LinkFaults {
    /// The index of the affected node, or `None` for all nodes.
    pub node: Option<usize>,
    /// The probability that a packet is dropped.
    #[serde(deserialize_with = "Probability::deserialize_fraction")]
    pub loss: f64,
    /// The probability that a packet is corrupted.
    #[serde(deserialize_with = "Probability::deserialize_fraction")]
    pub corruption: f64,
    /// The probability that a packet arrives twice.
    #[serde(deserialize_with = "Probability::deserialize_fraction")]
    pub duplication: f64,
    /// The probability that a packet is delayed by up to 50 µs, so that later packets can overtake it.
    #[serde(deserialize_with = "Probability::deserialize_fraction")]
    pub reordering: f64,
    /// The additional delay of every packet.
    #[serde(deserialize_with = "TimeSpan::deserialize_duration")]
    pub delay: Duration,
}

impl LinkFaults {
    /// Returns whether the rule covers a packet from `source` to `destination`. `source` is `None` for a packet
    /// from outside the network.
    #[inline]
    pub fn applies_to(&self, source: Option<usize>, destination: usize) -> bool {
        self.node.is_none_or(|node| node == destination || Some(node) == source)
    }
}

/// The effects of link faults on a packet that is not dropped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FaultEffects {
    /// Whether the packet is corrupted.
    pub is_corrupted: bool,
    /// The number of additional copies that arrive.
    pub duplicate_count: usize,
    /// The additional delay.
    pub delay: Duration,
}

impl FaultEffects {
    /// Samples each of `rules` that covers a packet from `source` to `destination`. Returns `None` if the packet is
    /// dropped.
    #[inline]
    pub fn sample(
        rules: &[LinkFaults],
        source: Option<usize>,
        destination: usize,
        rng: &mut Rng,
    ) -> Option<FaultEffects> {
        let mut effects = FaultEffects::default();
        for rule in rules.iter().filter(|rule| rule.applies_to(source, destination)) {
            let mut is_triggered = |probability: f64| probability > 0.0 && rng.f64() < probability;
            if is_triggered(rule.loss) {
                return None;
            }
            effects.is_corrupted |= is_triggered(rule.corruption);
            effects.duplicate_count += usize::from(is_triggered(rule.duplication));
            let reorder_nanos =
                if is_triggered(rule.reordering) { rng.u64(1..=MAX_REORDER_DELAY_NANOS) } else { 0 };
            effects.delay += rule.delay + Duration::from_nanos(reorder_nanos);
        }
        Some(effects)
    }
}

/// An interval during which both links of a cable are down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Outage {
    /// Either end of the cable.
    pub cable: CableEnd,
    /// The time at which the cable goes down, relative to the start of the run.
    #[serde(default)]
    pub from: TimeSpan,
    /// The time at which the cable comes up again, or `None` if it stays down.
    pub until: Option<TimeSpan>,
}

/// A change in the state of a cable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CableTransition {
    /// The time of the change, relative to the start of the run.
    pub time: Duration,
    /// One end of the cable.
    pub cable: CableEnd,
    /// The state after the change.
    pub is_up: bool,
}

impl CableTransition {
    /// Returns the transitions that `outages` cause, in chronological order.
    ///
    /// Outages may overlap, and may specify either end of a cable. A cable is up only while none of its outages is
    /// active. Outages of cables that are not in `wiring` are ignored.
    pub fn from_outages(outages: &[Outage], wiring: &Wiring) -> Vec<CableTransition> {
        let mut count_changes = BTreeMap::<_, i32>::new();
        for outage in outages {
            let Some(peer) = wiring.peer(outage.cable) else { continue };
            let cable = outage.cable.min(peer);
            *count_changes.entry((outage.from.0, cable)).or_default() += 1;
            if let Some(until) = outage.until {
                *count_changes.entry((until.0, cable)).or_default() -= 1;
            }
        }
        let mut active_counts = BTreeMap::<_, i32>::new();
        let to_transition = |((time, cable), change)| {
            let active_count = active_counts.entry(cable).or_default();
            let was_up = *active_count == 0;
            *active_count += change;
            let is_up = *active_count == 0;
            (is_up != was_up).then_some(CableTransition { time, cable, is_up })
        };
        count_changes.into_iter().filter_map(to_transition).collect()
    }
}
