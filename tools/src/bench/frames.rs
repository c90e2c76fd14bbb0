//! Generates and verifies frames that contain sequence numbers.

use lanai_driver::ethernet::{Header, MIN_FRAME};
use lanai_driver::{MacAddr, Nic, Packet};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::options::{Options, check_size};
use crate::error::{CommandError, Result};

/// IEEE 802 local experimental EtherType 2.
const ETHER_TYPE: u16 = 0x88b6;
/// Length of a frame with the maximum MTU of 9000 bytes.
const MAX_FRAME: usize = 9014;
const BURST_SIZE: usize = 32;
const MIXED_SIZES: [usize; 12] = [64, 576, 64, 64, 576, 64, 1500, 64, 576, 64, 64, 576];

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct FramePrefix {
    header: Header,
    padding: [u8; 2],
    sequence: u64,
}

/// The size and contents of the frames in a stream.
#[derive(Clone, Copy)]
pub(crate) struct Pattern {
    /// `None` for mixed sizes.
    size: Option<usize>,
    checks_all_bytes: bool,
}

impl Pattern {
    /// Minimum-size frames, used for flow control credits.
    pub(crate) const MINIMAL: Pattern = Pattern { size: Some(MIN_FRAME), checks_all_bytes: false };

    pub(crate) fn new(options: &Options) -> Result<Pattern> {
        let size = options.size.unwrap_or(64);
        check_size(size, MIN_FRAME..=MAX_FRAME)?;
        Ok(Pattern { size: (!options.mixed).then_some(size), checks_all_bytes: options.read_all })
    }

    #[inline]
    fn frame_len(self, sequence: u64) -> usize {
        self.size.unwrap_or_else(|| MIXED_SIZES[sequence as usize % MIXED_SIZES.len()])
    }

    pub(crate) fn max_len(self) -> usize {
        self.size.unwrap_or(1500)
    }

    pub(crate) fn mean_len(self) -> usize {
        self.size.unwrap_or(MIXED_SIZES.iter().sum::<usize>() / MIXED_SIZES.len())
    }
}

/// Sends frames with consecutive sequence numbers to one address.
pub(crate) struct Source {
    header: Header,
    pattern: Pattern,
    burst: Vec<Packet>,
    /// Sequence number of the next frame to be built.
    pub next_sequence: u64,
}

impl Source {
    pub(crate) fn new(nic: &Nic, destination: MacAddr, pattern: Pattern) -> Source {
        let header = Header::new(destination, nic.mac(), ETHER_TYPE);
        Source { header, pattern, burst: Vec::new(), next_sequence: 0 }
    }

    /// Sends a burst of frames with sequence numbers below `sequence_limit`, and returns the number sent.
    #[inline]
    pub(crate) fn send(&mut self, nic: &mut Nic, sequence_limit: u64) -> Result<usize> {
        if self.burst.is_empty() {
            let count = sequence_limit.saturating_sub(self.next_sequence).min(BURST_SIZE as u64);
            if let Some(size) = self.pattern.size {
                nic.alloc_burst(&mut self.burst, count as usize, size)?;
            } else {
                for sequence in self.next_sequence..self.next_sequence + count {
                    if nic.alloc_burst(&mut self.burst, 1, self.pattern.frame_len(sequence))? == 0 {
                        break;
                    }
                }
            }
            for (packet, sequence) in self.burst.iter_mut().zip(self.next_sequence..) {
                let (prefix, payload) = packet.split_at_mut(size_of::<FramePrefix>());
                prefix.copy_from_slice(
                    FramePrefix { header: self.header, padding: [0; 2], sequence }.as_bytes(),
                );
                if self.pattern.checks_all_bytes {
                    payload.fill(sequence as u8);
                }
            }
            self.next_sequence += self.burst.len() as u64;
        }
        Ok(nic.send(&mut self.burst)?)
    }
}

/// Verifies the sequence number and length of each frame, and with `--read-all` its payload.
pub(crate) struct Sink {
    pattern: Pattern,
    burst: Vec<Packet>,
    /// Sequence number that the next frame has if none is lost.
    pub expected_sequence: u64,
    pub lost_count: u64,
    /// Source address of the first frame.
    pub sender: Option<MacAddr>,
}

impl Sink {
    pub(crate) fn new(pattern: Pattern) -> Sink {
        Sink { pattern, burst: Vec::new(), expected_sequence: 0, lost_count: 0, sender: None }
    }

    /// Receives a burst, and returns the number of benchmark frames in it.
    #[inline]
    pub(crate) fn receive(&mut self, nic: &mut Nic) -> Result<u64> {
        nic.receive(&mut self.burst, BURST_SIZE)?;
        let (mut verified_count, mut expected) = (0, self.expected_sequence);
        for packet in &self.burst {
            let Ok((FramePrefix { header, sequence, .. }, payload)) = FramePrefix::read_from_prefix(packet)
            else {
                continue;
            };
            if header.ether_type != ETHER_TYPE {
                continue;
            }
            let is_corrupted = self.pattern.checks_all_bytes
                && payload.iter().fold(0, |difference, byte| difference | (byte ^ sequence as u8)) != 0;
            if sequence < expected || packet.len() != self.pattern.frame_len(sequence) || is_corrupted {
                return Err(CommandError::failed(format!(
                    "frame {sequence} is corrupted, duplicated or out of order"
                )));
            }
            if expected == 0 {
                self.sender = Some(header.source);
            }
            self.lost_count += sequence - expected;
            (verified_count, expected) = (verified_count + 1, sequence + 1);
        }
        self.expected_sequence = expected;
        self.burst.clear();
        Ok(verified_count)
    }
}
