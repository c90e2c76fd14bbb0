//! `lanai predict --stream`: predicts the delays of concurrent messages that share links.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use lanai_fabric::predict::{DelayModel, Stream};
use lanai_fabric::units::{Size, TimeSpan};
use lanai_fabric::{NetworkConfig, Topology};
use lanai_firmware::cluster::Cluster;

use super::input::{file_error, read_text};
use crate::error::{CommandError, Result};
use crate::report::{Reporter, Row};

#[derive(clap::Args)]
#[command(next_help_heading = "Shared links")]
pub(crate) struct SharedLinkArgs {
    /// Concurrent message, such as 0:7 or 0:7:4KiB. Without a size, each --at size is used
    #[arg(long = "stream", value_name = "FROM:TO[:BYTES]", value_parser = parse_stream)]
    streams: Vec<StreamArg>,
    /// Network topology, such as chain:2x7. Its link rate is derived from the model
    #[arg(long, requires = "streams")]
    topology: Option<Topology>,
    /// Cluster file that defines the network. Without a rate or profile, its link rate is derived from the model
    #[arg(long, value_name = "CLUSTER.toml", requires = "streams", conflicts_with = "topology")]
    cluster: Option<PathBuf>,
    /// Predict percentiles for start times that are uniformly distributed over this duration, such as 200us
    #[arg(long, value_name = "TIME", requires = "streams")]
    spread: Option<TimeSpan>,
}

#[derive(Clone)]
struct StreamArg {
    from: usize,
    to: usize,
    size: Option<Size>,
}

impl SharedLinkArgs {
    pub(crate) fn has_streams(&self) -> bool {
        !self.streams.is_empty()
    }
}

fn parse_stream(text: &str) -> std::result::Result<StreamArg, String> {
    let mut parts = text.splitn(3, ':');
    let mut parse_node = || {
        let number = parts.next().and_then(|part| part.trim().trim_start_matches("nic").parse().ok());
        number.ok_or("expected FROM:TO[:BYTES], such as 0:7 or 0:7:4KiB")
    };
    let (from, to) = (parse_node()?, parse_node()?);
    let size = parts.next().map(str::parse::<Size>).transpose().map_err(|error| error.to_string())?;
    Ok(StreamArg { from, to, size })
}

/// Returns the cluster, and whether its file specifies a link rate directly or through a profile.
fn load_cluster(path: &Path) -> Result<(Cluster, bool)> {
    let text = read_text(path).map_err(|error| file_error(path, error))?;
    let cluster: Cluster = text.parse().map_err(|error| file_error(path, error))?;
    // `Cluster` does not distinguish an explicit default profile from none.
    let has_profile = text.parse::<toml::Table>().is_ok_and(|keys| keys.contains_key("profile"));
    let has_rate = has_profile || cluster.network.profile.is_some() || cluster.network.rate.is_some();
    Ok((cluster, has_rate))
}

/// Returns the cluster that the streams cross, and the source of its link rate.
fn build_cluster(model: &DelayModel, args: &SharedLinkArgs) -> Result<(Cluster, &'static str)> {
    let (mut cluster, has_rate) = match (&args.cluster, &args.topology) {
        (Some(path), _) => load_cluster(path)?,
        (_, Some(topology)) => (Cluster::from_network(NetworkConfig::with_topology(topology.clone())), false),
        _ => return Err(CommandError::invalid_input("--stream requires --topology or --cluster")),
    };
    if has_rate {
        return Ok((cluster, "cluster"));
    }
    let default_link = cluster.profile.network_profile().link_params();
    let Some(bytes_per_second) = model.asymptotic_bytes_per_second() else {
        log::warn!(
            "the fitted delay does not grow with size, so a link rate of {} is assumed; set network.rate in a \
             --cluster file",
            default_link.rate
        );
        return Ok((cluster, "default"));
    };
    let rate = cluster.card_timing().packet_format().to_wire_rate(bytes_per_second, default_link.framing);
    cluster.network.rate = Some(rate);
    cluster.validate().map_err(|error| {
        CommandError::invalid_input(format!(
            "{error} (with the fitted link rate; a --cluster file can set network.rate)"
        ))
    })?;
    Ok((cluster, "fit"))
}

/// Prints the prediction for each stream, once for each of `default_sizes`.
pub(crate) fn predict_streams(
    model: &DelayModel,
    args: &SharedLinkArgs,
    default_sizes: &[Size],
    reporter: Reporter,
) -> Result<()> {
    let (cluster, rate_source) = build_cluster(model, args)?;
    let network = cluster.build_network().map_err(CommandError::invalid_input)?;
    let packet_format = cluster.card_timing().packet_format();
    let mut reported_warnings = BTreeSet::new();
    for size_index in 0..default_sizes.len().max(1) {
        let to_stream = |&StreamArg { from, to, size }: &StreamArg| {
            let Some(Size(size_bytes)) = size.or(default_sizes.get(size_index).copied()) else {
                let message = format!("the stream {from}:{to} has no size; add one, or use --at");
                return Err(CommandError::invalid_input(message));
            };
            Ok(Stream { from, to, size_bytes })
        };
        let streams: Vec<Stream> = args.streams.iter().map(to_stream).collect::<Result<_>>()?;
        let predictions = model
            .predict_simultaneous(&network, packet_format, &streams)
            .map_err(CommandError::invalid_input)?;
        let percentiles =
            args.spread.map(|spread| model.predict_scattered(&network, packet_format, &streams, spread.0));
        let percentiles = percentiles.transpose().map_err(CommandError::invalid_input)?.unwrap_or_default();
        for (index, prediction) in predictions.into_iter().enumerate() {
            let Stream { from, to, size_bytes: bytes } = streams[index];
            if let Some(warning) = prediction.warning
                && reported_warnings.insert((from, to, warning))
            {
                log::warn!("the delays of stream {from}:{to} are approximate: {warning}");
            }
            let mut delays = match percentiles.get(index) {
                Some(delay) => {
                    vec![("delay", delay.median), ("delay-p5", delay.p5), ("delay-p95", delay.p95)]
                }
                None => prediction.delays_us.iter().map(|&micros| ("delay", micros)).collect(),
            };
            let (min_us, max_us) = prediction.range_us.into_inner();
            delays.extend([
                ("delay-min", min_us),
                ("delay-max", max_us),
                ("divide-by-n", prediction.divide_by_n_us),
            ]);
            for (name, micros) in delays {
                let row =
                    Row::new(name, micros, "us").with("bytes", bytes).with("stream", format!("{from}:{to}"));
                reporter.print_row(&row.with("rivals", prediction.contender_count))?;
            }
        }
    }
    let gigabits_per_second = network.default_link_params().rate.bits_per_second() as f64 / 1e9;
    Ok(reporter.print_row(&Row::new("link-rate", gigabits_per_second, "Gb/s").with("source", rate_source))?)
}
