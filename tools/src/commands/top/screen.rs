//! Formats and draws the output of `lanai top`.

use std::io::{self, IsTerminal, Write};

use console::{Term, style, truncate_str};

use super::stats::{ClassRow, FunctionStats};

impl ClassRow {
    fn to_line(&self) -> String {
        let ClassRow { class, flows, round_trip_us, .. } = self;
        let (sent, reserved) = (format_si(self.sent_bits), format_si(self.reserved_bits));
        format!("  {class:<22}{sent:>8}  flows {flows}, reserved {reserved}, round trip {round_trip_us} us")
    }
}

impl FunctionStats {
    fn to_cells(&self) -> [String; 10] {
        [
            self.name.clone(),
            self.state.into(),
            format_si(self.sent_frames),
            format_si(self.sent_bits),
            format_si(self.received_frames),
            format_si(self.received_bits),
            self.interrupts.map_or("-".into(), format_si),
            self.send_queue.to_string(),
            self.receive_buffers.map_or("-".into(), |count| count.to_string()),
            format_si(self.drop_rate),
        ]
    }
}

/// Formats `value` in at most five characters, followed by an SI prefix.
fn format_si(value: f64) -> String {
    let prefixes = [(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")];
    match prefixes.into_iter().find(|(size, _)| value >= *size) {
        Some((size, prefix)) => format!("{:.1}{prefix}", value / size),
        None => format!("{value:.0}"),
    }
}

fn format_row([name, state, values @ ..]: [String; 10]) -> String {
    format!("{name:<9}{state:<7}{}", values.map(|value| format!("{value:>8}")).concat())
}

pub(crate) fn format_screen(
    heading: String,
    functions: &[FunctionStats],
    violations: Vec<String>,
) -> Vec<String> {
    let titles = [
        "function", "state", "tx pps", "tx b/s", "rx pps", "rx b/s", "irq/s", "tx ring", "rx bufs", "drops/s",
    ];
    let mut lines = vec![heading, style(format_row(titles.map(String::from))).reverse().to_string()];
    for function in functions {
        lines.push(format_row(function.to_cells()));
        lines.extend(function.classes.iter().map(ClassRow::to_line));
    }
    let mut push_section = |title: &str, items: Vec<String>| {
        if !items.is_empty() {
            lines.extend([String::new(), style(title).bold().to_string()].into_iter().chain(items));
        }
    };
    let format_drops = |function: &FunctionStats| {
        let reasons: Vec<_> =
            function.drops.iter().map(|(reason, count)| format!("{reason} {count}")).collect();
        (!reasons.is_empty()).then(|| format!("{:<9}{}", function.name, reasons.join(", ")))
    };
    push_section("Drops by reason", functions.iter().filter_map(format_drops).collect());
    push_section("Latest rule violations", violations);
    lines
}

/// Redraws the screen if standard output is a terminal, and otherwise appends `lines`.
pub(crate) fn draw_screen(lines: &[String]) -> io::Result<()> {
    let mut output = io::stdout();
    if !output.is_terminal() {
        return writeln!(output, "{}\n", lines.join("\n"));
    }
    let (height, width) = Term::stdout().size();
    let visible_lines = lines.iter().take(usize::from(height).saturating_sub(1));
    let (cursor_to_origin, clear_line, clear_below) = ("\x1b[H", "\x1b[2K", "\x1b[J");
    let screen: String =
        visible_lines.map(|line| format!("{clear_line}{}\n", truncate_str(line, width.into(), ""))).collect();
    write!(output, "{cursor_to_origin}{screen}{clear_below}")?;
    output.flush()
}
