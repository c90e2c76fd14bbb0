//! `lanai demo` and `lanai bench`. These tests assert nothing about performance.

use crate::{expect_usage_error, get_row_value, run_json};

#[test]
fn demo_runs_without_setup() {
    let rows = run_json(&["demo"]);
    assert_eq!((&rows[0]["name"], &rows[0]["lost"]), (&"eth-rate".into(), &0.into()));
    assert!(rows.iter().any(|row| row["name"] == "msg-rate"));
}

#[test]
fn demo_logs_no_warning() {
    let output = crate::run_lanai(&["demo"]);
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && !log.contains("WARN"), "{log}");
}

#[test]
fn bench_standard_set_runs_without_frame_loss() {
    let rows = run_json(&["bench", "--seconds", "0.01"]);
    assert!(rows.iter().any(|row| row["name"] == "eth-latency" && row["processes"] == true));
    for row in rows {
        assert!(row["value"].is_f64() && row["unit"].is_string(), "{row}");
        assert!(row.get("lost").is_none_or(|lost| lost == 0), "{row}");
    }
}

#[test]
fn bench_rejects_invalid_options() {
    assert!(expect_usage_error(&["bench", "eth-rate", "--size", "10"]).contains("60 to 9014 bytes"));
    assert!(expect_usage_error(&["bench", "eth-rate", "--nics", "3"]).contains("--nics must be even"));
    assert!(expect_usage_error(&["bench", "eth-latency", "--devices", "nic0"]).contains("needs 2 devices"));
    assert!(expect_usage_error(&["bench", "eth-rate", "--seconds", "0"]).contains("0.001 to 86400"));
}

#[test]
fn bench_rows_report_measured_mode() {
    let cases = [
        ("msg-rate", "1 vi batched library firmware"),
        ("msg-rate --processes --ports --unbatched --ordinary", "2 port single heap firmware"),
        ("msg-latency --on-host", "1 vi single library software"),
        ("fabric-rate", "1 libfabric single heap firmware"),
        ("all-reduce --size 8 --on-host", "2 group single library software"),
        ("eth-rate --processes", "2 ethernet batched library null"),
    ];
    for (line, expected) in cases {
        let args = Vec::from_iter(["bench", "--seconds", "0.01"].into_iter().chain(line.split(' ')));
        for row in run_json(&args) {
            let mode = ["process-count", "interface", "calls", "memory", "transport"].map(|key| &row[key]);
            assert_eq!(mode.map(|value| value.to_string().replace('"', "")).join(" "), expected, "{line}");
        }
    }
}

#[test]
fn bench_rejects_flag_without_effect() {
    assert!(
        expect_usage_error(&["bench", "eth-rate", "--on-host"]).contains("eth-rate does not take --on-host")
    );
    assert!(
        expect_usage_error(&["bench", "vipl-rate", "--processes"])
            .contains("vipl-rate does not take --processes")
    );
}

#[test]
fn bench_rejects_unused_count_and_option_without_benchmark_name() {
    for (line, expected) in [
        ("bench msg-latency --vis 4", "msg-latency does not take --vis"),
        ("bench msg-rate --regions 4", "msg-rate does not take --regions"),
        ("bench rdma-read --nics 4", "rdma-read does not take --nics"),
        ("bench --size 64", "--size needs a benchmark name"),
        ("bench --on-host", "--on-host needs a benchmark name"),
    ] {
        let args: Vec<&str> = line.split(' ').collect();
        assert!(expect_usage_error(&args).contains(expected), "{line}");
    }
}

#[test]
fn all_reduce_benchmark_runs_and_validates_size() {
    let rows = run_json(&["bench", "all-reduce", "--size", "40000", "--seconds", "0.05", "--read-all"]);
    assert_eq!((&rows[0]["name"], &rows[0]["bytes"]), (&"all-reduce".into(), &40000.into()));
    assert!(expect_usage_error(&["bench", "all-reduce", "--size", "12"]).contains("multiple of 8"));
}

#[test]
fn all_to_all_simulated_time_exceeds_serialization_time() {
    let rows = run_json(&["bench", "all-to-all", "--nics", "20", "--size", "10000"]);
    assert!(get_row_value(&rows[2]) > 19.0 * 10_000.0 / 250e3, "{}", rows[2]);
}
