//! `lanai demo`: exercises the driver, the firmware and the messaging library for a few seconds.

use std::time::Duration;

use lanai_driver::{Config, Nic};

use super::bench::measure_primary_row;
use crate::bench::{Options, Testbed};
use crate::error::Result;
use crate::report::Reporter;

/// The heading and the `lanai bench` arguments of each step.
const STEPS: &[(&str, &str)] = &[
    ("64-byte Ethernet frames, sequence numbers verified", "eth-rate"),
    ("1500-byte frames, every byte written and verified", "eth-rate --size 1500 --read-all"),
    ("One-way frame latency", "eth-latency"),
    ("Reliable 8-byte messages on a virtual interface, sequence numbers verified", "msg-rate"),
    ("One-way message latency", "msg-latency"),
    ("1 MiB messages, one copy from sender to receiver", "msg-bandwidth"),
];

pub(crate) fn run(reporter: Reporter) -> Result<()> {
    let mut options = Options { seconds: Duration::from_millis(500), ..Options::default() };
    let testbed = Testbed::new(&options, 2)?;
    options.devices = testbed.device_names().to_vec();
    eprintln!("Started a firmware process with two emulated NICs.");
    for index in 0..2 {
        let mut nic = Nic::open(testbed.open_device(index)?, &Config::default())?;
        let link = if nic.link_up()? { "up" } else { "down" };
        eprintln!("nic{index}: {}, MAC {}, link {link}", nic.model()?, nic.mac());
        nic.close()?;
    }
    for (description, benchmark) in STEPS {
        eprintln!("\n{description}:");
        reporter.print_row(&measure_primary_row(benchmark, &options)?)?;
    }
    Ok(())
}
