//! The QoS parameters of a flow.

use lanai_protocol::Class;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The QoS parameters of a flow: its traffic class, its weight and its rate limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Service {
    /// Maximum rate in bytes per second, or zero for no limit.
    pub rate_limit: u64,
    /// The flow's relative share of the bandwidth that its class has not reserved. Zero is treated as one. The weight
    /// is ignored while the flow has a reservation.
    pub weight: u32,
    /// The traffic class, as an 802.1p priority.
    pub priority: u32,
}

impl Service {
    /// Returns the traffic class.
    #[inline]
    pub fn class(self) -> Class {
        Class::from_priority(self.priority as u8)
    }

    /// Returns the parameters with [`weight`](Self::weight) replaced.
    #[must_use]
    pub fn weighted(self, weight: u32) -> Service {
        Service { weight, ..self }
    }

    /// Returns the parameters with [`rate_limit`](Self::rate_limit) replaced.
    #[must_use]
    pub fn capped(self, bytes_per_second: u64) -> Service {
        Service { rate_limit: bytes_per_second, ..self }
    }
}

impl From<Class> for Service {
    #[inline]
    fn from(class: Class) -> Service {
        Service { priority: class.priority().into(), ..Service::default() }
    }
}
