//! Connection management (CM): the datagrams that two libraries exchange to connect and disconnect their VIs.

pub(super) mod api;
pub(crate) mod manager;
pub(super) mod message;
