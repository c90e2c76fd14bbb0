//! `lanai selftest`: runs the self-test stages, each with a timeout, and reports their results.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::PossibleValuesParser;
use lanai_driver::{Config, DeviceName};

use crate::error::{CommandError, Result};
use crate::report::{Reporter, Row};
use crate::selftest::{self, Fixture, STAGES, StageError, StageReport, junit};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  lanai selftest nic0 --peer nic1\n  \
    lanai selftest 03:00.0 --peer 03:00.1 --mtu 9000 --junit selftest.xml")]
pub(crate) struct Args {
    /// PCI address, emulated NIC (nic0) or socket path
    device: DeviceName,
    /// Second device on the same network [default for an emulated NIC: another of its functions]
    #[arg(long, value_name = "DEVICE")]
    peer: Option<DeviceName>,
    /// Maximum frame payload to test
    #[arg(long, value_name = "BYTES", default_value_t = 1500, value_parser = clap::value_parser!(u16).range(576..=9000))]
    mtu: u16,
    /// Run only these stages
    #[arg(long, value_name = "STAGE", value_delimiter = ',', ignore_case = true,
        value_parser = PossibleValuesParser::new(STAGES.iter().map(|stage| stage.name)))]
    only: Vec<String>,
    /// Timeout for each stage
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    deadline: u32,
    /// Also write the results as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
}

pub(crate) fn run(args: Args, reporter: Reporter) -> Result<()> {
    let create_file = |path: &PathBuf| {
        File::create(path)
            .map_err(|error| CommandError::InvalidInput(format!("cannot write {}: {error}", path.display())))
    };
    let junit_file = args.junit.as_ref().map(create_file).transpose()?;
    let is_emulated = args.device.resolve_emulated().map_err(CommandError::failed)?.is_some();
    let peer = args.peer.clone().or_else(|| is_emulated.then(|| args.device.clone()));
    let (device, config) = (args.device.clone(), Config { mtu: args.mtu.into(), ..Config::default() });
    let is_selected =
        |name: &str| args.only.is_empty() || args.only.iter().any(|only| only.eq_ignore_ascii_case(name));
    let stages = STAGES.iter().filter(|stage| is_selected(stage.name));

    let open = move || Fixture::open(&device, peer.as_ref(), config);
    let timeout = Duration::from_secs(args.deadline.into());
    let reports =
        selftest::run_stages(open, stages, timeout, |stage_report| print_report(stage_report, reporter))?;
    if let Some(file) = junit_file {
        junit::write_report(file, &args.device.to_string(), &reports)?;
    }
    let to_error = |stage_report: &StageReport| match &stage_report.result {
        Err(StageError::Failed(cause)) => {
            Some(CommandError::Failed(format!("stage {} failed: {cause}", stage_report.stage)))
        }
        _ => None,
    };
    reports.iter().find_map(to_error).map_or(Ok(()), Err)
}

fn print_report(stage_report: &StageReport, reporter: Reporter) -> io::Result<()> {
    let (result, detail) = match &stage_report.result {
        Ok(detail) => ("passed", detail),
        Err(StageError::Skipped(reason)) => ("skipped", reason),
        Err(StageError::Failed(cause)) => ("failed", cause),
    };
    let seconds = stage_report.duration.as_secs_f64();
    if reporter.json {
        return reporter.print_row(
            &Row::new(stage_report.stage, seconds, "s").with("result", result).with("detail", &**detail),
        );
    }
    writeln!(io::stdout(), "{result:<9}{:<12}{seconds:>6.2} s  {detail}", stage_report.stage)
}
