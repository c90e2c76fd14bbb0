//! `lanai regs` with register names, and its batch mode.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use lanai_firmware::Model;
use lanai_harness::{Backend, Setup, Testbed};
use serde_json::Value;

use crate::sim::{BackgroundProcess, build_command, capture_failure, expect_success};

fn start_batch(testbed: &Testbed, device: &str) -> BackgroundProcess {
    let mut command = build_command(testbed.folder(), &["regs", device, "--batch"]);
    BackgroundProcess(command.stdin(Stdio::piped()).spawn().unwrap())
}

/// Executes `script` on `device`, and returns the exit code, standard output and standard error.
fn run_batch(testbed: &Testbed, device: &str, script: &str) -> (i32, String, String) {
    let mut process = start_batch(testbed, device);
    // The command exits without reading the remainder of a line that is too long.
    _ = process.0.stdin.take().unwrap().write_all(script.as_bytes());
    let (code, stdout, stderr) = process.wait_for_exit();
    (code, String::from_utf8(stdout).unwrap(), stderr)
}

#[test]
fn batch_executes_mailbox_command_with_dma_reply() {
    let testbed = Testbed::with_process(1);
    let script = "\u{feff}# The size of a receive ring.\rdma Reply 4 KiB
        write reply:4 0xffff_ffff

        WRITE command[0] 12 0 0 0 high(reply) low(reply) 0 0 0 0 0 0 0 0 0 0
        wait reply:4 0xffffffff 0 20s   # the status
        read reply/32be";
    let (code, stdout, stderr) = run_batch(&testbed, "nic0", script);
    assert!(code == 0 && stdout.starts_with("0x00000000  00002000 "), "{stdout}{stderr}");
}

#[test]
fn batch_accesses_each_width_and_byte_order() {
    let testbed = Testbed::with_process(1);
    let script = "write 0x100000/64be 0x3031323334353637\nset 0x100001/8 0x40\nclear bar0:0x100002/16 0x0f00
        read 0x100000/16 4\nread 0x100000/64\nread config:0/16be 2\nsleep 1 ms\nreset\nread config:4/8";
    let (code, stdout, stderr) = run_batch(&testbed, "nic0", script);
    assert_eq!(code, 0, "{stderr}");
    let lines = Vec::from_iter(stdout.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")));
    assert_eq!(
        lines[..2],
        ["0x00100000 7130 3032 3534 3736 0q204567", "0x00100000 3736353430327130 0q204567"]
    );
    assert_eq!(lines[2..], ["0x00000000 c114 0800 ....", "0x00000004 00 ."]);
}

#[test]
fn batch_keeps_function_open_between_lines() {
    let testbed = Testbed::with_process(1);
    let mut process = start_batch(&testbed, "nic0");
    process.0.stdin.as_mut().unwrap().write_all(b"write 0x100000 7\nread 0x100000\n").unwrap();
    let mut line = String::new();
    BufReader::new(process.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    assert!(line.contains("00000007"), "{line}");
    assert_eq!(run_batch(&testbed, "nic0.0", "wait 0x100000 0xff 7 0").0, 0);
    assert!(run_batch(&testbed, "nic0.0", "dma ring 64").2.contains("belongs to a driver"));
}

#[test]
fn batch_stops_at_first_error_and_names_its_line() {
    let testbed = Testbed::with_process(1);
    for (line, expected_code, expected) in [
        ("wait 0x100000 1 1 1ms", 1, "0x100000 is 0x0 after 1ms; expected 0x1 in the bits 0x1"),
        ("wait 0x100000 1 2", 2, "outside the mask"),
        ("poke 0 0", 2, "there is no command \"poke\""),
        ("write 0x100000", 2, "expected `write LOCATION VALUE...`"),
        ("write 0x100000/8 256", 2, "0x100 does not fit in 8 bits"),
        ("write 0x100000 ring:0x1001", 2, "exceed the 4096 bytes of buffer ring"),
        ("read ring:0xffc 2", 2, "exceed the 4096 bytes of buffer ring"),
        ("read 0x100002", 2, "must be a multiple of 4"),
        ("read 0x100000/24", 2, "the suffix"),
        ("read 0 0", 2, "expected 1 to 16384"),
        ("read 0xfffffffffffffffc 2", 2, "BAR0"),
        ("read bar6:0", 2, "no address space"),
        ("read comand[3]", 2, "the closest name is COMMAND[3]"),
        ("dma ring 64", 2, "cannot name a buffer"),
        ("dma large 2GiB", 2, "expected 1 B to 1 GiB"),
        (&"#".repeat(70_000), 2, "exceeds 65536 bytes"),
    ] {
        let (code, stdout, stderr) = run_batch(&testbed, "nic0", &format!("dma ring 4096\n{line}\nread 0\n"));
        assert!(stderr.starts_with("lanai: line 2") && stderr.contains(expected), "{stderr}");
        assert_eq!((code, stdout.as_str()), (expected_code, ""), "{stderr}");
    }
}

#[test]
fn list_does_not_read_write_only_register() {
    let testbed = Testbed::with_process(1);
    let output = expect_success(testbed.folder(), &["--json", "regs", "nic0", "--list", "handoff[15"]);
    let row: Value = serde_json::from_str(&output).unwrap();
    assert_eq!((&row["offset"], &row["width"], &row["value"]), (&0xfc003c.into(), &4.into(), &Value::Null));
    assert_eq!(capture_failure(testbed.folder(), &["regs", "nic0", "--list", "absent"]).0, 2);
}

#[test]
fn write_has_no_effect_when_later_operand_is_invalid() {
    let testbed = Testbed::with_process(1);
    let _driver = testbed.nic(0);
    let arguments = ["regs", "nic0", "--write", "0x100000=1", "--write", "0x100004/8=256"];
    assert_eq!(capture_failure(testbed.folder(), &arguments).0, 2);
    assert_eq!(run_batch(&testbed, "nic0.0", "wait 0x100000 0xff 0 0").0, 0);
}

#[test]
fn batch_uses_width_of_named_register() {
    let testbed = Setup::new(1).model(Model::VirtioNet).start(Backend::Process);
    let script = "write device_status 1\nset DEVICE_STATUS 2\nread device_status\nread queue_size\nlist isr";
    let (code, stdout, stderr) = run_batch(&testbed, "nic0", script);
    let words = Vec::from_iter(stdout.split_whitespace()).join(" ");
    assert_eq!(code, 0, "{stderr}");
    assert_eq!(words, "DEVICE_STATUS 0x03 QUEUE_SIZE 0x0400 ISR not read bar0:0x1000/8 clear-on-read");
}

#[test]
fn list_does_not_take_semaphore_or_clear_counters() {
    let testbed = Setup::new(2).model(Model::Ixgbe).start(Backend::Process);
    let (code, stdout, stderr) = run_batch(&testbed, "nic0", "list swsm\nwait SWSM 1 0 0\nwait SWSM 1 1 0");
    assert!(code == 0 && stdout.contains("not read"), "{stdout}{stderr}");
    let mut nic = testbed.nic(1);
    nic.send_frame(&[0xff; 64]).unwrap();
    nic.flush(std::time::Duration::from_secs(20)).unwrap();
    for _ in 0..2 {
        let output = expect_success(testbed.folder(), &["regs", "nic1", "--list", "gptc"]);
        assert!(output.starts_with("GPTC                    0x00000001"), "{output}");
    }
}
