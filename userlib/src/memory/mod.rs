//! Memory that peers can access: registered regions and sink buffers.

pub(crate) mod attributes;
pub(crate) mod region;
pub(crate) mod registry;
