//! Heat maps with a color bar.

use std::io;
use std::ops::Range;
use std::path::Path;

use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use super::axis::{AxisScale, find_min_max};
use super::canvas::{
    AXIS_FONT, CHART_WIDTH, Canvas, DrawResult, LABEL_FONT, create_chart_builder, create_label_style,
    format_significant, sanitize_text, save_svg,
};

/// The width in pixels of the color bar with its labels.
const COLOR_BAR_AREA_WIDTH: u32 = 80;
const COLOR_BAR_WIDTH: i32 = 18;
const COLOR_BAR_BAND_HEIGHT: i32 = 4;
const MAX_COLOR_BAR_LABELS: usize = 7;

/// The columns or the rows of a heat map.
struct Dimension {
    label: String,
    cell_names: Vec<String>,
}

/// A table of values, each printed in a cell whose color represents it.
pub struct HeatMap {
    title: String,
    columns: Dimension,
    rows: Dimension,
    values: Vec<Vec<f64>>,
    fixed_range: Option<Range<f64>>,
}

impl HeatMap {
    /// Creates a heat map of `values[row][column]`, with row 0 at the bottom. `columns` and `rows` are each an axis
    /// label and the names of the cells.
    pub fn new(
        title: &str,
        columns: (&str, &[String]),
        rows: (&str, &[String]),
        values: Vec<Vec<f64>>,
    ) -> HeatMap {
        let [columns, rows] = [columns, rows].map(|(label, names)| Dimension {
            label: sanitize_text(label),
            cell_names: names.iter().map(|name| sanitize_text(name)).collect(),
        });
        HeatMap { title: sanitize_text(title), columns, rows, values, fixed_range: None }
    }

    /// Sets the values of the lightest and the darkest color, so that several maps are comparable.
    pub fn with_range(self, range: Range<f64>) -> HeatMap {
        HeatMap { fixed_range: Some(range), ..self }
    }

    /// Writes the heat map as an SVG file.
    ///
    /// # Errors
    ///
    /// Fails if `path` cannot be written.
    pub fn save(&self, path: impl AsRef<Path>) -> io::Result<()> {
        save_svg(path.as_ref(), CHART_WIDTH + COLOR_BAR_AREA_WIDTH, &|canvas| self.draw(canvas))
    }

    fn draw(&self, canvas: &Canvas) -> DrawResult {
        let (chart_area, bar_area) = canvas.split_horizontally(CHART_WIDTH);
        let (column_names, row_names) = (&self.columns.cell_names, &self.rows.cell_names);
        let max_name_length = row_names.iter().map(|name| name.chars().count()).max().unwrap_or(0);
        let mut chart = create_chart_builder(&chart_area, &self.title)
            .y_label_area_size(42 + 8 * max_name_length as u32)
            .build_cartesian_2d(
                AxisScale::for_cells(column_names.len()),
                AxisScale::for_cells(row_names.len()),
            )?;
        let get_column_name = |x: &f64| column_names[*x as usize].clone();
        let get_row_name = |y: &f64| row_names[*y as usize].clone();
        let mut mesh = chart.configure_mesh();
        mesh.x_desc(&self.columns.label)
            .y_desc(&self.rows.label)
            .label_style(LABEL_FONT)
            .axis_desc_style(AXIS_FONT);
        mesh.x_label_formatter(&get_column_name).y_label_formatter(&get_row_name).disable_mesh().draw()?;

        let mut finite_values = self.values.iter().flatten().copied().filter(|value| value.is_finite());
        let fixed_bounds = self.fixed_range.as_ref().map(|range| (range.start, range.end));
        let (min, max) = fixed_bounds.or_else(|| find_min_max(finite_values.clone())).unwrap_or_default();
        let area = chart.plotting_area();
        for (y, row) in self.values.iter().enumerate() {
            for (x, &value) in row.iter().enumerate().filter(|(_, value)| value.is_finite()) {
                let fraction = if max > min { ((value - min) / (max - min)).clamp(0.0, 1.0) } else { 0.5 };
                let text_style =
                    create_label_style(if fraction > 0.55 { &WHITE } else { &BLACK }, HPos::Center);
                let (x, y) = (x as f64, y as f64);
                let corners = [(x - 0.5, y + 0.5), (x + 0.5, y - 0.5)];
                area.draw(&Rectangle::new(corners, interpolate_color(fraction).filled()))?;
                area.draw(&Text::new(format_significant(value, 3), (x, y), text_style))?;
            }
        }
        if max > min {
            let is_clipped = finite_values.any(|value| value > max);
            draw_color_bar(&bar_area, min..max, is_clipped, area.get_pixel_range().1)?;
        }
        Ok(())
    }
}

/// Returns the color at `fraction` of the range, from 0 to 1.
fn interpolate_color(fraction: f64) -> RGBColor {
    let interpolate = |light: f64, dark: f64| (light + (dark - light) * fraction) as u8;
    RGBColor(interpolate(240.0, 8.0), interpolate(246.0, 69.0), interpolate(252.0, 148.0))
}

/// Draws the scale of `values` over the vertical `pixels`, with the lowest value at the bottom. If `is_clipped`,
/// the darkest color also represents larger values.
fn draw_color_bar(canvas: &Canvas, values: Range<f64>, is_clipped: bool, pixels: Range<i32>) -> DrawResult {
    for top in pixels.clone().step_by(COLOR_BAR_BAND_HEIGHT as usize) {
        let color = interpolate_color(f64::from(pixels.end - top) / pixels.len() as f64);
        let bottom = pixels.end.min(top + COLOR_BAR_BAND_HEIGHT);
        canvas.draw(&Rectangle::new([(0, top), (COLOR_BAR_WIDTH, bottom)], color.filled()))?;
    }
    let scale = RangedCoordf64::from(values.clone());
    for value in scale.key_points(MAX_COLOR_BAR_LABELS) {
        let position = (COLOR_BAR_WIDTH + 6, scale.map(&value, (pixels.end, pixels.start)));
        let suffix = if is_clipped && value == values.end { "+" } else { "" };
        let label = format_significant(value, 3) + suffix;
        canvas.draw_text(&label, &create_label_style(&BLACK, HPos::Left), position)?;
    }
    Ok(())
}
