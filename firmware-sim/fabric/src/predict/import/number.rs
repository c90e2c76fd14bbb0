//! Numbers with units, decimal commas and thousands separators.

use crate::predict::sample::Sample;
use crate::units::Size;

/// The thousands separators that cannot be decimal marks.
const THOUSANDS_SEPARATORS: [char; 6] = [' ', '\u{a0}', '\u{202f}', '\'', '\u{2019}', '_'];

/// The unit of a delay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(ascii_case_insensitive)]
#[allow(missing_docs, reason = "the variants are unit names")]
pub enum TimeUnit {
    #[strum(to_string = "ns", serialize = "nsec", serialize = "nsecs", serialize = "nanoseconds")]
    Nanoseconds,
    // A micro sign in a legacy encoding decodes to the replacement character U+FFFD.
    #[strum(to_string = "us", serialize = "usec", serialize = "usecs", serialize = "microseconds")]
    #[strum(serialize = "microsecond", serialize = "micros", serialize = "microsec", serialize = "\u{fffd}s")]
    #[strum(serialize = "\u{b5}s", serialize = "\u{3bc}s", serialize = "\u{b5}sec", serialize = "\u{3bc}sec")]
    Microseconds,
    #[strum(to_string = "ms", serialize = "msec", serialize = "msecs", serialize = "milliseconds")]
    Milliseconds,
    #[strum(to_string = "s", serialize = "sec", serialize = "secs", serialize = "seconds")]
    Seconds,
}

impl TimeUnit {
    /// Returns the sample with a `delay` in this unit, or `None` if the delay is implausible.
    pub(super) fn to_sample(self, size_bytes: u64, delay: f64) -> Option<Sample> {
        let us_per_unit = [1e-3, 1.0, 1e3, 1e6][self as usize];
        Some(Sample { size_bytes, delay_us: delay * us_per_unit }).filter(Sample::is_plausible)
    }
}

/// The decimal separator. The other of the two marks may separate thousands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString)]
#[strum(ascii_case_insensitive)]
pub enum DecimalMark {
    /// `1,234.5`
    Point,
    /// `1.234,5`
    Comma,
}

/// A numeric cell, split into its digits and its unit.
#[derive(Clone, Copy)]
pub(super) struct Number<'a> {
    digits: &'a str,
    unit: &'a str,
}

impl<'a> Number<'a> {
    /// Returns `None` unless `cell` is a number with either decimal mark, and with no unit, a size unit or a time unit.
    pub(super) fn parse(cell: &'a str) -> Option<Number<'a>> {
        let cell = cell.trim_start_matches('\'');
        let (digits, suffix) = cell.split_at(cell.rfind(|c: char| c.is_ascii_digit())? + 1);
        let number = Number { digits, unit: suffix.trim_start_matches('.').trim() };
        number.value(DecimalMark::Point).or(number.value(DecimalMark::Comma))?;
        (!number.has_unit() || number.time_unit().is_some() || parse_size_unit(number.unit).is_some())
            .then_some(number)
    }

    pub(super) fn has_unit(self) -> bool {
        !self.unit.is_empty()
    }

    pub(super) fn time_unit(self) -> Option<TimeUnit> {
        self.unit.parse().ok()
    }

    pub(super) fn value(self, mark: DecimalMark) -> Option<f64> {
        let (decimal_mark, other_mark) = if mark == DecimalMark::Point { ('.', ',') } else { (',', '.') };
        let is_separator = |c: char| c == other_mark || THOUSANDS_SEPARATORS.contains(&c);
        if !self.digits.contains(|c| c == ',' || is_separator(c)) {
            return self.digits.parse().ok();
        }
        let (integer, fraction) = self.digits.split_once(decimal_mark).unwrap_or((self.digits, ""));
        let groups = Vec::from_iter(integer.split(is_separator));
        if let [first, middle @ .., last] = &groups[..] {
            // The Indian numbering system has groups of two digits above the thousands.
            let has_valid_groups =
                last.len() == 3 && middle.iter().all(|group| (2..=3).contains(&group.len()));
            if !has_valid_groups || !(1..=3).contains(&first.len()) || first.starts_with('0') {
                return None;
            }
        }
        format!("{}.{fraction}", groups.concat()).parse().ok()
    }

    /// Returns the size in bytes. `default_unit_bytes` applies if the cell has no unit.
    pub(super) fn to_bytes(self, mark: DecimalMark, default_unit_bytes: u64) -> Option<u64> {
        let unit_bytes = if self.has_unit() { parse_size_unit(self.unit)? } else { default_unit_bytes };
        let bytes = self.value(mark)? * unit_bytes as f64;
        let is_integral = unit_bytes > 1 || bytes.fract() == 0.0;
        (is_integral && (0.0..=2_f64.powi(53)).contains(&bytes)).then_some(bytes.round() as u64)
    }
}

/// Returns the number of bytes in one `unit`.
pub(super) fn parse_size_unit(unit: &str) -> Option<u64> {
    if !unit.starts_with(char::is_alphabetic) {
        return None;
    }
    format!("1 {unit}").parse().ok().map(|Size(bytes)| bytes)
}
