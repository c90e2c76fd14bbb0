//! `lanai study`: reproduces a published experiment.

use std::path::PathBuf;

use crate::error::Result;
use crate::report::Reporter;
use crate::studies::{Study, StudyName};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  lanai study qos --out results")]
pub(crate) struct Args {
    /// Experiment to run
    name: StudyName,
    /// Output directory for the tables, the plots and summary.md
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Use the full parameter grid, which takes minutes
    #[arg(long)]
    full: bool,
    /// Random seed
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

pub(crate) fn run(args: Args, reporter: Reporter) -> Result<()> {
    let mut study = Study::create(&args.out, args.full, args.seed, reporter)?;
    args.name.run(&mut study)?;
    eprintln!("wrote {}, tables and plots", study.output_path("summary.md").display());
    Ok(())
}
