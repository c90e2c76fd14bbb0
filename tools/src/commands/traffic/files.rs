//! Writes the CSV tables and SVG plots of `lanai traffic --out`.

use std::io;
use std::path::Path;

use lanai_fabric::traffic::DeliveryStats;
use lanai_fabric::{AdmissionControl, Network};
use serde::Serialize;

use super::args::{Args, LoadPoint};
use crate::plot::{Axis, LinePlot, Series};
use crate::studies::write_csv;

/// Maximum number of curves that remain distinguishable in one plot.
const MAX_CURVES: usize = 8;

#[derive(Serialize)]
struct LoadRow {
    offered_load: f64,
    traffic: String,
    accepted_load: f64,
    packets: u64,
    saturated: bool,
    latency_mean_us: Option<f64>,
    latency_median_us: Option<f64>,
    latency_p99_us: Option<f64>,
    latency_worst_us: Option<f64>,
    jitter_us: Option<f64>,
    accepted_load_ci95: f64,
    latency_mean_ci95_us: Option<f64>,
    jitter_ci95_us: Option<f64>,
}

#[derive(Serialize)]
struct QuantileRow {
    offered_load: f64,
    traffic: String,
    fraction: f64,
    latency_us: f64,
}

#[derive(Serialize)]
struct LinkRow {
    offered_load: f64,
    from: String,
    to: String,
    busy: f64,
    reserved: f64,
    packets: u64,
    stops: u64,
    order_errors: u64,
    peak_buffer_bytes: u64,
}

/// Returns the statistics of all traffic, followed by those of each group if there are several.
fn list_group_stats(point: &LoadPoint, args: &Args) -> Vec<(String, DeliveryStats)> {
    let groups =
        args.group_names().zip(point.result.groups.clone()).filter(|_| point.result.groups.len() > 1);
    [("all".to_owned(), point.result.total())].into_iter().chain(groups).collect()
}

fn select_plotted_points(points: &[LoadPoint]) -> impl Iterator<Item = &LoadPoint> {
    points.iter().step_by(points.len().div_ceil(MAX_CURVES))
}

fn format_load(point: &LoadPoint) -> String {
    format!("load {}{}", point.load, if point.result.is_saturated { ", saturated" } else { "" })
}

pub(super) fn write_loads(output_directory: &Path, points: &[LoadPoint], args: &Args) -> io::Result<()> {
    let finite = |value: f64| value.is_finite().then_some(value);
    let mut rows = Vec::new();
    for point in points {
        rows.extend(list_group_stats(point, args).into_iter().map(|(traffic, stats)| LoadRow {
            offered_load: point.load,
            traffic,
            accepted_load: point.result.accepted_load_of(&stats),
            packets: stats.packet_count,
            saturated: stats.is_saturated,
            latency_mean_us: finite(stats.mean_latency_us()),
            latency_median_us: finite(stats.latency_quantile_us(0.5)),
            latency_p99_us: finite(stats.latency_quantile_us(0.99)),
            latency_worst_us: finite(stats.latency_quantile_us(1.0)),
            jitter_us: finite(stats.jitter_us()),
            accepted_load_ci95: point.result.load_half_width(&stats),
            latency_mean_ci95_us: point.result.latency_half_width(&stats).and_then(finite),
            jitter_ci95_us: point.result.jitter_half_width(&stats).and_then(finite),
        }));
    }
    let group_count = rows.len() / points.len();
    // `estimate` returns a row's value and the half width of its confidence interval.
    let build_plot = |title, y_axis, estimate: fn(&LoadRow) -> [Option<f64>; 2]| {
        let mut plot = LinePlot::new(title, Axis::linear("offered load"), y_axis);
        for group in 0..group_count {
            let group_rows = || rows[group..].iter().step_by(group_count);
            let column = |index: usize| group_rows().map(move |row| estimate(row)[index].unwrap_or(f64::NAN));
            let loads = group_rows().map(|row| row.offered_load);
            let series = Series::new(&rows[group].traffic, loads.zip(column(0)))
                .with_confidence_intervals(column(1))
                .with_saturation_flags(group_rows().map(|row| row.saturated));
            plot = plot.with_series(series);
        }
        plot
    };
    let get_load = |row: &LoadRow| [Some(row.accepted_load), Some(row.accepted_load_ci95)];
    build_plot("Throughput", Axis::linear("accepted load"), get_load)
        .save(output_directory.join("load.svg"))?;
    let get_latency = |row: &LoadRow| [row.latency_mean_us, row.latency_mean_ci95_us];
    build_plot("Latency", Axis::log("mean latency (us)"), get_latency)
        .save(output_directory.join("latency.svg"))?;
    write_csv(&output_directory.join("load.csv"), &rows)
}

pub(super) fn write_distributions(
    output_directory: &Path,
    points: &[LoadPoint],
    args: &Args,
) -> io::Result<()> {
    let build_cdf = |stats: &DeliveryStats| -> Vec<(f64, f64)> {
        let fractions = (0..100).map(|percent| f64::from(percent) / 100.0).chain([0.999, 0.9999, 1.0]);
        fractions
            .filter(|_| stats.packet_count > 0)
            .map(|fraction| (stats.latency_quantile_us(fraction), fraction))
            .collect()
    };
    let mut rows = Vec::new();
    for point in points {
        for (traffic, stats) in list_group_stats(point, args) {
            rows.extend(build_cdf(&stats).into_iter().map(|(latency_us, fraction)| QuantileRow {
                offered_load: point.load,
                traffic: traffic.clone(),
                fraction,
                latency_us,
            }));
        }
    }
    write_csv(&output_directory.join("distribution.csv"), rows)?;
    let curves = match points {
        [point] => list_group_stats(point, args),
        _ => select_plotted_points(points).map(|point| (format_load(point), point.result.total())).collect(),
    };
    let plot =
        LinePlot::new("Latency distribution", Axis::log("latency (us)"), Axis::linear("fraction of packets"));
    let plot = curves
        .iter()
        .fold(plot, |plot, (name, stats)| plot.with_series(Series::new(name, build_cdf(stats)).curve()));
    plot.save(output_directory.join("distribution.svg"))
}

pub(super) fn write_links(
    output_directory: &Path,
    points: &[LoadPoint],
    network: &Network,
    admission: &AdmissionControl,
) -> io::Result<()> {
    let wiring = network.wiring();
    let rows = points.iter().flat_map(|LoadPoint { load, result }| {
        wiring.links().zip(&result.links).map(|(link, link_stats)| LinkRow {
            offered_load: *load,
            from: wiring.hop(link).from.to_string(),
            to: wiring.hop(link).to.to_string(),
            busy: result.link_utilization(link),
            reserved: admission.reserved_bits_per_second(link) as f64
                / wiring.cable(link).params.rate.bits_per_second() as f64,
            packets: link_stats.packet_count,
            stops: link_stats.stop_count,
            order_errors: link_stats.order_error_count,
            peak_buffer_bytes: link_stats.peak_outstanding_credit_bytes,
        })
    });
    write_csv(&output_directory.join("links.csv"), rows)?;
    let (x_axis, y_axis) = (Axis::linear("links, busiest first"), Axis::linear("fraction of time busy"));
    let plot = LinePlot::new("Link utilization", x_axis, y_axis);
    let plot = select_plotted_points(points).fold(plot, |plot, point| {
        let mut utilizations = Vec::from_iter(wiring.links().map(|link| point.result.link_utilization(link)));
        utilizations.sort_unstable_by(|a, b| b.total_cmp(a));
        plot.with_series(Series::new(&format_load(point), (1..).map(f64::from).zip(utilizations)).curve())
    });
    plot.save(output_directory.join("links.svg"))
}
