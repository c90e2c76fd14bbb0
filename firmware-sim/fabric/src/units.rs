//! Quantities with a unit: `"2 Gb/s"`, `"500 ns"`, `"4 KiB"`, `"133 MHz"`, `"10 m"`, `"10%"`.
//!
//! Each type parses, prints and deserializes in that form, for use in files and on the command line. One parser serves
//! all six, so they accept the same number syntax and report the same errors.
//!
//! ```
//! use lanai_fabric::units::{Rate, Size};
//!
//! let rate: Rate = "2 Gb/s".parse()?;
//! let size: Size = "4 KiB".parse()?;
//! assert_eq!(rate.transfer_time(size.0).as_nanos(), 16_384);
//! # Ok::<(), lanai_fabric::units::UnitError>(())
//! ```

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, de};

/// An invalid quantity string.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not {expected}: {kind}")]
pub struct UnitError {
    text: String,
    expected: &'static str,
    kind: ErrorKind,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
enum ErrorKind {
    #[error("it must begin with a number")]
    MissingNumber,
    #[error("write the number without commas, and with a decimal point")]
    Comma,
    #[error("it has no unit")]
    MissingUnit,
    #[error("the unit {0:?} is unknown")]
    UnknownUnit(String),
    #[error("the unit could mean bits or bytes; write it like Mb/s or MB/s")]
    BitsOrBytes,
    #[error("it is negative")]
    Negative,
    #[error("it is too small")]
    TooSmall,
    #[error("it is too large")]
    TooLarge,
}

/// Unit symbols, each with its value in the quantity's base unit.
type UnitTable = &'static [(&'static str, f64)];

/// The text form of one quantity.
struct Syntax {
    /// The quantity's description in error messages.
    expected: &'static str,
    /// The units for printing, in descending order.
    display_units: UnitTable,
    /// Returns the value of a unit that can be parsed.
    get_scale: fn(&str) -> Result<f64, ErrorKind>,
    /// Whether values are rounded to a `u64`. Otherwise they are fractions of at most 1.
    is_integer: bool,
    allows_zero: bool,
}

const RATE: Syntax = Syntax {
    allows_zero: false,
    ..Syntax::new(
        r#"a rate such as "2 Gb/s" or "50 MB/s""#,
        &[("Tb/s", 1e12), ("Gb/s", 1e9), ("Mb/s", 1e6), ("kb/s", 1e3), ("b/s", 1.0)],
        get_rate_scale,
    )
};
const SIZE: Syntax = Syntax::new(
    r#"a size such as 64, "80 B" or "4 KiB""#,
    &[("GiB", 1_073_741_824.0), ("MiB", 1_048_576.0), ("KiB", 1024.0), ("B", 1.0)],
    get_size_scale,
);
const TIME_UNITS: UnitTable = &[("s", 1e9), ("ms", 1e6), ("us", 1e3), ("ns", 1.0)];
const TIME: Syntax = Syntax::new(r#"a time such as "500 ns", "20 us" or "1.5 s""#, TIME_UNITS, |unit| {
    let aliases = &[("\u{b5}s", 1e3), ("\u{3bc}s", 1e3), ("usec", 1e3), ("sec", 1e9), ("min", 60e9)];
    find_scale(unit, &[TIME_UNITS, aliases])
});
const FREQUENCY_UNITS: UnitTable = &[("GHz", 1e9), ("MHz", 1e6), ("kHz", 1e3), ("Hz", 1.0)];
const FREQUENCY: Syntax = Syntax {
    allows_zero: false,
    ..Syntax::new(r#"a frequency such as "133 MHz""#, FREQUENCY_UNITS, |unit| {
        find_scale(unit, &[FREQUENCY_UNITS])
    })
};
const LENGTH_UNITS: UnitTable = &[("km", 1e6), ("m", 1e3)];
const LENGTH: Syntax = Syntax::new(r#"a length such as "10 m""#, LENGTH_UNITS, |unit| {
    find_scale(unit, &[LENGTH_UNITS, &[("cm", 10.0), ("mm", 1.0), ("ft", 304.8)]])
});
const PROBABILITY: Syntax = Syntax {
    is_integer: false,
    ..Syntax::new(r#"a probability from 0 to 1, such as 0.1 or "10%""#, &[("", 1.0)], |unit| {
        find_scale(unit, &[&[("", 1.0), ("%", 0.01)]])
    })
};

impl Syntax {
    const fn new(
        expected: &'static str,
        display_units: UnitTable,
        get_scale: fn(&str) -> Result<f64, ErrorKind>,
    ) -> Self {
        Syntax { expected, display_units, get_scale, is_integer: true, allows_zero: true }
    }

    /// Returns the value of `text` in the base unit.
    fn parse(&self, text: &str) -> Result<f64, UnitError> {
        self.parse_value(text.trim()).map_err(|kind| UnitError {
            text: text.into(),
            expected: self.expected,
            kind,
        })
    }

    fn parse_value(&self, text: &str) -> Result<f64, ErrorKind> {
        // No unit begins with `e`, so that letter belongs to an exponent.
        let unit = text.trim_start_matches(|c: char| c.is_ascii_digit() || "._+-eE".contains(c));
        if unit.starts_with(',') {
            return Err(ErrorKind::Comma);
        }
        let digits = text[..text.len() - unit.len()].replace('_', "");
        let number: f64 = digits.parse().map_err(|_| ErrorKind::MissingNumber)?;
        if number < 0.0 {
            return Err(ErrorKind::Negative);
        }
        let value = match (self.get_scale)(unit.trim_start()) {
            Err(ErrorKind::MissingUnit) if number == 0.0 => number,
            scale => number * scale?,
        };
        let (value, is_in_range) =
            if self.is_integer { (value.round(), value < u64::MAX as f64) } else { (value, value <= 1.0) };
        if !is_in_range {
            return Err(ErrorKind::TooLarge);
        }
        if value == 0.0 && (number > 0.0 || !self.allows_zero) { Err(ErrorKind::TooSmall) } else { Ok(value) }
    }

    /// Prints `value` in the largest unit that needs at most three decimals, so that the text parses back exactly.
    fn format(&self, value: f64, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = self.display_units;
        let exact_unit = units.iter().find(|&&(_, scale)| value >= scale && (value * 1000.0) % scale == 0.0);
        let (unit, scale) = exact_unit.unwrap_or(&units[units.len() - 1]);
        f.pad(format!("{} {unit}", value / scale).trim_end())
    }
}

/// Deserializes a string or a bare number to its value in the base unit.
impl de::Visitor<'_> for Syntax {
    type Value = f64;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.expected)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<f64, E> {
        self.parse(text).map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<f64, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<f64, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<f64, E> {
        self.visit_str(&number.to_string())
    }
}

fn find_scale(unit: &str, tables: &[UnitTable]) -> Result<f64, ErrorKind> {
    let entry = tables.iter().copied().flatten().find(|(symbol, _)| symbol.eq_ignore_ascii_case(unit));
    entry.map(|&(_, scale)| scale).ok_or_else(|| create_unit_error(unit))
}

fn create_unit_error(unit: &str) -> ErrorKind {
    if unit.is_empty() { ErrorKind::MissingUnit } else { ErrorKind::UnknownUnit(unit.into()) }
}

/// Returns the factor of the decimal or binary prefix of `unit`, and the remainder of `unit`.
fn split_prefix(unit: &str) -> (f64, &str) {
    let Some(index) = unit.chars().next().and_then(|c| "kmgt".find(c.to_ascii_lowercase())) else {
        return (1.0, unit);
    };
    let (base, remainder) =
        unit[1..].strip_prefix(['i', 'I']).map_or((1000_f64, &unit[1..]), |rest| (1024.0, rest));
    (base.powi(index as i32 + 1), remainder)
}

fn get_rate_scale(unit: &str) -> Result<f64, ErrorKind> {
    if ["mb/s", "gb/s", "tb/s"].contains(&unit) {
        return Err(ErrorKind::BitsOrBytes);
    }
    let (factor, remainder) = split_prefix(unit);
    match remainder.to_ascii_lowercase().as_str() {
        "bit/s" | "bits/s" => Ok(factor),
        "byte/s" | "bytes/s" => Ok(factor * 8.0),
        "b/s" | "bps" => Ok(if remainder.starts_with('B') { factor * 8.0 } else { factor }),
        _ => Err(create_unit_error(unit)),
    }
}

fn get_size_scale(unit: &str) -> Result<f64, ErrorKind> {
    let (factor, remainder) = split_prefix(unit);
    match remainder.to_ascii_lowercase().as_str() {
        "" if unit.len() == 1 => get_size_scale(&format!("{unit}iB")),
        "" | "b" | "byte" | "bytes" => Ok(factor),
        _ => Err(create_unit_error(unit)),
    }
}

/// Implements the text form of `$quantity`, given its conversions from and to a value in the base unit.
macro_rules! impl_text_form {
    ($quantity:ty, $syntax:expr, $from_value:expr, $to_value:expr) => {
        impl FromStr for $quantity {
            type Err = UnitError;

            fn from_str(text: &str) -> Result<Self, UnitError> {
                $syntax.parse(text).map($from_value)
            }
        }

        impl fmt::Display for $quantity {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                $syntax.format($to_value(self.0), f)
            }
        }

        impl<'de> Deserialize<'de> for $quantity {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_any($syntax).map($from_value)
            }
        }
    };
    ($quantity:ty, $syntax:expr) => {
        impl_text_form!($quantity, $syntax, |value| Self(value as u64), |value| value as f64);
    };
}

impl_text_form!(Rate, RATE);
impl_text_form!(Size, SIZE);
impl_text_form!(Frequency, FREQUENCY);
impl_text_form!(Length, LENGTH);
impl_text_form!(Probability, PROBABILITY, Probability, |value| value);
impl_text_form!(TimeSpan, TIME, |nanos| Self::from_nanos(nanos as u64), |time: Duration| time.as_nanos()
    as f64);

/// Deserializes an enum variant in any letter case: `#[serde(deserialize_with = "deserialize_ignoring_case")]`.
///
/// # Errors
///
/// Fails if the value is not a string that names a variant.
pub fn deserialize_ignoring_case<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> Result<T, D::Error> {
    let name = String::deserialize(deserializer)?.trim().to_lowercase();
    T::deserialize(de::value::StringDeserializer::new(name))
}

/// Deserializes an optional key with [`deserialize_ignoring_case`].
pub(crate) fn deserialize_some_ignoring_case<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    deserialize_ignoring_case(deserializer).map(Some)
}

/// A nonzero data rate. In text, `b` is a bit and `B` is a byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rate(u64);

impl Rate {
    /// Creates a rate. Zero becomes 1 b/s, so that a rate is always a valid divisor.
    pub const fn from_bits_per_second(bits_per_second: u64) -> Rate {
        Rate(if bits_per_second == 0 { 1 } else { bits_per_second })
    }

    /// Creates a rate. Zero becomes 1 b/s.
    pub const fn from_bytes_per_second(bytes_per_second: u64) -> Rate {
        Rate::from_bits_per_second(bytes_per_second.saturating_mul(8))
    }

    /// Returns the rate in bits per second.
    pub const fn bits_per_second(self) -> u64 {
        self.0
    }

    /// Returns the rate in bytes per second.
    pub fn bytes_per_second(self) -> f64 {
        self.0 as f64 / 8.0
    }

    /// Returns the time to transfer `byte_count` bytes, rounded up to a nanosecond.
    #[inline]
    pub fn transfer_time(self, byte_count: u64) -> Duration {
        Duration::from_nanos((byte_count as f64 * 8e9 / self.0 as f64).ceil() as u64)
    }
}

/// A duration with nanosecond resolution.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TimeSpan(pub Duration);

impl TimeSpan {
    /// Creates a duration of `nanos` nanoseconds.
    pub const fn from_nanos(nanos: u64) -> TimeSpan {
        TimeSpan(Duration::from_nanos(nanos))
    }

    /// Deserializes a [`Duration`] field: `#[serde(deserialize_with = "TimeSpan::deserialize_duration")]`.
    ///
    /// # Errors
    ///
    /// Fails if the value is not a valid time.
    pub fn deserialize_duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
        TimeSpan::deserialize(deserializer).map(Duration::from)
    }
}

impl From<TimeSpan> for Duration {
    fn from(span: TimeSpan) -> Duration {
        span.0
    }
}

/// A number of bytes. In text, `kB` is 1000, `KiB` and `K` are 1024, and a bare number is in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Size(pub u64);

impl Size {
    /// Returns the number of bytes, saturating at `usize::MAX`.
    #[inline]
    pub fn bytes(self) -> usize {
        usize::try_from(self.0).unwrap_or(usize::MAX)
    }
}

/// A nonzero clock frequency.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Frequency(u64);

impl Frequency {
    /// Creates a frequency. Zero becomes 1 Hz, so that a frequency is always a valid divisor.
    pub const fn from_hertz(hertz: u64) -> Frequency {
        Frequency(if hertz == 0 { 1 } else { hertz })
    }

    /// Returns the duration of `cycle_count` cycles, rounded up to a nanosecond.
    #[inline]
    pub fn duration_of_cycles(self, cycle_count: u64) -> Duration {
        Duration::from_nanos((cycle_count as f64 * 1e9 / self.0 as f64).ceil() as u64)
    }
}

/// A cable length with millimetre resolution.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Length(u64);

impl Length {
    /// Creates a length of `metres`.
    pub const fn from_metres(metres: u64) -> Length {
        Length(metres.saturating_mul(1000))
    }

    pub(crate) fn metres(self) -> f64 {
        self.0 as f64 / 1000.0
    }
}

/// A probability or fraction from 0 to 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub struct Probability(pub f64);

impl Probability {
    /// Deserializes an `f64` field.
    pub(crate) fn deserialize_fraction<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
        deserializer.deserialize_any(PROBABILITY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_accepts_common_spellings() {
        for text in ["2 Gb/s", "2Gbps", "2 gbps", "2 Gbit/s", "250 MB/s", " 2e9 b/s ", "2_000 Mb/s"] {
            assert_eq!(text.parse(), Ok(Rate(2_000_000_000)), "{text}");
        }
        for text in ["1500 ns", "1.5 us", "1.5µs", "0.0015 MS"] {
            assert_eq!(text.parse(), Ok(TimeSpan::from_nanos(1500)), "{text}");
        }
        for text in ["4096", "4 KiB", "4k", "4.096 kB", "4096 bytes"] {
            assert_eq!(text.parse(), Ok(Size(4096)), "{text}");
        }
        assert_eq!("133 mhz".parse(), Ok(Frequency(133_000_000)));
        assert_eq!("0.01 km".parse(), Ok(Length::from_metres(10)));
        assert_eq!("25%".parse(), Ok(Probability(0.25)));
        assert_eq!("0".parse(), Ok(TimeSpan::default()));
    }

    #[test]
    fn parse_reports_cause_of_invalid_text() {
        for (syntax, text, expected) in [
            (TIME, "500", ErrorKind::MissingUnit),
            (TIME, "1,5 ms", ErrorKind::Comma),
            (TIME, "-1 ms", ErrorKind::Negative),
            (TIME, "0.1 ns", ErrorKind::TooSmall),
            (TIME, "1e30 s", ErrorKind::TooLarge),
            (RATE, "0 Gb/s", ErrorKind::TooSmall),
            (RATE, "50 mb/s", ErrorKind::BitsOrBytes),
            (RATE, "2 GHz", ErrorKind::UnknownUnit("GHz".into())),
            (PROBABILITY, "10", ErrorKind::TooLarge),
            (PROBABILITY, "NaN", ErrorKind::MissingNumber),
        ] {
            assert_eq!(syntax.parse(text).unwrap_err().kind, expected, "{text}");
        }
    }

    #[test]
    fn display_round_trips_through_parse() {
        assert_eq!(Rate(1_280_000_000).to_string(), "1.28 Gb/s");
        assert_eq!(Size(1536).to_string(), "1.5 KiB");
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let value = rng.u64(1..100_000) * 10_u64.pow(rng.u32(0..7));
            assert_eq!(Rate(value).to_string().parse(), Ok(Rate(value)));
            assert_eq!(Size(value).to_string().parse(), Ok(Size(value)));
            assert_eq!(Length(value).to_string().parse(), Ok(Length(value)));
            assert_eq!(TimeSpan::from_nanos(value).to_string().parse(), Ok(TimeSpan::from_nanos(value)));
        }
    }
}
