//! The packets and events of the simulator's public interface.

use lanai_protocol::{Class, Time};

use crate::wiring::CableEnd;

/// A packet that a NIC submits to its link.
#[derive(Clone, Debug)]
pub struct Packet<P> {
    /// The length without the route and the CRC, which the link adds.
    pub size_bytes: u32,
    /// The traffic class, which selects the priority at the NIC and the virtual channel.
    pub class: Class,
    /// The caller's data, which the simulator does not inspect.
    pub payload: P,
}

impl<P> Packet<P> {
    /// Creates a best-effort packet.
    pub fn new(size_bytes: u32, payload: P) -> Packet<P> {
        Packet { size_bytes, class: Class::default(), payload }
    }

    /// Sets the traffic class.
    pub fn with_class(self, class: Class) -> Packet<P> {
        Packet { class, ..self }
    }
}

/// An event that [`NetworkSimulator::poll`](crate::NetworkSimulator::poll) reports.
#[derive(Clone, Debug, PartialEq)]
pub enum NetworkEvent<P> {
    /// A packet's tail has left the sending NIC.
    Sent {
        /// The time at which the tail left.
        time: Time,
        /// The sending node.
        node: usize,
        /// The packet's traffic class.
        class: Class,
    },
    /// A packet's tail has reached a NIC.
    Delivered(Delivery<P>),
    /// A packet was dropped. No real NIC observes this; it lets the caller count the drop and free the payload.
    Dropped {
        /// The time at which the tail was discarded.
        time: Time,
        /// The sending node.
        source: usize,
        /// The reason for the drop.
        reason: DropReason,
        /// The packet's payload.
        payload: P,
    },
}

/// A packet that has reached a NIC.
#[derive(Clone, Debug, PartialEq)]
pub struct Delivery<P> {
    /// The arrival time of the tail.
    pub time: Time,
    /// The receiving node.
    pub destination: usize,
    /// The sending node.
    pub source: usize,
    /// The time at which the sender submitted the packet.
    pub send_time: Time,
    /// The length without the route and the CRC.
    pub size_bytes: u32,
    /// The traffic class.
    pub class: Class,
    /// False if the packet was corrupted, so that its CRC check fails.
    pub is_intact: bool,
    /// The switch port at which a turn of 0 last reflected the packet. The mapper identifies switches by it.
    pub reflected_at: Option<CableEnd>,
    /// The packet's payload.
    pub payload: P,
}

/// The reason for which a packet was dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DropReason {
    /// The route selected an unconnected port, ended in a switch, or continued past a NIC.
    InvalidRoute,
    /// The packet was transmitted on a link that is down.
    LinkDown,
    /// A switch's packet memory was full.
    PacketMemoryFull,
    /// The packet was flushed to resolve a deadlock.
    Deadlock,
}
