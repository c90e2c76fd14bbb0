//! The options that all benchmarks share, and the measurement loops that they control.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use lanai_driver::{DeviceName, MacAddr};
use lanai_firmware::Model;

use crate::error::{CommandError, Result};
use crate::report::Row;

/// Time without received data after which a benchmark fails.
pub(crate) const PROGRESS_TIMEOUT: Duration = Duration::from_secs(5);
/// Delay before each round trip with `--asleep`, which is long enough for all pollers to stop spinning and sleep.
const IDLE_GAP: Duration = Duration::from_millis(1);
const DEFAULT_NIC_COUNT: u16 = 2;

#[derive(Clone, Debug, Default, clap::Args)]
pub(crate) struct Options {
    /// Frame or message size
    #[arg(long, value_name = "BYTES")]
    pub size: Option<usize>,
    /// Duration of the measurement in seconds
    #[arg(long, default_value = "2", value_parser = parse_seconds)]
    pub seconds: Duration,
    /// Use these NICs instead of starting a firmware process
    #[arg(long, num_args = 1.., value_name = "DEVICE")]
    pub devices: Vec<DeviceName>,
    /// Device model of the firmware process [default: myri10g]
    #[arg(long, ignore_case = true, conflicts_with = "devices")]
    pub model: Option<Model>,
    /// Firmware image for the z8e model [default: the installed image]
    #[arg(long, value_name = "FILE", conflicts_with = "devices")]
    pub firmware: Option<PathBuf>,
    /// Number of NICs (idle, all-to-all; an even number for eth-rate)
    #[arg(long, default_value_t = DEFAULT_NIC_COUNT, value_parser = clap::value_parser!(u16).range(2..=1024))]
    pub nics: u16,
    /// Send round-robin on this many VIs, and receive through a completion queue (msg-rate)
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=65_536))]
    pub vis: Option<u32>,
    /// Distribute the operations over this many registered regions (rdma-*)
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=65_536))]
    pub regions: Option<u32>,
    /// Sleep before each round trip, so that the latency includes waking the firmware and the peer (*-latency)
    #[arg(long = "asleep")]
    pub idle_wakeup: bool,
    /// Mix frames of 64, 576 and 1500 bytes in the ratio 7:4:1 (eth-*)
    #[arg(long, conflicts_with = "size")]
    pub mixed: bool,
    /// Verify every received byte, and write every byte of each frame
    #[arg(long)]
    pub read_all: bool,
    /// Run the two endpoints in separate processes
    #[arg(long)]
    pub processes: bool,
    /// Disable lanai's firmware extension, as on an unmodified NIC
    #[arg(long = "stock")]
    pub no_extension: bool,
    /// Use ports instead of VIs (msg-*)
    #[arg(long)]
    pub ports: bool,
    /// Use heap memory instead of library buffers (msg-*, rdma-*, vipl-*, fabric-*, all-reduce)
    #[arg(long = "ordinary")]
    pub heap_memory: bool,
    /// Run the transport in the library instead of the firmware (msg-*, rdma-*, vipl-*, fabric-*, all-reduce)
    #[arg(long)]
    pub on_host: bool,
    /// Make one call per message instead of one per burst (msg-rate, msg-bandwidth)
    #[arg(long)]
    pub unbatched: bool,
    /// Run as the peer process of the benchmark with this MAC address
    #[arg(long, hide = true)]
    pub peer_of: Option<MacAddr>,
}

pub(crate) fn parse_seconds(text: &str) -> std::result::Result<Duration, String> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or_else(|| "expected seconds from 0.001 to 86400".into())
}

/// Rejects a `--size` outside `range`.
pub(crate) fn check_size(size: usize, range: RangeInclusive<usize>) -> Result<()> {
    if range.contains(&size) {
        return Ok(());
    }
    let (min, max) = range.into_inner();
    Err(CommandError::invalid_input(format!("--size is {size}; expected {min} to {max} bytes")))
}

impl Options {
    /// Returns the names of the enabled flags.
    pub(super) fn enabled_flags(&self) -> impl Iterator<Item = &'static str> {
        let flags = [
            ("asleep", self.idle_wakeup),
            ("mixed", self.mixed),
            ("read-all", self.read_all),
            ("processes", self.processes),
            ("stock", self.no_extension),
            ("ports", self.ports),
            ("ordinary", self.heap_memory),
            ("on-host", self.on_host),
            ("unbatched", self.unbatched),
        ];
        flags.into_iter().filter_map(|(name, is_enabled)| is_enabled.then_some(name))
    }

    /// Returns the names of the enabled flags and of the count options that differ from their defaults.
    pub(crate) fn specified_options(&self) -> impl Iterator<Item = &'static str> {
        let counts = [
            ("nics", self.nics != DEFAULT_NIC_COUNT),
            ("vis", self.vis.is_some()),
            ("regions", self.regions.is_some()),
        ];
        self.enabled_flags().chain(counts.into_iter().filter_map(|(name, is_set)| is_set.then_some(name)))
    }

    /// Returns a row that records the enabled flags.
    pub(crate) fn new_row(&self, name: &str, value: f64, unit: &'static str) -> Row {
        self.enabled_flags().fold(Row::new(name, value, unit), |row, flag| row.with(flag, true))
    }

    /// Calls `iteration` repeatedly, for a warm-up and then for `--seconds`. Each call returns the number of units
    /// that it completed; the result is units per second.
    pub(crate) fn measure_rate(&self, mut iteration: impl FnMut() -> Result<u64>) -> Result<f64> {
        let mut run_for = |duration: Duration| {
            let (start, mut total_count, mut last_progress) = (Instant::now(), 0, Duration::ZERO);
            loop {
                let count = (0..16).map(|_| iteration()).sum::<Result<u64>>()?;
                let elapsed = start.elapsed();
                total_count += count;
                last_progress = if count > 0 { elapsed } else { last_progress };
                if elapsed >= duration && total_count > 0 {
                    return Ok(total_count as f64 / elapsed.as_secs_f64());
                }
                if elapsed - last_progress > PROGRESS_TIMEOUT {
                    return Err(CommandError::failed(format!("no data received for {PROGRESS_TIMEOUT:?}")));
                }
            }
        };
        run_for(self.seconds / 10)?;
        run_for(self.seconds)
    }

    /// Times repeated calls to `round_trip`, and returns the mean, median and 99th percentile of the one-way
    /// latency.
    pub(crate) fn measure_latency(
        &self,
        name: &str,
        bytes: usize,
        mut round_trip: impl FnMut() -> Result<()>,
    ) -> Result<Vec<Row>> {
        let mut histogram_ns = Histogram::<u64>::new(3).map_err(CommandError::failed)?;
        let mut last_time = Instant::now();
        let rate = self.measure_rate(|| {
            if self.idle_wakeup {
                std::thread::sleep(IDLE_GAP);
                last_time = Instant::now();
            }
            round_trip()?;
            let start = std::mem::replace(&mut last_time, Instant::now());
            histogram_ns.record((last_time - start).as_nanos() as u64).map_err(CommandError::failed)?;
            Ok(1)
        })?;
        let to_one_way_us = |round_trip_ns: f64| round_trip_ns / 2e3;
        let quantile_us = |quantile| to_one_way_us(histogram_ns.value_at_quantile(quantile) as f64);
        // With `--asleep` the rate includes the sleeps, so the mean comes from the histogram.
        let mean_us = to_one_way_us(if self.idle_wakeup { histogram_ns.mean() } else { 1e9 / rate });
        let new_row =
            |suffix, value| self.new_row(&format!("{name}{suffix}"), value, "us").with("bytes", bytes);
        Ok(vec![new_row("", mean_us), new_row("-p50", quantile_us(0.5)), new_row("-p99", quantile_us(0.99))])
    }
}
