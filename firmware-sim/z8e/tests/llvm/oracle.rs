//! Compiles C programs for LANai and for the host, and compares the values that they emit.

use std::fs;
use std::path::Path;
use std::process::Command;

use lanai_z8e::elf::link;

use crate::common::run_to_exit;
use crate::generator::generate_program;
use crate::read_env_number;

const PROGRAM_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/llvm/programs");
const RUNTIME_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/firmware");
/// The small code model uses the instructions with 21-bit addresses.
const LANAI_OPTIONS: [&[&str]; 3] =
    [&["-O0"], &["-O2"], &["-Os", "-mcmodel=small", "-g", "-ffunction-sections"]];

/// Runs `command`, asserts that it succeeds, and returns its standard output.
fn capture_output(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(
        output.status.success(),
        "{command:?}: {}: {}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

fn compile_program(source: &Path, output: &Path, options: &[&str]) {
    let mut command = Command::new("clang");
    command.args(["-w", "-I", PROGRAM_DIRECTORY, "-I", RUNTIME_DIRECTORY]).args(options);
    capture_output(command.arg(source).arg("-o").arg(output));
}

fn assert_results_equal(source: &Path) {
    let directory = tempfile::tempdir().unwrap();
    let output = directory.path().join("program");
    // A program with undefined behaviour would have no expected result, so it traps.
    compile_program(source, &output, &["-fsanitize=undefined", "-fsanitize-trap=undefined"]);
    let expected: Vec<u32> =
        capture_output(&mut Command::new(&output)).lines().map(|line| line.parse().unwrap()).collect();
    assert!(expected.len() >= 16, "{} emitted only {expected:?}", source.display());
    for options in LANAI_OPTIONS {
        compile_program(source, &output, &[&["--target=lanai", "-ffreestanding", "-c"], options].concat());
        let image =
            link(&fs::read(&output).unwrap()).unwrap_or_else(|error| panic!("{}: {error}", source.display()));
        let chip = run_to_exit(&image);
        let [count_address, address] =
            ["result_count", "results"].map(|name| image.find_symbol(name).unwrap().address);
        let actual = Vec::from_iter(
            (0..chip.read_word(count_address)).map(|index| chip.read_word(address + 4 * index)),
        );
        let first_difference =
            actual.iter().zip(&expected).enumerate().find(|(_, (actual, expected))| actual != expected);
        assert_eq!(
            (first_difference, actual.len()),
            (None, expected.len()),
            "{} with {options:?}",
            source.display()
        );
    }
}

#[test]
#[ignore = "needs clang"]
fn fixed_programs_give_native_results() {
    for name in ["arithmetic.c", "control.c", "memory.c"] {
        assert_results_equal(&Path::new(PROGRAM_DIRECTORY).join(name));
    }
}

/// `LANAI_SEED` selects the first program, and `LANAI_FUZZ_RUNS` their number.
#[test]
#[ignore = "needs clang"]
fn generated_programs_give_native_results() {
    let first_seed = read_env_number("LANAI_SEED", 0);
    for seed in first_seed..first_seed + read_env_number("LANAI_FUZZ_RUNS", 12) {
        // The source of a program that fails is kept.
        let source = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("oracle-{seed}.c"));
        fs::write(&source, generate_program(seed)).unwrap();
        assert_results_equal(&source);
        fs::remove_file(source).unwrap();
    }
}
