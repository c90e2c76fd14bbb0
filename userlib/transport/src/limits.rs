//! Limits that the library, the engine and remote engines share.

use std::ops::RangeInclusive;
use std::time::Duration;

/// Maximum length of a message, in bytes.
pub const MAX_MESSAGE: usize = 1 << 30;
/// Maximum payload of one packet, in bytes.
pub const MAX_CHUNK: usize = 64 << 10;
/// Maximum payload inside one work request, in bytes. Also the maximum length of a datagram.
pub const MAX_INLINE: usize = 16 << 10;
/// Maximum number of unacknowledged replies to one peer in one traffic class. Further requests are deferred.
pub const MAX_REPLIES: usize = 4096;
/// Maximum number of send flows of one engine, and of its receive flows.
pub const MAX_FLOWS: usize = 1 << 18;
/// Maximum number of receive segments posted to one engine.
pub const MAX_RECEIVES: usize = 1 << 20;
/// Maximum number of segments in one descriptor.
pub const MAX_SEGMENTS: usize = 252;

/// How long a peer may be unresponsive before its flows fail, unless the library configures another timeout.
pub const DEFAULT_PEER_TIMEOUT: Duration = Duration::from_secs(10);
/// Valid peer timeouts.
pub const PEER_TIMEOUT_RANGE: RangeInclusive<Duration> =
    Duration::from_millis(1)..=Duration::from_secs(86_400);
