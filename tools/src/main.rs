//! The `lanai` command.

#![warn(unreachable_pub)]
// The standard printing macros panic when a write fails.
#![deny(clippy::print_stdout, clippy::print_stderr)]

/// Shadows [`std::eprintln`] in all modules. It ignores write errors, so that a closed or full standard error
/// changes neither the command's result nor its exit code.
macro_rules! eprintln {
    ($($argument:tt)*) => {{
        _ = std::io::Write::write_all(&mut std::io::stderr(), (format!($($argument)*) + "\n").as_bytes());
    }};
}

mod bench;
mod commands;
mod control;
mod error;
mod pcapng;
mod recording;
mod report;
mod selftest;
mod studies;
mod thread;

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use lanai::{plot, sweep};
use rustix::process::{Resource, getrlimit};
use signal_hook::consts::SIGXFSZ;

fn main() -> ExitCode {
    // With a handler, a write beyond `RLIMIT_FSIZE` fails with `EFBIG` instead of killing the process. Unlike
    // `SIG_IGN`, a handler is not inherited across `exec`.
    let is_file_size_exceeded = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register(SIGXFSZ, is_file_size_exceeded.clone()).expect("SIGXFSZ can be caught");
    // `vfio-ioctls` logs an error whenever one of two open functions of a group is closed.
    let filter = env_logger::Env::new().filter_or("LANAI_LOG", "warn,vfio_ioctls=off");
    env_logger::Builder::from_env(filter).init();
    let Err(error) = commands::run_command_line() else { return ExitCode::SUCCESS };
    if !error.is_stdout_closed() {
        eprintln!("lanai: {error}");
    }
    if is_file_size_exceeded.load(Ordering::SeqCst)
        && let Some(limit) = getrlimit(Resource::Fsize).current
    {
        eprintln!("lanai: a write exceeded the file size limit (`ulimit -f`) of {limit} bytes");
    }
    error.exit_code()
}
