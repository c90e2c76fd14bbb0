//! Runs one variant of a program on the networks of a grid, and verifies every result.

use std::fmt::Display;

use lanai::grid::{Grid, Surface};
use lanai::ranks::{self, Phase};
use lanai_fabric::units::Rate;

use super::limit::Limit;
use super::programs::{PartialResult, Program, Variant, matches_expected};
use crate::error::{CommandError, Result};
use crate::sweep::map_in_parallel;

/// One variant of a program, with its input and its expected result.
pub(super) struct Benchmark<'a> {
    pub(super) program: &'static Program,
    pub(super) variant: Variant,
    pub(super) seed: u64,
    pub(super) expected: &'a [f64],
}

impl Benchmark<'_> {
    pub(super) fn sweep_grid(&self, grid: &Grid) -> Result<Surface<PartialResult>> {
        let Benchmark { program, variant, seed, .. } = *self;
        let surface = grid
            .sweep(move |group| program.run(group, variant, seed))
            .map_err(|error| self.to_error(error))?;
        surface
            .runs
            .iter()
            .flatten()
            .chain([&surface.baseline])
            .try_for_each(|run| self.verify_result(run))?;
        Ok(surface)
    }

    /// Returns the latency limit at the highest rate of the grid, and the bandwidth limit at its lowest latency.
    pub(super) fn find_limits(&self, surface: &Surface<PartialResult>) -> Result<[Limit; 2]> {
        let Benchmark { program, variant, seed, .. } = *self;
        let (Grid { latencies, rates, .. }, percentages) = (&surface.grid, surface.speed_ups());
        let measure_percent = |latency_slowdown: f64, rate_slowdown: f64| {
            let rate = Rate::from_bytes_per_second((rates[0].bytes_per_second() / rate_slowdown) as u64);
            let cluster = surface.grid.build_cluster(latencies[0].mul_f64(latency_slowdown), rate)?;
            let run = ranks::run(&cluster, move |group| program.run(group, variant, seed))
                .map_err(|error| self.to_error(error))?;
            self.verify_result(&run)?;
            Ok(surface.speed_up(&run))
        };
        let search_latency = || {
            let slowdowns = latencies.iter().map(|latency| latency.div_duration_f64(latencies[0]));
            let points = Vec::from_iter(slowdowns.zip(percentages[0].iter().copied()));
            Limit::search(&points, &|slowdown| measure_percent(slowdown, 1.0))
        };
        let search_rate = || {
            let slowdowns = rates.iter().map(|rate| rates[0].bytes_per_second() / rate.bytes_per_second());
            let points = Vec::from_iter(slowdowns.zip(percentages.iter().map(|row| row[0])));
            Limit::search(&points, &|slowdown| measure_percent(1.0, slowdown))
        };
        let searches: [&(dyn Fn() -> Result<Limit> + Sync); 2] = [&search_latency, &search_rate];
        let limits = map_in_parallel(&searches, |search| search()).into_iter().collect::<Result<Vec<_>>>()?;
        Ok([limits[0], limits[1]])
    }

    fn verify_result(&self, run: &Phase<PartialResult>) -> Result<()> {
        if matches_expected(&run.results, self.expected) {
            return Ok(());
        }
        Err(self.to_error("the result differs from that of the sequential version"))
    }

    fn to_error(&self, cause: impl Display) -> CommandError {
        CommandError::failed(format!("{} ({}): {cause}", self.program.name, self.variant))
    }
}
