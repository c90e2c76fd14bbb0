//! The parameters of the switch model.

use std::time::Duration;

use lanai_protocol::Class;
use serde::Deserialize;

/// The virtual channels (VCs), flow control and arbitration of the switches.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
pub enum ChannelPolicy {
    /// Myrinet's wormhole switching: one slack buffer at each input, with STOP and GO flow control.
    #[default]
    StopGo,
    /// One VC with credit flow control.
    One,
    /// One VC for each traffic class, with strict priority.
    PerClass,
    /// One VC for the QoS classes, with priority over one for best effort. Each VC is served round-robin.
    TwoPlain,
    /// The same two VCs, each served by the class of the packets at the heads of its queues. This reuses the order
    /// in which the NICs sent the packets (Martínez et al.).
    TwoOrdered,
}

impl ChannelPolicy {
    /// Returns the number of virtual channels on each link.
    #[inline]
    pub fn vc_count(self) -> usize {
        match self {
            ChannelPolicy::StopGo | ChannelPolicy::One => 1,
            ChannelPolicy::TwoPlain | ChannelPolicy::TwoOrdered => 2,
            ChannelPolicy::PerClass => Class::COUNT,
        }
    }

    /// Returns the virtual channel that carries `class`. A higher index has a higher priority.
    #[inline]
    pub(crate) fn vc_index(self, class: Class) -> usize {
        match self {
            ChannelPolicy::StopGo | ChannelPolicy::One => 0,
            ChannelPolicy::TwoPlain | ChannelPolicy::TwoOrdered => usize::from(class.is_regulated()),
            ChannelPolicy::PerClass => class.index(),
        }
    }
}

/// The parameters that all switches of a network share.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SwitchParams {
    /// The virtual channels, flow control and arbitration.
    pub channel_policy: ChannelPolicy,
    /// The time from the arrival of a packet's first bit to the selection of its output port.
    pub delay: Duration,
    /// The level at which a slack buffer sends STOP.
    pub stop_watermark_bytes: u64,
    /// The level at which a slack buffer sends GO. Both watermarks are raised if a link's round trip requires it.
    pub go_watermark_bytes: u64,
    /// The buffer size of each virtual channel at each input, under credit flow control.
    pub vc_buffer_bytes: u64,
    /// The size of a switch's memory for complete packets, used by multicast and by links without flow control.
    pub packet_memory_bytes: u64,
    /// The probability that one link corrupts a packet.
    pub corruption_probability: f64,
}
