//! A running cluster that one test owns.

use std::cell::Cell;
use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use lanai_driver::{Config, Nic};
use lanai_firmware::cluster::Cluster;
use lanai_firmware::control::{Control, Request};
use lanai_firmware::fault::InjectionResult;
use lanai_firmware::{
    Counter, Fault, Firmware, FunctionId, FunctionSelector, Rule, Simulation, Status, Violation,
};
use lanai_hal::{Device, Runtime};
use serde::de::DeserializeOwned;

use crate::panic_report::PanicReport;
use crate::process::{self, FirmwareProcess};
use crate::setup::{Backend, Setup};
use crate::thread::FirmwareThread;

/// Timeout of each wait, which allows for a heavily loaded machine.
const WAIT_TIMEOUT: Duration = Duration::from_secs(20);

enum FirmwareHost {
    InProcess(Arc<Simulation>),
    Process(FirmwareProcess),
    Thread(FirmwareThread),
}

impl FirmwareHost {
    fn register_panic_report(&self) -> Arc<PanicReport> {
        let directory = match self {
            FirmwareHost::InProcess(simulation) => {
                let simulation = Arc::downgrade(simulation);
                return PanicReport::register(move || simulation.upgrade()?.try_report());
            }
            FirmwareHost::Process(process) => process.socket_directory().to_owned(),
            FirmwareHost::Thread(thread) => thread.socket_directory().to_owned(),
        };
        PanicReport::register(move || Control::connect(&directory).ok()?.send_request(&Request::Report).ok())
    }
}

/// A running cluster with the same interface on both backends. Testbeds share no state, so tests can run in
/// parallel.
///
/// Dropping a testbed stops the cluster, and panics if there is a violation that the test did not
/// [expect](Testbed::expect_violation). Declare the testbed before its devices, so that it also checks their
/// shutdown.
pub struct Testbed {
    firmware: FirmwareHost,
    panic_report: Arc<PanicReport>,
    runtime: Runtime,
    seed: u64,
    /// Number of violations that the test has expected or taken.
    acknowledged_violation_count: Cell<u64>,
    is_firmware_killed: bool,
}

#[track_caller]
fn unwrap_or_panic<T>(result: Result<T, impl Display>) -> T {
    match result {
        Ok(value) => value,
        Err(error) => panic!("{error}"),
    }
}

impl Setup {
    /// Starts the cluster on `backend`.
    ///
    /// # Panics
    ///
    /// Panics if the cluster file or `LANAI_SEED` is invalid, or if the firmware does not start.
    #[track_caller]
    pub fn start(&self, backend: Backend) -> Testbed {
        let cluster_toml = self.to_cluster_toml();
        let cluster: Cluster = unwrap_or_panic(cluster_toml.parse());
        let build_firmware = || match self.custom_model.clone() {
            Some(constructor) => {
                unwrap_or_panic(Firmware::with_model(&cluster, move |params| constructor.0(params)))
            }
            None => unwrap_or_panic(Firmware::new(&cluster)),
        };
        let (runtime, firmware) = match (backend, &self.custom_model) {
            (Backend::InProcess, _) => {
                let simulation = Simulation::from_firmware(build_firmware());
                (simulation.runtime().clone(), FirmwareHost::InProcess(Arc::new(simulation)))
            }
            (Backend::Process, None) => {
                let process = unwrap_or_panic(FirmwareProcess::start_from_toml(&cluster_toml));
                (Runtime::system(), FirmwareHost::Process(process))
            }
            (Backend::Process, Some(_)) => {
                let thread = unwrap_or_panic(FirmwareThread::start(build_firmware()));
                (Runtime::system(), FirmwareHost::Thread(thread))
            }
        };
        Testbed {
            panic_report: firmware.register_panic_report(),
            firmware,
            runtime,
            seed: cluster.seed,
            acknowledged_violation_count: Cell::new(0),
            is_firmware_killed: false,
        }
    }

    /// Runs `test` on a new cluster for each backend.
    ///
    /// # Panics
    ///
    /// Panics if a cluster does not start, or if `test` leaves an unexpected violation.
    #[track_caller]
    pub fn on_each_backend(&self, mut test: impl FnMut(&Testbed)) {
        for backend in Backend::ALL {
            test(&self.start(backend));
        }
    }
}

impl Testbed {
    /// Starts `nodes` NICs on one switch, in the current thread and in virtual time.
    ///
    /// # Panics
    ///
    /// Panics if `nodes` is out of range.
    #[track_caller]
    pub fn in_process(nodes: usize) -> Testbed {
        Setup::new(nodes).start(Backend::InProcess)
    }

    /// Starts `nodes` NICs on one switch, in a firmware process.
    ///
    /// # Panics
    ///
    /// Panics if `nodes` is out of range or the process does not start.
    #[track_caller]
    pub fn with_process(nodes: usize) -> Testbed {
        Setup::new(nodes).start(Backend::Process)
    }

    /// Returns the backend on which the firmware runs.
    pub fn backend(&self) -> Backend {
        match self.firmware {
            FirmwareHost::InProcess(_) => Backend::InProcess,
            _ => Backend::Process,
        }
    }

    /// Returns the cluster's runtime. A test that waits and spawns threads through it works on both backends.
    pub fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    /// Returns the cluster's random seed, which the test may also use.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// Opens the lowest free PCI function of NIC `nic`, without a driver.
    ///
    /// # Panics
    ///
    /// Panics if [`try_device`](Self::try_device) fails.
    #[track_caller]
    pub fn device(&self, nic: usize) -> Arc<dyn Device> {
        unwrap_or_panic(self.try_device(nic))
    }

    /// Opens the lowest free PCI function of NIC `nic`, without a driver.
    ///
    /// # Errors
    ///
    /// Fails if the NIC does not exist, all of its functions are in use, or the firmware process has exited.
    pub fn try_device(&self, nic: usize) -> lanai_driver::Result<Arc<dyn Device>> {
        match &self.firmware {
            FirmwareHost::InProcess(simulation) => simulation.device(nic),
            _ => process::open_device(self.folder(), nic),
        }
    }

    /// Opens a PCI function of NIC `nic` with lanai's driver and the default configuration.
    ///
    /// # Panics
    ///
    /// Panics if the function cannot be opened or its bring-up fails.
    #[track_caller]
    pub fn nic(&self, nic: usize) -> Nic {
        self.nic_with(nic, &Config::default())
    }

    /// Opens a PCI function of NIC `nic` with lanai's driver and `config`.
    ///
    /// # Panics
    ///
    /// Panics if the function cannot be opened or its bring-up fails.
    #[track_caller]
    pub fn nic_with(&self, nic: usize, config: &Config) -> Nic {
        unwrap_or_panic(Nic::open(self.device(nic), config))
    }

    /// Sends a control request to the firmware, and returns its response.
    ///
    /// # Errors
    ///
    /// Fails if the firmware rejects `request` or has exited, or if the response is not a `T`.
    pub fn send_request<T: DeserializeOwned>(&self, request: Request) -> lanai_driver::Result<T> {
        match &self.firmware {
            FirmwareHost::InProcess(simulation) => {
                let response = simulation
                    .with_firmware(|firmware| firmware.handle_request(simulation.runtime().now(), request))?;
                serde_json::from_value(response).map_err(lanai_driver::Error::invalid_input)
            }
            _ => Control::connect(self.folder())?.send_request(&request),
        }
    }

    /// Injects `fault` into `target`, which is a NIC index or a [`FunctionId`].
    ///
    /// # Panics
    ///
    /// Panics if the firmware rejects the fault, for example because `target` does not exist.
    #[track_caller]
    pub fn inject(&self, target: impl Into<FunctionSelector>, fault: Fault) {
        unwrap_or_panic(
            self.send_request::<InjectionResult>(Request::Inject { target: target.into(), fault }),
        );
    }

    /// Returns the current counters and violations.
    ///
    /// # Panics
    ///
    /// Panics if the firmware process has exited.
    #[track_caller]
    pub fn status(&self) -> Status {
        unwrap_or_panic(self.send_request(Request::Status))
    }

    /// Describes the counters, rings, pending interrupts and latest trace messages of the open functions. A test that
    /// panics prints this automatically.
    ///
    /// # Panics
    ///
    /// Panics if the firmware process has exited.
    #[track_caller]
    pub fn report(&self) -> String {
        unwrap_or_panic(self.send_request(Request::Report))
    }

    /// Returns the sum of `counter` over all functions, including closed ones.
    ///
    /// # Panics
    ///
    /// Panics if the firmware process has exited.
    #[track_caller]
    pub fn total(&self, counter: Counter) -> u64 {
        self.status().total(counter)
    }

    /// Returns the value of `counter` for one function.
    ///
    /// # Panics
    ///
    /// Panics if function `function` of NIC `nic` is not open.
    #[track_caller]
    pub fn count(&self, nic: usize, function: u8, counter: Counter) -> u64 {
        let id = FunctionId { nic, function };
        let function_status = self.status().functions.into_iter().find(|function| function.id == id);
        unwrap_or_panic(function_status.ok_or_else(|| format!("{id} is not connected"))).count(counter)
    }

    /// Runs the cluster until `predicate` returns `Some` for its status, and returns that value.
    ///
    /// # Panics
    ///
    /// Panics after 20 s on the cluster's clock, with `description` in the message.
    #[track_caller]
    pub fn wait_for<T>(
        &self,
        description: impl Display,
        mut predicate: impl FnMut(Status) -> Option<T>,
    ) -> T {
        let result = self
            .runtime
            .poll_for(&description, WAIT_TIMEOUT, || self.send_request(Request::Status).map(&mut predicate));
        unwrap_or_panic(
            result.map_err(|error| format!("{error}; the counters are {:?}", self.status().totals)),
        )
    }

    /// Runs the cluster until the total of `counter` reaches `count`.
    ///
    /// # Panics
    ///
    /// Panics if the total exceeds `count`, or does not reach it within 20 s.
    #[track_caller]
    pub fn expect_total(&self, counter: Counter, count: u64) {
        let check_total = |status: Status| Some(status.total(counter)).filter(|total| *total >= count);
        let total = self.wait_for(format_args!("{counter} to reach {count}"), check_total);
        assert_eq!(total, count, "{counter}");
    }

    /// Runs the cluster until the next violation, and returns it. That violation no longer fails the test.
    ///
    /// # Panics
    ///
    /// Panics if the violation is not of `rule`, or if none occurs within 20 s.
    #[track_caller]
    pub fn expect_violation(&self, rule: Rule) -> Violation {
        let find_next_violation = |status| self.filter_new_violations(status).into_iter().next();
        let violation = self.wait_for(format_args!("a violation of {rule}"), find_next_violation);
        self.acknowledged_violation_count.update(|count| count + 1);
        assert_eq!(violation.rule, rule, "{violation}");
        violation
    }

    /// Returns the violations that have not been expected or taken yet. They no longer fail the test.
    ///
    /// # Panics
    ///
    /// Panics if the firmware process has exited.
    #[track_caller]
    pub fn take_violations(&self) -> Vec<Violation> {
        let status = self.status();
        let total = status.total(Counter::Violations);
        let violations = self.filter_new_violations(status);
        self.acknowledged_violation_count.set(total);
        violations
    }

    fn filter_new_violations(&self, mut status: Status) -> Vec<Violation> {
        let count = status.total(Counter::Violations).saturating_sub(self.acknowledged_violation_count.get())
            as usize;
        status.violations.split_off(status.violations.len().saturating_sub(count))
    }

    /// Returns the socket directory, which other programs take as `LANAI_DIR`.
    ///
    /// # Panics
    ///
    /// Panics on [`Backend::InProcess`].
    #[track_caller]
    pub fn folder(&self) -> &Path {
        match &self.firmware {
            FirmwareHost::Thread(thread) => thread.socket_directory(),
            _ => self.process().socket_directory(),
        }
    }

    /// Returns the firmware process.
    ///
    /// # Panics
    ///
    /// Panics on [`Backend::InProcess`], and with a custom device model.
    #[track_caller]
    pub fn process(&self) -> &FirmwareProcess {
        match &self.firmware {
            FirmwareHost::Process(process) => process,
            _ => panic!("the testbed has no firmware process: its firmware runs in the test's process"),
        }
    }

    /// Returns the simulation, which provides direct access to the firmware.
    ///
    /// # Panics
    ///
    /// Panics on [`Backend::Process`].
    #[track_caller]
    pub fn simulation(&self) -> &Simulation {
        match &self.firmware {
            FirmwareHost::InProcess(simulation) => simulation,
            _ => panic!("the testbed has no simulation: its backend is Process"),
        }
    }

    /// Kills the firmware process with SIGKILL.
    ///
    /// # Panics
    ///
    /// Panics on [`Backend::InProcess`], and with a custom device model.
    #[track_caller]
    pub fn kill_firmware(&mut self) {
        let FirmwareHost::Process(process) = &mut self.firmware else {
            panic!("the testbed has no firmware process to kill")
        };
        process.kill();
        self.is_firmware_killed = true;
    }
}

impl Drop for Testbed {
    fn drop(&mut self) {
        if self.is_firmware_killed {
            return;
        }
        let errors: Vec<String> = match self.send_request(Request::Status) {
            Ok(status) => self.filter_new_violations(status).iter().map(Violation::to_string).collect(),
            Err(error) => vec![error.to_string()],
        };
        if std::thread::panicking() || !errors.is_empty() {
            eprintln!(
                "lanai: the cluster ran on the {:?} backend; LANAI_SEED={} reproduces its faults",
                self.backend(),
                self.seed
            );
            let violation_report =
                || self.send_request(Request::ViolationReport).ok().filter(|_| !errors.is_empty());
            let reports = [
                ("last violation", violation_report()),
                ("panic", self.panic_report.take_text().filter(|_| std::thread::panicking())),
            ];
            for (event, text) in reports {
                text.into_iter().for_each(|text: String| eprint!("lanai: the state at the {event}:\n{text}"));
            }
        }
        if std::thread::panicking() {
            errors.iter().for_each(|error| eprintln!("lanai: {error}"));
        } else {
            assert!(errors.is_empty(), "{}", errors.join("\n"));
        }
    }
}
