//! `lanai ping`: measures the round-trip time between two adapters.

use std::time::Duration;

use lanai_fabric::predict::median;
use lanai_fabric::units::{Size, TimeSpan};
use lanai_userlib::{Adapter, Error, MacAddr};

use crate::error::{CommandError, Result};
use crate::report::{Reporter, Row};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  lanai ping nic0 nic1\n  lanai ping nic0 00:60:dd:00:00:10 --size 4KiB")]
pub(crate) struct Args {
    /// Local device
    device: String,
    /// MAC address of an open adapter, or a device on which to open one
    #[arg(required_unless_present = "answer")]
    peer: Option<String>,
    /// Print the local MAC address and reply to pings until stopped
    #[arg(long, conflicts_with = "peer")]
    answer: bool,
    /// Number of pings to send
    #[arg(long, short, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    count: u32,
    /// Payload size of each ping
    #[arg(long, short, default_value = "8")]
    size: Size,
    /// Delay between pings
    #[arg(long, short, default_value = "100ms")]
    interval: TimeSpan,
    /// Timeout for each reply
    #[arg(long, short, default_value = "1s")]
    timeout: TimeSpan,
}

pub(crate) fn run(args: Args, reporter: Reporter) -> Result<()> {
    let adapter = Adapter::open(&args.device)?;
    let Some(peer) = &args.peer else {
        reporter.print_line(adapter.mac())?;
        loop {
            adapter.check_device()?;
            adapter.runtime().sleep(Duration::from_millis(500));
        }
    };
    let (peer_mac, _peer_adapter) = match peer.parse::<MacAddr>() {
        Ok(peer_mac) => (peer_mac, None),
        Err(_) => Adapter::open(peer).map(|peer| (peer.mac(), Some(peer)))?,
    };
    let mut round_trips_us = Vec::new();
    for sequence in 1..=args.count {
        if sequence > 1 {
            adapter.runtime().sleep(args.interval.into());
        }
        match adapter.ping(peer_mac, args.size.0 as usize, args.timeout.into()) {
            Ok(round_trip) => {
                eprintln!("{sequence}: reply from {peer_mac} in {round_trip:.1?}");
                round_trips_us.push(round_trip.as_secs_f64() * 1e6);
            }
            Err(error @ (Error::Timeout { .. } | Error::Fault(_))) => eprintln!("{sequence}: {error}"),
            Err(error) => return Err(error.into()),
        }
    }
    if !round_trips_us.is_empty() {
        let min_us = round_trips_us.iter().copied().fold(f64::INFINITY, f64::min);
        let max_us = round_trips_us.iter().copied().fold(0.0, f64::max);
        let median_row = Row::new("round-trip", median(&mut round_trips_us), "us");
        reporter.print_row(&median_row.with("bytes", args.size.0).with("peer", peer_mac.to_string()))?;
        reporter.print_row(&Row::new("round-trip-min", min_us, "us"))?;
        reporter.print_row(&Row::new("round-trip-max", max_us, "us"))?;
    }
    reporter.print_row(&Row::new("answered", round_trips_us.len() as f64, "pings"))?;
    let retransmitted_count = adapter.query_counters()?.retransmitted;
    reporter.print_row(&Row::new("retransmitted", retransmitted_count as f64, "packets"))?;
    match args.count as usize - round_trips_us.len() {
        0 => Ok(()),
        lost_count => Err(CommandError::Failed(format!(
            "no reply from {peer_mac} to {lost_count} of {} pings",
            args.count
        ))),
    }
}
