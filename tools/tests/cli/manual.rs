//! Runs the commands, cluster files and control requests that the manual and `--help` show, both for the current
//! manual and for that of the last release.
//!
//! `src/manual.rs` runs the Rust code blocks, and `tests/suites/examples.sh` runs the example programs.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use lanai_firmware::Firmware;
use lanai_firmware::cluster::Cluster;
use lanai_hal::Runtime;
use lanai_harness::Testbed;
use tempfile::TempDir;

use crate::sim::BackgroundProcess;
use crate::{help, run_json, run_lanai};

const TIMEOUT: Duration = Duration::from_secs(120);

/// A line that contains one of these is parsed but not run. Each comment names the tests that cover such commands.
const PARSE_ONLY_PATTERNS: &[&str] = &[
    "sudo ",        // tests/suites/vm.sh
    "03:00.",       // tests/suites/vm.sh
    "--tap",        // tests/suites/tap.sh
    "mpirun",       // tests/suites/mpi.sh
    "--vfio",       // tests/suites/dpdk.sh and vfio.rs
    "./pingpong",   // tests/suites/examples.sh and userlib/vipl/tests
    "| wireshark",  // tests/suites/capture.sh
    "example.o",    // example_firmware.rs
    "add.regs",     // example_firmware.rs
    "_z8e.dat",     // firmware.rs
    "--model z8e",  // tests/suites/z8e.sh
    "00:60:dd:",    // messaging.rs
    "lanai doctor", // bring_up.rs
    "lanai study",  // studies.rs
    "lanai bench",  // benchmarks.rs
];
/// Commands that run until they are stopped, and do not print "Ctrl-C stops".
const NON_TERMINATING_PATTERNS: &[&str] = &["lanai top", "--watch"];

/// A text and the name of its source, for assertion messages.
type Snippet = (String, String);

/// The pages of one version of the manual.
struct Manual {
    /// Directory that contains the manual's `docs/`.
    root: PathBuf,
    pages: Vec<Snippet>,
}

impl Manual {
    fn load_current() -> Manual {
        let root = PathBuf::from(env!("CARGO_MANIFEST_DIR"));
        let mut pages = read_files(&root.join("docs"), "md");
        pages.push(read_file(&root.join("README.md")));
        Manual { root, pages }
    }

    fn load_released() -> Manual {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released");
        Manual { pages: vec![read_file(&root.join("manual.md"))], root }
    }

    /// Returns the fenced code blocks in `language`, with continuation lines joined.
    fn extract_code_blocks(&self, language: &str) -> Vec<Snippet> {
        let mut matches = Vec::new();
        for (name, text) in &self.pages {
            let fenced = text.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'));
            let matching = fenced.filter(|(tags, _)| tags.split(',').next() == Some(language));
            matches.extend(matching.map(|(_, block)| (name.clone(), block.replace("\\\n", " "))));
        }
        assert!(!matches.is_empty(), "no {language} blocks");
        matches
    }

    /// Returns the inline code spans that start with `prefix`.
    fn extract_code_spans(&self, prefix: &str) -> Vec<Snippet> {
        let mut matches = Vec::new();
        for (name, text) in &self.pages {
            let spans = text.split("```").step_by(2).flat_map(|prose| prose.split('`').skip(1).step_by(2));
            matches.extend(
                spans.filter(|span| span.starts_with(prefix)).map(|span| (name.clone(), span.into())),
            );
        }
        assert!(!matches.is_empty(), "no code spans start with {prefix}");
        matches
    }

    fn assert_shell_blocks_succeed(&self) {
        let blocks = self.extract_code_blocks("sh");
        let run_count: usize = blocks.iter().map(|(page, block)| run_block(&self.root, page, block)).sum();
        assert!(run_count > 20, "only {run_count} commands ran");
    }

    /// Loads each TOML code block and each file in `docs/clusters/`.
    fn assert_toml_files_load(&self) {
        let cluster_files = read_files(&self.root.join("docs/clusters"), "toml");
        for (source, text) in self.extract_code_blocks("toml").into_iter().chain(cluster_files) {
            if text.contains("lanai-delay-model") {
                let mut workspace = Workspace::new(&self.root);
                fs::write(workspace.directory.path().join("model.toml"), text).unwrap();
                workspace.run_line(&source, "lanai predict model.toml --at 1");
            } else if !text.contains("dependencies]") {
                let cluster: Cluster = text.parse().unwrap_or_else(|error| panic!("{source}: {error}"));
                Firmware::new(&cluster).unwrap_or_else(|error| panic!("{source}: {error}"));
            }
        }
    }
}

fn read_file(path: &Path) -> Snippet {
    (path.display().to_string(), fs::read_to_string(path).unwrap())
}

fn read_files(directory: &Path, extension: &str) -> Vec<Snippet> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let matching = paths.filter(|path| path.extension().is_some_and(|actual| actual == extension));
    let files: Vec<_> = matching.map(|path| read_file(&path)).collect();
    assert!(!files.is_empty(), "no .{extension} files in {}", directory.display());
    files
}

/// Returns the arguments of `lanai` in `line`, up to the next shell operator, or `None` if `line` does not run it.
fn extract_arguments(line: &str) -> Option<Vec<&str>> {
    let mut words = line.split_whitespace().take_while(|word| *word != "#");
    let is_cargo = line.trim_start().starts_with("cargo ");
    words.find(|word| !is_cargo && matches!(*word, "lanai" | "target/release/lanai"))?;
    Some(words.take_while(|word| !["--", "|", ">", ">>", "&", "&&"].contains(word)).collect())
}

/// Appends `--help`, which makes the command exit successfully once it has parsed the preceding arguments.
fn assert_parses(source: &str, arguments: &[&str]) {
    let output = run_lanai(&[arguments, &["--help"]].concat());
    assert!(output.status.success(), "{source}: {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
}

/// A working directory with the files that the examples refer to, and the processes started in it.
struct Workspace {
    processes: Vec<BackgroundProcess>,
    directory: TempDir,
    socket_directory: PathBuf,
}

impl Workspace {
    fn new(manual_root: &Path) -> Workspace {
        let directory = tempfile::tempdir().unwrap();
        let path = |name| directory.path().join(name);
        for name in [".local/lib/wireshark/plugins", ".local/share/bash-completion/completions"] {
            fs::create_dir_all(path(name)).unwrap();
        }
        fs::create_dir_all(path("target/release")).unwrap();
        symlink(env!("CARGO_BIN_EXE_lanai"), path("target/release/lanai")).unwrap();
        symlink(manual_root.join("docs"), path("docs")).unwrap();
        for name in ["np.out", "delays.csv"] {
            fs::write(path(name), "64,10\n1024,15\n4096,30\n65536,300\n").unwrap();
        }
        Workspace { processes: Vec::new(), socket_directory: path("sockets"), directory }
    }

    /// Runs `line`, and waits until it succeeds or, for a non-terminating command, until it has started.
    fn run_line(&mut self, source: &str, line: &str) {
        let line = line.split(" #").next().unwrap().trim_end_matches([' ', '&']);
        let needs_packet_limit = line.contains("lanai traffic") && !line.contains("--packets");
        let log = self.directory.path().join(format!("{}.log", self.processes.len()));
        let (output, mut shell) = (File::create(&log).unwrap(), Command::new("sh"));
        shell
            .arg("-c")
            .arg(format!("exec {line} {}", if needs_packet_limit { "--packets 1000" } else { "" }));
        shell
            .current_dir(&self.directory)
            .env("HOME", self.directory.path())
            .env("LANAI_DIR", &self.socket_directory);
        shell.env("PATH", format!("target/release:{}", std::env::var("PATH").unwrap()));
        let mut process =
            BackgroundProcess(shell.stdout(output.try_clone().unwrap()).stderr(output).spawn().unwrap());
        let output_text = || String::from_utf8_lossy(&fs::read(&log).unwrap()).into_owned();
        let is_non_terminating = NON_TERMINATING_PATTERNS.iter().any(|pattern| line.contains(pattern));
        let result = Runtime::system().poll_for(line, TIMEOUT, || {
            let (exit_status, output_text) = (process.0.try_wait().unwrap(), output_text());
            let has_started =
                output_text.contains("Ctrl-C stops") || is_non_terminating && output_text.contains(' ');
            Ok(exit_status
                .map(|status| status.success())
                .or((has_started && !output_text.contains("lanai: ")).then_some(true)))
        });
        assert!(result.unwrap(), "{source}: {line}: {}", output_text());
        self.processes.push(process);
    }
}

/// Runs the `lanai` commands of `block`, and returns how many it ran. Unless the block starts `lanai sim`, it gets a
/// firmware process with a driver on each NIC.
fn run_block(manual_root: &Path, source: &str, block: &str) -> usize {
    let testbed = (!block.contains("lanai sim")).then(|| Testbed::with_process(2));
    let _drivers = testbed.as_ref().map(|testbed| [testbed.nic(0), testbed.nic(0), testbed.nic(1)]);
    let mut workspace = Workspace::new(manual_root);
    workspace.socket_directory =
        testbed.as_ref().map_or(workspace.socket_directory, |testbed| testbed.folder().into());
    for (line, arguments) in block.lines().filter_map(|line| Some((line, extract_arguments(line)?))) {
        if PARSE_ONLY_PATTERNS.iter().any(|pattern| line.contains(pattern)) {
            assert_parses(source, &arguments);
        } else {
            workspace.run_line(source, line);
        }
    }
    workspace.processes.len()
}

#[test]
fn manual_shell_blocks_succeed() {
    Manual::load_current().assert_shell_blocks_succeed();
}

#[test]
fn manual_toml_files_load() {
    Manual::load_current().assert_toml_files_load();
}

#[test]
fn released_shell_blocks_succeed() {
    Manual::load_released().assert_shell_blocks_succeed();
}

#[test]
fn released_toml_files_load() {
    Manual::load_released().assert_toml_files_load();
}

#[test]
fn released_delay_model_predicts_same_delays() {
    let model = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released/delay-model.toml");
    let rows = run_json(&["predict", model, "--at", "100", "--at", "8000", "--at", "500000"]);
    assert_eq!(rows.len(), 3);
    for (row, expected_us) in rows.iter().zip([5.25, 25.0, 476.545027974057]) {
        assert!((row["value"].as_f64().unwrap() - expected_us).abs() < 1e-9, "{row}");
    }
}

#[test]
fn help_examples_succeed() {
    let run = |name: &String| {
        let help = help::capture_stdout(&[name, "--help"]);
        run_block(
            Path::new(env!("CARGO_MANIFEST_DIR")),
            name,
            help.split_once("\nExample").unwrap().1.split("\n\n").next().unwrap(),
        )
    };
    assert!(help::list_commands().iter().map(run).sum::<usize>() > 10);
}

#[test]
fn manual_inline_commands_parse() {
    for (page, span) in Manual::load_current().extract_code_spans("lanai ") {
        let is_literal =
            |word: &&str| !word.starts_with(|first: char| first.is_uppercase() || "[…".contains(first));
        let mut words: Vec<_> =
            extract_arguments(&span).unwrap().into_iter().take_while(is_literal).collect();
        // A trailing option may lack its value, so it is looked up in the help text instead.
        if let Some(option) = words.pop_if(|word| word.starts_with("--")) {
            assert!(
                help::capture_stdout(&[&words[..], &["--help"]].concat()).contains(option),
                "{page}: {span}"
            );
        }
        assert_parses(&page, &words);
    }
}

#[test]
fn manual_control_requests_succeed() {
    let testbed = Testbed::with_process(2);
    let _driver = testbed.nic(0);
    for (page, request) in Manual::load_current().extract_code_spans("{\"request\"") {
        let (mut socket, mut response) =
            (UnixStream::connect(testbed.folder().join("control.sock")).unwrap(), String::new());
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        writeln!(socket, "{request}").unwrap();
        BufReader::new(socket).read_line(&mut response).unwrap();
        assert!(response.starts_with("{\"ok\""), "{page}: {request}: {response}");
    }
}
