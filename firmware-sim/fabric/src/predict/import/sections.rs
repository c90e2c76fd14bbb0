//! Splits a file's lines into its tables.

use std::collections::HashMap;
use std::hash::Hash;

use super::formats::Format;
use super::heading::Heading;
use super::lines::Line;

/// The column names of a table. There are none if the table has no header.
#[derive(Clone, Default)]
pub(super) struct Header {
    pub(super) line_number: usize,
    pub(super) headings: Vec<Heading>,
}

/// The sections of a file that have the same title and column names, such as repeated runs of one benchmark.
#[derive(Default)]
pub(super) struct Table<'a> {
    pub(super) title: String,
    pub(super) header: Header,
    pub(super) lines: Vec<&'a Line<'a>>,
}

impl Table<'_> {
    pub(super) fn rows(&self) -> impl Iterator<Item = &Line<'_>> {
        self.lines.iter().copied().filter(|line| line.is_row())
    }
}

/// Returns the tables in the order of their first rows. Each has at least one row.
pub(super) fn split_tables<'a>(lines: &'a [Line<'a>], format: Format) -> Vec<Table<'a>> {
    let last_column_count = lines.iter().rfind(|line| line.is_row()).map_or(0, |row| row.cells.len());
    let mut sections = vec![Table::default()];
    for chunk in lines.split_inclusive(Line::is_row) {
        let previous = sections.last_mut().expect("there is an initial section");
        match start_section(chunk, previous, last_column_count, format) {
            Some(section) => sections.push(section),
            None => previous.lines.extend(chunk),
        }
    }
    sections.retain(|section| section.rows().next().is_some());
    // A single line of numbers above the header is part of the title.
    if let [first, second, ..] = &sections[..]
        && first.rows().count() == 1
        && first.header.headings != second.header.headings
        && !has_size_and_measurement(&first.header.headings)
    {
        sections.remove(0);
    }
    let get_key = |section: &Table| (section.title.clone(), section.header.headings.clone());
    let merge_sections = |mut table: Table<'a>, section: Table<'a>| {
        table.lines.extend(section.lines);
        table
    };
    let groups = group_by_key(sections.into_iter().map(|section| (get_key(&section), section)));
    groups.into_iter().filter_map(|(_, sections)| sections.into_iter().reduce(merge_sections)).collect()
}

/// Returns a new section if `chunk` has a header or a title above its row. It inherits the other from `previous`.
fn start_section<'a>(
    chunk: &'a [Line<'a>],
    previous: &mut Table<'a>,
    last_column_count: usize,
    format: Format,
) -> Option<Table<'a>> {
    let (row, preceding) = chunk.split_last().filter(|(last, _)| last.is_row())?;
    let header = find_header(preceding, [last_column_count, row.cells.len()], previous);
    let header_line = header.as_ref().map_or(0, |header| header.line_number);
    let text_lines = preceding.iter().filter(|line| line.number != header_line);
    let title = format.find_title(&Vec::from_iter(text_lines.filter_map(Line::to_text)));
    if header.is_none() && title.is_none() {
        return None;
    }
    // Malformed rows above the text belong to the previous section.
    let text_index = chunk.iter().position(|line| line.to_text().is_some());
    let (trailer, body) = chunk.split_at(text_index.filter(|_| !previous.lines.is_empty()).unwrap_or(0));
    previous.lines.extend(trailer);
    Some(Table {
        title: title.unwrap_or_else(|| previous.title.clone()),
        header: header.unwrap_or_else(|| previous.header.clone()),
        lines: body.iter().filter(|line| line.number > header_line).collect(),
    })
}

fn has_size_and_measurement(headings: &[Heading]) -> bool {
    headings.iter().any(Heading::is_size) && headings.iter().any(|name| name.is_delay() || name.is_rate())
}

/// Returns the last of `lines` that has a size and a measurement column, or that repeats the `previous` header. For
/// the first table, any line of column names is a fallback.
fn find_header(lines: &[Line], column_counts: [usize; 2], previous: &Table) -> Option<Header> {
    let find_last = |predicate: &dyn Fn(&Line, &[Heading]) -> bool| {
        lines.iter().rev().find_map(|line| {
            let mut candidates = column_counts.into_iter().filter_map(|count| line.to_headings(count));
            let headings = candidates.find(|headings| predicate(line, headings))?;
            Some(Header { line_number: line.number, headings })
        })
    };
    let is_header = |_: &Line, headings: &[Heading]| {
        previous.header.headings == headings || has_size_and_measurement(headings)
    };
    // With spaces as separators, any title can split into names, so at least one must be a known column.
    let is_fallback = |line: &Line, headings: &[Heading]| {
        let is_known =
            |heading: &Heading| heading.is_size() || heading.is_rate() || heading.time_unit().is_some();
        previous.lines.is_empty() && (!line.is_space_separated() || headings.iter().any(is_known))
    };
    find_last(&is_header).or_else(|| find_last(&is_fallback))
}

/// Groups `items` by key, in the order of each key's first occurrence.
pub(super) fn group_by_key<K: Clone + Eq + Hash, V>(
    items: impl IntoIterator<Item = (K, V)>,
) -> Vec<(K, Vec<V>)> {
    let (mut groups, mut indices) = (Vec::<(K, Vec<V>)>::new(), HashMap::new());
    for (key, value) in items {
        let index = *indices.entry(key.clone()).or_insert(groups.len());
        match groups.get_mut(index) {
            Some((_, values)) => values.push(value),
            None => groups.push((key, vec![value])),
        }
    }
    groups
}
