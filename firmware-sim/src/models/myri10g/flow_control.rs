//! IEEE 802.3x flow control: the transmitter's response to pause frames, and frames that wait for a receive buffer.

use std::collections::VecDeque;
use std::time::Duration;

use lanai_protocol::Time;

use crate::frame::Frame;

/// One quantum is 512 bit times, at 10 Gb/s.
const QUANTUM_PICOSECONDS: u64 = 51_200;
/// The size of the chip's receive FIFO.
const FIFO_BYTES: usize = 48 << 10;

pub(super) struct FlowControl {
    is_enabled: bool,
    resume_time: Time,
}

impl Default for FlowControl {
    /// Reset enables flow control.
    fn default() -> FlowControl {
        FlowControl { is_enabled: true, resume_time: Time::ZERO }
    }
}

impl FlowControl {
    #[inline]
    pub(super) fn is_enabled(&self) -> bool {
        self.is_enabled
    }

    pub(super) fn set_enabled(&mut self, is_enabled: bool) {
        self.is_enabled = is_enabled;
    }

    /// Pauses transmission for `quanta` from `now`, replacing any earlier pause.
    pub(super) fn pause(&mut self, now: Time, quanta: u16) {
        self.resume_time = now + Duration::from_nanos(u64::from(quanta) * QUANTUM_PICOSECONDS / 1000);
    }

    /// Returns the time at which transmission resumes, if it is paused at `now`.
    #[inline]
    pub(super) fn paused_until(&self, now: Time) -> Option<Time> {
        (now < self.resume_time && self.is_enabled).then_some(self.resume_time)
    }
}

/// With flow control, a frame without a receive buffer waits here, and blocks the later frames of all slices.
#[derive(Default)]
pub(super) struct ReceiveFifo {
    frames: VecDeque<Vec<u8>>,
    used_bytes: usize,
}

/// Returns the FIFO space for a frame of `len` bytes, with its 8-byte header and its FCS.
fn record_len(len: usize) -> usize {
    (8 + len + 4).next_multiple_of(16)
}

impl ReceiveFifo {
    #[inline]
    pub(super) fn frame_count(&self) -> usize {
        self.frames.len()
    }

    /// Appends a copy of `frame`, and returns whether there was space for it.
    pub(super) fn push(&mut self, frame: &Frame<'_>) -> bool {
        let has_space = self.used_bytes + record_len(frame.size()) < FIFO_BYTES;
        if has_space {
            self.used_bytes += record_len(frame.size());
            self.frames.push_back(frame.to_vec());
        }
        has_space
    }

    /// Removes the oldest frames for as long as `consume` returns `true` for them, and returns their number.
    pub(super) fn drain_while(&mut self, mut consume: impl FnMut(&Frame<'_>) -> bool) -> usize {
        let initial_count = self.frames.len();
        let mut is_consumed =
            |bytes: &mut Vec<u8>| Frame::new(&mut bytes[..]).is_none_or(|frame| consume(&frame));
        while let Some(bytes) = self.frames.pop_front_if(&mut is_consumed) {
            self.used_bytes -= record_len(bytes.len());
        }
        initial_count - self.frames.len()
    }
}
