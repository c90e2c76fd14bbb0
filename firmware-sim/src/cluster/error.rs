//! Errors in a cluster file, with their locations.

use std::path::{Path, PathBuf};
use std::{fmt, io};

use lanai_fabric::units::Size;
use toml::de::{DeTable, DeValue};

/// An invalid cluster configuration.
#[derive(Debug)]
pub struct ClusterError {
    /// The file, if the cluster came from one.
    pub file: Option<PathBuf>,
    /// The line, counted from 1, if the cluster came from text.
    pub line: Option<usize>,
    /// The cause of the error.
    pub cause: ClusterErrorKind,
}

/// The cause of a [`ClusterError`].
#[derive(Debug, thiserror::Error)]
pub enum ClusterErrorKind {
    /// The file cannot be read.
    #[error(transparent)]
    Read(#[from] io::Error),
    /// The file is larger than this limit.
    #[error("the file is larger than the limit of {0}")]
    FileTooLarge(Size),
    /// The text is not TOML, or a value has the wrong form.
    #[error("{0}")]
    Syntax(String),
    /// A key that is not defined in its table.
    #[error("unknown key `{key}`; did you mean `{nearest}`? The keys here are {}", known.join(", "))]
    UnknownKey {
        /// The key as written.
        key: String,
        /// The valid key with the most similar spelling.
        nearest: String,
        /// All valid keys of the table.
        known: Vec<String>,
    },
    /// A value that exceeds a limit or contradicts another.
    #[error("{key}: {reason}")]
    Invalid {
        /// The value's path, such as `link.0.node`.
        key: String,
        /// The reason why the value is invalid.
        reason: String,
    },
}

/// Returns an error for the value at `key` unless `is_valid`.
pub(super) fn check_value(
    is_valid: bool,
    key: &str,
    reason: impl FnOnce() -> String,
) -> Result<(), ClusterError> {
    if is_valid { Ok(()) } else { Err(ClusterError::invalid(key, reason())) }
}

impl ClusterError {
    pub(crate) fn invalid(key: &str, reason: impl fmt::Display) -> ClusterError {
        ClusterErrorKind::Invalid { key: key.into(), reason: reason.to_string() }.into()
    }

    pub(super) fn from_toml(error: &toml::de::Error, text: &str) -> ClusterError {
        let cause = parse_unknown_key(error.message())
            .unwrap_or_else(|| ClusterErrorKind::Syntax(translate_terms(error.message())));
        ClusterError { file: None, line: error.span().map(|span| find_line_number(text, span.start)), cause }
    }

    pub(super) fn in_file(self, path: &Path) -> ClusterError {
        ClusterError { file: Some(path.into()), ..self }
    }

    /// Adds the line in `text` of the invalid value, or of the innermost enclosing table that `text` contains.
    pub(super) fn located_in(self, text: &str) -> ClusterError {
        let (ClusterErrorKind::Invalid { key, .. }, Ok(root)) = (&self.cause, DeTable::parse(text)) else {
            return self;
        };
        let root = DeValue::Table(root.into_inner());
        let (mut value, mut line) = (&root, None);
        for component in key.split('.') {
            let Some(inner) =
                component.parse::<usize>().map_or_else(|_| value.get(component), |index| value.get(index))
            else {
                break;
            };
            (value, line) = (inner.get_ref(), Some(find_line_number(text, inner.span().start)));
        }
        ClusterError { line, ..self }
    }
}

fn find_line_number(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}

/// Parses serde's unknown-field `message`, which is the only source of the valid keys.
fn parse_unknown_key(message: &str) -> Option<ClusterErrorKind> {
    let (key, expected) = message.strip_prefix("unknown field `")?.rsplit_once("`, expected")?;
    let known: Vec<String> = expected.split('`').skip(1).step_by(2).map(String::from).collect();
    let similarity = |name: &str| strsim::jaro_winkler(&key.to_lowercase(), name);
    let nearest = known.iter().max_by(|a, b| similarity(a).total_cmp(&similarity(b)))?.clone();
    Some(ClusterErrorKind::UnknownKey { key: key.into(), nearest, known })
}

/// Replaces Rust and serde terms in `message` with TOML terms.
fn translate_terms(message: &str) -> String {
    ["usize", "u64", "u32", "u16", "u8"]
        .iter()
        .fold(message.to_owned(), |text, name| {
            text.replace(&format!("expected {name}"), "expected a whole number, not negative or too large")
        })
        .replace("unknown variant", "unknown choice")
        .replace("missing field", "missing key")
        .replace("map, expected a sequence", "one [table], expected a list of [[tables]] in double brackets")
}

impl<C: Into<ClusterErrorKind>> From<C> for ClusterError {
    fn from(cause: C) -> ClusterError {
        ClusterError { file: None, line: None, cause: cause.into() }
    }
}

impl fmt::Display for ClusterError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.file, self.line) {
            (Some(file), Some(line)) => write!(f, "{}:{line}: ", file.display())?,
            (Some(file), None) => write!(f, "{}: ", file.display())?,
            (None, Some(line)) => write!(f, "line {line}: ")?,
            (None, None) => {}
        }
        self.cause.fmt(f)
    }
}

impl std::error::Error for ClusterError {}
