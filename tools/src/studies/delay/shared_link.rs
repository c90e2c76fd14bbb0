//! Compares the predictions for streams on one link with simulated delays.

use std::ops::RangeInclusive;

use lanai_fabric::predict::{DelayModel, Stream, median};
use lanai_firmware::cluster::Cluster;

use super::measure::{NODES_PER_SWITCH, START_JITTER, StartMode, measure_delays};
use super::metrics::{INTERVAL_METRICS, INTERVAL_TOLERANCE, Metric, Observation, VALUE_METRICS};
use crate::error::{CommandError, Result};
use crate::plot::{Axis, LinePlot, Series};
use crate::report::Row;
use crate::studies::output::{MarkdownTable, Study};
use crate::sweep::run_in_parallel;

const START_MODES: [StartMode; 3] = [StartMode::Together, StartMode::BackToBack, StartMode::Scattered];
const STREAM_COUNTS: RangeInclusive<usize> = 2..=NODES_PER_SWITCH - 1;
const SIZES: [u64; 5] = [256, 1024, 4000, 16 << 10, 64 << 10];
const SIMULTANEOUS_PLOT_BYTES: u64 = 4000;
const SCATTERED_PLOT_BYTES: u64 = 64 << 10;

/// The parameter by which a table groups the observations.
#[derive(Clone, Copy)]
enum Grouping {
    Size,
    StreamCount,
}

pub(super) fn evaluate_predictions(study: &mut Study, cluster: &Cluster, model: &DelayModel) -> Result<()> {
    let round_count = if study.is_full() { 200 } else { 20 };
    let observations = collect_observations(cluster, model, round_count)?;
    let by_size = report_metrics(study, &observations, &START_MODES, Grouping::Size, &VALUE_METRICS)?;
    let by_stream_count =
        report_metrics(study, &observations, &START_MODES, Grouping::StreamCount, &VALUE_METRICS)?;
    let intervals =
        report_metrics(study, &observations, &[StartMode::Scattered], Grouping::Size, &INTERVAL_METRICS)?;
    study.write_csv("shared.csv", &observations)?;
    save_plots(study, &observations)?;
    study.append_summary(&format!(
        "## Streams on one link\n\nEach size and stream count has {round_count} rounds. The paper found that n \
         streams do not each get 1/n of the link, and that delays take discrete values. Senders that start together \
         do so within {START_JITTER:?}. Back to back, each sends again when its previous message is acknowledged. \
         Scattered starts are uniformly distributed over the link time of all the messages.\n\nErrors are medians of \
         the relative error. The baseline, divide-by-n, divides only the link's bandwidth and leaves the host \
         overhead unchanged. The set has up to n + 1 values and is scored by the nearest, which favours it; the \
         predicted median is one value, like the baseline.\n\nBy size, over all stream counts:\n\n{by_size}\nBy \
         stream count, over all sizes:\n\n{by_stream_count}\n![](shared.svg)\n\n## Scattered starts\n\nMessages that \
         overlap only partly have continuous delays, which for large messages are below all the discrete values. The \
         prediction for them is an interval. The interval from minimum to maximum does not depend on the start times. \
         The percentiles depend on their spread, and nominally cover 95%, since more than 5% of the messages do not \
         wait. Each end has a margin of {}%. Widths are relative to the predicted median.\n\n{intervals}\n\
         ![](scattered.svg)",
        INTERVAL_TOLERANCE * 100.0
    ))
}

fn collect_observations(cluster: &Cluster, model: &DelayModel, round_count: u32) -> Result<Vec<Observation>> {
    let network = cluster.build_network().map_err(CommandError::invalid_input)?;
    let format = cluster.card_timing().packet_format();
    let mut jobs = Vec::new();
    for start_mode in START_MODES {
        for stream_count in STREAM_COUNTS {
            jobs.extend(SIZES.map(|size_bytes| (start_mode, stream_count, size_bytes)));
        }
    }
    let results = run_in_parallel(&jobs, |&(start_mode, stream_count, size_bytes)| -> Result<Vec<_>> {
        let build_stream = |from| Stream { from, to: NODES_PER_SWITCH + from, size_bytes };
        let streams = Vec::from_iter((0..stream_count).map(build_stream));
        let predictions = model.predict_simultaneous(&network, format, &streams);
        // The streams are symmetric, so the first one's prediction applies to all.
        let mut prediction = predictions.map_err(CommandError::failed)?.swap_remove(0);
        let mut percentiles = None;
        if start_mode == StartMode::Scattered {
            let spread = start_mode.spread(network.default_link_params(), stream_count, size_bytes);
            let predictions = model.predict_scattered(&network, format, &streams, spread);
            percentiles = Some(predictions.map_err(CommandError::failed)?[0]);
        }
        let set_median_us = median(&mut prediction.delays_us);
        let to_observation = |simulated_us: f64| {
            let get_distance = |delay_us: &f64| (delay_us - simulated_us).abs();
            let delays_us = prediction.delays_us.iter().copied();
            let nearest_us = delays_us.min_by(|a, b| get_distance(a).total_cmp(&get_distance(b)));
            Observation {
                start: start_mode,
                streams: stream_count,
                bytes: size_bytes,
                simulated_us,
                nearest_predicted_us: nearest_us.unwrap_or(set_median_us),
                divide_by_n_us: prediction.divide_by_n_us,
                predicted_median_us: percentiles.map_or(set_median_us, |delay| delay.median),
                predicted_min_us: *prediction.range_us.start(),
                predicted_max_us: *prediction.range_us.end(),
                predicted_p5_us: percentiles.map(|delay| delay.p5),
                predicted_p95_us: percentiles.map(|delay| delay.p95),
            }
        };
        let delays_us = measure_delays(cluster, stream_count, size_bytes, round_count, start_mode)?;
        Ok(delays_us.into_iter().map(to_observation).collect())
    })?;
    Ok(results.into_iter().flatten().collect())
}

/// Prints a row for each of `metrics` and each group, and returns the same values as a table.
fn report_metrics(
    study: &Study,
    observations: &[Observation],
    start_modes: &[StartMode],
    grouping: Grouping,
    metrics: &[Metric],
) -> Result<MarkdownTable> {
    let (key_name, name_suffix, get_key): (_, _, fn(&Observation) -> u64) = match grouping {
        Grouping::Size => ("bytes", "-by-size", |row| row.bytes),
        Grouping::StreamCount => ("streams", "", |row| row.streams as u64),
    };
    let headings = Vec::from_iter(metrics.iter().map(|&(_, heading, _)| heading)).join(" | ");
    let mut table = MarkdownTable::new(&format!("Start | {key_name} | {headings}"));
    for &start_mode in start_modes {
        let mut rows = Vec::from_iter(observations.iter().filter(|row| row.start == start_mode));
        rows.sort_by_key(|row| get_key(row));
        for group in rows.chunk_by(|a, b| get_key(a) == get_key(b)) {
            let key = get_key(group[0]);
            let mut cells = format!("{start_mode} | {key}");
            for (name, _, statistic) in metrics {
                let percent = statistic.compute(group) * 100.0;
                let row = Row::new(format!("{name}{name_suffix}"), percent, "%");
                study.print_row(&row.with("start", start_mode.to_string()).with(key_name, key))?;
                cells += &format!(" | {percent:.1}%");
            }
            table.add_row(&cells);
        }
    }
    Ok(table)
}

fn save_plots(study: &Study, observations: &[Observation]) -> Result<()> {
    let build_series = |name, (start_mode, size_bytes), x_offset: f64, get_delay: fn(&Observation) -> f64| {
        let rows = observations.iter().filter(|row| row.start == start_mode && row.bytes == size_bytes);
        let mut points = Vec::from_iter(rows.map(|row| (row.streams as f64 + x_offset, get_delay(row))));
        points.dedup();
        Series::new(name, points)
    };
    let build_plot = |title: String| {
        let stream_counts = *STREAM_COUNTS.start() as u32..=*STREAM_COUNTS.end() as u32;
        LinePlot::new(&title, Axis::integers("Streams", stream_counts), Axis::linear("One-way delay (us)"))
    };
    let together = (StartMode::Together, SIMULTANEOUS_PLOT_BYTES);
    let back_to_back = (StartMode::BackToBack, SIMULTANEOUS_PLOT_BYTES);
    build_plot(format!("Messages of {SIMULTANEOUS_PLOT_BYTES} B on one link"))
        .with_series(build_series("predicted", together, -0.1, |row| row.nearest_predicted_us).dots())
        .with_series(build_series("simulated, together", together, 0.0, |row| row.simulated_us).dots())
        .with_series(
            build_series("simulated, back to back", back_to_back, 0.1, |row| row.simulated_us).dots(),
        )
        .with_series(build_series("divide-by-n", together, 0.0, |row| row.divide_by_n_us).dashed())
        .save(study.output_path("shared.svg"))?;

    let build_scattered_series =
        |name, get_delay| build_series(name, (StartMode::Scattered, SCATTERED_PLOT_BYTES), 0.0, get_delay);
    build_plot(format!("Messages of {SCATTERED_PLOT_BYTES} B with scattered starts"))
        .with_series(build_scattered_series("simulated", |row| row.simulated_us).dots())
        .with_series(
            build_scattered_series("predicted 5th percentile", |row| row.percentile_interval_us()[0]).curve(),
        )
        .with_series(build_scattered_series("predicted median", |row| row.predicted_median_us).curve())
        .with_series(
            build_scattered_series("predicted 95th percentile", |row| row.percentile_interval_us()[1])
                .curve(),
        )
        .with_series(build_scattered_series("divide-by-n", |row| row.divide_by_n_us).dashed())
        .save(study.output_path("scattered.svg"))?;
    Ok(())
}
