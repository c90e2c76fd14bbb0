//! The failure causes that `lanai selftest` reports for a faulty link.

use std::process::Command;

use lanai_harness::FirmwareProcess;

#[test]
fn send_stage_identifies_loss_reordering_and_duplication() {
    for (fault, expected) in
        [("loss", "was lost"), ("reordering", "out of order"), ("duplication", "was duplicated")]
    {
        let firmware =
            FirmwareProcess::start_from_toml(&format!("seed = 1\n[[link]]\n{fault} = '10%'")).unwrap();
        let output = Command::new(env!("CARGO_BIN_EXE_lanai"))
            .env("LANAI_DIR", firmware.socket_directory())
            .args(["selftest", "nic0", "--peer", "nic1", "--only", "send"])
            .output()
            .unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(1) && message.contains(expected), "{fault}: {message}");
    }
}
