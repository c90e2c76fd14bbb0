//! `lanai traffic`: simulates synthetic traffic on a network without NICs, in virtual time.

mod args;
mod files;
mod rows;
mod values;

pub(crate) use args::Args;
use args::LoadPoint;
use lanai_fabric::traffic::TrafficError;
use lanai_fabric::{AdmissionControl, Network};
use values::{ClassWeight, ReservationArg};

use crate::error::{CommandError, Result};
use crate::report::Reporter;

pub(crate) fn run(mut args: Args, reporter: Reporter) -> Result<()> {
    let cluster = args.build_cluster()?;
    let network = cluster.build_network().map_err(CommandError::invalid_input)?;
    if !cluster.faults.is_empty() {
        log::warn!(
            "[[fault]] tables apply to NICs, which lanai traffic does not simulate; use [[link]] or [[outage]]"
        );
    }
    if args.class.is_empty() {
        args.class.push(ClassWeight::default());
    }
    let admission = admit_reservations(&network, &args.reserve)?;
    if let Some(output_directory) = &args.out {
        crate::studies::create_output_directory(output_directory)?;
    }

    let progress_bar = crate::sweep::create_progress_bar(args.packets * args.load.0.len() as u64);
    let measure = |&load: &f64| {
        let workload = args.build_workload(&cluster, &network, load);
        match workload.run(&network, |packets| progress_bar.inc(packets)) {
            Ok(result) => Ok(LoadPoint { load, result }),
            Err(error @ TrafficError::Deadlock(_)) => {
                Err(CommandError::failed(format!("at load {load}: {error}")))
            }
            Err(error) => Err(CommandError::invalid_input(error)),
        }
    };
    let results: Vec<Result<LoadPoint>> = crate::sweep::map_in_parallel(&args.load.0, measure);
    progress_bar.finish_and_clear();

    // The results of the loads before a failed one are still printed.
    let mut points = Vec::new();
    for result in results {
        let point = result?;
        for row in rows::build_rows(&point, &args, &network, reporter.json) {
            reporter.print_row(&row)?;
        }
        points.push(point);
    }
    if let Some(output_directory) = &args.out {
        files::write_loads(output_directory, &points, &args)?;
        files::write_distributions(output_directory, &points, &args)?;
        files::write_links(output_directory, &points, &network, &admission)?;
    }
    Ok(())
}

fn admit_reservations(network: &Network, flows: &[ReservationArg]) -> Result<AdmissionControl> {
    let mut admission = AdmissionControl::new(network.clone());
    for flow @ &ReservationArg { from, to, rate, .. } in flows {
        let last_node = network.node_count() - 1;
        let Some(links) = network.routes().find_links(from, to) else {
            let cause = format!("no route between these nodes; valid nodes are 0 to {last_node}");
            return Err(CommandError::invalid_input(format!("--reserve {flow}: {cause}")));
        };
        let _reservation = admission
            .reserve(links, rate)
            .map_err(|error| CommandError::failed(format!("--reserve {flow} is rejected: {error}")))?;
    }
    Ok(admission)
}
