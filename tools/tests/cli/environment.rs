//! `lanai` with unwritable output, a file size limit, a time namespace or a terminal.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, SystemTime};

use lanai_hal::Runtime;
use lanai_harness::Testbed;
use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{LocalModes, tcgetattr};
use serde_json::Value;

use crate::sim::BackgroundProcess;

const TIMEOUT: Duration = Duration::from_secs(60);

/// Returns a command that runs `script` in bash, with the path of `lanai` as `$0`. The script must `exec` it if the
/// test sends it signals.
fn build_command(socket_directory: &Path, script: &str) -> Command {
    let mut command = Command::new("bash");
    command.args(["-c", script, env!("CARGO_BIN_EXE_lanai")]).env("LANAI_DIR", socket_directory);
    command.current_dir(socket_directory);
    command
}

/// Returns the exit code, which is `None` after a fatal signal, and standard error.
fn run_script(socket_directory: &Path, script: &str) -> (Option<i32>, String) {
    let output = build_command(socket_directory, script).output().unwrap();
    (output.status.code(), String::from_utf8(output.stderr).unwrap())
}

/// Starts `script`, and returns when the command has reported that it is running.
fn start_script(socket_directory: &Path, script: &str) -> BackgroundProcess {
    let mut process =
        BackgroundProcess(build_command(socket_directory, script).stderr(Stdio::piped()).spawn().unwrap());
    let mut line = String::new();
    BufReader::with_capacity(1, process.0.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
    assert!(line.contains("Ctrl-C stops"), "{line}");
    process
}

fn wait_for_exit(process: &mut BackgroundProcess) -> ExitStatus {
    Runtime::system().poll_for("the exit", TIMEOUT, || Ok(process.0.try_wait().unwrap())).unwrap()
}

fn open_unwritable_outputs() -> [Stdio; 2] {
    let closed_pipe = io::pipe().unwrap().1;
    [closed_pipe.into(), File::options().write(true).open("/dev/full").unwrap().into()]
}

#[test]
fn exit_code_is_unchanged_when_stderr_is_unwritable() {
    let testbed = Testbed::with_process(2);
    for (arguments, expected_code) in [
        ("ping nic0 nic1 -c 1 -t 30s", 0),
        ("capture nic0 -c 0", 0),
        ("trace nic0 -c 0", 0),
        ("exec --nodes 1 --counters -- true", 0),
        ("predict missing.csv", 2),
        ("--unknown-option", 2),
    ] {
        for stderr in open_unwritable_outputs() {
            let mut command = build_command(testbed.folder(), &format!("exec $0 {arguments}"));
            assert_eq!(
                command.stderr(stderr).output().unwrap().status.code(),
                Some(expected_code),
                "{arguments}"
            );
        }
    }
}

#[test]
fn command_fails_without_panic_when_stdout_is_unwritable() {
    let testbed = Testbed::with_process(2);
    let _nic = testbed.nic(0);
    for arguments in [
        "ping nic0 --answer",
        "ping nic0 nic1 -c 1",
        "top -c 1 --interval 10ms",
        "capture nic0 -c 0",
        "completions bash",
        "list",
        "info nic0",
        "regs nic0.0",
        "fault nic1 clear",
        "traffic --topology crossbar:2 --load 0.1 --packets 100",
    ] {
        for stdout in open_unwritable_outputs() {
            let mut command = build_command(testbed.folder(), &format!("exec $0 {arguments}"));
            let output = command.stdout(stdout).output().unwrap();
            assert_eq!(
                output.status.code(),
                Some(1),
                "{arguments}: {}",
                String::from_utf8_lossy(&output.stderr)
            );
        }
    }
}

#[test]
fn error_names_file_size_limit_when_shared_memory_or_output_exceeds_it() {
    let testbed = Testbed::with_process(2);
    for script in [
        "ulimit -f 16; exec $0 ping nic0 nic1",
        "ulimit -f 1024; exec $0 demo",
        "ulimit -f 1024; exec $0 exec --nodes 2 -- $0 ping nic0 nic1",
        "ulimit -f 1; exec $0 completions bash >completions",
        "ulimit -f 1; printf '1,2\\n2,3\\n' | $0 predict - --svg plot.svg",
    ] {
        let (code, stderr) = run_script(testbed.folder(), script);
        assert!(
            matches!(code, Some(1 | 2)) && stderr.contains("`ulimit -f`"),
            "{script}: {code:?}: {stderr}"
        );
    }
}

#[test]
fn sim_survives_and_client_names_limit_when_sram_exceeds_file_size_limit() {
    let directory = tempfile::tempdir().unwrap();
    let mut sim = start_script(directory.path(), "ulimit -f 1024; exec $0 sim");
    let (code, stderr) = run_script(directory.path(), "exec $0 ping nic0 nic1");
    assert!(code == Some(1) && stderr.contains("`ulimit -f`"), "{stderr}");
    kill_process(Pid::from_child(&sim.0), Signal::TERM).unwrap();
    assert_eq!(wait_for_exit(&mut sim).code(), Some(0));
}

#[test]
fn exec_child_keeps_default_sigxfsz_action() {
    let directory = tempfile::tempdir().unwrap();
    let script = "ulimit -f 1 -c 0; exec $0 exec --nodes 1 -- head -c 4096 /dev/zero >output";
    assert_eq!(run_script(directory.path(), script).0, Some(128 + Signal::XFSZ.as_raw()));
}

#[test]
fn capture_has_wall_clock_timestamps_in_time_namespace() {
    let testbed = Testbed::with_process(2);
    let unshare = "unshare --user --map-root-user --time --monotonic 864000 --kill-child";
    let (code, reason) = run_script(testbed.folder(), &format!("{unshare} true"));
    if code != Some(0) {
        // The test harness captures `eprintln!` in a test that passes.
        return writeln!(io::stderr(), "skipped: cannot create a time namespace: {reason}").unwrap();
    }
    let mut capture =
        start_script(testbed.folder(), &format!("exec {unshare} $0 capture nic0 -c 1 -w capture"));
    let mut nic = testbed.nic(0);
    let frame = [0xff; 64];
    nic.send_frame(&frame).unwrap();
    assert!(wait_for_exit(&mut capture).success());

    // In an enhanced packet block, the timestamp's high and low words and two lengths precede the frame.
    let file = fs::read(testbed.folder().join("capture")).unwrap();
    let frame_offset = file.windows(frame.len()).position(|bytes| bytes == frame).unwrap();
    let read_word =
        |offset: usize| u64::from(u32::from_ne_bytes(file[offset..offset + 4].try_into().unwrap()));
    let timestamp = Duration::from_nanos(read_word(frame_offset - 16) << 32 | read_word(frame_offset - 12));
    let difference = SystemTime::UNIX_EPOCH.elapsed().unwrap().abs_diff(timestamp);
    assert!(difference < Duration::from_secs(3600), "{difference:?}");
}

#[test]
fn ping_median_is_mean_of_two_round_trips() {
    let testbed = Testbed::with_process(2);
    let output =
        build_command(testbed.folder(), "exec $0 --json ping nic0 nic1 -c 2 -t 30s").output().unwrap();
    let rows = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    let values: Vec<f64> = rows.map(|row| row.unwrap()["value"].as_f64().unwrap()).collect();
    let (median, min, max) = (values[0], values[1], values[2]);
    assert!((median - (min + max) / 2.0).abs() < 1e-6, "{values:?}");
}

#[test]
fn top_restores_terminal_after_quit_key_suspension_or_signal() {
    let testbed = Testbed::with_process(1);
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let mut master = File::from(openpt(flags).unwrap());
    unlockpt(&master).unwrap();
    let terminal = ioctl_tiocgptpeer(&master, flags).unwrap();
    let get_modes = || tcgetattr(&terminal).unwrap().local_modes;
    let original_modes = get_modes();
    let cbreak_modes = original_modes - LocalModes::ICANON - LocalModes::ECHO;
    let wait_for_modes = |expected: LocalModes| {
        Runtime::system()
            .poll_for("the terminal mode", TIMEOUT, || Ok((get_modes() == expected).then_some(())))
            .unwrap();
    };
    let start_top = || {
        let mut command = build_command(testbed.folder(), "exec $0 top --interval 1000s");
        command.stdin(terminal.try_clone().unwrap()).stdout(terminal.try_clone().unwrap());
        let top = BackgroundProcess(command.spawn().unwrap());
        wait_for_modes(cbreak_modes);
        top
    };

    let mut top = start_top();
    let pid = Pid::from_child(&top.0);
    kill_process(pid, Signal::TSTP).unwrap();
    rustix::process::waitpid(Some(pid), rustix::process::WaitOptions::UNTRACED).unwrap();
    assert_eq!(get_modes(), original_modes);
    kill_process(pid, Signal::CONT).unwrap();
    wait_for_modes(cbreak_modes);
    master.write_all(b"xq").unwrap();
    assert!(wait_for_exit(&mut top).success());
    assert_eq!(get_modes(), original_modes);

    for signal in [Signal::INT, Signal::TERM] {
        let mut top = start_top();
        kill_process(Pid::from_child(&top.0), signal).unwrap();
        assert!(!wait_for_exit(&mut top).success());
        assert_eq!(get_modes(), original_modes);
    }
}
