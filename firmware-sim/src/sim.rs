//! The `lanai sim` command as a library, so that a custom device model is served with the same options.
//!
//! ```no_run
//! use lanai_firmware::{Myri10g, sim::serve_model};
//!
//! fn main() -> std::process::ExitCode {
//!     serve_model(|params| Ok(Box::new(Myri10g::new(params)?)))
//! }
//! ```

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::thread;

use clap::{Args, FromArgMatches};
use lanai_hal::socket_directory::default_socket_directory;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::cluster::{Clock, Cluster, ClusterError, Model};
use crate::device::{DeviceModel, DeviceParams};
use crate::emulator::Firmware;
use crate::server::{Server, ServerError, Tap, TapError};
use crate::stats::{Counter, Status};
use crate::violation::Violation;

/// The reason why a firmware process did not start, or ended with a failure.
#[derive(Debug, thiserror::Error)]
pub enum SimError {
    /// The cluster is invalid.
    #[error(transparent)]
    Cluster(#[from] ClusterError),
    /// The cluster has the `virtual` clock.
    #[error("clock is \"virtual\", but other processes cannot run in virtual time; set clock = \"paced\"")]
    VirtualClock,
    /// The default socket directory is unusable.
    #[error(transparent)]
    Directory(lanai_hal::Error),
    /// The TAP interface cannot be opened.
    #[error(transparent)]
    Tap(#[from] TapError),
    /// The server cannot start.
    #[error(transparent)]
    Server(#[from] ServerError),
    /// A thread or a signal handler cannot be installed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// A driver violated a rule in strict mode.
    #[error("rule violations: {count}; the last was {last}")]
    Violations {
        /// The number of violations.
        count: u64,
        /// The most recent violation.
        last: Violation,
    },
}

impl SimError {
    /// Returns whether an argument or an input file is the cause, for which the exit code is 2 instead of 1.
    pub fn is_invalid_input(&self) -> bool {
        match self {
            SimError::Server(error) => {
                matches!(error, ServerError::PathTooLong(_) | ServerError::Path { .. })
            }
            SimError::Io(_) | SimError::Violations { .. } => false,
            _ => true,
        }
    }
}

/// The options that `lanai sim` and `lanai exec` share.
#[derive(Args)]
#[command(about = None, long_about = None)]
pub struct Emulation {
    /// Cluster file [default: all NICs on one switch]
    #[arg(value_name = "CLUSTER.toml")]
    cluster: Option<PathBuf>,
    /// Number of NICs, overriding the cluster file
    #[arg(long, value_name = "N")]
    nodes: Option<usize>,
    /// Device model, overriding the cluster file's top-level key [default: myri10g]
    #[arg(long, ignore_case = true)]
    model: Option<Model>,
    /// Firmware image for the z8e model [default: the installed image]
    #[arg(long, value_name = "FILE")]
    firmware: Option<PathBuf>,
    /// Enable the expensive driver checks, and exit with code 1 if a driver violated a rule
    #[arg(long)]
    strict: bool,
    /// Connect the switch to the host through this TAP interface
    #[arg(long, value_name = "NAME")]
    tap: Option<String>,
}

impl Emulation {
    /// Returns the configured cluster, which has `default_node_count` nodes unless a file or `--nodes` is given.
    ///
    /// # Errors
    ///
    /// Fails if the cluster file is invalid or selects virtual time.
    pub fn build_cluster(&self, default_node_count: usize) -> Result<Cluster, SimError> {
        let loaded = self.cluster.as_ref().map(Cluster::load).transpose()?;
        let mut cluster = loaded.unwrap_or_else(|| Cluster::new(default_node_count));
        cluster.nodes = self.nodes.unwrap_or(cluster.nodes);
        cluster.model = self.model.unwrap_or(cluster.model);
        cluster.firmware = self.firmware.clone().or(cluster.firmware);
        cluster.strict |= self.strict;
        if cluster.clock == Clock::Virtual { Err(SimError::VirtualClock) } else { Ok(cluster) }
    }

    /// Builds the firmware for `cluster` and binds its sockets in `socket_directory`.
    ///
    /// # Errors
    ///
    /// Fails if [`Firmware::new`], [`Tap::open`] or [`Server::bind`] does.
    pub fn bind_server(&self, cluster: &Cluster, socket_directory: &Path) -> Result<Server, SimError> {
        self.bind_firmware(Firmware::new(cluster)?, socket_directory)
    }

    fn bind_firmware(&self, firmware: Firmware, socket_directory: &Path) -> Result<Server, SimError> {
        let tap = self.tap.as_deref().map(Tap::open).transpose()?;
        let mut server = Server::bind(firmware, socket_directory)?;
        tap.map_or(Ok(()), |tap| server.attach(tap))?;
        Ok(server)
    }
}

/// Checks the final `status` of an emulator of `cluster`.
///
/// # Errors
///
/// Fails if `cluster` is strict and `status` contains a violation.
pub fn check_violations(cluster: &Cluster, status: &Status) -> Result<(), SimError> {
    let last = status.violations.last().filter(|_| cluster.strict).cloned();
    last.map_or(Ok(()), |last| Err(SimError::Violations { count: status.total(Counter::Violations), last }))
}

/// The options of `lanai sim`.
#[derive(Args)]
#[command(about = None, long_about = None)]
pub struct SimOptions {
    #[command(flatten)]
    emulation: Emulation,
    /// Socket directory [default: $LANAI_DIR, or a per-user directory]
    #[arg(long)]
    dir: Option<PathBuf>,
}

impl SimOptions {
    /// Serves the emulator that `create_firmware` builds, until SIGINT, SIGTERM or SIGHUP.
    ///
    /// # Errors
    ///
    /// Fails if the server cannot start, or if [`check_violations`] does.
    pub fn run(
        self,
        create_firmware: impl FnOnce(&Cluster) -> Result<Firmware, ClusterError>,
    ) -> Result<(), SimError> {
        let cluster = self.emulation.build_cluster(Cluster::default().nodes)?;
        let directory = self.dir.map_or_else(default_socket_directory, Ok).map_err(SimError::Directory)?;
        let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP])?;
        let server = self.emulation.bind_firmware(create_firmware(&cluster)?, &directory)?;
        let handle = server.handle();
        thread::Builder::new().name("signals".into()).spawn(move || {
            signals.forever().next();
            handle.stop();
        })?;
        let nics = match cluster.nodes {
            1 => "nic0".into(),
            nodes => format!("nic0 to nic{}", nodes - 1),
        };
        print_line(format!(
            "serving {nics} in {} on the {} clock; Ctrl-C stops",
            directory.display(),
            cluster.clock
        ));
        check_violations(&cluster, &server.run())
    }
}

/// Writes `line` to standard error in one call. Unlike `eprintln!`, this does not panic if the write fails.
fn print_line(line: String) {
    _ = io::stderr().write_all((line + "\n").as_bytes());
}

/// Runs `lanai sim` with this process's arguments and the device models of `factory`, and returns its exit code.
///
/// `--model` is rejected, but `[[nic]]` tables in the cluster file can select built-in models for single nodes. The log
/// goes to standard error, at the level in `LANAI_LOG`, unless the program has installed a logger.
pub fn serve_model(
    factory: impl Fn(DeviceParams) -> lanai_hal::Result<Box<dyn DeviceModel>> + Send + 'static,
) -> ExitCode {
    _ = env_logger::try_init_from_env(env_logger::Env::new().filter_or("LANAI_LOG", "warn"));
    let reject =
        |_: &str| Err::<Model, _>("this program serves its own model; a [[nic]] table can select another");
    let command = SimOptions::augment_args(clap::Command::new("sim"))
        .about("Serve emulated NICs over vfio-user")
        .mut_arg("model", |argument| argument.hide(true).value_parser(reject));
    let options = SimOptions::from_arg_matches(&command.get_matches()).unwrap_or_else(|error| error.exit());
    let Err(error) = options.run(|cluster| Firmware::with_model(cluster, factory)) else {
        return ExitCode::SUCCESS;
    };
    print_line(format!("lanai: {error}"));
    ExitCode::from(if error.is_invalid_input() { 2 } else { 1 })
}
