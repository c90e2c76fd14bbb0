//! A frame in the timing model.

use std::sync::Arc;

use lanai_fabric::{CableEnd, MulticastId, Packet};

use crate::frame::FrameCost;
use crate::id::FunctionId;

/// The routing of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::network) enum Destination {
    /// One NIC, over the route in the sender's route table.
    Node(usize),
    /// Every other NIC. Myrinet has no broadcast, so the sender transmits one copy to each.
    Broadcast,
    /// A multicast tree, in which the switches replicate the frame.
    Multicast(MulticastId),
    /// The source route in a mapper packet.
    SourceRoute,
}

#[derive(Clone, Debug)]
pub(super) struct InFlightFrame {
    pub(super) bytes: Arc<[u8]>,
    pub(super) cost: FrameCost,
    pub(super) source: FunctionId,
    pub(super) destination: Destination,
    /// The switch port at which a mapper packet reversed its direction.
    pub(super) reflected_at: Option<CableEnd>,
}

impl InFlightFrame {
    pub(super) fn new(
        source: FunctionId,
        destination: Destination,
        bytes: Vec<u8>,
        cost: FrameCost,
    ) -> InFlightFrame {
        InFlightFrame { bytes: bytes.into(), cost, source, destination, reflected_at: None }
    }

    pub(super) fn into_packet(self) -> Packet<InFlightFrame> {
        Packet { size_bytes: self.bytes.len() as u32, class: self.cost.class, payload: self }
    }
}
