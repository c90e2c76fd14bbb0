//! The interface of a packet scheduler.

use lanai_protocol::{Class, Time};

use super::service::Service;
use crate::ids::Endpoint;

/// An engine's identifier of a send flow, whether the library or the engine opened it. Identifiers are dense, and are
/// reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SendFlowId(pub u32);

impl SendFlowId {
    /// Returns the identifier as a table index.
    #[inline]
    pub const fn index(self) -> usize {
        self.0 as usize
    }
}

/// Selects the flow that sends the next packet. A flow is *active* while it waits in the scheduler.
pub trait Scheduler: Send {
    /// Sets the QoS parameters of `flow`, which sends from the endpoint `source`. The flow may be new or active.
    fn configure_flow(&mut self, flow: SendFlowId, source: Endpoint, service: Service);
    /// Sets the reservation that admission control has granted to `flow`. Zero removes it.
    fn set_reservation(&mut self, flow: SendFlowId, rate_bytes_per_sec: u64);
    /// Activates `flow`, which was inactive and now has a packet to send.
    fn activate_flow(&mut self, now: Time, flow: SendFlowId);
    /// Deactivates and returns the flow that may send next. If that flow no longer has a packet, it is not charged.
    fn pop_flow(&mut self, now: Time) -> Option<SendFlowId>;
    /// Charges the flow that was just popped for a frame of `frame_len` bytes, and reactivates it if `has_more`.
    fn charge_flow(&mut self, now: Time, flow: SendFlowId, frame_len: usize, has_more: bool);
    /// Returns when [`pop_flow`](Self::pop_flow) will next return a flow, or [`Time::NEVER`] if none is active.
    fn next_transmit_time(&self) -> Time;
    /// Describes the flow that [`pop_flow`](Self::pop_flow) would return at `now`.
    fn arbitration_request(&mut self, now: Time) -> Option<ArbitrationRequest>;
}

/// A scheduler's request for a link that it shares with other schedulers. An [`Arbiter`](crate::Arbiter) compares them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ArbitrationRequest {
    /// The traffic class of the packet.
    pub class: Class,
    pub(super) tier: ServiceTier,
    pub(super) cost: VirtualTimeCost,
}

impl From<Class> for ArbitrationRequest {
    /// Returns the request of one flow with the default weight.
    #[inline]
    fn from(class: Class) -> ArbitrationRequest {
        ArbitrationRequest { class, tier: ServiceTier::Weighted, cost: VirtualTimeCost::PerByte(1) }
    }
}

/// The priority of a flow within its class, in ascending order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ServiceTier {
    /// The flow has already sent at its reserved rate.
    Surplus,
    /// The flow has no reservation.
    Weighted,
    /// The flow is below its reserved rate.
    Reserved,
}

/// The amount by which a packet advances its scheduler's virtual time in the arbiter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum VirtualTimeCost {
    /// The packet's length divided by this sum of weights or rates.
    PerByte(u64),
    /// The advance of the scheduler's own virtual time, which keeps the virtual times of all schedulers aligned.
    Fixed(VirtualTime),
}

/// A fair queueing timestamp. For a flow with a rate, the unit is one picosecond.
pub(super) type VirtualTime = u128;

const PICOSECONDS_PER_SECOND: u64 = 1_000_000_000_000;

/// Returns the virtual time that `len` bytes take at `share`, a weight or a rate in bytes per second.
pub(super) fn compute_virtual_duration(len: usize, share: u64) -> VirtualTime {
    ((len as u64).saturating_mul(PICOSECONDS_PER_SECOND) / share.max(1)).into()
}
