//! Soak test: mixed traffic on a firmware process under link faults, outages, device faults, pauses, slow receivers and
//! killed clients.
//!
//! The test process only supervises. Child processes that run this same binary generate the traffic: one long-running
//! server, which must report no error, and a series of transient clients. `LANAI_SOAK_SECONDS` sets the duration.

mod echo;
mod resource_usage;
mod roles;
mod slow_receiver;

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use lanai_firmware::control::Request;
use lanai_firmware::fault::InjectionResult;
use lanai_harness::{Counter, Fault, FunctionId, Testbed};
use resource_usage::ResourceUsage;
use rustix::process::{Pid, Signal, kill_process};

/// Full name of the test function, which each child process runs.
const TEST_NAME: &str = "soak::mixed_traffic_under_faults_loses_no_message_and_leaks_nothing";
/// Environment variable that selects a child's role: a client's numeric ID, or `server`.
const ROLE_VARIABLE: &str = "LANAI_SOAK_ROLE";
/// Prefix that distinguishes the server's reports from the test runner's output.
const REPORT_PREFIX: &str = "soak: ";
const TIMEOUT: Duration = Duration::from_secs(60);
const NIC_COUNT: usize = 3;
/// Function number of the server's Ethernet interface on each NIC. The server's adapter is function 0, and clients use
/// the higher numbers.
const ETHERNET_FUNCTION: u8 = 1;
const CLIENT_COUNT: usize = 3;
/// Number of distinct keys in `Supervisor::event_counts`.
const EVENT_KIND_COUNT: usize = 7;
/// Shortest run in which resource leaks are checked. In a shorter run, memory usage has not reached steady state.
const MIN_LEAK_CHECK_DURATION: Duration = Duration::from_secs(120);
/// The longest outage, and the longest pause of one process: well below the default peer timeout of 10 s.
const MAX_INTERRUPTION: Duration = Duration::from_secs(4);
/// The longest pause of all processes together: above every timeout of the library and the driver.
const MAX_GLOBAL_PAUSE: Duration = Duration::from_secs(25);

/// A child process that runs the server or a client until its standard input is closed.
struct RoleProcess {
    child: Child,
}

impl RoleProcess {
    fn start(testbed: &Testbed, role: &str, output: Stdio) -> RoleProcess {
        let mut command = Command::new(env::current_exe().unwrap());
        command
            .args(["--exact", TEST_NAME, "--nocapture"])
            .env(ROLE_VARIABLE, role)
            .env("LANAI_DIR", testbed.folder())
            .stdin(Stdio::piped())
            .stdout(output);
        RoleProcess { child: command.spawn().unwrap() }
    }

    /// Returns whether the process has exited. Panics if it failed for a reason other than `SIGKILL`.
    fn has_exited(&mut self) -> bool {
        let Some(status) = self.child.try_wait().unwrap() else { return false };
        assert!(
            status.success() || status.signal() == Some(libc::SIGKILL),
            "a child process failed: {status}"
        );
        true
    }
}

impl Drop for RoleProcess {
    fn drop(&mut self) {
        _ = self.child.kill().and(self.child.wait());
    }
}

struct Supervisor<'a> {
    testbed: &'a Testbed,
    random: fastrand::Rng,
    clients: Vec<RoleProcess>,
    /// Time at which each NIC's link fault is cleared.
    fault_deadlines: BTreeMap<usize, Instant>,
    event_counts: BTreeMap<&'static str, u64>,
    server_pid: u32,
    /// Duration of the run. An interruption lasts at most a tenth of it.
    run_duration: Duration,
    next_interruption: Instant,
    interruption_count: usize,
}

impl Supervisor<'_> {
    fn count_event(&mut self, event_kind: &'static str) {
        *self.event_counts.entry(event_kind).or_default() += 1;
    }

    fn inject_link_fault(&mut self, nic: usize) {
        let probability = self.random.f64() / 10.0;
        let faults = [
            Fault::Loss(probability),
            Fault::Corruption(probability),
            Fault::Duplication(probability),
            Fault::Reordering(probability),
            Fault::LinkDown,
            Fault::Delay(Duration::from_micros(self.random.u64(..3000))),
        ];
        self.testbed.inject(nic, self.random.choice(faults).unwrap());
        self.fault_deadlines
            .entry(nic)
            .or_insert(Instant::now() + Duration::from_millis(self.random.u64(..600)));
        self.count_event("link faults");
    }

    fn inject_device_fault(&mut self, nic: usize) {
        let function = self.random.u8(..4);
        let mut faults = vec![Fault::LostInterrupt, Fault::SpuriousInterrupt];
        match function {
            ..ETHERNET_FUNCTION => {}
            ETHERNET_FUNCTION => faults.extend([Fault::DmaFault, Fault::Reboot, Fault::StuckSend]),
            _ => faults.extend([Fault::DmaFault, Fault::Reboot, Fault::Remove]),
        }
        let (target, fault) = (FunctionId { nic, function }.into(), self.random.choice(faults).unwrap());
        if let Ok(InjectionResult::Functions(_)) =
            self.testbed.send_request(Request::Inject { target, fault })
        {
            self.count_event("device faults");
        }
    }

    /// Interrupts traffic temporarily with a link outage, or with `SIGSTOP` to one process or to all processes.
    fn interrupt_traffic(&mut self, nic: usize) {
        let mut process_ids = vec![self.testbed.process().id(), self.server_pid];
        process_ids.extend(self.clients.iter().map(|client| client.child.id()));
        let (name, max_duration, process_ids) = match self.interruption_count % 3 {
            0 => ("outages", MAX_INTERRUPTION, Vec::new()),
            1 => ("pauses", MAX_INTERRUPTION, Vec::from_iter(self.random.choice(process_ids))),
            _ => ("global pauses", MAX_GLOBAL_PAUSE, process_ids),
        };
        let duration = max_duration.min(self.run_duration / 10).mul_f64(self.random.f64());
        let send_signal = |signal| {
            for id in &process_ids {
                kill_process(Pid::from_raw(*id as i32).unwrap(), signal).unwrap();
            }
        };
        for faulty_nic in std::mem::take(&mut self.fault_deadlines).into_keys() {
            self.testbed.inject(faulty_nic, Fault::Clear);
        }
        if process_ids.is_empty() {
            self.testbed.inject(nic, Fault::LinkDown);
        }
        send_signal(Signal::STOP);
        thread::sleep(duration);
        send_signal(Signal::CONT);
        self.testbed.inject(nic, Fault::LinkUp);
        self.next_interruption = Instant::now() + 3 * duration;
        self.interruption_count += 1;
        self.count_event(name);
    }

    fn run_step(&mut self) {
        self.clients.retain_mut(|client| !client.has_exited());
        let nic = self.random.usize(..NIC_COUNT);
        match self.random.usize(..8) {
            _ if self.clients.len() < CLIENT_COUNT => {
                let role = self.random.u64(..).to_string();
                self.clients.push(RoleProcess::start(self.testbed, &role, Stdio::null()));
                self.count_event("clients");
            }
            _ if Instant::now() >= self.next_interruption => self.interrupt_traffic(nic),
            0 | 1 => {
                self.clients.swap_remove(self.random.usize(..CLIENT_COUNT));
                self.count_event("kills");
            }
            2..5 => self.inject_link_fault(nic),
            _ => self.inject_device_fault(nic),
        }
        let expired_faults = self.fault_deadlines.extract_if(.., |_, deadline| *deadline <= Instant::now());
        expired_faults.for_each(|(nic, _)| self.testbed.inject(nic, Fault::Clear));
    }
}

#[test]
fn mixed_traffic_under_faults_loses_no_message_and_leaks_nothing() {
    if let Ok(role) = env::var(ROLE_VARIABLE) {
        return roles::run_role(role.parse().ok());
    }
    let seconds = env::var("LANAI_SOAK_SECONDS")
        .map_or(3, |text| text.parse().expect("LANAI_SOAK_SECONDS must be an integer"));
    let (run_duration, testbed) = (Duration::from_secs(seconds), &Testbed::with_process(NIC_COUNT));
    let mut server = RoleProcess::start(testbed, "server", Stdio::piped());
    let lines = BufReader::new(server.child.stdout.take().unwrap()).lines().map(Result::unwrap);
    let mut reports = lines.filter_map(|line| Some(line.split_once(REPORT_PREFIX)?.1.to_owned()));
    reports.next().expect("the server exited before it was ready");

    let processes = [("firmware", testbed.process().id()), ("server", server.child.id())];
    let initial_usage = ResourceUsage::sample(testbed.process().id());
    let random = fastrand::Rng::with_seed(testbed.seed());
    let mut supervisor = Supervisor {
        testbed,
        random,
        clients: Vec::new(),
        fault_deadlines: BTreeMap::new(),
        event_counts: BTreeMap::new(),
        server_pid: server.child.id(),
        run_duration,
        next_interruption: Instant::now(),
        interruption_count: 0,
    };
    let (start, mut samples) = (Instant::now(), Vec::new());
    // The minimum step count ensures that a slow machine also runs every kind of event.
    while start.elapsed() < run_duration
        || samples.len() < 40
        || supervisor.event_counts.len() < EVENT_KIND_COUNT
    {
        assert!(
            start.elapsed() < run_duration + TIMEOUT,
            "a kind of event is missing: {:?}",
            supervisor.event_counts
        );
        supervisor.run_step();
        samples.push(processes.map(|(_, id)| ResourceUsage::sample(id)));
        assert!(!server.has_exited());
        thread::sleep(Duration::from_millis(60));
    }
    supervisor.clients.iter_mut().for_each(|client| _ = client.has_exited());
    supervisor.clients.clear();
    (0..NIC_COUNT).for_each(|nic| testbed.inject(nic, Fault::Clear));
    println!("{:.0?}: {:?}", start.elapsed(), supervisor.event_counts);

    testbed.wait_for("the firmware to release the clients' file descriptors and threads", |_| {
        let current_usage = ResourceUsage::sample(testbed.process().id());
        (current_usage.fd_count <= initial_usage.fd_count
            && current_usage.thread_count <= initial_usage.thread_count)
            .then_some(())
    });
    drop(server.child.stdin.take());
    println!("{}", reports.next().expect("the server exited without a final report"));
    let status = testbed.status();
    println!("{:?}", status.totals);
    assert!(status.total(Counter::ReceivedFrames) > 0);
    for (index, (name, _)) in processes.into_iter().enumerate() {
        let process_samples: Vec<ResourceUsage> = samples.iter().map(|sample| sample[index]).collect();
        check_for_leaks(name, &process_samples, run_duration);
    }
}

/// Prints the minimum usage in each quarter of `samples`. If the run is long enough, asserts that the last quarter's is
/// within tolerance of the second quarter's.
fn check_for_leaks(process_name: &str, samples: &[ResourceUsage], run_duration: Duration) {
    let quarters = samples.chunks_exact(samples.len() / 4);
    let minimums: Vec<_> = quarters.map(|quarter| ResourceUsage::minimum(quarter.iter().copied())).collect();
    for minimum in &minimums {
        println!("{process_name}: {minimum:?}");
    }
    if run_duration >= MIN_LEAK_CHECK_DURATION {
        assert!(
            minimums[3].is_within_tolerance_of(minimums[1]),
            "the {process_name} process leaks resources"
        );
    }
}
