//! Splits text into lines and cells.

use super::heading::{Heading, split_header};
use super::number::Number;

/// In order of preference, so that decimal commas are not taken for separators.
const SEPARATORS: [u8; 5] = *b"\t;| ,";
/// The number of lines from which the separator is detected.
const DETECTION_LINE_COUNT: usize = 1000;

pub(super) struct Line<'a> {
    /// The line number, from 1.
    pub(super) number: usize,
    pub(super) cells: Vec<String>,
    /// The indices of the cells that hold measured numbers. A comment has none.
    pub(super) numeric_columns: Vec<usize>,
    /// The whole line, if its cells are separated by spaces.
    space_separated_text: Option<&'a str>,
}

impl<'a> Line<'a> {
    fn new(number: usize, cells: Vec<String>, space_separated_text: Option<&'a str>) -> Line<'a> {
        let is_comment = cells.first().is_some_and(|cell| cell.starts_with('#'));
        let is_numeric = |&column: &usize| !is_comment && Number::parse(&cells[column]).is_some();
        let numeric_columns = (0..cells.len()).filter(is_numeric).collect();
        Line { number, cells, numeric_columns, space_separated_text }
    }

    /// Creates a row whose `cells` are a size, a delay, and any number of labels.
    pub(super) fn from_record(number: usize, cells: Vec<String>) -> Line<'a> {
        Line { number, cells, numeric_columns: vec![0, 1], space_separated_text: None }
    }

    pub(super) fn cell(&self, column: usize) -> &str {
        self.cells.get(column).map_or("", String::as_str)
    }

    /// Returns whether the line is a data row. With spaces as separators, most cells must be numeric, to exclude prose.
    pub(super) fn is_row(&self) -> bool {
        let numeric_count = self.numeric_columns.len();
        numeric_count >= 2 && (!self.is_space_separated() || numeric_count * 2 > self.cells.len())
    }

    pub(super) fn is_space_separated(&self) -> bool {
        self.space_separated_text.is_some()
    }

    /// Returns the words of a title, comment or header without the comment sign, or `None` for a line of data.
    pub(super) fn to_text(&self) -> Option<String> {
        let text = Vec::from_iter(self.cells.iter().flat_map(|cell| cell.split_whitespace())).join(" ");
        let has_numeric_cell = !self.numeric_columns.is_empty() && !self.is_space_separated();
        let is_data = self.is_row() || has_numeric_cell || text.starts_with(|c: char| c.is_ascii_digit());
        (!is_data && text.contains(char::is_alphabetic)).then(|| text.trim_start_matches(['#', ' ']).into())
    }

    /// Returns the headings if the line can be the header of a table with `column_count` columns.
    pub(super) fn to_headings(&self, column_count: usize) -> Option<Vec<Heading>> {
        let names = match self.space_separated_text {
            _ if self.is_row() => return None,
            Some(text) => split_header(text, column_count)?,
            None => self.cells.clone(),
        };
        let name_count = names.iter().filter(|name| name.contains(char::is_alphabetic)).count();
        (name_count >= 2).then(|| names.iter().map(|name| Heading::new(name)).collect())
    }
}

/// Returns the separator that yields the most data rows.
pub(super) fn detect_separator(text: &str) -> u8 {
    let count_rows = |&separator: &u8| {
        split_lines(text, separator).take(DETECTION_LINE_COUNT).filter(Line::is_row).count()
    };
    SEPARATORS.into_iter().rev().max_by_key(count_rows).unwrap_or(b',')
}

pub(super) fn split_lines(text: &str, separator: u8) -> Box<dyn Iterator<Item = Line<'_>> + '_> {
    if separator == b' ' {
        let lines = text.lines().zip(1..).filter(|(text, _)| !text.trim().is_empty());
        return Box::new(lines.map(|(text, number)| Line::new(number, split_at_spaces(text), Some(text))));
    }
    let reader = csv::ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .from_reader(text.as_bytes());
    // The reader cannot fail, because the input is valid UTF-8 in memory and rows may have any length.
    Box::new(reader.into_records().flatten().map(|record| {
        // A record's position precedes the empty lines before it.
        let number = record.position().map_or(0, |position| {
            let empty_lines =
                text.as_bytes()[position.byte() as usize..].iter().take_while(|&&byte| byte == b'\n');
            position.line() as usize + empty_lines.count()
        });
        Line::new(number, record.iter().map(unquote_cell).collect(), None)
    }))
}

fn unquote_cell(cell: &str) -> String {
    cell.trim().trim_matches('"').trim().to_owned()
}

/// Splits `text` at whitespace, except between a number and its unit.
fn split_at_spaces(text: &str) -> Vec<String> {
    let mut cells: Vec<String> = Vec::new();
    for word in text.split_ascii_whitespace() {
        let is_unit_of = |cell: &str| Number::parse(&format!("{cell} {word}")).is_some();
        match cells.last_mut() {
            Some(last) if word.starts_with(char::is_alphabetic) && is_unit_of(last) => *last += word,
            _ => cells.push(unquote_cell(word)),
        }
    }
    cells
}
