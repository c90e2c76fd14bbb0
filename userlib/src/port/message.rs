//! The metadata of a message, and the filter with which a receive matches it.

use super::address::PortAddr;

/// Maximum length in bytes of a message that uses the eager protocol.
pub const MAX_EAGER: usize = 8 << 10;
/// Maximum length in bytes of a message, put or get.
pub const MAX_LEN: usize = 1 << 40;

/// The priority of a message. Messages are ordered only within one priority.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Priority {
    /// Uses the QoS parameters in [`PortOptions::low`](super::PortOptions::low).
    #[default]
    Low,
    /// Uses the QoS parameters in [`PortOptions::high`](super::PortOptions::high), and can overtake `Low`.
    High,
}

/// The destination of a message, and the fields by which it is matched.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Envelope {
    /// Destination port.
    pub to: PortAddr,
    /// Tag, which a receive compares under its mask.
    pub tag: u64,
    /// Matching context, which a receive compares exactly. Like an MPI communicator, it separates the users of a port.
    pub context_id: u32,
    /// Remote data, which is returned in the receiver's completion.
    pub data: Option<u64>,
    /// Priority of the message.
    pub priority: Priority,
}

impl Envelope {
    /// Creates an envelope with low priority, matching context 0 and no remote data.
    #[inline]
    pub fn new(to: PortAddr, tag: u64) -> Envelope {
        Envelope { to, tag, ..Envelope::default() }
    }
}

/// The messages that a receive matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Filter {
    /// Sending port, or `None` for any sender.
    pub from: Option<PortAddr>,
    /// Tag to compare with the message's tag.
    pub tag: u64,
    /// Mask of the tag bits that are not compared.
    pub ignore: u64,
    /// Matching context, which must equal the message's.
    pub context_id: u32,
}

impl Filter {
    /// Matches any message in matching context 0.
    pub const ANY: Filter = Filter { from: None, tag: 0, ignore: u64::MAX, context_id: 0 };

    /// Creates a filter for exactly `tag` in matching context 0, from any sender.
    #[inline]
    pub fn tag(tag: u64) -> Filter {
        Filter { tag, ignore: 0, ..Filter::ANY }
    }

    /// Restricts the filter to messages from `sender`.
    #[inline]
    pub fn from(self, sender: PortAddr) -> Filter {
        Filter { from: Some(sender), ..self }
    }

    #[inline]
    pub(super) fn matches(&self, message: &Message) -> bool {
        (self.tag ^ message.tag) & !self.ignore == 0
            && self.context_id == message.context_id
            && self.from.is_none_or(|from| from == message.peer)
    }
}

/// The metadata of a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Message {
    /// The remote port: the sender of a received message, or the destination of a sent one.
    pub peer: PortAddr,
    /// Tag from the sender's envelope.
    pub tag: u64,
    /// Matching context from the sender's envelope.
    pub context_id: u32,
    /// Remote data from the sender's envelope.
    pub data: Option<u64>,
    /// Priority from the sender's envelope.
    pub priority: Priority,
    /// Length of the complete message in bytes, even if the receive buffer was shorter.
    pub len: usize,
}

impl Message {
    #[inline(always)]
    pub(super) fn from_envelope(
        Envelope { to, tag, context_id, data, priority }: Envelope,
        len: usize,
    ) -> Message {
        Message { peer: to, tag, context_id, data, priority, len }
    }
}
