//! Counts lost, reordered and duplicated frames from the sequence numbers of their flows.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

/// Frames of further flows are not checked, which bounds the memory that received frames can occupy.
const MAX_FLOW_COUNT: usize = 1 << 18;

struct Flow {
    first_sequence: u64,
    max_sequence: u64,
    /// Bit `n` is set if `max_sequence - n` has arrived.
    arrivals: u128,
    missing_count: u64,
}

/// The sequence state of one queue's flows.
#[derive(Default)]
pub(super) struct LossTracker {
    flows: FxHashMap<u64, Flow>,
    pub reordered_count: u64,
    pub duplicate_count: u64,
}

impl LossTracker {
    /// Records the frame `sequence` of `flow_id`, and returns the change in the number of lost frames.
    pub(super) fn record_frame(&mut self, flow_id: u64, sequence: u64) -> i64 {
        let is_full = self.flows.len() == MAX_FLOW_COUNT;
        let flow = match self.flows.entry(flow_id) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(_) if is_full => return 0,
            Entry::Vacant(entry) => {
                entry.insert(Flow {
                    first_sequence: sequence,
                    max_sequence: sequence,
                    arrivals: 1,
                    missing_count: 0,
                });
                return 0;
            }
        };
        // The limit also keeps the sums from overflowing when a corrupted frame has an arbitrary sequence number.
        let distance = u32::try_from(sequence.abs_diff(flow.max_sequence)).unwrap_or(u32::MAX);
        if sequence > flow.max_sequence {
            flow.max_sequence = sequence;
            flow.arrivals = flow.arrivals.unbounded_shl(distance) | 1;
            flow.missing_count += u64::from(distance - 1);
            return i64::from(distance - 1);
        }
        let bit = 1u128.unbounded_shl(distance);
        if flow.arrivals & bit != 0 {
            self.duplicate_count += 1;
            return 0;
        }
        flow.arrivals |= bit;
        self.reordered_count += 1;
        let was_missing = sequence > flow.first_sequence && flow.missing_count > 0;
        flow.missing_count -= u64::from(was_missing);
        -i64::from(was_missing)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the lost, reordered and duplicate counts after `sequences` of one flow.
    fn count_anomalies(sequences: &[u64]) -> (i64, u64, u64) {
        let mut tracker = LossTracker::default();
        let lost_count = sequences.iter().map(|&sequence| tracker.record_frame(7, sequence)).sum();
        (lost_count, tracker.reordered_count, tracker.duplicate_count)
    }

    #[test]
    fn record_frame_distinguishes_loss_reordering_and_duplication() {
        assert_eq!(count_anomalies(&[500, 501, 502]), (0, 0, 0));
        assert_eq!(count_anomalies(&[0, 1, 4, 1000]), (997, 0, 0));
        assert_eq!(count_anomalies(&[0, 3, 1, 2]), (0, 2, 0));
        assert_eq!(count_anomalies(&[0, 2, 2, 0]), (1, 0, 2));
        assert_eq!(count_anomalies(&[5, 7, 4]), (1, 1, 0));
        assert_eq!(count_anomalies(&[0, 1000, 1]), (998, 1, 0));
        assert_eq!(count_anomalies(&[0, u64::MAX]).0, i64::from(u32::MAX) - 1);
    }

    #[test]
    fn record_frame_tracks_flows_separately() {
        let mut tracker = LossTracker::default();
        let changes =
            [(1, 0), (2, 9), (1, 1), (2, 11)].map(|(flow, sequence)| tracker.record_frame(flow, sequence));
        assert_eq!(changes, [0, 0, 0, 1]);
    }
}
