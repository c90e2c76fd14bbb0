//! The settings of a study, and its output: CSV files, `summary.md` and result rows.

use std::fmt::{self, Display};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::error::{CommandError, Result};
use crate::report::{Reporter, Row};

/// One run of a study.
pub(crate) struct Study {
    is_full: bool,
    seed: u64,
    output_directory: PathBuf,
    summary: File,
    reporter: Reporter,
}

impl Study {
    /// Creates `output_directory` and an empty `summary.md` in it.
    pub(crate) fn create(
        output_directory: &Path,
        is_full: bool,
        seed: u64,
        reporter: Reporter,
    ) -> Result<Study> {
        create_output_directory(output_directory)?;
        let summary = File::create(output_directory.join("summary.md"))?;
        Ok(Study { is_full, seed, output_directory: output_directory.into(), summary, reporter })
    }

    /// Returns whether `--full` selected the larger parameter grid.
    pub(super) fn is_full(&self) -> bool {
        self.is_full
    }

    pub(super) fn seed(&self) -> u64 {
        self.seed
    }

    pub(crate) fn output_path(&self, file_name: &str) -> PathBuf {
        self.output_directory.join(file_name)
    }

    /// Writes a CSV file whose columns are the fields of `R`.
    pub(super) fn write_csv<R: Serialize>(
        &self,
        file_name: &str,
        rows: impl IntoIterator<Item = R>,
    ) -> Result<()> {
        Ok(write_csv(&self.output_path(file_name), rows)?)
    }

    /// Appends a block of Markdown to `summary.md`.
    pub(super) fn append_summary(&mut self, markdown: &str) -> Result<()> {
        Ok(writeln!(self.summary, "{}\n", markdown.trim_end())?)
    }

    /// Prints one result on standard output. A study prints its main result first.
    pub(super) fn print_row(&self, row: &Row) -> Result<()> {
        Ok(self.reporter.print_row(row)?)
    }
}

/// A Markdown table. Headings and rows are passed as cells separated by ` | `.
pub(super) struct MarkdownTable(String);

impl MarkdownTable {
    pub(super) fn new(headings: &str) -> MarkdownTable {
        MarkdownTable(format!("| {headings} |\n{}|\n", "|---".repeat(headings.split('|').count())))
    }

    pub(super) fn add_row(&mut self, cells: &str) {
        self.0.extend(["| ", cells, " |\n"]);
    }
}

impl Display for MarkdownTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Creates the directory for a command's results. Call it first, so that an invalid path fails before any work.
pub(crate) fn create_output_directory(path: &Path) -> Result<()> {
    fs::create_dir_all(path)
        .map_err(|error| CommandError::invalid_input(format!("cannot write to {}: {error}", path.display())))
}

/// Writes a CSV file whose columns are the fields of `R`.
pub(crate) fn write_csv<R: Serialize>(path: &Path, rows: impl IntoIterator<Item = R>) -> io::Result<()> {
    let mut writer = csv::Writer::from_path(path)?;
    for row in rows {
        writer.serialize(row)?;
    }
    writer.flush()
}
