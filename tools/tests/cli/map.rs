//! `lanai map`.

use std::fs;

use crate::{expect_usage_error, get_row_value, run_json, run_lanai};

#[test]
fn map_discovers_and_draws_cluster_file() {
    let directory = tempfile::tempdir().unwrap();
    let [file, dot, svg] =
        ["c.toml", "c.dot", "c.svg"].map(|name| directory.path().join(name).display().to_string());
    for (topology, counts) in [("torus:3x3", [9.0, 9.0, 27.0]), ("clos:32", [32.0, 12.0, 64.0])] {
        fs::write(&file, format!("network.topology = '{topology}'")).unwrap();
        let rows = run_json(&["map", &file, "--dot", &dot, "--svg", &svg]);
        assert_eq!([0, 1, 2].map(|row| get_row_value(&rows[row])), counts);
        assert_eq!(fs::read_to_string(&dot).unwrap().matches(" -- ").count() as f64, counts[2]);
        let drawing = fs::read_to_string(&svg).unwrap();
        assert!(drawing.matches("<circle").count() as f64 == counts[0] && !drawing.contains("NaN"));
    }
    assert!(expect_usage_error(&["map", &file, "--watch"]).contains("running cluster"));
    fs::write(&file, "[[outage]]\ncable = 'nic0'").unwrap();
    let output = run_lanai(&["map", &file]);
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("no scout came back"));
}

#[test]
fn map_svg_curves_overlapping_links() {
    let directory = tempfile::tempdir().unwrap();
    let [file, svg] = ["c.toml", "c.svg"].map(|name| directory.path().join(name).display().to_string());
    // Three gateways in a row, a parallel link between two of them, and a link from a switch to itself.
    let extra = "{ ends = ['switch3.7', 'switch4.7'] }, { ends = ['switch0.7', 'switch0.8'] }";
    let network = format!("topology = 'crossbar:1'\nwide-area.clusters = 3\ncable = [{extra}]");
    fs::write(&file, format!("[network]\n{network}")).unwrap();
    run_json(&["map", &file, "--svg", &svg]);
    let drawing = fs::read_to_string(&svg).unwrap();
    let is_curved = |ends: &str| {
        let path = drawing.lines().find(|line| line.contains(ends)).unwrap().split('"').nth(1).unwrap();
        let heights = Vec::from_iter(path[1..].split([' ', 'C']).skip(1).step_by(2));
        heights[1] != heights[0]
    };
    assert!(!is_curved("switch3.1 to switch4.0") && !is_curved("switch4.2 to switch5.1"));
    assert!(
        ["switch3.2 to switch5.0", "switch3.7 to switch4.7", "switch0.7 to switch0.8"]
            .into_iter()
            .all(is_curved)
    );
}
