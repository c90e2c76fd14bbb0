//! Renders a network map in Graphviz DOT and SVG formats.

use std::collections::{BTreeMap, VecDeque};
use std::f64::consts::{PI, TAU};
use std::fmt::Write;

use lanai_fabric::mapper::NetworkMap;
use lanai_fabric::{Cable, CableEnd, Wiring};

type Point = (f64, f64);

const MARGIN: f64 = 50.0;
const NODE_PITCH: f64 = 30.0;
const LAYER_HEIGHT: f64 = 150.0;
/// Offset of a link's control points for each switch or parallel link that a straight line would overlap.
const CURVE_OFFSET: f64 = 36.0;
/// Maximum number of reference switches in the stress layout, which keeps its cost linear in the switch count.
const MAX_LANDMARKS: usize = 64;
const LAYOUT_ITERATIONS: usize = 200;

pub(crate) fn render_dot(map: &NetworkMap) -> String {
    let mut dot = String::from("graph network {\n");
    for switch in map.switches() {
        _ = writeln!(dot, "  switch{switch} [shape=box];");
    }
    _ = writeln!(dot, "  nic{} [style=bold];", map.origin);
    for link in map.wiring.cables() {
        let [(tail, tail_port), (head, head_port)] = link.ends.map(|end| match end {
            CableEnd::Node(node) => (format!("nic{node}"), String::new()),
            CableEnd::SwitchPort(switch, port) => (format!("switch{switch}"), port.to_string()),
        });
        _ = writeln!(dot, "  {tail} -- {head} [taillabel=\"{tail_port}\", headlabel=\"{head_port}\"];");
    }
    dot + "}\n"
}

pub(crate) fn render_svg(map: &NetworkMap) -> String {
    let layout = Layout::new(map);
    let curves = layout.compute_curves(map);
    // The curves cover the drawing, because each node and switch is the end of a link.
    let points = || curves.iter().flatten().copied();
    let extent = |coordinate: fn(Point) -> f64| {
        let (low, high) = points()
            .map(coordinate)
            .fold((f64::MAX, f64::MIN), |(low, high), value| (low.min(value), high.max(value)));
        (low - MARGIN, high - low + 2.0 * MARGIN)
    };
    let ((left, width), (top, height)) = (extent(|point| point.0), extent(|point| point.1));
    let mut svg = format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"{left:.0} {top:.0} {width:.0} {height:.0}\" \
         font-family=\"sans-serif\" font-size=\"11\" text-anchor=\"middle\" stroke=\"#555\">\n\
         <rect x=\"{left:.0}\" y=\"{top:.0}\" width=\"100%\" height=\"100%\" fill=\"white\" stroke=\"none\"/>\n"
    );
    for (link, curve) in map.wiring.cables().iter().zip(&curves) {
        let [a, b] = link.ends;
        let [start, first_control, second_control, end] = curve.map(|(x, y)| format!("{x:.0} {y:.0}"));
        let path = format!("M{start}C{first_control} {second_control} {end}");
        _ = writeln!(svg, "<path d=\"{path}\" fill=\"none\"><title>{a} to {b}</title></path>");
    }
    let mut write_labelled_shape = |shape: String, (x, y): Point, text: String| {
        _ = writeln!(svg, "{shape}<text x=\"{x:.0}\" y=\"{:.0}\" stroke=\"none\">{text}</text>", y + 4.0);
    };
    for switch in map.switches() {
        let (x, y) = layout.switches[switch];
        let (left, top) = (x - 32.0, y - 11.0);
        let shape = format!(r##"<rect x="{left:.0}" y="{top:.0}" width="64" height="22" fill="#cfe6f5"/>"##);
        write_labelled_shape(shape, (x, y), format!("switch{switch}"));
    }
    for node in map.nodes() {
        let ((x, y), fill) = (layout.nodes[node], if node == map.origin { "#f5c97a" } else { "white" });
        let shape = format!(r#"<circle cx="{x:.0}" cy="{y:.0}" r="13" fill="{fill}"/>"#);
        write_labelled_shape(shape, (x, y), node.to_string());
    }
    svg + "</svg>\n"
}

struct Layout {
    nodes: Vec<Point>,
    switches: Vec<Point>,
}

impl Layout {
    fn new(map: &NetworkMap) -> Layout {
        let wiring = &map.wiring;
        let nodes = (0..wiring.node_count()).map(|node| (node as f64 * 3.0 * NODE_PITCH, 0.0)).collect();
        let mut layout = Layout { nodes, switches: vec![(0.0, 0.0); wiring.switch_count()] };
        let switches: Vec<usize> = map.switches().collect();
        let is_leaf = |&switch: &usize| !list_attached_nodes(wiring, switch).is_empty();
        let leaves: Vec<usize> = map.switches().filter(is_leaf).collect();
        if leaves.len() < switches.len() {
            layout.arrange_in_layers(wiring, &switches, &leaves);
        } else {
            layout.arrange_by_stress(wiring, &switches);
        }
        layout
    }

    fn position(&self, end: CableEnd) -> Point {
        match end {
            CableEnd::Node(node) => self.nodes[node],
            CableEnd::SwitchPort(switch, _) => self.switches[switch],
        }
    }

    /// Returns a cubic Bézier curve for each link. A link is straight unless it would overlap a switch or a parallel
    /// link, or connects a switch to itself.
    fn compute_curves(&self, map: &NetworkMap) -> Vec<[Point; 4]> {
        let switches: Vec<Point> = map.switches().map(|switch| self.switches[switch]).collect();
        let mut link_counts: BTreeMap<_, usize> = BTreeMap::new();
        let compute_curve = |link: &Cable| {
            let [from, to] = link.ends.map(|end| self.position(end));
            let [Some(a), Some(b)] = link.ends.map(CableEnd::switch) else { return [from, from, to, to] };
            let parallel_index =
                *link_counts.entry((a.min(b), a.max(b))).and_modify(|count| *count += 1).or_default();
            if a == b {
                let size = CURVE_OFFSET * (2 + parallel_index) as f64;
                return [from, (from.0 - size, from.1 - size), (to.0 + size, to.1 - size), to];
            }
            let (dx, dy) = (to.0 - from.0, to.1 - from.1);
            let length = dx.hypot(dy).max(1.0);
            let is_between = |point: &&Point| {
                let (x, y) = (point.0 - from.0, point.1 - from.1);
                let (along, across) = ((x * dx + y * dy) / length, (x * dy - y * dx) / length);
                (1.0..length - 1.0).contains(&along) && across.abs() < CURVE_OFFSET / 4.0
            };
            let offset =
                CURVE_OFFSET * (parallel_index + switches.iter().filter(is_between).count()) as f64 / length;
            let control_point =
                |fraction: f64| (from.0 + fraction * dx + offset * dy, from.1 + fraction * dy - offset * dx);
            [from, control_point(0.25), control_point(0.75), to]
        };
        map.wiring.cables().iter().map(compute_curve).collect()
    }

    /// Arranges the switches in layers by their hop count from `leaves`, as is conventional for a Clos network.
    fn arrange_in_layers(&mut self, wiring: &Wiring, switches: &[usize], leaves: &[usize]) {
        let max_node_count =
            leaves.iter().map(|&leaf| list_attached_nodes(wiring, leaf).len()).max().unwrap_or(0);
        let levels = compute_hop_counts(wiring, leaves);
        let mut layers: Vec<Vec<usize>> = Vec::new();
        for &switch in switches {
            layers.resize(layers.len().max(levels[switch] + 1), Vec::new());
            layers[levels[switch]].push(switch);
        }
        let width_in_pitches =
            layers.iter().map(|layer| 3 * layer.len()).chain([leaves.len() * (max_node_count + 1)]).max();
        let width = width_in_pitches.unwrap_or(0) as f64 * NODE_PITCH;
        for (level, layer) in layers.iter().enumerate() {
            for (index, &switch) in layer.iter().enumerate() {
                let x = width * (index as f64 + 0.5) / layer.len() as f64;
                self.switches[switch] = (x, -(level as f64) * LAYER_HEIGHT.max(width / 10.0));
                let nodes = list_attached_nodes(wiring, switch);
                for (index, &node) in nodes.iter().enumerate() {
                    self.nodes[node] =
                        (x + (index as f64 - (nodes.len() - 1) as f64 / 2.0) * NODE_PITCH, 70.0);
                }
            }
        }
    }

    /// Positions the switches by stochastic stress minimization, so that their distances are proportional to their
    /// hop counts. This suits chains, meshes and tori.
    fn arrange_by_stress(&mut self, wiring: &Wiring, switches: &[usize]) {
        let radius = |switch| (list_attached_nodes(wiring, switch).len() as f64 * NODE_PITCH / TAU).max(55.0);
        let hop_length =
            switches.iter().map(|&switch| 2.0 * radius(switch)).fold(0.0, f64::max) + 1.5 * NODE_PITCH;
        let landmarks = switches.iter().step_by(switches.len().div_ceil(MAX_LANDMARKS).max(1));
        let mut springs: Vec<(usize, usize, f64)> = Vec::new();
        for &landmark in landmarks {
            let hops = compute_hop_counts(wiring, &[landmark]);
            let others = switches.iter().filter(|&&other| other != landmark);
            springs.extend(others.map(|&other| (landmark, other, hops[other] as f64)));
        }
        for &switch in switches {
            springs.extend(list_adjacent_switches(wiring, switch).map(|next| (switch, next, 1.0)));
        }

        let mut random = fastrand::Rng::with_seed(0);
        self.switches.fill_with(|| (random.f64(), random.f64()));
        let max_hops = springs.iter().map(|spring| spring.2).fold(1.0, f64::max);
        for iteration in 0..LAYOUT_ITERATIONS {
            let temperature = max_hops.powi(2)
                * (0.01 / max_hops.powi(2)).powf(iteration as f64 / LAYOUT_ITERATIONS as f64);
            random.shuffle(&mut springs);
            for &(a, b, hops) in &springs {
                let (from, to) = (self.switches[a], self.switches[b]);
                let (dx, dy) = (to.0 - from.0, to.1 - from.1);
                let step = (temperature / hops.powi(2)).min(1.0)
                    * (1.0 - hops * hop_length / dx.hypot(dy).max(1e-6))
                    / 2.0;
                self.switches[a] = (from.0 + step * dx, from.1 + step * dy);
                self.switches[b] = (to.0 - step * dx, to.1 - step * dy);
            }
        }
        self.align_horizontally(switches);
        for &switch in switches {
            let (nodes, (x, y)) = (list_attached_nodes(wiring, switch), self.switches[switch]);
            for (index, &node) in nodes.iter().enumerate() {
                let angle = PI / 4.0 + TAU * index as f64 / nodes.len() as f64;
                self.nodes[node] = (x + radius(switch) * angle.cos(), y + radius(switch) * angle.sin());
            }
        }
    }

    /// Rotates the drawing so that the first two switches are on a horizontal line.
    fn align_horizontally(&mut self, switches: &[usize]) {
        let [first, second, ..] = *switches else { return };
        let (from, to) = (self.switches[first], self.switches[second]);
        let (sin, cos) = (to.1 - from.1).atan2(to.0 - from.0).sin_cos();
        self.switches
            .iter_mut()
            .for_each(|point| *point = (point.0 * cos + point.1 * sin, point.1 * cos - point.0 * sin));
    }
}

fn list_peers(wiring: &Wiring, switch: usize) -> impl Iterator<Item = CableEnd> {
    wiring.ports(switch).iter().flatten().map(|&link| wiring.hop(link).to)
}

fn list_attached_nodes(wiring: &Wiring, switch: usize) -> Vec<usize> {
    list_peers(wiring, switch)
        .filter_map(|end| if let CableEnd::Node(node) = end { Some(node) } else { None })
        .collect()
}

fn list_adjacent_switches(wiring: &Wiring, switch: usize) -> impl Iterator<Item = usize> {
    list_peers(wiring, switch).filter_map(CableEnd::switch).filter(move |&next| next != switch)
}

/// Returns the hop count from each switch to the nearest of `starts`. A map is a connected graph.
fn compute_hop_counts(wiring: &Wiring, starts: &[usize]) -> Vec<usize> {
    let mut hops = vec![usize::MAX; wiring.switch_count()];
    let mut frontier: VecDeque<(usize, usize)> = starts.iter().map(|&start| (start, 0)).collect();
    while let Some((switch, distance)) = frontier.pop_front() {
        if hops[switch] == usize::MAX {
            hops[switch] = distance;
            frontier.extend(list_adjacent_switches(wiring, switch).map(|next| (next, distance + 1)));
        }
    }
    hops
}
