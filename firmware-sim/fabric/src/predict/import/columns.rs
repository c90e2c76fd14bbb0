//! Finds the size and delay columns of a table, and their units.

use super::error::ImportErrorKind as Kind;
use super::heading::Heading;
use super::lines::Line;
use super::number::{DecimalMark, Number, TimeUnit};
use super::options::match_selector;
use crate::predict::sample::Sample;

/// No network is faster, so a table without units that has a smaller delay is not in microseconds.
const MIN_DELAY_US: f64 = 0.02;

/// The benchmarks that print no header, which are identified by the columns that satisfy size = rate × delay. Each
/// entry has the column count; the indices of the size, rate and delay; the time unit; and the bytes that one unit of
/// the rate transfers in one time unit.
const HEADERLESS_FORMATS: [(usize, [usize; 3], TimeUnit, f64); 4] = [
    (3, [0, 2, 1], TimeUnit::Microseconds, 1.0), // mx_pingpong without its header
    (5, [3, 1, 0], TimeUnit::Seconds, 131_072.0), // NetPIPE 2
    (3, [0, 1, 2], TimeUnit::Seconds, 131_072.0), // NetPIPE 3
    (5, [0, 1, 4], TimeUnit::Microseconds, 125.0), // NetPIPE 5
];

pub(super) struct ColumnLayout {
    size_column: usize,
    pub(super) delay_column: usize,
    size_unit_bytes: u64,
    time_unit: Option<TimeUnit>,
    delay_heading: Option<Heading>,
}

impl ColumnLayout {
    /// Finds the layout among `numeric_columns` by their `headings`. `selector` specifies the delay column.
    pub(super) fn from_header(
        headings: &[Heading],
        numeric_columns: &[usize],
        selector: Option<&str>,
    ) -> Result<Self, Kind> {
        let columns = &numeric_columns[..numeric_columns.partition_point(|&column| column < headings.len())];
        let find_columns = |predicate: fn(&Heading) -> bool| {
            Vec::from_iter(columns.iter().copied().filter(|&column| predicate(&headings[column])))
        };
        let get_names = |columns: &[usize]| {
            columns.iter().map(|&column| format!("{:?}", headings[column].text())).collect()
        };
        // In a table of two columns, either one identifies the other, unless that is a rate.
        let find_other_column = |column: usize| match *columns {
            [first, second] => {
                Some(if column == first { second } else { first }).filter(|&other| !headings[other].is_rate())
            }
            _ => None,
        };

        let size_columns = find_columns(Heading::is_size);
        let delay_columns = match selector {
            Some(selector) => {
                match_selector(columns.iter().map(|&column| (column, headings[column].text())), selector)
            }
            None => find_columns(Heading::is_delay),
        };
        let average_columns = find_columns(Heading::is_average_delay);
        let delay_column = match (selector, &delay_columns[..], &average_columns[..]) {
            (_, &[column], _) | (None, _, &[column]) => column,
            (Some(selector), [], _) => {
                return Err(Kind::UnknownColumn { selector: selector.into(), columns: get_names(columns) });
            }
            (None, [], _) => {
                find_other_column(*size_columns.first().or(columns.first()).ok_or(Kind::NoRows)?)
                    .ok_or_else(|| Kind::NoDelayColumn(get_names(columns)))?
            }
            _ => return Err(Kind::AmbiguousColumn(get_names(&delay_columns))),
        };
        let size_column = match size_columns[..] {
            [column] if column != delay_column => column,
            _ => find_other_column(delay_column)
                .filter(|&column| !headings[column].is_delay())
                .ok_or_else(|| Kind::NoSizeColumn(get_names(columns)))?,
        };
        if headings[size_column].has_non_byte_unit() {
            return Err(Kind::NotInBytes(headings[size_column].text().into()));
        }
        Ok(ColumnLayout {
            size_column,
            delay_column,
            size_unit_bytes: headings[size_column].unit_bytes().unwrap_or(1),
            time_unit: headings[delay_column].time_unit(),
            delay_heading: Some(headings[delay_column].clone()),
        })
    }

    /// Finds the layout of a table without a header. There must be at least two `numeric_columns`.
    pub(super) fn from_rows(
        rows: &[&Line],
        numeric_columns: &[usize],
        selector: Option<&str>,
    ) -> Result<Self, Kind> {
        let candidates = &numeric_columns[1..];
        let names = Vec::from_iter(candidates.iter().map(|column| format!("column {}", column + 1)));
        match (selector, candidates) {
            (Some(selector), _) => match candidates.iter().find(|&column| selector.parse() == Ok(column + 1))
            {
                Some(&column) => Ok(Self::without_header(numeric_columns[0], column, None)),
                None => Err(Kind::UnknownColumn { selector: selector.into(), columns: names }),
            },
            (None, &[column]) => Ok(Self::without_header(numeric_columns[0], column, None)),
            (None, _) => Self::detect_benchmark(rows, numeric_columns).ok_or(Kind::AmbiguousColumn(names)),
        }
    }

    /// Returns the layout of the first of [`HEADERLESS_FORMATS`] that most of `rows` match.
    fn detect_benchmark(rows: &[&Line], numeric_columns: &[usize]) -> Option<Self> {
        let mut formats =
            HEADERLESS_FORMATS.into_iter().filter(|&(count, ..)| count == numeric_columns.len());
        formats.find_map(|(_, indices, time_unit, rate_scale)| {
            let [size_column, rate_column, delay_column] = indices.map(|index| numeric_columns[index]);
            let is_match = |row: &Line| {
                let parse = |column| Number::parse(row.cell(column))?.value(DecimalMark::Point);
                let bytes = parse(rate_column)? * rate_scale * parse(delay_column)?;
                Some((bytes / parse(size_column)? - 1.0).abs() < 0.1)
            };
            let match_count = rows.iter().filter(|row| is_match(row) == Some(true)).count();
            (2 * match_count > rows.len())
                .then(|| Self::without_header(size_column, delay_column, Some(time_unit)))
        })
    }

    fn without_header(size_column: usize, delay_column: usize, time_unit: Option<TimeUnit>) -> Self {
        ColumnLayout { size_column, delay_column, size_unit_bytes: 1, time_unit, delay_heading: None }
    }

    /// Returns the size cell and the delay cell of `row`.
    pub(super) fn get_cells<'a>(&self, row: &'a Line) -> (&'a str, &'a str) {
        (row.cell(self.size_column), row.cell(self.delay_column))
    }

    pub(super) fn is_round_trip(&self) -> bool {
        self.delay_heading.as_ref().is_some_and(Heading::is_round_trip)
    }

    /// Converts `row` to a sample. `unit_option` is the unit that the user specified.
    pub(super) fn parse_row(
        &self,
        row: &Line,
        mark: DecimalMark,
        unit_option: Option<TimeUnit>,
    ) -> Result<Sample, Kind> {
        let (size_cell, delay_cell) = self.get_cells(row);
        let size_bytes =
            Number::parse(size_cell).and_then(|number| number.to_bytes(mark, self.size_unit_bytes));
        let size_bytes = size_bytes.ok_or_else(|| Kind::InvalidSize(size_cell.into()))?;
        let invalid_delay = || Kind::InvalidDelay(delay_cell.into());
        let number = Number::parse(delay_cell).ok_or_else(invalid_delay)?;
        let delay = number.value(mark).ok_or_else(invalid_delay)?;
        let unit = match (self.time_unit, unit_option, &self.delay_heading) {
            _ if number.has_unit() => number.time_unit().ok_or_else(invalid_delay)?,
            (Some(file), Some(option), _) if file != option => {
                return Err(Kind::UnitConflict { file, option });
            }
            (Some(unit), ..) | (_, Some(unit), _) => unit,
            (None, None, Some(heading)) => return Err(Kind::AmbiguousUnit(heading.text().into())),
            _ if delay > 0.0 && delay < MIN_DELAY_US => return Err(Kind::TooSmallForMicroseconds(delay)),
            _ => TimeUnit::Microseconds,
        };
        unit.to_sample(size_bytes, delay).ok_or_else(invalid_delay)
    }
}
