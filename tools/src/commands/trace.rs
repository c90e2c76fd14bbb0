//! `lanai trace`: prints the interactions between a driver and its emulated NIC as they occur.

use std::io::{self, Write};

use lanai_driver::DeviceName;
use lanai_firmware::trace::{StreamKind, TraceCategory, TraceEvent, TraceRecord};
use serde_json::json;

use crate::error::Result;
use crate::recording::Recording;
use crate::report::Reporter;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  lanai trace nic0\n  lanai trace nic0.1 --only command,fault")]
pub(crate) struct Args {
    /// Emulated NIC (nic0) or PCI function (nic0.2). The driver may start later
    device: DeviceName,
    /// Show only these categories: pci, map, register, command, doorbell, ring, dma, interrupt, fault, log, tlp,
    /// instruction
    #[arg(long, value_name = "CATEGORIES", value_delimiter = ',')]
    only: Vec<TraceCategory>,
    /// Also show each instruction that the firmware executes (z8e)
    #[arg(long)]
    instructions: bool,
    /// Stop after this many lines
    #[arg(long, short, value_name = "N")]
    count: Option<u64>,
}

pub(crate) fn run(args: Args, reporter: Reporter) -> Result<()> {
    let has_instructions = args.instructions || args.only.contains(&TraceCategory::Instruction);
    let kind = if has_instructions { StreamKind::Instructions } else { StreamKind::Trace };
    let recording = Recording::start(&args.device, kind)?;
    eprintln!("tracing {}; Ctrl-C stops", args.device);
    let mut start = None;
    let mut print = |output: &mut dyn Write, TraceRecord { nanos, function, event }| {
        let TraceEvent::Traced(category, text) = event else { return Ok(false) };
        if !args.only.is_empty() && !args.only.contains(&category) {
            return Ok(false);
        }
        let seconds = nanos.saturating_sub(*start.get_or_insert(nanos)) as f64 / 1e9;
        if reporter.json {
            let line = json!({ "seconds": seconds, "function": function.to_string(), "name": category, "value": text });
            writeln!(output, "{line}")?;
        } else {
            writeln!(output, "{seconds:>11.6} {function:<8} {category:<9} {text}")?;
        }
        Ok(true)
    };
    let stats = recording.write_to(&mut io::BufWriter::new(io::stdout()), args.count, &mut print)?;
    if stats.dropped_count > 0 {
        eprintln!("{} trace events were dropped because the trace buffer was full", stats.dropped_count);
    }
    Ok(())
}
