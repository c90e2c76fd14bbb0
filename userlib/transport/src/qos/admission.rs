//! The interface to admission control for bandwidth reservations.

use std::fmt;

use lanai_protocol::MacAddr;

use super::scheduler::SendFlowId;

/// Admission control for the flows of one engine. Dropping it releases all of its reservations.
pub trait AdmissionControl: Send {
    /// Sets the reservation of `flow`, on the route to `peer`, to `rate_bytes_per_sec`. Zero releases the reservation.
    ///
    /// # Errors
    ///
    /// Returns an [`AdmissionError`], and keeps the previous reservation, if the route cannot carry the rate.
    /// Releasing a reservation must not fail.
    fn reserve_rate(
        &mut self,
        flow: SendFlowId,
        peer: MacAddr,
        rate_bytes_per_sec: u64,
    ) -> Result<(), AdmissionError>;
}

/// The reason why a bandwidth reservation was rejected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AdmissionError {
    /// The engine has no [`AdmissionControl`].
    #[error("this NIC has no admission control")]
    Unsupported,
    /// The flow failed before the request was processed.
    #[error("the flow has failed")]
    FlowFailed,
    /// The network has no route to the peer.
    #[error("the network has no route to {peer}")]
    NoRoute {
        /// MAC address of the peer.
        peer: MacAddr,
    },
    /// A link on the route has too little unreserved bandwidth.
    #[error(
        "link {from} -> {to} cannot carry {:.3} Mb/s: {:.3} Mb/s of it can still be reserved",
        *requested_bits_per_sec as f64 / 1e6,
        *available_bits_per_sec as f64 / 1e6
    )]
    LinkFull {
        /// The transmitting end of the first such link.
        from: LinkEnd,
        /// The receiving end of that link.
        to: LinkEnd,
        /// The requested rate.
        requested_bits_per_sec: u64,
        /// The rate that can still be reserved on the link.
        available_bits_per_sec: u64,
    },
}

/// One end of a network link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkEnd {
    /// The NIC with this index.
    Nic(u32),
    /// A switch port.
    Switch {
        /// Index of the switch.
        index: u32,
        /// Port number.
        port: u32,
    },
}

impl fmt::Display for LinkEnd {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            LinkEnd::Nic(index) => write!(formatter, "nic{index}"),
            LinkEnd::Switch { index, port } => write!(formatter, "switch{index}.{port}"),
        }
    }
}
