//! End-to-end tests of the `lanai` executable.

mod benchmarks;
mod bring_up;
mod environment;
mod ethernet;
mod example_firmware;
mod exec;
mod firmware;
mod grid;
mod help;
mod limits;
mod manual;
mod map;
mod messaging;
mod predict;
mod regs;
mod selftest;
mod sim;
mod studies;
mod top;
mod traffic;
mod vfio;

use std::process::{Command, Output};

use serde_json::Value;

/// Runs the command and waits for it to exit.
fn run_lanai(args: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_lanai")).args(args).output().unwrap()
}

/// Runs the command with `--json`, asserts that it succeeds, and returns its rows.
fn run_json(args: &[&str]) -> Vec<Value> {
    let output = run_lanai(&[&["--json"], args].concat());
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap).collect()
}

/// Runs the command, asserts that it exits with code 2, and returns its standard error.
fn expect_usage_error(args: &[&str]) -> String {
    let output = run_lanai(args);
    let message = String::from_utf8_lossy(&output.stderr).into_owned();
    assert_eq!(output.status.code(), Some(2), "{message}");
    message
}

fn get_row_value(row: &Value) -> f64 {
    row["value"].as_f64().unwrap()
}
