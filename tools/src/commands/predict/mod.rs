//! `lanai predict`: fits a delay model to measurements, and predicts message delays from it.

mod input;
mod shared_links;

use std::path::PathBuf;
use std::{fs, io};

use input::{file_error, read_text};
use lanai_fabric::predict::{self, DecimalMark, DelayModel, Fit, ImportOptions, Sample, TimeUnit};
use lanai_fabric::units::Size;

use crate::error::Result;
use crate::plot::{Axis, LinePlot, Series};
use crate::report::{Reporter, Row};

/// A fit with a higher median relative error gets a warning, since measurement noise does not explain it.
const MAX_MEDIAN_ERROR: f64 = 0.2;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  lanai predict delays.csv --at 1024 --at 65536")]
pub(crate) struct Args {
    /// Table of sizes and delays; output of `lanai bench`, NetPIPE, the OSU or Intel MPI benchmarks, ib_send_lat,
    /// fi_pingpong or mx_pingpong; or a saved model. `-` reads standard input
    file: PathBuf,
    /// Predict the delay of a message of this size, such as 1500 or 4KiB; may be repeated
    #[arg(long, value_name = "BYTES")]
    at: Vec<Size>,
    /// Maximum number of linear segments in the model
    #[arg(long, value_name = "N", default_value_t = 4)]
    segments: usize,
    /// Save the model, for later use as FILE
    #[arg(long, value_name = "MODEL.toml")]
    save: Option<PathBuf>,
    /// Plot the measurements and the model
    #[arg(long, value_name = "PLOT.svg")]
    svg: Option<PathBuf>,
    #[command(flatten)]
    shared_links: shared_links::SharedLinkArgs,
    /// Table or series to read: its title, a label (mtu=9000) or a 1-based index; `all` merges all tables
    #[arg(long, value_name = "TITLE", help_heading = "Ambiguous files")]
    table: Option<String>,
    /// Delay column: its name or 1-based index, or the row name in `lanai bench` output
    #[arg(long, value_name = "NAME", help_heading = "Ambiguous files")]
    column: Option<String>,
    /// Unit of the delays
    #[arg(long, value_name = "ns|us|ms|s", help_heading = "Ambiguous files")]
    unit: Option<TimeUnit>,
    /// Decimal separator
    #[arg(long, value_name = "point|comma", help_heading = "Ambiguous files")]
    decimal: Option<DecimalMark>,
}

pub(crate) fn run(args: Args, reporter: Reporter) -> Result<()> {
    let text = read_text(&args.file).map_err(|error| file_error(&args.file, error))?;
    let fit = if DelayModel::is_model_file(&text) {
        let model = text.parse().map_err(|error| file_error(&args.file, error))?;
        Fit { model, samples: Vec::new(), outliers: Vec::new() }
    } else {
        fit_model(&text, &args)?
    };
    let input_path = fs::canonicalize(&args.file).ok();
    for output in [&args.save, &args.svg].into_iter().flatten() {
        if input_path.is_some() && fs::canonicalize(output).ok() == input_path {
            return Err(file_error(output, "cannot overwrite the input file"));
        }
    }
    if let Some(path) = &args.save {
        fs::write(path, fit.model.to_string()).map_err(|error| file_error(path, error))?;
    }
    if let Some(path) = &args.svg {
        plot_fit(&fit).save(path).map_err(|error| file_error(path, error))?;
    }
    if args.shared_links.has_streams() {
        return shared_links::predict_streams(&fit.model, &args.shared_links, &args.at, reporter);
    }
    for &Size(bytes) in &args.at {
        reporter.print_row(&Row::new("delay", fit.model.delay_us(bytes), "us").with("bytes", bytes))?;
    }
    if args.at.is_empty() {
        print_model(&fit, args.segments, reporter)?;
    }
    Ok(())
}

fn fit_model(text: &str, args: &Args) -> Result<Fit> {
    let options = ImportOptions {
        column: args.column.clone(),
        unit: args.unit,
        decimal: args.decimal,
        table: args.table.clone(),
    };
    let measurements =
        predict::import_measurements(text, &options).map_err(|error| file_error(&args.file, error))?;
    if let [first, ..] = measurements.skipped_lines[..] {
        let count = measurements.skipped_lines.len();
        log::warn!("skipped {count} rows without a size or a delay, the first on line {first}");
    }
    if let (Some(title), None) = (&measurements.selected_table, &args.table) {
        log::warn!("the file has several tables, and only {title:?} was read; --table selects another");
    }
    if measurements.is_halved_round_trip {
        log::warn!("the column contains round-trip times, which were halved");
    }
    let fit = DelayModel::fit(&measurements.samples, args.segments)
        .map_err(|error| file_error(&args.file, error))?;
    if let Some(errors) = fit.model.evaluate(&fit.samples).filter(|errors| errors.median > MAX_MEDIAN_ERROR) {
        let percent = errors.median * 100.0;
        log::warn!("the median error of the fit is {percent:.0}%; check that the correct columns were read");
    }
    if let [Sample { size_bytes: min, .. }, .., Sample { size_bytes: max, .. }] = fit.samples[..]
        && let Some(size) = args.at.iter().find(|size| size.0 / 2 > max || size.0.max(64) < min / 2)
    {
        log::warn!("{size} is far outside the measured range of {} to {}", Size(min), Size(max));
    }
    Ok(fit)
}

fn print_model(fit: &Fit, max_segments: usize, reporter: Reporter) -> io::Result<()> {
    let segments = fit.model.segments();
    reporter.print_row(&Row::new("segments", segments.len() as f64, ""))?;
    for segment in segments {
        let print_row = |row: Row| reporter.print_row(&row.with("from-bytes", segment.from_bytes));
        print_row(Row::new("start", segment.delay_us(segment.from_bytes), "us"))?;
        print_row(Row::new("slope", segment.us_per_byte * 1e3, "ns/B"))?;
    }
    // The rounding hides floating-point noise in an exact fit.
    let to_row =
        |name, error: f64| Row::new(name, (error * 1e8).round() / 1e6, "%").with("sizes", fit.samples.len());
    if let Some(validation) = fit.cross_validate(max_segments) {
        let print_row = |row: Row| {
            reporter.print_row(&row.with("method", "cross-validation").with("folds", validation.fold_count))
        };
        print_row(to_row("error-median", validation.errors.median))?;
        print_row(to_row("error-worst", validation.errors.max))?;
        if !fit.outliers.is_empty() {
            let row = to_row("error-worst-all-sizes", validation.errors_with_outliers.max);
            print_row(row.with("sizes", fit.samples.len() + fit.outliers.len()))?;
        }
    } else if !fit.samples.is_empty() {
        log::warn!("{} sizes are too few to cross-validate the fit", fit.samples.len());
    }
    if let Some(errors) = fit.model.evaluate(&fit.samples) {
        reporter.print_row(&to_row("in-sample-error-median", errors.median))?;
        reporter.print_row(&to_row("in-sample-error-worst", errors.max))?;
    }
    for outlier in &fit.outliers {
        reporter.print_row(&Row::new("outlier", outlier.delay_us, "us").with("bytes", outlier.size_bytes))?;
    }
    Ok(())
}

fn plot_fit(fit: &Fit) -> LinePlot {
    let last_breakpoint = fit.model.segments().last().map_or(0, |segment| segment.from_bytes);
    let max_bytes =
        fit.samples.last().map_or(last_breakpoint.max(1024).saturating_mul(4), |sample| sample.size_bytes);
    let mut plot =
        LinePlot::new("Delay by message size", Axis::bytes("Size"), Axis::log("One-way delay (us)"))
            .with_series(Series::from_size_function("model", max_bytes, |size| fit.model.delay_us(size)));
    for (name, samples) in [("measured", &fit.samples), ("outliers", &fit.outliers)] {
        if !samples.is_empty() {
            let points = samples.iter().map(|sample| (sample.size_bytes as f64, sample.delay_us));
            plot = plot.with_series(Series::new(name, points).dots());
        }
    }
    plot
}
