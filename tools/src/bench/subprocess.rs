//! Runs a benchmark in another `lanai` process.

use std::env;
use std::process::{Command, Stdio};

use super::benchmark::Benchmark;
use super::options::Options;
use crate::error::{CommandError, Result};
use crate::report::Row;

/// The environment variable from which the C libraries take their transport backend.
const TRANSPORT_VARIABLE: &str = "LANAI_TRANSPORT";

/// Returns a command that runs `benchmark` with the size and the flags of `options`.
pub(crate) fn build_command(benchmark: Benchmark, options: &Options) -> Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.arg("bench").arg(benchmark.to_string()).stdin(Stdio::null());
    command.args(options.size.map(|size| format!("--size={size}")));
    command.args(options.enabled_flags().map(|flag| format!("--{flag}")));
    Ok(command)
}

/// Calls `measure` in a process whose `LANAI_TRANSPORT` agrees with `--on-host`.
///
/// That is this process if possible, and otherwise a child, because changing the environment is not thread-safe.
pub(crate) fn run_with_transport_variable(
    benchmark: Benchmark,
    options: &Options,
    measure: &dyn Fn() -> Result<Vec<Row>>,
) -> Result<Vec<Row>> {
    let transport = if options.on_host { "host" } else { "" };
    if env::var_os(TRANSPORT_VARIABLE).unwrap_or_default() == transport {
        return measure();
    }
    let mut command = build_command(benchmark, options)?;
    command.arg("--json").arg(format!("--seconds={}", options.seconds.as_secs_f64()));
    command.args(options.devices.iter().map(|device| format!("--devices={device}")));
    command.args(options.model.map(|model| format!("--model={model}")));
    command.args(options.firmware.iter().flat_map(|path| ["--firmware".as_ref(), path.as_os_str()]));
    let output = command.env(TRANSPORT_VARIABLE, transport).stderr(Stdio::inherit()).output()?;
    let failure = format!("the benchmark process failed: {}", output.status);
    match output.status.code() {
        Some(0) => {
            let rows: serde_json::Result<_> =
                String::from_utf8_lossy(&output.stdout).lines().map(serde_json::from_str).collect();
            rows.map_err(|_| CommandError::failed("the benchmark process printed an invalid row"))
        }
        Some(2) => Err(CommandError::InvalidInput(failure)),
        _ => Err(CommandError::Failed(failure)),
    }
}
