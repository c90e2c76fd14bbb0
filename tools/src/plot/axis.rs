//! Axes, their ranges and their tick marks.

use std::ops::{Range, RangeInclusive};

use lanai_fabric::units::Size;
use plotters::coord::ranged1d::{KeyPointHint, NoDefaultFormatting, Ranged, ValueFormatter};
use plotters::coord::types::RangedCoordf64;

use super::canvas::{format_significant, sanitize_text};

#[derive(Clone, Copy, PartialEq)]
enum ScaleKind {
    Linear,
    Log,
    /// Logarithmic, with ticks at powers of two that are labelled as sizes.
    Bytes,
    /// Logarithmic, with ticks at powers of two.
    PowersOfTwo,
    /// Linear, with a tick at each integer.
    Integers,
}

impl ScaleKind {
    fn is_log(self) -> bool {
        matches!(self, ScaleKind::Log | ScaleKind::Bytes | ScaleKind::PowersOfTwo)
    }
}

/// An axis of a line plot. By default, its range is fitted to the data.
#[derive(Clone)]
pub struct Axis {
    label: String,
    kind: ScaleKind,
    fixed_range: Option<Range<f64>>,
}

impl Axis {
    /// Creates a linear axis that includes zero.
    pub fn linear(label: &str) -> Axis {
        Axis { label: sanitize_text(label), kind: ScaleKind::Linear, fixed_range: None }
    }

    /// Creates a logarithmic axis. Points at or below zero are omitted.
    pub fn log(label: &str) -> Axis {
        Axis { kind: ScaleKind::Log, ..Axis::linear(label) }
    }

    /// Creates a logarithmic axis with labels such as `4 KiB`.
    pub fn bytes(label: &str) -> Axis {
        Axis { kind: ScaleKind::Bytes, ..Axis::linear(label) }
    }

    /// Creates a logarithmic axis with ticks at powers of two.
    pub fn powers_of_two(label: &str) -> Axis {
        Axis { kind: ScaleKind::PowersOfTwo, ..Axis::linear(label) }
    }

    /// Creates a linear axis with a tick at each of `values`. Points outside the range are drawn at its edge.
    pub fn integers(label: &str, values: RangeInclusive<u32>) -> Axis {
        let range = f64::from(*values.start()) - 0.5..f64::from(*values.end()) + 0.5;
        Axis { kind: ScaleKind::Integers, fixed_range: Some(range), ..Axis::linear(label) }
    }

    pub(super) fn label(&self) -> &str {
        &self.label
    }

    pub(super) fn can_show(&self, value: f64) -> bool {
        value.is_finite() && (!self.kind.is_log() || value > 0.0)
    }

    /// Returns the scale that shows all of `values` with a margin.
    pub(super) fn fit_scale(&self, values: impl Iterator<Item = f64>) -> AxisScale {
        let (min, max) = find_min_max(values.filter(|&value| self.can_show(value))).unwrap_or((1.0, 1.0));
        let range = self.fixed_range.clone().unwrap_or(match self.kind {
            kind if kind.is_log() => min / 1.2..max * 1.2,
            _ if min == 0.0 && max == 0.0 => 0.0..1.0,
            _ => min.min(0.0) * 1.04..max.max(0.0) * 1.04,
        });
        AxisScale { kind: self.kind, range }
    }
}

pub(super) fn find_min_max(values: impl Iterator<Item = f64>) -> Option<(f64, f64)> {
    values.map(|value| (value, value)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
}

/// The mapping from values to pixels. One type implements every scale, so all charts have the same type.
pub(super) struct AxisScale {
    kind: ScaleKind,
    range: Range<f64>,
}

impl AxisScale {
    /// Creates the scale of `cell_count` cells, which are centred on the integers from 0.
    pub(super) fn for_cells(cell_count: usize) -> AxisScale {
        AxisScale { kind: ScaleKind::Integers, range: -0.5..cell_count as f64 - 0.5 }
    }

    /// Returns at most `max_tick_count` of the values `multiple * base^n` in the range.
    fn compute_log_ticks(&self, base: f64, multiples: &[f64], max_tick_count: usize) -> Vec<f64> {
        let exponents = self.range.start.log(base).floor() as i32..=self.range.end.log(base).ceil() as i32;
        let ticks: Vec<f64> = exponents
            .flat_map(|exponent| multiples.iter().map(move |multiple| multiple * base.powi(exponent)))
            .filter(|tick| self.range.contains(tick))
            .collect();
        let step = ticks.len().div_ceil(max_tick_count.max(1)).max(1);
        ticks.into_iter().step_by(step).collect()
    }
}

impl Ranged for AxisScale {
    type FormatOption = NoDefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, (start_pixel, end_pixel): (i32, i32)) -> i32 {
        let transform = |value: f64| if self.kind.is_log() { value.max(1e-300).ln() } else { value };
        let (start, end) = (transform(self.range.start), transform(self.range.end));
        let fraction = ((transform(*value) - start) / (end - start)).clamp(0.0, 1.0);
        start_pixel + (fraction * f64::from(end_pixel - start_pixel)).round() as i32
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        let (max_tick_count, Range { start, end }) = (hint.max_num_points(), self.range.clone());
        match self.kind {
            _ if hint.weight().allow_light_points() => Vec::new(),
            ScaleKind::Integers => (start.ceil() as u32..end.ceil() as u32).map(f64::from).collect(),
            ScaleKind::Bytes | ScaleKind::PowersOfTwo => self.compute_log_ticks(2.0, &[1.0], max_tick_count),
            ScaleKind::Log if end > start * 1000.0 => self.compute_log_ticks(10.0, &[1.0], max_tick_count),
            ScaleKind::Log if end > start * 8.0 => {
                self.compute_log_ticks(10.0, &[1.0, 2.0, 5.0], max_tick_count)
            }
            _ => RangedCoordf64::from(start..end).key_points(max_tick_count),
        }
    }

    fn range(&self) -> Range<f64> {
        self.range.clone()
    }
}

impl ValueFormatter<f64> for AxisScale {
    fn format_ext(&self, value: &f64) -> String {
        if self.kind == ScaleKind::Bytes {
            Size(*value as u64).to_string()
        } else {
            format_significant(*value, 6)
        }
    }
}
