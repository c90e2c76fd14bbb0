//! The options that resolve ambiguous input.

use super::number::{DecimalMark, TimeUnit};

/// Options that resolve ambiguities in a file.
#[derive(Clone, Debug, Default)]
pub struct ImportOptions {
    /// The delay column by name or by number from 1, or the name of the `lanai bench` rows.
    pub column: Option<String>,
    /// The unit of delays for which the file specifies none.
    pub unit: Option<TimeUnit>,
    /// The decimal mark.
    pub decimal: Option<DecimalMark>,
    /// The table to read from a file with several: a title, a label such as `mtu=9000`, a number from 1, or
    /// [`ImportOptions::ALL_TABLES`].
    pub table: Option<String>,
}

impl ImportOptions {
    /// The value of [`ImportOptions::table`] that merges all tables as repeated runs.
    pub const ALL_TABLES: &str = "all";
}

/// Returns the indices of the `(index, name)` pairs that `selector` matches: by number from 1, else by the whole name,
/// else by a substring. Case is ignored.
pub(super) fn match_selector<'a>(
    candidates: impl Iterator<Item = (usize, &'a str)>,
    selector: &str,
) -> Vec<usize> {
    let (selector, number) = (selector.to_lowercase(), selector.parse::<usize>().ok());
    let mut matches_by_precedence: [Vec<usize>; 3] = Default::default();
    for (index, name) in candidates {
        let name = name.to_lowercase();
        let tests = [number == Some(index + 1), name == selector, name.contains(&selector)];
        if let Some(precedence) = tests.iter().position(|&is_match| is_match) {
            matches_by_precedence[precedence].push(index);
        }
    }
    matches_by_precedence.into_iter().find(|matches| !matches.is_empty()).unwrap_or_default()
}
