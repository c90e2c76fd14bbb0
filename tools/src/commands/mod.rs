//! The command-line parser, and one module for each subcommand with its `Args` and `run`.

mod bench;
mod bind;
mod capture;
mod completions;
mod demo;
mod doctor;
mod emulated_function;
mod ethernet;
mod exec;
mod fault;
mod firmware;
mod info;
mod list;
mod map;
mod ping;
mod predict;
mod properties;
mod regs;
mod selftest;
mod sim;
mod sockets;
mod study;
mod top;
mod trace;
mod traffic;

use clap::{CommandFactory, FromArgMatches};

use crate::error::Result;
use crate::report::Reporter;

/// The headings of `lanai --help`, each with its subcommands.
const COMMAND_GROUPS: &[(&str, &[&str])] = &[
    ("Run emulated NICs", &["demo", "sim", "exec", "fault"]),
    ("Set up physical NICs", &["list", "doctor", "bind", "unbind"]),
    ("Inspect and debug", &["info", "regs", "top", "trace", "capture", "map", "firmware"]),
    ("Move Ethernet frames", &["send", "receive", "forward"]),
    ("Test and measure", &["selftest", "ping", "bench"]),
    ("Simulate and predict", &["traffic", "predict", "study"]),
    ("Shell integration", &["completions"]),
];

/// A kernel-bypass NIC driver, with emulated NICs, firmware and network.
#[derive(clap::Parser)]
#[command(name = "lanai", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON object per line instead of a table
    #[arg(long, global = true)]
    json: bool,
}

/// Returns the argument parser, with a help template that lists the subcommands by [`COMMAND_GROUPS`].
fn build_parser() -> clap::Command {
    let parser = Cli::command();
    let (header, literal) = (*parser.get_styles().get_header(), *parser.get_styles().get_literal());
    let mut template = String::from("{about-with-newline}\n{usage-heading} {usage}\n");
    for (heading, names) in COMMAND_GROUPS {
        template += &format!("\n{header}{heading}:{header:#}\n");
        for subcommand in names.iter().filter_map(|name| parser.find_subcommand(name)) {
            let (name, about) = (subcommand.get_name(), subcommand.get_about().cloned().unwrap_or_default());
            template += &format!("  {literal}{name:<13}{literal:#}{about}\n");
        }
    }
    template += &format!("\n{header}Options:{header:#}\n{{options}}\n\n");
    template += "Run `lanai COMMAND --help` for the options of a command and an example.";
    parser.help_template(template)
}

#[derive(clap::Subcommand)]
enum Command {
    /// Run the firmware process, which serves emulated NICs until it is stopped
    Sim(sim::Args),
    /// Run a program, such as mpirun or a VFIO driver, on emulated NICs
    Exec(exec::Args),
    /// Start two emulated NICs and measure verified traffic between them
    #[command(after_help = "Example:\n  lanai demo")]
    Demo,
    /// Measure packet rate, message rate, bandwidth and latency
    Bench(bench::Args),
    /// List physical and emulated NICs
    List(list::Args),
    /// Diagnose why a NIC cannot be opened, and print the fix
    Doctor(doctor::Args),
    /// Bind NICs to vfio-pci, for use from user space
    Bind(bind::BindArgs),
    /// Restore the previous kernel driver of NICs
    #[command(after_help = "Example:\n  sudo lanai unbind 03:00.0")]
    Unbind(bind::DeviceArgs),
    /// Show the BARs, capabilities, link and error status of a PCI function
    Info(info::Args),
    /// Test a device and its driver in stages
    Selftest(selftest::Args),
    /// Send generated frames, or replay a capture file
    Send(ethernet::send::Args),
    /// Count, print or capture the frames that a NIC receives
    Receive(ethernet::receive::Args),
    /// Forward frames between two NICs without copying them
    Forward(ethernet::forward::Args),
    /// Measure the round-trip time to another node's transport
    Ping(ping::Args),
    /// Decode the registers and rings of a NIC, or read and write its BARs
    Regs(regs::Args),
    /// Trace the commands, doorbells, descriptors and DMA of an emulated NIC
    Trace(trace::Args),
    /// Monitor rates, queue depths and drops
    Top(top::Args),
    /// Capture the frames on an emulated link in pcapng format
    Capture(capture::Args),
    /// Inspect or disassemble LANai firmware
    Firmware(firmware::Args),
    /// Inject a fault into an emulated NIC or its link
    Fault(fault::Args),
    /// Discover the network topology, and install routes that avoid failed links
    Map(map::Args),
    /// Fit a delay model to measurements, and predict message delays
    Predict(predict::Args),
    /// Reproduce a published experiment as tables, plots and a summary
    Study(study::Args),
    /// Simulate synthetic traffic on a network in virtual time
    Traffic(traffic::Args),
    /// Print a shell completion script
    Completions(completions::Args),
}

/// Parses the process's arguments and runs their subcommand. Exits after `--help` or `--version`, and with code 2 on
/// a usage error.
pub(crate) fn run_command_line() -> Result<()> {
    let cli = Cli::from_arg_matches(&build_parser().get_matches()).unwrap_or_else(|error| error.exit());
    let reporter = Reporter { json: cli.json };
    match cli.command {
        Command::Demo => demo::run(reporter),
        Command::Bench(args) => bench::run(args, reporter),
        Command::List(args) => list::run(args, reporter),
        Command::Doctor(args) => doctor::run(args, reporter),
        Command::Bind(args) => bind::bind(args),
        Command::Unbind(args) => bind::unbind(args),
        Command::Info(args) => info::run(args, reporter),
        Command::Selftest(args) => selftest::run(args, reporter),
        Command::Send(args) => ethernet::send::run(args, reporter),
        Command::Receive(args) => ethernet::receive::run(args, reporter),
        Command::Forward(args) => ethernet::forward::run(args, reporter),
        Command::Ping(args) => ping::run(args, reporter),
        Command::Regs(args) => regs::run(args, reporter),
        Command::Trace(args) => trace::run(args, reporter),
        Command::Top(args) => top::run(args, reporter),
        Command::Capture(args) => capture::run(args),
        Command::Completions(args) => completions::run(args, build_parser()),
        Command::Fault(args) => fault::run(args, reporter),
        Command::Firmware(args) => firmware::run(args, reporter),
        Command::Map(args) => map::run(args, reporter),
        Command::Predict(args) => predict::run(args, reporter),
        Command::Sim(args) => sim::run(args),
        Command::Exec(args) => exec::run(args),
        Command::Study(args) => study::run(args, reporter),
        Command::Traffic(args) => traffic::run(args, reporter),
    }
}
