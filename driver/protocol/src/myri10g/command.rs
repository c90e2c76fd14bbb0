//! The command mailbox.

use std::fmt;

use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::{BusAddr, MacAddr};

/// Defines a `u32` newtype with named constants, which also accepts unknown values and displays as "name (number)".
macro_rules! define_open_enum {
    ($(#[$doc:meta])* $kind:ident { $($(#[$constant_doc:meta])* $name:ident = $number:expr,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, Hash)]
        pub struct $kind(pub u32);

        impl $kind {
            $($(#[$constant_doc])* pub const $name: $kind = $kind($number);)*

            /// Returns the name of a known value, in lower case with hyphens.
            pub fn name(self) -> Option<String> {
                let name = match self { $($kind::$name => stringify!($name),)* _ => return None };
                Some(name.to_lowercase().replace('_', "-"))
            }
        }

        impl fmt::Display for $kind {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let number = if self.0 < 256 { self.0.to_string() } else { format!("{:#x}", self.0) };
                match self.name() {
                    Some(name) => write!(f, "{name} ({number})"),
                    None => f.write_str(&number),
                }
            }
        }

        impl fmt::Debug for $kind {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    };
}

define_open_enum! {
    /// A firmware command. An address is passed as two arguments, low word first.
    Command {
        /// Does nothing.
        NONE = 0,
        /// Stops traffic, clears the settings except the joined groups, and enables flow control. Returns no value, and fails with
        /// [`Status::BUSY`] while a DMA read is outstanding.
        RESET = 1,
        /// Returns 0. The firmware header has the version.
        VERSION = 2,
        /// Sets a completion ring. The arguments are its address and the slice index.
        SET_COMPLETION_RING = 3,
        /// Sets the size of a big receive buffer in bytes.
        SET_BIG_SIZE = 4,
        /// Sets the length of the longest frame for the small receive ring.
        SET_SMALL_SIZE = 5,
        /// Returns the offset of a slice's send ring.
        SEND_RING_OFFSET = 6,
        /// Returns the offset of a slice's small receive ring.
        SMALL_RING_OFFSET = 7,
        /// Returns the offset of a slice's big receive ring.
        BIG_RING_OFFSET = 8,
        /// Returns the offset of slice 0's two claim words, to which the host writes [`TOKEN`](super::TOKEN).
        CLAIM_OFFSET = 9,
        /// Returns the offset of the word that deasserts INTx.
        DEASSERT_OFFSET = 10,
        /// Returns a send ring's size in bytes.
        SEND_RING_SIZE = 11,
        /// Returns a receive ring's size in bytes, which is also the size that a completion ring needs.
        RECEIVE_RING_SIZE = 12,
        /// Sets the size of each completion ring in bytes. Bit 31 disables the check of that size.
        SET_COMPLETION_SIZE = 13,
        /// Starts traffic.
        UP = 14,
        /// Stops traffic, and flushes the completions that the firmware has buffered. The firmware resets itself when
        /// the host returns the token of the resulting interrupt.
        DOWN = 15,
        /// Sets the length of the longest frame, including its headers. It takes effect at [`Command::UP`].
        SET_MTU = 16,
        /// Returns the offset of the word that holds the interrupt coalescing delay in microseconds.
        COALESCING_OFFSET = 17,
        /// Sets the interval between statistics updates in microseconds.
        SET_STATISTICS_INTERVAL = 18,
        /// Sets the address of an interrupt block in the old format, which has only bytes 24 to 63.
        SET_OLD_INTERRUPT_BLOCK = 19,
        /// Enables promiscuous mode.
        PROMISCUOUS_ON = 20,
        /// Disables promiscuous mode.
        PROMISCUOUS_OFF = 21,
        /// Sets the unicast address.
        SET_MAC = 22,
        /// Enables flow control: the NIC sends and obeys pause frames.
        PAUSE_ON = 23,
        /// Disables flow control.
        PAUSE_OFF = 24,
        /// Measures DMA. The arguments are an address and `read_len << 16 | write_len`, and the result is
        /// `transfer_count << 16 | half_microseconds`.
        DMA_TEST = 25,
        /// Accepts every multicast address.
        ALL_MULTICAST_ON = 26,
        /// Accepts only the joined multicast groups.
        ALL_MULTICAST_OFF = 27,
        /// Joins a multicast group.
        JOIN_GROUP = 28,
        /// Leaves a multicast group.
        LEAVE_GROUP = 29,
        /// Leaves every multicast group.
        LEAVE_ALL_GROUPS = 30,
        /// Sets an interrupt block. The arguments are its address and `slice_index << 16 | size`.
        SET_INTERRUPT_BLOCK = 31,
        /// Runs the DMA test, and fails if a PCIe completion is unaligned.
        ALIGNMENT_TEST = 32,
        /// Returns 1 if the chipset's completions are unaligned.
        ALIGNMENT_STATUS = 33,
        /// Sets the number of big buffers that each frame consumes; 0 means as many as it needs.
        SET_BUFFERS_PER_FRAME = 34,
        /// Returns the maximum number of slices.
        SLICE_LIMIT = 35,
        /// Enables slices. The arguments are their count, and flags: bit 0 for a vector per slice, bit 1 for a send
        /// queue per slice.
        ENABLE_SLICES = 36,
        /// Returns the offset of the RSS table.
        RSS_TABLE_OFFSET = 39,
        /// Sets the number of entries in the RSS table.
        SET_RSS_TABLE_SIZE = 40,
        /// Returns the offset of the 16-byte RSS key.
        RSS_KEY_OFFSET = 41,
        /// Notifies the firmware that the host has rewritten the RSS key.
        RSS_KEY_CHANGED = 42,
        /// Enables or disables RSS. The arguments are 1 or 0, and the hash type.
        SET_RSS = 43,
        /// Returns the maximum header length for TSO over IPv6.
        TSO6_HEADER_LIMIT = 44,
        /// Sets the TSO checksum convention: 0 for Linux, 1 for NDIS.
        SET_TSO_STYLE = 45,
        /// Sets the completion slot format: 0 for four bytes, 1 for eight.
        SET_COMPLETION_FORMAT = 52,
        /// Returns the offset of the direct cache access (DCA) tags.
        DCA_OFFSET = 56,
        /// Enables lanai's extension with the [`Features`](super::extension::Features) in the argument, and returns its
        /// magic number.
        EXTEND = 0x5649_0000,
        /// Returns the offset of the extension's [`StatusArea`](super::extension::StatusArea).
        STATUS_OFFSET = 0x5649_0001,
    }
}

define_open_enum! {
    /// The status of a command.
    Status {
        /// The command succeeded.
        OK = 0,
        /// The firmware has no such command.
        UNKNOWN_COMMAND = 1,
        /// An argument is out of range.
        OUT_OF_RANGE = 2,
        /// The firmware is busy, and the command can be repeated.
        BUSY = 3,
        /// The requested item is empty.
        EMPTY = 4,
        /// The port is closed.
        CLOSED = 5,
        /// The multicast group table is full, or the group is not in it.
        HASH_ERROR = 6,
        /// The port does not exist.
        BAD_PORT = 7,
        /// The NIC lacks the resources for the command.
        NO_RESOURCES = 8,
        /// A join or leave failed, according to Linux's header. Firmware 1.4.57 returns [`Status::HASH_ERROR`] instead.
        MULTICAST_ERROR = 9,
        /// A PCIe completion was unaligned.
        UNALIGNED = 10,
        /// The value that the host stores before a command, which the reply overwrites.
        PENDING = u32::MAX,
    }
}

impl std::error::Error for Status {}

/// The contents of the command mailbox.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct CommandRequest {
    /// The command's number.
    pub command: U32,
    /// The arguments. Unused ones may have any value.
    pub arguments: [U32; 3],
    reply_high: U32,
    reply_low: U32,
    padding: [U32; 10],
}

impl CommandRequest {
    /// Creates a request whose reply is written to `reply_address`.
    pub fn new(command: Command, arguments: [u32; 3], reply_address: BusAddr) -> CommandRequest {
        CommandRequest {
            command: command.0.into(),
            arguments: arguments.map(U32::new),
            reply_high: reply_address.high().into(),
            reply_low: reply_address.low().into(),
            padding: Default::default(),
        }
    }

    /// Returns the bus address of the reply.
    pub fn reply_address(&self) -> BusAddr {
        BusAddr::from_halves(self.reply_high.get(), self.reply_low.get())
    }
}

impl Command {
    /// Encodes `mac` as this command's arguments. Its last two bytes are the low half of the second argument for
    /// [`Command::SET_MAC`], and the high half for other commands.
    pub fn mac_arguments(self, mac: MacAddr) -> [u32; 3] {
        let [a, b, c, d, e, f] = mac.0;
        [u32::from_be_bytes([a, b, c, d]), u32::from(u16::from_be_bytes([e, f])) << self.mac_shift(), 0]
    }

    /// Decodes the result of [`Command::mac_arguments`].
    pub fn mac_from_arguments(self, arguments: [u32; 3]) -> MacAddr {
        let ([a, b, c, d], [_, _, e, f]) =
            (arguments[0].to_be_bytes(), (arguments[1] >> self.mac_shift()).to_be_bytes());
        MacAddr([a, b, c, d, e, f])
    }

    fn mac_shift(self) -> u32 {
        if self == Command::SET_MAC { 0 } else { 16 }
    }
}
