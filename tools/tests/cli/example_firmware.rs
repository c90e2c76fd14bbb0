//! Follows docs/firmware.md: compiles the example firmware, and runs it on the z8e model. `tests/suites/clang.sh` runs
//! these tests.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use etherparse::PacketBuilder;
use lanai_driver::{Checksum, Config, MacAddr, Nic, PollPolicy};
use lanai_firmware::Model;
use lanai_harness::{Fault, Setup};
use lanai_protocol::myri10g::FirmwareHeader;
use zerocopy::IntoBytes;

use crate::run_json;
use crate::sim::{BackgroundProcess, expect_success};

const SOURCE_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../firmware-sim/z8e/firmware");
const TIMEOUT: Duration = Duration::from_secs(20);

static OBJECT_PATH: LazyLock<PathBuf> = LazyLock::new(|| {
    let path = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("example.o");
    let mut clang = Command::new("clang");
    clang.args([
        "--target=lanai",
        "-O2",
        "-ffreestanding",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-c",
        "example.c",
        "-o",
    ]);
    assert!(clang.arg(&path).current_dir(SOURCE_DIRECTORY).status().unwrap().success());
    path
});

fn build_udp_frame(source: MacAddr, destination: MacAddr, len: usize) -> Vec<u8> {
    let (mut frame, payload) = (Vec::new(), Vec::from_iter((len..2 * len - 42).map(|index| index as u8)));
    let builder = PacketBuilder::ethernet2(source.0, destination.0).ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64);
    builder.udp(1, 2).write(&mut frame, &payload).unwrap();
    frame
}

#[test]
#[ignore = "needs clang"]
fn guide_commands_succeed() {
    let (directory, object) = (tempfile::tempdir().unwrap(), OBJECT_PATH.to_str().unwrap());
    let directory = directory.path();
    let properties = run_json(&["firmware", "info", object]);
    assert!(properties.iter().any(|row| row["name"] == "driver" && row["value"] == "supported"));
    let sim =
        BackgroundProcess::start(directory, &["sim", "--strict", "--model", "z8e", "--firmware", object]);
    let script = format!("{SOURCE_DIRECTORY}/add.regs");
    assert_eq!(
        expect_success(directory, &["--json", "regs", "nic0", "--batch", &script]).trim(),
        r#"{"name":"0x0","value":42}"#
    );

    let trace = BackgroundProcess::start(directory, &["trace", "nic1", "--only", "log", "--count", "2"]);
    let receiver =
        BackgroundProcess::start(directory, &["receive", "nic1", "--print", "-c", "3", "--seconds", "20"]);
    expect_success(directory, &["send", "nic0", "--count", "3"]);
    let (code, lines, message) = receiver.wait_for_exit();
    assert!(code == 0 && String::from_utf8(lines).unwrap().contains("sequence 2"), "{message}");
    let log = String::from_utf8(trace.interrupt().1).unwrap();
    assert!(log.contains("example firmware started"), "{log}");
    assert_eq!(sim.interrupt().0, 0);
}

#[test]
#[ignore = "needs clang"]
fn driver_exchanges_frames_of_every_length_with_interrupts() {
    Setup::new(2).model(Model::Z8e).firmware(&*OBJECT_PATH).on_each_backend(|testbed| {
        // The firmware must keep running when the driver finds an image and requests a handoff.
        let directory = tempfile::tempdir().unwrap();
        let image = [&[0; 63][..], &[64], FirmwareHeader::new("1.4.57").as_bytes()].concat();
        std::fs::write(directory.path().join("myri10ge_ethp_z8e.dat"), image).unwrap();
        let config = Config { firmware_folder: Some(directory.path().into()), ..Config::default() };
        let [mut sender, mut receiver] =
            [0, 1].map(|index| Nic::open(testbed.device(index), &config).unwrap());
        assert!(sender.model().unwrap().ends_with("1.4.57 example"));
        receiver.set_poll_policy(PollPolicy::Interrupt);
        for len in 60..=1518 {
            let frame = build_udp_frame(sender.mac(), receiver.mac(), len);
            sender.send_frame(&frame).unwrap();
            let received = receiver.receive_frame(TIMEOUT).unwrap().unwrap();
            assert_eq!((&*received, received.checksum()), (&frame[..], Checksum::Good));
        }
        assert!(testbed.total(lanai_harness::Counter::Interrupts) > 0);

        testbed.inject(1, Fault::LinkDown);
        let runtime = receiver.runtime().clone();
        runtime.poll_for("link down", TIMEOUT, || Ok((!receiver.link_up()?).then_some(()))).unwrap();
        sender.close().unwrap();
        receiver.close().unwrap();
    });
}
