//! `lanai sim`: runs the firmware process.

use lanai_firmware::Firmware;
use lanai_firmware::sim::SimOptions;

use crate::error::Result;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  lanai sim --nodes 4 &\n  lanai selftest nic0 --peer nic1\n\n\
    The default cluster has two NICs.")]
pub(crate) struct Args {
    #[command(flatten)]
    options: SimOptions,
    /// Serve the parent process, which sends the socket directory and the cluster on standard input
    #[arg(long, hide = true, exclusive = true)]
    child: bool,
}

pub(crate) fn run(args: Args) -> Result<()> {
    if args.child {
        lanai_firmware::process::serve_parent();
    }
    Ok(args.options.run(Firmware::new)?)
}
