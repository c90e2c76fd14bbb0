//! Runs one thread for each queue until a limit is reached or a signal arrives, and reports their rate.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use clap::builder::RangedU64ValueParser;
use lanai_driver::{DeviceName, Nic, PollPolicy};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::bench::options::parse_seconds;
use crate::error::{CommandError, Result};
use crate::report::{Reporter, Row};
use crate::thread::spawn_thread;

/// The longest time for which a thread sleeps before it checks whether the run has ended.
pub(super) const STOP_CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// The time within which the threads must end after a signal. It exceeds the driver's send timeout.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub(super) struct RunOptions {
    /// Number of queues, each with its own thread
    #[arg(long, short, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=32))]
    pub queues: usize,
    /// Maximum number of frames in each call to the driver
    #[arg(long, value_name = "N", default_value_t = 32)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=256))]
    pub burst: usize,
    /// Stop after this many frames
    #[arg(long, short, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub count: Option<u64>,
    /// Stop after this many seconds
    #[arg(long, value_parser = parse_seconds)]
    pub seconds: Option<Duration>,
    /// Never yield or sleep while waiting for the NIC. Each queue then needs a dedicated core
    #[arg(long)]
    busy_poll: bool,
}

impl RunOptions {
    pub(super) fn poll_policy(&self) -> PollPolicy {
        if self.busy_poll { PollPolicy::BusyPoll } else { PollPolicy::Adaptive }
    }
}

/// The loop of one queue.
pub(super) trait Worker: Send + 'static {
    /// Moves frames and records them in `run`, until [`Run::is_stopped`] or until there are no more.
    fn move_frames(&mut self, run: &Run) -> Result<()>;
}

/// The stop flags and the totals that the threads of a run share.
pub(super) struct Run {
    start_time: Instant,
    max_frame_count: u64,
    is_signalled: Arc<AtomicBool>,
    is_finished: AtomicBool,
    frame_count: AtomicU64,
    byte_count: AtomicU64,
    lost_count: AtomicI64,
    /// The time and the size of the first burst. The rate is that of the frames after it.
    first_burst: OnceLock<(u64, u64)>,
    /// The time of the latest burst. Both times are in nanoseconds since `start_time`.
    last_burst_ns: AtomicU64,
}

impl Run {
    /// Creates a run that stops after `max_frame_count` frames, or on SIGINT, SIGTERM or SIGHUP. Call it before
    /// opening a NIC, so that a signal cannot end the process while DMA is enabled.
    pub(super) fn new(max_frame_count: Option<u64>) -> io::Result<Arc<Run>> {
        let is_signalled = Arc::<AtomicBool>::default();
        for signal in [SIGINT, SIGTERM, SIGHUP] {
            signal_hook::flag::register(signal, is_signalled.clone())?;
        }
        Ok(Arc::new(Run {
            start_time: Instant::now(),
            max_frame_count: max_frame_count.unwrap_or(u64::MAX),
            is_signalled,
            is_finished: false.into(),
            frame_count: 0.into(),
            byte_count: 0.into(),
            lost_count: 0.into(),
            first_burst: OnceLock::new(),
            last_burst_ns: 0.into(),
        }))
    }

    pub(super) fn is_signalled(&self) -> bool {
        self.is_signalled.load(Relaxed)
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.is_finished.load(Relaxed) || self.is_signalled()
    }

    pub(super) fn frame_count(&self) -> u64 {
        self.frame_count.load(Relaxed)
    }

    pub(super) fn lost_count(&self) -> i64 {
        self.lost_count.load(Relaxed)
    }

    /// Records a burst of `count` frames.
    pub(super) fn record_frames(&self, count: usize) {
        self.record_frames_up_to(count, u64::MAX);
    }

    /// Records as many of `count` frames as the run's limit allows, and returns their number.
    pub(super) fn admit_frames(&self, count: usize) -> usize {
        self.record_frames_up_to(count, self.max_frame_count)
    }

    fn record_frames_up_to(&self, count: usize, max_total: u64) -> usize {
        let now_ns = self.start_time.elapsed().as_nanos() as u64;
        self.first_burst.get_or_init(|| (now_ns, count as u64));
        self.last_burst_ns.fetch_max(now_ns, Relaxed);
        let add_burst = |total: u64| max_total.min(total + count as u64);
        let previous_total = self.frame_count.fetch_update(Relaxed, Relaxed, |total| Some(add_burst(total)));
        let (Ok(previous_total) | Err(previous_total)) = previous_total;
        if add_burst(previous_total) >= self.max_frame_count {
            self.is_finished.store(true, Relaxed);
        }
        (add_burst(previous_total) - previous_total) as usize
    }

    pub(super) fn record_bytes(&self, count: u64) {
        self.byte_count.fetch_add(count, Relaxed);
    }

    /// Adds `change` to the number of lost frames. It is negative if missing frames have arrived late.
    pub(super) fn record_loss(&self, change: i64) {
        self.lost_count.fetch_add(change, Relaxed);
    }

    /// Runs each of `workers` on its own thread, for at most `duration`. Returns those that have ended, in their
    /// original order, and the first error.
    pub(super) fn run_workers<W: Worker>(
        self: &Arc<Run>,
        workers: Vec<W>,
        duration: Option<Duration>,
    ) -> (Vec<W>, Result<()>) {
        let (sender, receiver) = mpsc::channel();
        let mut result = Ok(());
        for (index, mut worker) in workers.into_iter().enumerate() {
            let (run, sender) = (self.clone(), sender.clone());
            let spawn_result = spawn_thread(&format!("queue{index}"), move || {
                let result = worker.move_frames(&run);
                _ = sender.send((index, worker, result));
            });
            result = result.and(spawn_result.map_err(CommandError::from));
        }
        drop(sender);
        let (start_time, mut signal_time) = (Instant::now(), None);
        let mut progress = Progress { time: start_time, frame_count: 0, byte_count: 0 };
        let mut ended = Vec::new();
        loop {
            let remaining =
                duration.map_or(Duration::MAX, |limit| limit.saturating_sub(start_time.elapsed()));
            if remaining.is_zero() || result.is_err() {
                self.is_finished.store(true, Relaxed);
            }
            let timeout =
                if self.is_stopped() { STOP_CHECK_INTERVAL } else { STOP_CHECK_INTERVAL.min(remaining) };
            match receiver.recv_timeout(timeout) {
                Ok((index, worker, worker_result)) => {
                    ended.push((index, worker));
                    result = result.and(worker_result);
                }
                Err(RecvTimeoutError::Timeout) => progress.print_if_due(self),
                Err(RecvTimeoutError::Disconnected) => break,
            }
            if self.is_signalled() && signal_time.get_or_insert_with(Instant::now).elapsed() > STOP_TIMEOUT {
                let message = format!("a queue's thread was still blocked {STOP_TIMEOUT:?} after the signal");
                return (Vec::new(), Err(CommandError::Failed(message)));
            }
        }
        ended.sort_by_key(|(index, _)| *index);
        (ended.into_iter().map(|(_, worker)| worker).collect(), result)
    }

    /// Prints the rate, the throughput and the total, and the share of each queue if there are several.
    pub(super) fn print_totals(&self, queue_frame_counts: &[u64], reporter: Reporter) -> io::Result<()> {
        let (frame_count, byte_count) = (self.frame_count(), self.byte_count.load(Relaxed));
        let (first_burst_ns, first_count) = self.first_burst.get().copied().unwrap_or_default();
        let seconds = self.last_burst_ns.load(Relaxed).saturating_sub(first_burst_ns) as f64 / 1e9;
        let rate = if seconds > 0.0 { frame_count.saturating_sub(first_count) as f64 / seconds } else { 0.0 };
        let mean_bits = 8.0 * byte_count as f64 / frame_count.max(1) as f64;
        reporter.print_row(
            &Row::new("rate", rate / 1e6, "Mpps").with("seconds", (seconds * 1e6).round() / 1e6),
        )?;
        reporter.print_row(&Row::new("throughput", rate * mean_bits / 1e9, "Gb/s"))?;
        reporter.print_row(&Row::new("frames", frame_count as f64, "frames").with("bytes", byte_count))?;
        if queue_frame_counts.len() > 1 {
            for (index, &count) in queue_frame_counts.iter().enumerate() {
                reporter.print_row(&Row::new("queue-frames", count as f64, "frames").with("queue", index))?;
            }
        }
        Ok(())
    }
}

/// The totals at the time of the last progress line.
struct Progress {
    time: Instant,
    frame_count: u64,
    byte_count: u64,
}

impl Progress {
    /// Prints the rate of an interval that has ended, unless it had no frames.
    fn print_if_due(&mut self, run: &Run) {
        let (time, frame_count, byte_count) =
            (Instant::now(), run.frame_count(), run.byte_count.load(Relaxed));
        let elapsed = time - self.time;
        if elapsed < PROGRESS_INTERVAL {
            return;
        }
        if frame_count > self.frame_count {
            let rate = (frame_count - self.frame_count) as f64 / elapsed.as_secs_f64();
            let mut line = format!("{rate:.0} frames/s");
            if byte_count > 0 {
                let throughput = 8.0 * (byte_count - self.byte_count) as f64 / elapsed.as_secs_f64();
                line += &format!(", {:.3} Gb/s", throughput / 1e9);
            }
            line += &format!("; {frame_count} frames in total");
            if run.lost_count() > 0 {
                line += &format!(", {} lost", run.lost_count());
            }
            eprintln!("{line}");
        }
        *self = Progress { time, frame_count, byte_count };
    }
}

/// Prints the nonzero drop counters of `nic`, which was opened as `device`.
pub(super) fn print_nic_drops(device: &DeviceName, nic: &mut Nic, reporter: Reporter) -> Result<()> {
    for (reason, count) in nic.stats()?.drops.into_iter().filter(|(_, count)| *count > 0) {
        let row = Row::new("nic-drops", count as f64, "frames");
        reporter.print_row(&row.with("device", device.to_string()).with("reason", reason))?;
    }
    Ok(())
}
