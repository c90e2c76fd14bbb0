//! Sweeps a program over the latency and the bandwidth of the WAN links between several sites.
//!
//! ```no_run
//! use std::time::Duration;
//! use lanai_userlib::group::Sum;
//!
//! let surface = lanai::grid::Grid::default().sweep(|group| {
//!     group.runtime().spend(Duration::from_millis(50));
//!     group.all_reduce(&mut [1.0; 1000], Sum)
//! })?;
//! surface.heat_map("My program").save("mine.svg")?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::sync::Arc;
use std::time::Duration;

use lanai_fabric::units::{Rate, TimeSpan};
use lanai_fabric::{NetworkConfig, WideAreaConfig};
use lanai_firmware::cluster::{Clock, Cluster};
use lanai_userlib::Group;

use crate::plot::HeatMap;
use crate::ranks::{self, Error, Phase};
use crate::sweep::run_in_parallel;

/// The networks of a sweep. The default is four sites of eight nodes, with WAN links from 0.03 to 300 ms and from 30
/// to 0.03 MB/s.
#[derive(Clone, Debug)]
pub struct Grid {
    /// The number of sites.
    pub site_count: usize,
    /// The number of nodes at each site.
    pub nodes_per_site: usize,
    /// The one-way latencies of the WAN links, in ascending order.
    pub latencies: Vec<Duration>,
    /// The rates of the WAN links, in descending order.
    pub rates: Vec<Rate>,
}

impl Default for Grid {
    fn default() -> Grid {
        Grid {
            site_count: 4,
            nodes_per_site: 8,
            latencies: [30, 300, 3_000, 30_000, 300_000].map(Duration::from_micros).into(),
            rates: [30_000_000, 3_000_000, 300_000, 30_000].map(Rate::from_bytes_per_second).into(),
        }
    }
}

/// The runs of a program on each network of a [`Grid`], and on a single site with all the nodes.
#[derive(Clone, Debug)]
pub struct Surface<T> {
    /// The networks.
    pub grid: Grid,
    /// The run on a single site, with which the others are compared.
    pub baseline: Phase<T>,
    /// The runs, indexed by rate and then by latency.
    pub runs: Vec<Vec<Phase<T>>>,
}

impl Grid {
    /// Returns the cluster whose WAN links have `latency` and `rate`.
    ///
    /// # Errors
    ///
    /// Fails if `nodes_per_site` does not fit on one crossbar.
    pub fn build_cluster(&self, latency: Duration, rate: Rate) -> Result<Cluster, Error> {
        let site: Cluster = format!("[network]\ntopology = 'crossbar:{}'", self.nodes_per_site).parse()?;
        let wide_area = WideAreaConfig {
            clusters: self.site_count,
            rate: Some(rate),
            delay: Some(TimeSpan(latency)),
            ..Default::default()
        };
        Ok(Cluster::from_network(NetworkConfig { wide_area: Some(wide_area), ..site.network }))
    }

    /// Runs `program` with [`ranks::run`] on each network, using all cores.
    ///
    /// # Errors
    ///
    /// Fails if the grid is empty, a network is invalid, or `program` fails on a rank.
    pub fn sweep<T: Send + 'static>(
        &self,
        program: impl Fn(&Group) -> lanai_userlib::Result<T> + Send + Sync + 'static,
    ) -> Result<Surface<T>, Error> {
        if [self.site_count, self.nodes_per_site, self.latencies.len(), self.rates.len()].contains(&0) {
            return Err(Error::EmptyGrid);
        }
        let mut clusters = Vec::new();
        for &rate in &self.rates {
            for &latency in &self.latencies {
                clusters.push(self.build_cluster(latency, rate)?);
            }
        }
        clusters
            .push(Cluster { clock: Clock::Virtual, ..Cluster::new(self.site_count * self.nodes_per_site) });
        let program = Arc::new(program);
        let mut phases = run_in_parallel(&clusters, |cluster| {
            let program = program.clone();
            ranks::run(cluster, move |group| program(group))
        })?;
        let runs = self.rates.iter().map(|_| phases.drain(..self.latencies.len()).collect()).collect();
        Ok(Surface { grid: self.clone(), runs, baseline: phases.remove(0) })
    }
}

impl<T> Surface<T> {
    /// Returns the speed-up of `run` as a percentage of the baseline's.
    pub fn speed_up(&self, run: &Phase<T>) -> f64 {
        100.0 * self.baseline.elapsed().div_duration_f64(run.elapsed())
    }

    /// Returns [`speed_up`](Self::speed_up) for each run, indexed by rate and then by latency.
    pub fn speed_ups(&self) -> Vec<Vec<f64>> {
        self.runs.iter().map(|row| row.iter().map(|run| self.speed_up(run)).collect()).collect()
    }

    /// Returns a heat map of [`speed_ups`](Self::speed_ups).
    pub fn heat_map(&self, title: &str) -> HeatMap {
        let latency_labels = Vec::from_iter(self.grid.latencies.iter().map(|latency| format!("{latency:?}")));
        let rates = self.grid.rates.iter().rev();
        let rate_labels = Vec::from_iter(rates.map(|rate| format!("{} MB/s", rate.bytes_per_second() / 1e6)));
        let values = self.speed_ups().into_iter().rev().map(|row| row.into_iter().map(f64::round).collect());
        let title = format!("{title}: % of the single-site speed-up");
        HeatMap::new(
            &title,
            ("WAN latency", &latency_labels),
            ("WAN bandwidth", &rate_labels),
            values.collect(),
        )
        .with_range(0.0..100.0)
    }
}

#[cfg(test)]
mod tests {
    use super::Grid;

    #[test]
    fn sweep_of_empty_grid_names_the_fields() {
        let error = Grid { site_count: 0, ..Grid::default() }.sweep(|_| Ok(())).unwrap_err();
        assert!(error.to_string().contains("site_count and nodes_per_site"), "{error}");
    }
}
