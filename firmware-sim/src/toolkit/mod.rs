//! The parts that most NICs have in common, for the built-in device models and for custom ones.
//!
//! | Job | Items |
//! |---|---|
//! | Registers | [`RegisterFile`], with a table of [`Register`](crate::device::Register)s |
//! | Transmit | [`Gatherer`], with [`Offloads`] |
//! | Receive | [`ReceiveFilter`], [`Headers`], [`Toeplitz`], [`copy_frames`], [`Scatterer`] |
//! | Interrupts | [`InterruptModerator`] |
//! | Strict mode | [`OwnedDescriptors`] |

mod filter;
mod gather;
mod headers;
mod moderation;
mod offload;
mod ownership;
mod register_file;
mod rss;
mod scatter;
mod segmentation;
#[cfg(test)]
mod tests;

pub use filter::{BitTable, MulticastHash, ReceiveFilter};
pub use gather::{Gatherer, SentCount};
pub use headers::{HeaderBuffer, Headers, PlainIpv4};
pub use moderation::InterruptModerator;
pub use offload::{ChecksumRequest, HeaderOffsets, OffloadError, Offloads, Segmentation};
pub use ownership::OwnedDescriptors;
pub use register_file::{RegisterFile, RegisterWrite};
pub use rss::{HashTypes, Toeplitz};
pub use scatter::{MAX_SHORT_FRAME_LEN, Scatterer, copy_frames};
