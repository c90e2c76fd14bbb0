//! Parts of the shell commands that are printed for the user to paste.

use std::env;
use std::path::{Path, PathBuf};

const PROGRAM_NAME: &str = "lanai";
/// The directories in every distribution's `secure_path`, which replaces `PATH` under `sudo`.
const SUDO_SEARCH_PATH: [&str; 4] = ["/usr/bin", "/usr/sbin", "/bin", "/sbin"];

/// Quotes `text` as one shell word. A NUL, which no argument can hold, is dropped.
pub fn quote_word(text: &str) -> String {
    shlex::try_quote(&text.replace('\0', "")).unwrap_or_default().into_owned()
}

/// Returns the shell word that runs the `lanai` command, with or without `sudo`: its absolute path, unless it is
/// installed in a system directory.
pub fn locate_lanai() -> String {
    let current = env::current_exe().ok().filter(|path| path.ends_with(PROGRAM_NAME));
    let search_path = env::var_os("PATH").unwrap_or_default();
    let mut candidates = env::split_paths(&search_path).map(|directory| directory.join(PROGRAM_NAME));
    format_program(current.or_else(|| candidates.find(|path| path.is_file())))
}

fn format_program(path: Option<PathBuf>) -> String {
    let is_on_sudo_path =
        |path: &Path| SUDO_SEARCH_PATH.iter().any(|directory| path.parent() == Some(Path::new(directory)));
    match path {
        Some(path) if !is_on_sudo_path(&path) => quote_word(&path.to_string_lossy()),
        _ => PROGRAM_NAME.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_program_returns_quoted_path_when_outside_sudo_search_path() {
        assert_eq!(format_program(Some("/usr/bin/lanai".into())), "lanai");
        assert_eq!(format_program(None), "lanai");
        assert_eq!(format_program(Some("/opt/my tools/lanai".into())), "'/opt/my tools/lanai'");
    }
}
