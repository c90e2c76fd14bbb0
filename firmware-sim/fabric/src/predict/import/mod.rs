//! Import of delay measurements from benchmark output and from tables.
//!
//! `records` converts formats in which each line is self-describing to one table. For all other input, `lines` splits
//! the text into cells and `sections` groups the lines into tables. `columns` and `rows` convert a table to samples,
//! `series` splits it by its label columns, and `selection` selects or merges tables.

mod columns;
mod error;
mod formats;
mod heading;
mod lines;
mod number;
mod options;
mod records;
mod rows;
mod sections;
mod selection;
mod series;

pub use error::{ImportError, ImportErrorKind};
use formats::Format;
pub use number::{DecimalMark, TimeUnit};
pub use options::ImportOptions;
pub use rows::Measurements;
use rows::RowParser;
use sections::Table;

/// Reads a table of sizes and delays, or the output of `lanai bench`, NetPIPE, the OSU or Intel MPI benchmarks,
/// `ib_send_lat`, `fi_pingpong` or `mx_pingpong`.
///
/// # Errors
///
/// Fails if `text` has no delays, has a malformed row, or has an ambiguity that `options` does not resolve.
pub fn import_measurements(text: &str, options: &ImportOptions) -> Result<Measurements, ImportError> {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    if let Some((header, lines)) = records::convert_to_table(&text, options.column.as_deref())? {
        // Records specify their own units, and always have decimal points.
        let options = &ImportOptions { table: options.table.clone(), ..ImportOptions::default() };
        let table = Table { title: String::new(), header, lines: lines.iter().collect() };
        let parser = RowParser { format: Format::Records, has_semicolons: false, options };
        return selection::import_selected(vec![table], &parser);
    }
    let format = Format::detect(&text);
    // perftest pads with both spaces and tabs, which defeats the detection.
    let separator = if format == Format::Perftest { b' ' } else { lines::detect_separator(&text) };
    let lines = Vec::from_iter(lines::split_lines(&text, separator));
    let parser = RowParser { format, has_semicolons: separator == b';', options };
    selection::import_selected(sections::split_tables(&lines, format), &parser)
}
