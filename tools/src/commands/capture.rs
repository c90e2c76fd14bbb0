//! `lanai capture`: writes the frames on an emulated link in pcapng format.

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use lanai_driver::DeviceName;
use lanai_firmware::trace::{StreamKind, TraceEvent};

use crate::error::Result;
use crate::pcapng::{self, Destination, Direction};
use crate::recording::Recording;

const DISSECTOR: &str = include_str!("../../wireshark/lanai.lua");

#[derive(clap::Args)]
#[command(after_help = "Examples:
  lanai capture nic0 -w nic0.pcapng
  lanai capture --dissector > ~/.local/lib/wireshark/plugins/lanai.lua
  lanai capture nic0 | wireshark -k -i -")]
pub(crate) struct Args {
    /// Emulated NIC (nic0) or PCI function (nic0.2)
    #[arg(required_unless_present = "dissector")]
    device: Option<DeviceName>,
    /// Output file [default: standard output]
    #[arg(long, short = 'w', value_name = "FILE")]
    output: Option<PathBuf>,
    /// Stop after this many frames
    #[arg(long, short, value_name = "N")]
    count: Option<u64>,
    /// Print the Wireshark dissector for lanai's packets instead of capturing
    #[arg(long, exclusive = true)]
    dissector: bool,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let Some(device) = args.device else { return Ok(io::stdout().write_all(DISSECTOR.as_bytes())?) };
    let destination = Destination::new(args.output)?;
    // Starting the recording first keeps an invalid device name from truncating an existing file.
    let recording = Recording::start(&device, StreamKind::Frames)?;
    let mut output = BufWriter::new(destination.create(&device.to_string())?);
    eprintln!("capturing on {device}; Ctrl-C stops");

    let clock_origin = recording.clock_origin();
    let stats = recording.write_to(&mut output, args.count, &mut |output, record| {
        let (direction, frame) = match record.event {
            TraceEvent::Sent(frame) => (Direction::Outbound, frame),
            TraceEvent::Arrived(frame) => (Direction::Inbound, frame),
            TraceEvent::Traced(..) => return Ok(false),
        };
        let time = clock_origin + Duration::from_nanos(record.nanos);
        output.write_all(&pcapng::encode_packet(time, direction, &frame))?;
        Ok(true)
    })?;
    if !stats.is_output_closed {
        let end_time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        output.write_all(&pcapng::encode_statistics(end_time, stats.dropped_count))?;
        output.flush()?;
    }
    eprintln!("{} frames captured, {} dropped by the capture", stats.written_count, stats.dropped_count);
    Ok(())
}
