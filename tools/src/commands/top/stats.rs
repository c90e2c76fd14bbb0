//! Computes rates and queue depths for one interval from two samples of the counters.

use std::collections::BTreeMap;

use lanai_driver::PublishedStats;
use lanai_firmware::Counter;
use lanai_firmware::stats::{FunctionStatus, QueueDirection, QueueStatus};
use lanai_protocol::Class;
use lanai_transport::ClassStats;
use serde::Serialize;

/// The statistics of one emulated function or one queue of a physical NIC. Rates are per second.
#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) struct FunctionStats {
    pub name: String,
    /// Sum of the transmit and receive frame rates.
    pub value: f64,
    pub unit: &'static str,
    pub state: &'static str,
    pub sent_frames: f64,
    pub sent_bits: f64,
    pub received_frames: f64,
    pub received_bits: f64,
    pub interrupts: Option<f64>,
    pub send_queue: usize,
    pub receive_buffers: Option<usize>,
    pub drop_rate: f64,
    /// Number of drops by reason since the function was opened.
    pub drops: BTreeMap<String, u64>,
    pub classes: Vec<ClassRow>,
}

/// The statistics of one traffic class of a function's transport.
#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) struct ClassRow {
    pub class: String,
    pub flows: u32,
    pub sent_bits: f64,
    pub reserved_bits: f64,
    pub round_trip_us: u32,
}

impl ClassRow {
    fn new(current: &ClassStats, previous: &[ClassStats], seconds: f64) -> ClassRow {
        let previous_bytes = previous
            .iter()
            .find(|other| other.priority == current.priority)
            .map_or(0, |other| other.sent_bytes);
        ClassRow {
            class: Class::from_priority(current.priority).to_string(),
            flows: current.flows,
            sent_bits: 8.0 * current.sent_bytes.saturating_sub(previous_bytes) as f64 / seconds,
            reserved_bits: 8.0 * current.reserved as f64,
            round_trip_us: current.round_trip,
        }
    }
}

impl FunctionStats {
    pub(crate) fn from_emulated_function(
        current: &FunctionStatus,
        previous: Option<&FunctionStatus>,
        seconds: f64,
        queues: &[QueueStatus],
    ) -> FunctionStats {
        // A counter that has decreased means that a new driver has opened the function.
        let previous = previous.filter(|previous| {
            previous.counters.iter().all(|(counter, count)| current.counters.get(counter) >= Some(count))
        });
        let rate = |counter| {
            (current.count(counter) - previous.map_or(0, |previous| previous.count(counter))) as f64 / seconds
        };
        let depth = |direction| {
            queues.iter().filter(|queue| queue.direction == direction).map(|queue| queue.depth).sum()
        };
        let count_drops = |function: &FunctionStatus| function.drops.values().sum::<u64>();
        FunctionStats {
            name: current.id.to_string(),
            value: rate(Counter::SentFrames) + rate(Counter::ReceivedFrames),
            unit: "frames/s",
            state: match (&current.failure, current.link_up) {
                (Some(_), _) => "stopped",
                (None, true) => "up",
                (None, false) => "no link",
            },
            sent_frames: rate(Counter::SentFrames),
            sent_bits: 8.0 * rate(Counter::SentBytes),
            received_frames: rate(Counter::ReceivedFrames),
            received_bits: 8.0 * rate(Counter::ReceivedBytes),
            interrupts: Some(rate(Counter::Interrupts)),
            send_queue: depth(QueueDirection::Send),
            receive_buffers: Some(depth(QueueDirection::Receive)),
            drop_rate: (count_drops(current) - previous.map_or(0, count_drops)) as f64 / seconds,
            drops: current.drops.clone(),
            classes: current
                .classes
                .iter()
                .map(|class| {
                    ClassRow::new(class, previous.map_or(&[], |previous| &previous.classes), seconds)
                })
                .collect(),
        }
    }

    /// Computes the statistics of the queue with index `queue`. Drop counters cover the entire NIC, and are
    /// reported with queue 0.
    pub(crate) fn from_physical_queue(
        queue: usize,
        current: &PublishedStats,
        previous: &PublishedStats,
    ) -> FunctionStats {
        let seconds = current.timestamp.abs_diff(previous.timestamp).as_secs_f64();
        let rate = |count: fn(&PublishedStats) -> u64| {
            count(current).saturating_sub(count(previous)) as f64 / seconds
        };
        let (sent_frames, received_frames) =
            (rate(|queue| queue.sent_frames), rate(|queue| queue.received_frames));
        let sum_drops = |queue: &PublishedStats| queue.drops.values().copied().fold(0, u64::saturating_add);
        FunctionStats {
            name: format!("queue {queue}"),
            value: sent_frames + received_frames,
            unit: "frames/s",
            state: if current.link_up { "up" } else { "no link" },
            sent_frames,
            sent_bits: 8.0 * rate(|queue| queue.sent_bytes),
            received_frames,
            received_bits: 8.0 * rate(|queue| queue.received_bytes),
            interrupts: None,
            send_queue: current.in_flight,
            receive_buffers: None,
            drop_rate: if queue == 0 { rate(sum_drops) } else { 0.0 },
            drops: current.drops.clone().into_iter().filter(|(_, count)| queue == 0 && *count > 0).collect(),
            classes: Vec::new(),
        }
    }
}
