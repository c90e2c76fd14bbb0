//! Throughput and latency statistics of delivered packets.

use hdrhistogram::Histogram;

const HISTOGRAM_DIGITS: u8 = 3;

/// The packets of one group that arrived intact during a measurement.
///
/// Latency is the time from a packet's creation at its sender to the arrival of its tail. Without packets, each
/// latency statistic is NaN.
#[derive(Clone, Debug)]
pub struct DeliveryStats {
    /// The number of packets.
    pub packet_count: u64,
    /// The total size of the packets.
    pub byte_count: u64,
    /// Whether the group's queues grow without bound, so that its latencies depend on the length of the run.
    pub is_saturated: bool,
    latency_histogram: Histogram<u64>,
    max_latency_nanos: u64,
    sums: Sums,
    batch_ends: Vec<Sums>,
}

/// The cumulative sums whose ratios are the means.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Sums {
    pub(super) packet_count: f64,
    pub(super) byte_count: f64,
    pub(super) latency_nanos: f64,
    /// The number of pairs of successive packets of one stream.
    pub(super) pair_count: f64,
    /// The absolute latency differences within those pairs.
    pub(super) jitter_nanos: f64,
}

impl Sums {
    fn accumulate(&mut self, other: &Sums) {
        self.packet_count += other.packet_count;
        self.byte_count += other.byte_count;
        self.latency_nanos += other.latency_nanos;
        self.pair_count += other.pair_count;
        self.jitter_nanos += other.jitter_nanos;
    }
}

impl Default for DeliveryStats {
    fn default() -> DeliveryStats {
        DeliveryStats {
            packet_count: 0,
            byte_count: 0,
            is_saturated: false,
            latency_histogram: Histogram::new(HISTOGRAM_DIGITS).expect("up to five digits are valid"),
            max_latency_nanos: 0,
            sums: Sums::default(),
            batch_ends: Vec::new(),
        }
    }
}

impl DeliveryStats {
    /// Records one packet. `previous_latency_nanos` is that of the preceding packet of the same stream.
    pub(super) fn record_packet(
        &mut self,
        size_bytes: u32,
        latency_nanos: u64,
        previous_latency_nanos: Option<u64>,
    ) {
        self.packet_count += 1;
        self.byte_count += u64::from(size_bytes);
        self.latency_histogram.record(latency_nanos).expect("the histogram resizes automatically");
        self.sums.latency_nanos += latency_nanos as f64;
        self.max_latency_nanos = self.max_latency_nanos.max(latency_nanos);
        if let Some(previous) = previous_latency_nanos {
            self.sums.pair_count += 1.0;
            self.sums.jitter_nanos += latency_nanos.abs_diff(previous) as f64;
        }
    }

    pub(super) fn end_batch(&mut self) {
        let (packet_count, byte_count) = (self.packet_count as f64, self.byte_count as f64);
        self.batch_ends.push(Sums { packet_count, byte_count, ..self.sums });
    }

    /// Returns the sums at the end of each batch.
    pub(super) fn batch_ends(&self) -> &[Sums] {
        &self.batch_ends
    }

    pub(super) fn take_batches_from(&mut self, other: DeliveryStats) {
        self.batch_ends = other.batch_ends;
    }

    pub(super) fn merge(mut self, other: &DeliveryStats) -> DeliveryStats {
        self.packet_count += other.packet_count;
        self.byte_count += other.byte_count;
        self.latency_histogram += &other.latency_histogram;
        self.is_saturated |= other.is_saturated;
        self.max_latency_nanos = self.max_latency_nanos.max(other.max_latency_nanos);
        self.sums.accumulate(&other.sums);
        self.batch_ends.resize(other.batch_ends.len(), Sums::default());
        for (sums, other_sums) in self.batch_ends.iter_mut().zip(&other.batch_ends) {
            sums.accumulate(other_sums);
        }
        self
    }

    /// Returns the mean latency.
    pub fn mean_latency_us(&self) -> f64 {
        self.sums.latency_nanos / self.packet_count as f64 / 1e3
    }

    /// Returns the latency at `quantile`, from 0 to 1, to three significant digits. Quantile 1 is the exact maximum.
    pub fn latency_quantile_us(&self, quantile: f64) -> f64 {
        let nanos = self.latency_histogram.value_at_quantile(quantile).min(self.max_latency_nanos);
        if self.packet_count == 0 { f64::NAN } else { nanos as f64 / 1e3 }
    }

    /// Returns the mean absolute latency difference between successive packets of one stream.
    pub fn jitter_us(&self) -> f64 {
        self.sums.jitter_nanos / self.sums.pair_count / 1e3
    }
}
