//! `lanai forward`: forwards frames between two NICs in both directions, without copying them.

use lanai_driver::ethernet::HEADER_LEN;
use lanai_driver::{Config, DeviceName, Filter, MacAddr, Nic, Packet, PollPolicy};
use lanai_hal::{Backoff, read_cycle_counter};
use lanai_protocol::Time;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use zerocopy::IntoBytes;

use super::run::{Run, RunOptions, STOP_CHECK_INTERVAL, Worker, print_nic_drops};
use super::send::wait_for_link;
use super::test_frame::{self, Template};
use crate::bench::options::check_size;
use crate::error::Result;
use crate::report::{Reporter, Row};

/// The number of polls of both NICs between two reads of the clock and the stop flags.
const POLLS_PER_CHECK: usize = 256;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  lanai forward 03:00.0 03:00.1 --queues 4
  lanai forward nic0 nic1 --tx-first 32 --seconds 0.1")]
pub(crate) struct Args {
    /// PCI address, emulated NIC (nic0) or socket path
    #[arg(value_name = "A")]
    first: DeviceName,
    /// The other NIC
    #[arg(value_name = "B")]
    second: DeviceName,
    /// Forward only frames for the NICs' own addresses, and address them to these peers of A and of B
    #[arg(long, num_args = 2, action = clap::ArgAction::Set, value_names = ["MAC_A", "MAC_B"])]
    peers: Vec<MacAddr>,
    /// Start by sending this many frames on each queue of each NIC, which circulate if A is connected to B
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=512))]
    tx_first: Option<u16>,
    /// Length of the frames of --tx-first
    #[arg(long, short, value_name = "BYTES", default_value_t = 64, requires = "tx_first")]
    size: usize,
    /// Maximum payload length, up to 9000 bytes. The NICs drop longer frames
    #[arg(long, value_name = "BYTES", default_value_t = 1500)]
    mtu: usize,
    /// Also report the time-stamp counter's cycles for each frame, in the polls that receive any
    #[arg(long)]
    cycles: bool,
    #[command(flatten)]
    options: RunOptions,
}

/// One queue of one NIC.
struct Port {
    nic: Nic,
    /// The destination and source addresses to write into each frame that this port sends.
    addresses: Option<[MacAddr; 2]>,
}

/// Forwards between the queues with the same index on the two NICs.
struct Forwarder {
    ports: [Port; 2],
    burst: Vec<Packet>,
    burst_size: usize,
    policy: PollPolicy,
    forwarded_count: u64,
    /// The number of frames that were invalid or did not fit a send ring.
    dropped_count: u64,
    /// The cycles in bursts that were not empty, if they are measured.
    busy_cycles: Option<u64>,
}

impl Forwarder {
    /// Forwards one burst that the port at `INPUT` has received, and returns the number of frames that were sent.
    #[inline]
    fn forward_burst<const INPUT: usize>(&mut self) -> lanai_driver::Result<usize> {
        let start_cycles = self.busy_cycles.map_or(0, |_| read_cycle_counter());
        if self.ports[INPUT].nic.receive(&mut self.burst, self.burst_size)? == 0 {
            return Ok(0);
        }
        let output = &mut self.ports[1 - INPUT];
        if let Some(addresses) = output.addresses {
            for field in self.burst.iter_mut().filter_map(|frame| frame.first_chunk_mut::<12>()) {
                field.copy_from_slice(addresses.as_bytes());
            }
        }
        let mut sent_count = match output.nic.send(&mut self.burst) {
            // A NIC can accept a frame that is slightly longer than its MTU allows.
            Err(lanai_driver::Error::Invalid(_)) => 0,
            result => result?,
        };
        if !self.burst.is_empty() {
            let remaining_count = self.burst.len();
            let retried_count = send_remaining_frames(&mut output.nic, &mut self.burst)?;
            sent_count += retried_count;
            self.dropped_count += (remaining_count - retried_count) as u64;
        }
        if let Some(cycles) = &mut self.busy_cycles {
            *cycles += read_cycle_counter().saturating_sub(start_cycles);
        }
        Ok(sent_count)
    }

    /// Sleeps until either NIC interrupts, for at most [`STOP_CHECK_INTERVAL`].
    fn wait_for_interrupt(&mut self) -> Result<()> {
        let [first, second] = self.ports.each_mut().map(|port| &mut port.nic);
        if first.arm()? && second.arm()? {
            let descriptors = [first.descriptor(), second.descriptor()].into_iter().flatten();
            let mut poll_fds =
                Vec::from_iter(descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
            match poll(&mut poll_fds, Timespec::try_from(STOP_CHECK_INTERVAL).ok().as_ref()) {
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(error) => return Err(std::io::Error::from(error).into()),
            }
        }
        Ok(())
    }

    fn count_sent_bytes(&mut self) -> lanai_driver::Result<u64> {
        self.ports.iter_mut().map(|port| Ok(port.nic.stats()?.sent_bytes)).sum()
    }
}

impl Worker for Forwarder {
    fn move_frames(&mut self, run: &Run) -> Result<()> {
        let (runtime, mut backoff) = (self.ports[0].nic.runtime().clone(), Backoff::new(self.policy));
        let initial_byte_count = self.count_sent_bytes()?;
        while !run.is_stopped() {
            let (mut sent_count, mut is_idle) = (0, false);
            for _ in 0..POLLS_PER_CHECK {
                let count = self.forward_burst::<0>()? + self.forward_burst::<1>()?;
                if count > 0 {
                    sent_count += count;
                    backoff.reset();
                } else if !backoff.pause_until(&runtime, Time::NEVER) {
                    is_idle = true;
                    break;
                }
            }
            if sent_count > 0 {
                self.forwarded_count += sent_count as u64;
                run.record_frames(sent_count);
            }
            if is_idle {
                self.wait_for_interrupt()?;
            }
        }
        // The driver counts the bytes anyway, but reading its counters also reads registers.
        run.record_bytes(self.count_sent_bytes()? - initial_byte_count);
        Ok(())
    }
}

/// Empties `burst` after a partial send, and returns the number of frames that were sent. It drops each invalid frame,
/// and all that remain once the send ring is full.
#[cold]
#[inline(never)]
fn send_remaining_frames(nic: &mut Nic, burst: &mut Vec<Packet>) -> lanai_driver::Result<usize> {
    let mut sent_count = 0;
    while !burst.is_empty() {
        match nic.send(burst) {
            Ok(0) => burst.clear(),
            Ok(count) => sent_count += count,
            Err(lanai_driver::Error::Invalid(_)) => drop(burst.remove(0)),
            Err(error) => return Err(error),
        }
    }
    Ok(sent_count)
}

/// Sends `count` frames of `len` bytes to `destination`, each in a flow of its own.
fn send_first_frames(nic: &mut Nic, destination: MacAddr, len: usize, count: u16) -> Result<()> {
    let template = Template::new(nic.mac(), destination, len);
    for flow_index in 0..count {
        let mut frame = template.build_prefix(flow_index);
        frame.resize(len, 0);
        nic.send_frame(&frame)?;
    }
    Ok(())
}

pub(crate) fn run(args: Args, reporter: Reporter) -> Result<()> {
    let options = &args.options;
    let run = Run::new(options.count)?;
    let config = Config { mtu: args.mtu, ..Config::default() };
    let mut nics = Nic::open_group(&[args.first.open()?, args.second.open()?], &config, options.queues)?;
    check_size(args.size, *test_frame::LENS.start()..=args.mtu + HEADER_LEN)?;
    let nic_addresses = [nics[0][0].mac(), nics[1][0].mac()];
    for queues in &nics {
        queues[0].set_filter(&Filter { promiscuous: args.peers.is_empty(), ..Filter::default() })?;
    }
    if let Some(count) = args.tx_first {
        nics.iter_mut().try_for_each(|queues| wait_for_link(&mut queues[0], &run))?;
        for (index, queues) in nics.iter_mut().enumerate() {
            let destination = args.peers.get(index).copied().unwrap_or(nic_addresses[1 - index]);
            queues.iter_mut().try_for_each(|nic| send_first_frames(nic, destination, args.size, count))?;
        }
    }
    let [first_address, second_address] = nic_addresses;
    eprintln!(
        "forwarding between {} ({first_address}) and {} ({second_address}); Ctrl-C stops",
        args.first, args.second
    );
    let new_port =
        |index, nic: Nic| Port { addresses: args.peers.get(index).map(|&peer| [peer, nic.mac()]), nic };
    let second_queues = nics.remove(1);
    let forwarders = nics.remove(0).into_iter().zip(second_queues).map(|(first, second)| Forwarder {
        ports: [new_port(0, first), new_port(1, second)],
        burst: Vec::new(),
        burst_size: options.burst,
        policy: options.poll_policy(),
        forwarded_count: 0,
        dropped_count: 0,
        busy_cycles: args.cycles.then_some(0),
    });
    let (mut forwarders, result) = run.run_workers(forwarders.collect(), options.seconds);
    run.print_totals(
        &Vec::from_iter(forwarders.iter().map(|forwarder| forwarder.forwarded_count)),
        reporter,
    )?;
    let dropped_count: u64 = forwarders.iter().map(|forwarder| forwarder.dropped_count).sum();
    reporter.print_row(&Row::new("dropped", dropped_count as f64, "frames"))?;
    if let Some(cycles) = forwarders.iter().map(|forwarder| forwarder.busy_cycles).sum::<Option<u64>>() {
        let frame_count =
            dropped_count + forwarders.iter().map(|forwarder| forwarder.forwarded_count).sum::<u64>();
        reporter.print_row(&Row::new(
            "busy-cycles",
            cycles as f64 / frame_count.max(1) as f64,
            "cycles/frame",
        ))?;
    }
    result?;
    for (device, port) in [&args.first, &args.second].into_iter().zip(&mut forwarders[0].ports) {
        print_nic_drops(device, &mut port.nic, reporter)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use lanai_harness::Testbed;

    use super::*;

    #[test]
    fn send_remaining_frames_drops_only_invalid_frames() {
        const INVALID_LEN: usize = HEADER_LEN - 1;
        let testbed = Testbed::in_process(2);
        let (mut sender, mut receiver) = (testbed.nic(0), testbed.nic(1));
        let header = [&receiver.mac().0[..], &sender.mac().0, b"\x88\xb6"].concat();
        let mut burst = Vec::new();
        for len in [INVALID_LEN, 64, INVALID_LEN, INVALID_LEN, 100, INVALID_LEN] {
            assert_eq!(sender.alloc_burst(&mut burst, 1, len).unwrap(), 1);
        }
        for frame in burst.iter_mut().filter_map(|frame| frame.first_chunk_mut::<HEADER_LEN>()) {
            frame.copy_from_slice(&header);
        }
        assert_eq!(send_remaining_frames(&mut sender, &mut burst).unwrap(), 2);
        assert!(burst.is_empty());
        for expected_len in [64, 100] {
            assert_eq!(receiver.receive_frame(Duration::from_secs(20)).unwrap().unwrap().len(), expected_len);
        }
    }
}
