//! `lanai traffic`.

use std::fs;

use serde_json::Value;

use crate::{expect_usage_error, run_json, run_lanai};

fn build_args(line: &str) -> Vec<&str> {
    ["traffic"].into_iter().chain(line.split_whitespace()).collect()
}

fn select_values(rows: &[Value], name: &str) -> Vec<f64> {
    rows.iter().filter(|row| row["name"] == name).map(|row| row["value"].as_f64().unwrap()).collect()
}

#[test]
fn traffic_output_is_determined_by_seed() {
    let run = |seed| {
        run_json(&build_args(&format!(
            "--topology mesh:8x8 --load 0.2 --packet-bytes 16 --packets 20000 --seed {seed}"
        )))
    };
    let first = run(1);
    assert_eq!(first[0]["name"], "accepted-load");
    assert!((select_values(&first, "accepted-load")[0] - 0.2).abs() < 0.01);
    assert_eq!(select_values(&first, "packets"), [20_000.0]);
    assert_eq!(first, run(1));
    assert_ne!(first, run(2));
}

#[test]
fn sweep_reports_saturation_and_writes_files() {
    let directory = tempfile::tempdir().unwrap();
    let rows = run_json(&build_args(&format!(
        "--load 0.2:1:0.4 --topology crossbar:2 --packets 9000 --out {}",
        directory.path().display()
    )));
    assert_eq!(select_values(&rows, "saturated"), [0.0, 0.0, 1.0]);
    assert!(select_values(&rows, "latency-mean").is_sorted());
    let means = rows.iter().filter(|row| row["name"] == "latency-mean");
    assert_eq!(Vec::from_iter(means.map(|row| row["ci95"].is_f64())), [true, true, false]);
    let read = |file| fs::read_to_string(directory.path().join(file)).unwrap();
    assert_eq!([read("load.csv"), read("links.csv")].map(|table| table.lines().count()), [1 + 3, 1 + 3 * 4]);
    assert!(read("latency.svg").contains("saturated"));
    assert!(
        ["load.svg", "latency.svg", "distribution.svg", "links.svg"]
            .iter()
            .all(|file| read(file).contains("<polyline"))
    );
}

#[test]
fn traffic_reports_rows_per_class_and_reservation() {
    let line = "--channels two-ordered --load 1 --class control=1,background=9 --reserve 0:5:200Mb/s:video --packets 30000";
    let rows = run_json(&build_args(line));
    let latency = select_values(&rows, "class-latency-mean");
    assert!(latency[0] * 10.0 < latency[1], "{latency:?}");
    let means = rows.iter().filter(|row| row["name"] == "class-latency-mean");
    assert_eq!(
        Vec::from_iter(means.map(|row| row["steady"] == false)),
        [false, true],
        "only background saturates"
    );
    assert!((select_values(&rows, "reservation-rate")[0] - 200.0).abs() < 4.0);
}

#[test]
fn traffic_reports_confidence_interval_for_each_mean() {
    let rows = run_json(&build_args("--class control,background --reserve 0:5:200Mb/s --packets 10000"));
    let mut names = Vec::from_iter(
        rows.iter().filter(|row| row["ci95"].as_f64() > Some(0.0)).map(|row| row["name"].as_str().unwrap()),
    );
    names.sort_unstable();
    names.dedup();
    assert_eq!(
        names.join(" "),
        "accepted-load class-jitter class-latency-mean class-load jitter latency-mean link-use-mean \
         reservation-jitter reservation-latency-mean reservation-rate"
    );
}

#[test]
fn traffic_applies_link_faults_and_outages_from_cluster_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let faults = "link = [{ loss = '50%', duplication = 1 }]\noutage = [{ cable = 'switch0.3' }]";
    fs::write(&file, format!("network.topology = 'chain:2x2'\n{faults}")).unwrap();
    let line = format!("{} --packets 10000", file.path().display());
    let rows = run_json(&build_args(&line));
    assert!((select_values(&rows, "lost")[0] - 7500.0).abs() < 200.0, "{rows:?}");
    assert_eq!(select_values(&rows, "duplicated"), select_values(&rows, "packets"));
    assert!(
        expect_usage_error(&build_args(&format!("{line} --topology crossbar:2")))
            .contains("no cable at switch0.3")
    );
}

#[test]
fn rejected_reservation_error_names_link() {
    let output = run_lanai(&build_args("--reserve 0:5:1Gb/s --reserve 1:5:1Gb/s"));
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("switch0.5 -> nic5"));
}

#[test]
fn deadlock_error_names_cycle() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let route = |from: usize| {
        format!("[[network.route]]\nfrom = {from}\nto = {}\nports = [2, 2, 0]\n", (from + 2) % 4)
    };
    let routes: String = (0..4).map(route).collect();
    let line = format!("{} --pattern shift:2 --packet-bytes 256", file.path().display());
    fs::write(&file, format!("[network]\ntopology = 'torus:4'\n{routes}")).unwrap();
    assert!(expect_usage_error(&build_args(&line)).contains(":3: network.route.0: the routes can deadlock"));

    fs::write(&file, format!("[network]\ntopology = 'torus:4'\nallow-deadlock = true\n{routes}")).unwrap();
    let output = run_lanai(&build_args(&line));
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1));
    assert!(message.contains("deadlock") && message.contains("switch3.2 -> switch0.1"), "{message}");
}

#[test]
fn traffic_rejects_invalid_options_with_cause() {
    for (line, cause) in [
        ("--load 0", "above 0"),
        ("--load -1", "above 0"),
        ("--load 20", "at most 1"),
        ("--load 0.1:1:0.00001", "1000 loads"),
        ("--load 1e-15", "days of simulated time"),
        ("--packet-bytes 0", "from 1 B"),
        ("--packets 0", "from 1 to"),
        ("--topology mesh:1000x1000", "8192 nodes"),
        ("--pattern zigzag", "permutation"),
        ("--class urgent", "control"),
        ("--reserve 0:99:1Mb/s", "0 to 15"),
    ] {
        let message = expect_usage_error(&build_args(line));
        assert!(message.contains(cause), "{line}: {message}");
    }
}

#[test]
fn traffic_prints_no_error_when_stdout_is_closed() {
    let (_, closed) = std::io::pipe().unwrap();
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_lanai"));
    let output = command.args(["traffic", "--packets", "10"]).stdout(closed).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
}
