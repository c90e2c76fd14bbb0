//! `--help` and shell completions.

use crate::run_lanai;

pub(crate) fn capture_stdout(args: &[&str]) -> String {
    String::from_utf8(run_lanai(args).stdout).unwrap()
}

/// Returns the subcommands that the parser accepts, except `help`, as the completion script lists them.
pub(crate) fn list_commands() -> Vec<String> {
    let script = capture_stdout(&["completions", "bash"]);
    let names = script.lines().filter_map(|line| line.trim().strip_prefix("lanai,")?.strip_suffix(')'));
    names.filter(|name| *name != "help").map(String::from).collect()
}

/// Returns each command heading of `lanai --help`, with the commands under it.
fn list_command_groups() -> Vec<(String, Vec<String>)> {
    let help = capture_stdout(&["--help"]);
    let sections = help.split("\n\n").filter_map(|section| section.split_once(":\n"));
    let parse_names = |lines: &str| {
        lines.lines().map(|line| line.split_whitespace().next().unwrap().to_owned()).collect::<Vec<_>>()
    };
    let groups = sections.filter(|(heading, _)| *heading != "Options");
    groups.map(|(heading, lines)| (heading.to_owned(), parse_names(lines))).collect()
}

#[test]
fn help_lists_each_command_in_exactly_one_group() {
    let groups = list_command_groups();
    let find_heading = |command: &str| {
        let group = groups.iter().find(|(_, names)| names.iter().any(|name| name == command));
        group.map(|(heading, _)| heading.as_str())
    };
    assert_eq!(find_heading("sim"), Some("Run emulated NICs"));
    assert_eq!(find_heading("bind"), Some("Set up physical NICs"));
    assert_eq!(find_heading("bench"), Some("Test and measure"));

    let mut grouped_commands: Vec<_> = groups.into_iter().flat_map(|(_, names)| names).collect();
    let mut commands = list_commands();
    grouped_commands.sort();
    commands.sort();
    assert_eq!(grouped_commands, commands);
}

#[test]
fn each_command_help_has_example() {
    let commands = list_commands();
    assert!(commands.len() > 15, "{commands:?}");
    for name in &commands {
        let help = capture_stdout(&[name, "--help"]);
        let example = help.split_once("Example").map_or("", |(_, example)| example);
        assert!(example.contains(&format!("lanai {name}")), "the help of `{name}` has no example");
    }
}
