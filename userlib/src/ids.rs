//! Typed indexes into an adapter's port state.

/// Index of a port in the port table. It is unrelated to the port's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PortIndex(pub(crate) u32);

/// Index of a request in its port's request table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RequestSlot(pub(crate) u32);

/// Index of a flow's tracking state in its port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TrackingSlot(pub(crate) u32);
