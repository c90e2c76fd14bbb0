//! Formats in which each line is self-describing: both outputs of `lanai bench`, and NetPIPE's progress lines.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::Value;

use super::error::{ImportError, ImportErrorKind as Kind};
use super::heading::Heading;
use super::lines::Line;
use super::number::TimeUnit;
use super::sections::{Header, group_by_key};
use super::series::MAX_LABEL_COLUMNS;

#[derive(Deserialize)]
struct Record {
    name: String,
    value: f64,
    unit: String,
    #[serde(alias = "size")]
    bytes: Option<u64>,
    #[serde(flatten)]
    details: BTreeMap<String, Value>,
}

/// Converts the records with the name `selector` to a table, whose columns are the size, the delay, and details such
/// as `nodes=4`. Returns `None` if no line of `text` is a record.
pub(super) fn convert_to_table(
    text: &str,
    selector: Option<&str>,
) -> Result<Option<(Header, Vec<Line<'static>>)>, ImportError> {
    let mut has_records = false;
    let mut rows = Vec::new();
    for (line, line_number) in text.lines().map(str::trim).zip(1..) {
        let Some(record) = parse_record(line).map_err(|kind| kind.at_line(line_number))? else { continue };
        has_records = true;
        let (Some(size_bytes), Ok(unit)) = (record.bytes, record.unit.parse::<TimeUnit>()) else { continue };
        let Some(sample) = unit.to_sample(size_bytes, record.value) else {
            return Err(Kind::InvalidDelay(record.value.to_string()).at_line(line_number));
        };
        rows.push((record.name, (line_number, sample, record.details)));
    }
    if !has_records {
        return Ok(None);
    }
    let (names, groups): (Vec<String>, Vec<_>) = group_by_key(rows).into_iter().unzip();
    let rows = &groups[select_name(names, selector)?];

    let detail_names = BTreeSet::from_iter(rows.iter().flat_map(|(.., details)| details.keys()));
    let labels = Vec::from_iter(detail_names.into_iter().take(MAX_LABEL_COLUMNS).map(String::as_str));
    let headings = ["bytes", "delay"].iter().chain(&labels).map(|name| Heading::new(name)).collect();
    let to_text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    let lines = rows.iter().map(|(line_number, sample, details)| {
        let mut cells = vec![sample.size_bytes.to_string(), format!("{} us", sample.delay_us)];
        cells.extend(labels.iter().map(|&name| details.get(name).map(to_text).unwrap_or_default()));
        Line::from_record(*line_number, cells)
    });
    Ok(Some((Header { line_number: rows[0].0, headings }, lines.collect())))
}

/// Returns the index of the record name that `selector` specifies, or of the only benchmark among `names`.
fn select_name(names: Vec<String>, selector: Option<&str>) -> Result<usize, Kind> {
    let first = names.first().ok_or(Kind::NoRows)?;
    match selector {
        Some(selector) => {
            let index = names.iter().position(|name| name.eq_ignore_ascii_case(selector));
            index.ok_or(Kind::UnknownColumn { selector: selector.into(), columns: names })
        }
        // A benchmark's percentiles follow its main result, and have its name as their prefix.
        None if names.iter().all(|name| name.starts_with(first)) => Ok(0),
        None => Err(Kind::AmbiguousColumn(names)),
    }
}

fn parse_record(line: &str) -> Result<Option<Record>, Kind> {
    if line.starts_with("{\"") {
        return serde_json::from_str(line).map_err(|error| Kind::InvalidJson(error.to_string()));
    }
    Ok(parse_bench_line(line).or_else(|| parse_netpipe_line(line)))
}

/// Parses `msg-latency   1.250 us   bytes=64`.
fn parse_bench_line(line: &str) -> Option<Record> {
    let mut words = line.split_whitespace();
    let (name, value, unit) = (words.next()?, words.next()?.parse().ok()?, words.next()?);
    let pairs = words.filter_map(|word| word.split_once('='));
    let mut details = BTreeMap::from_iter(pairs.map(|(name, value)| (name.to_owned(), Value::from(value))));
    let bytes = details.remove("bytes").or_else(|| details.remove("size"))?.as_str()?.parse().ok();
    Some(Record { name: name.into(), value, unit: unit.into(), bytes, details })
}

/// Parses `12:   64 bytes   9000 times -->   45.21 Mbps in   10.80 usec`.
fn parse_netpipe_line(line: &str) -> Option<Record> {
    let (parameters, results) = line.split_once("-->")?;
    let bytes = parameters.split_once(':')?.1.split_once("bytes")?.0.trim().parse().ok()?;
    let mut time_words = results.split_once(" in ")?.1.split_whitespace();
    let (value, unit) = (time_words.next()?.parse().ok()?, time_words.next()?.into());
    Some(Record { name: "NetPIPE".into(), value, unit, bytes: Some(bytes), details: BTreeMap::new() })
}
