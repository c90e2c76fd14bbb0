//! Round-trip time (RTT) estimation.

use std::num::NonZeroU32;
use std::time::Duration;

const MAX_SAMPLE_US: u32 = 60_000_000;
/// A sample is limited to twice the smoothed RTT plus this value, since it may include a suspension of either process.
const MAX_SAMPLE_EXCESS_US: u32 = 100_000;
/// The retransmission timeout before the first sample.
const INITIAL_RETRANSMISSION_TIMEOUT: Duration = Duration::from_millis(5);
const MIN_RETRANSMISSION_TIMEOUT: Duration = Duration::from_micros(500);

/// An exponentially weighted moving average of RTT samples, with a gain of 1/8.
#[derive(Default)]
pub(super) struct RttEstimator {
    smoothed_us: Option<NonZeroU32>,
}

impl RttEstimator {
    #[inline]
    pub(super) fn add_sample(&mut self, sample_us: u32) {
        let sample_us = sample_us.clamp(1, MAX_SAMPLE_US);
        self.smoothed_us = NonZeroU32::new(match self.smoothed_us() {
            None => sample_us,
            Some(smoothed_us) => {
                let limited_sample_us = sample_us.min(2 * smoothed_us + MAX_SAMPLE_EXCESS_US);
                (7 * smoothed_us + limited_sample_us).div_ceil(8)
            }
        });
    }

    /// Returns the smoothed RTT, or `None` before the first sample.
    #[inline]
    pub(super) fn smoothed_us(&self) -> Option<u32> {
        self.smoothed_us.map(NonZeroU32::get)
    }

    /// Returns how long to wait for an acknowledgement before the first probe.
    #[inline]
    pub(super) fn retransmission_timeout(&self) -> Duration {
        match self.smoothed_us() {
            None => INITIAL_RETRANSMISSION_TIMEOUT,
            Some(smoothed_us) => {
                Duration::from_micros(2 * u64::from(smoothed_us)).max(MIN_RETRANSMISSION_TIMEOUT)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retransmission_timeout_is_twice_smoothed_rtt_above_minimum() {
        let mut rtt = RttEstimator::default();
        assert_eq!(rtt.retransmission_timeout(), INITIAL_RETRANSMISSION_TIMEOUT);
        rtt.add_sample(200);
        assert_eq!(rtt.retransmission_timeout(), MIN_RETRANSMISSION_TIMEOUT);
        rtt.add_sample(6600);
        assert_eq!(rtt.retransmission_timeout(), Duration::from_millis(2));
    }

    #[test]
    fn sample_is_limited_when_it_includes_suspension() {
        let mut rtt = RttEstimator::default();
        rtt.add_sample(800);
        rtt.add_sample(u32::MAX);
        assert_eq!(rtt.smoothed_us(), Some(700 + (1600 + MAX_SAMPLE_EXCESS_US) / 8));
    }
}
