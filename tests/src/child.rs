//! Turns a test executable into a firmware process.
//!
//! The test runner owns `main`, so the child process takes control earlier, in a constructor.

#![expect(unsafe_code, reason = "a constructor needs `link_section`")]

use std::env;
use std::process::Command;

const SERVE_VARIABLE: &str = "LANAI_HARNESS_SERVE";

// SAFETY: the C runtime calls each entry of `.init_array` before `main`, and this one takes no arguments.
#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = serve_if_requested;

/// Makes the process that `command` starts run the firmware for its parent instead of `main`.
pub(crate) fn configure_command(command: &mut Command) {
    // This reference makes the linker keep the constructor in each executable that starts a child.
    std::hint::black_box(&CONSTRUCTOR);
    command.env(SERVE_VARIABLE, "1");
}

extern "C" fn serve_if_requested() {
    if env::var_os(SERVE_VARIABLE).is_some() {
        env_logger::init_from_env("LANAI_LOG");
        lanai_firmware::process::serve_parent();
    }
}
