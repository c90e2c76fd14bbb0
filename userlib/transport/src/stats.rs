//! Statistics of one engine.

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Packet counters since the engine started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, Serialize)]
#[repr(C)]
pub struct Counters {
    /// Data packets sent, including retransmissions.
    pub sent: u64,
    /// Payload bytes sent, including retransmissions.
    pub sent_bytes: u64,
    /// Data packets accepted.
    pub received: u64,
    /// Payload bytes accepted.
    pub received_bytes: u64,
    /// Data packets retransmitted.
    pub retransmitted: u64,
    /// Probes sent after a retransmission timeout.
    pub probes: u64,
    /// Frames dropped because they were truncated, failed the CRC check or had an invalid header.
    pub corrupt: u64,
    /// Packets dropped because they were duplicates or followed a sequence gap.
    pub out_of_order: u64,
    /// Packets dropped to apply backpressure. The sender retransmits them.
    pub deferred: u64,
    /// Packets rejected because of an unbound endpoint, a missing receive or a protection error.
    pub refused: u64,
    /// Frames dropped because they have another version of the wire format.
    pub version_mismatches: u64,
}

/// Statistics of one traffic class.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct ClassStats {
    /// The 802.1p priority of the class.
    pub priority: u8,
    /// Number of open flows.
    pub flows: u32,
    /// Payload bytes sent since the engine started.
    pub sent_bytes: u64,
    /// Sum of the reservations of the open flows, in bytes per second.
    pub reserved: u64,
    /// Maximum smoothed round-trip time of the open flows, in microseconds.
    pub round_trip: u32,
}
