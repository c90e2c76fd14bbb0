//! Measures how slow the WAN links between sites can be before programs lose their speed-up (Plaat, Bal and Hofman).

mod benchmark;
mod limit;
mod magpie;
mod programs;

use std::time::Duration;

use benchmark::Benchmark;
use lanai::grid::{Grid, Surface};
use lanai_fabric::units::Rate;
use limit::MIN_SPEED_UP_PERCENT;
use programs::{PROGRAMS, PartialResult, Variant};
use serde::Serialize;

use super::output::{MarkdownTable, Study};
use crate::error::Result;
use crate::report::Row;

#[derive(Serialize)]
struct RunRow {
    program: &'static str,
    variant: Variant,
    latency_ms: f64,
    rate_mb_s: f64,
    seconds: f64,
    percent_of_one_cluster: f64,
}

fn build_full_grid() -> Grid {
    let latencies_us = [30, 100, 300, 1_000, 3_000, 10_000, 30_000, 100_000, 300_000];
    let rates_kb_s = [30_000, 10_000, 3_000, 1_000, 300, 100, 30];
    Grid {
        latencies: latencies_us.map(Duration::from_micros).into(),
        rates: rates_kb_s.map(|rate| Rate::from_bytes_per_second(1000 * rate)).into(),
        ..Grid::default()
    }
}

/// Saves the heat map of `surface`, and returns its CSV rows.
fn record_surface(
    study: &Study,
    benchmark: &Benchmark,
    surface: &Surface<PartialResult>,
) -> Result<Vec<RunRow>> {
    let (program, variant) = (benchmark.program.name, benchmark.variant);
    surface
        .heat_map(&format!("{program}, {variant}"))
        .save(study.output_path(&format!("{program}-{variant}.svg")))?;
    let mut rows = Vec::new();
    for (rate, runs) in surface.grid.rates.iter().zip(&surface.runs) {
        rows.extend(surface.grid.latencies.iter().zip(runs).map(|(latency, run)| RunRow {
            program,
            variant,
            latency_ms: latency.as_micros() as f64 / 1e3,
            rate_mb_s: rate.bytes_per_second() / 1e6,
            seconds: run.elapsed().as_secs_f64(),
            percent_of_one_cluster: surface.speed_up(run),
        }));
    }
    Ok(rows)
}

pub(super) fn run(study: &mut Study) -> Result<()> {
    report_programs(study)?;
    let mut table = MarkdownTable::new("Program | Cost");
    for program in PROGRAMS {
        table.add_row(&format!("{} | {:?} per {}", program.name, program.unit_cost, program.work_unit));
    }
    study.append_summary(&format!(
        "## Assumed compute costs\n\nThese costs are assumptions, not measurements. They are high enough that a small \
         problem is compute-bound on one site, as a large one would be. Every limit above depends on them: with lower \
         costs, a program needs faster links.\n\n{table}"
    ))?;
    magpie::run(study)
}

fn report_programs(study: &mut Study) -> Result<()> {
    let grid = if study.is_full() { build_full_grid() } else { Grid::default() };
    let min_latency_ms = grid.latencies[0].as_micros() as f64 / 1e3;
    let max_rate_mb_s = grid.rates[0].bytes_per_second() / 1e6;
    let mut limit_table = MarkdownTable::new(
        "Program | Variant | On one site (ms) | Latency limit (ms) | Bandwidth limit (MB/s)",
    );
    let mut gain_table = MarkdownTable::new("Program | Optimization | Gain in latency | Gain in bandwidth");
    let (mut csv_rows, mut gain_rows, mut tenfold_count) = (Vec::new(), Vec::new(), 0);
    for program in PROGRAMS {
        let expected = (program.run_sequential)(study.seed(), grid.site_count * grid.nodes_per_site);
        let (mut baseline, mut limits) = (None, Vec::new());
        for &variant in program.variants() {
            let benchmark = Benchmark { program, variant, seed: study.seed(), expected: &expected };
            let mut surface = benchmark.sweep_grid(&grid)?;
            // All variants are compared with the single-site run of the first.
            surface.baseline = baseline.get_or_insert(surface.baseline).clone();
            csv_rows.extend(record_surface(study, &benchmark, &surface)?);
            let [latency_limit, rate_limit] = benchmark.find_limits(&surface)?;
            limits.push([latency_limit, rate_limit]);
            limit_table.add_row(&format!(
                "{} | {variant} | {:.1} | {} | {}",
                program.name,
                surface.baseline.elapsed().as_secs_f64() * 1e3,
                latency_limit.format(|slowdown| min_latency_ms * slowdown),
                rate_limit.format(|slowdown| max_rate_mb_s / slowdown)
            ));
        }
        let ([tree, direct, aware], Some(optimization)) = (&limits[..], program.optimization) else {
            continue;
        };
        let gains = [0, 1].map(|axis| aware[axis].compute_gain([tree[axis], direct[axis]]));
        let cells = gains.map(|gain| gain.map_or("unknown".into(), |gain| format!("{gain:.1}x"))).join(" | ");
        gain_table.add_row(&format!("{} | {optimization} | {cells}", program.name));
        tenfold_count += u32::from(gains.iter().flatten().any(|&gain| gain >= 10.0));
        for (row_name, gain) in ["latency-gap-gain", "bandwidth-gap-gain"].into_iter().zip(gains) {
            gain_rows.extend(gain.map(|gain| Row::new(row_name, gain, "x").with("program", program.name)));
        }
    }
    study.write_csv("programs.csv", csv_rows)?;
    study.print_row(&Row::new("tenfold-programs", tenfold_count.into(), "of 6"))?;
    gain_rows.iter().try_for_each(|row| study.print_row(row))?;
    study.append_summary(&format!(
        "# Two-layer networks\n\nFour sites have eight Myrinet-2000 nodes each, and a WAN link between every two. A \
         program *tolerates* a network on which it keeps {MIN_SPEED_UP_PERCENT}% of the speed-up that its plain \
         variant has on one site of 32 nodes. Latency is varied at {max_rate_mb_s} MB/s, and bandwidth at \
         {min_latency_ms} ms; limits between grid points are found by bisection. The result of every run matched that \
         of a sequential version. Collectives use binomial trees in `plain`, and a separate send to each rank in \
         `plain-direct`; both are topology-unaware. Each gain is relative to the better of the two. Water calls no \
         collective, so its two are equal. FFT has one variant, which uses separate sends.\n\n{limit_table}\n\
         {gain_table}\nA gain that involves a limit outside the grid is a lower bound. {tenfold_count} of 6 programs \
         tolerate a tenfold higher latency or lower bandwidth when they are topology-aware. The paper found four, \
         with far larger problems. An optimization that sends one copy to a site of eight nodes saves at most seven \
         eighths of the bytes."
    ))
}
