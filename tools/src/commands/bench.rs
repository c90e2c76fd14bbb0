//! `lanai bench`: runs one benchmark, or the standard set.

use clap::Parser;

use crate::bench::{Benchmark, Options, STANDARD_SET};
use crate::error::{CommandError, Result};
use crate::report::{Reporter, Row};

#[derive(Parser)]
#[command(after_help = "Example:\n  lanai bench eth-rate --size 1500")]
pub(crate) struct Args {
    /// Benchmark to run [default: the standard set]
    name: Option<Benchmark>,
    #[command(flatten)]
    options: Options,
}

pub(crate) fn run(args: Args, reporter: Reporter) -> Result<()> {
    if let Some(benchmark) = args.name {
        return Ok(benchmark.run(&args.options)?.iter().try_for_each(|row| reporter.print_row(row))?);
    }
    if let Some(name) = args.options.size.map(|_| "size").or_else(|| args.options.specified_options().next())
    {
        return Err(CommandError::invalid_input(format!(
            "--{name} needs a benchmark name; the standard set takes only --seconds, --devices, --model and --firmware"
        )));
    }
    for command_line in STANDARD_SET {
        reporter.print_row(&measure_primary_row(command_line, &args.options)?)?;
    }
    Ok(())
}

/// Runs the benchmark that `command_line` specifies, and returns its first row. The duration comes from
/// `base_options`, as do the devices if the benchmark uses two NICs.
pub(crate) fn measure_primary_row(command_line: &str, base_options: &Options) -> Result<Row> {
    let args = Args::try_parse_from(["bench"].into_iter().chain(command_line.split(' ')))
        .map_err(CommandError::invalid_input)?;
    let devices = if args.options.nics == 2 { base_options.devices.clone() } else { Vec::new() };
    let (model, firmware) = (base_options.model, base_options.firmware.clone());
    let options = Options { seconds: base_options.seconds, devices, model, firmware, ..args.options };
    let rows = args.name.map_or(Ok(Vec::new()), |name| name.run(&options))?;
    rows.into_iter()
        .next()
        .ok_or_else(|| CommandError::failed(format!("`{command_line}` produced no result")))
}
