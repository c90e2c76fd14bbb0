//! `lanai doctor`: reports the conditions that prevent NICs from being opened, each with its fix.

use std::fmt::Display;
use std::io::{self, Write};

use lanai_driver::pci::{Function, Host, HostSetupError, locate_lanai, query_memlock_limit, quote_word};
use lanai_driver::{Config, DeviceName, Error, Model, Nic};
use lanai_firmware::control::Control;
use lanai_firmware::fault::ActiveFault;
use lanai_firmware::{FUNCTIONS_PER_NIC, Fault, FunctionId};
use lanai_hal::socket_directory::{default_socket_directory, nic_socket_name};
use rustix::fs::Access;
use serde::Serialize;

use super::emulated_function::format_fault;
use super::sockets::{is_stale, list_sockets};
use crate::error::{CommandError, Result};
use crate::report::Reporter;

/// Memory that a NIC with default settings pins for its buffers and rings, which counts against `RLIMIT_MEMLOCK`.
const PINNED_BYTES_PER_NIC: u64 = 3300 << 10;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  lanai doctor 03:00.0 nic0")]
pub(crate) struct Args {
    /// PCI addresses, network interface names, emulated NICs or socket paths [default: all NICs bound to vfio-pci]
    #[arg(value_name = "DEVICE")]
    devices: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
enum Level {
    Ok,
    /// The condition does not block any device in use.
    Note,
    Problem,
}

#[derive(Serialize)]
struct Finding {
    name: String,
    level: Level,
    finding: String,
    fix: Option<String>,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn add(&mut self, name: &dyn Display, level: Level, finding: String, fix: Option<String>) {
        self.0.push(Finding { name: name.to_string(), level, finding, fix });
    }

    fn add_ok(&mut self, name: &dyn Display, finding: String) {
        self.add(name, Level::Ok, finding, None);
    }

    fn add_setup_error(&mut self, name: &dyn Display, level: Level, error: &HostSetupError) {
        self.add(name, level, error.cause(), Some(error.fix()));
    }

    /// Checks the IOMMU, the memlock limit and hugepages. A missing IOMMU is reported at `iommu_level`, because
    /// emulated NICs do not need one.
    fn check_host(&mut self, host: &Host, iommu_level: Level, diagnoses: &[FunctionDiagnosis]) {
        if host.has_iommu() {
            self.add_ok(&"iommu", format!("{} groups", host.iommu_group_count()));
        } else {
            self.add_setup_error(&"iommu", iommu_level, &HostSetupError::NoIommu(None));
        }
        // `PINNED_BYTES_PER_NIC` is an estimate, so the limit is a problem only if an open has failed.
        let exceeded =
            diagnoses.iter().flat_map(|diagnosis| &diagnosis.errors).find_map(|error| match error {
                Error::Host(error @ HostSetupError::Memlock { .. }) => Some(error),
                _ => None,
            });
        match (exceeded, query_memlock_limit()) {
            (Some(error), _) => self.add_setup_error(&"memlock", Level::Problem, error),
            (None, None) => self.add_ok(&"memlock", "unlimited".into()),
            (None, Some(limit)) if limit < PINNED_BYTES_PER_NIC => {
                let error = HostSetupError::Memlock { limit, needed: PINNED_BYTES_PER_NIC };
                self.add_setup_error(&"memlock", Level::Note, &error);
            }
            (None, Some(limit)) => {
                let (kib, nic_count) = (limit / 1024, limit / PINNED_BYTES_PER_NIC);
                let finding = format!("{kib} KiB; NICs per process with default settings: {nic_count}");
                self.add_ok(&"memlock", finding);
            }
        }
        match host.free_hugepage_count() {
            0 => {
                let finding = "none free; base pages work, but cause more IOTLB misses".into();
                let fix = "run `sudo sysctl vm.nr_hugepages=64`".into();
                self.add(&"hugepages", Level::Note, finding, Some(fix));
            }
            free_count => self.add_ok(&"hugepages", format!("{free_count} free 2 MiB pages")),
        }
    }

    fn add_function(&mut self, FunctionDiagnosis { function, level, errors }: &FunctionDiagnosis) {
        for error in errors {
            match error {
                Error::Host(error) => self.add_setup_error(&function.address(), *level, error),
                error => self.add(&function.address(), *level, error.to_string(), None),
            }
        }
        if errors.is_empty() {
            self.add_ok(&function.address(), "bound to vfio-pci; the current user can open it".into());
        }
    }

    /// Checks a vfio-user device without connecting to it, because a connection occupies a PCI function.
    fn check_vfio_user_device(&mut self, device: &DeviceName) -> lanai_driver::Result<()> {
        let emulated = device.resolve_emulated()?;
        let socket = match (device, &emulated) {
            (DeviceName::Socket(path), _) => path.clone(),
            (_, Some(emulated)) => emulated.directory.join(nic_socket_name(emulated.nic)),
            (_, None) => unreachable!("PCI functions are diagnosed separately"),
        };
        let access_error = rustix::fs::access(&socket, Access::WRITE_OK).err().map(io::Error::from);
        let stale_error = || is_stale(&socket).then(|| io::ErrorKind::ConnectionRefused.into());
        if let Some(cause) = access_error.or_else(stale_error) {
            let fix = format!("start its server, or select a NIC from `{} list`", locate_lanai());
            let finding = format!("cannot connect to {}: {cause}", socket.display());
            self.add(device, Level::Problem, finding, Some(fix));
            return Ok(());
        }
        let Some(emulated) = emulated else {
            self.add_ok(device, "a server is listening on the socket".into());
            return Ok(());
        };
        let mut control = Control::connect(&emulated.directory)?;
        let status = control.status()?;
        let used_count = status.functions.iter().filter(|function| function.id.nic == emulated.nic).count();
        let finding = format!("emulated; {used_count} of its {FUNCTIONS_PER_NIC} functions are in use");
        if used_count < FUNCTIONS_PER_NIC {
            self.add_ok(device, finding);
        } else {
            self.add(device, Level::Problem, finding, Some("close a function, or use another NIC".into()));
        }
        let mut faults = control.list_faults()?;
        faults.retain(|ActiveFault { target, .. }| match emulated.function {
            Some(function) => target.matches(FunctionId { nic: emulated.nic, function }),
            None => target.nic == emulated.nic,
        });
        self.add_faults(device, &faults);
        Ok(())
    }

    /// Reports the injected `faults` of `device`. They are a problem if one takes the link down or can fail a
    /// bring-up.
    fn add_faults(&mut self, device: &DeviceName, faults: &[ActiveFault]) {
        let is_problem = |active: &ActiveFault| {
            matches!(
                active.fault,
                Fault::LinkDown | Fault::FailCommand(_) | Fault::IgnoreCommand(_) | Fault::DmaFault
            )
        };
        let names: Vec<_> = faults.iter().map(format_fault).collect();
        let finding = format!("active injected faults: {}", names.join(", "));
        if faults.iter().any(is_problem) {
            let fix = format!("run `{} fault {} clear`", locate_lanai(), quote_word(&device.to_string()));
            self.add(device, Level::Problem, finding, Some(fix));
        } else if !faults.is_empty() {
            self.add(device, Level::Note, finding, None);
        }
    }

    fn check_sockets(&mut self) {
        let socket_directory = match default_socket_directory() {
            Ok(socket_directory) => socket_directory,
            Err(error) => return self.add(&"sockets", Level::Problem, error.to_string(), None),
        };
        let (stale, live): (Vec<_>, Vec<_>) =
            list_sockets(&socket_directory).into_iter().partition(|socket| is_stale(socket));
        let directory = socket_directory.display();
        if stale.is_empty() {
            return self.add_ok(&"sockets", format!("{} served in {directory}", live.len()));
        }
        let mut paths: Vec<_> = stale.iter().map(|path| quote_word(&path.to_string_lossy())).collect();
        paths.sort_unstable();
        let finding = format!("{} in {directory} are stale: their firmware process has exited", stale.len());
        let fix = format!("start the firmware process again, or run `rm -- {}`", paths.join(" "));
        self.add(&"sockets", Level::Problem, finding, Some(fix));
    }
}

/// The errors that prevent one PCI function from being opened as a NIC.
struct FunctionDiagnosis {
    function: Function,
    /// The level at which to report `errors`.
    level: Level,
    errors: Vec<Error>,
}

impl FunctionDiagnosis {
    /// Runs the same setup checks as an application and, if they pass, opens the NIC. An unsupported function is
    /// never opened, because opening resets it.
    fn new(function: Function, level: Level) -> io::Result<FunctionDiagnosis> {
        let id = function.id()?;
        let mut errors: Vec<Error> = match Model::from_id(id) {
            Some(_) => function.find_setup_errors().into_iter().map(Error::Host).collect(),
            None => vec![Error::UnknownCard(id)],
        };
        if errors.is_empty() {
            let device = DeviceName::Pci(function.address()).open();
            errors.extend(device.and_then(|device| Nic::open(device, &Config::default())?.close()).err());
        }
        Ok(FunctionDiagnosis { function, level, errors })
    }
}

/// Selects the functions to check by default: NICs bound to `vfio-pci`, and at [`Level::Note`] the supported NICs
/// that are not bound.
fn select_default_functions(host: &Host) -> Vec<(Function, Level)> {
    let is_supported = |function: &Function| function.id().is_ok_and(|id| Model::from_id(id).is_some());
    let select = |function: Function| {
        let level = match (function.is_bound(), is_supported(&function)) {
            (true, true) => Level::Problem,
            (false, true) => Level::Note,
            // The function is bound only to make the IOMMU group of a supported NIC viable.
            (true, false) if function.group_members().iter().any(is_supported) => return None,
            (true, false) if function.is_network() => Level::Problem,
            (_, false) => return None,
        };
        Some((function, level))
    };
    host.functions().into_iter().filter_map(select).collect()
}

pub(crate) fn run(args: Args, reporter: Reporter) -> Result<()> {
    let host = Host::default();
    let mut selected = if args.devices.is_empty() { select_default_functions(&host) } else { Vec::new() };
    let mut vfio_user_devices = Vec::new();
    for name in &args.devices {
        match name.parse() {
            Ok(DeviceName::Pci(_)) | Err(_) => {
                selected
                    .push((host.find_function(name).map_err(CommandError::invalid_input)?, Level::Problem));
            }
            Ok(device) => vfio_user_devices.push(device),
        }
    }
    let needs_iommu = selected.iter().any(|&(_, level)| level == Level::Problem);
    let diagnoses = selected.into_iter().map(|(function, level)| FunctionDiagnosis::new(function, level));
    let diagnoses = diagnoses.collect::<io::Result<Vec<_>>>()?;

    let mut findings = Findings::default();
    findings.check_host(&host, if needs_iommu { Level::Problem } else { Level::Note }, &diagnoses);
    diagnoses.iter().for_each(|diagnosis| findings.add_function(diagnosis));
    for device in &vfio_user_devices {
        if let Err(error) = findings.check_vfio_user_device(device) {
            findings.add(device, Level::Problem, error.to_string(), None);
        }
    }
    findings.check_sockets();

    for finding in &findings.0 {
        if reporter.json {
            reporter.print_json(finding)?;
            continue;
        }
        writeln!(io::stdout(), "{:<9}{:<13} {}", finding.level, finding.name, finding.finding)?;
        if let Some(fix) = &finding.fix {
            writeln!(io::stdout(), "{:23}fix: {fix}", "")?;
        }
    }
    match findings.0.iter().filter(|finding| finding.level == Level::Problem).count() {
        0 => Ok(()),
        problem_count => Err(CommandError::Failed(format!("problems found: {problem_count}"))),
    }
}
