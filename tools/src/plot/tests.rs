use std::path::Path;
use std::{fs, io};

use super::line_plot::{PALETTE, SATURATED_LABEL};
use super::{Axis, HeatMap, LinePlot, Series};

fn render_svg(save: impl FnOnce(&Path) -> io::Result<()>) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    save(file.path()).unwrap();
    fs::read_to_string(file.path()).unwrap()
}

#[test]
fn line_plot_escapes_text_and_omits_invalid_points() {
    let points = [(0.0, 1.0), (1024.0, f64::NAN), (4096.0, 2.0), (16384.0, 30.0)];
    let plot = LinePlot::new("a\0b", Axis::bytes("size"), Axis::log("us"))
        .with_series(Series::new("<script>", points).with_confidence_intervals([0.1; 4]));
    let svg = render_svg(|path| plot.save(path));
    assert!(svg.contains("&lt;script&gt;") && svg.contains("a b") && svg.contains("4 KiB"));
    assert_eq!(svg.matches("<circle").count(), 2 + 1, "two points and the legend's marker");
}

fn render_series(series: impl IntoIterator<Item = Series>) -> String {
    let plot = LinePlot::new("title", Axis::linear("x"), Axis::linear("y"));
    render_svg(|path| series.into_iter().fold(plot, LinePlot::with_series).save(path))
}

#[test]
fn series_at_one_point_get_distinct_markers() {
    let svg = render_series((0..PALETTE.len()).map(|_| Series::new("series", [(1.0, 1.0)]).dots()));
    let polygons = svg.lines().filter(|line| line.starts_with("<polygon"));
    let outlines =
        std::collections::HashSet::<_>::from_iter(polygons.map(|line| line.split_once("points=").unwrap().1));
    assert_eq!(outlines.len(), 2 * (PALETTE.len() - 1), "each polygon at the point and in the legend");
    assert_eq!(svg.matches("<circle").count(), 2);
}

#[test]
fn saturated_points_get_rings_and_a_legend_entry() {
    let render = |flags: [bool; 3]| {
        let svg = render_series([
            Series::new("series", [(1.0, 1.0), (2.0, 2.0), (3.0, 3.0)]).with_saturation_flags(flags)
        ]);
        (svg.matches(r#"r="8""#).count(), svg.contains(SATURATED_LABEL))
    };
    assert_eq!(render([false; 3]), (0, false));
    assert_eq!(render([false, true, true]), (2 + 1, true));
}

#[test]
fn heat_map_color_bar_shows_fixed_range() {
    let names = ["cell".to_owned()];
    let map = HeatMap::new("title", ("x", &names), ("y", &names), vec![vec![750.0]]).with_range(0.0..100.0);
    let svg = render_svg(|path| map.save(path));
    assert!(["0", "60", "100+"].iter().all(|label| svg.lines().any(|line| line == *label)), "{svg}");
}

#[test]
fn heat_map_prints_each_cell() {
    let names = ["first".to_owned(), "second".to_owned()];
    let map = HeatMap::new("t", ("x", &names), ("y", &names), vec![vec![0.12345, 7.0], vec![88.0, 1.5]]);
    let svg = render_svg(|path| map.save(path));
    assert!(
        ["0.123", "88", "1.5", "first", "second"].iter().all(|cell| svg.lines().any(|line| line == *cell))
    );
}
