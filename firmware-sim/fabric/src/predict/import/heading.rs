//! Classification of columns by their names.

use super::number::{TimeUnit, parse_size_unit};

const SIZE_WORDS: &str = "size sizes length len msgsize msglen nbytes payload octets";
const NON_BYTE_UNITS: &str = "bit bits kbit words elements doubles floats ints flits";
const DELAY_WORDS: &str = "latency latencies lat delay delays time t rtt";
const RATE_WORDS: &str = "bandwidth bw throughput rate mbps gbps per";
const AVERAGE_WORDS: &str = "avg average mean median typical";
const REPETITION_WORDS: &str = "run trial rep reps repeat repetition repetitions iter iteration iterations \
                                sample round seed seq index i date timestamp";

/// The name of a column.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Heading {
    text: String,
    /// The words of `text`, in lowercase.
    words: Vec<String>,
}

impl Heading {
    pub(super) fn new(text: &str) -> Heading {
        let mut lowercase = String::new();
        for (current, previous) in text.chars().zip(" ".chars().chain(text.chars())) {
            // `latencyUs` is two words, but `KiB` is one.
            if current.is_ascii_uppercase() && previous.is_ascii_lowercase() && previous != 'i' {
                lowercase.push(' ');
            }
            lowercase.push(current.to_ascii_lowercase());
        }
        let words = lowercase.split(|c: char| !c.is_alphanumeric() && c != '\u{fffd}');
        let words = words.filter(|word| !word.is_empty()).map(String::from).collect();
        Heading { text: text.trim_start_matches(['#', ' ']).into(), words }
    }

    pub(super) fn text(&self) -> &str {
        &self.text
    }

    /// Returns whether the heading contains one of the space-separated `keywords`.
    fn contains_any(&self, keywords: &str) -> bool {
        keywords.split(' ').any(|keyword| self.words.iter().any(|word| word == keyword))
    }

    pub(super) fn is_rate(&self) -> bool {
        self.contains_any(RATE_WORDS)
            || (self.text.contains('/') && self.unit_bytes().is_some() && self.time_unit().is_some())
    }

    pub(super) fn is_size(&self) -> bool {
        (self.contains_any(SIZE_WORDS) || self.unit_bytes().is_some()) && !self.is_rate() && !self.is_delay()
    }

    pub(super) fn has_non_byte_unit(&self) -> bool {
        self.contains_any(NON_BYTE_UNITS) && self.unit_bytes().is_none()
    }

    pub(super) fn is_delay(&self) -> bool {
        (self.contains_any(DELAY_WORDS) || self.time_unit().is_some()) && !self.is_rate()
    }

    pub(super) fn is_average_delay(&self) -> bool {
        self.is_delay() && self.contains_any(AVERAGE_WORDS)
    }

    /// Returns whether the column identifies the repetitions of one measurement.
    pub(super) fn is_repetition(&self) -> bool {
        self.contains_any(REPETITION_WORDS)
    }

    pub(super) fn is_round_trip(&self) -> bool {
        self.contains_any("rtt roundtrip trip") && !self.contains_any("half 2")
    }

    pub(super) fn time_unit(&self) -> Option<TimeUnit> {
        self.words.iter().rev().find_map(|word| word.parse().ok())
    }

    /// Returns the number of bytes in the column's size unit. A single letter other than `B` is a variable name.
    pub(super) fn unit_bytes(&self) -> Option<u64> {
        self.words
            .iter()
            .rev()
            .filter(|word| word.len() > 1 || *word == "b")
            .find_map(|word| parse_size_unit(word))
    }
}

/// Splits a space-separated header, whose names may contain spaces, into exactly `column_count` names.
pub(super) fn split_header(line: &str, column_count: usize) -> Option<Vec<String>> {
    let line = line.trim_start_matches(['#', ' ', '\t']).replace('\t', "  ");
    let by_double_space =
        line.split("  ").map(str::trim).filter(|name| !name.is_empty()).map(String::from).collect();
    let mut by_single_space: Vec<String> = Vec::new();
    for word in line.split_whitespace() {
        let continues_name = |name: &str| {
            let mut qualifiers = AVERAGE_WORDS.split(' ').chain(["min", "max", "message"]);
            word.starts_with(['(', '['])
                || qualifiers.any(|qualifier| qualifier.eq_ignore_ascii_case(name))
                || (name.ends_with('%') && word.starts_with("percentile"))
        };
        match by_single_space.last_mut() {
            Some(name) if continues_name(name) => *name += &format!(" {word}"),
            _ => by_single_space.push(word.into()),
        }
    }
    [by_double_space, by_single_space].into_iter().find(|names: &Vec<String>| names.len() == column_count)
}
