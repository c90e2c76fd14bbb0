//! `lanai send`: transmits generated UDP frames, or replays a capture file.

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use lanai_driver::ethernet::{HEADER_LEN, MIN_FRAME};
use lanai_driver::{Config, DeviceName, MacAddr, Nic};
use lanai_fabric::units::Size;

use super::capture_file::read_frames;
use super::run::{Run, RunOptions, STOP_CHECK_INTERVAL, Worker};
use super::schedule::{Frame, Schedule, SendRate, apply_rate};
use super::test_frame::{self, Template};
use crate::bench::options::check_size;
use crate::error::{CommandError, Result};
use crate::report::Reporter;

/// Autonegotiation on a copper link takes up to about 5 s.
const LINK_TIMEOUT: Duration = Duration::from_secs(10);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
/// A shorter wait for the next frame yields instead, because a sleep can overshoot by this much.
const MIN_SLEEP: Duration = Duration::from_micros(100);

#[derive(clap::Args)]
#[command(after_help = "Examples:
  lanai send nic0 --count 1000 --size 1514 --rate 50kpps
  lanai send 03:00.0 --destination 00:60:dd:00:00:10 --queues 4 --flows 64 --seconds 10
  lanai send 03:00.0 --file trace.pcapng --rate 1Gb/s --loop")]
pub(crate) struct Args {
    /// PCI address, emulated NIC (nic0) or socket path
    device: DeviceName,
    /// Frame length without the FCS, from 60 to 9014 bytes
    #[arg(long, short, default_value = "64")]
    size: Size,
    /// Frames per second (1000, 1.5Mpps), a bit rate (2Gb/s), or max [default: max, or the times in --file]
    #[arg(long)]
    rate: Option<SendRate>,
    /// Destination address [default: broadcast, or as in --file]
    #[arg(long, short, value_name = "MAC")]
    destination: Option<MacAddr>,
    /// Source address [default: the NIC's, or as in --file]
    #[arg(long, value_name = "MAC")]
    source: Option<MacAddr>,
    /// Destination IPv4 address
    #[arg(long, value_name = "ADDRESS", default_value_t = test_frame::DEFAULT_DESTINATION_IP)]
    destination_ip: Ipv4Addr,
    /// Source IPv4 address
    #[arg(long, value_name = "ADDRESS", default_value_t = test_frame::DEFAULT_SOURCE_IP)]
    source_ip: Ipv4Addr,
    /// Destination UDP port
    #[arg(long, default_value_t = test_frame::DEFAULT_DESTINATION_PORT)]
    port: u16,
    /// Number of flows, which differ in their UDP source port [default: one for each queue]
    #[arg(long, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=i64::from(test_frame::MAX_FLOW_COUNT)))]
    flows: Option<u16>,
    /// Replay the frames of this pcap or pcapng file
    #[arg(long, short = 'r', conflicts_with_all = ["size", "destination_ip", "source_ip", "port", "flows"])]
    file: Option<PathBuf>,
    /// Repeat the file until --count, --seconds or a signal ends the run
    #[arg(long = "loop", requires = "file")]
    repeats_file: bool,
    #[command(flatten)]
    options: RunOptions,
}

impl Args {
    /// Returns the first frame of each flow.
    fn generate_frames(&self, nic_address: MacAddr) -> Vec<Frame> {
        let (source, destination) =
            (self.source.unwrap_or(nic_address), self.destination.unwrap_or(MacAddr::BROADCAST));
        let template = Template {
            source_ip: self.source_ip,
            destination_ip: self.destination_ip,
            destination_port: self.port,
            ..Template::new(source, destination, self.size.bytes())
        };
        let build_frame =
            |flow| Frame { prefix: template.build_prefix(flow), len: template.len, offset_seconds: 0.0 };
        (0..self.flows.unwrap_or(self.options.queues as u16)).map(build_frame).collect()
    }

    /// Returns the frames of `--file` with their addresses replaced, or `None` without that option.
    fn read_file(&self) -> Result<Option<Vec<Frame>>> {
        let Some(path) = &self.file else { return Ok(None) };
        let mut frames = read_frames(path)
            .map_err(|error| CommandError::invalid_input(format!("{}: {error}", path.display())))?;
        for frame in &mut frames {
            for (field, address) in
                frame.prefix.as_chunks_mut().0.iter_mut().zip([self.destination, self.source])
            {
                *field = address.map_or(*field, |address| address.0);
            }
        }
        Ok(Some(frames))
    }

    /// Returns the schedule of each queue, for the frames of `--file` or else for generated ones.
    fn build_schedules(&self, file_frames: Option<Vec<Frame>>, nic_address: MacAddr) -> Vec<Schedule> {
        let (total_count, queue_count) = (self.options.count.unwrap_or(u64::MAX), self.options.queues);
        let Some(mut frames) = file_frames else {
            let mut frames = self.generate_frames(nic_address);
            let pass_seconds = apply_rate(&mut frames, self.rate);
            return Schedule::split(frames, pass_seconds, total_count, queue_count, |_, index| index);
        };
        let total_count = if self.repeats_file { total_count } else { total_count.min(frames.len() as u64) };
        let pass_seconds = apply_rate(&mut frames, self.rate);
        Schedule::split(frames, pass_seconds, total_count, queue_count, |frame, _| frame.hash_flow())
    }
}

struct Sender {
    nic: Nic,
    schedule: Schedule,
    burst_size: usize,
    has_sequence_numbers: bool,
    start_time: Instant,
    sent_count: u64,
}

impl Worker for Sender {
    fn move_frames(&mut self, run: &Run) -> Result<()> {
        let buffer_len = self.schedule.max_frame_len();
        let (mut buffers, mut burst) = (Vec::new(), Vec::new());
        while let Some(next_time) = self.schedule.next_time().filter(|_| !run.is_stopped()) {
            let elapsed_seconds = self.start_time.elapsed().as_secs_f64();
            if next_time > elapsed_seconds {
                let delay = Duration::from_secs_f64(
                    (next_time - elapsed_seconds).min(STOP_CHECK_INTERVAL.as_secs_f64()),
                );
                delay.checked_sub(MIN_SLEEP).map_or_else(thread::yield_now, thread::sleep);
                continue;
            }
            let missing_count = self.burst_size - buffers.len();
            self.nic.alloc_burst(&mut buffers, missing_count, buffer_len)?;
            if buffers.is_empty() {
                buffers.push(self.nic.alloc(buffer_len)?);
            }
            let mut filled_count = 0;
            while let Some(packet) = buffers.get_mut(filled_count)
                && let Some((frame, pass_index)) = self.schedule.take_due_frame(elapsed_seconds)
            {
                packet.resize(frame.prefix.len())?;
                packet.copy_from_slice(&frame.prefix);
                packet.resize(frame.len)?;
                if self.has_sequence_numbers {
                    test_frame::set_sequence(packet, pass_index);
                }
                filled_count += 1;
            }
            burst.extend(buffers.drain(..filled_count));
            let byte_count = burst.iter().map(|packet| packet.len().max(MIN_FRAME) as u64).sum();
            self.nic.send_all(&mut burst)?;
            self.sent_count += filled_count as u64;
            run.record_frames(filled_count);
            run.record_bytes(byte_count);
        }
        Ok(self.nic.flush(FLUSH_TIMEOUT)?)
    }
}

/// Waits until the link of `nic` is up or `run` is stopped.
pub(super) fn wait_for_link(nic: &mut Nic, run: &Run) -> Result<()> {
    let start_time = Instant::now();
    while !nic.link_up()? && !run.is_stopped() {
        if start_time.elapsed() > LINK_TIMEOUT {
            let name = nic.device().name();
            return Err(CommandError::Failed(format!(
                "the link of {name} is still down after {LINK_TIMEOUT:?}"
            )));
        }
        thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

pub(crate) fn run(args: Args, reporter: Reporter) -> Result<()> {
    let options = &args.options;
    check_size(args.size.bytes(), test_frame::LENS)?;
    if let Some(flow_count) = args.flows.filter(|&count| usize::from(count) < options.queues) {
        return Err(CommandError::invalid_input(format!(
            "--flows is {flow_count}; expected at least one for each of the {} queues",
            options.queues
        )));
    }
    let file_frames = args.read_file()?;
    let max_len = file_frames.iter().flatten().map(|frame| frame.len).max().unwrap_or(args.size.bytes());
    let config = Config { mtu: (max_len - HEADER_LEN).clamp(1500, 9000), ..Config::default() };

    // The schedules enforce --count, so that each flow gets its share.
    let run = Run::new(None)?;
    let mut nics = Nic::open_queues(args.device.open()?, &config, options.queues)?;
    let nic_address = nics[0].mac();
    let schedules = args.build_schedules(file_frames, nic_address);
    wait_for_link(&mut nics[0], &run)?;
    eprintln!("sending on {} ({nic_address}); Ctrl-C stops", args.device);
    let start_time = Instant::now();
    let senders = nics.into_iter().zip(schedules).map(|(mut nic, schedule)| {
        nic.set_poll_policy(options.poll_policy());
        let has_sequence_numbers = args.file.is_none();
        Sender { nic, schedule, burst_size: options.burst, has_sequence_numbers, start_time, sent_count: 0 }
    });
    let (senders, result) = run.run_workers(senders.collect(), options.seconds);
    run.print_totals(&Vec::from_iter(senders.iter().map(|sender| sender.sent_count)), reporter)?;
    result
}
