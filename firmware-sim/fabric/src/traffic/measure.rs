//! The measurement procedure: warm up, measure, and extend the run until the steady-state test has a result.

use std::time::Duration;

use lanai_protocol::Time;

use super::backlog::{BacklogSeries, INTERVAL_COUNT};
use super::confidence_interval::BATCH_COUNT;
use super::error::TrafficError;
use super::run::TrafficRun;
use super::run_stats::{BatchTimes, RunStats};
use super::warm_up::warm_up;
use super::workload::{RunLength, Workload};
use crate::network::Network;

/// A shorter window has too few packets between its samples for the steady-state test.
const MIN_TEST_PACKETS: u64 = 4096;
/// A window of this length is doubled only if it is too short to show a trend.
/// Only loads very close to capacity reach it.
const FINAL_TEST_PACKETS: u64 = 1 << 20;

/// The results of one measurement window.
struct Window {
    length: RunLength,
    stats: RunStats,
    /// The packets that are queued at senders or in switches.
    backlog: BacklogSeries,
    /// For each group, the packets that are queued at their senders.
    sender_backlogs: Vec<BacklogSeries>,
    has_overflowed: bool,
}

#[derive(PartialEq)]
enum Stability {
    Steady,
    Saturated,
    Undecided { next_packet_count: u64 },
}

impl Workload {
    /// Runs the workload on `network`. `on_progress` is called periodically with the number of newly measured packets.
    ///
    /// # Errors
    ///
    /// Fails if the network deadlocks, a destination has no route, or the run exceeds a limit on its time or packets.
    ///
    /// # Panics
    ///
    /// Panics if the sender of a stream is not a node of `network`.
    pub fn run(&self, network: &Network, mut on_progress: impl FnMut(u64)) -> Result<RunStats, TrafficError> {
        let mut run = TrafficRun::new(self, network);
        warm_up(&mut run, self)?;
        run.start_outages(Duration::MAX);
        run.set_progress_callback(Some(&mut on_progress));
        let first = Window::measure(&mut run, self.length)?;
        run.set_progress_callback(None);
        let is_sender_overloaded = has_overloaded_sender(self, network);
        let mut stability = if is_sender_overloaded { Stability::Saturated } else { first.classify() };
        let mut extension = None;
        while let Stability::Undecided { next_packet_count } = stability {
            let window = Window::measure(&mut run, RunLength::Packets(next_packet_count))?;
            stability = window.classify();
            extension = Some(window);
        }
        if stability == Stability::Saturated {
            let last = extension.as_ref().unwrap_or(&first);
            let group_flags = last.find_saturated_groups(is_sender_overloaded);
            let mut stats = RunStats { is_saturated: true, ..first.stats };
            for (group, is_saturated) in stats.groups.iter_mut().zip(group_flags) {
                group.is_saturated = is_saturated;
            }
            return Ok(stats);
        }
        let Some(extension) = extension else { return Ok(first.stats) };
        // The first window may have been part of the transient, and its batches were too short to be independent.
        run.start_outages(Duration::MAX);
        let mut stats = Window::measure(&mut run, self.length)?.stats;
        stats.take_variance_from(extension.stats);
        Ok(stats)
    }
}

/// Returns whether a node offers more than its link carries, including framing. At load 1 the excess is too small
/// for the steady-state test to detect.
fn has_overloaded_sender(workload: &Workload, network: &Network) -> bool {
    let mut utilizations = vec![0.0; network.node_count()];
    for stream in &workload.streams {
        let framing = network.node_link_params(stream.node).framing;
        let size_bytes = u64::from(*stream.packet_bytes.end());
        let has_fixed_size = stream.packet_bytes.start() == stream.packet_bytes.end();
        let framed_bytes = if has_fixed_size { framing.wire_bytes(size_bytes, 0) } else { size_bytes };
        utilizations[stream.node] +=
            stream.load * (framing.gap_bytes() + framed_bytes) as f64 / size_bytes as f64;
    }
    utilizations.iter().any(|&utilization| utilization > 1.0)
}

impl Window {
    fn measure(run: &mut TrafficRun, length: RunLength) -> Result<Window, TrafficError> {
        run.reset_counters();
        let (start_time, initial_link_stats) = (run.now(), run.link_stats());
        let get_link_stats = |run: &TrafficRun| {
            let pairs = run.link_stats().into_iter().zip(&initial_link_stats);
            Vec::from_iter(pairs.map(|(current, initial)| current.since(initial)))
        };
        let mut backlog = BacklogSeries::default();
        let mut sender_backlogs = vec![BacklogSeries::default(); run.counters().groups.len()];
        let mut batch_times = Vec::new();
        for index in 0..=INTERVAL_COUNT {
            match length {
                RunLength::Packets(count) => {
                    let end_count = (u128::from(count) * index as u128 / INTERVAL_COUNT as u128) as u64;
                    run.run_packets(end_count - run.counters().completed_count)?;
                }
                RunLength::Time(duration) => {
                    run.run_until(start_time + duration * index as u32 / INTERVAL_COUNT as u32)?;
                }
            }
            let seconds = (run.now() - Time::ZERO).as_secs_f64();
            let sender_counts = run.estimate_sender_backlogs();
            let network_count = run.simulator().queued_packet_count() as f64;
            backlog.add_sample(seconds, sender_counts.iter().sum::<f64>() + network_count);
            for (series, packet_count) in sender_backlogs.iter_mut().zip(sender_counts) {
                series.add_sample(seconds, packet_count);
            }
            if index > 0 && index.is_multiple_of(INTERVAL_COUNT / BATCH_COUNT) {
                run.end_batch();
                batch_times.push(BatchTimes {
                    elapsed_seconds: (run.now() - start_time).as_secs_f64(),
                    busy_seconds: get_link_stats(run).iter().map(|link| link.busy_time.as_secs_f64()).sum(),
                });
            }
        }
        let (network, counters) = (run.simulator().network(), run.counters());
        let link_rates =
            (0..network.node_count()).map(|node| network.node_link_params(node).rate.bytes_per_second());
        let stats = RunStats {
            groups: counters.groups.clone(),
            lost_count: counters.lost_count,
            duplicate_count: counters.duplicate_count,
            duration: (run.now() - start_time).max(Duration::from_nanos(1)),
            is_saturated: false,
            links: get_link_stats(run),
            capacity_bytes_per_second: link_rates.sum(),
            batch_times,
            half_width_scale: 1.0,
        };
        Ok(Window { length, stats, backlog, sender_backlogs, has_overflowed: counters.has_overflowed })
    }

    fn classify(&self) -> Stability {
        match self.length {
            _ if self.has_overflowed => Stability::Saturated,
            RunLength::Packets(..MIN_TEST_PACKETS) => {
                Stability::Undecided { next_packet_count: MIN_TEST_PACKETS }
            }
            _ if self.backlog.is_significantly_growing() => Stability::Saturated,
            _ if self.backlog.is_steady() => Stability::Steady,
            RunLength::Packets(count) if count < FINAL_TEST_PACKETS || !self.backlog.can_show_trend() => {
                Stability::Undecided { next_packet_count: 2 * count }
            }
            _ if self.backlog.is_likely_growing() => Stability::Saturated,
            _ => Stability::Steady,
        }
    }

    /// Returns, for each group of a saturated run, whether its sender queues grow. If only the queues in the network
    /// grow, every group is saturated. If `is_sender_overloaded`, the growth may be too slow to detect, so the groups
    /// whose queues are not steady are saturated.
    fn find_saturated_groups(&self, is_sender_overloaded: bool) -> Vec<bool> {
        let mut flags = Vec::from_iter(self.sender_backlogs.iter().map(BacklogSeries::is_likely_growing));
        if is_sender_overloaded && !flags.contains(&true) {
            flags = self.sender_backlogs.iter().map(|series| !series.is_steady()).collect();
        }
        if flags.contains(&true) && !self.has_overflowed { flags } else { vec![true; flags.len()] }
    }
}
