//! `lanai receive`: counts received frames, and optionally prints them or writes them in pcapng format.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use lanai_driver::{Config, DeviceName, Filter, Nic, Packet};
use lanai_hal::lock_mutex;

use super::loss::LossTracker;
use super::run::{Run, RunOptions, STOP_CHECK_INTERVAL, Worker, print_nic_drops};
use super::summary::describe_frame;
use super::test_frame::Tag;
use crate::error::{CommandError, Result};
use crate::pcapng::{self, Destination, Direction};
use crate::report::{Reporter, Row};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  lanai receive nic1 --print
  lanai receive 03:00.1 --queues 4 --count 1000000 --seconds 10
  lanai receive 03:00.1 --promiscuous -w trace.pcapng")]
pub(crate) struct Args {
    /// PCI address, emulated NIC (nic0) or socket path
    device: DeviceName,
    /// Print a line for each frame
    #[arg(long, short)]
    print: bool,
    /// Write the frames to this pcapng file, or with - to standard output
    #[arg(long, short = 'w', value_name = "FILE")]
    output: Option<PathBuf>,
    /// Also accept multicast frames and frames for other addresses
    #[arg(long)]
    promiscuous: bool,
    /// Maximum payload length, up to 9000 bytes. The NIC drops longer frames
    #[arg(long, value_name = "BYTES", default_value_t = 1500)]
    mtu: usize,
    #[command(flatten)]
    options: RunOptions,
}

struct Receiver {
    nic: Nic,
    queue_index: usize,
    burst_size: usize,
    /// The output for a line for each frame.
    reporter: Option<Reporter>,
    capture: Option<Arc<Mutex<Box<dyn Write + Send>>>>,
    loss: LossTracker,
    received_count: u64,
}

impl Receiver {
    fn write_frames(&self, frames: &[Packet]) -> io::Result<()> {
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        if let Some(capture) = &self.capture {
            let blocks = frames.iter().map(|frame| pcapng::encode_packet(time, Direction::Inbound, frame));
            let (bytes, mut capture) = (Vec::from_iter(blocks).concat(), lock_mutex(capture));
            capture.write_all(&bytes).and_then(|()| capture.flush())?;
        }
        let Some(reporter) = self.reporter else { return Ok(()) };
        frames.iter().try_for_each(|frame| self.print_frame(time, frame, reporter))
    }

    fn print_frame(&self, time: Duration, frame: &Packet, reporter: Reporter) -> io::Result<()> {
        let (seconds, queue_index, summary) = (time.as_secs_f64(), self.queue_index, describe_frame(frame));
        if reporter.json {
            let row = Row::new("frame", frame.len() as f64, "bytes").with("time", seconds);
            return reporter.print_row(&row.with("queue", queue_index).with("summary", summary));
        }
        reporter
            .print_line(format_args!("{seconds:.6}  queue {queue_index}  {:4} bytes  {summary}", frame.len()))
    }
}

impl Worker for Receiver {
    fn move_frames(&mut self, run: &Run) -> Result<()> {
        let mut burst = Vec::new();
        while !run.is_stopped() {
            if self.nic.receive(&mut burst, self.burst_size)? == 0 {
                self.nic.wait(STOP_CHECK_INTERVAL)?;
                continue;
            }
            burst.truncate(run.admit_frames(burst.len()));
            self.received_count += burst.len() as u64;
            run.record_bytes(burst.iter().map(|frame| frame.len() as u64).sum());
            let tags = burst.iter().filter_map(|frame| Tag::parse(frame));
            run.record_loss(tags.map(|tag| self.loss.record_frame(tag.flow_id(), tag.sequence())).sum());
            if self.reporter.is_some() || self.capture.is_some() {
                self.write_frames(&burst)?;
            }
            burst.clear();
        }
        Ok(())
    }
}

fn print_results(run: &Run, receivers: &[Receiver], reporter: Reporter) -> io::Result<()> {
    run.print_totals(&Vec::from_iter(receivers.iter().map(|receiver| receiver.received_count)), reporter)?;
    let counts = [
        ("lost", run.lost_count() as u64),
        ("reordered", receivers.iter().map(|receiver| receiver.loss.reordered_count).sum()),
        ("duplicated", receivers.iter().map(|receiver| receiver.loss.duplicate_count).sum()),
    ];
    counts
        .into_iter()
        .try_for_each(|(name, count)| reporter.print_row(&Row::new(name, count as f64, "frames")))
}

pub(crate) fn run(args: Args, reporter: Reporter) -> Result<()> {
    let options = &args.options;
    let destination = args.output.map(|path| Destination::new(Some(path))).transpose()?;
    let is_stdout_binary = destination.as_ref().is_some_and(Destination::is_stdout);
    if is_stdout_binary && args.print {
        return Err(CommandError::invalid_input(
            "--print and `-w -` cannot share standard output; use -w FILE",
        ));
    }
    let run = Run::new(options.count)?;
    let config = Config { mtu: args.mtu, ..Config::default() };
    let nics = Nic::open_queues(args.device.open()?, &config, options.queues)?;
    nics[0].set_filter(&Filter { promiscuous: args.promiscuous, ..Filter::default() })?;
    // Opening the NIC first keeps an invalid device name from truncating an existing file.
    let capture = destination.map(|destination| destination.create(&args.device.to_string())).transpose()?;
    let capture = capture.map(|output| Arc::new(Mutex::new(output)));
    eprintln!("receiving on {} ({}); Ctrl-C stops", args.device, nics[0].mac());
    let receivers = nics.into_iter().enumerate().map(|(queue_index, mut nic)| {
        nic.set_poll_policy(options.poll_policy());
        Receiver {
            nic,
            queue_index,
            burst_size: options.burst,
            reporter: args.print.then_some(reporter),
            capture: capture.clone(),
            loss: LossTracker::default(),
            received_count: 0,
        }
    });
    let (mut receivers, result) = run.run_workers(receivers.collect(), options.seconds);
    if is_stdout_binary {
        eprintln!("{} frames received, {} lost", run.frame_count(), run.lost_count());
    } else if !receivers.is_empty() {
        print_results(&run, &receivers, reporter)?;
        if result.is_ok() {
            print_nic_drops(&args.device, &mut receivers[0].nic, reporter)?;
        }
    }
    result?;
    match options.count.zip(options.seconds) {
        Some((expected_count, timeout)) if run.frame_count() < expected_count && !run.is_signalled() => {
            let count = run.frame_count();
            Err(CommandError::Failed(format!(
                "received {count} frames in {timeout:?}; expected {expected_count}"
            )))
        }
        _ => Ok(()),
    }
}
