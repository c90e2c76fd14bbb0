//! Tests Kim and Lee's model: delay is piecewise linear in the message size, and discrete on a shared link.

mod measure;
mod metrics;
mod shared_link;

use lanai_fabric::NetworkConfig;
use lanai_fabric::predict::{DelayModel, Sample};
use lanai_firmware::cluster::Cluster;
use measure::{NODES_PER_SWITCH, StartMode, measure_delays};
use serde::Serialize;

use super::output::{MarkdownTable, Study};
use crate::error::{CommandError, Result};
use crate::plot::{Axis, LinePlot, Series};
use crate::report::Row;
use crate::sweep::run_in_parallel;

const MAX_MESSAGE_BYTES: u64 = 256 << 10;
const MAX_SEGMENTS: usize = 6;

#[derive(Serialize)]
struct UncontendedRow {
    bytes: u64,
    simulated_us: f64,
    held_out: bool,
    one_line_us: f64,
    piecewise_us: f64,
}

pub(super) fn run(study: &mut Study) -> Result<()> {
    let topology = format!("chain:2x{NODES_PER_SWITCH}");
    let network = NetworkConfig::with_topology(topology.parse().map_err(CommandError::invalid_input)?);
    let cluster = Cluster { seed: study.seed(), ..Cluster::from_network(network) };
    study.append_summary(&format!(
        "# Delay prediction\n\n14 PCI64B nodes on two switches (`{topology}`) run the real driver, library and \
         firmware in virtual time. Messages go from port to port across the link between the switches."
    ))?;
    let model = evaluate_uncontended_fit(study, &cluster)?;
    shared_link::evaluate_predictions(study, &cluster, &model)
}

fn fit_model(samples: &[Sample], max_segments: usize) -> Result<DelayModel> {
    Ok(DelayModel::fit(samples, max_segments).map_err(CommandError::failed)?.model)
}

/// Fits every second size, and reports the errors at the others. Returns the fit to all sizes.
fn evaluate_uncontended_fit(study: &mut Study, cluster: &Cluster) -> Result<DelayModel> {
    let sizes_per_octave = if study.is_full() { 16 } else { 6 };
    let mut sizes: Vec<u64> = (0..=MAX_MESSAGE_BYTES.ilog2() * sizes_per_octave)
        .map(|index| (f64::from(index) / f64::from(sizes_per_octave)).exp2().round() as u64)
        .collect();
    sizes.dedup();
    let samples = run_in_parallel(&sizes, |&size_bytes| {
        measure_delays(cluster, 1, size_bytes, 1, StartMode::Together)
            .map(|delays| Sample { size_bytes, delay_us: delays[0] })
    })?;
    let [training_samples, test_samples] =
        [0, 1].map(|offset| Vec::from_iter(samples[offset..].iter().step_by(2).copied()));
    let (linear, piecewise) = (fit_model(&training_samples, 1)?, fit_model(&training_samples, MAX_SEGMENTS)?);

    let mut table = MarkdownTable::new("Model | Segments | Median error | Maximum error");
    for (name, model) in [("piecewise", &piecewise), ("one-line", &linear)] {
        let errors =
            model.evaluate(&test_samples).ok_or_else(|| CommandError::failed("no sizes were held out"))?;
        let (median_percent, max_percent) = (errors.median * 100.0, errors.max * 100.0);
        study.print_row(&Row::new(format!("{name}-error-median"), median_percent, "%"))?;
        study.print_row(&Row::new(format!("{name}-error-worst"), max_percent, "%"))?;
        table.add_row(&format!(
            "{name} | {} | {median_percent:.2}% | {max_percent:.2}%",
            model.segments().len()
        ));
    }
    let rows = samples.iter().enumerate().map(|(index, sample)| UncontendedRow {
        bytes: sample.size_bytes,
        simulated_us: sample.delay_us,
        held_out: index % 2 == 1,
        one_line_us: linear.delay_us(sample.size_bytes),
        piecewise_us: piecewise.delay_us(sample.size_bytes),
    });
    study.write_csv("alone.csv", rows)?;
    let build_curve = |name, model: &DelayModel| {
        Series::from_size_function(name, MAX_MESSAGE_BYTES, |size| model.delay_us(size))
    };
    let points = samples.iter().map(|sample| (sample.size_bytes as f64, sample.delay_us));
    LinePlot::new("Delay without contention", Axis::bytes("Size"), Axis::log("One-way delay (us)"))
        .with_series(Series::new("simulated", points).dots())
        .with_series(build_curve("piecewise", &piecewise))
        .with_series(build_curve("one line", &linear).dashed())
        .save(study.output_path("alone.svg"))?;
    study.append_summary(&format!(
        "## Without contention\n\nBoth models are fitted to every second one of {} sizes, minimizing the relative \
         error, and are evaluated at the other sizes. The paper found one line inadequate. A held-out size next to a \
         step, such as the change to rendezvous above 8 KiB, can be assigned to the wrong segment.\n\n{table}\n\
         ![](alone.svg)",
        samples.len()
    ))?;
    fit_model(&samples, MAX_SEGMENTS)
}
