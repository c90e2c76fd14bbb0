//! The rate, delay and framing of links.

use std::time::Duration;

use serde::Deserialize;

use crate::units::{Length, Rate};

const FIBRE_NANOS_PER_METRE: f64 = 6.5;
const DEFAULT_CABLE_LENGTH: Length = Length::from_metres(10);
const ATM_CELL_BYTES: u64 = 53;
const ATM_CELL_PAYLOAD_BYTES: u64 = 48;
const AAL5_TRAILER_BYTES: u64 = 8;

/// A link technology, which sets the default rate, framing and switch delay.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, strum::Display, strum::EnumString)]
#[strum(ascii_case_insensitive)]
pub enum LinkProfile {
    /// Myrinet at 2 Gb/s.
    #[default]
    #[serde(rename = "myrinet-2000")]
    #[strum(serialize = "myrinet-2000")]
    Myrinet2000,
    /// Myrinet at 10 Gb/s.
    #[serde(rename = "myri-10g")]
    #[strum(serialize = "myri-10g")]
    Myri10g,
    /// ATM at 155.52 Mb/s, with AAL5 framing.
    #[serde(rename = "atm")]
    #[strum(serialize = "atm")]
    Atm,
}

impl LinkProfile {
    /// Returns the parameters of a 10 m cable.
    pub fn link_params(self) -> LinkParams {
        let (bits_per_second, framing) = match self {
            LinkProfile::Myrinet2000 => (2_000_000_000, Framing::Myrinet),
            LinkProfile::Myri10g => (10_000_000_000, Framing::Myrinet),
            LinkProfile::Atm => (155_520_000, Framing::Aal5),
        };
        let delay = LinkParams::propagation_delay(DEFAULT_CABLE_LENGTH);
        LinkParams { rate: Rate::from_bits_per_second(bits_per_second), delay, framing }
    }

    /// Returns the default of [`SwitchParams::delay`](crate::SwitchParams::delay).
    pub(crate) fn switch_delay(self) -> Duration {
        Duration::from_nanos(match self {
            // With two default cables, this gives the published 0.5 us from NIC to NIC.
            LinkProfile::Myrinet2000 => 370,
            LinkProfile::Myri10g => 200,
            LinkProfile::Atm => 10_000,
        })
    }
}

/// The overhead that a link adds to each packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    /// An inter-packet gap of one byte, a route byte for each remaining switch, and a CRC byte.
    Myrinet,
    /// An 8-byte trailer, padding to a multiple of 48 bytes, and a 5-byte header for each cell.
    Aal5,
}

impl Framing {
    /// Returns the framed length of a packet of `size_bytes` with `route_len` remaining turns, without the gap.
    #[inline]
    pub(crate) fn wire_bytes(self, size_bytes: u64, route_len: usize) -> u64 {
        match self {
            Framing::Myrinet => size_bytes + route_len as u64 + 1,
            Framing::Aal5 => {
                (size_bytes + AAL5_TRAILER_BYTES).div_ceil(ATM_CELL_PAYLOAD_BYTES) * ATM_CELL_BYTES
            }
        }
    }

    /// Returns the fraction of the link rate that is available to the payload of large packets.
    pub(crate) fn efficiency(self) -> f64 {
        match self {
            Framing::Myrinet => 1.0,
            Framing::Aal5 => ATM_CELL_PAYLOAD_BYTES as f64 / ATM_CELL_BYTES as f64,
        }
    }

    /// Returns the length of the inter-packet gap.
    #[inline]
    pub(crate) fn gap_bytes(self) -> u64 {
        u64::from(self == Framing::Myrinet)
    }
}

/// The parameters of both links of a cable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkParams {
    /// The data rate, framing included.
    pub rate: Rate,
    /// The one-way propagation delay.
    pub delay: Duration,
    /// The overhead on each packet.
    pub framing: Framing,
}

impl Default for LinkParams {
    fn default() -> LinkParams {
        LinkProfile::default().link_params()
    }
}

impl LinkParams {
    /// Returns the propagation delay of a fibre of `length`.
    pub(crate) fn propagation_delay(length: Length) -> Duration {
        Duration::from_nanos((length.metres() * FIBRE_NANOS_PER_METRE).round() as u64)
    }

    /// Returns the time for which a packet of `size_bytes` with `route_len` remaining turns occupies the link.
    pub fn transmission_time(&self, size_bytes: u64, route_len: usize) -> Duration {
        self.rate.transfer_time(self.framing.gap_bytes() + self.framing.wire_bytes(size_bytes, route_len))
    }
}
