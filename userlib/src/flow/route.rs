//! The identity of a flow, and the recipient of its events.

use lanai_protocol::{Class, MacAddr};
use lanai_transport::Endpoint;

use crate::ids::{PortIndex, TrackingSlot};

/// The key under which an open flow is looked up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Route {
    pub(crate) source: Endpoint,
    pub(crate) peer: MacAddr,
    pub(crate) target: Endpoint,
    /// Distinguishes independent flows between the same two endpoints.
    pub(crate) lane: u8,
}

impl Route {
    fn between_managers(peer: MacAddr, lane: u8) -> Route {
        Route { source: Endpoint::MANAGER, peer, target: Endpoint::MANAGER, lane }
    }

    /// Returns the route of connection management messages to `peer`.
    pub(crate) fn connection_manager(peer: MacAddr) -> Route {
        Route::between_managers(peer, 0)
    }

    /// Returns the route of the library's replies to those read requests of `peer` that have the traffic class `class`.
    pub(crate) fn read_reply(peer: MacAddr, class: Class) -> Route {
        Route::between_managers(peer, 1 + class as u8)
    }

    /// Returns the route of pings to `peer`. It is separate, so that cancelling a ping cancels nothing else.
    pub(crate) fn ping(peer: MacAddr) -> Route {
        Route::between_managers(peer, u8::MAX)
    }
}

/// The component to which the dispatcher routes a flow's events. The flow table only stores and returns it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FlowOwner {
    /// Also owns the flows of read replies, since their failure shows that the peer's manager is unreachable.
    ConnectionManager,
    Ping,
    Vi(Endpoint),
    Port(PortIndex, TrackingSlot),
}
