//! `idle`: the CPU time and memory that NICs use while they are up and have no traffic.

use std::time::Duration;
use std::{fs, process, thread};

use lanai_driver::{Config, DeviceName, Nic};
use lanai_firmware::process::ChildProcess;

use super::options::Options;
use super::testbed::spawn_firmware;
use crate::error::{CommandError, Result};
use crate::report::Row;

/// Returns the sum of the values that `parse` extracts from `/proc/PID/FILE` for the firmware process and this
/// process.
fn sum_proc_value(firmware: &ChildProcess, file: &str, parse: fn(&str) -> Option<u64>) -> Result<f64> {
    let read_value = |id: u32| {
        parse(&fs::read_to_string(format!("/proc/{id}/{file}"))?)
            .ok_or_else(|| CommandError::failed(format!("cannot parse /proc/{id}/{file}")))
    };
    Ok((read_value(firmware.id())? + read_value(process::id())?) as f64)
}

/// Returns user plus system time in clock ticks, the 12th and 13th fields after the command name.
fn parse_cpu_ticks(stat: &str) -> Option<u64> {
    stat.rsplit_once(") ")?.1.split(' ').skip(11).take(2).map(|field| field.parse::<u64>().ok()).sum()
}

fn parse_rss_pages(statm: &str) -> Option<u64> {
    statm.split(' ').nth(1)?.parse().ok()
}

pub(crate) fn run(options: &Options) -> Result<Vec<Row>> {
    if !options.devices.is_empty() {
        return Err(CommandError::invalid_input(
            "idle does not take --devices: it measures its own firmware process",
        ));
    }
    let firmware = spawn_firmware(options, options.nics.into())?;
    let config = Config { extension: !options.no_extension, ..Config::default() };
    let open = |nic| Ok(Nic::open(DeviceName::Socket(firmware.socket_path(nic)).open()?, &config)?);
    let nics = (0..options.nics.into()).map(open).collect::<Result<Vec<_>>>()?;
    thread::sleep(Duration::from_millis(50));

    let initial_ticks = sum_proc_value(&firmware, "stat", parse_cpu_ticks)?;
    thread::sleep(options.seconds);
    let cpu_seconds = (sum_proc_value(&firmware, "stat", parse_cpu_ticks)? - initial_ticks)
        / rustix::param::clock_ticks_per_second() as f64;
    let rss_bytes = sum_proc_value(&firmware, "statm", parse_rss_pages)? * rustix::param::page_size() as f64;
    let rows = [
        options.new_row("idle-cpu", 100.0 * cpu_seconds / options.seconds.as_secs_f64(), "%"),
        options.new_row("idle-memory", rss_bytes / f64::from(1 << 20), "MiB"),
    ];
    Ok(rows.map(|row| row.with("nics", nics.len())).into())
}
