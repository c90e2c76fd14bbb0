//! `lanai top`: monitors the rates, queue depths and drops of a firmware process or a physical NIC.

mod keyboard;
mod screen;
mod stats;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use keyboard::Keyboard;
use lanai_driver::pci::PciAddress;
use lanai_driver::{DeviceName, PublishedStats};
use lanai_fabric::units::TimeSpan;
use lanai_firmware::control::{Control, Request};
use lanai_firmware::stats::{FunctionStatus, QueueStatus};
use lanai_firmware::{Counter, FunctionId, FunctionSelector};
use lanai_hal::socket_directory::default_socket_directory;
use stats::FunctionStats;

use crate::control::connect_control;
use crate::error::{CommandError, Result};
use crate::report::Reporter;

const MIN_INTERVAL: Duration = Duration::from_millis(10);
const MAX_VIOLATIONS_SHOWN: usize = 3;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  lanai top\n  lanai top nic0 --json --interval 100ms --count 50\n\n\
    On a terminal, press q to quit.")]
pub(crate) struct Args {
    /// Emulated NIC (nic0), PCI function (nic0.2), or physical NIC that a program is using [default: all emulated
    /// NICs]
    device: Option<DeviceName>,
    /// Socket directory of the firmware process [default: $LANAI_DIR, or a per-user directory]
    #[arg(long, conflicts_with = "device")]
    dir: Option<PathBuf>,
    /// Time between updates
    #[arg(long, value_name = "TIME", default_value = "1s")]
    interval: TimeSpan,
    /// Stop after this many updates
    #[arg(long, short, value_name = "N")]
    count: Option<u64>,
}

struct Update {
    heading: String,
    functions: Vec<FunctionStats>,
    violations: Vec<String>,
}

/// Returns the statistics for the interval since its previous call.
type Sampler = Box<dyn FnMut() -> Result<Update>>;

fn create_emulator_sampler(mut control: Control, target: Option<FunctionSelector>) -> Result<Sampler> {
    let (mut previous, mut previous_time) = (control.status()?, Instant::now());
    Ok(Box::new(move || {
        let status = control.status()?;
        let seconds = std::mem::replace(&mut previous_time, Instant::now()).elapsed().as_secs_f64();
        let queues: Vec<(FunctionId, Vec<QueueStatus>)> =
            control.send_request(&Request::Queues { target, entries: 0 })?;
        let queues = BTreeMap::from_iter(queues);
        let previous_functions: BTreeMap<_, _> =
            previous.functions.iter().map(|function| (function.id, function)).collect();
        let to_stats = |current: &FunctionStatus| {
            let (previous, queues) = (previous_functions.get(&current.id).copied(), queues.get(&current.id)?);
            Some(FunctionStats::from_emulated_function(current, previous, seconds, queues))
        };
        let is_selected = |id| target.is_none_or(|target| target.matches(id));
        let latest = status.violations.iter().rev().filter(|violation| is_selected(violation.function));
        let (nodes, function_count, violation_count) =
            (status.nodes, status.functions.len(), status.total(Counter::Violations));
        let update = Update {
            heading: format!(
                "NICs: {nodes}   functions in use: {function_count}   rule violations: {violation_count}"
            ),
            functions: status.functions.iter().filter_map(to_stats).collect(),
            violations: latest.take(MAX_VIOLATIONS_SHOWN).map(ToString::to_string).collect(),
        };
        previous = status;
        Ok(update)
    }))
}

fn create_physical_sampler(address: PciAddress) -> Result<Sampler> {
    let mut previous = PublishedStats::query(address)?;
    Ok(Box::new(move || {
        let current = PublishedStats::query(address)?;
        let pairs = current.iter().zip(&previous).enumerate();
        let functions = pairs
            .map(|(queue, (current, previous))| FunctionStats::from_physical_queue(queue, current, previous))
            .collect();
        previous = current;
        Ok(Update { heading: format!("{address} (driver counters)"), functions, violations: Vec::new() })
    }))
}

pub(crate) fn run(args: Args, reporter: Reporter) -> Result<()> {
    if args.interval.0 < MIN_INTERVAL {
        return Err(CommandError::invalid_input(format!(
            "--interval is {}; the minimum is {}",
            args.interval,
            TimeSpan(MIN_INTERVAL)
        )));
    }
    let mut sampler = match &args.device {
        Some(DeviceName::Pci(address)) => create_physical_sampler(*address)?,
        Some(device) => {
            let (control, target) = connect_control(device)?;
            create_emulator_sampler(control, Some(target))?
        }
        None => {
            let socket_directory = args.dir.map_or_else(default_socket_directory, Ok)?;
            create_emulator_sampler(Control::connect(&socket_directory)?, None)?
        }
    };
    let keyboard = Keyboard::open()?;
    for _ in 0..args.count.unwrap_or(u64::MAX) {
        match &keyboard {
            Some(keyboard) if keyboard.wait_for_quit(args.interval.0)? => break,
            Some(_) => {}
            None => std::thread::sleep(args.interval.0),
        }
        let Update { heading, functions, violations } = sampler()?;
        if reporter.json {
            functions.iter().try_for_each(|function| reporter.print_json(function))?;
        } else {
            screen::draw_screen(&screen::format_screen(heading, &functions, violations))?;
        }
    }
    Ok(())
}
