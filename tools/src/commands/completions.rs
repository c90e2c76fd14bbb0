//! `lanai completions`: prints a shell completion script.

use std::io::{self, Write};

use clap_complete::Shell;

use crate::error::Result;

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  lanai completions bash > ~/.local/share/bash-completion/completions/lanai"
)]
pub(crate) struct Args {
    /// Shell to generate the script for
    shell: Shell,
}

pub(crate) fn run(args: Args, mut parser: clap::Command) -> Result<()> {
    // The generator panics on a write error such as `EPIPE`, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut parser, "lanai", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
