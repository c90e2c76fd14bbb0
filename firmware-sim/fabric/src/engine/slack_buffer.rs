//! The fill level of a Myrinet slack buffer, computed without simulating single bytes.
//!
//! Amounts of data are expressed as their duration on the link. Data enters and leaves at the link's rate, in
//! intervals that are known when they start, so the time at which the level reaches a watermark has a closed form.

use std::collections::VecDeque;
use std::ops::Range;

use super::time::Picoseconds;

#[derive(Default)]
pub(super) struct SlackBuffer {
    stop_watermark: Picoseconds,
    go_watermark: Picoseconds,
    /// The level after all scheduled inflow and outflow.
    final_level: Picoseconds,
    inflow: VecDeque<Range<Picoseconds>>,
    /// The end of the latest outflow, whose start is never in the future.
    outflow_end: Picoseconds,
    /// Whether the last symbol sent to the sender was STOP.
    has_sent_stop: bool,
}

impl SlackBuffer {
    /// Creates an empty buffer. Both watermarks are raised if `go_watermark` is below `round_trip`, so that the
    /// buffer cannot underflow between sending GO and receiving data again.
    pub(super) fn new(
        stop_watermark: Picoseconds,
        go_watermark: Picoseconds,
        round_trip: Picoseconds,
    ) -> Self {
        let increase = (round_trip - go_watermark).max(0);
        SlackBuffer {
            stop_watermark: stop_watermark + increase,
            go_watermark: go_watermark + increase,
            ..SlackBuffer::default()
        }
    }

    #[inline]
    pub(super) fn outflow_end(&self) -> Picoseconds {
        self.outflow_end
    }

    #[inline]
    pub(super) fn set_outflow_end(&mut self, time: Picoseconds) {
        self.outflow_end = time;
    }

    #[inline]
    pub(super) fn add_inflow(&mut self, now: Picoseconds, interval: Range<Picoseconds>) {
        while self.inflow.front().is_some_and(|oldest| oldest.end <= now) {
            self.inflow.pop_front();
        }
        self.final_level += interval.end - interval.start;
        self.inflow.push_back(interval);
    }

    /// Removes `amount` from the end of the latest inflow.
    pub(super) fn truncate_inflow(&mut self, amount: Picoseconds) {
        self.final_level -= amount;
        if let Some(interval) = self.inflow.back_mut() {
            interval.end -= amount;
        }
    }

    #[inline]
    pub(super) fn start_outflow(&mut self, now: Picoseconds, amount: Picoseconds) {
        self.final_level -= amount;
        self.outflow_end = now + amount;
    }

    /// Removes `amount` from the end of the outflow.
    pub(super) fn truncate_outflow(&mut self, amount: Picoseconds) {
        self.final_level += amount;
        self.outflow_end -= amount;
    }

    /// Records that the pending watermark was reached. Returns true if the symbol to send is STOP, and false for GO.
    pub(super) fn toggle_symbol(&mut self) -> bool {
        self.has_sent_stop = !self.has_sent_stop;
        self.has_sent_stop
    }

    /// Returns the time at which the next symbol is due, assuming no further inflow or outflow.
    #[inline]
    pub(super) fn next_watermark_time(&self, now: Picoseconds) -> Option<Picoseconds> {
        if self.has_sent_stop {
            self.find_go_time(now)
        } else {
            (self.final_level >= self.stop_watermark).then(|| self.find_stop_time(now))
        }
    }

    /// The level rises only after the outflow has ended, so it reaches the STOP watermark when the inflow that is
    /// still to arrive equals `final_level - stop_watermark`.
    fn find_stop_time(&self, now: Picoseconds) -> Picoseconds {
        let mut excess = self.final_level - self.stop_watermark;
        for interval in self.inflow.iter().rev() {
            if excess < interval.end - interval.start {
                return now.max(interval.end - excess);
            }
            excess -= interval.end - interval.start;
        }
        now
    }

    /// The level falls only in the gaps of the inflow, and only until `outflow_end`.
    fn find_go_time(&self, now: Picoseconds) -> Option<Picoseconds> {
        let unfinished = self.inflow.iter().filter(|interval| interval.end > now);
        let future_inflow = unfinished.map(|interval| interval.start.max(now)..interval.end);
        let future_amount: Picoseconds =
            future_inflow.clone().map(|interval| interval.end - interval.start).sum();
        let level = self.final_level - future_amount + (self.outflow_end - now).max(0);
        let mut excess = level - self.go_watermark;
        if excess <= 0 {
            return Some(now);
        }
        let mut gap_start = now;
        for interval in future_inflow {
            if excess <= interval.start - gap_start {
                break;
            }
            excess -= interval.start - gap_start;
            gap_start = interval.end;
        }
        Some(gap_start + excess).filter(|&time| time <= self.outflow_end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn watermark_times_follow_inflow_and_outflow() {
        // A round trip of 50 raises the watermarks to 66 and 50.
        let mut buffer = SlackBuffer::new(56, 40, 50);
        buffer.add_inflow(0, 10..60);
        assert_eq!(buffer.next_watermark_time(0), None);
        buffer.add_inflow(0, 100..150);
        assert_eq!(buffer.next_watermark_time(0), Some(116));

        assert!(buffer.toggle_symbol());
        assert_eq!(buffer.next_watermark_time(116), None);
        buffer.start_outflow(200, 100);
        assert_eq!(buffer.next_watermark_time(200), Some(250));
    }
}
