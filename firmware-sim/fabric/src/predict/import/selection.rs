//! Selects one of a file's tables, or merges them if they are repeated runs.

use std::slice::from_ref;

use super::error::{ImportError, ImportErrorKind as Kind};
use super::formats::Format;
use super::options::{ImportOptions, match_selector};
use super::rows::{Measurements, RowParser};
use super::sections::{Table, group_by_key};
use super::series::{are_repeated_runs, split_by_labels};

const MAX_LISTED_TABLES: usize = 40;

/// Splits `tables` into their series, and imports the one that the options or the format select, or else all of them.
pub(super) fn import_selected(tables: Vec<Table>, parser: &RowParser) -> Result<Measurements, ImportError> {
    let split_table = |table| split_by_labels(&table, parser).unwrap_or_else(|| vec![table]);
    let tables = Vec::from_iter(tables.into_iter().flat_map(split_table));
    let selected_table = match parser.options.table.as_deref() {
        _ if tables.is_empty() => return Err(Kind::NoRows.into()),
        Some(ImportOptions::ALL_TABLES) => None,
        Some(selector) => Some(find_table(&tables, selector)?),
        // Of the Intel MPI Benchmarks, only PingPong measures one-way delays.
        None => tables.iter().find(|table| parser.format == Format::Imb && table.title == "PingPong"),
    };
    if let Some(table) = selected_table {
        let selected_table = (tables.len() > 1).then(|| table.title.clone());
        return Ok(Measurements { selected_table, ..parser.parse_tables(from_ref(table))?.measurements });
    }
    let must_agree = tables.len() > 1 && parser.options.table.is_none();
    let have_same_columns = tables.iter().all(|table| table.header.headings == tables[0].header.headings);
    if have_same_columns && !(must_agree && parser.format.has_distinct_titles()) {
        let parsed = parser.parse_tables(&tables)?;
        let samples = parsed.measurements.samples.iter().copied();
        if !must_agree || are_repeated_runs(&group_by_key(parsed.table_indices.into_iter().zip(samples))) {
            return Ok(parsed.measurements);
        }
    }
    Err(Kind::AmbiguousTable(describe_tables(&tables)).into())
}

/// Returns the table that `selector` specifies by title or by number from 1.
fn find_table<'a>(tables: &'a [Table<'a>], selector: &str) -> Result<&'a Table<'a>, Kind> {
    match match_selector(tables.iter().map(|table| &*table.title).enumerate(), selector)[..] {
        [index] => Ok(&tables[index]),
        [] => Err(Kind::UnknownTable { selector: selector.into(), tables: describe_tables(tables) }),
        _ => Err(Kind::AmbiguousTable(describe_tables(tables))),
    }
}

fn describe_tables(tables: &[Table]) -> Vec<String> {
    let describe_table = |(table, number): (&Table, usize)| {
        let title = if table.title.is_empty() { "untitled".into() } else { format!("{:?}", table.title) };
        format!("{number}: {title} (line {})", table.rows().next().map_or(0, |row| row.number))
    };
    let omitted_count = tables.len().saturating_sub(MAX_LISTED_TABLES);
    let omitted = (omitted_count > 0).then(|| format!("{omitted_count} more"));
    tables.iter().zip(1..).take(MAX_LISTED_TABLES).map(describe_table).chain(omitted).collect()
}
