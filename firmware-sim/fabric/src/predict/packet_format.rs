//! The segmentation of messages into packets, and the link time that they need.

use std::num::NonZeroU64;

use crate::link::{Framing, LinkParams};
use crate::units::Rate;

/// The sizes with which messages are segmented into packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PacketFormat {
    /// The maximum payload of one packet.
    pub max_payload_bytes: NonZeroU64,
    /// The header size of each packet.
    pub header_bytes: u64,
}

impl PacketFormat {
    /// Returns the link rate that carries `payload_bytes_per_second` in full packets with `framing`.
    pub fn to_wire_rate(self, payload_bytes_per_second: f64, framing: Framing) -> Rate {
        let payload_bytes = self.max_payload_bytes.get();
        let wire_bytes = framing.gap_bytes() + framing.wire_bytes(payload_bytes + self.header_bytes, 1);
        let bits_per_second = 8.0 * payload_bytes_per_second * wire_bytes as f64 / payload_bytes as f64;
        Rate::from_bits_per_second(bits_per_second.round() as u64)
    }

    pub(super) fn packet_count(self, message_bytes: u64) -> u64 {
        message_bytes.div_ceil(self.max_payload_bytes.get()).max(1)
    }

    /// Returns the time for which the first `max_packet_count` packets of a message occupy `link`.
    pub(super) fn prefix_time_us(self, link: LinkParams, message_bytes: u64, max_packet_count: u64) -> f64 {
        let packet_time_us = |payload_bytes: u64| {
            link.transmission_time(payload_bytes + self.header_bytes, 1).as_secs_f64() * 1e6
        };
        let packet_count = max_packet_count.min(self.packet_count(message_bytes));
        let full_count = packet_count.min(message_bytes / self.max_payload_bytes);
        full_count as f64 * packet_time_us(self.max_payload_bytes.get())
            + (packet_count - full_count) as f64 * packet_time_us(message_bytes % self.max_payload_bytes)
    }

    /// Returns the time for which a whole message occupies `link`.
    pub(super) fn message_time_us(self, link: LinkParams, message_bytes: u64) -> f64 {
        self.prefix_time_us(link, message_bytes, u64::MAX)
    }
}
