//! `lanai map`: discovers the network topology with scouts (source-routed probe packets), prints and draws it, and
//! installs routes.

mod draw;

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use lanai_driver::DeviceName;
use lanai_driver::mapping::MapperNic;
use lanai_fabric::CableEnd;
use lanai_fabric::mapper::{MapError, Mapper, NetworkMap};
use lanai_fabric::units::TimeSpan;
use lanai_firmware::Simulation;
use lanai_firmware::cluster::Cluster;

use crate::error::{CommandError, Result};
use crate::report::{Reporter, Row};

/// Delay between discovery passes with `--watch`.
const WATCH_INTERVAL: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
#[command(after_help = "Example:\n  lanai map nic0 --svg network.svg")]
pub(crate) struct Args {
    /// NIC to send scouts (probe packets) from, or a cluster file to simulate and map from node 0
    #[arg(default_value = "nic0", value_name = "DEVICE|CLUSTER.toml")]
    from: String,
    /// Write the map in Graphviz DOT format
    #[arg(long, value_name = "FILE")]
    dot: Option<PathBuf>,
    /// Write the map as an SVG image
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Install routes over the discovered links in every NIC
    #[arg(long)]
    install: bool,
    /// Repeat the discovery until stopped, and install and print the map whenever it changes
    #[arg(long)]
    watch: bool,
    /// Timeout for the reply to a scout, which must exceed the longest round-trip time [default: 100 ms]
    #[arg(long = "patience", value_name = "TIME")]
    scout_timeout: Option<TimeSpan>,
}

pub(crate) fn run(args: Args, reporter: Reporter) -> Result<()> {
    let is_file = args.from.to_lowercase().ends_with(".toml");
    if is_file && (args.install || args.watch) {
        return Err(CommandError::invalid_input(
            "--install and --watch require a running cluster: start `lanai sim`, and specify one of its NICs",
        ));
    }
    let cluster =
        is_file.then(|| Cluster::load(&args.from)).transpose().map_err(CommandError::invalid_input)?;
    let simulation =
        cluster.as_ref().map(Simulation::new).transpose().map_err(CommandError::invalid_input)?;
    let device = match &simulation {
        Some(simulation) => simulation.device(0)?,
        None => args.from.parse::<DeviceName>()?.open()?,
    };
    let runtime = device.runtime().clone();
    let mut mapper = Mapper::new(MapperNic::open(device)?);
    // A cluster file runs in virtual time, where a timeout takes no wall-clock time, so its default exceeds
    // the maximum link delay.
    let default_timeout = if is_file { Duration::from_secs(600) } else { mapper.timeout };
    mapper.timeout = args.scout_timeout.map_or(default_timeout, Duration::from);

    if !args.watch {
        let map = mapper.explore().map_err(CommandError::failed)?;
        if args.install {
            mapper.install_routes(&map).map_err(CommandError::failed)?;
        }
        return print_map(&map, &args, reporter);
    }
    loop {
        match mapper.refresh() {
            Ok(Some(map)) => print_map(&map, &args, reporter)?,
            Ok(None) => {}
            Err(MapError::Transport(error)) => return Err(error.into()),
            // A link that changes state during discovery invalidates only that pass.
            Err(error) => log::warn!("{error}"),
        }
        runtime.sleep(WATCH_INTERVAL);
    }
}

fn print_map(map: &NetworkMap, args: &Args, reporter: Reporter) -> Result<()> {
    let write_file = |path: &PathBuf, text: String| {
        fs::write(path, text)
            .map_err(|error| CommandError::invalid_input(format!("{}: {error}", path.display())))
    };
    if let Some(path) = &args.dot {
        write_file(path, draw::render_dot(map))?;
    }
    if let Some(path) = &args.svg {
        write_file(path, draw::render_svg(map))?;
    }
    let links = map.wiring.cables();
    for (name, count) in
        [("nodes", map.nodes().count()), ("switches", map.switches().count()), ("cables", links.len())]
    {
        reporter.print_row(&Row::new(name, count as f64, ""))?;
    }
    for (link, index) in links.iter().zip(0_u32..) {
        let [first_end, second_end] = link.ends;
        let mac = if let CableEnd::Node(node) = first_end { map.mac_addresses.get(&node) } else { None };
        if reporter.json {
            let mut row = Row::new("cable", index.into(), "")
                .with("ends", vec![first_end.to_string(), second_end.to_string()]);
            if let Some(mac) = mac {
                row = row.with("mac", mac.to_string());
            }
            reporter.print_row(&row)?;
        } else {
            let note = if first_end == CableEnd::Node(map.origin) {
                "the mapper".into()
            } else {
                mac.map(ToString::to_string).unwrap_or_default()
            };
            let line = format!("  {:<14} -- {:<14} {note}", first_end.to_string(), second_end.to_string());
            writeln!(io::stdout(), "{}", line.trim_end())?;
        }
    }
    Ok(())
}
