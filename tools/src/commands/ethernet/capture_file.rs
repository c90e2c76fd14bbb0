//! Reads the Ethernet frames of a pcap or pcapng file.

use std::fs::File;
use std::io::{self, Read};
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use lanai_driver::ethernet::{HEADER_LEN, MAX_HEADER_LEN};
use pcap_file::DataLink;
use pcap_file::pcap::{PcapReadError, PcapReader, PcapTsResolution};
use pcap_file::pcapng::{Block, PcapNgReadError, PcapNgReader};

use super::schedule::Frame;

/// The frames are held in memory, so that replay does not depend on the speed of the disk.
const MAX_FILE_LEN: u64 = 1 << 30;
const FRAME_LENS: RangeInclusive<usize> = HEADER_LEN..=9000 + MAX_HEADER_LEN;
const PCAPNG_MAGIC: u32 = 0x0a0d_0d0a;
/// The magic numbers for timestamps in microseconds and in nanoseconds.
const PCAP_MAGICS: [u32; 2] = [0xa1b2_c3d4, 0xa1b2_3c4d];

#[derive(Debug, thiserror::Error)]
pub(super) enum CaptureError {
    #[error(transparent)]
    Io(io::Error),
    #[error("the file is truncated; `editcap` copies its complete frames to a new file")]
    Truncated,
    #[error(
        "the file starts with {0:#010x}, which is not the magic number of an uncompressed pcap or pcapng file"
    )]
    UnknownFormat(u32),
    #[error("the file is invalid: {0}")]
    Malformed(String),
    #[error("the file exceeds the limit of 1 GiB; `editcap -c` splits it")]
    TooLarge,
    #[error("the file has no frames")]
    Empty,
    #[error("the link type of frame {number} is {link_type:?}; expected Ethernet")]
    LinkType { number: usize, link_type: DataLink },
    #[error("frame {number} has {len} bytes; expected {} to {}", FRAME_LENS.start(), FRAME_LENS.end())]
    FrameLength { number: usize, len: usize },
    #[error("only {len} bytes of frame {number} were captured; expected at least its Ethernet header")]
    MissingHeader { number: usize, len: usize },
}

impl From<io::Error> for CaptureError {
    fn from(error: io::Error) -> CaptureError {
        if error.kind() == io::ErrorKind::UnexpectedEof {
            CaptureError::Truncated
        } else {
            CaptureError::Io(error)
        }
    }
}

impl From<PcapReadError> for CaptureError {
    fn from(error: PcapReadError) -> CaptureError {
        match error {
            PcapReadError::Io(error) => error.into(),
            error => CaptureError::Malformed(error.to_string()),
        }
    }
}

impl From<PcapNgReadError> for CaptureError {
    fn from(error: PcapNgReadError) -> CaptureError {
        match error {
            PcapNgReadError::Io(error) => error.into(),
            PcapNgReadError::InvalidFormat(cause) => CaptureError::Malformed(cause.to_string()),
            error => CaptureError::Malformed(error.to_string()),
        }
    }
}

/// The frames that have been read so far.
#[derive(Default)]
struct FrameList {
    frames: Vec<Frame>,
    latest_time: Option<Duration>,
}

impl FrameList {
    /// Appends a frame of `original_len` bytes, of which `data` was captured. If `time` is missing or earlier than
    /// that of a previous frame, the frame follows without a gap.
    fn push_frame(
        &mut self,
        link_type: DataLink,
        time: Option<Duration>,
        original_len: u32,
        data: &[u8],
    ) -> Result<(), CaptureError> {
        let (number, len) = (self.frames.len() + 1, original_len as usize);
        if link_type != DataLink::ETHERNET {
            return Err(CaptureError::LinkType { number, link_type });
        } else if !FRAME_LENS.contains(&len) {
            return Err(CaptureError::FrameLength { number, len });
        } else if data.len() < HEADER_LEN {
            return Err(CaptureError::MissingHeader { number, len: data.len() });
        }
        let gap =
            time.zip(self.latest_time).map_or(Duration::ZERO, |(time, latest)| time.saturating_sub(latest));
        let offset_seconds = self.frames.last().map_or(0.0, |frame| frame.offset_seconds) + gap.as_secs_f64();
        self.latest_time = self.latest_time.max(time);
        self.frames.push(Frame { prefix: data[..len.min(data.len())].into(), len, offset_seconds });
        Ok(())
    }

    fn read_pcap(&mut self, input: &mut dyn Read) -> Result<(), CaptureError> {
        let mut reader = PcapReader::new(input)?;
        let header = reader.header();
        let fraction_ns = if header.ts_resolution == PcapTsResolution::MicroSecond { 1000 } else { 1 };
        // Raw records are used because some writers exceed the snapshot length in their own header.
        while let Some(packet) = reader.next_raw_packet().transpose()? {
            let time = Duration::from_secs(packet.ts_sec.into())
                + Duration::from_nanos(packet.ts_frac.into()) * fraction_ns;
            self.push_frame(header.datalink, Some(time), packet.orig_len, &packet.data)?;
        }
        Ok(())
    }

    fn read_pcapng(&mut self, input: &mut dyn Read) -> Result<(), CaptureError> {
        let mut reader = PcapNgReader::new(input)?;
        while let Some((block, state)) = reader.next_block().transpose()? {
            let (interface_id, time, original_len, data) = match block {
                Block::EnhancedPacket(packet) => {
                    (packet.interface_id, Some(packet.timestamp), packet.original_len, packet.data)
                }
                Block::Packet(packet) => {
                    (packet.interface_id.into(), Some(packet.timestamp), packet.original_len, packet.data)
                }
                Block::SimplePacket(packet) => (0, None, packet.original_len, packet.data),
                _ => continue,
            };
            let interface = state.interfaces().get(interface_id as usize);
            let interface = interface.ok_or_else(|| {
                CaptureError::Malformed(format!("interface {interface_id} is not described"))
            })?;
            self.push_frame(interface.linktype, time, original_len, &data)?;
        }
        Ok(())
    }
}

/// Returns the frames in the file at `path`, with their recorded times.
pub(super) fn read_frames(path: &Path) -> Result<Vec<Frame>, CaptureError> {
    let file = File::open(path)?;
    if file.metadata()?.len() > MAX_FILE_LEN {
        return Err(CaptureError::TooLarge);
    }
    // A pipe has no length in its metadata.
    let mut file = file.take(MAX_FILE_LEN + 1);
    let (mut magic_bytes, mut list) = ([0; 4], FrameList::default());
    file.read_exact(&mut magic_bytes).map_err(|error| match error.into() {
        CaptureError::Truncated => CaptureError::Empty,
        error => error,
    })?;
    let input = &mut magic_bytes.as_slice().chain(&mut file);
    let result = match u32::from_be_bytes(magic_bytes) {
        PCAPNG_MAGIC => list.read_pcapng(input),
        magic if PCAP_MAGICS.contains(&magic) || PCAP_MAGICS.contains(&magic.swap_bytes()) => {
            list.read_pcap(input)
        }
        magic => Err(CaptureError::UnknownFormat(magic)),
    };
    match result {
        _ if file.limit() == 0 => Err(CaptureError::TooLarge),
        Ok(()) if list.frames.is_empty() => Err(CaptureError::Empty),
        result => result.map(|()| list.frames),
    }
}
