//! Distinguishes different series in one table from repeated runs of one series.

use std::collections::{BTreeMap, BTreeSet};
use std::slice::from_ref;

use super::formats::Format;
use super::heading::Heading;
use super::lines::Line;
use super::rows::RowParser;
use super::sections::{Table, group_by_key};
use crate::predict::sample::{Sample, median, merge_repeated_sizes};

/// Series are repeated runs if the median of their relative delay differences is at most this.
const MAX_RUN_DIFFERENCE: f64 = 0.1;
/// A numeric column with more distinct values is a measurement and not a parameter.
const MAX_PARAMETER_VALUES: usize = 16;
/// Only this many columns are examined for labels, which keeps the time linear in the file size.
pub(super) const MAX_LABEL_COLUMNS: usize = 64;

/// Returns whether each of `series` agrees with the earlier ones at the sizes that they have in common.
pub(super) fn are_repeated_runs<K>(series: &[(K, Vec<Sample>)]) -> bool {
    let mut earlier_delays = BTreeMap::new();
    series.iter().all(|(_, samples)| {
        let mut differences = Vec::new();
        for sample in merge_repeated_sizes(samples) {
            match earlier_delays.get(&sample.size_bytes) {
                Some(&delay_us) => differences.push(sample.relative_error(delay_us)),
                None => _ = earlier_delays.insert(sample.size_bytes, sample.delay_us),
            }
        }
        // A single common size results from a comment between the repetitions of that size.
        differences.len() < 2 || median(&mut differences) <= MAX_RUN_DIFFERENCE
    })
}

/// Returns whether the column `heading`, with one of `values` for each of `samples`, distinguishes series that must
/// not be merged, or has a value that `selector` matches.
fn is_label(heading: &Heading, values: &[&str], samples: &[Sample], selector: Option<&str>) -> bool {
    let series = group_by_key(values.iter().copied().zip(samples.iter().copied()));
    let is_selected = |selector: &str| {
        series.iter().any(|(value, _)| {
            (value.starts_with(char::is_alphabetic) && selector.eq_ignore_ascii_case(value))
                || selector.eq_ignore_ascii_case(&format!("{}={value}", heading.text()))
        })
    };
    let is_text = values.iter().all(|value| value.is_empty() || value.starts_with(char::is_alphabetic));
    // A parameter is constant during a sweep: on average for at least half of the sizes.
    let is_parameter = || {
        let count_sizes =
            |samples: &[Sample]| BTreeSet::from_iter(samples.iter().map(|sample| sample.size_bytes)).len();
        let point_count: usize = series.iter().map(|(_, samples)| count_sizes(samples)).sum();
        !heading.is_delay()
            && series.len() <= MAX_PARAMETER_VALUES
            && 2 * point_count >= series.len() * count_sizes(samples)
    };
    selector.is_some_and(is_selected)
        || (!heading.is_repetition() && (is_text || is_parameter()) && !are_repeated_runs(&series))
}

/// Returns one table for each series that the label columns of `table` distinguish, or `None` if it has no labels.
/// Each title ends with the labels as `name=value`.
pub(super) fn split_by_labels<'a>(table: &Table<'a>, parser: &RowParser) -> Option<Vec<Table<'a>>> {
    let column_count = table.rows().map(|row| row.cells.len()).max()?.min(MAX_LABEL_COLUMNS);
    if column_count <= 2 || !matches!(parser.format, Format::Generic | Format::Records) {
        return None;
    }
    // A malformed table is an error only if it is selected.
    let parsed = parser.parse_tables(from_ref(table)).ok()?;
    let mut labels = Vec::new();
    for column in (0..column_count).filter(|&column| column != parsed.delay_column) {
        let heading = table.header.headings.get(column).filter(|heading| !heading.text().is_empty()).cloned();
        let heading = heading.unwrap_or_else(|| Heading::new(&format!("column {}", column + 1)));
        let values = Vec::from_iter(parsed.rows.iter().map(|row| row.cell(column)));
        if is_label(&heading, &values, &parsed.measurements.samples, parser.options.table.as_deref()) {
            labels.push((column, heading));
        }
    }
    if labels.is_empty() {
        return None;
    }
    let format_title = |line: &Line| {
        let mut parts = Vec::from_iter((!table.title.is_empty()).then(|| table.title.clone()));
        parts.extend(labels.iter().map(|(column, name)| format!("{}={}", name.text(), line.cell(*column))));
        parts.join(", ")
    };
    let series = group_by_key(table.lines.iter().map(|&line| (format_title(line), line)));
    let to_table = |(title, lines)| Table { title, header: table.header.clone(), lines };
    Some(series.into_iter().map(to_table).filter(|table| table.rows().next().is_some()).collect())
}
