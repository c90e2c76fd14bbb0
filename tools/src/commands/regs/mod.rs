//! `lanai regs`: decodes, reads and writes the registers and rings of a NIC.

mod access;
mod batch;
mod location;
mod overview;
mod session;
mod table;

use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal};
use std::path::{Path, PathBuf};

use access::RegisterAccess;
use lanai_driver::DeviceName;
pub(super) use location::parse_number;
use session::Session;

use super::properties::print_properties;
use crate::error::{CommandError, Result};
use crate::report::Reporter;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  lanai regs nic0.0 --entries 8
  lanai regs 03:00.0 --list RDT
  lanai regs 03:00.0 --read STATUS
  lanai regs 03:00.0 --read 0x1dfe00 --words 16
  lanai regs nic0.0 --write 0x4c0=75 --big-endian
  lanai regs 03:00.0 --batch bring-up.regs

A LOCATION is a register name (CTRL, RDT[3]), an offset in --bar (0x40), or an offset in another address space
(bar2:0x40, config:4). A suffix selects the width in bits and the byte order: 0x14/8, 0x40/32be.")]
pub(crate) struct Args {
    /// PCI address, emulated NIC (nic0 selects its first function in use) or function (nic0.2)
    device: DeviceName,
    /// Number of entries to decode in each ring
    #[arg(long, value_name = "N", default_value_t = 2)]
    entries: usize,
    /// Print the named registers, or those whose name contains PATTERN, instead of the overview
    #[arg(long, value_name = "PATTERN", num_args = 0..=1, default_missing_value = "")]
    list: Option<String>,
    /// Print the value at this location instead of the overview
    #[arg(long, value_name = "LOCATION")]
    read: Vec<String>,
    /// Number of consecutive values to read
    #[arg(long, value_name = "N", default_value_t = 1, requires = "read")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=i64::from(batch::MAX_READ_COUNT)))]
    words: u16,
    /// Write a value before any read, even if a driver is using the function
    #[arg(long, value_name = "LOCATION=VALUE", value_parser = parse_assignment)]
    write: Vec<(String, u64)>,
    /// Open the device, and execute the commands in FILE or from standard input: read, write, set, clear, wait, list,
    /// dma, sleep, reset
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "-")]
    #[arg(conflicts_with_all = ["list", "read", "write", "entries"])]
    batch: Option<PathBuf>,
    /// Index of the BAR to which a plain offset refers
    #[arg(long, default_value_t = 0, value_parser = clap::value_parser!(u8).range(..6))]
    bar: u8,
    /// Interpret the values at offsets as big-endian, as the Myri-10G does, instead of little-endian
    #[arg(long)]
    big_endian: bool,
}

fn parse_assignment(text: &str) -> Result<(String, u64)> {
    let (location, value) =
        text.split_once('=').ok_or(CommandError::invalid_input("expected LOCATION=VALUE"))?;
    Ok((location.into(), parse_number(value)?))
}

fn run_batch(args: &Args, path: &Path, reporter: Reporter) -> Result<()> {
    let is_stdin = path.as_os_str() == "-";
    let mut input: Box<dyn BufRead> = if is_stdin {
        Box::new(io::stdin().lock())
    } else {
        let file = File::open(path)
            .map_err(|error| CommandError::invalid_input(format!("{}: {error}", path.display())));
        Box::new(BufReader::new(file?))
    };
    let access = match args.device {
        DeviceName::Function(..) => RegisterAccess::attach(&args.device)?,
        _ => RegisterAccess::open(&args.device)?,
    };
    let mut session = Session::new(access, args.bar, args.big_endian, reporter)?;
    batch::execute_lines(&mut session, &mut input, is_stdin && io::stdin().is_terminal())
}

pub(crate) fn run(args: Args, reporter: Reporter) -> Result<()> {
    if let Some(path) = &args.batch {
        return run_batch(&args, path, reporter);
    }
    let mut access = RegisterAccess::attach(&args.device)?;
    if args.write.is_empty() && args.read.is_empty() && args.list.is_none() {
        return print_properties(overview::describe_function(&mut access, args.entries)?, reporter);
    }
    if !args.write.is_empty()
        && matches!(&access, RegisterAccess::Emulated(function) if !function.is_in_use())
    {
        return Err(CommandError::invalid_input(format!(
            "cannot write to {}: no driver is using it, so the write would be discarded; --batch keeps it open",
            args.device
        )));
    }
    let mut session = Session::new(access, args.bar, args.big_endian, reporter)?;
    // Every operand is validated before the first write.
    let parse_write = |(text, value): &(String, u64)| {
        let location = session.parse_location(text)?;
        location.encode_value(*value).map(|_| (location, *value))
    };
    let writes = args.write.iter().map(parse_write).collect::<Result<Vec<_>>>()?;
    let reads = args.read.iter().map(|text| session.parse_location(text)).collect::<Result<Vec<_>>>()?;
    writes.iter().try_for_each(|(location, value)| session.write_values(location, &[*value]))?;
    reads.iter().try_for_each(|location| session.print_values(location, args.words.into()))?;
    args.list.map_or(Ok(()), |pattern| session.list_registers(&pattern))
}
