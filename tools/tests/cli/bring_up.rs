//! `list`, `info`, `doctor` and `selftest` on emulated NICs. The VM suite tests them on physical PCI functions.

use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;

use lanai_driver::{Config, Nic};
use lanai_harness::{Fault, FirmwareProcess, Testbed};
use serde_json::{Value, json};

use crate::expect_usage_error;

/// Runs the command with `--json` and `directory` as `LANAI_DIR`. Returns its exit code, its JSON objects and its
/// standard error.
fn run_json_in(directory: &Path, args: &[&str]) -> (i32, Vec<Value>, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_lanai"));
    let output = command.env("LANAI_DIR", directory).arg("--json").args(args).output().unwrap();
    let objects = serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap);
    (output.status.code().unwrap(), objects.collect(), String::from_utf8(output.stderr).unwrap())
}

fn find_field<'a>(objects: &'a [Value], (key, value): (&str, &str), field_name: &str) -> &'a str {
    let object = objects.iter().find(|object| object[key] == value);
    object
        .and_then(|object| object[field_name].as_str())
        .unwrap_or_else(|| panic!("no {value} in {objects:?}"))
}

#[test]
fn selftest_passes_with_and_without_peer() {
    let firmware = FirmwareProcess::start(2).unwrap();
    for args in [&["selftest", "nic0", "--peer", "nic1", "--mtu", "9000"][..], &["selftest", "nic0"]] {
        let (code, stages, message) = run_json_in(firmware.socket_directory(), args);
        assert_eq!(code, 0, "{message}");
        assert!(stages.len() > 10 && stages.iter().all(|stage| stage["result"] == "passed"), "{stages:?}");
    }
}

#[test]
fn selftest_reports_drop_counter_when_link_corrupts_frames() {
    let firmware = FirmwareProcess::start_from_toml("[[link]]\nnode = 1\ncorruption = \"5%\"").unwrap();
    let args = ["selftest", "nic0", "--peer", "nic1", "--only", "reset,SEND"];
    let (code, stages, message) = run_json_in(firmware.socket_directory(), &args);
    assert_eq!((code, find_field(&stages, ("name", "reset"), "result")), (1, "passed"));
    assert!(message.contains("stage send failed") && message.contains("bad-crc"), "{message}");
}

#[test]
fn selftest_skips_remaining_stages_after_timeout() {
    let firmware = FirmwareProcess::start_from_toml("[[link]]\nloss = \"100%\"").unwrap();
    let args = ["selftest", "nic0", "--peer", "nic1", "--only", "send,receive", "--deadline", "2"];
    let (code, stages, message) = run_json_in(firmware.socket_directory(), &args);
    assert!(code == 1 && message.contains("deadline of 2s"), "{message}");
    assert_eq!(find_field(&stages, ("name", "receive"), "result"), "skipped");
}

#[test]
fn junit_report_escapes_failure_message() {
    let directory = tempfile::tempdir().unwrap();
    let (device, file) = (directory.path().join("<a&\u{1}b>.sock"), directory.path().join("results.xml"));
    let args = ["selftest", device.to_str().unwrap(), "--only", "dma", "--junit", file.to_str().unwrap()];
    assert_eq!(run_json_in(directory.path(), &args).0, 1);
    let xml = std::fs::read_to_string(file).unwrap();
    assert!(xml.contains(r#"tests="2" failures="1" errors="0" skipped="1""#), "{xml}");
    let failure = xml.lines().find(|line| line.contains("<failure message=")).unwrap();
    assert!(failure.contains("&lt;a&amp; b&gt;.sock"), "{xml}");
}

#[test]
fn info_decodes_emulated_nic() {
    let firmware = FirmwareProcess::start(1).unwrap();
    let (_, properties, _) = run_json_in(firmware.socket_directory(), &["info", "nic0"]);
    let find_property = |name| find_field(&properties, ("name", name), "value");
    assert_eq!(
        [find_property("model"), find_property("link"), find_property("errors")],
        ["Myri-10G", "2.5 GT/s x8", "none"]
    );
    assert_eq!(find_property("BAR0"), "16 MiB of 64-bit memory, prefetchable");
}

#[test]
fn inspection_does_not_consume_pending_fault() {
    let testbed = Testbed::with_process(1);
    testbed.inject(0, "fail-command up".parse().unwrap());
    let bar_read = ["regs", "nic0", "--read", "0x3c"];
    for args in [&["info", "nic0"][..], &["regs", "nic0"], &bar_read, &["list"]] {
        let (code, _, message) = run_json_in(testbed.folder(), args);
        assert_eq!(code, 0, "{args:?}: {message}");
    }
    // A client that enables neither DMA nor interrupts must not consume the fault either.
    testbed.device(0).read_id().unwrap();
    let error = Nic::open(testbed.device(0), &Config::default()).err().unwrap();
    assert!(error.to_string().contains("refused command up"), "{error}");
}

#[test]
fn info_identifies_selected_function() {
    let testbed = Testbed::with_process(2);
    let (_driver, _idle_client) = (testbed.nic(1), testbed.device(1));
    let query_property = |device, name| {
        find_field(&run_json_in(testbed.folder(), &["info", device]).1, ("name", name), "value").to_owned()
    };
    assert_eq!(query_property("nic0", "function"), "nic0.0, not in use; shown in its power-on state");
    for device in ["nic1", "nic1.0"] {
        assert_eq!(
            query_property(device, "function"),
            "nic1.0, 00:60:dd:00:00:10, link up, in use by a driver"
        );
        assert_eq!(query_property(device, "enabled"), "memory, bus master");
        assert_eq!(query_property(device, "also in use"), "nic1.1");
    }
    assert_eq!(query_property("nic1.1", "enabled"), "none");
    for (device, expected) in [("nic1.2", "no driver is using nic1.2"), ("nic7", "there is no nic7")] {
        let (code, _, message) = run_json_in(testbed.folder(), &["info", device]);
        assert!(code == 2 && message.contains(expected), "{message}");
    }
}

#[test]
fn list_shows_link_down_and_active_faults() {
    let testbed = Testbed::with_process(3);
    let _driver = testbed.nic(1);
    for (nic, fault) in
        [(0, Fault::LinkDown), (0, Fault::DmaFault), (1, Fault::Loss(0.25)), (1, Fault::StuckSend)]
    {
        testbed.inject(nic, fault);
    }
    let query_row = |device: &str| {
        let row = run_json_in(testbed.folder(), &["list"])
            .1
            .into_iter()
            .find(|row| row["device"] == device)
            .unwrap();
        json!([row["state"], row["faults"]])
    };
    assert_eq!(query_row("nic0"), json!(["link down", ["link-down", "dma-fault"]]));
    assert_eq!(query_row("nic1"), json!(["ready", ["loss 0.25", "stuck-send (nic1.0)"]]));
    testbed.inject(0, Fault::Clear);
    assert_eq!([query_row("nic0"), query_row("nic2")], [json!(["ready", []]), json!(["ready", []])]);
}

#[test]
fn client_reports_file_descriptor_exhaustion() {
    let firmware = FirmwareProcess::start(2).unwrap();
    let run_with_limit = |limit: usize| {
        let script = format!("ulimit -n {limit} && exec \"$0\" ping nic0 nic1 -c 1");
        let mut shell = Command::new("sh");
        shell
            .args(["-c", &script, env!("CARGO_BIN_EXE_lanai")])
            .env("LANAI_DIR", firmware.socket_directory())
            .output()
            .unwrap()
    };
    let failures = (4..64).map(run_with_limit).take_while(|output| !output.status.success());
    let messages: Vec<_> = failures.map(|output| String::from_utf8(output.stderr).unwrap()).collect();
    assert!(
        messages.iter().any(|message| message.contains("receive a file descriptor in the reply")),
        "{messages:?}"
    );
    assert!(messages.iter().all(|message| message.contains("Too many open files")), "{messages:?}");
}

#[test]
fn list_and_doctor_detect_stale_socket() {
    let directory = tempfile::Builder::new().prefix("it's").tempdir().unwrap();
    let _live = UnixListener::bind(directory.path().join("nic0.sock")).unwrap();
    // `mknodat` is used because a concurrent test's child process could inherit a real listener and keep it open.
    let stale = directory.path().join("nic1.sock");
    rustix::fs::mknodat(rustix::fs::CWD, &stale, rustix::fs::FileType::Socket, 0o600.into(), 0).unwrap();

    let (_, entries, _) = run_json_in(directory.path(), &["list"]);
    assert_eq!(find_field(&entries, ("device", "nic0"), "state"), "ready");
    assert!(find_field(&entries, ("device", "nic1"), "state").starts_with("stale"));

    let (code, findings, _) = run_json_in(directory.path(), &["doctor"]);
    assert_eq!((code, find_field(&findings, ("name", "sockets"), "level")), (1, "problem"));
    let fix = find_field(&findings, ("name", "sockets"), "fix").rsplit('`').nth(1).unwrap();
    assert!(Command::new("sh").args(["-c", fix]).status().unwrap().success());
    let (_, findings, _) = run_json_in(directory.path(), &["doctor"]);
    assert!(find_field(&findings, ("name", "sockets"), "finding").starts_with("1 served"));
}

#[test]
fn doctor_reports_injected_faults_and_its_fix_clears_them() {
    let testbed = Testbed::with_process(3);
    for (nic, fault) in [(0, Fault::LinkDown), (1, Fault::DmaFault), (2, Fault::Loss(0.25))] {
        testbed.inject(nic, fault);
    }
    let query_faults = |device: &str| {
        let (code, findings, _) = run_json_in(testbed.folder(), &["doctor", device]);
        (code, findings.into_iter().filter(|finding| finding["name"] == device).nth(1))
    };
    for (device, fault, expected_code, expected_level) in [
        ("nic0", "link-down", 1, "problem"),
        ("nic1", "dma-fault", 1, "problem"),
        ("nic2", "loss 0.25", 0, "note"),
    ] {
        let (code, finding) = query_faults(device);
        let finding = finding.unwrap();
        assert_eq!(finding["finding"], format!("active injected faults: {fault}"));
        assert_eq!((code, finding["level"].as_str()), (expected_code, Some(expected_level)));
        if expected_level == "problem" {
            let fix = finding["fix"].as_str().unwrap().rsplit('`').nth(1).unwrap();
            let output =
                Command::new("sh").args(["-c", fix]).env("LANAI_DIR", testbed.folder()).output().unwrap();
            assert!(output.status.success(), "{output:?}");
            assert_eq!(query_faults(device), (0, None));
        }
    }
}

#[test]
fn doctor_checks_named_emulated_nics() {
    let firmware = FirmwareProcess::start(2).unwrap();
    let socket = firmware.socket_directory().join("nic1.sock");
    let run_doctor = |name: &str| {
        let (code, findings, _) = run_json_in(firmware.socket_directory(), &["doctor", name]);
        (code, find_field(&findings, ("name", name), "finding").to_owned())
    };
    assert_eq!(run_doctor("nic0"), (0, "emulated; 0 of its 16 functions are in use".into()));
    assert_eq!(run_doctor(socket.to_str().unwrap()).0, 0);
    let (code, finding) = run_doctor("nic2");
    assert!(code == 1 && finding.contains("nic2.sock: No such file"), "{finding}");

    let open_function = || lanai_driver::open(socket.to_str().unwrap());
    let _functions: Vec<_> = (0..16).map(|_| open_function().unwrap()).collect();
    assert!(open_function().is_err());
    assert_eq!(run_doctor("nic1"), (1, "emulated; 16 of its 16 functions are in use".into()));
}

#[test]
fn commands_reject_invalid_names() {
    assert!(expect_usage_error(&["info", "fffff:ff:1f.7"]).contains("no PCI function"));
    assert!(expect_usage_error(&["bind", "--dry-run", "no-such-eth0"]).contains("not a PCI address"));
    assert!(expect_usage_error(&["selftest", "nic0", "--only", "all"]).contains("possible values"));
    assert!(expect_usage_error(&["sim", "--tap", "a name with spaces"]).contains("cannot name an interface"));
}
