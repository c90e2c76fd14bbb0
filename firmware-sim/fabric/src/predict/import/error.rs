//! Import errors.

use super::number::TimeUnit;

/// A file from which no delays can be imported.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{}{kind}", line.map(|line| format!("line {line}: ")).unwrap_or_default())]
pub struct ImportError {
    /// The line number, from 1, if the error applies to one line.
    pub line: Option<usize>,
    /// The cause.
    pub kind: ImportErrorKind,
}

/// The cause of an [`ImportError`]. The messages refer to options by their `lanai predict` flags.
#[derive(Debug, PartialEq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum ImportErrorKind {
    #[error("there are no rows with a size in bytes and a delay")]
    NoRows,
    #[error("the columns are ambiguous: the delay could be {}; select one with --column", .0.join(" or "))]
    AmbiguousColumn(Vec<String>),
    #[error("none of the columns {} is a delay; select one with --column, or measure latency", .0.join(", "))]
    NoDelayColumn(Vec<String>),
    #[error("the columns are ambiguous: name one of {} \"bytes\" or \"size\"", .0.join(", "))]
    NoSizeColumn(Vec<String>),
    #[error("the sizes in {0:?} are not bytes; convert them, and name the column \"bytes\"")]
    NotInBytes(String),
    #[error("there is no column {selector:?}; the file has {}", columns.join(", "))]
    UnknownColumn { selector: String, columns: Vec<String> },
    #[error("the unit of {0:?} is ambiguous; specify it with --unit ns, us, ms or s")]
    AmbiguousUnit(String),
    #[error(
        "the unit is ambiguous: {0} is too small for microseconds; specify it with --unit ns, us, ms or s"
    )]
    TooSmallForMicroseconds(f64),
    #[error("the file has its delays in {file}, not in {option}")]
    UnitConflict { file: TimeUnit, option: TimeUnit },
    #[error("{0:?} is ambiguous; specify the decimal mark with --decimal point or --decimal comma")]
    AmbiguousNumber(String),
    #[error("{0:?} is not a size in whole bytes")]
    InvalidSize(String),
    #[error("{0:?} is not a delay above zero")]
    InvalidDelay(String),
    #[error(
        "this row has {actual} numbers, but the table has {expected} columns; quote numbers that contain a comma"
    )]
    TooManyCells { actual: usize, expected: usize },
    #[error(
        "the table is ambiguous: the file has {}; select one with --table, or merge repeated runs that have the \
         same columns with --table all", .0.join(", ")
    )]
    AmbiguousTable(Vec<String>),
    #[error("there is no table {selector:?}; the file has {}", tables.join(", "))]
    UnknownTable { selector: String, tables: Vec<String> },
    #[error("this is not a row of `lanai bench --json`: {0}")]
    InvalidJson(String),
}

impl ImportErrorKind {
    pub(super) fn at_line(self, line_number: usize) -> ImportError {
        ImportError { line: Some(line_number), kind: self }
    }
}

impl From<ImportErrorKind> for ImportError {
    fn from(kind: ImportErrorKind) -> ImportError {
        ImportError { line: None, kind }
    }
}
