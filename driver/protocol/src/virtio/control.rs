//! The commands of the control queue (5.1.6.5). The statistics commands are from version 1.4.
//!
//! A request is a big-endian [`Command`] and its data. The reply is an acknowledgement byte and any result.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::Features;

/// The acknowledgement of a successful command.
pub const ACK_OK: u8 = 0;
/// The acknowledgement of a failed command.
pub const ACK_ERROR: u8 = 1;

/// The length of the indirection table that every device with RSS supports.
pub const RSS_TABLE_LEN: usize = 128;
/// The key length that every device with RSS supports.
pub const RSS_KEY_LEN: usize = 40;
/// The hash types for IP, TCP and UDP over IPv4 and IPv6, without those for IPv6 extension headers.
pub const BASIC_HASH_TYPES: u32 = 0x3f;

/// The number of the basic statistics of a receive queue.
pub const RECEIVE_STATS: u8 = 0;
/// The number of the basic statistics of a send queue.
pub const SEND_STATS: u8 = 16;

/// A command. Its number has the class in the high byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString, strum::FromRepr)]
#[strum(serialize_all = "kebab-case")]
#[repr(u16)]
pub enum Command {
    /// Takes a Boolean byte.
    Promiscuous = 0x0000,
    /// Takes a Boolean byte.
    AllMulticast = 0x0001,
    /// Takes the unicast and the multicast table, each a 32-bit count and the addresses.
    SetMacTables = 0x0100,
    /// Takes a MAC address.
    SetMac = 0x0101,
    /// Takes a 16-bit VLAN ID.
    AddVlan = 0x0200,
    /// Takes a 16-bit VLAN ID.
    RemoveVlan = 0x0201,
    /// Takes the 16-bit number of queue pairs, and selects automatic steering.
    SetQueuePairs = 0x0400,
    /// Takes an [`RssHeader`], the 16-bit indirection table, an [`RssTrailer`] and the key.
    SetRss = 0x0401,
    /// Takes the same as [`Command::SetRss`] with a table of one entry. Only the hash types and the key are not 0.
    SetHash = 0x0402,
    /// Takes the 64 feature bits of the receive offloads to enable.
    SetOffloads = 0x0500,
    /// Takes a [`Coalescing`].
    SetSendCoalescing = 0x0600,
    /// Takes a [`Coalescing`].
    SetReceiveCoalescing = 0x0601,
    /// Takes a 16-bit queue index, 16 reserved bits and a [`Coalescing`].
    SetQueueCoalescing = 0x0602,
    /// Takes a 16-bit queue index and 16 reserved bits, and returns a [`Coalescing`].
    GetQueueCoalescing = 0x0603,
    /// Returns the 64-bit set of the supported statistics.
    QueryStats = 0x0800,
    /// Takes [`StatsRequest`]s, and returns the statistics.
    GetStats = 0x0801,
}

impl Command {
    /// Returns the feature without which a driver must not send the command.
    pub fn required_feature(self) -> Features {
        match self {
            Command::Promiscuous | Command::AllMulticast | Command::SetMacTables => Features::CTRL_RX,
            Command::SetMac => Features::CTRL_MAC_ADDR,
            Command::AddVlan | Command::RemoveVlan => Features::CTRL_VLAN,
            Command::SetQueuePairs => Features::MQ,
            Command::SetRss => Features::RSS,
            Command::SetHash => Features::HASH_REPORT,
            Command::SetOffloads => Features::CTRL_GUEST_OFFLOADS,
            Command::SetSendCoalescing | Command::SetReceiveCoalescing => Features::NOTF_COAL,
            Command::SetQueueCoalescing | Command::GetQueueCoalescing => Features::VQ_NOTF_COAL,
            Command::QueryStats | Command::GetStats => Features::DEVICE_STATS,
        }
    }
}

/// The fields before the indirection table.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RssHeader {
    /// The enabled hash types.
    pub hash_types: U32,
    /// The length of the table, which is a power of two, minus 1.
    pub table_mask: U16,
    /// The queue pair for frames without a hash.
    pub unclassified_pair: U16,
}

/// The fields between the indirection table and the key.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RssTrailer {
    /// The number of send queues that the driver uses.
    pub send_queue_count: U16,
    /// The length of the key in bytes.
    pub key_len: u8,
}

/// The limits at which the device interrupts for the buffers that it has used. If one is 0, it does not wait.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Coalescing {
    /// The number of packets.
    pub max_packets: U32,
    /// The time since the first of those packets, in microseconds.
    pub max_delay_us: U32,
}

/// The selection of one queue's statistics.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct StatsRequest {
    /// The index of the queue.
    pub queue_index: U16,
    /// Zeros.
    pub padding: [u8; 6],
    /// The set of statistics, with one bit for each number such as [`RECEIVE_STATS`].
    pub types: U64,
}

/// The basic statistics of a receive queue or a send queue.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct QueueStats {
    /// [`RECEIVE_STATS`] or [`SEND_STATS`].
    pub stats_type: u8,
    /// Zero.
    pub padding: u8,
    /// The index of the queue.
    pub queue_index: U16,
    /// Zero.
    pub reserved: U16,
    /// The size of this structure in bytes.
    pub size: U16,
    /// The driver's notifications.
    pub notification_count: U64,
    /// The frames that the device has received or sent.
    pub frame_count: U64,
    /// The sum of their lengths.
    pub byte_count: U64,
    /// The device's interrupts.
    pub interrupt_count: U64,
    /// The frames that the device has dropped for any reason.
    pub drop_count: U64,
    /// Those dropped for lack of a receive buffer, or because of a malformed send descriptor.
    pub descriptor_drop_count: U64,
}
