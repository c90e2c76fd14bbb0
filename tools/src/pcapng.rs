//! Encodes the four pcapng block types that a capture of one Ethernet interface needs, in native byte order.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::time::Duration;

use zerocopy::IntoBytes;

use crate::error::{CommandError, Result};

const SECTION_HEADER: u32 = 0x0a0d_0d0a;
const INTERFACE_DESCRIPTION: u32 = 1;
const INTERFACE_STATISTICS: u32 = 5;
const ENHANCED_PACKET: u32 = 6;
const BYTE_ORDER_MAGIC: u32 = 0x1a2b_3c4d;
const LINKTYPE_ETHERNET: u16 = 1;

// Option codes. Each block type has its own code space.
const IF_NAME: u16 = 2;
const IF_TSRESOL: u16 = 9;
const EPB_FLAGS: u16 = 2;
const ISB_OSDROP: u16 = 7;

/// The direction of a frame, as encoded in `epb_flags`.
#[derive(Clone, Copy)]
pub(crate) enum Direction {
    Inbound = 1,
    Outbound = 2,
}

/// The file to which a capture is written, or `None` for standard output.
pub(crate) struct Destination(Option<PathBuf>);

impl Destination {
    /// Selects the file `path`, or standard output if `path` is `None` or `-`. Fails if that is a terminal.
    pub(crate) fn new(path: Option<PathBuf>) -> Result<Destination> {
        let destination = Destination(path.filter(|path| path.as_os_str() != "-"));
        if destination.is_stdout() && io::stdout().is_terminal() {
            return Err(CommandError::invalid_input(
                "cannot write a binary capture to a terminal; use -w FILE, or pipe it into `tshark -r -`",
            ));
        }
        Ok(destination)
    }

    pub(crate) fn is_stdout(&self) -> bool {
        self.0.is_none()
    }

    /// Creates or truncates the file, and writes the header of a capture on `interface`.
    pub(crate) fn create(self, interface: &str) -> Result<Box<dyn Write + Send>> {
        let mut output: Box<dyn Write + Send> = match self.0 {
            Some(path) => Box::new(
                File::create(&path)
                    .map_err(|error| CommandError::invalid_input(format!("{}: {error}", path.display())))?,
            ),
            None => Box::new(io::stdout()),
        };
        output.write_all(&encode_header(interface))?;
        output.flush()?;
        Ok(output)
    }
}

fn encode_block(kind: u32, fields: &[&[u8]], options: &[(u16, &[u8])]) -> Vec<u8> {
    let mut bytes = [kind, 0].as_bytes().to_vec();
    let mut append_padded = |parts: &[&[u8]]| {
        parts.iter().for_each(|part| bytes.extend(*part));
        bytes.resize(bytes.len().next_multiple_of(4), 0);
    };
    append_padded(fields);
    options.iter().for_each(|(code, value)| append_padded(&[[*code, value.len() as u16].as_bytes(), value]));
    append_padded(&[&[0; 4]]);
    let len = (bytes.len() + 4) as u32;
    bytes[4..8].copy_from_slice(len.as_bytes());
    bytes.extend(len.as_bytes());
    bytes
}

/// Encodes the interface ID (always 0) and `time` since the Unix epoch, in nanoseconds.
fn encode_timestamp(time: Duration) -> [u32; 3] {
    [0, (time.as_nanos() >> 32) as u32, time.as_nanos() as u32]
}

/// Encodes the section header (version 1.0, unspecified length) and one interface with nanosecond resolution.
fn encode_header(interface: &str) -> Vec<u8> {
    let section =
        encode_block(SECTION_HEADER, &[BYTE_ORDER_MAGIC.as_bytes(), [1u16, 0].as_bytes(), &[0xff; 8]], &[]);
    let options = [(IF_NAME, interface.as_bytes()), (IF_TSRESOL, &[9])];
    [section, encode_block(INTERFACE_DESCRIPTION, &[LINKTYPE_ETHERNET.as_bytes(), &[0; 6]], &options)]
        .concat()
}

/// Encodes an enhanced packet block.
pub(crate) fn encode_packet(time: Duration, direction: Direction, frame: &[u8]) -> Vec<u8> {
    let (timestamp, lengths) = (encode_timestamp(time), [frame.len() as u32; 2]);
    let fields = [timestamp.as_bytes(), lengths.as_bytes(), frame];
    encode_block(ENHANCED_PACKET, &fields, &[(EPB_FLAGS, (direction as u32).as_bytes())])
}

/// Encodes an interface statistics block with the number of frames that the capture dropped.
pub(crate) fn encode_statistics(time: Duration, dropped_count: u64) -> Vec<u8> {
    let options = [(ISB_OSDROP, dropped_count.as_bytes())];
    encode_block(INTERFACE_STATISTICS, &[encode_timestamp(time).as_bytes()], &options)
}
