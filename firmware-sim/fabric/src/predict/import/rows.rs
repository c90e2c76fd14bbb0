//! Converts the rows of tables to samples, and detects the decimal mark.

use std::collections::BTreeSet;

use super::columns::ColumnLayout;
use super::error::{ImportError, ImportErrorKind as Kind};
use super::formats::Format;
use super::lines::Line;
use super::number::{DecimalMark, Number};
use super::options::ImportOptions;
use super::sections::{Header, Table};
use crate::predict::sample::Sample;

const MISSING_VALUES: [&str; 8] = ["", "-", "na", "n/a", "#n/a", "nan", "null", "none"];

/// The result of an import.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Measurements {
    /// The delays, in the file's order within each table.
    pub samples: Vec<Sample>,
    /// The numbers, from 1, of the lines that resemble rows but lack a size or a delay.
    pub skipped_lines: Vec<usize>,
    /// Whether the delay column held round-trip times, which were halved.
    pub is_halved_round_trip: bool,
    /// The title of the imported table, if the file has others.
    pub selected_table: Option<String>,
}

pub(super) struct ParsedTables<'a> {
    pub(super) measurements: Measurements,
    /// The line of each sample.
    pub(super) rows: Vec<&'a Line<'a>>,
    /// The table index of each sample.
    pub(super) table_indices: Vec<usize>,
    pub(super) delay_column: usize,
}

/// The properties of a file that determine how its rows are parsed.
pub(super) struct RowParser<'a> {
    pub(super) format: Format,
    /// Spreadsheets separate cells with semicolons in the locales that write 1.234,5.
    pub(super) has_semicolons: bool,
    pub(super) options: &'a ImportOptions,
}

impl RowParser<'_> {
    /// Parses `tables`, which must have the same columns.
    pub(super) fn parse_tables<'a>(&self, tables: &[Table<'a>]) -> Result<ParsedTables<'a>, ImportError> {
        let all_rows = Vec::from_iter(tables.iter().flat_map(Table::rows));
        let cell_count = all_rows.last().map_or(0, |row| row.cells.len());
        let column_set = BTreeSet::from_iter(all_rows.iter().flat_map(|row| &row.numeric_columns).copied());
        let numeric_columns = Vec::from_iter(column_set);
        let Header { line_number, headings } = &tables[0].header;
        let is_heading = |&name: &&str| headings.iter().any(|heading| heading.text() == name);
        let selector = self.options.column.as_deref().or(self.format.delay_column_name().filter(is_heading));
        let (layout, column_count) = if headings.is_empty() {
            (ColumnLayout::from_rows(&all_rows, &numeric_columns, selector)?, numeric_columns.len())
        } else {
            let layout = ColumnLayout::from_header(headings, &numeric_columns, selector);
            (layout.map_err(|kind| kind.at_line(*line_number))?, headings.len())
        };

        let (mut rows, mut table_indices, mut skipped_lines) = (Vec::new(), Vec::new(), Vec::new());
        for (table_index, table) in tables.iter().enumerate() {
            for &line in table.lines.iter().filter(|line| !line.numeric_columns.is_empty()) {
                let actual = line.numeric_columns.len();
                if line.is_row() && actual > column_count {
                    return Err(Kind::TooManyCells { actual, expected: column_count }.at_line(line.number));
                }
                let (size_cell, delay_cell) = layout.get_cells(line);
                let has_size = size_cell.starts_with(|c: char| c.is_ascii_digit() || "-+'".contains(c));
                let is_prose = line.is_space_separated() && line.cells.len() != cell_count && !line.is_row();
                if has_size && !is_prose && !MISSING_VALUES.contains(&delay_cell.to_lowercase().as_str()) {
                    rows.push(line);
                    table_indices.push(table_index);
                } else if has_size || (Number::parse(delay_cell).is_some() && !is_prose) {
                    skipped_lines.push(line.number);
                }
            }
        }
        let mut samples = self.parse_rows(&rows, &layout)?;
        let is_halved_round_trip = layout.is_round_trip();
        if is_halved_round_trip {
            samples.iter_mut().for_each(|sample| sample.delay_us /= 2.0);
        }
        let measurements =
            Measurements { samples, skipped_lines, is_halved_round_trip, selected_table: None };
        Ok(ParsedTables { measurements, rows, table_indices, delay_column: layout.delay_column })
    }

    /// Parses `rows` with the decimal mark under which all of them are valid.
    fn parse_rows(&self, rows: &[&Line], layout: &ColumnLayout) -> Result<Vec<Sample>, ImportError> {
        let parse_with_mark = |mark| -> Result<Vec<Sample>, ImportError> {
            let parse_row = |row: &&Line| {
                layout.parse_row(row, mark, self.options.unit).map_err(|kind| kind.at_line(row.number))
            };
            rows.iter().map(parse_row).collect()
        };
        let mut cells = rows.iter().map(|row| layout.get_cells(row));
        let has_comma = cells.clone().any(|(size, delay)| size.contains(',') || delay.contains(','));
        let may_have_thousands_points =
            self.has_semicolons && cells.any(|(size, delay)| size.contains('.') || !delay.contains('.'));
        if self.options.decimal.is_some() || !(has_comma || may_have_thousands_points) {
            return parse_with_mark(self.options.decimal.unwrap_or(DecimalMark::Point));
        }
        match (parse_with_mark(DecimalMark::Point), parse_with_mark(DecimalMark::Comma)) {
            (Ok(_), Ok(with_comma)) if self.has_semicolons && has_comma => Ok(with_comma),
            (Ok(with_point), Ok(with_comma)) => {
                let Some(index) = (0..rows.len()).find(|&index| with_point[index] != with_comma[index])
                else {
                    return Ok(with_point);
                };
                let (size_cell, delay_cell) = layout.get_cells(rows[index]);
                let has_same_size = with_point[index].size_bytes == with_comma[index].size_bytes;
                let cell = if has_same_size { delay_cell } else { size_cell };
                Err(Kind::AmbiguousNumber(cell.into()).at_line(rows[index].number))
            }
            (Ok(samples), Err(_)) | (Err(_), Ok(samples)) => Ok(samples),
            // The mark that parsed more rows is the more likely one.
            (Err(point_error), Err(comma_error)) => {
                Err(if comma_error.line > point_error.line { comma_error } else { point_error })
            }
        }
    }
}
