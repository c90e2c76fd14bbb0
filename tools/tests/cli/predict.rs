//! `lanai predict`.

use std::fs;

use serde_json::Value;

use crate::{expect_usage_error, run_json, run_lanai};

const TABLE: &str = "Size (bytes)\tDelay (\u{b5}s)\n0\t5\n100\t6\n200\t7\n1000\t30\n2000\t35\n3000\t40\n";

fn predict_delays(args: &[&str]) -> Vec<f64> {
    let rows = run_json(args);
    assert!(rows.iter().all(|row| row["name"] == "delay" && row["unit"] == "us"));
    rows.iter().map(|row| (row["value"].as_f64().unwrap() * 1e3).round() / 1e3).collect()
}

#[test]
fn saved_model_predicts_same_delays_as_table() {
    let directory = tempfile::tempdir().unwrap();
    let [table, model, plot] =
        ["t.txt", "m.toml", "p.svg"].map(|name| directory.path().join(name).display().to_string());
    let utf16_table: Vec<u8> = format!("\u{feff}{TABLE}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    fs::write(&table, utf16_table).unwrap();

    let at = ["--at", "2KiB", "--at", "50"];
    assert_eq!(
        predict_delays(&[&["predict", &table, "--save", &model, "--svg", &plot], &at[..]].concat()),
        [35.24, 5.5]
    );
    assert_eq!(predict_delays(&[&["predict", &model], &at[..]].concat()), [35.24, 5.5]);
    assert!(fs::read_to_string(plot).unwrap().contains("measured"));
    assert_eq!(run_json(&["predict", &table])[0]["value"], 2.0);
}

#[test]
fn predict_rejects_invalid_input_and_preserves_input_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let path = file.path().to_str().unwrap();
    fs::write(path, TABLE).unwrap();
    assert!(
        expect_usage_error(&["predict", path, "--save", path]).contains("cannot overwrite the input file")
    );
    assert!(expect_usage_error(&["predict", path, "--unit", "ms"]).contains("in us, not in ms"));
    assert_eq!(fs::read_to_string(path).unwrap(), TABLE);

    fs::write(path, "size,time\n1,2\n2,3\n").unwrap();
    assert!(
        expect_usage_error(&["predict", path])
            .contains(&format!("{path}: line 2: the unit of \"time\" is ambiguous"))
    );
    assert!(expect_usage_error(&["predict", "/dev/zero"]).contains("larger than the limit"));
}

#[test]
fn shared_link_delays_are_multiples_of_packet_time() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let path = file.path().to_str().unwrap();
    fs::write(path, "0,13\n1000,13\n").unwrap();
    let streams = ["--stream", "0:4", "--stream", "1:5", "--stream", "2:6", "--stream", "7:3"];
    let size = (997 - lanai_transport::FRAME_OVERHEAD).to_string();
    let args = [&["predict", path, "--at", &size, "--topology", "chain:2x4"], &streams[..]].concat();
    let stream_delays = |stream: &str| -> Vec<f64> {
        let rows =
            run_json(&args).into_iter().filter(|row| row["name"] == "delay" && row["stream"] == stream);
        rows.map(|row| (row["value"].as_f64().unwrap() * 1e3).round() / 1e3).collect()
    };
    // Including header, route, CRC and gap, each packet has 1,000 bytes and occupies the link for 4 us.
    assert_eq!(stream_delays("1:5"), [13.0, 17.0, 21.0]);
    assert_eq!(stream_delays("7:3"), [13.0]);
    assert!(
        expect_usage_error(&["predict", path, "--topology", "chain:2", "--stream", "0:2:8"])
            .contains("0 to 1")
    );
}

#[test]
fn predict_warns_when_prediction_is_unreliable() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let path = file.path().to_str().unwrap();
    let capture_warnings = |table: &str, options: &str| {
        fs::write(path, table).unwrap();
        let args = ["predict", path, "--at", "8"].into_iter().chain(options.split_whitespace());
        let output = run_lanai(&Vec::from_iter(args));
        assert!(output.status.success());
        String::from_utf8(output.stderr).unwrap()
    };
    assert_eq!(capture_warnings(TABLE, "--topology chain:3x2 --stream 0:4 --stream 1:5"), "");
    assert!(
        capture_warnings(TABLE, "--topology chain:3x2 --stream 0:4 --stream 1:4").contains("shares a NIC")
    );
    assert!(capture_warnings("5,1\n6,1000\n7,2000\n8,3000\n", "").contains("the correct columns"));
}

/// Runs `lanai predict` on a file with `contents`.
fn run_predict(contents: &str, options: &str) -> Vec<Value> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, contents).unwrap();
    let args = ["predict", file.path().to_str().unwrap()].into_iter().chain(options.split_whitespace());
    run_json(&Vec::from_iter(args))
}

/// Returns the value of the first row called `name`.
fn get_value(rows: &[Value], name: &str) -> f64 {
    rows.iter().find(|row| row["name"] == name).expect(name)["value"].as_f64().unwrap()
}

/// 3 us plus 80 us per MB, which is 100 Gb/s of payload.
const FAST_LINK: &str = "bytes,us\n0,3\n500000,43\n1000000,83\n";
const TWO_STREAMS: &str = "--at 1000000 --stream 0:2 --stream 1:3";

#[test]
fn link_rate_comes_from_fit_unless_cluster_file_specifies_one() {
    let rows = run_predict(FAST_LINK, &format!("{TWO_STREAMS} --topology chain:2x2"));
    assert!((get_value(&rows, "delay") / 163.0 - 1.0).abs() < 0.03, "{rows:?}");

    let file = tempfile::NamedTempFile::new().unwrap();
    for (keys, expected_gigabits) in [
        ("", 100.0..103.0),
        ("network.rate = '200 Gb/s'", 199.9..200.1),
        ("network.profile = 'myri-10g'", 9.9..10.1),
        ("profile = 'myrinet-2000'", 1.9..2.1),
    ] {
        fs::write(&file, format!("network.topology = 'chain:2x2'\n{keys}")).unwrap();
        let rows = run_predict(FAST_LINK, &format!("{TWO_STREAMS} --cluster {}", file.path().display()));
        assert!(expected_gigabits.contains(&get_value(&rows, "link-rate")), "{keys}: {rows:?}");
    }
}

#[test]
fn divide_by_n_does_not_multiply_host_overhead() {
    let rows = run_predict("bytes,us\n0,100\n1000000,180\n", &format!("{TWO_STREAMS} --topology chain:2x2"));
    assert!((get_value(&rows, "divide-by-n") - 260.0).abs() < 0.5, "{rows:?}");
}

#[test]
fn spread_prints_percentiles_within_delay_range() {
    let rows = run_predict(FAST_LINK, &format!("{TWO_STREAMS} --topology chain:2x2 --spread 80us"));
    let delays =
        ["delay-min", "delay-p5", "delay", "delay-p95", "delay-max"].map(|name| get_value(&rows, name));
    // Each message waits for 80 us minus the difference d of the start times, and P(d > x) = (1 - x / 80 us)^2.
    let expected = [0.0, 0.05, 0.5, 0.95, 1.0].map(|quantile: f64| 83.0 + 80.0 * quantile.sqrt());
    assert!(
        delays.iter().zip(expected).all(|(delay, expected)| (delay - expected).abs() < 2.0),
        "{delays:?}"
    );
}

#[test]
fn reported_error_is_cross_validated() {
    // Without the 30 us at 1000 B, the first segment predicts 15 us there.
    let rows = run_predict(TABLE, "");
    assert!(
        get_value(&rows, "in-sample-error-worst") < 0.01
            && (get_value(&rows, "error-worst") - 50.0).abs() < 0.01,
        "{rows:?}"
    );
}

#[test]
fn table_option_selects_one_of_several_tables() {
    let text = "TCP\nbytes,us\n0,20\n1000,30\nUDP\nbytes,us\n0,10\n1000,15\n";
    assert!((get_value(&run_predict(text, "--table udp --at 1000"), "delay") - 15.0).abs() < 1e-9);
}
