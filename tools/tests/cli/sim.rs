//! `lanai sim`, and the commands that inspect it or inject faults into it.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};
use std::time::Duration;

use lanai_driver::{Config, Nic};
use lanai_harness::{Counter, Fault, Testbed};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

const TIMEOUT: Duration = Duration::from_secs(20);

pub(crate) fn build_command(directory: &Path, args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_lanai"));
    command.args(args).env("LANAI_DIR", directory).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Runs the command, asserts that it succeeds, and returns its standard output.
pub(crate) fn expect_success(directory: &Path, args: &[&str]) -> String {
    let Output { status, stdout, stderr } = build_command(directory, args).output().unwrap();
    assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

/// Runs the command, and returns its exit code and standard error.
pub(crate) fn capture_failure(directory: &Path, args: &[&str]) -> (i32, String) {
    let output = build_command(directory, args).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8(output.stderr).unwrap())
}

/// A child process that is killed on drop.
pub(crate) struct BackgroundProcess(pub Child);

impl BackgroundProcess {
    /// Starts the command, and waits until it reports that it is running.
    pub(crate) fn start(directory: &Path, args: &[&str]) -> BackgroundProcess {
        let mut process = BackgroundProcess(build_command(directory, args).spawn().unwrap());
        let mut line = String::new();
        BufReader::with_capacity(1, process.0.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert!(line.contains("Ctrl-C stops"), "{line}");
        process
    }

    /// Sends SIGINT, and returns the exit code, standard output and standard error.
    pub(crate) fn interrupt(self) -> (i32, Vec<u8>, String) {
        kill_process(Pid::from_child(&self.0), Signal::INT).unwrap();
        self.wait_for_exit()
    }

    /// Waits until the command exits, and returns the exit code, standard output and standard error.
    pub(crate) fn wait_for_exit(mut self) -> (i32, Vec<u8>, String) {
        let mut output = Vec::new();
        self.0.stdout.take().unwrap().read_to_end(&mut output).unwrap();
        let stderr = std::io::read_to_string(self.0.stderr.take().unwrap()).unwrap();
        (self.0.wait().unwrap().code().unwrap(), output, stderr)
    }
}

impl Drop for BackgroundProcess {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

fn open_nic0(directory: &Path) -> Nic {
    Nic::open(lanai_driver::open(directory.join("nic0.sock").to_str().unwrap()).unwrap(), &Config::default())
        .unwrap()
}

fn transfer_frame(sender: &mut Nic, receiver: &mut Nic, len: usize) -> Vec<u8> {
    let mut frame = [&receiver.mac().0[..], &sender.mac().0, b"\x88\xb6a frame of this test"].concat();
    frame.resize(len, 7);
    sender.send_frame(&frame).unwrap();
    assert_eq!(*receiver.receive_frame(TIMEOUT).unwrap().unwrap(), frame);
    frame
}

#[test]
fn sim_rejects_directory_in_use_and_reuses_stale_directory() {
    let parent = tempfile::tempdir().unwrap();
    let directory = parent.path().join("new");
    let first = BackgroundProcess::start(&directory, &["sim", "--nodes", "4"]);
    fs::write(directory.join("notes"), "kept").unwrap();
    let (code, message) = capture_failure(&directory, &["sim"]);
    assert!(code == 1 && message.contains("another firmware process is serving"), "{message}");
    open_nic0(&directory);

    drop(first);
    assert!(capture_failure(&directory, &["top"]).1.contains("is `lanai sim` serving it?"));
    let second = BackgroundProcess::start(&directory, &["sim"]);
    assert!(!directory.join("nic3.sock").exists());
    transfer_frame(&mut open_nic0(&directory), &mut open_nic0(&directory), 64);
    assert_eq!(second.interrupt().0, 0);
    assert_eq!(
        fs::read_dir(&directory).unwrap().map(|entry| entry.unwrap().file_name()).collect::<Vec<_>>(),
        ["notes"]
    );
}

#[test]
fn sim_rejects_unusable_directory_without_modifying_it() {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("nic1.sock"), "not a socket").unwrap();
    assert!(
        matches!(capture_failure(directory.path(), &["sim"]), (2, message) if message.contains("nic1.sock"))
    );
    assert_eq!(fs::read(directory.path().join("nic1.sock")).unwrap(), b"not a socket");
    let long_path = directory.path().join("x".repeat(110));
    assert!(
        matches!(capture_failure(&long_path, &["sim"]), (2, message) if message.contains("too long for a socket"))
    );
}

#[test]
fn strict_sim_reports_violation_on_exit() {
    let directory = tempfile::tempdir().unwrap();
    let sim = BackgroundProcess::start(directory.path(), &["sim", "--strict"]);
    let _nic = open_nic0(directory.path());
    expect_success(directory.path(), &["regs", "nic0.0", "--write", "0xf90000=1"]);
    assert!(expect_success(directory.path(), &["regs", "nic0"]).contains("stopped           stray-write"));
    let (code, _, stderr) = sim.interrupt();
    assert!(code == 1 && stderr.contains("rule violations: 1; the last was nic0.0: stray-write"), "{stderr}");
}

#[test]
fn sim_leaks_no_resources_after_1000_killed_clients() {
    let testbed = Testbed::with_process(2);
    let (directory, process) = (testbed.folder(), format!("/proc/{}", testbed.process().id()));
    let count = |name: &str| fs::read_dir(format!("{process}/{name}")).unwrap().count();
    let idle_counts = (count("fd"), count("task"));
    let mut control = testbed.process().connect_control().unwrap();
    let mut kill_clients = |round_count| {
        for round in 0..round_count {
            let client =
                build_command(directory, &["ping", "nic0", "00:60:dd:00:00:10", "--count", "1000000"])
                    .spawn()
                    .unwrap();
            let client = BackgroundProcess(client);
            // Alternately kills the client during its bring-up and while it sends.
            let progress = [Counter::Commands, Counter::SentFrames][round % 2];
            let function = testbed.runtime().poll_for("a client", TIMEOUT, || {
                Ok(control.status()?.functions.into_iter().find(|function| function.count(progress) > 0))
            });
            assert_eq!(function.unwrap().id.to_string(), "nic0.0");
            drop(client);
        }
        // The control connection accounts for one file descriptor and one thread.
        let is_released =
            || Ok(((count("fd"), count("task")) == (idle_counts.0 + 1, idle_counts.1 + 1)).then_some(()));
        testbed
            .runtime()
            .poll_for("the release of file descriptors and threads", TIMEOUT, is_released)
            .unwrap();
        assert!(!fs::read_to_string(format!("{process}/maps")).unwrap().contains("memfd:"));
        let pages = fs::read_to_string(format!("{process}/statm")).unwrap();
        pages.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * rustix::param::page_size()
    };
    let (initial_rss, final_rss) = (kill_clients(50), kill_clients(1000));
    println!("RSS: {initial_rss} bytes after 50 rounds, {final_rss} after 1,000 more");
    assert!(final_rss < initial_rss + (1 << 20), "{initial_rss} bytes grew to {final_rss}");
}

#[test]
fn fault_command_injects_into_running_sim() {
    let testbed = Testbed::with_process(2);
    let directory = testbed.folder();
    assert_eq!(
        expect_success(directory, &["fault", "nic0", "fail-command", "UP"]),
        "the next driver of nic0: fail-command up\n"
    );
    assert!(Nic::open(testbed.device(0), &Config::default()).is_err());
    let (mut nic, mut peer) = (testbed.nic(0), testbed.nic(1));
    expect_success(directory, &["fault", "nic1", "loss", "100%"]);
    nic.send_frame(&[0xff; 64]).unwrap();
    testbed.expect_total(Counter::Lost, 1);
    expect_success(directory, &["fault", "nic1", "clear"]);
    assert_eq!(expect_success(directory, &["fault", "nic0.0", "reboot"]), "nic0.0: reboot\n");
    assert!(nic.wait(TIMEOUT).unwrap_err().is_recoverable());
    nic.recover().unwrap();
    transfer_frame(&mut nic, &mut peer, 64);

    for (args, expected) in [
        (["fault", "nic2", "reboot"], "there is no nic2"),
        (["fault", "nic0.7", "reboot"], "nic0.7 has no connected PCI function"),
        (["fault", "nic0", "unknown-fault"], "expected one of loss, corruption"),
        (["fault", "0000:ff:1f.7", "reboot"], "not a NIC of `lanai sim`"),
    ] {
        let (code, message) = capture_failure(directory, &args);
        assert!(code == 2 && message.contains(expected), "{message}");
    }
}

#[test]
fn regs_and_top_inspect_function_without_stopping_it() {
    let testbed = Testbed::with_process(2);
    let (directory, mut nic, mut peer) = (testbed.folder(), testbed.nic(0), testbed.nic(1));
    nic.send_frame(&[2; 64]).unwrap();
    testbed.expect_total(Counter::NoRoute, 1);
    testbed.inject(0, Fault::StuckSend);
    nic.send_frame(&[2; 100]).unwrap();

    let output = expect_success(directory, &["regs", "nic0.0"]);
    for expected in
        ["14c1:0008", "1.4.", "MAC=00:60:dd:00:00:00", "1 of 1024 slots posted", "length 100, count 1"]
    {
        assert!(output.contains(expected), "{expected} in {output}");
    }
    assert!(
        expect_success(directory, &["regs", "nic0", "--read", "0x1dfe00", "--big-endian"])
            .contains(" 4d41433d ")
    );
    assert!(
        expect_success(directory, &["regs", "nic0", "--write", "0x100000=0x1234", "--read", "0x100000"])
            .contains("00001234")
    );
    assert_eq!(capture_failure(directory, &["regs", "nic0", "--read", "0x1000000"]).0, 2);

    let line: Value = serde_json::from_str(&expect_success(
        directory,
        &["top", "nic0", "--json", "-c1", "--interval=10ms"],
    ))
    .unwrap();
    assert_eq!((&line["send-queue"], &line["drops"]["no-route"]), (&1.into(), &1.into()));
    assert!(expect_success(directory, &["top", "-c1", "--interval=10ms"]).contains("nic0.0   no-route 1"));
    transfer_frame(&mut peer, &mut nic, 64);
    nic.recover().unwrap();
}

#[test]
fn trace_decodes_driver_started_later() {
    let testbed = Testbed::with_process(2);
    let trace = BackgroundProcess::start(testbed.folder(), &["trace", "nic0"]);
    let (mut nic, mut peer) =
        (testbed.nic_with(0, &Config { receive_buffers: 8, ..Config::default() }), testbed.nic(1));
    transfer_frame(&mut nic, &mut peer, 200);
    transfer_frame(&mut peer, &mut nic, 300);
    let lines = String::from_utf8(trace.interrupt().1).unwrap();
    for expected in [
        "nic0.0   command   set-mtu (16) 0x5ee 0x0 0x0: succeeds",
        "are mapped for reading and writing",
        "dma       write 4 bytes at",
        "big receive ring 0, slot 7",
        "completion ring 0, slot 0: stored a frame of 300 bytes",
    ] {
        assert!(lines.contains(expected), "{expected} in {lines}");
    }
    assert!(!lines.contains("nic1"));
}

#[test]
fn capture_counts_dropped_records_when_output_blocks() {
    const FRAME_COUNT: usize = 5000;
    let testbed = Testbed::with_process(2);
    let jumbo = Config { mtu: 9000, ..Config::default() };
    let (mut nic, mut peer) = (testbed.nic_with(0, &jumbo), testbed.nic_with(1, &jumbo));
    let capture = BackgroundProcess::start(testbed.folder(), &["capture", "nic0"]);
    let first = transfer_frame(&mut peer, &mut nic, 61);
    (1..FRAME_COUNT).for_each(|_| drop(transfer_frame(&mut nic, &mut peer, 9000)));

    let (code, file, stderr) = capture.interrupt();
    let counts: Vec<usize> = stderr.split_whitespace().filter_map(|word| word.parse().ok()).collect();
    assert!(code == 0 && counts[1] > 0 && counts[0] + counts[1] == FRAME_COUNT, "{stderr}");
    assert!(file[..200].windows(first.len()).any(|bytes| bytes == first));
}

#[test]
fn trace_records_all_descriptors_under_load() {
    let testbed = Testbed::with_process(2);
    let trace = BackgroundProcess::start(testbed.folder(), &["trace", "nic0", "--only", "ring"]);
    let (mut nic, mut peer) = (testbed.nic(0), testbed.nic(1));
    (0..3000).for_each(|_| drop(transfer_frame(&mut nic, &mut peer, 64)));
    assert_eq!(String::from_utf8(trace.interrupt().1).unwrap().matches("send queue 0").count(), 3000);
}

#[test]
fn regs_rejects_write_to_unused_nic() {
    let testbed = Testbed::with_process(1);
    assert_eq!(capture_failure(testbed.folder(), &["regs", "nic0", "--write", "0x100000=1"]).0, 2);
}

#[test]
fn sim_serves_each_model_to_top_trace_and_fault() {
    for (model, vendor) in [("myri10g", 0x14c1), ("ixgbe", 0x8086), ("IGB", 0x8086), ("virtio-net", 0x1af4)] {
        let directory = tempfile::tempdir().unwrap();
        let directory = directory.path();
        let sim = BackgroundProcess::start(directory, &["sim", "--strict", "--model", model]);
        let trace =
            BackgroundProcess::start(directory, &["trace", "nic0", "--only", "register", "--count", "1"]);
        let device = lanai_driver::DeviceName::Socket(directory.join("nic0.sock")).open().unwrap();
        assert_eq!(device.read_id().unwrap().vendor, vendor);
        let mut nic = Nic::open(device, &Config::default()).unwrap();
        expect_success(directory, &["fault", "nic0", "link-down"]);
        let top: Value =
            serde_json::from_str(&expect_success(directory, &["top", "--json", "-c1", "--interval=10ms"]))
                .unwrap();
        assert_eq!(top["state"], "no link", "{model}");
        assert!(top["receive-buffers"].as_u64().unwrap() >= 255, "{model}: {top}");
        nic.runtime().clone().poll_for("the link", TIMEOUT, || Ok((!nic.link_up()?).then_some(()))).unwrap();
        let line = String::from_utf8(trace.interrupt().1).unwrap();
        assert!(line.contains(" at BAR"), "{model}: {line}");
        drop(nic);
        assert_eq!(sim.interrupt().0, 0, "{model}");
    }
}

#[test]
fn unusable_model_or_firmware_is_rejected() {
    let directory = tempfile::tempdir().unwrap();
    for command in [&["sim"][..], &["bench", "eth-rate"]] {
        for (options, expected) in [
            (&["--model", "e1000"][..], "possible values: myri10g, z8e, ixgbe"),
            (&["--model", "igb", "--firmware", "a.dat"], "only the z8e model runs a firmware image"),
            (&["--model", "z8e", "--firmware", "missing.dat"], "missing.dat"),
        ] {
            let (code, stderr) = capture_failure(directory.path(), &[command, options].concat());
            assert!(code == 2 && stderr.contains(expected), "{command:?} {options:?}: {code}: {stderr}");
        }
    }
}
