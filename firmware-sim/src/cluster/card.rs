//! NIC timing parameters: the named profiles, and the `[card]` table that overrides them.

use std::num::NonZeroU64;
use std::time::Duration;

use lanai_fabric::predict::PacketFormat;
use lanai_fabric::units::{Frequency, Rate, Size, TimeSpan};
use lanai_transport::FRAME_OVERHEAD;
use serde::Deserialize;

use super::error::{ClusterError, check_value};

const MAX_CYCLES: u32 = 1_000_000;
const MAX_LATENCY: TimeSpan = TimeSpan(Duration::from_secs(1));
const MIN_FREQUENCY: Frequency = Frequency::from_hertz(1_000_000);
const MIN_RATE: Rate = Rate::from_bytes_per_second(1_000_000);
const MIN_PACKET_SIZE: Size = Size(256);
const MAX_PACKET_SIZE: Size = Size(8 << 10);

/// The parameters of a NIC product and its network.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, strum::Display, strum::EnumString)]
#[strum(ascii_case_insensitive)]
pub enum Profile {
    /// Myricom's GM software on a PCI64B card: a LANai 9 at 133 MHz, on 2 Gb/s links.
    #[default]
    #[serde(rename = "myrinet-2000", alias = "myrinet-2000-pci64b")]
    #[strum(to_string = "myrinet-2000", serialize = "myrinet-2000-pci64b")]
    Pci64b,
    /// GM on a PCI64C card, whose processor and memory run at 200 MHz.
    #[serde(rename = "myrinet-2000-pci64c")]
    #[strum(to_string = "myrinet-2000-pci64c")]
    Pci64c,
    /// A LANai Z8E on PCI Express, on 10 Gb/s links.
    #[serde(rename = "myri-10g")]
    #[strum(to_string = "myri-10g")]
    Myri10g,
}

/// Declares `CardTiming` and `CardConfig` from one field list, so that each parameter has a `[card]` key.
macro_rules! card_timing {
    ($($(#[doc = $doc:literal])* $name:ident: $kind:ty,)*) => {
        /// The timing parameters of a NIC.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct CardTiming {
            $($(#[doc = $doc])* pub $name: $kind,)*
        }

        /// The `[card]` table. A `None` field selects the profile's value.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
        #[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
        pub struct CardConfig {
            $($(#[doc = $doc])* pub $name: Option<$kind>,)*
        }

        impl CardConfig {
            pub(super) fn apply_to(&self, base: CardTiming) -> CardTiming {
                CardTiming { $($name: self.$name.unwrap_or(base.$name),)* }
            }
        }
    };
}

card_timing! {
    /// The clock frequency of the NIC's processor.
    processor: Frequency,
    /// The bandwidth of the NIC's memory. The processor stalls while packets pass through the memory.
    memory: Rate,
    /// The bandwidth of the host bus, which both directions share.
    bus: Rate,
    /// The start-up latency of each bus transfer.
    bus_latency: TimeSpan,
    /// The host processing time per message, summed over both ends.
    host_overhead: TimeSpan,
    /// The delay from an interrupt until a sleeping thread runs, in virtual time. Zero models spinning threads.
    interrupt_latency: TimeSpan,
    /// The maximum payload of a transport packet.
    packet: Size,
    /// Processor cycles per packet before the DMA from the host.
    send_cycles: u32,
    /// Processor cycles per packet after that DMA, before the next packet starts.
    retire_cycles: u32,
    /// Processor cycles per received packet before the DMA to the host.
    receive_cycles: u32,
    /// Processor cycles at each end for a control packet, such as an acknowledgement.
    control_cycles: u32,
}

impl Profile {
    /// Returns the NIC parameters.
    pub fn card_timing(self) -> CardTiming {
        let megahertz = |count: u64| Frequency::from_hertz(count * 1_000_000);
        let megabytes = |count: u64| Rate::from_bytes_per_second(count * 1_000_000);
        match self {
            // The memory is eight bytes wide. The bus and the cycles are fitted to GM 1.6.4's published figures.
            Profile::Pci64b => CardTiming {
                processor: megahertz(133),
                memory: megabytes(8 * 133),
                bus: megabytes(450),
                bus_latency: TimeSpan::from_nanos(800),
                host_overhead: TimeSpan::from_nanos(540),
                interrupt_latency: TimeSpan::default(),
                packet: Size(4096),
                send_cycles: 350,
                retire_cycles: 525,
                receive_cycles: 320,
                control_cycles: 50,
            },
            Profile::Pci64c => CardTiming {
                processor: megahertz(200),
                memory: megabytes(8 * 200),
                ..Profile::Pci64b.card_timing()
            },
            Profile::Myri10g => CardTiming {
                processor: megahertz(333),
                memory: megabytes(16 * 333),
                bus: megabytes(3200),
                bus_latency: TimeSpan::from_nanos(400),
                host_overhead: TimeSpan::from_nanos(300),
                interrupt_latency: TimeSpan::default(),
                packet: Size(8192),
                send_cycles: 70,
                retire_cycles: 20,
                receive_cycles: 70,
                control_cycles: 20,
            },
        }
    }

    /// Returns the link and switch parameters.
    pub fn network_profile(self) -> lanai_fabric::LinkProfile {
        match self {
            Profile::Pci64b | Profile::Pci64c => lanai_fabric::LinkProfile::Myrinet2000,
            Profile::Myri10g => lanai_fabric::LinkProfile::Myri10g,
        }
    }
}

impl CardTiming {
    /// Returns the payload and header sizes of transport packets on this NIC.
    pub fn packet_format(&self) -> PacketFormat {
        PacketFormat {
            max_payload_bytes: NonZeroU64::new(self.packet.0).unwrap_or(NonZeroU64::MIN),
            header_bytes: FRAME_OVERHEAD as u64,
        }
    }

    pub(super) fn validate(&self) -> Result<(), ClusterError> {
        let check =
            |is_valid, key: &str, limit: String| check_value(is_valid, &format!("card.{key}"), || limit);
        check(self.processor >= MIN_FREQUENCY, "processor", format!("the minimum is {MIN_FREQUENCY}"))?;
        for (key, rate) in [("memory", self.memory), ("bus", self.bus)] {
            check(rate >= MIN_RATE, key, format!("the minimum is {MIN_RATE}"))?;
        }
        for (key, latency) in [
            ("bus-latency", self.bus_latency),
            ("host-overhead", self.host_overhead),
            ("interrupt-latency", self.interrupt_latency),
        ] {
            check(latency <= MAX_LATENCY, key, format!("the limit is {MAX_LATENCY}"))?;
        }
        for (key, cycles) in [
            ("send-cycles", self.send_cycles),
            ("retire-cycles", self.retire_cycles),
            ("receive-cycles", self.receive_cycles),
            ("control-cycles", self.control_cycles),
        ] {
            check(cycles <= MAX_CYCLES, key, format!("the limit is {MAX_CYCLES}"))?;
        }

        check(
            (MIN_PACKET_SIZE..=MAX_PACKET_SIZE).contains(&self.packet),
            "packet",
            format!("{} is not from {MIN_PACKET_SIZE} to {MAX_PACKET_SIZE}", self.packet),
        )
    }
}
