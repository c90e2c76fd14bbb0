//! The options of `lanai traffic`, and the cluster and workload that they specify.

use std::path::PathBuf;

use lanai_fabric::traffic::{Arrivals, Destinations, RunLength, RunStats, Stream, Workload};
use lanai_fabric::{ChannelPolicy, Network, NetworkConfig, Topology};
use lanai_firmware::cluster::Cluster;

use super::values::{self, ClassWeight, Loads, PatternArg, ReservationArg};
use crate::error::{CommandError, Result};

const DEFAULT_NODE_COUNT: usize = 16;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  lanai traffic --topology mesh:8x8 --load 0.1:1:0.1 --out results")]
pub(crate) struct Args {
    /// Cluster file that defines the network, link faults and outages
    #[arg(value_name = "CLUSTER.toml")]
    cluster: Option<PathBuf>,
    /// Topology, such as crossbar:16, chain:4x2, mesh:8x8, torus:4x4x4 or clos:1024 [default: from the file, or
    /// crossbar:16]
    #[arg(long, value_name = "T")]
    topology: Option<Topology>,
    /// Offered load per node, as a fraction of its link rate: 0.2, a list such as 0.2,0.5, or FROM:TO:STEP
    #[arg(long, value_name = "L", default_value = "0.2", allow_hyphen_values = true)]
    pub(super) load: Loads,
    /// Packet length, excluding the route and the CRC
    #[arg(long, value_name = "B", default_value = "1024", value_parser = values::parse_packet_bytes)]
    packet_bytes: u32,
    /// Number of packets to measure at each load, after a warm-up
    #[arg(long, value_name = "N", default_value_t = 100_000, value_parser = values::parse_packet_count)]
    pub(super) packets: u64,
    /// Random seed [default: from the file, or 0]
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
    /// Traffic pattern: uniform, permutation, shift[:OFFSET], hot-spot[:SHARE], zipf[:EXPONENT], own-zipf[:EXPONENT]
    /// or bursty
    #[arg(long, default_value = "uniform")]
    pattern: PatternArg,
    /// Mean number of packets per burst
    #[arg(long, value_name = "PACKETS", value_parser = clap::value_parser!(u16).range(1..))]
    burst: Option<u16>,
    /// Virtual channel policy of the switches: stop-go, one, per-class, two-plain or two-ordered
    #[arg(long, value_parser = values::parse_variant::<ChannelPolicy>)]
    channels: Option<ChannelPolicy>,
    /// Divide the load between traffic classes by weight, such as control=1,best-effort=9
    #[arg(long, value_name = "CLASS[=WEIGHT]", value_delimiter = ',')]
    pub(super) class: Vec<ClassWeight>,
    /// Add a constant-rate flow, subject to admission control, such as 0:5:200Mb/s:video
    #[arg(long, value_name = "FROM:TO:RATE[:CLASS]")]
    pub(super) reserve: Vec<ReservationArg>,
    /// Output directory for the load curve, the latency distribution and the link utilization, as CSV and SVG
    #[arg(long, value_name = "DIR")]
    pub(super) out: Option<PathBuf>,
}

/// The result at one offered load. Its groups are the traffic classes, followed by the reservations.
pub(super) struct LoadPoint {
    pub(super) load: f64,
    pub(super) result: RunStats,
}

impl Args {
    pub(super) fn build_cluster(&self) -> Result<Cluster> {
        let mut cluster = match &self.cluster {
            Some(file) => Cluster::load(file).map_err(CommandError::invalid_input)?,
            None => Cluster::new(DEFAULT_NODE_COUNT),
        };
        let NetworkConfig { topology, channels, .. } = &mut cluster.network;
        (*topology, *channels) = (self.topology.clone().or(topology.take()), self.channels.or(*channels));
        cluster.seed = self.seed.unwrap_or(cluster.seed);
        if self.topology.is_some() {
            // The faults in the file may refer to nodes and links that do not exist in the new topology.
            cluster.nodes = cluster.build_network().map_err(CommandError::invalid_input)?.node_count();
            cluster.validate().map_err(CommandError::invalid_input)?;
        }
        Ok(cluster)
    }

    pub(super) fn build_workload(&self, cluster: &Cluster, network: &Network, load: f64) -> Workload {
        let mut random = fastrand::Rng::with_seed(cluster.seed);
        let bytes = self.packet_bytes..=self.packet_bytes;
        let burst = self.burst.or(self.pattern.burst);
        let arrivals = burst.map_or(Arrivals::Poisson, |packets| Arrivals::Bursty(packets.into()));
        let total_weight: f64 = self.class.iter().map(|class_weight| class_weight.weight).sum();
        let mut streams = Vec::new();
        let destinations_by_node =
            self.pattern.pattern.assign_destinations(network.node_count(), &mut random);
        for (node, destinations) in destinations_by_node.iter().enumerate() {
            streams.extend(self.class.iter().enumerate().map(|(group, class_weight)| Stream {
                node,
                destinations: destinations.clone(),
                class: class_weight.class,
                load: load * class_weight.weight / total_weight,
                packet_bytes: bytes.clone(),
                arrivals,
                group,
            }));
        }
        streams.extend(self.reserve.iter().zip(self.class.len()..).map(|(flow, group)| Stream {
            node: flow.from,
            destinations: Destinations::fixed(flow.to),
            class: flow.class,
            load: flow.rate.bytes_per_second() / network.node_link_params(flow.from).rate.bytes_per_second(),
            packet_bytes: bytes.clone(),
            arrivals: Arrivals::Periodic,
            group,
        }));
        Workload {
            link_faults: cluster.links.clone(),
            outages: cluster.outages.clone(),
            ..Workload::new(streams, RunLength::Packets(self.packets), random.u64(..))
        }
    }

    /// Returns the name of each group of a [`LoadPoint`].
    pub(super) fn group_names(&self) -> impl Iterator<Item = String> {
        let classes = self.class.iter().map(|class_weight| class_weight.class.to_string());
        classes.chain(self.reserve.iter().map(ReservationArg::to_string))
    }
}
