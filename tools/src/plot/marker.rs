//! Point markers, which distinguish series without color.

use plotters::prelude::*;

use super::canvas::{Canvas, DrawResult};

/// Polygon vertices, in pixels from the centre. Marker 0 is a circle and has no entry.
const POLYGONS: [&[(i32, i32)]; 7] = [
    &[(-3, -3), (3, -3), (3, 3), (-3, 3)],
    &[(0, -5), (5, 4), (-5, 4)],
    &[(0, -5), (5, 0), (0, 5), (-5, 0)],
    &[(0, 5), (5, -4), (-5, -4)],
    &[(-5, -5), (0, -2), (5, -5), (2, 0), (5, 5), (0, 2), (-5, 5), (-2, 0)],
    &[(5, 0), (-4, 5), (-4, -5)],
    &[(-5, 0), (4, 5), (4, -5)],
];
const CIRCLE_RADIUS: i32 = 4;
/// An outline is this many times the size of a filled marker, so that both are visible at one point.
const OUTLINE_SCALE: i32 = 2;

/// The symbol drawn at each point of a series.
#[derive(Clone, Copy)]
pub(super) struct Marker {
    shape_index: usize,
    color: RGBColor,
    is_outline: bool,
}

impl Marker {
    /// The ring around a saturated point.
    pub(super) const RING: Marker = Marker::new(0, BLACK, true);

    /// Creates a filled marker, or a larger outline of the same shape. `shape_index` wraps after eight shapes.
    pub(super) const fn new(shape_index: usize, color: RGBColor, is_outline: bool) -> Marker {
        Marker { shape_index: shape_index % (POLYGONS.len() + 1), color, is_outline }
    }

    /// Draws the marker centred on the pixel `(x, y)` of `canvas`.
    pub(super) fn draw(self, canvas: &Canvas, (x, y): (i32, i32)) -> DrawResult {
        let (scale, style) = if self.is_outline {
            (OUTLINE_SCALE, self.color.stroke_width(1))
        } else {
            (1, self.color.filled())
        };
        let Some(vertices) = self.shape_index.checked_sub(1).map(|index| POLYGONS[index]) else {
            return canvas.draw(&Circle::new((x, y), scale * CIRCLE_RADIUS, style));
        };
        let mut pixels = Vec::from_iter(vertices.iter().map(|(dx, dy)| (x + scale * dx, y + scale * dy)));
        if self.is_outline {
            pixels.push(pixels[0]);
            canvas.draw(&PathElement::new(pixels, style))
        } else {
            canvas.draw(&Polygon::new(pixels, style))
        }
    }
}
