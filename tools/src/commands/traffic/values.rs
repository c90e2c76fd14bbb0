//! Parsers for the option values of `lanai traffic`.

use std::fmt;
use std::str::FromStr;

use lanai_fabric::traffic::Pattern;
use lanai_fabric::units::{Probability, Rate, Size};
use lanai_protocol::Class;
use strum::VariantArray;

const MAX_LOADS: usize = 1000;
const MAX_PACKETS: f64 = 1e10;
const MAX_PACKET_SIZE: Size = Size(16 << 20);
const DEFAULT_BURST: u16 = 16;

pub(crate) fn parse_packet_bytes(text: &str) -> Result<u32, String> {
    match text.parse::<Size>().map_err(|error| error.to_string())? {
        size if (Size(1)..=MAX_PACKET_SIZE).contains(&size) => Ok(size.0 as u32),
        _ => Err(format!("expected a size from 1 B to {MAX_PACKET_SIZE}")),
    }
}

pub(crate) fn parse_packet_count(text: &str) -> Result<u64, String> {
    let count = text.replace('_', "").parse::<f64>().ok();
    let count = count.filter(|count| count.fract() == 0.0 && (1.0..=MAX_PACKETS).contains(count));
    count.map(|count| count as u64).ok_or_else(|| format!("expected an integer from 1 to {MAX_PACKETS:e}"))
}

/// Parses a variant name of `E`. The error lists the valid names.
pub(crate) fn parse_variant<E: FromStr + VariantArray + fmt::Display>(text: &str) -> Result<E, String> {
    let names = || E::VARIANTS.iter().map(E::to_string).collect::<Vec<_>>().join(", ");
    text.trim().parse().map_err(|_| format!("unknown value {text:?}; expected one of {}", names()))
}

/// The offered loads of a sweep, as fractions of the link rate.
#[derive(Clone)]
pub(crate) struct Loads(pub Vec<f64>);

impl FromStr for Loads {
    type Err = String;

    fn from_str(text: &str) -> Result<Loads, String> {
        let parse_fraction = |text: &str| match text.parse() {
            Ok(Probability(load)) if load > 0.0 => Ok(load),
            _ => Err(format!(
                "load is {text:?}; expected a fraction above 0 and at most 1, such as 0.2 or 20%"
            )),
        };
        let mut loads = Vec::new();
        for part in text.split(',') {
            match part.split(':').map(parse_fraction).collect::<Result<Vec<_>, _>>()?[..] {
                [load] => loads.push(load),
                [from, to, step] if from <= to => {
                    let rounded = |steps| ((from + steps as f64 * step) * 1e9).round() / 1e9;
                    loads.extend((0..=MAX_LOADS).map(rounded).take_while(|&load| load <= to));
                }
                _ => return Err("expected a sweep of the form FROM:TO:STEP, such as 0.1:1:0.1".into()),
            }
            if loads.len() > MAX_LOADS {
                return Err(format!("the sweep exceeds the limit of {MAX_LOADS} loads"));
            }
        }
        Ok(Loads(loads))
    }
}

/// A destination pattern, or `bursty` for uniform traffic with [`DEFAULT_BURST`] packets per burst.
#[derive(Clone, Copy)]
pub(crate) struct PatternArg {
    pub pattern: Pattern,
    pub burst: Option<u16>,
}

impl FromStr for PatternArg {
    type Err = String;

    fn from_str(text: &str) -> Result<PatternArg, String> {
        if text.eq_ignore_ascii_case("bursty") {
            return Ok(PatternArg { pattern: Pattern::Uniform, burst: Some(DEFAULT_BURST) });
        }
        let pattern = text.parse().map_err(|error| format!("{error}, or bursty"))?;
        Ok(PatternArg { pattern, burst: None })
    }
}

/// A traffic class and its relative share of the load.
#[derive(Clone, Copy)]
pub(crate) struct ClassWeight {
    pub class: Class,
    pub weight: f64,
}

impl Default for ClassWeight {
    fn default() -> ClassWeight {
        ClassWeight { class: Class::default(), weight: 1.0 }
    }
}

impl FromStr for ClassWeight {
    type Err = String;

    fn from_str(text: &str) -> Result<ClassWeight, String> {
        let (class, weight) = text.split_once('=').unwrap_or((text, "1"));
        match weight.trim().parse() {
            Ok(weight @ 1e-9..=1e9) => Ok(ClassWeight { class: parse_variant(class)?, weight }),
            _ => Err(format!("{weight:?} is not a valid weight; expected a number above 0")),
        }
    }
}

/// A constant-rate flow that requests a bandwidth reservation.
#[derive(Clone, Copy)]
pub(crate) struct ReservationArg {
    pub from: usize,
    pub to: usize,
    pub rate: Rate,
    pub class: Class,
}

impl FromStr for ReservationArg {
    type Err = String;

    fn from_str(text: &str) -> Result<ReservationArg, String> {
        let format_error = || "expected FROM:TO:RATE[:CLASS], such as 0:5:200Mb/s:video".to_owned();
        let parse_node =
            |text: &str| text.trim().trim_start_matches("nic").parse().map_err(|_| format_error());
        let (from, to, rate, class) = match text.split(':').collect::<Vec<_>>()[..] {
            [from, to, rate] => (from, to, rate, Class::ControlledLoad),
            [from, to, rate, class] => (from, to, rate, parse_variant(class)?),
            _ => return Err(format_error()),
        };
        let rate = rate.parse::<Rate>().map_err(|error| error.to_string())?;
        Ok(ReservationArg { from: parse_node(from)?, to: parse_node(to)?, rate, class })
    }
}

impl fmt::Display for ReservationArg {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}:{}", self.from, self.to, self.rate.to_string().replace(' ', ""), self.class)
    }
}
