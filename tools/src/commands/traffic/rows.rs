//! Builds the rows that `lanai traffic` prints.

use lanai_fabric::traffic::{DeliveryStats, RunStats};
use lanai_fabric::{ChannelPolicy, Network};

use super::args::{Args, LoadPoint};
use crate::report::Row;

/// Returns the rows for one load. The text output of a sweep omits the details; JSON output includes all rows.
pub(crate) fn build_rows(point: &LoadPoint, args: &Args, network: &Network, json: bool) -> Vec<Row> {
    let (result, total) = (&point.result, point.result.total());
    let is_sweep = args.load.0.len() > 1;
    let has_details = json || !is_sweep;
    let accepted_load = Row::new("accepted-load", result.accepted_load(), "of link");
    let mut rows = vec![
        with_interval(accepted_load, Some(result.load_half_width(&total))),
        build_mean_latency_row("", result, &total),
        Row::new("packets", total.packet_count as f64, "packets"),
        Row::new("saturated", f64::from(result.is_saturated), "flag"),
    ];
    for (name, count) in [("lost", result.lost_count), ("duplicated", result.duplicate_count)] {
        rows.extend((count > 0).then(|| Row::new(name, count as f64, "packets")));
    }
    if has_details {
        rows.extend(build_distribution_rows("", result, &total));
        rows.extend(build_link_rows(result, network));
    }
    if result.groups.len() > 1 {
        for (group, (name, stats)) in args.group_names().zip(&result.groups).enumerate() {
            let (kind, throughput) = if group < args.class.len() {
                let row = Row::new("class-load", result.accepted_load_of(stats), "of link");
                ("class", with_interval(row, Some(result.load_half_width(stats))))
            } else {
                let rate = stats.byte_count as f64 * 8e-6 / result.duration.as_secs_f64();
                let half_width = result.byte_rate_half_width(stats) * 8e-6;
                ("reservation", with_interval(Row::new("reservation-rate", rate, "Mb/s"), Some(half_width)))
            };
            let prefix = format!("{kind}-");
            let mut group_rows = vec![throughput, build_mean_latency_row(&prefix, result, stats)];
            if has_details {
                group_rows.extend(build_distribution_rows(&prefix, result, stats));
            }
            rows.extend(group_rows.into_iter().map(|row| row.with(kind, &*name)));
        }
    }
    // The latency of a class that delivered no packets is NaN.
    rows.retain(|row| row.value.is_finite());
    rows.into_iter().map(|row| if json || is_sweep { row.with("load", point.load) } else { row }).collect()
}

/// Adds the `half_width` of a mean's 95% confidence interval. `None` means that the run has no steady state.
fn with_interval(row: Row, half_width: Option<f64>) -> Row {
    match half_width {
        Some(half_width) => row.with("ci95", format!("{half_width:.1e}").parse().unwrap_or(half_width)),
        None => row.with("steady", false),
    }
}

fn build_mean_latency_row(prefix: &str, result: &RunStats, stats: &DeliveryStats) -> Row {
    let row = Row::new(format!("{prefix}latency-mean"), stats.mean_latency_us(), "us");
    with_interval(row, result.latency_half_width(stats))
}

fn build_distribution_rows(prefix: &str, result: &RunStats, stats: &DeliveryStats) -> [Row; 4] {
    let new_row = |name: &str, value| Row::new(format!("{prefix}{name}"), value, "us");
    [
        new_row("latency-median", stats.latency_quantile_us(0.5)),
        new_row("latency-p99", stats.latency_quantile_us(0.99)),
        new_row("latency-worst", stats.latency_quantile_us(1.0)),
        with_interval(new_row("jitter", stats.jitter_us()), result.jitter_half_width(stats)),
    ]
}

fn build_link_rows(result: &RunStats, network: &Network) -> Vec<Row> {
    let utilizations =
        Vec::from_iter(network.wiring().links().map(|link| (link, result.link_utilization(link))));
    let total: f64 = utilizations.iter().map(|&(_, utilization)| utilization).sum();
    let mean = Row::new("link-use-mean", total / utilizations.len() as f64, "of time");
    let mut rows = vec![with_interval(mean, Some(result.link_utilization_half_width()))];
    rows.extend(utilizations.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).map(|(link, peak)| {
        Row::new("link-use-peak", peak, "of time").with("link", network.wiring().hop(link).to_string())
    }));
    if network.switch_params().channel_policy == ChannelPolicy::StopGo {
        let stop_count: u64 = result.links.iter().map(|link| link.stop_count).sum();
        rows.push(Row::new("stops", stop_count as f64, "symbols"));
    } else {
        rows.push(Row::new("buffer-peak", result.peak_buffer_bytes() as f64, "B"));
    }
    if result.groups.len() > 1 {
        rows.push(Row::new("order-errors", result.order_error_count() as f64, "packets"));
    }
    rows.push(Row::new("simulated-time", result.duration.as_secs_f64() * 1e3, "ms"));
    rows
}
