//! The tables, plots and summary of the QoS study.

use lanai_fabric::ChannelPolicy;
use lanai_protocol::Class;
use serde::Serialize;

use super::experiment::{Estimate, LOAD_COUNT, LoadPoint, Metric, POLICIES, Results, RunParams};
use super::workload::{LINK_RATE, PORT_MEMORY, TOPOLOGY};
use crate::error::Result;
use crate::plot::{Axis, LinePlot, Series};
use crate::report::Row;
use crate::studies::output::{MarkdownTable, Study};

#[derive(Serialize)]
struct ClassRow {
    /// The [`ChannelPolicy`].
    design: String,
    load: f64,
    class: String,
    /// The [`Metric`].
    figure: String,
    value: Option<f64>,
    half_width_95: Option<f64>,
    saturated: bool,
}

#[derive(Serialize)]
struct SwitchRow {
    /// The [`ChannelPolicy`].
    design: String,
    load: f64,
    queues_per_port_and_output: usize,
    memory_per_port_bytes: u64,
    peak_memory_used_bytes: u64,
    order_errors_per_packet: f64,
}

/// A metric of one class at one load, and its value with one virtual channel for each class.
struct Comparison {
    load: f64,
    class: Class,
    value: f64,
    baseline: f64,
}

impl Comparison {
    fn difference_percent(&self) -> f64 {
        (self.value / self.baseline - 1.0) * 100.0
    }
}

fn find_largest_difference(comparisons: impl Iterator<Item = Comparison>) -> Option<Comparison> {
    comparisons.max_by(|a, b| a.difference_percent().abs().total_cmp(&b.difference_percent().abs()))
}

pub(super) fn write_report(study: &mut Study, results: &Results) -> Result<()> {
    write_tables(study, results)?;
    for metric in Metric::ALL {
        save_plots(study, results, metric)?;
    }
    let RunParams { run_count, duration, .. } = results.params;
    study.append_summary(&format!(
        "# Full QoS on two virtual channels\n\nThe network is {TOPOLOGY} at {LINK_RATE}, with {PORT_MEMORY} at each \
         port under every policy. Eight classes offer equal loads to Zipf destinations. Each point is {run_count} \
         runs of {duration:?}, with the same traffic for the three policies; ± is the 95% confidence interval. The \
         queues of a saturated class grow, so its latencies depend on the length of the run."
    ))?;
    report_differences(study, results)?;
    POLICIES
        .iter()
        .try_for_each(|&policy| report_full_load(study, &results.points_of(policy)[LOAD_COUNT - 1]))
}

fn write_tables(study: &Study, results: &Results) -> Result<()> {
    let mut class_rows = Vec::new();
    for point in &results.points {
        for &class in Class::ALL.iter().rev() {
            class_rows.extend(Metric::ALL.map(|metric| {
                let Estimate { mean, half_width } = point.estimate(class, metric);
                ClassRow {
                    design: point.policy.to_string(),
                    load: point.load,
                    class: class.to_string(),
                    figure: metric.to_string(),
                    value: mean.is_finite().then_some(mean),
                    half_width_95: half_width.is_finite().then_some(half_width),
                    saturated: point.is_saturated(class),
                }
            }));
        }
    }
    study.write_csv("classes.csv", class_rows)?;
    let switch_rows = results.points.iter().map(|point| SwitchRow {
        design: point.policy.to_string(),
        load: point.load,
        queues_per_port_and_output: point.policy.vc_count(),
        memory_per_port_bytes: PORT_MEMORY.0,
        peak_memory_used_bytes: point.peak_buffer_bytes(),
        order_errors_per_packet: point.order_errors_per_packet(),
    });
    study.write_csv("switches.csv", switch_rows)
}

/// Plots `metric` for all classes under each policy, and for the control class under all policies.
fn save_plots(study: &Study, results: &Results, metric: Metric) -> Result<()> {
    let y_axis = match metric {
        Metric::Throughput => Axis::linear("accepted load"),
        Metric::MeanLatency => Axis::log("mean latency (us)"),
        Metric::P99Latency => Axis::log("99th percentile (us)"),
        Metric::MaxLatency => Axis::log("maximum latency (us)"),
        Metric::Jitter => Axis::log("jitter (us)"),
    };
    let build_plot = |title: &str| LinePlot::new(title, Axis::linear("offered load"), y_axis.clone());
    let build_series = |name: &str, policy, class| {
        let points = results.points_of(policy);
        Series::new(name, points.iter().map(|point| (point.load, point.estimate(class, metric).mean)))
            .with_confidence_intervals(points.iter().map(|point| point.estimate(class, metric).half_width))
            .with_saturation_flags(points.iter().map(|point| point.is_saturated(class)))
    };
    let mut control_plot = build_plot("Control traffic");
    for policy in POLICIES {
        let all_series = Class::ALL.iter().rev().map(|&class| build_series(class.into(), policy, class));
        let plot = all_series.fold(build_plot(&format!("Switches: {policy}")), LinePlot::with_series);
        plot.save(study.output_path(&format!("{metric}-{policy}.svg")))?;
        control_plot = control_plot.with_series(build_series(&policy.to_string(), policy, Class::Control));
    }
    Ok(control_plot.save(study.output_path(&format!("{metric}-control.svg")))?)
}

/// Reports the largest differences between the two-channel policies and one channel for each class.
fn report_differences(study: &mut Study, results: &Results) -> Result<()> {
    let ordered = (ChannelPolicy::TwoOrdered, "QoS classes", &Class::ALL[Class::ControlledLoad.index()..]);
    let plain = (ChannelPolicy::TwoPlain, "control", &[Class::Control][..]);
    let mut table = MarkdownTable::new(
        "Largest difference | Result | Class and load | Expected | Loads at which that holds",
    );
    for (row_name, (policy, class_names, classes), metric, expectation, expected_percent) in [
        ("ordered-latency-gap", ordered, Metric::MeanLatency, "within 15%", -15.0..=15.0),
        ("ordered-p99-gap", ordered, Metric::P99Latency, "within 15%", -15.0..=15.0),
        ("ordered-throughput-gap", ordered, Metric::Throughput, "within 2%", -2.0..=2.0),
        ("plain-control-gap", plain, Metric::MeanLatency, "above 15%", 15.0..=f64::INFINITY),
        ("plain-control-p99-gap", plain, Metric::P99Latency, "above 15%", 15.0..=f64::INFINITY),
    ] {
        let point_pairs = results.points_of(policy).iter().zip(results.points_of(ChannelPolicy::PerClass));
        let largest_by_load = point_pairs.filter_map(|(point, baseline)| {
            find_largest_difference(classes.iter().map(|&class| Comparison {
                load: point.load,
                class,
                value: point.estimate(class, metric).mean,
                baseline: baseline.estimate(class, metric).mean,
            }))
        });
        let passing = largest_by_load
            .clone()
            .filter(|comparison| expected_percent.contains(&comparison.difference_percent()));
        let passing_loads = Vec::from_iter(passing.map(|comparison| comparison.load.to_string())).join(", ");
        let passing_loads = if passing_loads.is_empty() { "none" } else { &passing_loads };

        let largest = find_largest_difference(largest_by_load).expect("every policy has loads and classes");
        let (percent, Comparison { load, class, value, baseline }) = (largest.difference_percent(), largest);
        study.print_row(
            &Row::new(row_name, percent, "%").with("class", class.to_string()).with("load", load),
        )?;
        let (precision, unit) = if metric == Metric::Throughput { (4, "") } else { (2, " us") };
        table.add_row(&format!(
            "{policy}, {class_names}, {metric} | {percent:+.1}%, {value:.precision$} against \
             {baseline:.precision$}{unit} | {class} at load {load} | {expectation} | {passing_loads}"
        ));
    }
    study.append_summary(&format!("## Comparison with one channel for each class\n\n{table}"))
}

fn report_full_load(study: &mut Study, point: &LoadPoint) -> Result<()> {
    let (policy, order_errors) = (point.policy, point.order_errors_per_packet());
    study.print_row(&Row::new("order-errors", order_errors, "/packet").with("design", policy.to_string()))?;
    let mut table = MarkdownTable::new("Class | Throughput | Mean latency (us) | 99th percentile (us)");
    for &class in Class::ALL.iter().rev() {
        let format_estimate = |(metric, precision): (Metric, usize)| {
            let Estimate { mean, half_width } = point.estimate(class, metric);
            if mean.is_finite() {
                format!("{mean:.precision$} ± {half_width:.precision$}")
            } else {
                "starved".into()
            }
        };
        let cells =
            [(Metric::Throughput, 4), (Metric::MeanLatency, 2), (Metric::P99Latency, 2)].map(format_estimate);
        let suffix = if point.is_saturated(class) { " (saturated)" } else { "" };
        table.add_row(&format!("{class}{suffix} | {}", cells.join(" | ")));
    }
    study.append_summary(&format!(
        "## {policy} at full load\n\n{} virtual channels; {order_errors:.3} order errors per packet; at most {} \
         bytes in use at a port.\n\n{table}",
        policy.vc_count(),
        point.peak_buffer_bytes()
    ))
}
