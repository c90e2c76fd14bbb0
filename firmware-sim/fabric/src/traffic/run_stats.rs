//! The result of a traffic run.

use std::time::Duration;

use super::confidence_interval::compute_ratio_half_width;
use super::delivery_stats::DeliveryStats;
use crate::engine::LinkStats;
use crate::wiring::LinkId;

/// The cumulative times at the end of a batch.
#[derive(Clone, Copy, Debug)]
pub(super) struct BatchTimes {
    pub(super) elapsed_seconds: f64,
    /// The sum over all links.
    pub(super) busy_seconds: f64,
}

/// The statistics of one measurement. Each `half_width` is half the width of a 95% confidence interval.
#[derive(Clone, Debug)]
pub struct RunStats {
    /// The delivered packets, indexed by [`Stream::group`](super::Stream::group).
    pub groups: Vec<DeliveryStats>,
    /// The number of packets that were dropped or corrupted.
    pub lost_count: u64,
    /// The number of duplicates, which no other statistic includes.
    pub duplicate_count: u64,
    /// The simulated duration of the measurement.
    pub duration: Duration,
    /// Whether the network has no steady state: its queues grow without bound, or a packet memory overflows.
    pub is_saturated: bool,
    /// The counters of each link over the measurement, indexed by [`LinkId::index`].
    pub links: Vec<LinkStats>,
    /// The sum of the rates of all nodes' links.
    pub(super) capacity_bytes_per_second: f64,
    pub(super) batch_times: Vec<BatchTimes>,
    /// Above 1 if the batches come from a longer window than the means.
    pub(super) half_width_scale: f64,
}

impl RunStats {
    /// Returns the statistics of all groups combined.
    pub fn total(&self) -> DeliveryStats {
        self.groups.iter().fold(DeliveryStats::default(), DeliveryStats::merge)
    }

    /// Returns the delivered data rate as a fraction of the total rate of the nodes' links.
    pub fn accepted_load(&self) -> f64 {
        self.groups.iter().map(|group| self.accepted_load_of(group)).sum()
    }

    /// Returns the contribution of `group` to [`RunStats::accepted_load`].
    pub fn accepted_load_of(&self, group: &DeliveryStats) -> f64 {
        group.byte_count as f64 / (self.capacity_bytes_per_second * self.duration.as_secs_f64())
    }

    /// Returns the half width for [`RunStats::accepted_load_of`].
    pub fn load_half_width(&self, group: &DeliveryStats) -> f64 {
        self.byte_rate_half_width(group) / self.capacity_bytes_per_second
    }

    /// Returns the half width for the delivered bytes per second of `group`.
    pub fn byte_rate_half_width(&self, group: &DeliveryStats) -> f64 {
        let batches = group.batch_ends().iter().zip(&self.batch_times);
        self.compute_half_width(batches.map(|(sums, times)| (sums.byte_count, times.elapsed_seconds)))
    }

    /// Returns the half width for [`DeliveryStats::mean_latency_us`], or `None` if `group` is saturated.
    pub fn latency_half_width(&self, group: &DeliveryStats) -> Option<f64> {
        let batch_ends = group.batch_ends().iter().map(|sums| (sums.latency_nanos / 1e3, sums.packet_count));
        (!group.is_saturated).then(|| self.compute_half_width(batch_ends))
    }

    /// Returns the half width for [`DeliveryStats::jitter_us`], or `None` if `group` is saturated.
    pub fn jitter_half_width(&self, group: &DeliveryStats) -> Option<f64> {
        let batch_ends = group.batch_ends().iter().map(|sums| (sums.jitter_nanos / 1e3, sums.pair_count));
        (!group.is_saturated).then(|| self.compute_half_width(batch_ends))
    }

    /// Returns the fraction of the time that `link` spent transmitting.
    pub fn link_utilization(&self, link: LinkId) -> f64 {
        self.links[link.index()].busy_time.div_duration_f64(self.duration)
    }

    /// Returns the half width for the mean of [`RunStats::link_utilization`] over all links.
    pub fn link_utilization_half_width(&self) -> f64 {
        let batch_ends = self.batch_times.iter().map(|times| (times.busy_seconds, times.elapsed_seconds));
        self.compute_half_width(batch_ends) / self.links.len() as f64
    }

    /// Returns the sum of [`LinkStats::order_error_count`] over all links.
    pub fn order_error_count(&self) -> u64 {
        self.links.iter().map(|link| link.order_error_count).sum()
    }

    /// Returns the maximum buffer memory that any port needed under credit flow control.
    pub fn peak_buffer_bytes(&self) -> u64 {
        self.links.iter().map(|link| link.peak_outstanding_credit_bytes).max().unwrap_or(0)
    }

    /// Estimates the half widths from `longer`, another window of the same run. The variance of a mean is inversely
    /// proportional to the window's duration.
    pub(super) fn take_variance_from(&mut self, longer: RunStats) {
        self.half_width_scale = longer.duration.div_duration_f64(self.duration).sqrt();
        self.batch_times = longer.batch_times;
        for (group, longer_group) in self.groups.iter_mut().zip(longer.groups) {
            group.take_batches_from(longer_group);
        }
    }

    fn compute_half_width(&self, batch_ends: impl Iterator<Item = (f64, f64)> + Clone) -> f64 {
        self.half_width_scale * compute_ratio_half_width(batch_ends)
    }
}
