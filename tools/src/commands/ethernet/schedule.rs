//! The frames that `lanai send` transmits, with the queue and the time of each.

use std::hash::BuildHasher;
use std::str::FromStr;

use lanai_driver::ethernet::IpHeaders;
use lanai_fabric::units::Rate;
use rustc_hash::FxBuildHasher;

/// The value of `--rate`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum SendRate {
    Unlimited,
    FramesPerSecond(f64),
    Bits(Rate),
}

impl FromStr for SendRate {
    type Err = String;

    fn from_str(text: &str) -> Result<SendRate, String> {
        let lowercase = text.trim().to_lowercase().replace('_', "");
        if lowercase == "max" {
            return Ok(SendRate::Unlimited);
        }
        let count = lowercase.strip_suffix("pps").unwrap_or(&lowercase);
        let (digits, scale) = [('k', 1e3), ('m', 1e6)]
            .into_iter()
            .find_map(|(prefix, scale)| Some((count.strip_suffix(prefix)?, scale)))
            .filter(|_| lowercase.ends_with("pps"))
            .unwrap_or((count, 1.0));
        match digits.trim_end().parse::<f64>().map(|number| number * scale) {
            Ok(rate @ 1e-3..=1e10) => Ok(SendRate::FramesPerSecond(rate)),
            Ok(_) => Err("expected 0.001 to 1e10 frames per second, or max".into()),
            Err(_) => text.parse().map(SendRate::Bits).map_err(|error| {
                format!("{error}. A frame rate such as 1000, 50kpps or 1.5Mpps, or max, is also valid")
            }),
        }
    }
}

/// One frame of a pass.
pub(super) struct Frame {
    /// The first bytes of the frame. The remainder, up to `len`, is zero.
    pub prefix: Vec<u8>,
    pub len: usize,
    /// The time from the start of the pass in seconds.
    pub offset_seconds: f64,
}

impl Frame {
    /// Returns a hash of the IP addresses and ports, or of the MAC addresses of a frame without them.
    pub(super) fn hash_flow(&self) -> usize {
        let get_bytes = |range| self.prefix.get(range).unwrap_or_default();
        let fields: [&[u8]; 2] = match IpHeaders::locate(&self.prefix) {
            Some(IpHeaders { addresses, transport, .. }) => {
                [addresses, transport.map_or(0..0, |header| header.start..header.start + 4)].map(get_bytes)
            }
            None => [0..6, 6..12].map(get_bytes),
        };
        FxBuildHasher.hash_one(fields) as usize
    }
}

/// Sets the offsets of `frames` for `rate`, or keeps their recorded ones if `rate` is `None`. Returns the duration of
/// one pass in seconds.
pub(super) fn apply_rate(frames: &mut [Frame], rate: Option<SendRate>) -> f64 {
    let Some(rate) = rate else {
        // The gap between two passes is the mean gap between frames.
        let last_offset = frames.last().map_or(0.0, |frame| frame.offset_seconds);
        return last_offset + last_offset / (frames.len().max(2) - 1) as f64;
    };
    frames.iter_mut().fold(0.0, |offset_seconds, frame| {
        frame.offset_seconds = offset_seconds;
        offset_seconds
            + match rate {
                SendRate::Unlimited => 0.0,
                SendRate::FramesPerSecond(rate) => 1.0 / rate,
                SendRate::Bits(rate) => frame.len as f64 / rate.bytes_per_second(),
            }
    })
}

/// One queue's share of a list of frames that is sent in repeated passes.
pub(super) struct Schedule {
    frames: Vec<Frame>,
    pass_seconds: f64,
    remaining_count: u64,
    /// The position of the next frame.
    pass_index: u64,
    frame_index: usize,
}

impl Schedule {
    /// Divides the first `total_count` frames of the passes over `frames` among `queue_count` queues.
    ///
    /// `hash_flow` takes a frame and its index, and returns a number that selects the queue.
    pub(super) fn split(
        frames: Vec<Frame>,
        pass_seconds: f64,
        total_count: u64,
        queue_count: usize,
        hash_flow: fn(&Frame, usize) -> usize,
    ) -> Vec<Schedule> {
        let new_schedule = |_| Schedule {
            frames: Vec::new(),
            pass_seconds,
            remaining_count: 0,
            pass_index: 0,
            frame_index: 0,
        };
        let mut schedules: Vec<_> = (0..queue_count).map(new_schedule).collect();
        let pass_len = frames.len() as u64;
        for (index, frame) in frames.into_iter().enumerate() {
            let schedule = &mut schedules[hash_flow(&frame, index) % queue_count];
            schedule.remaining_count += total_count.saturating_sub(index as u64).div_ceil(pass_len);
            schedule.frames.push(frame);
        }
        schedules
    }

    pub(super) fn max_frame_len(&self) -> usize {
        self.frames.iter().map(|frame| frame.len).max().unwrap_or(0)
    }

    /// Returns the time of the next frame in seconds from the start of the first pass, or `None` after the last.
    #[inline]
    pub(super) fn next_time(&self) -> Option<f64> {
        let frame = self.frames.get(self.frame_index).filter(|_| self.remaining_count > 0)?;
        Some(self.pass_index as f64 * self.pass_seconds + frame.offset_seconds)
    }

    /// Returns the next frame and the index of its pass, if it is due at `elapsed_seconds`.
    #[inline]
    pub(super) fn take_due_frame(&mut self, elapsed_seconds: f64) -> Option<(&Frame, u64)> {
        self.next_time().filter(|time| *time <= elapsed_seconds)?;
        let next = (&self.frames[self.frame_index], self.pass_index);
        self.remaining_count -= 1;
        self.frame_index += 1;
        if self.frame_index == self.frames.len() {
            (self.frame_index, self.pass_index) = (0, self.pass_index + 1);
        }
        Some(next)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the length and the time of each frame of each of two queues.
    fn list_sends(rate: Option<&str>, total_count: u64) -> Vec<Vec<(usize, f64)>> {
        let mut frames = Vec::from([(100, 0.0), (200, 1.0), (500, 4.0)].map(|(len, offset_seconds)| Frame {
            prefix: Vec::new(),
            len,
            offset_seconds,
        }));
        let pass_seconds = apply_rate(&mut frames, rate.map(|text| text.parse().unwrap()));
        let list_queue = |mut schedule: Schedule| {
            Vec::from_iter(std::iter::from_fn(|| {
                let time = schedule.next_time()?;
                assert!(schedule.take_due_frame(time - 0.01).is_none());
                Some((schedule.take_due_frame(time).unwrap().0.len, time))
            }))
        };
        Schedule::split(frames, pass_seconds, total_count, 2, |_, index| index)
            .into_iter()
            .map(list_queue)
            .collect()
    }

    #[test]
    fn split_preserves_total_count_and_rate() {
        assert_eq!(
            list_sends(None, 5),
            [vec![(100, 0.0), (500, 4.0), (100, 6.0)], vec![(200, 1.0), (200, 7.0)]]
        );
        assert_eq!(list_sends(Some("2"), 4), [vec![(100, 0.0), (500, 1.0), (100, 1.5)], vec![(200, 0.5)]]);
        assert_eq!(
            list_sends(Some("800 b/s"), 4),
            [vec![(100, 0.0), (500, 3.0), (100, 8.0)], vec![(200, 1.0)]]
        );
        assert_eq!(list_sends(Some("max"), 1), [vec![(100, 0.0)], vec![]]);
    }

    #[test]
    fn parse_accepts_frame_rates_and_rejects_ambiguous_units() {
        for (text, expected) in [("1_000", 1e3), ("50 kpps", 5e4), ("1.5Mpps", 1.5e6), ("2pps", 2.0)] {
            assert_eq!(text.parse(), Ok(SendRate::FramesPerSecond(expected)));
        }
        for text in ["0", "-1", "nan", "10M", "1,000", "10 mb/s", ""] {
            assert!(text.parse::<SendRate>().is_err(), "{text}");
        }
    }
}
