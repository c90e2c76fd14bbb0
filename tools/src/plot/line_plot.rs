//! Line plots with a legend.

use std::io;
use std::path::Path;

use plotters::element::DashedPathElement;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use super::axis::Axis;
use super::canvas::{
    AXIS_FONT, CHART_WIDTH, Canvas, DrawResult, LABEL_FONT, create_chart_builder, create_label_style,
    sanitize_text, save_svg,
};
use super::marker::Marker;
use super::series::{Series, SeriesStyle};

pub(super) const SATURATED_LABEL: &str = "saturated";
const GRID_COLOR: RGBColor = RGBColor(225, 225, 225);
/// Okabe and Ito's palette, which readers with color blindness can distinguish.
pub(super) const PALETTE: [RGBColor; 8] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
    RGBColor(140, 140, 140),
];
/// The width in pixels of the line sample in a legend entry.
const LEGEND_SAMPLE_WIDTH: i32 = 26;
const LEGEND_TEXT_X: i32 = 34;

/// Series on shared axes, with a legend to their right.
pub struct LinePlot {
    title: String,
    x_axis: Axis,
    y_axis: Axis,
    series: Vec<Series>,
}

impl LinePlot {
    /// Creates an empty plot.
    pub fn new(title: &str, x_axis: Axis, y_axis: Axis) -> LinePlot {
        LinePlot { title: sanitize_text(title), x_axis, y_axis, series: Vec::new() }
    }

    /// Adds `series`, by default in the next color of the palette.
    pub fn with_series(mut self, series: Series) -> LinePlot {
        self.series.push(series);
        self
    }

    /// Writes the plot as an SVG file.
    ///
    /// # Errors
    ///
    /// Fails if `path` cannot be written.
    pub fn save(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let name_lengths = self.series.iter().map(|series| series.name.chars().count());
        let max_name_length = name_lengths.fold(SATURATED_LABEL.len(), usize::max);
        save_svg(path.as_ref(), CHART_WIDTH + 50 + 7 * max_name_length as u32, &|canvas| self.draw(canvas))
    }

    fn can_show(&self, &(x, y): &(f64, f64)) -> bool {
        self.x_axis.can_show(x) && self.y_axis.can_show(y)
    }

    fn draw(&self, canvas: &Canvas) -> DrawResult {
        let (chart_area, legend) = canvas.split_horizontally(CHART_WIDTH);
        let all_points = self.series.iter().flat_map(|series| &series.points);
        let bar_ends =
            self.series.iter().flat_map(Series::error_bars).flat_map(|(_, lower, upper)| [lower, upper]);
        let x_scale = self.x_axis.fit_scale(all_points.clone().map(|point| point.0));
        let y_scale = self.y_axis.fit_scale(all_points.map(|point| point.1).chain(bar_ends));
        let mut chart =
            create_chart_builder(&chart_area, &self.title).build_cartesian_2d(x_scale, y_scale)?;
        let mut mesh = chart.configure_mesh();
        mesh.x_desc(self.x_axis.label())
            .y_desc(self.y_axis.label())
            .label_style(LABEL_FONT)
            .axis_desc_style(AXIS_FONT);
        mesh.bold_line_style(GRID_COLOR).draw()?;

        let get_legend_y = |index: usize| 60 + 22 * index as i32;
        let label_style = create_label_style(&BLACK, HPos::Left);
        for (index, series) in self.series.iter().enumerate() {
            let palette_index = series.palette_index.unwrap_or(index);
            let color = PALETTE[palette_index % PALETTE.len()];
            let line_style = color.stroke_width(2);
            let points = Vec::from_iter(series.points.iter().copied().filter(|point| self.can_show(point)));
            let legend_y = get_legend_y(index);
            let legend_line = [(0, legend_y), (LEGEND_SAMPLE_WIDTH, legend_y)];
            match series.style {
                SeriesStyle::Markers | SeriesStyle::OutlineMarkers => {}
                SeriesStyle::DashedLine => {
                    chart.draw_series(DashedLineSeries::new(points.clone(), 6, 4, line_style))?;
                    legend.draw(&DashedPathElement::new(legend_line, 6, 4, line_style))?;
                }
                SeriesStyle::LineWithMarkers | SeriesStyle::Line => {
                    chart.draw_series(LineSeries::new(points.clone(), line_style))?;
                    legend.draw(&PathElement::new(legend_line, line_style))?;
                }
            }
            if !matches!(series.style, SeriesStyle::Line | SeriesStyle::DashedLine) {
                let is_outline = series.style == SeriesStyle::OutlineMarkers;
                // Each pass through the palette pairs the colors with other shapes.
                let marker = Marker::new(palette_index + palette_index / PALETTE.len(), color, is_outline);
                for point in &points {
                    marker.draw(canvas, chart.backend_coord(point))?;
                }
                marker.draw(&legend, (LEGEND_SAMPLE_WIDTH / 2, legend_y))?;
            }
            let bars = series.error_bars().filter(|&(x, _, upper)| self.can_show(&(x, upper)));
            chart.draw_series(
                bars.map(|(x, lower, upper)| PathElement::new([(x, lower), (x, upper)], line_style)),
            )?;
            legend.draw_text(&series.name, &label_style, (LEGEND_TEXT_X, legend_y))?;
        }

        let saturated_points = self.series.iter().flat_map(Series::saturated_points);
        let saturated_points = Vec::from_iter(saturated_points.filter(|point| self.can_show(point)));
        for point in &saturated_points {
            Marker::RING.draw(canvas, chart.backend_coord(point))?;
        }
        if !saturated_points.is_empty() {
            let legend_y = get_legend_y(self.series.len());
            Marker::RING.draw(&legend, (LEGEND_SAMPLE_WIDTH / 2, legend_y))?;
            legend.draw_text(SATURATED_LABEL, &label_style, (LEGEND_TEXT_X, legend_y))?;
        }
        Ok(())
    }
}
