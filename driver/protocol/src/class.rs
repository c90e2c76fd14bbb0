//! The eight traffic classes.

use serde::Deserialize;
use strum::VariantArray;

/// A traffic class. The variants are ordered by precedence, lowest first. On the wire a class is an IEEE 802.1p
/// priority, where the default priority, 0, has precedence over priority 1.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
#[repr(u8)]
pub enum Class {
    /// Priority 1: transmitted only when no other class has traffic.
    Background,
    /// Priority 0: the default.
    #[default]
    BestEffort,
    /// Priority 2: best effort with precedence over the default.
    Preferential,
    /// Priority 3: the highest best-effort class.
    ExcellentEffort,
    /// Priority 4: traffic that needs bandwidth and tolerates delay.
    ControlledLoad,
    /// Priority 5: video streams.
    Video,
    /// Priority 6: audio streams.
    Audio,
    /// Priority 7: small, latency-critical messages.
    Control,
}

impl Class {
    /// The number of classes.
    pub const COUNT: usize = 8;
    /// All classes, lowest precedence first.
    pub const ALL: &'static [Class] = Class::VARIANTS;

    /// Returns the class for the 802.1p priority in the low three bits of `priority`.
    #[inline]
    pub const fn from_priority(priority: u8) -> Class {
        Class::ALL[swap_lowest_priorities(priority & 7) as usize]
    }

    /// Returns the class in the VLAN tag of the Ethernet `frame`, or the default if it has no tag.
    pub fn from_frame(frame: &[u8]) -> Class {
        match frame.get(12..15) {
            Some(&[0x81, 0x00, tag] | &[0x88, 0xa8, tag]) => Class::from_priority(tag >> 5),
            _ => Class::default(),
        }
    }

    /// Returns the 802.1p priority.
    #[inline]
    pub const fn priority(self) -> u8 {
        swap_lowest_priorities(self as u8)
    }

    /// Returns the index in [`Class::ALL`].
    #[inline]
    pub const fn index(self) -> usize {
        self as usize
    }

    /// Returns whether this is one of the four highest classes, whose load is subject to admission control.
    #[inline]
    pub const fn is_regulated(self) -> bool {
        self.index() >= Class::ControlledLoad.index()
    }
}

const fn swap_lowest_priorities(number: u8) -> u8 {
    if number < 2 { number ^ 1 } else { number }
}
