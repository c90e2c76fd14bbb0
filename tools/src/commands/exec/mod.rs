//! `lanai exec`: runs a command with a firmware process, and with the libfabric provider or the VFIO preload library.

mod sysfs_tree;
mod vfio;

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};
use std::{env, thread};

use lanai_driver::DeviceName;
use lanai_firmware::sim::{Emulation, check_violations};
use lanai_hal::socket_directory::nic_socket_name;
use rustix::process::{Pid, Resource, Signal, getrlimit, kill_process, setrlimit};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use crate::error::{CommandError, Result};

/// Enough NICs to give each rank of a typical job its own. An unused NIC costs only a listening socket.
const DEFAULT_NODE_COUNT: usize = 64;
/// With `--vfio`, a program such as DPDK opens every NIC that it finds.
const DEFAULT_VFIO_NODE_COUNT: usize = 2;

/// Restricts libfabric, Open MPI and MPICH to the lanai provider, so that no message bypasses the NICs.
const FORCED_ENVIRONMENT: [(&str, &str); 9] = [
    ("FI_PROVIDER", "lanai"),
    ("OMPI_MCA_pml", "cm"),
    ("OMPI_MCA_mtl", "ofi"),
    ("OMPI_MCA_mtl_ofi_provider_include", "lanai"),
    ("OMPI_MCA_btl", "self"),
    ("OMPI_MCA_osc", "^sm,ucx,rdma"),
    ("OMPI_MCA_coll", "^sm,hcoll,ucc"),
    ("MPIR_CVAR_CH4_NETMOD", "ofi"),
    ("MPIR_CVAR_NOLOCAL", "1"),
];

/// Variables that are set only if they are absent from the environment.
const DEFAULT_ENVIRONMENT: [(&str, &str); 2] = [
    // Allows more ranks than cores.
    ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
    // The provider yields the CPU when necessary. Open MPI would yield again after each empty poll.
    ("OMPI_MCA_mpi_yield_when_idle", "0"),
];

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  lanai exec -- mpirun -np 4 ./app\n  \
    lanai exec docs/clusters/two-sites.toml -- mpirun -np 4 ./app\n  \
    mpirun -H left,right lanai exec --device 0000:03:00.0 -- ./app\n  \
    lanai exec --vfio --model ixgbe --strict -- dpdk-testpmd --no-huge -m 256 -- -i --total-num-mbufs 8192\n\n\
    The default cluster has 64 NICs, or 2 with --vfio. Rank N uses NIC N modulo the number of NICs.")]
pub(crate) struct Args {
    #[command(flatten)]
    emulation: Emulation,
    /// Present the NICs as kernel VFIO devices, whose PCI addresses are in $LANAI_PCI_DEVICES
    #[arg(long)]
    vfio: bool,
    /// Use these NICs instead of starting a firmware process; ranks take them round-robin
    #[arg(long, value_name = "DEVICE,...", value_delimiter = ',', conflicts_with_all = ["Emulation", "counters"])]
    device: Vec<DeviceName>,
    /// Print the NIC counters to standard error on exit
    #[arg(long)]
    counters: bool,
    /// Program to run, and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]);
    let preload_library = if args.vfio {
        vfio::check_dynamically_linked(&args.command[0])?;
        Some(vfio::find_library()?)
    } else {
        select_provider(&mut command);
        None
    };
    let to_spawn_error = |error: io::Error| {
        let reason = format!("cannot run {}: {error}", args.command[0].display());
        match error.kind() {
            ErrorKind::NotFound | ErrorKind::PermissionDenied => CommandError::InvalidInput(reason),
            _ => CommandError::Failed(reason),
        }
    };
    if let Some(first) = args.device.first().filter(|_| !args.vfio) {
        let devices: Vec<_> = args.device.iter().map(DeviceName::to_string).collect();
        command.env("FI_LANAI_DEVICE", devices.join(",")).env("LANAI_DEVICE", first.to_string());
        return Err(to_spawn_error(command.exec()));
    }

    preserve_file_limit(&mut command);
    let signals = SignalsInfo::new([SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2])?;
    let directory = tempfile::Builder::new().prefix("lanai-").tempdir()?;
    let run_child = |mut command: Command, devices: &[DeviceName]| -> Result<ExitStatus> {
        if let Some(library) = &preload_library {
            vfio::prepare_command(&mut command, library, devices, directory.path())?;
        }
        Ok(forward_signals(command.spawn().map_err(to_spawn_error)?, signals)?)
    };
    let (exit_status, violations) = if args.device.is_empty() {
        let cluster = args.emulation.build_cluster(if args.vfio {
            DEFAULT_VFIO_NODE_COUNT
        } else {
            DEFAULT_NODE_COUNT
        })?;
        let server = args.emulation.bind_server(&cluster, directory.path())?;
        command.env("LANAI_DIR", directory.path()).env_remove("FI_LANAI_DEVICE").env_remove("LANAI_DEVICE");
        let to_device = |nic| DeviceName::Socket(directory.path().join(nic_socket_name(nic)));
        let (devices, handle) = ((0..cluster.nodes).map(to_device).collect::<Vec<_>>(), server.handle());
        let (exit_status, status) = thread::scope(|scope| -> Result<_> {
            let supervisor = thread::Builder::new().name("supervisor".into()).spawn_scoped(scope, || {
                let exit_status = run_child(command, &devices);
                handle.stop();
                exit_status
            })?;
            let status = server.run();
            Ok((supervisor.join().expect("the supervisor thread does not panic")?, status))
        })?;
        if args.counters {
            status.totals.iter().for_each(|(counter, total)| eprintln!("lanai: {counter} {total}"));
        }
        (exit_status, check_violations(&cluster, &status))
    } else {
        (run_child(command, &args.device)?, Ok(()))
    };
    drop(directory);
    match exit_status.code().or(exit_status.signal().map(|signal| 128 + signal)) {
        Some(0) => Ok(violations?),
        code => std::process::exit(code.unwrap_or(1)),
    }
}

/// Sets the environment of `command` so that libfabric and MPI use the lanai provider.
fn select_provider(command: &mut Command) {
    command.envs(FORCED_ENVIRONMENT);
    command.envs(DEFAULT_ENVIRONMENT.into_iter().filter(|(name, _)| env::var_os(name).is_none()));
    match find_provider_directory() {
        Some(directory) => _ = command.env("FI_PROVIDER_PATH", directory),
        None => {
            log::warn!(
                "cannot find the libfabric provider relative to this executable; see docs/mpi.md to install it"
            )
        }
    }
}

/// Makes `command` start with the current `RLIMIT_NOFILE`. The server raises the limit of this process, but programs
/// that call `select` cannot handle file descriptors above 1,023.
#[expect(unsafe_code, reason = "the standard library sets a child's limits only through `pre_exec`")]
fn preserve_file_limit(command: &mut Command) {
    let limit = getrlimit(Resource::Nofile);
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(move || Ok(setrlimit(Resource::Nofile, limit)?)) };
}

/// Returns the directory of the provider library, in Cargo's layout or in that of `userlib/install`.
fn find_provider_directory() -> Option<PathBuf> {
    let program = env::current_exe().ok()?;
    let candidates =
        [program.with_file_name("liblanai_fi.so"), program.with_file_name("../lib/libfabric/liblanai-fi.so")];
    Some(candidates.into_iter().find(|path| path.exists())?.parent()?.into())
}

/// Forwards `signals` to `child` until it exits. The same thread reaps it, so its PID cannot be reused in between.
fn forward_signals(mut child: Child, mut signals: SignalsInfo<WithRawSiginfo>) -> io::Result<ExitStatus> {
    for signal_info in signals.forever() {
        if let Some(exit_status) = child.try_wait()? {
            return Ok(exit_status);
        }
        // The terminal also signals the child directly, and `mpirun` skips its cleanup after a second SIGINT.
        let is_from_process = signal_info.si_code <= 0;
        if let Some(signal) = Signal::from_named_raw(signal_info.si_signo).filter(|_| is_from_process) {
            kill_process(Pid::from_child(&child), signal)?;
        }
    }
    child.wait()
}
