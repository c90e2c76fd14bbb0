//! Compares the processor, the loader and the disassembler with LLVM. `tests/suites/clang.sh` runs these tests.

#[path = "../common/mod.rs"]
mod common;
mod disassembly;
mod generator;
mod oracle;

/// Returns the value of the environment variable `name`, or `default`.
fn read_env_number(name: &str, default: u64) -> u64 {
    std::env::var(name)
        .map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} is not an integer")))
}
