//! Compares collectives on the hosts, on the NICs and with switch multicast (Huang, Huang and McKinley).

mod methods;
mod overlap;

use lanai_userlib::group::{Algorithm, Site};
use methods::{BARRIER, BROADCAST_1_KIB, CALLS, Call, HOST_TREE, METHODS, MULTICAST, Method, build_cluster};
use serde::Serialize;

use super::collective_trial::time_trials;
use super::output::{MarkdownTable, Study};
use crate::error::Result;
use crate::plot::{Axis, LinePlot, Series};
use crate::report::Row;
use crate::sweep::run_in_parallel;

const PROFILES: [&str; 2] = ["atm", "myrinet-2000"];
const DEFAULT_RANK_COUNTS: &[usize] = &[2, 4, 8, 16, 32, 64];
const FULL_RANK_COUNTS: &[usize] = &[2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256];
/// The group size for which the ratios are reported.
const RATIO_RANK_COUNT: usize = 64;

struct Timing {
    profile: &'static str,
    call: Call,
    method: Method,
    rank_count: usize,
    time_us: f64,
}

#[derive(Serialize)]
struct TimingRow {
    profile: &'static str,
    operation: String,
    bytes: usize,
    /// The name of the [`Method`].
    way: &'static str,
    /// The rank count.
    members: usize,
    microseconds: f64,
}

pub(super) fn run(study: &mut Study) -> Result<()> {
    let rank_counts = if study.is_full() { FULL_RANK_COUNTS } else { DEFAULT_RANK_COUNTS };
    let jobs = Vec::from_iter(
        rank_counts.iter().flat_map(|&rank_count| PROFILES.map(|profile| (profile, rank_count))),
    );
    let timings = run_in_parallel(&jobs, |&(profile, rank_count)| time_calls(profile, rank_count))?;
    let timings = Vec::from_iter(timings.into_iter().flatten());
    let csv_rows = timings.iter().map(|timing| TimingRow {
        profile: timing.profile,
        operation: timing.call.0.to_string(),
        bytes: timing.call.1,
        way: timing.method.name,
        members: timing.rank_count,
        microseconds: timing.time_us,
    });
    study.write_csv("times.csv", csv_rows)?;
    report_ratios(study, &timings)?;
    overlap::report_busy_host(study)?;
    overlap::report_overlap(study)?;
    study.append_summary(
        "## Times\n\nThe tables have the microseconds from a common start until the last rank finishes. Broadcast and \
         reduce run with `confirm: false`, except in the rows marked as confirmed.",
    )?;
    for profile in PROFILES {
        for call in CALLS {
            report_call(study, &timings, profile, call, rank_counts)?;
        }
    }
    Ok(())
}

/// Times each of [`CALLS`] with each method that supports it.
fn time_calls(profile: &'static str, rank_count: usize) -> Result<Vec<Timing>> {
    let all_pairs = CALLS.into_iter().flat_map(|call| METHODS.map(|method| (call, method)));
    let pairs = all_pairs.filter(|&((operation, _), method)| method.supports(operation));
    let trials = pairs.clone().map(|(call, method)| method.to_trial(call)).collect();
    let times_us = time_trials(&build_cluster(profile, rank_count)?, rank_count, trials)?;
    Ok(pairs
        .zip(times_us)
        .map(|((call, method), time_us)| Timing { profile, call, method, rank_count, time_us })
        .collect())
}

/// Writes a plot and a table of the times of `call`.
fn report_call(
    study: &mut Study,
    timings: &[Timing],
    profile: &str,
    call: Call,
    rank_counts: &[usize],
) -> Result<()> {
    let (operation, size_bytes) = call;
    let size_text = if size_bytes == 0 { String::new() } else { format!(" of {size_bytes} bytes") };
    let title = format!("{operation}{size_text}, {profile}");
    let mut plot = LinePlot::new(&title, Axis::powers_of_two("ranks"), Axis::log("time (us)"));
    let headings = Vec::from_iter(rank_counts.iter().map(usize::to_string)).join(" | ");
    let mut table = MarkdownTable::new(&format!("Ranks | {headings}"));
    for (palette_index, method) in
        METHODS.into_iter().enumerate().filter(|(_, method)| method.supports(operation))
    {
        let curve = timings
            .iter()
            .filter(|timing| (timing.profile, timing.call, timing.method) == (profile, call, method));
        let cells = Vec::from_iter(curve.clone().map(|timing| format!("{:.1}", timing.time_us))).join(" | ");
        table.add_row(&format!("{} | {cells}", method.name));
        let points = curve.map(|timing| (timing.rank_count as f64, timing.time_us));
        let series = Series::new(method.name, points).with_color(palette_index);
        // On ATM, a NIC algorithm takes as long as the same algorithm on the host, and would hide its line.
        let has_host_equivalent = method.site == Site::Card && method.algorithm != Algorithm::Multicast;
        plot = plot.with_series(if has_host_equivalent { series.dashed() } else { series });
    }
    plot.save(study.output_path(&format!("{operation}-{size_bytes}-{profile}.svg")))?;
    study.append_summary(&format!("### {title}\n\n{table}"))
}

fn report_ratios(study: &mut Study, timings: &[Timing]) -> Result<()> {
    /// The fastest time of a call with a number of ranks, among the methods that the function accepts.
    type Selection = (Call, usize, fn(Method) -> bool);
    let multicast: Selection = (BROADCAST_1_KIB, RATIO_RANK_COUNT, |method| method == MULTICAST);
    let host_barrier: Selection = (BARRIER, RATIO_RANK_COUNT, |method| method.site == Site::Host);
    let nic_barrier: Selection = (BARRIER, RATIO_RANK_COUNT, |method| method.site == Site::Card);
    let ratios: [(&str, &str, Selection, Selection); 6] = [
        (
            "multicast-over-host-tree",
            "Broadcast: the host tree over switch multicast",
            (BROADCAST_1_KIB, RATIO_RANK_COUNT, |method| method == HOST_TREE),
            multicast,
        ),
        (
            "multicast-over-best-host",
            "Broadcast: the best host algorithm over switch multicast",
            (BROADCAST_1_KIB, RATIO_RANK_COUNT, |method| method.site == Site::Host),
            multicast,
        ),
        (
            "multicast-growth-8-to-64",
            "Broadcast by switch multicast: 64 ranks over 8",
            multicast,
            (BROADCAST_1_KIB, 8, |method| method == MULTICAST),
        ),
        (
            "nic-barrier-over-tree",
            "Barrier: the host tree over the best NIC algorithm, including switch multicast",
            (BARRIER, RATIO_RANK_COUNT, |method| method == HOST_TREE),
            nic_barrier,
        ),
        (
            "nic-barrier-over-best",
            "Barrier: the best host algorithm over the best NIC algorithm, including switch multicast",
            host_barrier,
            nic_barrier,
        ),
        (
            "nic-barrier-no-multicast",
            "Barrier: the best host algorithm over the best NIC algorithm without switch multicast",
            host_barrier,
            (BARRIER, RATIO_RANK_COUNT, |method| method.site == Site::Card && method != MULTICAST),
        ),
    ];
    let find_min_time = |profile, (call, rank_count, predicate): Selection| {
        let matches = timings
            .iter()
            .filter(|timing| (timing.profile, timing.call, timing.rank_count) == (profile, call, rank_count));
        matches
            .filter(|timing| predicate(timing.method))
            .map(|timing| timing.time_us)
            .fold(f64::INFINITY, f64::min)
    };
    let mut table = MarkdownTable::new("Ratio of times | ATM | Myrinet-2000");
    for (row_name, description, numerator, denominator) in ratios {
        let mut cells = description.to_owned();
        for profile in PROFILES {
            let ratio = find_min_time(profile, numerator) / find_min_time(profile, denominator);
            study.print_row(&Row::new(row_name, ratio, "x").with("profile", profile))?;
            cells += &format!(" | {ratio:.2}");
        }
        table.add_row(&cells);
    }
    study.append_summary(&format!(
        "# Collectives on three switches\n\nThe NICs have the Myrinet-2000 profile, on ATM or Myrinet links. The \
         ratios are for {RATIO_RANK_COUNT} ranks and a broadcast of 1 KiB. Switch multicast is an extension that \
         Myrinet lacks. The last row is the gain from running the barrier on the NIC; the additional gain in the row \
         above it is due to multicast.\n\n{table}"
    ))
}
