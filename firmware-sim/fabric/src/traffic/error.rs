//! The limits of a traffic run, and its errors.

use std::time::Duration;

use crate::engine::Deadlock;
use crate::routing::NoRoute;

/// Keeps the simulated time within the range of the simulator's picosecond clock.
pub(super) const MAX_SIMULATED_TIME: Duration = Duration::from_secs(40 * 86_400);
/// Bounds the memory of a run on links with a large bandwidth-delay product.
pub(super) const MAX_IN_FLIGHT_PACKETS: usize = 4_000_000;
/// Bounds the work of the warm-up on such links.
pub(super) const MAX_WARM_UP_PACKETS: u64 = 100_000_000;

/// The reason for which a run could not finish.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum TrafficError {
    #[error(transparent)]
    Deadlock(#[from] Deadlock),
    #[error(transparent)]
    NoRoute(#[from] NoRoute),
    #[error("the run would take more than {} days of simulated time", MAX_SIMULATED_TIME.as_secs() / 86_400)]
    SimulatedTimeLimit,
    #[error(
        "more than {MAX_IN_FLIGHT_PACKETS} packets would be in flight; reduce the load or the delay, or use larger \
         packets"
    )]
    InFlightLimit,
    #[error(
        "the warm-up must cover a round trip of {round_trip:.1?}, which takes more than {MAX_WARM_UP_PACKETS} packets; \
         reduce the load or the delay, or use larger packets"
    )]
    WarmUpTooLong { round_trip: Duration },
}
