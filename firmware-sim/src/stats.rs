//! Counters, and snapshots of the state of functions and queues.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use lanai_protocol::MacAddr;
use lanai_transport::ClassStats;
use serde::{Deserialize, Serialize};

use crate::id::FunctionId;
use crate::violation::Violation;

/// The maximum number of counters that one device model can declare.
pub const MAX_MODEL_COUNTERS: usize = 32;
/// The generic counters have the indices below this.
const FIRST_MODEL_INDEX: usize = 32;
const COUNTER_COUNT: usize = FIRST_MODEL_INDEX + MAX_MODEL_COUNTERS;

/// A per-function counter. Every frame is counted either as received or under exactly one drop reason.
///
/// The associated constants apply to any NIC. A device model declares further counters with [`Counter::new`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counter {
    name: &'static str,
    /// The index of the value in [`Statistics`].
    index: usize,
    is_drop: bool,
}

#[expect(non_upper_case_globals, reason = "these names are released")]
impl Counter {
    /// Frames transmitted.
    pub const SentFrames: Counter = Counter::new_generic(0, "sent-frames");
    /// Bytes transmitted.
    pub const SentBytes: Counter = Counter::new_generic(1, "sent-bytes");
    /// Frames delivered to the driver.
    pub const ReceivedFrames: Counter = Counter::new_generic(2, "received-frames");
    /// Bytes delivered to the driver.
    pub const ReceivedBytes: Counter = Counter::new_generic(3, "received-bytes");
    /// Interrupts raised.
    pub const Interrupts: Counter = Counter::new_generic(4, "interrupts");
    /// Firmware commands executed.
    pub const Commands: Counter = Counter::new_generic(5, "commands");
    /// Firmware commands that returned an error status.
    pub const RefusedCommands: Counter = Counter::new_generic(6, "refused-commands");
    /// Rule violations.
    pub const Violations: Counter = Counter::new_generic(7, "violations");
    /// Extra copies of this function's frames that a link fault created.
    pub const Duplicated: Counter = Counter::new_generic(8, "duplicated");
    /// Drop, counted at the sender: no function has the destination address, or there is no route to it.
    pub const NoRoute: Counter = Counter::new_generic(9, "no-route").into_drop();
    /// Drop, counted at the sender: the source address belongs to another function of the same NIC.
    pub const Forged: Counter = Counter::new_generic(10, "forged").into_drop();
    /// Drop, counted at the sender: a link on the route is down.
    pub const LinkDown: Counter = Counter::new_generic(11, "link-down").into_drop();
    /// Drop, counted at the sender: a `loss` fault or deadlock recovery discarded the frame.
    pub const Lost: Counter = Counter::new_generic(12, "lost").into_drop();
    /// Drop, counted at the sender: the delay queue or a switch's packet memory is full.
    pub const LinkOverflow: Counter = Counter::new_generic(13, "link-overflow").into_drop();
    /// Drop, counted at the receiver: the frame was corrupted in transit.
    pub const BadCrc: Counter = Counter::new_generic(14, "bad-crc").into_drop();
    /// Drop, counted at the receiver: the function is down or has failed.
    pub const NotUp: Counter = Counter::new_generic(15, "not-up").into_drop();
    /// Drop, counted at the receiver: the destination is another unicast address.
    pub const UnicastFiltered: Counter = Counter::new_generic(16, "unicast-filtered").into_drop();
    /// Drop, counted at the receiver: the destination is a multicast group that was not joined.
    pub const MulticastFiltered: Counter = Counter::new_generic(17, "multicast-filtered").into_drop();
    /// Drop: the frame is shorter than Ethernet's minimum.
    pub const Runt: Counter = Counter::new_generic(18, "runt").into_drop();
    /// Drop, counted at the receiver: the frame exceeds the MTU.
    pub const TooLong: Counter = Counter::new_generic(19, "too-long").into_drop();
    /// Drop, counted at the receiver: the vfio-user client has too many DMA writes outstanding.
    pub const DmaBacklog: Counter = Counter::new_generic(20, "dma-backlog").into_drop();
    /// Drop, counted at the receiver: the receive queue has too few buffers.
    pub const NoBuffer: Counter = Counter::new_generic(21, "no-buffer").into_drop();
    /// Drop, counted at the receiver: the VLAN filter excludes the frame's VLAN.
    pub const VlanFiltered: Counter = Counter::new_generic(22, "vlan-filtered").into_drop();
    /// Accesses to registers that the device model does not implement.
    pub const UnmodelledAccesses: Counter = Counter::new_generic(23, "unmodelled-accesses");

    const fn new_generic(index: usize, name: &'static str) -> Counter {
        Counter { name, index, is_drop: false }
    }

    /// Declares a model's counter with `name`. Each counter of one model needs a different `index`.
    ///
    /// # Panics
    ///
    /// Panics unless `index` is below [`MAX_MODEL_COUNTERS`]. In a constant, that is a compile error.
    pub const fn new(index: usize, name: &'static str) -> Counter {
        assert!(index < MAX_MODEL_COUNTERS, "a counter's index must be below MAX_MODEL_COUNTERS");
        Counter { name, index: FIRST_MODEL_INDEX + index, is_drop: false }
    }

    /// Declares this counter to be a drop reason.
    pub const fn into_drop(self) -> Counter {
        Counter { is_drop: true, ..self }
    }
}

impl fmt::Display for Counter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name)
    }
}

/// The live value of every [`Counter`] of one function.
pub struct Statistics {
    values: [Cell<u64>; COUNTER_COUNT],
    /// The counter that each nonzero element of `values` belongs to.
    counters: [Cell<Option<Counter>>; COUNTER_COUNT],
    drop_count: Cell<u64>,
}

impl Default for Statistics {
    fn default() -> Statistics {
        Statistics {
            values: [const { Cell::new(0) }; COUNTER_COUNT],
            counters: [const { Cell::new(None) }; COUNTER_COUNT],
            drop_count: Cell::new(0),
        }
    }
}

impl Statistics {
    /// Adds `amount` to `counter`.
    ///
    /// # Panics
    ///
    /// In a debug build, panics if another counter with the same index is nonzero.
    #[inline]
    pub fn add(&self, counter: Counter, amount: usize) {
        if self.get(counter) == 0 {
            std::hint::cold_path();
            self.counters[counter.index].set(Some(counter));
        }
        debug_assert_eq!(
            self.counters[counter.index].get(),
            Some(counter),
            "two counters have the same index"
        );
        self.values[counter.index].update(|count| count + amount as u64);
        if counter.is_drop {
            self.drop_count.update(|count| count + amount as u64);
        }
    }

    /// Returns the value of `counter`.
    #[inline]
    pub fn get(&self, counter: Counter) -> u64 {
        self.values[counter.index].get()
    }

    /// Returns the sum of all drop counters.
    #[inline]
    pub fn drop_count(&self) -> u64 {
        self.drop_count.get()
    }

    fn nonzero_counters(&self) -> impl Iterator<Item = Counter> {
        self.counters.iter().filter_map(Cell::get).filter(|counter| self.get(*counter) > 0)
    }

    /// Adds the nonzero counters to `totals` by name, because different models use the same indices.
    pub(crate) fn add_to(&self, totals: &mut BTreeMap<String, u64>) {
        for counter in self.nonzero_counters() {
            *totals.entry(counter.name.into()).or_default() += self.get(counter);
        }
    }

    /// Returns the nonzero drop counters by name.
    pub(crate) fn list_drops(&self) -> BTreeMap<String, u64> {
        let drops = self.nonzero_counters().filter(|counter| counter.is_drop);
        drops.map(|counter| (counter.name.into(), self.get(counter))).collect()
    }
}

/// A snapshot of one connected function.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FunctionStatus {
    /// The function.
    pub id: FunctionId,
    /// The factory MAC address.
    pub mac: MacAddr,
    /// Whether the NIC's link is up.
    pub link_up: bool,
    /// The violation that stopped the function, or `None` while it runs.
    pub failure: Option<Violation>,
    /// The nonzero counters by name, accumulated since the function was connected.
    pub counters: BTreeMap<String, u64>,
    /// Those of `counters` that are drop reasons.
    #[serde(default)]
    pub drops: BTreeMap<String, u64>,
    /// Statistics of each traffic class that the function's transport has used.
    #[serde(default)]
    pub classes: Vec<ClassStats>,
}

impl FunctionStatus {
    /// Returns the value of `counter`.
    pub fn count(&self, counter: Counter) -> u64 {
        self.counters.get(counter.name).copied().unwrap_or(0)
    }
}

/// The direction of a device queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum QueueDirection {
    /// The queue holds send requests.
    Send,
    /// The queue holds empty receive buffers.
    Receive,
}

/// A snapshot of one device queue.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueStatus {
    /// The queue's name, such as `send 0`.
    pub name: String,
    /// The queue's direction.
    pub direction: QueueDirection,
    /// Capacity in entries.
    pub slots: usize,
    /// Index of the slot that the device reads next.
    pub next: usize,
    /// Number of entries that the driver has posted and the device has not consumed.
    pub depth: usize,
    /// Slot index and description of the oldest posted entries.
    pub entries: Vec<(usize, String)>,
}

/// A snapshot of the whole emulator.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    /// Number of NICs.
    pub nodes: usize,
    /// The connected functions.
    pub functions: Vec<FunctionStatus>,
    /// The nonzero counters by name, summed over connected and disconnected functions.
    pub totals: BTreeMap<String, u64>,
    /// The most recent violations, oldest first, including those of disconnected functions.
    pub violations: Vec<Violation>,
    /// The maximum lag of the `paced` clock behind the wall clock.
    pub worst_lag: Duration,
}

impl Status {
    /// Returns the sum of `counter` over all functions.
    pub fn total(&self, counter: Counter) -> u64 {
        self.totals.get(counter.name).copied().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn totals_separate_counters_of_two_models_with_the_same_index() {
        let mut totals = BTreeMap::new();
        for (counter, drop_count) in
            [(Counter::new(0, "kicks"), 0), (Counter::new(0, "missed").into_drop(), 3)]
        {
            let stats = Statistics::default();
            stats.add(counter, 3);
            stats.add(Counter::SentFrames, 1);
            stats.add(Counter::Lost, 0);
            assert_eq!((stats.drop_count(), stats.list_drops().values().sum()), (drop_count, drop_count));
            stats.add_to(&mut totals);
        }
        let expected = [("kicks", 3), ("missed", 3), ("sent-frames", 2)];
        assert_eq!(totals, BTreeMap::from(expected.map(|(name, count)| (name.to_owned(), count))));
    }
}
