//! The UDP frames that `lanai send` generates, with a tag from which `lanai receive` detects loss.

use std::hash::{BuildHasher, RandomState};
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;

use etherparse::PacketBuilder;
use lanai_driver::MacAddr;
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The valid frame lengths in bytes.
pub(super) const LENS: RangeInclusive<usize> = TAG_END..=9014;
/// Addresses from 198.18.0.0/15, which is reserved for benchmarks.
pub(super) const DEFAULT_SOURCE_IP: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
pub(super) const DEFAULT_DESTINATION_IP: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 1);
/// The port of the discard protocol.
pub(super) const DEFAULT_DESTINATION_PORT: u16 = 9;
/// The source port of flow 0. The other flows have the ports above it.
const FIRST_SOURCE_PORT: u16 = 49152;
pub(super) const MAX_FLOW_COUNT: u16 = u16::MAX - FIRST_SOURCE_PORT + 1;

const UDP_CHECKSUM_OFFSET: usize = 40;
const TAG_OFFSET: usize = 42;
const TAG_END: usize = TAG_OFFSET + size_of::<Tag>();
const MAGIC: [u8; 4] = *b"LNAI";
const TIME_TO_LIVE: u8 = 64;

/// The start of the UDP payload. It exactly fills a frame of the minimum length.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Tag {
    magic: [u8; 4],
    sender_id: U32,
    flow_index: U16,
    sequence: U64,
}

impl Tag {
    /// Returns the tag of `frame`, if it is a test frame.
    pub(super) fn parse(frame: &[u8]) -> Option<&Tag> {
        Tag::ref_from_bytes(frame.get(TAG_OFFSET..TAG_END)?).ok().filter(|tag| tag.magic == MAGIC)
    }

    /// Returns a value that identifies the flow among those of all senders.
    pub(super) fn flow_id(&self) -> u64 {
        u64::from(self.sender_id.get()) << 16 | u64::from(self.flow_index.get())
    }

    pub(super) fn sequence(&self) -> u64 {
        self.sequence.get()
    }
}

/// Sets the sequence number of the test frame `frame`.
pub(super) fn set_sequence(frame: &mut [u8], sequence: u64) {
    frame[TAG_END - size_of::<u64>()..TAG_END].copy_from_slice(&sequence.to_be_bytes());
}

/// The fields that all flows of a sender share.
pub(super) struct Template {
    pub source: MacAddr,
    pub destination: MacAddr,
    pub source_ip: Ipv4Addr,
    pub destination_ip: Ipv4Addr,
    pub destination_port: u16,
    /// The frame length, which is within [`LENS`].
    pub len: usize,
    /// A random number, which keeps the sequence numbers of different senders apart.
    pub sender_id: u32,
}

impl Template {
    /// Creates a template with the default IP addresses and port.
    pub(super) fn new(source: MacAddr, destination: MacAddr, len: usize) -> Template {
        Template {
            source,
            destination,
            source_ip: DEFAULT_SOURCE_IP,
            destination_ip: DEFAULT_DESTINATION_IP,
            destination_port: DEFAULT_DESTINATION_PORT,
            len,
            sender_id: RandomState::new().hash_one(()) as u32,
        }
    }

    /// Returns the headers and the tag of the first frame of flow `flow_index`. The remaining bytes are zero.
    pub(super) fn build_prefix(&self, flow_index: u16) -> Vec<u8> {
        let (sender_id, sequence) = (self.sender_id.into(), U64::ZERO);
        let mut payload =
            Tag { magic: MAGIC, sender_id, flow_index: flow_index.into(), sequence }.as_bytes().to_vec();
        payload.resize(self.len - TAG_OFFSET, 0);
        let mut frame = Vec::new();
        PacketBuilder::ethernet2(self.source.0, self.destination.0)
            .ipv4(self.source_ip.octets(), self.destination_ip.octets(), TIME_TO_LIVE)
            .udp(FIRST_SOURCE_PORT + flow_index, self.destination_port)
            .write(&mut frame, &payload)
            .expect("a frame of at most 9014 bytes fits a UDP datagram");
        // A zero checksum means that there is none, so it stays valid for every sequence number.
        frame[UDP_CHECKSUM_OFFSET..TAG_OFFSET].fill(0);
        frame[..TAG_END].to_vec()
    }
}
