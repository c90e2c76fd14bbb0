//! Prints measurements as a text table or as JSON lines.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, Write};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// One measured value.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Row {
    pub name: String,
    pub value: f64,
    pub unit: Cow<'static, str>,
    #[serde(flatten)]
    details: Map<String, Value>,
}

impl Row {
    pub(crate) fn new(name: impl Into<String>, value: f64, unit: &'static str) -> Row {
        Row { name: name.into(), value, unit: unit.into(), details: Map::new() }
    }

    /// Adds a parameter of the measurement, such as the message size.
    pub(crate) fn with(mut self, key: &str, value: impl Into<Value>) -> Row {
        self.details.insert(key.into(), value.into());
        self
    }
}

/// Writes to standard output in the format that `--json` selects.
#[derive(Clone, Copy)]
pub(crate) struct Reporter {
    pub json: bool,
}

impl Reporter {
    /// Prints `line` in either output format. Unlike `println!`, it returns an error if the write fails.
    pub(crate) fn print_line(self, line: impl Display) -> io::Result<()> {
        writeln!(io::stdout(), "{line}").map_err(|error| {
            io::Error::new(error.kind(), format!("cannot write to standard output: {error}"))
        })
    }

    /// Prints `value` as one line of JSON.
    pub(crate) fn print_json(self, value: &impl Serialize) -> io::Result<()> {
        self.print_line(serde_json::to_string(value)?)
    }

    /// Prints `row` without buffering, so that a long run shows its progress.
    pub(crate) fn print_row(self, row: &Row) -> io::Result<()> {
        if self.json {
            return self.print_json(row);
        }
        let details: Vec<String> = row
            .details
            .iter()
            .map(|(key, value)| format!("{key}={}", value.as_str().map_or(value.to_string(), Into::into)))
            .collect();
        let line =
            format!("{:<24} {:>12} {:<8} {}", row.name, format_value(row.value), row.unit, details.join(" "));
        self.print_line(line.trim_end())
    }
}

/// Formats an integer exactly, and any other value with four significant digits.
fn format_value(value: f64) -> String {
    let decimals = if value.fract() == 0.0 { 0.0 } else { (3.0 - value.abs().log10().floor()).max(0.0) };
    format!("{value:.*}", decimals as usize)
}
