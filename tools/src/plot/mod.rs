//! Line plots and heat maps, written as SVG.

mod axis;
mod canvas;
mod heat_map;
mod line_plot;
mod marker;
mod series;
#[cfg(test)]
mod tests;

pub use axis::Axis;
pub use heat_map::HeatMap;
pub use line_plot::LinePlot;
pub use series::Series;
