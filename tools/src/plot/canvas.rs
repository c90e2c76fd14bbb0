//! The SVG canvas and the text styles that all plots share.

use std::path::Path;
use std::{fs, io};

use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

/// The width of a chart in pixels, without its legend.
pub(super) const CHART_WIDTH: u32 = 720;
const CHART_HEIGHT: u32 = 480;
const TITLE_FONT: (&str, i32) = ("sans-serif", 21);
pub(super) const AXIS_FONT: (&str, i32) = ("sans-serif", 17);
pub(super) const LABEL_FONT: (&str, i32) = ("sans-serif", 15);

pub(super) type Canvas<'a> = DrawingArea<SVGBackend<'a>, Shift>;
pub(super) type DrawResult = Result<(), DrawingAreaErrorKind<io::Error>>;

/// Calls `draw` on a white canvas of `width` pixels, and writes the result to `path`.
pub(super) fn save_svg(path: &Path, width: u32, draw: &dyn Fn(&Canvas) -> DrawResult) -> io::Result<()> {
    let mut svg = String::new();
    let canvas = SVGBackend::with_string(&mut svg, (width, CHART_HEIGHT)).into_drawing_area();
    canvas
        .fill(&WHITE)
        .and_then(|()| draw(&canvas))
        .and_then(|()| canvas.present())
        .map_err(io::Error::other)?;
    drop(canvas);
    fs::write(path, svg).map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
}

pub(super) fn create_chart_builder<'a, 'b, 'c>(
    canvas: &'a Canvas<'c>,
    title: &str,
) -> ChartBuilder<'a, 'b, SVGBackend<'c>> {
    let mut builder = ChartBuilder::on(canvas);
    builder
        .caption(title, TITLE_FONT)
        .margin(14)
        .margin_right(24)
        .x_label_area_size(48)
        .y_label_area_size(72);
    builder
}

pub(super) fn create_label_style(color: &'static RGBColor, anchor: HPos) -> TextStyle<'static> {
    LABEL_FONT.into_font().color(color).pos(Pos::new(anchor, VPos::Center))
}

/// Replaces control characters, most of which XML cannot represent, by spaces. The SVG backend escapes markup.
pub(super) fn sanitize_text(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// Formats `value` with at most `digit_count` significant digits.
pub(super) fn format_significant(value: f64, digit_count: usize) -> String {
    format!("{value:.*e}", digit_count - 1).parse().unwrap_or(value).to_string()
}
