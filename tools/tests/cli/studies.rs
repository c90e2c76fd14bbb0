//! `lanai study`. The `qos` and `two-layer` studies have shorter runs in their own modules.

use std::fs;
use std::ops::Range;

use serde_json::Value;

use crate::{get_row_value, run_json};

#[test]
fn via_profiles_match_their_published_figures() {
    let output_directory = tempfile::tempdir().unwrap();
    let rows = run_json(&["study", "via", "--out", output_directory.path().to_str().unwrap()]);
    let compared = Vec::from_iter(rows.iter().filter_map(|row| Some((row, row["published"].as_f64()?))));
    assert_eq!(compared.len(), 10);
    for (row, published) in compared {
        let tolerance = if row["name"] == "two-way" { 0.10 } else { 0.05 };
        assert!((row["value"].as_f64().unwrap() / published - 1.0).abs() < tolerance, "{row}");
    }
    for (file, expected_text) in [
        ("summary.md", "assumes that processor cycles"),
        ("via.csv", "RDMA write"),
        ("profiles.csv", "two-way"),
        ("latency.svg", "GM, published"),
        ("bandwidth.svg", "GM two-way, published"),
    ] {
        assert!(
            fs::read_to_string(output_directory.path().join(file)).unwrap().contains(expected_text),
            "{file}"
        );
    }
}

fn run_study(name: &str, files: &[&str]) -> Vec<Value> {
    let directory = tempfile::tempdir().unwrap();
    let rows = run_json(&["study", name, "--out", directory.path().to_str().unwrap()]);
    files
        .iter()
        .for_each(|file| assert!(fs::metadata(directory.path().join(file)).unwrap().len() > 100, "{file}"));
    rows
}

#[test]
fn delay_study_predictions_cover_simulated_delays() {
    let files = ["summary.md", "alone.csv", "shared.csv", "alone.svg", "shared.svg", "scattered.svg"];
    let rows = run_study("delay", &files);
    let get_values = |name: &str, start: Option<&str>| {
        let matches = rows.iter().filter(|row| row["name"] == name && row["start"].as_str() == start);
        let values = Vec::from_iter(matches.map(get_row_value));
        assert_eq!(values.len(), if start.is_some() { 5 } else { 1 }, "{name}");
        values
    };
    let assert_within = |name: &str, start: &str, expected: Range<f64>| {
        let values = get_values(name, Some(start));
        assert!(values.iter().all(|value| expected.contains(value)), "{name}, {start}: {values:?}");
    };
    assert!(
        get_values("piecewise-error-median", None)[0] * 5.0 < get_values("one-line-error-median", None)[0]
    );
    for start in ["together", "back-to-back"] {
        assert_within("set-coverage", start, 90.0..100.1);
    }
    assert_within("divide-by-n-error-median", "together", 0.0..20.0);
    assert_within("range-coverage-by-size", "scattered", 99.0..100.1);
    assert_within("p5-p95-coverage-by-size", "scattered", 90.0..100.1);
    let widths =
        ["p5-p95-width-by-size", "range-width-by-size"].map(|name| get_values(name, Some("scattered")));
    assert!(widths[0].iter().zip(&widths[1]).all(|(interval, range)| interval < range), "{widths:?}");
}

#[test]
fn rate_study_shares_are_within_two_percent() {
    let directory = tempfile::tempdir().unwrap();
    let rows = run_json(&["study", "rate", "--out", directory.path().to_str().unwrap()]);
    assert_eq!(rows.len(), 9);
    for row in rows {
        let is_uncontrolled =
            row["control"] == "off" || (row["senders"] == "three-nics" && row["control"] == "reservations");
        assert_eq!(row["value"].as_f64().unwrap() > 2.0, is_uncontrolled, "{row}");
    }
    for file in ["summary.md", "shares.csv", "shares.svg", "timeline.csv", "timeline.svg"] {
        assert!(directory.path().join(file).metadata().unwrap().len() > 100, "{file}");
    }
}

#[test]
fn collectives_study_ratios_are_in_expected_ranges() {
    let directory = tempfile::tempdir().unwrap();
    let rows = run_json(&["study", "collectives", "--out", directory.path().to_str().unwrap()]);
    let values = |name: &str| {
        Vec::from_iter(
            rows.iter().filter(|row| row["name"] == name).map(|row| row["value"].as_f64().unwrap()),
        )
    };
    assert!(matches!(values("multicast-over-host-tree")[..], [(2.0..), (2.0..)]));
    assert!(matches!(values("multicast-over-best-host")[..], [(2.0..), (2.0..)]));
    assert!(matches!(values("nic-barrier-over-best")[..], [1.95..2.1, 1.4..1.55]));
    assert!(matches!(values("nic-barrier-no-multicast")[..], [1.0..1.05, 1.1..1.2]));
    assert!(matches!(values("multicast-growth-8-to-64")[..], [..1.1, ..1.1]));
    assert!(matches!(values("busy-host-delay")[..], [(4000.0..), ..1.0, ..1.0]));
    assert!(directory.path().join("barrier-0-atm.svg").exists());
}
