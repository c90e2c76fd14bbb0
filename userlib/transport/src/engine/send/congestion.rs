//! Congestion control: slow start until the first loss, then additive increase and multiplicative decrease.

const MIN_WINDOW_BYTES: u32 = 8 << 10;
const MAX_WINDOW_BYTES: u32 = 16 << 20;
/// Growth of the window per round trip, after the first loss.
const ADDITIVE_INCREASE_BYTES: u64 = 8 << 10;

/// The limit on the unacknowledged bytes of one flow.
pub(super) struct CongestionWindow {
    bytes: u32,
    is_in_slow_start: bool,
}

impl CongestionWindow {
    pub(super) fn new(initial_bytes: u32) -> CongestionWindow {
        CongestionWindow {
            bytes: initial_bytes.clamp(MIN_WINDOW_BYTES, MAX_WINDOW_BYTES),
            is_in_slow_start: true,
        }
    }

    /// Returns whether a flow with `in_flight_bytes` unacknowledged may send another packet.
    #[inline]
    pub(super) fn has_capacity(&self, in_flight_bytes: u32) -> bool {
        in_flight_bytes < self.bytes
    }

    #[inline]
    pub(super) fn handle_ack(&mut self, acked_bytes: u32) {
        let increase = if self.is_in_slow_start {
            acked_bytes
        } else {
            (ADDITIVE_INCREASE_BYTES * u64::from(acked_bytes)).div_ceil(self.bytes.into()) as u32
        };
        self.bytes = (self.bytes + increase).min(MAX_WINDOW_BYTES);
    }

    #[inline]
    pub(super) fn handle_loss(&mut self, in_flight_bytes: u32) {
        self.bytes = (self.bytes.min(in_flight_bytes) / 2).max(MIN_WINDOW_BYTES);
        self.is_in_slow_start = false;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn window_doubles_per_round_trip_until_loss_then_grows_linearly() {
        let mut window = CongestionWindow::new(64 << 10);
        window.handle_ack(64 << 10);
        assert_eq!(window.bytes, 128 << 10);
        window.handle_loss(100 << 10);
        assert_eq!(window.bytes, 50 << 10);
        window.handle_ack(50 << 10);
        assert_eq!(window.bytes, 58 << 10);
    }

    #[test]
    fn window_stays_within_limits() {
        let mut window = CongestionWindow::new(u32::MAX);
        window.handle_ack(1000);
        assert_eq!(window.bytes, MAX_WINDOW_BYTES);
        window.handle_loss(1);
        assert!(window.has_capacity(MIN_WINDOW_BYTES - 1) && !window.has_capacity(MIN_WINDOW_BYTES));
    }
}
