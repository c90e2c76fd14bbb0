//! The file formats, and the conventions of the benchmarks that print them.

/// The maximum number of text lines above a table that form its title, unless the format identifies one.
const MAX_TITLE_LINES: usize = 3;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    /// Tables from an unknown source.
    Generic,
    /// Self-describing lines, which `records` has converted to a table.
    Records,
    /// The Intel MPI Benchmarks.
    Imb,
    /// The OSU Micro-Benchmarks.
    Osu,
    /// `ib_send_lat` and the other programs of perftest.
    Perftest,
    /// libfabric's `fi_pingpong`.
    FiPingpong,
}

impl Format {
    /// Returns the format of a `text` that consists of tables.
    pub(super) fn detect(text: &str) -> Format {
        let has_imb_header = text.contains("#repetitions");
        let benchmark = text.lines().find_map(|line| {
            let mut words = line.split_whitespace();
            match (words.next()?, words.next()) {
                ("#", Some("Benchmarking")) if has_imb_header => Some(Format::Imb),
                ("#", Some("OSU")) => Some(Format::Osu),
                ("#bytes", Some("#iterations")) => Some(Format::Perftest),
                _ => line.contains("usec/xfer").then_some(Format::FiPingpong),
            }
        });
        benchmark.unwrap_or(Format::Generic)
    }

    /// Returns the name of the one-way delay column, for benchmarks that print several delays.
    pub(super) fn delay_column_name(self) -> Option<&'static str> {
        match self {
            Format::Perftest => Some("t_typical[usec]"),
            Format::FiPingpong => Some("usec/xfer"),
            _ => None,
        }
    }

    /// Returns whether tables with different titles are always different measurements.
    pub(super) fn has_distinct_titles(self) -> bool {
        !matches!(self, Format::Generic | Format::FiPingpong)
    }

    /// Returns the title of a table from the `text_lines` above it.
    pub(super) fn find_title(self, text_lines: &[String]) -> Option<String> {
        let find_suffix = |prefix| text_lines.iter().rev().find_map(|line| line.strip_prefix(prefix));
        match self {
            Format::Imb => {
                let name = find_suffix("Benchmarking ")?;
                let process_count = find_suffix("processes = ").filter(|&count| count != "2");
                Some(process_count.map_or(name.into(), |count| format!("{name}, {count} processes")))
            }
            Format::Osu => find_suffix("OSU ").map(String::from),
            Format::Perftest => text_lines.iter().rfind(|line| line.ends_with(" Test")).cloned(),
            _ => text_lines.rchunks(MAX_TITLE_LINES).next().map(|last_lines| last_lines.join("; ")),
        }
    }
}
