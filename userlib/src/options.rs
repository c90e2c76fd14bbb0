//! The settings that are chosen when an adapter is opened.

use std::time::Duration;

use lanai_hal::PollPolicy;
use lanai_transport::{DEFAULT_PEER_TIMEOUT, PEER_TIMEOUT_RANGE};

use crate::error::{Error, Result};

/// Minimum timeout for a response from the local device, regardless of `peer_timeout`.
const MIN_DEVICE_TIMEOUT: Duration = Duration::from_secs(20);
/// Minimum time that a dropped VI or port waits for the acknowledgement of its sends.
const MIN_LINGER_TIMEOUT: Duration = Duration::from_secs(10);

/// The settings for [`Adapter::open_with`](crate::Adapter::open_with) and the other `_with` constructors.
///
/// ```
/// use std::time::Duration;
///
/// let options = lanai_userlib::AdapterOptions::default().with_peer_timeout(Duration::from_secs(900));
/// assert_eq!(options.peer_timeout.as_secs(), 900);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AdapterOptions {
    /// Time for which a peer may be unresponsive before operations to it fail with
    /// [`Cause::Unreachable`](crate::Cause::Unreachable): 1 ms to 24 hours, and 10 s by default. Operations to a peer
    /// that is known to have exited fail sooner. The timeout for the local device is the same, but at least 20 s.
    pub peer_timeout: Duration,
    /// Whether blocking calls spin, yield or sleep. The progress thread always sleeps.
    pub poll_policy: PollPolicy,
}

impl Default for AdapterOptions {
    fn default() -> AdapterOptions {
        AdapterOptions { peer_timeout: DEFAULT_PEER_TIMEOUT, poll_policy: PollPolicy::default() }
    }
}

impl AdapterOptions {
    /// Sets [`peer_timeout`](Self::peer_timeout).
    #[must_use]
    pub fn with_peer_timeout(self, peer_timeout: Duration) -> AdapterOptions {
        AdapterOptions { peer_timeout, ..self }
    }

    /// Returns the time after which an unresponsive local device counts as failed.
    pub(crate) fn device_timeout(&self) -> Duration {
        self.peer_timeout.max(MIN_DEVICE_TIMEOUT)
    }

    /// Returns the time for which a dropped VI or port waits for the acknowledgement of its sends.
    pub(crate) fn linger_timeout(&self) -> Duration {
        self.peer_timeout.max(MIN_LINGER_TIMEOUT)
    }

    pub(crate) fn validate(&self) -> Result<()> {
        if PEER_TIMEOUT_RANGE.contains(&self.peer_timeout) {
            return Ok(());
        }
        let expected = format!("{:?} to {:?}", PEER_TIMEOUT_RANGE.start(), PEER_TIMEOUT_RANGE.end());
        Err(Error::invalid("peer_timeout", format!("{:?}", self.peer_timeout), expected))
    }
}
