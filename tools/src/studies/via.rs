//! The cost of the VI Architecture relative to GM's ports (Innocente and Adewale), and the NIC profiles' accuracy.

use lanai_fabric::units::{Size, TimeSpan};
use lanai_firmware::cluster::{Clock, Cluster, Profile};
use lanai_userlib::Reliability;
use serde::Serialize;

use super::output::{MarkdownTable, Study};
use super::point_to_point::{
    Interface, Method, measure_bandwidth, measure_latency, measure_two_way_bandwidth,
};
use crate::error::Result;
use crate::plot::{Axis, HeatMap, LinePlot, Series};
use crate::report::Row;
use crate::sweep::run_in_parallel;

const MAX_MESSAGE_BYTES: usize = 1 << 20;
/// The upper end of the search for the half-rate size.
const MAX_HALF_RATE_BYTES: usize = 8192;
/// The latency of GM 1.5 was 36 us with blocking and 16 us with polling.
const INTERRUPT_LATENCY: TimeSpan = TimeSpan::from_nanos(20_000);

const fn create_vi_method(reliability: Reliability) -> Method {
    Method { interface: Interface::Vi(reliability), ..Method::GM }
}

const METHODS: [(&str, Method); 8] = [
    ("port", Method::GM),
    ("VI unreliable", create_vi_method(Reliability::Unreliable)),
    ("VI reliable delivery", create_vi_method(Reliability::Delivery)),
    ("VI reliable reception", create_vi_method(Reliability::Reception)),
    ("RDMA write", Method { interface: Interface::RdmaWrite, ..Method::GM }),
    ("port, host engine", Method { uses_software_transport: true, ..Method::GM }),
    ("VI, host engine", Method { uses_software_transport: true, ..create_vi_method(Reliability::Delivery) }),
    ("port, blocking", Method::GM.with_blocking()),
];

/// The curves of the other methods coincide with these.
const PLOTTED_METHODS: [Method; 3] =
    [Method::GM, create_vi_method(Reliability::Delivery), Method::GM.with_blocking()];

/// The name and unit of each metric of a profile. `plateau` is the streaming bandwidth at [`MAX_MESSAGE_BYTES`],
/// `half-rate` is the message size that reaches half of it, and `two-way` is the sum of both directions.
const METRICS: [(&str, &str); 4] =
    [("latency", "us"), ("plateau", "MB/s"), ("half-rate", "B"), ("two-way", "MB/s")];
/// Myricom's figures for GM 1.6.4 on the PCI64B.
const PUBLISHED_PCI64B: [f64; 4] = [8.5, 240.0, 1300.0, 340.0];
/// Myricom's figures for GM 1.6.4 and for MX-10G, in the order of [`METRICS`] as far as they are known.
const PUBLISHED: [(Profile, &[f64]); 3] = [
    (Profile::Pci64b, &PUBLISHED_PCI64B),
    (Profile::Pci64c, &[6.7, 246.0, 900.0, 421.0]),
    (Profile::Myri10g, &[2.0, 1200.0]),
];

#[derive(Serialize)]
struct MethodRow {
    method: &'static str,
    bytes: usize,
    latency_us: f64,
    bandwidth_mb_s: f64,
}

#[derive(Serialize)]
struct ProfileRow {
    profile: String,
    /// The name of one of [`METRICS`].
    figure: &'static str,
    unit: &'static str,
    simulated: f64,
    published: Option<f64>,
}

pub(super) fn run(study: &mut Study) -> Result<()> {
    let cluster = Cluster { clock: Clock::Virtual, seed: study.seed(), ..Cluster::new(2) };
    study.append_summary(
        "# VIs and ports on Myrinet\n\nTwo nodes on one switch run the real driver, library and firmware in virtual \
         time.",
    )?;
    let [.., two_way_mb_s] = compare_profiles(study, &cluster)?;

    let exponents = (0..=MAX_MESSAGE_BYTES.ilog2()).step_by(if study.is_full() { 1 } else { 2 });
    let sizes = Vec::from_iter([0].into_iter().chain(exponents.map(|exponent| 1 << exponent)));
    let jobs = Vec::from_iter(
        METHODS.iter().flat_map(|&(name, method)| sizes.iter().map(move |&bytes| (name, method, bytes))),
    );
    let rows = run_in_parallel(&jobs, |&(name, method, bytes)| -> Result<MethodRow> {
        let mut cluster = cluster.clone();
        cluster.card.interrupt_latency = method.is_blocking.then_some(INTERRUPT_LATENCY);
        let latency_us = measure_latency(&cluster, method, bytes)?;
        let bandwidth_mb_s = measure_bandwidth(&cluster, method, bytes)?;
        Ok(MethodRow { method: name, bytes, latency_us, bandwidth_mb_s })
    })?;
    study.write_csv("via.csv", &rows)?;
    let curves = Vec::from_iter(rows.chunks(sizes.len()));
    save_line_plots(study, &curves, two_way_mb_s)?;
    build_relative_latency_map(&curves).save(study.output_path("methods.svg"))?;

    let mut table =
        MarkdownTable::new("Method | Empty message (us) | Difference from a port (us) | 1 MiB (MB/s)");
    for curve in &curves {
        let (name, latency_us, plateau_mb_s) =
            (curve[0].method, curve[0].latency_us, curve[curve.len() - 1].bandwidth_mb_s);
        study.print_row(&Row::new("method-latency", latency_us, "us").with("method", name))?;
        study.print_row(&Row::new("method-plateau", plateau_mb_s, "MB/s").with("method", name))?;
        let difference_us = latency_us - rows[0].latency_us;
        table.add_row(&format!("{name} | {latency_us:.2} | {difference_us:+.2} | {plateau_mb_s:.1}"));
    }
    study.append_summary(&format!(
        "## Interfaces on PCI64B\n\n{table}\n![](latency.svg)\n![](bandwidth.svg)\n![](methods.svg)\n\n\
         The paper's own figures were not available. VI-GM was a library on top of GM, and so cost more than GM. Here, \
         VIs and ports use the same transport engine, and differ only in their headers and protocols. A port sends a \
         message above 8 KiB by rendezvous, which causes a step in its latency. Its header shares a packet with the \
         data, so a message of exactly 4 KiB takes two packets on a port and one on a VI.\n\n\
         The model accounts for the NIC, the bus and the links, and for a constant host overhead per message. The \
         copies and checksums of the software transport (`host engine`) therefore take no time, and its rows are a \
         lower bound. The blocking row uses an `interrupt-latency` of {INTERRUPT_LATENCY}, which is an input: GM 1.5 \
         took 36 us with blocking and 16 us with polling."
    ))
}

/// Plots latency and bandwidth with the published figures. `curves` has the rows of each of [`METHODS`].
fn save_line_plots(study: &Study, curves: &[&[MethodRow]], two_way_mb_s: f64) -> Result<()> {
    let build_plot = |title, y_axis, get_value: fn(&MethodRow) -> f64| {
        let mut plot = LinePlot::new(title, Axis::bytes("Message size"), y_axis);
        for (curve, (name, method)) in curves.iter().zip(METHODS) {
            if PLOTTED_METHODS.contains(&method) {
                let series = Series::new(name, curve.iter().map(|row| (row.bytes as f64, get_value(row))));
                plot = plot.with_series(if method.is_blocking { series.dashed() } else { series });
            }
        }
        plot
    };
    let [latency_us, plateau_mb_s, half_rate_bytes, published_two_way_mb_s] = PUBLISHED_PCI64B;
    let one_way_points = [(half_rate_bytes, plateau_mb_s / 2.0), (MAX_MESSAGE_BYTES as f64, plateau_mb_s)];
    let build_two_way_series =
        |name, rate| Series::new(name, [(MAX_MESSAGE_BYTES as f64, rate)]).with_color(PLOTTED_METHODS.len());
    build_plot("Latency on PCI64B", Axis::log("One way (us)"), |row| row.latency_us)
        .with_series(Series::new("GM, published", [(1.0, latency_us)]).outlines().with_color(0))
        .save(study.output_path("latency.svg"))?;
    build_plot("Streaming on PCI64B", Axis::linear("MB/s"), |row| row.bandwidth_mb_s)
        .with_series(Series::new("GM, published", one_way_points).outlines().with_color(0))
        .with_series(build_two_way_series("port, two-way", two_way_mb_s).dots())
        .with_series(build_two_way_series("GM two-way, published", published_two_way_mb_s).outlines())
        .save(study.output_path("bandwidth.svg"))?;
    Ok(())
}

/// Returns the latency of every method as a percentage of a port's, at size 0 and at the powers of 16.
fn build_relative_latency_map(curves: &[&[MethodRow]]) -> HeatMap {
    let port_rows =
        curves[0].iter().enumerate().filter(|(_, row)| row.bytes.trailing_zeros().is_multiple_of(4));
    let size_labels = Vec::from_iter(port_rows.clone().map(|(_, row)| Size(row.bytes as u64).to_string()));
    let to_map_row = |curve: &&[MethodRow]| {
        let percentages =
            port_rows.clone().map(|(index, port)| 100.0 * curve[index].latency_us / port.latency_us);
        (curve[0].method.to_owned(), Vec::from_iter(percentages.map(f64::round)))
    };
    let (method_names, percentages): (Vec<_>, _) = curves.iter().rev().map(to_map_row).unzip();
    HeatMap::new(
        "Latency as a percentage of a port's",
        ("Message size", &size_labels),
        ("", &method_names),
        percentages,
    )
    .with_range(80.0..130.0)
}

/// Reports each profile's metrics with its published figures. Returns the simulated metrics of the PCI64B.
fn compare_profiles(study: &mut Study, cluster: &Cluster) -> Result<[f64; 4]> {
    let metrics = run_in_parallel(&PUBLISHED, |&(profile, _)| {
        measure_profile(&Cluster { profile, ..cluster.clone() })
    })?;
    let mut table = MarkdownTable::new("Profile | Metric | Simulated | Published | Error");
    let mut csv_rows = Vec::new();
    for ((profile, published_values), simulated_values) in PUBLISHED.into_iter().zip(&metrics) {
        for (index, (figure, unit)) in METRICS.into_iter().enumerate() {
            let (simulated, published) = (simulated_values[index], published_values.get(index).copied());
            let mut row = Row::new(figure, simulated, unit).with("profile", profile.to_string());
            let mut comparison = "| ".to_owned();
            if let Some(published) = published {
                row = row.with("published", published);
                comparison = format!("{published} | {:+.1}%", (simulated / published - 1.0) * 100.0);
            }
            study.print_row(&row)?;
            table.add_row(&format!("{profile} | {figure} ({unit}) | {simulated:.1} | {comparison}"));
            csv_rows.push(ProfileRow { profile: profile.to_string(), figure, unit, simulated, published });
        }
    }
    study.write_csv("profiles.csv", csv_rows)?;
    let timing = Profile::Pci64b.card_timing();
    let cycle_count = timing.send_cycles + timing.receive_cycles;
    let processor_us = timing.processor.duration_of_cycles(cycle_count.into()).as_secs_f64() * 1e6;
    let processor_percent = 100.0 * processor_us / metrics[0][0];
    study.append_summary(&format!(
        "## Profiles and published figures\n\n{table}\nThe measurements use ports and polling. Two-way is the sum of \
         both directions. PCI64B and Myri-10G were fitted to their published one-way figures. PCI64C is PCI64B with a \
         faster processor and memory, and is not an independent test: the model assumes that processor cycles are \
         {processor_us:.1} us of PCI64B's latency ({processor_percent:.0}%). PCI64B's own figures do not determine \
         that fraction, and PCI64C's latency depends on it."
    ))?;
    Ok(metrics[0])
}

/// Measures [`METRICS`] for ports on `cluster`.
fn measure_profile(cluster: &Cluster) -> Result<[f64; 4]> {
    let plateau_mb_s = measure_bandwidth(cluster, Method::GM, MAX_MESSAGE_BYTES)?;
    let (mut lower_bytes, mut upper_bytes) = (0, MAX_HALF_RATE_BYTES);
    while upper_bytes - lower_bytes > 1 {
        let middle_bytes = usize::midpoint(lower_bytes, upper_bytes);
        if measure_bandwidth(cluster, Method::GM, middle_bytes)? < plateau_mb_s / 2.0 {
            lower_bytes = middle_bytes;
        } else {
            upper_bytes = middle_bytes;
        }
    }
    let two_way_mb_s = measure_two_way_bandwidth(cluster, Method::GM, MAX_MESSAGE_BYTES)?;
    Ok([measure_latency(cluster, Method::GM, 0)?, plateau_mb_s, upper_bytes as f64, two_way_mb_s])
}
