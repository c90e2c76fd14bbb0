//! `lanai::grid`, the library interface for sweeping a custom program.

use std::time::Duration;

use lanai::grid::Grid;
use lanai_userlib::group::Sum;

fn build_grid() -> Grid {
    let latencies = [1, 100].map(Duration::from_millis).into();
    Grid { site_count: 2, nodes_per_site: 2, latencies, rates: vec!["10 MB/s".parse().unwrap()] }
}

#[test]
fn grid_sweep_adds_wan_latency_once() {
    let program = |group: &lanai_userlib::Group| {
        group.runtime().spend(Duration::from_millis(100));
        let mut count = [1];
        group.all_reduce(&mut count, Sum).map(|()| count[0])
    };
    let surface = build_grid().sweep(program).unwrap();
    assert_eq!(surface.runs[0][1].results, [4; 4]);
    assert_eq!(Vec::from_iter(surface.speed_ups()[0].iter().map(|percent| percent.round())), [99.0, 50.0]);
}

#[test]
fn grid_sweep_returns_error_of_failed_rank() {
    let error =
        build_grid().sweep(|group| group.send(if group.rank() == 2 { 9 } else { 0 }, 0, &[1])).unwrap_err();
    assert_eq!(error.to_string(), "rank 2: destination rank is 9; expected 0 to 3");
}

#[test]
fn grid_sweep_rejects_empty_dimension() {
    for (grid, expected) in [
        (Grid { site_count: 0, ..build_grid() }, "site_count"),
        (Grid { nodes_per_site: 0, ..build_grid() }, "nodes_per_site"),
        (Grid { latencies: Vec::new(), ..build_grid() }, "latencies"),
        (Grid { rates: Vec::new(), ..build_grid() }, "rates"),
    ] {
        let error = grid.sweep(|group| group.barrier()).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}
