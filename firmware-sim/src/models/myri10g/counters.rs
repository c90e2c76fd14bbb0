//! The counters that only the Myri-10G has.

use crate::stats::Counter;

/// Drop, counted at the receiver: the small receive ring is empty.
pub const NO_SMALL_BUFFER: Counter = Counter::new(0, "no-small-buffer").into_drop();
/// Drop, counted at the receiver: the big receive ring is empty.
pub const NO_BIG_BUFFER: Counter = Counter::new(1, "no-big-buffer").into_drop();
/// Drop, counted at the receiver: with flow control, the frames that wait for a receive buffer fill the NIC's FIFO.
pub const LINK_OVERFLOW: Counter = Counter::new(2, "link-overflow").into_drop();
