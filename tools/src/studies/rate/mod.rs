//! Tests whether rate control in the firmware divides bandwidth proportionally (Gulati et al.).

mod experiment;

use std::time::Duration;

use experiment::{BYTES_PER_SECOND_PER_WEIGHT, Experiment, FLOW_COUNT, RateControl, Senders, TOPOLOGY};
use serde::Serialize;

use super::output::{MarkdownTable, Study};
use crate::error::Result;
use crate::plot::{Axis, HeatMap, LinePlot, Series};
use crate::report::Row;
use crate::sweep::run_in_parallel;

const WEIGHTS: [u32; FLOW_COUNT] = [1, 2, 4];
const WARM_UP: Duration = Duration::from_millis(20);
const MAX_ERROR_PERCENT: f64 = 2.0;
const SAMPLE_INTERVAL: Duration = Duration::from_millis(20);
const SAMPLES_PER_PHASE: usize = 5;

const CASES: [(Senders, RateControl); 9] = [
    (Senders::OneProcess, RateControl::Off),
    (Senders::OneProcess, RateControl::Weights),
    (Senders::OneProcess, RateControl::Reservations),
    (Senders::ThreeProcesses, RateControl::Off),
    (Senders::ThreeProcesses, RateControl::Weights),
    (Senders::ThreeProcesses, RateControl::Reservations),
    (Senders::ThreeNics, RateControl::Off),
    (Senders::ThreeNics, RateControl::Reservations),
    (Senders::ThreeNics, RateControl::CappedReservations),
];

#[derive(Serialize)]
struct ShareRow {
    senders: Senders,
    control: RateControl,
    /// The flow's weight.
    parts: u32,
    megabytes_per_second: f64,
    share: f64,
    expected_share: f64,
}

#[derive(Serialize)]
struct TimelineRow {
    milliseconds: f64,
    flow: usize,
    megabytes_per_second: f64,
}

pub(super) fn run(study: &mut Study) -> Result<()> {
    report_shares(study)?;
    report_timeline(study)
}

/// Measures the bandwidth shares in each of [`CASES`].
fn report_shares(study: &mut Study) -> Result<()> {
    let (seed, duration) = (study.seed(), Duration::from_millis(if study.is_full() { 5000 } else { 500 }));
    let rates_by_case = run_in_parallel(&CASES, |&(senders, control)| {
        let mut experiment = Experiment::new(senders, seed)?;
        experiment.set_rate_control(control, WEIGHTS)?;
        experiment.measure_rates(WARM_UP)?;
        experiment.measure_rates(duration)
    })?;

    let expected_shares = WEIGHTS.map(|weight| f64::from(weight) / f64::from(WEIGHTS.iter().sum::<u32>()));
    let mut table =
        MarkdownTable::new(&format!("Senders | Control | MB/s | Error | Within {MAX_ERROR_PERCENT}%"));
    let (mut csv_rows, mut result_rows) = (Vec::new(), Vec::new());
    for ((senders, control), rates) in CASES.into_iter().zip(rates_by_case) {
        let rows: [ShareRow; FLOW_COUNT] = std::array::from_fn(|flow| ShareRow {
            senders,
            control,
            parts: WEIGHTS[flow],
            megabytes_per_second: rates[flow],
            share: rates[flow] / rates.iter().sum::<f64>(),
            expected_share: expected_shares[flow],
        });
        let errors = rows.iter().map(|row| (row.share / row.expected_share - 1.0).abs() * 100.0);
        let error_percent = errors.fold(0.0, f64::max);
        let within_limit = if error_percent <= MAX_ERROR_PERCENT { "yes" } else { "no" };
        let rates = rates.map(|rate| format!("{rate:.1}")).join(", ");
        table.add_row(&format!("{senders} | {control} | {rates} | {error_percent:.2}% | {within_limit}"));
        let row = Row::new("share-error", error_percent, "%").with("senders", senders.to_string());
        result_rows.push((control, row.with("control", control.to_string())));
        csv_rows.extend(rows);
    }
    result_rows.sort_by_key(|&(control, _)| control == RateControl::Off);
    result_rows.iter().try_for_each(|(_, row)| study.print_row(row))?;
    study.write_csv("shares.csv", &csv_rows)?;

    let share_labels = expected_shares.map(|share| format!("{:.1}%", 100.0 * share));
    let case_labels =
        Vec::from_iter(CASES.iter().rev().map(|(senders, control)| format!("{senders}, {control}")));
    let percentages =
        csv_rows.chunks(FLOW_COUNT).rev().map(|rows| rows.iter().map(|row| 100.0 * row.share).collect());
    HeatMap::new(
        "Each flow's share of the throughput (%)",
        ("expected share", &share_labels),
        ("", &case_labels),
        percentages.collect(),
    )
    .save(study.output_path("shares.svg"))?;
    study.append_summary(&format!(
        "# Rate control in the NIC\n\nThree VIs with target shares of 1:2:4 write at their maximum rates across one \
         link of {TOPOLOGY}, for {duration:?} of virtual time. Reservations are {} MB/s for each unit of weight. The \
         error is the largest relative difference between a flow's share of the throughput and its expected share. \
         With rate control, at most {MAX_ERROR_PERCENT}% is expected.\n\n{table}\nA NIC schedules only its own flows. \
         From three NICs, flows without a rate limit exceed their reservations, so the switch's arbiter divides the \
         link.",
        BYTES_PER_SECOND_PER_WEIGHT / 1_000_000
    ))
}

/// Changes the QoS parameters of three processes while they send, and records their rates over time.
fn report_timeline(study: &mut Study) -> Result<()> {
    let mut experiment = Experiment::new(Senders::ThreeProcesses, study.seed())?;
    let mut table = MarkdownTable::new("Phase | MB/s at its end");
    let mut samples = Vec::new();
    for (phase_name, control, weights, is_third_paused) in [
        ("Control off", RateControl::Off, WEIGHTS, false),
        ("Weights 1:2:4", RateControl::Weights, WEIGHTS, false),
        ("The third flow pauses", RateControl::Weights, WEIGHTS, true),
        ("Weights 4:2:1", RateControl::Weights, [4, 2, 1], false),
        ("Limited to 30, 60 and 30 MB/s", RateControl::CappedReservations, [1, 2, 1], false),
    ] {
        experiment.set_rate_control(control, weights)?;
        experiment.set_paused(2, is_third_paused);
        for _ in 0..SAMPLES_PER_PHASE {
            samples.push(experiment.measure_rates(SAMPLE_INTERVAL)?);
        }
        let final_rates = samples[samples.len() - 1].map(|rate| format!("{rate:.0}")).join(", ");
        table.add_row(&format!("{phase_name} | {final_rates}"));
    }
    study.append_summary(&format!("## Changes while running\n\n{table}"))?;

    let mut csv_rows = Vec::new();
    let mut plot = LinePlot::new(
        "QoS changes while three processes send",
        Axis::linear("time (ms)"),
        Axis::linear("MB/s"),
    );
    for (flow, name) in ["first flow", "second flow", "third flow"].into_iter().enumerate() {
        let points = samples
            .iter()
            .zip(1..)
            .map(|(rates, count)| ((SAMPLE_INTERVAL * count).as_secs_f64() * 1e3, rates[flow]));
        csv_rows.extend(points.clone().map(|(milliseconds, rate)| TimelineRow {
            milliseconds,
            flow,
            megabytes_per_second: rate,
        }));
        plot = plot.with_series(Series::new(name, points));
    }
    study.write_csv("timeline.csv", csv_rows)?;
    Ok(plot.save(study.output_path("timeline.svg"))?)
}
