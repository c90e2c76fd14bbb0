//! The data and the style of one series of a line plot.

use super::canvas::sanitize_text;

/// The number of intervals into which [`Series::from_size_function`] divides its range.
const CURVE_INTERVAL_COUNT: u32 = 400;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum SeriesStyle {
    LineWithMarkers,
    Line,
    DashedLine,
    Markers,
    OutlineMarkers,
}

/// A named list of `(x, y)` points.
#[derive(Clone)]
pub struct Series {
    pub(super) name: String,
    pub(super) points: Vec<(f64, f64)>,
    pub(super) style: SeriesStyle,
    pub(super) palette_index: Option<usize>,
    half_widths: Vec<f64>,
    saturation_flags: Vec<bool>,
}

impl Series {
    /// Creates a series that is drawn as markers joined by a line.
    pub fn new(name: &str, points: impl IntoIterator<Item = (f64, f64)>) -> Series {
        Series {
            name: sanitize_text(name),
            points: points.into_iter().collect(),
            style: SeriesStyle::LineWithMarkers,
            palette_index: None,
            half_widths: Vec::new(),
            saturation_flags: Vec::new(),
        }
    }

    /// Creates a curve of `function` from one byte to `max_bytes`, sampled for a logarithmic axis.
    pub fn from_size_function(name: &str, max_bytes: u64, function: impl Fn(u64) -> f64) -> Series {
        let exponents =
            (0..=CURVE_INTERVAL_COUNT).map(|index| f64::from(index) / f64::from(CURVE_INTERVAL_COUNT));
        let sizes = exponents.map(|exponent| (max_bytes as f64).powf(exponent).round());
        Series::new(name, sizes.map(|size| (size, function(size as u64)))).curve()
    }

    /// Selects the color and the marker at `palette_index`, so that a series looks the same in several plots.
    pub fn with_color(self, palette_index: usize) -> Series {
        Series { palette_index: Some(palette_index), ..self }
    }

    /// Draws only the line, for a densely sampled function.
    pub fn curve(self) -> Series {
        Series { style: SeriesStyle::Line, ..self }
    }

    /// Draws only a dashed line, for a reference or for a series that covers another.
    pub fn dashed(self) -> Series {
        Series { style: SeriesStyle::DashedLine, ..self }
    }

    /// Draws only the markers.
    pub fn dots(self) -> Series {
        Series { style: SeriesStyle::Markers, ..self }
    }

    /// Draws only large outline markers, for published values with which a measured series is compared.
    pub fn outlines(self) -> Series {
        Series { style: SeriesStyle::OutlineMarkers, ..self }
    }

    /// Draws a ring around each point whose entry in `flags` is true. The legend labels the ring "saturated".
    pub fn with_saturation_flags(self, flags: impl IntoIterator<Item = bool>) -> Series {
        Series { saturation_flags: flags.into_iter().collect(), ..self }
    }

    /// Adds an error bar to each point, from `y` minus its half width to `y` plus its half width.
    pub fn with_confidence_intervals(self, half_widths: impl IntoIterator<Item = f64>) -> Series {
        Series { half_widths: half_widths.into_iter().collect(), ..self }
    }

    /// Returns each error bar as `(x, lower y, upper y)`.
    pub(super) fn error_bars(&self) -> impl Iterator<Item = (f64, f64, f64)> {
        self.points
            .iter()
            .zip(&self.half_widths)
            .map(|(&(x, y), half_width)| (x, y - half_width, y + half_width))
    }

    pub(super) fn saturated_points(&self) -> impl Iterator<Item = (f64, f64)> {
        self.points.iter().zip(&self.saturation_flags).filter_map(|(&point, flag)| flag.then_some(point))
    }
}
