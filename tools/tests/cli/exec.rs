//! `lanai exec`, with the shell as its command. `tests/suites/mpi.sh` runs MPI under it.

use std::path::Path;
use std::process::Command;

use crate::{expect_usage_error, run_lanai};

#[test]
fn exec_serves_nics_and_removes_socket_directory() {
    let script = r#""$0" selftest nic0 --peer nic2 >&2 && printf %s "$LANAI_DIR""#;
    let output = run_lanai(&["exec", "--counters", "--", "sh", "-c", script, env!("CARGO_BIN_EXE_lanai")]);
    let (directory, log) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && log.contains("lanai: sent-frames "), "{log}");
    assert!(directory.starts_with('/') && !Path::new(&*directory).exists(), "{directory}");
}

#[test]
fn exec_returns_child_exit_code() {
    let get_exit_code = |script| run_lanai(&["exec", "--", "sh", "-c", script]).status.code();
    assert_eq!(
        [get_exit_code("exit 0"), get_exit_code("exit 7"), get_exit_code("kill -KILL $$")],
        [Some(0), Some(7), Some(137)]
    );
}

#[test]
fn exec_forwards_signal_to_child() {
    let script = "trap 'exit 9' TERM; kill -TERM $PPID; for _ in $(seq 600); do sleep 0.05; done";
    assert_eq!(run_lanai(&["exec", "--", "sh", "-c", script]).status.code(), Some(9));
}

#[test]
fn exec_device_option_replaces_firmware_process() {
    let output = run_lanai(&["exec", "--device", "NIC1,0000:03:00.0", "--", "printenv", "FI_LANAI_DEVICE"]);
    assert_eq!(output.stdout, b"nic1,0000:03:00.0\n");
    assert!(
        expect_usage_error(&["exec", "--device", "nic1", "--nodes", "2", "--", "true"])
            .contains("cannot be used with")
    );
}

#[test]
fn exec_disables_open_mpi_idle_yield() {
    assert_eq!(run_lanai(&["exec", "--", "printenv", "OMPI_MCA_mpi_yield_when_idle"]).stdout, b"0\n");
}

#[test]
fn exec_error_names_missing_program() {
    assert!(
        expect_usage_error(&["exec", "--", "./no-such-program"]).contains("cannot run ./no-such-program")
    );
}

#[test]
fn exec_restricts_mpich_to_provider() {
    let output = run_lanai(&["exec", "--", "printenv", "MPIR_CVAR_CH4_NETMOD", "MPIR_CVAR_NOLOCAL"]);
    assert_eq!(output.stdout, b"ofi\n1\n");
}

#[test]
fn exec_child_inherits_original_file_limit() {
    let script = r#"ulimit -Sn 200 && exec "$0" exec -- sh -c 'ulimit -Sn'"#;
    let output = Command::new("sh").args(["-c", script, env!("CARGO_BIN_EXE_lanai")]).output().unwrap();
    assert_eq!(output.stdout, b"200\n", "{}", String::from_utf8_lossy(&output.stderr));
}
