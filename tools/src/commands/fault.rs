//! `lanai fault`: injects a fault into a running firmware process.

use std::io::{self, Write};

use lanai_driver::DeviceName;
use lanai_firmware::Fault;
use lanai_firmware::fault::InjectionResult;
use serde_json::json;

use crate::control::connect_control;
use crate::error::{CommandError, Result};
use crate::report::Reporter;

const HELP: &str = "\
Link faults, which persist until they are cleared:
  loss P, corruption P, duplication P, reordering P    P is a probability, such as 1% or 0.01
  delay T                                              T is a duration, such as 2ms
  link-down, link-up
Device faults:
  fail-command [NAME]      The next firmware command, or the next one named NAME, fails
  ignore-command [NAME]    That command gets no reply
  stuck-send               Transmission hangs until the driver resets the NIC
  lost-interrupt           The next interrupt is dropped
  spurious-interrupt       An interrupt is raised without an event
  dma-fault                The next DMA is aborted, and the function stops
  reboot                   An SRAM parity error reboots the NIC
  remove                   The NIC is removed without warning
`clear` restores the link and cancels the faults that have not triggered yet.

Examples:
  lanai fault nic0 loss 1%
  lanai fault nic0 fail-command up
  lanai fault nic1.0 reboot";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub(crate) struct Args {
    /// Emulated NIC (nic0) or PCI function (nic0.2)
    device: DeviceName,
    /// Fault to inject, followed by its argument if it has one
    #[arg(required = true)]
    fault: Vec<String>,
}

pub(crate) fn run(args: Args, reporter: Reporter) -> Result<()> {
    let fault: Fault = args.fault.join(" ").parse().map_err(CommandError::invalid_input)?;
    let (mut control, target) = connect_control(&args.device)?;
    let affected = match control.inject(target, fault)? {
        InjectionResult::Link => format!("the link of nic{}", target.nic),
        InjectionResult::Functions(ids) => ids.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "),
        InjectionResult::Waiting => format!("the next driver of {target}"),
    };
    if reporter.json {
        return Ok(reporter.print_json(&json!({ "name": "fault", "value": fault, "strikes": affected }))?);
    }
    Ok(writeln!(io::stdout(), "{affected}: {fault}")?)
}
