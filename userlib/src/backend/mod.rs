//! The transport backends. The engine runs in the NIC's firmware (offload) or in this process (software).

pub(crate) mod offload;
pub(crate) mod software;
pub(crate) mod traits;
