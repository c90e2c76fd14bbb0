//! One driver for each supported NIC, behind the traits in [`traits`].

mod express;
mod intel;
pub(crate) mod model;
pub mod myri10g;
#[cfg(test)]
mod tests;
pub(crate) mod traits;
mod virtio;
