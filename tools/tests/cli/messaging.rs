//! The messaging benchmarks and `lanai ping`.

use lanai_harness::FirmwareProcess;
use lanai_userlib::Adapter;

use crate::{expect_usage_error, run_json, run_lanai};

#[test]
fn messaging_benchmarks_report_primary_row_first() {
    for line in [
        "msg-rate",
        "msg-rate --size 0 --unbatched",
        "msg-rate --ports --processes",
        "msg-rate --stock --size 513",
        "msg-latency --processes",
        "msg-latency --ports --size 100000",
        "msg-bandwidth --size 100000 --ordinary --read-all",
        "msg-bandwidth --size 100000 --ports --on-host",
        "rdma-write --size 100000 --ordinary --read-all",
        "rdma-read --size 3",
        "rdma-latency",
        "vipl-rate --size 0",
        "vipl-latency --size 513 --on-host",
        "vipl-bandwidth --size 100000 --ordinary --read-all",
        "fabric-rate --on-host",
        "fabric-latency --size 9001",
        "fabric-bandwidth --size 100000 --read-all",
    ] {
        let args: Vec<&str> = ["bench", "--seconds", "0.01"].into_iter().chain(line.split(' ')).collect();
        let primary_row = &run_json(&args)[0];
        assert!(
            primary_row["name"] == args[3] && primary_row["value"].as_f64().unwrap() > 0.0,
            "{line}: {primary_row}"
        );
    }
    assert!(
        expect_usage_error(&["bench", "msg-rate", "--size", "1073741825"])
            .contains("expected 0 to 1073741824 bytes")
    );
    assert!(expect_usage_error(&["bench", "vipl-rate", "--ports"]).contains("does not take --ports"));
}

#[test]
fn ping_accepts_device_or_mac_and_fails_on_timeout() {
    let firmware = FirmwareProcess::start(2).unwrap();
    let [local, remote] = [0, 1].map(|nic| firmware.socket_path(nic).to_str().unwrap().to_owned());
    let peer_adapter = Adapter::new(firmware.open_device(1).unwrap()).unwrap();
    for peer in [remote, peer_adapter.mac().to_string()] {
        let rows =
            run_json(&["ping", &local, &peer, "--count", "3", "--interval", "1ms", "--timeout", "30s"]);
        assert!(
            rows[0]["name"] == "round-trip"
                && rows.iter().any(|row| row["name"] == "answered" && row["value"] == 3.0)
        );
    }
    let output = run_lanai(&["ping", &local, "02:00:00:00:00:01", "--count", "1", "--timeout", "20ms"]);
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("to 1 of 1 pings"));
    assert!(
        expect_usage_error(&["ping", &local, "02:00:00:00:00:01", "--size", "1MiB"])
            .contains("expected 1 to 16384")
    );
}
